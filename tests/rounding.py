"""A float64 reference for a computation, and how far rounding alone can move each entry of its result.

The traced graph is interpreted op by op with its float types widened. It is then run again with noise the
size of a rounding error wherever the narrow graph would round. Arguments and constants are exact, so the
noise in an entry comes from the terms that make it up and from nothing else. Comparisons and positions keep
the outcomes of the first run, so a tie that the noise breaks does not widen a bound.

Nothing here uses tf_xopt, whose rule table is among the things being checked.
"""

import itertools
import math
import re

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

WIDER = {tf.float16: tf.float64, tf.bfloat16: tf.float64, tf.float32: tf.float64, tf.complex64: tf.complex128}
# For each type, the spacing of numbers near 1, and the absolute error of a result that underflows.
SPACING = {
    tf.float16: (2.0**-10, 2.0**-24),
    tf.bfloat16: (2.0**-7, 2.0**-126),
    tf.float32: (2.0**-23, 2.0**-126),
    tf.float64: (2.0**-52, 2.0**-1022),
}

# Ops that only move or choose entries.
EXACT = re.compile(
    r"Identity.*|StopGradient|Snapshot|EnsureShape|CheckNumerics|Reshape|ExpandDims|Squeeze|.*Transpose|Conj"
    r"|BroadcastTo|Fill|Tile|Pack|Unpack|Concat.*|Split.*|.*Slice.*|Reverse.*|Roll|(Mirror)?Pad(V2)?|.*Gather.*"
    r"|OneHot|.*Diag.*|MatrixBandPart|Select.*|.*(Max|Min)(imum)?|MaxPool(3D)?|TopK.*|Neg|Abs|Relu6?(Grad)?"
    r"|ClipByValue|Real|Imag|Complex|Bitcast|ReadVariableOp|TensorList.*|Optional.*|.*Like"
)
# Ops that are exact where the result is a small integer. An exponent, for one, must stay an integer.
ARITHMETIC = re.compile(r"Add|AddV2|Sub|Mul|RealDiv|Square|Cast")
# Ops that add up many terms. Their rounding acts like an error in each term, which shows under cancellation.
PRODUCTS = re.compile(r".*MatMul.*|Einsum|Conv\dD.*|DepthwiseConv2d.*")
SUMS = re.compile(
    r".*(Sum|Mean|Prod|SqrtN)(V2|Grad.*|WithNumSegments)?|AddN|L2Loss|EuclideanNorm|BiasAddGrad|AvgPool.*"
    r"|.*Scatter(Nd|Add|Sub)|.*Bincount|Resize(Bilinear|Bicubic|Area).*|FusedBatchNorm.*|LRN.*"
)
ALONG_AN_AXIS = re.compile(
    r"Cum.*|.*FFT.*|Cholesky|Lu|Qr|Svd|SelfAdjointEigV2|.*Matrix(Determinant|Inverse|SquareRoot|.*Solve.*)"
)
# Ops whose results are decisions although they are floats.
STEPS = re.compile(r"Floor|Ceil|Round|Rint|Sign|FloorDiv|.*Random.*|.*TruncatedNormal.*")
# Ops that mean something else in a wider type.
NARROW = re.compile(r".*Random.*|.*TruncatedNormal.*|Bitcast|NextAfter|Range|AsString|.*PyFunc.*|.*Dataset.*")


def is_inexact(dtype):
    return dtype.is_floating or dtype.is_complex


def widened(tensor):
    return tf.cast(tensor, WIDER[tensor.dtype]) if tensor.dtype in WIDER else tensor


class Reference:
    """Of `compute()`, which must be traceable. It reads variables as they are now, and changes none."""

    def __init__(self, compute, is_compiled=False):
        self.concrete = tf.function(lambda: compute(), autograph=False).get_concrete_function()
        self.is_compiled = is_compiled
        self.decisions = []
        self.values = self._run(None)

    def with_noise(self, seed):
        return self._run(np.random.default_rng(seed))

    def _run(self, rng):
        """One array for each tensor of the flattened result."""
        copies = {id(v.handle): tf.Variable(widened(v.read_value())) for v in self.concrete.variables}
        inputs = [
            copies[id(x)].handle if id(x) in copies else widened(x) for x in self.concrete.captured_inputs
        ]
        with np.errstate(all="ignore"):
            outputs = _Run(rng, self.decisions, self.is_compiled).graph(self.concrete.graph, inputs)
        return [np.asarray(output) for output in outputs]


class _Run:
    """Without `rng`, an exact run that fills `decisions`. With it, a noisy run that follows them."""

    def __init__(self, rng, decisions, is_compiled):
        self.rng, self.decisions, self.is_compiled = rng, decisions, is_compiled
        self.decided = iter(decisions)

    def graph(self, graph, inputs):
        values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs)}

        def run(op):
            # A loop's gradient gives the loop more operands, which come after it in the graph.
            for tensor in op.inputs:
                if tensor.name not in values:
                    run(tensor.op)
            results = self.op(op, [values[tensor.name] for tensor in op.inputs])
            values.update((tensor.name, result) for tensor, result in zip(op.outputs, results))

        for op in graph.get_operations():
            if op.type != "Placeholder" and not (op.outputs and op.outputs[0].name in values):
                run(op)
        return [values[tensor.name] for tensor in graph.outputs]

    def op(self, op, inputs):
        def call(function, arguments):
            return self.graph(op.graph._get_function(function.name).graph, arguments)

        match op.type.removeprefix("Stateless").removeprefix("Stateful"):
            case "Const":
                return [widened(tf.constant(tf.make_ndarray(op.get_attr("value")), op.outputs[0].dtype))]
            case "PartitionedCall":
                return call(op.get_attr("f"), inputs)
            case "If":
                return call(op.get_attr("then_branch" if inputs[0] else "else_branch"), inputs[1:])
            case "Case":
                branches, index = op.get_attr("branches"), int(inputs[0])
                return call(branches[index if 0 <= index < len(branches) else -1], inputs[1:])
            case "While":
                while call(op.get_attr("cond"), inputs)[0]:
                    inputs = call(op.get_attr("body"), inputs)
                return inputs
            case "Assert" | "PrintV2" | "NoOp":
                return []
        is_decision = [_is_decision(op, output) for output in op.outputs]
        if self.rng is None:
            results = self.kernel(op, inputs)
            self.decisions += itertools.compress(results, is_decision)
            return results
        results = op.outputs if is_decision and all(is_decision) else self.noisy_kernel(op, inputs)
        return [next(self.decided) if decided else result for result, decided in zip(results, is_decision)]

    def kernel(self, op, inputs):
        if not NARROW.fullmatch(op.type):
            try:
                return [widened(result) for result in _execute(op, inputs, WIDER)]
            except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
                pass  # There is no kernel for the wide type. Any other cause raises again below.
        inputs = [x if x.dtype == y.dtype else tf.cast(x, y.dtype) for x, y in zip(inputs, op.inputs)]
        # XLA's generators give other bits than the executor's.
        is_compiled = self.is_compiled and re.search("Random|TruncatedNormal", op.type)
        return [widened(result) for result in (_compile(op, inputs) if is_compiled else _execute(op, inputs))]

    def noisy_kernel(self, op, inputs):
        if "Softmax" in op.type:
            return self.softmax(op, *(x.numpy() for x in inputs))
        results = self.kernel(op, inputs)
        if EXACT.fullmatch(op.type) or not results:
            return results
        terms = _terms(op, inputs, results[0])
        if terms > 1:
            results = self.kernel(op, [self.rounded(x, y.dtype, terms) for x, y in zip(inputs, op.inputs)])
        keeps_integers = bool(ARITHMETIC.fullmatch(op.type))
        return [self.rounded(x, y.dtype, terms, keeps_integers) for x, y in zip(results, op.outputs)]

    def softmax(self, op, logits, labels=None):
        """These ops cancel inside, so they are taken apart."""

        def rounded(value, terms=1):
            return self.rounded(tf.constant(value), op.inputs[0].dtype, terms).numpy()

        classes = logits.shape[-1]
        shifted = rounded(logits - logits.max(-1, keepdims=True, initial=-np.inf))
        logs = rounded(shifted - np.log(rounded(np.exp(shifted).sum(-1, keepdims=True), classes)))
        if labels is None:
            return [tf.constant(logs if op.type == "LogSoftmax" else rounded(np.exp(logs)))]
        if op.type.startswith("Sparse"):
            labels = labels[:, None] == np.arange(classes)
        loss = rounded(
            np.where(labels, -labels.astype(float) * logs, 0).sum(-1), np.count_nonzero(labels, -1)
        )
        return [tf.constant(loss), tf.constant(rounded(np.exp(logs)) - labels)]

    def rounded(self, tensor, dtype, terms=1, keeps_integers=False):
        """The error of a sum grows with the root of its length. Half precision is added up in float32."""
        if not is_inexact(dtype):
            return tensor
        value, (spacing, underflow) = tensor.numpy(), SPACING[dtype.real_dtype]
        share = np.maximum(spacing, np.sqrt(terms) * min(spacing, SPACING[tf.float32][0]))
        share = np.fmin(np.fmax(share, underflow / np.abs(value)), 1)
        noise = self.rng.uniform(-1, 1, value.shape)
        if dtype.is_complex:
            noise = noise + 1j * self.rng.uniform(-1, 1, value.shape)
        is_exact = ~np.isfinite(value)
        if keeps_integers:
            is_exact |= (value == np.round(value)) & (np.abs(value) * spacing <= 1)
        return tf.constant(np.where(is_exact, value, value + value * share * noise))


def _is_decision(op, output):
    return output.dtype.is_integer or output.dtype.is_bool or bool(STEPS.fullmatch(op.type))


def _terms(op, inputs, result):
    """About how many terms the op adds up for one entry of its result."""
    if not is_inexact(result.dtype):
        return 1
    operands = [x.shape for x in inputs if is_inexact(x.dtype)]
    sizes, size = [shape.num_elements() for shape in operands], max(result.shape.num_elements(), 1)
    if PRODUCTS.fullmatch(op.type):
        return max(2, math.sqrt(math.prod(sizes) / size))
    if SUMS.fullmatch(op.type):
        return max(2, sum(sizes) / size)
    if ALONG_AN_AXIS.fullmatch(op.type):
        return max(2, operands[0][int(inputs[1]) if op.type.startswith("Cum") else -1])
    return 1


def _execute(op, inputs, types=None):
    def converted(value):
        if isinstance(value, list):
            return [converted(item) for item in value]
        if isinstance(value, tf.DType):
            return (types or {}).get(value, value).as_datatype_enum
        if hasattr(value, "unknown_rank"):
            return None if value.unknown_rank else [dim.size for dim in value.dim]
        return value

    attrs = [item for attr in op.op_def.attr for item in (attr.name, converted(op.get_attr(attr.name)))]
    return execute.execute(op.type.encode(), len(op.outputs), inputs, tuple(attrs), context.context()) or []


def _compile(op, inputs):
    def alone(*arguments):
        graph = tf.compat.v1.get_default_graph()
        return graph.create_op(op.type, list(arguments), attrs=dict(op.node_def.attr)).outputs

    return tf.function(alone, autograph=False, jit_compile=True)(*inputs)

"""Uses of each op in the rule table, and of the common ops that have no rule.

A use takes an `Operands` and gives the op's operands by position, with its attributes in a last dictionary.
"""

import inspect

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tf_xopt.rules import elementwise
from tf_xopt.tf_internals import op_def

_XLA_OPS = {"XlaDynamicSlice": xla.dynamic_slice, "XlaDynamicUpdateSlice": xla.dynamic_update_slice}
USES = {}  # by op, and then by the name of the use


def uses(ops, **named):
    for op in ops.split() if isinstance(ops, str) else ops:
        USES.setdefault(op, {}).update(named)


def call(op, *operands):
    attrs = operands[-1] if isinstance(operands[-1], dict) else {}
    function = getattr(tf.raw_ops, op, None) or _XLA_OPS[op]
    positional = operands[: len(operands) - isinstance(operands[-1], dict)]
    return function(**dict(zip(inspect.signature(function).parameters, positional)), **attrs)


# fmt: off
# Elementwise

ELEMENTWISE = {*elementwise.UNARY, *elementwise.GRADIENTS, *elementwise.BROADCASTING} - {elementwise.ONCE}
for op in sorted(ELEMENTWISE):
    uses([op], plain=lambda p, op=op: [p.x() for _ in op_def(op).input_arg])
uses(elementwise.BROADCASTING, broadcast=lambda p: [p.x(p.m, 1), p.x(p.n)])
uses("SelectV2", plain=lambda p: [p.x(dtype="bool"), p.x(), p.x()], broadcast=lambda p: [p.x(p.m, 1, dtype="bool"), p.x(p.n), p.scalar()])
uses("Select", plain=lambda p: [p.x(dtype="bool"), p.x(), p.x()], rows=lambda p: [p.x(p.m, dtype="bool"), p.x(), p.x()])
uses("Cast", plain=lambda p: [p.x(), tf.float32], narrow=lambda p: [p.x(), tf.bfloat16])
uses("Complex", plain=lambda p: [p.x(), p.x(), tf.complex128 if p.dtype.size == 8 else tf.complex64])
uses("Angle ComplexAbs Imag Real", plain=lambda p: [p.x(), p.dtype.real_dtype])
uses("Polygamma", plain=lambda p: [p.full(1, p.m, p.n), p.x()], broadcast=lambda p: [p.full(1, p.m, 1), p.x(p.n)])
uses("AddN", plain=lambda p: [[p.x() for _ in range(10)]])
uses("ApproximateEqual", plain=lambda p: [p.x(), p.x()])
# These series end soonest near zero.
uses("Igamma Igammac RandomGammaGrad IgammaGradA", plain=lambda p: [p.x(), p.full(1e-7, p.m, p.n)])
uses("Igamma Igammac", broadcast=lambda p: [p.x(p.m, 1), p.full(1e-7, p.n)])
uses("Betainc", plain=lambda p: [p.x(), p.x(), p.full(1e-7, p.m, p.n)])
uses("ClipByValue", plain=lambda p: [p.x(), p.scalar(0), p.scalar(1)])
uses("Bitcast", plain=lambda p: [p.x(), tf.uint8], same=lambda p: [p.x(), {1: tf.int8, 2: tf.int16, 4: tf.int32, 8: tf.int64, 16: p.dtype}[p.dtype.size]])
uses("Bucketize", plain=lambda p: [p.x(), [float(i) for i in range(20)]])
uses("CheckNumerics", plain=lambda p: [p.x(), "x"])
uses("Cross", plain=lambda p: [p.x(p.m * p.n // 3, 3), p.x(p.m * p.n // 3, 3)])
uses("BiasAdd", plain=lambda p: [p.x(), p.x(p.n)])

# Contractions

DEPTH = 16411  # XLA's CPU kernel sums so many terms in pieces

uses(
    "MatMul",
    plain=lambda p: [p.x(), p.x(p.n, min(p.n, 32))],
    outer=lambda p: [p.x(p.m, 16), p.x(16, p.n)],
    turned_left=lambda p: [p.x(), p.x(p.m, min(p.m, 32)), True, False],
    turned_right=lambda p: [p.x(min(p.n, 32), p.n), p.x(), False, True],
    deep=lambda p: [p.x(70, DEPTH), p.x(min(p.m, p.n, 100), DEPTH), False, True],
    broad=lambda p: [p.x(130, 400), p.x(400, min(8 * p.n, 8000))],
    two_rows=lambda p: [p.x(2, 3000), p.x(min(p.m, p.n, 256), 3000), False, True],
    vector=lambda p: [p.x(), p.x(p.n, 1)],
    row=lambda p: [p.x(1, p.m), p.x()],
)
uses(
    "BatchMatMul BatchMatMulV2",
    plain=lambda p: [x := p.x(*p.form.cube), p.x(x.shape[0], x.shape[2], 8)],
    adjoint=lambda p: [x := p.x(*p.form.cube), p.x(*x.shape[:2], 8), True, False],
    deep=lambda p: [p.x(2, 60, DEPTH), p.x(2, DEPTH, min(p.m, p.n, 100))],
    broad=lambda p: [p.x(2, min(3 * p.m, 3000), 500), p.x(2, 500, 64)],
    adjoint_right=lambda p: [p.x(*p.form.cube), p.x(*p.form.cube), False, True],
)
uses(
    "BatchMatMulV2",
    shared=lambda p: [x := p.x(*p.form.cube), p.x(x.shape[2], 8)],
    shared_turned=lambda p: [x := p.x(*p.form.cube), p.x(x.shape[1], 8), True, False],
    shared_left=lambda p: [p.x(8, p.form.cube[1]), p.x(*p.form.cube)],
    shared_in_groups=lambda p: [p.x(2, 1, 8, p.form.cube[1]), p.x(2, *p.form.cube)],
    crossed=lambda p: [p.x(1, 2, 8, p.form.cube[1]), p.x(p.form.cube[0], 1, *p.form.cube[1:])],
)
uses("BatchMatMulV3", plain=lambda p: [x := p.x(*p.form.cube), p.x(x.shape[0], x.shape[2], 8), p.dtype])
uses(
    "Einsum",
    batched=lambda p: [[p.x(*p.form.cube), p.x(*p.form.cube)], "bik,bjk->bij"],
    moved=lambda p: [[x := p.x(*p.form.cube), p.x(8, *x.shape[1:])], "ibk,jbk->ibj"],
    dense=lambda p: [[x := p.x(*p.form.cube), p.x(x.shape[2], 8)], "bik,kj->bij"],
    folded=lambda p: [[p.x(20, (x := p.x(*p.form.cube)).shape[2]), x], "ik,jlk->ijl"],
    rows=lambda p: [[p.x(), p.x()], "ij,ij->i"],
    sum=lambda p: [[p.x()], "ij->j"],
    summed_alone=lambda p: [[p.x(), p.x(p.n)], "ij,j->j"],
    crossed=lambda p: [[p.x(), p.x(p.n, p.m)], "ij,ji->"],
    turned=lambda p: [[p.x(p.m, 2), p.x(2, p.n)], "ik,kj->ji"],
)

# Reductions

uses(
    "Sum Prod Any All Max Min Mean EuclideanNorm",
    rows=lambda p: [p.x(), 1],
    columns=lambda p: [p.x(), 0],
    whole=lambda p: [p.x(), [0, 1]],
    outer=lambda p: [p.x(*p.form.cube), [0, 2]],
    apart=lambda p: [p.x(*p.form.images), [1, 3]],
)
uses("ArgMax ArgMin", rows=lambda p: [p.x(), 1], columns=lambda p: [p.x(), 0])
uses("L2Loss BiasAddGrad Softmax LogSoftmax", plain=lambda p: [p.x()])
uses("TopKV2", few=lambda p: [p.x(), 3], many=lambda p: [p.x(), min(100, p.n)], sort=lambda p: [p.x(), p.n], cube=lambda p: [p.x(2, p.m // 2, p.n), 3])
uses("InTopKV2", plain=lambda p: [p.x(dtype="float32"), p.indices(p.n, p.m, dtype=p.dtype), p.scalar(3)])
uses("Cumsum Cumprod CumulativeLogsumexp", rows=lambda p: [p.x(), 1], columns=lambda p: [p.x(), 0, True, True])
uses("SoftmaxCrossEntropyWithLogits", plain=lambda p: [p.x(), p.x()])
uses("SparseSoftmaxCrossEntropyWithLogits", plain=lambda p: [p.x(), p.indices(p.n, p.m)])

# Layout and slicing

uses("Reshape", plain=lambda p: [p.x(), [p.n, p.m]])
uses("ExpandDims", plain=lambda p: [p.x(), 1])
uses("Squeeze", plain=lambda p: [p.x(p.m, 1, p.n)])
uses("Transpose ConjugateTranspose", plain=lambda p: [p.x(), [1, 0]], cube=lambda p: [p.x(*p.form.cube), [1, 0, 2]])
uses("BroadcastTo", plain=lambda p: [p.x(p.m, 1), [p.m, p.n]])
uses("Fill", plain=lambda p: [[p.m, p.n], p.x(1)[0]])
uses("Range", plain=lambda p: [p.scalar(0), p.scalar(min(p.m * p.n, float(p.dtype.max))), p.scalar(1)])
uses("Pack", first=lambda p: [[p.x(), p.x()], 0], last=lambda p: [[p.x(), p.x()], 2])
uses("Unpack", plain=lambda p: [p.x(p.m, 2, p.n), 2, 1])
uses("Slice", plain=lambda p: [p.x(), [1, 1], [p.m - 2, p.n - 2]])
uses("StridedSlice", plain=lambda p: [p.x(), [1, p.n - 1], [p.m, 0], [2, -1]])
uses("StridedSliceGrad", plain=lambda p: [[2 * p.m, p.n + 1], [1, p.n], [2 * p.m, 0], [2, -1], p.x()])
uses("ReverseV2", plain=lambda p: [p.x(), [0, 1]])
uses("ReverseSequence", plain=lambda p: [p.x(), p.indices(p.n, p.m), 1, 0])
uses("Roll", plain=lambda p: [p.x(), [3, 5], [0, 1]])
uses("Pad", plain=lambda p: [p.x(), [[1, 2], [3, 1]]])
uses("PadV2", plain=lambda p: [p.x(), [[1, 2], [3, 1]], p.scalar()])
uses("MirrorPad MirrorPadGrad", plain=lambda p: [p.x(), [[1, 2], [3, 1]], "REFLECT"])
uses("ConcatV2", first=lambda p: [[p.x(), p.x()], 0], last=lambda p: [[p.x(), p.x()], 1])
uses("Split", plain=lambda p: [1, p.x(p.m, 2 * p.n), 2])
uses("SplitV", plain=lambda p: [p.x(), [3, p.n - 3], 1, 2])
uses("Tile", plain=lambda p: [p.x(), [2, 2]])
uses("SpaceToDepth", plain=lambda p: [p.x(*_even(p.form.images)), 2])
uses("DepthToSpace", plain=lambda p: [p.x(*p.form.images[:3], 8), 2])
uses("SpaceToBatchND", plain=lambda p: [p.x(*_even(p.form.images)), [2, 2], [[1, 1], [2, 0]]])
uses("BatchToSpaceND", plain=lambda p: [p.x(4 * p.form.images[0], *p.form.images[1:3], 2), [2, 2], [[1, 1], [2, 0]]])


def _even(images):
    return images[0], images[1] // 2 * 2, images[2] // 2 * 2, images[3]


# Indexing

uses(
    "GatherV2",
    rows=lambda p: [p.x(), p.indices(p.m, p.m), 0],
    columns=lambda p: [p.x(), p.indices(p.n, p.n, dtype="int64"), 1],
    few=lambda p: [p.x(), p.indices(p.n, 3), 1],
    batched=lambda p: [p.x(), p.indices(p.n, p.m, p.n), 1, 1],
)
uses("GatherNd", rows=lambda p: [p.x(), p.indices(p.m, p.m, 1)], entries=lambda p: [p.x(), p.indices(16, p.m * p.n, 2, dtype="int64")])
uses("OneHot", last=lambda p: [p.indices(p.n, p.m), p.n, p.scalar(1), p.scalar(0)], first=lambda p: [p.indices(p.m, p.n), p.m, p.scalar(1), p.scalar(0), 0])
uses(
    "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin",
    rows=lambda p: [p.x(), p.indices(p.m, p.m), p.m],
    entries=lambda p: [p.x(), p.indices(99, p.m, p.n), 99],
)
uses("SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd", plain=lambda p: [p.x(), [i // 2 for i in range(p.m)]])
uses("SegmentSumV2", plain=lambda p: [p.x(), p.indices(p.m, p.m, is_sorted=True), p.m])
uses("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", plain=lambda p: [p.x(), p.indices(p.m, p.m), p.indices(p.m, p.m, is_sorted=True)])
uses(
    "SparseSegmentSumWithNumSegments SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments",
    plain=lambda p: [p.x(), p.indices(p.m, p.m), p.indices(p.m, p.m, is_sorted=True), p.m],
)
uses("ScatterNd", rows=lambda p: [p.indices(p.m, p.m, 1), p.x(), [p.m, p.n]], entries=lambda p: [p.indices(16, p.m, p.n, 2), p.x(), [16, 16]])
uses(
    "TensorScatterAdd TensorScatterSub TensorScatterUpdate TensorScatterMax TensorScatterMin",
    rows=lambda p: [p.x(), p.indices(p.m, p.m, 1), p.x()],
    entries=lambda p: [p.x(), p.indices(16, p.m, p.n, 2), p.x()],
)
uses("XlaDynamicSlice", plain=lambda p: [p.x(), p.indices(2, 2), [p.m - 2, p.n - 2]])
uses("XlaDynamicUpdateSlice", plain=lambda p: [p.x(), p.x(p.m // 2, p.n // 2), p.indices(2, 2)])
uses("DynamicStitch", plain=lambda p: [[list(range(i, min(p.m, 64), 2)) for i in range(2)], [p.x(min(p.m, 64) // 2, 16384) for _ in range(2)]])
uses("InvertPermutation", plain=lambda p: [p.permutation(p.m * p.n)])
uses("LowerBound UpperBound", plain=lambda p: [p.x(p.m, 16), p.x()])
uses("DenseBincount", plain=lambda p: [p.indices(99, p.m, p.n), 99, p.x()])
uses("Bincount", plain=lambda p: [p.indices(99, p.m * p.n), 99, p.x(p.m * p.n)])
uses("SparseToDense", plain=lambda p: [p.indices(16, p.m * p.n // 4, 2), [p.m, p.n], p.x(p.m * p.n // 4), p.scalar(0), False])

# Linear algebra

uses("Cholesky Lu MatrixDeterminant LogMatrixDeterminant MatrixInverse", plain=lambda p: [p.definite(*p.form.squares)])
uses("MatrixSquareRoot", plain=lambda p: [p.definite(*p.form.hard_squares)])
uses("SelfAdjointEigV2", plain=lambda p: [p.definite(*p.form.hard_squares)], values=lambda p: [p.definite(*p.form.hard_squares), False])
uses("Qr", square=lambda p: [p.definite(*p.form.squares)], oblong=lambda p: [p.x(*p.form.oblongs)], full=lambda p: [p.x(*p.form.oblongs), True])
uses(
    "Svd",
    square=lambda p: [p.definite(*p.form.hard_squares)],
    oblong=lambda p: [p.x(*p.form.oblongs)],
    values=lambda p: [p.x(*p.form.oblongs), False],
    full=lambda p: [p.x(*p.form.oblongs), True, True],
)
uses(
    "MatrixSolve MatrixTriangularSolve",
    one=lambda p: [a := p.definite(*p.form.squares), p.x(*a.shape[:2], 1)],
    many=lambda p: [a := p.definite(*p.form.squares), p.like(a), {"adjoint": True}],
    long=lambda p: [p.definite(1, min(p.m, p.n) // 4), p.x(1, min(p.m, p.n) // 4, 4 * max(p.m, p.n))],
)
uses(
    "MatrixTriangularSolve",
    shared=lambda p: [p.definite(1, 48), p.x(min(p.m, 512), 48, 2)],
    shared_sides=lambda p: [p.definite(min(p.m, 128), 16), p.x(1, 16, min(p.n, 512))],
)
uses("FFT IFFT FFT2D IFFT2D", plain=lambda p: [p.x()])
uses("FFT IFFT", single=lambda p: [p.x(262144 if p.m % 2 == 0 else 262147)])
uses("FFT3D IFFT3D", plain=lambda p: [p.x(*p.form.cube)])
uses("RFFT", plain=lambda p: [p.x(), [p.n], _complex(p)], single=lambda p: [x := p.x(262144 if p.m % 2 == 0 else 262147), x.shape, _complex(p)])
uses("RFFT2D", plain=lambda p: [p.x(), [p.m, p.n], _complex(p)])
uses("RFFT3D", plain=lambda p: [p.x(*p.form.cube), p.form.cube, _complex(p)])
uses("IRFFT", plain=lambda p: [p.x(p.m, p.n // 2 + 1), [p.n], p.dtype.real_dtype], single=lambda p: [p.x(131074), [262146 + p.m % 2], p.dtype.real_dtype])
uses("IRFFT2D", plain=lambda p: [p.x(p.m, p.n // 2 + 1), [p.m, p.n], p.dtype.real_dtype])
uses("IRFFT3D", plain=lambda p: [p.x(*p.form.cube[:2], p.form.cube[2] // 2 + 1), p.form.cube, p.dtype.real_dtype])
uses("MatrixDiagPart", plain=lambda p: [p.x(*_squares(p))])
uses("MatrixDiagPartV2 MatrixDiagPartV3", plain=lambda p: [p.x(*_squares(p)), 0, p.scalar(0)], band=lambda p: [p.x(*_squares(p)), [-1, 2], p.scalar(0)])
uses("DiagPart", plain=lambda p: [p.x(1021, 1021)])
uses("Diag", plain=lambda p: [p.x(1021)])
uses("MatrixDiag", plain=lambda p: [p.x(*p.form.squares)])
uses("MatrixDiagV2 MatrixDiagV3", plain=lambda p: [p.x(*p.form.squares), 0, -1, -1, p.scalar(0)])
uses("MatrixSetDiag", plain=lambda p: [p.x(*_squares(p)), p.x(*p.form.squares)])
uses("MatrixSetDiagV2 MatrixSetDiagV3", plain=lambda p: [p.x(*_squares(p)), p.x(*p.form.squares), 0])
uses("MatrixBandPart", plain=lambda p: [p.x(), 3, 1])


def _squares(p):
    return *p.form.squares, p.form.squares[1]


def _complex(p):
    return tf.complex128 if p.dtype.size == 8 else tf.complex64


# Neural networks


def _convolutions(name, suffix, form, is_depthwise=False):
    def shapes(p, side, stride):
        x = getattr(p.form, form)
        x = (4 * x[0], *x[1:-1], 7) if is_depthwise and x[-1] > 8 else x  # XLA's time goes by channels squared
        places, channels = x[1:-1], x[-1]
        kernel = [*[side] * len(places), channels, 2 if is_depthwise else 8]
        result = [x[0], *(-(-n // stride) for n in places), 2 * channels if is_depthwise else 8]
        return x, kernel, result, {"strides": [1, *[stride] * len(places), 1], "padding": "SAME"}

    def forward(p, x, kernel, result, attrs):
        return [p.x(*x), p.x(*kernel), attrs]

    def for_input(p, x, kernel, result, attrs):
        return [x, p.x(*kernel), p.x(*result), attrs]

    def for_kernel(p, x, kernel, result, attrs):
        return [p.x(*x), kernel, p.x(*result), attrs]

    windows = {"plain": (3, 1), "strided": (3, 2), "pointwise": (1, 1), "large": (7 if form == "images" else 4, 2)}
    for ending, use in {"": forward, f"BackpropInput{suffix}": for_input, f"BackpropFilter{suffix}": for_kernel}.items():
        uses([name + ending], **{key: lambda p, use=use, w=w: use(p, *shapes(p, *w)) for key, w in windows.items()})


def _pooling(suffix, form):
    def shapes(p, side, stride):
        x = getattr(p.form, form)
        window, strides = ([1, *[n] * len(x[1:-1]), 1] for n in (side, stride))
        # At compile time XLA counts each window's elements, which for a large volume takes minutes.
        padding = "VALID" if form == "volumes" and (x[0] < 8 or stride == 1) else "SAME"
        pooled = [(n - (k if padding == "VALID" else 1)) // step + 1 for n, k, step in zip(x, window, strides)]
        return x, pooled, {"ksize": window, "strides": strides, "padding": padding}

    forms = {
        "AvgPool{} MaxPool{}": lambda p, x, pooled, attrs: [p.x(*x), attrs],
        "AvgPool{}Grad": lambda p, x, pooled, attrs: [x, p.x(*pooled), attrs],
        "MaxPool{}Grad": lambda p, x, pooled, attrs: [p.x(*x), p.x(*pooled), p.x(*pooled), attrs],
    }
    windows = {"plain": (2, 2), "overlapping": (3, 2), "dense": (3, 1)}
    for ops, use in forms.items():
        uses(ops.replace("{}", suffix), **{key: lambda p, use=use, w=w: use(p, *shapes(p, *w)) for key, w in windows.items()})


def _resized(p, factor):
    count, height, width, channels = p.form.images
    return count, int(factor * height), int(factor * width), channels


def _normalisation(p, count):
    return [p.x(p.form.images[-1], dtype="float32") for _ in range(count)]


_convolutions("Conv2D", "", "images")
_convolutions("Conv3D", "V2", "volumes")
_convolutions("DepthwiseConv2dNative", "", "images", is_depthwise=True)
_pooling("", "images")
_pooling("3D", "volumes")
uses("Conv2D", dilated=lambda p: [x := p.x(*p.form.images), p.x(3, 3, x.shape[-1], 8), {"strides": [1] * 4, "padding": "SAME", "dilations": [1, 2, 2, 1]}])
uses("LRN", plain=lambda p: [p.x(*p.form.images), 2])
uses("LRNGrad", plain=lambda p: [*(p.x(*p.form.images) for _ in range(3)), 2])
uses("ExtractImagePatches", plain=lambda p: [p.x(*p.form.images), [1, 3, 3, 1], [1, 2, 2, 1], [1] * 4, "SAME"])
for name, factor in {"up": 2, "down": 0.5, "odd": 1.3}.items():
    uses("ResizeBilinear ResizeNearestNeighbor", **{name: lambda p, f=factor: [p.x(*p.form.images), _resized(p, f)[1:3], False, True]})
    uses("ResizeBilinearGrad", **{name: lambda p, f=factor: [p.x(*_resized(p, f), dtype="float32"), p.x(*p.form.images), False, True]})
    uses("ResizeNearestNeighborGrad", **{name: lambda p, f=factor: [p.x(*_resized(p, f)), p.form.images[1:3], False, True]})
for name, factor in {"up": 2, "down": 0.5}.items():
    for kind, corners in {"plain": False, "corners": True}.items():
        uses("ResizeBilinear ResizeNearestNeighbor", **{f"{name}_{kind}": lambda p, f=factor, c=corners: [p.x(*p.form.images), _resized(p, f)[1:3], c]})
        uses("ResizeBilinearGrad", **{f"{name}_{kind}": lambda p, f=factor, c=corners: [p.x(*_resized(p, f), dtype="float32"), p.x(*p.form.images), c]})
for name, is_training in {"training": True, "inference": False}.items():
    uses("FusedBatchNormV3", **{name: lambda p, t=is_training: [p.x(*p.form.images), *_normalisation(p, 4), {"is_training": t}]})
    uses("FusedBatchNormGradV3", **{name: lambda p, t=is_training: [p.x(*p.form.images), p.x(*p.form.images), *_normalisation(p, 4), {"is_training": t}]})

# Random numbers

uses(
    "StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessTruncatedNormalV2 StatelessRandomUniformFullIntV2",
    plain=lambda p: [[p.m, p.n], *p.generator_state(), 3, p.dtype],
)
uses("StatelessRandomUniformIntV2", plain=lambda p: [[p.m, p.n], *p.generator_state(), 3, p.scalar(0), p.scalar(9)])
uses("RandomUniform RandomStandardNormal TruncatedNormal", plain=lambda p: [[p.m, p.n], p.dtype])
uses("RandomUniformInt", plain=lambda p: [[p.m, p.n], p.scalar(0), p.scalar(9)])
uses("RandomShuffle", plain=lambda p: [p.x()])
uses("Multinomial", plain=lambda p: [p.x(), 2])
uses("StatelessMultinomial", plain=lambda p: [p.x(), 2, p.indices(99, 2)])

# Variables

uses("AssignAddVariableOp AssignSubVariableOp", plain=lambda p: [p.variable(), p.x()])
uses("ResourceGather", plain=lambda p: [p.variable(), p.indices(p.m, p.m), p.dtype])
uses("ResourceScatterAdd ResourceScatterSub ResourceScatterUpdate", plain=lambda p: [p.variable(), p.indices(p.m, p.m), p.x()])
uses("ResourceScatterNdAdd ResourceScatterNdUpdate", plain=lambda p: [p.variable(), p.indices(p.m, p.m, 1), p.x()])
uses("ResourceApplyGradientDescent", plain=lambda p: [p.variable(), p.scalar(), p.x()])
uses("ResourceApplyKerasMomentum ResourceApplyMomentum", plain=lambda p: [p.variable(), p.variable(), p.scalar(), p.x(), p.scalar()])
uses("ResourceApplyAdam", plain=lambda p: [*(p.variable() for _ in range(3)), *[p.scalar(0.5)] * 6, p.x()])

"""A program's results in float64, with a bound on the rounding error of each entry.

The program runs eagerly, first as it is and then with noise of the size of a few roundings added to the
result of each op that rounds, those of gradients included. How far an entry moves is its bound. Noise is
written into the result's own buffer, so every use of a value sees the same bits: `x == max(x)` holds
in every run. If noise changes the outcome of a discontinuous op, two different elements nearly tie, and
the program has no one right answer.

Small whole numbers, and their sums and products, are exact in any order. Their ties are real, and
results that come only from them must match exactly.

An op that is exact gets no noise, so an order that rounds there, and then cancels, is caught. A program
with tight bounds counts three more as exact: a scaling by a power of two, a sum or mean of whole numbers
that do not cancel, and the addition of MASKED to a score that it swallows.
"""

import ctypes
from contextlib import suppress
from dataclasses import dataclass
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_callbacks, ops

from generator.program import widest

MASKED = -1e9  # in float32, its neighbours are 64 away


class UndecidableError(Exception):
    """Rounding alone could change the program's results by more than any bound."""


@dataclass(frozen=True)
class _Format:
    noise: float  # relative, and several times one rounding
    tiny: float  # smaller numbers may be flushed to zero
    huge: float
    whole: float  # whole numbers are exact up to here, with room for another order of the same sums
    digits: int  # binary


_SINGLE = _Format(2.0**-19, 2.0**-125, 1e37, 2**18, 24)
_DOUBLE = _Format(2.0**-48, 2.0**-1021, 1e307, 2**44, 53)
_FORMATS = {
    "float16": _Format(2.0**-9, 2.0**-14, 3e4, 2**10, 11),
    "bfloat16": _Format(2.0**-6, 2.0**-125, 1e37, 2**7, 8),
    "float32": _SINGLE,
    "complex64": _SINGLE,
}

# Each entry of the result is an entry of an operand, or its negative, or a constant.
_MOVES = set(
    """_EagerConst Identity IdentityN StopGradient PreventGradient EnsureShape Reshape ExpandDims Squeeze
    Transpose ConjugateTranspose Conj BroadcastTo Tile Fill Slice StridedSlice StridedSliceGrad ConcatV2 Pack
    Unpack Split SplitV Pad PadV2 ReverseV2 GatherV2 GatherNd OneHot Select SelectV2 MatrixBandPart
    MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3 Neg Abs Max Min Maximum Minimum Relu Relu6 ReluGrad
    Relu6Grad TopKV2 ReadVariableOp ResourceGather EagerPyFunc MirrorPad MaxPool SpaceToBatchND
    BatchToSpaceND ResizeNearestNeighbor""".split()  # noqa: SIM905
)
_GIVE_WHOLE = {"ZerosLike", "OnesLike", "Sign", "Floor", "Ceil", "Round"}
# Their error follows the sum of the terms' magnitudes, and not the result.
_PRODUCT_SUMS = {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"} | {
    op + part
    for op in ("Conv2D", "DepthwiseConv2dNative")
    for part in ("", "BackpropInput", "BackpropFilter")
}
_WINDOW_SUMS = {"AvgPool", "AvgPoolGrad", "MirrorPadGrad", "ResizeNearestNeighborGrad"}
_SUMS = {"Sum", "Mean", "AddN", "Cumsum", "UnsortedSegmentSum", "ScatterNd", "BiasAddGrad", *_PRODUCT_SUMS}
_SUMS |= _WINDOW_SUMS
_ADDITIONS = {"Add", "AddV2", "Sub", "BiasAdd"}
_KEEP_WHOLE = {"Mul", "Square", "SquaredDifference", "Cast", *_ADDITIONS, *_SUMS} - {"Mean", *_WINDOW_SUMS}
# Their kernels cancel against numbers near one.
_ABSOLUTE = {"Sin", "Cos", "Elu", "Softplus", "Sigmoid", "LogSoftmax", "SparseSoftmaxCrossEntropyWithLogits"}
_UPDATES = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}


def _side(x, _):
    return np.where(x[0] == x[1], 0, np.sign(x[0] - x[1]))


# For each discontinuous op, which operands decide, and what they decide, given them and the results.
# Stepping onto an edge counts, since different numbers can round to the same.
_DECISIONS = {
    **dict.fromkeys(["Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"], ((0, 1), _side)),
    **dict.fromkeys(["Floor", "Ceil", "Round", "ArgMax", "ArgMin"], ((0,), lambda x, y: y[0])),
    **dict.fromkeys(["Sign", "Reciprocal", "Log"], ((0,), lambda x, y: np.sign(x[0].real))),
    **dict.fromkeys(["RealDiv", "DivNoNan", "ReluGrad"], ((1,), lambda x, y: np.sign(x[0].real))),
    "Relu6Grad": ((1,), lambda x, y: np.sign(x[0]) + np.sign(x[0] - 6)),
    "MaxPoolGrad": ((0,), lambda x, y: y[0] != 0),
    "TopKV2": ((0,), lambda x, y: y[1]),
}


def _view(tensor):
    return np.asarray(memoryview(tensor))


def _overwrite(tensor, values):
    """Changes a tensor in place, behind the back of any tape that has recorded it."""
    target = _view(tensor)
    values = np.ascontiguousarray(values, target.dtype)
    assert values.nbytes == target.nbytes
    ctypes.memmove(target.ctypes.data, values.ctypes.data, target.nbytes)


def _is_wide(tensor):
    return tensor.dtype in (tf.float64, tf.complex128)


def _is_power_of_two(x):
    return x.size == 1 and x.imag.item() == 0 and abs(np.frexp(x.real.item())[0]) == 0.5


def _softmax_gradient(op, gradient):
    """As in float32. TensorFlow's for float64 cancels less, and has an argmax that ties in a masked row."""
    return (gradient - tf.reduce_sum(gradient * op.outputs[0], -1, True)) * op.outputs[0]


class _Observer:
    """Sees each eager op of a run. With `rng` it adds noise, and holds it to the plain run's decisions."""

    def __init__(self, program, plain=None, rng=None, strength=0.0, parts_twins=False):
        self._program, self._plain, self._rng = program, plain, rng
        self._format = _FORMATS.get(program.dtype, _DOUBLE)
        self._noise = self._format.noise * strength
        self._is_whole = {}  # by tensor
        self._in_doubt = (
            set()
        )  # positions from a top-k that met a near tie, which matters only if they are read
        self._decisions = []
        self._parts_twins, self._minuends = parts_twins, []
        self._is_busy = False
        self._doubt = None
        self._expects_nan = "rows without a value" in program.features

    def run(self):
        dtype = self._program.dtype if "int" in self._program.dtype else widest(self._program.dtype)
        function, variables = self._program.instance(dtype, through_strings=tf.identity)
        gradients = {"Softmax": {"type": _softmax_gradient}} if self._program.has_tight_bounds else {}
        op_callbacks.add_op_callback(self._observe)
        try:
            with np.errstate(all="ignore"), mock.patch.dict(ops._gradient_registry._registry, gradients):
                results = self._program.results(function, variables, dtype)
        finally:
            op_callbacks.remove_op_callback(self._observe)
        if self._doubt:
            raise UndecidableError(self._doubt)
        if self._expects_nan and any(np.isnan(value).any() for value in results.values()):
            raise UndecidableError("a result is NaN")
        self.exact = {name for name, value in results.items() if self._whole(value)}
        return {name: value.numpy() for name, value in results.items()}

    def _observe(self, op, inputs, attrs, outputs, op_name=None, graph=None):
        if self._is_busy or self._doubt:
            return
        self._is_busy = True
        try:
            self._visit(tf.compat.as_str(op), list(inputs), attrs, outputs)
        except UndecidableError as error:  # TensorFlow may be calling from C
            self._doubt = str(error)
        finally:
            self._is_busy = False

    def _visit(self, op, inputs, attrs, outputs):
        def again(operands):
            given = [x for pair in zip(attrs[::2], attrs[1::2]) if pair[1] is not None for x in pair]
            return execute.quick_execute(op, len(outputs), operands, tuple(given), context.context())

        if any(x._id in self._in_doubt for x in inputs):
            raise UndecidableError("a near tie in TopKV2")
        if op in _DECISIONS and _is_wide(inputs[0]):
            self._decide(op, inputs, outputs, again)
        if op in _UPDATES and _is_wide(inputs[1]):
            self._update(op, *inputs)
        for output in filter(_is_wide, outputs):
            if op in _MOVES:
                self._is_whole[output._id] = all(map(self._whole, inputs))
            elif op in _GIVE_WHOLE and not output.dtype.is_complex:
                self._is_whole[output._id] = bool(np.abs(_view(output)).max(initial=0) <= self._format.whole)
            else:
                self._round(op, inputs, output, again)

    def _whole(self, tensor):
        if tensor._id not in self._is_whole:  # an argument, a constant or a variable's first value
            if tensor.dtype == tf.resource:
                return self._program.has_whole_variables
            if not _is_wide(tensor):
                return not tensor.dtype.is_floating
            x = _view(tensor)
            self._is_whole[tensor._id] = bool(np.all((x == np.round(x)) & (np.abs(x) <= self._format.whole)))
        return self._is_whole[tensor._id]

    def _update(self, op, handle, value):
        stored = tf.raw_ops.ReadVariableOp(resource=handle, dtype=value.dtype)
        x = _view(stored)
        is_small = np.abs(x).max(initial=0) <= self._format.whole
        self._is_whole[handle._id] = bool(self._whole(handle) and self._whole(value) and is_small)
        if op != "AssignVariableOp" and not self._is_whole[handle._id]:
            self._disturb(stored, np.abs(x))

    def _round(self, op, inputs, output, again):
        y = _view(output)
        size = np.abs(y)
        if op in _SUMS:
            size, scale = _sum_errors(op, inputs, again)
        else:
            scale = _errors(op, [_view(x) for x in inputs if _is_wide(x)], size)
        largest = size.max(initial=0, where=np.isfinite(size))
        if largest > self._format.huge or (np.isnan(y).any() and not self._expects_nan):
            raise UndecidableError(f"{op} overflows or gives NaN")
        if self._program.has_tight_bounds:
            scale = np.where(self._exact_entries(op, inputs, output, size), 0, scale)
        if op == "Sub":
            scale = scale + self._twins_error(inputs[0], y)
        keeps_whole = op in _KEEP_WHOLE or (op == "Pow" and not output.dtype.is_complex)  # always squares
        is_whole = keeps_whole and largest <= self._format.whole and all(map(self._whole, inputs))
        self._is_whole[output._id] = bool(is_whole)
        is_alias = any(np.may_share_memory(y, _view(x)) for x in inputs if _is_wide(x))
        # A whole sum gets noise too: another order may bring in the rounded factors that follow it.
        if not is_alias and (op in _SUMS or not is_whole):
            self._disturb(output, scale)

    def _twins_error(self, minuend, difference):
        """A value less itself is zero, unless it is computed twice. Then the value's own error is left."""
        self._minuends.append(minuend)
        if not self._parts_twins:
            return 0
        error = _view(minuend) - _view(self._plain._minuends[len(self._minuends) - 1])
        return np.where(difference == 0, np.abs(error / self._noise), 0)

    def _exact_entries(self, op, inputs, output, size):
        """Those that the program's type gives the same in any order. Swallowed scores are taken out."""
        x, y = [_view(operand) for operand in inputs if _is_wide(operand)], _view(output)
        if op in ("Mul", "RealDiv"):
            scales = x if op == "Mul" else x[1:]
            return any(map(_is_power_of_two, scales)) & (size > self._format.tiny)
        if op in ("Sum", "Mean") and self._whole(inputs[0]):
            count = np.array(x[0].size / max(y.size, 1) if op == "Mean" else 1.0)
            fits = size * count <= 2**self._format.digits
            return _is_power_of_two(count) & fits & (size <= 1.01 * np.abs(y))
        if op in _ADDITIONS and self._format is _SINGLE:
            is_swallowed = (np.abs(y - MASKED) < 16) & ((np.abs(x[0]) == -MASKED) | (np.abs(x[1]) == -MASKED))
            if is_swallowed.any():
                _overwrite(output, np.where(is_swallowed, MASKED, y))
            return is_swallowed
        return False

    def _disturb(self, tensor, scale):
        if self._rng is None:
            return
        y = _view(tensor)
        # Equal numbers round alike, so part of the noise is common to all entries.
        noise = self._rng.standard_normal(y.shape, np.float32) + self._rng.standard_normal()
        if tensor.dtype.is_complex:
            noise = noise + 1j * self._rng.standard_normal(y.shape)
        amplitude = self._noise * scale + np.sign(self._noise) * self._format.tiny * (scale > 0)
        _overwrite(tensor, np.where(np.isfinite(y) & np.isfinite(scale), y + amplitude * noise, y))

    def _decide(self, op, inputs, outputs, again):
        positions, decide = _DECISIONS[op]
        operands = [inputs[i] for i in positions]
        outcome = np.array(decide([_view(x) for x in operands], [_view(y) for y in outputs]))
        index = len(self._decisions)
        self._decisions.append((operands, all(map(self._whole, operands)), outcome))
        if self._plain is None:
            # XLA ranks zeros by their signs, which a reordered sum does not keep.
            if op == "TopKV2" and (_view(outputs[0]) == 0).any():
                self._in_doubt.add(outputs[1]._id)
            return
        plain_operands, is_exact, plain_outcome = self._plain._decisions[index]
        if is_exact:
            replaced = dict(zip(positions, plain_operands))
            for output, exact in zip(outputs, again([replaced.get(i, x) for i, x in enumerate(inputs)])):
                if not np.may_share_memory(_view(output), _view(inputs[0])):
                    _overwrite(output, _view(exact))
        elif not np.array_equal(outcome, plain_outcome, equal_nan=True):
            if op != "TopKV2":
                raise UndecidableError(f"a near tie in {op}")
            self._in_doubt.add(outputs[1]._id)


def _errors(op, operands, size):
    """Each entry's error in roundings, given the result's magnitude. Zero where it is exact."""
    if op in _ADDITIONS:
        return size * ((operands[0] != 0) & (operands[1] != 0))
    if op == "Mul":
        return size * ((operands[0] != 1) & (operands[1] != 1))
    if op == "RealDiv":
        return size * (operands[0] != operands[1])
    if op == "Softmax":
        return size * (2 - np.log(size + 1e-320))
    if op == "MatrixTriangularSolve":
        return size + size.max(-2, keepdims=True, initial=0)
    return size + (op in _ABSOLUTE)


def _sum_errors(op, inputs, again):
    """The sum of the terms' magnitudes, and the rounding error, which grows with the number of terms."""

    def applied(change):
        operands = [tf.constant(change(_view(x)), x.dtype) if _is_wide(x) else x for x in inputs]
        return np.abs(_view(again(operands)[0]))

    size, terms = applied(np.abs), applied(lambda x: (x != 0).astype(np.float64))
    if op == "Mean":
        return size, size * (1 + np.sqrt(terms * _view(inputs[0]).size / max(size.size, 1)) / 8)
    factors = sum(not np.isin(_view(x), (0, 1)).all() for x in inputs) if op in _PRODUCT_SUMS else 1
    return size, size * (1 + np.sqrt(terms) / 8) * ((terms > 1) | (factors > 1))


class Reference:
    """Raises UndecidableError, now or when refined, for a program that cannot be judged."""

    def __init__(self, program):
        self._program, self._plain, self._pairs = program, _Observer(program), 0
        self.values = self._plain.run()
        number = _FORMATS.get(program.dtype, _DOUBLE)
        self.bounds = {
            name: np.nan_to_num(number.noise * np.abs(value) + number.tiny, posinf=0)
            for name, value in self.values.items()
        }
        self.refine(1)

    def refine(self, pairs):
        """A pair of runs takes the same noise with both signs, so one of them crosses any nearby edge.

        More runs only widen the bounds, so a result that is within them needs no more.
        """
        for _ in range(pairs):
            strength = (1, 1, 1, 0.25)[self._pairs % 4]
            self._pairs += 1
            self._widen(strength, parts_twins=False)
            if self._program.has_tight_bounds and self._pairs % 4 == 2:
                with suppress(UndecidableError):  # something discontinuous reads them, so they must not part
                    self._widen(strength, parts_twins=True)

    def _widen(self, strength, parts_twins):
        runs = [
            _Observer(self._program, self._plain, np.random.default_rng(self._pairs), s, parts_twins).run()
            for s in (strength, -strength)
        ]
        for name, noisy in (item for run in runs for item in run.items()):
            with np.errstate(invalid="ignore"):
                self.bounds[name] = np.fmax(self.bounds[name], np.abs(noisy - self.values[name]))

    def misses(self, name, got, want=None):
        """Which entries are further from the reference's, or from `want`, than rounding explains."""
        want = self.values[name] if want is None else want
        with np.errstate(invalid="ignore"):
            is_near = np.abs(got - want) <= self.bound(name)
        return ~(is_near | (got == want) | (np.isnan(got) & np.isnan(want)))

    def bound(self, name):
        return self.bounds[name] * (name not in self._plain.exact)

"""Writes a program a line at a time. Each line is run at once, which checks it and gives its shape."""

import math
import re
from functools import partial

import numpy as np
import tensorflow as tf

from generator.program import Input, as_state, as_tensor, namespace, widest

# What TensorFlow raises for a line that does not suit its operands, and a step for too few axes.
UNSUITABLE = (tf.errors.OpError, TypeError, ValueError, LookupError, ZeroDivisionError, NotImplementedError)


class Size(int):
    """An extent in each of the calls. It counts as the first, and prints as code that suits them all."""

    def __new__(cls, each, expression):
        size = super().__new__(cls, each[0])
        size.each, size.is_open = tuple(each), len(set(each)) > 1
        size.text = expression if size.is_open else str(each[0])
        return size

    def __repr__(self):
        return self.text


def _in_call(size, call):
    return size.each[call] if isinstance(size, Size) else size


class Builder:
    """`data` is "whole" for small whole numbers, which tie; "real"; or "wide" for awkward magnitudes."""

    def __init__(self, rng, dtype, data, sizes, most_elements, is_compiled):
        self.rng, self.dtype, self.data, self.sizes = rng, tf.as_dtype(dtype), data, sizes
        self.most_elements, self.is_compiled = most_elements, is_compiled
        self.lines, self.features, self.inputs, self.state = [], [], {}, {}
        self.visible = []  # the tensors that the next line may use
        self.largest = 1  # elements in any tensor
        self.depth = 0  # of blocks around the next line
        self.steps = []  # to choose from, as pairs of a name and a function
        self._scopes = [{**namespace(dtype), "rows": rows} for rows in sizes[0].each]
        self._count = 0
        self._awkward = self.pick(
            ["marked", "marked", "timestamps", "timestamps", "large", "small", "spread"]
        )

    def pick(self, choices):
        choices = sorted(choices) if isinstance(choices, set) else list(choices)
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        return self.pick(self.sizes)

    def axis(self, shape):
        return int(self.rng.integers(-len(shape), len(shape)))

    def axes(self, shape):
        return [axis for axis in range(len(shape)) if self.chance(0.5)] or [self.axis(shape)]

    def name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def shape(self, name):
        shapes = [scope[name].shape for scope in self._scopes]
        return tuple(Size(each, f"tf.shape({name})[{axis}]") for axis, each in enumerate(zip(*shapes)))

    def magnitude(self, name):
        return max(float(np.abs(scope[name].numpy()).max(initial=0)) for scope in self._scopes)

    def fresh(self, *shape, data=None):
        """The name of a new input."""
        return self._bind(self._numbers(shape, data or self.data))

    def near(self, name):
        """A new input that differs from this tensor only in its last few bits."""

        def draw(call, shape):
            values = self._scopes[call][name].numpy().astype(widest(self.dtype.name))
            step = self.closeness * np.where(values == 0, 1, values)
            return self._rounded(values + step * self.rng.uniform(-1, 1, shape))

        return self._bind(self._input(self.shape(name), draw, f"near {name}"))

    @property
    def closeness(self):
        """The relative distance of what `near` gives."""
        return (
            2 if self.dtype.is_integer else {2: 2.0**-6, 4: 2.0**-18, 8: 2.0**-44}[self.dtype.real_dtype.size]
        )

    def indices(self, high, *shape):
        """A new input of integers below `high`, or at times a constant."""
        reach = self.pick([1, 1, 1, 0.1])  # a few classes may take everything
        found = self._input(
            shape,
            lambda call, s: self.rng.integers(0, max(_in_call(high, call) * reach, 1), s, np.int32),
            "indices",
        )
        is_fixed = None not in found.shape and not getattr(high, "is_open", False)
        if is_fixed and 0 < found.arrays[0].size <= 12 and self.chance(0.4):
            return f"tf.constant({found.arrays[0].tolist()})"
        return self._bind(found)

    def like(self, shape):
        """An earlier tensor that broadcasts to this shape, or a new input that does."""
        fitting = [
            name
            for name in self.visible
            if len(own := self.shape(name)) <= len(shape)
            if all(m in (1, n) for m, n in zip(own[::-1], shape[::-1]))
        ]
        if fitting and self.chance(0.6):
            return self.pick(fitting)
        return self.fresh(*(n if self.chance(0.6) else 1 for n in shape))

    def variable(self, *shape):
        initial = self._numbers(shape, "whole" if self.data == "whole" else "real")
        if None in initial.shape:
            raise ValueError("a variable has one shape")
        return self._bind_state("v", initial)

    def generator(self):
        return self._bind_state("g", int(self.rng.integers(100)))

    def add(self, expression):
        name = self.name("t")
        return self.write([f"{name} = {expression}"], name)

    def define(self, expression):
        """Names a tensor that other steps cannot use, and that may have any type and any values."""
        name = self.name("u")
        line = f"{name} = {expression}"
        for scope in self._scopes:
            exec(line, scope)
        self.largest = max(self.largest, math.prod(self.shape(name)))
        self.lines.append(line)
        return name

    def write(self, lines, result):
        """Runs lines that define `result`, and keeps them if it is finite and of a manageable size."""
        code = compile("\n".join(lines), "<program>", "exec")
        for scope in self._scopes:
            exec(code, scope)
            value = scope[result]
            if not isinstance(value, tf.Tensor) or value.dtype != self.dtype or value.shape.rank > 4:
                raise TypeError("not a tensor of the program's type")
            if value.shape.num_elements() > self.most_elements:
                raise ValueError("too many elements")
        if not self.magnitude(result) <= self._ceiling():
            raise ValueError("too large")
        self.largest = max(self.largest, math.prod(self.shape(result)))
        self.lines += lines
        self.visible.append(result)
        return result

    def attempt(self, feature, step, operand):
        """Gives the step's result. One that does not suit the operand leaves no trace, and gives None."""
        before = list(self.lines), list(self.visible), list(self.features), self.largest, self.depth
        try:
            result = step(self, operand, self.shape(operand) if operand else ())
            result = result if result in self.visible else self.add(result)
        except UNSUITABLE:
            self.lines, self.visible, self.features, self.largest, self.depth = before
            return None
        self.features.append(feature)
        return result

    def extend(self, operand, count):
        """Applies this many random steps in a row."""
        for _ in range(count):
            tries = (self.attempt(*self.pick(self.steps), operand) for _ in range(6))
            operand = next(filter(None, tries), operand)
        return operand

    def mark(self):
        return len(self.lines), len(self.visible)

    def cut(self, mark):
        """Takes back the lines since the mark, indented for use in a block. Their tensors go out of sight."""
        lines = [f"    {line}" for line in self.lines[mark[0] :]]
        del self.lines[mark[0] :], self.visible[mark[1] :]
        return lines

    def finished(self, outputs):
        """The lines with a last one that returns these, and the inputs and the state that they use."""
        lines = [*self.lines, "return {" + ", ".join(f"'{name}': {name}" for name in outputs) + "}"]
        words = set(re.findall(r"\w+", "\n".join(lines)))
        inputs, state = (
            {k: v for k, v in named.items() if k in words} for named in (self.inputs, self.state)
        )
        if "rows" in words:
            lines.insert(0, f"rows = tf.shape({next(iter(inputs))})[0]")
        return lines, inputs, state

    def uses(self, name):
        return len(re.findall(rf"\b{name}\b", "\n".join(self.lines)))

    def _ceiling(self):
        if self.data == "wide":
            return float(self.dtype.max) / 100
        return 1000 if self.dtype.size == 2 else 10**6

    def _input(self, shape, draw, description):
        shapes = [tuple(_in_call(n, call) for n in shape) for call in range(len(self._scopes))]
        if max(map(math.prod, shapes)) > self.most_elements:
            raise ValueError("too many elements")
        arrays = [np.asarray(draw(call, s)) for call, s in enumerate(shapes)]
        return Input(arrays, tuple(n[0] if len(set(n)) == 1 else None for n in zip(*shapes)), description)

    def _numbers(self, shape, data):
        if data == "wide":
            data = self._awkward if self.chance(0.7) else "real"

        part = _DATA.get(data) or partial(_DATA_BY_TYPE[data], self.dtype.real_dtype)

        def draw(_, shape):
            values = part(self.rng, shape)
            return self._rounded(values + 1j * part(self.rng, shape) if self.dtype.is_complex else values)

        return self._input(shape, draw, data)

    def _rounded(self, values):
        """So that the float64 reference starts from the same numbers."""
        return np.asarray(values).astype(self.dtype.as_numpy_dtype).astype(widest(self.dtype.name))

    def _bind(self, found):
        name = self.name("x")
        self.inputs[name] = found
        for scope, array in zip(self._scopes, found.arrays):
            scope[name] = as_tensor(array, self.dtype)
        return name

    def _bind_state(self, prefix, initial):
        name = self.name(prefix)
        self.state[name] = initial
        for scope in self._scopes:
            scope[name] = as_state(initial, self.dtype)
        return name


def _marked(rng, shape):
    """Some of the first column is missing, and says so with a huge number."""
    values = rng.standard_normal(shape)
    if values.ndim:
        column = values[..., :1] if values.ndim > 1 else values
        column[rng.random(column.shape) < 0.5] = -1e9
    return values


def _timestamps(rng, shape):
    """The last column holds seconds since 1970, from a few days."""
    values = rng.standard_normal(shape)
    if values.ndim:
        column = values[..., -1:] if values.ndim > 1 else values
        column[...] = rng.choice([0.9e9, 1.7e9, 1.7e9 + 86400], column.shape)
    return values


_DATA = {
    "whole": lambda rng, shape: rng.integers(-2, 3, shape),
    "real": lambda rng, shape: rng.standard_normal(shape),
    "large": lambda rng, shape: 1e5 * (1 + rng.random(shape)),
    "small": lambda rng, shape: 1e-6 * rng.standard_normal(shape),
    "spread": lambda rng, shape: rng.standard_normal(shape) * 10 ** rng.uniform(-6, 6, shape),
    "marked": _marked,
    "timestamps": _timestamps,
    "slight": lambda rng, shape: 2.0**-13 * rng.choice([-1, 1], shape) * rng.uniform(1, 2, shape),
    "orthonormal": lambda rng, shape: np.linalg.qr(rng.standard_normal(shape))[0],
}


def _huge(dtype, rng, shape):
    """Any two of one sign overflow when added."""
    if not dtype.is_floating:
        raise TypeError("integers wrap around")
    return float(dtype.max) * rng.choice([-1, 1], shape) * rng.uniform(0.51, 0.65, shape)


def _offset(dtype, rng, shape):
    """Whole numbers that lie close together, far from zero. Unless they are halves, 64 add up exactly."""
    return {2: 2**6, 4: 2**17, 8: 2**43}[dtype.size] + rng.integers(-2, 3, shape)


_DATA_BY_TYPE = {"huge": _huge, "offset": _offset}

"""A generated function, with its arguments and options and the way in which it is called."""

import textwrap
from dataclasses import dataclass

import numpy as np
import tensorflow as tf


@dataclass
class Input:
    arrays: list  # one for each call: int32 for indices, and otherwise 64-bit
    shape: tuple  # None where the calls differ
    description: str


def through_strings(x):
    """Gives back integers by way of ops that XLA cannot compile."""
    return tf.strings.to_number(tf.strings.as_string(x), tf.int32)


def finite(x):
    """NaN becomes 3, and an infinity 5."""
    marks = tf.cast(tf.where(tf.math.is_nan(x), 3, 5), x.dtype)
    return tf.where(tf.math.is_finite(x), x, marks)


def widest(dtype):
    return "complex128" if "complex" in dtype else "float64" if "float" in dtype else "int64"


def as_tensor(array, dtype):
    if array.dtype != np.int32:
        array = array.astype(tf.as_dtype(dtype).as_numpy_dtype)
    return tf.constant(array)


def namespace(dtype):
    """The names that a program's lines may use."""
    functions = {"T": tf.linalg.matrix_transpose, "finite": finite, "through_strings": through_strings}
    return {"tf": tf, "np": np, "dtype": tf.as_dtype(dtype), **functions}


def as_state(initial, dtype):
    """A variable from its first value, or a random generator from its seed."""
    if isinstance(initial, int):
        return tf.random.Generator.from_seed(initial, alg="philox")
    return tf.Variable(as_tensor(initial.arrays[0], dtype))


@dataclass
class Program:
    dtype: str
    lines: list[str]
    inputs: dict[str, Input]
    state: dict[str, Input | int]
    calls: list[int]  # which of the inputs' arrays each call takes
    options: dict  # for `tf_xopt.function`
    features: list[str]
    has_tape_outside: bool
    has_graph_outside: bool  # whether a `tf.function` with the same signature makes the calls
    has_tight_bounds: bool = False  # whether the reference spares more of the ops that happen to be exact

    @property
    def source(self):
        return f"def f({', '.join(self.inputs)}):\n" + textwrap.indent("\n".join(self.lines), "    ")

    @property
    def signature(self):
        if not any(None in x.shape for x in self.inputs.values()):
            return None
        types = [t.dtype for t in self.arguments(0)]
        return [tf.TensorSpec(x.shape, dtype) for x, dtype in zip(self.inputs.values(), types)]

    @property
    def has_whole_variables(self):
        return all(isinstance(x, int) or x.description == "whole" for x in self.state.values())

    def arguments(self, call, dtype=None):
        arrays = [x.arrays[call] for x in self.inputs.values()]
        return [as_tensor(array, dtype or self.dtype) for array in arrays]

    def instance(self, dtype=None, **names):
        """The Python function, and the variables that it uses, which are new."""
        dtype = dtype or self.dtype
        if "seeded draw" in self.features:
            tf.random.set_seed(1)
        state = {name: as_state(initial, dtype) for name, initial in self.state.items()}
        scope = {**namespace(dtype), **state, **names}
        exec(self.source, scope)
        return scope["f"], {name: v for name, v in state.items() if isinstance(v, tf.Variable)}

    def results(self, function, variables, dtype=None):
        """Makes every call. Gives the outputs, their gradients and the variables' values, by name."""
        results = {}
        for count, call in enumerate(self.calls):
            arguments = self.arguments(call, dtype)
            if self.has_tape_outside:
                named = {**dict(zip(self.inputs, arguments)), **variables}
                sources = {name: x for name, x in named.items() if not x.dtype.is_integer}
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    found = dict(function(*arguments))
                gradients = tape.gradient(found, sources, unconnected_gradients="zero")
                found |= {f"the gradient for {name}": g for name, g in gradients.items()}
            else:
                found = dict(function(*arguments))
            for name, value in (found | variables).items():
                results[f"{name} of call {count}"] = tf.convert_to_tensor(value)
        return results

    def __str__(self):
        notes = [f"dtype = {self.dtype}, options = {self.options}"]
        for name, x in (self.inputs | self.state).items():
            if isinstance(x, int):
                notes.append(f"{name}: tf.random.Generator.from_seed({x})")
            else:
                shapes = dict.fromkeys(str(list(x.arrays[call].shape)) for call in self.calls)
                notes.append(f"{name}: {' then '.join(shapes)}, {x.description}")
        if self.signature:
            notes.append(f"input_signature: {[list(spec.shape) for spec in self.signature]}")
        where = " from a tf.function" * self.has_graph_outside + " under a tape" * self.has_tape_outside
        notes.append(f"called {len(self.calls)} time(s){where}")
        return "".join(f"# {note}\n" for note in notes) + self.source

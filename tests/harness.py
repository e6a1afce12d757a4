"""Runs a function beside its rewritten form, and gives tests what they need to see what was done."""

import json
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from comparison import assert_close as assert_close
from comparison import assert_computes as assert_computes
from forcing import always_rewritten

import tf_xopt
from tf_xopt.runtime.source import Source

EXAMPLES = Path(__file__).parents[1] / "examples"


def normal(*shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.standard_normal(shape)
    if tf.as_dtype(dtype).is_complex:
        values = values + 1j * rng.standard_normal(shape)
    return tf.cast(values, dtype)


def integers(high, *shape, dtype="int32", seed=0):
    return tf.cast(np.random.default_rng([seed, *shape]).integers(0, high, shape), dtype)


def distances(x, y):
    return tf.reduce_sum((x[:, None] - y[None]) ** 2, -1)


def kernel(x, y):
    return tf.exp(-0.5 * distances(x, y))


def kernel_product(x, y, v):
    return kernel(x, y) @ v


def kernel_arguments(n=203, m=151, dtype="float32"):
    return normal(n, 3, dtype=dtype), normal(m, 3, dtype=dtype, seed=1), normal(m, 2, dtype=dtype)


def with_gradients(loss):
    def step(*args):
        sources = [a for a in args if a.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value = loss(*args)
        return value, [tf.convert_to_tensor(g) for g in tape.gradient(value, sources)]

    return step


def op_counts(graph_def):
    nodes = [
        *graph_def.node,
        *(node for function in graph_def.library.function for node in function.node_def),
    ]
    return Counter(node.op for node in nodes)


@dataclass
class Rewritten:
    function: object
    report: dict

    def messages(self, pass_name, kind="rewritten"):
        entries = self.report["entries"]
        return [e["message"] for e in entries if e["pass_name"] == pass_name and e["kind"] == kind]

    @property
    def loops(self):
        return [entry["loop"] for entry in self.report["entries"] if "loop" in entry]

    @property
    def outer_loops(self):
        return [loop for loop in self.loops if not loop["depth"]]

    @property
    def peak(self):
        return self.report["peak_bytes_after"]

    @property
    def flops(self):
        return self.report["flops_after"]


def split_reports(folder):
    """Of the reports that `dump_to` wrote, those with a loop."""
    reports = [json.loads(path.read_text()) for path in sorted(Path(folder).glob("*/report.json"))]
    return [report for report in reports if any("loop" in entry for entry in report["entries"])]


def plan(fn, *args, **options):
    function = tf_xopt.function(fn, autograph=False, **options)
    report = tf_xopt.Report(function.explain(*args)._proto, None)  # without the plans for other limits
    return Rewritten(function, json.loads(report.to_json()))


@always_rewritten()
def check(fn, *args, tolerance=None, **options):
    """Asserts that the rewritten function gives what the plain one does on the same back end.

    An entry passes if it is within `tolerance` times stock's, or as close as rounding allows.
    """
    rewritten = plan(fn, *args, **options)
    is_compiled = options.get("jit_compile", True)
    stock = tf.function(fn, autograph=False, jit_compile=is_compiled)
    assert_close(rewritten.function(*args), stock(*args), tolerance, lambda: stock(*args), is_compiled)
    if len(rewritten.loops) > 1 and rewritten.report["jit_compile"] and not rewritten.messages("partition"):
        assert operands_at_run_time(rewritten.function, args) >= operands_at_run_time(stock, args)
    return rewritten


def operands_at_run_time(function, args):
    """XLA makes constants of the others, and compiles again whenever one changes."""
    module = function.experimental_get_compiler_ir(*args)("hlo")
    return module[module.index("\nENTRY") :].count(" parameter(")


def convert(fn, *args, **options):
    """Like `check` for a function of tensors, but through a GraphDef. Returns the result's ops."""
    concrete = tf.function(fn, autograph=False).get_concrete_function(*args)
    inputs, outputs = ([t.name for t in tensors] for tensors in (concrete.inputs, concrete.outputs))
    graph_def, _ = tf_xopt.optimize_graph_def(concrete.graph.as_graph_def(), outputs, **options)
    got = run_graph_def(graph_def, dict(zip(inputs, args)), outputs)
    assert_computes(got, lambda: tf.nest.flatten(concrete(*args)))
    ops = op_counts(graph_def) - op_counts(
        tf.compat.v1.GraphDef(library=concrete.graph.as_graph_def().library)
    )
    ops["Identity"] -= len(outputs)
    return +Counter({op: count for op, count in ops.items() if op not in ("Const", "Placeholder")})


def run_graph_def(graph_def, feeds, outputs):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        return session.run(list(outputs), {name: np.asarray(value) for name, value in feeds.items()})


def imported(fn, *args, is_compiled=True):
    """The function's source and its graph in our own form."""
    concrete = tf.function(fn, autograph=False).get_concrete_function(*args)
    source = Source(concrete, is_compiled)
    return source, source.graph(source.arguments(concrete.graph.inputs, {}))


def quietly(call, *args, **kwargs):
    """For thresholds so low that some tensors are bound to stay above them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tf_xopt.XoptWarning)
        return call(*args, **kwargs)

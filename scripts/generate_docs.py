#!/usr/bin/env python3
"""Writes the manual's tables of options, passes and ops, its worked example and its predictions."""

import re
import tempfile
from collections import defaultdict
from pathlib import Path

import tensorflow as tf

import tf_xopt
from tf_xopt import options, pipeline
from tf_xopt.backends.profiles import H100, cluster_for
from tf_xopt.graph.ir import INTERNAL
from tf_xopt.passes import CHOICES, PIPELINE
from tf_xopt.proto import options_pb2
from tf_xopt.rules import FAMILIES
from tf_xopt.runtime.source import Source
from tf_xopt.sizes import format_seconds, format_size

DOCS = Path(__file__).resolve().parent.parent / "docs"


def option_rows():
    yield "Option", "Value", "Meaning"
    for name, field in options.FIELDS.items():
        marks = field.GetOptions().Extensions
        kinds = {field.TYPE_BOOL: "switch", field.TYPE_INT64: "number", field.TYPE_STRING: "text"}
        choices = ", ".join(f"`{choice}`" for choice in marks[options_pb2.choices])
        value = "size" if marks[options_pb2.is_size] else choices or kinds[field.type]
        yield f"`{name}`", value, options.help_for(name)


def op_rows():
    yield "Can be cut along", "Ops"
    groups = defaultdict(list)
    for family in FAMILIES:
        groups[family.splits] += [op for op in family.ops if not op.startswith(INTERNAL)]
    yield from ((splits, ", ".join(sorted(ops))) for splits, ops in sorted(groups.items()) if ops)


def pass_rows():
    yield "Name", "What it does"
    yield from ((f"`{name}`", summary) for name, summary in CHOICES.items())


def table(rows):
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def worked_example():
    """The plan and the loop of the program on the page."""
    [program] = re.findall(r"```python\n(.*?)```", (DOCS / "how-it-works.md").read_text("utf-8"), re.DOTALL)
    with tempfile.TemporaryDirectory() as folder:
        exec(
            program.replace('"dump"', "folder, autograph=False"),
            {"tf": tf, "tf_xopt": tf_xopt, "folder": folder},
        )
        files = [Path(folder, "variation.0", name) for name in ("plan.txt", "8-split.txt")]
        return [f"```\n{file.read_text('utf-8').rstrip()}\n```\n" for file in files]


def kernel_product(x, v):
    return tf.exp(-0.5 * tf.reduce_sum((x[:, None] - x[None]) ** 2, -1)) @ v


def kernel_gradient(x, v):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.reduce_sum(v * kernel_product(x, v))
    return tape.gradient(energy, x)


def nearest_neighbours(queries, points):
    scores = 2 * tf.matmul(queries, points, transpose_b=True) - tf.reduce_sum(points**2, -1)
    return tf.math.top_k(scores, 10).indices


PREDICTED = {
    "Kernel product, 10⁵ points": (kernel_product, [10**5, 3], [10**5, 1]),
    "Kernel product, 10⁶ points": (kernel_product, [10**6, 3], [10**6, 1]),
    "Kernel product, 10⁷ points": (kernel_product, [10**7, 3], [10**7, 1]),
    "Its gradient, 10⁷ points": (kernel_gradient, [10**7, 3], [10**7, 1]),
    "Ten nearest of 10⁷ points in 128 dimensions, for 10⁶ queries": (
        nearest_neighbours,
        [10**6, 128],
        [10**7, 128],
    ),
}
GPUS, GPUS_PER_WORKER = (8, 64, 512), 8


def prediction_rows():
    yield "Predicted", "1 GPU", *(f"{count} GPUs" for count in GPUS)
    settings = options.with_environment(options.from_keywords({"device": "gpu:h100", "memory_limit": "20GB"}))
    clusters = [None, *(cluster_for(H100, count, count // GPUS_PER_WORKER) for count in GPUS)]
    for name, (function, *shapes) in PREDICTED.items():
        concrete = tf.function(function, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes))
        source = Source(concrete, is_compiled=True)
        graph = source.graph(source.arguments(concrete.graph.inputs, {}))
        alone, *spread = (pipeline.optimize(graph, settings, cluster=c).report._proto for c in clusters)
        cells = (
            f"{format_seconds(report.seconds_after)} ({alone.seconds_after / report.seconds_after:.0f}×), "
            f"{format_size(report.received_bytes)}"
            for report in spread
        )
        yield name, format_seconds(alone.seconds_after), *cells


def pages():
    """Each page's path, with the text that it should have."""
    order = " → ".join(["import", *(f"`{each.name}`" for each in PIPELINE), "export"])
    parts = {
        "options": [table(option_rows()), table(pass_rows())],
        "ops": [table(op_rows())],
        "spreading": [table(prediction_rows())],
        "how-it-works": [f"{order}\n", *worked_example()],
    }
    for name, texts in parts.items():
        path = DOCS / f"{name}.md"
        around = re.split(
            r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", path.read_text("utf-8"), flags=re.DOTALL
        )
        yield path, "".join(before + text for before, text in zip(around, [*texts, ""], strict=True))


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, "utf-8")

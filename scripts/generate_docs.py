#!/usr/bin/env python3
"""Writes the manual's tables of options, passes and ops, and its worked example."""

import re
import tempfile
from collections import defaultdict
from pathlib import Path

import tensorflow as tf

import tf_xopt
from tf_xopt import options
from tf_xopt.graph.ir import INTERNAL
from tf_xopt.passes import CHOICES, PIPELINE
from tf_xopt.proto import options_pb2
from tf_xopt.rules import FAMILIES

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


def pages():
    """Each page's path, with the text that it should have."""
    order = " → ".join(["import", *(f"`{each.name}`" for each in PIPELINE), "export"])
    parts = {
        "options": [table(option_rows()), table(pass_rows())],
        "ops": [table(op_rows())],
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

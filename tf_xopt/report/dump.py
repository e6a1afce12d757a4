"""Writes the report, the plan, and the graph after each pass, for `dump_to`."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path

from tf_xopt.graph.ir import Graph
from tf_xopt.graph.printer import as_dot, as_text
from tf_xopt.passes.split.plan import printing
from tf_xopt.passes.split.plan.plan import Plan
from tf_xopt.report import Report


def write(root: str, stages: Mapping[str, Graph], plan: Plan | None, report: Report) -> None:
    """Each graph gets a new folder, so nothing is overwritten."""
    name = re.sub(r"[^A-Za-z0-9_]+", "_", next(iter(stages.values())).name)[:80]
    try:
        Path(root).mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            folder = Path(root, f"{name}.{number}")
            try:
                folder.mkdir()
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise ValueError(f"dump_to: cannot make a folder in {root!r}: {error.strerror}") from None
    files = {"report.txt": f"{report}\n", "report.json": report.to_json(), "report.html": report.to_html()}
    if plan:
        files["plan.txt"] = printing.as_text(plan)
    for number, (stage, graph) in enumerate(stages.items()):
        files[f"{number}-{stage}.txt"], files[f"{number}-{stage}.dot"] = as_text(graph), as_dot(graph)
    for file, text in files.items():
        (folder / file).write_text(text, encoding="utf-8")

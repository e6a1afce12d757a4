"""Writes the recorded results into the manual, as tables and plots."""

import json
import re
from collections import defaultdict
from pathlib import Path

from benchmarks.sweeps import SWEEPS

RESULTS = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs"
POOLED = "stock with oneDNN"
ENGINES = ("tf_xopt", "by hand", "stock XLA", POOLED, "TensorFlow")


def load(suite):
    path = RESULTS / f"{suite}.json"
    return json.loads(path.read_text()) if path.exists() else []


def by_name(suite):
    groups = defaultdict(list)
    for record in load(suite):
        groups[record["case"]["name"]].append(record)
    return groups


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def megabytes(size):
    return f"{size / 1e6:.0f}" if size >= 9.5e6 else f"{size / 1e6:.1f}"


def speed_table():
    def cell(record):
        if "seconds" not in record:
            return ""
        milliseconds = float(f"{1e3 * record['seconds']:.3g}")
        memory = "" if record["case"]["engine"] == POOLED else f", {megabytes(record['bytes'])} MB"
        return f"{milliseconds:,g} ms{memory}"

    rows = []
    for name, records in by_name("speed").items():
        found = {record["case"]["engine"]: record for record in records}
        peers = [f"{engine} {cell(record)}" for engine, record in found.items() if engine not in ENGINES]
        stock = found["stock XLA"] if "seconds" in found["stock XLA"] else found["TensorFlow"]
        firsts = " / ".join(f"{record['first_seconds']:.1f}" for record in (found["tf_xopt"], stock))
        rows.append([f"`{name}`", *(cell(found[engine]) for engine in ENGINES), "; ".join(peers), firsts])
    return table(["Workload", *ENGINES, "Other libraries", "First call, s: ours / stock"], rows)


def memory_table():
    def cell(r):
        sizes = (r["case"]["limit"], r.get("predicted_bytes"), r.get("bytes"))
        return " / ".join("refused" if size is None else megabytes(size) for size in sizes)

    rows = [[f"`{name}`", *map(cell, records)] for name, records in by_name("memory").items()]
    return table(["Workload", "Low", "Middle", "High"], rows)


def planning_table():
    rows = [
        [
            f"`{r['case']['name']}`",
            f"{r['ops']:,}",
            r["outcome"],
            f"{r['tracing_seconds']:.1f}",
            f"{r['seconds']:.1f}",
        ]
        for r in load("planning")
    ]
    return table(["Graph", "Ops", "Outcome", "Tracing, s", "Planning, s"], rows)


def curves_table():
    def way(case):
        detail = f" within {megabytes(case['limit'])} MB" if "limit" in case else ""
        return case["engine"] + detail + (f", {case['size']} at a time" if "size" in case else "")

    def figures(r):
        if "seconds" not in r:
            return [r["skipped"], "", ""]
        return [megabytes(r["bytes"]), f"{r['seconds']:.1f}", f"{r['pooled_seconds']:.1f}"]

    rows = [[f"`{r['case']['name']}`", way(r["case"]), *figures(r)] for r in load("curves")]
    return table(["Network", "Way", "MB", "Seconds", "Seconds with oneDNN"], rows)


def tuning_text():
    path = RESULTS / "tuning.txt"
    return f"```\n{path.read_text()}```" if path.exists() else ""


def plot_sweeps():
    import matplotlib.pyplot as plt

    groups = by_name("sweeps")
    figure, rows = plt.subplots(
        len(groups), 2, figsize=(9, 2.3 * len(groups)), layout="constrained", squeeze=False
    )
    for panels, (name, records) in zip(rows, groups.items()):
        for panel, (key, unit, label) in zip(panels, [("seconds", 1, "seconds"), ("bytes", 1e6, "MB")]):
            for engine in dict.fromkeys(record["case"]["engine"] for record in records):
                own = [r for r in records if r["case"]["engine"] == engine and key in r]
                values = [max(r[key] / unit, key == "bytes") for r in own]
                panel.loglog(
                    [r["case"]["size"] for r in own],
                    values,
                    "o--" if engine == "unmerged" else "o-",
                    label=engine,
                )
            panel.set(title=name, xlabel=SWEEPS[name].axis, ylabel=label)
            panel.set_xticks(SWEEPS[name].sizes, map(str, SWEEPS[name].sizes))
            panel.set_xticks([], minor=True)
        panels[0].legend(fontsize="small")
    figure.savefig(DOCS / "sweeps.png", dpi=80)


def plot_curves():
    import matplotlib.pyplot as plt

    groups = by_name("curves")
    figure, [panels] = plt.subplots(1, len(groups), figsize=(9, 3.4), layout="constrained", squeeze=False)
    for panel, (name, records) in zip(panels, groups.items()):
        for engine in dict.fromkeys(record["case"]["engine"] for record in records):
            own = [r for r in records if r["case"]["engine"] == engine and "seconds" in r]
            points = sorted((r["bytes"] / 1e6, r["pooled_seconds"]) for r in own)
            panel.plot(*zip(*points), "o-", label=engine)
        panel.set(title=name, xlabel="MB", ylabel="seconds with oneDNN", ylim=(0, 1.1 * panel.get_ylim()[1]))
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
    panels[0].legend(fontsize="small")
    figure.savefig(DOCS / "curves.png", dpi=80)


def update_manual():
    """Each table replaces what stands between its markers."""
    texts = {
        "speed": speed_table(),
        "memory": memory_table(),
        "planning": planning_table(),
        "curves": curves_table(),
        "tuning": tuning_text(),
    }
    for name, text in texts.items():
        for page in DOCS.glob("*.md"):
            marked = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
            page.write_text(re.sub(marked, rf"\g<1>{text}\n\2", page.read_text(), flags=re.DOTALL))
    if load("sweeps"):
        plot_sweeps()
    if load("curves"):
        plot_curves()

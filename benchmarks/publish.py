"""Writes the recorded results into the manual, as tables and plots."""

import re

from benchmarks import speed_tables, tuning_tables
from benchmarks.large import LARGE
from benchmarks.markdown import machines, megabytes, table
from benchmarks.records import ROOT, by_name, load
from benchmarks.sweeps import SWEEPS

DOCS = ROOT / "docs"


def machines_table():
    suites = "memory", "sweeps", "curves", "planning"
    return table(["Suite", "Measured on"], [[f"`{suite}`", machines(load(suite))] for suite in suites])


def large_table():
    def row(r):
        case = LARGE[r["case"]["name"]]
        figures = ["", r.get("skipped")]
        if "seconds" in r:
            measured = f"{r['seconds']:.0f} s, {megabytes(r['bytes'])} MB"
            figures = [f"{r['bytes_as_written'] / 1e9:.0f} GB", measured]
        return [case.title, f"{megabytes(case.limit)} MB", *figures, r["machine"]]

    header = ["Program", "Limit", "Predicted as written", "Measured, on the plain allocator", "Machine"]
    return table(header, map(row, load("large")))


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
    """Each table replaces what stands between its markers. One that lacks records is left as it is."""
    texts = {
        "machines": machines_table(),
        "memory": memory_table(),
        "planning": planning_table(),
        "curves": curves_table(),
        "tuning": tuning_tables.text(),
    }
    if missing := speed_tables.unrecorded():
        print(f"The speed tables are left as they are, until these have run: {' '.join(missing)}")
    else:
        texts |= speed_tables.texts()
    if missing := [name for name in LARGE if name not in by_name("large")]:
        print(f"The table of large cases is left as it is, until these have run: {' '.join(missing)}")
    else:
        texts["large"] = large_table()
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        old = new = page.read_text()
        for name, text in texts.items():
            new = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\g<1>{text}\n\2", new, flags=re.DOTALL)
        if new != old:
            page.write_text(new)
    if load("sweeps"):
        plot_sweeps()
    if load("curves"):
        plot_curves()

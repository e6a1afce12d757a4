"""A report's figure for stock's memory, beside the recorded measurement. It plans, and runs nothing."""

import json

import tf_xopt
from benchmarks import speed
from benchmarks.markdown import megabytes, table
from benchmarks.records import load


def measured():
    """The bytes that stock took, by workload."""
    cases = ((record["case"], record.get("bytes")) for record in load("speed"))
    return {c["name"]: size for c, size in cases if size and c["engine"] == speed.stock_engine(c["name"])}


def report(name):
    workload = speed.COMPARED[name]
    program = workload.build()
    function = tf_xopt.function(program.fn, jit_compile=workload.stock_jit, disable_passes="all")
    return function.explain(*program.args)


def row(name, size):
    data = json.loads(report(name).to_json())
    figures = data["peak_bytes_before"], data["counted_bytes_before"]
    return [f"`{name}`", megabytes(size), *(f"{megabytes(n)} ({n / size:.2f}×)" for n in figures)]


if __name__ == "__main__":
    header = ["Workload", "Measured", "Estimate", "Cautious count"]
    print(table(header, [row(name, size) for name, size in measured().items()]))

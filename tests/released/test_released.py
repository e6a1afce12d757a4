"""What the release ddae7ec stored opens whole. `store.py` made the files."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
from comparison import assert_computes
from google.protobuf import json_format
from harness import op_counts, run_graph_def
from released.store import LIMIT, TUNED, TUNING, V, X, Y, kernel_product

import tf_xopt
from tf_xopt.cli.main import main
from tf_xopt.converter import files
from tf_xopt.proto import report_pb2
from tf_xopt.proto.tuning_pb2 import Ranking
from tf_xopt.tuning import cache, ranking, tuner

STORED = Path(__file__).with_name("ddae7ec")


@pytest.fixture
def xopt(capsys):
    def run(*words):
        status, printed = main(list(map(str, words))), capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


def fields(value, path=""):
    """The type of each leaf, by its path."""
    if isinstance(value, dict):
        return {leaf for name, item in value.items() for leaf in fields(item, f"{path}.{name}")}
    if isinstance(value, list):
        return {leaf for item in value for leaf in fields(item, path)}
    return {(path, type(value))}


def test_a_report_parses_and_its_fields_keep_their_meaning(xopt, tmp_path):
    text = (STORED / "report.json").read_text()
    old = json.loads(text)
    # The JSON spells a kind in lower case. An unknown field or kind is an error.
    proto = json_format.Parse(
        re.sub(r'(?<="kind": ")\w+', lambda kind: kind[0].upper(), text), report_pb2.Report()
    )
    assert (proto.peak_bytes_after, proto.entries[-1].loop.tile) == (45240, 32)
    graph = tf.function(kernel_product).get_concrete_function(X, Y, V).graph
    (tmp_path / "graph").write_bytes(graph.as_graph_def().SerializeToString())
    new = json.loads(xopt("explain", tmp_path / "graph", "--format=json", f"--memory_limit={LIMIT}"))
    assert fields(old) <= fields(new)
    for name in ("format_version", "name", "device", "jit_compile", "memory_limit"):
        assert new[name] == old[name]
    assert new["flops_before"] == pytest.approx(old["flops_before"], rel=0.5)
    assert new["largest_tensors"][0].items() >= old["largest_tensors"][0].items()
    for report in (old, new):
        [loop] = [entry["loop"] for entry in report["entries"] if "loop" in entry]
        assert loop["tile"] * loop["trips"] + loop["remainder"] == loop["extent"]
        assert (loop["results"], loop["recomputed"], loop["depth"]) == (["matmul"], [], 0)
        assert 0 < report["peak_bytes_after"] <= report["memory_limit"]


@pytest.fixture
def stored_cache(tmp_path, monkeypatch):
    """On the platform that it was measured on."""
    monkeypatch.setenv("XOPT_CACHE", str(shutil.copytree(STORED / "cache", tmp_path / "cache")))
    device, machine, version = cache.load(cache.RANKING, Ranking).platform.split(", ")
    monkeypatch.setattr(tuner.devices, "model_name", lambda _: device)
    monkeypatch.setattr(tuner.platform, "machine", lambda: machine)
    monkeypatch.setattr(tuner.tf, "__version__", version.removeprefix("TensorFlow "))


@pytest.mark.filterwarnings("error::tf_xopt.XoptWarning")
def test_a_tuning_cache_is_read(stored_cache, xopt, tmp_path):
    loops, learnt = cache.loops(), cache.load(cache.RANKING, Ranking)
    assert [len(loop.measurements) for loop in loops.values()] == [3, 3]
    assert set(learnt.weights) <= set(ranking.features(next(iter(loops.values())).measurements[0]))
    assert "Wrote 2 loops" in xopt("tune", "--fit", "--export", tmp_path / "new/arrays")
    assert len(list(tmp_path.glob("new/arrays/*/*.npz"))) == 4


def test_a_tuning_cache_is_hit(stored_cache, monkeypatch):
    rows, options = TUNED[0]
    monkeypatch.setattr(tuner, "_seconds", lambda *_: pytest.fail("a candidate was timed again"))
    [stored] = [loop for loop in cache.loops().values() if loop.measurements[0].tile_shape[0] == rows]
    report = tf_xopt.function(kernel_product, **TUNING, **options).explain(X[:rows], Y, V)
    [loop] = [entry["loop"] for entry in json.loads(report.to_json())["entries"] if "loop" in entry]
    assert loop["tile"] == min(stored.measurements, key=lambda m: m.seconds).tile


def test_its_measurements_are_used_where_the_planner_now_starts_from_another_tile(stored_cache, monkeypatch):
    rows, options = TUNED[1]
    monkeypatch.setattr(tuner, "_seconds", lambda *_: pytest.fail("a candidate was timed again"))
    settings = TUNING | options | {"autotune_candidates": 1}  # not all stored tiles fit the limit any more
    [stored] = [loop for loop in cache.loops().values() if loop.measurements[0].tile_shape[0] == rows]
    report = tf_xopt.function(kernel_product, **settings).explain(X[:rows], Y, V)
    [loop] = [entry["loop"] for entry in json.loads(report.to_json())["entries"] if "loop" in entry]
    assert loop["tile"] in [m.tile for m in stored.measurements]


def test_a_converted_graph_runs_and_converts_again(xopt, tmp_path):
    assert "peak memory" in xopt("explain", STORED / "graph.pb").lower()
    xopt(
        "convert",
        STORED / "graph.pb",
        tmp_path / "again.pb",
        "--jit_compile=false",
        "--memory_limit=200KB",
        "--verify",
    )
    for path in (STORED / "graph.pb", tmp_path / "again.pb"):
        graph_def = files.read(path).proto
        assert op_counts(graph_def)["StatelessWhile"]
        [got] = run_graph_def(graph_def, {"x:0": X, "y:0": Y, "v:0": V}, ["Identity:0"])
        assert_computes(got, kernel_product, X, Y, V)


@pytest.mark.parametrize("name", ["converted", "saved"])
def test_a_saved_model_runs_and_converts_again(name, xopt, tmp_path):
    flags = ["--memory_limit=200KB", "--max_unknown_dim=300"]
    assert "peak memory" in xopt("explain", STORED / name, *flags).lower()
    xopt("convert", STORED / name, tmp_path / "again", *flags, "--verify")
    for path in (STORED / name, tmp_path / "again"):
        assert op_counts(files.read(path).graph_defs[0])["StatelessWhile"]
        loaded = tf.saved_model.load(str(path))
        loaded.v.assign(2 * V)
        assert_computes(loaded.f(X), kernel_product, X, Y, 2 * V)
        got = loaded.signatures["serving_default"](x=X[:7])["output_0"]
        assert_computes(got, kernel_product, X[:7], Y, 2 * V)

import hashlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_computes, kernel_arguments, kernel_product, plan

import tf_xopt
from tf_xopt.cli.main import main
from tf_xopt.proto.tuning_pb2 import CacheFile, Measurement, Ranking, TunedLoop
from tf_xopt.tuning import cache, tuner

X, Y, V = kernel_arguments()
OPTIONS = {"memory_limit": "100KB", "autotune": True, "autotune_candidates": 3}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XOPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def timed(monkeypatch):
    """Stands in for the clock, making each sample far faster than the last."""
    samples = {}
    monkeypatch.setattr(
        tuner, "_seconds", lambda sample, *_: samples.setdefault(sample, 1e-3 ** (len(samples) + 1))
    )
    return samples


def test_tuning_repeats_no_side_effect(jit, capsys):
    calls = tf.Variable(0)

    def fn(x):
        calls.assign_add(1)
        return kernel_product(x, Y, V)

    assert_computes(tf_xopt.function(fn, jit_compile=jit, **OPTIONS)(X), kernel_product, X, Y, V)
    [loop] = cache.loops().values()
    assert calls.numpy() == 1
    assert len(loop.measurements) == 3
    assert all(m.seconds > 0 and m.peak_bytes < 100_000 for m in loop.measurements)
    assert all(len(m.round_seconds) > 1 and m.work for m in loop.measurements)
    assert "3 candidates" in capsys.readouterr().err


def test_the_winner_is_used_and_cached(timed):
    [analytic] = plan(kernel_product, X, Y, V, memory_limit="100KB").loops
    first, second = (plan(kernel_product, X, Y, V, **OPTIONS).loops for _ in range(2))
    [loop] = cache.loops().values()
    assert len(timed) == 3
    assert first == second
    assert first[0]["tile"] == loop.measurements[-1].tile != analytic["tile"] == loop.measurements[0].tile
    plan(kernel_product, X[:200], Y, V, **OPTIONS)
    assert len(timed) == 6


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-40], lambda data: b"", lambda data: data.replace(b"Exp", b"Ext")]
)
def test_a_damaged_entry_is_ignored_with_a_warning(damage, timed, folder):
    plan(kernel_product, X, Y, V, **OPTIONS)
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(tf_xopt.XoptWarning, match="damaged"):
        plan(kernel_product, X, Y, V, **OPTIONS)
    assert len(timed) == 6
    assert len(cache.loops()) == 1


def test_an_entry_of_format_1_opens(folder):
    payload = bytes.fromhex("0a0166 1a0b 0807 21000000000000f83f")
    folder.mkdir()
    Path(folder, "a.pb").write_bytes(
        b"\x08\x01\x12\x10" + payload + b"\x1a\x20" + hashlib.sha256(payload).digest()
    )
    assert cache.load("a", TunedLoop) == TunedLoop(
        workload="f", measurements=[Measurement(tile=7, seconds=1.5)]
    )
    Path(folder, "a.pb").write_bytes(CacheFile(format_version=2).SerializeToString())
    with pytest.warns(tf_xopt.XoptWarning, match="later release"):
        assert cache.load("a", TunedLoop) is None


def test_a_loop_that_was_stored_with_other_candidates_is_not_timed_again(timed, folder):
    """The list of candidates, and so the file's name, can change with the limit and with the release."""
    first = plan(kernel_product, X, Y, V, **OPTIONS).loops
    [path] = folder.iterdir()
    path.rename(folder / "loop-another.pb")
    assert plan(kernel_product, X, Y, V, **OPTIONS).loops == first
    assert len(timed) == 3
    plan(kernel_product, X, Y, V, jit_compile=False, **OPTIONS)
    assert len(timed) >= 6


def test_a_device_that_is_not_here_is_not_tuned_for():
    if tf.config.get_visible_devices("GPU"):
        pytest.skip("it is here")
    [message] = plan(kernel_product, X, Y, V, device="gpu", **OPTIONS).messages("split", "left_alone")
    assert "not here" in message


def test_later_candidates_are_compared_by_way_of_the_best_so_far(monkeypatch):
    """The machine is ten times as slow the second time."""
    for pace, count in (1, 2), (10, 4):
        monkeypatch.setattr(tuner, "_seconds", lambda sample, *_, pace=pace: pace * sample.facts.tile)
        plan(kernel_product, X, Y, V, **OPTIONS | {"autotune_candidates": count})
    [loop] = cache.loops().values()
    assert len(loop.measurements) == 4
    assert [m.seconds for m in loop.measurements] == pytest.approx([m.tile for m in loop.measurements])


def test_samples_share_their_operands(monkeypatch):
    operands = set()
    monkeypatch.setattr(
        tuner.tf_internals, "call_raw", lambda _, inputs: operands.add(tuple(map(id, inputs)))
    )
    plan(kernel_product, X, Y, V, **OPTIONS)
    assert len(operands) == 1


def test_measurements_without_rounds_or_work_are_still_used(timed):
    first = plan(kernel_product, X, Y, V, **OPTIONS).loops
    [(key, loop)] = cache.loops().items()
    for measurement in loop.measurements:
        del measurement.round_seconds[:]
        measurement.work.clear()
    cache.store(key, loop)
    assert plan(kernel_product, X, Y, V, **OPTIONS).loops == first
    assert len(timed) == 3


def test_a_stored_model_orders_the_candidates(timed, folder):
    def tiles():
        plan(kernel_product, X, Y, V, **OPTIONS)
        [(key, loop)] = cache.loops().items()
        (folder / f"{key}.pb").unlink()
        return loop.platform, [m.tile for m in loop.measurements]

    platform, analytic = tiles()
    cache.store(cache.RANKING, Ranking(platform="another", weights={"size": 100}))
    assert tiles()[1] == analytic
    cache.store(cache.RANKING, Ranking(platform=platform, weights={"size": 100}))
    first, *learnt = tiles()[1]
    assert first == analytic[0]
    assert max(learnt) < min(analytic)


def test_tune_fit_and_export(timed, tmp_path, capsys):
    assert main(["tune", "--fit"]) == 1
    graph = tf.function(kernel_product).get_concrete_function(X, Y, V).graph
    (tmp_path / "graph").write_bytes(graph.as_graph_def().SerializeToString())
    plan(kernel_product, X[:200], Y, V, **OPTIONS)
    timed.clear()  # or every later time would round to no nanoseconds at all
    assert (
        main(["tune", str(tmp_path / "graph"), "--memory_limit=100KB", "--fit", f"--export={tmp_path}"]) == 0
    )
    assert "No model is stored" in capsys.readouterr().out
    assert cache.load(cache.RANKING, Ranking) is None
    tile, layout = (np.load(min((tmp_path / collection).iterdir())) for collection in ("tile", "layout"))
    nodes, configurations = len(tile["node_opcode"]), len(tile["config_runtime"])
    assert (tile["node_feat"].shape, tile["config_feat"].shape) == ((nodes, 140), (configurations, 24))
    assert len(tile["edge_index"])
    assert tile["config_runtime"][:3].tolist() == [10**6, 10**3, 1]
    assert (tile["edge_index"][:, 0] > tile["edge_index"][:, 1]).all()
    assert tile["config_runtime_normalizers"].tolist() == [tile["config_runtime"][0]] * configurations
    assert layout["node_config_feat"].shape == (
        len(layout["config_runtime"]),
        len(layout["node_config_ids"]),
        18,
    )


def test_functions_of_one_name_are_different_workloads(timed):
    for fn in (lambda x: kernel_product(x, Y, V), lambda x: kernel_product(x, Y, tf.concat([V, V], 1))):
        plan(fn, X, **OPTIONS)
    assert len({loop.workload for loop in cache.loops().values()}) == 2

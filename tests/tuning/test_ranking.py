import math
import re

import pytest

from tf_xopt.cli.main import main
from tf_xopt.proto.tuning_pb2 import Measurement, Ranking, TunedLoop
from tf_xopt.tuning import cache, evaluation, ranking


@pytest.fixture
def fit(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XOPT_CACHE", str(tmp_path))

    def run(loops):
        for number, each in enumerate(loops):
            cache.store(f"loop-{number}", each)
        assert main(["tune", "--fit"]) == 0
        return capsys.readouterr().out, cache.load(cache.RANKING, Ranking)

    return run


def loop(workload, slope):
    """Larger tiles are predicted to be a little faster. In truth, time also grows with this power of size."""
    sizes = [(4**power, 1 - power / 50) for power in range(13, 7, -1)]
    facts = [Measurement(tile=9, tile_bytes=n, predicted_seconds=t, seconds=t * n**slope) for n, t in sizes]
    return TunedLoop(workload=workload, platform="here", measurements=facts)


def test_top_k_error():
    assert [evaluation.top_k_error([2, 1, 3], [5, 6, 4], k) for k in (1, 2, 3, 9)] == [0.5, 0.25, 0, 0]


def test_the_noise_floor_is_the_error_of_half_of_the_rounds_in_the_other():
    def floor(*rounds):
        return evaluation.noise_floor(
            TunedLoop(measurements=[Measurement(round_seconds=r) for r in rounds]), 1
        )

    assert floor([1, 2, 1, 2], [3, 3]) == 0
    assert floor([2, 5], [3, 4]) == (0.25 + 0.5) / 2
    assert floor([1, 2], [3]) is floor([], []) is None


def test_a_model_that_wins_is_stored(fit):
    output, model = fit([loop(name, 0.3) for name in "abc"])
    assert re.search(r"analytic +K=1: 60\d.*\n +learnt +K=1: +0.0%(?s:.*)model wins", output)
    assert min(loop("d", 0.3).measurements, key=lambda m: ranking.score(m, model)).tile_bytes == 4**8


def test_a_model_that_only_suits_the_workloads_it_saw_is_not(fit):
    output, model = fit([*[loop("a", 0.3)] * 6, loop("b", -0.01), loop("c", -0.01)])
    assert "does not win" in output
    assert model is None


@pytest.mark.parametrize(("platform", "is_kept"), [("here", False), ("elsewhere", True)])
def test_a_loss_retires_the_platforms_earlier_model(fit, platform, is_kept):
    cache.store(cache.RANKING, Ranking(platform=platform, weights={"size": 1}))
    assert bool(fit([loop(name, 0) for name in "abc"])[1].weights) == is_kept


def test_the_weights_of_format_1_keep_their_meaning():
    candidate = Measurement(
        tile=4, tile_bytes=8 * 10**6, predicted_seconds=2, is_nested=True, has_product=True
    )
    size = math.log(2) / 2
    own = {"size": size, "size squared": size**2 / 2, "nested": 1, "not turned": 1, "narrow": 0.5}
    values = {"predicted": math.log(2), **own, **{f"{name} with a product": x for name, x in own.items()}}
    for name, value in values.items():
        assert ranking.score(candidate, Ranking(weights={name: 1})) == pytest.approx(math.log(2) + value)


def test_the_model_learns_from_where_the_work_goes():
    """The candidates differ in nothing else."""

    def candidate(ragged):
        work = {"total": 2, "map: row not in 8s": 2 * ragged}
        return Measurement(tile=9, predicted_seconds=1, seconds=1 + ragged / 5, work=work)

    model = ranking.fit([TunedLoop(measurements=[candidate(0), candidate(1)])])
    assert ranking.score(candidate(0.2), model) < ranking.score(candidate(0.7), model)

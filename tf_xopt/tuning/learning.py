"""Fits a ranking model to the cached measurements, and puts it to use only if it wins."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from tf_xopt.proto.tuning_pb2 import Ranking, TunedLoop
from tf_xopt.tuning import cache, ranking
from tf_xopt.tuning.evaluation import Evaluation

_LEAST_WORKLOADS = 3


def learn(loops: Collection[TunedLoop]) -> str:
    """For the platform with the most loops. It says what it did."""
    [(platform, _)] = Counter(loop.platform for loop in loops).most_common(1)
    usable = [loop for loop in loops if loop.platform == platform]
    if len({loop.workload for loop in usable}) < _LEAST_WORKLOADS:
        return f"No model is stored for {platform}: tune {_LEAST_WORKLOADS} functions or more to test one on."
    evaluation = Evaluation(usable)
    if evaluation.is_win:
        cache.store(cache.RANKING, ranking.fit(usable))
        return f"{evaluation}\nThe learnt model wins. It now orders the candidates on {platform}."
    earlier = cache.load(cache.RANKING, Ranking)
    if earlier and earlier.platform == platform:
        cache.store(cache.RANKING, Ranking(platform=platform))
    return f"{evaluation}\nThe learnt model does not win. The analytic order is used on {platform}."

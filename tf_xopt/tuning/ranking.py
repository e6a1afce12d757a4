"""A small model, learnt from measurements, that orders a loop's candidates."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tf_xopt.proto.tuning_pb2 import Measurement, Ranking, TunedLoop
from tf_xopt.tuning.work import TOTAL

_RIDGE = 2.0


def features(candidate: Measurement) -> Mapping[str, float]:
    """Stored models know these by name, so none may change its meaning. One that is absent is zero."""
    size = math.log(max(candidate.tile_bytes, 1) / 4e6) / 2
    own = {
        "size": size,
        "size squared": size**2 / 2,
        "nested": candidate.is_nested,
        "not turned": not candidate.is_turned,
        "narrow": 1 / math.sqrt(max(candidate.tile, 1)),
    }
    return {
        "predicted": math.log(candidate.predicted_seconds),
        "long and not turned": candidate.tile > 256 and not candidate.is_turned,
        "small": candidate.tile_bytes < 2**19,
        **own,
        **{f"{name} with a product": value * candidate.has_product for name, value in own.items()},
        **_shares(candidate),
    }


def _shares(candidate: Measurement) -> Mapping[str, float]:
    """Each part of the work as a share of the whole, for its family of ops and for all families together."""
    parts, shares = dict(candidate.work), defaultdict[str, float](float)
    if total := parts.pop(TOTAL, 0):
        shares[TOTAL] = math.log(total / candidate.predicted_seconds)
        for name, seconds in parts.items():
            for each in {name, name.rpartition(": ")[2]}:
                shares[each] += seconds / total
    return shares


def score(candidate: Measurement, ranking: Ranking | None) -> float:
    """Lower is faster. The learnt part is a correction to the analytic model."""
    terms = (ranking.weights.get(name, 0) * x for name, x in features(candidate).items()) if ranking else ()
    return math.log(candidate.predicted_seconds) + sum(terms)


def fit(loops: Sequence[TunedLoop]) -> Ranking:
    """Ridge regression on the differences within each loop, since only those decide an order."""
    described = [[features(m) for m in loop.measurements] for loop in loops]
    names = sorted({name for candidates in described for each in candidates for name in each})
    rows, targets = [], []
    for loop, candidates in zip(loops, described):
        x = np.array([[each.get(name, 0) for name in names] for each in candidates], float)
        y = np.log([m.seconds / m.predicted_seconds for m in loop.measurements])
        # It is the order among the fast candidates that matters.
        seconds = np.array([m.seconds for m in loop.measurements])
        weight = (seconds.min() / seconds) ** 2
        rows.append((x - np.average(x, 0, weight**2)) * weight[:, None])
        targets.append((y - np.average(y, 0, weight**2)) * weight)
    x, y = np.concatenate(rows), np.concatenate(targets)
    weights = np.linalg.solve(x.T @ x + _RIDGE * np.eye(len(names)), x.T @ y)
    return Ranking(weights=dict(zip(names, weights)), platform=loops[0].platform)

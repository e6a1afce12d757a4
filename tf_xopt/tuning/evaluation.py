"""Compares the learnt order with the analytic one, on workloads that the model was not fitted to."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean, median, stdev

from tf_xopt.proto.tuning_pb2 import Ranking, TunedLoop
from tf_xopt.tuning import ranking

TOP_K = (1, 2, 3, 5)
_MOST_FOLDS = 20
ANALYTIC, LEARNT, NOISE = "analytic", "learnt", "noise floor"


def top_k_error(scores: Sequence[float], seconds: Sequence[float], k: int) -> float:
    """TpuGraphs' measure: the best time among the k first-ranked, over the best of all, minus 1."""
    ranked = sorted(range(len(scores)), key=scores.__getitem__)
    return min(seconds[i] for i in ranked[:k]) / min(seconds) - 1


def noise_floor(loop: TunedLoop, k: int) -> float | None:
    """The error of the even rounds' order in the odd rounds, and the reverse. None with too few rounds."""
    if any(len(m.round_seconds) < 2 for m in loop.measurements):
        return None
    even, odd = ([median(m.round_seconds[start::2]) for m in loop.measurements] for start in (0, 1))
    return (top_k_error(even, odd, k) + top_k_error(odd, even, k)) / 2


class Evaluation:
    """Each loop is ranked by a model that was fitted without its workload."""

    def __init__(self, loops: Sequence[TunedLoop]) -> None:
        self._loops = loops
        self.workloads = sorted({loop.workload for loop in loops})
        self._models: dict[str, Ranking] = {}
        for fold in range(min(len(self.workloads), _MOST_FOLDS)):
            held_out = self.workloads[fold::_MOST_FOLDS]
            model = ranking.fit([loop for loop in loops if loop.workload not in held_out])
            self._models |= dict.fromkeys(held_out, model)

    def errors(self, order: str, k: int) -> dict[str, list[float]]:
        """Those of each workload's loops."""
        found = defaultdict(list)
        for loop in self._loops:
            if (error := self._error(loop, order, k)) is not None:
                found[loop.workload].append(error)
        return dict(found)

    def _error(self, loop: TunedLoop, order: str, k: int) -> float | None:
        if order == NOISE:
            return noise_floor(loop, k)
        model = self._models[loop.workload] if order == LEARNT else None
        scores = [ranking.score(m, model) for m in loop.measurements]
        if order == ANALYTIC:  # the planner's choice, which is not always the least predicted time
            scores[0] = -math.inf
        return top_k_error(scores, [m.seconds for m in loop.measurements], k)

    def gain(self) -> tuple[float, float]:
        """How much lower the learnt top-1 error is, in the mean over workloads, and its standard error."""
        analytic, learnt = self.errors(ANALYTIC, 1), self.errors(LEARNT, 1)
        gains = [mean(analytic[name]) - mean(learnt[name]) for name in self.workloads]
        return mean(gains), stdev(gains) / math.sqrt(len(gains))

    @property
    def is_win(self) -> bool:
        gain, uncertainty = self.gain()
        return gain > uncertainty

    def __str__(self) -> str:
        counts = f"{len(self._loops)} loops of {len(self.workloads)} workloads"
        lines = [f"Mean top-K error over {counts}, each workload held out from fitting"]
        for order in (ANALYTIC, LEARNT, NOISE):
            errors = {k: [x for own in self.errors(order, k).values() for x in own] for k in TOP_K}
            if errors[1]:
                lines.append(f"  {order:12}" + "".join(f"  K={k}: {mean(errors[k]):5.1%}" for k in TOP_K))
        gain, uncertainty = (100 * share for share in self.gain())
        lines.append(
            f"At K=1, a workload gains {gain:.1f} points, with a standard error of {uncertainty:.1f}."
        )
        return "\n".join(lines)

"""The speed suite: its workloads, and the engines that run each."""

from benchmarks import algebra, models, peak, small
from benchmarks.peers import PEERS
from benchmarks.rivals import BY_HAND, EXECUTOR, OURS, STOCK

COMPARED = {**models.WORKLOADS, **small.WORKLOADS, **algebra.WORKLOADS}
WORKLOADS = {**COMPARED, **peak.WORKLOADS}
RACE = "race"

# Without XLA these take gigabytes, and many seconds a call.
NEED_XLA = {
    "kernel_matvec", "kernel_matvec_f64", "kernel_vecmat", "knn_l2", "knn_l1", "chamfer_grad",
    "vocabulary_loss", "sgpr",
}  # fmt: skip


def stock_engine(name):
    return STOCK if WORKLOADS[name].stock_jit else EXECUTOR


def rivals(name):
    executor = [] if name in NEED_XLA else [EXECUTOR]
    return list(dict.fromkeys([stock_engine(name), BY_HAND, *executor, *PEERS.get(name, ())]))


def cases():
    """A race gives a workload's times. Then each engine runs alone, for its memory."""
    for name in WORKLOADS:
        yield {"name": name, "engine": RACE}
        if name in COMPARED:
            for engine in (OURS, stock_engine(name), BY_HAND, *PEERS.get(name, ())):
                yield {"name": name, "engine": engine, "least_seconds": 0.5}

"""The speed suite's tables, for the manual and the README."""

import textwrap

from benchmarks import peak, records, speed
from benchmarks.markdown import machines, megabytes, milliseconds, table, times
from benchmarks.peers import PEERS
from benchmarks.rivals import BY_HAND, EXECUTOR, OURS, STOCK

LEVEL = 0.95  # a rival that takes less than this share of our time wins
HEADLINES = {
    "sum_times_vector": "`(A - HᵀH)x`, of side 3,000",
    "kernel_matvec": "Gaussian kernel times a vector, 20,000 points",
    "knn_l2": "Ten nearest neighbours in L2",
    "attention": "Causal attention",
    "attention_grad": "Causal attention with its gradients",
    "vit_step": "A vision transformer's training step",
}


class Results:
    """One workload's records: each engine in the race, and each alone."""

    def __init__(self, name, own):
        self.name, self.stock = name, speed.stock_engine(name)
        self.alone = {record["case"]["engine"]: record for record in own}
        race = self.alone.pop(speed.RACE)
        self.raced = race.get("engines") or {OURS: race}
        self.peers = [engine for engine in PEERS.get(name, ()) if engine in self.raced]

    def fastest(self, engines):
        timed = [engine for engine in engines if "ratio" in self.raced.get(engine, {})]
        return min(timed, key=lambda engine: self.raced[engine]["ratio"], default=None)

    def winners(self):
        return [engine for engine, result in self.raced.items() if result.get("ratio", 1) < LEVEL]

    def time(self, engine):
        result = self.raced.get(engine, {})
        if "seconds" not in result:
            return result.get("skipped", "")
        if engine == OURS:
            return milliseconds(result["seconds"])
        text = f"{milliseconds(result['seconds'])} ({times(result['ratio'])})"
        return f"**{text}**" if engine in self.winners() else text

    def memory(self, engine):
        result = self.alone.get(engine, {})
        return f"{megabytes(result['bytes'])} MB" if "bytes" in result else result.get("skipped", "")

    def each_peer(self, cell):
        return "<br>".join(f"{engine}: {cell(engine)}" for engine in self.peers)


def _paragraph(text):
    return textwrap.fill(text, 120, break_on_hyphens=False)


def _time_table(results):
    engines = OURS, STOCK, BY_HAND, EXECUTOR
    rows = [[f"`{r.name}`", *map(r.time, engines), r.each_peer(r.time)] for r in results]
    return table(["Workload", *engines, "Other libraries"], rows)


def _loss_table(results):
    def row(r, engine):
        result = r.raced[engine]
        spread = " to ".join(map(times, result["range"]))
        return [f"`{r.name}`", engine, times(result["ratio"]), f"{spread} in {result['rounds']} rounds"]

    unmeasured = [[f"`{r.name}`", "", r.time(OURS), ""] for r in results if "skipped" in r.raced[OURS]]
    losses = [(r, engine) for r in results for engine in r.winners()]
    losses.sort(key=lambda loss: loss[0].raced[loss[1]]["ratio"])
    header = ["Workload", "Faster rival", "tf_xopt's speed against it", "Range"]
    return table(header, unmeasured + [row(*loss) for loss in losses])


def _memory_table(results):
    def row(r):
        ours, stock = r.alone[OURS], r.alone[r.stock]
        ratio = firsts = ""
        if "seconds" in ours and "seconds" in stock:
            ratio = times(stock["seconds"] / ours["seconds"])
            firsts = f"{ours['first_seconds']:.1f} / {stock['first_seconds']:.1f}"
        limit = f"{megabytes(speed.WORKLOADS[r.name].limit)} MB"
        memory = map(r.memory, (OURS, r.stock, BY_HAND))
        return [f"`{r.name}`", limit, *memory, r.each_peer(r.memory), ratio, firsts]

    header = ["Workload", "Limit", OURS, "stock", BY_HAND, "Other libraries"]
    return table([*header, "Stock's time over ours", "First call, s: ours / stock"], map(row, results))


def _peak_table(results):
    def row(r):
        rates = {e: peak.FLOPS / 1e9 / each["seconds"] for e, each in r.raced.items() if "seconds" in each}
        cells = [f"{rates[engine]:.0f}" if engine in rates else r.time(engine) for engine in engines]
        return [r.name.removeprefix("peak_"), f"{max(rates.values(), default=0):.0f}", *cells]

    engines = STOCK, EXECUTOR, *PEERS["peak_float32"]
    return table(["Gflop/s", "Peak", *engines], map(row, results))


def _manual(results, peaks, where):
    sections = [
        _paragraph(f"Measured on {where}."),
        "### Where tf_xopt loses",
        f"Every rival that takes less than {LEVEL} of tf_xopt's time, and every workload that has no time.",
        _loss_table(results),
        "### Time",
        _paragraph(
            "On the pooled allocator. In brackets is the rival's time over tf_xopt's, and bold marks a rival "
            'that wins. "By hand" is the same result, ordered and tiled by hand and compiled by XLA. '
            "Stock XLA refuses the sparse models. TensorFlow without XLA is left out of the all-pairs "
            "programs, `vocabulary_loss` and `sgpr`, where it takes gigabytes."
        ),
        _time_table(results),
        "### Memory, and time on the plain allocator",
        _paragraph(
            "Each engine runs alone in a fresh process. Here stock pays for page faults in every call, which "
            "flatters tf_xopt. Stock is XLA, except for the sparse models."
        ),
        _memory_table(results),
        "### The machine's peak",
        f"The product of two square matrices of side {peak.SIDE:,}.",
        _peak_table(peaks),
    ]
    return "\n\n".join(sections)


def _readme(results, where):
    def row(r):
        def cell(engine):
            return ", ".join(dict.fromkeys(filter(None, [r.time(engine), r.memory(engine)])))

        peer = r.fastest(r.peers)
        return [
            HEADLINES[r.name],
            *map(cell, (OURS, STOCK, BY_HAND)),
            f"{peer}: {cell(peer)}" if peer else "",
        ]

    named = {r.name: r for r in results}
    losses = sum(bool(r.winners()) or "skipped" in r.raced[OURS] for r in results)
    text = (
        f"Time and memory of one call, on {where}. Time is on TensorFlow's pooled allocator, where stock "
        "is at its best. In brackets is the rival's time over tf_xopt's, and bold marks a rival that wins. "
        f"tf_xopt [loses to some rival](docs/benchmarks.md#where-tf_xopt-loses) on {losses} of the "
        f"{len(results)} workloads."
    )
    header = ["Program", OURS, "Stock XLA", "By hand", "Fastest other library"]
    return f"{_paragraph(text)}\n\n{table(header, (row(named[name]) for name in HEADLINES))}"


def unrecorded():
    """The workloads that have a case without a record."""
    recorded = [record["case"] for record in records.load("speed")]
    return list(dict.fromkeys(case["name"] for case in speed.cases() if case not in recorded))


def texts():
    """What goes between each pair of markers. It needs a record of every case."""
    groups, where = records.by_name("speed"), machines(records.load("speed"))
    results, peaks = ([Results(n, groups[n]) for n in names] for names in (speed.COMPARED, peak.WORKLOADS))
    return {"speed": _manual(results, peaks, where), "figures": _readme(results, where)}

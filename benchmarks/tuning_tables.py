"""Fits the ranking model to the recorded loops, with each kind held out in turn. It times nothing."""

from statistics import mean, median

from benchmarks import tuning
from benchmarks.markdown import machines, table
from tf_xopt.tuning.evaluation import ANALYTIC, LEARNT, NOISE, TOP_K, Evaluation, top_k_error


def between_runs(loops, k):
    """The error of one run's order in the other, for each loop that was timed twice, both ways round."""
    errors = []
    for key, repeat in tuning.recorded_loops(is_repeat=True).items():
        runs = [loops[key].measurements if key in loops else [], repeat.measurements]
        if [m.tile for m in runs[0]] == [m.tile for m in runs[1]]:
            first, second = ([m.seconds for m in run] for run in runs)
            errors.append((top_k_error(first, second, k) + top_k_error(second, first, k)) / 2)
    return errors


def text():
    if not (loops := tuning.recorded_loops()):
        return ""
    evaluation = Evaluation(list(loops.values()))

    def held_out(order):
        return [[x for own in evaluation.errors(order, k).values() for x in own] for k in TOP_K]

    orders = {
        "Analytic": held_out(ANALYTIC),
        "Learnt, without the loop's kind": held_out(LEARNT),
        "Noise floor: half of the rounds": held_out(NOISE),
        "Noise floor: a second run": [between_runs(loops, k) for k in TOP_K],
    }
    rows = [
        [name, str(len(by_k[0])), *(f"{mean(errors):.1%}" for errors in by_k), f"{median(by_k[0]):.1%}"]
        for name, by_k in orders.items()
        if by_k[0]
    ]
    firsts = [evaluation.errors(order, 1) for order in (ANALYTIC, LEARNT, NOISE)]
    kinds = [
        [f"`{kind}`", str(len(firsts[0][kind])), *(f"{mean(errors[kind]):.1%}" for errors in firsts)]
        for kind in evaluation.workloads
    ]
    gain, uncertainty = evaluation.gain()
    return "\n\n".join(
        [
            f"Measured on {machines(tuning.load())}.",
            table(["Order", "Loops", *(f"Mean at K={k}" for k in TOP_K), "Median at K=1"], rows),
            f"At K=1 the learnt order gains {100 * gain:.1f} points in the mean over kinds, "
            f"with a standard error of {100 * uncertainty:.1f}. By kind:",
            table(["Kind", "Loops", "Analytic", "Learnt", "Half of the rounds"], kinds),
        ]
    )


if __name__ == "__main__":
    print(text())

"""`check_memory`: asks XLA what a plan needs, and plans again if that is over the limit."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tf_xopt.errors import MemoryLimitError, XoptWarning
from tf_xopt.options import enabled_passes, overlay
from tf_xopt.pipeline import Outcome
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.proto.report_pb2 import Entry
from tf_xopt.report import Report, dump, names, progress
from tf_xopt.report.refusal import function_name, raise_the_limit, refusal, with_smallest_limit
from tf_xopt.report.summary import amended, restated, warnings_in
from tf_xopt.runtime.buffers import Caller, CannotAskError, compiled_peak
from tf_xopt.runtime.source import Source
from tf_xopt.sizes import format_size, rounded_up
from tf_xopt.tf_internals import Concrete

_MOST_RETRIES = 4
# If XLA needs this many times the predicted peak, it stores something that was expected to be fused.
_UNFORESEEN = 4


@dataclass
class Checked:
    outcome: Outcome
    function: Concrete | None = None  # the one that XLA compiled, which must be the one to run
    needed: int = 0  # in bytes, by XLA's figure


def optimize(
    plan: Callable[[Options], Outcome], options: Options, default_limit: float, source: Source, caller: Caller
) -> Checked:
    """`plan` runs the pipeline. Raises MemoryLimitError if no plan passes under a limit that the user set."""
    is_default = caller.device.target != "cpu" and bool(options.memory_limit)
    if not (options.check_memory if options.HasField("check_memory") else is_default):
        return Checked(plan(options))
    if not caller.device.is_a(options.device):
        outcome = plan(options)
        reason = "the device that it is planned for does not run it"
        return Checked(
            replace(outcome, report=_unasked(outcome.report, reason)) if options.check_memory else outcome
        )
    with progress.showing(f"planning {source.concrete.graph.name}"):
        return _Search(plan, options, int(options.memory_limit or default_limit), source, caller).run()


def for_a_file(report: Report, options: Options) -> Report:
    """Says why there was no check, if one was asked for."""
    return (
        _unasked(report, "a stored model is compiled where it is loaded") if options.check_memory else report
    )


def _unasked(report: Report, reason: str) -> Report:
    return _noted(report, Entry.LEFT_ALONE, f"XLA was not asked what it needs: {reason}")


def _noted(report: Report, kind: Entry.Kind, message: str) -> Report:
    return amended(report, Entry(kind=kind, pass_name="check_memory", message=message))


class _Search:
    def __init__(
        self, plan: Callable[[Options], Outcome], options: Options, limit: int, source: Source, caller: Caller
    ) -> None:
        self._plan, self._options, self._limit = plan, options, limit
        self._source, self._caller = source, caller
        self._can_split = "split" in enabled_passes(options)
        self._tried: dict[tuple[int, int], Checked | MemoryLimitError] = {}

    def run(self) -> Checked:
        try:
            outcome = self._plan(self._options)
        except MemoryLimitError as error:
            raise self._verified(error) from None
        try:
            first = self._tried[self._limit, 0] = self._ask(outcome)
        except CannotAskError as reason:
            return Checked(replace(outcome, report=_unasked(outcome.report, str(reason))))
        best = min([first, *self._retries(first, self._limit)], key=lambda each: each.needed)
        excess = (
            f"XLA needs {format_size(best.needed)} for the leanest plan, over the memory limit of "
            f"{format_size(self._limit)}"
        )
        is_promised = self._options.memory_limit and self._can_split and not outcome.has_selections
        if best.needed > self._limit and is_promised:
            raise self._refusal(excess, best.outcome.report)
        return self._reported(best, first, excess if best.needed > self._limit else None)

    def _refusal(self, excess: str, report: Report) -> MemoryLimitError:
        smallest = self._smallest_limit()
        why = (
            f"That is the compiler's own count for {function_name(report.name)}, with its libraries' "
            f"workspaces. The plan was predicted to take {format_size(report.peak_bytes_after)}."
        )
        remedy = raise_the_limit(smallest) if smallest else "Raise memory_limit"
        return refusal(excess, [remedy], names.wrapped(why), smallest)

    def _reported(self, best: Checked, first: Checked, excess: str | None) -> Checked:
        report, options = best.outcome.report, self._options
        if best is not first:
            message = f"planned again, as XLA needed {format_size(first.needed)} for the first plan"
            report = restated(
                report, self._limit, bool(options.tensor_size_threshold), not options.memory_limit
            )
            report = _noted(report, Entry.REWRITTEN, message)
        report = amended(report, compiled_peak=best.needed)
        if excess:
            report = _noted(report, Entry.WARNING, excess)
        for message in warnings_in(report):
            if message not in warnings_in(first.outcome.report):
                with progress.hidden():
                    warnings.warn(names.warning_of(report.name, message), XoptWarning, stacklevel=2)
        if self._options.dump_to:
            dump.write(self._options.dump_to, {"checked": best.outcome.graph}, None, report)
        return replace(best, outcome=replace(best.outcome, report=report))

    def _retries(self, last: Checked, limit: int) -> Iterator[Checked]:
        """Ever tighter plans, until one fits. The last resort is the same for every limit."""
        lower, threshold = limit, 0
        for retry in range(1, _MOST_RETRIES + 1):
            if last.needed <= limit or not self._can_split:
                return
            predicted, share = last.outcome.report.peak_bytes_after, (limit / last.needed) ** retry
            if last.needed > _UNFORESEEN * predicted:
                threshold = max(1, int(threshold * min(share, 0.5)) if threshold else limit // _UNFORESEEN)
            else:
                lower = max(1, int(min(lower, predicted) * share))
            if isinstance(attempt := self._attempt(lower, threshold), MemoryLimitError):
                break
            yield (last := attempt)
        if last.needed > limit and (leanest := self._leanest()) and leanest[0] <= limit:
            yield leanest[1]

    def _leanest(self) -> tuple[int, Checked] | None:
        """The smallest limit by the memory model, and its plan."""
        found = self._attempt(1)
        smallest = found.smallest_limit if isinstance(found, MemoryLimitError) else 1
        leanest = self._attempt(smallest) if smallest else None
        return (smallest, leanest) if smallest and isinstance(leanest, Checked) else None

    def _smallest_limit(self) -> int | None:
        """A limit under which this search ends with a plan that XLA accepts."""
        self._options = overlay(self._options, Options(dump_to=""))
        if not (leanest := self._leanest()):
            return None
        by_model, checked = leanest
        sure = rounded_up(max(by_model, checked.needed))
        # Other limits lead to other plans, some of which XLA may like better than the leanest.
        least = min(each.needed for each in self._tried.values() if isinstance(each, Checked))
        guess = max(by_model, least, self._limit + 1)
        for limit in (rounded_up(guess * margin) for margin in (1, 1.5, 4)):
            first = self._attempt(limit) if limit < sure else None
            if isinstance(first, Checked) and any(
                each.needed <= limit for each in (first, *self._retries(first, limit))
            ):
                return limit
        return sure

    def _verified(self, error: MemoryLimitError) -> MemoryLimitError:
        """The memory model's refusal, with a smallest limit that XLA agrees to."""
        self._tried[1, 0] = error  # which names the same smallest limit as any other
        if not error.smallest_limit or not (smallest := self._smallest_limit()):
            return error
        return with_smallest_limit(error, smallest)

    def _attempt(self, limit: int, threshold: int = 0) -> Checked | MemoryLimitError:
        """The plan under settings that are not the user's, about which the pipeline must not warn."""
        if (limit, threshold) not in self._tried:
            options = overlay(self._options, Options(memory_limit=limit))
            if threshold:
                options.tensor_size_threshold = min(threshold, options.tensor_size_threshold or threshold)
            if options.tensor_split_size > threshold > 0:
                options.tensor_split_size = threshold
            if limit == 1:  # only to learn the smallest limit
                options.ClearField("dump_to")
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", XoptWarning)
                    outcome = self._plan(options)
                self._tried[limit, threshold] = self._ask(outcome)
            except MemoryLimitError as error:
                self._tried[limit, threshold] = error
            except CannotAskError as reason:
                self._tried[limit, threshold] = MemoryLimitError(str(reason))
        return self._tried[limit, threshold]

    def _ask(self, outcome: Outcome) -> Checked:
        progress.step("asking XLA what the plan needs")
        function, original = self._source.function(outcome), self._source.concrete
        needed = compiled_peak(outcome, function, original, self._caller, self._options.device, self._limit)
        return Checked(outcome, function, needed)

"""Why a plan is over a memory limit and what to do about it, in the user's terms and on one screen."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tf_xopt.errors import MemoryLimitError
from tf_xopt.graph.ir import Graph
from tf_xopt.passes.split.plan.large_search import MANY_NODES
from tf_xopt.report import names
from tf_xopt.report.peak import Culprit, Held, Peak, origin_of
from tf_xopt.report.shapes import Shapes
from tf_xopt.sizes import format_size

# Whoever passes a refusal on has room for a line or two of their own.
_MOST_CHARACTERS, _MOST_LINES = 1400, 22
_MOST_ROWS = 4
_NAME_WIDTH = 32
_FOR_WORKERS = "Leave out strategy: workers hold all updates of variables at once, to agree on them first"
_LISTED_SHARE, _NOTABLE_SHARE = 1 / 50, 1 / 4  # of the peak


def refusal(
    problem: str, remedies: Sequence[str], details: Sequence[str] = (), smallest: int | None = None
) -> MemoryLimitError:
    """`details` are lines that are laid out already."""
    steps = [line for remedy in remedies for line in names.wrapped(remedy, "  - ", 3)]
    parts = [names.wrapped(f"{problem}.", most_lines=4), details, ["What to do:", *steps]]
    return MemoryLimitError("\n\n".join("\n".join(lines) for lines in parts if lines), smallest)


def function_name(name: str) -> str:
    return names.head(name, _NAME_WIDTH) or "The graph"


def raise_the_limit(smallest: int, is_coarse: bool = False) -> str:
    if is_coarse:
        size = format_size(smallest)
        return f"Raise memory_limit. A lower one may work, but the smallest limit found is {size}"
    return f"Raise memory_limit. The smallest limit that would work is {format_size(smallest)}"


def with_smallest_limit(error: MemoryLimitError, smallest: int) -> MemoryLimitError:
    """For a limit that XLA's own count calls for. A refusal ends with its smallest limit."""
    if smallest == error.smallest_limit:
        return error
    start = str(error).rpartition("\n")[0]
    advice = raise_the_limit(smallest).replace(". The", ". By XLA's own count, the")
    return MemoryLimitError(f"{start}\n  - {advice}", smallest)


@dataclass
class Excess:
    """The leanest plan that was found for a graph, which is over the limit."""

    written: Graph
    peak: Peak
    needed: float  # the limit that the plan calls for
    usable_share: float  # of a limit, the part that a plan may fill
    limit: float
    smallest: int | None  # a limit that is sure to work
    holds_updates: bool = False  # whether variables are updated only once workers have exchanged all

    def warning(self) -> str:
        culprit = self._culprit
        advice = f". {self._raise_the_limit}" if self.smallest else ""
        cause = names.with_short_names(culprit.sentence)
        return f"it needs {self._over}. {cause}{names.at(culprit.origin.locate())}{advice}"

    def error(self) -> MemoryLimitError:
        problem = f"The leanest plan found for {function_name(self.written.name)} needs {self._over}"
        remedies = [*self._smaller_tensors(), *[_FOR_WORKERS] * self.holds_updates, self._raise_the_limit]
        causes = self._causes()
        for rows in range(_MOST_ROWS, -1, -1):
            table = ["At its peak it holds:", *self._table(rows), ""] if rows else []
            error = refusal(problem, remedies, [*table, *causes], self.smallest)
            if len(str(error)) <= _MOST_CHARACTERS and str(error).count("\n") < _MOST_LINES:
                break
        return error

    @property
    def _over(self) -> str:
        about = "" if self.smallest else "about "
        return f"{about}{format_size(self.needed)}, over the memory limit of {format_size(self.limit)}"

    @property
    def _raise_the_limit(self) -> str:
        if self.smallest is None:
            return f"Raise memory_limit. None was found that is sure to work: try {format_size(self.needed)}"
        return raise_the_limit(self.smallest, len(self.written.nodes) > MANY_NODES)

    @cached_property
    def _culprit(self) -> Culprit:
        return self.peak.culprit()

    @cached_property
    def _tensors(self) -> list[Held]:
        return self.peak.tensors()

    @property
    def _bytes(self) -> float:
        return self.needed * self.usable_share

    def _table(self, most_rows: int) -> list[str]:
        """Its rows add up to the limit that the plan needs."""
        groups = names.grouped(
            self._tensors, lambda held: (held.type, held.relation, names.unnumbered(held.origin.name))
        )
        node, working = self.peak.scratch()
        parts = [
            *((sum(held.value.nbytes for held in group), _row(group), len(group)) for group in groups),
            (working, f"working memory of '{names.short(origin_of(node).name, 64)}'", 0),
        ]
        library = min(self.peak.library, self._bytes) * (self.peak.library > _NOTABLE_SHARE * self._bytes)
        rows: list[tuple[float, str]] = []
        left, others = self._bytes - library, len(self._tensors)
        for size, text, count in sorted(parts, key=lambda part: -part[0])[:most_rows]:
            if _LISTED_SHARE * self._bytes <= size <= left + 1:
                rows.append((size, text))
                left, others = left - size, others - count
        rest = f"{others:,} other tensor{'s' * (others > 1)} and " if others else ""
        rows += [(left, f"{rest}scratch space"), (library, "kept by libraries and the allocator")]
        rows = [row for row in rows if row[0] >= _LISTED_SHARE * self._bytes]
        margin = f"a safety margin, which is {1 - self.usable_share:.0%} of any limit"
        return [
            f"{format_size(size):>9}  {text}" for size, text in (*rows, (self.needed - self._bytes, margin))
        ]

    def _causes(self) -> list[str]:
        culprit, compared = self._culprit, self.peak.compared()
        lines = _paragraph(culprit.sentence, 4)
        if source := culprit.origin.locate():
            lines.append(f" {names.at(source)}")
        if compared and compared.rpartition(": ")[2] not in culprit.sentence:
            lines += _paragraph(compared, 3)
        return lines

    def _smaller_tensors(self) -> Iterator[str]:
        """What the user can change, going by the shapes of the tensors at the peak."""
        shapes, culprit = Shapes(self.written), self._culprit
        sized = [(held.value, held.value.nbytes) for held in self._tensors]
        node, working = self.peak.scratch()
        sized += [(max(node.inputs, key=lambda value: value.nbytes), working)] if node.inputs else []
        axes, of_inputs = shapes.input_axes(sized)
        of_weights = sum(size for value, size in sized if shapes.is_like_a_weight(value))
        if of_inputs >= _NOTABLE_SHARE * self._bytes:
            yield (
                "Use smaller inputs, such as a smaller batch or a shorter sequence: "
                f"{format_size(min(of_inputs, self._bytes))} of the peak grows with {' or '.join(axes)}"
            )
        whole = culprit.whole
        if whole and shapes.is_like_a_weight(whole) and whole.nbytes > self.limit:
            yield (
                f"To fit {format_size(self.limit)}, the model must be smaller: {whole.type} has the shape of "
                "a weight, and is over the limit whatever the batch"
            )
        elif of_weights >= _NOTABLE_SHARE * self._bytes:
            yield (
                f"Use a smaller model: {format_size(min(of_weights, self._bytes))} of the peak has the "
                "shapes of its weights, as their gradients do"
            )


def _row(group: Sequence[Held]) -> str:
    first = group[0]
    start = f"{f'{len(group)} x ' if len(group) > 1 else ''}{first.type}, {first.relation}"
    name = names.pattern([held.origin.name for held in group])
    return f"{start}'{names.short(name, names.COLUMNS - 13 - len(start))}'"


def _paragraph(sentence: str, most_lines: int) -> list[str]:
    return names.wrapped(f"{names.with_short_names(sentence[0].upper() + sentence[1:])}.", "", most_lines)

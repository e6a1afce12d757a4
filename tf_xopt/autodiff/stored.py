"""Plans a function that will be stored, with a backward function that stock TensorFlow can load.

The stored function calls the rewritten forward graph, and passes its results through an `IdentityN` with a
custom gradient, together with the inputs. That gradient calls the rewritten backward graph. A variable goes
through the `IdentityN` as a read of its value, which nothing else needs, so that inference drops it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tf_xopt.autodiff import residuals
from tf_xopt.autodiff.traces import Gradient, Traced
from tf_xopt.errors import MemoryLimitError
from tf_xopt.graph import steering
from tf_xopt.graph.importer import Argument
from tf_xopt.graph.ir import Graph
from tf_xopt.graph.types import RESOURCE
from tf_xopt.options import overlay
from tf_xopt.pipeline import Outcome
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.rules.state import is_repeatable, may_write
from tf_xopt.sizes import format_size

Plan = Callable[[Graph, Options], Outcome]
_HAS_BACKWARD = (
    "the gradient of this stored function is a function of its own, which this way of asking skips"
)
FIRST_ORDER_ONLY = (
    "tf_xopt: this stored function has only a first derivative. For more, wrap its Python source"
)
NOT_ASKED = "store_gradients is off"


class From(enum.Enum):
    """Where an operand of the backward graph comes from."""

    INPUT = enum.auto()
    READ = enum.auto()  # the value of the variable that is an input
    UPSTREAM = enum.auto()  # counted among the results that have a gradient
    CAPTURE = enum.auto()  # of a custom gradient
    SAVED = enum.auto()  # a result of the forward graph, counted from its first


class Backward(NamedTuple):
    outcome: Outcome
    operands: list[tuple[From, int]]
    gradient: Gradient
    # Whether its own gradient must fail: only when it runs, as a persistent tape always traces it.
    is_first_order: bool


@dataclass
class Stored:
    forward: Outcome
    backward: Backward | None = None
    obstacle: str = ""  # why a backward function that it could have used is missing

    @property
    def is_worth_storing(self) -> bool:
        """In place of the original, which TensorFlow can differentiate to any order."""
        return self.forward.is_worth_running or bool(self.backward and self.backward.outcome.is_worth_running)


class NoGradientError(Exception):
    """Its text is the reason."""


def plan_stored(
    graph: Graph, arguments: Sequence[Argument], trace: Callable[[], Traced], plan: Plan, options: Options
) -> Stored:
    """`graph` is the function of these arguments that `trace` gives, which may raise NoGradientError."""
    held = (value.type.holds or value.type for value in graph.parameters)
    if not any(type.dtype.is_inexact for type in held) or not any(v.dtype.is_inexact for v in graph.outputs):
        return Stored(plan(steering.unsteered(graph), options))
    try:
        if not options.store_gradients:
            raise NoGradientError(NOT_ASKED)
        return _with_backward(graph, arguments, trace(), plan, options)
    except NoGradientError as error:
        reason = str(error)
    return Stored(as_differentiable(graph, plan, options, f"no gradient was stored: {reason}"), None, reason)


def as_differentiable(graph: Graph, plan: Plan, options: Options, otherwise: str) -> Outcome:
    """A plan that TensorFlow either differentiates rightly by itself, or refuses to for this reason."""
    is_custom = steering.has_custom_gradients(graph)
    outcome = plan(steering.unsteered(graph) if is_custom else graph, options)
    return (
        _without_gradient(outcome, otherwise)
        if is_custom or steering.has_generated_loops(outcome.graph)
        else outcome
    )


def _with_backward(
    graph: Graph, arguments: Sequence[Argument], traced: Traced, plan: Plan, options: Options
) -> Stored:
    try:
        gradient = traced.gradient((True,) * len(arguments))
    except Exception as error:  # from any op's gradient, or the user's own
        raise NoGradientError(
            f"TensorFlow cannot differentiate it ({str(error).partition('. ')[0][:200]})"
        ) from None
    joint_arguments = gradient.arguments(arguments, graph)
    # With no write in the function, the value that it read can be read beside it.
    is_constant = not any(may_write(node) and not is_repeatable(node) for node in graph.nodes)
    if (backward := gradient.backward(joint_arguments, residuals.offered(graph), is_constant)) is None:
        raise NoGradientError(residuals.NO_DERIVATIVE)
    keys = [key for key in backward.reads if key.variable < 0 or not is_constant]
    operands = [
        *((From.INPUT, i) for i in range(len(arguments))),
        *((From.UPSTREAM, i) for i in range(len(gradient.flowing))),
        *((From.CAPTURE, i) for i in range(len(gradient.source.concrete.captured_inputs))),
        *(
            (From.SAVED, len(graph.outputs) + keys.index(k)) if k in keys else (From.READ, k.variable)
            for k in backward.reads
        ),
    ]
    forward = _forward(graph, keys, plan, options)
    lean, used = _without_unused_parameters(backward.graph)
    if any(
        i < len(arguments) and i not in traced.captured and graph.parameters[i].dtype == RESOURCE
        for i in used
    ):
        raise NoGradientError("its gradient needs a variable or a table that is an argument")
    # A second derivative would take saved values for constants, and lose custom gradients.
    is_first_order = bool(keys) or steering.has_custom_gradients(lean)
    try:
        outcome = plan(steering.unsteered(lean) if is_first_order else lean, backward.options(options))
    except MemoryLimitError as error:
        raise NoGradientError(_over_the_limit("its gradient", error)) from None
    is_first_order |= steering.has_generated_loops(outcome.graph)
    return Stored(forward, Backward(outcome, [operands[i] for i in used], gradient, is_first_order))


def _forward(graph: Graph, keys: Sequence[residuals.Key], plan: Plan, options: Options) -> Outcome:
    """The values that it saves are temporaries to whoever only wants its results."""
    saving = residuals.saving(graph, keys) if keys else graph
    saved = saving.outputs[len(graph.outputs) :]
    size = sum(value.nbytes for value in saved)
    if options.memory_limit and saved:
        if not all(value.is_static for value in saved):
            raise NoGradientError("its gradient needs values whose size depends on data")
        if size >= options.memory_limit:
            raise NoGradientError(
                f"its gradient needs {format_size(size)} of lookups, draws or old values of variables"
            )
        options = overlay(options, Options(memory_limit=options.memory_limit - size))
    try:
        outcome = plan(steering.unsteered(saving), options)
    except MemoryLimitError as error:
        if not saved:
            raise
        raise NoGradientError(_over_the_limit("keeping what its gradient needs", error, size)) from None
    is_misleading = steering.is_steered(graph) or steering.has_generated_loops(outcome.graph)
    return _without_gradient(outcome, _HAS_BACKWARD) if is_misleading else outcome


def _over_the_limit(subject: str, error: MemoryLimitError, more: int = 0) -> str:
    if error.smallest_limit is None:
        return f"{subject} cannot be held within the memory limit"
    return f"{subject} needs a memory limit of {format_size(error.smallest_limit + more)}"


def _without_gradient(outcome: Outcome, reason: str) -> Outcome:
    return replace(outcome, graph=steering.without_gradient(outcome.graph, reason))


def _without_unused_parameters(graph: Graph) -> tuple[Graph, list[int]]:
    """With the positions of those that stay. A stored gradient can capture only some handles."""
    used = [
        i
        for i, value in enumerate(graph.parameters)
        if value.dtype != RESOURCE or graph.consumers[value] or value.node in graph.awaited
    ]
    return replace(graph, parameters=[graph.parameters[i] for i in used]).pruned(), used

"""Takes over the calls of one concrete function, and runs each with a plan for its shapes and device."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf_xopt import pipeline, tf_internals
from tf_xopt.autodiff.program import Program
from tf_xopt.autodiff.traces import Traced
from tf_xopt.errors import MemoryLimitError, XoptWarning
from tf_xopt.frontends import run_time
from tf_xopt.frontends.buckets import Buckets
from tf_xopt.frontends.plans import Plans
from tf_xopt.frontends.saving import SavedForm
from tf_xopt.frontends.shape_arguments import could_decide, shape_arguments
from tf_xopt.graph.importer import Argument
from tf_xopt.graph.ir import Graph, without_collection
from tf_xopt.options import enabled_passes, overlay
from tf_xopt.passes import partition
from tf_xopt.passes.sparse.lowering import LOOKUP_OPS
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.report import Report
from tf_xopt.runtime import devices
from tf_xopt.runtime.buffers import Caller
from tf_xopt.runtime.generators import Generators
from tf_xopt.runtime.keras_layers import follow_layers
from tf_xopt.runtime.source import Source, UnreadableError, runnable, type_of
from tf_xopt.runtime.spread.calls import calling_on
from tf_xopt.runtime.spread.replicas import Replicas
from tf_xopt.tf_internals import Concrete, Tensor, placement, tapes

_TRACE = "_xopt_trace"
_INSIDE_XLA = (
    "has a strategy, and is called from a function with jit_compile=True, which XLA runs on one device. "
    "Make that one a tf_xopt.function too, or leave it uncompiled"
)
has_rewritten = threading.Event()  # any function, in this process


@dataclass
class Trace:
    """Marks a graph that will be rewritten as a whole, with the functions that it calls."""

    options: Options
    inherited_limit: int = 0  # the lowest limit among those functions
    replicas: Replicas | None = None  # those of its own strategy, or else of one that those functions have


def start_trace(graph: Any, options: Options, replicas: Replicas | None = None) -> None:
    setattr(graph, _TRACE, Trace(options, replicas=replicas))
    follow_layers(trace_of)


def trace_of(graph: Any) -> Trace | None:
    return getattr(graph, _TRACE, None)


class _Caller(threading.local):
    is_compiled: bool | None = None


_caller = _Caller()


@contextlib.contextmanager
def noting_the_caller() -> Iterator[None]:
    """For around a call in a graph. Once started, a compiled function makes any caller look compiled."""
    before, _caller.is_compiled = _caller.is_compiled, tf_internals.is_being_compiled()
    try:
        yield
    finally:
        _caller.is_compiled = before


class Dispatcher:
    def __init__(self, concrete: Concrete, trace: Trace) -> None:
        self._concrete, self._replicas = concrete, trace.replicas
        limit = trace.options.memory_limit or trace.inherited_limit or None
        self._options = overlay(trace.options, Options(memory_limit=limit))
        self._is_off = (
            not enabled_passes(self._options) and not self._options.memory_limit and not trace.replicas
        )
        placeholders = concrete.graph.inputs
        self._unsized = [i for i, t in enumerate(placeholders) if _is_unsized(t)]
        self._deciding: list[int] | None = None
        self._imported: Graph | None = None  # the graph for any inputs, until it is planned
        self._plans = Plans()
        self._saved_forms: dict[Hashable, SavedForm] = {}
        self._generators: dict[Hashable, Generators] = {}
        self._lock = threading.RLock()

    @functools.cached_property
    def _source(self) -> Source:
        has_one_plan = not self._unsized and not self._takes_small_integers
        options = self._options
        return Source(
            self._concrete, options.jit_compile, options.max_unknown_dim, has_one_plan, self._replicas
        )

    @functools.cached_property
    def _traced(self) -> Traced:
        return Traced(self._source, functools.partial(_call_planned, Trace(self._options, 0, self._replicas)))

    @functools.cached_property
    def _for_xla(self) -> Dispatcher:
        """For a compiled caller, which compiles all that it calls."""
        return Dispatcher(self._concrete, Trace(overlay(self._options, Options(jit_compile=True))))

    @functools.cached_property
    def _for_one_device(self) -> Dispatcher:
        """What is saved, or handed to XLA whole, belongs to no strategy."""
        return Dispatcher(self._concrete, Trace(self._options)) if self._replicas else self

    @property
    def _takes_small_integers(self) -> bool:
        return any(could_decide(type_of(t)) for t in self._concrete.graph.inputs)

    @functools.cached_property
    def _buckets(self) -> Buckets | None:
        is_lowered = self._options.jit_compile and "sparse" in enabled_passes(self._options)
        buckets = Buckets(self._concrete) if is_lowered and self._unsized else None
        return buckets if buckets and self._source.has_any_of(LOOKUP_OPS) else None

    def _arguments(self, inputs: Sequence[Tensor], contents: dict[int, np.ndarray]) -> list[Argument]:
        return self._source.arguments(
            inputs, contents, self._buckets.bounds(inputs) if self._buckets else None
        )

    def __call__(self, tensor_inputs: list[Tensor], captured_inputs: list[Tensor]) -> Any:
        concrete, inputs = self._concrete, tensor_inputs + captured_inputs
        if not self._is_off:
            tf_internals.note_call(concrete)
            try:
                with calling_on(self._replicas):
                    is_eager = tf.executing_eagerly()
                    outputs = self._call_eagerly(inputs) if is_eager else self._call_in_graph(inputs)
                return concrete.function_type.pack_output(outputs)
            except UnreadableError as error:
                self._give_up(error)
        return tf_internals.stock_call(concrete, tensor_inputs, captured_inputs)

    def _give_up(self, error: UnreadableError) -> Report:
        """Leaves the function to TensorFlow from now on, unless that would break a promise."""
        if self._options.strict:
            raise error
        name = self._concrete.graph.name
        report = pipeline.unchanged(name, str(error), self._options)
        warnings.warn(f"tf_xopt: {name}: {error}", XoptWarning, stacklevel=2)
        self._is_off = True
        return report

    def report(self, inputs: Sequence[Tensor]) -> Report:
        try:
            return self.program(inputs).outcome.report
        except UnreadableError as error:
            return self._give_up(error)

    def _call_eagerly(self, inputs: list[Tensor]) -> list[Tensor]:
        program, order = self.program(inputs), tapes.tape_order(inputs)
        if not (order or self._unsized or self._deciding):  # all such calls run one function
            return program(inputs, {})
        # TensorFlow instantiates a trace once for each of these.
        key = order, (device := placement.requested_device())
        generators = self._generators.get(key) or self._generators.setdefault(key, Generators(device))
        return program(inputs, {}, generators)

    def _call_in_graph(self, inputs: list[Tensor]) -> list[Tensor]:
        if self._replicas and tf_internals.is_saving():
            return self._for_one_device._call_in_graph(inputs)
        graphs = list(tf_internals.enclosing_graphs())
        outer, trace = next(((g, trace_of(g)) for g in graphs if trace_of(g)), (None, None))
        is_compiled = tf_internals.is_being_compiled() if _caller.is_compiled is None else _caller.is_compiled
        if is_compiled and self._replicas and outer is None:
            raise ValueError(f"tf_xopt: {self._concrete.graph.name} {_INSIDE_XLA}")
        if is_compiled and not self._options.jit_compile and outer is None:
            return self._for_xla._call_in_graph(inputs)
        is_sized = not any(_is_unsized(inputs[i]) for i in self._unsized)
        is_inlined = is_sized or (outer is not None and any(map(_is_unsized, outer.inputs)))
        # Sizes that the enclosing function's own arguments do not settle only show when it runs.
        can_wait = bool(graphs) and not is_compiled and not tf_internals.is_saving()
        if self._options.max_unknown_dim and not is_inlined:
            return self._add_call(inputs)
        if outer and trace and (is_inlined or not can_wait):
            limits = (trace.inherited_limit, self._options.memory_limit)
            trace.inherited_limit = min(filter(None, limits), default=0)
            trace.replicas = trace.replicas or self._replicas
            return tf_internals.call_stock_flat(self._concrete, inputs)
        if can_wait and not (is_sized and self._knows_deciding_values(inputs)):
            return run_time.call(self._traced, self.program, inputs)
        return self._add_call(inputs)

    def _add_call(self, inputs: list[Tensor]) -> list[Tensor]:
        """Where a tape is watching, the gradient that is wanted becomes part of the saved graph."""
        if tf_internals.is_saving() and not tapes.tape_order(inputs):
            return self.saved_form(inputs)(inputs)
        return self.program(inputs)(inputs, {})

    def _knows_deciding_values(self, inputs: Sequence[Tensor]) -> bool:
        return len(self._contents(inputs)) == len(self._deciding_positions(inputs))

    def _deciding_positions(self, inputs: Sequence[Tensor]) -> list[int]:
        if self._deciding is None:
            found = []
            if self._takes_small_integers:
                with without_collection():
                    found = shape_arguments(graph := self._source.graph(self._arguments(inputs, {})))
                self._imported = None if found or self._unsized else graph
            self._deciding = [i for i in found if not self._buckets or i not in self._buckets.row_splits]
        return self._deciding

    def _contents(self, inputs: Sequence[Tensor]) -> dict[int, np.ndarray]:
        values = {i: tf.get_static_value(inputs[i]) for i in self._deciding_positions(inputs)}
        return {i: np.asarray(value) for i, value in values.items() if value is not None}

    def program(self, inputs: Sequence[Tensor]) -> Program:
        """The plan for these flat arguments and captures, on the device that a call would now run on."""
        key = self._key(inputs)
        if program := self._plans.get(key):
            return program
        with self._lock, without_collection():
            if not (program := self._plans.get(key)):
                program = self._plans.add(key, Program(self._traced, *self._task(inputs)))
                if program.outcome.is_worth_running:
                    has_rewritten.set()
            return program

    def saved_form(self, inputs: Sequence[Tensor]) -> SavedForm:
        key = self._key(inputs), tf_internals.saves_custom_gradients()
        with self._lock, without_collection():
            if key not in self._saved_forms:
                self._saved_forms[key] = SavedForm(self._traced, *self._task(inputs))
            return self._saved_forms[key]

    def _key(self, inputs: Sequence[Tensor]) -> Hashable:
        buckets = self._buckets.sizes(inputs) if self._buckets else {}
        shapes = [
            (buckets[i], *inputs[i].shape[1:]) if i in buckets else _dims(inputs[i]) for i in self._unsized
        ]
        return (
            devices.current().target,
            *shapes,
            *[(i, v.tobytes()) for i, v in self._contents(inputs).items()],
        )

    def _task(self, inputs: Sequence[Tensor]) -> tuple[list[Argument], Graph, Options, Caller]:
        """What is to be planned, and for whom."""
        arguments, device = self._arguments(inputs, self._contents(inputs)), devices.current()
        graph, self._imported = self._imported or self._source.graph(arguments), None
        captures = self._concrete.captured_inputs  # which are there even if the inputs are placeholders
        inputs = [*inputs[: len(inputs) - len(captures)], *captures]
        if self._replicas:
            device = devices.placed(self._replicas.devices[0])
        elif not self._options.jit_compile:
            device = devices.chosen_by(graph, device)
        elif (home := devices.home_of(inputs)) and not partition.is_needed(graph):
            device = home  # XLA can run it nowhere else
        options = overlay(self._options, Options(device=device.planned_for(self._options.device)))
        return arguments, graph, options, Caller(device, [argument.type for argument in arguments], inputs)

    def shown(self, inputs: Sequence[Tensor]) -> Concrete:
        """A concrete function with the rewritten graph for these inputs, whose calls come here."""
        if not self._is_off:
            self.report(inputs)
        if self._is_off or not self.program(inputs).outcome.is_worth_running:
            return self._concrete
        twin = self.program(inputs).twin
        tf_internals.replace_call(twin, self)
        return twin

    def saved(self) -> Concrete:
        """Like `shown`, for `tf.saved_model.save`."""
        if self._replicas:
            return self._for_one_device.saved()
        try:
            if not self._is_off and (form := self.saved_form(self._concrete.graph.inputs)).is_rewritten:
                tf_internals.replace_call(form.twin, self)
                return form.twin
        except UnreadableError as error:
            self._give_up(error)
        except MemoryLimitError:
            if self.is_plannable():
                raise
            message = (
                f"tf_xopt: {self._concrete.graph.name} is saved as written, with no memory limit, as its "
                "sizes are unknown. Give it max_unknown_dim, or a signature that settles them"
            )
            warnings.warn(message, XoptWarning, stacklevel=2)
        return self._concrete

    def compilable(self, inputs: Sequence[Tensor]) -> Concrete:
        """Like `shown`, less the checks that run outside XLA."""
        if self._replicas:
            return self._for_one_device.compilable(inputs)
        shown = self.shown(inputs)
        if shown is self._concrete:
            return shown
        graph = partition.without_outside_checks(self.program(inputs).outcome.graph)
        return runnable(graph, True, self._concrete, is_twin=True)

    def is_plannable(self) -> bool:
        """Whether the trace alone settles every shape."""
        if self._unsized and not self._options.max_unknown_dim:
            return False
        with contextlib.suppress(UnreadableError):
            return not self._deciding_positions(self._concrete.graph.inputs)
        return True


def _call_planned(trace: Trace, concrete: Concrete, inputs: list[Tensor]) -> list[Tensor]:
    return tf.nest.flatten(Dispatcher(concrete, trace)(inputs, []))


def _dims(tensor: Tensor) -> tuple[int | None, ...] | None:
    """A `TensorShape` is hashed and compared in Python, during which another thread could change a table."""
    return None if tensor.shape.rank is None else tuple(tensor.shape)


def _is_unsized(tensor: Tensor) -> bool:
    return tensor.dtype not in (tf.resource, tf.variant) and not tensor.shape.is_fully_defined()

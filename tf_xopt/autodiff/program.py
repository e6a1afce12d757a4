"""A function planned for one set of shapes, with gradients that are planned in the same way.

A gradient is a program of its own. It computes the forward values again, so all that is kept between
the two is what stateful ops gave: the values that variables had, and random draws.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import tensorflow as tf

from tf_xopt import pipeline, tf_internals
from tf_xopt.autodiff import residuals, vectorized
from tf_xopt.autodiff.residuals import NO_DERIVATIVE, Backward, Key
from tf_xopt.autodiff.traces import Traced, Watched
from tf_xopt.errors import MemoryLimitError, XoptWarning
from tf_xopt.graph import steering
from tf_xopt.graph.importer import Argument
from tf_xopt.graph.ir import Graph
from tf_xopt.graph.subgraphs import has_branches, has_loops, unlowered
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.runtime import devices, memory_check
from tf_xopt.runtime.buffers import Caller
from tf_xopt.runtime.generators import Generators, draws_in
from tf_xopt.runtime.memory_check import Checked
from tf_xopt.runtime.source import Source
from tf_xopt.runtime.spread.calls import SpreadCall
from tf_xopt.sizes import format_size
from tf_xopt.tf_internals import Concrete, Tensor, placement, pool, tapes, vectorizing
from tf_xopt.tuning.tuner import tuner_for

Saved = Mapping[Key, Tensor]
_T = TypeVar("_T")
_TAKEN_OUT = "this graph was rewritten for running, and has no gradient. Save the tf_xopt.function itself"
_NO_THREAD = (
    "calls with unknown sizes hold all of TensorFlow's threads, and its branches need another. Give the "
    "enclosing tf.function full shapes, or raise tf.config.threading.set_inter_op_parallelism_threads"
)
_SAVES_TOO_MUCH = (
    "hands {} of random draws or lookups to the tape around it, which the memory limit does not cover. "
    "Put the tape inside the function, or draw with stateless ops, as Keras's layers do"
)
_STOCK = "_xopt_has_stock_gradient"


class Program:
    """A gradient takes the saved values named in `reads` after its own arguments.

    An eager call may give `generators` for the seeded ops to draw from, in place of those in this program's
    own kernels.
    """

    def __init__(
        self,
        traced: Traced,
        arguments: Sequence[Argument],
        graph: Graph,
        options: Options,
        caller: Caller,
        reads: Sequence[Key] = (),
        import_again: Callable[[], Graph] | None = None,
    ) -> None:
        self._traced, self._source, self._order = traced, traced.source, traced.order
        self._arguments, self._options, self._caller = arguments, options, caller
        self._name, self.reads = graph.name, tuple(reads)
        self._import_again = import_again or functools.partial(self._source.graph, arguments)
        self._imported: Graph | None = graph
        self._plan = self._once(self._plan_saving)
        self._function, self._spread_call = self._once(self._export), self._once(self._spread)
        self._derivatives: dict[Watched, Program | None] = {}
        outcome = self.outcome
        self._is_compiled, self._is_worth_running = outcome.is_compiled, outcome.is_worth_running
        self._has_loops = has_loops(graph)
        self._draws = not outcome.is_compiled and draws_in(outcome.graph)

    def forget_graphs(self) -> None:
        """Keeps only what a call needs. The rest is worked out again if it is asked for."""
        self._imported, self._plan = None, self._once(self._plan_saving)
        for derivative in filter(None, list(self._derivatives.values())):
            derivative.forget_graphs()

    @property
    def _graph(self) -> Graph:
        graph = self._imported = self._imported or self._import_again()
        return graph

    @property
    def outcome(self) -> pipeline.Outcome:
        return self._plan(()).outcome

    def _once(self, method: Callable[..., _T]) -> Callable[..., _T]:
        """Remembers its results. Threads that ask together wait for one answer."""
        remembering = functools.cache(method)

        @functools.cache
        def locked(*args: Any) -> Any:
            with self._traced.lock:
                return remembering(*args)

        return locked

    @functools.cached_property
    def twin(self) -> Concrete:
        """The rewritten function, with the original's structured signature and captures."""
        return self._source.function(self._guarded(self.outcome), is_twin=True)

    def __call__(
        self, inputs: list[Tensor], saved: Saved, generators: Generators | None = None
    ) -> list[Tensor]:
        """Runs on flat tensors, and makes the call known to any tape."""
        if not tf.executing_eagerly():
            return self._call_in_graph(inputs, saved)
        if (watched := tapes.watched(inputs)) is None:
            return self.run(inputs, saved, generators)
        if self._is_left_to_tensorflow(watched, generators):
            with self._traced.lock:
                tapes.prepare_stock_gradient(self._source.concrete, inputs)
            return tf_internals.call_stock_flat(self._source.concrete, inputs)
        derivative, gradient = self.derivative(watched), self._traced.gradient(watched)
        if self._order:
            outputs = self.run(inputs, saved, generators)
        else:
            outputs, saved = self.run_saving(inputs, derivative.reads, generators)
        specs = [tf.TensorSpec.from_tensor(output) for output in outputs]
        scope = placement.requested_device()

        def pullback(*upstream: Any) -> list[Any]:
            # The gradient is planned for the device of the forward pass, wherever it is asked for.
            is_elsewhere = placement.requested_device() != scope
            with devices.only_under(scope) if is_elsewhere else contextlib.nullcontext():
                operands = gradient.operands(inputs, specs, upstream)
                return gradient.by_input(derivative(operands, saved, generators))

        tapes.record_call(outputs, inputs, pullback)
        return outputs

    def run(self, inputs: list[Tensor], saved: Saved, generators: Generators | None = None) -> list[Tensor]:
        """Unseen by tapes."""
        return self._call((), [*inputs, *[saved[key] for key in self.reads]], generators)

    def run_saving(
        self, inputs: list[Tensor], keys: tuple[Key, ...], generators: Generators | None = None
    ) -> tuple[list[Tensor], Saved]:
        """Like `run`, for the user's own function. It also gives these values, which its gradients read."""
        results = self._call(keys, inputs, generators)
        count = len(results) - len(keys)
        return results[:count], dict(zip(keys, results[count:]))

    def _call(
        self, keys: tuple[Key, ...], operands: list[Tensor], generators: Generators | None
    ) -> list[Tensor]:
        generators = generators if self._draws else None

        def call(is_alone: bool) -> list[Tensor]:
            how = tf_internals.call_on_this_thread if is_alone else tf_internals.call_raw
            run = functools.partial(how, self._function(keys, generators, is_alone), operands)
            return self._spread_call(keys)(run, operands, is_alone) if self._source.replicas else run()

        is_one_op = self._is_compiled and not self._source.replicas
        if is_one_op or not pool.is_called_back() or not tf.executing_eagerly():
            return call(False)
        with pool.waiting() as has_thread:
            return call(not has_thread)

    def _spread(self, keys: tuple[Key, ...]) -> SpreadCall:
        assert self._source.replicas is not None
        return SpreadCall(self._source.replicas, self._plan(keys).outcome.graph, self._options)

    def derivative(self, watched: Watched) -> Program:
        """The plan of the trace's gradient for these shapes."""
        if (derivative := self._derivative(watched)) is None:
            raise NotImplementedError(f"tf_xopt: {self._name}: {NO_DERIVATIVE}")
        return derivative

    def _export(self, keys: tuple[Key, ...], generators: Generators | None, is_alone: bool) -> Concrete:
        """The function to run, perhaps on one thread alone. The saved values `keys` follow its results."""
        function = self._exported(keys, generators, is_alone)
        return self._spread_call(keys).guarded(function, is_alone) if self._source.replicas else function

    def _exported(self, keys: tuple[Key, ...], generators: Generators | None, is_alone: bool) -> Concrete:
        checked = self._plan(keys)
        if is_alone and not self._is_compiled and has_branches(checked.outcome.graph):
            raise RuntimeError(f"tf_xopt: {self._name}: {_NO_THREAD}")
        if generators or is_alone:
            graph = generators.bind(checked.outcome.graph) if generators else checked.outcome.graph
            outcome = replace(checked.outcome, graph=unlowered(graph) if is_alone else graph)
            return self._source.function(outcome, is_alone=is_alone, plan=checked.outcome.graph)
        if checked.function or keys or self._order or checked.outcome.is_worth_running:
            return checked.function or self._source.function(
                self._guarded(checked.outcome), plan=checked.outcome.graph
            )
        return self._source.concrete

    def _guarded(self, outcome: pipeline.Outcome) -> pipeline.Outcome:
        """For whoever gets hold of the rewritten graph alone, which has lost what steered the gradient."""
        if not steering.is_steered(self._graph):
            return outcome
        return replace(outcome, graph=steering.without_gradient(outcome.graph, _TAKEN_OUT))

    def _call_in_graph(self, inputs: list[Tensor], saved: Saved, is_saving: bool = False) -> list[Tensor]:
        """The enclosing graph may be differentiated later, so the call saves values only once it is.

        With `is_saving` it does so at once, and they follow the results.
        """
        outputs = self.run(inputs, saved)
        if not outputs:
            return outputs
        call, count = outputs[0].op, len(inputs)
        home = devices.home_of(inputs) if self._is_compiled else None
        scope = home.name if home else placement.requested_device()
        handles = tf_internals.eager_handles(inputs)
        # An outer tape would not know of the results that TensorFlow's own gradient adds to the call.
        is_nested = tapes.tape_order(inputs) > 1

        def saved_by(op: Any) -> Saved:
            keys = tuple(residuals.offered(self._graph))
            if len(op.outputs) == len(outputs):
                tapes.retarget(op, self._function(keys, None, False))
            return dict(zip(keys, op.outputs[len(outputs) :]))

        def backward(op: Any, inputs: list[Tensor], upstream: Sequence[Any], watched: Watched) -> list[Any]:
            if len(op.outputs) == len(outputs) and not is_nested and self._is_left_to_tensorflow(watched):
                setattr(op, _STOCK, True)
                vectorizing.unset_converter(op)
            if hasattr(op, _STOCK):
                with self._traced.lock:
                    return tapes.stock_gradient(self._source.concrete, op, upstream)
            derivative, gradient = self.derivative(watched), self._traced.gradient(watched)
            is_source = not self._order and derivative.reads
            values = saved_by(op) if is_source else dict(zip(self.reads, op.inputs[count:]))
            with devices.only_under(scope):
                return gradient.by_input(derivative(gradient.operands(inputs, op.outputs, upstream), values))

        def symbolic(op: Any, *upstream: Any) -> list[Any]:
            found = backward(op, list(op.inputs[:count]), upstream, (True,) * count)
            return [*found, *[None] * len(self.reads)]

        def for_all(batch: vectorizing.Batch) -> list[Tensor]:
            batch, has_saved = vectorized.with_handles(batch, handles), len(call.outputs) > len(outputs)
            if not self._order and not has_saved:
                return vectorized.all_at_once(self._traced, batch)
            return vectorized.one_by_one(
                lambda xs: self._call_in_graph(xs[:count], dict(zip(self.reads, xs[count:])), has_saved),
                batch,
                call.outputs,
            )

        tapes.set_gradient(call, symbolic)
        vectorizing.set_converter(call, for_all)
        if (watched := tapes.watched(inputs)) is not None:
            tapes.record_call(outputs, inputs, lambda *upstream: backward(call, inputs, upstream, watched))
        return [*outputs, *saved_by(call).values()] if is_saving else outputs

    def _is_left_to_tensorflow(self, watched: Watched, generators: Generators | None = None) -> bool:
        """Where nothing is rewritten, TensorFlow's own gradient saves computing the forward pass twice."""
        if self._order:
            return False
        derivative = self._derivative(watched)
        if derivative is None:
            return True
        if self._source.replicas and self._source.replicas.workers > 1:  # there would be no handshake
            return False
        if generators and (self._draws or derivative._draws):  # TensorFlow's kernels have their own
            return False
        if self._is_compiled and (self._has_loops or not derivative._is_compiled):
            return False  # XLA can hand neither a loop's lists nor a selection to another function
        return not self._is_worth_running and not derivative._is_worth_running

    def _plan_saving(self, keys: tuple[Key, ...]) -> Checked:
        graph = residuals.saving(self._graph, keys) if keys else self._graph
        size = sum(x.nbytes for key, x in zip(keys[::-1], graph.outputs[::-1]) if key.variable < 0)
        if 0 < self._options.memory_limit < size:
            warnings.warn(
                f"tf_xopt: {self._name} {_SAVES_TOO_MUCH.format(format_size(size))}", XoptWarning, 2
            )
        return planned(graph, self._options, self._source, self._caller)

    def _derivative(self, watched: Watched) -> Program | None:
        if watched not in self._derivatives:
            with self._traced.lock:
                if watched not in self._derivatives:
                    self._derivatives[watched] = self._derive(watched)
        return self._derivatives[watched]

    def _derive(self, watched: Watched) -> Program | None:
        gradient = self._traced.gradient(watched)
        arguments = gradient.arguments(self._arguments, self._graph)
        available = self.reads if self._order else residuals.offered(self._graph)
        if (backward := gradient.backward(arguments, available)) is None:
            self._warn_of_stock_gradient(gradient.source.graph(arguments))
            return None

        def import_again() -> Graph:
            return cast(Backward, gradient.backward(arguments, available)).graph

        options = backward.options(self._options)
        return Program(
            gradient, arguments, backward.graph, options, self._caller, backward.reads, import_again
        )

    def _warn_of_stock_gradient(self, joint: Graph) -> None:
        unchanged = Options()
        unchanged.CopyFrom(self._options)
        unchanged.disable_passes.append("all")
        unchanged.ClearField("memory_limit")
        peak = pipeline.optimize(joint, unchanged).report.peak_bytes_after
        if 0 < self._options.memory_limit < peak:
            raise MemoryLimitError(f"{self._name}: {NO_DERIVATIVE}. Put the tape inside the function")
        if self._is_worth_running:
            warnings.warn(
                f"tf_xopt: {self._name} runs as written under a tape: {NO_DERIVATIVE}", XoptWarning, 2
            )


def planned(
    graph: Graph, options: Options, source: Source, caller: Caller, is_stored: bool = False
) -> Checked:
    """One of the source's graphs, planned for a call."""
    default_limit = devices.memory_bytes(options.device) / 2
    tuner = tuner_for(options, graph, caller.device)
    cluster = source.replicas.cluster(options.device) if source.replicas else None

    def plan(options: Options) -> pipeline.Outcome:
        outcome = pipeline.optimize(graph, options, default_limit, is_stored, tuner=tuner, cluster=cluster)
        # Import drops a branch that cannot be taken, for which XLA would still refuse the original.
        outcome.is_worth_running |= outcome.is_compiled and source.calls_uncompilable_op
        return outcome

    return memory_check.optimize(plan, options, default_limit, source, caller)

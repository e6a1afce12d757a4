"""A function planned for one set of shapes, with gradients that are planned in the same way.

TensorFlow never differentiates a generated loop. The gradient is the unrewritten function's,
traced together with its forward pass and then rewritten as a program of its own. It computes the
forward values again, so all that is kept between the two is what stateful ops gave: the values
that variables had, and random draws.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_xopt import pipeline, tf_internals
from tf_xopt.autodiff import residuals
from tf_xopt.autodiff.residuals import Key
from tf_xopt.errors import MemoryLimitError, XoptWarning
from tf_xopt.graph.importer import Argument
from tf_xopt.graph.ir import Graph
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.runtime import devices, memory_check
from tf_xopt.runtime.buffers import Caller
from tf_xopt.runtime.generators import Generators, draws_in
from tf_xopt.runtime.memory_check import Checked
from tf_xopt.runtime.source import Source, spec_of
from tf_xopt.tf_internals import Concrete, Tensor, placement, tapes
from tf_xopt.tuning.tuner import tuner_for

Saved = Mapping[Key, Tensor]
Pullback = Callable[..., list[Any]]


class Program:
    """`order` counts how often the user's function was differentiated to give this one.

    A gradient takes the saved values named in `reads` after its own arguments. An eager call may give
    `generators` for the seeded ops to draw from, in place of those in this program's own kernels.
    """

    def __init__(
        self,
        source: Source,
        arguments: Sequence[Argument],
        graph: Graph,
        options: Options,
        caller: Caller,
        order: int = 0,
        reads: Sequence[Key] = (),
    ) -> None:
        self.source, self._arguments, self._graph, self._options = source, arguments, graph, options
        self._caller, self._order, self._reads = caller, order, tuple(reads)
        self._checked = self._optimize(graph)
        self.outcome = self._checked.outcome
        self._derivative = functools.cache(self._derive)
        self.draws = not self.outcome.is_compiled and draws_in(self.outcome.graph)
        self._saving = functools.cache(self._plan_saving)
        self._variant = functools.cache(self._export)

    @functools.cached_property
    def function(self) -> Concrete:
        if self._checked.function:
            return self._checked.function
        if self._order or self.outcome.is_worth_running:
            return self.source.function(self.outcome)
        return self.source.concrete

    @functools.cached_property
    def twin(self) -> Concrete:
        """The rewritten function, with the original's structured signature and captures."""
        return self.source.function(self.outcome, is_twin=True)

    def __call__(
        self, inputs: list[Tensor], saved: Saved, generators: Generators | None = None
    ) -> list[Tensor]:
        """Runs on flat tensors, and makes the call known to any tape."""
        watched = tapes.watched(inputs)
        if not tf.executing_eagerly():
            return self._call_in_graph(inputs, saved, watched)
        if watched is None:
            return self._run(inputs, saved, generators)
        if self._is_left_to_tensorflow(watched, generators):
            return tf_internals.call_stock_flat(self.source.concrete, inputs)
        outputs, pullback = self.with_pullback(inputs, saved, watched, generators)
        tapes.record_call(outputs, inputs, pullback)
        return outputs

    def with_pullback(
        self, inputs: list[Tensor], saved: Saved, watched: tuple[bool, ...], generators: Generators | None
    ) -> tuple[list[Tensor], Pullback]:
        """Runs eagerly. The pullback takes the outputs' gradients and gives the inputs'."""
        derivative = self._derivative(watched)
        if derivative is None:
            raise NotImplementedError(f"tf_xopt: {self._graph.name}: {_NO_DERIVATIVE}")
        keys = derivative.reads
        if self._order or not keys:
            outputs = self._run(inputs, saved, generators)
        else:
            results = tf_internals.call_raw(self._function(keys, generators), inputs)
            outputs, saved = results[: -len(keys)], dict(zip(keys, results[-len(keys) :]))
        specs = [tf.TensorSpec.from_tensor(output) for output in outputs]
        scope = placement.requested_device()

        def pullback(*upstream: Any) -> list[Any]:
            # The gradient is planned for the device of the forward pass, wherever it is asked for.
            is_elsewhere = placement.requested_device() != scope
            with devices.only_under(scope) if is_elsewhere else contextlib.nullcontext():
                return derivative(inputs, specs, upstream, saved, generators)

        return outputs, pullback

    def _run(self, inputs: list[Tensor], saved: Saved, generators: Generators | None = None) -> list[Tensor]:
        function = self._function((), generators)
        return tf_internals.call_raw(function, [*inputs, *[saved[key] for key in self._reads]])

    def _function(self, keys: tuple[Key, ...], generators: Generators | None = None) -> Concrete:
        """The function to run. It gives the saved values `keys` after its own results."""
        generators = generators if self.draws else None
        return self._variant(keys, generators) if keys or generators else self.function

    def _export(self, keys: tuple[Key, ...], generators: Generators | None) -> Concrete:
        checked = self._saving(keys) if keys else self._checked
        if generators:
            return self.source.function(
                replace(checked.outcome, graph=generators.bind(checked.outcome.graph))
            )
        return checked.function or self.source.function(checked.outcome)

    def _call_in_graph(
        self, inputs: list[Tensor], saved: Saved, watched: tuple[bool, ...] | None
    ) -> list[Tensor]:
        """The enclosing graph may be differentiated later, so the call saves values only once it is."""
        outputs = self._run(inputs, saved)
        if not outputs:
            return outputs
        call, count = outputs[0].op, len(inputs)
        home = devices.home_of(inputs) if self.outcome.is_compiled else None
        scope = home.name if home else placement.requested_device()

        def gradient(op: Any, upstream: Sequence[Tensor], watched: tuple[bool, ...]) -> list[Any]:
            upstream = upstream[: len(outputs)]
            if len(op.outputs) == len(outputs) and self._is_left_to_tensorflow(watched):
                setattr(op, _STOCK, True)
            if hasattr(op, _STOCK):
                return tapes.stock_gradient(self.source.concrete, op, upstream)
            derivative = self._derivative(watched)
            if derivative is None:
                raise NotImplementedError(f"tf_xopt: {self._graph.name}: {_NO_DERIVATIVE}")
            values = dict(zip(self._reads, op.inputs[count:]))
            if not self._order and derivative.reads:
                keys = tuple(residuals.offered(self._graph))
                if len(op.outputs) == len(outputs):
                    tapes.retarget(op, self._function(keys))
                values = dict(zip(keys, op.outputs[len(outputs) :]))
            with devices.only_under(scope):
                return derivative(list(op.inputs[:count]), op.outputs, upstream, values)

        tapes.set_gradient(
            call, lambda op, *upstream: [*gradient(op, upstream, (True,) * count), *[None] * len(self._reads)]
        )
        if watched is not None:
            tapes.record_call(outputs, inputs, lambda *upstream: gradient(call, upstream, watched))
        return outputs

    def _is_left_to_tensorflow(self, watched: tuple[bool, ...], generators: Generators | None = None) -> bool:
        """Where nothing is rewritten, TensorFlow's own gradient saves computing the forward pass twice."""
        if self._order:
            return False
        derivative = self._derivative(watched)
        if derivative is None:
            return True
        if generators and (self.draws or derivative.draws):  # TensorFlow's kernels have their own
            return False
        return not self.outcome.is_worth_running and derivative.fits_as_written

    def _optimize(self, graph: Graph) -> Checked:
        default_limit = devices.memory_bytes(self._options.device) / 2
        tuner = tuner_for(self._options, graph, self._caller.device)

        def plan(options: Options) -> pipeline.Outcome:
            outcome = pipeline.optimize(graph, options, default_limit, tuner=tuner)
            # Import drops a branch that cannot be taken, for which XLA would still refuse the original.
            outcome.is_worth_running |= outcome.is_compiled and self.source.calls_uncompilable_op
            return outcome

        return memory_check.optimize(plan, self._options, default_limit, self.source, self._caller)

    def _plan_saving(self, keys: tuple[Key, ...]) -> Checked:
        return self._optimize(residuals.saving(self._graph, keys))

    def _derive(self, watched: tuple[bool, ...]) -> _Derivative | None:
        concrete, arguments = self.source.concrete, self._arguments
        flowing = [i for i, t in enumerate(tf_internals.flat_outputs(concrete)) if _has_gradient(t)]
        wanted = [
            i for i, t in enumerate(concrete.graph.inputs) if watched[i] and tf_internals.is_differentiable(t)
        ]
        upstream_types = [self._graph.outputs[i].type for i in flowing]
        structure: list[Any] = [None] * len(arguments)

        def body(placeholders: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
            inputs, upstream = placeholders[: len(arguments)], placeholders[len(arguments) :]
            with tf.name_scope(residuals.FORWARD):
                outputs = tf_internals.call_stock_flat(concrete, inputs)
            if flowing and wanted:
                found = tf.gradients([outputs[i] for i in flowing], [inputs[i] for i in wanted], upstream)
                for position, gradient in zip(wanted, found):
                    structure[position] = gradient
            return [t for t in tf.nest.flatten(structure, expand_composites=True) if t is not None], []

        like = [(spec_of(a.type), tensor) for a, tensor in zip(arguments, concrete.graph.inputs)]
        like += [(spec_of(type), None) for type in upstream_types]
        name = f"{self._graph.name}_gradient"
        traced = tf_internals.build_function(name, like, body, self.source.is_compiled)
        source = Source(traced, self.source.is_compiled, self._options.max_unknown_dim)
        joint_arguments = [*arguments, *map(Argument, upstream_types)]
        joint = source.graph(joint_arguments)
        available = self._reads if self._order else residuals.offered(self._graph)
        backward = residuals.backward_part(joint, self._order + 1, available)
        if backward is None:
            self._warn_of_stock_gradient(joint)
            return None
        program = Program(
            source,
            joint_arguments,
            backward.graph,
            self._options,
            self._caller,
            self._order + 1,
            backward.reads,
        )
        return _Derivative(program, backward.reads, flowing, structure)

    def _warn_of_stock_gradient(self, joint: Graph) -> None:
        unchanged = Options()
        unchanged.CopyFrom(self._options)
        unchanged.disable_passes.append("all")
        unchanged.ClearField("memory_limit")
        peak = pipeline.optimize(joint, unchanged).report.peak_bytes_before
        if 0 < self._options.memory_limit < peak:
            raise MemoryLimitError(f"{self._graph.name}: {_NO_DERIVATIVE}. Put the tape inside the function")
        if self.outcome.is_worth_running:
            warnings.warn(
                f"tf_xopt: {self._graph.name} runs as written under a tape: {_NO_DERIVATIVE}", XoptWarning, 2
            )


_STOCK = "_xopt_has_stock_gradient"
_NO_DERIVATIVE = "its gradient cannot be rewritten, as it passes through a loop or branch with side effects"


def _has_gradient(tensor: Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


class _Derivative:
    def __init__(
        self,
        program: Program,
        reads: Sequence[Key],
        flowing: list[int],
        structure: list[Any],
    ) -> None:
        self._program, self._flowing, self._structure = program, flowing, structure
        self.reads = tuple(reads)
        self.fits_as_written, self.draws = not program.outcome.is_worth_running, program.draws

    def __call__(
        self,
        inputs: list[Tensor],
        outputs: Sequence[Any],
        upstream: Sequence[Any],
        saved: Saved,
        generators: Generators | None = None,
    ) -> list[Any]:
        """`outputs` may be given as specs."""

        def zeros(like: Any) -> Tensor:
            return tf.zeros(like.shape if like.shape.is_fully_defined() else tf.shape(like), like.dtype)

        given = [
            zeros(outputs[i]) if upstream[i] is None else tf.convert_to_tensor(upstream[i])
            for i in self._flowing
        ]
        results = iter(self._program([*inputs, *given], saved, generators))
        leaves = tf.nest.flatten(self._structure, expand_composites=True)
        flat = [None if leaf is None else next(results) for leaf in leaves]
        return list(tf.nest.pack_sequence_as(self._structure, flat, expand_composites=True))

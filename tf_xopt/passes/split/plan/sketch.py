"""A plan or a trip as the memory model sees it: what is read and written, by shape alone.

The model's unit is a node, so each step or task gets a *stand-in*: a node with its op's name, for the
traits, and its tile's shapes. A whole loop is one stand-in. There is no index arithmetic and no constant is
worked out, so a sketch cannot run. It is many times cheaper to make than the graph that it stands for.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tf_xopt.backends import Backend
from tf_xopt.cost.heap import Footprint
from tf_xopt.graph.extents import Size
from tf_xopt.graph.ir import INTERNAL, PARAMETER, Graph, Node, Value
from tf_xopt.graph.types import FLOAT32, INT32, TensorType
from tf_xopt.passes.split.plan.plan import Compute, Loop, Plan, Role
from tf_xopt.passes.split.tasks import Body, Request, Task
from tf_xopt.rules import Kind, Rule, rule_for, traits
from tf_xopt.rules.rule import axes

_LOOP = f"{INTERNAL}Loop"
_OPAQUE = f"{INTERNAL}Opaque"  # any op that stores its results, and has no other trait
traits.LOOP.declare(_LOOP)


class Sketch:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.graph = Graph("sketch", [], [], [])
        self.footprints: dict[Node, Footprint] = {}  # where the op's name does not tell
        self.runners: dict[
            Node, int
        ] = {}  # those for loops and ops with nested graphs, each with its step's position
        self.originals: dict[Value, Value] = {}  # the values of the plan's graph that stand-ins hold

    def _add(
        self, op: str, inputs: Iterable[Value], types: Iterable[TensorType], rule: Rule | None = None
    ) -> Node:
        node = Node(op, tuple(inputs), {}, types, is_pure=True)
        node.rule = rule
        self.graph.nodes.append(node)
        return node

    def _like(self, node: Node, inputs: Iterable[Value], types: Iterable[TensorType]) -> Node:
        stand_in = self._add(node.op, inputs, types, rule_for(node))
        stand_in.attrs, stand_in.origin, stand_in.device = node.attrs, node.origin, node.device
        return stand_in

    def _merge(self, parts: Iterable[Value]) -> None:
        """A trip's outputs are merged into the loop's results as soon as they are made."""
        for part in parts:
            self._add(_OPAQUE, [part], [])

    def _count_lowering(self, stand_in: Node, scratch: int | None = None) -> None:
        """For an op in a trip. Its lowered form holds its largest tensor twice, before and after a copy."""
        if (lowered := self.backend.lowered_bytes(stand_in)) or scratch is not None:
            own = self.backend.scratch_bytes(stand_in) if scratch is None else scratch
            library = self.backend.library_bytes(stand_in, is_lowered=lowered > 0 or scratch is not None)
            self.footprints[stand_in] = Footprint(own + 2 * lowered, library)


class PlanSketch(Sketch):
    """It does not depend on the loops' tiles or on nested plans, so one serves for all choices of those."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.backend)
        graph = plan.graph
        self._values: dict[Value, Value] = {}
        self._by_position: list[Node] = []
        if plan.keeps_graph and plan.role is not Role.TRIP:
            self.graph, self._by_position = graph, [s.node for s in plan.steps if isinstance(s, Compute)]
            self.runners = {
                s.node: i for i, s in enumerate(plan.steps) if isinstance(s, Compute) and s.node.subgraphs
            }
            return
        self._stand_ins: dict[Node, Node] = {}
        self._last_loop: Node | None = None
        for position, step in enumerate(plan.steps):
            stand_in = self._loop(step) if isinstance(step, Loop) else self._compute(step)
            self._by_position.append(stand_in)
            if isinstance(step, Loop) or step.node.subgraphs:
                self.runners[stand_in] = position
            elif plan.role is Role.TRIP:
                self._count_lowering(stand_in)
        self.graph.parameters += [self._values[value] for value in graph.parameters]
        outputs = [self._values[value] for value in graph.outputs]
        if plan.role is Role.TRIP:
            self._merge(outputs)
        else:
            self.graph.outputs += outputs
        # The schedulers order only what an output or an effect needs.
        self.graph.effects += [node for node in self.graph.nodes if not node.outputs or not node.is_pure]
        self.graph.effects += [self._stand_ins[node] for node in graph.effects]

    def stand_in(self, position: int) -> Node:
        """For the plan's step at this position."""
        return self._by_position[position]

    def holder(self, value: Value) -> Value:
        """What stands for the last computation of a value of the plan's graph."""
        return self._values.get(value, value)

    def _stands_for(self, stand_ins: Iterable[Value], values: Iterable[Value]) -> None:
        for stand_in, value in zip(stand_ins, values):
            self._values[value], self.originals[stand_in] = stand_in, value

    def _compute(self, step: Compute) -> Node:
        node, inputs = step.node, [self._values[value] for value in step.node.inputs]
        earlier = [self._stand_ins[step.after]] if step.after else []
        if earlier and (operand := self.backend.gated_operand(node)):
            op = _OPAQUE if self.backend.copied_to_hold(node) else "IdentityN"
            gated = self._add(op, [self._values[operand], self._signal(earlier[0])], [operand.type]).output
            inputs, earlier = [gated if old is operand else new for old, new in zip(node.inputs, inputs)], []
        stand_in = self._stand_ins[node] = self._like(node, inputs, [value.type for value in node.outputs])
        stand_in.controls = (*earlier, *(self._stand_ins[source] for source in node.controls))
        for new, old in zip(stand_in.outputs, node.outputs):
            new.contents = old.contents
        self._stands_for(stand_in.outputs, node.outputs)
        return stand_in

    def _signal(self, earlier: Node) -> Value:
        """A scalar that depends on a stand-in."""
        smallest = min(earlier.outputs, key=lambda value: value.nbytes)
        return self._add(_OPAQUE, [smallest], [TensorType(FLOAT32, ())]).output

    def _loop(self, loop: Loop) -> Node:
        """Blank results, the loop that fills them, and the copies that finish them."""
        body = loop.body
        zero: list[Value] = []  # the scalar through which it waits for the loop before, if it does
        if loop.after:
            zero = [self._signal(self._stand_ins[loop.after])]
        elif self._last_loop and self.backend.chains_loops:
            zero = [self._signal(self._last_loop)]
        states = [r.part_types(body.units, body.units) for r in body.results]
        blanks = [self._add(_OPAQUE, zero, [type]).output for types in states for type in types]
        operands = [*blanks, *zero, *(self._values[value] for value in body.operands)]
        node = self._last_loop = self._add(_LOOP, operands, [blank.type for blank in blanks])
        node.device = body.results[0].sink.node.device
        node.controls = tuple(self._stand_ins[source] for task in body.order for source in task.node.controls)
        filled = iter(zip(blanks, node.outputs))
        for result, types in zip(body.results, states):
            own_blanks, finals = zip(*(next(filled) for _ in types))
            self._stand_ins[result.sink.node] = node
            self.originals.update(zip(own_blanks, result.values))
            for value, final in zip(result.values, finals):
                is_cast = final.dtype != value.dtype
                copies = (
                    is_cast
                    if result.sink.is_reducing
                    else self.backend.collection_copies(result.axis(value))[1]
                )
                self._stands_for([final], [value])
                for _ in range(copies):
                    self._stands_for(self._add(_OPAQUE, [self._values[value]], [value.type]).outputs, [value])
        for blank in blanks:
            blank.node.device = node.device
        return node


class TripSketch(Sketch):
    """One trip of a loop that has no loops inside it."""

    def __init__(self, body: Body, tile: Size, backend: Backend) -> None:
        super().__init__(backend)
        self._body, self._tile = body, tile
        self._tiles: dict[Request, Value] = {}
        self._made: dict[Task, Sequence[Value]] = {}
        for task in body.order:
            operands = [self._requested(request) for request in body.tasks.operands(task)]
            self._made[task] = (
                self._partial(task, operands) if task.is_reducing else self._run(task, operands)
            )
        for sink, values in body.results:
            self._merge(self._made[sink] if sink.is_reducing else [self._made[sink][v.index] for v in values])
        self.graph.effects += [node for node in self.graph.nodes if not node.outputs]

    def _type(self, request: Request) -> TensorType:
        return request.type(self._tile, self._body.units)

    def _requested(self, request: Request) -> Value:
        if request not in self._tiles:
            value, type = request.value, self._type(request)
            if task := self._body.makers.get(request):
                source = self._made[task][value.index]
            else:
                source = self._add(PARAMETER, [], [value.type]).output
                source.contents = value.contents
            if source.type != type:
                listed = [
                    self._add(_OPAQUE, [], [TensorType(INT32, (size,))]).output
                    for window, size, n in zip(request.region, type.shape or (), value.shape)
                    if window and not task and not (window.is_run and window.stays_within(n))
                ]
                source = self._add(_OPAQUE, [source, *listed], [type]).output
            self._tiles[request] = source
        return self._tiles[request]

    def _run(self, task: Task, operands: list[Value]) -> Sequence[Value]:
        node, rule = task.node, task.rule
        types = [self._type(task.result(index)) for index in range(len(node.outputs))]
        only_moves = node.op in traits.SLICES or node.op in traits.GATHERS
        if only_moves and rule.index_maps and types[0].size == operands[0].size:
            return self._add("Reshape", operands[:1], types).outputs  # the request has done its work
        stand_in = self._on_tile(task, operands, types)
        copies = rule.tile_scratch
        self._count_lowering(
            stand_in, None if copies is None else int(copies * traits.largest_tensor(stand_in))
        )
        return stand_in.outputs

    def _partial(self, task: Task, operands: list[Value]) -> Sequence[Value]:
        node, combiner = task.node, task.rule.combiner
        assert combiner is not None
        types, earlier = combiner.state_types(node), ()
        for is_mapped in combiner.passes(node, self.backend.is_compiled):
            inputs = [self._mapped(x) if is_mapped and x.dtype.is_inexact else x for x in operands]
            stand_in = self._on_tile(task, [*inputs, *earlier], types)
            if earlier:  # it is a plain reduction
                stand_in.op, stand_in.rule = "Sum", replace(task.rule, kind=Kind.REDUCTION)
            self._count_lowering(stand_in)
            earlier = stand_in.outputs  # type: ignore[assignment]
        return earlier

    def _mapped(self, x: Value) -> Value:
        """Some elementwise function of x, in the type in which it is added up."""
        rule = Rule(Kind.ELEMENTWISE, [axes(x)], [axes(x)])
        return self._add("Cast", [x], [TensorType(x.dtype.accumulator, x.shape)], rule).output

    def _on_tile(self, task: Task, operands: Sequence[Value], types: Sequence[TensorType]) -> Node:
        stand_in, rule = self._like(task.node, operands, types), task.rule
        if task.node.subgraphs:  # they are for the whole, and the rule will make them anew for the tile
            share = types[0].nbytes / task.node.output.nbytes
            whole = Footprint.of(task.node, self.backend)
            self.footprints[stand_in] = whole.on_share(share).run_by(task.node, self.backend)
        if rule.kind is Kind.CONTRACTION:  # its flops tell a product of matrices from one with a vector
            flops = rule.flops
            for label, window in task.cuts:
                flops = flops * window.size(self._tile, self._body.units) // task.extent(label)
            stand_in.rule = replace(rule, flops=flops)
        return stand_in

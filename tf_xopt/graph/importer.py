"""From GraphDefs and FunctionDefs to typed graphs, with calls inlined."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tf_xopt.graph import attributes, registry
from tf_xopt.graph.attributes import FunctionRef
from tf_xopt.graph.batch_offsets import mark_batch_offsets
from tf_xopt.graph.builder import NodeBuilder
from tf_xopt.graph.counts import WideCounts
from tf_xopt.graph.extents import Symbol
from tf_xopt.graph.false_shapes import CORRECTIONS, bears_out
from tf_xopt.graph.inference import common_type, infer_types
from tf_xopt.graph.ir import (
    BRANCH_OPS,
    CALL_OPS,
    MUST_COMPILE,
    READ_OPS,
    RESIZES,
    WHILE_OPS,
    CycleError,
    Graph,
    Node,
    Origin,
    Value,
    behind_identities,
    post_order,
)
from tf_xopt.graph.stacks import constant_item, filled_lists, sized_stacks
from tf_xopt.graph.subgraphs import with_sized_fakes
from tf_xopt.graph.types import UNKNOWN, Shape, TensorType, refined, with_extents

Locator = Callable[[str, str], str]  # from a function's name and a node's name to a source line
_DEEPEST_NESTING = 64
# After a rewrite these would be stale, and TensorFlow works them out again.
_DERIVED_ATTRS = frozenset(["_output_shapes", "_read_only_resource_inputs", "_input_shapes"])


@dataclass(frozen=True, eq=False)
class Argument:
    """What is known about a parameter."""

    type: TensorType
    contents: np.ndarray | None = None
    items: np.ndarray | None = None  # for a list, what each of its items holds
    is_long_enough: bool = False  # for a list, whether no write is past its end


@dataclass
class _Scope:
    """The names in one GraphDef or function body."""

    builder: NodeBuilder
    function: str
    is_compiled: bool
    prefix: str = ""
    device: str = ""
    controls: tuple[Node, ...] = ()
    depth: int = 0
    checks_shapes: bool = False
    items: dict[Value, np.ndarray] = field(default_factory=dict)  # as in `Argument`, by parameter
    long_enough: Container[Value] = ()
    values: dict[str, Value] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)

    def value(self, reference: str, reader: str) -> Value:
        if reference not in self.values:
            raise ValueError(f"{reader} needs {reference!r}, which is not in the graph")
        return self.values[reference]


def node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


class Importer:
    """Imports graphs that share one function library."""

    def __init__(
        self, library: Any, locate: Locator = lambda function, node: "", unknown_dim: int = 0
    ) -> None:
        """`unknown_dim` is the size to plan with where an input's is unknown."""
        self._unknown_dim = unknown_dim
        self._functions = {function.signature.name: function for function in library.function}
        self._locate = locate
        self._counts = WideCounts()
        self._trusts_recorded = True

    def function_graph(
        self,
        name: str,
        node_defs: Sequence[Any],
        parameters: Sequence[tuple[str, Argument]],
        outputs: Sequence[str],
        effects: Sequence[str],
        is_compiled: bool,
    ) -> Graph:
        """The body of a traced function, whose placeholders are its parameters."""
        scope = _Scope(NodeBuilder(), name, is_compiled)
        for placeholder, argument in parameters:
            planned = Argument(with_extents(argument.type, self._unknown_dim), argument.contents)
            self._bind(scope, placeholder, _parameter(scope.builder, placeholder, planned))
        kept = self._add_nodes(scope, [node for node in node_defs if node.name not in scope.nodes])
        results = [scope.value(reference, name) for reference in outputs]
        return scope.builder.finish(name, results, [*(scope.nodes[effect] for effect in effects), *kept])

    def library_function(self, name: str, types: Sequence[TensorType], is_compiled: bool) -> Graph:
        outer = _Scope(NodeBuilder(), name, is_compiled)
        return self._subgraph(
            outer, name, [Argument(with_extents(type, self._unknown_dim)) for type in types]
        )

    def is_readable(self, name: str) -> bool:
        return self._is_readable(FunctionRef(name, b""))

    def whole_graph(self, name: str, node_defs: Sequence[Any], outputs: Sequence[str]) -> Graph:
        """A GraphDef. `outputs` names tensors, or nodes to run as `^node`.

        Whoever runs it may also feed its placeholders and run its stateful ops, so those stay.
        """
        scope = _Scope(NodeBuilder(), name, is_compiled=False, checks_shapes=True)
        self._add_nodes(scope, node_defs, outputs)
        results = [scope.value(output, "outputs") for output in outputs if not output.startswith("^")]
        effects = [scope.nodes[output[1:]] for output in outputs if output.startswith("^")]
        # An inlined call leaves a nameless NoOp, which matters only if the call has effects.
        effects += [
            node
            for node in scope.nodes.values()
            if not node.is_pure or (node.op == "NoOp" and (node.name or node.controls))
        ]
        return scope.builder.finish(name, results, effects)

    @staticmethod
    def _bind(scope: _Scope, name: str, value: Value) -> None:
        scope.values[name] = scope.values[f"{name}:0"] = value
        scope.nodes[name] = value.node

    def _add_nodes(self, scope: _Scope, node_defs: Sequence[Any], outputs: Sequence[str] = ()) -> list[Node]:
        """Returns the nodes that act on the world."""
        by_name = {node.name: node for node in node_defs}
        if len(by_name) < len(node_defs):
            twice = next(node.name for node in node_defs if by_name[node.name] is not node)
            raise ValueError(f"two nodes are named {twice!r}")
        try:
            order = post_order(
                by_name, lambda name: [n for n in map(node_name, by_name[name].input) if n in by_name]
            )
        except CycleError as cycle:
            raise ValueError(f"the graph has a cycle through {cycle.args[0]!r}") from None
        used = functools.cache(lambda: _outputs_used(node_defs, outputs))
        first = len(scope.builder.nodes)
        for name in order:
            self._add_node(scope, by_name[name], used)
        mark_batch_offsets(scope.builder.nodes[first:])
        return [node for node in scope.builder.nodes[first:] if _acts(node)]

    def _add_node(self, scope: _Scope, node_def: Any, outputs_used: Callable[[], Mapping[str, int]]) -> None:
        name, op, builder = node_def.name, node_def.op, scope.builder
        inputs, controls = [], []
        for reference in node_def.input:
            if not reference.startswith("^"):
                inputs.append(scope.value(reference, f"node {name!r}"))
            elif reference[1:] in scope.nodes:
                controls.append(scope.nodes[reference[1:]])
            else:
                raise ValueError(f"node {name!r} waits for {reference[1:]!r}, which is not in the graph")
        signature = registry.signature(op)
        attrs, recorded = _decode_attrs(node_def, signature)
        device, traced = node_def.device or scope.device, _traced_name(node_def)

        if op in CALL_OPS and self._can_inline(scope, attrs):
            results, node = self._inline(scope, traced, attrs["f"].name, inputs, controls, device)
        elif (branch := _branch_taken(op, attrs, inputs)) and self._is_readable(branch):
            results, node = self._inline(scope, traced, branch.name, inputs[1:], controls, device)
        else:
            builder.origin = Origin(
                scope.prefix + traced, op, functools.partial(self._locate, scope.function, traced)
            )
            builder.device, builder.controls = device, tuple(controls)
            inputs, attrs = self._counts.operands(builder, op, inputs, attrs)
            if signature is None:
                count = max(outputs_used()[name], len(recorded or ()))
                types = [TensorType(UNKNOWN, None)] * count
            else:
                try:
                    if op in WHILE_OPS:
                        inputs, attrs = self._loop(scope, op, attrs, inputs)
                    elif op == "TensorListSetItem" and behind_identities(inputs[0]) in scope.long_enough:
                        attrs = {**attrs, RESIZES: False}
                    else:
                        attrs = self._with_subgraphs(scope, op, attrs, inputs)
                    types = self._types(op, inputs, attrs, recorded)
                    if op == "Placeholder":
                        types = [with_extents(types[0], self._unknown_dim)]
                except KeyError as error:
                    raise ValueError(f"node {name!r} ({op}) lacks the attribute {error}") from None
                except registry.ShapeError as error:
                    if scope.checks_shapes:
                        raise ValueError(f"node {name!r} ({op}) is not valid: {error}") from None
                    # It fails if it runs, as it would have. It may be in a branch that these shapes rule out.
                    types = [TensorType(dtype, None) for dtype in signature.output_dtypes(attrs)]
            node = builder.append(op, inputs, attrs, types)
            if op == "TensorListPopBack" and (item := scope.items.get(inputs[0])) is not None:
                node.outputs[1].contents = item
            node.name, results = scope.prefix + name, self._counts.results(builder, node)
            if scope.controls and not node.is_pure:
                node.controls = tuple(dict.fromkeys((*node.controls, *scope.controls)))

        scope.nodes[name] = node
        scope.values.update((f"{name}:{index}", value) for index, value in enumerate(results))
        if results:
            scope.values[name] = results[0]
        if signature is not None and scope.depth:
            ports = [f"{a.name}:{i}" for a in signature.outputs for i in range(len(a.dtypes(attrs)))]
            scope.values.update((f"{name}:{port}", value) for port, value in zip(ports, results))

    def _types(
        self, op: str, inputs: list[Value], attrs: dict[str, Any], recorded: list[Shape | None] | None
    ) -> list[TensorType]:
        """Once a recorded shape may be false, so may all that were worked out after it."""
        if op in CORRECTIONS and recorded:
            found = (type.shape for type in infer_types(op, inputs, attrs))
            self._trusts_recorded &= all(map(bears_out, found, recorded))
        return infer_types(op, inputs, attrs, recorded if self._trusts_recorded or not inputs else None)

    def _is_readable(self, reference: FunctionRef) -> bool:
        """Whether the function is here, is no template, and holds only ops that we can write back."""
        function = self._functions.get(reference.name)
        return (
            function is not None
            and not function.signature.attr
            and all(registry.signature(node.op) for node in function.node_def)
        )

    def _can_inline(self, scope: _Scope, attrs: Mapping[str, Any]) -> bool:
        if not self._is_readable(attrs["f"]):
            return False
        marks = self._functions[attrs["f"].name].attr
        if attrs.get(MUST_COMPILE) or (MUST_COMPILE in marks and marks[MUST_COMPILE].b):
            return scope.is_compiled
        return not ("_noinline" in marks and marks["_noinline"].b)

    def _inline(
        self, scope: _Scope, name: str, callee: str, inputs: list[Value], controls: list[Node], device: str
    ) -> tuple[list[Value], Node]:
        """Returns the call's results, and a node that is done when its effects are."""
        waits = (*scope.controls, *controls)
        inner = _Scope(
            scope.builder, callee, scope.is_compiled, f"{scope.prefix}{name}/", device, waits, scope.depth + 1
        )
        results, effects = self._add_body(inner, inputs)
        builder = scope.builder
        builder.origin = Origin(scope.prefix + name, "call")
        builder.device, builder.controls = device, tuple(controls)
        if controls:
            results = [builder.add("Identity", [value], [value.type]).output for value in results]
        reads = [node for node in inner.nodes.values() if not node.is_pure or node.op == "NoOp"]
        builder.controls = tuple(dict.fromkeys((*controls, *effects, *reads)))
        return results, builder.append("NoOp", (), {}, ())

    def _add_body(self, scope: _Scope, arguments: Sequence[Value]) -> tuple[list[Value], list[Node]]:
        function = self._functions[scope.function]
        if scope.depth > _DEEPEST_NESTING:
            raise ValueError(f"functions are nested more than {_DEEPEST_NESTING} deep at {scope.function!r}")
        for arg, value in zip(function.signature.input_arg, arguments):
            self._bind(scope, arg.name, value)
        kept = self._add_nodes(scope, function.node_def)
        results = [
            scope.value(function.ret[arg.name], scope.function) for arg in function.signature.output_arg
        ]
        effects = [scope.nodes[name] for _, name in sorted(function.control_ret.items())]
        for arg in function.signature.input_arg:
            del scope.nodes[arg.name]
        return results, [*effects, *kept]

    def _subgraph(
        self, outer: _Scope, name: str, arguments: Sequence[Argument], compiled: bool = False
    ) -> Graph:
        function = self._functions[name]
        attrs = {k: attributes.decode(v) for k, v in sorted(function.attr.items()) if k not in _DERIVED_ATTRS}
        is_compiled = outer.is_compiled or compiled or bool(attrs.get(MUST_COMPILE))
        scope = _Scope(NodeBuilder(), name, is_compiled, depth=outer.depth + 1)
        names = [arg.name for arg in function.signature.input_arg]
        parameters = [_parameter(scope.builder, *pair) for pair in zip(names, arguments)]
        scope.items = {x: a.items for x, a in zip(parameters, arguments) if a.items is not None}
        scope.long_enough = {x for x, a in zip(parameters, arguments) if a.is_long_enough}
        return scope.builder.finish(name, *self._add_body(scope, parameters), attrs)

    def _loop(
        self, scope: _Scope, op: str, attrs: dict[str, Any], inputs: list[Value]
    ) -> tuple[list[Value], dict[str, Any]]:
        """Its operands and attributes. It is read again if its trips tell how long some lists become."""
        loaded = self._with_subgraphs(scope, op, attrs, inputs)
        loop = Node(op, inputs, loaded, [], is_pure=False)
        filled = filled_lists(scope.builder, loop, may_grow=not scope.is_compiled)
        if not (sized := sized_stacks(scope.builder, loop) | filled):
            return inputs, loaded
        inputs = [sized.get(i, x) for i, x in enumerate(inputs)]
        return inputs, self._with_subgraphs(scope, op, attrs, inputs, filled)

    def _with_subgraphs(
        self, scope: _Scope, op: str, attrs: dict[str, Any], inputs: list[Value], filled: Container[int] = ()
    ) -> dict[str, Any]:
        """Imports the functions of a loop, branch or call for these operands."""
        if op not in (*WHILE_OPS, *BRANCH_OPS, *CALL_OPS):
            return attrs
        references = {k: v for k, v in attrs.items() if isinstance(v, FunctionRef) or k == "branches"}
        flat = [r for v in references.values() for r in (v if isinstance(v, tuple) else (v,))]
        if not all(map(self._is_readable, flat)):
            return attrs
        if op in WHILE_OPS:
            body, arguments = self._loop_body(scope, attrs["body"].name, inputs, filled)
            return {**attrs, "body": body, "cond": self._subgraph(scope, attrs["cond"].name, arguments)}
        arguments = [Argument(v.type, v.contents) for v in (inputs[1:] if op in BRANCH_OPS else inputs)]
        graphs = [self._subgraph(scope, r.name, arguments, bool(attrs.get(MUST_COMPILE))) for r in flat]
        loaded = (with_sized_fakes(graph, graphs) for graph in graphs)

        def load(reference: Any) -> Any:
            return tuple(map(load, reference)) if isinstance(reference, tuple) else next(loaded)

        return {**attrs, **{key: load(reference) for key, reference in references.items()}}

    def _loop_body(
        self, scope: _Scope, name: str, inputs: list[Value], filled: Container[int]
    ) -> tuple[Graph, list[Argument]]:
        """Widens the operands' types until the body gives back what it takes."""
        unchanged = _handed_on(self._functions[name], ["Identity"])
        popped = _handed_on(self._functions[name], ["Identity", "TensorListPopBack"])
        arguments = [
            Argument(
                v.type,
                v.contents if i in unchanged else None,
                constant_item(v) if i in popped else None,
                i in filled,
            )
            for i, v in enumerate(inputs)
        ]
        while True:
            body = self._subgraph(scope, name, arguments)
            widened = [
                a
                if behind_identities(result) is parameter
                else replace(a, type=common_type([a.type, result.type]), contents=None)
                for a, parameter, result in zip(arguments, body.parameters, body.outputs)
            ]
            if all(_outline(a.type) == _outline(b.type) for a, b in zip(arguments, widened)):
                return body, arguments
            arguments = widened


def _traced_name(node_def: Any) -> str:
    """Without the number that it was given to keep it apart from a function's result."""
    earlier = node_def.experimental_debug_info.original_node_names
    return str(
        earlier[0] if len(earlier) == 1 and node_def.name.startswith(f"{earlier[0]}_") else node_def.name
    )


def _parameter(builder: NodeBuilder, name: str, argument: Argument) -> Value:
    value = builder.parameter(argument.type)
    value.contents, value.node.name, value.node.origin = argument.contents, name, Origin(name, "argument")
    return value


def _outline(type: TensorType) -> tuple[Any, ...]:
    dims = type.shape and [None if isinstance(n, Symbol) else n for n in type.shape]
    return dims, type.has_room, type.holds and _outline(type.holds)


def _branch_taken(op: str, attrs: Mapping[str, Any], inputs: Sequence[Value]) -> FunctionRef | None:
    """For an If whose condition follows from shapes and constants."""
    condition = inputs[0].contents if op in ("If", "StatelessIf") else None
    return (
        None if condition is None or condition.ndim else attrs["then_branch" if condition else "else_branch"]
    )


def _acts(node: Node) -> bool:
    return not (node.is_pure or node.op in READ_OPS or node.op.startswith(("Random", "Placeholder")))


def _decode_attrs(
    node_def: Any, signature: registry.Signature | None
) -> tuple[dict[str, Any], list[Shape | None] | None]:
    """A node's attributes, and the shapes that were recorded for its results."""
    attrs, recorded = dict(signature.defaults) if signature else {}, None
    for key, attr in sorted(node_def.attr.items()):
        if key == "_output_shapes":
            recorded = [attributes.decode_shape(shape) for shape in attr.list.shape]
        if key not in _DERIVED_ATTRS or signature is None:
            attrs[key] = attributes.decode(attr)
    if node_def.op in BRANCH_OPS and recorded:  # a zero may be a FakeParam's word for an unknown size
        recorded = [None if shape and 0 in shape else shape for shape in recorded]
    if node_def.op == "Const" and "value" in attrs:
        recorded = [attrs["value"].type.shape]
    if node_def.op == "Placeholder" and "shape" in node_def.attr:
        recorded = [refined(attributes.decode_shape(node_def.attr["shape"].shape), (recorded or [None])[0])]
    return attrs, recorded


def _outputs_used(node_defs: Sequence[Any], outputs: Sequence[str]) -> Mapping[str, int]:
    """How many results each node must have, which is all that we know of an unregistered op."""
    counts: dict[str, int] = defaultdict(int)
    for reference in (*outputs, *(reference for node in node_defs for reference in node.input)):
        name, _, index = reference.partition(":")
        counts[name] = max(counts[name], int(index) + 1 if index.isdecimal() else 1)
    return counts


def _handed_on(function: Any, through: Sequence[str]) -> set[int]:
    """Positions at which a function returns its own argument, by way of these ops alone."""
    sources = {node.name: node.input[0] for node in function.node_def if node.op in through}
    positions = set()
    for position, (arg, result) in enumerate(
        zip(function.signature.input_arg, function.signature.output_arg)
    ):
        name = node_name(function.ret[result.name])
        for _ in range(len(sources)):
            if name not in sources:
                break
            name = node_name(sources[name])
        if name == arg.name:
            positions.add(position)
    return positions

"""`tf_xopt.optimize_graph_def`: a GraphDef in, a GraphDef of stock ops out."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_xopt import pipeline
from tf_xopt.autodiff.stored import Plan
from tf_xopt.errors import MemoryLimitError
from tf_xopt.graph import registry, steering
from tf_xopt.graph.attributes import decode
from tf_xopt.graph.exporter import export
from tf_xopt.graph.importer import Importer, node_name
from tf_xopt.graph.ir import MUST_COMPILE, CycleError, Graph, post_order
from tf_xopt.options import from_keywords, nearest, with_environment
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.report import Report
from tf_xopt.rules.opaque import PLACEHOLDERS
from tf_xopt.runtime import memory_check
from tf_xopt.tuning.tuner import tuner_for

Shapes = Mapping[str, Sequence[int | None]]
_LOST = "this graph lost its custom gradients when it was split. Convert a SavedModel to keep them"
_MOST_NODES = 1_000_000
_FRAME_OPS = frozenset(
    f"{prefix}{op}" for prefix in ("", "Ref") for op in ("Switch", "Merge", "Enter", "Exit", "NextIteration")
)


def optimize_graph_def(
    graph_def: Any, outputs: Sequence[str] | None = None, input_shapes: Shapes | None = None, **options: Any
) -> tuple[Any, Report]:
    """Rewrites a GraphDef. The one that is passed in stays as it is.

    Args:
        graph_def: A `tf.compat.v1.GraphDef`.
        outputs: The tensors to keep, such as `"y:0"`. By default, the results that nothing reads.
        input_shapes: Shapes for placeholders, by name, where the graph leaves them open.
        **options: tf_xopt's options, such as `memory_limit="1GB"`.

    Returns:
        The new GraphDef, with the same input and output names, and a report.

    Raises:
        ValueError: The graph is malformed, or an output or input is not in it.
        MemoryLimitError: The graph cannot be held within `memory_limit`.
    """
    return convert(graph_def, outputs, input_shapes or {}, with_environment(from_keywords(options)))


def convert(
    graph_def: Any, outputs: Sequence[str] | None, input_shapes: Shapes, options: Options
) -> tuple[Any, Report]:
    if not isinstance(graph_def, tf.compat.v1.GraphDef):
        raise TypeError(f"expected a GraphDef, not {type(graph_def).__name__}")
    pinned = with_shapes(graph_def, input_shapes)
    uncompile_if_asked(pinned, options)
    wanted = output_names(pinned, outputs)
    if reason := why_not_rewritten(pinned.node):
        return pinned, pipeline.unchanged("graph", reason, options)
    graph = Importer(pinned.library, unknown_dim=options.max_unknown_dim).whole_graph(
        "graph", pinned.node, wanted
    )

    def plan(graph: Graph, options: Options) -> pipeline.Outcome:
        tuner = tuner_for(options, graph)
        return pipeline.optimize(graph, options, is_stored=True, is_function=False, tuner=tuner)

    outcome = planned(graph, plan, options)
    report = memory_check.for_a_file(outcome.report, options)
    if outcome.graph is graph:
        return pinned, report
    result = export(
        outcome.graph, pinned.library, [name for name in wanted if not name.startswith("^")]
    ).graph_def
    result.versions.CopyFrom(pinned.versions)
    return result, report


def planned(graph: Graph, plan: Plan, options: Options) -> pipeline.Outcome:
    """Custom gradients stay, unless the graph has to be split, which they are in the way of."""
    if not steering.has_custom_gradients(graph):
        return plan(graph, options)
    outcome = plan(steering.unsteered(graph), options)
    if not steering.has_generated_loops(outcome.graph):
        with contextlib.suppress(MemoryLimitError):
            return plan(graph, options)
    return replace(outcome, graph=steering.without_gradient(outcome.graph, _LOST))


def uncompile_if_asked(graph_def: Any, options: Options) -> bool:
    """With `jit_compile` set to false, takes the marks off compiled functions, unless some op needs XLA."""
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]
    if options.jit_compile or any(node.op.startswith("Xla") for node in nodes):
        return False
    for marked in (each for each in (*functions, *nodes) if MUST_COMPILE in each.attr):
        for mark in (MUST_COMPILE, "_noinline"):
            marked.attr.pop(mark, None)
    return True


def why_not_rewritten(nodes: Sequence[Any], as_function: bool = False) -> str | None:
    for node in nodes:
        signature = registry.signature(node.op)
        if node.op in _FRAME_OPS:
            return "the graph has Switch and Merge control flow, which is not rewritten"
        if as_function and (signature is None or any(argument.is_ref for argument in signature.inputs)):
            return f"{node.op} {node.name!r} is unregistered or changes a reference, so nothing is rewritten"
    return None


def check_size(graph_def: Any) -> None:
    """Calls are inlined, so a small file can stand for a graph without end."""
    bodies = {function.signature.name: function.node_def for function in graph_def.library.function}

    def callees(nodes: Sequence[Any]) -> list[str]:
        attrs = (attr for node in nodes for attr in node.attr.values())
        return [f.name for attr in attrs for f in (attr.func, *attr.list.func) if f.name in bodies]

    called = {name: callees(nodes) for name, nodes in bodies.items()}
    sizes: dict[str, int] = {}
    try:
        for name in post_order(callees(graph_def.node), called.__getitem__):
            sizes[name] = len(bodies[name]) + sum(sizes[callee] for callee in called[name])
    except CycleError as cycle:
        raise ValueError(f"the function {cycle.args[0]!r} calls itself") from None
    if len(graph_def.node) + sum(sizes[name] for name in callees(graph_def.node)) > _MOST_NODES:
        raise ValueError(f"with its calls expanded, it has more than the limit of {_MOST_NODES:,} nodes")


def with_shapes(graph_def: Any, input_shapes: Shapes) -> Any:
    pinned = tf.compat.v1.GraphDef()
    pinned.CopyFrom(graph_def)
    placeholders = {node.name: node for node in pinned.node if node.op in PLACEHOLDERS}
    for name, dims in input_shapes.items():
        node = placeholders.get(node_name(name))
        if node is None:
            hint = f"did you mean {nearest(name, placeholders)!r}?" if placeholders else "it has none"
            raise ValueError(f"{name!r} is not one of the graph's placeholders; {hint}")
        declared = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
        given = tf.TensorShape([None if n == -1 else n for n in dims])
        if not declared.is_compatible_with(given):
            raise ValueError(f"the shape {given} does not suit {name!r}, which is declared as {declared}")
        node.attr["shape"].shape.CopyFrom(declared.merge_with(given).as_proto())
    return pinned


def output_names(graph_def: Any, outputs: Sequence[str] | None) -> list[str]:
    """Tensors as `node:index`, and nodes without results as `^node`."""
    nodes = {node.name: node for node in graph_def.node}
    if outputs is None:
        read = {node_name(name) for node in graph_def.node for name in node.input if not name.startswith("^")}
        ends = [node for node in graph_def.node if node.name not in read]
        return [name for node in ends for name in _results(node)]
    names = []
    for output in [outputs] if isinstance(outputs, str) else outputs:
        if node_name(output) not in nodes:
            hint = f"; did you mean {nearest(output, nodes)!r}?" if nodes else ""
            raise ValueError(f"the output {output!r} is not in the graph{hint}")
        names.append(output if ":" in output else _results(nodes[node_name(output)])[0])
    return list(dict.fromkeys(names))


def _results(node: Any) -> list[str]:
    signature = registry.signature(node.op)
    try:
        attrs = {key: decode(attr) for key, attr in node.attr.items() if key != "value"}
        count = len(signature.output_dtypes({**signature.defaults, **attrs})) if signature else 0
    except KeyError:  # the importer names what is missing
        count = 0
    return [f"{node.name}:{index}" for index in range(count)] or [f"^{node.name}"]

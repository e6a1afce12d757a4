"""What a stateful op can do to state that its operands do not show."""

from collections.abc import Mapping
from typing import Any

from tf_xopt.graph import registry
from tf_xopt.graph.attributes import FunctionRef
from tf_xopt.graph.ir import PARAMETER, READ_OPS, Node
from tf_xopt.graph.types import RESOURCE

# Python code runs in the first two. The others run a dataset, and so the functions that it maps.
_CALLBACKS = ("PyFunc", "EagerPyFunc", "DatasetToSingleElement", "DatasetToTFRecord")
# Their kernels count the classes that they have seen, seeded or not.
_LEARNING_SAMPLERS = ("LearnedUnigramCandidateSampler", "ThreadUnsafeUnigramCandidateSampler")


def runs_unseen_code(node: Node) -> bool:
    """Whether the node can read or write any variable, without being given its handle."""
    if node.is_pure or node.op == PARAMETER:
        return False
    if node.subgraphs:
        return any(runs_unseen_code(inner) for subgraph in node.subgraphs for inner in subgraph.nodes)
    items = (item for attr in node.attrs.values() for item in (attr if type(attr) is tuple else (attr,)))
    return (
        node.op in _CALLBACKS
        or registry.signature(node.op) is None
        or any(isinstance(item, FunctionRef) for item in items)
    )


def may_write(node: Node) -> bool:
    """Whether a variable can change while the node runs. Any two handles can name one variable."""
    if node.is_pure or node.op in READ_OPS:
        return False
    if node.subgraphs:
        return any(may_write(inner) for subgraph in node.subgraphs for inner in subgraph.nodes)
    return _has_handle(node) or runs_unseen_code(node)


def may_access(node: Node) -> bool:
    """Whether the node can read or write a variable."""
    return not node.is_pure and (_has_handle(node) or runs_unseen_code(node))


def is_repeatable(node: Node) -> bool:
    """Whether running the node again gives the same results and changes nothing."""
    if node.subgraphs:
        return all(is_repeatable(inner) for subgraph in node.subgraphs for inner in subgraph.nodes)
    if node.is_pure or node.op.startswith(("LookupTableFind", "LookupTableSize")):
        return True
    return "seed" not in node.attrs and not may_write(node)


def _has_handle(node: Node) -> bool:
    return any(x.dtype == RESOURCE or x.dtype.endswith("_ref") for x in node.inputs)


def has_sequence(op: str, attrs: Mapping[str, Any]) -> bool:
    """Whether the executor's kernel for the op holds its place in a fixed sequence of draws.

    A new kernel starts that sequence again. XLA ignores the seeds, and has no such sequence.
    """
    if not (attrs.get("seed") or attrs.get("seed2") or op in _LEARNING_SAMPLERS):
        return False
    signature = registry.signature(op)
    return (
        signature is not None
        and signature.is_stateful
        # A queue or a dataset has its generator in the resource that it makes.
        and not any(a.is_ref or a.dtype in (RESOURCE, "variant") for a in signature.outputs)
    )

"""Converts a model of any kind."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tf_xopt.converter import graph_def as graph_defs
from tf_xopt.converter import signatures
from tf_xopt.converter.files import Model
from tf_xopt.graph import registry
from tf_xopt.graph.attributes import decode, encode
from tf_xopt.graph.importer import node_name
from tf_xopt.proto.options_pb2 import Options
from tf_xopt.report import Report


@dataclass
class Pins:
    """What the user says of a model's inputs and outputs."""

    outputs: Sequence[str] = ()
    shapes: graph_defs.Shapes = field(default_factory=dict)
    config: Any = None  # a tfcompile configuration


def convert(model: Model, pins: Pins, options: Options) -> tuple[Model, list[Report]]:
    """The model that is passed in stays as it is."""
    model = replace(model, proto=copy.deepcopy(model.proto))
    for graph_def in model.graph_defs:
        graph_defs.check_size(graph_def)
    pins = resolved(model, pins)
    if not model.meta_graphs:
        graph_def, report = graph_defs.convert(model.proto, pins.outputs or None, pins.shapes, options)
        return replace(model, proto=graph_def), [report]
    return model, [
        r for meta in model.meta_graphs for r in signatures.convert(meta, pins.outputs, pins.shapes, options)
    ]


def resolved(model: Model, pins: Pins) -> Pins:
    """The same without a configuration. Its feeds become placeholders, in the model itself."""
    if pins.config is None:
        return pins
    for graph_def in model.graph_defs:
        for feed in pins.config.feed:
            _make_feedable(graph_def, feed)
    shapes = {feed.id.node_name: [dim.size for dim in feed.shape.dim] for feed in pins.config.feed}
    fetches = [f"{fetch.id.node_name}:{fetch.id.output_index}" for fetch in pins.config.fetch]
    return Pins([*fetches, *pins.outputs], {**shapes, **pins.shapes})


def _make_feedable(graph_def: Any, feed: Any) -> None:
    name = feed.id.node_name
    node = next((node for node in graph_def.node if node.name == name), None)
    if node is None:
        raise ValueError(f"the configuration feeds {name!r}, which is not in the graph")
    if node.op in graph_defs.PLACEHOLDERS:
        return
    signature = registry.signature(node.op)
    attrs = {key: decode(attr) for key, attr in node.attr.items()}
    dtypes = signature.output_dtypes({**signature.defaults, **attrs}) if signature else []
    ports = {x.partition(":")[2] for other in graph_def.node for x in other.input if node_name(x) == name}
    if not dtypes or feed.id.output_index or ports - {"", "0"}:
        raise ValueError(
            f"{name!r} cannot be fed: only a known op's first result can, if its others are unused"
        )
    node.op = "Placeholder"
    node.ClearField("input")
    node.ClearField("attr")
    encode(dtypes[0], node.attr["dtype"])

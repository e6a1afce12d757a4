"""Requests for tiles, and how a rule passes them from an op's result up to its operands."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from tf_xopt.graph.ir import Node, Value
from tf_xopt.rules import Kind, Rule, rule_for
from tf_xopt.rules.rule import Label


class Frame:
    """Which positions along an axis a trip of the loop covers.

    `ROOT` is the loop's own run of positions. Any other frame is where an op such as a slice or a
    gather reads its operand, when its result is cut by the parent frame.
    """

    __slots__ = ("extent", "label", "operand", "task")

    def __init__(self, task: Task | None = None, operand: int = 0, label: Label = 0, extent: int = 0) -> None:
        self.task, self.operand, self.label = task, operand, label
        self.extent = extent  # how many positions all trips cover together; 0 for the axis's own length


ROOT = Frame()
Cut = tuple[Frame | None, ...]  # for each axis; None where it is whole


def hull(cuts: Iterable[Cut]) -> Cut:
    """The smallest tile that holds all of these."""
    return tuple(frames[0] if len(set(frames)) == 1 else None for frames in zip(*cuts))


class Request(NamedTuple):
    """A tile of a value."""

    value: Value
    cut: Cut

    @property
    def is_whole(self) -> bool:
        return not any(self.cut)

    def share(self, fraction: float) -> float:
        """The part of the value in one tile, if a trip covers this fraction of the loop."""
        share = 1.0
        for frame, n in zip(self.cut, self.value.shape):
            if frame:
                share *= fraction * (frame.extent or n) / n
        return share


class Task(NamedTuple):
    """Running a node on one tile, with these of its labels cut."""

    node: Node
    cuts: tuple[tuple[Label, Frame], ...]

    @property
    def rule(self) -> Rule:
        rule = rule_for(self.node)
        assert rule is not None
        return rule

    @property
    def is_reducing(self) -> bool:
        return any(label in self.rule.reduced for label, _ in self.cuts)

    def extent(self, label: Label) -> int:
        """The length of the axis that has this label, on the result if it is there."""
        rule, node = self.rule, self.node
        for labels, value in zip((rule.results[0], *rule.operands), (node.output, *node.inputs)):
            if label in labels:
                return value.shape[labels.index(label)]
        raise KeyError(label)

    def result(self, index: int) -> Request:
        cuts = dict(self.cuts)
        return Request(self.node.outputs[index], tuple(map(cuts.get, self.rule.results[index])))  # type: ignore[arg-type]


class Tasks:
    """Works out tasks and their operands, once each, so that equal requests are equal objects."""

    def __init__(self) -> None:
        self.operands = functools.cache(self._operands)
        self.making = functools.cache(self._making)

    @staticmethod
    def _operands(task: Task) -> list[Request]:
        rule, cuts = task.rule, dict(task.cuts)
        requests = []
        for position, value in enumerate(task.node.inputs):
            labels = rule.operands[position] if position < len(rule.operands) else ()
            frames = {label: cuts[label] for label in labels if label in cuts}
            for label, frame in frames.items():
                if (position, label) in rule.remaps:
                    frames[label] = Frame(task, position, label, frame.extent or task.extent(label))
            cut = tuple(map(frames.get, labels)) if frames else (None,) * value.rank  # type: ignore[arg-type]
            requests.append(Request(value, cut))
        return requests

    @staticmethod
    def _making(request: Request) -> Task | None:
        """The task that computes a tile, or None if the value's op cannot make just that part."""
        value = request.value
        rule = rule_for(value.node)
        if rule is None:
            return None
        cuts = {}
        for axis, (label, frame) in enumerate(zip(rule.results[value.index], request.cut)):
            if frame is None:
                continue
            if label is None:
                return None
            if frame is not ROOT:
                regroups = rule.kind is Kind.RESHAPE and (
                    value.node.inputs[0].shape[rule.operands[0].index(label)] != value.shape[axis]
                )
                if regroups or rule.needs_runs:
                    return None
            cuts[label] = frame
        return Task(value.node, tuple(sorted(cuts.items(), key=lambda item: item[0])))

"""Disjoint sets."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class DisjointSets(Generic[Item]):
    """Every item starts in a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        """The item that stands for this one's set."""
        parents = self._parents
        while item in parents:
            parent = parents[item]
            parents[item] = parents.get(parent, parent)
            item = parent
        return item

    def join(self, a: Item, b: Item) -> None:
        a, b = self.find(a), self.find(b)
        if a != b:
            self._parents[b] = a

    def grouped(self, items: Iterable[Item]) -> list[list[Item]]:
        """These items by their sets, in the order in which they come."""
        groups: dict[Item, list[Item]] = {}
        for item in items:
            groups.setdefault(self.find(item), []).append(item)
        return list(groups.values())

"""Bounds what a trace keeps of its plans, as a server may see any number of shapes."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable

from tf_xopt.autodiff.program import Program

MOST_KEPT = 128
MOST_KEPT_WHOLE = 4  # with their graphs and reports, which are most of their size


class Plans:
    """Those that were used last. Any thread may look one up, while one at a time adds."""

    def __init__(self) -> None:
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()

    def get(self, key: Hashable) -> Program | None:
        with contextlib.suppress(KeyError):
            self._programs.move_to_end(key)
        return self._programs.get(key)

    def add(self, key: Hashable, program: Program) -> Program:
        self._programs[key] = program
        if len(self._programs) > MOST_KEPT:
            self._programs.popitem(last=False)
        for older in list(self._programs.values())[:-MOST_KEPT_WHOLE]:
            older.forget_graphs()
        return program

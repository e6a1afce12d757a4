"""What is true of an op whatever its operands. Passes and back ends ask here, and name few ops themselves.

Each op gets its traits in the module of its family, beside its rule. `continuity.py` adds what the
same-bits rule needs to know.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tf_xopt.graph.ir import Node, Value


def op_names(ops: str | Iterable[str]) -> tuple[str, ...]:
    return tuple(ops.split() if isinstance(ops, str) else sorted(ops))


class Trait(set[str]):
    """The ops that have a property."""

    def declare(self, ops: str | Iterable[str]) -> None:
        self.update(op_names(ops))


# Memory.
GIVEN = Trait()  # its result belongs to the caller, to the graph or to a variable
ALIAS = Trait()  # each result is the buffer of the operand at its position
BARRIER = Trait()  # an alias that nothing is fused through
UPDATE = Trait()  # its first result is its first operand, changed in place
LOOP = Trait()  # each result takes over the buffer of the operand at its position
RESERVES = Trait()  # a result of unknown size is only the kernel's notes for its gradient
WRITES_VARIABLE = Trait()  # its second operand becomes a variable's buffer
ADDS_TO_VARIABLE = Trait()  # its second operand is added to a variable, or taken from it, in place
CHANGES_VARIABLE = Trait()  # its first operand is the variable's handle

# Arithmetic.
MATRIX_KERNEL = Trait()  # not a contraction, but it runs in a library's kernel that is built on one
FOURIER = Trait()
PRODUCT = Trait()  # a contraction, where it has a rule
REDUCES = Trait()  # one reduction, which reads each element of its first operand once
SELECTS = Trait()  # a reduction whose result is one of the elements
FINDS_POSITION = Trait()  # a reduction whose result is an element's position
ADDS = Trait()  # its result is the sum or difference of its operands
NORMALISES_ROWS = Trait()  # reductions along the last axis, with elementwise ops around them
ITERATES = Trait()  # elementwise, but XLA computes it in a loop of its own
INTEGER_DIVISION = Trait()  # on integers, the executor's kernel raises for some second operands

# Data movement.
SLICES = Trait()
PADS = Trait()  # its result is one operand among copies of a number
JOINS = Trait()  # its result is its operands side by side
GATHERS = Trait()  # reads positions that an operand lists, and on the executor raises if one is out of range
KEEPS_MAGNITUDES = Trait()  # its result holds elements of its first operand, unchanged but for their sign
COPIES_LIST = Trait()  # it reads or writes every item of a tensor list, and not just one
COMPOSITE = Trait()  # the splitter can spell it out in other ops, to cut an axis that its rule keeps whole
EXCHANGE = Trait()  # among replicas. Each result comes from the operands that they all have at its position
READS_SHAPE = Trait()  # its result depends on its operand's shape alone

# The position of an operand that the op is linear in.
LINEAR_IN: dict[str, int] = {}
# For a reduction, the binary op that it applies.
REDUCES_WITH: dict[str, str] = {}
# How many of an op's first operands are data. The values of the others may decide its result's shape.
DATA_OPERANDS: dict[str, int] = {}


# Working memory that the sweep over ops cannot find out: on any back end, and on top of that under XLA.
SCRATCH: dict[str, Callable[[Node], int]] = {}
COMPILED_SCRATCH: dict[str, Callable[[Node], int]] = {}
# What an op's measured scratch space may grow with, besides its largest tensor. See backends/scratch.py.
SCRATCH_GROWS_WITH: dict[str, Callable[[Node], int]] = {}


def needs_scratch(ops: str | Iterable[str], nbytes: Callable[[Node], int], if_compiled: bool = False) -> None:
    (COMPILED_SCRATCH if if_compiled else SCRATCH).update(dict.fromkeys(op_names(ops), nbytes))


def scratch_grows_with(ops: str | Iterable[str], nbytes: Callable[[Node], int]) -> None:
    SCRATCH_GROWS_WITH.update(dict.fromkeys(op_names(ops), nbytes))


def all_operands(node: Node) -> int:
    return sum(value.nbytes for value in node.inputs)


def largest_tensor(node: Node) -> int:
    return max(value.nbytes for value in (*node.inputs, *node.outputs))


def index_operands(node: Node) -> int:
    """The smallest of integers that is more than a shape or an axis. The data may be integers too."""
    positions = (x for x in node.inputs if x.dtype.is_integer and x.dtype.size >= 4)
    return min((x.nbytes for x in positions if x.size > 8), default=0)


def widened_result(node: Node) -> int:
    return widened_bytes(node.output)


def widened_bytes(value: Value) -> int:
    """With half precision as float32."""
    return value.nbytes * (2 if value.dtype.is_half else 1)


def is_free(node: Node) -> bool:
    """Whether running the node takes no time."""
    return node.op in ALIAS or node.op in GIVEN


def behind_aliases(value: Value) -> Value:
    while value.op in ALIAS:
        value = value.node.inputs[value.index]
    return value

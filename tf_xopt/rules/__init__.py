"""Each op described once, in index notation. The passes and the cost model all read this table."""

from tf_xopt.rules import (  # noqa: F401 (importing a family registers it)
    contractions,
    distance_repair,
    elementwise,
    indexing,
    layout,
    linear_algebra,
    neural,
    random,
    reductions,
    slicing,
    softmax,
    statistics,
)
from tf_xopt.rules.rule import FAMILIES, Kind, Rule, kind_of, rule_for

__all__ = ["FAMILIES", "Kind", "Rule", "kind_of", "rule_for"]

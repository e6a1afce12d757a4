"""Each op described once, by its index notation and its traits. Passes and back ends all read this table."""

from tf_xopt.rules import (  # noqa: F401 (importing a family registers it)
    contractions,
    distance_repair,
    elementwise,
    exchanges,
    indexing,
    layout,
    linear_algebra,
    maps,
    neural,
    opaque,
    paired_indexing,
    pooling,
    random,
    reductions,
    resizing,
    slicing,
    softmax,
    statistics,
    traits,
)
from tf_xopt.rules.rule import FAMILIES, Kind, Rule, kind_of, rule_for

__all__ = ["FAMILIES", "Kind", "Rule", "kind_of", "rule_for", "traits"]

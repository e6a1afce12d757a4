"""Decides which values are kept, which are made in tiles, and in which loops. It builds no loop.

A *recipe* is a value that is never stored: each tile of it is computed where it is needed. A *sink* is an op
that reads a recipe, or makes one among other results, and has a result that is stored. A loop computes one
or more sinks.

`planner.py` is the way in. `search.py` tries one cap on the size of a stored tensor after another,
and `large_search.py` fewer of them. For each cap:

1. `recipes.py` chooses the recipes, with `grouping.py` to gather their sinks into loops. `consistency.py`
   has the graph prepared, and the choice made again, until the same-bits rule holds.
2. `steps.py` puts those loops and the remaining ops in order.
3. `pricing.py` finds what is live around each loop, from the shapes in `sketch.py`. What the budget leaves
   is that loop's *room*.
4. `sizing.py` gives each loop the tile that fits its room and that `timing.py` expects to be fastest. If no
   tile will do, or if nesting is faster, one trip is written out as a graph and planned by the same search.
5. `pricing.py` prices the whole. If it does not fit or is slow, `checkpoints.py` drops values and computes
   them again. `outline.py` runs the last three steps.

`plan.py` has the result, and `printing.py` writes it out.
"""

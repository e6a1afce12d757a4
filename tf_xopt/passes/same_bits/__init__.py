"""The same-bits rule: two uses of a value that meet in something discontinuous come from one computation.

A value that is computed twice, even by the same ops, can differ in its last bit, and then `x == max(x)`
matches nothing. The op that brings the two uses together is a *meeting*, the value is its *subject*, and
the values on the ways from one to the other are its *bridge*.

Before the rewrites, `marked` puts a ONCE op behind each subject, and gives it and the meeting a tag in
common. Both survive when a pass copies them into a tile, a branch or a compiled part, and no rewrite looks
through a ONCE op. After each pass, `broken_tags` finds the meetings whose operands reach different copies.
"""

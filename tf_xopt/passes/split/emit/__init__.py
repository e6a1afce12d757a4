"""Turns a plan into a graph of stock ops, in the back end's own forms.

It decides one thing only: a faster form that takes memory is dropped if it does not fit the plan's room.
"""

from tf_xopt.passes.split.emit.graphs import Emitter

__all__ = ["Emitter"]

"""Turns a plan into a graph of stock ops, in the back end's own forms. All that it builds, the plan says."""

from tf_xopt.passes.split.emit.graphs import Emitter

__all__ = ["Emitter"]

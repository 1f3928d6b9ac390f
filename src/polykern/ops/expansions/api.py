"""The operator with its planner, and the rule for when to use it."""

from polykern.ops.expansions.op import forward
from polykern.ops.expansions.planner import rings, suits

__all__ = ["forward", "suits"]

forward.planner("simd")(rings)

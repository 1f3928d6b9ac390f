"""Depthwise convolution. `op.py` says what it means, and `planners.py` which kernel runs."""

from polykern.ops.depthwise import batching, fused, planners

__all__ = ["batching", "fused", "planners"]

"""Importing this registers the operator's planners."""

from polykern.ops.dense.cpu.planner import register_tiles
from polykern.ops.dense.op import forward
from polykern.ops.depthwise.chaining import Takes, with_stages

__all__ = ["forward"]

_TAKES = Takes.AFTER | Takes.OPERAND
forward.planner("simd")(with_stages(register_tiles, _TAKES, forward.name, general=False))  # type: ignore[arg-type]

"""The forward pass of a convolution with several groups, each of which is a dense layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from polykern.core.dtypes import compute_dtype
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense import op
from polykern.ops.dense.cpu.planner import register_tiles
from polykern.ops.stages.chaining import Takes, with_stages
from polykern.runtime.operators import Operator


def is_faster(x: View, weight: View, target: Target) -> bool:
    """A vector stays within one group, whose features must fill half of a register."""
    features = weight.shape[0] // (x.shape[1] // weight.shape[1])
    return target.model == "simd" and 2 * features >= target.lanes(compute_dtype(x.dtype))


def _declare(x: View, weight: View, bias: View | None, *operands: Any, **options: Any) -> op.Dense:
    """As `dense_conv` with no stage before it, but the weight has only one group's channels."""
    groups, rest = divmod(x.shape[1], weight.shape[1])
    if rest or weight.shape[0] % groups or options.get("before"):
        raise ValueError(f"grouped_conv: a weight of {weight.shape} does not fit x of {x.shape}")
    first = x.slice(1, 0, weight.shape[1])
    conv: op.Dense = op.forward.declare(first, weight, bias, *operands, **options)
    return replace(conv, image=x)


forward = Operator(_declare, name="grouped_conv", listed=False)
forward.planner("simd")(
    with_stages(register_tiles, Takes.AFTER | Takes.OPERAND, forward.name, general=False)
)

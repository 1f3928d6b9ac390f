"""A 1x1 layer whose input is first multiplied by a gate, for each image and channel.

A block of pixels multiplies its panel of weights instead, which is far smaller than the image.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from polykern.core.dtypes import f32
from polykern.core.integers import typical
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense import op
from polykern.ops.dense.cpu.kernels import MOST_GATED_DEPTH
from polykern.ops.dense.cpu.planner import register_tiles
from polykern.ops.stages.chaining import Takes, with_stages
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Decline, Plan

_LEAST_PIXELS = 100


@dataclass(frozen=True)
class _Gated(op.Dense):
    gate: Any = None


def suits(conv: op.Dense) -> bool:
    """In 16 bits the weights would be rounded once more."""
    image = conv.image
    is_plain = conv.is_pointwise and not conv.stages[0] and image.dtype is conv.rounding is f32
    pixels = typical(image.size) // max(typical(image.shape[0]) * image.shape[1], 1)
    return is_plain and image.shape[1] <= MOST_GATED_DEPTH and pixels >= _LEAST_PIXELS


def _declare(x: View, weight: View, bias: View | None, *operands: Any, **options: Any) -> _Gated:
    """As `dense_conv`, for a layer that it `suits`. The gate follows the stage's operands."""
    *others, gate = operands
    conv: op.Dense = op.forward.declare(x, weight, bias, *others, **options)
    return _Gated(**vars(conv), gate=gate.restride(gate.shape[:2], gate.strides[:2]))


def gated_tiles(conv: Any, target: Target) -> Plan | Decline:
    return register_tiles(conv, target, conv.gate)


forward = Operator(_declare, name="gated_dense_conv", listed=False)
forward.planner("simd")(
    with_stages(gated_tiles, Takes.AFTER | Takes.OPERAND, forward.name, general=False)
)

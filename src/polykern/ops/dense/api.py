"""The operators with their planners, and the rule for when to use them."""

from __future__ import annotations

from typing import Any

from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense import op
from polykern.ops.dense.cpu import planner as cpu
from polykern.ops.dense.general import general
from polykern.ops.dense.gpu import planner as gpu
from polykern.ops.dense.gpu import small
from polykern.ops.dense.op import Geometry, backward, forward
from polykern.ops.stages.chaining import Takes, with_stages

__all__ = ["backward", "forward", "is_faster"]

CPU, ANY = ("simd",), ()
_ALL = forward, op.grad_input, op.grad_weight

# The passes, the devices, the planner, and the stages that its kernels take.
FAMILIES: tuple[tuple[Any, ...], ...] = (
    (_ALL[:2], CPU, cpu.register_tiles, Takes.AFTER | Takes.OPERAND | Takes.SUMS),
    (_ALL[2:], CPU, cpu.weight_tiles, Takes.NOTHING),
    (_ALL, ANY, general, Takes.NOTHING),
)
forward.planner("simt")(small.small_forward)
forward.planner("simt")(gpu.thin_forward)
backward.planner("simt")(small.small_backward)
backward.planner("simt")(gpu.thin_backward)
for passes, models, family, takes in FAMILIES:
    for a_pass in passes:
        a_pass.planner(*models)(with_stages(family, takes, a_pass.name, general=not models))


def is_faster(
    x: View, weight: View, geometry: Geometry, target: Target, training: bool, frozen: bool = False
) -> bool:
    """Whether these kernels beat PyTorch's on a layer. x has the dtype that the layer runs in.

    A `frozen` weight is packed once, and not at each call.
    """
    if target.model == "simd" and not frozen and cpu.is_mostly_packing(x, weight):
        return False
    device = cpu if target.model == "simd" else gpu
    is_small = small.is_small(x, weight, geometry, target)
    return is_small or device.is_faster(x, weight, geometry, target, training)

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
from polykern.ops.dense.gpu.planner import is_faster_with_a_stage
from polykern.ops.dense.op import Geometry, backward, forward
from polykern.ops.stages.chaining import Takes, with_stages

__all__ = ["backward", "forward", "is_faster", "is_faster_with_a_stage"]

CPU, GPU, ANY = ("simd",), ("simt",), ()
_ALL = forward, op.grad_input, op.grad_weight

# The passes, the devices, the planner, and the stages that its kernels take.
FAMILIES: tuple[tuple[Any, ...], ...] = (
    (_ALL[:2], CPU, cpu.register_tiles, Takes.AFTER | Takes.OPERAND | Takes.SUMS),
    (_ALL[2:], CPU, cpu.weight_tiles, Takes.NOTHING),
    (_ALL[:1], GPU, small.any_pointwise, Takes.NOTHING),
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
    x: View,
    weight: View,
    geometry: Geometry,
    target: Target,
    training: bool,
    frozen: bool = False,
    normalised: bool = True,
) -> bool:
    """Whether these kernels beat PyTorch's on a layer. x has the dtype that the layer runs in.

    A `frozen` weight is packed once, and not at each call. A `normalised` layer is followed
    by a batch norm.
    """
    if target.model == "simd" and not frozen and cpu.is_mostly_packing(x, weight):
        return False
    device = cpu if target.model == "simd" else gpu
    layer = x, weight, geometry, target
    pixels = x.size // x.shape[1]
    is_small = small.is_small(*layer) or (
        not training
        and op.is_pointwise(weight, geometry)
        and small.has_few_pixels(x.dtype, pixels, weight.size, target)
    )
    if training and not normalised and gpu.needs_a_norm(weight, geometry, target):
        return is_small
    return is_small or device.is_faster(*layer, training)

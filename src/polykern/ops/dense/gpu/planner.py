"""The dense operators on tensor cores, and the layers that they suit."""

from __future__ import annotations

import math
from dataclasses import replace

from polykern.core.dtypes import DType
from polykern.core.integers import typical
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense.gpu import stems, warpgroup_tiling
from polykern.ops.dense.gpu.operands import LANES, MOST_TAPS, Window
from polykern.ops.dense.gpu.passes import Passes, Source
from polykern.ops.dense.op import Dense, Geometry, Gradients, is_pointwise
from polykern.ops.stages.plans import stage_launches
from polykern.runtime.plans import Decline, Plan

# Chosen with `polykern bench models` on an H200.
_MOST_WEIGHTS = {True: 30_000, False: 40_000}  # in training, and in inference
_MOST_WEIGHTS_WITHOUT_A_NORM = 16_384
_PIXELS_FOR_A_WEIGHT = 0.25
_SHARED_BYTES_FOR_A_CHANNEL = 128  # which leaves room for a strip of the weight, and the queues
_MOST_GATHERED_DEPTH = 64
_FEW_PIXELS, _SHALLOW = 112 * 112, 144  # for one image, chosen with `polykern bench serving`


def is_faster(x: View, weight: View, geometry: Geometry, target: Target, training: bool) -> bool:
    """For layers that are bound by memory, where a stage saves a pass. cuBLAS suits the rest."""
    features, depth = weight.shape[0], math.prod(weight.shape[1:])
    if _refusal(x.dtype, weight, x.size, target):
        return False
    if not is_pointwise(weight, geometry):
        is_shallow = x.shape[1] < LANES and depth <= _MOST_GATHERED_DEPTH and features <= 128
        return is_shallow or stems.suits(_window(x, weight, geometry), features)
    if (
        depth % LANES
        or max(depth, features) * _SHARED_BYTES_FOR_A_CHANNEL > target.most_local_bytes
    ):
        return False
    if not training and x.shape[0] == 1 < x.size // depth <= _FEW_PIXELS and depth <= _SHALLOW:
        return True  # a stage saves a launch
    most = min(_MOST_WEIGHTS[bool(training)], max(1024, x.size // depth / _PIXELS_FOR_A_WEIGHT))
    return weight.size <= most


def is_faster_with_a_stage(
    dtype: DType, pixels: int, depth: int, features: int, training: bool, target: Target
) -> bool:
    """Whether a pointwise product that runs the stage after it beats cuBLAS and a further pass."""
    if not dtype.is_half or depth % LANES or features % LANES:
        return False
    return warpgroup_tiling.beats_cublas(typical(pixels), depth, features, training, target)


def needs_a_norm(weight: View, geometry: Geometry, target: Target) -> bool:
    """Whether a layer trains faster here only if that also saves a batch norm's passes."""
    is_wide = is_pointwise(weight, geometry) and weight.size > _MOST_WEIGHTS_WITHOUT_A_NORM
    return target.model == "simt" and is_wide


def thin_forward(conv: Dense, target: Target) -> Plan | Decline:
    y, passes = conv.features, Passes(conv.rounding, target)
    return (
        _refusal(conv.rounding, conv.weight, y.size, target)
        or passes.product(_image(conv), conv.weight, conv.bias, y, conv.stages[1])
        or passes.plan()
    )


def thin_backward(call: Gradients, target: Target) -> Plan | Decline:
    conv = call.for_input or call.for_weight
    assert conv is not None
    x, seen, passes = conv.image, conv.features, Passes(conv.rounding, target)
    if declined := _refusal(conv.rounding, conv.weight, seen.size, target):
        return declined
    if call.for_input and (not conv.is_pointwise or x.shape[1] % LANES):
        return Decline(f"dx needs a pointwise layer, with channels in multiples of {LANES}")
    dy = Source(call.for_dy.operands[0], call.for_dy) if call.for_dy else Source(seen)  # type: ignore[arg-type]
    # Running the stage in both products pays only if dy is the larger array.
    if call.for_bias or (conv.is_pointwise and seen.shape[1] <= x.shape[1]):
        dy = passes.stored(dy)
    if call.for_bias:
        sums = replace(call.for_bias, operands=(dy.array,))
        passes.launches += stage_launches(sums, target, passes.scratch)
    gradient = (_image(call.for_weight), call.for_weight.weight) if call.for_weight else None
    if gradient and not call.for_input:
        return passes.weight_gradient(dy, *gradient) or passes.plan()
    turned = conv.weight.permute(1, 0, *range(2, x.ndim))
    return passes.product(dy, turned, None, x, conv.stages[1], gradient) or passes.plan()


def _refusal(dtype: DType, weight: View, size: int, target: Target) -> Decline | None:
    if "matrices" not in target.features or not dtype.is_half:
        return Decline("it needs tensor cores and 16-bit floats")
    if sum(weight.shape[2:]) > MOST_TAPS:
        return Decline(f"the filter's sides add up to more than {MOST_TAPS}")
    if weight.shape[0] % LANES or not size:
        return Decline(f"it needs pixels, and features in multiples of {LANES}")
    return None


def _image(conv: Dense) -> Source:
    """With no window, if the layer is pointwise and x's channels come in whole vectors."""
    x = conv.image
    if conv.is_pointwise and x.shape[1] % LANES == 0:
        return Source(x, conv.stages[0])
    return Source(x, conv.stages[0], _window(x, conv.weight, conv.geometry))


def _window(x: View, weight: View, geometry: Geometry) -> Window:
    (strides, pads, dilations), order = geometry, tuple(axis - 1 for axis in x.order if axis)
    return Window(weight.shape[1:], order, strides, tuple(pad[0] for pad in pads), dilations)

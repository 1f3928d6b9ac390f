"""What a dense convolution means. Its stages are those of `depthwise.fused.forward`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from polykern.core.dtypes import FLOATS, DType, compute_dtype
from polykern.core.views import Scalar, View
from polykern.ops.depthwise.fused import attached, loaded
from polykern.ops.depthwise.fusion import NO_STAGE, KernelStage
from polykern.ops.stages.passes import Application
from polykern.ops.stages.stage import Stage
from polykern.runtime.operators import Operator

Sizes = tuple[int, ...]
Geometry = tuple[Sizes, tuple[tuple[int, int], ...], Sizes]
"""For each spatial axis: the stride, the padding before and after, and the dilation."""


@dataclass(frozen=True)
class Dense:
    """A checked call. The fields from `stages` on are as in a depthwise `Convolution`."""

    outputs: tuple[View, ...]
    image: View
    """(batch, channels, *size), with any number of spatial axes. A linear layer has none."""
    features: View
    weight: View
    """(features, channels, *taps)."""
    bias: View | None
    geometry: Geometry
    rounding: DType
    """What the image, the weight and the bias are rounded to as they are loaded."""
    stages: tuple[Application | None, Application | None] = None, None
    after: KernelStage = NO_STAGE
    operand: View | None = None

    @property
    def real(self) -> DType:
        return compute_dtype(self.rounding)

    def with_source(self, array: View) -> Dense:
        return replace(self, image=array)

    def with_dest(self, array: View) -> Dense:
        return replace(self, features=array)


def _declare(
    x: View,
    weight: View,
    bias: View | None,
    *operands: View | Scalar | None,
    geometry: Geometry,
    dtype: DType | None = None,
    before: Stage | None = None,
    after: Stage | None = None,
) -> Dense:
    """Gives a tuple: the results of `after`, or else y alone, with adjacent channels."""
    first, seen = loaded(before, x, operands)
    rounding, (strides, pads, dilations) = dtype or seen.dtype, geometry[:3]
    if rounding not in FLOATS:
        raise TypeError(f"dense_conv: takes floats, got {rounding}")
    if weight.ndim != x.ndim or weight.shape[1] != x.shape[1] or not weight.size:
        raise ValueError(f"dense_conv: a weight of {weight.shape} does not fit x of {x.shape}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"dense_conv: a bias of {bias.shape} does not fit {weight.shape}")
    axes = zip(x.shape[2:], weight.shape[2:], strides, pads, dilations, strict=True)
    out = [(n + sum(pad) - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes]
    if any(size < 1 for size in out):
        raise ValueError(f"dense_conv: the filter of {weight.shape} is larger than x of {x.shape}")
    y = View.dense("y", rounding, (x.shape[0], weight.shape[0], *out), (0, *range(2, x.ndim), 1))
    last = after and attached(after, y, operands)
    outputs = last.outputs if last else (y,)
    return Dense(outputs, x, y, weight, bias, (strides, pads, dilations), rounding, (first, last))


forward = Operator(_declare, name="dense_conv", listed=False)

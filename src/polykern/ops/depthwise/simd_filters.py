"""The first step of the CPU passes over channel vectors: filters rounded and laid out to match."""

from __future__ import annotations

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.views import View
from polykern.ops.depthwise.general import rounded
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.simd_tiles import each_tap
from polykern.runtime.plans import Launch

_WEIGHTS_PER_TASK = 1 << 14


def first_channel(vector: kl.Value, width: int, channels: kl.Value) -> kl.Value:
    """The last vector moves back to overlap the one before, so that no access needs a mask."""
    return kl.minimum(vector * width, channels - width)


def pack(conv: Convolution, width: int) -> tuple[View, Launch]:
    """Scratch of (vectors, taps + 1, width * multiplier), whose extra tap is the bias."""
    vectors, lanes = ceil_div(conv.channels, width), width * conv.multiplier
    packed = View.dense("packed_filters", conv.real, (vectors, conv.taps + 1, lanes))
    by_copy = packed.split(2, width, conv.multiplier).permute(0, 3, 1, 2)
    per_task = ceil_div(_WEIGHTS_PER_TASK, conv.taps * lanes)
    kernel = pack_filters(
        conv.weight, conv.bias, by_copy, per_task, width=width, like=conv.rounding
    )
    return packed.pin(strides=[0, 1]), Launch(kernel, ceil_div(vectors, per_task))


@kl.kernel
def pack_filters(
    weight: kl.In,
    bias: kl.In | None,
    packed: kl.Out,
    per_task: kl.Value,
    *,
    width: int,
    like: kl.DType,
) -> None:
    """`packed` is (vectors, multiplier, taps + 1, width) here."""
    channels, multiplier, *sizes = weight.shape

    def across_channels(array: kl.In, *tap: kl.Value) -> kl.Value:
        return rounded(kl.vector([array.load(lane, 0, *tap) for lane in range(width)]), like)

    first = kl.task_id() * per_task
    for vector in kl.loop(first, kl.minimum(first + per_task, packed.shape[0])):
        channel = first_channel(vector, width, channels)
        for copy in kl.loop(multiplier):
            out = packed[vector, copy]
            for tap, places in each_tap(sizes):
                out.store(tap, 0, across_channels(weight.at(channel, copy), *places))
            start = (
                kl.zeros(packed.dtype, width)
                if bias is None
                else across_channels(bias.at(channel, copy))
            )
            out.store(packed.shape[2] - 1, 0, start)

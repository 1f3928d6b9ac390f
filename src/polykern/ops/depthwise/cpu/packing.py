"""Which channel each lane of a CPU vector holds, and the filters, rounded and laid out to match."""

from __future__ import annotations

from collections.abc import Iterator

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, floor_power_of_two
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.depthwise.cpu.loops import each_tap
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.stages.fusion import rounded
from polykern.runtime.plans import Launch

FEWEST_TRANSPOSED_CHANNELS = 8
"""Planes with fewer are never turned into vectors of channels."""

_MOST_SHARED_TAPS = 64
_WEIGHTS_PER_TASK = 1 << 14


def shares_filters(conv: Convolution) -> bool:
    """Whether kernels along rows read filters as packed for vectors of channels.

    That saves compiling a second kernel to pack them, but spreads each over more cache lines.
    """
    return conv.channels >= FEWEST_TRANSPOSED_CHANNELS and conv.taps <= _MOST_SHARED_TAPS


def register_width(conv: Convolution, target: Target) -> int:
    """The channels of x whose results fit a register."""
    return floor_power_of_two(clamp(target.lanes(conv.real) // conv.multiplier, 1, conv.channels))


def first_channel(vector: kl.Value, width: kl.Index, channels: kl.Value) -> kl.Value:
    """The last vector moves back to overlap the one before, so that no access needs a mask."""
    return kl.minimum(vector * width, channels - width)


def deal(vector: kl.Value) -> kl.Value:
    """The even lanes, and then the odd ones."""
    return kl.concat([vector[0::2], vector[1::2]])


def _halves(vector: kl.Value) -> list[kl.Value]:
    return [vector[: vector.lanes // 2], vector[vector.lanes // 2 :]]


def undeal(vector: kl.Value) -> kl.Value:
    return kl.interleave(_halves(vector))


def widen_dealt(vector: kl.Value) -> kl.Value:
    """`deal(vector).to(f32)` for bfloat16, with no shuffle: a word's halves are two float32s."""
    words = vector.bitcast(kl.u32)
    return kl.concat([words << 16, words & 0xFFFF0000]).bitcast(kl.f32)


def narrow_dealt(vector: kl.Value) -> kl.Value:
    """`undeal(vector).to(bf16)`."""
    halves = [half.to(kl.bf16) for half in _halves(vector)]
    if "bfloat16" in kl.target().features:
        return kl.interleave(halves)
    even, odd = (half.bitcast(kl.u16).to(kl.u32) for half in halves)
    return (even | odd << 16).bitcast(kl.bf16)


def pack(
    conv: Convolution,
    width: int,
    parts: int = 1,
    dealt: bool = False,
    *,
    taps_adjacent: bool = False,
) -> tuple[View, Launch]:
    """Scratch of (vectors, taps + 1, width * multiplier), whose extra tap is the bias.

    A vector's `parts` are packed in turn, so that one kernel serves every schedule of a layer.
    """
    vectors, lanes = ceil_div(conv.channels, width), width * conv.multiplier
    order = (0, 2, 1) if taps_adjacent and lanes > 1 else None
    packed = View.dense("packed_filters", conv.real, (vectors, conv.taps + 1, lanes), order)
    by_copy = packed.split(2, width, conv.multiplier).permute(0, 3, 1, 2)
    per_task = ceil_div(_WEIGHTS_PER_TASK, conv.taps * lanes)
    at_once = width if dealt else width // parts
    kernel = pack_filters(
        conv.weight,
        conv.bias,
        by_copy,
        per_task,
        width=at_once,
        dealt=dealt,
        rounding=conv.rounding,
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
    dealt: bool,
    rounding: kl.DType,
) -> None:
    """`packed` is (vectors, multiplier, taps + 1, parts * width) here."""
    channels, multiplier, *sizes = weight.shape

    def across_channels(array: kl.In, *tap: kl.Value) -> kl.Value:
        vector = kl.vector([array.load(lane, 0, *tap) for lane in range(width)])
        return rounded(deal(vector) if dealt else vector, rounding)

    def each_part() -> Iterator[tuple[kl.Value, kl.Value]]:
        for copy in kl.loop(multiplier):
            for part in kl.loop(0, packed.shape[3], width):
                yield copy, part

    first = kl.task_id() * per_task
    for vector in kl.loop(first, kl.minimum(first + per_task, packed.shape[0])):
        for copy, part in each_part():
            channel = first_channel(vector, packed.shape[3], channels) + part
            out = packed[vector, copy].at(0, part)
            for tap, places in each_tap(sizes):
                out.store(tap, 0, across_channels(weight.at(channel, copy), *places))
            start = (
                kl.zeros(packed.dtype, width)
                if bias is None
                else across_channels(bias.at(channel, copy))
            )
            out.store(packed.shape[2] - 1, 0, start)

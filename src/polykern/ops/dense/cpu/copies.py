"""Kernels that lay weights and images out as the products read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from polykern import lang as kl
from polykern.ops.dense.cpu.tiles import Walk, first_feature


@kl.kernel
def pack_features(
    weight: kl.In,
    bias: kl.In | None,
    packed: kl.Out,
    taps: Walk,
    groups: kl.Value,
    *,
    rounding: kl.DType,
    lanes: int,
    step: int,
) -> None:
    """From (channels, features) at each tap, to (vectors, steps and then a bias, a register)."""
    channels, features, own = (
        weight.shape[0],
        kl.divmod(weight.shape[1], groups)[0],
        packed[kl.task_id()],
    )
    group, vector = kl.divmod(kl.task_id(), kl.divmod(packed.shape[0], groups)[0])
    first = group * features + first_feature(vector, lanes, features)
    steps = kl.divmod(channels, step)[0]

    def store(place: kl.Value, elements: list[kl.Value]) -> None:
        own.store(place, 0, kl.interleave([it.to(rounding).to(packed.dtype) for it in elements]))

    for tap in kl.loop(taps.count):
        source = weight.restride([1], [1]).at(taps.offset(tap))
        source = source.restride(weight.shape, weight.strides)
        for at in kl.loop(steps):
            places = (at * step + extra for extra in range(step))
            store(tap * steps + at, [source.load(place, first, lanes=lanes) for place in places])
    zeros = kl.zeros(packed.dtype, lanes)
    offsets = zeros if bias is None else bias.load(first, lanes=lanes)
    store(packed.shape[1] - 1, [offsets, zeros][:step])


@kl.kernel
def pair_pixels(image: kl.In, pixels: Walk, paired: kl.Out, per_task: kl.Value) -> None:
    """Interleaves each two pixels of a flat image, which has an even number of them."""
    first, lanes = kl.task_id() * per_task, kl.target().lanes(kl.f32)
    for pair in kl.loop(first, kl.minimum(first + per_task, paired.shape[0])):
        even, odd = (image.at(pixels.offset(2 * pair + at)) for at in (0, 1))
        channels = kl.divmod(paired.shape[1], 2)[0]
        for start in kl.loop(0, channels, lanes):
            at = kl.minimum(start, channels - lanes)
            halves = [even.load(at, lanes=lanes), odd.load(at, lanes=lanes)]
            paired.store(pair, 2 * at, kl.interleave(halves))


@kl.kernel
def pad_pixels(
    image: kl.In,
    padded: kl.Out,
    before: Sequence[kl.Value],
    per_task: kl.Value,
    *,
    rounding: kl.DType,
    lanes: int,
) -> None:
    """Copies (batch, *size, channels) into the middle of zeros, and rounds it."""
    *outer, width, channels = padded.shape
    lines = math.prod(outer)
    first = kl.task_id() * per_task
    for line in kl.loop(first, kl.minimum(first + per_task, lines)):
        place = kl.unravel(line, *outer)
        origin = [place[0], *(at - pad for at, pad in zip(place[1:], before, strict=False))]
        inside: Any = True
        for at, size in zip(origin[1:], image.shape[1:], strict=False):
            inside = kl.within(at, size) & inside
        source, dest = image[tuple(origin)], padded[tuple(place)]
        stop = before[-1] + image.shape[-2]
        start = kl.where(inside, before[-1], stop) if inside is not True else before[-1]
        flat = dest.restride([width * channels], [1])
        for edge in (0, start), (stop, width):
            for at in kl.loop(edge[0] * channels, edge[1] * channels):
                flat.store(at, kl.zeros(padded.dtype))
        _copy_line(source, dest.at(before[-1]), stop - start, rounding, lanes)


def _copy_line(
    source: kl.In, dest: kl.Out, count: kl.Value, rounding: kl.DType, lanes: int
) -> None:
    """Of (columns, channels). With few channels, vectors run along the line."""
    channels = dest.shape[1]
    if not isinstance(channels, int):
        for column in kl.loop(count):
            for span in kl.spans(channels, lanes):
                dest.store(column, span, source.load(column, span).to(rounding).to(dest.dtype))
        return
    flat, planes = dest.restride([count * channels], [1]), source.permute(1, 0)
    is_flat = all(isinstance(step, int) for step in source.strides) and source.strides[1] == 1
    whole = count - kl.divmod(count, lanes)[1]
    for first, stop, step in (0, whole, lanes), (whole, count, 1):
        for column in kl.loop(first, stop, step):
            if is_flat:
                pixels = source.load(column, 0, lanes=step * channels)
            else:
                pixels = kl.interleave(
                    [planes.load(at, column, lanes=step) for at in range(channels)]
                )
            flat.store(column * channels, pixels.to(rounding).to(dest.dtype))

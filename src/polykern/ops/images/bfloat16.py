"""to_tensor and normalize into bfloat16 on a CPU, where converting costs more than the memory does.

Both give the bits of the general kernels, from shorter arithmetic that holds for the usual values.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from polykern import lang as kl
from polykern.core.targets import Target
from polykern.ops.images.pointwise import Rescaling
from polykern.ops.images.runs import chunks_of_task, flattened, is_interleaved, joined, share_of
from polykern.ops.images.scaling import read_statistics
from polykern.runtime.plans import Decline, Launch, Plan

_CHUNK = 3 << 13
"""Whole vectors of whole pixels, for up to four channels."""
_LARGE = 0x5D80
"""The bits of 2^60. Below it, nothing overflows on the way to a quotient by an ordinary std."""


def _quads(row: kl.Array, channels: int, quads: range, total: int) -> list[kl.Value]:
    """Each channel of these sets of four pixels, in int32. Bytes stay within their 16."""
    starts = [min(4 * channels * quad, 4 * channels * total - 16) for quad in quads]
    loaded = kl.concat([row.load(start, lanes=16) for start in starts])
    padded, zero = kl.concat([loaded, kl.zeros(kl.u8, loaded.lanes)]), loaded.lanes

    def places(channel: int) -> Iterator[int]:
        for piece, (quad, start) in enumerate(zip(quads, starts, strict=True)):
            for pixel in range(4 * quad, 4 * quad + 4):
                yield from (
                    16 * piece + pixel * channels + channel - start,
                    *[zero + 16 * piece] * 3,
                )

    return [padded.pick([*places(c)]).bitcast(kl.i32) for c in range(channels)]


@kl.kernel
def levels_into_planes(x: kl.In, y: kl.Out, share: kl.Value) -> None:
    """x is (N, rows, run * C), and y is (N, rows, C, run).

    No level over 255 lies near the middle of two bfloat16s, so a product and a carry round it.
    """
    images, rows, channels, length = y.shape
    lanes = max(kl.target().lanes(kl.f32), 8)
    upper_halves = [
        2 * (side * lanes + first + lane) + 1
        for first in range(0, lanes, 4)
        for side in (0, 1)
        for lane in range(4)
    ]

    def carried(levels: kl.Value) -> kl.Value:
        return (levels.to(kl.f32) * (1 / 255)).bitcast(kl.u32) + 0x8000

    for (image, row), start, stop in chunks_of_task((images, rows, length), _CHUNK, share):
        whole = stop - (stop - start & 2 * lanes - 1)
        for at in kl.loop(start, whole, 2 * lanes):
            pixels, total = x[image, row].at(at * channels), lanes // 2
            sides = [_quads(pixels, channels, range(side, total, 2), total) for side in (0, 1)]
            for channel, pair in enumerate(zip(*sides, strict=True)):
                halves = kl.concat([*map(carried, pair)]).bitcast(kl.u16).pick(upper_halves)
                y.store(image, row, channel, at, halves.bitcast(kl.bf16))
        for at in kl.loop(whole, stop):
            for channel in range(channels):
                bits = carried(x.load(image, row, at * channels + channel)) >> 16
                y.store(image, row, channel, at, bits.to(kl.u16).bitcast(kl.bf16))


def _rounded_bits(value: kl.Value) -> kl.Value:
    """Rounds a normal number to 8 bits, with ties to even: the product has no room for the rest."""
    return kl.fma(value, 65536.0, value * -65535.0).bitcast(kl.u32)


@kl.kernel
def normalize_pairs(x: kl.In, y: kl.Out, table: kl.In, share: kl.Value, *, period: int) -> None:
    """x and y are (N, C, rows, run), or (N, 1, rows, run * C) with a `period` of C.

    The halves of a vector's words are two vectors of float32, which needs no shuffle.
    """
    lanes = max(kl.target().lanes(kl.f32), 8)
    step = math.lcm(period, 2 * lanes)
    for indices, start, stop in chunks_of_task(y.shape, _CHUNK, share):
        source, result = x[tuple(indices)], y[tuple(indices)]
        statistics = [
            read_statistics(table, [indices[1] + (first + 2 * n) % period for n in range(lanes)])
            for first in range(period)
        ]

        def quotients(words: kl.Value, at: int, bounded: bool, known: Any = statistics) -> Any:
            for side, bits in enumerate((words << 16, words & 0xFFFF0000)):
                mean, std = known[(at + side) % period]
                yield std.divide(bits.bitcast(kl.f32) - mean, bounded)

        largest, whole = kl.var(kl.zeros(kl.i16, 2 * lanes)), stop - (stop - start) % step
        for at in kl.loop(start, whole, step):
            for part in range(0, step, 2 * lanes):
                words = source.at(at).load(part, lanes=2 * lanes).bitcast(kl.u32)
                largest.set(kl.maximum(largest.get(), words.bitcast(kl.i16) & 0x7FFF))
                even, odd = map(_rounded_bits, quotients(words, part, True))
                result.at(at).store(part, (even >> 16 | odd).bitcast(kl.bf16))
        # The rest, or the whole chunk again if it held an infinity, a NaN or a huge number.
        rest = kl.where(kl.reduce(largest.get(), kl.maximum) < _LARGE, whole, start)
        for at in kl.loop(rest, stop, step):
            for part in range(0, step, 2 * lanes):
                span = kl.Span(at + part, 2 * lanes, stop - at - part)
                values = quotients(source.load(span).bitcast(kl.u32), part, False)
                result.store(span, kl.interleave([value.to(kl.bf16) for value in values]))


def in_bfloat16(call: Rescaling, target: Target) -> Plan | Decline:
    if call.result.dtype is not kl.bf16 or not target.fuses_products:
        return Decline("it is for bfloat16 results, with fused multiply-adds")
    x, y = joined((call.source, call.result), 2)
    return (_of_levels if x.dtype is kl.u8 else _of_bfloat16)(call, x, y, target)


def _of_levels(call: Rescaling, x: Any, y: Any, target: Target) -> Plan | Decline:
    channels, statistics = y.shape[3], call.statistics
    is_usual = not statistics.multiplies and (statistics.mean, statistics.std) == ((0,), (255,))
    if not (is_usual and is_interleaved(x) and channels <= 4 and y.is_dense(2)):
        return Decline("it is for up to four interleaved channels of levels from 0 to 255")
    y = y.permute(0, 1, 3, 2).pin(sizes=[2])
    share, tasks = share_of(y.shape[0] * y.shape[1], y.shape[3], _CHUNK, channels)
    return Plan([Launch(levels_into_planes(flattened(x), y, share), tasks)])


def _of_bfloat16(call: Rescaling, x: Any, y: Any, target: Target) -> Plan | Decline:
    statistics, interleaved = call.statistics, is_interleaved(x) and is_interleaved(y)
    # With a mean of zero, a quotient could be subnormal.
    if x.dtype is not kl.bf16 or not (statistics.ordinary and all(statistics.mean)):
        return Decline("it is for bfloat16 with ordinary statistics and no mean of zero")
    if not (y.shape[3] <= 4 if interleaved else x.is_dense(2) and y.is_dense(2)):
        return Decline("it is for planes, or up to four interleaved channels")
    period = int(y.shape[3]) if interleaved else 1
    if interleaved:
        x, y = (flattened(view).split(0, view.shape[0], 1) for view in (x, y))
    else:
        x, y = x.permute(0, 3, 1, 2), y.permute(0, 3, 1, 2)
    share, tasks = share_of(math.prod(y.shape[:3]), y.shape[3], _CHUNK)
    kernel = normalize_pairs(x, y, statistics.view, share, period=period)
    return statistics.given_to(Plan([Launch(kernel, tasks)]), call.passing)

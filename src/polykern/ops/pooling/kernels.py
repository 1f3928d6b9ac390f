"""Pooling on any device, a vector of channels at a time. Arrays are (batch, *size, channels)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.ops.pooling.windows import Pool
from polykern.ops.stages.fusion import KernelStage, Reader

_MOST_UNROLLED = 27


def _vectors(dest: kl.Out, lanes: int) -> Iterator[tuple[kl.Value, list[kl.Value], kl.Value]]:
    """Each one's image, pixel and first channel. A GPU's thread has one, a CPU's task a row."""
    *outer, columns, channels = dest.shape
    if kl.target().model == "simt":
        for item in kl.each(math.prod(outer) * columns * (channels // lanes)):
            image, *pixel, vector = kl.unravel(item, *outer, columns, channels // lanes)
            yield image, pixel, vector * lanes
        return
    image, *row = kl.unravel(kl.task_id(), *outer)
    for column in kl.loop(columns):
        for channel in kl.loop(0, channels, lanes):
            yield image, [*row, column], channel


def _offsets(counts: Sequence[int]) -> Iterator[Sequence[Any]]:
    if math.prod(counts) <= _MOST_UNROLLED:
        yield from itertools.product(*map(range, counts))
        return
    for first in kl.loop(counts[0]):
        yield from ((first, *rest) for rest in _offsets(counts[1:]))


def _is_inside(pixel: Sequence[kl.Value], array: kl.Array) -> Any:
    inside: Any = True
    for at, size in zip(pixel, array.shape[1:], strict=False):
        inside &= kl.within(at, size)
    return inside


def _number(taps: Sequence[Any], pool: Pool) -> kl.Value:
    number: Any = 0
    for tap, axis in zip(taps, pool.axes, strict=True):
        number = number * axis.taps + tap
    return kl.constant(number, kl.i32) if isinstance(number, int) else number.to(kl.i32)


def _divisor(window: Sequence[kl.Value], x: kl.Array, pool: Pool) -> Any:
    count: Any = 1
    for at, size, (taps, stride, padding) in zip(window, x.shape[1:], pool.axes, strict=False):
        start, margin = at * stride - padding, padding * pool.counts_padding
        count *= kl.minimum(start + taps, size + margin) - kl.maximum(start, -margin)
    return count.to(kl.compute_dtype(x.dtype))


@kl.kernel
def pool_windows(
    x: kl.In, y: kl.Out, winners: kl.Out | None, before: KernelStage, *, pool: Pool, lanes: int
) -> None:
    """As in PyTorch, the first of equal elements wins, and the last NaN."""
    real = kl.compute_dtype(y.dtype)
    for image, window, channel in _vectors(y, lanes):
        read, pairs = Reader(before, channel, lanes), list(zip(window, pool.axes, strict=True))
        starts = [at * axis.stride - axis.padding for at, axis in pairs]
        result = kl.var(kl.constant(-math.inf if pool.is_max else 0, real, lanes))
        winner = kl.var(kl.splat(_number([kl.maximum(-at, 0) for at in starts], pool), lanes))
        for taps in _offsets([axis.taps for axis in pool.axes]):
            pixel = [start + tap for start, tap in zip(starts, taps, strict=True)]
            inside = _is_inside(pixel, x)
            value = x.load(image, *pixel, channel, lanes=lanes, mask=inside).to(real)
            if not pool.is_max:
                result.add(read(value, inside))
                continue
            value = read(value)
            wins = ((value > result.get()) | kl.isnan(value)) & inside
            result.set(kl.where(wins, value, result.get()))
            winner.set(kl.where(wins, _number(taps, pool), winner.get()))
        found = result.get() if pool.is_max else result.get() * (1 / _divisor(window, x, pool))
        y.store(image, *window, channel, found.to(y.dtype))
        if winners is not None:
            winners.store(image, *window, channel, winner.get().to(kl.u8))


@kl.kernel
def pool_gradients(dy: kl.In, dx: kl.Out, winners: kl.In | None, *, pool: Pool, lanes: int) -> None:
    """Each pixel gathers from the windows that cover it."""
    real = kl.compute_dtype(dx.dtype)
    for image, pixel, channel in _vectors(dx, lanes):
        total, pairs = kl.var(kl.zeros(real, lanes)), zip(pixel, pool.axes, strict=True)
        last = [kl.divmod(at + axis.padding, axis.stride) for at, axis in pairs]
        for steps in _offsets([ceil_div(axis.taps, axis.stride) for axis in pool.axes]):
            each = list(zip(last, steps, pool.axes, strict=True))
            window = [at - step for (at, _), step, _ in each]
            taps = [tap + step * axis.stride for (_, tap), step, axis in each]
            covers = _is_inside(window, dy)
            for tap, axis in zip(taps, pool.axes, strict=True):
                covers &= tap < axis.taps
            g = dy.load(image, *window, channel, lanes=lanes, mask=covers).to(real)
            if winners is None:
                total.add(g * kl.where(covers, 1 / _divisor(window, dx, pool), 0))
            else:
                winner = winners.load(image, *window, channel, lanes=lanes, mask=covers)
                total.add(kl.where(winner.to(kl.i32) == _number(taps, pool), g, 0))
        dx.store(image, *pixel, channel, total.get().to(dx.dtype))

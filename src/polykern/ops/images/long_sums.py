"""One output of one pass on a CPU, with vectors along a window of hundreds of pixels."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

from polykern import lang as kl
from polykern.ops.images.passes import TERMS_PER_BLOCK, Job, Pixel, Taps

_LANES = 16
_ROWS_AHEAD = 2


class _Way(NamedTuple):
    """How to read a step of several taps as vectors, where the strides allow it."""

    applies: kl.Value
    load: Callable[[kl.Value], list[kl.Value]]
    lanes: list[tuple[int, int]]
    """For each lane of each vector, its tap within the step and its channel."""

    @property
    def step(self) -> int:
        return self.lanes[-1][0] + 1


def long_sum(job: Job, taps: Taps, origin: kl.Value, stride: kl.Value, may_be_run: bool) -> Pixel:
    """From the pixels at `origin` plus multiples of `stride`."""
    recipe, source, group = job.recipe, job.source, job.recipe.group
    elements, length = source.elements.at(origin + taps.start * stride), taps.stop - taps.start

    def read(at: kl.Value) -> Pixel:
        return source._replace(origin=origin + at * stride).read(0, 0, group)

    def vector(at: kl.Value) -> kl.Value:
        elements.prefetch(at + _ROWS_AHEAD * source.row)  # the same window is summed there soon
        return elements.load(at, lanes=_LANES)

    def planes(tap: kl.Value) -> list[kl.Value]:
        return [vector(tap + c * source.channel) for c in range(group)]

    def pixels(tap: kl.Value) -> list[kl.Value]:
        return [vector(tap * group + part * _LANES) for part in range(group)]

    def words(tap: kl.Value) -> list[kl.Value]:
        found = [elements.load((tap + n) * stride, lanes=4) for n in range(_LANES // 4)]
        return [kl.vector([word.bitcast(kl.u32) for word in found]).bitcast(kl.u8)]

    ways = []
    if may_be_run and not recipe.whole:  # whose bits come from the order of the sum
        ways.append(_Way(stride == 1, planes, [(n, c) for c, n in _pairs(group, _LANES)]))
        if group > 1:
            applies = (stride == group) & (source.channel == 1)
            ways.append(_Way(applies, pixels, _pairs(_LANES, group)))
    if recipe.exact and 1 < group <= 4:  # unless a pixel's word might be the last in memory
        reach = origin + kl.maximum(taps.start * stride, (taps.stop - 1) * stride) + 4
        applies = (source.channel == 1) & (reach <= source.elements.shape[0])
        ways.append(_Way(applies, words, _pairs(_LANES // 4, 4)))

    totals, done = job.start(taps, group), kl.var(kl.zeros(length.dtype))
    with contextlib.ExitStack() as branches:
        for way in ways:
            with kl.when(way.applies & (length >= way.step)):
                done.set(length & -way.step)
                sums = _weighed(way, taps.weights, done.get())
                for channel, total in enumerate(totals):
                    own = [at for at, (_, c) in enumerate(way.lanes) if c == channel]
                    total.add(kl.sum(sums.pick(own)))
            branches.enter_context(kl.otherwise())
    job.add_blocks(totals, taps, read, taps.start + done.get())
    return [recipe.rounded(total.get()) for total in totals]


def _pairs(outer: int, inner: int) -> list[tuple[int, int]]:
    return list(itertools.product(range(outer), range(inner)))


def _weighed(way: _Way, weights: kl.Array, count: kl.Value) -> kl.Value:
    """A sum for each of the way's lanes, added in blocks."""
    dtype, step, starts = weights.dtype, way.step, range(0, len(way.lanes), _LANES)
    totals = [kl.var(kl.zeros(dtype, _LANES)) for _ in starts]
    for first in kl.loop(0, count, step * TERMS_PER_BLOCK):
        blocks = [kl.var(kl.zeros(dtype, _LANES)) for _ in starts]
        for tap in kl.loop(first, kl.minimum(first + step * TERMS_PER_BLOCK, count), step):
            of_step = weights.load(tap, lanes=step)
            for block, values, at in zip(blocks, way.load(tap), starts, strict=True):
                term = values.to(dtype)
                weight = of_step.pick([n for n, _ in way.lanes[at : at + _LANES]])
                if values.dtype.is_float:  # a zero weight must not turn an infinite pixel into NaN
                    term = kl.where(weight != 0, term, 0.0)
                old = block.get()
                block.set(kl.fma(term, weight, old) if dtype.is_float else old + term * weight)
        for total, block in zip(totals, blocks, strict=True):
            total.add(block.get())
    return kl.concat([total.get() for total in totals])

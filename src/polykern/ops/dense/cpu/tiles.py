"""A convolution as a matrix product, a tile of pixels by a panel of features in registers.

    pixels                          packed weights
    row 0 ──▶ run, run, run         vector 0: one register of features for each step of depth
    row 1 ──▶ run, run, run         vector 1: ...

A pixel's depth is a few runs of adjacent elements: one for a 1x1 layer, and one for each row of a
larger filter. So the image is never unfolded; at most it is copied, to give it its padding.

A step may take two elements of depth, which lie side by side in the weights. That is how bfloat16
dot products work. In float32 it halves the features in a register, so that 24 of them fill three.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.lang.matrices import dot_pairs
from polykern.lang.scheduling import settle


class Tile(NamedTuple):
    rows: int
    panels: tuple[int, ...]
    """Their widths in vectors. The first is the usual one, and the others serve the remainder."""
    lanes: int
    """The features in a vector."""
    step: int = 1
    """The elements of depth in a vector."""
    unrolled: int = 0
    """The steps in a run, if those are so few that a loop would cost as much as they do."""


class Stretches(NamedTuple):
    """How tasks divide the panels of a row between them."""

    number: Any
    panel_counts: tuple[Any, ...]
    """In a whole row, for each width."""

    def panels(self, stretch: kl.Value, tile: Tile) -> Iterator[tuple[kl.Value, int]]:
        """The first vector and the width of each panel of one."""
        total = sum(self.panel_counts)
        low, high = (kl.divmod(edge * total, self.number)[0] for edge in (stretch, stretch + 1))
        panels, vectors = 0, 0
        for count, width in zip(self.panel_counts, tile.panels, strict=True):
            for panel in kl.loop(kl.maximum(low - panels, 0), kl.minimum(high - panels, count)):
                yield vectors + panel * width, width
            panels, vectors = panels + count, vectors + count * width


class Walk(NamedTuple):
    """Nested axes of an array: the size of each, and the elements that a step along it moves."""

    sizes: tuple[Any, ...]
    steps: tuple[Any, ...]

    @classmethod
    def merged(cls, sizes: Sequence[int], steps: Sequence[int]) -> Walk:
        """With neighbouring axes as one, where they follow each other in memory."""
        axes: list[tuple[int, int]] = []
        for size, step in zip(sizes, steps, strict=True):
            if axes and size == 1:
                continue
            if axes and (axes[-1][0] == 1 or axes[-1][1] == size * step):
                size *= axes.pop()[0]
            axes.append((size, step))
        return cls(*zip(*axes, strict=True))

    def offset(self, number: Any) -> kl.Index:
        place = kl.unravel(number, *self.sizes) if len(self.sizes) > 1 else [number]
        return sum(index * step for index, step in zip(place, self.steps, strict=True))

    def tabulate(self, first: kl.Value, count: kl.Value, table: kl.Out) -> None:
        """Store the offsets of some elements, with a division only at the start of each line."""
        if len(self.sizes) == 1:
            for place in kl.loop(count):
                table.store(place, self.offset(first + place))
            return
        done = kl.var(0 * count)
        for _ in kl.loop_while(lambda: done.get() < count):
            start = done.get()
            left = self.sizes[-1] - kl.divmod(first + start, self.sizes[-1])[1]
            line, stop = self.offset(first + start), kl.minimum(start + left, count)
            for place in kl.loop(start, stop):
                table.store(place, line + (place - start) * self.steps[-1])
            done.set(stop)

    @property
    def count(self) -> Any:
        return math.prod(self.sizes)


class Depth(NamedTuple):
    """Where a pixel's runs start, if it has several, and the steps in each."""

    runs: Walk | None
    steps: Any


def first_feature(vector: kl.Index, lanes: int, features: kl.Index) -> kl.Value:
    """The last vector steps back, to overlap the one before it, so that none needs a mask."""
    return kl.minimum(vector * lanes, features - lanes)


def repeated(elements: kl.Value, lanes: int) -> kl.Value:
    """One element or a pair, over and over. As one word, a pair is repeated by its load."""
    if elements.lanes == 1:
        return kl.splat(elements, lanes)
    word = kl.f32 if elements.dtype.is_half else kl.f64
    return kl.splat(elements.bitcast(word), lanes).bitcast(elements.dtype)


def accumulate(total: kl.Variable, left: kl.Value, right: kl.Value) -> None:
    add = dot_pairs if left.dtype is kl.bf16 else kl.fma
    total.set(settle(add(left, right, total.get())))


def _sum_of_pairs(total: kl.Value) -> kl.Value:
    """LLVM would otherwise use a horizontal add, which reaches only half of the registers."""
    odd = (total.bitcast(kl.u64) >> 32).bitcast(kl.f32)
    return settle(total + odd).bitcast(kl.u64).to(kl.u32).bitcast(kl.f32)


def multiply(
    rows: Sequence[kl.Array],
    panel: Sequence[kl.Array],
    depth: Depth,
    tile: Tile,
    each_step: Callable[[Any], None] = lambda _: None,
) -> list[list[kl.Value]]:
    """For each row and each vector of the panel, the totals with their bias."""
    register, biases = tile.lanes * tile.step, []
    for weights in panel:
        bias = weights.load(weights.shape[0] - 1, 0, lanes=register)
        biases.append(bias[0::2].to(kl.f32) if bias.dtype is kl.bf16 else bias)
    sums = [[kl.var(bias) for bias in biases] for _ in rows]
    for run in kl.loop(depth.runs.count) if depth.runs else [0]:
        start = depth.runs.offset(run) if depth.runs else 0
        for step in range(tile.unrolled) or kl.loop(depth.steps):
            each_step(at := run * (tile.unrolled or depth.steps) + step)
            vectors = [weights.load(at, 0, lanes=register) for weights in panel]
            for pixel, own in zip(rows, sums, strict=True):
                value = repeated(pixel.load(start + step * tile.step, lanes=tile.step), tile.lanes)
                for vector, total in zip(vectors, own, strict=True):
                    accumulate(total, value, vector)
    totals = [[total.get() for total in own] for own in sums]
    if biases[0].lanes > tile.lanes:
        return [[_sum_of_pairs(total) for total in own] for own in totals]
    return totals

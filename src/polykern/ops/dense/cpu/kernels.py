"""A convolution as a matrix product, a tile of pixels by a panel of features in registers.

    pixels                          packed weights
    row 0 ──▶ run, run, run         vector 0: one register of features for each step of depth
    row 1 ──▶ run, run, run         vector 1: ...

A pixel's depth is a few runs of adjacent elements: one for a 1x1 layer, and one for each row of a
larger filter. So the image is never unfolded; at most it is copied, to give it its padding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.ops.stages.fusion import KernelStage, Writer, rounded

MOST_BLOCK_ROWS = 136

_COSTLY_STAGE = 12
"""One with more instructions runs after a whole block. Its constants would evict the sums."""


class Tile(NamedTuple):
    rows: int
    panels: tuple[int, ...]
    """Their widths in vectors. The first is the usual one, and the others serve the remainder."""
    lanes: int


class Work(NamedTuple):
    """A task has a block of rows and a stretch of panels."""

    rows_per_block: Any
    stretches: Any
    panel_counts: tuple[Any, ...]
    """For each width."""
    sweeps: tuple[Any, ...]
    """For each array of pixels, the elements by which its prefetch moves on at each inner step."""


class Walk(NamedTuple):
    """Nested axes of an array: the size of each, and the elements that a step along it moves."""

    sizes: tuple[Any, ...]
    steps: tuple[Any, ...]

    def offset(self, number: Any) -> kl.Index:
        place = kl.unravel(number, *self.sizes) if len(self.sizes) > 1 else [number]
        return sum(index * step for index, step in zip(place, self.steps, strict=True))

    @property
    def count(self) -> Any:
        total = 1
        for size in self.sizes:
            total = total * size
        return total


def first_feature(vector: kl.Index, lanes: int, features: kl.Index) -> kl.Value:
    """The last vector steps back, to overlap the one before it, so that none needs a mask."""
    return kl.minimum(vector * lanes, features - lanes)


@kl.kernel
def pack_features(
    weight: kl.In, bias: kl.In | None, packed: kl.Out, taps: Walk, *, rounding: kl.DType, lanes: int
) -> None:
    """From (channels, features) at each tap, to (vectors, taps * channels + a bias, lanes)."""
    vector, (channels, features) = kl.task_id(), weight.shape
    first, own = first_feature(vector, lanes, features), packed[vector]
    for tap in kl.loop(taps.count):
        source = weight.restride([1], [1]).at(taps.offset(tap))
        source = source.restride(weight.shape, weight.strides)
        for channel in kl.loop(channels):
            loaded = source.load(channel, first, lanes=lanes)
            own.store(tap * channels + channel, 0, rounded(loaded, rounding))
    zeros = kl.zeros(packed.dtype, lanes)
    offsets = zeros if bias is None else rounded(bias.load(first, lanes=lanes), rounding)
    own.store(packed.shape[1] - 1, 0, offsets)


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
    """Copies (batch, *size, channels) into the middle of zeros, in the arithmetic's dtype."""
    *outer, width, channels = padded.shape
    lines = Walk(tuple(outer), ()).count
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
                dest.store(column, span, rounded(source.load(column, span), rounding))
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
            flat.store(column * channels, rounded(pixels, rounding))


def panels_of(work: Work, stretch: kl.Value, tile: Tile) -> Iterator[tuple[kl.Value, int]]:
    """The first vector and the width of each panel of a stretch."""
    total = sum(work.panel_counts)
    low, high = (kl.divmod(edge * total, work.stretches)[0] for edge in (stretch, stretch + 1))
    panels, vectors = 0, 0
    for count, width in zip(work.panel_counts, tile.panels, strict=True):
        for panel in kl.loop(kl.maximum(low - panels, 0), kl.minimum(high - panels, count)):
            yield vectors + panel * width, width
        panels, vectors = panels + count, vectors + count * width


@kl.kernel
def register_tiles(
    source: kl.In,
    packed: kl.In,
    operand: kl.In | None,
    dest: kl.Out,
    pixels: Sequence[Walk],
    runs: Walk | None,
    run_length: kl.Value,
    work: Work,
    after: KernelStage,
    *,
    tile: Tile,
) -> None:
    """`pixels` locates each row in the source, the destination and the operand.

    The source is flat. The destination and the operand have one axis, along the features.
    """
    block, stretch = kl.divmod(kl.task_id(), work.stretches)
    top = block * work.rows_per_block
    count = kl.minimum(work.rows_per_block, pixels[0].count - top)
    # A tile that passes the last row repeats it, and so stores the same values again.
    offsets = kl.local(kl.i64, len(pixels), MOST_BLOCK_ROWS + tile.rows)
    for place in kl.loop(count + tile.rows - 1):
        for at, walk in enumerate(pixels):
            offsets.store(at, place, walk.offset(top + kl.minimum(place, count - 1)))
    lanes, depth = tile.lanes, packed.shape[1] - 1
    is_costly = after.cost > _COSTLY_STAGE
    totals = kl.local(packed.dtype, MOST_BLOCK_ROWS if is_costly else 1, max(tile.panels) * lanes)

    def finish(total: kl.Value, row: kl.Index, features: list[kl.Value], writer: Writer) -> None:
        """Takes a row's totals for a whole panel, whose chains of instructions then interleave."""
        other = None
        if operand is not None:
            others = _row(operand, offsets.load(2, row))
            other = kl.concat([others.load(at, lanes=lanes) for at in features])
        results, line = writer(total, other).to(dest.dtype), _row(dest, offsets.load(1, row))
        for at, feature in enumerate(features):
            line.store(feature, results[at * lanes : (at + 1) * lanes])

    for vector, width in panels_of(work, stretch, tile):
        features = [first_feature(vector + at, lanes, dest.shape[0]) for at in range(width)]
        panel = [packed[vector + at] for at in range(width)]
        for first in kl.loop(0, count, tile.rows):
            rows = [source.at(offsets.load(0, first + row)) for row in range(tile.rows)]
            biases = [weights.load(depth, 0, lanes=lanes) for weights in panel]
            sums = [[kl.var(bias) for bias in biases] for _ in rows]
            ahead = packed[vector + width].at(kl.divmod(first, tile.rows)[0] * depth)
            (sweep,) = work.sweeps
            next_block = rows[0].at(kl.divmod(count, tile.rows)[0] * depth * sweep)
            for run in kl.loop(runs.count) if runs else [0]:
                start = runs.offset(run) if runs else 0
                for step in kl.loop(run_length):
                    k = run * run_length + step
                    ahead.prefetch(k, 0)
                    if not runs:
                        next_block.prefetch(k * sweep)
                    weights = [each.load(k, 0, lanes=lanes) for each in panel]
                    for pixel, own in zip(rows, sums, strict=True):
                        value = kl.splat(pixel.load(start + step), lanes)
                        for weight, total in zip(weights, own, strict=True):
                            total.set(kl.fma(value, weight, total.get()))
            if is_costly:
                for row, own in enumerate(sums):
                    for at, total in enumerate(own):
                        totals.store(first + row, at * lanes, total.get())
                continue
            for at, feature in enumerate(features):
                writer = Writer(after, feature, lanes)
                for row, own in enumerate(sums):
                    finish(own[at].get(), first + row, [feature], writer)
        if is_costly:
            writer = Writer(after, features, lanes)
            for place in kl.loop(count):
                finish(totals.load(place, 0, lanes=width * lanes), place, features, writer)


def _row(array: kl.Array, offset: kl.Value) -> kl.Array:
    return array.restride([1], [1]).at(offset).restride(array.shape, array.strides)

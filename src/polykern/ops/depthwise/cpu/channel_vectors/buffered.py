"""CPU kernels that copy one vector of channels to a ring of padded rows, and work from there.

The copy pays for itself when a filter reads each pixel many times. It transposes as it goes if
the array is made of planes, so small planes fill every lane. A tile's `margins` are the usual
padding: tiles at the ends of a row leave out the products that fall on it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import floor_power_of_two
from polykern.ops.depthwise.cpu.channel_vectors.prefetching import Lookahead
from polykern.ops.depthwise.cpu.channel_vectors.tiles import ChannelTile, Results, Row, Share, Work
from polykern.ops.depthwise.cpu.loops import (
    Loader,
    add_to,
    clear,
    correlate,
    has_adjacent_columns,
    multiply_into,
    sweep,
    vector_reader,
)
from polykern.ops.depthwise.cpu.packing import first_channel
from polykern.ops.depthwise.geometry import Axis
from polykern.ops.depthwise.stencils import Link, Stencil, collapse, spread
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.fusion import KernelStage, Reader, Writer

_RUN = 4
"""Pixels that are copied together. Every vector unit shuffles cheaply within groups of four."""
_MOST_STEPS = 224


def margins(axis: Axis, transposed: bool) -> tuple[int, int]:
    if not axis.usual_before:
        return 0, 0
    step = Stencil.of(axis, 1, transposed)
    before = -step.place(axis._replace(before=axis.usual_before)).source_start
    return max(before, 0), max(step.width - before - step.source_step, 0)


def _reach(rows: Stencil) -> int:
    """The most source rows from a destination's first tap to its last."""
    return (rows.taps - 1) * rows.dilation // rows.dest_step + 1


def _ring_shape(tile: ChannelTile) -> tuple[int, int]:
    """Taps in depth, and rows for each: a power of two, so that wrapping round is one `and`."""
    depth = math.prod(axis.taps for axis in tile.outer[:-1])
    return depth, floor_power_of_two(2 * _reach(tile.outer[-1]) - 1)


def _pitch(tile: ChannelTile, steps: Any) -> Any:
    """The source columns of a strip, with room for its last tile to overhang."""
    return (steps + tile.sizes[0] - 2) * tile.columns.source_step + tile.columns.width


def most_steps(tile: ChannelTile, real: kl.DType, local_bytes: int) -> int:
    """The widest strip, in whole tiles, whose ring, results and sums fit a task. It may be 0."""
    room, slots = local_bytes // (tile.lanes * real.itemsize), math.prod(_ring_shape(tile))
    room -= slots * _pitch(tile, 0) + tile.taps + 1 + 2 * _RUN
    steps = room // (slots * tile.columns.source_step + tile.columns.dest_step)
    return max(min(steps, _MOST_STEPS), 0) // tile.sizes[0] * tile.sizes[0]


def _transpose(vectors: Sequence[kl.Value]) -> list[kl.Value]:
    """Transposes four vectors within each group of four lanes."""
    lanes = vectors[0].lanes

    def mix(first: kl.Value, second: kl.Value, *pattern: int) -> kl.Value:
        picks = [at + i % 4 + i // 4 * lanes for at in range(0, lanes, 4) for i in pattern]
        return kl.concat([first, second]).pick(picks)

    halves = [(vectors[0], vectors[1]), (vectors[2], vectors[3])]
    zipped = [[mix(*pair, at, at + 4, at + 1, at + 5) for pair in halves] for at in (0, 2)]
    return [mix(a, b, at, at + 1, at + 4, at + 5) for a, b in zipped for at in (0, 2)]


def _is_transposed(pixels: kl.Array, count: int, lanes: int) -> bool:
    return has_adjacent_columns(pixels) and count == _RUN and lanes % _RUN == 0


def _load_run(pixels: kl.In, count: int, lanes: int, real: kl.DType) -> list[kl.Value]:
    """The first columns of (columns, channels)."""
    if not _is_transposed(pixels, count, lanes):
        return [pixels.load(column, 0, lanes=lanes).to(real) for column in range(count)]
    runs = [pixels.permute(1, 0).load(channel, 0, lanes=_RUN) for channel in range(lanes)]
    return _transpose([kl.concat(runs[first::_RUN]).to(real) for first in range(_RUN)])


def _store_run(pixels: kl.Out, values: Sequence[kl.Value]) -> None:
    if not _is_transposed(pixels, len(values), values[0].lanes):
        for column, value in enumerate(values):
            pixels.store(column, 0, value.to(pixels.dtype))
        return
    for first, value in enumerate(_transpose(values)):
        runs = value.to(pixels.dtype)
        for at in range(0, runs.lanes, _RUN):
            pixels.permute(1, 0).store(first + at, 0, runs[at : at + _RUN])


def _runs(start: kl.Index, stop: kl.Value) -> Iterator[tuple[kl.Value, int]]:
    """Covers a range of columns. The last run moves back to overlap the one before."""
    with kl.when(stop - start >= _RUN):
        for column in kl.loop(start, stop, _RUN):
            yield kl.minimum(column, stop - _RUN), _RUN
    with kl.otherwise():
        for column in kl.loop(start, stop):
            yield column, 1


class _Ring:
    """The source's rows under the filter, in this task's strip. Only their inside is rewritten."""

    def __init__(self, source: kl.In, real: kl.DType, share: Share, tile: ChannelTile) -> None:
        self._source, self._share, self._tile = source, share, tile
        depth, self._height = _ring_shape(tile)
        self.most_steps = most_steps(tile, real, kl.target().local_bytes)
        slots = depth * self._height
        self._pixels = kl.local(real, slots * _pitch(tile, self.most_steps), tile.lanes)
        self._pitch = _pitch(tile, share.steps)
        self._buffered = kl.var(share.rows[0])
        clear(self._pixels, slots * self._pitch)

    def _slot(self, depth_tap: kl.Index, row: kl.Value) -> kl.Array:
        return self._pixels.at((depth_tap * self._height + (row & self._height - 1)) * self._pitch)

    def advance(self, row: Row, is_first: kl.Value, channel: kl.Value, read: Reader) -> None:
        """Copy the rows that this one needs and the one before did not."""
        tile, source, left, end = self._tile, self._source, self._share.left, row.inside[-1].end
        kept = kl.where(is_first | (row.index[-1] == 0), 0, self._buffered.get())
        start = kl.maximum(end - _reach(tile.outer[-1]), kl.maximum(kept, 0))
        self._buffered.set(end)
        right = left + (self._share.steps - 1) * tile.columns.source_step + tile.columns.width
        inside = self._share.first_inside, kl.minimum(right, source.shape[-2])
        for depth_tap, sheet in row.sheets():
            for new in kl.loop(start, kl.minimum(end, source.shape[-3])):
                pixels = source[sheet][new].at(0, channel * tile.fan_in)
                slot = self._slot(depth_tap, new).at(-left)
                for column, count in _runs(*inside):
                    run = _load_run(pixels.at(column), count, tile.width * tile.fan_in, slot.dtype)
                    _store_run(
                        slot.at(column), [spread(read(pixel), tile.fan_out) for pixel in run]
                    )

    def tiles(self, ahead: Lookahead, exact: bool) -> Iterator[tuple[kl.Value, kl.Value, Stencil]]:
        """Each tile's first step in the strip, its first lane and its stencil."""
        tile = self._tile
        for step, steps in sweep(self._share.steps, tile.sizes, exact):
            ahead.start_tile(step, steps)
            for part in kl.loop(0, tile.lanes, tile.part_lanes):
                yield step, part, tile.columns._replace(steps=steps)

    def filter_rows(
        self, row: Row, step: kl.Value, part: kl.Value, columns: Stencil
    ) -> Iterator[tuple[kl.Value, list[Link], Loader]]:
        """Each one's first tap, links and pixels. Each end that a tile may touch has a branch."""
        left = self._share.left + step * columns.source_step
        before, after = self._tile.margins if columns.dests > _RUN else (0, 0)
        end = columns.width - after
        at_start, at_end = left + before <= 0, left + end >= self._source.shape[-2]
        starts = [(before, at_start), (0, ~at_start)] if before else [(0, True)]
        stops = [(end, at_end), (columns.width, ~at_end)] if after else [(end, True)]
        for (start, if_start), (stop, if_stop) in itertools.product(starts, stops):
            with kl.when(if_start & if_stop):
                links = [link for link in columns.links if start <= link.source < stop]
                for tap, depth_tap, index in row.filter_rows():
                    origin = self._slot(depth_tap, index[-1]).at(step * columns.source_step, part)
                    yield tap, links, vector_reader(origin, self._tile.part_lanes)


@kl.kernel
def channel_vectors_buffered_convolve(
    source: kl.In,
    packed: kl.In,
    operand: kl.In | None,
    dest: kl.Out,
    work: Work,
    before: KernelStage,
    after: KernelStage,
    *,
    tile: ChannelTile,
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    real, share = packed.dtype, Share(dest, work, tile)
    channels = (dest if tile.columns.transposed else source).shape[-1]
    ring, dest_step = _Ring(source, real, share, tile), tile.columns.dest_step
    # A row of results waits here to be transposed, or for a stage with sums to see each just once.
    waits = has_adjacent_columns(dest) or after.reduction is not None
    held = waits and kl.local(real, ring.most_steps * dest_step, tile.lanes)
    for vector in kl.loop(*share.vectors):
        channel = first_channel(vector, tile.width, channels)
        read = Reader(before, channel * tile.fan_in, tile.width * tile.fan_in)
        whole = Writer(after, channel * tile.fan_out, tile.width * tile.fan_out)
        for flat_row in kl.loop(*share.rows):
            row = Row(flat_row, source, dest, work, tile)
            ring.advance(row, flat_row == share.rows[0], channel, read)
            out = Results(dest, operand, row, channel * tile.fan_out)
            ahead = Lookahead(source, dest, row, channel, share, tile)
            for step, part, columns in ring.tiles(ahead, exact=False):
                weights = packed[vector].at(0, part)
                bias = weights.load(tile.taps, 0, lanes=tile.part_lanes)
                sums = [kl.var(bias) for _ in range(columns.dests)]
                for tap, links, pixel_at in ring.filter_rows(row, step, part, columns):
                    ahead.take_turn()
                    multiply_into(sums, links, pixel_at, vector_reader(weights.at(tap), bias.lanes))
                totals = [total.get() for total in sums]
                if held:
                    _store_run(held.at(step * dest_step, part), totals)
                else:
                    left, lane = share.dest_left + step * dest_step, kl.divmod(part, tile.fan_in)[0]
                    writer = Writer(after, channel * tile.fan_out + lane, bias.lanes // tile.fan_in)
                    out.store(totals, writer, left, lane, doubtful=len(totals))
            if held:
                _store_row(held, out, whole, tile.fan_in, share.dest_left, share.steps * dest_step)
        if whole.sums:
            store_partial(after.partials, share.chunk, channel * tile.fan_out, whole.sums.get())


def _store_row(
    held: kl.In, out: Results, writer: Writer, fan_in: int, left: kl.Value, count: kl.Value
) -> None:
    lanes, real = held.shape[1], held.dtype
    inside = kl.maximum(left, 0), kl.minimum(left + count, out.dest.shape[0])
    for column, run in ((at, 1) for at in kl.loop(*inside)) if writer.sums else _runs(*inside):
        totals = _load_run(held.at(column - left), run, lanes, real)
        others = (
            _load_run(out.operand.at(column), run, lanes // fan_in, real) if out.operand else []
        )
        results = [
            writer(collapse(t, fan_in), others[i] if others else None) for i, t in enumerate(totals)
        ]
        _store_run(out.dest.at(column), results)
    if writer.sums:
        writer.sums.recentre()


@kl.kernel
def channel_vectors_buffered_grad_weight(
    x: kl.In,
    dy: kl.In,
    partials: kl.Out,
    work: Work,
    before: KernelStage,
    *,
    tile: ChannelTile,
    bias: bool,
) -> None:
    """Partial sums of the weight and bias gradients, one set for each chunk."""
    real, lanes, share = partials.dtype, tile.lanes, Share(dy, work, tile)
    ring = _Ring(x, real, share, tile)
    buffered_dy, sums = kl.local(real, ring.most_steps, lanes), kl.local(real, tile.taps + 1, lanes)
    for vector in kl.loop(*share.vectors):
        channel = first_channel(vector, tile.width, x.shape[-1])
        read = Reader(before, channel, tile.width)
        clear(sums, tile.taps + 1)
        for flat_row in kl.loop(*share.rows):
            row = Row(flat_row, x, dy, work, tile)
            ring.advance(row, flat_row == share.rows[0], channel, read)
            strip = dy[row.index].at(share.dest_left, channel * tile.multiplier)
            for column, count in _runs(0, share.steps):
                _store_run(buffered_dy.at(column), _load_run(strip.at(column), count, lanes, real))
            ahead = Lookahead(x, dy, row, channel, share, tile)
            for step, part, columns in ring.tiles(ahead, exact=True):
                here = buffered_dy.at(step, part)
                gradients = _load_run(here, columns.steps, tile.part_lanes, real)
                if bias:
                    add_to(sums.at(0, part), tile.taps, sum(gradients[1:], gradients[0]))
                for first, links, pixel_at in ring.filter_rows(row, step, part, columns):
                    ahead.take_turn()
                    for tap, total in correlate(links, pixel_at, gradients):
                        add_to(sums.at(first, part), tap, total)
        share.store_sums(sums, vector, partials)

"""CPU kernels for planes (NCHW), or any other strides: a few rows by one vector of columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from polykern import lang as kl
from polykern.ops.depthwise.cpu.loops import (
    Loader,
    TapsInside,
    add_to,
    clear,
    correlate,
    multiply_into,
)
from polykern.ops.depthwise.cpu.packing import first_channel
from polykern.ops.depthwise.cpu.row_vectors.windows import (
    Band,
    Plane,
    RowTile,
    Window,
    Work,
    each_band,
    each_plane,
)
from polykern.ops.stages.fusion import KernelStage, Writer

_Index = tuple[kl.Index, ...]


def _sheets(
    volume: kl.In, index: _Index, work: Work, tile: RowTile
) -> Iterator[tuple[kl.Index, _Index]]:
    """The taps in depth that lie inside the source, for a destination's plane, and their depths."""
    if not tile.depth:
        yield 0, ()
        return
    for tap, depth in TapsInside(tile.depth[0], index[2], work.depth_padding, volume.shape[2]):
        yield tap, (depth,)


def _filters_of(packed: kl.In, channel: kl.Value, channels: kl.Value) -> kl.In:
    """One channel's (taps + 1, multiplier), out of (vectors, taps + 1, width, multiplier)."""
    width = packed.shape[2]
    vector = kl.divmod(channel, width)[0]
    return packed[vector].permute(1, 0, 2)[channel - first_channel(vector, width, channels)]


def _sources(
    source: kl.In, filters: kl.In, index: _Index, work: Work, tile: RowTile
) -> Iterator[tuple[kl.Index, _Index, kl.In]]:
    """Each plane that feeds a destination's: its copy in the window, its index and its weights."""
    (image, feature, *_), multiplier = index, filters.shape[1]
    for copy in kl.loop(multiplier if tile.rows.transposed else 1):
        if tile.rows.transposed:
            channel, weights = feature * multiplier + copy, filters.at(0, copy)
        else:
            channel, own = kl.divmod(feature, multiplier)
            weights = filters.at(0, own)
        for tap, depth in _sheets(source, index, work, tile):
            first_tap = tap * tile.sheet_taps
            yield copy * tile.sheets + tap, (image, channel, *depth), weights.at(first_tap)


@kl.kernel
def row_vectors_convolve(
    source: kl.In,
    packed: kl.In,
    operand: kl.In | None,
    dest: kl.Out,
    work: Work,
    after: KernelStage,
    *,
    tile: RowTile,
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    multiplier, channels = packed.shape[3], (dest if tile.rows.transposed else source).shape[1]
    fan_in = multiplier if tile.rows.transposed else 1
    chunk, block = kl.divmod(kl.task_id(), work.blocks)
    window = Window(packed.dtype, block, fan_in * tile.sheets, work, tile)
    axis, jump = (2, tile.depth[0].source_step) if tile.depth else (1, fan_in)
    for plane in each_plane(chunk, math.prod(dest.shape[:-2]), work):
        index = tuple(kl.unravel(plane, None, *dest.shape[1:-2]))
        channel, copy = kl.divmod(index[1], multiplier // fan_in)
        filters = _filters_of(packed, channel, channels)
        bias, writer = kl.splat(filters.load(tile.taps, copy), tile.lanes), Writer(after, index[1])
        for band in each_band(chunk, plane, work):
            for slot, at, _ in _sources(source, filters, index, work, tile):
                window.fill(Plane(source, at, axis, jump), band, slot)
            for row_step, (step, *_), size in window.tiles(band, exact=False):
                window.prefetch(Plane(dest, index, axis), band.first_step + row_step, step, size)
                rows = range(size * tile.rows.dest_step)
                sums = [[kl.var(bias) for _ in rows] for _ in range(tile.columns.dests)]
                for slot, _, weights in _sources(source, filters, index, work, tile):
                    for phase, own in enumerate(sums):
                        for column, tap, links in tile.filter_columns(size, phase):
                            pixel_at = window.reader(slot, row_step, step, column)
                            multiply_into(
                                own, links, pixel_at, _splats(weights.at(tap), tile.lanes)
                            )
                totals = [kl.interleave([own[row].get() for own in sums]) for row in rows]
                corner = window.dest_corner(band.first_step + row_step, step)
                _finish(totals, operand and operand[index], dest[index], corner, tile, writer)


def _splats(weights: kl.In, lanes: int) -> Loader:
    return lambda tap: kl.splat(weights.load(tap, 0), lanes)


def _finish(
    totals: Sequence[kl.Value],
    operand: kl.In | None,
    plane: kl.Out,
    corner: tuple[kl.Value, kl.Value],
    tile: RowTile,
    writer: Writer,
) -> None:
    """Write the part of a tile that lies inside the plane."""
    (top, left), (height, width), lanes = corner, plane.shape, totals[0].lanes

    def write(total: kl.Value, row: kl.Index, span: kl.Span) -> None:
        result = writer(total, operand.at(*corner).load(row, span) if operand else None)
        plane.at(*corner).store(row, span, result.to(plane.dtype))

    down, across = tile.offset(len(totals) - 1)
    with kl.when(
        (top >= 0) & (top + down < height) & (left >= 0) & (left + across + lanes <= width)
    ):
        for number, total in enumerate(totals):
            row, column = tile.offset(number)
            write(total, row, kl.Span(column, lanes))
    with kl.otherwise():
        held = kl.local(totals[0].dtype, (len(totals) + 1) * lanes)
        for number, total in enumerate([*totals, totals[0]]):  # the spare row is read past
            held.store(number * lanes, total)
        for at in kl.loop(len(totals)):
            row, column = tile.offset(at)
            skipped = kl.maximum(-left - column, 0)
            length = kl.minimum(width - left - column, lanes) - skipped
            with kl.when(kl.within(top + row, height) & (length > 0)):
                total = held.load(at * lanes + skipped, lanes=lanes)
                write(total, row, kl.Span(column + skipped, lanes, length))


@kl.kernel
def row_vectors_grad_weight(
    x: kl.In, dy: kl.In, partials: kl.Out, work: Work, *, tile: RowTile, bias: bool
) -> None:
    """Partial sums of the weight and bias gradients: a task takes some bands of one feature."""
    real, (batch, features, *depths, _, _) = partials.dtype, dy.shape
    chunk, feature = kl.divmod(kl.task_id(), features)
    channel = kl.divmod(feature, kl.divmod(features, x.shape[1])[0])[0]
    sums, totals = kl.local(real, tile.taps + 1, tile.lanes), kl.local(kl.f64, tile.taps + 1, 1)
    axis, jump = (2, tile.depth[0].stride) if tile.depth else (0, 1)

    def add_band(window: Window, index: _Index, band: Band) -> None:
        for sheet, depth in _sheets(x, index, work, tile):
            at = index[0], channel, *depth
            window.fill(Plane(x, at, axis, jump), band, sheet)
        for row_step, span, size in window.tiles(band, exact=True):
            window.prefetch(Plane(dy, index, axis), band.first_step + row_step, span.start, size)
            origin = dy[index].at(*window.dest_corner(band.first_step + row_step, span.start))
            gradients = [
                origin.load(row, span._replace(start=column)).to(real)
                for row, column in map(tile.offset, range(size))
            ]
            if bias:
                add_to(sums, tile.taps, sum(gradients[1:], gradients[0]))
            for sheet, _ in _sheets(x, index, work, tile):
                for column, first_tap, links in tile.filter_columns(size, 0):
                    pixel_at = window.reader(sheet, row_step, span.start, column)
                    own = sums.at(sheet * tile.sheet_taps + first_tap)
                    for tap, total in correlate(links, pixel_at, gradients):
                        add_to(own, tap, _present(total, span))

    clear(totals, tile.taps + 1)
    for block in kl.loop(work.blocks):
        window = Window(real, block, tile.sheets, work, tile)
        clear(sums, tile.taps + 1)
        for plane in each_plane(chunk, batch * math.prod(depths), work):
            image, *depth = kl.unravel(plane, None, *depths)
            for band in each_band(chunk, plane, work):
                add_band(window, (image, feature, *depth), band)
        for tap in kl.loop(tile.taps + 1):
            add_to(totals, tap, kl.sum(sums.load(tap, 0, lanes=tile.lanes)).to(kl.f64))
    for tap in kl.loop(tile.taps + 1):
        partials.store(chunk, tap, feature, totals.load(tap, 0).to(real))


def _present(total: kl.Value, span: kl.Span) -> kl.Value:
    """Lanes past a row's end are dropped, not taken as zero: x there may be infinite."""
    if not isinstance(span.length, kl.Value):
        return total
    return kl.where(kl.iota(kl.i32, span.lanes) < span.length.to(kl.i32), total, 0.0)

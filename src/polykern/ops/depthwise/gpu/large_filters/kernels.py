"""Large filters with plain multiply-adds, for any float and any GPU, at stride 1.

A block buffers padded planes in shared memory. A thread takes a strip of one row at a time, reads
the pixels under it once for each row of the filter, and slides that row along them in registers.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from polykern import lang as kl
from polykern.core.integers import round_up
from polykern.core.views import ALIGNMENT
from polykern.ops.depthwise.gpu.boxes import Box, SharedBox, Walk, Walked, await_fetches, clear
from polykern.ops.depthwise.gpu.tiling import Correlation, Filters, Terms, TileGrid
from polykern.ops.depthwise.partials import Sums
from polykern.ops.stages.fusion import KernelStage, Writer


class PlaneTile(NamedTuple):
    rounding: kl.DType
    height: int
    width: int
    """Of the filter."""
    skew: int
    images: int
    channels: int
    rows: int
    strips: int
    strip: int
    """The pixels of a strip."""
    source: Walk
    dest: Walk

    @property
    def real(self) -> kl.DType:
        return kl.compute_dtype(self.rounding)

    @property
    def lanes(self) -> int:
        return ALIGNMENT // self.real.itemsize

    @property
    def window(self) -> int:
        """The source pixels that a strip reads in one row."""
        return round_up(self.skew + self.strip + self.width - 1, self.lanes)

    @property
    def source_box(self) -> Box:
        return self._box(self.height - 1, self.window - self.strip)

    @property
    def dest_box(self) -> Box:
        return self._box(0, 0)

    def _box(self, more_rows: int, more_columns: int) -> Box:
        """Neighbouring threads take neighbouring rows, which odd pitches spread over the banks."""
        rows, columns = self.rows + more_rows, self.strips * self.strip + more_columns
        row = (columns // self.lanes | 1) * self.lanes
        group = (self.images * rows * row // self.lanes | 1) * self.lanes
        return Box(
            self.images, self.channels, rows, columns, more_columns, 1, row, rows * row, group
        )

    @property
    def filter_shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, round_up(self.width, self.lanes)

    def terms(self, threads: int) -> Terms:
        """A tap's gradient has a term for each team, whose threads take the filter's rows."""
        teams = threads // (self.channels * self.height)
        return Terms(teams, self.height, self.width, self.channels)


def _scalars(row: kl.Array, count: int, lanes: int) -> list[kl.Value]:
    vectors = [row.load(start, lanes=lanes) for start in range(0, count, lanes)]
    return [vectors[at // lanes][at % lanes] for at in range(count)]


@kl.kernel
def large_filters_convolve(
    source: Walked,
    filters: Filters,
    operand: kl.In | None,
    dest: Walked,
    grid: TileGrid,
    after: KernelStage,
    *,
    tile: PlaneTile,
) -> None:
    """The forward pass, or with the filter flipped the input gradient."""
    box, lanes = tile.source_box, tile.lanes
    table_size = math.prod(tile.filter_shape)
    shared = kl.local(tile.real, box.size + table_size, aligned=lanes)
    _, height, width = tile.filter_shape
    table = shared.at(box.size).restride(tile.filter_shape, (height * width, width, 1), lanes)
    inputs = SharedBox(source, tile.source, box, shared)
    outputs = SharedBox(dest, tile.dest, tile.dest_box, shared)
    read, written = grid.own_windows(box, outputs.box)
    clear(shared, box.size + table_size)
    inputs.fetch(read)
    entries = table.restride((tile.channels, height, tile.width, 1), (*table.strides, 1))
    filters.copy_to(entries, read.channel, tile.rounding)
    channel, image, strip, row = kl.unravel(
        kl.thread_id(), tile.channels, tile.images, tile.strips, tile.rows
    )
    place = image, channel, row, strip * tile.strip
    bias = filters.start(read.channel + channel, tile.rounding)
    sums = [kl.var(bias) for _ in range(tile.strip)]
    await_fetches()

    own, top = shared.at(box.offset(*place)), read.row + row
    for down in kl.loop(kl.maximum(-top, 0), kl.minimum(inputs.array.shape[2] - top, tile.height)):
        pixels = _scalars(own.at(down * box.row_pitch), tile.window, lanes)[tile.skew :]
        totals = [variable.get() for variable in sums]
        for across, tap in enumerate(_scalars(table[channel, down], tile.width, lanes)):
            totals = [kl.fma(pixels[across + at], tap, total) for at, total in enumerate(totals)]
        for variable, total in zip(sums, totals, strict=True):
            variable.set(total)
    kl.barrier()  # the results take the source's place

    result, other = kl.vector([variable.get() for variable in sums]), None
    if operand is not None:
        *outer, column = (first + step for first, step in zip(written, place, strict=False))
        inside = [at < size for at, size in zip(outer, operand.shape, strict=False)]
        span = kl.Span(column, tile.strip, operand.shape[3] - column)
        other = operand.load(*outer, span, mask=inside[0] & inside[1] & inside[2])
    shared.store(outputs.box.offset(*place), Writer(after, read.channel + channel)(result, other))
    kl.barrier()
    outputs.deliver(written)


@kl.kernel
def large_filters_grad_weight(
    x: Walked, dy: Walked, out: Sums, grid: TileGrid, *, tile: PlaneTile
) -> None:
    """The weight and bias gradients. A thread holds one row of a filter."""
    box, lanes, terms = tile.source_box, tile.lanes, tile.terms(kl.thread_count())
    dy_box = tile.dest_box
    shared = kl.local(tile.real, max(box.size + dy_box.size, terms.size), aligned=lanes)
    inputs = SharedBox(x, tile.source, box, shared)
    gradients = SharedBox(dy, tile.dest, dy_box, shared.at(box.size))
    correlation = Correlation(inputs, gradients, out, grid, terms)
    channel, team, down = kl.unravel(kl.thread_id(), tile.channels, terms.each, tile.height)
    has_work, zero = channel < tile.channels, kl.zeros(tile.real)
    sums, bias_sum = [kl.var(zero) for _ in range(tile.width)], kl.var(zero)

    for _, window in correlation.tiles():
        rows = kl.minimum(gradients.array.shape[2] - window.row, tile.rows)
        strips = kl.where(has_work, rows * tile.images * tile.strips, 0)
        for index in kl.loop(team, strips, terms.each):
            row, image, strip = kl.unravel(index, rows, tile.images, tile.strips)
            own_x = shared.at(box.offset(image, channel, row + down, strip * tile.strip))
            own_dy = gradients.shared.at(dy_box.offset(image, channel, row, strip * tile.strip))
            pixels = _scalars(own_x, tile.window, lanes)[tile.skew :]
            factors = _scalars(own_dy, tile.strip, lanes)
            totals = [pixel * factors[0] for pixel in pixels[: tile.width]]
            for at, factor in list(enumerate(factors))[1:]:
                totals = [
                    kl.fma(pixels[at + tap], factor, total) for tap, total in enumerate(totals)
                ]
            for variable, total in zip(sums, totals, strict=True):
                variable.add(total)
            if out.db is not None:
                bias_sum.add(kl.sum(kl.vector(factors)))

    for column, variable in enumerate(sums):
        correlation.put(team, down * tile.width + column, channel, variable.get(), has_work)
    correlation.put(team, terms.taps, channel, bias_sum.get(), has_work & (down == 0))
    correlation.finish()

"""The arithmetic of one step down a strip, wherever its rows come from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext

from polykern import lang as kl
from polykern.ops.depthwise.gpu.sliding.strips import (
    OPERAND,
    OTHER,
    Band,
    Pixels,
    Rows,
    StripTile,
    holds_x,
)
from polykern.ops.depthwise.stencils import Link, collapse, spread
from polykern.ops.stages.fusion import Writer


def _ages(band: Band, step: kl.Index) -> Iterator[tuple[int, kl.Condition]]:
    """Oldest first, each unfinished step's age, and a mask for work that no branch has skipped."""
    tile = band.tile
    for age in reversed(range(tile.depth)):
        wanted = band.has_step(step - age)
        if wanted is not False:
            with kl.when(wanted) if tile.branches else nullcontext():
                yield age, tile.branches or wanted


def _filter_rows(age: int, tile: StripTile) -> Iterator[tuple[int, Link, int]]:
    """The rows of the filter that meet a step of this age: layer, link and first tap."""
    layers, height, width = tile.taps
    for layer, down in itertools.product(range(layers), tile.row_links(age)):
        yield layer, down, (layer * height + down.tap) * width


def _per_feature(rows: Rows, tile: StripTile) -> Rows:
    """The rows, with a lane for each filter in those of x."""

    def widened(pixels: Pixels, is_x: bool) -> Pixels:
        return {at: spread(p, tile.multiplier) for at, p in pixels.items()} if is_x else pixels

    return {key: widened(row, holds_x(key[0], tile)) for key, row in rows.items()}


class Filtering:
    """The forward pass, or with transposed stencils the input gradient, over one band."""

    def __init__(
        self, band: Band, tap: Callable[[int], kl.Value], bias: kl.Value, writer: Writer
    ) -> None:
        self._band, self._tap, self._bias, self._writer = band, tap, bias, writer
        tile = band.tile
        rows, columns = range(tile.rows.dest_step), range(tile.columns.dests)
        # unfinished[age][row][column] belongs to the step that began `age` steps ago.
        self._unfinished = [
            [[kl.var(bias) for _ in columns] for _ in rows] for _ in range(tile.depth - 1)
        ]

    def advance(self, step: kl.Index, rows: Rows) -> None:
        tile, rows = self._band.tile, _per_feature(rows, self._band.tile)
        for age, wanted in _ages(self._band, step):
            if age:
                totals = [[total.get() for total in row] for row in self._unfinished[age - 1]]
            else:
                totals = [[self._bias] * tile.columns.dests for _ in range(tile.rows.dest_step)]
            for layer, down, first in _filter_rows(age, tile):
                pixels, sums = rows[layer, down.source], totals[down.dest]
                taps = [self._tap(first + tap) for tap in range(tile.columns.taps)]
                for dest, source, tap in tile.column_links:
                    sums[dest] = kl.fma(pixels[source], taps[tap], sums[dest])
            for row, sums in enumerate(totals):
                if age == tile.depth - 1:
                    self._write(step - age, row, sums, rows.get((OPERAND, row), {}), wanted)
                else:
                    for variable, total in zip(self._unfinished[age][row], sums, strict=True):
                        variable.set(total)

    def _write(
        self, step: kl.Index, row: int, sums: list[kl.Value], operand: Pixels, wanted: kl.Condition
    ) -> None:
        tile, dest, results = self._band.tile, self._band.dest, []
        sums = [collapse(total, tile.multiplier if tile.rows.transposed else 1) for total in sums]
        at = self._band.dest_row(step, row)
        for column, total in enumerate(sums):
            counts = dest.has_pixel(at, column) & wanted if self._writer.sums else True
            leads = column < tile.columns.dest_step
            results.append(self._writer(total, operand.get(column), counts, may_be_first=leads))
        dest.write(at, results, wanted)


class Correlation:
    """A thread's share of the weight and bias gradients. Its bands' `other` is dy, or x."""

    def __init__(self, tile: StripTile, real: kl.DType, with_bias: bool) -> None:
        self._with_bias, self._zero = with_bias, kl.zeros(real, tile.lanes)
        self._sums = [kl.var(self._zero) for _ in range(math.prod(tile.taps) + 1)]

    def begin(self, band: Band) -> None:
        tile, self._band = band.tile, band
        rows, columns = range(tile.rows.dest_step), range(tile.columns.dests)
        # recent[age][row][column] is `other`, at the step that began `age` steps ago.
        self._recent = [
            [[kl.var(self._zero) for _ in columns] for _ in rows] for _ in range(tile.depth)
        ]

    def advance(self, step: kl.Index, rows: Rows) -> None:
        """A missing dy is skipped, not taken as zero: zero times an infinite x is NaN."""
        tile, band, rows = self._band.tile, self._band, _per_feature(rows, self._band.tile)
        self._remember(rows)
        if self._with_bias:
            self._add_to_bias(step, rows)
        for age, wanted in _ages(band, step):
            for layer, down, first in _filter_rows(age, tile):
                pixels, strip = rows[layer, down.source], band.sources[layer]
                others = [variable.get() for variable in self._recent[age][down.dest]]
                variables = self._sums[first : first + tile.columns.taps]
                sums = [variable.get() for variable in variables]
                for dest, source, tap in tile.column_links:
                    if tile.rows.transposed:
                        row = band.source_row(step, down.source)
                        exists = strip.has_row(row) & strip.has_column(row, source)
                    else:
                        exists = band.other.has_column(band.dest_row(step - age, 0), dest)
                    total = kl.fma(pixels[source], others[dest], sums[tap])
                    sums[tap] = kl.where(exists & wanted, total, sums[tap])
                for variable, total in zip(variables, sums, strict=True):
                    variable.set(total)

    def _remember(self, rows: Rows) -> None:
        for age in reversed(range(self._band.tile.depth)):
            for row, variables in enumerate(self._recent[age]):
                if age:
                    values = [variable.get() for variable in self._recent[age - 1][row]]
                else:
                    values = list(rows.get((OTHER, row), {}).values())
                for variable, value in zip(variables, values, strict=False):
                    variable.set(value)

    def _add_to_bias(self, step: kl.Index, rows: Rows) -> None:
        tile = self._band.tile
        if not tile.rows.transposed:
            for gradient in rows.get((OTHER, 0), {}).values():
                self._sums[-1].add(gradient)
            return
        # Neighbouring bands and strips read some of the same dy, so each adds only its own.
        own = [rows[0, 0][column] for column in tile.source.own]
        self._sums[-1].add(kl.where(self._band.owns_source(step), sum(own[1:], own[0]), self._zero))

    def totals(self) -> list[kl.Value]:
        """For each tap, and last for the bias."""
        return [variable.get() for variable in self._sums]

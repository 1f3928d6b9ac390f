"""How the CPU kernels whose vectors run along rows cut up a plane, and buffer a window of it.

The window holds the arithmetic's dtype, with the padding, and with its columns dealt out by stride
so that every tap reads whole vectors. A line (NCL) is folded: its tile's rows are consecutive
vectors, so that taps which lie a vector apart share their loads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, round_up
from polykern.core.targets import CACHE_LINE
from polykern.lang.records import IntT
from polykern.ops.depthwise.cpu.loops import Loader, prefetch_run, sweep
from polykern.ops.depthwise.stencils import Link, Placement, Stencil

WINDOW_BYTES = 160 << 10
_BLOCK_PIXELS = 256
_LINE_PIXELS = 2048
_MOST_UNROLLED_COLUMNS = 3


class RowTile(NamedTuple):
    depth: tuple[Stencil, ...]
    """One step, if there is that axis."""
    rows: Stencil
    """One step."""
    columns: Stencil
    """One step: each lane takes its own."""
    sizes: tuple[int, ...]
    """The row steps in a tile, largest first. The smaller tiles finish a window."""
    lanes: int
    folded: bool

    @property
    def sheet_taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def sheets(self) -> int:
        return math.prod(axis.taps for axis in self.depth)

    @property
    def taps(self) -> int:
        return self.sheets * self.sheet_taps

    @property
    def halo(self) -> int:
        """The buffered columns that a row needs beyond its steps."""
        return (self.columns.width - 1) // self.columns.source_step + 1

    @property
    def block_steps(self) -> int:
        """The most column steps in a window."""
        pixels = _LINE_PIXELS if self.folded else _BLOCK_PIXELS
        return round_up(pixels // ceil_div(self.columns.source_step, 2), self.across)

    @property
    def across(self) -> int:
        """The column steps in the largest tile."""
        return self.lanes * (self.sizes[0] if self.folded else 1)

    def window_shape(self, itemsize: int) -> tuple[int, int, int]:
        """(rows, stride, pitch). An odd number of lines a row avoids cache conflicts."""
        line, stride = CACHE_LINE // itemsize, self.columns.source_step
        pitch = ceil_div(self.block_steps + self.halo + self.across + 2 * self.lanes, line) | 1
        return WINDOW_BYTES // (pitch * CACHE_LINE * stride), stride, pitch * line

    def window_rows(self, steps: Any) -> Any:
        return (steps - 1) * self.rows.source_step + self.rows.width

    def offset(self, row: Any) -> tuple[Any, Any]:
        """Where a row of a tile's results lies in the destination, from the tile's corner."""
        return (0, row * self.lanes * self.columns.dest_step) if self.folded else (row, 0)

    def filter_columns(
        self, size: int, phase: int
    ) -> Iterator[tuple[kl.Index, kl.Index, list[Link]]]:
        """For each column of the filter: its source column, its first tap, and its links."""
        columns = sorted((n for n in self.columns.links if n.dest == phase), key=lambda n: n.source)
        if not self.folded:
            down = self.rows._replace(steps=size).links
            links = [link._replace(tap=link.tap * self.columns.taps) for link in down]
            yield from ((*place, links) for place in _walk(columns))
            return
        vector = self.lanes * self.columns.source_step
        folds: dict[int, list[Link]] = {}
        for link in columns:
            folds.setdefault(link.source % vector, []).append(link)
        for length in sorted({len(fold) for fold in folds.values()}):
            alike = [fold for fold in folds.values() if len(fold) == length]
            top = alike[0][0]
            links = [
                Link(row, row + (link.source - top.source) // vector, link.tap - top.tap)
                for row in range(size)
                for link in alike[0]
            ]
            yield from ((*place, links) for place in _walk([fold[0] for fold in alike]))


def _walk(links: Sequence[Link]) -> Iterator[tuple[kl.Index, kl.Index]]:
    """The (source, tap) of each link. They are evenly spaced, so a long run is a loop."""
    if len(links) <= _MOST_UNROLLED_COLUMNS:
        yield from ((link.source, link.tap) for link in links)
        return
    first, second = links[:2]
    for index in kl.loop(len(links)):
        yield (
            first.source + index * (second.source - first.source),
            first.tap + index * (second.tap - first.tap),
        )


class Work(NamedTuple, Generic[IntT]):
    """A window is a band of row steps by a block of column steps.

    A task takes one block of some bands, counted through the planes.
    """

    bands_per_task: IntT
    band_steps: IntT
    bands: IntT
    blocks: IntT
    depth_padding: IntT
    rows: Placement[IntT]
    columns: Placement[IntT]


class Band(NamedTuple):
    first_step: kl.Value
    steps: kl.Value


class Plane(NamedTuple):
    """One of an array's planes. A task goes on to the one `jump` further along `axis`."""

    array: kl.Array
    place: tuple[kl.Index, ...]
    axis: int
    jump: int = 1

    @property
    def pixels(self) -> kl.Array:
        return self.array[self.place]

    def ahead(self, row: kl.Value, rows: kl.Value, column: kl.Value) -> kl.Array:
        """Counted from a pixel so many rows further down, which may be in the next plane."""
        height = self.array.shape[-2]
        row += kl.minimum(rows, height)
        wraps = (row >= height).to(row.dtype)
        plane = self.array.at(*[0] * self.axis, wraps * self.jump)[self.place]
        return plane.at(row - wraps * height, column)


def each_plane(chunk: kl.Value, planes: kl.Index, work: Work) -> Iterator[kl.Value]:
    first = chunk * work.bands_per_task
    stop = kl.divmod(first + work.bands_per_task + work.bands - 1, work.bands)[0]
    return kl.loop(kl.divmod(first, work.bands)[0], kl.minimum(stop, planes))


def each_band(chunk: kl.Value, plane: kl.Value, work: Work) -> Iterator[Band]:
    first = chunk * work.bands_per_task - plane * work.bands
    for band in kl.loop(kl.maximum(first, 0), kl.minimum(first + work.bands_per_task, work.bands)):
        step = band * work.band_steps
        yield Band(step, kl.minimum(work.band_steps, work.rows.steps - step))


class Window:
    """The buffered part of `copies` planes, one under another. Its side padding is written once."""

    def __init__(
        self, real: kl.DType, block: kl.Value, copies: int, work: Work, tile: RowTile
    ) -> None:
        self._tile, self._work, first = tile, work, block * tile.block_steps
        self._steps = kl.minimum(tile.block_steps, work.columns.steps - first)
        self._height = tile.window_rows(work.band_steps)
        self._left = first * tile.columns.source_step + work.columns.source_start
        self._dest_left = first * tile.columns.dest_step + work.columns.dest_start
        # The first pixel inside the plane starts a vector, so that buffering splits no cache line.
        padding = kl.divmod(kl.maximum(-self._left, 0), tile.columns.source_step)[0]
        buffered = kl.local(real, *tile.window_shape(real.itemsize))
        self._buffered = buffered.at(0, 0, -padding & tile.lanes - 1)
        self._clear(0, self._height * copies)

    def _clear(self, start: kl.Index, stop: kl.Index) -> None:
        tile, zeros = self._tile, kl.zeros(self._buffered.dtype, self._tile.lanes)
        for row in kl.loop(start, stop):
            for at in kl.loop(0, self._steps + (tile.halo + tile.across), tile.lanes):
                for phase in range(tile.columns.source_step):
                    self._buffered.store(row, phase, at, zeros)

    def _top(self, row_step: kl.Value) -> kl.Value:
        start: kl.Value = self._work.rows.source_start
        return start + row_step * self._tile.rows.source_step

    def dest_corner(self, row_step: kl.Value, step: kl.Index = 0) -> tuple[kl.Value, kl.Value]:
        top = row_step * self._tile.rows.dest_step + self._work.rows.dest_start
        return top, self._dest_left + step * self._tile.columns.dest_step

    def fill(self, source: Plane, band: Band, copy: kl.Index) -> None:
        """Copy a band of a plane, and prefetch what lies a band further on."""
        plane, lead = source.pixels, self._work.band_steps * self._tile.rows.source_step
        tile, top = self._tile, self._top(band.first_step)
        origin, height = copy * self._height, tile.window_rows(band.steps)
        stride, first = tile.columns.source_step, kl.maximum(self._left, 0)
        stop = kl.minimum(self._left + (self._steps + tile.halo) * stride, plane.shape[1])
        places = [kl.divmod(first - self._left + phase, stride) for phase in range(stride)]
        inside = [kl.clamp(edge - top, 0, height) for edge in (0, plane.shape[0])]
        for above_or_below in ((0, inside[0]), (inside[1], height)):
            self._clear(*(origin + row for row in above_or_below))
        for row in kl.loop(*inside):
            buffered, line = self._buffered[origin + row], plane[top + row].at(first)
            upcoming = source.ahead(top + row, lead, first)
            for span in kl.spans(stop - first, tile.lanes * stride):
                prefetch_run(upcoming.at(0, span.start), span.lanes)
                pixels, step = line.load(span), kl.divmod(span.start, stride)[0]
                for phase, (at, part) in enumerate(places):
                    buffered.store(part, at + step, pixels.to(buffered.dtype)[phase::stride])

    def tiles(self, band: Band, exact: bool) -> Iterator[tuple[kl.Index, kl.Span, int]]:
        """Each tile's first row step, its column steps and its size. If `exact`, none overhangs."""
        tile, lanes, steps = self._tile, self._tile.lanes, self._steps
        if tile.folded:
            whole, rest = kl.divmod(steps if exact else steps + (lanes - 1), lanes)
            for vector, size in sweep(whole, tile.sizes, exact):
                yield 0, kl.Span(vector * lanes, lanes), size
            if exact:
                with kl.when(rest > 0):
                    yield 0, kl.Span(whole * lanes, lanes, rest), 1
            return
        for row_step, size in sweep(band.steps, tile.sizes, exact):
            if exact:
                yield from ((row_step, span, size) for span in kl.spans(steps, lanes))
                continue
            for step in kl.loop(0, steps, lanes):  # the last vector moves back to overlap
                step = kl.maximum(kl.minimum(step, steps - lanes), 0)
                yield row_step, kl.Span(step, lanes), size

    def reader(
        self, copy: kl.Index, row_step: kl.Index, step: kl.Index, column: kl.Index
    ) -> Loader:
        """Reads down a tile's source rows, `column` pixels into each lane's footprint."""
        tile, stride = self._tile, self._tile.columns.source_step
        at, line = divmod(column, stride) if isinstance(column, int) else kl.divmod(column, stride)
        top = copy * self._height + row_step * tile.rows.source_step
        origin = self._buffered.at(top, line, step + at)
        if tile.folded:
            return lambda row: origin.load(0, 0, row * tile.lanes, lanes=tile.lanes)
        return lambda row: origin.load(row, 0, 0, lanes=tile.lanes)

    def prefetch(self, dest: Plane, row_step: kl.Value, step: kl.Index, size: int) -> None:
        """A tile's share of what lies a band further on, in address order if rows are dense."""
        tile, rows = self._tile, size * self._tile.rows.dest_step
        top, left = self.dest_corner(row_step, step if tile.folded else step * rows)
        start = dest.ahead(top, self._work.band_steps * tile.rows.dest_step, left)
        prefetch_run(start, rows * tile.lanes * tile.columns.dest_step)

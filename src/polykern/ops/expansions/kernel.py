"""A panel of the dense layer's features goes through a ring of rows, in the first cache.

    x ──products──▶ ring: the rows under the filter, and one being filled ──filter──▶ result

A task has one panel and a band of the result's rows. It fills the ring a tile of pixels at a time,
running on past the end of a row, so that tiles are full at any width.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.ops.dense.cpu.tiles import Depth, Tile, first_feature, multiply
from polykern.ops.depthwise.cpu.loops import TapsInside, multiply_into, vector_reader
from polykern.ops.depthwise.stencils import Stencil
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.fusion import KernelStage, Writer

MOST_COLUMNS = 504

_RING_BYTES = 216 << 10
_COSTLY_STAGE = 12


class Products(NamedTuple):
    """The dense layer."""

    source: Any
    steps: tuple[Any, ...]
    """What an image, a row and a column of its result move in the flat source."""
    size: tuple[Any, ...]
    """The rows and columns of its result."""
    packed: Any
    depth: Depth
    after: KernelStage[Any]


class Filters(NamedTuple):
    """The depthwise layer."""

    packed: Any
    paddings: tuple[Any, ...]
    """Above, on the left and on the right."""
    after: KernelStage[Any]


class Work(NamedTuple):
    bands: Any
    panel_counts: tuple[Any, ...]
    """For each of the two tiles."""


def ring_pixels(lanes: int, real: kl.DType) -> int:
    """For each of a panel's vectors. An odd number keeps those out of each other's cache sets."""
    return _RING_BYTES // (3 * lanes * real.itemsize) + 11


class _Ring:
    """(vectors, pixels, lanes), with zeros at both ends of each row."""

    def __init__(self, products: Products, filters: Filters, tile: Tile, rows: Stencil) -> None:
        real, (_, self.left, right) = filters.packed.dtype, filters.paddings
        self.pixels = kl.local(real, 3, ring_pixels(tile.lanes, real), tile.lanes)
        self.width, self.slots = products.size[1], rows.taps + 1
        self.pitch = self.left + self.width + right
        for slot in kl.loop(self.slots):
            for edge in (0, self.left), (self.left + self.width, self.pitch):
                for column in kl.loop(*edge):
                    for vector in range(3):
                        zeros = kl.zeros(real, tile.lanes)
                        self.pixels.store(vector, slot * self.pitch + column, 0, zeros)

    def start_of(self, row: kl.Value) -> Any:
        return kl.divmod(row, self.slots)[1] * self.pitch


class _Filler:
    """Computes the dense layer's pixels in order, from one row up to another."""

    def __init__(
        self, products: Products, ring: _Ring, image: kl.Value, top: kl.Value, bottom: kl.Value
    ) -> None:
        self._products, self._ring, self._bottom = products, ring, bottom
        self._source = products.source.at(image * products.steps[0])
        self._row, self._column, self._tiles = kl.var(top), kl.var(0 * top), kl.var(0 * top)
        # Where a tile's pixels lie, from the start of the first one's row. The second table of
        # each is for the last row: the source's starts again, and the ring wraps round.
        self._sources, self._dests = (kl.local(kl.i64, 2, MOST_COLUMNS + 8) for _ in range(2))
        for column in kl.loop(ring.width + 8):
            below = (column >= ring.width).to(column.dtype)
            own, (_, down, across) = column - below * ring.width, products.steps
            self._sources.store(0, column, below * down + own * across)
            self._sources.store(1, column, own * across)
            self._dests.store(0, column, below * ring.pitch + own)
            self._dests.store(1, column, below * (1 - ring.slots) * ring.pitch + own)

    def fill_to(self, end: kl.Value, vector: kl.Value, tile: Tile, features: kl.Index) -> None:
        it, ring, width, lanes = self._products, self._ring, tile.panels[0], tile.lanes
        for _ in kl.loop_while(lambda: self._row.get() < end):
            row, column = self._row.get(), self._column.get()
            line = self._source.at(row * it.steps[1])
            sources = self._sources[(row == self._bottom - 1).to(row.dtype)].at(column)
            next_panel = it.packed[vector + width].at(self._tiles.get() * (it.packed.shape[1] - 1))
            totals = multiply(
                [line.at(sources.load(at)) for at in range(tile.rows)],
                [it.packed[vector + at] for at in range(width)],
                it.depth,
                tile,
                lambda step: None if tile.unrolled else next_panel.prefetch(step, 0),  # noqa: B023
            )
            slot = kl.divmod(row, ring.slots)[1]
            dests = self._dests[(slot == ring.slots - 1).to(row.dtype)].at(column)
            places = [dests.load(at) for at in range(tile.rows)]
            pixels = ring.pixels.at(0, slot * ring.pitch + ring.left)
            if it.after.cost > _COSTLY_STAGE:  # whose constants would evict the totals
                held = kl.local(pixels.dtype, width, tile.rows, lanes)
                for at in range(width):
                    for place, own in enumerate(totals):
                        held.store(at, place, 0, own[at])
                each: Any = (
                    (part, [held.load(part, place, 0, lanes=lanes) for place in range(tile.rows)])
                    for part in kl.loop(width)
                )
            else:
                each = enumerate(zip(*totals, strict=True))
            for part, own in each:
                writer = Writer(it.after, first_feature(vector + part, lanes, features), lanes)
                for pixel, total in zip(places, own, strict=True):
                    pixels.store(part, pixel, 0, writer(total))
            wraps = column + tile.rows >= ring.width
            self._row.set(kl.where(wraps, row + 1, row))
            self._column.set(column + tile.rows - kl.where(wraps, ring.width, 0))
            self._tiles.set(kl.minimum(self._tiles.get() + 1, width - 1))


@kl.kernel
def expansion_rings(
    products: Products,
    filters: Filters,
    dest: kl.Out,
    work: Work,
    *,
    tiles: Sequence[Tile],
    rows: Stencil,
    columns: Stencil,
) -> None:
    """`dest` is (batch, rows, columns, channels). No row is shorter than a tile of either layer."""
    (_, height, _, features), lanes = dest.shape, tiles[0].lanes
    image, band, panel = kl.unravel(kl.task_id(), None, work.bands, sum(work.panel_counts))
    top, bottom = (kl.divmod(edge * height, work.bands)[0] for edge in (band, band + 1))
    usual, other = (tile.panels[0] for tile in tiles)
    is_usual = panel < work.panel_counts[0]
    vector = panel * usual + kl.maximum(panel - work.panel_counts[0], 0) * (other - usual)

    def source_row(row: kl.Value, tap: int) -> kl.Value:
        return kl.clamp(row * rows.stride + tap - filters.paddings[0], 0, products.size[0])

    ring = _Ring(products, filters, tiles[0], rows)
    filler = _Filler(products, ring, image, source_row(top, 0), source_row(bottom - 1, rows.taps))
    for row in kl.loop(top, bottom):
        with kl.when(is_usual):
            filler.fill_to(source_row(row, rows.taps), vector, tiles[0], features)
        with kl.otherwise():
            filler.fill_to(source_row(row, rows.taps), vector, tiles[1], features)
        inside = TapsInside(rows, row, filters.paddings[0], products.size[0])
        for at in kl.loop(kl.where(is_usual, usual, other)):
            feature = first_feature(vector + at, lanes, features)
            writer = Writer(filters.after, feature, lanes)
            line = dest[image].at(row, 0, feature)
            _filter_row(ring, at, inside, filters.packed[vector + at], line, writer, columns)
            if writer.sums:
                partials = [each[image] for each in filters.after.partials]
                store_partial(partials, row, feature, writer.sums.get())


def _filter_row(
    ring: _Ring,
    vector: kl.Value,
    inside: TapsInside,
    weights: kl.In,
    line: kl.Out,
    writer: Writer,
    columns: Stencil,
) -> None:
    """The last tile steps back to end with the row, and what it repeats is not summed again."""
    width, lanes = line.shape[1], writer.lanes
    for start in kl.loop(0, width, columns.steps):
        left = kl.minimum(start, width - columns.steps)
        bias = weights.load(weights.shape[0] - 1, 0, lanes=lanes)
        sums = [kl.var(bias) for _ in range(columns.steps)]
        for tap, row in inside:
            pixels = ring.pixels[vector].at(ring.start_of(row) + left * columns.stride)
            taps = weights.at(tap * columns.taps)
            multiply_into(sums, columns.links, *(vector_reader(it, lanes) for it in (pixels, taps)))
        for at, total in enumerate(sums):
            line.prefetch(1, left + at, 0)
            result = writer(total.get(), counts=left + at >= start)
            line.store(0, left + at, 0, result.to(line.dtype))

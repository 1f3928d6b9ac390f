"""How the GPU kernels divide an array among threads, and how a thread reads and writes its part."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.lang.records import ArrayT, IntT
from polykern.ops.depthwise.stencils import Link, Placement, Stencil
from polykern.ops.stages.fusion import Reader

Pixels = dict[int, kl.Value]
"""A row of a strip: for each column, a vector across the thread's channels."""


class Layout(NamedTuple):
    """How one array is accessed."""

    planar: bool
    """Whether an image is (channels, rows, columns), not (rows, columns, channels)."""
    lanes: int
    piece: int
    """Planar rows are accessed in aligned pieces up to this wide."""
    cell: int
    """Rows are made of whole cells this wide, so that a cell's columns share one mask."""
    lead: int
    """How many of a strip's columns come before its own cell."""
    own: range
    """The strip's columns without the margins that it shares with its neighbours."""
    fold: int
    """If not 0 the image is one sequence, and each next "row" lies this much further along it."""


class StripTile(NamedTuple):
    """What one thread holds."""

    layers: Stencil | None
    """The outermost of three spatial axes. A thread stays in one layer of the destination."""
    rows: Stencil
    columns: Stencil
    source: Layout
    dest: Layout
    multiplier: int
    pitch: int
    """Dilated rows are walked as this many interleaved images, each with an undilated filter."""
    exact: bool
    """Whether strips divide the rows, so that only a strip's margins can be missing."""
    whole: bool
    """Whether one strip is the whole row, so that its margins always are."""
    ahead: int
    """How many steps are being fetched while one is computed."""
    far: int
    """How many steps beyond those are being brought into the cache."""
    unrolled: int
    """The steps of a band, if they are unrolled, and otherwise 0."""
    shared_taps: bool
    """Whether the filter stays in shared memory, because the registers cannot hold it."""
    branches: bool
    """Whether to branch around the products that a band's first and last steps do not need."""

    @property
    def lanes(self) -> int:
        return max(self.source.lanes, self.dest.lanes)

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """Of each of the `Arrays`."""
        return self.source, self.dest, self.dest, self.dest

    @property
    def depth(self) -> int:
        """For how many steps a destination row is unfinished."""
        return ceil_div(self.rows.width, self.rows.source_step)

    @property
    def taps(self) -> tuple[int, int, int]:
        return self.layers.taps if self.layers else 1, self.rows.taps, self.columns.taps

    def row_links(self, age: int) -> list[Link]:
        """The links from this step's source rows to the step that began `age` steps ago."""
        step = self.rows.source_step
        return [
            k._replace(source=k.source % step) for k in self.rows.links if k.source // step == age
        ]

    @property
    def column_links(self) -> list[Link]:
        """Less those that can only meet padding."""
        return [k for k in self.columns.links if not self.whole or k.source in self.source.own]

    @property
    def products(self) -> int:
        """The multiply-adds of one step of one pass."""
        return self.taps[0] * self.rows.taps * len(self.column_links) * self.lanes

    @property
    def source_columns(self) -> list[int]:
        return sorted({link.source for link in self.column_links})


class Work(NamedTuple, Generic[IntT]):
    """The run-time half of a tile."""

    band_steps: IntT
    bands: IntT
    strips: IntT
    padding_layers: IntT
    rows: Placement[IntT]
    columns: Placement[IntT]


class Arrays(NamedTuple, Generic[ArrayT]):
    """(batch, *layers, *image), where an image has the axes of its `Layout`."""

    source: ArrayT
    other: ArrayT | None
    """What the weight gradient multiplies the source by, or None. The rest have its shape."""
    operand: ArrayT | None
    """That of the stage after the totals, or None."""
    dest: ArrayT | None
    """None if only the weight gradient is wanted."""


class Spot(NamedTuple):
    """Where a thread's band lies."""

    image: kl.Value
    layer: kl.Index
    group: kl.Value
    """Of channels."""
    first_step: kl.Value
    offset: kl.Index
    """Which of the `pitch` interleaved images."""
    strip: kl.Index
    live: kl.Value


class Strip:
    """Some columns of one image, for one thread's channels. Beyond the image lie zeros."""

    def __init__(
        self,
        image: kl.Array,
        layout: Layout,
        exact: bool,
        corner: tuple[kl.Value, kl.Index],
        columns: Sequence[int],
        live: kl.Value,
    ) -> None:
        group, self._left = corner
        self._layout, self._exact, self._columns = layout, exact, columns
        channel = group * layout.lanes
        if layout.planar:
            channels, self._height, self._width = image.shape
            if layout.fold:
                outer, _, inner = image.strides
                strides = outer, layout.fold * inner, inner
                image = image.restride(image.shape, strides, image.access_lanes(layout.piece))
            self._array = image.at(channel, 0, self._left)
        else:
            self._height, self._width, channels = image.shape
            self._array = image.at(0, self._left, channel)
        self.live = live & (channel < channels)
        self._pieces = _pieces(layout, columns)

    def has_row(self, row: kl.Value) -> kl.Condition:
        return bool(self._layout.fold) or kl.within(row, self._height)

    def has_column(self, row: kl.Value, column: int) -> kl.Condition:
        lead, size = self._layout.lead, self._layout.cell
        cell = (column - lead) // size
        if self._exact and cell == 0:
            return True
        left = self._left + row * self._layout.fold if self._layout.fold else self._left
        return kl.within(left + (lead + cell * size), self._width)

    def has_pixel(self, row: kl.Value, column: int) -> kl.Value:
        present: kl.Value = self.live & self.has_row(row)
        return present & self.has_column(row, column)

    def _places(self, row: kl.Value, wanted: kl.Condition) -> Iterator[tuple[Any, int, kl.Value]]:
        """The indices, lanes and mask of each access to a row."""
        present = self.live & wanted & self.has_row(row)
        for column, width in self._pieces:
            mask = present & self.has_column(row, column)
            if self._layout.planar:
                yield from (
                    ((lane, row, column), width, mask) for lane in range(self._layout.lanes)
                )
            else:
                yield (row, column, 0), self._layout.lanes, mask

    def prefetch(self, row: kl.Value, wanted: kl.Condition) -> None:
        """Neighbouring channels share sectors, so each thread asks for one column."""
        own = self._layout.own
        with kl.when(self.live & wanted & self.has_row(row)):
            if self._layout.planar:
                self._array.prefetch(0, row, own.start)
            else:
                self._array.prefetch(row, own.start + kl.divmod(kl.thread_id(), len(own))[1], 0)

    def read(self, row: kl.Value, wanted: kl.Condition) -> list[kl.Value]:
        """Start loading a row. Nothing waits for it until `decode`."""
        return [self._array.load(*at, lanes=n, mask=m) for at, n, m in self._places(row, wanted)]

    def decode(self, loaded: Sequence[kl.Value], real: kl.DType) -> Pixels:
        parts = (part.to(real) for part in loaded)
        if not self._layout.planar:
            return dict(zip(self._columns, parts, strict=True))
        pixels = {}
        for first, width in self._pieces:
            planes = [next(parts) for _ in range(self._layout.lanes)]
            for column in range(first, first + width):
                if column in self._columns:
                    pixels[column] = kl.vector([plane[column - first] for plane in planes])
        return pixels

    def write(self, row: kl.Value, pixels: Sequence[kl.Value], wanted: kl.Condition) -> None:
        for at, lanes, mask in self._places(row, wanted):
            if self._layout.planar:
                value = kl.vector([pixel[at[0]] for pixel in pixels[at[2] : at[2] + lanes]])
            else:
                value = pixels[at[1]]
            self._array.store(*at, value.to(self._array.dtype), mask=mask)


def _pieces(layout: Layout, columns: Sequence[int]) -> list[tuple[int, int]]:
    """The first column and width of each access: the narrowest aligned one that covers its part."""
    parts: dict[int, list[int]] = {}
    for column in columns:
        parts.setdefault((column - layout.lead) // layout.piece, []).append(column - layout.lead)
    pieces = []
    for low, *others in parts.values():
        width = 1 << (low ^ max([low, *others])).bit_length()
        pieces.append((low - low % width + layout.lead, width))
    return pieces


Request = tuple[Strip, kl.Value, kl.Condition]
"""A strip, one of its rows and whether that is wanted."""
Requests = dict[tuple[int, int], Request]
"""By layer and by row within a step."""
Rows = dict[tuple[int, int], Pixels]

OTHER, OPERAND = -1, -2
"""The layers under which the rows of those `Arrays` are requested."""


def holds_x(layer: int, tile: StripTile) -> bool:
    return layer == OTHER if tile.rows.transposed else layer >= 0


class Band:
    """A strip of each array, for some steps."""

    def __init__(
        self, arrays: Arrays, spot: Spot, work: Work, tile: StripTile, for_sums: bool
    ) -> None:
        rows, columns, pitch = tile.rows, tile.columns, tile.pitch
        self.tile, self._start = tile, work.rows.source_start
        first, step = spot.first_step, spot.strip * columns.steps
        # Masks keep a last band's stores inside the image, and a common count keeps warps together.
        self.steps = tile.unrolled or work.band_steps
        if for_sums:
            steps = kl.divmod(work.rows.steps - spot.offset + (pitch - 1), pitch)[0]
            self.steps = kl.clamp(steps - first, 0, self.steps)
        self._source_top = first * (rows.source_step * pitch) + spot.offset + work.rows.source_start
        self._dest_top = first * (rows.dest_step * pitch) + spot.offset + work.rows.dest_start

        corner = spot.group, step * columns.source_step + work.columns.source_start
        self.sources = [
            Strip(image, tile.source, tile.exact, corner, tile.source_columns, spot.live & exists)
            for image, exists in _source_layers(arrays.source[spot.image], spot.layer, work, tile)
        ]
        corner = spot.group, step * columns.dest_step + work.columns.dest_start
        place = (spot.image, spot.layer) if tile.layers else spot.image
        strips: list[Any] = [
            array
            and Strip(array[place], tile.dest, tile.exact, corner, range(columns.dests), spot.live)
            for array in arrays[1:]
        ]
        self.other, self.operand, self.dest = strips

    def has_step(self, step: kl.Index) -> kl.Condition:
        if self.tile.unrolled and not 0 <= step < self.tile.unrolled:
            return False
        return True if isinstance(self.steps, int) else kl.within(step, self.steps)

    def owns_source(self, step: kl.Index) -> kl.Value:
        """Whether a transposed step's row is this band's own, and not a margin."""
        return kl.within(self._start + step, self.steps)

    def source_row(self, step: kl.Index, row: int) -> kl.Value:
        top: kl.Value = self._source_top
        return top + (step * self.tile.rows.source_step + row) * self.tile.pitch

    def dest_row(self, step: kl.Index, row: int) -> kl.Value:
        top: kl.Value = self._dest_top
        return top + (step * self.tile.rows.dest_step + row) * self.tile.pitch

    def requests(self, step: kl.Index) -> Requests:
        """The rows that a step adds."""
        rows, unrolled = self.tile.rows, self.tile.unrolled
        requests: Requests = {}
        for row in sorted({source % rows.source_step for source in rows.sources}):
            at = step * rows.source_step + row
            if not unrolled or at < (unrolled - 1) * rows.source_step + rows.width:
                wanted = at < (self.steps - 1) * rows.source_step + rows.width
                for layer, strip in enumerate(self.sources):
                    requests[layer, row] = strip, self.source_row(step, row), wanted
        # Sums need `other` at a step's start, and the stage its operand at the step's end.
        for layer, strip, lag in (
            (OTHER, self.other, 0),
            (OPERAND, self.operand, self.tile.depth - 1),
        ):
            if strip and self.has_step(own := step - lag) is not False:
                for row in range(rows.dest_step):
                    requests[layer, row] = strip, self.dest_row(own, row), self.has_step(own)
        return requests


def _source_layers(
    volume: kl.Array, layer: kl.Index, work: Work, tile: StripTile
) -> Iterator[tuple[kl.Array, kl.Condition]]:
    """The image that each layer of the filter reads, and whether there is one."""
    if tile.layers is None:
        yield volume, True
        return
    taps, stride, dilation, _, transposed, _ = tile.layers
    for tap in range(taps):
        offset = tap * dilation - work.padding_layers
        source = (layer - offset) // stride if transposed else layer * stride + offset
        lands = (layer - offset) % stride == 0 if transposed else True
        yield volume[source], kl.within(source, volume.shape[0]) & lands


class Fetcher:
    """Keeps the loads of a band's next few steps in flight, in registers."""

    def __init__(self, band: Band) -> None:
        self._band, self._tile, tile = band, band.tile, band.tile
        self._slots = [self._start(step) for step in range(tile.ahead)]
        for step in range(tile.ahead, tile.ahead + tile.far):
            self._prefetch(step)

    def _prefetch(self, step: kl.Index) -> None:
        for strip, row, wanted in self._band.requests(step).values() if self._tile.far else ():
            strip.prefetch(row, wanted)

    def _start(self, step: kl.Index) -> dict[tuple[int, int], tuple[Strip, list[kl.Variable]]]:
        return {
            key: (strip, [kl.var(part) for part in strip.read(row, wanted)])
            for key, (strip, row, wanted) in self._band.requests(step).items()
        }

    def walk(self, real: kl.DType, read: Reader) -> Iterator[tuple[kl.Index, Rows]]:
        """Each step with its rows. A loop's count is rounded up to a multiple of `ahead`."""
        tile, turn = self._tile, max(self._tile.ahead, 1)
        if tile.unrolled:
            for step in range(tile.unrolled + tile.depth - 1):
                yield step, self._take(step, step, real, read)
            return
        for first in kl.loop(0, self._band.steps + (tile.depth - 1), turn):
            for place in range(turn):
                yield first + place, self._take(first + place, place, real, read)

    def _take(self, step: kl.Index, place: int, real: kl.DType, read: Reader) -> Rows:
        """A step's rows. Their registers, at `place` in the ring, go to a later step."""
        tile = self._tile
        slot = self._slots[place % tile.ahead] if tile.ahead else self._start(step)
        rows = {
            key: strip.decode([variable.get() for variable in held], real)
            for key, (strip, held) in slot.items()
        }
        for key, (strip, row, _) in self._band.requests(step).items() if read else ():
            if holds_x(key[0], tile):
                rows[key] = {at: read(p, strip.has_pixel(row, at)) for at, p in rows[key].items()}
        if tile.unrolled and tile.ahead:
            self._slots[place % tile.ahead] = self._start(step + tile.ahead)
        elif tile.ahead:
            for key, (strip, row, wanted) in self._band.requests(step + tile.ahead).items():
                for variable, part in zip(slot[key][1], strip.read(row, wanted), strict=True):
                    variable.set(part)
        self._prefetch(step + (tile.ahead + tile.far))
        return rows

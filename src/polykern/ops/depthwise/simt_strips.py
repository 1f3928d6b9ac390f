"""How the GPU kernels divide an array among threads, and how a thread reads and writes its part."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.ops.depthwise.stencils import Link, Placement, Stencil

Pixels = dict[int, kl.Value]
"""A row of a strip: for each column, a vector across the thread's channels."""


class Layout(NamedTuple):
    """How one array is accessed."""

    planar: bool
    """Whether it is (batch, channels, rows, columns), not (batch, rows, columns, channels)."""
    lanes: int
    piece: int = 1
    """Planar rows are accessed in aligned pieces this wide, each wholly inside or outside."""
    skew: int = 0
    """How far a strip's first column lies past the start of a piece."""


class Tile(NamedTuple):
    """What one thread holds."""

    rows: Stencil
    columns: Stencil
    source: Layout
    dest: Layout
    multiplier: int
    groups: int
    pitch: int
    """Dilated rows are walked as this many interleaved images, each with an undilated filter."""
    ahead: int
    """How many steps are being fetched while one is computed."""

    @property
    def lanes(self) -> int:
        return max(self.source.lanes, self.dest.lanes)

    @property
    def depth(self) -> int:
        """For how many steps a destination row is unfinished."""
        return ceil_div(self.rows.width, self.rows.source_step)

    def row_links(self, age: int) -> list[Link]:
        """The links from this step's source rows to the step that began `age` steps ago."""
        step = self.rows.source_step
        return [
            k._replace(source=k.source % step) for k in self.rows.links if k.source // step == age
        ]


class Work(NamedTuple):
    """Items are (image, band, interleaved row, strip), and workers take them in turn."""

    items: Any
    workers: Any
    bands: Any
    band_steps: Any
    strips: Any
    channel_blocks: Any
    rows: Placement
    columns: Placement


class Thread(NamedTuple):
    chunk: kl.Value
    first_group: kl.Value
    """The block's first group of channels."""
    group: kl.Value
    """Counted within the block."""
    worker: kl.Value

    @classmethod
    def locate(cls, work: Work, tile: Tile) -> Thread:
        chunk, channel_block = kl.divmod(kl.task_id(), work.channel_blocks)
        worker, group = kl.divmod(kl.thread_id(), tile.groups)
        workers = kl.thread_count() // tile.groups
        return cls(chunk, channel_block * tile.groups, group, chunk * workers + worker)


class Strip:
    """Some columns of one image, for one thread's channels. Beyond the image lie zeros."""

    def __init__(
        self,
        array: kl.Array,
        layout: Layout,
        corner: tuple[kl.Value, kl.Value, kl.Value],
        columns: Sequence[int],
        live: kl.Value,
    ) -> None:
        image, group, self._left = corner
        self._layout, self._columns, channel = layout, columns, group * layout.lanes
        if layout.planar:
            _, channels, self._height, self._width = array.shape
            self._array = array[image].at(channel, 0, self._left)
        else:
            _, self._height, self._width, channels = array.shape
            self._array = array[image].at(0, self._left, channel)
        self.live = live & (channel < channels)
        self._pieces = _pieces(layout, columns)

    def has_row(self, row: kl.Value) -> kl.Value:
        return kl.within(row, self._height)

    def has_column(self, column: int) -> kl.Condition:
        """For a strip whose first column is known to exist."""
        return column < self._layout.piece or self._inside(column - column % self._layout.piece)

    def _inside(self, column: int) -> kl.Value:
        return kl.within(self._left + column, self._width)

    def _places(self, row: kl.Value, wanted: kl.Value) -> Iterator[tuple[Any, int, kl.Value]]:
        """The indices, lanes and mask of each access to a row."""
        present = self.live & wanted & self.has_row(row)
        for column, width in self._pieces:
            mask = present & self._inside(column)
            if self._layout.planar:
                yield from (
                    ((lane, row, column), width, mask) for lane in range(self._layout.lanes)
                )
            else:
                yield (row, column, 0), self._layout.lanes, mask

    def read(self, row: kl.Value, wanted: kl.Value) -> list[kl.Value]:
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

    def write(self, row: kl.Value, pixels: Sequence[kl.Value], wanted: kl.Value) -> None:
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
        parts.setdefault((column + layout.skew) // layout.piece, []).append(column + layout.skew)
    pieces = []
    for low, *others in parts.values():
        width = 1 << (low ^ max([low, *others])).bit_length()
        pieces.append((low - low % width - layout.skew, width))
    return pieces


Request = tuple[Strip, kl.Value, kl.Value] | None
"""A strip, one of its rows and whether that is wanted; None for a row that no tap reads."""


class Band:
    """One item: a strip of the source and of the destination, for some steps."""

    def __init__(
        self, source: kl.In, dest: kl.Array, item: kl.Value, thread: Thread, work: Work, tile: Tile
    ) -> None:
        rows, columns = tile.rows, tile.columns
        image, band, offset, strip = kl.unravel(item, None, work.bands, tile.pitch, work.strips)
        first, step = band * work.band_steps, strip * columns.steps
        group, live = thread.first_group + thread.group, item < work.items
        self._tile = tile
        self.steps = kl.minimum(work.band_steps, work.rows.steps - first)
        self._source_top = first * (rows.source_step * tile.pitch) + offset + work.rows.source_start
        self._dest_top = first * (rows.dest_step * tile.pitch) + offset + work.rows.dest_start
        left = step * columns.source_step + work.columns.source_start
        self.source = Strip(source, tile.source, (image, group, left), columns.sources, live)
        left = step * columns.dest_step + work.columns.dest_start
        self.dest = Strip(dest, tile.dest, (image, group, left), range(columns.dests), live)
        self.live = self.dest.live

    def dest_row(self, step: kl.Index, row: int = 0) -> kl.Value:
        top: kl.Value = self._dest_top
        return top + (step * self._tile.rows.dest_step + row) * self._tile.pitch

    def source_rows(self, step: kl.Index) -> list[Request]:
        """The rows that a step adds."""
        rows = self._tile.rows
        needed = (self.steps - 1) * rows.source_step + rows.width
        requests: list[Request] = [None] * rows.source_step
        for row in sorted({source % rows.source_step for source in rows.sources}):
            at = step * rows.source_step + row
            requests[row] = self.source, self._source_top + at * self._tile.pitch, at < needed
        return requests

    def source_and_dest_rows(self, step: kl.Index) -> list[Request]:
        return [*self.source_rows(step), (self.dest, self.dest_row(step), step < self.steps)]


class Fetcher:
    """Keeps the loads of the next `ahead` steps in flight, in registers."""

    def __init__(self, requests: Callable[[kl.Index], list[Request]], ahead: int) -> None:
        self._requests = requests
        self._slots = [
            [
                [kl.var(part) for part in row[0].read(*row[1:])] if row else []
                for row in requests(step)
            ]
            for step in range(ahead)
        ]

    def walk(self, steps: kl.Value, real: kl.DType) -> Iterator[tuple[kl.Value, list[Pixels]]]:
        """Each step with its rows. The count is rounded up to a multiple of `ahead`."""
        ahead = len(self._slots)
        for first in kl.loop(0, steps, ahead):
            for offset, slot in enumerate(self._slots):
                rows: list[Pixels] = []
                for held, request in zip(
                    slot, self._requests(first + (offset + ahead)), strict=True
                ):
                    rows.append(request[0].decode([v.get() for v in held], real) if request else {})
                    for variable, part in zip(
                        held, request[0].read(*request[1:]) if request else (), strict=True
                    ):
                        variable.set(part)
                yield first + offset, rows

"""A batch with adjacent channels as one large image, whose rows stream through shared memory.

The images lie side by side and one above another, with gaps that serve as the padding of both
neighbours, so that strips of one width suit every size. A block walks down a band of a strip, a
step of two rows at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import round_up
from polykern.lang.records import IntT
from polykern.ops.depthwise.gpu.tiling import Count
from polykern.ops.stages.fusion import KernelStage, Reader

STRIP = 32
"""Pixels across."""
PIECE = 8
"""The channels of one access, and of one warp."""
_PIECES_IN_A_LINE = 8


class Mosaic(NamedTuple, Generic[IntT]):
    """Blocks are numbered by band, strip and then channels."""

    channel_blocks: Count[IntT]
    strips: Count[IntT]
    band_steps: IntT
    steps: IntT
    """Of the whole destination."""
    across: IntT
    """Images side by side."""
    cell_steps: Count[IntT]
    cell_columns: Count[IntT]
    """An image and its gap."""
    top: IntT
    left: IntT
    """Where a source's image begins in its cell. A destination's begins in the corner."""


class Band:
    """A block's part of a mosaic."""

    def __init__(self, mosaic: Mosaic, warps: int) -> None:
        self.mosaic, self.warps = mosaic, warps
        self.number, channel_block = mosaic.channel_blocks.divide(kl.task_id())
        down, strip = mosaic.strips.divide(self.number)
        self.channel = channel_block * (warps * PIECE)
        self._first_step, self._first_column = down * mosaic.band_steps, strip * STRIP
        self.steps = kl.minimum(mosaic.steps - self._first_step, mosaic.band_steps)

    def row(self, step: kl.Index) -> tuple[kl.Value, kl.Value]:
        """The first image of the cells that a step crosses, and its upper row in them."""
        cell, within = self.mosaic.cell_steps.divide(self._first_step + step)
        return cell * self.mosaic.across, 2 * within

    def column(self, column: kl.Value) -> tuple[kl.Value, kl.Value]:
        """How many images further on a column of the strip lies, and its column in that cell."""
        return self.mosaic.cell_columns.divide(self._first_column + column)

    def locate(
        self, dest: kl.Array, step: kl.Value, row: kl.Index, column: kl.Value
    ) -> tuple[list[kl.Value], kl.Value]:
        """A pixel's image, row and column in the destination, and whether it has one."""
        (first, upper), (further, own) = self.row(step), self.column(column)
        place, exists = [first + further, upper + row, own], further < self.mosaic.across
        for index, size in zip(place, dest.shape, strict=False):
            exists &= index < size
        return place, exists


class Layout(NamedTuple):
    """The latest few steps of a band, in shared memory.

    cp.async is only fast if it keeps a pixel's pieces together, and padding them
    slows it too. So they are shuffled instead, for threads that read together to meet other banks.
    """

    warps: int
    depth: int
    run: int
    """The columns between those threads."""
    margin: int = 0
    """The columns beyond the strip. Only a source has any."""

    @property
    def row_size(self) -> int:
        return round_up((STRIP + self.margin) * self.warps, _PIECES_IN_A_LINE) * PIECE

    @property
    def step_size(self) -> int:
        return 2 * self.row_size

    @property
    def size(self) -> int:
        return self.depth * self.step_size

    def offset(self, row: kl.Index, column: kl.Value, warp: kl.Value) -> kl.Value:
        shuffle = ((kl.divmod(column, self.run)[0] & 3) ^ (2 * row)) | (4 * (column & 1))
        piece = column * self.warps + (warp ^ (shuffle & (self.warps - 1)))
        return piece * PIECE + row * self.row_size


class _Mover(NamedTuple):
    """A thread's piece of each step."""

    row: kl.Index
    inside: kl.Value
    outside: kl.Value
    """Offsets from the step's own, in shared memory and in the array."""
    images: kl.Value
    """It lies in an image only while a step's first is below this."""


class Ring:
    """Moves a band of an array of (images, rows, columns, channels), one step after another."""

    def __init__(
        self, array: kl.Array, band: Band, layout: Layout, shared: kl.Array, early: int = 0
    ) -> None:
        """A destination starts `early` steps above the band, and moves a step behind the work."""
        self._array, self._band, self._layout, self._shared = array, band, layout, shared
        self._top: kl.Index = band.mosaic.top if layout.margin else 0
        self._left: kl.Index = band.mosaic.left if layout.margin else 0
        image, row = band.row(0)
        self._image, self._row = kl.var(image), kl.var(row - self._top - 2 * early)
        first = kl.zeros(row.dtype)
        self._working = kl.var(first)
        self._moving = kl.var(first + (layout.size - layout.step_size) * bool(early))
        # A thread moves one column in both rows, and perhaps a pixel of the margin.
        column, warp = kl.divmod(kl.thread_id(), band.warps)
        self._movers = [self._mover(row, column, warp) for row in range(2)]
        self._margin_mover = self._mover(column & 1, STRIP + (column >> 1), warp)
        self._moves_margin = column < 2 * layout.margin

    def pieces(self, row: kl.Value, column: kl.Value, warp: kl.Value, count: int) -> list[kl.Array]:
        """In the next step to be worked on, every other pixel, from one of a run's first two."""
        step, layout = self._next(self._working), self._layout
        pieces = []
        for further in range(0, 2 * count, 2):
            within = further % layout.run  # a run's pixels are shuffled alike, and share an address
            first = step.at(layout.offset(row, column + (further - within), warp))
            pieces.append(first.at(within * layout.warps * PIECE))
        return pieces

    def fetch(self, wanted: kl.Condition) -> None:
        """Start to copy the next step in. What is in no image, or not `wanted`, becomes zeros."""
        for inside, outside, exists in self._ends(wanted):
            kl.copy_async(inside, outside, PIECE, mask=exists)

    def rewriter(self, stage: KernelStage) -> Callable[[], None] | None:
        """What applies a stage to the pieces that this thread fetched, for one step after another.

        So each pixel passes through it once, and the padding stays zero.
        """
        if not stage:
            return None
        arrived = Ring(self._array, self._band, self._layout, self._shared)
        warp = kl.divmod(kl.thread_id(), self._band.warps)[1]
        read = Reader(stage, self._band.channel + warp * PIECE, PIECE)

        def rewrite(ends: Sequence[tuple[kl.Array, kl.Array, kl.Value]]) -> None:
            pixels = [inside.load(0, lanes=PIECE) for inside, _, _ in ends]
            for pixel, (inside, _, exists) in zip(pixels, ends, strict=True):
                inside.store(0, read(pixel.to(kl.f32)).to(inside.dtype), mask=exists)

        def apply() -> None:
            ends = arrived._ends(True)
            rewrite([next(ends) for _ in self._movers])  # together, to overlap their latencies
            for in_margin in ends:
                rewrite([in_margin])

        return apply

    def deliver(self, wanted: kl.Condition = True) -> None:
        """Write the next step to the array."""
        ends = list(self._ends(wanted))
        pieces = [inside.load(0, lanes=PIECE, mask=wanted) for inside, _, _ in ends]
        for piece, (_, outside, exists) in zip(pieces, ends, strict=True):
            outside.store(0, piece, mask=exists)

    def _mover(self, row: kl.Index, column: kl.Value, warp: kl.Value) -> _Mover:
        band, (images, _, width, channels) = self._band, self._array.shape
        (further, own), channel = band.column(column), band.channel + warp * PIECE
        own -= self._left
        exists = (further < band.mosaic.across) & kl.within(own, width) & (channel < channels)
        image_step, row_step, column_step, _ = self._array.strides
        outside = further * image_step + own * column_step + channel + row * row_step
        inside = self._layout.offset(row, column, warp)
        return _Mover(row, inside, outside, kl.where(exists, images - further, 0))

    def _next(self, cursor: kl.Variable) -> kl.Array:
        at, step_size = cursor.get(), self._layout.step_size
        cursor.set(kl.where(at == self._layout.size - step_size, 0, at + step_size))
        return self._shared.at(at)

    def _ends(self, wanted: kl.Condition) -> Iterator[tuple[kl.Array, kl.Array, kl.Value]]:
        """For each of the thread's pieces of the next step: both ends, and whether it exists."""
        array, mosaic = self._array, self._band.mosaic
        image, row = self._image.get(), self._row.get()
        inside, flat = self._next(self._moving), array.restride([PIECE], [1], PIECE)
        start = image * array.strides[0] + row * array.strides[1]
        height = kl.where(wanted, array.shape[1], 0)
        ends_cell = row == 2 * (mosaic.cell_steps.value - 1) - self._top
        self._image.add(kl.where(ends_cell, mosaic.across, 0))
        self._row.set(kl.where(ends_cell, -self._top, row + 2))

        def ends(mover: _Mover) -> tuple[kl.Array, kl.Array, kl.Value]:
            exists = (image < mover.images) & kl.within(row + mover.row, height)
            return inside.at(mover.inside), flat.at(start + mover.outside), exists

        yield from map(ends, self._movers)
        if self._layout.margin:
            with kl.when(self._moves_margin):
                yield ends(self._margin_mover)

"""GPU kernels for dense planes, which pass through shared memory in wide, aligned runs.

Threads slide down strips as in `simt`. In place, the rows of a small or odd plane would be too
short for wide accesses, and each would touch sectors that it does not fill.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.ops.depthwise.activations import Activation
from polykern.ops.depthwise.simt_filters import Parameters, Sums, add_across_block, load_own_filter
from polykern.ops.depthwise.simt_steps import Correlation, Filtering
from polykern.ops.depthwise.simt_strips import Arrays, Band, Fetcher, Layout, Spot, Tile, Work


class Planes(NamedTuple):
    array: Any
    """(batch, all the rest)."""
    height: Any
    width: Any
    slot: Any
    """The elements of shared memory for one image's run."""


class Grid(NamedTuple):
    """In one turn a block takes a slab of rows of a few channels of a few images.

    A slab is the whole plane unless it has one channel. Chunks of blocks take the turns in turn.
    """

    channels: Any
    images: Any
    slabs: Any
    turns: Any
    chunks: Any
    channel_blocks: Any
    all_channels: Any
    teams: Any
    """The block splits into this many to copy, and each image goes to one."""


class Room(NamedTuple):
    """A block's shared memory."""

    elements: Arrays
    vectors: Arrays
    """The elements of one copy."""


class Part(NamedTuple):
    """A first index and a count."""

    first: Any
    count: Any


class _Mirror:
    """One turn's part of an array, in shared memory, where each run keeps its alignment."""

    def __init__(
        self, planes: Planes, shared: kl.Array, vector: int, parts: tuple[Part, Part, Part]
    ) -> None:
        (array, height, width, slot), (images, channels, rows) = planes, parts
        top, bottom = (kl.clamp(row, 0, height) for row in (rows.first, rows.first + rows.count))
        start = (channels.first * height + top) * width
        self._skew = start & (vector - 1)
        self._stop = self._skew + ((channels.count - 1) * height + bottom - top) * width
        self._vector, self._images = vector, images.count
        self._global = array.at(images.first, start - self._skew)
        self._runs = shared.restride((images.count, slot), (slot, 1), vector)
        self._origin = self._runs.at(0, self._skew - top * width)
        self._axes = (images.count, channels.count, height, width), (slot, height * width, width, 1)

    def planes(self, layout: Layout) -> kl.Array:
        """(images, channels, rows, columns), of which only the slab's rows are there."""
        return self._origin.restride(*self._axes, layout.piece)

    def _vectors(self, start: kl.Index, stop: kl.Value, teams: kl.Value) -> Iterator[Any]:
        """The image and position of each of this thread's copies."""
        members = kl.divmod(kl.thread_count(), teams)[0]
        team, member = kl.divmod(kl.thread_id(), members)
        for image in kl.loop(team, self._images, teams):
            for at in kl.loop(start + member * self._vector, stop, members * self._vector):
                yield image, at

    def fetch(self, teams: kl.Value) -> None:
        for at in self._vectors(0, self._stop, teams):
            kl.copy_async(self._runs.at(*at), self._global.at(*at), self._vector)

    def send(self, teams: kl.Value) -> None:
        vector, skew, stop = self._vector, self._skew, self._stop
        head, tail = (skew + (vector - 1)) & -vector, stop & -vector
        for at in self._vectors(head, tail, teams):
            self._global.store(*at, self._runs.load(*at, lanes=vector))
        # A vector at either end is shared with another block.
        with kl.when((skew != head) | (stop != tail)):
            for index in kl.loop(kl.thread_id(), self._images * 2 * vector, kl.thread_count()):
                image, end, lane = kl.unravel(index, None, 2, vector)
                at = kl.where(end == 0, skew, kl.maximum(head, tail)) + lane
                with kl.when((at < stop) & ((end != 0) | (at < head))):
                    self._global.store(image, at, self._runs.load(image, at))


class _Thread:
    def __init__(self, arrays: Arrays, grid: Grid, work: Work, tile: Tile, room: Room) -> None:
        self._arrays, self._grid, self._work, self._tile, self._room = (
            arrays,
            grid,
            work,
            tile,
            room,
        )
        self._shared = [
            planes and kl.local(planes.array.dtype, size)
            for planes, size in zip(arrays, room.elements, strict=True)
        ]
        self.chunk, channel_block = kl.divmod(kl.task_id(), grid.channel_blocks)
        self.first_channel = channel_block * grid.channels
        strips = 1 if tile.whole else work.strips
        self._place = kl.unravel(
            kl.thread_id(), None, grid.channels, work.bands, tile.pitch, strips
        )
        image, channel, band, offset, strip = self._place
        self.channel = self.first_channel + channel
        worker = ((image * work.bands + band) * tile.pitch + offset) * strips + strip
        self.seat = kl.where(image < grid.images, worker * grid.channels + channel, kl.thread_id())
        self._fetch(self.chunk)  # in flight while the filter is loaded

    def _locate(self, turn: kl.Value) -> tuple[Part, kl.Value]:
        """A turn's images and first step."""
        grid, work, batch = self._grid, self._work, self._arrays.source.array.shape[0]
        group, slab = kl.divmod(turn, grid.slabs)
        first = group * grid.images
        return Part(
            first, kl.minimum(grid.images, batch - first)
        ), slab * work.bands * work.band_steps

    def _mirror(self, which: int, turn: kl.Value) -> _Mirror:
        """`which` counts the fields of `Arrays`."""
        grid, work, tile, rows = self._grid, self._work, self._tile, self._tile.rows
        (images, first), steps = self._locate(turn), work.bands * work.band_steps
        if which:
            lanes, start, step, width = tile.dest.lanes, work.rows.dest_start, *[rows.dest_step] * 2
        else:
            lanes, start = tile.source.lanes, work.rows.source_start
            step, width = rows.source_step, rows.width
        slab = Part(first * (step * tile.pitch) + start, ((steps - 1) * step + width) * tile.pitch)
        count = kl.minimum(grid.channels, grid.all_channels - self.first_channel)
        parts = images, Part(self.first_channel * lanes, count * lanes), slab
        return _Mirror(self._arrays[which], self._shared[which], self._room.vectors[which], parts)

    def _fetch(self, turn: kl.Value) -> None:
        for which in range(2 if self._arrays.other else 1):
            self._mirror(which, turn).fetch(self._grid.teams)
        kl.commit_copies()

    def bands(self, for_sums: bool) -> Iterator[Band]:
        """This thread's band of each turn, once the inputs are there. The outputs leave after."""
        grid, work, tile = self._grid, self._work, self._tile
        image, channel, band, offset, strip = self._place
        for turn in kl.loop(self.chunk, grid.turns, grid.chunks):
            kl.wait_for_copies()
            kl.barrier()
            layouts = tile.source, tile.dest, tile.dest
            planes = [
                array and self._mirror(which, turn).planes(layouts[which])
                for which, array in enumerate(self._arrays)
            ]
            images, first = self._locate(turn)
            first = first + band * work.band_steps
            spot = Spot(image, 0, channel, first, offset, strip, image < images.count)
            yield Band(Arrays(*planes), spot, work, tile, for_sums)
            kl.barrier()
            with kl.when(turn + grid.chunks < grid.turns):
                self._fetch(turn + grid.chunks)
            if self._arrays.dest:
                self._mirror(2, turn).send(grid.teams)


@kl.kernel
def stage_filter(
    arrays: Arrays,
    parameters: Parameters,
    grid: Grid,
    work: Work,
    *,
    tile: Tile,
    block: Room,
    like: kl.DType,
    activation: Activation | None,
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    thread = _Thread(arrays, grid, work, tile, block)
    own = load_own_filter(parameters, like, thread.channel, tile.multiplier)
    for band in thread.bands(for_sums=False):
        filtering = Filtering(band, *own, tile, activation)
        with kl.when(band.dest.live):
            for step, rows in Fetcher(band, tile).walk(kl.compute_dtype(like)):
                filtering.advance(step, rows)


@kl.kernel
def stage_correlation(
    arrays: Arrays,
    parameters: Parameters | None,
    sums: Sums,
    grid: Grid,
    work: Work,
    *,
    tile: Tile,
    block: Room,
    like: kl.DType,
    with_bias: bool,
) -> None:
    """The weight and bias gradients, and given `parameters` the input gradient too."""
    thread, real = _Thread(arrays, grid, work, tile, block), kl.compute_dtype(like)
    correlation = Correlation(tile, real, with_bias)
    own = parameters and load_own_filter(parameters, like, thread.channel, tile.multiplier)
    for band in thread.bands(for_sums=True):
        correlation.begin(band)
        passes = [correlation, Filtering(band, *own, tile)] if own else [correlation]
        with kl.when(band.other.live):
            for step, rows in Fetcher(band, tile).walk(real):
                for each in passes:
                    each.advance(step, rows)
    first = thread.first_channel * tile.lanes
    add_across_block(correlation.totals(), sums, thread.chunk, first, thread.seat, grid.channels)

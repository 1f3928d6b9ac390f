"""GPU kernels for small dense planes, which pass through shared memory in wide, aligned runs.

Threads slide down strips as in `direct`. In place, short or odd rows would allow no wide access,
and each access would touch sectors that it does not fill.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple

from polykern import lang as kl
from polykern.lang.records import IntT
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.depthwise.gpu.filters import Parameters, load_own_filter
from polykern.ops.depthwise.gpu.planes import Planes, SharedPlanes
from polykern.ops.depthwise.gpu.sliding.steps import Correlation, Filtering
from polykern.ops.depthwise.gpu.sliding.strips import Arrays, Band, Fetcher, Spot, StripTile, Work
from polykern.ops.depthwise.gpu.sums import store_gradients
from polykern.ops.depthwise.partials import Sums
from polykern.ops.stages.fusion import KernelStage, Reader, Writer


class PlaneGrid(NamedTuple, Generic[IntT]):
    """A block has a few channels, and takes a few images at a time. Chunks take those in turn."""

    channels: IntT
    images: IntT
    chunks: IntT
    channel_blocks: IntT
    all_channels: IntT
    teams: IntT
    """The block splits into this many to copy, and each image goes to one."""
    tile: IntT
    """Which of the block's tiles suits the rows."""


class Block(NamedTuple):
    tiles: tuple[StripTile, ...]
    """One kernel has a loop for each, so that a new size of plane compiles nothing."""
    room: Arrays[int]
    """The elements of shared memory for each array."""
    resident: int


class _Thread:
    def __init__(self, arrays: Arrays[Planes], grid: PlaneGrid, work: Work, block: Block) -> None:
        keep_resident(block.resident)
        self._grid, self._work, self._tiles = grid, work, block.tiles
        self._batch = arrays.source.array.shape[0]
        self.chunk, channel_block = kl.divmod(kl.task_id(), grid.channel_blocks)
        self.first_channel = first = channel_block * grid.channels
        count = kl.minimum(grid.channels, grid.all_channels - first)
        parts = zip(arrays, block.tiles[0].layouts, block.room, strict=True)
        sharing = grid.images, grid.teams
        self._copies: Arrays[SharedPlanes] = Arrays._make(
            planes
            and SharedPlanes(planes, (first * how.lanes, count * how.lanes), size or 0, *sharing)
            for planes, how, size in parts
        )
        self._fetch(self.chunk * grid.images)  # in flight while the filter is loaded

        self._place = kl.unravel(kl.thread_id(), None, grid.channels, work.bands, work.strips)
        image, channel, band, strip = self._place
        self.channel, worker = first + channel, (image * work.bands + band) * work.strips + strip
        self.seat = kl.where(image < grid.images, worker * grid.channels + channel, kl.thread_id())

    def _images(self, first: kl.Value) -> kl.Value:
        return kl.minimum(self._grid.images, self._batch - first)

    def _fetch(self, first: kl.Value) -> None:
        for copy in filter(None, self._copies[:-1]):
            copy.fetch(first, self._images(first))
        kl.commit_copies()

    def bands(self, for_sums: bool) -> Iterator[Band]:
        """This thread's band of each turn, once the inputs are there. The outputs leave after."""
        grid, work = self._grid, self._work
        (image, channel, band, strip), stride = self._place, grid.chunks * grid.images
        for first in kl.loop(self.chunk * grid.images, self._batch, stride):
            kl.wait_for_copies()
            kl.barrier()
            live = image < self._images(first)
            spot = Spot(image, 0, channel, band * work.band_steps, 0, strip, live)
            for number, tile in enumerate(self._tiles):
                pairs = zip(self._copies, tile.layouts, strict=True)
                arrays = Arrays._make(each and each.planes(how.piece) for each, how in pairs)
                with kl.when(grid.tile == number):
                    yield Band(arrays, spot, work, tile, for_sums)
            kl.barrier()
            self._fetch(first + stride)
            if self._copies.dest:
                self._copies.dest.send(first, self._images(first))


@kl.kernel
def sliding_buffered_convolve(
    arrays: Arrays[Planes],
    grid: PlaneGrid,
    work: Work,
    parameters: Parameters,
    before: KernelStage,
    after: KernelStage,
    *,
    block: Block,
    rounding: kl.DType,
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    thread = _Thread(arrays, grid, work, block)
    own = load_own_filter(parameters, rounding, thread.channel, block.tiles[0].multiplier)
    lanes = block.tiles[0].dest.lanes
    read, writer = Reader(before, thread.channel), Writer(after, thread.channel * lanes, lanes)
    for band in thread.bands(for_sums=False):
        filtering = Filtering(band, *own, writer)
        for step, rows in Fetcher(band).walk(kl.compute_dtype(rounding), read):
            filtering.advance(step, rows)


@kl.kernel
def sliding_buffered_grad_weight(
    arrays: Arrays[Planes],
    grid: PlaneGrid,
    work: Work,
    sums: Sums,
    before: KernelStage,
    *,
    block: Block,
    rounding: kl.DType,
    with_bias: bool,
) -> None:
    """The weight and bias gradients. Buffering dx as well would leave too few blocks resident."""
    fetch_whole_lines()
    thread, real = _Thread(arrays, grid, work, block), kl.compute_dtype(rounding)
    correlation, read = Correlation(block.tiles[0], real, with_bias), Reader(before, thread.channel)
    for band in thread.bands(for_sums=True):
        correlation.begin(band)
        for step, rows in Fetcher(band).walk(real, read):
            correlation.advance(step, rows)
    first = thread.first_channel * block.tiles[0].lanes
    store_gradients(correlation.totals(), sums, thread.chunk, first, thread.seat, grid.channels)

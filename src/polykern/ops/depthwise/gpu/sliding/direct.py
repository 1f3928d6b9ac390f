"""GPU kernels for any strides. A thread slides down a strip a few pixels wide.

It keeps the filter and the unfinished rows in registers, so it reads each row of its strip once.
A block is `groups` threads across channels, by as many workers as fit across strips.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from polykern import lang as kl
from polykern.lang.records import IntT
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.depthwise.gpu.filters import (
    Filter,
    Parameters,
    load_block_filter,
    load_own_filter,
)
from polykern.ops.depthwise.gpu.sliding.steps import Correlation, Filtering
from polykern.ops.depthwise.gpu.sliding.strips import Arrays, Band, Fetcher, Spot, StripTile, Work
from polykern.ops.depthwise.gpu.sums import store_gradients, store_stage_sums
from polykern.ops.depthwise.partials import Sums
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.fusion import NO_STAGE, KernelStage, Reader, Writer


class StripGrid(NamedTuple, Generic[IntT]):
    """Items are (image, layer, band, interleaved image, strip), and workers take them in turn."""

    items: IntT
    workers: IntT
    layers: IntT
    channel_blocks: IntT


class Block(NamedTuple):
    groups: int
    resident: int
    """How many blocks an SM's registers must hold."""


class _Thread:
    def __init__(self, grid: StripGrid, work: Work, tile: StripTile, block: Block) -> None:
        keep_resident(block.resident)
        self._grid, self._work, self._tile, self._groups = grid, work, tile, block.groups
        self.chunk, channel_block = kl.divmod(kl.task_id(), grid.channel_blocks)
        workers = kl.thread_count() // block.groups
        self._group: kl.Index
        if block.groups == 1:
            self._group, worker = 0, kl.thread_id()
        elif tile.source.planar:
            self._group, worker = kl.divmod(kl.thread_id(), workers)
        else:
            worker, self._group = kl.divmod(kl.thread_id(), block.groups)
        self.seat, self.worker = worker * block.groups + self._group, self.chunk * workers + worker
        self._first_group = channel_block * block.groups
        self.first_feature = self._first_group * tile.lanes

    def spot(self, item: kl.Value) -> Spot:
        grid, work, tile = self._grid, self._work, self._tile
        layers, strips = grid.layers if tile.layers else 1, 1 if tile.whole else work.strips
        image, layer, band, offset, strip = kl.unravel(
            item, None, layers, work.bands, tile.pitch, strips
        )
        group = self._first_group + self._group
        return Spot(image, layer, group, band * work.band_steps, offset, strip, item < grid.items)

    def stages(self, before: KernelStage, after: KernelStage) -> tuple[Reader, Writer]:
        tile, group = self._tile, self._first_group + self._group
        of_x, of_dest = tile.lanes // tile.multiplier, tile.dest.lanes
        return Reader(before, group * of_x, of_x), Writer(after, group * of_dest, of_dest)

    def store_sums(self, after: KernelStage, writer: Writer) -> None:
        first = self._first_group * self._tile.dest.lanes
        store_stage_sums(after, writer, self.chunk, first, self.seat, self._groups)

    def load_filter(self, parameters: Parameters, rounding: kl.DType) -> Filter:
        tile = self._tile
        if tile.source.planar and not tile.shared_taps:
            channel = self._first_group + self._group
            return load_own_filter(parameters, rounding, channel, tile.multiplier)
        tap, bias = load_block_filter(
            parameters, rounding, self.first_feature, self._group, self._groups, tile.lanes
        )
        if tile.shared_taps:
            return tap, bias
        return [tap(number) for number in range(math.prod(tile.taps))].__getitem__, bias


@kl.kernel
def sliding_convolve(
    arrays: Arrays,
    grid: StripGrid,
    work: Work,
    parameters: Parameters,
    before: KernelStage,
    after: KernelStage,
    *,
    tile: StripTile,
    block: Block,
    rounding: kl.DType,
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    thread = _Thread(grid, work, tile, block)
    band = Band(arrays, spot := thread.spot(thread.worker), work, tile, for_sums=False)
    fetcher = Fetcher(band)  # in flight while the filter is loaded
    read, writer = thread.stages(before, after)
    filtering = Filtering(band, *thread.load_filter(parameters, rounding), writer)
    with kl.when(band.dest.live):
        for step, rows in fetcher.walk(kl.compute_dtype(rounding), read):
            filtering.advance(step, rows)
        if (
            writer.sums and after.per_image and arrays.dest
        ):  # a block spans images, so each thread is a chunk
            chunk = thread.worker - spot.image * after.partials[0].shape[0]
            channel = spot.image * arrays.dest.shape[-1] + spot.group * tile.dest.lanes
            store_partial(after.partials, chunk, channel, writer.sums.get())
    if not after.per_image:
        thread.store_sums(after, writer)


@kl.kernel
def sliding_grad_weight(
    arrays: Arrays,
    grid: StripGrid,
    work: Work,
    sums: Sums,
    before: KernelStage,
    parameters: Parameters | None = None,
    after: KernelStage = NO_STAGE,
    *,
    tile: StripTile,
    block: Block,
    rounding: kl.DType,
    with_bias: bool,
) -> None:
    """The weight and bias gradients, and given `parameters` the input gradient too."""
    fetch_whole_lines()
    thread, real = _Thread(grid, work, tile, block), kl.compute_dtype(rounding)
    correlation = Correlation(tile, real, with_bias)
    own = parameters and thread.load_filter(parameters, rounding)
    read, writer = thread.stages(before, after)
    for item in kl.loop(thread.worker, grid.items, grid.workers):
        band = Band(arrays, thread.spot(item), work, tile, for_sums=True)
        correlation.begin(band)
        filtering = Filtering(band, *own, writer) if own else None
        for step, rows in Fetcher(band).walk(real, read):
            correlation.advance(step, rows)
            if filtering:
                filtering.advance(step, rows)
    thread.store_sums(after, writer)
    store_gradients(
        correlation.totals(), sums, thread.chunk, thread.first_feature, thread.seat, block.groups
    )

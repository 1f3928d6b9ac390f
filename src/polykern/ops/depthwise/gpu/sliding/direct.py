"""GPU kernels for any strides. A thread slides down a strip a few pixels wide.

It keeps the filter and the unfinished rows in registers, so it reads each row of its strip once.
A block is `groups` threads across channels, by as many workers as fit across strips.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.depthwise.activations import Activation
from polykern.ops.depthwise.gpu.filters import (
    Filter,
    Parameters,
    Sums,
    add_across_block,
    load_block_filter,
    load_own_filter,
)
from polykern.ops.depthwise.gpu.sliding.steps import Correlation, Filtering
from polykern.ops.depthwise.gpu.sliding.strips import Arrays, Band, Fetcher, Spot, StripTile, Work


class StripGrid(NamedTuple):
    """Items are (image, layer, band, interleaved image, strip), and workers take them in turn."""

    items: Any
    workers: Any
    layers: Any
    channel_blocks: Any


class Block(NamedTuple):
    groups: int
    resident: int
    """How many blocks a processor's registers must hold."""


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
    *,
    tile: StripTile,
    block: Block,
    rounding: kl.DType,
    activation: Activation | None,
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    thread = _Thread(grid, work, tile, block)
    band = Band(arrays, thread.spot(thread.worker), work, tile, for_sums=False)
    fetcher = Fetcher(band)  # in flight while the filter is loaded
    filtering = Filtering(band, *thread.load_filter(parameters, rounding), activation)
    with kl.when(band.dest.live):
        for step, rows in fetcher.walk(kl.compute_dtype(rounding)):
            filtering.advance(step, rows)


@kl.kernel
def sliding_grad_weight(
    arrays: Arrays,
    grid: StripGrid,
    work: Work,
    sums: Sums,
    parameters: Parameters | None = None,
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
    for item in kl.loop(thread.worker, grid.items, grid.workers):
        band = Band(arrays, thread.spot(item), work, tile, for_sums=True)
        correlation.begin(band)
        filtering = Filtering(band, *own) if own else None
        for step, rows in Fetcher(band).walk(real):
            correlation.advance(step, rows)
            if filtering:
                filtering.advance(step, rows)
    add_across_block(
        correlation.totals(), sums, thread.chunk, thread.first_feature, thread.seat, block.groups
    )

"""Where the tensor-core kernels work in patches, and the mosaic that they work on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from polykern.core.integers import ceil_div, clamp, greater, round_up
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.gpu.mma_patches.kernels import (
    RESIDENT_WARPS,
    PatchTile,
    mma_patches_convolve,
    mma_patches_grad_weight,
)
from polykern.ops.depthwise.gpu.mma_patches.mosaic import PIECE, STRIP, Mosaic
from polykern.ops.depthwise.gpu.tiling import Count
from polykern.ops.depthwise.gpu.tiling_plans import Pass, is_tiny, tensor_core_refusal
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.stages.partial_sums import stage_sums
from polykern.runtime.plans import Decline, Launch, Plan

_SIDES = range(2, 8)
_SMALL_FILTER = 25
_SECTOR = 16
"""In channels."""
_MOST_IMAGES_DOWN, _MOST_COLUMNS = 64, 1 << 28
_CUTS_WORTH_TIMING = 6
# In steps, and in warps, on an H100. tools/fit_depthwise_costs.py fits them to another GPU.
COSTS = {"start": 5.0, "start of sums": 8.0, "fewest warps": 6.0}


class Rules(NamedTuple):
    """What differs between filtering and the weight gradient."""

    for_weights: bool
    fewest_taps: int
    fewest_taps_if_split: int
    """Blocks that split a sector each move all of it, which the sliding kernels avoid."""
    ahead: int
    longest_band: int
    """Tensor cores truncate, and a band's weight gradient is one chain of products."""


_FILTERING = Rules(False, 25, 26, ahead=4, longest_band=128)
_SUMMING = Rules(True, 9, 25, ahead=3, longest_band=96)


class Cut(NamedTuple):
    """A mosaic with so many images `across`, and the blocks of each few channels."""

    across: int
    strips: int
    steps: int
    bands: int = 1

    def in_bands(self, most: int) -> Cut:
        """Of equal length, with none empty."""
        return self._replace(bands=ceil_div(self.steps, ceil_div(self.steps, most)))


def _arranged(array: View) -> View:
    return array.permute(0, 2, 3, 1).aligned(PIECE)


def _refusal(work: Pass, rules: Rules) -> Decline | None:
    conv, arrays = work.conv, (_arranged(work.source), _arranged(work.dest))
    if conv.channels % PIECE or any(array.vector < PIECE for array in arrays):
        return Decline(f"takes adjacent 16-bit channels, in aligned groups of {PIECE}")
    if any(array.dtype is not conv.rounding for array in arrays):
        return Decline(f"takes x in {conv.rounding}")
    fewest = rules.fewest_taps_if_split if conv.channels % _SECTOR else rules.fewest_taps
    if any(side not in _SIDES for side in work.taps) or conv.taps < fewest:
        return Decline(f"takes {fewest} taps or more, with 2 to 7 on each axis")
    if is_tiny(work.dest) and not (rules.for_weights and conv.taps <= _SMALL_FILTER):
        return Decline("the gaps between tiny images would cost too much")
    return None


def _cell(work: Pass, axis: int) -> int:
    """An image and its gap. It is even, so that all images fall into patches alike."""
    size, out, taps = work.source.shape[2 + axis], work.dest.shape[2 + axis], work.taps[axis]
    before = (work.top, work.left)[axis]
    after = out + taps - 1 - size - before
    return round_up(out + taps - 1 - clamp(min(before, after), 0, taps - 1), 2)


def _whole(work: Pass, across: int) -> Cut:
    batch, _, height, width = work.dest.shape
    rows = (ceil_div(batch, across) - 1) * _cell(work, 0) + height
    return Cut(across, ceil_div((across - 1) * _cell(work, 1) + width, STRIP), ceil_div(rows, 2))


def _cut(work: Pass, tile: PatchTile, target: Target, rules: Rules, down: int, load: int) -> Cut:
    """A mosaic of so many images `down`, in bands that give each SM about `load` blocks."""
    cut = _whole(work, ceil_div(work.dest.shape[0], down))
    bands = load * target.processors // (ceil_div(work.conv.channels, tile.channels) * cut.strips)
    return cut.in_bands(greater(bands, ceil_div(cut.steps, rules.longest_band)))


def _ranked_cuts(work: Pass, tile: PatchTile, target: Target, rules: Rules) -> Iterator[Cut]:
    """They are ranked for a typical call, so that a new size needs no new search."""
    model = Pass.of(work.conv.typical, work.transposed)
    assert isinstance(model, Pass)
    downs = {ceil_div(model.dest.shape[0], down): down for down in range(_MOST_IMAGES_DOWN, 0, -1)}
    ways = {
        _cut(model, tile, target, rules, down, load): (down, load)
        for down in downs.values()
        for load in (1, 2, 4, 6, 8, 12, 16)
    }
    for best in sorted(ways, key=lambda c: (_cost(c, model, tile, target, rules), c.bands, c)):
        cut = _cut(work, tile, target, rules, *ways[best])
        has_room = not rules.for_weights or cut.strips * cut.bands <= most_chunks(work.conv)
        if has_room and cut.strips * STRIP < _MOST_COLUMNS:
            yield cut


def _cost(cut: Cut, work: Pass, tile: PatchTile, target: Target, rules: Rules) -> float:
    """In steps of one warp. Blocks run in waves, and only a lone one is quicker for being small."""
    blocks = ceil_div(work.conv.channels, tile.channels) * cut.strips * cut.bands
    warps = ceil_div(blocks, target.processors) * tile.warps
    fewest, start = COSTS["fewest warps"], COSTS["start of sums" if rules.for_weights else "start"]
    paid = round_up(warps, RESIDENT_WARPS) if warps > fewest else fewest
    return paid * (ceil_div(cut.steps, cut.bands) + tile.lag) + warps * start


def _plan_of(work: Pass, tile: PatchTile, cut: Cut, target: Target, rules: Rules) -> Plan:
    conv, channel_blocks = work.conv, ceil_div(work.conv.channels, tile.channels)
    mosaic = Mosaic(
        Count.of(channel_blocks),
        Count.of(cut.strips),
        ceil_div(cut.steps, cut.bands),
        cut.steps,
        cut.across,
        Count.of(_cell(work, 0) // 2),
        Count.of(_cell(work, 1)),
        work.top,
        work.left,
    )
    source, dest, chunks = _arranged(work.source), _arranged(work.dest), cut.strips * cut.bands
    sizes = chunks * channel_blocks, tile.warps * WARP
    if not rules.for_weights:
        after, last = stage_sums(conv, target, chunks)
        kernel = mma_patches_convolve(
            source, work.filters, dest, mosaic, conv.before, after, tile=tile
        )
        return Plan([Launch(kernel, *sizes), *last.launches], last.scratch)
    partials = partial_sums(conv, chunks)
    kernel = mma_patches_grad_weight(
        source,
        dest,
        partials.aligned(4),
        mosaic,
        conv.before,
        tile=tile,
        with_bias=conv.bias is not None,
    )
    return plan_with_total(conv, target, partials, Launch(kernel, *sizes))


def mma_patches(conv: Convolution, target: Target) -> Plan | Decline:
    rules = _SUMMING if conv.for_weights else _FILTERING
    work = tensor_core_refusal(conv, target) or Pass.of(conv, conv.transposed)
    if isinstance(work, Decline):
        return work
    if declined := _refusal(work, rules):
        return declined
    warps = 4 if conv.channels > 2 * PIECE else conv.channels // PIECE
    tile = PatchTile(conv.rounding, *work.taps, warps, rules.ahead)
    best = next(_ranked_cuts(work, tile, target, rules), None)
    if best is None:
        return Decline("no mosaic has few enough strips")

    def alternatives() -> list[Plan]:
        others = islice(_ranked_cuts(work, tile, target, rules), 1, _CUTS_WORTH_TIMING)
        return [_plan_of(work, tile, cut, target, rules) for cut in others]

    return replace(_plan_of(work, tile, best, target, rules), alternatives=alternatives)

"""What the planners for large filters share."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from polykern.core.integers import ceil_div, clamp, round_up, typical
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.kernels import BoundKernel
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.gpu.boxes import Box
from polykern.ops.depthwise.gpu.tiling import Count, Filters, TileGrid
from polykern.ops.depthwise.limits import beyond_tuning
from polykern.ops.depthwise.partials import Sums, most_chunks
from polykern.runtime.plans import Decline, Launch, Plan

_MOST_SIDE = 64
_MOST_TILES_IN_A_SUM = 256


class Pass(NamedTuple):
    """Any pass as a filter slid over a padded source, with arrays of four axes."""

    conv: Convolution
    source: View
    dest: View
    """For the weight gradient, dy."""
    operand: View | None
    top: int
    left: int
    transposed: bool

    @classmethod
    def of(cls, conv: Convolution, transposed: bool) -> Pass | Decline:
        if refusal := beyond_tuning(conv, ranks=(1, 2)):
            return refusal
        if conv.multiplier > 1 or any(a.stride > 1 or a.span > a.taps for a in conv.axes):
            return Decline("takes no stride, dilation or multiplier")
        if any(axis.taps > _MOST_SIDE for axis in conv.axes):
            return Decline(f"takes up to {_MOST_SIDE} taps on an axis")
        flat = conv if len(conv.axes) == 2 else conv.with_unit_axis(0)
        source, dest, operand = *flat.source_and_dest(transposed), flat.operand
        if flat is not conv:  # the sequences become the rows of one image
            source, dest = source.permute(2, 1, 0, 3), dest.permute(2, 1, 0, 3)
            operand = operand and operand.permute(2, 1, 0, 3)
        top, left = (a.taps - 1 - a.before if transposed else a.before for a in flat.axes)
        return cls(flat, source, dest, operand, top, left, transposed)

    @property
    def taps(self) -> tuple[int, int]:
        return self.conv.axes[0].taps, self.conv.axes[1].taps

    @property
    def filters(self) -> Filters[View]:
        weight, bias, (height, width) = self.conv.weight, self.conv.bias, self.taps
        step, _, down, across = weight.strides
        offset = 0
        if self.transposed:
            offset, down, across = (height - 1) * down + (width - 1) * across, -down, -across
        weight = weight.restride((self.conv.channels, height, width), (step, down, across), offset)
        weight = weight.pin(sizes=(1, 2), strides=(0, 1, 2))
        return Filters(weight, bias and bias.restride(bias.shape[:1], bias.strides[:1]))

    def grid(self, box: Box, skew: int, unit: int) -> TileGrid[int]:
        """Tiles of equal width, a multiple of `unit`, so that fewer of their margins are read."""
        images, channel_blocks, down, across = map(ceil_div, self.dest.shape, box[:4])
        columns = round_up(ceil_div(self.dest.shape[3], across), unit)
        counts = Count.of(channel_blocks), Count.of(down), Count.of(across)
        return TileGrid(*counts, images * down * across, columns, self.top, self.left, skew)

    def plan_sums(
        self,
        grid: TileGrid[int],
        kernel: Callable[[Sums[View], TileGrid[int]], BoundKernel],
        threads: int,
        resident: int,
        target: Target,
    ) -> Plan:
        """The weight gradient, in no more blocks than run at once unless sums would grow long."""
        channel_blocks, places = grid.channel_blocks.value, grid.down.value * grid.across.value
        fewest = min(ceil_div(grid.tiles, _MOST_TILES_IN_A_SUM), most_chunks(self.conv))
        most = clamp(resident * target.processors // channel_blocks, fewest, most_chunks(self.conv))
        turns = ceil_div(grid.tiles, most)
        # If no block then takes longer, each keeps to one place in its images.
        settled = places * ceil_div(grid.tiles // places, turns)
        chunks = settled if settled <= most else ceil_div(grid.tiles, turns)
        sums = Sums.of(self.conv, chunks)
        bound = kernel(sums, grid._replace(wanders=chunks % places > 0))
        return sums.plan(self.conv, target, Launch(bound, chunks * channel_blocks, threads))


def tensor_core_refusal(conv: Convolution, target: Target) -> Decline | None:
    if "matrices" not in target.features:
        return Decline(f"{target.name} has no tensor cores that polykern uses")
    if not conv.rounding.is_half or conv.features.dtype is not conv.rounding:
        return Decline("takes y and dy in a 16-bit float")
    return None


def is_tiny(array: View) -> bool:
    return typical(array.shape[-2]) <= 7 and typical(array.shape[-1]) <= 8

"""Which pairs of layers share a kernel, its tiles, and how threads share an image."""

from __future__ import annotations

from polykern.core.integers import ceil_div, divides, keeps_changing, lesser, round_up, typical
from polykern.core.targets import CACHE_LINE, Target
from polykern.ops.dense.cpu.planner import product_of
from polykern.ops.dense.cpu.schedules import panel_counts
from polykern.ops.dense.cpu.tiles import Tile
from polykern.ops.dense.op import Dense
from polykern.ops.depthwise.cpu.packing import pack
from polykern.ops.depthwise.geometry import Axis, Convolution
from polykern.ops.depthwise.stencils import Stencil, has_adjacent_channels
from polykern.ops.expansions.kernel import (
    MOST_COLUMNS,
    Filters,
    Products,
    Work,
    expansion_rings,
    ring_pixels,
)
from polykern.ops.expansions.op import Expansion, forward
from polykern.ops.stages.chaining import Split, Takes
from polykern.ops.stages.partial_sums import stage_sums
from polykern.runtime.plans import Choice, Decline, Launch, Plan

_LEAST_COLUMNS, _MOST_TAPS = 7, 7
_SHARED_ROWS = 1.08
"""What it costs that threads share rows, and then read each other's results in the next layer."""


def suits(call: Expansion, target: Target) -> bool:
    return not isinstance(_with_stages(call, target), Decline)


def _with_stages(call: Expansion, target: Target) -> tuple[Dense, Split[Convolution]] | Decline:
    conv, lanes = call.second, target.lanes(call.second.real)
    if len(conv.axes) != 2 or conv.multiplier != 1 or conv.real is not call.first.real:
        return Decline("takes one 2-D filter for each channel, in the dense layer's precision")
    if any(it.dilation > 1 or it.taps > _MOST_TAPS or min(it[4:6]) < 0 for it in conv.axes):
        return Decline(f"takes undilated filters of up to {_MOST_TAPS} taps a side")
    down, across = conv.axes
    # A width that keeps changing should be far from the limit, or the pair would come and go.
    is_near = keeps_changing(across.out) and typical(across.out) < 3 * _LEAST_COLUMNS
    if is_near or lesser(across.size, across.out) < _LEAST_COLUMNS or conv.channels <= lanes:
        return Decline("needs whole tiles of columns, and two vectors of channels")
    pitch = across.before + across.size + across.after
    fits = (down.taps + 1) * pitch <= ring_pixels(lanes, conv.real) and across.size <= MOST_COLUMNS
    if not (fits and conv.features.size):
        return Decline("needs some rows, of a length that fits a task's local memory")
    first = Split(call.first, Takes.AFTER, target)
    second = Split(conv, Takes.AFTER | Takes.IMAGE_SUMS, target)
    if first.first or first.last or conv.stages[0]:
        return Decline("takes no stage between the layers that needs a pass of its own")
    if not has_adjacent_channels(second.conv.features):
        return Decline("needs adjacent channels in its result")
    return first.conv, second


def _tile_columns(columns: int, target: Target) -> int:
    """Seven sums leave the multipliers waiting a little, so they are doubled where that fits."""
    usual = typical(columns)
    if divides(14, columns) and target.registers >= 32:
        return 14
    return 8 if round_up(usual, 8) < round_up(usual, 7) and columns >= 8 else 7


def _tiles(tile: Tile, target: Target) -> tuple[Tile, Tile]:
    """The usual one, whose panel is whole cache lines if it can be, and one for the remainder."""
    wide, narrow = (7, 7) if target.registers >= 32 else (4, 6)
    tiles = tile._replace(rows=wide, panels=(3,)), tile._replace(rows=narrow, panels=(2,))
    return tiles[::-1] if 2 * target.vector_bytes == CACHE_LINE else tiles


def _bands(down: Axis, panels: int, threads: int) -> int:
    """Each further band computes again the rows that it shares with the one above."""
    height = typical(down.out)

    def time(bands: int) -> float:
        rows = ceil_div(height, bands) * down.stride
        rows += max(down.taps - down.stride, 0) * (bands - 1) // bands
        return ceil_div(bands * panels, threads) * rows * (_SHARED_ROWS if bands % threads else 1)

    return lesser(min(range(1, min(height, threads) + 1), key=time), down.out)


def rings(call: Expansion, target: Target) -> Plan | Decline:
    if isinstance(layers := _with_stages(call, target), Decline):
        return layers
    conv = layers[1].conv
    it, (down, across) = product_of(layers[0], target, whole_registers=True), conv.axes
    tiles = _tiles(it.tile, target)
    counts = panel_counts(it.packed.shape[0], tuple(tile.panels[0] for tile in tiles))
    size, packed = (down.size, across.size), it.packed.pin(strides=[1])
    products = Products(it.source.array, it.source.steps, size, packed, it.depth, layers[0].after)

    taps, packing = pack(conv, it.tile.lanes)
    # Each row has sums of its own, so that they do not depend on the bands.
    after, last = stage_sums(conv, target, down.out)
    by_image = (
        each.split(1, conv.batch, conv.channels).permute(1, 0, 2) for each in after.partials
    )
    paddings = down.before, across.before, across.after
    filters = Filters(taps, paddings, after._replace(partials=tuple(by_image)))

    work = Work(_bands(down, sum(counts), call.threads), counts)
    bound = expansion_rings(
        products,
        filters,
        conv.merged_features.permute(0, 2, 3, 1),
        work,
        tiles=tiles,
        rows=Stencil.of(down, 1, transposed=False),
        columns=Stencil.of(across, _tile_columns(across.out, target), transposed=False),
    )
    own = Launch(bound, conv.batch * work.bands * sum(counts))
    plan = Plan(
        [*it.first.launches, packing, own, *last.launches],
        [*it.first.scratch, taps, *last.scratch],
    )
    return layers[1].around(Choice(forward.name, target, "rings", plan))

"""Plans the CPU kernels whose vectors run along rows: their tile, their window and their tasks."""

from __future__ import annotations

import math

from polykern.core.integers import ceil_div, greater, lesser, round_up
from polykern.core.targets import Target
from polykern.ops.depthwise.cpu.loops import (
    MOST_TILES_IN_A_SUM,
    MOST_UNROLLED_TAPS,
    falling,
    has_uneven_taps,
    simplified,
    task_count,
)
from polykern.ops.depthwise.cpu.packing import pack, register_width, shares_filters
from polykern.ops.depthwise.cpu.row_vectors.kernels import (
    row_vectors_convolve,
    row_vectors_grad_weight,
)
from polykern.ops.depthwise.cpu.row_vectors.windows import WINDOW_BYTES, RowTile, Work
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.limits import beyond_tuning
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.stencils import Stencil
from polykern.runtime.plans import Decline, Launch, Plan

_OTHER_LOCAL_BYTES = 16 << 10
# Bands are short, so that fetching and arithmetic overlap, but long enough to pay for starting
# one and for buffering the rows that it shares with the last.
_BAND_PIXELS = 500
_ROWS_FOR_EACH_SHARED = 2


def _tile(conv: Convolution, target: Target, folded: bool) -> RowTile:
    *depth, rows, columns = (Stencil.of(axis, 1, conv.transposed) for axis in conv.axes)
    # Eight sums keep two multipliers busy; the weight gradient has its own, and needs the register.
    sums = 8 if folded else 14 if target.registers >= 32 else 7 if conv.for_weights else 8
    steps = max(sums // (rows.dests * columns.dests), 1)
    tile = RowTile(tuple(depth), rows, columns, (steps,), target.lanes(conv.real), folded)
    if not folded:
        steps = min(steps, _most_band_steps(conv, tile))
    return tile._replace(sizes=falling(steps, steps // 2, 1 if conv.for_weights else steps))


def _most_band_steps(conv: Convolution, tile: RowTile) -> int:
    copies = tile.sheets * (conv.multiplier if tile.rows.transposed else 1)
    capacity = tile.window_shape(conv.real.itemsize)[0] // copies
    return (capacity - tile.rows.width) // tile.rows.source_step + 1


def _layout(conv: Convolution, target: Target) -> tuple[Convolution, RowTile, Work[int]] | Decline:
    """The call with two or three spatial axes, and its schedule."""
    if (declined := beyond_tuning(conv)) is not None:
        return declined
    conv = simplified(conv)
    folded, lanes = len(conv.axes) == 1, target.lanes(conv.real)
    conv = conv.with_unit_axis(0) if folded else conv
    *depth, down, across = conv.axes
    most = MOST_UNROLLED_TAPS * (2 if across.taps == 1 else 1)  # one column is little to unroll
    if (ceil_div(across.taps, lanes) if folded else down.taps) > most:
        return Decline(f"takes up to {most} taps in a column, or vectors in a line")
    if any(has_uneven_taps(axis, conv.transposed) for axis in depth):
        return Decline("takes a stride or a dilation in depth, but not both")
    tile = _tile(conv, target, folded)
    sums_bytes = (conv.taps + 1) * (lanes * conv.real.itemsize + 8) * conv.for_weights
    most_steps = _most_band_steps(conv, tile)
    if most_steps < 1 or WINDOW_BYTES + sums_bytes + _OTHER_LOCAL_BYTES > target.local_bytes:
        return Decline("a tile's window overflows a task's local memory")

    rows, columns = tile.rows.place(down), tile.columns.place(across)
    steps = 1 if folded else tile.sizes[0]
    band_rows = _BAND_PIXELS // (columns.steps * tile.columns.stride * tile.sheets)
    wanted = greater(_ROWS_FOR_EACH_SHARED * (tile.rows.width - 1), band_rows) // down.stride
    bands = ceil_div(rows.steps, greater(lesser(wanted, most_steps) // steps, 1) * steps)
    band_steps = round_up(ceil_div(rows.steps, bands), steps)
    bands, blocks = ceil_div(rows.steps, band_steps), ceil_div(columns.steps, tile.block_steps)
    return conv, tile, Work(1, band_steps, bands, blocks, conv.axes[0].before, rows, columns)


def _plan_filter(conv: Convolution, tile: RowTile, work: Work[int], target: Target) -> Plan:
    source, dest = conv.source_and_dest(conv.transposed)
    bands = math.prod(dest.shape[:-2]) * work.bands
    per_task = ceil_div(bands, ceil_div(task_count(conv), work.blocks))
    width = register_width(conv, target) if shares_filters(conv) else 1
    packed, packing = pack(conv, width)
    kernel = row_vectors_convolve(
        source,
        packed.split(2, width, conv.multiplier).pin(sizes=[2, 3], strides=[0, 1, 2]),
        conv.operand,
        dest,
        work._replace(bands_per_task=per_task),
        conv.after,
        tile=tile,
    )
    return Plan([packing, Launch(kernel, ceil_div(bands, per_task) * work.blocks)], [packed])


def _plan_grad_weight(conv: Convolution, tile: RowTile, work: Work[int], target: Target) -> Plan:
    x, dy = conv.source_and_dest(False)
    features, bands = dy.shape[1], conv.batch * math.prod(dy.shape[2:-2]) * work.bands
    pixels = work.band_steps * lesser(work.columns.steps, tile.block_steps)
    tiles = ceil_div(pixels, tile.sizes[0] * tile.lanes)
    chunks = greater(
        ceil_div(task_count(conv), features), ceil_div(bands * tiles, MOST_TILES_IN_A_SUM)
    )
    per_task = ceil_div(bands, lesser(chunks, most_chunks(conv)))
    partials = partial_sums(conv, ceil_div(bands, per_task))
    work = work._replace(bands_per_task=per_task)
    kernel = row_vectors_grad_weight(x, dy, partials, work, tile=tile, bias=conv.bias is not None)
    return plan_with_total(conv, target, partials, Launch(kernel, partials.shape[0] * features))


def row_vectors(conv: Convolution, target: Target) -> Plan | Decline:
    layout = _layout(conv, target)
    if isinstance(layout, Decline):
        return layout
    return (_plan_grad_weight if conv.for_weights else _plan_filter)(*layout, target)

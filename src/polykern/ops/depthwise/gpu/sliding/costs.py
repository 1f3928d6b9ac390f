"""What a GPU schedule takes: registers, shared memory and time."""

from __future__ import annotations

import math

from polykern.core.integers import ceil_div, round_up
from polykern.core.targets import SCHEDULERS, WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.gpu.sliding.schedules import (
    Job,
    Schedule,
    buffering_room,
    division_of,
    stage_instructions,
    tile_of,
)
from polykern.ops.depthwise.gpu.sliding.strips import Layout, StripTile

# For Hopper GPUs. tools/fit_depthwise_costs.py fits them to another.
COSTS = {
    "block": 4000,  # these are in cycles
    "turn": 2500,
    "launch": 4500,
    "product": 1.5,
    "element": 8,
    "sum": 20,
    "run": 16,  # bytes that a run of memory costs beyond its own
    "tap of a group": 1 / 9000,  # these are shares of a block's time
    "thread": 1 / 3000,
    "thread that sums": -1 / 9000,
}


def registers(job: Job, tile: StripTile) -> int:
    """An estimate. Addresses and masks take a fixed number, which is more for sums."""

    def while_loading(pixels: int, layout: Layout, array: View | None) -> int:
        together = layout.piece if layout.planar else layout.lanes
        return pixels * layout.lanes * max(array.dtype.itemsize, 4 // together) // 4 if array else 0

    conv, rows, arrays = job.conv, tile.rows, job.arrays
    pixels = tile.taps[0] * rows.source_step * len(tile.source_columns)
    dests = rows.dest_step * tile.columns.dests
    in_flight = while_loading(pixels, tile.source, arrays.source)
    in_flight += sum(while_loading(dests, tile.dest, a) for a in (arrays.other, arrays.operand))
    taps = 2 * min(tile.columns.taps, 8) if tile.shared_taps else conv.taps
    held = (taps + 1) * job.passes + conv.before.registers + job.after.registers
    held += dests * (tile.depth * job.passes - bool(job.filtering) + bool(job.after))
    computing = (held * tile.lanes + pixels * tile.source.lanes) * conv.real.itemsize // 4
    overhead = (24 + 3 * min(dests, 7) if job.correlation else 26) + 4 * (tile.taps[0] - 1)
    if not tile.unrolled:
        return computing + overhead + in_flight * tile.ahead + max(in_flight, 20) * (tile.ahead > 1)
    # In unrolled code the assembler delays the loads that it has no room for.
    if job.correlation:
        return max(computing + overhead + in_flight, 96 if conv.taps <= 9 else 128)
    return max(computing + overhead + in_flight * min(tile.ahead, 2) - 10, 80 * (conv.taps > 9))


def resident_blocks(job: Job, schedule: Schedule, tile: StripTile, target: Target) -> int:
    """How many blocks an SM holds at once."""
    for_copies = 12 if job.correlation else 40
    buffered = (registers(job, tile_of(job, shape)) + for_copies for shape in schedule.variants)
    most = max(buffered, default=registers(job, tile))
    pairs = zip(job.arrays, buffering_room(job, schedule), strict=True) if schedule.variants else ()
    shared = sum(size * array.dtype.itemsize for array, size in pairs if array and size)
    if shared and job.correlation:
        sums = (job.conv.taps + 1) * schedule.threads * tile.lanes * job.conv.real.itemsize
        shared += min(sums, target.local_bytes // 2)
    return target.resident_blocks(schedule.threads, min(most, target.registers), shared)


def _step_cycles(job: Job, tile: StripTile) -> float:
    elements = tile.taps[0] * tile.rows.source_step * len(tile.source.own) * tile.source.lanes
    elements += tile.rows.dest_step * len(tile.dest.own) * tile.dest.lanes * job.passes
    step = COSTS["product"] * tile.products * job.passes + COSTS["element"] * elements
    step += stage_instructions(job, tile)
    return step * (job.conv.real.itemsize // 4)


def extra_steps(job: Job, schedule: Schedule, tile: StripTile, resident: int) -> int:
    """What a wave of bands costs besides their own rows."""
    sharers = max(resident * ceil_div(schedule.threads, WARP) / SCHEDULERS, 2)
    start = COSTS["turn"] + COSTS["block"] * (job.correlation is None)
    margin = (tile.depth - 1) / (2 if tile.branches else 1)
    return math.ceil(margin + start / (_step_cycles(job, tile) * sharers))


def cycles(job: Job, schedule: Schedule, tile: StripTile, resident: int, target: Target) -> float:
    """Blocks start and end together, in waves, so a part of a wave costs as much as a whole one."""
    _, _, _, turns, chunks, channel_blocks = division_of(job, schedule, tile)
    step = _step_cycles(job, tile)
    steps = schedule.band + (tile.depth - 1) / 2
    if not tile.unrolled and not tile.branches:
        steps = round_up(schedule.band + tile.depth - 1, max(tile.ahead, 1))
    thread = turns * steps * step + COSTS["sum"] * job.conv.taps * tile.lanes * bool(
        job.correlation
    )
    thread += COSTS["sum"] * 2 * job.after.registers * tile.lanes

    blocks = ceil_div(chunks * channel_blocks, target.processors)
    warps = ceil_div(schedule.threads, WARP) / SCHEDULERS
    # With too few warps to hide its waits, a scheduler takes as long as with more.
    sharers = max(min(blocks, resident) * warps, 0.8 * resident * warps, 2)
    wave = COSTS["block"] + turns * COSTS["turn"] + thread * sharers
    adds_partials = job.correlation is not None and chunks > 1
    return ceil_div(blocks, resident) * wave + COSTS["launch"] * adds_partials

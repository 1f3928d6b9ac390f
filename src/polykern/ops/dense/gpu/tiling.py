"""Choosing the products' tiles. One block fills an SM, so it loads the weight only once."""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern.core.dtypes import DType
from polykern.core.integers import ceil_div, clamp, lesser, size_class
from polykern.core.targets import WARP, Target
from polykern.ops.dense.gpu import products, weights
from polykern.ops.dense.gpu.feeds import bytes_per_turn
from polykern.ops.dense.gpu.operands import LANES, Staged
from polykern.ops.dense.gpu.results import STEP, Grid
from polykern.ops.stages.blocks import shared_bytes
from polykern.ops.stages.stage import Total
from polykern.ops.stages.totals import slot_dtypes
from polykern.runtime.plans import Decline

# Chosen with `polykern bench models` on an H200.
WIDE = weights.Side(1, 4)
_MOST_ACROSS = 8
_MOST_STRIPS = 4
_MOST_WEIGHT_STEPS = 5
_MOST_THIN_STEPS = 3
_SPARE_REGISTERS = 44
_BYTES_IN_FLIGHT = 48 << 10  # for each SM
_MOST_AHEAD = 8
_TALL_REGISTERS = 168
_WEIGHT_UNROLL = 2

_NO_ROOM = Decline("the weight and the pixels on their way do not fit in shared memory")


class Work(NamedTuple):
    images: Any
    """None if they are all one."""
    pixels: int
    """In all."""
    depth: int
    features: int

    def split(self, rows: int) -> tuple[int, int]:
        """The pixels of an image, and its tiles."""
        pixels = self.pixels // (self.images or 1)
        return pixels, ceil_div(pixels, rows)


def repeats_x(depth: int, features: int) -> bool:
    """Whether several warps read each pixel of x, and would each run its stage."""
    return features > (STEP if depth <= features else 2 * _MOST_STRIPS * STEP)


def sums_weights(depth: int, features: int) -> bool:
    """Whether a warp that makes dx has the registers for its share of dw."""
    steps = ceil_div(depth, STEP)
    if depth <= features:
        return steps <= _MOST_THIN_STEPS
    return steps * ceil_div(features, STEP) <= _MOST_WEIGHT_STEPS


def for_product(
    work: Work,
    dtype: DType,
    x: Staged,
    after: Staged,
    totals: tuple[Total, ...],
    by_image: bool,
    with_weights: bool,
    target: Target,
) -> tuple[products.Tile, Grid, int] | Decline:
    """And the threads of a block."""
    steps, needed = ceil_div(work.depth, STEP), ceil_div(work.features, STEP)
    most = _room(target) * 5 // 8 // (2 * STEP * STEP * steps)
    if not most:
        return _NO_ROOM
    strips, most_across = 1, min(most, needed, _MOST_ACROSS)
    if work.depth > work.features or x.program.window:  # the larger array should be read once
        strips, most_across = ceil_div(needed, ceil_div(needed, min(most, _MOST_STRIPS))), 1
    tile = products.Tile(dtype, 32, steps, strips, by_image, with_weights)
    is_small = size_class(work.pixels) * most_across < 32 * 16 * target.processors
    if is_small or _product_registers(tile, x, after, totals) > _TALL_REGISTERS:
        tile = tile._replace(rows=16)

    for warps in range(_warps(_product_registers(tile, x, after, totals), target), 0, -4):
        across, down = _arranged(ceil_div(needed, strips), min(most_across, warps), warps)
        tile, threads = tile._replace(across=across), WARP * across * down
        fixed = 2 * tile.columns * steps * STEP + shared_bytes(totals, threads, strips)
        fixed += table_bytes(x) * steps * STEP + table_bytes(after) * tile.columns
        fixed += 4 * tile.columns * steps * STEP * (with_weights and down > 1)
        step_bytes = threads * bytes_per_turn(x, tile.rows // 8, LANES)
        tile_bytes = threads * bytes_per_turn(after, strips * tile.rows // 8, LANES)
        choices = [*range(1, min(steps, _MOST_AHEAD)), *range(steps, _MOST_AHEAD + 1, steps)]
        rings = {n: n * step_bytes + max(1, n // steps) * tile_bytes for n in choices}
        if ahead := _ahead({1: rings[1]} if x.program.window else rings, _room(target) - fixed):
            break
    else:
        return _NO_ROOM

    grid = grid_of(work, tile.rows, tile.columns, by_image, down, target)
    return tile._replace(ahead=ahead), grid, threads


def grid_of(
    work: Work,
    rows: int,
    columns: int,
    by_image: bool,
    down: int,
    target: Target,
    together: int = 1,
) -> Grid:
    """For blocks with `down` rows of warps, which take their tiles so many `together`."""
    (pixels, tiles), column_blocks = work.split(rows), ceil_div(work.features, columns)
    room, run = max(target.processors // column_blocks, 1), 1
    if by_image:
        run = ceil_div(tiles, _runs(size_class(work.images), size_class(tiles), room * down))
    per_image = ceil_div(tiles, run)
    runs = per_image * (work.images or 1)
    row_blocks = lesser(room, ceil_div(runs, together))
    return Grid(pixels, run, work.images and per_image, runs, row_blocks, column_blocks)


def for_weights(
    work: Work, dtype: DType, wide: Staged, thin: Staged, target: Target
) -> tuple[weights.Tile, weights.Grid, int] | Decline:
    """The work's depth is the wide channels. Also gives the threads of a block."""
    side, strips = _thin_side(work.features), ceil_div(work.depth, WIDE.channels)
    unroll = _WEIGHT_UNROLL if side.channels <= 32 and not thin.program.window else 1
    sides = (wide, WIDE), (thin, side)
    registers = _SPARE_REGISTERS + side.channels * WIDE.lanes // 4
    registers += sum(_held(staged, own.lanes, 4 * unroll) * own.vectors for staged, own in sides)
    turn = sum(bytes_per_turn(staged, 4 * unroll * own.vectors, own.lanes) for staged, own in sides)
    sums = 4 * WIDE.channels * side.channels
    for warps in range(_warps(registers, target), 0, -4):
        across, down = _arranged(
            strips, min(_room(target) // 4 // sums, warps, _MOST_ACROSS), warps
        )
        threads, most = WARP * across * down, 1 if thin.program.window else _MOST_AHEAD
        rings = {n: n * threads * turn for n in range(1, most + 1)}
        if ahead := _ahead(rings, _room(target) - across * sums):
            break
    else:
        return _NO_ROOM

    pixels, per_image = work.split(weights.PIXELS * unroll)
    turns = per_image * (work.images or 1)
    blocks = ceil_div(work.features, side.channels), ceil_div(strips, across)
    chunks = clamp(target.processors // (blocks[0] * blocks[1]), 1, ceil_div(turns, 2 * down))
    grid = weights.Grid(pixels, work.images and per_image, turns, chunks, *blocks)
    return weights.Tile(dtype, WIDE, side, across, unroll, ahead), grid, threads


def _room(target: Target) -> int:
    return max(target.local_bytes, target.most_local_bytes) * 15 // 16


def table_bytes(staged: Staged) -> int:
    setup = staged.program.setup
    return sum(setup.steps[at].dtype.itemsize for at in setup.results)


def _ahead(rings: dict[int, int], room: int) -> int:
    """The first depth that keeps memory busy, or else the last that fits, or else 0."""
    fitting = [depth for depth, size in rings.items() if size <= room]
    return next((n for n in fitting if rings[n] >= _BYTES_IN_FLIGHT), fitting[-1] if fitting else 0)


def _warps(registers: int, target: Target) -> int:
    return clamp(target.resident_blocks(WARP, min(registers, 255)), 8, 24)


def _runs(images: int, tiles: int, warps: int) -> int:
    """How many to cut an image into, so that warps end together. Storing sums costs a tile."""

    def time(runs: int) -> int:
        return ceil_div(images * runs, warps) * (ceil_div(tiles, runs) + 1)

    return min({*range(1, 9), *(max(1, warps * n // images) for n in (1, 2))}, key=time)


def _arranged(strips: int, most_across: int, warps: int) -> tuple[int, int]:
    """The warps side by side, and one above the other, that leave the fewest idle."""

    def busy(across: int) -> tuple[int, int]:
        return 8 * strips * (warps // across) // (ceil_div(strips, across) * warps), across

    across = max(range(min(2, strips, most_across), min(strips, most_across) + 1), key=busy)
    return across, warps // across


def _held(staged: Staged, lanes: int, rows: int) -> int:
    """The registers of a stage's constants, and of so many rows of its operands."""
    loaded = sum(ceil_div(lanes * view.dtype.itemsize, 4) for view in staged.streams.values())
    rows *= 2 if staged.program.window else 1
    return len(staged.program.prepare.results) * lanes + loaded * rows


def _product_registers(
    tile: products.Tile, x: Staged, after: Staged, totals: tuple[Total, ...]
) -> int:
    rows, slots = tile.rows // 8, len(slot_dtypes(totals))
    sums = tile.strips * tile.rows + slots * (LANES if tile.strips == 1 else tile.strips)
    sums += tile.sums_weights * STEP * tile.steps * tile.strips
    loaded = _held(after, LANES, rows * tile.strips)
    phases = _held(x, LANES, rows), slots * LANES * (tile.strips > 1)
    return _SPARE_REGISTERS + sums + max(phases) + loaded


def _thin_side(channels: int) -> weights.Side:
    """At most 128 channels, with few idle lanes and few loads."""
    share = ceil_div(channels, ceil_div(channels, 128))
    sides = [weights.Side(ceil_div(share, 8 * lanes), lanes) for lanes in (8, 4, 2)]
    return min(sides, key=lambda side: side.vectors * (side.lanes + 1))

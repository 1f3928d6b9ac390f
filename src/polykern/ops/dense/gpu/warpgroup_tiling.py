"""Choosing the tiles of the product on wgmma, and the layers that suit it."""

from __future__ import annotations

from polykern.core.dtypes import DType
from polykern.core.integers import ceil_div, clamp, size_class
from polykern.core.targets import WARP, WARPGROUP, Target
from polykern.ops.dense.gpu.feeds import bytes_per_turn
from polykern.ops.dense.gpu.operands import LANES, Staged
from polykern.ops.dense.gpu.results import STEP, Grid
from polykern.ops.dense.gpu.tiling import Work, grid_of, table_bytes
from polykern.ops.dense.gpu.warpgroups import ROWS, TOGETHER, Tile
from polykern.ops.stages.blocks import shared_bytes
from polykern.ops.stages.stage import Total
from polykern.ops.stages.totals import slot_dtypes

# Chosen with `polykern bench models` on an H200.
_MOST_WEIGHT_BYTES = 168 << 10
_MOST_STRIPS = 6
_MOST_STEPS = 4
_MOST_AHEAD = 12
_BYTES_IN_FLIGHT = 64 << 10
_SPARE_REGISTERS = 40
_REGISTERS = {4: 128, 3: 168, 2: 255}
"""A thread's, by the warpgroups of a block."""
# An SM's cycles: to multiply a step by a strip, to fetch a step of x, and to load a square weight.
_PRODUCT_CYCLES, _FETCH_CYCLES, _WEIGHT_CYCLES = 32, 128, 64
_FEWEST_WEIGHTS, _FEWEST_PIXELS = 8192, 2048
_SHALLOWEST_WITH_SUMS = 96
_DEEPEST = {False: 512, True: 384}  # in inference, and in training


def most_strips(depth: int) -> int:
    """That fit in shared memory."""
    return min(_MOST_STRIPS, _MOST_WEIGHT_BYTES // (2 * STEP * STEP * ceil_div(depth, STEP)))


def suits(depth: int, features: int, has_sums: bool, target: Target) -> bool:
    """Whether this kernel is the better of the two. The other keeps a strip's sums in registers."""
    if "warpgroups" not in target.features or not most_strips(depth):
        return False
    is_large = depth * features >= _FEWEST_WEIGHTS
    return is_large and depth >= _SHALLOWEST_WITH_SUMS if has_sums else is_large or features > STEP


def beats_cublas(pixels: int, depth: int, features: int, training: bool, target: Target) -> bool:
    """Its products are slower than cuBLAS's, so the pass that a stage saves pays for only so many.

    Training stores the result either way, and saves less.
    """
    if not suits(depth, features, False, target) or pixels < _FEWEST_PIXELS:
        return False
    if training:
        return depth < features and depth <= _DEEPEST[training]
    return depth <= _DEEPEST[training] or features <= most_strips(depth) * STEP


def repeats_x(depth: int, features: int) -> bool:
    """Whether a stage on x is cheaper as a pass of its own than in each block that reads it."""
    return features > most_strips(depth) * STEP * (1 if depth <= features else 2)


def for_product(
    work: Work,
    dtype: DType,
    x: Staged,
    after: Staged,
    totals: tuple[Total, ...],
    by_image: bool,
    target: Target,
) -> tuple[Tile, Grid, int] | None:
    """And the threads of a block, if shared memory has room."""
    steps, needed = ceil_div(work.depth, STEP), ceil_div(work.features, STEP)
    tiles = ceil_div(size_class(work.pixels, 3), ROWS * TOGETHER)

    def cycles(strips: int) -> int:
        row_blocks = max(target.processors // ceil_div(needed, strips), 1)
        each_step = max(_PRODUCT_CYCLES * strips, _FETCH_CYCLES, 16 * x.program.body.cost)
        each_tile = steps * each_step + 8 * strips * (after.program.body.cost + 2)
        return ceil_div(tiles, row_blocks) * each_tile + _WEIGHT_CYCLES * steps * strips

    candidates = sorted(range(1, min(most_strips(work.depth), needed) + 1), key=cycles)
    for strips in candidates:
        if chosen := _fitted(Tile(dtype, 1, steps, strips, by_image), x, after, totals, target):
            tile, threads = chosen
            grid = grid_of(work, ROWS, tile.columns, by_image, threads // WARP, target, TOGETHER)
            return tile, grid, threads
    return None


def _fitted(
    tile: Tile, x: Staged, after: Staged, totals: tuple[Total, ...], target: Target
) -> tuple[Tile, int] | None:
    """A tile of one step a turn, with the turns, queues and threads that an SM has room for."""
    steps, strips = tile.turns, tile.strips
    streamed = bytes_per_turn(after, 2, LANES) // 4
    held = _SPARE_REGISTERS + strips * (16 + len(slot_dtypes(totals))) + streamed
    held += LANES * (len(slot_dtypes(totals)) + len(after.program.prepare.results) // 2)
    for groups, registers in _REGISTERS.items():
        if held + 16 > registers and groups > min(_REGISTERS):
            continue
        threads = groups * WARPGROUP
        most = clamp((registers - held) // 8, 1, _MOST_STEPS)
        # Each turn costs about as much as a step, and a last one that is not full is padded.
        orders = sorted(range(most, 0, -1), key=lambda n: ceil_div(steps, n) * (n + 1))
        for each in orders:
            tile = tile._replace(steps=each, turns=ceil_div(steps, each))
            room = target.most_local_bytes - 1024 - shared_bytes(totals, threads, strips)
            room -= tile.columns * (2 * tile.depth + 8 + table_bytes(after))
            room -= tile.depth * table_bytes(x)
            slot = threads * bytes_per_turn(x, 2 * each, LANES)
            depths = [n for n in range(1, _MOST_AHEAD + 1) if n < tile.turns or n % tile.turns == 0]
            fitting = [n for n in depths if n * slot <= room]
            if len(fitting) >= min(2, tile.turns):
                enough = (n for n in fitting if n * slot >= _BYTES_IN_FLIGHT and n > 1)
                early = clamp(1 + (registers - held - 8 * each) // max(streamed, 1), 1, strips)
                return tile._replace(ahead=next(enough, fitting[-1]), early=early), threads
    return None

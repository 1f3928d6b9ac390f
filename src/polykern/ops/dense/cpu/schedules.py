"""The tiles of dense layers on a CPU, and how their work is cut into tasks."""

from __future__ import annotations

from polykern.core.dtypes import DType, bf16, f32
from polykern.core.integers import (
    ceil_div,
    clamp,
    floor_power_of_two,
    greater,
    lesser,
    round_up,
    typical,
)
from polykern.core.targets import Target
from polykern.ops.dense.cpu.kernels import MOST_BLOCK_ROWS, Work
from polykern.ops.dense.cpu.tiles import Stretches, Tile

# Chosen with `polykern bench serving` and `polykern bench models`.
_TASK_PRODUCTS = 1 << 18
_BLOCK_BYTES = 24 << 10
"""Of a block's pixels and results, so that the first cache holds them while panels go by."""
_LEAST_BLOCK_ROWS = 56
"""Where the weights are too many for that cache, and each block reads them again."""
_LEAST_PREFETCHED_BLOCKS = 16
"""With fewer, the next block is too often another thread's."""
_FEW_ROWS = 3
_LEAST_TASKS = 4
_LEAST_ROWS_WORTH = 8
"""Reading the weights takes as long as the products of so many rows."""
_LEAST_PAIRED_DEPTH = 32
_MOST_GROUPS, _MOST_BLOCKS_IN_A_GROUP = 32, 64
_LEAST_GROUP_PIXELS, _PANELS_IN_A_STRETCH = 384, 3


def has_dot_products(dtype: DType, target: Target) -> bool:
    return dtype is bf16 and "bfloat16" in target.features


def relative_cost(features: int, lanes: int) -> float:
    """Of one feature, counting idle lanes, and the loads that a narrow tile waits for."""
    vectors = ceil_div(features, lanes)
    return vectors * lanes / features * {1: 1.5, 2: 1.05}.get(vectors, 1)


def vectors_of(
    features: int, channels: int, depth: int, rounding: DType, real: DType, target: Target
) -> Tile:
    """A tile with only its lanes and its step."""
    register, is_even = target.lanes(real), channels % 2 == 0
    lanes = min(register, floor_power_of_two(features))
    if is_even and lanes == register and has_dot_products(rounding, target):
        return Tile(0, (), lanes, 2)
    if is_even and real is f32 and depth >= _LEAST_PAIRED_DEPTH and lanes >= register // 2:
        unpaired = relative_cost(features, lanes) * register / lanes
        if relative_cost(features, register // 2) * 1.08 < unpaired:
            return Tile(0, (), register // 2, 2)
    return Tile(0, (), lanes)


def shaped(tile: Tile, rows: int, vectors: int, target: Target) -> Tile:
    """The sums fill most registers. Images are mostly multiples of seven or of eight pixels."""
    rows, shape = typical(rows), tile[2:]
    if vectors == 1:
        return Tile(1 if rows <= _FEW_ROWS else 8, (1,), *shape)
    if rows <= _FEW_ROWS:
        return Tile(1, (6, 2, 3) if vectors >= 8 else (2, 3), *shape)
    if target.registers < 32:
        return Tile(6, (2,), *shape) if vectors == 2 else Tile(4, (3, 2), *shape)
    return Tile(7 if round_up(rows, 7) < round_up(rows, 8) or rows % 7 == 0 else 8, (3, 2), *shape)


def panel_counts(vectors: int, widths: tuple[int, ...]) -> tuple[int, ...]:
    """As many of the first width as leave a remainder that the others can make up."""
    first, *others = widths
    if not others:
        return (vectors // first,)
    for count in range(vectors // first, -1, -1):
        rest = panel_counts(vectors - count * first, tuple(others))
        if count * first + sum(a * b for a, b in zip(rest, others, strict=True)) == vectors:
            return (count, *rest)
    return (0,) * len(widths)


def even_counts(vectors: int, tile: Tile) -> tuple[int, ...]:
    """An even number of panels if that can be, since a few tasks must divide among threads."""
    counts = panel_counts(vectors, tile.panels)
    if tile.panels == (3, 2) and sum(counts) % 2 and counts[0] >= 2:
        return counts[0] - 2, counts[1] + 3
    return counts


def blocks_of(tile: Tile, rows: int, vectors: int, depth: int, itemsize: int, sums: bool) -> Work:
    """With `sums` a task has many blocks, so that few partial sums are left."""
    counts, width = panel_counts(vectors, tile.panels), vectors * tile.lanes
    fitting = _BLOCK_BYTES // ((depth + width) * itemsize)
    least = _LEAST_BLOCK_ROWS if depth * width * itemsize > _BLOCK_BYTES else 2 * tile.rows
    wanted = clamp(max(fitting, _TASK_PRODUCTS // (2 * depth * width)), least, MOST_BLOCK_ROWS - 8)
    tasks = greater(1, greater(rows, _LEAST_ROWS_WORTH) * depth * width // _TASK_PRODUCTS)
    # Threads that share one small image get narrower panels, and failing that, shorter blocks.
    blocks = ceil_div(rows, wanted)
    is_few = typical(blocks) * sum(counts) < min(typical(tasks), 2 * _LEAST_TASKS)
    if tile.panels == (3, 2) and is_few:
        counts = panel_counts(vectors, (2, 3))[::-1]
    if typical(blocks) == 1:
        counts = even_counts(vectors, tile) if not is_few else counts
        if sum(counts) % 2 and sum(counts) < 2 * _LEAST_TASKS <= typical(tasks):
            blocks = greater(blocks, 2)
    blocks = greater(blocks, ceil_div(lesser(tasks, _LEAST_TASKS), sum(counts)))
    block = round_up(ceil_div(rows, blocks), tile.rows)
    blocks = ceil_div(rows, block)
    together = lesser(ceil_div(blocks, _MOST_GROUPS), _MOST_BLOCKS_IN_A_GROUP) if sums else 1
    stretches = clamp(tasks // blocks, 1, sum(counts)) if typical(together) == 1 else 1
    prefetches = int(typical(blocks) >= _LEAST_PREFETCHED_BLOCKS)
    return Work(block, block * together, Stretches(stretches, counts), prefetches)


def groups_of(tile: Tile, pixels: int, vectors: int, weights: int) -> tuple[int, Stretches]:
    """For a weight gradient: the pixels that one task sums, which is an even number."""
    counts = even_counts(vectors, tile)
    tasks = floor_power_of_two(clamp(typical(pixels) * weights // (4 * _TASK_PRODUCTS), 1, 32))
    most_groups = floor_power_of_two(max(typical(pixels) // _LEAST_GROUP_PIXELS, 1))
    stretches = min(tasks, floor_power_of_two(max(counts[0] // _PANELS_IN_A_STRETCH, 1)))
    groups = min(most_groups, tasks // stretches)
    if groups * stretches < min(tasks, 2 * _LEAST_TASKS):
        stretches = min(sum(counts), ceil_div(min(tasks, 2 * _LEAST_TASKS), groups))
    return round_up(ceil_div(pixels, groups), 2), Stretches(stretches, counts)

"""Plans a dense layer on a CPU: whether its image is copied, its tile, and its tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from polykern.core.integers import ceil_div, clamp, floor_power_of_two, lesser, round_up
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense.cpu import kernels
from polykern.ops.dense.cpu.kernels import MOST_BLOCK_ROWS, Tile, Walk, Work
from polykern.ops.dense.op import Dense
from polykern.runtime.plans import Launch, Plan

# Chosen with `polykern bench serving`.
_TASK_PRODUCTS = 1 << 19
_BLOCK_BYTES = 24 << 10
"""Of a block's pixels and results, so that the first cache holds them while panels go by."""
_LEAST_BLOCK_ROWS = 56
"""Where the weights are too many for that cache, and each block reads them again."""
_COPIED_IN_A_TASK = 1 << 14
_FEW_ROWS = 3


def register_tiles(conv: Dense, target: Target) -> Plan:
    if not conv.features.size:
        return Plan([])
    features, channels, *taps = conv.weight.shape
    lanes = min(target.lanes(conv.real), floor_power_of_two(features))
    vectors, depth = ceil_div(features, lanes), channels * math.prod(taps)
    packed = View.dense("packed", conv.real, (vectors, depth + 1, lanes))
    launches, scratch = [_packing(conv, packed)], [packed]
    image = _channels_last(conv.image)
    if _needs_copy(conv):
        launch, image = _padding(conv, target)
        launches.append(launch)
        scratch.append(image)

    dest = _channels_last(conv.features)
    others = [dest, *([_channels_last(conv.operand)] if conv.operand else [])]
    strides, _, dilations = conv.geometry
    steps = [image.strides[0], *(a * b for a, b in zip(image.strides[1:], strides, strict=False))]
    pixels = [_walk(dest.shape[:-1], it) for it in (steps, *(each.strides[:-1] for each in others))]
    gaps = [a * b for a, b in zip(image.strides[1:], dilations, strict=False)]
    depths = _walk([*taps, channels], [*gaps, 1])
    if depths.steps[-1] != 1:  # one channel, in a filter that is dilated or has one column
        depths = Walk((*depths.sizes, 1), (*depths.steps, 1))
    runs = Walk(depths.sizes[:-1], depths.steps[:-1]) if len(depths.sizes) > 1 else None

    rows = math.prod(dest.shape[:-1])
    tile = _tile(rows, vectors, lanes, target)
    work = _work(tile, rows, vectors, depth, conv.real.itemsize)
    bound = kernels.register_tiles(
        image.restride([image.extent[1]], [1]),
        packed.pin(strides=[1]),
        _spanning(others[1]) if conv.operand else None,
        _spanning(dest),
        tuple(pixels),
        runs,
        depths.sizes[-1],
        work,
        conv.after,
        tile=tile,
    )
    tasks = ceil_div(rows, work.rows_per_block) * work.stretches
    return Plan([*launches, Launch(bound, tasks)], scratch)


def _channels_last(array: View) -> View:
    return array.permute(0, *range(2, array.ndim), 1)


def _spanning(array: View) -> View:
    return array.restride(array.shape[-1:], array.strides[-1:])


def _walk(sizes: Sequence[int], steps: Sequence[int]) -> Walk:
    """With neighbouring axes as one, where they follow each other in memory."""
    merged: list[tuple[int, int]] = []
    for size, step in zip(sizes, steps, strict=True):
        if merged and size == 1:
            continue
        if merged and (merged[-1][0] == 1 or merged[-1][1] == size * step):
            size *= merged.pop()[0]
        merged.append((size, step))
    return Walk(*zip(*merged, strict=True))


def _needs_copy(conv: Dense) -> bool:
    image, is_padded = conv.image, any(any(pads) for pads in conv.geometry[1])
    is_converted = not image.dtype is conv.rounding is conv.real
    return is_padded or is_converted or not image.is_dense(1) or min(image.strides) < 0


def _packing(conv: Dense, packed: View) -> Launch:
    weight = conv.weight
    matrix = weight.restride(weight.shape[1::-1], weight.strides[1::-1])
    taps = _walk([1, *weight.shape[2:]], [0, *weight.strides[2:]])
    bound = kernels.pack_features(
        matrix, conv.bias, packed, taps, rounding=conv.rounding, lanes=packed.shape[2]
    )
    return Launch(bound, packed.shape[0])


def _padding(conv: Dense, target: Target) -> tuple[Launch, View]:
    image, pads = _channels_last(conv.image), conv.geometry[1]
    sizes = [size + sum(pad) for size, pad in zip(image.shape[1:], pads, strict=False)]
    padded = View.dense("padded", conv.real, (image.shape[0], *sizes, image.shape[-1]))
    source, dest, before = image, padded, tuple(pad[0] for pad in pads)
    if not pads:  # a linear layer's rows are the columns of one image
        source, dest = (it.restride((1, *it.shape), (0, *it.strides)) for it in (image, padded))
        before = (0,)
    lanes = target.lanes(conv.real) if image.is_dense(-1) else 1
    if image.shape[-1] <= 4:
        lanes, dest = 1, dest.pin(sizes=[-1], strides=[-2])
    lines, per_task = (
        math.prod(dest.shape[:-2]),
        ceil_div(_COPIED_IN_A_TASK, math.prod(dest.shape[-2:])),
    )
    bound = kernels.pad_pixels(source, dest, before, per_task, rounding=conv.rounding, lanes=lanes)
    return Launch(bound, ceil_div(lines, per_task)), padded


def _tile(rows: int, vectors: int, lanes: int, target: Target) -> Tile:
    """The sums fill most registers. Images are mostly multiples of seven or of eight pixels."""
    many = target.registers >= 32
    if vectors == 1:
        return Tile(1 if rows <= _FEW_ROWS else 8, (1,), lanes)
    if rows <= _FEW_ROWS:
        return Tile(1, (6, 2, 3) if vectors >= 8 else (2, 3), lanes)
    if not many:
        return Tile(6, (2,), lanes) if vectors == 2 else Tile(4, (3, 2), lanes)
    return Tile(7 if round_up(rows, 7) < round_up(rows, 8) or rows % 7 == 0 else 8, (3, 2), lanes)


def _panel_counts(vectors: int, widths: tuple[int, ...]) -> tuple[int, ...]:
    """As many of the first width as leave a remainder that the others can make up."""
    first, *others = widths
    if not others:
        return (vectors // first,)
    for count in range(vectors // first, -1, -1):
        rest = _panel_counts(vectors - count * first, tuple(others))
        if count * first + sum(a * b for a, b in zip(rest, others, strict=True)) == vectors:
            return (count, *rest)
    return (0,) * len(widths)


def _work(tile: Tile, rows: int, vectors: int, depth: int, itemsize: int) -> Work:
    counts, width = _panel_counts(vectors, tile.panels), vectors * tile.lanes
    fitting = _BLOCK_BYTES // ((depth + width) * itemsize)
    least = _LEAST_BLOCK_ROWS if depth * width * itemsize > _BLOCK_BYTES else 2 * tile.rows
    wanted = clamp(max(fitting, _TASK_PRODUCTS // (4 * depth * width)), least, MOST_BLOCK_ROWS // 2)
    block = round_up(ceil_div(rows, ceil_div(rows, wanted)), tile.rows)
    stretches = lesser(block, rows) * depth * width // _TASK_PRODUCTS
    stretches = clamp(stretches, 1, max(1, counts[0] // 2))
    return Work(block, stretches, counts)

"""Plans a dense layer on a CPU: whether its image is copied, its tile, and its tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from polykern.core.dtypes import bf16
from polykern.core.integers import ceil_div, clamp, floor_power_of_two, lesser, round_up
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense.cpu import kernels, weights
from polykern.ops.dense.cpu.kernels import MOST_BLOCK_ROWS, Tile, Walk, Work
from polykern.ops.dense.op import Dense, Geometry, is_pointwise
from polykern.runtime.plans import Decline, Launch, Plan

# Chosen with `polykern bench serving`.
_TASK_PRODUCTS = 1 << 18
_BLOCK_BYTES = 24 << 10
"""Of a block's pixels and results, so that the first cache holds them while panels go by."""
_LEAST_BLOCK_ROWS = 56
"""Where the weights are too many for that cache, and each block reads them again."""
_COPIED_IN_A_TASK = 1 << 14
_CACHED_BYTES = 3 << 20
"""Larger arrays are prefetched. Smaller ones are near, and another thread may get the block."""
_ROWS_WORTH_PACKING, _QUICKLY_PACKED = 32, 1 << 16
_FEW_ROWS = 3
_LEAST_TASKS = 4
_LEAST_ROWS_WORTH = 8
"""Reading the weights takes as long as the products of so many rows."""
_STEM_CHANNELS = 4
_MOST_WEIGHT_TASKS, _LEAST_GROUP_PIXELS, _PANELS_IN_A_STRETCH = 32, 512, 3


def is_faster(x: View, weight: View, geometry: Geometry, target: Target, training: bool) -> bool:
    if x.dtype is bf16 and "bfloat16" in target.features:  # oneDNN multiplies those in pairs
        return False
    return not training or is_pointwise(weight, geometry) or x.shape[1] <= _STEM_CHANNELS


def is_mostly_packing(x: View, weight: View) -> bool:
    """Packing a weight takes as long as multiplying some tens of rows by it."""
    return x.size // x.shape[1] < _ROWS_WORTH_PACKING and weight.size > _QUICKLY_PACKED


class _Source(NamedTuple):
    """An image as the kernels read it: flat, in the arithmetic's dtype, and with its padding."""

    array: View
    pixels: Walk
    """Where the filter's first tap lies, for each pixel of the result."""
    depths: Walk
    """From there to each tap and channel."""
    launches: list[Launch]
    scratch: list[View]


def _source(conv: Dense, target: Target, name: str = "padded") -> _Source:
    image, launches, scratch = _channels_last(conv.image), [], []
    if _needs_copy(conv):
        launch, image = _padding(conv, target, name)
        launches, scratch = [launch], [image]
    strides, gaps = (
        [a * b for a, b in zip(image.strides[1:], steps, strict=False)]
        for steps in conv.geometry[::2]
    )
    pixels = _walk(_channels_last(conv.features).shape[:-1], [image.strides[0], *strides])
    depths = _walk([*conv.weight.shape[2:], image.shape[-1]], [*gaps, 1])
    return _Source(image.restride([image.extent[1]], [1]), pixels, depths, launches, scratch)


def _on_dy(conv: Dense) -> Dense:
    """A 1x1 layer from the features to the channels, with the weight transposed."""
    rank, (features, channels, *_) = conv.image.ndim - 2, conv.weight.shape
    weight = conv.weight.restride((channels, features), conv.weight.strides[1::-1])
    weight = weight.restride((*weight.shape, *[1] * rank), (*weight.strides, *[0] * rank))
    geometry = (1,) * rank, ((0, 0),) * rank, (1,) * rank
    return replace(conv, image=conv.features, features=conv.image, weight=weight, geometry=geometry)


def register_tiles(conv: Dense, target: Target) -> Plan | Decline:
    if conv.role == "grad_input":
        if not conv.is_pointwise:
            return Decline("takes the input gradient only of a 1x1 layer")
        conv = _on_dy(conv)
    if not conv.features.size:
        return Plan([])
    features, depth = conv.weight.shape[0], math.prod(conv.weight.shape[1:])
    lanes = min(target.lanes(conv.real), floor_power_of_two(features))
    vectors, source = ceil_div(features, lanes), _source(conv, target)
    packed = View.dense("packed", conv.real, (vectors, depth + 1, lanes))
    depths = source.depths
    if depths.steps[-1] != 1:  # one channel, in a filter that is dilated or has one column
        depths = Walk((*depths.sizes, 1), (*depths.steps, 1))
    others = [_channels_last(it) for it in (conv.features, conv.operand) if it]
    rows = source.pixels.count
    tile = _tile(rows, vectors, lanes, target)
    work = _work(tile, rows, vectors, depth, conv.real.itemsize)
    bound = kernels.register_tiles(
        source.array,
        packed.pin(strides=[1]),
        _spanning(others[1]) if conv.operand else None,
        _spanning(others[0]),
        (source.pixels, *(_walk(it.shape[:-1], it.strides[:-1]) for it in others)),
        Walk(depths.sizes[:-1], depths.steps[:-1]) if len(depths.sizes) > 1 else None,
        depths.sizes[-1],
        work,
        conv.after,
        tile=tile,
    )
    launch = Launch(bound, ceil_div(rows, work.rows_per_block) * work.stretches)
    return Plan([_packing(conv, packed), *source.launches, launch], [packed, *source.scratch])


def weight_tiles(conv: Dense, target: Target) -> Plan | Decline:
    if not conv.features.size:
        return Decline("takes no empty batch")
    dw, width = conv.weight, target.lanes(conv.real)
    (features, channels), on_dy = dw.shape[:2], _on_dy(conv)
    sources = [
        _source(replace(on_dy, features=conv.features), target, "dy copy"),
        _source(conv, target),
    ]
    by_channel, by_feature = (round_up(a, width) * b for a, b in (dw.shape[1::-1], dw.shape[:2]))
    along = int(conv.is_pointwise and by_channel <= by_feature)  # the axis of dw that has vectors
    rest = [*range(2, dw.ndim), 1 - along]
    elements = _walk([dw.shape[axis] for axis in rest], [dw.strides[axis] for axis in rest])
    lanes = min(width, floor_power_of_two((features, channels)[along]))
    vectors, pixels = ceil_div(dw.shape[along], lanes), sources[0].pixels.count
    tile = _tile(elements.count, vectors, lanes, target)

    counts = _panel_counts(vectors, tile.panels)
    tasks = clamp(pixels * dw.size // (8 * _TASK_PRODUCTS), 1, _MOST_WEIGHT_TASKS)
    stretches = lesser(tasks, max(1, counts[0] // _PANELS_IN_A_STRETCH))
    most_groups = clamp(pixels // _LEAST_GROUP_PIXELS, 1, ceil_div(tasks, stretches))
    per_group = round_up(ceil_div(pixels, most_groups), weights.BLOCK_PIXELS)
    groups = ceil_div(pixels, per_group)
    shape = groups, vectors, round_up(elements.count, tile.rows), lanes
    partials = View.dense("partials", conv.real, shape)
    sides = [weights.Side(it.array, it.pixels, it.depths) for it in sources]
    passes = max(1, sum(counts) // stretches) * ceil_div(elements.count, tile.rows)
    sweeps = [ceil_div(it.pixels.steps[-1], passes) for it in sources]
    pinned = partials.pin(strides=[2])
    work = Work(per_group, stretches, counts, (sweeps[along], sweeps[1 - along]))
    products = weights.weight_tiles(sides[along], sides[1 - along], pinned, work, tile=tile)
    per_task = ceil_div(_COPIED_IN_A_TASK, groups * dw.shape[along])
    line = dw.restride([dw.shape[along]], [dw.strides[along]])
    adding = weights.add_groups(pinned, line, elements, per_task, lanes=lanes)
    launches = [
        *(launch for it in sources for launch in it.launches),
        Launch(products, groups * stretches),
        Launch(adding, ceil_div(elements.count, per_task)),
    ]
    return Plan(launches, [partials, *(view for it in sources for view in it.scratch)])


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


def _padding(conv: Dense, target: Target, name: str) -> tuple[Launch, View]:
    image, pads = _channels_last(conv.image), conv.geometry[1]
    sizes = [size + sum(pad) for size, pad in zip(image.shape[1:], pads, strict=False)]
    padded = View.dense(name, conv.real, (image.shape[0], *sizes, image.shape[-1]))
    source, dest, before = image, padded, tuple(pad[0] for pad in pads)
    if not pads:  # a linear layer's rows are the columns of one image
        source, dest = (it.restride((1, *it.shape), (0, *it.strides)) for it in (image, padded))
        before = (0,)
    lanes, channels = target.lanes(conv.real), image.shape[-1]
    if channels <= _STEM_CHANNELS:
        dest = dest.pin(sizes=[-1], strides=[-2])
        if source.strides[-2:] == (channels, 1) or source.strides[-2] == 1:
            source = source.pin(strides=[-2])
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
    wanted = clamp(max(fitting, _TASK_PRODUCTS // (2 * depth * width)), least, MOST_BLOCK_ROWS - 8)
    tasks = max(1, max(rows, _LEAST_ROWS_WORTH) * depth * width // _TASK_PRODUCTS)
    # Threads that share one small image get narrower panels, and failing that, shorter blocks.
    blocks = ceil_div(rows, wanted)
    if tile.panels == (3, 2) and blocks * sum(counts) < min(tasks, 2 * _LEAST_TASKS):
        counts = _panel_counts(vectors, (2, 3))[::-1]
    blocks = max(blocks, ceil_div(min(tasks, _LEAST_TASKS), sum(counts)))
    block = round_up(ceil_div(rows, blocks), tile.rows)
    sweep = tile.rows if rows * depth * itemsize > _CACHED_BYTES else 0
    return Work(block, clamp(tasks // ceil_div(rows, block), 1, sum(counts)), counts, (sweep,))

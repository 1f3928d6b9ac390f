"""Plans a dense layer on a CPU: whether its image is copied, its tile, and its tasks."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from polykern.core.dtypes import DType, bf16
from polykern.core.integers import ceil_div, divides, floor_power_of_two, greater, lesser, round_up
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense.cpu import copies, kernels, schedules, weights
from polykern.ops.dense.cpu.tiles import Depth, Stretches, Tile, Walk
from polykern.ops.dense.op import Dense, Geometry, is_pointwise
from polykern.ops.stages.partial_sums import stage_sums
from polykern.runtime.plans import Decline, Launch, Plan

_COPIED_IN_A_TASK = 1 << 14
_ROWS_WORTH_PACKING, _QUICKLY_PACKED = 32, 1 << 16
_STEM_CHANNELS, _MOST_UNROLLED_STEPS = 4, 12


def is_faster(x: View, weight: View, geometry: Geometry, target: Target, training: bool) -> bool:
    return not training or is_pointwise(weight, geometry) or x.shape[1] <= _STEM_CHANNELS


def is_mostly_packing(x: View, weight: View) -> bool:
    """Packing a weight takes as long as multiplying some tens of rows by it."""
    return x.size // x.shape[1] < _ROWS_WORTH_PACKING and weight.size > _QUICKLY_PACKED


class Source(NamedTuple):
    """An image as the kernels read it: flat, in the dtype that they multiply, and padded."""

    array: View
    pixels: Walk
    """Where the filter's first tap lies, for each pixel of the result."""
    depths: Walk
    """From there to each tap and channel."""
    launches: list[Launch]
    scratch: list[View]
    steps: tuple[int, ...] = ()
    """Those of `pixels`, with no axes merged."""


def source_of(conv: Dense, dtype: DType, target: Target, name: str = "padded") -> Source:
    image, launches, scratch = _channels_last(conv.image), [], []
    if _needs_copy(conv, dtype):
        launch, image = _padding(conv, dtype, target, name)
        launches, scratch = [launch], [image]
    strides, gaps = (
        [a * b for a, b in zip(image.strides[1:], steps, strict=False)]
        for steps in conv.geometry[::2]
    )
    steps, flat = (image.strides[0], *strides), image.restride([image.extent[1]], [1])
    pixels = Walk.merged(_channels_last(conv.features).shape[:-1], steps)
    depths = Walk.merged([*conv.weight.shape[2:], conv.weight.shape[1]], [*gaps, 1])
    return Source(flat, pixels, depths, launches, scratch, steps)


def _on_dy(conv: Dense) -> Dense:
    """A 1x1 layer from the features to the channels, with the weight transposed."""
    rank, (features, channels, *_) = conv.image.ndim - 2, conv.weight.shape
    weight = conv.weight.restride((channels, features), conv.weight.strides[1::-1])
    weight = weight.restride((*weight.shape, *[1] * rank), (*weight.strides, *[0] * rank))
    geometry = (1,) * rank, ((0, 0),) * rank, (1,) * rank
    return replace(conv, image=conv.features, features=conv.image, weight=weight, geometry=geometry)


class Product(NamedTuple):
    """What `tiles.multiply` needs of a layer, and the plan that is to run `first`."""

    source: Source
    packed: View
    depth: Depth
    tile: Tile
    """Its rows and panels are left to choose."""
    first: Plan


def _parts(conv: Dense) -> int:
    """The groups of a grouped convolution."""
    return conv.image.shape[1] // conv.weight.shape[1]


def product_of(conv: Dense, target: Target, *, whole_registers: bool = False) -> Product:
    parts = _parts(conv)
    features, (channels, *taps) = conv.weight.shape[0] // parts, conv.weight.shape[1:]
    depth = channels * math.prod(taps)
    tile = schedules.vectors_of(features, channels, depth, conv.rounding, conv.real, target)
    is_dotted = tile.step == 2 and tile.lanes == target.lanes(conv.real)
    if whole_registers and not is_dotted:
        tile = Tile(0, (), target.lanes(conv.real))
    source = source_of(conv, bf16 if is_dotted else conv.real, target)
    depths = source.depths
    if depths.steps[-1] != 1:  # one channel, in a filter that is dilated or has one column
        depths = Walk((*depths.sizes, 1), (*depths.steps, 1))
    runs = Walk(depths.sizes[:-1], depths.steps[:-1]) if len(depths.sizes) > 1 else None
    shape = parts * ceil_div(features, tile.lanes), depth // tile.step + 1, tile.lanes * tile.step
    packed = View.dense("packed", source.array.dtype, shape)
    first = Plan([_packing(conv, packed, tile), *source.launches], [packed, *source.scratch])
    in_a_run = depths.sizes[-1] // tile.step
    if runs and (channels <= _STEM_CHANNELS or parts > 1) and in_a_run <= _MOST_UNROLLED_STEPS:
        tile = tile._replace(unrolled=int(in_a_run))
    return Product(source, packed, Depth(runs, in_a_run), tile, first)


def register_tiles(conv: Dense, target: Target, factors: View | None = None) -> Plan | Decline:
    if conv.role == "grad_input":
        if not conv.is_pointwise:
            return Decline("takes the input gradient only of a 1x1 layer")
        conv = _on_dy(conv)
    if not conv.features.size:
        return Plan([])
    it = product_of(conv, target)
    others = [_channels_last(each) for each in (conv.features, conv.operand) if each]
    (vectors, steps, _), rows = it.packed.shape, it.source.pixels.count
    count, depth, parts = _parts(conv), (steps - 1) * it.tile.step, None
    tile, has_sums = (
        schedules.shaped(it.tile, rows, vectors // count, target),
        bool(conv.after.reduction),
    )
    work = schedules.blocks_of(tile, rows, vectors, depth, it.packed.dtype.itemsize, has_sums)
    if count > 1:
        features, channels = conv.weight.shape[:2]
        parts = kernels.Parts(count, channels, features // count, vectors // count)
        panels = schedules.panel_counts(parts.vectors, tile.panels)
        work = work._replace(stretches=Stretches(lesser(work.stretches.number, count), panels))
    groups, gate = ceil_div(rows, work.rows_per_group), None
    if factors:
        pixels = math.prod(conv.features.shape[2:])
        block = round_up(ceil_div(pixels, ceil_div(pixels, work.rows_per_block)), tile.rows)
        work = work._replace(rows_per_block=block, rows_per_group=block)
        gate = kernels.Gate(factors, pixels, ceil_div(pixels, block))
        groups = conv.image.shape[0] * gate.groups_per_image
    after, last = stage_sums(conv, target, groups)
    bound = kernels.register_tiles(
        it.source.array,
        it.packed.pin(strides=[1]),
        _spanning(others[1]) if conv.operand else None,
        _spanning(others[0]),
        (it.source.pixels, *(Walk.merged(each.shape[:-1], each.strides[:-1]) for each in others)),
        it.depth,
        work,
        parts,
        gate,
        after,
        tile=tile,
    )
    launches = [*it.first.launches, Launch(bound, groups * work.stretches.number), *last.launches]
    return Plan(launches, [*it.first.scratch, *last.scratch])


def weight_tiles(conv: Dense, target: Target) -> Plan | Decline:
    if not conv.features.size:
        return Decline("takes no empty batch")
    dw, width, on_dy = conv.weight, target.lanes(conv.real), _on_dy(conv)
    pixels = conv.features.size // dw.shape[0]
    can_pair = conv.is_pointwise and min(dw.shape[:2]) >= width
    pairs = schedules.has_dot_products(conv.rounding, target) and can_pair and divides(2, pixels)
    # Vectors along the channels store dw in order. But with pairs, the other side is copied.
    costs = [(schedules.relative_cost(size, width), -size * pairs) for size in dw.shape[:2]]
    along = int(conv.is_pointwise and costs[1] <= costs[0])  # the axis of dw that has vectors
    dtype = bf16 if pairs else conv.real
    sources = [
        source_of(replace(on_dy, features=conv.features), dtype, target, "dy copy"),
        source_of(conv, dtype, target),
    ]
    sources = [sources[along], _paired(sources[1 - along]) if pairs else sources[1 - along]]
    rest = [*range(2, dw.ndim), 1 - along]
    elements = Walk.merged([dw.shape[axis] for axis in rest], [dw.strides[axis] for axis in rest])
    lanes = min(width, floor_power_of_two(dw.shape[along]))
    vectors = ceil_div(dw.shape[along], lanes)
    tile = schedules.shaped(Tile(0, (), lanes, 1 + pairs), elements.count, vectors, target)

    per_group, stretches = schedules.groups_of(tile, pixels, vectors, dw.size)
    groups = ceil_div(pixels, per_group)
    shape = groups, vectors, round_up(elements.count, tile.rows), lanes
    partials = View.dense("partials", conv.real, shape)
    panels = greater(1, sum(stretches.panel_counts) // stretches.number)
    passes = panels * ceil_div(elements.count, tile.rows)
    moves = sources[0].pixels.steps[-1] * tile.step, sources[1].pixels.steps[-1]
    work = weights.Work(per_group, stretches, tuple(ceil_div(move, passes) for move in moves))
    sides, pinned = [weights.Side(*it[:3]) for it in sources], partials.pin(strides=[2])
    products = weights.weight_tiles(*sides, pinned, work, tile=tile)
    per_task = ceil_div(_COPIED_IN_A_TASK, groups * dw.shape[along])
    line = dw.restride([dw.shape[along]], [dw.strides[along]])
    adding = weights.add_groups(pinned, line, elements, per_task, lanes=lanes)
    launches = [
        *(launch for it in sources for launch in it.launches),
        Launch(products, groups * stretches.number),
        Launch(adding, ceil_div(elements.count, per_task)),
    ]
    return Plan(launches, [partials, *(view for it in sources for view in it.scratch)])


def _paired(source: Source) -> Source:
    pairs, channels = source.pixels.count // 2, source.depths.count
    paired, per_task = (
        View.dense("paired", bf16, (pairs, 2 * channels)),
        ceil_div(_COPIED_IN_A_TASK, channels),
    )
    launch = Launch(
        copies.pair_pixels(source.array, source.pixels, paired, per_task), ceil_div(pairs, per_task)
    )
    walks = Walk((pairs,), (2 * channels,)), Walk((channels,), (2,))
    flat = paired.restride([paired.size], [1])
    return Source(flat, *walks, [*source.launches, launch], [*source.scratch, paired])


def _channels_last(array: View) -> View:
    return array.permute(0, *range(2, array.ndim), 1)


def _spanning(array: View) -> View:
    return array.restride(array.shape[-1:], array.strides[-1:])


def _needs_copy(conv: Dense, dtype: DType) -> bool:
    image, is_padded = conv.image, any(any(pads) for pads in conv.geometry[1])
    is_converted = not image.dtype is conv.rounding is dtype
    return is_padded or is_converted or not image.is_dense(1) or min(image.strides) < 0


def _packing(conv: Dense, packed: View, tile: Tile) -> Launch:
    weight = conv.weight
    matrix = weight.restride(weight.shape[1::-1], weight.strides[1::-1])
    taps = Walk.merged([1, *weight.shape[2:]], [0, *weight.strides[2:]])
    bound = copies.pack_features(
        matrix,
        conv.bias,
        packed,
        taps,
        _parts(conv),
        rounding=conv.rounding,
        lanes=tile.lanes,
        step=tile.step,
    )
    return Launch(bound, packed.shape[0])


def _padding(conv: Dense, dtype: DType, target: Target, name: str) -> tuple[Launch, View]:
    image, pads = _channels_last(conv.image), conv.geometry[1]
    sizes = [size + sum(pad) for size, pad in zip(image.shape[1:], pads, strict=False)]
    padded = View.dense(name, dtype, (image.shape[0], *sizes, image.shape[-1]))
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
    bound = copies.pad_pixels(source, dest, before, per_task, rounding=conv.rounding, lanes=lanes)
    return Launch(bound, ceil_div(lines, per_task)), padded

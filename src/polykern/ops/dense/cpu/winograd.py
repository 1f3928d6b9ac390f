"""3x3 filters at stride 1 by Winograd's F(2x2, 3x3): 16 products for four pixels, and not 36.

    patches of 4x4 pixels ──▶ 16 matrices ─┐
                                           ├─ 16 matrix products ──▶ 2x2 pixels of each patch
    filters of 3x3 taps ────▶ 16 matrices ─┘

It only adds and halves, so its error is near the direct sum's. But it subtracts, and so gives NaN
where that would give an infinity. Only frozen models use it, which transform their filters once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, typical
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense import op
from polykern.ops.dense.cpu import schedules
from polykern.ops.dense.cpu.tiles import Depth, Stretches, Tile, first_feature, multiply
from polykern.ops.stages.chaining import Takes, with_stages
from polykern.ops.stages.fusion import KernelStage, Writer, rounded
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Launch, Plan

_POINTS = 16
_BIASED_POINT = 5
"""The one that each of a patch's four results adds once."""
_MOST_BLOCK_PATCHES = 56
_ELEMENTS_IN_A_TASK = 1 << 13
_LEAST_PATCHES, _CACHED_WEIGHTS = 12, 2 << 20

Square = Sequence[Sequence[kl.Value]]


def _on_both_axes(transform: Callable[..., Sequence[kl.Value]], square: Square) -> list[kl.Value]:
    across = [transform(*row) for row in square]
    down = [transform(*column) for column in zip(*across, strict=True)]
    return [value for row in zip(*down, strict=True) for value in row]


def _of_taps(a: kl.Value, b: kl.Value, c: kl.Value) -> Sequence[kl.Value]:
    return a, (a + b + c) * 0.5, (a - b + c) * 0.5, c


def _of_pixels(a: kl.Value, b: kl.Value, c: kl.Value, d: kl.Value) -> Sequence[kl.Value]:
    return a - c, b + c, c - b, b - d


def _of_products(a: kl.Value, b: kl.Value, c: kl.Value, d: kl.Value) -> Sequence[kl.Value]:
    return a + b + c, b - c - d


@kl.kernel
def winograd_filters(
    weight: kl.In, bias: kl.In | None, packed: kl.Out, *, rounding: kl.DType, lanes: int
) -> None:
    """From (3, 3, channels, features) to (vectors, points, channels and then a bias, lanes)."""
    own, channels = packed[kl.task_id()], weight.shape[2]
    first = first_feature(kl.task_id(), lanes, weight.shape[3])
    for channel in kl.loop(channels):
        taps = [
            [weight.load(i, j, channel, first, lanes=lanes) for j in range(3)] for i in range(3)
        ]
        wide = [[tap.to(rounding).to(kl.f64) for tap in row] for row in taps]
        for point, value in enumerate(_on_both_axes(_of_taps, wide)):
            own.store(point, channel, 0, value.to(packed.dtype))
    for point in range(_POINTS):
        own.store(point, channels, 0, kl.zeros(packed.dtype, lanes))
    if bias is not None:
        own.store(_BIASED_POINT, channels, 0, rounded(bias.load(first, lanes=lanes), rounding))


@kl.kernel
def winograd_patches(
    image: kl.In,
    patches: kl.Out,
    grid: Sequence[kl.Value],
    before: Sequence[kl.Value],
    per_task: kl.Value,
    *,
    rounding: kl.DType,
    lanes: int,
) -> None:
    """From (batch, rows, columns, channels) to (points, patches, channels)."""
    first, (_, height, width, channels) = kl.task_id() * per_task, image.shape
    for patch in kl.loop(first, kl.minimum(first + per_task, patches.shape[1])):
        number, row, column = kl.unravel(patch, None, *grid)
        top, left = 2 * row - before[0], 2 * column - before[1]
        corner = image[number].at(top, left)
        for start in kl.loop(0, channels, lanes):
            at = kl.minimum(start, channels - lanes)

            def pixel(i: int, j: int) -> kl.Value:
                inside = kl.within(top + i, height) & kl.within(left + j, width)  # noqa: B023
                return rounded(corner.load(i, j, at, lanes=lanes, mask=inside), rounding)  # noqa: B023

            square = [[pixel(i, j) for j in range(4)] for i in range(4)]
            for point, value in enumerate(_on_both_axes(_of_pixels, square)):
                patches.store(point, patch, at, value)


class Work(NamedTuple):
    """A task has a block of patches and one panel."""

    grid: tuple[Any, ...]
    """The rows and columns of an image's patches."""
    patches_per_block: Any
    stretches: Stretches


@kl.kernel
def winograd_products(
    patches: kl.In,
    packed: kl.In,
    operand: kl.In | None,
    dest: kl.Out,
    work: Work,
    after: KernelStage,
    *,
    tile: Tile,
) -> None:
    """`dest` and `operand` are (batch, rows, columns, features). There is a tile of patches."""
    (_, count, channels), lanes = patches.shape, tile.lanes
    block, stretch = kl.divmod(kl.task_id(), work.stretches.number)
    top = block * work.patches_per_block
    bottom = kl.minimum(top + work.patches_per_block, count)
    # The last tile steps back, perhaps out of the block. An odd length spreads the cache sets.
    length = (_MOST_BLOCK_PATCHES + 2 * tile.rows) | 1
    held = kl.local(patches.dtype, _POINTS, length, max(tile.panels), lanes).at(0, tile.rows - top)
    low, high = kl.var(0 * top), kl.var(0 * top)
    for vector, width in work.stretches.panels(stretch, tile):
        for point in kl.loop(_POINTS):
            panel = [packed[vector + at, point] for at in range(width)]
            for start in kl.loop(top, bottom, tile.rows):
                first = kl.minimum(start, count - tile.rows)
                rows = [patches[point, first + row] for row in range(tile.rows)]
                turn = kl.minimum(kl.divmod(start - top, tile.rows)[0], width - 1)
                next_weights, next_rows = (
                    packed[vector + turn, point + 1],
                    patches[point + 1, first],
                )

                def fetch(step: kl.Value) -> None:
                    next_weights.prefetch(step, 0)  # noqa: B023
                    next_rows.prefetch(step * tile.rows)  # noqa: B023

                for row, own in enumerate(
                    multiply(rows, panel, Depth(None, channels), tile, fetch)
                ):
                    for at, total in enumerate(own):
                        held.store(point, first + row, at, 0, total)
        low.set(vector)
        high.set(vector + width)

    for patch in kl.loop(top, bottom):
        number, down, across = kl.unravel(patch, None, *work.grid)
        for vector in kl.loop(low.get(), high.get()):
            feature, sums = (
                first_feature(vector, lanes, dest.shape[3]),
                held.at(0, patch, -low.get()),
            )
            writer = Writer(after, feature, lanes)
            products = [sums.load(point, 0, vector, 0, lanes=lanes) for point in range(_POINTS)]
            totals = _on_both_axes(_of_products, [products[at : at + 4] for at in (0, 4, 8, 12)])
            for (i, j), total in zip(itertools.product((0, 1), (0, 1)), totals, strict=True):
                place = number, 2 * down + i, 2 * across + j, feature
                with kl.when((place[1] < dest.shape[1]) & (place[2] < dest.shape[2])):
                    other = operand.load(*place, lanes=lanes) if operand else None
                    dest.store(*place, writer(total, other).to(dest.dtype))


def _grid(conv: op.Dense) -> tuple[int, ...]:
    return tuple(ceil_div(size, 2) for size in conv.features.shape[2:])


def suits(conv: op.Dense, target: Target) -> bool:
    """With few channels the transforms cost what it saves, and with few patches the weights do."""
    strides, _, dilations = conv.geometry
    if conv.weight.shape[2:] != (3, 3) or {*strides, *dilations} != {1}:
        return False
    if conv.real is not kl.f32 or schedules.has_dot_products(conv.rounding, target):
        return False
    batch, features, height, width = conv.features.typical.shape
    down, across = map(typical, _grid(conv))
    products = _POINTS * down * across * (1 + 12 / conv.weight.shape[1] + 12 / features)
    return (
        min(conv.weight.shape[:2]) >= 16
        and batch * down * across >= _LEAST_PATCHES * (1 + (conv.weight.nbytes > _CACHED_WEIGHTS))
        and 9 * height * width >= 1.1 * products
    )


def patches_and_products(conv: op.Dense, target: Target) -> Plan:
    (features, channels), lanes, grid = conv.weight.shape[:2], target.lanes(kl.f32), _grid(conv)
    count, vectors = conv.features.shape[0] * grid[0] * grid[1], ceil_div(features, lanes)
    packed = View.dense("packed", kl.f32, (vectors, _POINTS, channels + 1, lanes))
    # A further cache line keeps a patch's points out of each other's cache sets.
    memory = View.dense("patches", kl.f32, (_POINTS, count * channels + 16))
    patches = memory.restride((_POINTS, count, channels), (memory.strides[0], channels, 1))
    image, dest, operand = (
        it and it.permute(0, 2, 3, 1) for it in (conv.image, conv.features, conv.operand)
    )
    options = {"rounding": conv.rounding, "lanes": lanes}
    filters = winograd_filters(conv.weight.permute(2, 3, 1, 0), conv.bias, packed, **options)
    before, per_task = (
        tuple(pad[0] for pad in conv.geometry[1]),
        ceil_div(_ELEMENTS_IN_A_TASK, 4 * channels),
    )
    transform = winograd_patches(image, patches, grid, before, per_task, **options)

    tile = schedules.shaped(Tile(0, (), lanes), count, vectors, target)
    tile = tile._replace(rows=min(tile.rows, count))
    counts = schedules.even_counts(vectors, tile)
    per_block = (
        ceil_div(ceil_div(count, ceil_div(count, _MOST_BLOCK_PATCHES)), tile.rows) * tile.rows
    )
    work = Work(grid, per_block, Stretches(sum(counts), counts))
    products = winograd_products(
        patches, packed.pin(strides=[2]), operand, dest, work, conv.after, tile=tile
    )
    launches = [
        Launch(filters, vectors),
        Launch(transform, ceil_div(count, per_task)),
        Launch(products, ceil_div(count, per_block) * sum(counts)),
    ]
    return Plan(launches, [packed, memory])


def _declare(x: View, weight: View, bias: View | None, *operands: Any, **options: Any) -> op.Dense:
    """As `dense_conv`, for a layer that it `suits`."""
    conv: op.Dense = op.forward.declare(x, weight, bias, *operands, **options)
    return conv


forward = Operator(_declare, name="dense_conv_winograd", listed=False)
forward.planner("simd")(
    with_stages(patches_and_products, Takes.AFTER | Takes.OPERAND, forward.name, general=False)
)

"""Choosing tiles for the products, and which stages they take themselves."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from polykern.core.dtypes import DType, f32
from polykern.core.integers import ceil_div, clamp, size_class
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.dense.gpu import operands, products, weights
from polykern.ops.dense.gpu.operands import LANES, Staged, Window
from polykern.ops.dense.gpu.products import STEP
from polykern.ops.scratch import Scratch
from polykern.ops.stages.finishing import Finish, finishing_launch, partial_arrays, plain_sums
from polykern.ops.stages.passes import Application, Pass, Shape, kept_shape
from polykern.ops.stages.plans import pass_launches, passes_of
from polykern.ops.stages.stage import Total
from polykern.ops.stages.totals import slot_dtypes
from polykern.runtime.plans import Decline, Launch, Plan

# Chosen with `polykern bench models` on an H100.
_MOST_ACROSS = 8
_MOST_STRIPS = 4
_SPARE_REGISTERS = 48
_PREFETCH = 2
_WIDE_LANES = 4
_WEIGHT_UNROLL = 2
_ROWS = 0
_MOST_WEIGHT_BYTES = 192 << 10


class Source(NamedTuple):
    """An array of (batch, channels, *size) as a product reads it."""

    array: View
    stage: Application | None = None
    window: Window | None = None

    @property
    def channels(self) -> int:
        return math.prod(self.window.shape) if self.window else self.array.shape[1]


class Passes:
    """Collects the launches of one call."""

    def __init__(self, dtype: DType, target: Target) -> None:
        self.dtype, self.target = dtype, target
        self.launches: list[Launch] = []
        self.scratch = Scratch()

    def plan(self) -> Plan:
        return Plan(self.launches, [whole] if (whole := self.scratch.whole()).size else [])

    def _new(self, dtype: DType, shape: Shape) -> View:
        dense = View.dense("", dtype, shape, (0, *range(2, len(shape)), 1))
        return self.scratch.take(dtype, dense.size).restride(shape, dense.strides)

    def _pass_of(self, source: Source) -> Pass:
        array = source.array
        if source.stage is None:
            return Pass(Formula.identity(array.dtype), (array,), (), array.shape)
        return replace(passes_of(source.stage, self.scratch)[0], stored=())

    def stored(self, source: Source) -> Source:
        """With its stage run beforehand, and its channels adjacent."""
        if source.stage is None and (source.window or operands.suits(self._pass_of(source))):
            return source
        copy = self._new(self.dtype, source.array.shape)
        work = replace(self._pass_of(source), stored=(copy,))
        self.launches += pass_launches(work, self.target, self.scratch)
        return Source(copy, None, source.window)

    def _readable(self, source: Source) -> tuple[Source, Pass]:
        if source.window or not operands.suits(self._pass_of(source)):
            source = self.stored(source)
        return source, self._pass_of(source)

    def _staged(self, source: Source, work: Pass, apart: bool, size: Shape) -> Staged:
        if source.window:
            return operands.patches(source.array, source.window, size)
        return operands.staged(work, apart)

    def product(
        self, x: Source, weight: View, bias: View | None, y: View, after: Application | None
    ) -> Decline | None:
        """Store y, or the results of `after`. The weight is (y's channels, x's channels, *taps)."""
        target, (images, features, *size) = self.target, y.shape
        plain = Pass(Formula.identity(f32), (y,), (y,), y.shape)
        last, *rest = passes_of(after, self.scratch) if after else [plain]
        pixel_axes = tuple(range(2, y.ndim))
        sums_suit = not last.reduction or last.axes in (pixel_axes, (0, *pixel_axes))
        if not (sums_suit and operands.suits(replace(last, operands=(None, *last.operands[1:])))):
            unrounded = self._new(f32, y.shape)
            declined = self.product(x, weight, bias, unrounded, None)
            for work in (replace(last, operands=(unrounded, *last.operands[1:])), *rest):
                self.launches += pass_launches(work, target, self.scratch)
            return declined
        last = replace(last, operands=(None, *last.operands[1:]))
        totals = last.reduction.totals if last.reduction else ()
        strips, most_across, steps = _columns(x, features, target)
        if not strips:
            return Decline("the weight's columns do not fit in shared memory")
        if most_across > 1 or ceil_div(features, strips * STEP) > 2:  # many warps would run it
            x = self.stored(x)
        x, first = self._readable(x)
        groups = images if last.reduction and 0 not in last.axes else 1
        apart = groups > 1 or operands.needs_images(last)
        apart = apart or (not x.window and operands.needs_images(first))
        left, right = self._staged(x, first, apart, tuple(size)), operands.staged(last, apart, True)

        pixels = math.prod(size) * (1 if apart else images)
        tile = products.Tile(self.dtype, _ROWS or 32, strips, 1, steps, groups > 1, _PREFETCH)
        is_small = size_class(y.size // features) * most_across < 32 * 16 * target.processors
        if not _ROWS and (is_small or _product_registers(tile, left, right, totals) > 168):
            tile = tile._replace(rows=16)
        warps = _warps(_product_registers(tile, left, right, totals), target)
        across, down = _arranged(ceil_div(features, strips * STEP), most_across, warps)
        tile, rows, threads = tile._replace(across=across), tile.rows, WARP * across * down
        tiles, column_blocks = ceil_div(pixels, rows), ceil_div(features, tile.columns)
        room = max(target.processors // column_blocks, 1)
        run = ceil_div(tiles, _runs(size_class(images), size_class(tiles), room * down))
        run = run if groups > 1 else 1
        per_image = ceil_div(tiles, run)
        runs = per_image * (images if apart else 1)
        blocks = min(room, runs)
        chunks = per_image if groups > 1 else blocks
        partials = partial_arrays(self.scratch, totals, chunks, groups * features)
        matrix = weight if x.window else weight.restride(weight.shape[:2], weight.strides[:2])
        kernel = products.dense_product_simt(
            left,
            matrix.aligned(LANES),
            bias and bias.aligned(LANES),
            right,
            tuple(operands.as_rows(view, y.shape, apart) for view in last.stored),
            partials,
            x.channels,
            products.Grid(pixels, run, per_image, runs, blocks, column_blocks),
            tile=tile,
            totals=totals,
        )
        self.launches.append(Launch(kernel, blocks * column_blocks, threads))
        if last.reduction:
            kept, count = kept_shape(y.shape, last.axes), y.size // (groups * features)
            arrays = last.operands, last.finished, kept, range(y.ndim), count
            finish = Finish.of(last.reduction, *arrays)
            self.launches.append(finishing_launch(last.reduction, partials, finish, target))
        for work in rest:
            self.launches += pass_launches(work, target, self.scratch)
        return None

    def weight_gradient(self, dy: Source, x: Source, dw: View) -> None:
        target, (images, _, *size) = self.target, dy.array.shape
        x_is_wide = x.channels > dy.channels and not x.window
        wide, thin = (x, dy) if x_is_wide else (dy, x)
        wide_side, thin_side = weights.Side(1, _WIDE_LANES), _thin_side(thin.channels)
        strips = ceil_div(wide.channels, wide_side.channels)
        if strips > 1:  # each of them would run the stage
            thin = self.stored(thin)
        (wide, first), (thin, second) = self._readable(wide), self._readable(thin)
        apart = operands.needs_images(first) or (not thin.window and operands.needs_images(second))
        left = self._staged(wide, first, apart, tuple(size))
        right = self._staged(thin, second, apart, tuple(size))

        unroll = _WEIGHT_UNROLL if thin_side.channels <= 32 and not thin.window else 1
        registers = _SPARE_REGISTERS + thin_side.channels * wide_side.lanes // 4
        for staged, side in ((left, wide_side), (right, thin_side)):
            registers += _held(staged, side.lanes, 2 * 4 * unroll) * side.vectors
        most = target.local_bytes // (4 * wide_side.channels * thin_side.channels)
        across, down = _arranged(strips, min(most, _MOST_ACROSS), _warps(registers, target))
        tile = weights.Tile(self.dtype, wide_side, thin_side, across, unroll, _PREFETCH)
        threads = WARP * across * down
        pixels = math.prod(size) * (1 if apart else images)
        per_image = ceil_div(pixels, weights.PIXELS * unroll)
        turns = per_image * (images if apart else 1)
        blocks = ceil_div(thin.channels, thin_side.channels), ceil_div(strips, across)
        room = target.processors // math.prod(blocks)
        chunks = clamp(room, 1, ceil_div(turns, 2 * down))
        partials = self.scratch.take(f32, chunks, thin.channels, wide.channels)
        grid = weights.Grid(pixels, per_image, turns, chunks, *blocks)
        kernel = weights.dense_weights_simt(left, right, partials.aligned(LANES), grid, tile=tile)
        self.launches.append(Launch(kernel, chunks * math.prod(blocks), threads))

        inner = [axis + 1 for axis in x.window.order] if x.window else [*range(1, dw.ndim)]
        reduction = plain_sums(f32, 1)
        finish = Finish.of(
            reduction, (), [dw], dw.shape, [0, *inner] if x_is_wide else [*inner, 0], 0
        )
        flat = partials.restride((chunks, dw.size), (dw.size, 1))
        self.launches.append(finishing_launch(reduction, [flat], finish, target))


def _columns(x: Source, features: int, target: Target) -> tuple[int, int, int]:
    """The strips of a warp, the warps side by side, and the steps that there is room for."""
    steps, needed = ceil_div(x.channels, STEP), ceil_div(features, STEP)
    steps = steps if steps > 16 else size_class(steps)
    room = min(_MOST_WEIGHT_BYTES, max(target.local_bytes, target.most_local_bytes) * 7 // 8)
    most = room // (2 * STEP * STEP * steps)
    if not most:
        return 0, 0, 0
    if x.channels > features or x.window:  # the larger array should be read once
        return ceil_div(needed, ceil_div(needed, min(most, _MOST_STRIPS))), 1, steps
    return 1, min(most, needed, _MOST_ACROSS), steps


def _warps(registers: int, target: Target) -> int:
    """One block fills an SM, so that it loads the weight, and merges its sums, only once."""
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
    program = staged.program
    arrays = [staged.operands[at] for at in program.streamed if staged.operands[at] is not None]
    loaded = sum(ceil_div(lanes * view.dtype.itemsize, 4) for view in arrays)
    return len(program.prepare.results) * lanes + loaded * rows


def _product_registers(
    tile: products.Tile, x: Staged, after: Staged, totals: tuple[Total, ...]
) -> int:
    rows, slots = tile.rows // 8, len(slot_dtypes(totals))
    sums = tile.strips * tile.rows + slots * (LANES if tile.strips == 1 else tile.strips)
    phases = _held(x, LANES, 2 * rows), slots * LANES * (tile.strips > 1)
    return min(255, _SPARE_REGISTERS + sums + max(phases) + _held(after, LANES, 2 * rows))


def _thin_side(channels: int) -> weights.Side:
    """At most 128 channels, with few idle lanes and few loads."""
    share = ceil_div(channels, ceil_div(channels, 128))
    sides = [weights.Side(ceil_div(share, 8 * lanes), lanes) for lanes in (8, 4, 2)]
    return min(sides, key=lambda side: side.vectors * (side.lanes + 1))

"""The launches of one call: its products, and whatever stages they do not take themselves."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from polykern.core.dtypes import DType, f32
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Builder, Formula
from polykern.ops.dense.gpu import (
    operands,
    products,
    stems,
    tiling,
    warpgroup_tiling,
    warpgroups,
    weights,
)
from polykern.ops.dense.gpu.operands import LANES, Staged, Window
from polykern.ops.scratch import Scratch
from polykern.ops.stages.finishing import Finish, finishing_launch, partial_arrays, plain_sums
from polykern.ops.stages.passes import Application, Pass, Shape, kept_shape
from polykern.ops.stages.plans import pass_launches, passes_of
from polykern.runtime.plans import Decline, Launch, Plan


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
        self._run(work)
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
        self,
        x: Source,
        weight: View,
        bias: View | None,
        y: View,
        after: Application | None,
        gradient: tuple[Source, View] | None = None,
    ) -> Decline | None:
        """Store y, or the results of `after`. The weight is (y's channels, x's channels, *taps).

        Backward, x is dy. `gradient` then has the layer's input, and dw to store as well.
        """
        target, (images, features, *size) = self.target, y.shape
        plain = Pass(Formula.identity(f32), (y,), (y,), y.shape)
        last, *rest = passes_of(after, self.scratch) if after else [plain]
        last, pixel_axes = _attached_to(None, last), tuple(range(2, y.ndim))
        sums_suit = not last.reduction or last.axes in (pixel_axes, (0, *pixel_axes))
        if not (sums_suit and operands.suits(last)):
            unrounded = self._new(f32, y.shape)
            declined = self.product(x, weight, bias, unrounded, None, gradient)
            self._run(_attached_to(unrounded, last), *rest)
            return declined
        takes_weights = gradient is not None and tiling.sums_weights(x.channels, features)
        is_grouped = not (x.window or takes_weights) and warpgroup_tiling.suits(
            x.channels, features, bool(last.reduction), target
        )
        if (warpgroup_tiling if is_grouped else tiling).repeats_x(x.channels, features):
            x = self.stored(x)
        x, first = self._readable(x)
        if gradient and takes_weights:
            last = _with_factor(last, self._readable(gradient[0])[1])
        elif gradient:
            if declined := self.weight_gradient(x, *gradient):
                return declined
            gradient = None
        by_image = bool(last.reduction and 0 not in last.axes and images > 1)
        apart = by_image or operands.needs_images(last)
        apart = apart or (not x.window and operands.needs_images(first))
        totals = last.reduction.totals if last.reduction else ()
        stem = None
        if x.window and not by_image:
            staged = operands.staged(last, True, True)
            stem = stems.tiled(x.window, y.shape, self.dtype, staged, totals, target)
        apart = apart or bool(stem)
        left, right = self._staged(x, first, apart, tuple(size)), operands.staged(last, apart, True)
        work = tiling.Work(images if apart else None, y.size // features, x.channels, features)
        layer = work, self.dtype, left, right, totals, by_image
        grouped = warpgroup_tiling.for_product(*layer, target) if is_grouped else None
        chosen = stem or grouped or tiling.for_product(*layer, takes_weights, target)
        if isinstance(chosen, Decline):
            return chosen
        tile, grid, threads = chosen

        chunks, groups = (grid.runs_per_image, images) if by_image else (grid.row_blocks, 1)
        partials = partial_arrays(self.scratch, totals, chunks, groups * features)
        weight_sums = gradient and self.scratch.take(f32, grid.row_blocks, x.channels, features)
        matrix = weight if x.window else weight.restride(weight.shape[:2], weight.strides[:2])
        stored = tuple(operands.as_rows(view, y.shape, apart) for view in last.stored)
        ending = bias and bias.aligned(LANES), right, stored, partials
        if isinstance(tile, stems.Tile):
            image = left._replace(operands=(x.array.pin(strides=[1] * (x.array.strides[1] == 1)),))
            kernel = stems.dense_stem_simt(image, matrix, *ending, grid, tile=tile, totals=totals)
        elif isinstance(tile, warpgroups.Tile):
            sizes = {"depth": x.channels, "features": features}
            kernel = warpgroups.dense_warpgroups_simt(
                left, warpgroups.Weight.of(matrix), *ending, grid, **sizes, tile=tile, totals=totals
            )
        else:
            sums = weight_sums and weight_sums.aligned(LANES), x.channels, grid
            kernel = products.dense_product_simt(
                left, matrix.aligned(LANES), *ending, *sums, tile=tile, totals=totals
            )
        self.launches.append(Launch(kernel, grid.row_blocks * grid.column_blocks, threads))
        if gradient and weight_sums:
            self._finish_weights(weight_sums, gradient[1], list(range(y.ndim)))
        if last.reduction:
            kept, count = kept_shape(y.shape, last.axes), y.size // (groups * features)
            arrays = last.operands, last.finished, kept, range(y.ndim), count
            finish = Finish.of(last.reduction, *arrays)
            self.launches.append(finishing_launch(last.reduction, partials, finish, target))
        self._run(*rest)
        return None

    def weight_gradient(self, dy: Source, x: Source, dw: View) -> Decline | None:
        images, features, *size = dy.array.shape
        x_is_wide = x.channels > features and not x.window
        wide, thin = (x, dy) if x_is_wide else (dy, x)
        if wide.channels > tiling.WIDE.channels:  # several warps would run the stage
            thin = self.stored(thin)
        (wide, first), (thin, second) = self._readable(wide), self._readable(thin)
        apart = operands.needs_images(first) or (not thin.window and operands.needs_images(second))
        left = self._staged(wide, first, apart, tuple(size))
        right = self._staged(thin, second, apart, tuple(size))
        pixels = dy.array.size // features
        work = tiling.Work(images if apart else None, pixels, wide.channels, thin.channels)
        chosen = tiling.for_weights(work, self.dtype, left, right, self.target)
        if isinstance(chosen, Decline):
            return chosen
        tile, grid, threads = chosen
        partials = self.scratch.take(f32, grid.chunks, thin.channels, wide.channels)
        kernel = weights.dense_weights_simt(left, right, partials.aligned(LANES), grid, tile=tile)
        self.launches.append(Launch(kernel, math.prod(grid[3:]), threads))
        inner = [axis + 1 for axis in x.window.order] if x.window else [*range(1, dw.ndim)]
        self._finish_weights(partials, dw, [0, *inner] if x_is_wide else [*inner, 0])
        return None

    def _finish_weights(self, partials: View, dw: View, order: list[int]) -> None:
        reduction = plain_sums(f32, 1)
        finish = Finish.of(reduction, (), [dw], dw.shape, order, 0)
        flat = partials.restride((partials.shape[0], dw.size), (dw.size, 1))
        self.launches.append(finishing_launch(reduction, [flat], finish, self.target))

    def _run(self, *passes: Pass) -> None:
        for work in passes:
            self.launches += pass_launches(work, self.target, self.scratch)


def _attached_to(value: View | None, work: Pass) -> Pass:
    return replace(work, operands=(value, *work.operands[1:]))


def _with_factor(work: Pass, factor: Pass) -> Pass:
    """With the factor's result as one more. What both read or compute is read or computed once."""
    merged: list[Any] = list(work.operands)
    for at in factor.body.inputs:
        merged += [factor.operands[at]] * (factor.operands[at] not in merged)
    moves = tuple((at, merged.index(factor.operands[at])) for at in factor.body.inputs)
    approximate = work.approximate or (factor.approximate and len(work.body.steps) == 1)
    body = _joined(work.body, factor.body, moves)
    return replace(work, body=body, operands=tuple(merged), approximate=approximate)


@functools.lru_cache(maxsize=1024)
def _joined(first: Formula, second: Formula, moves: tuple[tuple[int, int], ...]) -> Formula:
    builder, results = Builder(), list[int]()
    for formula in (first, second.reading(dict(moves))):
        places: list[int] = []
        for step in formula.steps:
            read = tuple(places[at] for at in step.operands)
            places.append(builder.add(step._replace(operands=read)))
        results += [places[at] for at in formula.results]
    return builder.formula(results)

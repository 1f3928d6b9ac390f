"""Small layers with one pixel an image, such as a gate's, in one launch forward and one backward.

Their time is nearly all latency. So a block takes a small tile of results, and loads as much of the
sum's depth at once as shared memory holds. Its threads divide that depth, with plain multiply-adds.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.lang.kernels import CompileTime
from polykern.ops.dense.op import Dense, Geometry, Gradients, is_pointwise
from polykern.ops.scratch import Scratch
from polykern.ops.stages.fusion import load_parameter, rounded
from polykern.ops.stages.passes import Application, only_read
from polykern.ops.stages.plans import stage_launches
from polykern.runtime.plans import Decline, Launch, Plan

_THREADS = 256
_OWN = 4
"""A thread sums a square of results with this side."""
_TILE_BYTES = 16 << 10
# Beyond these, cuBLAS saves the GPU more time than its further launches cost the host.
_MOST_ROWS, _MOST_WEIGHTS, _MOST_PRODUCTS = 1024, 1 << 18, 1 << 25
_TILES_THAT_FILL_A_GPU = 100


@dataclass(frozen=True)
class Form(CompileTime):
    """What is compiled into the kernel for one matrix."""

    formula: Formula
    along_rows: bool
    """Whether its rows lie together in memory, and so go to neighbouring threads."""


class Matrix(NamedTuple):
    """A stage whose arrays all have the same two axes. Input 0 is a factor, or else the totals."""

    form: Form
    operands: tuple[Any, ...]
    outputs: tuple[Any, ...] = ()

    def evaluate(
        self, row: kl.Value, column: kl.Value, mask: kl.Value, total: kl.Value | None = None
    ) -> list[kl.Value]:
        inputs = {
            at: x.load(row, column, mask=mask) if isinstance(x, kl.Array) else x
            for at, x in enumerate(self.operands)
            if x is not None
        }
        return self.form.formula.evaluate(inputs if total is None else inputs | {0: total})

    def places(self, rows: int, columns: int) -> Iterator[tuple[kl.Value, kl.Value, kl.Condition]]:
        """This thread's elements of a tile, and whether it has each."""
        inner, outer = (columns, rows) if self.form.along_rows else (rows, columns)
        width = min(inner, _THREADS)
        own_outer, own_inner = kl.divmod(kl.thread_id(), width)
        turns = range(0, outer, _THREADS // width), range(0, inner, width)
        for down, across in itertools.product(*turns):
            place = own_outer + down, own_inner + across
            exists = rows * columns >= _THREADS or place[0] < outer
            yield (*place, exists) if self.form.along_rows else (place[1], place[0], exists)


@dataclass(frozen=True)
class Tile(CompileTime):
    side: int
    depth: int
    rounding: kl.DType


class Product(NamedTuple):
    """results = left @ right.T + bias."""

    tile: Tile
    left: Matrix
    right: Matrix
    results: Matrix
    bias: Any
    row_sums: Any
    """If not None, it takes the sums of `left`, as the product with a further row of ones."""
    shape: tuple[Any, Any, Any]
    """The rows of `left` and of `right`, and their depth."""
    first_block: Any

    @property
    def blocks(self) -> tuple[Any, Any]:
        """Down and across."""
        rows, columns, _ = self.shape
        columns += self.row_sums is not None
        return ceil_div(rows, self.tile.side), ceil_div(columns, self.tile.side)


@kl.kernel
def dense_small(products: Sequence[Product]) -> None:
    room = max(2 * each.tile.depth * (each.tile.side + _OWN) for each in products)
    real = kl.compute_dtype(products[0].tile.rounding)
    shared = kl.local(real, max(room, _THREADS * _OWN * _OWN), aligned=_OWN)
    for product in products:
        (down, across), number = product.blocks, kl.task_id() - product.first_block
        with kl.when(kl.within(number, down * across)):
            top, left = (at * product.tile.side for at in kl.divmod(number, across))
            _store(product, top, left, _multiply(product, top, left, shared))


def _multiply(product: Product, top: kl.Value, left: kl.Value, shared: kl.Array) -> kl.Array:
    """Gives (teams, side, side) in shared memory: each team's share of a tile's totals."""
    tile, side, depth = product.tile, product.tile.side, product.shape[2]
    pitch, teams = side + _OWN, _THREADS // (side // _OWN) ** 2
    factors = shared.restride((2, tile.depth, side), (tile.depth * pitch, pitch, 1), _OWN)
    team, row, column = kl.unravel(kl.thread_id(), teams, side // _OWN, side // _OWN)
    sums = [kl.var(kl.zeros(shared.dtype, _OWN)) for _ in range(_OWN)]
    for start in kl.loop(0, depth, tile.depth):
        loaded = [*_load(product, 0, top, start), *_load(product, 1, left, start)]
        for place, value in loaded:
            factors.store(*place, value)
        kl.barrier()
        for at in kl.loop(team, kl.minimum(depth - start, tile.depth), teams):
            down = factors.load(0, at, row * _OWN, lanes=_OWN)
            across = factors.load(1, at, column * _OWN, lanes=_OWN)
            for lane, total in enumerate(sums):
                total.set(kl.fma(down[lane], across, total.get()))
        kl.barrier()
    shares = shared.restride((teams, side, side), (side * side, side, 1), _OWN)
    for lane, total in enumerate(sums):
        shares.store(team, row * _OWN + lane, column * _OWN, total.get())
    kl.barrier()
    return shares


def _load(product: Product, which: int, first: kl.Value, start: kl.Value) -> Iterator[Any]:
    """This thread's part of one factor's tile, with the place of each value in shared memory."""
    matrix, tile = (product.left, product.right)[which], product.tile
    rows, depth = product.shape[which], product.shape[2]
    for row, at, _ in matrix.places(tile.side, tile.depth):
        inside = (first + row < rows) & (start + at < depth)
        (value,) = matrix.evaluate(first + row, start + at, inside)
        outside = int(which == 1 and product.row_sums is not None)
        yield (which, at, row), kl.where(inside, rounded(value, tile.rounding), outside)


def _store(product: Product, top: kl.Value, left: kl.Value, shares: kl.Array) -> None:
    (teams, side, _), results, (rows, columns, _) = shares.shape, product.results, product.shape
    found = []
    for down, across, exists in results.places(side, side):
        row, column = top + down, left + across
        inside = (row < rows) & (column < columns) & exists
        terms = [shares.load(team, down, across, mask=exists) for team in range(teams)]
        bias = load_parameter(product.bias, product.tile.rounding, column, mask=inside)
        total = kl.sum(kl.vector(terms)) + bias
        found.append((row, column, inside, results.evaluate(row, column, inside, total)))
        if (sums := product.row_sums) is not None:
            sums.store(row, total.to(sums.dtype), mask=(row < rows) & (column == columns) & exists)
    for row, column, inside, values in found:
        for output, value in zip(results.outputs, values, strict=True):
            output.store(row, column, value.to(output.dtype), mask=inside)


def is_small(x: View, weight: View, geometry: Geometry, target: Target) -> bool:
    rows, is_flat = x.shape[0], x.ndim > 1 and all(size == 1 for size in x.shape[2:])
    if target.model != "simt" or target.threads < _THREADS or not is_pointwise(weight, geometry):
        return False
    fits = weight.size <= _MOST_WEIGHTS and rows * weight.size <= _MOST_PRODUCTS
    return is_flat and 0 < rows <= _MOST_ROWS and fits


def small_forward(conv: Dense, target: Target) -> Plan | Decline:
    if not is_small(conv.image, conv.weight, conv.geometry, target):
        return _TOO_LARGE
    launch, (before, after) = _Launch(conv.rounding, target), conv.stages
    launch.add(_factor(conv.image, before), _factor(conv.weight), conv.features, after, conv.bias)
    return launch.plan()


def small_backward(call: Gradients, target: Target) -> Plan | Decline:
    conv = call.for_input or call.for_weight
    if conv is None or not is_small(conv.image, conv.weight, conv.geometry, target):
        return _TOO_LARGE
    launch = _Launch(conv.rounding, target)
    if for_input := call.for_input:
        factors = _factor(conv.features, call.for_dy), _factor(for_input.weight, turned=True)
        launch.add(*factors, for_input.image, for_input.stages[1])
    if for_weight := call.for_weight:
        dy = _factor(conv.features, call.for_dy, turned=True)
        x = _factor(for_weight.image, for_weight.stages[0], turned=True)
        launch.add(dy, x, for_weight.weight, row_sums=call.outputs[1])
    return launch.plan()


_TOO_LARGE = Decline("takes small pointwise layers with one pixel an image")


class _Launch:
    """Collects the products of one kernel, and the stages that must follow it."""

    def __init__(self, rounding: kl.DType, target: Target) -> None:
        self._rounding, self._target, self._scratch = rounding, target, Scratch()
        self._products: list[Product] = []
        self._later: list[Launch] = []
        self._blocks = 0

    def add(
        self,
        left: tuple[Matrix, View],
        right: tuple[Matrix, View],
        dest: View,
        after: Application | None = None,
        bias: View | None = None,
        row_sums: View | None = None,
    ) -> None:
        if after and not _only_stores(after):
            dest = self._scratch.take(kl.compute_dtype(self._rounding), *dest.shape)
            rest = replace(after, operands=(dest, *after.operands[1:]))
            self._later += stage_launches(rest, self._target, self._scratch)
            after = None
        results, _ = _factor(dest, after)
        outputs = tuple(_flat(each, dest, False) for each in (after.outputs if after else [dest]))
        results = Matrix(results.form, (None, *results.operands[1:]), outputs)
        shape = left[1].shape[0], right[1].shape[0], right[1].shape[1]
        tile = self._tile(*shape)
        product = Product(tile, left[0], right[0], results, bias, row_sums, shape, self._blocks)
        self._products.append(product)
        self._blocks += product.blocks[0] * product.blocks[1]

    def _tile(self, rows: int, columns: int, depth: int) -> Tile:
        """A deep sum takes smaller tiles, for fewer trips to memory and more blocks."""
        room = _TILE_BYTES // kl.compute_dtype(self._rounding).itemsize
        if depth <= room // 32:
            return Tile(32, room // (64 if depth <= room // 64 else 32), self._rounding)
        fills = ceil_div(rows, 16) * ceil_div(columns, 16) >= _TILES_THAT_FILL_A_GPU
        side = 16 if fills or depth <= room // 16 else 8
        return Tile(side, room // side, self._rounding)

    def plan(self) -> Plan:
        launch = Launch(dense_small(tuple(self._products)), self._blocks, _THREADS)
        return Plan(
            [launch, *self._later], [whole] if (whole := self._scratch.whole()).size else []
        )


def _only_stores(call: Application) -> bool:
    stage, is_whole = call.stage, all(view.shape == call.shape for view in call.outputs)
    return is_whole and not stage.reduction and all(each.into is None for each in stage.results)


def _flat(array: View, like: View, turned: bool) -> View:
    whole = array.broadcast_to(like.shape)
    return whole.permute(1, 0) if turned else whole.permute(0, 1)


def _factor(
    array: View, call: Application | None = None, turned: bool = False
) -> tuple[Matrix, View]:
    """`array` as it is or as `call` makes it, and its two axes."""
    formula, given = Formula.identity(array.dtype), [array]
    if call:
        formula, given = call.stage.formula, only_read(call.operands, call.stage.formula)
        formula = formula.approximated if call.stage.approximate else formula
    flat = _flat(array, array, turned)
    operands = tuple(_flat(x, array, turned) if isinstance(x, View) else x for x in given)
    return Matrix(Form(formula, flat.is_dense(1)), operands), flat

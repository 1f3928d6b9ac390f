"""Pointwise layers with few pixels, in one launch forward and one backward.

They are a gate's layers and a classifier, with one pixel an image, and most layers at batch 1.
"""

from __future__ import annotations

from dataclasses import replace

from polykern import lang as kl
from polykern.core.integers import ceil_div, divides, floor_power_of_two, typical
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.dense.gpu import warpgroup_tiling
from polykern.ops.dense.gpu.operands import LANES
from polykern.ops.dense.gpu.results import STEP
from polykern.ops.dense.gpu.small_products import (
    OWN,
    RESIDENT_WARPS,
    Form,
    Matrix,
    Product,
    Tile,
    dense_small,
)
from polykern.ops.dense.op import Dense, Geometry, Gradients, is_pointwise
from polykern.ops.elementwise.traversal import merged_axes
from polykern.ops.scratch import Scratch
from polykern.ops.stages.passes import Application, only_read
from polykern.ops.stages.plans import stage_launches
from polykern.runtime.plans import Decline, Launch, Plan

_THREADS = 256
_FEWEST_WARPS, _USUAL_WARPS, _DEEP_STEPS = 4, 8, 48
_TILE_BYTES = 16 << 10
_MMA_TILES = (16, 8), (16, 16), (32, 16), (32, 32)
# Beyond these, cuBLAS saves the GPU more time than its further launches cost the host.
_MOST_ROWS, _MOST_WEIGHTS, _MOST_PRODUCTS = 1024, 1 << 18, 1 << 25
_MOST_MMA_ROWS, _MOST_MMA_PRODUCTS = 4096, 1 << 27
_THIN_WEIGHTS, _MOST_RESULTS = 40_000, 1 << 19
_TILES_THAT_FILL_A_GPU = 100

_TOO_LARGE = Decline("takes small pointwise layers with few pixels")


def is_small(x: View, weight: View, geometry: Geometry, target: Target) -> bool:
    """For all three passes."""
    is_flat = x.ndim > 1 and all(typical(size) == 1 and size == 1 for size in x.shape[2:])
    if target.model != "simt" or target.threads < _THREADS or not is_pointwise(weight, geometry):
        return False
    rows = typical(x.shape[0])
    fits = weight.size <= _MOST_WEIGHTS and rows * weight.size <= _MOST_PRODUCTS
    return is_flat and x.shape[0] > 0 and rows <= _MOST_ROWS and fits


def has_few_pixels(dtype: kl.DType, pixels: int, weights: int, target: Target) -> bool:
    """For the forward pass alone, of a pointwise layer that runs in `dtype`."""
    if not _uses_mma(dtype, target) or not (rows := typical(pixels)):
        return False
    return rows <= _MOST_MMA_ROWS and max(rows, 16) * weights <= _MOST_MMA_PRODUCTS


def _uses_mma(dtype: kl.DType, target: Target) -> bool:
    return dtype.is_half and "matrices" in target.features


def small_forward(conv: Dense, target: Target) -> Plan | Decline:
    x, weight, after = conv.image, conv.weight, conv.stages[1]
    if not is_small(x, weight, conv.geometry, target):
        if not has_few_pixels(conv.rounding, x.size // x.shape[1], weight.size, target):
            return _TOO_LARGE
        if after and not _only_stores(after) and conv.weight.size <= _THIN_WEIGHTS:
            return Decline("sums over pixels would take a pass of their own")
        if _suits_warpgroups(conv, target):
            return Decline("larger tiles on wgmma would read less")
    return any_pointwise(conv, target)


def _suits_warpgroups(conv: Dense, target: Target) -> bool:
    features, depth = conv.weight.shape[:2]
    fits = STEP < depth < features and not (depth % LANES or features % LANES)
    is_large = typical(conv.features.size) > _MOST_RESULTS
    return fits and is_large and warpgroup_tiling.suits(depth, features, False, target)


def any_pointwise(conv: Dense, target: Target) -> Plan | Decline:
    """Of any size. It is the last resort for a weight that no block's shared memory holds."""
    before, after = conv.stages
    if not conv.is_pointwise or target.threads < _THREADS:
        return _TOO_LARGE
    taken = after if after and _only_stores(after) else None
    if not (_has_rows(conv.image, before) and _has_rows(conv.features, taken)):
        return Decline("an array's images do not follow each other as its pixels do")
    launch = _Launch(conv.rounding, target)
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
            whole = self._scratch.take(kl.compute_dtype(self._rounding), dest.size)
            dest = whole.restride(dest.shape, dest.strides)
            rest = replace(after, operands=(dest, *after.operands[1:]))
            self._later += stage_launches(rest, self._target, self._scratch)
            after = None
        results = _matrix(dest, after, across=False, is_turned=False)
        outputs = tuple(_flat(each, dest, False) for each in (after.outputs if after else [dest]))
        results = Matrix(results.form, (None, *results.operands[1:]), outputs)
        shape = left[1].shape[0], right[1].shape[0], right[1].shape[1]
        choose = self._mma_tile if _uses_mma(self._rounding, self._target) else self._tile
        tile, bias = choose(*map(typical, shape)), bias and bias.aligned(LANES)
        product = Product(tile, left[0], right[0], results, bias, row_sums, shape, self._blocks)
        self._products.append(product)
        self._blocks += product.blocks[0] * product.blocks[1]

    def _tile(self, rows: int, columns: int, depth: int) -> Tile:
        """A deep sum takes smaller tiles, for fewer trips to memory and more blocks."""
        room = _TILE_BYTES // kl.compute_dtype(self._rounding).itemsize
        fills = ceil_div(rows, 16) * ceil_div(columns, 16) >= _TILES_THAT_FILL_A_GPU
        side = 32 if depth <= room // 32 else 16 if fills or depth <= room // 16 else 8
        at_once = room // (64 if depth <= room // 64 else side)
        return Tile(side, side, at_once, _THREADS // (side // OWN) ** 2, self._rounding, False)

    def _mma_tile(self, rows: int, columns: int, depth: int) -> Tile:
        """The smallest that leaves a block or two for each SM, with warps that all run at once."""
        steps, processors = ceil_div(depth, STEP), self._target.processors
        counts = {it: ceil_div(rows, it[0]) * ceil_div(columns, it[1]) for it in _MMA_TILES}
        room = processors * (1 if steps > _USUAL_WARPS else 2)
        tile = next((it for it in _MMA_TILES if counts[it] <= room), _MMA_TILES[-1])
        fitting = max(1, RESIDENT_WARPS // ceil_div(counts[tile], processors))
        most = RESIDENT_WARPS if steps >= _DEEP_STEPS else _USUAL_WARPS
        warps = floor_power_of_two(min(2 * steps - 1, fitting, most))
        each = min(ceil_div(steps, warps), 128 // sum(tile))
        return Tile(*tile, warps * each * STEP, warps, self._rounding, True)

    def plan(self) -> Plan:
        tiles = [product.tile for product in self._products]
        warps = max(_FEWEST_WARPS, *(tile.teams for tile in tiles))
        threads = WARP * warps if tiles[0].uses_mma else _THREADS
        launch = Launch(dense_small(tuple(self._products)), self._blocks, threads)
        return Plan(
            [launch, *self._later], [whole] if (whole := self._scratch.whole()).size else []
        )


def _only_stores(call: Application) -> bool:
    stage, is_whole = call.stage, all(view.shape == call.shape for view in call.outputs)
    return is_whole and not stage.reduction and all(each.into is None for each in stage.results)


def _rows(array: View, like: View) -> View | None:
    """As (pixels of all images, channels), if its strides allow."""
    whole = array.broadcast_to(like.shape)
    sizes, (strides,) = merged_axes([whole], [0, *range(2, like.ndim)])
    rows = whole.restride((sizes[-1], like.shape[1]), (strides[-1], whole.strides[1]))
    return rows if sizes[:-1] == (1,) else None


def _has_rows(array: View, call: Application | None) -> bool:
    arrays = [*only_read(call.operands, call.stage.formula), *call.outputs] if call else [array]
    return all(_rows(each, array) for each in arrays if isinstance(each, View))


def _flat(array: View, like: View, across: bool) -> View:
    rows = _rows(array, like)
    assert rows is not None
    rows = rows.permute(1, 0) if across else rows
    return rows.aligned(LANES) if rows.strides[1] else rows.pin(strides=[-1])


def _matrix(array: View, call: Application | None, across: bool, is_turned: bool) -> Matrix:
    """With `across`, its arrays have the channels first."""
    formula, given = Formula.identity(array.dtype), [array]
    if call:
        formula, given = call.stage.formula, only_read(call.operands, call.stage.formula)
        formula = formula.approximated if call.stage.approximate else formula
    operands = tuple(_flat(x, array, across) if isinstance(x, View) else x for x in given)
    is_ragged = not divides(LANES, _flat(array, array, across).shape[1])
    return Matrix(Form(formula, is_turned, is_ragged), operands)


def _factor(
    array: View, call: Application | None = None, turned: bool = False
) -> tuple[Matrix, View]:
    """`array` as it is or as `call` makes it, and its two axes."""
    flat = _flat(array, array, False)
    across = not flat.is_dense(1) and flat.strides[0] == 1
    return _matrix(array, call, across, across != turned), flat.permute(1, 0) if turned else flat

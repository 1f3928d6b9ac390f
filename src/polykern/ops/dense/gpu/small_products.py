"""Products with few results, whose time is nearly all latency.

A block takes a small tile of results. Its teams of threads divide the sum's depth, so that all of
it is on its way at once, and then add up their shares. 16-bit floats go from global memory straight
into `mma`. Other dtypes go through shared memory into plain multiply-adds.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import WARP
from polykern.lang.formulas.graph import Formula
from polykern.lang.kernels import CompileTime
from polykern.lang.matrices import transposed
from polykern.lang.scheduling import Lookahead, keep_loads_ahead, keep_resident
from polykern.ops.dense.gpu.operands import LANES, Known
from polykern.ops.dense.gpu.results import STEP
from polykern.ops.elementwise.access import read
from polykern.ops.stages.fusion import rounded

OWN = 4
"""With plain multiply-adds, a thread sums a square of results with this side."""
RESIDENT_WARPS = 16
"""With `mma`, an SM has registers for so many."""


@dataclass(frozen=True)
class Form(CompileTime):
    """What is compiled into the kernel for one matrix."""

    formula: Formula
    is_turned: bool
    """Whether its columns lie together in memory, so that its arrays have them first."""
    is_ragged: bool
    """Whether its arrays' last axis may cut a vector short."""


class Matrix(NamedTuple):
    """A stage whose arrays all have the same two axes. Input 0 is a factor, or else the totals."""

    form: Form
    operands: tuple[Any, ...]
    outputs: tuple[Any, ...] = ()

    def locate(
        self, place: Sequence[kl.Value], shape: Sequence[kl.Index], lanes: int
    ) -> tuple[kl.Value, kl.Span, kl.Value]:
        """Where the arrays have the vector from a row and column, and whether it exists."""
        step = -1 if self.form.is_turned else 1
        (outer, inner), (height, width) = place[::step], shape[::step]
        span = kl.Span(inner, lanes, width - inner if self.form.is_ragged else None)
        return outer, span, (outer < height) & (inner < width)

    def load(self, outer: kl.Value, span: kl.Span, mask: kl.Condition) -> Known:
        return {
            at: read(x, outer, span, mask) for at, x in enumerate(self.operands) if x is not None
        }


@dataclass(frozen=True)
class Tile(CompileTime):
    rows: int
    columns: int
    depth: int
    """What a block takes at once."""
    teams: int
    rounding: kl.DType
    uses_mma: bool

    @property
    def pitch(self) -> int:
        return self.columns + (LANES if self.uses_mma else 0)

    @property
    def shared_elements(self) -> int:
        factors = 0 if self.uses_mma else 2 * self.depth * (self.rows + OWN)
        return max(factors, self.teams * self.rows * self.pitch)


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
        return ceil_div(rows, self.tile.rows), ceil_div(columns, self.tile.columns)


class _Vector:
    """Of `left` or `right`, along its adjacent elements."""

    def __init__(
        self, product: Product, which: int, row: kl.Value, at: kl.Value, lanes: int
    ) -> None:
        self._matrix, shape = (product.left, product.right)[which], product.shape
        self._place = self._matrix.locate((row, at), (shape[which], shape[2]), lanes)
        self._rounding = product.tile.rounding
        self._outside = int(which == 1 and product.row_sums is not None)

    def load(self) -> Known:
        return self._matrix.load(*self._place)

    def staged(self, loaded: Known) -> kl.Value:
        """After its stage, and rounded."""
        (_, span, exists), formula = self._place, self._matrix.form.formula
        is_plain = len(formula.steps) == 1 and formula.inputs == (0,)
        if is_plain and not self._outside and loaded[0].lanes == span.lanes:
            return loaded[0].to(self._rounding)
        (result,) = formula.evaluate(loaded)
        value = kl.where(span.mask & exists, result, self._outside)
        return kl.splat(value, span.lanes).to(self._rounding)


@kl.kernel
def dense_small(products: Sequence[Product]) -> None:
    keep_loads_ahead()
    if products[0].tile.uses_mma:
        keep_resident(RESIDENT_WARPS * WARP // kl.thread_count())
    real = kl.compute_dtype(products[0].tile.rounding)
    shared = kl.local(real, max(each.tile.shared_elements for each in products), aligned=OWN)
    for product in products:
        (down, across), number = product.blocks, kl.task_id() - product.first_block
        with kl.when(kl.within(number, down * across)):
            tile, (top, left) = product.tile, kl.divmod(number, across)
            corner, shape = (top * tile.rows, left * tile.columns), (tile.rows, tile.columns)
            shares = shared.restride(
                (tile.teams, *shape), (tile.rows * tile.pitch, tile.pitch, 1), OWN
            )
            ending = _Ending(product, corner)
            (_multiply_fragments if tile.uses_mma else _multiply)(product, corner, shares)
            kl.barrier()
            ending.store(shares)


def _multiply_fragments(product: Product, corner: Sequence[kl.Value], shares: kl.Array) -> None:
    """A team is a warp."""
    tile, (warp, g, t) = product.tile, kl.unravel(kl.thread_id(), None, 8, 4)
    own_depth, zeros = tile.depth // tile.teams, kl.zeros(kl.f32, 4)

    def vectors(first: kl.Value) -> list[list[list[_Vector]]]:
        starts = (first + at for at in range(0, own_depth, STEP))
        return [[_step(product, side, corner[side], at) for side in (0, 1)] for at in starts]

    def loads(first: kl.Value) -> list[Any]:
        return [[[each.load() for each in side] for side in step] for step in vectors(first)]

    coming = Lookahead(loads(warp * own_depth))
    kl.barrier()  # only to keep those loads together
    with kl.when(warp < tile.teams):
        sums = [[kl.var(zeros) for _ in range(tile.columns // 8)] for _ in range(tile.rows // 16)]
        for first in kl.loop(warp * own_depth, product.shape[2], tile.depth):
            for step, loaded in zip(vectors(first), coming.get(), strict=True):
                left, right = map(_blocks, (product.left, product.right), step, loaded)
                for upper, lower, of_rows in zip(left[::2], left[1::2], sums, strict=True):
                    for half in (slice(0, 2), slice(2, 4)):
                        rows = kl.interleave([upper[half], lower[half]]).bitcast(tile.rounding)
                        for columns, total in zip(right, of_rows, strict=True):
                            total.set(kl.mma(rows, columns[half].bitcast(rows.dtype), total.get()))
            with kl.when(first + tile.depth < product.shape[2]):
                coming.swap(loads(first + tile.depth))
        for down, across in itertools.product(range(tile.rows // 8), range(tile.columns // 8)):
            row = _row_of(product.left, tile.rows, down, g)
            column = _row_of(product.right, tile.columns, across, 2 * t)
            pair = sums[down // 2][across].get()[2 * (down % 2) :][:2]
            shares.store(warp, row, column, pair)


def _step(product: Product, which: int, first: kl.Value, start: kl.Value) -> list[_Vector]:
    """This thread's vectors of STEP channels of one factor."""
    side = (product.tile.rows, product.tile.columns)[which]
    _, g, t = kl.unravel(kl.thread_id(), None, 8, 4)
    if (product.left, product.right)[which].form.is_turned:
        row, channel = first + t * (side // 4), start + g // 2 * LANES + g % 2
        return [_Vector(product, which, row, channel + at, side // 4) for at in (0, 2, 4, 6)]
    rows = (first + g + at for at in range(0, side, 8))
    return [_Vector(product, which, row, start + t * LANES, LANES) for row in rows]


def _blocks(matrix: Matrix, vectors: Sequence[_Vector], loaded: Sequence[Known]) -> list[kl.Value]:
    """A step in blocks of eight rows. Thread 4 g + t has row g, and eight channels from 8 t."""
    words = [each.staged(own).bitcast(kl.u32) for each, own in zip(vectors, loaded, strict=True)]
    if not matrix.form.is_turned:
        return words
    return [kl.vector([transposed(each[at]) for each in words]) for at in range(words[0].lanes)]


def _row_of(matrix: Matrix, side: int, block: int, g: kl.Value) -> kl.Value:
    """Which of the tile's rows `_blocks` puts in row g of a block."""
    return g // 2 * (side // 4) + g % 2 + 2 * block if matrix.form.is_turned else g + 8 * block


def _multiply(product: Product, corner: Sequence[kl.Value], shares: kl.Array) -> None:
    """The tile is square, and its factors pass through the memory of `shares`."""
    tile, side, depth = product.tile, product.tile.rows, product.shape[2]
    pitch = side + OWN
    factors = shares.restride((2, tile.depth, side), (tile.depth * pitch, pitch, 1), OWN)
    team, row, column = kl.unravel(kl.thread_id(), tile.teams, side // OWN, side // OWN)
    sums = [kl.var(kl.zeros(shares.dtype, OWN)) for _ in range(OWN)]
    for start in kl.loop(0, depth, tile.depth):
        elements = [
            ((which, at, own), _Vector(product, which, corner[which] + own, start + at, 1))
            for which, matrix in enumerate((product.left, product.right))
            for own, at in _elements(side, tile.depth, matrix.form.is_turned)
        ]
        for place, value in [(place, each.staged(each.load())) for place, each in elements]:
            factors.store(*place, value.to(shares.dtype))
        kl.barrier()
        for at in kl.loop(team, kl.minimum(depth - start, tile.depth), tile.teams):
            down = factors.load(0, at, row * OWN, lanes=OWN)
            across = factors.load(1, at, column * OWN, lanes=OWN)
            for lane, total in enumerate(sums):
                total.set(kl.fma(down[lane], across, total.get()))
        kl.barrier()
    for lane, total in enumerate(sums):
        shares.store(team, row * OWN + lane, column * OWN, total.get())


def _elements(rows: int, columns: int, is_turned: bool) -> Iterator[tuple[kl.Value, kl.Value]]:
    """This thread's of a tile, with neighbouring threads at adjacent ones."""
    inner, outer = (rows, columns) if is_turned else (columns, rows)
    width = min(inner, kl.thread_count())
    own_outer, own_inner = kl.divmod(kl.thread_id(), width)
    turns = range(0, outer, kl.thread_count() // width), range(0, inner, width)
    for down, across in itertools.product(*turns):
        place = own_outer + down, own_inner + across
        yield place[::-1] if is_turned else place


class _Ending:
    """One vector of results for each thread. Its operands travel while the block multiplies."""

    def __init__(self, product: Product, corner: Sequence[kl.Value]) -> None:
        tile, self._product = product.tile, product
        lanes = clamp(tile.rows * tile.columns // kl.thread_count(), 1, LANES)
        down, across = kl.divmod(kl.thread_id(), tile.columns // lanes)
        self._own, self._is_busy = (down, across * lanes), down < tile.rows
        place = corner[0] + down, corner[1] + across * lanes
        self._row, self._span, exists = product.results.locate(place, product.shape[:2], lanes)
        self._exists = exists & self._is_busy
        self._loaded = product.results.load(self._row, self._span, self._exists)
        self._bias = product.bias and product.bias.load(self._span, mask=self._exists)

    def store(self, shares: kl.Array) -> None:
        product, row, span = self._product, self._row, self._span
        teams, (rows, columns, _) = range(product.tile.teams), product.shape
        terms = [
            shares.load(team, *self._own, lanes=span.lanes, mask=self._is_busy) for team in teams
        ]
        while len(terms) > 1:
            terms = [one + other for one, other in zip(terms[::2], terms[1::2], strict=True)]
        total = terms[0]
        if self._bias is not None:
            total += rounded(self._bias, product.tile.rounding)
        found = product.results.form.formula.evaluate(self._loaded | {0: total})
        for output, value in zip(product.results.outputs, found, strict=True):
            output.store(row, span, value.to(output.dtype), mask=self._exists)
        for lane in range(span.lanes) if (sums := product.row_sums) else ():
            is_sum = (row < rows) & (span.start + lane == columns) & self._is_busy
            sums.store(row, total[lane].to(sums.dtype), mask=is_sum)

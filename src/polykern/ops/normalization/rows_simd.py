"""Layer and RMS norm on a CPU.

A band of rows stays in the first-level cache, and each step visits the whole band, so that the
sums of one row do not hold up the next.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import CACHE_LINE, Target
from polykern.ops.normalization.forms import Norm
from polykern.ops.normalization.rows import (
    Maths,
    Rows,
    as_rows,
    input_gradient,
    parameter_sums,
    row_count,
)
from polykern.ops.stages.loops import pinned
from polykern.ops.stages.totals import mean_of
from polykern.runtime.plans import Decline, Launch, Plan

_MOST_ROW_BYTES = 1 << 16  # which bounds local memory, and the error of a row's sums
_BAND_ELEMENTS, _MOST_BAND = 2048, 16
_TASK_ELEMENTS = 1 << 15
_LEAST_SUMMED_ROWS, _MOST_SUMMED_ROWS = 32, 256


def rows_in_cache(call: Norm, target: Target) -> Plan | Decline:
    rows = as_rows(call, _MOST_ROW_BYTES // call.real.itemsize)
    if isinstance(rows, Decline):
        return rows
    maths, count, columns = Maths.of(call), row_count(rows), rows.x.shape[-1]
    per_task = ceil_div(_TASK_ELEMENTS, columns)
    if maths.sums:
        per_task = clamp(per_task, _LEAST_SUMMED_ROWS, _MOST_SUMMED_ROWS)
    tasks, band = ceil_div(count, per_task), clamp(_BAND_ELEMENTS // columns, 1, _MOST_BAND)
    arguments = Rows(*pinned(rows)), count, per_task, band, call.terms.eps
    if not call.gradients:
        return Plan([Launch(norm_rows_simd(*arguments, maths=maths), tasks)])
    partials, rest, scratch = parameter_sums(call, maths, tasks, target)
    kernel = norm_rows_backward_simd(*arguments, partials, maths=maths)
    return Plan([Launch(kernel, tasks), *rest], scratch)


class _Band:
    """Some rows, and the numbers that are known of each so far."""

    def __init__(self, arrays: Rows, first: kl.Value, end: kl.Value, maths: Maths) -> None:
        self.arrays, self.first, self.end, self.maths = arrays, first, end, maths
        self.columns = arrays.x.shape[-1]
        self.count = self.columns.to(maths.real)
        self.lanes = _lanes(maths)
        tables = (kl.local(maths.real, _MOST_BAND).at(-first) for _ in range(3))
        self.means, self.corrections, self.inverses = tables

    def rows(self) -> Iterator[tuple[kl.Value, Rows]]:
        for number in kl.loop(self.first, self.end):
            yield number, self.arrays.at(number)

    def spans(self) -> Iterator[kl.Span]:
        return kl.spans(self.columns, self.lanes)

    def sums(self, many: int, summands: Callable[[kl.Span], Sequence[kl.Value]]) -> kl.Value:
        totals = [kl.var(kl.zeros(self.maths.real, self.lanes)) for _ in range(many)]
        for span in self.spans():
            for total, value in zip(totals, summands(span), strict=False):
                total.add(kl.where(span.mask, value, 0))
        return kl.vector([kl.sum(total.get()) for total in totals])

    def measure(self, eps: kl.Value) -> None:
        """Each step also prefetches one array of the next band, which keeps memory busy."""
        maths, band = self.maths, kl.Span(self.first, _MOST_BAND, self.end - self.first)
        for number, row in self.rows() if maths.centred else ():
            self.means.store(number, self.sums(1, functools.partial(self._elements, row)))
        if maths.centred:
            self.means.store(band, mean_of(self.means.load(band), self.count))
        tables = [self.inverses, self.corrections][: 1 + maths.corrected]
        for number, row in self.rows():
            squares = functools.partial(self._squares, row, self._centred(number, row))
            sums = self.sums(len(tables), squares)
            for at, table in enumerate(tables):
                table.store(number, sums[at])
        found = maths.statistics([table.load(band) for table in tables], self.count, eps)
        for table, value in zip(tables, found[::-1], strict=False):
            table.store(band, value)

    def _elements(self, row: Rows, span: kl.Span) -> list[kl.Value]:
        self.prefetch([row.dy or row.result], span)
        return [self.maths.read(row.x, span)]

    def _squares(
        self, row: Rows, centred: Callable[[kl.Span], kl.Value], span: kl.Span
    ) -> list[kl.Value]:
        self.prefetch([row.x] if self.maths.centred else [row.x, row.dy], span)
        deviation = centred(span)
        return [deviation * deviation, deviation]

    def _centred(self, number: kl.Value, row: Rows) -> Callable[[kl.Span], kl.Value]:
        if not self.maths.centred:
            return lambda span: self.maths.read(row.x, span)
        mean = self.means.load(number)
        return lambda span: self.maths.read(row.x, span) - mean

    def normalised(self, number: kl.Value, row: Rows) -> Callable[[kl.Span], kl.Value]:
        centred, inverse = self._centred(number, row), self.inverses.load(number)
        if not self.maths.corrected:
            return lambda span: centred(span) * inverse
        correction = self.corrections.load(number)
        return lambda span: (centred(span) - correction) * inverse

    def prefetch(self, arrays: Sequence[Any], span: kl.Span) -> None:
        """The same place in the next band."""
        for array in filter(None, arrays):
            array.prefetch(self.end - self.first, span.start)


def _lanes(maths: Maths) -> int:
    return min(CACHE_LINE, 2 * kl.target().vector_bytes) // maths.real.itemsize


def _bands(
    arrays: Rows, rows: kl.Value, per_task: kl.Value, band: kl.Value, maths: Maths
) -> Iterator[_Band]:
    end = kl.minimum(kl.task_id() * per_task + per_task, rows)
    for first in kl.loop(kl.task_id() * per_task, end, band):
        yield _Band(arrays, first, kl.minimum(first + band, end), maths)


@kl.kernel
def norm_rows_simd(
    arrays: Rows, rows: kl.Value, per_task: kl.Value, size: kl.Value, eps: kl.Value, *, maths: Maths
) -> None:
    for band in _bands(arrays, rows, per_task, size, maths):
        band.measure(eps)
        for number, row in band.rows():
            normal = band.normalised(number, row)
            for span in band.spans():
                band.prefetch([row.residual, None if maths.centred else row.result], span)
                y = maths.activate(row, span, True, normal(span))
                row.result.store(0, span, y.to(row.result.dtype))


@kl.kernel
def norm_rows_backward_simd(
    arrays: Rows,
    rows: kl.Value,
    per_task: kl.Value,
    size: kl.Value,
    eps: kl.Value,
    partials: Sequence[kl.Out],
    *,
    maths: Maths,
) -> None:
    """A task sums the parameters' gradients in local memory, and stores them once."""
    lanes, columns, most = _lanes(maths), arrays.x.shape[-1], _MOST_ROW_BYTES // maths.real.itemsize
    totals = {name: kl.local(maths.real, most) for name in maths.sums}
    for column in kl.loop(0, columns, lanes):
        for total in totals.values():
            total.store(column, kl.zeros(maths.real, lanes))

    def summands(band: _Band, number: kl.Value, row: Rows) -> Callable[[kl.Span], list[kl.Value]]:
        normal = band.normalised(number, row)

        def of(span: kl.Span) -> list[kl.Value]:
            band.prefetch([row.result, row.residual, row.dresidual], span)
            each = normal(span)
            g = maths.activate(row, span, True, each, maths.read(row.dy, span))
            for name, total in totals.items():
                so_far = total.load(span.start, lanes=lanes)
                total.store(span.start, kl.fma(g, each, so_far) if name == "weight" else so_far + g)
            if row.dresidual:
                row.dresidual.store(0, span, g.to(row.dresidual.dtype))
            pull = maths.weighted(row, span, True, g)
            return [pull * each, pull]

        return of

    for band in _bands(arrays, rows, per_task, size, maths):
        band.measure(eps)
        means, many = kl.local(maths.real, _MOST_BAND, 2).at(-band.first, 0), 1 + maths.centred
        for number, row in band.rows():
            means.store(
                number, 0, mean_of(band.sums(many, summands(band, number, row)), band.count)
            )
        for number, row in band.rows() if arrays.result else ():
            normal, inverse = band.normalised(number, row), band.inverses.load(number)
            own = means.load(number, 0, lanes=many)
            for span in band.spans():
                each = normal(span)
                g = maths.activate(row, span, True, each, maths.read(row.dy, span))
                dx = input_gradient(maths.weighted(row, span, True, g), each, own, inverse)
                row.result.store(0, span, dx.to(row.result.dtype))
    for span in kl.spans(columns, lanes):
        for partial, total in zip(partials, totals.values(), strict=True):
            partial.store(kl.task_id(), span, total.load(span.start, lanes=lanes))

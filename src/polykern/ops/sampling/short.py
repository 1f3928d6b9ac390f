"""Rows of up to 64 weights, with a bit for each item still in play.

A GPU's thread does everything for one row. A CPU draws from several, one in each lane of a vector.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from polykern import lang as kl
from polykern.core.dtypes import f32, f64, i64, u64
from polykern.ops.sampling.draws import Results, each_item
from polykern.ops.sampling.exact import any_lane
from polykern.ops.sampling.rows import NO_DRAW, TOP_P_SLACK, Row, Rows, greater

LONGEST = 64
DRAWS_PER_THREAD = 8


class _Bundle(Row):
    """A row in each lane. Its `weights` are a copy, with an axis for the lanes."""

    def _find_weights(self) -> kl.In:
        lanes = self.number.lanes
        copy = kl.local(self.rows.real, LONGEST, lanes)
        for index in kl.loop(self.rows.length):
            weights = self.rows.weights.load(*self._place, index)
            copy.store(index, 0, kl.splat(weights.to(copy.dtype), lanes))
        return copy


def _each_row(rows: Rows, count: kl.Value, batches: kl.Index = 1) -> Iterator[tuple[Row, kl.Index]]:
    """On a GPU each row has a thread for each of its `batches` of samples."""
    if kl.target().model == "simt":
        for item in each_item(count * batches):
            number, batch = kl.divmod(item, batches)
            yield Row(rows, number), batch
        return
    lanes = kl.target().lanes(f32)
    for first in each_item(count, lanes):  # spare lanes repeat the last row
        numbers = kl.minimum(first + kl.iota(first.dtype, lanes), count - 1)
        yield _Bundle(rows, numbers), 0


def _variable(row: Row, initial: float, dtype: kl.DType) -> kl.Variable:
    return kl.var(kl.constant(initial, dtype, row.number.lanes))


def _bit(index: kl.Value) -> kl.Value:
    return 1 << index.to(u64)


def _weights(row: Row) -> Iterator[tuple[kl.Value, kl.Value]]:
    lane = [0] * isinstance(row, _Bundle)
    for index in kl.loop(row.rows.length):
        yield index, row.weights.load(index, *lane, lanes=row.number.lanes).to(row.rows.real)


def _values(row: Row, items: kl.Value) -> Iterator[tuple[kl.Value, kl.Value]]:
    for index, value in _weights(row):
        yield index, kl.where(items & _bit(index) != 0, value, row.empty)


def _best(row: Row, items: kl.Value) -> tuple[kl.Value, kl.Value]:
    """The first of the greatest items, and its value."""
    best, peak = _variable(row, 0, row.number.dtype), _variable(row, row.empty, row.rows.real)
    for index, value in _values(row, items):
        best.set(kl.where(value > peak.get(), index, best.get()))
        peak.set(greater(peak.get(), value))
    return best.get(), peak.get()


def _total(row: Row, items: kl.Value, peak: kl.Value) -> kl.Value:
    total = _variable(row, 0, f64)
    for _, value in _values(row, items):
        total.add(row.masses(value, peak).to(f64))
    return total.get()


def _leading(
    row: Row, items: kl.Value, goal: kl.Value, peak: kl.Value | None, applies: kl.Value
) -> kl.Value:
    """The fewest of the greatest items whose count, or with `peak` whose mass, reaches `goal`."""
    left, reached = kl.var(kl.where(applies, items, 0)), _variable(row, 0, f64)
    for _ in kl.loop_while(lambda: any_lane((left.get() != 0) & (reached.get() < goal))):
        index, value = _best(row, left.get())
        rest = kl.where(value > row.empty, left.get() & ~_bit(index), 0)
        left.set(kl.where(reached.get() < goal, rest, left.get()))
        reached.add(1.0 if peak is None else row.masses(value, peak).to(f64))
    return items ^ left.get()


def _candidates(row: Row) -> kl.Value:
    """The items that may be drawn: none, if the row is bad."""
    items, valid = _variable(row, 0, u64), kl.var(kl.splat(row.options_valid(), row.number.lanes))
    for index, value in _weights(row):
        valid.set(valid.get() & (value >= row.empty) & (value < math.inf))
        items.set(items.get() | kl.where(value > row.empty, _bit(index), 0))
    items.set(kl.where(valid.get(), items.get(), 0))
    if row.rows.has_floor:
        applies = row.most_kept() < row.rows.length.to(i64)
        items.set(_leading(row, items.get(), row.most_kept().to(f64), None, applies))
    if row.top_p is not None:
        with kl.when(any_lane(applies := row.top_p.to(f64) < 1)):
            peak = _best(row, items.get())[1]
            goal = _total(row, items.get(), peak) * (row.top_p.to(f64) * TOP_P_SLACK)
            items.set(_leading(row, items.get(), goal, peak, applies))
    if row.min_p is not None:
        least = row.least_kept(_best(row, items.get())[1])
        for index, value in _values(row, items.get()):
            items.set(items.get() & ~kl.where(value < least, _bit(index), 0))
    return items.get()


def _choose(row: Row, items: kl.Value, peak: kl.Value, point: kl.Value) -> kl.Value:
    chosen, passed = _variable(row, NO_DRAW, row.number.dtype), _variable(row, 0, f64)
    for index, value in _values(row, items):
        mass = row.masses(value, peak).to(f64)
        chosen.set(kl.where((passed.get() <= point) & (mass > 0), index, chosen.get()))
        passed.add(mass)
    return chosen.get()


@kl.kernel
def draw_short_with_replacement(rows: Rows, results: Results) -> None:
    count, samples = results.indices.shape
    at_once = DRAWS_PER_THREAD if kl.target().model == "simt" else samples
    for row, batch in _each_row(rows, count, (samples + DRAWS_PER_THREAD - 1) // DRAWS_PER_THREAD):
        first, items = batch * at_once, _candidates(row)
        peak = _best(row, items)[1]
        total = _total(row, items, peak)
        for sample in kl.loop(first, kl.minimum(first + at_once, samples)):
            chosen = _choose(row, items, peak, row.uniforms(sample)[0] * total)
            results.indices.store(row.number, sample, chosen.to(i64))
        results.report(row.number, items != 0, batch == 0)


@kl.kernel
def draw_short_without_replacement(rows: Rows, results: Results) -> None:
    count, samples = results.indices.shape
    for row, _ in _each_row(rows, count):
        items, good = kl.var(_candidates(row)), _variable(row, True, kl.boolean)
        for sample in kl.loop(samples):
            good.set(items.get() != 0)
            peak = _best(row, items.get())[1]
            point = row.uniforms(sample)[0] * _total(row, items.get(), peak)
            chosen = _choose(row, items.get(), peak, point)
            results.indices.store(row.number, sample, chosen.to(i64))
            items.set(items.get() & ~_bit(chosen))
        for sample in kl.loop(kl.where(any_lane(~good.get()), samples, 0)):
            results.indices.store(row.number, sample, NO_DRAW, mask=~good.get())
        results.report(row.number, good.get(), True)


@kl.kernel
def score_short(rows: Rows, indices: kl.In, logprobs: kl.Out) -> None:
    for number in each_item(indices.shape[0]):
        row = Row(rows, number)
        items = _candidates(row)
        peak = _best(row, items)[1]
        total = _total(row, items, peak)
        for sample in kl.loop(indices.shape[1]):
            logprobs.store(number, sample, row.logprob(indices.load(number, sample), peak, total))


@kl.kernel
def spread_short(rows: Rows, probabilities: kl.Out, faults: kl.Out | None) -> None:
    for number in each_item(probabilities.shape[0]):
        row = Row(rows, number)
        items = _candidates(row)
        peak = _best(row, items)[1]
        total = _total(row, items, peak)
        for index, value in _values(row, items):
            share = kl.where(items != 0, row.masses(value, peak).to(f64) / total, math.nan)
            probabilities.store(number, index, share.to(probabilities.dtype))
        Results(None, faults).report(number, items != 0, True)

"""Rows of up to 64 weights. One thread does everything, with a bit for each item still in play."""

from __future__ import annotations

import math
from collections.abc import Iterator

from polykern import lang as kl
from polykern.core.dtypes import f64, i64, u64
from polykern.ops.sampling.draws import Results, each_item
from polykern.ops.sampling.rows import NO_DRAW, TOP_P_SLACK, Row, Rows, greater

LONGEST = 64
DRAWS_PER_THREAD = 8


def _bit(index: kl.Value) -> kl.Value:
    return 1 << index.to(u64)


def _values(row: Row, items: kl.Value) -> Iterator[tuple[kl.Value, kl.Value]]:
    for index in kl.loop(row.rows.length):
        value = row.weights.load(index).to(row.rows.real)
        yield index, kl.where(items & _bit(index) != 0, value, row.empty)


def _best(row: Row, items: kl.Value) -> tuple[kl.Value, kl.Value]:
    """The first of the greatest items, and its value."""
    best, peak = kl.var(0), kl.var(kl.constant(row.empty, row.rows.real))
    for index, value in _values(row, items):
        best.set(kl.where(value > peak.get(), index, best.get()))
        peak.set(greater(peak.get(), value))
    return best.get(), peak.get()


def _total(row: Row, items: kl.Value, peak: kl.Value) -> kl.Value:
    total = kl.var(kl.zeros(f64))
    for _, value in _values(row, items):
        total.add(row.masses(value, peak).to(f64))
    return total.get()


def _leading(row: Row, items: kl.Value, goal: kl.Value, peak: kl.Value | None) -> kl.Value:
    """The fewest of the greatest items whose count, or with `peak` whose mass, reaches `goal`."""
    left, reached = kl.var(items), kl.var(kl.zeros(f64))
    for _ in kl.loop_while(lambda: (left.get() != 0) & (reached.get() < goal)):
        index, value = _best(row, left.get())
        left.set(kl.where(value > row.empty, left.get() & ~_bit(index), 0))
        reached.add(1.0 if peak is None else row.masses(value, peak).to(f64))
    return items ^ left.get()


def _candidates(row: Row) -> kl.Value:
    """The items that may be drawn: none, if the row is bad."""
    items, valid = kl.var(kl.zeros(u64)), kl.var(row.options_valid())
    for index in kl.loop(row.rows.length):
        value = row.weights.load(index).to(row.rows.real)
        valid.set(valid.get() & (value >= row.empty) & (value < math.inf))
        items.set(items.get() | kl.where(value > row.empty, _bit(index), 0))
    items.set(kl.where(valid.get(), items.get(), 0))
    if row.rows.has_floor:
        with kl.when(row.most_kept() < row.rows.length.to(i64)):
            items.set(_leading(row, items.get(), row.most_kept().to(f64), None))
    if row.top_p is not None:
        with kl.when(row.top_p.to(f64) < 1):
            peak = _best(row, items.get())[1]
            goal = _total(row, items.get(), peak) * (row.top_p.to(f64) * TOP_P_SLACK)
            items.set(_leading(row, items.get(), goal, peak))
    if row.min_p is not None:
        least = row.least_kept(_best(row, items.get())[1])
        for index, value in _values(row, items.get()):
            items.set(items.get() & ~kl.where(value < least, _bit(index), 0))
    return items.get()


def _choose(row: Row, items: kl.Value, peak: kl.Value, point: kl.Value) -> kl.Value:
    """For each lane of `point`."""
    chosen, passed = (
        kl.var(kl.constant(NO_DRAW, row.number.dtype, point.lanes)),
        kl.var(kl.zeros(f64)),
    )
    for index, value in _values(row, items):
        mass = row.masses(value, peak).to(f64)
        chosen.set(kl.where((passed.get() <= point) & (mass > 0), index, chosen.get()))
        passed.add(mass)
    return chosen.get()


@kl.kernel
def draw_short_with_replacement(rows: Rows, results: Results) -> None:
    count, samples = results.indices.shape
    batches = (samples + DRAWS_PER_THREAD - 1) // DRAWS_PER_THREAD
    for item in each_item(count * batches):
        number, batch = kl.divmod(item, batches)
        row, first = Row(rows, number), batch * DRAWS_PER_THREAD
        items = _candidates(row)
        peak = _best(row, items)[1]
        total = _total(row, items, peak)
        left = kl.var(kl.minimum(samples - first, DRAWS_PER_THREAD))
        if kl.target().model != "simt":  # one pass serves a vector of draws
            with kl.when(left.get() > 1):
                uniforms = row.uniforms(first + kl.iota(i64, DRAWS_PER_THREAD))[0]
                span = kl.Span(first, DRAWS_PER_THREAD, left.get())
                results.indices.store(number, span, _choose(row, items, peak, uniforms * total))
                left.set(0)
        for sample in kl.loop(first, first + left.get()):
            chosen = _choose(row, items, peak, row.uniforms(sample)[0] * total)
            results.indices.store(number, sample, chosen.to(i64))
        results.report(number, items != 0, batch == 0)


@kl.kernel
def draw_short_without_replacement(rows: Rows, results: Results) -> None:
    count, samples = results.indices.shape
    for number in each_item(count):
        row = Row(rows, number)
        items, good = kl.var(_candidates(row)), kl.var(True)
        for sample in kl.loop(samples):
            good.set(items.get() != 0)
            peak = _best(row, items.get())[1]
            point = row.uniforms(sample)[0] * _total(row, items.get(), peak)
            chosen = _choose(row, items.get(), peak, point)
            results.indices.store(number, sample, chosen.to(i64))
            items.set(items.get() & ~_bit(chosen))
        for sample in kl.loop(kl.where(good.get(), 0, samples)):
            results.indices.store(number, sample, NO_DRAW)
        results.report(number, good.get(), True)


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

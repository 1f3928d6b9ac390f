"""Many draws from a row of one tile, a vector of them at a time. They are those of `draws`."""

from __future__ import annotations

import itertools
import operator

from polykern import lang as kl
from polykern.core.dtypes import f64, i32, i64
from polykern.core.integers import ceil_div
from polykern.ops.sampling.draws import COUNTERS_PER_DRAW, GROUP, GROUPS, Results
from polykern.ops.sampling.rows import NO_DRAW, TILE, Row, Rows
from polykern.ops.sampling.tiles import Level
from polykern.runtime.plans import Launch

_DRAWS_PER_TASK = 4096
_LANES = 16


def _store_ends(ends: kl.Out, start: kl.Index, masses: kl.Value) -> None:
    wide = [masses[lane].to(f64) for lane in range(masses.lanes)]
    ends.store(start, kl.vector([*itertools.accumulate(wide, operator.add)]))


def _search(ends: kl.In, first: kl.Value, size: int, uniform: kl.Value) -> kl.Value:
    """Never an entry of no mass, even if the product rounds up to the total."""
    total, place = ends.load(first + size - 1), first
    for bit in reversed(range(size.bit_length() - 1)):
        end = ends.load(place + (1 << bit) - 1)
        place += kl.where((end <= uniform * total) & (end < total), 1 << bit, kl.zeros(i32))
    return place


@kl.kernel
def draw_vectors_simd(
    rows: Rows, tiles: Level, whole: Level, cuts: kl.In | None, results: Results, parts: kl.Value
) -> None:
    number, part = kl.divmod(kl.task_id(), parts)
    row, peak = Row(rows, number, cuts), tiles.peaks.load(number, 0)
    items, groups, sums = kl.local(f64, TILE), kl.local(f64, GROUPS), kl.local(peak.dtype, GROUPS)
    for group in kl.loop(GROUPS):
        masses = row.masses(row.values([group * GROUP], GROUP), peak)
        _store_ends(items, group * GROUP, masses)
        sums.store(group, kl.sum(masses))
    _store_ends(groups, 0, sums.load(0, lanes=GROUPS))
    good, zero = whole.sums.load(number, 0) > 0, kl.zeros(i32)
    results.report(number, good, part == 0)
    last = kl.minimum((part + 1) * _DRAWS_PER_TASK, results.indices.shape[1])
    for start in kl.loop(part * _DRAWS_PER_TASK, last, _LANES):
        counters, chosen = (
            (start + kl.iota(i64, _LANES)) * COUNTERS_PER_DRAW,
            kl.var(kl.zeros(i32, _LANES)),
        )
        uniform = row.uniforms(counters + 1)[0]
        with kl.when(rows.length <= GROUP):
            chosen.set(_search(items, zero, GROUP, uniform))
        with kl.otherwise():
            group = _search(groups, zero, GROUPS, row.uniforms(counters)[1])
            chosen.set(_search(items, group * GROUP, GROUP, uniform))
        drawn = kl.where(good, chosen.get(), NO_DRAW).to(i64)
        for span in kl.spans(kl.minimum(start + _LANES, last), _LANES, start):
            results.indices.store(number, span, drawn)


def draw_vectors(rows: Rows, tiles: Level, whole: Level, cuts: object, results: Results) -> Launch:
    count, samples = results.indices.shape
    parts = ceil_div(samples, _DRAWS_PER_TASK)
    return Launch(draw_vectors_simd(rows, tiles, whole, cuts, results, parts), count * parts)

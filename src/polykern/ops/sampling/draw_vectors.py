"""Many draws from a row of a few tiles on a CPU, a vector at a time. They are those of `draws`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from polykern import lang as kl
from polykern.core.dtypes import f64, i32, i64
from polykern.core.integers import ceil_div
from polykern.ops.sampling.draws import COUNTERS_PER_DRAW, GROUP, GROUPS, Results, Section
from polykern.ops.sampling.rows import NO_DRAW, TILE, Row, Rows
from polykern.ops.sampling.tiles import Level
from polykern.runtime.plans import Launch

_DRAWS_PER_TASK = 4096
_LANES = 16
_MOST_TILES = 64
_FEWEST_DRAWS, _WEIGHTS_FOR_A_DRAW = 4, 48
"""Tabulating so many weights takes about the time that a vector saves on one draw."""


def repays(length: int, samples: int) -> bool:
    return length <= _MOST_TILES * TILE and samples >= _FEWEST_DRAWS + length // _WEIGHTS_FOR_A_DRAW


def _store_ends(ends: kl.Out, start: kl.Index, masses: kl.Value) -> None:
    wide = [masses[lane].to(f64) for lane in range(masses.lanes)]
    for lane, end in enumerate(itertools.accumulate(wide, operator.add)):
        ends.store(start + lane, end)


def _tabulate(row: Row, tiles: Level) -> tuple[kl.In, kl.In]:
    """The running totals of each tile's groups, and of each group's items."""
    groups, items = kl.local(f64, _MOST_TILES * GROUPS), kl.local(f64, _MOST_TILES * TILE)
    for tile in kl.loop(tiles.peaks.shape[1]):
        peak, end = tiles.peaks.load(row.number, tile), kl.var(kl.zeros(f64))
        for group in kl.loop(tile * GROUPS, (tile + 1) * GROUPS):
            with kl.when(group * GROUP < row.rows.length):
                masses = row.masses(row.values([group * GROUP], GROUP), peak)
                _store_ends(items, group * GROUP, masses)
                end.add(kl.sum(masses).to(f64))
            groups.store(group, end.get())
    return groups, items


def _search(ends: kl.In, run: kl.Value, size: int, uniform: kl.Value) -> kl.Value:
    """Never an entry of no mass, even if the product rounds up to the total."""
    total, place = ends.load(run * size + size - 1), run * size

    def is_passed(at: kl.Value) -> kl.Value:
        end = ends.load(at)
        return ((end <= uniform * total) & (end < total)).to(i32)

    if run.lanes == 1:  # comparing with every entry takes less time than gathering a few
        return sum((is_passed(place + at) for at in range(size - 1)), place)
    for bit in reversed(range(size.bit_length() - 1)):
        place += is_passed(place + (1 << bit) - 1) << bit
    return place


def _choose_tiles(section: Section, uniform: kl.Value) -> kl.Value:
    point, tile = section.point(uniform), kl.var(kl.zeros(i32, _LANES))
    for at in kl.loop(section.size - 1):
        tile.add((section.ends.load(at) <= point).to(i32))
    return tile.get()


@kl.kernel
def draw_vectors_simd(
    rows: Rows, tiles: Level, whole: Level, cuts: kl.In | None, results: Results, parts: kl.Value
) -> None:
    number, part = kl.divmod(kl.task_id(), parts)
    row, good, zero = Row(rows, number, cuts), whole.sums.load(number, 0) > 0, kl.zeros(i32)
    groups, items = _tabulate(row, tiles)
    results.report(number, good, part == 0)
    last = kl.minimum((part + 1) * _DRAWS_PER_TASK, results.indices.shape[1])
    for start in kl.loop(part * _DRAWS_PER_TASK, last, _LANES):
        counters = (start + kl.iota(i64, _LANES)) * COUNTERS_PER_DRAW
        for_item, chosen = row.uniforms(counters + 1)[0], kl.var(kl.constant(NO_DRAW, i32, _LANES))
        with kl.when(good & (rows.length <= GROUP)):
            chosen.set(_search(items, zero, GROUP, for_item))
        with kl.when(good & (rows.length > GROUP)):
            for_tile, for_group = row.uniforms(counters)
            with kl.when(rows.length <= TILE):
                chosen.set(_search(groups, zero, GROUPS, for_group))
            with kl.otherwise():
                tile = _choose_tiles(Section(tiles.ends[number], kl.zeros(number.dtype)), for_tile)
                chosen.set(_search(groups, tile, GROUPS, for_group))
            chosen.set(_search(items, chosen.get(), GROUP, for_item))
        for span in kl.spans(kl.minimum(start + _LANES, last), _LANES, start):
            results.indices.store(number, span, chosen.get().to(i64))


def launch(rows: Rows, levels: Sequence[Level], cuts: object, results: Results) -> Launch:
    count, samples = results.indices.shape
    parts = ceil_div(samples, _DRAWS_PER_TASK)
    return Launch(draw_vectors_simd(rows, *levels, cuts, results, parts), count * parts)

"""Drawing with replacement: down the levels to a tile, to a group within it, and to a weight.

Each step has a random number and a scale of its own, so small probabilities keep their precision.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i64
from polykern.core.integers import ceil_div, floor_power_of_two
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling.rows import NO_DRAW, TILE, Row, Rows, greater
from polykern.ops.sampling.tiles import Level
from polykern.runtime.plans import Launch

SECTION = 2048
GROUP = 16
GROUPS = TILE // GROUP

_RUN = 4
_UNIT = 2.0**51
"""What a section's heaviest entry counts as, so that the section's total fits 62 bits."""
COUNTERS_PER_DRAW = 4
_DRAWS_PER_CPU_TASK = 512
FEW_DRAWS = 32
"""The task that finishes a row's sums takes up to this many draws itself, which saves a launch."""
_MOST_TABULATED_TILES, _MOST_TABULATED_DRAWS = 16, 128
"""On a GPU it takes more from a row of few tiles, whose `Shortcuts` fit in shared memory."""


class Shortcuts(NamedTuple):
    """Tables that repay many draws from one row. They change no result."""

    groups: Any
    """The mass of each group of each tile."""
    guide: Any
    """For each of as many equal slots as a section has tiles, the first tile that reaches it.
    A row of few tiles may have none."""


class Results(NamedTuple):
    indices: Any
    """(rows, samples)"""
    faults: Any
    """Whether each row is bad, or None."""
    logprobs: Any = None
    """Like the indices, if `_draw` is to give them."""

    def report(self, row: kl.Value, good: kl.Value, mask: kl.Condition) -> None:
        if self.faults is not None:
            self.faults.store(row, (~good).to(kl.u8), mask=mask)


@kl.kernel
def total_sections(
    rows: Rows,
    levels: Sequence[Level],
    cuts: kl.In | None,
    results: Results | None,
    *,
    depth: int,
    run: int,
    tabulates: bool = False,
) -> None:
    number, section = kl.divmod(kl.task_id(), levels[depth + 1].peaks.shape[1])
    row = Row(rows, number, cuts)
    shortcuts = _tabulate(row, levels[0]) if tabulates else None
    total_section(row, levels, depth, section, results, run, shortcuts)


def _tabulate(row: Row, tiles: Level) -> Shortcuts:
    """A row of few tiles has its groups weighed by its own task, with a thread for each."""
    groups = kl.local(row.rows.real, _MOST_TABULATED_TILES, GROUPS, aligned=GROUPS)
    for number in kl.loop(prefix.thread(), tiles.peaks.shape[1] * GROUPS, kl.thread_count()):
        tile, group = kl.divmod(number, GROUPS)
        masses = row.masses(row.values([number * GROUP], GROUP), tiles.peaks.load(row.number, tile))
        groups.store(tile, group, kl.sum(masses))
    shape = tiles.peaks.shape[0], *groups.shape
    return Shortcuts(replace(groups, shape=shape, strides=(0, GROUPS, 1)), None)


def total_section(
    row: Row,
    levels: Sequence[Level],
    depth: int,
    section: kl.Value,
    results: Results | None,
    run: int = _RUN,
    shortcuts: Shortcuts | None = None,
) -> None:
    """Scan a section of one level, and enter it in the next. Given `results`, draw as well."""
    below, above = levels[depth], levels[depth + 1]
    rows, number, first = row.rows, row.number, section * SECTION
    last = kl.minimum(first + SECTION, below.peaks.shape[1])

    def entries(batch: kl.Value) -> tuple[kl.Span, kl.Value, kl.Value]:
        start = batch + prefix.thread() * run
        span = kl.Span(start, run, last - start)
        sums = below.sums.load(number, span)
        return span, kl.where(sums > 0, below.peaks.load(number, span), row.empty), sums

    held = [entries(first)] if kl.thread_count() > 1 else None  # a block has a section in registers

    def runs() -> Iterable[tuple[kl.Span, kl.Value, kl.Value]]:
        return held or map(entries, kl.loop(first, last, run))

    if results is not None:  # the searches are quicker in local memory
        size = kl.thread_count() * run if held else SECTION
        ends = kl.local(i64, size, aligned=run)
        below = below._replace(ends=replace(ends, shape=below.ends.shape, strides=(0, 1)))
        levels = [*levels[:depth], below, above]

    highest = kl.var(kl.constant(row.empty, rows.real, run))
    for _, peaks, _ in runs():
        highest.set(greater(highest.get(), peaks))
    peak = kl.block_reduce(kl.reduce(highest.get(), greater), greater)

    largest = kl.var(kl.zeros(rows.real, run))
    for _, peaks, sums in runs():
        largest.set(kl.maximum(largest.get(), row.masses(peaks, peak) * sums))
    heaviest = kl.block_reduce(kl.reduce(largest.get(), kl.maximum), kl.maximum)

    carried, scale = kl.var(kl.zeros(i64)), _UNIT / heaviest
    for span, peaks, sums in runs():
        scaled = kl.where(heaviest > 0, row.masses(peaks, peak) * sums * scale, 0.0)
        fixed = scaled.to(i64, saturate=False)
        bounds, total = prefix.prefix_sums([fixed[lane] for lane in range(run)], carried.get())
        below.ends.store(number, span, kl.vector(bounds[1:]))
        carried.set(total)
    with kl.when(prefix.thread() == 0):
        above.peaks.store(number, section, peak)
        above.sums.store(number, section, carried.get().to(rows.real) * (1 / _UNIT) * heaviest)

    if results is not None:
        prefix.synchronise()
        for sample in kl.loop(prefix.thread(), results.indices.shape[1], kl.thread_count()):
            _draw(row, levels, shortcuts, results, sample)


@kl.kernel
def draw_samples(
    rows: Rows,
    levels: Sequence[Level],
    cuts: kl.In | None,
    shortcuts: Shortcuts | None,
    results: Results,
) -> None:
    for item in each_item(math.prod(results.indices.shape)):
        number, sample = kl.divmod(item, results.indices.shape[1])
        _draw(Row(rows, number, cuts), levels, shortcuts, results, sample)


@kl.kernel
def make_shortcuts(rows: Rows, tiles: Level, cuts: kl.In | None, shortcuts: Shortcuts) -> None:
    for item in each_item(math.prod(tiles.peaks.shape)):
        number, tile = kl.divmod(item, tiles.peaks.shape[1])
        masses = _group_masses(Row(rows, number, cuts), tile, tiles.peaks.load(number, tile))
        shortcuts.groups.store(number, tile, 0, masses)
        section = Section(tiles.ends[number], tile // SECTION)
        reaching = prefix.first_above(
            lambda at, section=section: section.slot(section.ends.load(at)),  # type: ignore[misc]
            0,
            section.size - 1,
            tile % SECTION - 1,
        )
        shortcuts.guide.store(number, tile, reaching.to(kl.u16))


def each_item(items: kl.Index, cpu_step: int = 1) -> Iterator[kl.Value]:
    """`kl.each` for `launch_items`, whose items take longer than most."""
    if kl.target().model == "simt":
        return kl.each(items)
    first = kl.task_id() * _DRAWS_PER_CPU_TASK
    return kl.loop(first, kl.minimum(first + _DRAWS_PER_CPU_TASK, items), cpu_step)


def launch_items(items: int, kernel: Any, target: Target) -> Launch:
    if target.model == "simt":
        return Launch(kernel, ceil_div(items, 4 * WARP), 4 * WARP)
    return Launch(kernel, ceil_div(items, _DRAWS_PER_CPU_TASK))


class Section:
    def __init__(self, ends: kl.In, number: kl.Value) -> None:
        self.first = number * SECTION
        self.size = kl.minimum(ends.shape[0] - self.first, SECTION)
        self.ends = ends.at(self.first)
        self.total = self.ends.load(self.size - 1)

    def slot(self, point: kl.Value) -> kl.Value:
        slots_per_unit = self.size.to(f64) / kl.maximum(self.total, 1).to(f64)
        slot = (point.to(f64) * slots_per_unit).to(self.size.dtype, saturate=False)
        return kl.minimum(slot, self.size - 1)

    def point(self, uniform: kl.Value) -> kl.Value:
        return kl.minimum((uniform * self.total.to(f64)).to(i64, saturate=False), self.total - 1)

    def choose(self, uniform: kl.Value, guide: kl.In | None) -> kl.Value:
        point, low, high = self.point(uniform), kl.zeros(self.size.dtype), self.size - 1
        if guide is not None:
            slot, guide = self.slot(point), guide.at(self.first)
            low = guide.load(slot).to(low.dtype)
            high = kl.where(slot < high, guide.load(kl.minimum(slot + 1, high)).to(low.dtype), high)
        return self.first + prefix.first_above(self.ends.load, low, high, point)


def _group_masses(row: Row, tile: kl.Value, peak: kl.Value) -> kl.Value:
    # A GPU's thread waits once for each step, so it takes fewer and wider ones.
    found, step = kl.var(kl.zeros(peak.dtype, GROUPS)), 4 if kl.thread_count() > 1 else 2
    for start in kl.loop(tile * TILE, (tile + 1) * TILE, step * GROUP):
        masses = row.masses(row.values([start], step * GROUP), peak)
        sums = [kl.sum(masses[at : at + GROUP]) for at in range(0, masses.lanes, GROUP)]
        found.set(kl.concat([found.get()[step:], kl.vector(sums)]))
    return found.get()


def _choose_lane(masses: kl.Value, uniform: kl.Value, index: kl.DType) -> kl.Value:
    """Never a lane of no mass, even if the product rounds up to the total."""
    wide = masses.to(f64)
    *ends, total = itertools.accumulate([wide[lane] for lane in range(wide.lanes)], operator.add)
    before = kl.vector([*ends, total])
    return kl.sum(((before <= uniform * total) & (before < total)).to(index))


def _draw(
    row: Row,
    levels: Sequence[Level],
    shortcuts: Shortcuts | None,
    results: Results,
    sample: kl.Value,
) -> None:
    number, first = row.number, sample.to(i64) * COUNTERS_PER_DRAW
    uniforms = (each for call in itertools.count() for each in row.uniforms(first + call))
    good, chosen = levels[-1].sums.load(number, 0) > 0, kl.var(NO_DRAW)
    with kl.when(good):
        tile = kl.zeros(sample.dtype)
        for level in levels[-2::-1]:
            guides = shortcuts.guide if shortcuts and level is levels[0] else None
            guide = None if guides is None else guides[number]
            tile = Section(level.ends[number], tile).choose(next(uniforms), guide)
        peak = levels[0].peaks.load(number, tile)
        if shortcuts is None:
            groups = _group_masses(row, tile, peak)
        else:
            groups = shortcuts.groups.load(number, tile, 0, lanes=GROUPS)
        start = tile * TILE + _choose_lane(groups, next(uniforms), tile.dtype) * GROUP
        masses = row.masses(row.values([start], GROUP), peak)
        chosen.set(start + _choose_lane(masses, next(uniforms), tile.dtype))
    results.indices.store(number, sample, chosen.get().to(i64))
    results.report(number, good, sample == 0)
    if results.logprobs is not None:
        whole = [array.load(number, 0) for array in levels[-1][:2]]
        results.logprobs.store(number, sample, row.logprob(chosen.get(), *whole))


def _section_task(entries: int, target: Target) -> tuple[int, int]:
    """Its threads, and how many entries each takes at a time."""
    if target.model != "simt":
        return 1, _RUN
    wanted = next(n for n in (WARP, 256, SECTION // _RUN) if n * _RUN >= min(entries, SECTION))
    threads = min(wanted, floor_power_of_two(target.threads))
    return threads, _RUN * wanted // threads


def may_tabulate(length: int, samples: int, target: Target) -> bool:
    if target.model != "simt":
        return False
    return length <= _MOST_TABULATED_TILES * TILE and samples <= _MOST_TABULATED_DRAWS


def total_levels(
    rows: Rows, levels: Sequence[Level], cuts: View | None, results: Results | None, target: Target
) -> list[Launch]:
    """Fill every level above the tiles. With `results`, each row's last task also draws."""
    launches = []
    for depth, (below, above) in enumerate(itertools.pairwise(levels)):
        threads, run = _section_task(below.peaks.shape[1], target)
        if results is not None and above is levels[-1]:
            tabulates = results.indices.shape[1] > FEW_DRAWS
            kernel = total_sections(
                rows, levels, cuts, results, depth=depth, run=run, tabulates=tabulates
            )
        else:
            pair = below, above._replace(ends=None)
            kernel = total_sections(rows, pair, None, None, depth=0, run=run)
        launches.append(Launch(kernel, above.peaks.size, threads))
    return launches

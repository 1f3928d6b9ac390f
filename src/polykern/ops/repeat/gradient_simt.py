"""The gradient of repeating on a GPU. A block sums the slices that start within its piece.

Its threads form rows of `across` threads, side by side on the columns. One row sums a short slice,
the rows of a warp share a longer one, and the whole block shares the longest. Who sums what depends
only on the counts, so the result is the same every time.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import i64
from polykern.core.integers import ceil_div, clamp, common_factor, floor_power_of_two
from polykern.core.targets import WARP, Target
from polykern.ops import prefix
from polykern.ops.repeat import staging
from polykern.ops.repeat.counts import THREADS, TILE, Counts, longest_count, pieces, slice_at
from polykern.ops.repeat.layout import Share, Task, load, slab, this_task
from polykern.ops.repeat.op import gradient, with_counts
from polykern.ops.repeat.simt import block_elements, power_of_two_span
from polykern.ops.repeat.subtotals import Subtotals, plan_subtotals
from polykern.ops.scratch import Scratch
from polykern.runtime.operators import Call
from polykern.runtime.plans import Launch, Plan

_TERMS_PER_THREAD = 32
"""A slice goes to a larger team once each thread would have more terms than this."""
_CHUNKS_PER_PROCESSOR = 4
_BATCHES_PER_BLOCK = 64


class Team(NamedTuple):
    """`threads` threads in rows of `across`, each thread with `lanes` columns."""

    threads: int
    across: int
    lanes: int

    @property
    def rows(self) -> int:
        return self.threads // self.across

    @property
    def row(self) -> kl.Value:
        return kl.thread_id() % self.threads // self.across

    @property
    def longest(self) -> int:
        return self.rows * _TERMS_PER_THREAD

    def columns(self, task: Task) -> Iterator[tuple[list[Any], Any]]:
        """This thread's column, if there are any, and whether it is real or a repeated one."""
        if isinstance(task.columns, int):
            yield [], True
            return
        for first in kl.loop(0, task.columns, self.across * self.lanes):
            column = first + kl.thread_id() % self.across * self.lanes
            inside = kl.minimum(column, task.columns - self.lanes)
            yield [task.first_column + inside], column < task.columns

    def batch(
        self, array: kl.In, column: list[Any], first: kl.Value, end: kl.Value, loads: int
    ) -> kl.Value:
        """The sum of some of this thread's terms, which are loaded all at once."""
        real = kl.compute_dtype(array.dtype)
        steps = range(0, loads * self.rows, self.rows)
        if array.ndim == 1 + len(column):
            near = array.at(first, *column)
            places = [(step, *[0] * len(column)) for step in steps]
            terms = [near.load(*at, lanes=self.lanes, mask=at[0] < end - first) for at in places]
        else:
            terms = [load(array, first + step, *column, mask=first + step < end) for step in steps]
        return sum((term.to(real) for term in terms[1:]), terms[0].to(real))

    def add(self, column: list[Any], array: kl.In, start: kl.Value, end: kl.Value) -> kl.Value:
        """This thread's part of a sum over positions."""
        loads = 4 if self.lanes > 2 else 16 if self.threads == THREADS else 8
        zero, step = kl.zeros(kl.compute_dtype(array.dtype), self.lanes), loads * self.rows
        total = kl.var(zero)
        if self.threads < THREADS:
            for first in kl.loop(start + self.row if self.rows > 1 else start, end, step):
                total.add(self.batch(array, column, first, end, loads))
            return total.get()
        for block in kl.loop(start + self.row, end, step * _BATCHES_PER_BLOCK):
            subtotal = kl.var(zero)
            for first in kl.loop(block, kl.minimum(block + step * _BATCHES_PER_BLOCK, end), step):
                subtotal.add(self.batch(array, column, first, end, loads))
            total.add(subtotal.get())
        return total.get()

    def combine(self, part: kl.Value) -> kl.Value:
        """The sum over the team's rows, in its first row."""
        lane, distance = kl.thread_id() % WARP, self.across
        while distance < min(self.threads, WARP):
            part, distance = part + kl.exchange(part, lane ^ distance), distance * 2
        if self.threads <= WARP:
            return part
        parts = kl.local(part.dtype, THREADS // WARP, self.across, self.lanes)
        parts.store(kl.thread_id() // WARP, lane, 0, part, mask=lane < self.across)
        kl.barrier()
        total = kl.var(kl.zeros(part.dtype, self.lanes))
        for warp in kl.loop(parts.shape[0]):
            total.add(parts.load(warp, lane % self.across, 0, lanes=self.lanes))
        kl.barrier()
        return total.get()


@kl.kernel
def sum_slices(
    dy: kl.In,
    dx: kl.Out,
    subtotals: Subtotals | None,
    owners: kl.Out | None,
    counts: Counts,
    share: Share,
    *,
    depth: int,
    teams: tuple[Team, ...],
) -> None:
    """The stretches are the pieces and then the chunks, which so hide the pieces' long waits."""
    task = this_task(share, dx, depth)
    if subtotals is None or owners is None:
        _sum_stretch(dy, dx, None, counts, task, share.span, depth, teams)
        return
    number = task.stretch - (share.stretches - owners.shape[0])
    with kl.when(number < 0):
        _sum_stretch(dy, dx, subtotals.chunk, counts, task, share.span, depth, teams)
    with kl.otherwise():
        _sum_chunk(dy, subtotals, owners, counts, task._replace(stretch=number), depth, teams[-1])


def _sum_chunk(
    dy: kl.In,
    subtotals: Subtotals,
    owners: kl.Out,
    counts: Counts,
    task: Task,
    depth: int,
    team: Team,
) -> None:
    """A huge slice's first chunk is given its number and how many parts it has. Others get 0s."""
    chunk, low = subtotals.chunk, task.stretch * subtotals.chunk
    owner = kl.var(kl.zeros(low.dtype, 2))
    tile = prefix.first_above(lambda tile: counts.base(tile + 1), 0, counts.tiles - 1, low)
    with kl.when(counts.base(tile + 1) - counts.base(tile) >= chunk):
        source, start, end = slice_at(counts.thread_bounds(tile), low)
        with kl.when(end - start >= chunk):
            part = subtotals.part(task.stretch, start, end)
            for outer in task.each_outer():
                for column, real in team.columns(task):
                    total = team.combine(team.add(column, slab(dy, outer, depth), *part))
                    leads = (team.row == 0) & real
                    subtotals.sums.store(outer, task.stretch, *column, total, mask=leads)
            parts = kl.where(part[0] == start, kl.divmod(end - low + chunk - 1, chunk)[0], 0)
            owner.set(kl.vector([tile * TILE + source, parts]))
    leads = (kl.thread_id() == 0) & (task.first_outer == 0) & (task.first_column == 0)
    owners.store(task.stretch, 0, owner.get().to(owners.dtype), mask=leads)


@kl.kernel
def sum_parts(
    sums: kl.In, owners: kl.In, dx: kl.Out, share: Share, *, depth: int, team: Team
) -> None:
    task = this_task(share, dx, depth)
    source, parts = (owners.load(task.stretch, field).to(task.stretch.dtype) for field in range(2))
    with kl.when(parts > 0):
        for outer in task.each_outer():
            for column, real in team.columns(task):
                total = team.combine(
                    team.add(column, sums[outer], task.stretch, task.stretch + parts)
                )
                leads = (team.row == 0) & real
                slab(dx, outer, depth).store(source, *column, total.to(dx.dtype), mask=leads)


def _sum_stretch(
    dy: kl.In,
    dx: kl.Out,
    huge: kl.Value | None,
    counts: Counts,
    task: Task,
    span: kl.Value,
    depth: int,
    teams: tuple[Team, ...],
) -> None:
    """Slices of `huge` copies or more are left to the chunks."""
    run = TILE // THREADS
    if dy.ndim == dx.ndim == depth + 1:
        staging.ration_registers(dy)
        found = staging.short_tile_or_piece(counts, task.stretch, span, merged=True)
    else:
        found = _piece(counts, task.stretch, span)
    for tile, low, high, short in found:
        if short:
            for outer in task.each_outer():
                scan = functools.partial(counts.short_bounds, tile)
                sums = staging.add_up(slab(dy, outer, depth), scan, low, high).to(dx.dtype)
                slab(dx, outer, depth).store(tile * TILE + kl.thread_id() * run, sums)
        else:
            _sum_piece(dy, dx, huge, counts, task, (tile, low, high), depth, teams)


def _piece(
    counts: Counts, number: kl.Value, span: kl.Value
) -> Iterator[tuple[kl.Value, kl.Value, kl.Value, bool]]:
    tile, low, high = counts.piece(number, span, merged=True)
    with kl.when(low < high):
        yield tile, low, high, False


def _sum_piece(
    dy: kl.In,
    dx: kl.Out,
    huge: kl.Value | None,
    counts: Counts,
    task: Task,
    piece: tuple[kl.Value, kl.Value, kl.Value],
    depth: int,
    teams: tuple[Team, ...],
) -> None:
    (tile, low, high), run = piece, TILE // THREADS
    starts = kl.local(counts.size.dtype, TILE + 1, aligned=run)
    bounds = counts.thread_bounds(tile)
    starts.store(kl.thread_id() * run, kl.vector(bounds[:-1]))
    starts.store(TILE, bounds[-1], mask=kl.thread_id() == THREADS - 1)
    longest = longest_count(bounds)

    slices = kl.minimum(counts.length - tile * TILE, TILE)
    first, last = kl.var(0), kl.var(slices)
    with kl.when((low > counts.merged_base(tile)) | (high < counts.merged_base(tile + 1))):
        for edge, place in (first, low), (last, high):
            before = place - tile * TILE - 1
            edge.set(prefix.first_above(lambda at: starts.load(at) + at, 0, slices, before))

    def finish(team: Team, outer: Any, source: kl.Value, start: Any, end: Any) -> None:
        for column, real in team.columns(task):
            total = team.add(column, slab(dy, outer, depth), start, end)
            leads = (team.rows == 1 or team.row == 0) & real
            total = team.combine(total).to(dx.dtype)
            slab(dx, outer, depth).store(tile * TILE + source, *column, total, mask=leads)

    small, owned = teams[0], last.get() - first.get()
    items = owned * task.outers
    for item in kl.loop(kl.thread_id() // small.threads, items, THREADS // small.threads):
        outer, source = kl.divmod(item, owned) if depth else (0, item)
        source += first.get()
        start, end = starts.load(source), starts.load(source + 1)
        with kl.when(end - start <= small.longest):
            finish(small, task.first_outer + outer, source, start, end)

    for smaller, team in itertools.pairwise(teams):
        with kl.when((longest > smaller.longest) & (owned > 0)):
            most = team.longest if team.threads < THREADS else None if huge is None else huge - 1
            for found in _long_slices(starts, first.get(), last.get(), smaller.longest, most, team):
                for outer in task.each_outer():
                    finish(team, outer, *found)


def _long_slices(
    starts: kl.In, first: kl.Value, last: kl.Value, above: int, most: kl.Index | None, team: Team
) -> Iterator[tuple[kl.Value, kl.Value, kl.Value]]:
    """A team's share of the slices that suit it. Probes `above` positions apart miss none."""
    teams, origin = THREADS // team.threads, starts.load(first)
    reach = (starts.load(last - 1) - origin) // teams + 1
    low = origin + kl.thread_id() // team.threads * reach
    stop = kl.minimum(low + reach + above, starts.load(last))
    probe = kl.var(low)
    for _ in kl.loop_while(lambda: probe.get() < stop):
        source = prefix.first_above(starts.at(1).load, first, last - 1, probe.get())
        start, end = starts.load(source), starts.load(source + 1)
        suits = (end - start > above) & (most is None or end - start <= most)
        with kl.when(suits & kl.within(start - low, reach)):
            yield source, start, end
        probe.set(kl.maximum(probe.get() + above, end))


@gradient.planner("simt")
def by_teams(call: Call, target: Target) -> Plan:
    layout, counts = call.layout, call.counts
    lanes = common_factor(target.lanes(layout.read.dtype), layout.columns)
    dy, dx = (view.aligned(lanes if layout.has_columns else 8) for view in layout[:2])
    depth = layout.depth
    across = min(floor_power_of_two(2 * layout.columns // lanes - 1), WARP)
    sizes = sorted({across, WARP, THREADS})
    teams = tuple(Team(threads, across, lanes) for threads in sizes)

    positions, width = counts.size + counts.length, min(layout.columns, across * lanes)
    elements = 2 * block_elements(layout, positions, target)
    span = power_of_two_span(elements // width, positions)
    # A block should have slices for all its rows, which takes more columns or outer indices.
    spare = max(elements // (width * span), 1)
    width = min(width * spare, layout.columns)
    outers = clamp(elements // (width * span), 1, layout.outers)
    stretches = pieces(counts, span, merged=True)
    share = Share(outers, span, width, layout.outers, stretches, layout.columns)

    blocks = ceil_div(_CHUNKS_PER_PROCESSOR * target.processors, math.prod(share.groups))
    # Only the largest team leaves slices to the chunks.
    chunk = max(ceil_div(counts.size, blocks), span // 8, teams[-2].longest + 1)
    subtotals = plan_subtotals(layout, counts, chunk)
    if subtotals is None:
        kernel = sum_slices(dy, dx, None, None, counts, share, depth=depth, teams=teams)
        return with_counts(call, target, Launch(kernel, share.tasks, THREADS))
    scratch, number = Scratch(), subtotals.sums.shape[1]
    sums = scratch.take(subtotals.sums.dtype, *subtotals.sums.shape)
    subtotals, owners = subtotals._replace(sums=sums), scratch.take(i64, number, 2)
    both, chunks = (share._replace(stretches=n) for n in (stretches + number, number))
    first = sum_slices(dy, dx, subtotals, owners, counts, both, depth=depth, teams=teams)
    last = sum_parts(sums, owners, dx, chunks, depth=depth, team=teams[-1])
    launches = Launch(first, both.tasks, THREADS), Launch(last, chunks.tasks, THREADS)
    return with_counts(call, target, *launches, scratch=[scratch.whole()])

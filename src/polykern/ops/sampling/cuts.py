"""Finding where a row's best items end, without sorting it: a radix selection.

Each step makes a histogram of the next eight bits of the items that are still in doubt, and keeps
the bin in which the count, or the mass, reaches its goal. Keys come first and then, among ties,
indices. Tiles whose best key is already out are skipped. Histograms hold integers, so the cut
depends neither on the order of the additions nor on how the work is shared.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i64, u32, u64
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import exact
from polykern.ops.sampling.rows import TILE, TOP_P_SLACK, Cut
from polykern.runtime.plans import Launch

BINS = 256

_DIGIT_BITS = 8
_THREADS = 256
_SHORT_ROW = 1024
_ITEMS_PER_PART = 2048
_CPU_ITEMS_PER_PART = 1 << 17
_MOST_SHARED_CPU_ROWS = 8

# A ranking is a tuple of arrays with `key_bits`, `length` and `tiles`, whose `row(number)` has
#   good                     whether the row can be drawn from
#   count                    how many items to keep, or `fraction`, how much of the mass
#   tile_keys(start, lanes)  the best key in each tile
#   items(start, lanes)      the keys of some items, and a function that gives their masses


def mass_to_keep(total: kl.Value, fraction: kl.Value) -> kl.Value:
    return (total.to(f64) * (fraction * TOP_P_SLACK)).to(i64, saturate=False) + 1


def item_lanes() -> int:
    return TILE // WARP if kl.target().model == "simt" else 8


def runs_of(tile: kl.Value, length: kl.Value) -> Iterable[kl.Value]:
    """Where this thread's runs of items start. On a GPU a warp has a tile, and a thread one run."""
    if kl.target().model == "simt":
        return [tile * TILE + kl.thread_id() % WARP * item_lanes()]
    return kl.loop(tile * TILE, kl.minimum((tile + 1) * TILE, length), item_lanes())


def live_items(row: Any, cut: Cut, length: kl.Value, *share: kl.Index) -> Iterator[kl.Value]:
    for tile in live_tiles(row, cut, length, *share):
        yield from runs_of(tile, length)


def live_tiles(
    row: Any, cut: Cut, length: kl.Value, part: kl.Index, parts: kl.Index
) -> Iterator[kl.Value]:
    """Those of a part's tiles whose best item the cut keeps."""
    tiles = (length + TILE - 1) // TILE
    if kl.target().model != "simt":
        share = kl.divmod(tiles + parts - 1, parts)[0]
        for tile in kl.loop(part * share, kl.minimum((part + 1) * share, tiles)):
            with kl.when(cut.keeps(row.tile_keys(tile, 1), tile * TILE)):
                yield tile
        return
    # The lanes of a warp test a tile each, and then all go through those that passed.
    warp, lane = kl.divmod(part * kl.thread_count() + kl.thread_id(), WARP)
    warps = parts * (kl.thread_count() // WARP)
    for first in kl.loop(warp, tiles, warps * WARP):
        mine = first + lane * warps
        live = cut.keeps(row.tile_keys(mine, 1), mine * TILE)
        waiting = kl.var(kl.warp_reduce(live.to(u32) << lane.to(u32), operator.or_))
        for _ in kl.loop_while(lambda waiting=waiting: waiting.get() != 0):  # type: ignore[misc]
            yield first + exact.take_lowest_bit(waiting).to(first.dtype) * warps


class Histogram:
    """A task's counts and masses. A GPU's threads share several copies, to collide less."""

    def __init__(self, weighted: bool, copies: int = 8) -> None:
        self._shared = kl.thread_count() > 1
        self._copies = copies if kl.thread_count() > WARP else 1
        # Shared memory adds only 32 bits natively, so there a mass is two words.
        fields = 1 + weighted * (1 + self._shared)
        self._bins = kl.local(u32 if self._shared else i64, fields, BINS, self._copies, aligned=4)

    def clear(self) -> None:
        prefix.synchronise()
        for digit in kl.loop(prefix.thread(), BINS, kl.thread_count()):
            for field in range(self._bins.shape[0]):
                self._bins.store(field, digit, 0, kl.zeros(self._bins.dtype, self._copies))
        prefix.synchronise()

    def add(self, digit: kl.Value, mass: kl.Value | None) -> None:
        bins = self._bins
        if not self._shared:
            for field, amount in enumerate(
                [kl.constant(1, i64), *([] if mass is None else [mass])]
            ):
                bins.store(field, digit, 0, bins.load(field, digit, 0) + amount)
            return
        copy = kl.thread_id() % self._copies
        bins.atomic("add", 0, digit, copy, 1)
        if mass is not None:
            low = mass.to(u32)
            carry = bins.atomic("add", 1, digit, copy, low) + low < low
            bins.atomic("add", 2, digit, copy, (mass >> 32).to(u32) + carry.to(u32))

    def read(self, digit: kl.Value) -> tuple[kl.Value, kl.Value]:
        """A bin's count, and its measure: the mass if there is one, or the count again."""
        count, *mass = [
            kl.sum(self._bins.load(field, digit, 0, lanes=self._copies).to(i64))
            for field in range(self._bins.shape[0])
        ]
        if len(mass) == 2:
            return count, mass[0] + (mass[1] << 32)
        return count, mass[0] if mass else count


class _Search:
    """The state of one row's selection, which all the threads of a task hold alike."""

    def __init__(self, ranking: Any, number: kl.Value, cuts: kl.Out, goal: str) -> None:
        self.row, self.number, self.cuts, self.goal = ranking.row(number), number, cuts, goal
        self.size = ranking.tiles if goal == "tiles" else ranking.length
        self.key_steps: int = ranking.key_bits // _DIGIT_BITS
        self.floor = Cut.of_all() if goal == "tiles" else Cut.load(cuts, number)
        self.weighted = goal == "mass"
        needless = self.row.fraction >= 1 if self.weighted else self.row.count >= self.size.to(i64)
        # The least key in doubt; likewise for indices, counted backwards; and what is still owed.
        self.key, self.rank, self.owed = (kl.var(kl.zeros(i64)) for _ in range(3))
        self.done = kl.var((needless | ~self.row.good).to(i64))
        self.state = self.key, self.rank, self.owed, self.done

    def _shift(self, step: kl.Value, steps: kl.Value) -> kl.Value:
        end = kl.where(step < self.key_steps, self.key_steps, steps)
        return ((end - 1 - step) * _DIGIT_BITS).to(u64)

    def _last_index(self, steps: kl.Value) -> kl.Value:
        return (1 << ((steps - self.key_steps) * _DIGIT_BITS).to(i64)) - 1

    def cut(self, steps: kl.Value) -> Cut:
        """What keeps every item that is accepted or in doubt."""
        key, index = self.key.get().bitcast(u64), self._last_index(steps) - self.rank.get()
        floor = self.floor
        stricter = (key > floor.key) | ((key == floor.key) & (index < floor.last))
        return Cut(kl.where(stricter, key, floor.key), kl.where(stricter, index, floor.last))

    def tally(self, into: Histogram, step: kl.Value, steps: kl.Value, *share: kl.Index) -> None:
        lanes, (part, parts) = item_lanes(), share
        cut, shift, by_key = self.cut(steps), self._shift(step, steps), step < self.key_steps
        low = kl.where(by_key, self.key.get(), self.rank.get()).bitcast(u64)
        highest = self.key.get().bitcast(u64) + kl.where(by_key, (BINS << shift) - 1, 0)
        into.clear()
        if self.goal == "tiles":
            first = (part * kl.thread_count() + prefix.thread()) * lanes
            starts = kl.loop(first, self.size, parts * kl.thread_count() * lanes)
        else:
            starts = live_items(self.row, cut, self.size, part, parts)
        for start in starts:
            masses: Any
            if self.goal == "tiles":
                keys, masses = self.row.tile_keys(start, lanes), None
            else:
                keys, masses = self.row.items(start, lanes)
            in_doubt = cut.keeps(keys, start) & (keys <= highest.to(keys.dtype))
            with kl.when(exact.any_lane(in_doubt)):
                ranks = self._last_index(steps) - start.to(i64) - kl.iota(i64, lanes)
                digits = kl.where(by_key, keys.to(u64), ranks.bitcast(u64)) - low >> shift
                amounts = masses() if self.weighted else None
                for lane in range(lanes):
                    with kl.when(in_doubt[lane] & (digits[lane] < BINS)):
                        into.add(
                            digits[lane].to(start.dtype), None if amounts is None else amounts[lane]
                        )
        prefix.synchronise()

    def narrow(
        self, read: Callable[[kl.Value], tuple[kl.Value, ...]], step: kl.Value, steps: kl.Value
    ) -> None:
        ends = kl.local(i64, BINS)
        total = prefix.scan_into(ends, BINS, lambda place: read(BINS - 1 - place)[1])
        prefix.synchronise()
        goal = mass_to_keep(total, self.row.fraction) if self.weighted else self.row.count
        owed = kl.where(step == 0, goal, self.owed.get())
        place = prefix.first_above(ends.load, 0, BINS - 1, owed - 1)
        count, measure = read(BINS - 1 - place)
        left = owed - (ends.load(place) - measure)
        bits = (BINS - 1 - place).to(i64) << self._shift(step, steps).to(i64)
        self.key.add(kl.where((step < self.key_steps) & (owed < total), bits, 0))
        self.rank.add(kl.where((step >= self.key_steps) & (owed < total), bits, 0))
        self.owed.set(left)
        self.done.set(((owed >= total) | (left == measure) | (count == 1)).to(i64))

    def finish(self, steps: kl.Value) -> None:
        cut = self.cut(steps)
        prefix.synchronise()
        (cut.over_items() if self.goal == "tiles" else cut).store(self.cuts, self.number)


@kl.kernel
def find_cut(ranking: Any, cuts: kl.Out, steps: kl.Value, *, goal: str) -> None:
    cut_row(ranking, kl.task_id(), cuts, steps, goal)


def cut_row(ranking: Any, number: kl.Value, cuts: kl.Out, steps: kl.Value, goal: str) -> None:
    """One task takes every step of one row."""
    search = _Search(ranking, number, cuts, goal)
    histogram, step = Histogram(search.weighted), kl.var(0)
    for _ in kl.loop_while(lambda: (search.done.get() == 0) & (step.get() < steps)):
        search.tally(histogram, step.get(), steps, 0, 1)
        search.narrow(histogram.read, step.get(), steps)
        step.add(1)
    search.finish(steps)


class Meeting(NamedTuple):
    """Where the tasks that share a long row leave their work for the next launch."""

    histograms: Any
    """(rows, turns, BINS, 2)"""
    states: Any
    """(rows, turns, 4)"""


@kl.kernel
def find_cut_in_turns(
    ranking: Any,
    cuts: kl.Out,
    meeting: Meeting,
    steps: kl.Value,
    turn: kl.Value,
    parts: kl.Value,
    *,
    goal: str,
) -> None:
    """Step s has its histogram cleared in turn s, filled in the next, and read in the one after."""
    number, part = kl.divmod(kl.task_id(), parts)
    search = _Search(ranking, number, cuts, goal)
    histograms, states = meeting.histograms[number], meeting.states[number]
    with kl.when(turn >= 2):
        for field, variable in enumerate(search.state):
            variable.set(states.load(turn - 1, field))
        with kl.when(search.done.get() == 0):
            whole = histograms[turn - 2]
            search.narrow(lambda at: (whole.load(at, 0), whole.load(at, 1)), turn - 2, steps)
    with kl.when(part == 0):
        state = kl.vector([variable.get() for variable in search.state])
        states.store(turn, 0, state, mask=prefix.thread() == 0)
        for digit in kl.loop(prefix.thread(), BINS, kl.thread_count()):
            histograms.store(turn, digit, 0, kl.zeros(i64, 2))
    with kl.when((turn >= 1) & (turn <= steps) & (search.done.get() == 0)):
        histogram = Histogram(search.weighted)
        search.tally(histogram, turn - 1, steps, part, parts)
        for digit in kl.loop(prefix.thread(), BINS, kl.thread_count()):
            found = histogram.read(digit)
            with kl.when(found[0] > 0):
                for field, amount in enumerate(found):
                    histograms.atomic("add", turn - 1, digit, field, amount)
    with kl.when(turn > steps):
        search.finish(steps)


def parts_of_row(rows: int, size: int, target: Target) -> int:
    if target.model == "simt":
        return clamp(size // _ITEMS_PER_PART, 1, 4 * target.processors // rows)
    return max(size // _CPU_ITEMS_PER_PART, 1) if rows < _MOST_SHARED_CPU_ROWS else 1


def row_threads(size: int, target: Target) -> int:
    return 1 if target.model != "simt" else WARP if size <= _SHORT_ROW else _THREADS


def steps_for(ranking: Any, size: int) -> int:
    key_steps: int = ranking.key_bits // _DIGIT_BITS
    return key_steps + ceil_div(size.bit_length(), _DIGIT_BITS)


def select(
    ranking: Any, cuts: View, goal: str, take: Callable[..., View], target: Target
) -> list[Launch]:
    """Set each row of `cuts` to (key, index, 0).

    The goal "tiles" finds the best `count` tiles, in which the best `count` items must lie; "count"
    then finds those items. "mass" narrows the cut that stands.
    """
    rows, size = cuts.shape[0], ranking.tiles if goal == "tiles" else ranking.length
    steps = steps_for(ranking, size)
    parts, threads = parts_of_row(rows, size, target), row_threads(ranking.length, target)
    # Sharing a row takes a launch for every step, which only a very long row repays.
    if parts == 1 or size < _ITEMS_PER_PART * target.processors:
        return [Launch(find_cut(ranking, cuts, steps, goal=goal), rows, threads)]
    meeting = Meeting(take(i64, rows, steps + 2, BINS, 2), take(i64, rows, steps + 2, 4))
    kernel = functools.partial(find_cut_in_turns, ranking, cuts, meeting, steps, goal=goal)
    shares = [1, *[parts] * steps, 1]
    return [Launch(kernel(turn, n), rows * n, threads) for turn, n in enumerate(shares)]

"""The prefix sum that repeating and sampling share, and the search that inverts it.

It is for integers, so the order of the additions, which differs between devices, never shows.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import WARP

Combine = Callable[[kl.Value, kl.Value], kl.Value]
"""Associative, with zero as its identity."""

_MOST_ITEMS_PER_THREAD = 8


def thread() -> kl.Index:
    """The thread's number within its task, on any device."""
    return kl.thread_id() if kl.target().model == "simt" else 0


def synchronise() -> None:
    """Let a task's threads see what the others wrote, on any device."""
    if kl.target().model == "simt":
        kl.barrier()


def capped_sum(limit: kl.Index) -> Combine:
    """Addition that stops at `limit`. Twice the limit must fit the type."""
    return lambda left, right: kl.minimum(left + right, limit)


def _warp_scan(value: kl.Value, combine: Combine, width: int = WARP) -> kl.Value:
    lane = kl.thread_id() & (WARP - 1)
    for step in range((width - 1).bit_length()):
        value = combine(value, _from_below(value, lane, 1 << step))
    return value


def _from_below(value: kl.Value, place: kl.Value, distance: int) -> kl.Value:
    return kl.where(place >= distance, kl.exchange(value, (place - distance) & (WARP - 1)), 0)


def task_scan(value: kl.Value, combine: Combine = operator.add) -> tuple[kl.Value, kl.Value]:
    """One value a thread, combined over the threads before this one, and over them all."""
    if kl.thread_count() == 1:
        return kl.zeros(value.dtype), value
    warps = kl.thread_count() // WARP
    warp, lane = kl.divmod(kl.thread_id(), WARP)
    through = _warp_scan(value, combine)
    before = _from_below(through, lane, 1)
    if warps == 1:
        return before, kl.exchange(through, WARP - 1)
    totals = kl.local(value.dtype, warps)
    totals.store(warp, through, mask=lane == WARP - 1)
    kl.barrier()
    through_warp = _warp_scan(totals.load(kl.minimum(lane, warps - 1)), combine, warps)
    kl.barrier()  # so that a loop may come round and write the totals again
    return combine(_from_below(through_warp, warp, 1), before), kl.exchange(through_warp, warps - 1)


def prefix_sums(
    items: Sequence[kl.Value], first: kl.Index = 0, combine: Combine = operator.add
) -> tuple[list[kl.Value], kl.Value]:
    """Scan a task's items, of which each thread holds a run, starting from `first`.

    Gives the running total before each item and after the thread's last, and the task's total.
    """
    within_thread = list(itertools.accumulate(items, combine))
    before, total = task_scan(within_thread[-1], combine)
    origin = kl.zeros(total.dtype) + first
    before = combine(origin, before)
    return [before, *(combine(before, end) for end in within_thread)], combine(origin, total)


def scan_into(
    ends: kl.Out,
    size: kl.Index,
    item: Callable[[kl.Value], kl.Value],
    combine: Combine = operator.add,
    first: kl.Index = 0,
) -> kl.Value:
    """Have one task store the running totals of `item(0)` to `item(size - 1)`. Gives the last."""
    run = 1
    if isinstance(size, int) and kl.thread_count() > 1:
        run = min(ceil_div(size, kl.thread_count()), _MOST_ITEMS_PER_THREAD)
    carried = kl.var(kl.zeros(ends.dtype) + first)
    for batch in kl.loop(0, size, kl.thread_count() * run):
        places = [batch + thread() * run + step for step in range(run)]
        items = [kl.where(at < size, item(kl.minimum(at, size - 1)), 0) for at in places]
        bounds, total = prefix_sums(items, carried.get(), combine)
        for at, end in zip(places, bounds[1:], strict=True):
            ends.store(at, end, mask=at < size)
        carried.set(total)
    return carried.get()


def first_above(
    end: Callable[[kl.Value], kl.Value], low: kl.Index, high: kl.Index, value: kl.Index
) -> kl.Value:
    """The first place in [low, high) whose running total `end` exceeds `value`, or else `high`."""
    place, span = kl.var(low), kl.var(high - low)
    for _ in kl.loop_while(lambda: span.get() > 0):
        half = span.get() >> 1
        passed = end(place.get() + half) <= value
        place.set(kl.where(passed, place.get() + span.get() - half, place.get()))
        span.set(half)
    return place.get()

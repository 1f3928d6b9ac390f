"""Putting the winners of a race in their order of arrival, in place: a bitonic sort.

In this form of the network every comparison points the same way, so any length works. A row that
has too few winners is bad, and draws nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from polykern import lang as kl
from polykern.core.dtypes import i64
from polykern.core.integers import ceil_div, floor_power_of_two
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import quicksort
from polykern.ops.sampling.draws import Results
from polykern.ops.sampling.rows import NO_DRAW
from polykern.runtime.plans import Launch

_SMALL_BLOCK, _LARGE_BLOCK = 64, 2048


def _compare(
    pair: kl.Value,
    distance: kl.Value,
    mirrored: kl.Value,
    size: kl.Value,
    read: Callable[[kl.Value], kl.Value],
    write: Callable[[kl.Value, kl.Value], None],
) -> None:
    """One comparator, on entries of (key, index). A merge begins with a `mirrored` step."""
    low = pair + (pair & -distance)
    high = low ^ kl.where(mirrored, 2 * distance - 1, distance)
    with kl.when(high < size):
        first, second = read(low), read(high)
        swap = (second[0] > first[0]) | ((second[0] == first[0]) & (second[1] < first[1]))
        write(low, kl.where(swap, second, first))
        write(high, kl.where(swap, first, second))


@kl.kernel
def sort_blocks(race: Any, cuts: kl.In, results: Results, merging: kl.Value, *, block: int) -> None:
    """Sort each block or, when `merging`, take the steps of a larger merge that lie within it."""
    samples = results.indices.shape[1]
    number, part = kl.divmod(kl.task_id(), (samples + block - 1) // block)
    indices, size = (
        results.indices[number].at(part * block),
        kl.minimum(samples - part * block, block),
    )
    good, entries = cuts.load(number, 2) == samples.to(i64), kl.local(i64, block, 2, aligned=2)
    results.report(number, good, (part == 0) & (prefix.thread() == 0) & ~merging)
    with kl.when(good):
        for place in kl.loop(prefix.thread(), size, kl.thread_count()):
            index = indices.load(place)
            entries.store(place, 0, kl.vector([race.key(number, index), index]))
        half = kl.var(kl.where(merging, block // 2, 1))
        distance = kl.var(half.get())
        for _ in kl.loop_while(lambda: half.get() < kl.where(merging, block, size)):
            prefix.synchronise()
            for pair in kl.loop(prefix.thread(), kl.minimum(size, block // 2), kl.thread_count()):
                _compare(
                    pair,
                    distance.get(),
                    (distance.get() == half.get()) & ~merging,
                    size,
                    lambda place: entries.load(place, 0, lanes=2),
                    lambda place, entry: entries.store(place, 0, entry),
                )
            merged = distance.get() == 1
            half.set(kl.where(merged, 2 * half.get(), half.get()))
            distance.set(kl.where(merged, half.get(), distance.get() >> 1))
        prefix.synchronise()
    for place in kl.loop(prefix.thread(), size, kl.thread_count()):
        indices.store(place, entries.load(place, 1, mask=good, fill=NO_DRAW))


@kl.kernel
def merge_step(
    race: Any, indices: kl.Out, good: kl.In, pairs: kl.Value, distance: kl.Value, mirrored: kl.Value
) -> None:
    for item in kl.each(indices.shape[0] * pairs):
        number, pair = kl.divmod(item, pairs)
        with kl.when(good.load(number, 2) == indices.shape[1].to(i64)):
            _merge_pair(race, number, indices[number], pair, distance, mirrored)


def _merge_pair(race: Any, number: kl.Value, row: kl.Out, *comparator: kl.Value) -> None:
    def read(place: kl.Value) -> kl.Value:
        index = row.load(place)
        return kl.vector([race.key(number, index), index])

    pair, distance, mirrored = comparator
    _compare(pair, distance, mirrored, row.shape[0], read, lambda at, e: row.store(at, e[1]))


def put_in_order(race: Any, cuts: View, results: Results, target: Target) -> list[Launch]:
    rows, samples = results.indices.shape
    if target.model != "simt" and race.length <= 1 << max(quicksort.INDEX_BITS):
        return [Launch(quicksort.sort_row_simd(race, cuts, results), rows)]
    large = min(_LARGE_BLOCK, floor_power_of_two(target.local_bytes // (2 * i64.itemsize)))
    block = _SMALL_BLOCK if samples <= _SMALL_BLOCK else large
    threads = min(block // 2, 512, target.threads) if target.model == "simt" else 1

    def within_blocks(merging: bool) -> Launch:
        kernel = sort_blocks(race, cuts, results, merging, block=block)
        return Launch(kernel, rows * ceil_div(samples, block), threads)

    launches, pairs = [within_blocks(False)], floor_power_of_two(samples - 1)
    for stage in range(int(math.log2(block)), pairs.bit_length()):
        for step in range(stage, int(math.log2(block)) - 1, -1):
            kernel = merge_step(race, results.indices, cuts, pairs, 1 << step, step == stage)
            launches.append(Launch.over(rows * pairs, kernel, target))
        launches.append(within_blocks(True))
    return launches

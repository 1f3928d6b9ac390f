"""Short slices of scalars on a GPU, by way of shared memory.

Each thread has a few neighbouring slices and goes through their copies one by one, in a window
that the whole block moves to or from the array in full vectors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from polykern import lang as kl
from polykern.core.integers import floor_power_of_two
from polykern.lang.scheduling import keep_resident
from polykern.ops.repeat.counts import SHORT, THREADS, TILE, Counts

_MOST_ELEMENTS, _MOST_BYTES = 8192, 32 << 10


def _window(dtype: kl.DType) -> kl.Array:
    # The kernel's other paths keep an index for each slice of a tile, and a little more.
    room = kl.target().local_bytes - (TILE + THREADS) * kl.thread_id().dtype.itemsize
    size = min(_MOST_ELEMENTS, floor_power_of_two(min(room, _MOST_BYTES)) // dtype.itemsize)
    return kl.local(dtype, size, aligned=kl.target().lanes(dtype))


def ration_registers(array: kl.Array) -> None:
    """A block waits for memory three times in turn, so many should run, if little would spill."""
    if array.ndim == 1 and array.dtype.itemsize <= 4 and kl.thread_id().dtype is kl.i32:
        keep_resident(6 if array.dtype.itemsize <= 2 else 5)


def short_tile_or_piece(
    counts: Counts, number: kl.Value, span: kl.Value, *, merged: bool = False
) -> Iterator[tuple[kl.Value, kl.Value, kl.Value, bool]]:
    """Like `Counts.piece`, but the first piece of a short tile is all of it, and is marked True.

    Such a piece is known from the tile's summary, so all its other loads can start at once.
    """
    own = kl.minimum(number, counts.tiles - 1)
    low, high = counts.base(own), counts.base(own + 1)
    with kl.when((number == own) & counts.is_short(own)):
        yield own, low, high, True
    with kl.otherwise():
        tile, low, high = counts.piece(number, span, merged=merged)
        with kl.when((low < high) & ~counts.is_short(tile)):
            yield tile, low, high, False


def _each_run(
    window: kl.Array, bounds: list[kl.Value], origin: kl.Value
) -> Iterator[tuple[int, kl.Array, int]]:
    """The copies that lie in the window: which of the thread's slices, where, and how many.

    Accesses collide in the banks, so 16-bit copies go in aligned pairs where they can.
    """
    places = kl.minimum(kl.maximum(kl.vector(bounds) - origin, 0), window.shape[0])
    starts, ends, lanes = places[:-1], places[1:], 1 + (window.dtype.itemsize == 2)
    if lanes == 2:
        for number in range(starts.lanes):
            start, end = starts[number], ends[number]
            with kl.when((start & 1 != 0) & (start < end)):
                yield number, window.at(start), 1
            with kl.when((end & 1 != 0) & (start < end)):
                yield number, window.at(end - 1), 1
        starts, ends = starts + 1 & -2, ends & -2
    counts = ends - starts
    longest = kl.reduce(counts, kl.maximum)
    with contextlib.ExitStack() as nested:
        for copy in range(0, SHORT, lanes):
            nested.enter_context(kl.when(longest > copy))
            for number in range(counts.lanes):
                with kl.when(counts[number] > copy):
                    yield number, window.at(starts[number]).at(copy), lanes


def store_within(
    row: kl.Out, place: kl.Value, values: kl.Value, low: kl.Value, high: kl.Value
) -> None:
    """Store those lanes of a vector that fall in [low, high)."""
    with kl.when((place >= low) & (place + values.lanes <= high)):
        row.store(place, values)
    with kl.otherwise(), kl.when(place < high):
        for lane in range(values.lanes):
            row.store(place + lane, values[lane], mask=kl.within(place + lane - low, high - low))


def spread(
    values: kl.Value, row: kl.Out, bounds: list[kl.Value], low: kl.Value, high: kl.Value
) -> None:
    """Fill [low, high) with copies of each thread's values."""
    window, lanes = _window(row.dtype), kl.target().lanes(row.dtype)
    for origin in kl.loop(low & -lanes, high, window.shape[0]):
        for number, run, copies in _each_run(window, bounds, origin):
            run.store(0, kl.splat(values[number], copies))
        kl.barrier()
        part = row.at(origin)
        first, size = kl.maximum(low - origin, 0), kl.minimum(high - origin, window.shape[0])
        inside = first + lanes - 1 & -lanes, size & -lanes
        mine = kl.thread_id() * lanes
        for step in range(0, window.shape[0], THREADS * lanes):
            with kl.when((mine < inside[1] - step) & (step > 0 or mine >= inside[0])):
                part.at(mine).store(step, window.at(mine).load(step, lanes=lanes))
        # Two short ends are left, on either side of the whole vectors.
        with kl.when(kl.thread_id() < 2 * lanes):
            place = kl.thread_id() + kl.where(kl.thread_id() < lanes, first, inside[1] - lanes)
            with kl.when(((kl.thread_id() < lanes) == (place < inside[0])) & (place < size)):
                part.store(place, window.load(place))
        kl.barrier()


def _fetch(row: kl.In, window: kl.Out, origin: kl.Value, high: kl.Value) -> None:
    lanes = kl.target().lanes(row.dtype)
    part, size = row.at(origin), kl.minimum(high - origin, window.shape[0])
    whole = kl.minimum(size + lanes - 1, row.shape[0] - origin) & -lanes
    places = [
        first + kl.thread_id() * lanes for first in range(0, window.shape[0], THREADS * lanes)
    ]
    vectors = [part.load(place, lanes=lanes, mask=place < whole) for place in places]
    for place, vector in zip(places, vectors, strict=True):
        window.store(place, vector)
    with kl.when(whole < size):  # the array ends within a vector
        kl.barrier()
        tail = whole + kl.thread_id()
        window.store(tail, part.load(tail, mask=tail < size), mask=tail < size)


def add_up(
    row: kl.In, bounds: Callable[[], list[kl.Value]], low: kl.Value, high: kl.Value
) -> kl.Value:
    """The sum of each of a thread's slices, as far as they lie in [low, high)."""
    window, real = _window(row.dtype), kl.compute_dtype(row.dtype)
    first = low & -kl.target().lanes(row.dtype)
    _fetch(row, window, first, high)  # while the counts are on their way
    limits = [kl.minimum(bound, high) for bound in bounds()]
    totals = [kl.var(kl.zeros(real)) for _ in limits[1:]]
    for origin in kl.loop(first, high, window.shape[0]):
        with kl.when(origin > first):
            _fetch(row, window, origin, high)
        kl.barrier()
        for number, run, copies in _each_run(window, limits, origin):
            totals[number].add(kl.sum(run.load(0, lanes=copies).to(real)))
        kl.barrier()
    return kl.vector([total.get() for total in totals])

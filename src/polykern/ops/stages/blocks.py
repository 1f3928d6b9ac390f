"""Merging the totals that the threads of a GPU's block hold for the same channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from polykern import lang as kl
from polykern.core.integers import floor_power_of_two
from polykern.core.targets import Target
from polykern.ops.stages.stage import Total
from polykern.ops.stages.totals import Partial, merge_all, slot_dtypes

_RADIX = 4


def shared_bytes(totals: Sequence[Total], threads: int, lanes: int) -> int:
    """What `channel_totals` takes."""
    return threads * lanes * sum(dtype.itemsize for dtype in slot_dtypes(totals))


def block_threads(totals: Sequence[Total], wanted: int, target: Target) -> int:
    """As many as the device allows, and as its shared memory has room for."""
    threads = floor_power_of_two(min(wanted, target.threads))
    while threads > 1 and shared_bytes(totals, threads, 1) > target.local_bytes:
        threads //= 2
    return threads


def channel_totals(
    totals: Sequence[Total],
    partial: Partial,
    sharer: kl.Value,
    sharers: kl.Index,
    first: kl.Index,
    channels: kl.Index,
) -> Iterator[tuple[kl.Value, Partial]]:
    """Visit each of the block's channels once, in some thread, with its totals as scalars.

    A thread's `partial` has a lane for each of the channels from `first`, a multiple of the
    lanes, and the thread is one of the `sharers` that hold those. One whose `sharer` is past them
    holds nothing. Every thread must come here, and the block need not be whole warps.
    """
    threads, thread = kl.thread_count(), kl.thread_id()
    lanes = max(slot.lanes for slot in partial)
    tables = [kl.local(slot.dtype, threads * lanes, aligned=lanes) for slot in partial]
    with kl.when(sharer < sharers):
        for table, slot in zip(tables, partial, strict=True):
            table.store(sharer * channels + first, kl.splat(slot, lanes))
    kl.barrier()

    # Each round merges rows of the tables into the first quarter of them.
    rows = kl.var(kl.zeros(thread.dtype) + sharers)
    for _ in kl.loop_while(lambda: rows.get() > 1):
        end = rows.get() * channels
        rows.set((rows.get() + (_RADIX - 1)) // _RADIX)
        step = rows.get() * channels
        for item in kl.loop(thread, step, threads):
            places = [item + step * part for part in range(_RADIX)]
            parts = [[table.load(at, mask=at < end) for table in tables] for at in places]
            for table, slot in zip(tables, merge_all(totals, parts), strict=True):
                table.store(item, slot)
        kl.barrier()
    for channel in kl.loop(thread, channels, threads):
        yield channel, [table.load(channel) for table in tables]

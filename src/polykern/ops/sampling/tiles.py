"""The one pass over all the weights: each tile's peak, and its total mass relative to that.

A tile is four chunks of 32 lanes. They are added chunk by chunk, and then the lanes by halves,
whether the lanes are a CPU's vectors or are spread over eight threads of a GPU. So the sums have
the same bits everywhere. A tile with a bad weight or option has NaN for its sum.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.prefix import Combine
from polykern.ops.sampling import exact
from polykern.ops.sampling.rows import TILE, Row, Rows, greater
from polykern.runtime.plans import Launch

BAD, EMPTY = 1, 2
"""Verdicts on a tile, besides zero for one that can be drawn from."""
PENDING = -1.0
"""Stands for the sum of a tile that is still to be weighed."""

CHUNK = 32
SQUAD = 8
_THREADS = 256
_TILES_PER_CPU_TASK = 512
_TILES_AHEAD, _LINE_BYTES = 4, 64


class Level(NamedTuple):
    """For each row, an entry for each tile, or for each section of the level below."""

    peaks: Any
    sums: Any
    ends: Any
    """Running totals of the masses within each section, in fixed point. None for the last level,
    whose one entry is the whole row."""


def squad_size() -> int:
    return SQUAD if kl.target().model == "simt" else 1


def each_tile(rows: kl.Value, tiles: kl.Value) -> Iterator[tuple[kl.Value, kl.Value, Any]]:
    """A row, a tile, and whether they count. Spare threads go along, to keep their warps whole."""
    if squad_size() > 1:
        number = kl.task_id() * (_THREADS // SQUAD) + kl.thread_id() // SQUAD
        yield *kl.divmod(kl.minimum(number, rows * tiles - 1), tiles), number < rows * tiles
        return
    first = kl.task_id() * _TILES_PER_CPU_TASK
    last = kl.minimum(first + _TILES_PER_CPU_TASK, rows * tiles)
    for row in kl.loop(kl.divmod(first, tiles)[0], kl.divmod(last - 1, tiles)[0] + 1):
        origin = row * tiles
        for tile in kl.loop(kl.maximum(first - origin, 0), kl.minimum(last - origin, tiles)):
            yield row, tile, True


def over_squad(value: kl.Value, combine: Combine) -> kl.Value:
    for distance in (4, 2, 1) if squad_size() > 1 else ():
        value = combine(value, kl.exchange(value, kl.thread_id() % WARP ^ distance))
    return value


def over_chunks(values: kl.Value, combine: Combine) -> kl.Value:
    lanes = CHUNK // squad_size()
    return functools.reduce(
        combine, [values[at : at + lanes] for at in range(0, values.lanes, lanes)]
    )


def leads_squad() -> Any:
    return squad_size() == 1 or kl.thread_id() % SQUAD == 0


def any_in_warp(condition: kl.Value) -> kl.Value:
    return kl.warp_reduce(condition, operator.or_) if squad_size() > 1 else condition


def chunk_starts(tile: kl.Value) -> list[kl.Value]:
    """Where this thread's part of each chunk starts."""
    lanes = CHUNK // squad_size()
    first = tile * TILE + (kl.thread_id() % SQUAD * lanes if squad_size() > 1 else 0)
    return [first + chunk for chunk in range(0, TILE, CHUNK)]


def tile_values(row: Row, tile: kl.Value) -> kl.Value:
    return row.values(chunk_starts(tile), CHUNK // squad_size())


def _peak(row: Row, values: kl.Value) -> tuple[kl.Value, kl.Value]:
    """And whether all is valid, but that a logit of NaN or infinity is left to spoil the sum."""
    if row.rows.logits:
        peak = over_squad(kl.reduce(over_chunks(values, greater), greater), greater)
        return peak, row.options_valid()
    # As integers, negative numbers lie above infinity and NaN. The sum turns -0.0 into 0.0.
    bits = (values + 0.0).bitcast(exact.FORMATS[values.dtype].word)
    highest = over_squad(kl.reduce(over_chunks(bits, kl.maximum), kl.maximum), kl.maximum)
    peak = highest.bitcast(values.dtype)
    return peak, row.options_valid() & (peak >= 0) & (peak < math.inf)


def total_mass(row: Row, values: kl.Value, peak: kl.Value) -> kl.Value:
    return kl.sum(over_squad(over_chunks(row.masses(values, peak), operator.add), operator.add))


def weigh_values(row: Row, values: kl.Value) -> tuple[kl.Value, kl.Value]:
    """A tile's peak and sum. On a GPU a squad shares the tile, and the whole warp takes part."""
    peak, valid = _peak(row, values)
    return peak, kl.where(valid, total_mass(row, values, peak), math.nan)


def _glance(row: Row, values: kl.Value) -> tuple[kl.Value, kl.Value]:
    """`weigh_values`, but with PENDING for any sum above zero."""
    peak, valid = _peak(row, values)
    if row.rows.logits:
        finite = kl.reduce(over_chunks(values < math.inf, operator.and_), operator.and_)
        valid &= over_squad(finite, operator.and_)
    pending = kl.where(peak > row.empty, kl.constant(PENDING, peak.dtype), 0.0)
    return peak, kl.where(valid, pending, math.nan)


def is_weighed_late(rows: Rows) -> bool:
    """Whether so much may be dropped that the first pass leaves its sums pending."""
    return any(option is not None for option in (rows.top_k, rows.top_p, rows.min_p))


@kl.kernel
def weigh_tiles(rows: Rows, tiles: Level, verdicts: kl.Out | None) -> None:
    weigh = _glance if is_weighed_late(rows) else weigh_values
    for number, tile, counts in each_tile(*tiles.peaks.shape):
        leads, row = leads_squad() & counts, Row(rows, number)
        peak, total = weigh(row, tile_values(row, tile))
        tiles.peaks.store(number, tile, peak, mask=leads)
        tiles.sums.store(number, tile, total, mask=leads)
        if verdicts is not None:
            verdict = kl.where(total == 0, kl.constant(EMPTY, kl.u8), kl.isnan(total).to(kl.u8))
            verdicts.store(number, tile, verdict, mask=leads)


@kl.kernel
def weigh_kept(rows: Rows, tiles: Level, cuts: kl.In) -> None:
    """Give sums without what the cuts drop. A tile whose peak is dropped is not even read."""
    for number, tile, counts in each_tile(*tiles.peaks.shape):
        leads, row = leads_squad() & counts, Row(rows, number, cuts)
        peak, old = (array.load(number, tile, mask=leads) for array in tiles[:2])
        is_due = old < 0 if is_weighed_late(rows) else row.is_greedy() & (old > 0)
        kept = row.keeps(peak, tile * TILE) & is_due
        new = kl.var(kl.zeros(rows.real))
        with kl.when(any_in_warp(kept)):
            new.set(weigh_values(row, tile_values(row, tile))[1])
        tiles.sums.store(number, tile, new.get(), mask=is_due)


def launch_tiles(kernel: Any, tiles: Level, target: Target) -> Launch:
    """For a kernel that uses `each_tile`."""
    if target.model == "simt":
        return Launch(kernel, ceil_div(tiles.peaks.size * SQUAD, _THREADS), _THREADS)
    return Launch(kernel, ceil_div(tiles.peaks.size, _TILES_PER_CPU_TASK))


@kl.kernel
def weigh_pending_simt(rows: Rows, tiles: Level, cuts: kl.In) -> None:
    """Each thread tests a tile, and then the warp's squads share those that are pending."""
    (count, per_row), lane = tiles.sums.shape, kl.thread_id() % WARP
    first, sums = kl.task_id() * _THREADS + kl.thread_id() - lane, tiles.sums
    mine = sums.load(*kl.divmod(first + lane, per_row), mask=first + lane < count * per_row)
    waiting = kl.var(kl.warp_reduce((mine < 0).to(kl.u32) << lane.to(kl.u32), operator.or_))
    kl.barrier()  # a sum is read by one thread, and written by another
    for _ in kl.loop_while(lambda: waiting.get() != 0):
        owner = kl.constant(-1, kl.i32)
        for squad in range(WARP // SQUAD):
            owner = kl.where(lane // SQUAD == squad, exact.take_lowest_bit(waiting), owner)
        number, tile = kl.divmod(first + kl.maximum(owner, 0).to(first.dtype), per_row)
        row = Row(rows, number, cuts)
        total = weigh_values(row, tile_values(row, tile))[1]
        sums.store(number, tile, total, mask=leads_squad() & (owner >= 0))


@kl.kernel
def weigh_pending_simd(rows: Rows, tiles: Level, cuts: kl.In) -> None:
    """List a task's pending tiles first, so that each can be prefetched."""
    (count, per_row), size = tiles.sums.shape, _TILES_PER_CPU_TASK
    listed = kl.var(kl.zeros(kl.task_id().dtype))
    pending = kl.local(listed.get().dtype, size, 2)
    for number, tile, _ in each_tile(count, per_row):
        pending.store(listed.get(), 0, kl.vector([number, tile]))
        listed.add((tiles.sums.load(number, tile) < 0).to(tile.dtype))
    for at in kl.loop(-_TILES_AHEAD, listed.get()):
        with kl.when(at + _TILES_AHEAD < listed.get()):
            number, tile = (pending.load(at + _TILES_AHEAD, field) for field in (0, 1))
            weights = Row(rows, number).weights
            for start in range(0, TILE + 1, _LINE_BYTES // weights.dtype.itemsize):
                weights.prefetch(tile * TILE + start)
        with kl.when(at >= 0):
            number, tile = (pending.load(at, field) for field in (0, 1))
            row = Row(rows, number, cuts)
            tiles.sums.store(number, tile, weigh_values(row, tile_values(row, tile))[1])


def weigh_few(rows: Rows, tiles: Level, cuts: View, target: Target) -> Launch:
    """`weigh_kept`, where most tiles have their sums already."""
    if target.model != "simt":
        return launch_tiles(weigh_pending_simd(rows, tiles, cuts), tiles, target)
    kernel = weigh_pending_simt(rows, tiles, cuts)
    return Launch(kernel, ceil_div(tiles.peaks.size, _THREADS), _THREADS)

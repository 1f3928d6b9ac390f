"""Loops of (..., rows, columns) on a CPU, cut into tiles. A task is a run of those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl


class Tiles(NamedTuple):
    """The size of a tile, and how many there are along each axis, in all, and in a task."""

    rows: Any
    columns: Any
    counts: tuple[Any, ...]
    total: Any
    per_task: Any


class Tile(NamedTuple):
    outer: list[kl.Value]
    place: list[kl.Value]
    """Counted in tiles, down and across."""
    top: kl.Value
    bottom: kl.Value
    left: kl.Value
    right: kl.Value


def each_tile(shape: Sequence[kl.Value], tiles: Tiles) -> Iterator[Tile]:
    """It counts with carries, since dividing would cost as much as a small tile does."""
    first = kl.task_id() * tiles.per_task
    counters = [kl.var(each) for each in kl.unravel(first, *tiles.counts)]
    for _ in kl.loop(first, kl.minimum(first + tiles.per_task, tiles.total)):
        *outer, down, across = place = [counter.get() for counter in counters]
        top, left = down * tiles.rows, across * tiles.columns
        bottom = kl.minimum(top + tiles.rows, shape[0])
        right = kl.minimum(left + tiles.columns, shape[1])
        yield Tile(outer, [down, across], top, bottom, left, right)
        carries: Any = True
        for counter, at, count in reversed([*zip(counters, place, tiles.counts, strict=True)]):
            stepped = kl.where(carries, at + 1, at)
            carries = stepped == count
            counter.set(kl.where(carries, 0, stepped))

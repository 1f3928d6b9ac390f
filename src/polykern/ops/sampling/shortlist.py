"""A row's few best items, in order, by one block of a GPU. It finds what `cuts.select` would.

Whatever passes a cut goes on a list, where each entry counts those ahead of it. The last of the
best gives a stricter cut: first among groups of tiles, then among tiles, then among items. Each
cut lets little more than the best through, and if the list overflows, the step is taken again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from polykern import lang as kl
from polykern.core.dtypes import i32, i64, u64
from polykern.core.targets import WARP, Target
from polykern.ops.sampling.cuts import live_items
from polykern.ops.sampling.rows import TILE, Cut

MOST = 128
THREADS = 512

_ROOM = 2 * MOST
_SQUAD = 4
"""How many threads share the ranking of one entry."""
_TILES_OF_A_LONG_ROW, _MOST_TILES = 64, 1 << 14

Candidates = Callable[[Cut], Iterator[tuple[kl.Value, kl.Value]]]
"""Gives keys, and the index of the first. It may leave out those that a cut drops."""


def serves(rows: int, tiles: int, target: Target) -> bool:
    """Many short rows are better served by a warp each."""
    repays = rows <= target.processors or tiles >= _TILES_OF_A_LONG_ROW
    return target.model == "simt" and target.threads >= THREADS and repays and tiles <= _MOST_TILES


def _entry(key: kl.Value, index: kl.Value) -> kl.Value:
    return kl.vector([key.to(u64), index.to(u64)])


def _precedes(left: kl.Value, right: kl.Value) -> kl.Value:
    return (left[0] > right[0]) | ((left[0] == right[0]) & (left[1] < right[1]))


def _better(left: kl.Value, right: kl.Value) -> kl.Value:
    return kl.where(_precedes(left, right), left, right)


class Shortlist:
    """The best `row.count` entries of a ranking's row, or all that can be drawn if they are fewer.

    After `choose_tiles` or `choose_items`, `size` says how many there are.
    """

    def __init__(self, ranking: Any, number: kl.Value) -> None:
        self._ranking, self._row = ranking, ranking.row(number)
        self._wanted = kl.minimum(self._row.count, MOST).to(i32)
        self._entries, self._best = (kl.local(u64, n, 2, aligned=2) for n in (_ROOM, MOST))
        self._listed = kl.local(i32, 1)
        self.size = kl.zeros(i32)

    def __getitem__(self, rank: kl.Index) -> Cut:
        """An entry's key and index."""
        entry = self._best.load(rank, 0, lanes=2)
        return Cut(entry[0], entry[1].bitcast(i64))

    def choose_tiles(self) -> Cut:
        """Gives a cut among the items, which keeps the best tiles' peaks."""
        cut = self._choose(self._tiles, self._choose(self._best_of_groups, Cut.of_all()))
        return cut.over_items()

    def choose_items(self, cut: Cut) -> None:
        def items(cut: Cut) -> Iterator[tuple[kl.Value, kl.Value]]:
            for start in live_items(self._row, cut, self._ranking.length, 0, 1):
                yield self._row.items(start, TILE // WARP)[0], start

        self._choose(items, cut)

    def _tiles(self, _: Cut) -> Iterator[tuple[kl.Value, kl.Value]]:
        # Neighbouring tiles are often alike, so they go to different squads.
        squad, member = kl.divmod(kl.thread_id(), _SQUAD)
        for tile in kl.loop(member * (THREADS // _SQUAD) + squad, self._ranking.tiles, THREADS):
            yield self._row.tile_keys(tile, 1), tile

    def _best_of_groups(self, cut: Cut) -> Iterator[tuple[kl.Value, kl.Value]]:
        """A group is a squad's tiles, or half of them if that takes more groups."""
        mine, lane = kl.var(kl.zeros(u64, 2)), kl.thread_id() % WARP
        for key, tile in self._tiles(cut):
            mine.set(_better(mine.get(), _entry(key, tile)))
        of_pair = _better(mine.get(), kl.exchange(mine.get(), lane ^ 1))
        of_squad = _better(of_pair, kl.exchange(of_pair, lane ^ 2))
        few = 2 * self._wanted <= THREADS // _SQUAD
        best = kl.where(few, of_squad, of_pair)
        with kl.when(lane & kl.where(few, 3, 1).to(lane.dtype) == 0):
            yield best[0], best[1].bitcast(i64)

    def _choose(self, candidates: Candidates, first: Cut) -> Cut:
        key, last, listed = kl.var(first.key), kl.var(first.last), kl.var(kl.zeros(i32) + _ROOM + 1)
        for _ in kl.loop_while(lambda: listed.get() > _ROOM):
            self._listed.store(0, 0, mask=kl.thread_id() == 0)
            kl.barrier()
            cut = Cut(key.get(), last.get())
            for keys, start in candidates(cut):
                self._enter(keys, start, cut)
            kl.barrier()
            listed.set(self._listed.load(0))
            self._rank(kl.minimum(listed.get(), _ROOM).to(kl.thread_id().dtype))
            kl.barrier()
            with kl.when(listed.get() >= self._wanted):
                stricter = self[self._wanted - 1]
                key.set(stricter.key)
                last.set(stricter.last)
        self.size = kl.minimum(listed.get(), self._wanted)
        return Cut(key.get(), last.get())

    def _enter(self, keys: kl.Value, start: kl.Value, cut: Cut) -> None:
        passes = cut.keeps(keys, start)
        for lane in range(keys.lanes):
            with kl.when(passes[lane]):
                place = self._listed.atomic("add", 0, 1)
                self._entries.store(place, 0, _entry(keys[lane], start + lane), mask=place < _ROOM)

    def _rank(self, size: kl.Value) -> None:
        warp, lane = kl.divmod(kl.thread_id(), WARP)
        for first in kl.loop(warp * (WARP // _SQUAD), size, THREADS // _SQUAD):
            place, ahead = first + lane // _SQUAD, kl.var(0)
            mine = self._entries.load(kl.minimum(place, size - 1), 0, lanes=2)
            for other in kl.loop(lane % _SQUAD, size, _SQUAD):
                ahead.add(_precedes(self._entries.load(other, 0, lanes=2), mine).to(size.dtype))
            rank = ahead.get() + kl.exchange(ahead.get(), lane ^ 1)
            rank += kl.exchange(rank, lane ^ 2)
            leads = (place < size) & (lane % _SQUAD == 0)
            self._best.store(rank, 0, mine, mask=leads & (rank < MOST))

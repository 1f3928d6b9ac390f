"""`ordering` on a CPU: a quicksort of words that each hold most of a key, and an index."""

from __future__ import annotations

from typing import Any

from polykern import lang as kl
from polykern.core.dtypes import i64, u64
from polykern.ops.sampling.draws import Results
from polykern.ops.sampling.rows import NO_DRAW

INDEX_BITS = 20, 24
"""The fewer serve where they can. A longer row would leave too few bits of the key."""

_LEFT_UNSORTED = 12
_SCRAMBLER = 0x9E3779B97F4A7C15


def _partition(words: kl.Out, low: kl.Value, high: kl.Value) -> kl.Value:
    """Lomuto's, with no branch. Gives the place of the pivot."""
    chance = ((low + high * 3).to(u64) * _SCRAMBLER >> 40).to(i64)
    chosen = low + (chance * (high - low) >> 24)
    pivot, edge = words.load(chosen), kl.var(low + 1)
    words.store(chosen, words.load(low))
    for at in kl.loop(low + 1, high):
        word = words.load(at)
        words.store(at, words.load(edge.get()))
        words.store(edge.get(), word)
        edge.add((word < pivot).to(i64))
    words.store(low, kl.where(edge.get() > low + 1, words.load(edge.get() - 1), pivot))
    words.store(edge.get() - 1, pivot)
    return edge.get() - 1


def _sort_roughly(words: kl.Out) -> None:
    """The shorter side goes first, so few ranges ever wait."""
    waiting, depth = kl.local(i64, max(INDEX_BITS) + 2, 2), kl.var(1)
    waiting.store(0, 0, kl.vector([kl.zeros(i64), words.shape[0]]))
    for _ in kl.loop_while(lambda: depth.get() > 0):
        depth.add(-1)
        low, high = (kl.var(waiting.load(depth.get(), end)) for end in range(2))
        for _ in kl.loop_while(lambda: high.get() - low.get() > _LEFT_UNSORTED):  # noqa: B023
            middle = _partition(words, low.get(), high.get())
            left, right = kl.vector([low.get(), middle]), kl.vector([middle + 1, high.get()])
            is_left_shorter = middle - low.get() < high.get() - middle
            waiting.store(depth.get(), 0, kl.where(is_left_shorter, right, left))
            depth.add(1)
            shorter = kl.where(is_left_shorter, left, right)
            low.set(shorter[0])
            high.set(shorter[1])


def _insert_each(race: Any, number: kl.Value, words: kl.Out, bits: kl.Value) -> None:
    """Words that are alike in what they hold of their keys go by the whole keys."""

    def passes(word: kl.Value, place: kl.Value) -> kl.Value:
        other = words.load(kl.maximum(place - 1, 0))
        is_earlier = kl.var(word < other)
        with kl.when(word >> bits == other >> bits):
            own, its = (race.key(number, each & (1 << bits) - 1) for each in (word, other))
            is_earlier.set(kl.where(own == its, word < other, own > its))
        return is_earlier.get() & (place > 0)

    for at in kl.loop(1, words.shape[0]):
        word, place = words.load(at), kl.var(at)
        for _ in kl.loop_while(lambda: passes(word, place.get())):  # noqa: B023
            words.store(place.get(), words.load(place.get() - 1))
            place.add(-1)
        words.store(place.get(), word)


@kl.kernel
def sort_row_simd(race: Any, cuts: kl.In, results: Results) -> None:
    number = kl.task_id()
    words = results.indices[number]
    good = cuts.load(number, 2) == words.shape[0]
    bits = kl.where(
        race.length <= 1 << INDEX_BITS[0], kl.constant(INDEX_BITS[0], i64), INDEX_BITS[1]
    )
    results.report(number, good, True)
    with kl.when(good):
        for at in kl.loop(words.shape[0]):
            index = words.load(at)
            lateness = (race.key(number, index) ^ (1 << 48) - 1) >> 48 + bits - 63
            words.store(at, lateness << bits | index)
        _sort_roughly(words)
        _insert_each(race, number, words, bits)
    for at in kl.loop(words.shape[0]):
        words.store(
            at, words.load(at, mask=good) & (1 << bits) - 1 | kl.where(good, 0, NO_DRAW).to(i64)
        )

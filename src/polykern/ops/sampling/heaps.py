"""The race of a row whose draws cross more huge gaps than `gaps` closes.

No one scale suits such a row, so its items are compared in pairs. One thread keeps the earliest in
a heap, which is the result itself, and then sorts that.
"""

from __future__ import annotations

from polykern import lang as kl
from polykern.core.dtypes import f64, i64
from polykern.ops.sampling import exact, gaps
from polykern.ops.sampling.draws import each_item
from polykern.ops.sampling.rows import NO_DRAW, TILE, Row, Rows, greater, lesser
from polykern.ops.sampling.tiles import Level

_BEYOND_NOISE = 64.0
"""The logarithms of two waits differ by fewer bits than this."""


def _value(row: Row, index: kl.Value) -> kl.Value:
    """NO_DRAW stands for an item that never arrives."""
    place = index.to(row.number.dtype)
    return row.weights.load(place, mask=index >= 0, fill=row.empty).to(f64)


def _lead(row: Row, first: kl.Value, second: kl.Value) -> kl.Value:
    """log2 of the ratio of two values' masses."""
    behind = row.log_masses(lesser(first, second), greater(first, second))
    behind = kl.where(lesser(first, second) > row.empty, behind, -2 * _BEYOND_NOISE)
    return kl.where(first > second, -behind, behind)


def _is_earlier(row: Row, first: kl.Value, second: kl.Value) -> kl.Value:
    lead = kl.var(_lead(row, _value(row, first), _value(row, second)))
    with kl.when(kl.abs(lead.get()) < _BEYOND_NOISE):
        times = exact.log2(-exact.log2(row.uniforms(kl.vector([first, second]))[0]))
        lead.add(times[1] - times[0])
    return lead.get() > 0


def _replace_latest(row: Row, heap: kl.Out, size: kl.Value, item: kl.Value) -> None:
    """Each entry of the heap arrives after its two children."""
    place, is_sinking = kl.var(0), kl.var(True)
    for _ in kl.loop_while(lambda: is_sinking.get() & (2 * place.get() + 1 < size)):
        latest, source = kl.var(item), kl.var(place.get())
        for child in kl.loop(2 * place.get() + 1, kl.minimum(2 * place.get() + 3, size)):
            entry = heap.load(child)
            with kl.when(_is_earlier(row, latest.get(), entry)):
                latest.set(entry)
                source.set(child)
        heap.store(place.get(), latest.get())
        is_sinking.set(source.get() != place.get())
        place.set(source.get())
    heap.store(place.get(), item)


def _gather(row: Row, tiles: Level, heap: kl.Out) -> None:
    for tile in kl.loop(tiles.peaks.shape[1]):
        peak = tiles.peaks.load(row.number, tile).to(f64)
        with kl.when(_lead(row, peak, _value(row, heap.load(0))) > -_BEYOND_NOISE):
            for index in kl.loop(tile * TILE, kl.minimum((tile + 1) * TILE, row.rows.length)):
                is_kept, item = row.values([index], 1) > row.empty, index.to(i64)
                with kl.when(is_kept & _is_earlier(row, item, heap.load(0))):
                    _replace_latest(row, heap, heap.shape[0], item)


@kl.kernel
def race_in_heap(
    rows: Rows, tiles: Level, cuts: kl.In | None, shelves: kl.In, indices: kl.Out
) -> None:
    count, samples = indices.shape
    for number in each_item(count):
        with kl.when(gaps.is_too_deep(shelves, number) & (indices.load(number, 0) != NO_DRAW)):
            row, heap = Row(rows, number, cuts), indices[number]
            for place in kl.loop(samples):
                heap.store(place, NO_DRAW)
            _gather(row, tiles, heap)
            for done in kl.loop(1, samples):
                size = samples - done
                item = heap.load(size)
                heap.store(size, heap.load(0))
                _replace_latest(row, heap, size, item)

"""How the gradient shares out a huge count.

The positions are cut into chunks. A first launch sums the slices that are at least a chunk long, in
one part for each chunk that begins within them. A second adds up the parts of each such slice.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import compute_dtype
from polykern.core.integers import ceil_div
from polykern.core.views import View
from polykern.ops.repeat.counts import Counts
from polykern.ops.repeat.layout import Layout

_SCRATCH_BYTES = 900_000
_SCRATCH_BYTES_PER_COUNT = 6

Adder = Callable[[kl.Array, kl.Value, kl.Value], kl.Value]
"""Sums a slab over a range of positions."""


class Subtotals(NamedTuple):
    sums: Any
    """(outer, chunk), and then the columns if there are any."""
    chunk: Any

    def part(self, number: kl.Value, start: kl.Value, end: kl.Value) -> tuple[kl.Value, kl.Value]:
        """The positions that a chunk sums. The first part also has what comes before its chunk."""
        low = number * self.chunk
        return kl.where(low - self.chunk < start, start, low), kl.minimum(low + self.chunk, end)


def plan_subtotals(layout: Layout, counts: Counts, chunk: int) -> Subtotals | None:
    """Chunks of at least `chunk` positions, or None if no slice can be as long as two."""
    real = compute_dtype(layout.read.dtype)
    room = _SCRATCH_BYTES + _SCRATCH_BYTES_PER_COUNT * counts.length * (counts.each is None)
    most = room // (layout.outers * layout.columns * real.itemsize)
    chunk = max(chunk, ceil_div(counts.size, max(most, 1)))
    if (counts.size if counts.each is None else counts.each) < 2 * chunk:
        return None
    shape = [layout.outers, ceil_div(counts.size, chunk), *[layout.columns] * layout.has_columns]
    return Subtotals(View.dense("subtotals", real, shape), chunk)


def slice_sum(
    add: Adder,
    lanes: int,
    dy: kl.In,
    subtotals: Subtotals | None,
    outer: kl.Index,
    start: kl.Value,
    end: kl.Value,
) -> kl.Value:
    """The sum of a slab of dy over one slice's copies."""
    if subtotals is None:
        return add(dy, start, end)
    chunk, total = subtotals.chunk, kl.var(kl.zeros(subtotals.sums.dtype, lanes))
    with kl.when(end - start < chunk):
        total.set(add(dy, start, end))
    with kl.otherwise():
        first, last = (kl.divmod(edge + chunk - 1, chunk)[0] for edge in (start, end))
        total.set(add(subtotals.sums[outer], first, last))
    return total.get()

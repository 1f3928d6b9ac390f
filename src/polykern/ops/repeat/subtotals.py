"""How the gradient shares out a huge count.

A first launch sums each aligned chunk of positions that one slice covers entirely. The task that
owns the slice then adds those subtotals to what is left at the two ends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import compute_dtype
from polykern.core.integers import ceil_div, round_up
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


def plan_subtotals(layout: Layout, counts: Counts, chunk: int, multiple: int) -> Subtotals | None:
    """Chunks of at least `chunk` positions, or None if no slice can cover two."""
    real = compute_dtype(layout.read.dtype)
    room = _SCRATCH_BYTES + _SCRATCH_BYTES_PER_COUNT * counts.length * (counts.each is None)
    most = room // (layout.outers * layout.columns * real.itemsize)
    chunk = round_up(max(chunk, ceil_div(counts.size, max(most, 1)), 1), multiple)
    if (counts.size if counts.each is None else counts.each) < 2 * chunk:
        return None
    shape = [layout.outers, counts.size // chunk, *[layout.columns] * layout.has_columns]
    return Subtotals(View.dense("subtotals", real, shape), chunk)


def slice_sum(
    add: Adder,
    dy: kl.In,
    subtotals: Subtotals | None,
    outer: kl.Index,
    start: kl.Value,
    end: kl.Value,
) -> kl.Value:
    """The sum of a slab of dy over one slice's copies."""
    if subtotals is None:
        return add(dy, start, end)
    chunk = subtotals.chunk
    first = kl.divmod(start + chunk - 1, chunk)[0]
    last = kl.maximum(kl.divmod(end, chunk)[0], first)
    ends = add(dy, start, kl.minimum(first * chunk, end)) + add(dy, last * chunk, end)
    return ends + add(subtotals.sums[outer], first, last)

"""The gradient of repeating on a CPU. A task sums the slices that end within its stretch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from polykern import lang as kl
from polykern.core.targets import Target
from polykern.ops.repeat.counts import Counts
from polykern.ops.repeat.layout import Share, Task, load, slab, this_task
from polykern.ops.repeat.op import gradient, with_counts
from polykern.ops.repeat.simd import cpu_share, plan_shuffles
from polykern.ops.repeat.subtotals import Subtotals, plan_subtotals, slice_sum
from polykern.runtime.operators import Call
from polykern.runtime.plans import Decline, Launch, Plan

_TERMS_PER_BLOCK = 64
_SHORT = 8
_LEAST_CHUNK = 1024


def _blocked(
    term: Callable[[kl.Value], kl.Value], zero: kl.Value, start: Any, end: Any, step: int = 1
) -> kl.Value:
    """A sum in three levels, whose error grows with about the cube root of its length."""
    total, block = kl.var(zero), step * _TERMS_PER_BLOCK
    for outer in kl.loop(start, end, block * _TERMS_PER_BLOCK):
        middle = kl.var(zero)
        for inner in kl.loop(outer, kl.minimum(outer + block * _TERMS_PER_BLOCK, end), block):
            subtotal = kl.var(zero)
            for position in kl.loop(inner, kl.minimum(inner + block, end), step):
                subtotal.add(term(position))
            middle.add(subtotal.get())
        total.add(middle.get())
    return total.get()


def _add(column: kl.Span | None, array: kl.In, start: kl.Value, end: kl.Value) -> kl.Value:
    real = kl.compute_dtype(array.dtype)
    if column is not None:
        zero = kl.zeros(real, column.lanes)
        return _blocked(lambda at: load(array, at, column).to(real), zero, start, end)
    if array.ndim > 1:
        return _blocked(lambda at: load(array, at).to(real), kl.zeros(real), start, end)
    lanes = 2 * kl.target().lanes(real)
    whole = end - (kl.maximum(end - start, 0) & lanes - 1)
    zero = kl.zeros(real, lanes)
    sums = _blocked(lambda at: array.load(at, lanes=lanes).to(real), zero, start, whole, lanes)
    return kl.sum(sums + array.load(kl.Span(whole, lanes, end - whole)).to(real))


def _add_short(column: kl.Span | None, array: kl.In, start: kl.Value, end: kl.Value) -> kl.Value:
    real = kl.compute_dtype(array.dtype)
    if column is None and array.ndim == 1:
        return kl.sum(array.load(kl.Span(start, _SHORT, end - start)).to(real))
    total = kl.var(kl.zeros(real, 1 if column is None else column.lanes))
    for position in kl.loop(start, end):
        total.add(load(array, position, column).to(real))
    return total.get()


def _add_batch(array: kl.In, position: kl.Variable, counts: list[kl.Value]) -> kl.Value:
    """The sums of some short slices, one a lane. Each round adds neighbours in pairs of vectors."""
    real, parts = kl.compute_dtype(array.dtype), []
    for count in counts:
        terms = array.load(position.get(), lanes=_SHORT).to(real)
        parts.append(kl.where(kl.iota(kl.i32, _SHORT) < count.to(kl.i32), terms, 0.0))
        position.add(count)
    while len(parts) > 1:
        pairs = [kl.concat(parts[at : at + 2]) for at in range(0, len(parts), 2)]
        parts = [pair[::2] + pair[1::2] for pair in pairs]
    return parts[0]


def _columns(task: Task, lanes: int, whole: bool) -> Iterator[kl.Span | None]:
    end = task.first_column + task.columns
    if isinstance(end, int):
        yield None
    else:
        for start in kl.loop(task.first_column, end, lanes):
            yield kl.Span(start, lanes, None if whole else end - start)


def _store(array: kl.Out, place: kl.Value, column: kl.Span | None, total: kl.Value) -> None:
    array.store(place, *([] if column is None else [column]), total.to(array.dtype))


@kl.kernel
def sum_chunks(
    dy: kl.In, subtotals: Subtotals, counts: Counts, share: Share, *, depth: int, lanes: int
) -> None:
    task = this_task(share, subtotals.sums, 1)
    source, start = counts.seek(task.stretch * subtotals.chunk)
    end = kl.minimum(start + counts.count(source), counts.size)
    with kl.when(end - start >= subtotals.chunk):
        part = subtotals.part(task.stretch, start, end)
        for outer in task.each_outer():
            for column in _columns(task, lanes, False):
                total = _add(column, slab(dy, outer, depth), *part)
                _store(subtotals.sums[outer], task.stretch, column, total)


@kl.kernel
def sum_slices(
    dy: kl.In,
    dx: kl.Out,
    subtotals: Subtotals | None,
    counts: Counts,
    share: Share,
    *,
    depth: int,
    lanes: int,
    whole: bool,
) -> None:
    """`whole` says that `lanes` divides the columns."""
    task = this_task(share, dx, depth)
    short = _TERMS_PER_BLOCK if dx.ndim > depth + 1 else _SHORT
    first, origin = counts.seek(task.stretch * share.span, merged=True)
    last = kl.var(counts.length)
    with kl.when(task.stretch + 1 < share.stretches):
        last.set(counts.seek((task.stretch + 1) * share.span, merged=True)[0])

    def sum_slab(outer: kl.Index) -> None:
        copies, sums = slab(dy, outer, depth), slab(dx, outer, depth)
        position = kl.var(origin)

        def one_by_one(sources: Iterator[kl.Value]) -> None:
            for source in sources:
                start = position.get()
                end = kl.minimum(start + counts.count(source), counts.size)
                position.set(end)
                with kl.when(end - start <= short):
                    for column in _columns(task, lanes, whole):
                        _store(sums, source, column, _add_short(column, copies, start, end))
                with kl.otherwise():
                    for column in _columns(task, lanes, whole):
                        add, width = functools.partial(_add, column), column.lanes if column else 1
                        total = slice_sum(add, width, copies, subtotals, outer, start, end)
                        _store(sums, source, column, total)

        if copies.ndim > 1:
            one_by_one(kl.loop(first, last.get()))
            return
        for source in kl.loop(first, last.get(), _SHORT):
            all_short, batch = counts.batch(source, _SHORT, _SHORT)
            room = (source + _SHORT <= last.get()) & (position.get() + _SHORT**2 <= counts.size)
            with kl.when(all_short & room):
                sums.store(source, _add_batch(copies, position, batch).to(dx.dtype))
            with kl.otherwise():
                one_by_one(kl.loop(source, kl.minimum(source + _SHORT, last.get())))

    for outer in task.each_outer():
        sum_slab(outer)


@kl.kernel
def sum_by_shuffles(
    dy: kl.In, dx: kl.Out, counts: Counts, share: Share, *, depth: int, each: int
) -> None:
    task, real = this_task(share, dx, depth), kl.compute_dtype(dy.dtype)
    lanes = kl.target().lanes(real)
    low = task.stretch * share.span // each
    high = kl.minimum(low + share.span // each, counts.length)
    for outer in task.each_outer():
        for span in kl.spans(high, lanes, low):
            left = None if span.length is None else span.length * each
            copies = slab(dy, outer, depth).load(kl.Span(span.start * each, lanes * each, left))
            copies = copies.to(real)
            total = sum((copies[step::each] for step in range(1, each)), copies[::each])
            slab(dx, outer, depth).store(span, total.to(dx.dtype))


@gradient.planner("simd")
def shuffled(call: Call, target: Target) -> Plan | Decline:
    return plan_shuffles(call, sum_by_shuffles)


@gradient.planner("simd")
def by_position(call: Call, target: Target) -> Plan:
    layout, counts = call.layout, call.counts
    dy, dx, depth = layout
    share = cpu_share(layout, counts.size + counts.length)
    lanes = target.lanes(kl.compute_dtype(dy.dtype))
    lanes *= next((n for n in (4, 2) if dy.is_dense(-1) and layout.columns % (n * lanes) == 0), 1)
    whole = layout.columns % lanes == 0
    subtotals = plan_subtotals(layout, counts, max(share.span, _LEAST_CHUNK))
    kernel = sum_slices(dy, dx, subtotals, counts, share, depth=depth, lanes=lanes, whole=whole)
    last = Launch(kernel, share.tasks)
    if subtotals is None:
        return with_counts(call, target, last)
    chunks = share._replace(stretches=subtotals.sums.shape[1])
    first = Launch(
        sum_chunks(dy, subtotals, counts, chunks, depth=depth, lanes=lanes), chunks.tasks
    )
    return with_counts(call, target, first, last, scratch=[subtotals.sums])

"""The end of every reduction: merging partial totals in a fixed order, and applying a formula.

A reduction's results are numbered along its kept axes, as "channels". Partial totals are one
array of (chunks, channels) for each slot.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, greater, typical
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula, Step
from polykern.ops.elementwise.traversal import merged_axes
from polykern.ops.scratch import Scratch
from polykern.ops.stages.blocks import block_threads, channel_totals
from polykern.ops.stages.loops import pinned
from polykern.ops.stages.passes import Operand, Shape, only_read
from polykern.ops.stages.stage import Reduction, Total
from polykern.ops.stages.totals import (
    Partial,
    Running,
    by_total,
    merge_all,
    slot_dtypes,
    widened,
)
from polykern.runtime.plans import Launch

_THREADS = 256
_LOADS_IN_FLIGHT = 8
_MOST_SHARERS = 64
_PARTIALS_PER_CPU_TASK = 1 << 15


class Destination(Protocol):
    """A kernel argument that takes the finished totals of channels laid out in `shape`."""

    @property
    def shape(self) -> tuple[Any, ...]: ...

    def store(
        self, reduction: Reduction, outer: Sequence[kl.Index], span: kl.Span, partial: Partial
    ) -> None: ...


class Finish(NamedTuple):
    """What `finish` needs at run time. The arrays have the axes of `shape`."""

    operands: tuple[Any, ...]
    outputs: tuple[Any, ...]
    shape: tuple[Any, ...]
    elements: Any
    """How many elements each total has."""

    @classmethod
    def of(
        cls,
        reduction: Reduction,
        operands: Sequence[Operand],
        outputs: Sequence[View],
        kept: Shape,
        order: Sequence[int],
        count: int,
    ) -> Finish:
        """Channels are numbered along the axes of `kept` in this `order`."""
        arrays = [*only_read(operands, reduction.finish, reduction.once), *outputs]
        views = {at: x.broadcast_to(kept) for at, x in enumerate(arrays) if isinstance(x, View)}
        shape, strides = merged_axes(list(views.values()), order)
        first = int(shape[0] == 1)
        for (at, view), own in zip(views.items(), strides, strict=True):
            arrays[at] = view.restride(shape[first:], own[first:])
        split = len(operands)
        return cls(pinned(arrays[:split]), tuple(arrays[split:]), shape[first:], count)

    def store(
        self, reduction: Reduction, outer: Sequence[kl.Index], span: kl.Span, partial: Partial
    ) -> None:
        finish(reduction, self, outer, span, partial)

    def fetched(self, reduction: Reduction, place: Sequence[kl.Value], mask: kl.Value) -> Finish:
        """With one channel's operands read now, so that they arrive while its totals do."""
        is_first = mask & (sum(place) == 0)
        operands = [
            x.load(*place, mask=mask if at in reduction.finish.inputs else is_first)
            if isinstance(x, kl.Array)
            else x
            for at, x in enumerate(self.operands)
        ]
        return self._replace(operands=tuple(operands))


def finish(
    reduction: Reduction, arrays: Finish, outer: Sequence[kl.Index], span: kl.Span, partial: Partial
) -> None:
    """Store the results of some channels along the last axis, from all their elements' totals."""

    def store(
        formula: Formula, known: dict[int, kl.Value], outputs: Sequence[kl.Out], last: Any
    ) -> None:
        for at in (at for at in formula.inputs if at >= 0):
            known[at] = operand = arrays.operands[at]
            if isinstance(operand, kl.Array):
                is_constant = isinstance(operand.strides[-1], int) and not operand.strides[-1]
                known[at] = operand.load(*outer, 0 if is_constant else last)
        for output, result in zip(outputs, formula.evaluate(known), strict=True):
            output.store(*outer, last, result.to(output.dtype))

    totals = by_total(reduction.totals, partial)
    known = {
        -1 - at: _reduced(kind, totals[number], arrays.elements)
        for at, (kind, number) in enumerate(reduction.steps)
    }
    many = len(reduction.finish.results)
    store(reduction.finish, known, arrays.outputs[:many], span)
    if reduction.once:
        with kl.when(sum(outer, span.start) == 0):
            store(reduction.once, {}, arrays.outputs[many:], 0)


def _reduced(kind: str, slots: Partial, elements: kl.Value) -> kl.Value:
    count = elements.to(slots[0].dtype)
    if len(slots) == 1:
        return slots[0] if kind == "sum" else slots[0] / count
    _, mean, deviations = slots
    if kind == "variance":
        return kl.maximum(deviations, 0) / count
    return mean * count if kind == "sum" else kl.where(count == 0, math.nan, mean)


def plain_sums(dtype: kl.DType, count: int) -> Reduction:
    """The reduction whose results are so many sums, as they are."""
    places = range(count)
    finished = Formula(tuple(Step("input", dtype, (), -1 - at) for at in places), tuple(places))
    return Reduction((Total(dtype, False),) * count, tuple(("sum", at) for at in places), finished)


def partial_arrays(
    scratch: Scratch, totals: Sequence[Total], chunks: int, channels: int
) -> tuple[View, ...]:
    return tuple(scratch.take(dtype, chunks, channels) for dtype in slot_dtypes(totals))


def store_partial(
    partials: Sequence[kl.Out], chunk: kl.Index, channel: kl.Index | kl.Span, partial: Partial
) -> None:
    lanes = max(slot.lanes for slot in partial)
    for array, slot in zip(partials, partial, strict=True):
        array.store(chunk, channel, kl.splat(slot, lanes).to(array.dtype))


def finishing_launch(
    reduction: Reduction, partials: Sequence[View], arrays: Destination, target: Target
) -> Launch:
    """The partials may also come as (lines, chunks, channels along the last of the kept axes)."""
    lines, width = math.prod(arrays.shape[:-1]), arrays.shape[-1]
    if partials[0].ndim == 2:
        partials = [view.split(1, lines, width).permute(1, 0, 2) for view in partials]
    chunks = partials[0].shape[1]
    if target.model == "simd":
        per_task = greater(1, _PARTIALS_PER_CPU_TASK // (greater(chunks, 1) * width))
        kernel = stage_finish_simd(tuple(partials), arrays, per_task, reduction=reduction)
        return Launch(kernel, ceil_div(lines, per_task))
    threads = block_threads(reduction.totals, _THREADS, target)
    wanted = clamp(ceil_div(typical(chunks), _LOADS_IN_FLIGHT), 1, min(_MOST_SHARERS, threads))
    sharers = 1 << (wanted - 1).bit_length()
    kernel = stage_finish_simt(tuple(partials), arrays, sharers, reduction=reduction)
    return Launch(kernel, ceil_div(lines * width, threads // sharers), threads)


@kl.kernel
def stage_finish_simd(
    partials: Sequence[kl.In], arrays: Destination, per_task: kl.Value, *, reduction: Reduction
) -> None:
    lines, chunks, width = partials[0].shape
    totals, lanes = widened(reduction.totals), kl.target().lanes(kl.f64)
    first = kl.task_id() * per_task
    for line in kl.loop(first, kl.minimum(first + per_task, lines)):
        outer = kl.unravel(line, *arrays.shape[:-1])
        for span in kl.spans(width, lanes):
            running = Running(totals, lanes)
            for chunk in kl.loop(chunks):
                running.merge([array.load(line, chunk, span) for array in partials])
            arrays.store(reduction, outer, span, running.get())


@kl.kernel
def stage_finish_simt(
    partials: Sequence[kl.In], arrays: Destination, sharers: kl.Value, *, reduction: Reduction
) -> None:
    """This is nearly all latency, so several threads share a channel's chunks."""
    lines, chunks, width = partials[0].shape
    totals, channels = reduction.totals, kl.divmod(kl.thread_count(), sharers)[0]
    sharer, own = kl.divmod(kl.thread_id(), channels)
    line, column = kl.divmod(kl.task_id() * channels + own, width)
    outer, running = kl.unravel(line, *arrays.shape[:-1]), Running(totals)
    if isinstance(arrays, Finish):
        arrays = arrays.fetched(reduction, [*outer, column], (line < lines) & (sharer == 0))
    for first in kl.loop(sharer, kl.where(line < lines, chunks, 0), sharers * _LOADS_IN_FLIGHT):
        batch = [first + sharers * step for step in range(_LOADS_IN_FLIGHT)]
        loaded = [[x.load(line, at, column, mask=at < chunks) for x in partials] for at in batch]
        running.merge(merge_all(totals, loaded))
    # With no more channels than threads, each goes to the thread of its own number.
    for _, partial in channel_totals(totals, running.get(), sharer, sharers, own, channels):
        with kl.when(line < lines):
            arrays.store(reduction, outer, kl.Span(column, 1), partial)

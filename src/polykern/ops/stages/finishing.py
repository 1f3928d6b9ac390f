"""The end of every reduction: merging partial totals in a fixed order, and applying a formula.

A reduction's results are numbered along its kept axes, as "channels". Partial totals are one
array of (chunks, channels) for each slot.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise.traversal import merged_axes
from polykern.ops.scratch import Scratch
from polykern.ops.stages.passes import Operand, Shape, only_read
from polykern.ops.stages.stage import Reduction, Total
from polykern.ops.stages.totals import Partial, Running, by_total, slot_dtypes
from polykern.runtime.plans import Launch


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
        return cls(tuple(arrays[:split]), tuple(arrays[split:]), shape[first:], float(count))


def finish(reduction: Reduction, arrays: Finish, channel: kl.Value, partial: Partial) -> None:
    """Store one channel's results, from the totals of all its elements."""
    place = kl.unravel(channel, *arrays.shape)

    def store(formula: Formula, known: dict[int, kl.Value], outputs: Sequence[kl.Out]) -> None:
        for at in formula.inputs:
            if at >= 0:
                operand = arrays.operands[at]
                known[at] = operand.load(*place) if isinstance(operand, kl.Array) else operand
        for output, result in zip(outputs, formula.evaluate(known), strict=True):
            output.store(*place, result.to(output.dtype))

    totals = by_total(reduction.totals, partial)
    reduced = [_reduced(kind, totals[number], arrays.elements) for kind, number in reduction.steps]
    many = len(reduction.finish.results)
    store(reduction.finish, {-1 - at: x for at, x in enumerate(reduced)}, arrays.outputs[:many])
    if reduction.once:
        with kl.when(channel == 0):
            store(reduction.once, {}, arrays.outputs[many:])


def _reduced(kind: str, slots: Partial, elements: kl.Value) -> kl.Value:
    if len(slots) == 1:
        return slots[0] if kind == "sum" else slots[0] / elements.to(slots[0].dtype)
    _, mean, deviations = slots
    count = elements.to(mean.dtype)
    if kind == "variance":
        return kl.maximum(deviations, 0) / count
    return mean * count if kind == "sum" else kl.where(count == 0, math.nan, mean)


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
    reduction: Reduction, partials: Sequence[View], arrays: Finish, target: Target
) -> Launch:
    kernel = stage_finish(tuple(partials), arrays, reduction=reduction)
    return Launch.over(partials[0].shape[1], kernel, target)


@kl.kernel
def stage_finish(partials: Sequence[kl.In], arrays: Finish, *, reduction: Reduction) -> None:
    chunks, channels = partials[0].shape
    for channel in kl.each(channels):
        running = Running(reduction.totals)
        for chunk in kl.loop(chunks):
            running.merge([array.load(chunk, channel) for array in partials])
        finish(reduction, arrays, channel, running.get())

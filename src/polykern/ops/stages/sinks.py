"""Where a task's totals go: into results if it has seen whole channels, or else into partials."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import typical
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.scratch import Scratch
from polykern.ops.stages.finishing import Finish, finish, finishing_launch
from polykern.ops.stages.loops import COLUMNS, Loops, picked, pinned
from polykern.ops.stages.stage import Reduction
from polykern.ops.stages.totals import Partial, slot_dtypes
from polykern.runtime.plans import Launch


class Sink(NamedTuple):
    """One of the two is set. Its arrays have the loops' axes, with a place for each tile along
    those that are reduced."""

    results: Finish | None
    partials: tuple[Any, ...] | None

    def take(
        self, reduction: Reduction, outer: Sequence[kl.Index], span: kl.Span, partial: Partial
    ) -> None:
        if self.results is not None:
            finish(reduction, self.results, outer, span, partial)
        for array, slot in zip(self.partials or (), partial, strict=False):
            array.store(*outer, span, slot.to(array.dtype))


def sink_for(
    loops: Loops, row_tiles: int, column_tiles: int, target: Target, scratch: Scratch
) -> tuple[Sink | None, list[Launch]]:
    """The sink of a kernel that cuts rows and columns so, and the launch that is to follow it."""
    reduction = loops.work.reduction
    if reduction is None:
        return None, []
    tiles = (*loops.outer, row_tiles, column_tiles)
    reduced = [axis for axis, flag in enumerate(loops.reduced) if flag]
    chunks = math.prod(tiles[axis] for axis in reduced)
    elements = math.prod(loops.work.shape[axis] for axis in loops.work.axes)
    if typical(chunks) == 1 == chunks and loops.fold == 1:
        return Sink(Finish(pinned(loops.finish_inputs), loops.finished, (), elements), None), []

    shape = tuple(tiles[axis] if axis in reduced else n for axis, n in enumerate(loops.shape))
    kept = [axis for axis, size in enumerate(shape) if axis not in reduced and size > 1]
    # The parts of a folded row lie as further chunks do.
    dense = View.dense("", kl.u8, shape, [*kept[:-1], *reduced, *kept[-1:]])
    axes: list[int | None] = [*kept] or [None]
    sizes = picked((*shape[:COLUMNS], shape[COLUMNS] // loops.fold), axes, 1)
    partials = [
        scratch.take(dtype, math.prod(sizes[:-1]), chunks * loops.fold, sizes[-1])
        for dtype in slot_dtypes(reduction.totals)
    ]
    operands, outputs = (
        [x.restride(sizes, picked(x.strides, axes, 0)) if isinstance(x, View) else x for x in group]
        for group in (loops.finish_inputs, loops.finished)
    )
    arrays = Finish(pinned(operands), tuple(outputs), sizes, elements)
    sink = Sink(None, tuple(view.restride(shape, dense.strides) for view in partials))
    return sink, [finishing_launch(reduction, partials, arrays, target)]

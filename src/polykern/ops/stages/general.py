"""Reductions on any device, an element at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.scratch import Scratch
from polykern.ops.stages.finishing import Finish, finishing_launch, partial_arrays, store_partial
from polykern.ops.stages.passes import Pass, kept_shape, only_read
from polykern.ops.stages.stage import Reduction, Total
from polykern.ops.stages.totals import Accumulator
from polykern.runtime.plans import Launch


def plan(work: Pass, reduction: Reduction, target: Target, scratch: Scratch) -> list[Launch]:
    kept = kept_shape(work.shape, work.axes)
    reduced = tuple(size if axis in work.axes else 1 for axis, size in enumerate(work.shape))
    count, channels = math.prod(reduced), math.prod(kept)
    run = max(64, math.isqrt(count))
    chunks = max(1, ceil_div(count, run))
    partials = partial_arrays(scratch, reduction.totals, chunks, channels)
    inputs = only_read(work.operands, work.body)
    kernel = stage_general(
        tuple(x.broadcast_to(work.shape) if isinstance(x, View) else x for x in inputs),
        work.stored,
        partials,
        kept,
        reduced,
        count,
        run,
        body=work.body,
        totals=reduction.totals,
    )
    arrays = Finish.of(reduction, work.operands, work.finished, kept, range(len(kept)), count)
    return [
        Launch.over(chunks * channels, kernel, target),
        finishing_launch(reduction, partials, arrays, target),
    ]


@kl.kernel
def stage_general(
    inputs: Sequence[Any],
    stored: Sequence[kl.Out],
    partials: Sequence[kl.Out],
    kept: Sequence[kl.Value],
    reduced: Sequence[kl.Value],
    count: kl.Value,
    run: kl.Value,
    *,
    body: Formula,
    totals: tuple[Total, ...],
) -> None:
    chunks, channels = partials[0].shape
    for item in kl.each(chunks * channels):
        chunk, channel = kl.divmod(item, channels)
        sums = Accumulator(totals, 1)
        for position in kl.loop(chunk * run, kl.minimum(chunk * run + run, count)):
            pairs = zip(kl.unravel(channel, *kept), kl.unravel(position, *reduced), strict=True)
            place = [first + second for first, second in pairs]
            loaded = [x.load(*place) if isinstance(x, kl.Array) else x for x in inputs]
            results = body.evaluate(dict(enumerate(loaded)))
            for output, result in zip(stored, results, strict=False):
                output.store(*place, result.to(output.dtype))
            sums.add(results[len(stored) :])
            sums.recentre()
        store_partial(partials, chunk, channel, sums.get())

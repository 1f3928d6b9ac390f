"""Resampling on a GPU without antialiasing: a thread goes down a column, with its taps unrolled."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.ops.images.general import DEEP
from polykern.ops.images.passes import Inputs, Job, Pixel, Recipe, Taps, either
from polykern.ops.images.resampling import Resampling
from polykern.runtime.plans import Decline, Launch, Plan

_ROWS_PER_THREAD = 8
_THREADS_PER_SM = 2048


def _weights(window: Taps, taps: int) -> list[kl.Value]:
    """Zero past the window's end."""
    weights = window.weights.load(0, lanes=taps, mask=window.start < window.stop)
    return [weights[tap] for tap in range(taps)]


def _sum(job: Job, window: Taps, weights: Pixel, read: Callable[[int, kl.Value], Pixel]) -> Pixel:
    """`read(tap, wanted)` gives zeros for a tap of no weight, which may lie outside the image."""
    totals = [total.get() for total in job.start(window, job.recipe.group)]
    for tap, weight in enumerate(weights):
        values = read(tap, weight != 0)
        totals = [kl.fma(v, weight, total) for v, total in zip(values, totals, strict=True)]
    return totals


def _fill_column(
    job: Job, out: kl.Array, x: kl.Value, top: kl.Value, end: kl.Value, taps: int
) -> None:
    source, columns, channels = job.source, job.column_taps(job.unflipped(x)), job.recipe.group
    across = _weights(columns, taps)
    finishers = [job.finisher([c], out.dtype) for c in range(channels)]

    def along_row(top: kl.Value, below: int, is_read: kl.Value) -> Pixel:
        def read(tap: int, wanted: kl.Value) -> Pixel:
            pixel = source.elements.at(source.offset(top + below, columns.start + tap))
            values = [
                pixel.load(source.channel * c, mask=wanted & is_read) for c in range(channels)
            ]
            return [value.to(job.recipe.sums) for value in values]

        return _sum(job, columns, across, read)

    def down_column(rows: Taps) -> Pixel:
        return _sum(job, rows, _weights(rows, taps), functools.partial(along_row, rows.start))

    for y in kl.loop(top, end):
        rows = job.row_taps(y)
        pixel = either(
            job.pads and rows.start == rows.stop,
            lambda: job.fill,
            functools.partial(down_column, rows),
            [kl.var(fill) for fill in job.fill],
        )
        for c, value in enumerate(pixel):
            out.store(y, x, c, finishers[c](value))


@kl.kernel
def resample_columns(
    inputs: Inputs, out: kl.Out, band: kl.Value, *, recipe: Recipe, taps: int
) -> None:
    """An item is a group of channels of `band` rows of one column."""
    count, height, width, channels = out.shape
    sizes = count, channels // recipe.group, (height + band - 1) // band, width
    for item in kl.each(math.prod(sizes)):
        image, group, turn, x = kl.unravel(item, *sizes)
        first, top = group * recipe.group, turn * band
        job, end = Job(inputs, image, first, recipe), kl.minimum(top + band, height)
        _fill_column(job, out[image].at(0, 0, first), x, top, end, taps)


def in_columns(call: Resampling, target: Target) -> Plan | Decline:
    kind, (count, height, width, channels) = call.request.filter, call.result.shape
    if call.copies or call.backward or kind.stretched_taps or kind.fixed_taps > 4:
        return Decline("it is for bilinear and bicubic without antialiasing")
    if channels > DEEP and call.result.is_dense(3):
        return Decline("there are channels enough for neighbouring threads to take one group each")
    group, band = call.group(4), _ROWS_PER_THREAD
    columns = count * (channels // group) * width
    while band > 1 and columns * ceil_div(height, band) < target.processors * _THREADS_PER_SM:
        band //= 2

    def launch(inputs: Inputs, recipe: Recipe) -> Launch:
        kernel = resample_columns(inputs, call.result, band, recipe=recipe, taps=kind.fixed_taps)
        return Launch.over(columns * ceil_div(height, band), kernel, target)

    return call.plan(target, group, launch)

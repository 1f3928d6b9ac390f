"""Resampling one output at a time: for any device, and best where windows are tiny."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from polykern import lang as kl
from polykern.core.dtypes import unsigned
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.images.op import RESAMPLERS
from polykern.ops.images.passes import Inputs, Job, Recipe
from polykern.ops.images.resampling import Resampling
from polykern.runtime.plans import Launch, Plan

_OUTPUTS_PER_CPU_TASK = 1 << 14
DEEP = 8
"""More interleaved channels than this are worth spreading over lanes or threads."""


def store_pixels(job: Job, out: kl.Array, pixels: Iterator[tuple[kl.Value, kl.Value]]) -> None:
    """Compute each (y, x) of `out`, whose axes are (H, W, the job's channels)."""
    finishers = [job.finisher([c], out.dtype) for c in range(job.recipe.group)]
    for y, x in pixels:
        for c, value in enumerate(job.compute(y, x)):
            out.store(y, x, c, finishers[c](value))


def rectangle(
    top: kl.Index, bottom: kl.Index, left: kl.Index, right: kl.Index
) -> Iterator[tuple[kl.Value, kl.Value]]:
    for y in kl.loop(top, bottom):
        for x in kl.loop(left, right):
            yield y, x


@kl.kernel
def resample_pixels(inputs: Inputs, out: kl.Out, *, recipe: Recipe, interleaved: bool) -> None:
    """An item is a group of channels of one pixel, and neighbours are neighbours in `out`."""
    count, height, width, channels = out.shape
    groups = channels // recipe.group
    for item in kl.each(count * height * width * groups):
        if interleaved:
            image, y, x, group = kl.unravel(item, count, height, width, groups)
        else:
            image, group, y, x = kl.unravel(item, count, groups, height, width)
        first = group * recipe.group
        store_pixels(Job(inputs, image, first, recipe), out[image].at(0, 0, first), iter([(y, x)]))


@kl.kernel
def resample_rows(inputs: Inputs, out: kl.Out, band: kl.Value, *, recipe: Recipe) -> None:
    """A task is a group of channels of a band of rows."""
    count, height, width, channels = out.shape
    bands = (height + band - 1) // band
    image, group, turn = kl.unravel(kl.task_id(), count, channels // recipe.group, bands)
    first, top = group * recipe.group, turn * band
    pixels = rectangle(top, kl.minimum(top + band, height), 0, width)
    store_pixels(Job(inputs, image, first, recipe), out[image].at(0, 0, first), pixels)


@kl.kernel
def resample_deep(
    inputs: Inputs, out: kl.Out, band: kl.Value, *, recipe: Recipe, lanes: int
) -> None:
    """A task is a band of rows, with vectors along the channels."""
    _, height, width, channels = out.shape
    image, turn = kl.divmod(kl.task_id(), (height + band - 1) // band)
    job = Job(inputs, image, kl.zeros(image.dtype), recipe)
    source, finish = job.source, job.finisher([0], out.dtype)
    for y, x in rectangle(turn * band, kl.minimum(turn * band + band, height), 0, width):
        for span in kl.spans(channels, lanes):

            def read(row: kl.Value, column: kl.Value, span: kl.Span = span) -> list[kl.Value]:
                return [source.elements.at(source.offset(row, column)).load(span)]

            out.store(image, y, x, span, finish(job.compute(y, x, read, lanes)[0]))


def is_deep(call: Resampling) -> bool:
    source, result = call.source, call.result
    dense = isinstance(source, View) and source.is_dense(3) and result.is_dense(3)
    return dense and result.shape[3] > DEEP and call.statistics is None and not call.survey.pads


def one_at_a_time(call: Resampling, target: Target) -> Plan:
    source = call.source
    moves = call.copies and call.statistics is None and not call.survey.pads
    if not (moves and isinstance(source, View)):
        return _plan(call, target)
    # Pixels are only moved, so any dtype goes as unsigned integers: in parts, if it is wide or odd.
    bits = unsigned(min(source.dtype.itemsize & -source.dtype.itemsize, 8))
    plans = [
        _plan(
            dataclasses.replace(
                call, source=source.part(bits, part), result=call.result.part(bits, part)
            ),
            target,
        )
        for part in range(source.dtype.itemsize // bits.itemsize)
    ]
    launches = [*plans[0].launches, *(plan.launches[-1] for plan in plans[1:])]
    return dataclasses.replace(plans[0], launches=launches)


def _plan(call: Resampling, target: Target) -> Plan:
    out = call.result
    count, height, width, channels = out.shape

    def launch(inputs: Inputs, recipe: Recipe) -> Launch:
        if target.model == "simt":
            kernel = resample_pixels(inputs, out, recipe=recipe, interleaved=out.is_dense(3))
            return Launch.over(out.size // recipe.group, kernel, target)
        groups = 1 if is_deep(call) else channels // recipe.group
        band = clamp(_OUTPUTS_PER_CPU_TASK * groups // (width * channels), 1, height)
        if is_deep(call):
            # Finding a window's pixels costs more than a few vectors of them do.
            lanes = target.lanes(recipe.sums) * (target.registers // 4)
            lanes = lanes if channels >= lanes else 2 * target.lanes(recipe.sums)
            kernel = resample_deep(inputs, out, band, recipe=recipe, lanes=lanes)
        else:
            kernel = resample_rows(inputs, out, band, recipe=recipe)
        return Launch(kernel, count * groups * ceil_div(height, band))

    return call.plan(
        target, 1 if is_deep(call) and target.model == "simd" else call.group(4), launch
    )


for _operator in RESAMPLERS:
    _operator.planner()(one_at_a_time)

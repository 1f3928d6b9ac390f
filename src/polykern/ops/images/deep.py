"""Resampling many interleaved channels on a CPU, as feature maps have.

The horizontal pass has vectors along the channels, and leaves its lines in a ring. The vertical
pass takes a line as one run, so its cost does not depend on the number of channels.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, greater, lesser
from polykern.core.targets import CACHE_LINE, Target
from polykern.ops.images import placements as column
from polykern.ops.images.general import is_deep
from polykern.ops.images.passes import TERMS_PER_BLOCK, Inputs, Job, Pixel, Recipe
from polykern.ops.images.placements import Shared, power_of_two
from polykern.ops.images.resampling import Resampling
from polykern.runtime.plans import Decline, Launch, Plan

_RING_BYTES = 128 << 10
_LINE_BYTES = 4 << 10  # so that the few lines of an enlargement stay in the first-level cache
_BAND = 64


class Tiling(NamedTuple):
    channels: Any
    columns: Any
    depth: Any
    """The lines that the ring keeps: a power of two."""


def _spans(size: kl.Value, dtype: kl.DType) -> Iterator[kl.Span]:
    """Several registers at a time, since finding a tap costs more than one of them does."""
    lanes = kl.target().lanes(dtype)
    bulk = lanes * (kl.target().registers // 4)
    whole = size & -bulk
    for start in kl.loop(0, whole, bulk):
        yield kl.Span(start, bulk)
    yield from kl.spans(size, 2 * lanes, whole)


@kl.kernel
def resample_deep_lines(inputs: Inputs, out: kl.Out, tiling: Tiling, *, recipe: Recipe) -> None:
    """A task is a band of rows of some columns. `out` is (N, H, W * C)."""
    (channels, columns, depth), height, width = tiling, inputs.height, inputs.width
    counts = (height + _BAND - 1) // _BAND, (width + columns - 1) // columns
    image, band, panel = kl.unravel(kl.task_id(), out.shape[0], *counts)
    job, top, left = (
        Job(inputs, image, kl.zeros(image.dtype), recipe),
        band * _BAND,
        panel * columns,
    )
    source, finish = job.source, job.finisher([0], out.dtype)
    ring = kl.local(recipe.sums, _RING_BYTES // recipe.sums.itemsize)
    right, done = kl.minimum(left + columns, width), kl.var(kl.zeros(image.dtype))

    def slot(line: kl.Value) -> kl.Array:
        return ring.at((line & depth - 1) * (ring.shape[0] // depth))

    def horizontal_pass(line: kl.Value) -> None:
        for x in kl.loop(left, right):
            taps = job.column_taps(x)
            for span in _spans(channels, recipe.sums):

                def read(at: kl.Value, span: kl.Span = span) -> Pixel:
                    return [source.elements.at(source.offset(line, at)).load(span)]

                (value,) = job.resample(taps, read, 1, span.lanes, short=True)
                slot(line).at((x - left) * channels).store(span, value)

    for y in kl.loop(top, kl.minimum(top + _BAND, height)):
        taps = job.row_taps(y)
        for line in kl.loop(kl.maximum(done.get(), taps.start), taps.stop):
            horizontal_pass(line)
            done.set(line + 1)
        for span in _spans((right - left) * channels, recipe.sums):

            def read(line: kl.Value, span: kl.Span = span) -> Pixel:
                return [slot(line).load(span)]

            (value,) = job.resample(taps, read, 1, span.lanes, short=True)
            rows = out[image].at(y, left * channels)
            for at in range(0, span.lanes, CACHE_LINE // out.dtype.itemsize):
                rows.prefetch(1, span.start + at)  # a row is too short for the hardware to follow
            rows[0].store(span, finish(value))


def in_deep_lines(call: Resampling, target: Target) -> Plan | Decline:
    placed, result = call.placements, call.result
    count, height, width, channels = result.shape
    if call.copies or not is_deep(call) or not isinstance(placed, Shared):
        return Decline("it is for sums of many interleaved channels, in images that are all alike")
    if call.rounds_passes and placed.row[column.VERTICAL_FIRST]:
        return Decline("the horizontal pass must go first")
    if width > 1 and result.strides[2] != channels:
        return Decline("the result's rows are not runs of memory")
    down, across = [call.readers] * 2 if call.backward else placed.row[column.PITCH : column.TABLE]
    depth, pixel = power_of_two(down), channels * call.sums.itemsize
    if greater(down, across) > TERMS_PER_BLOCK or depth * pixel > _RING_BYTES:
        return Decline("the windows are too long")
    columns = clamp(lesser(_LINE_BYTES, _RING_BYTES // depth) // pixel, 1, width)
    out = result.restride((count, height, width * channels), (*result.strides[:2], 1))

    def launch(inputs: Inputs, recipe: Recipe) -> Launch:
        tiling, recipe = Tiling(channels, columns, depth), recipe._replace(either_order=False)
        kernel = resample_deep_lines(inputs, out, tiling, recipe=recipe)
        return Launch(kernel, count * ceil_div(height, _BAND) * ceil_div(width, columns))

    return call.plan(target, 1, launch)

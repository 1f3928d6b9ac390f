"""Resampling on a GPU: a block makes a tile of the result, with the first pass in shared memory.

A thread owns a column of the tile in a few rows. The first pass goes through the source a chunk of
lines at a time, and the threads add each chunk to their sums, so windows may have any length.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import WARP, Target
from polykern.lang.scheduling import keep_resident
from polykern.ops.images.columns import in_columns
from polykern.ops.images.general import DEEP
from polykern.ops.images.moving import as_a_copy
from polykern.ops.images.op import RESAMPLERS
from polykern.ops.images.passes import TERMS_PER_BLOCK, Inputs, Job, Pixel, Recipe, Taps, either
from polykern.ops.images.placements import TAP_GROUP
from polykern.ops.images.resampling import Resampling
from polykern.runtime.plans import Decline, Launch, Plan

_WARPS = 4
_ROWS_PER_THREAD = 4
_LINES_AT_ONCE = 4
"""Source rows that a thread resamples with one reading of its weights."""
_RESIDENT_BLOCKS = 5
"""Left alone, ptxas takes so many registers that the kernel runs at half the speed."""


class _Lines:
    """The first pass's results: a chunk of lines of WARP pixels. 8-bit channels share a word."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.capacity = 96 if recipe.exact else 128 // recipe.sums.itemsize
        words = 1 if recipe.exact else recipe.group
        # The odd pitch serves the vertical pass too, whose warps go along the first axis.
        self._memory = kl.local(recipe.sums, words, self.capacity, WARP + recipe.either_order)

    def store(self, line: kl.Value, place: kl.Value, pixel: Pixel) -> None:
        if self._recipe.exact:
            pixel = [sum((value << 8 * c for c, value in enumerate(pixel) if c), pixel[0])]
        for word, value in enumerate(pixel):
            self._memory.store(word, line, place, value)

    def load(self, line: kl.Value, place: kl.Value) -> Pixel:
        if self._recipe.exact:
            return _bytes([self._memory.load(0, line, place)])[: self._recipe.group]
        return [self._memory.load(c, line, place) for c in range(self._recipe.group)]


def _bytes(words: Sequence[kl.Value]) -> list[kl.Value]:
    return [word >> shift & 0xFF for word in words for shift in (0, 8, 16, 24)]


def _sum_words(job: Job, offsets: Sequence[kl.Value], taps: Taps, channels: range) -> Pixel:
    """Resample runs of pixels with these channels from each of `offsets`, reading aligned words."""
    source, recipe, step = job.source, job.recipe, len(channels)

    def word(run: kl.Array, index: int) -> kl.Value:
        return run.load(4 * index, lanes=4).bitcast(kl.u32)

    totals = [job.start(taps, step, 1, job.fill[channels.start :]) for _ in offsets]
    runs = [source.elements.at(offset & -4) for offset in offsets]
    shifts = [(offset & 3).to(kl.u64) << 3 for offset in offsets]
    carried = [kl.var(word(run, 0)) for run in runs]
    for tap in kl.loop(0, taps.stop - taps.start, TAP_GROUP):
        weights = taps.weights.load(tap, lanes=TAP_GROUP)
        for run, shift, carry, sums in zip(runs, shifts, carried, totals, strict=True):
            words = [carry.get(), *(word(run.at(tap * step), i + 1) for i in range(step))]
            carry.set(words[-1])
            pairs = [kl.vector(words[i : i + 2]).bitcast(kl.u64) for i in range(step)]
            for place, value in enumerate(_bytes([(pair >> shift).to(kl.i32) for pair in pairs])):
                sums[place % step].add(value * weights[place // step])
    return [recipe.rounded(total.get()) for sums in totals for total in sums]


def _sum_groups(job: Job, rows: Sequence[kl.Value], taps: Taps) -> Pixel:
    """`Job.resample` of one channel in floats, with the loads of a group of taps in flight at once.

    One channel of one tap leaves too few, and each would wait for its weight.
    """
    recipe, totals = job.recipe, job.start(taps, len(rows))
    for first in kl.loop(taps.start, taps.stop, TERMS_PER_BLOCK):
        block = recipe.start(len(rows))
        for x in kl.loop(first, kl.minimum(first + TERMS_PER_BLOCK, taps.stop), TAP_GROUP):
            weights = taps.weights.load(x - taps.start, lanes=TAP_GROUP)
            for tap in range(TAP_GROUP):
                at, weight = kl.minimum(x + tap, taps.stop - 1), weights[tap]
                for total, y in zip(block, rows, strict=True):
                    term = job.source.read(y, at, 1)[0].to(recipe.sums)
                    total.set(kl.where(weight != 0, kl.fma(term, weight, total.get()), total.get()))
        for total, part in zip(totals, block, strict=True):
            total.add(part.get())
    return [total.get() for total in totals]


def _along_rows(job: Job, rows: Sequence[kl.Value], taps: Taps) -> Pixel:
    """One output of the horizontal pass in each of some rows: every channel of one, and so on."""
    source, recipe, group = job.source, job.recipe, job.recipe.group
    count = len(rows) * group

    def by_elements() -> Pixel:
        return job.resample(
            taps, lambda x: [v for y in rows for v in source.read(y, x, group)], count
        )

    if not recipe.exact:
        in_groups = group == 1 and not (recipe.whole or recipe.backward)
        return _sum_groups(job, rows, taps) if in_groups else by_elements()
    offsets = [source.offset(y, taps.start) for y in rows]

    def interleaved() -> Pixel:
        return _sum_words(job, offsets, taps, range(group))

    def planar() -> Pixel:
        planes = [
            _sum_words(job, [at + c * source.channel for at in offsets], taps, range(c, c + 1))
            for c in range(group)
        ]
        return [plane[row] for row in range(len(rows)) for plane in planes]

    # Whole words overhang a window, where the weights are zero, but must not overhang the memory.
    padded = taps.stop - taps.start + (TAP_GROUP - 1) & -TAP_GROUP
    low, high = kl.minimum(offsets[0], offsets[-1]), kl.maximum(offsets[0], offsets[-1])

    def readable(step: int, spread: kl.Index) -> kl.Value:
        inside: kl.Value = high + spread + padded * step + 4 <= source.elements.shape[0]
        return (source.pixel == step) & (low & -4 >= source.lowest) & inside

    holders = recipe.start(count)
    if group == 1:
        return either(readable(1, 0), interleaved, by_elements, holders)
    in_planes = (source.channel >= 0) & readable(1, source.channel * (group - 1))
    return either(
        (source.channel == 1) & readable(group, 0),
        interleaved,
        lambda: either(in_planes, planar, by_elements, holders),
        holders,
    )


class _Tile:
    """Rows [top, bottom) of WARP columns. Threads beyond the result repeat its last column."""

    def __init__(
        self, job: Job, top: kl.Value, bottom: kl.Value, left: kl.Value, width: kl.Value
    ) -> None:
        self._job, self._top, self._bottom = job, top, bottom
        self._warp, self._lane = kl.divmod(kl.thread_id(), WARP)
        self._left, self._last = left, kl.minimum(left + WARP, width) - 1
        self._lines = _Lines(job.recipe)
        self._column = job.column_taps(job.unflipped(kl.minimum(left + self._lane, self._last)))
        self._rows = [top + self._warp + turn * _WARPS for turn in range(_ROWS_PER_THREAD)]
        self._totals = [job.recipe.start(job.recipe.group) for _ in self._rows]

    def horizontal_first(self) -> None:
        job, lines, group = self._job, self._lines, self._job.recipe.group
        start, stop = job.row_taps(self._top).start, job.row_taps(self._bottom - 1).stop
        for chunk in kl.loop(start, stop, lines.capacity):
            end = kl.minimum(chunk + lines.capacity, stop)
            for first in kl.loop(chunk + self._warp * _LINES_AT_ONCE, end, _WARPS * _LINES_AT_ONCE):
                rows = [kl.minimum(first + below, end - 1) for below in range(_LINES_AT_ONCE)]
                values = _along_rows(job, rows, self._column)
                for below in range(_LINES_AT_ONCE):
                    pixel = values[below * group : (below + 1) * group]
                    lines.store(first - chunk + below, self._lane, pixel)
            self._second_pass(chunk, end, lambda y: (job.row_taps(y), self._lane))

    def vertical_first(self) -> None:
        job, lines, group = self._job, self._lines, self._job.recipe.group
        ends = job.unflipped(self._left), job.unflipped(self._last)
        start, stop = (
            job.column_taps(kl.minimum(*ends)).start,
            job.column_taps(kl.maximum(*ends)).stop,
        )
        for chunk in kl.loop(start, stop, lines.capacity):
            end = kl.minimum(chunk + lines.capacity, stop)
            for y in kl.loop(self._rows[0], self._bottom, _WARPS):
                taps = job.row_taps(y)
                for x in kl.loop(chunk + self._lane, end, WARP):
                    read = functools.partial(job.source.read, x=x, group=group)
                    pixel = job.resample(taps, read, group)
                    lines.store(x - chunk, y - self._top, pixel)
            self._second_pass(chunk, end, lambda y: (self._column, y - self._top))

    def _second_pass(
        self, chunk: kl.Value, end: kl.Value, find: Callable[[kl.Value], tuple[Taps, kl.Value]]
    ) -> None:
        """`find(y)` gives the taps of this thread's pixel in row y, and its place in each line."""
        kl.barrier()
        for y, totals in zip(self._rows, self._totals, strict=True):
            with kl.when(y < self._bottom):
                self._add_chunk(totals, *find(y), chunk, end)
        kl.barrier()

    def _add_chunk(
        self, totals: list[kl.Variable], taps: Taps, place: kl.Value, chunk: kl.Value, end: kl.Value
    ) -> None:
        recipe = self._job.recipe
        block = totals if recipe.exact else recipe.start(recipe.group)
        between = kl.maximum(taps.start, chunk), kl.minimum(taps.stop, end)
        self._job.add_taps(block, taps, lambda line: self._lines.load(line - chunk, place), between)
        for total, part in () if recipe.exact else zip(totals, block, strict=True):
            total.add(part.get())

    def store(self, out: kl.Array) -> None:
        job, x = self._job, self._left + self._lane
        finishers = [job.finisher([c], out.dtype) for c in range(job.recipe.group)]
        for y, totals in zip(self._rows, self._totals, strict=True):
            with kl.when((y < self._bottom) & (x <= self._last)):
                if job.pads:
                    ends: Any = self._column.outside, job.row_taps(y).outside
                    for total, fill in zip(totals, job.fill, strict=True):
                        total.add(fill * kl.where(job.vertical_first, *ends))
                for c, total in enumerate(totals):
                    out.store(y, x, c, finishers[c](job.recipe.rounded(total.get())))


@kl.kernel
def resample_tiles(
    inputs: Inputs, out: kl.Out, grid: tuple[kl.Value, kl.Value], band: kl.Value, *, recipe: Recipe
) -> None:
    """A block takes `band` rows of WARP columns. `grid` counts those tiles in an image."""
    keep_resident(_RESIDENT_BLOCKS)
    count, height, width, channels = out.shape
    image, row, column, group = kl.unravel(kl.task_id(), count, *grid, channels // recipe.group)
    job, top = Job(inputs, image, group * recipe.group, recipe), row * band
    tile = _Tile(job, top, kl.minimum(top + band, height), column * WARP, width)
    with kl.when(job.vertical_first):
        if recipe.either_order:
            tile.vertical_first()
    with kl.otherwise():
        tile.horizontal_first()
    tile.store(out[image].at(0, 0, group * recipe.group))


def in_tiles(call: Resampling, target: Target) -> Plan | Decline:
    if call.copies or not (call.request.filter.stretched_taps or call.backward):
        return Decline("neighbouring outputs share few pixels without antialiasing")
    if call.result.shape[3] > DEEP and call.result.is_dense(3):
        return Decline("there are channels enough for neighbouring threads to take one group each")
    # With 64-bit indices the kernel spills registers, and takes 1.7 times as long.
    plans = [_plan_tiles(part, target) for part in call.parts()]
    return replace(plans[0], launches=[launch for plan in plans for launch in plan.launches])


def _plan_tiles(call: Resampling, target: Target) -> Plan:
    (count, height, width, channels), group = call.result.shape, call.group(4)
    columns = count * (channels // group) * ceil_div(width, WARP)
    band, wanted = _WARPS * _ROWS_PER_THREAD, target.processors * _RESIDENT_BLOCKS
    while band > _WARPS and columns * ceil_div(height, band) < wanted:
        band //= 2
    grid = ceil_div(height, band), ceil_div(width, WARP)
    out = call.result.pin(sizes=[3] if group == channels else [])

    def launch(inputs: Inputs, recipe: Recipe) -> Launch:
        kernel = resample_tiles(inputs, out, grid, band, recipe=recipe)
        return Launch(kernel, columns * grid[0], _WARPS * WARP)

    return call.plan(target, group, launch)


for _operator in RESAMPLERS:
    _operator.planner("simt")(as_a_copy)
    _operator.planner("simt")(in_tiles)
    _operator.planner("simt")(in_columns)

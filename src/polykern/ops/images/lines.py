"""Resampling 8-bit images on a CPU without antialiasing, where most source rows may go unread.

The rows of a window are first blended into one line of floats, whatever their channels. Each output
then takes its few taps from that line as vectors of four channels, and transposes them to planes.
"""

from __future__ import annotations

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import Target
from polykern.ops.images.passes import Inputs, Job, Pixel, Recipe, Taps
from polykern.ops.images.resampling import Resampling
from polykern.ops.images.strips import Interleaving, transposed
from polykern.runtime.plans import Decline, Launch, Plan

_LINE = 6144
"""Floats, which with the panel's tables fit a first-level cache."""
_PANEL = 512
_RUN = 32
_OUTPUTS_PER_TASK = 1 << 16


class _Panel:
    """Some columns of the result, whose source pixels fit the line."""

    def __init__(self, job: Job, taps: int, interleaved: bool) -> None:
        self._job, self._taps = job, taps
        self._lanes = max(kl.target().lanes(kl.f32), 8)
        self._order = Interleaving(job.recipe.group, self._lanes, interleaved)
        source, group = job.source, job.recipe.group
        self._line = kl.local(kl.f32, _LINE + 4 * _RUN + 4 * taps)
        self._places = kl.local(kl.i32, _PANEL)
        self._weights = kl.local(kl.f32, taps, _PANEL * 4)
        self._outside = kl.local(kl.f32, _PANEL)
        # Whole pixels are one run of memory if their channels are adjacent, in either order.
        adjacent = group == 1 or abs(source.channel) == 1
        self._in_runs = (source.pixel >= group) & (source.pixel <= 4) & adjacent
        self._reversed = group > 1 and self._in_runs & (source.channel < 0)
        self._step = kl.where(self._in_runs, source.pixel, 4)

    def prepare(self, left: kl.Value, right: kl.Value) -> kl.Value:
        """Take as many columns from `left` on as fit. Gives the one after the last."""
        job, end = self._job, kl.var(left + 1)
        first, right = job.column_taps(job.unflipped(left)), kl.minimum(right, left + _PANEL)

        def reach(x: kl.Value) -> tuple[kl.Value, kl.Value]:
            last = job.column_taps(job.unflipped(kl.minimum(x, right - 1)))
            return kl.minimum(first.start, last.start), kl.maximum(first.stop, last.stop)

        def fits() -> kl.Value:
            low, high = reach(end.get())
            return (end.get() < right) & ((high - low) * self._step <= _LINE)

        for _ in kl.loop_while(fits):
            end.add(1)
        count = end.get() - left
        count = kl.where((end.get() < right) & (count > self._lanes), count & -self._lanes, count)
        self._first, stop = reach(left + count - 1)
        self._pixels = stop - self._first
        for at in kl.loop(count + (self._lanes - 1) & -self._lanes):
            taps = job.column_taps(job.unflipped(left + kl.minimum(at, count - 1)))
            self._places.store(at, ((taps.start - self._first) * self._step).to(kl.i32))
            for tap in range(self._taps):
                weight = taps.weights.load(tap, mask=taps.start + tap < taps.stop)
                self._weights.store(tap, 4 * at, kl.splat(weight, 4))
            if taps.outside is not None:
                self._outside.store(at, taps.outside)
        # Taps of no weight read on past the pixels, where there must be no NaN.
        for at in kl.loop(0, (self._pixels + self._taps) * self._step + 4, _RUN):
            self._line.store(at, kl.zeros(kl.f32, _RUN))
        return left + count

    def blend(self, rows: Taps) -> None:
        """Fill the line from a window of rows that is not empty."""
        source, group, line = self._job.source, self._job.recipe.group, self._line
        weights = [
            rows.weights.load(tap, mask=rows.start + tap < rows.stop) for tap in range(self._taps)
        ]
        # A row of no weight is not fetched from memory: the first stands in for it.
        starts = [
            source.elements.at(
                source.offset(rows.start + (weight != 0).to(kl.i64) * tap, self._first)
            )
            for tap, weight in enumerate(weights)
        ]

        def blended(offset: kl.Index, span: kl.Span) -> kl.Value:
            levels = [start.at(offset).load(span).to(kl.i32).to(kl.f32) for start in starts]
            return _weighed(levels, weights)

        with kl.when(self._in_runs):
            lowest = kl.where(self._reversed, 1 - group, self._first * 0)
            for span in kl.spans(kl.maximum((self._pixels - 1) * self._step + group, 0), _RUN):
                line.store(span.start, blended(lowest, span))
        with kl.otherwise():
            with kl.when(source.pixel == 1):
                for span in kl.spans(self._pixels, self._lanes):
                    planes = [blended(source.channel * c, span) for c in range(group)]
                    line.store(4 * span.start, kl.interleave((planes * 4)[:4]))
            with kl.otherwise():
                for x in kl.loop(self._pixels):
                    for c in range(group):
                        offset = source.pixel * x + source.channel * c
                        line.store(4 * x + c, blended(offset, kl.Span(0, 1)))

    def store_row(self, out: kl.Array, left: kl.Value, right: kl.Value, rows: Taps) -> None:
        job, order = self._job, self._order
        finishers = [job.finisher(channels, out.dtype) for channels in order.channels]
        with kl.when(job.pads and rows.start == rows.stop):
            if job.pads:
                fills = order.arranged([kl.splat(fill, self._lanes) for fill in job.fill])
                values = [f(v) for f, v in zip(finishers, fills, strict=True)]
                for span in kl.spans(right, self._lanes, left):
                    order.store(out, span, values)
        with kl.otherwise():
            self.blend(rows)
            for span in kl.spans(right, self._lanes, left):
                planes = order.arranged(self._across(span.start - left, rows))
                order.store(out, span, [f(v) for f, v in zip(finishers, planes, strict=True)])

    def _across(self, at: kl.Value, rows: Taps) -> Pixel:
        job, lanes, group = self._job, self._lanes, self._job.recipe.group
        places = [self._places.load(at + lane).to(kl.i64) for lane in range(lanes)]
        lines = [self._line.at(tap * self._step) for tap in range(self._taps)]
        sums = []
        for first in range(4):  # each vector has the pixels that `transposed` puts in one
            own = range(first, lanes, 4)
            pixels = [kl.concat([line.load(places[x], lanes=4) for x in own]) for line in lines]
            weights = [
                kl.concat([self._weights.load(tap, 4 * (at + x), lanes=4) for x in own])
                for tap in range(self._taps)
            ]
            sums.append(_weighed(pixels, weights))
        planes = transposed([sums[x % 4][x // 4 * 4 : x // 4 * 4 + 4] for x in range(lanes)])[
            :group
        ]
        planes = [kl.where(self._reversed, b, a) for a, b in zip(planes, planes[::-1], strict=True)]
        if rows.outside is None:
            return planes
        beside = self._outside.load(at, lanes=lanes)
        share = kl.fma(beside, 1 - rows.outside, rows.outside)
        return [kl.fma(share, fill, plane) for fill, plane in zip(job.fill, planes, strict=True)]


def _weighed(values: Pixel, weights: Pixel) -> kl.Value:
    total = values[0] * weights[0]
    for value, weight in zip(values[1:], weights[1:], strict=True):
        total = kl.fma(value, weight, total)
    return total


@kl.kernel
def resample_lines(
    inputs: Inputs, out: kl.Out, band: kl.Value, *, recipe: Recipe, taps: int, interleaved: bool
) -> None:
    """A task is a band of rows. `out` is (N, H, C, W), or (N, H, 1, W * C)."""
    image, turn = kl.divmod(kl.task_id(), (inputs.height + band - 1) // band)
    job, left = Job(inputs, image, kl.zeros(image.dtype), recipe), kl.var(kl.zeros(image.dtype))
    panel = _Panel(job, taps, interleaved)
    for _ in kl.loop_while(lambda: left.get() < inputs.width):
        right = panel.prepare(left.get(), inputs.width)
        for y in kl.loop(turn * band, kl.minimum(turn * band + band, inputs.height)):
            panel.store_row(out[image, y], left.get(), right, job.row_taps(y))
        left.set(right)


def in_lines(call: Resampling, target: Target) -> Plan | Decline:
    kind, (count, height, width, channels) = call.request.filter, call.result.shape
    if call.source.dtype is not kl.u8 or call.sums is not kl.f32 or call.copies:
        return Decline("it is for 8-bit pixels that are weighed in floats")
    if kind.stretched_taps or kind.fixed_taps > 4 or channels > 4:
        return Decline("it is for up to four taps of up to four channels")
    if 4 * call.survey.pixels < kind.fixed_taps**2 * height * width:
        return Decline("each source row serves several rows, so the horizontal pass goes first")
    out, interleaved = call.rows_of_result(channels)
    band = clamp(_OUTPUTS_PER_TASK // width, 16, height)

    def launch(inputs: Inputs, recipe: Recipe) -> Launch:
        shape = {"recipe": recipe, "taps": kind.fixed_taps, "interleaved": interleaved}
        return Launch(resample_lines(inputs, out, band, **shape), count * ceil_div(height, band))

    return call.plan(target, channels, launch)

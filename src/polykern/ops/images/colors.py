"""Brightness, contrast, saturation and hue of 8-bit images, with the bits of Pillow's arithmetic.

Every step rounds to 8 bits. Contrast blends with the mean grey of the image as the steps before it
leave it, so a launch for each contrast first runs those steps and only adds up their greys.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, round_up
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.images.op import planes, statistics_of
from polykern.ops.images.parameters import BRIGHTNESS, CONTRAST, HUE, SATURATION
from polykern.ops.images.runs import widened
from polykern.ops.images.scaling import Normalizer
from polykern.runtime.operators import Call, Operator
from polykern.runtime.plans import Launch, Plan

Pixel = list[kl.Value]
"""float32 vectors of whole levels: red, green and blue, or grey."""

_THREADS = 256
_PIXELS_PER_TASK = {"simd": 1 << 16, "simt": 1 << 13}
_MOST_TASKS_AN_IMAGE = 256
_MOST_PIXELS_A_TASK = 1 << 22
"""So that their greys add up in 32 bits."""


def _whole(value: kl.Value) -> kl.Value:
    """The whole part of a level that is not negative, in float32."""
    if kl.target().model == "simt" and value.dtype is kl.f32:  # where conversions are slow
        nearest = value + 2.0**23 - 2.0**23
        return kl.where(nearest > value, nearest - 1, nearest)
    return value.to(kl.i32, saturate=False).to(kl.f32)


def grey(pixel: Pixel) -> kl.Value:
    """Pillow's integer formula, whose sums are below 2^24 and so exact in float32."""
    if len(pixel) == 1:
        return pixel[0]
    total: Any = 0.5
    for value, weight in zip(pixel, (19595, 38470, 7471), strict=True):
        total = kl.fma(value, weight / 65536, total)
    return _whole(total)


def blended(pixel: Pixel, base: kl.Value, factor: kl.Value) -> Pixel:
    moved = [base + factor * (value - base) for value in pixel]
    return [_whole(kl.where(v > 0, kl.where(v < 255, v, 255.0), 0.0)) for v in moved]


def turned(pixel: Pixel, shift: kl.Value) -> Pixel:
    """To 8-bit HSV and back. Pillow mixes float32 and float64, and its ties depend on which."""

    def wide(value: kl.Value) -> kl.Value:
        return value.to(kl.f64)

    def level(fraction: kl.Value) -> kl.Value:
        return (wide(fraction) * 255).to(kl.i32, saturate=False)

    def pick(chosen: kl.Value, a: kl.Value, b: kl.Value) -> kl.Value:
        return kl.where(chosen, a, b)

    red, green, blue = pixel
    high, low = pick(red > green, red, green), pick(red > green, green, red)
    high, low = pick(blue > high, blue, high), pick(blue < low, blue, low)
    reddest, greenest = red == high, green == high
    spread = kl.where(high == low, 1.0, high - low)
    ahead = (high - pick(reddest, blue, pick(greenest, red, green))) / spread
    behind = (high - pick(reddest, green, pick(greenest, blue, red))) / spread
    sector = kl.where(reddest, 0.0, kl.where(greenest, kl.constant(2.0, kl.f32), 4.0))
    turn = wide((wide(sector) + wide(ahead) - wide(behind)).to(kl.f32)) * (1 / 6) + 1
    hue = level(kl.where(turn < 1, turn, turn - 1).to(kl.f32)) + shift & 255
    saturation = level((high - low) / kl.where(high > 0, high, 1.0))

    sixth = hue * 6 * 0x8081 >> 23  # which divides by 255
    rest = ((hue * 6 - sixth * 255).to(kl.f64) * (1 / 255)).to(kl.f32)
    depth = (saturation.to(kl.f64) * (1 / 255)).to(kl.f32)
    falls = sixth & 1 == 1
    slope = kl.where(falls, wide(depth * rest), wide(depth) * (1 - wide(rest)))
    middle = _whole(wide(high) * (1 - slope) + 0.5)
    least = _whole(high * (1 - depth) + 0.5)

    def channel(peak: int) -> kl.Value:
        """Of a colour that is highest in the sixths `peak` and the one before."""
        since = sixth + (7 - peak)
        since = kl.where(since >= 12, since - 12, kl.where(since >= 6, since - 6, since))
        return pick(since < 2, high, pick((since == 2) | (since == 5), middle, least))

    return [channel(0), channel(2), channel(4)]


class Layout(NamedTuple):
    lanes: int
    interleaved: bool = False
    multiplies: bool = False
    bounded: bool = False


class _Share:
    """A task's share of an image's pixels, and the steps that the image takes."""

    def __init__(
        self,
        pixels: kl.In,
        steps: kl.In,
        sums: kl.In,
        frames: kl.Value,
        chunk: kl.Value,
        lanes: int,
    ) -> None:
        self.image, self.part = kl.divmod(kl.task_id(), sums.shape[2])
        self._pixels, self._sums, self._lanes = pixels[self.image], sums[self.image], lanes
        self._steps = steps[kl.divmod(self.image, frames)[0]]
        self._start = self.part * chunk
        self._stop = kl.minimum(self._start + chunk, pixels.shape[2])
        self._means = kl.local(kl.f32, sums.shape[1])

    def find_means(self, contrasts: kl.Index) -> None:
        """Of the first so many contrasts, from the sums that earlier launches left."""
        first = kl.thread_id() if kl.target().model == "simt" else 0
        size = self._pixels.shape[1].to(kl.f64)
        for contrast in kl.loop(contrasts):
            part = kl.var(kl.zeros(kl.i64))
            for at in kl.loop(first, self._sums.shape[1], kl.thread_count()):
                part.add(self._sums.load(contrast, at))
            total = kl.block_reduce(part.get())
            with kl.when(first == 0):
                self._means.store(contrast, _whole(total.to(kl.f64) / size + 0.5))
        if kl.target().model == "simt":
            kl.barrier()

    def _step(self, place: kl.Value) -> kl.Value:
        return self._steps.load(place, 0).to(kl.f32)

    def steps_before(self, contrast: kl.Index) -> kl.Value:
        """How many come before the contrast with this number: all, if there is no such contrast."""
        seen, count = kl.var(kl.zeros(self.image.dtype)), kl.var(kl.zeros(self.image.dtype))
        for place in kl.loop(self._steps.shape[0]):
            seen.add((self._step(place) == CONTRAST).to(place.dtype))
            count.add((seen.get() <= contrast).to(place.dtype))
        return count.get()

    def adjusted(self, steps: kl.Value) -> Iterator[tuple[kl.Span, Pixel]]:
        """Each vector of the share, after the first so many steps."""
        for span in self._spans():
            channels = range(self._pixels.shape[0])
            pixel = [kl.var(self._pixels.load(c, span).to(kl.f32)) for c in channels]
            contrasts = kl.var(kl.zeros(self.image.dtype))
            for place in kl.loop(steps):
                self._apply(place, pixel, contrasts)
            yield span, [value.get() for value in pixel]

    def _spans(self) -> Iterator[kl.Span]:
        if kl.target().model == "simd":
            yield from kl.spans(self._stop, self._lanes, self._start)
            return
        first = self._start + kl.thread_id() * self._lanes
        for at in kl.loop(first, self._stop, kl.thread_count() * self._lanes):
            yield kl.Span(at, self._lanes)

    def _apply(self, place: kl.Value, pixel: list[kl.Variable], contrasts: kl.Variable) -> None:
        step, factor = self._step(place), self._steps.load(place, 1)

        def update(change: Any, *arguments: kl.Value) -> None:
            values = change([value.get() for value in pixel], *arguments)
            for variable, value in zip(pixel, values, strict=True):
                variable.set(value)

        with kl.when((step == BRIGHTNESS) | (step == CONTRAST)):
            update(
                blended, self._means.load(contrasts.get(), mask=step == CONTRAST), factor.to(kl.f32)
            )
            contrasts.add((step == CONTRAST).to(place.dtype))
        if len(pixel) == 3:
            with kl.when(step == SATURATION):
                update(blended, grey([value.get() for value in pixel]), factor.to(kl.f32))
            with kl.when(step == HUE):
                update(turned, (factor.to(kl.f64) * 255).to(kl.i32))


@kl.kernel
def sum_greys(
    pixels: kl.In,
    steps: kl.In,
    sums: kl.Out,
    frames: kl.Value,
    chunk: kl.Value,
    contrast: kl.Value,
    *,
    lanes: int,
) -> None:
    """pixels is (N, C, H * W), and sums (N, contrasts, tasks an image)."""
    share = _Share(pixels, steps, sums, frames, chunk, lanes)
    share.find_means(contrast)
    before, total = share.steps_before(contrast), kl.var(kl.zeros(kl.i32, lanes))
    with kl.when(before < steps.shape[1]):
        for span, pixel in share.adjusted(before):
            greys = grey(pixel).to(kl.i32, saturate=False)
            if span.length is not None:
                greys = kl.where(
                    kl.iota(kl.i32, lanes) < kl.minimum(span.length, lanes).to(kl.i32), greys, 0
                )
            total.add(greys)
    whole = kl.block_reduce(kl.sum(total.get())).to(kl.i64)
    first = kl.target().model == "simd" or kl.thread_id() == 0
    sums.store(share.image, contrast, share.part, whole, mask=first)


@kl.kernel
def adjust_pixels(
    pixels: kl.In,
    steps: kl.In,
    sums: kl.In,
    statistics: kl.In | None,
    out: kl.Out,
    frames: kl.Value,
    chunk: kl.Value,
    contrasts: kl.Value,
    *,
    layout: Layout,
) -> None:
    """out is like pixels, or (N, 1, H * W * C) if its channels are interleaved."""
    share, channels = _Share(pixels, steps, sums, frames, chunk, layout.lanes), pixels.shape[1]
    share.find_means(contrasts)
    finishers = [
        None if statistics is None else Normalizer.read(statistics, [c], *layout[2:])
        for c in range(channels)
    ]
    for span, pixel in share.adjusted(steps.shape[1]):
        values = [
            (finish(value) if finish else value.to(kl.i32, saturate=False)).to(out.dtype)
            for finish, value in zip(finishers, pixel, strict=True)
        ]
        if layout.interleaved:
            out.store(share.image, 0, widened(span, channels), kl.interleave(values))
        else:
            for c, value in enumerate(values):
                out.store(share.image, c, span, value)


def _adjust_colors(
    pixels: View, steps: View, *, frames: int, rounds: int, passing: bool = False, **finish: Any
) -> Call:
    """pixels is contiguous (N, C, H, W). No image has more than `rounds` contrasts."""
    count, channels, *size = pixels.shape
    dtype, statistics = statistics_of("preprocess", pixels.dtype, channels, finish)
    return Call(
        planes("preprocess", dtype, (count, channels, *size), finish["channels_last"]),
        pixels=pixels.restride((count, channels, math.prod(size)), (*pixels.strides[:2], 1)),
        steps=steps.broadcast_to((count // frames, *steps.shape[-2:])),
        statistics=statistics,
        frames=frames,
        rounds=rounds,
        passing=passing,
    )


adjust_colors = Operator(_adjust_colors, name="adjust_colors", listed=False)
adjust_colors.has_passing_plans = True


@adjust_colors.planner()
def in_shares(call: Any, target: Target) -> Plan:
    (count, channels, size), y, statistics = call.pixels.shape, call.outputs, call.statistics
    on_gpu, interleaved = target.model == "simt", channels > 1 and y.strides[1] == 1 < size
    lanes = (4 if size % 4 == 0 else 1) if on_gpu else max(2 * target.lanes(kl.f32), 16)
    parts = clamp(size // _PIXELS_PER_TASK[target.model], 1, _MOST_TASKS_AN_IMAGE)
    parts = max(parts, ceil_div(size, _MOST_PIXELS_A_TASK))
    chunk, threads = (
        round_up(ceil_div(size, parts), 32),
        min(_THREADS, target.threads) if on_gpu else 1,
    )
    sums = View.dense("sums", kl.i64, (count, max(call.rounds, 1), parts))
    shape = (count, 1, size * channels) if interleaved else (count, channels, size)
    out = y.restride(shape, (size * channels, size, 1)).aligned(lanes)
    shared = call.pixels.aligned(lanes).pin(sizes=[1]), call.steps, sums.pin(sizes=[1])
    layout = Layout(lanes, interleaved)
    if statistics is not None:
        layout = layout._replace(multiplies=statistics.multiplies, bounded=statistics.ordinary)
    table = statistics and statistics.view
    kernels = [
        *(sum_greys(*shared, call.frames, chunk, turn, lanes=lanes) for turn in range(call.rounds)),
        adjust_pixels(*shared, table, out, call.frames, chunk, call.rounds, layout=layout),
    ]
    launches = [Launch(kernel, count * parts, threads) for kernel in kernels]
    plan = Plan(launches, [sums])
    return statistics.given_to(plan, call.passing) if statistics else plan

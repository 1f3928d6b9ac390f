"""The random boxes, flips and colours that torchvision's and timm's transforms would draw.

Those take a dozen calls of PyTorch for each image, which is far longer than a GPU takes to do the
work. So a kernel reads the generators' coming words as those calls would, and the generators are
then moved on by as many words as it used.
"""

from __future__ import annotations

import functools
import math
import random
from typing import Any, NamedTuple

import numpy as np
import torch

from polykern import lang as kl
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.images.parameters import NO_STEP, SATURATION
from polykern.ops.images.placements import NDArray
from polykern.runtime.operators import Call, Operator
from polykern.runtime.plans import Launch, Plan

_TRIALS = 10
_WORDS_A_BOX, _WORDS_FOR_THE_REST = 10, 10
_BOX, _FLIP, _COLOR, _COLUMNS = 0, 4, 5, 15

Range = tuple[float, float]


class Chances(NamedTuple):
    scale: Range
    ratio: Range
    flip: float
    jitter: tuple[Range | None, ...] | None
    """For each adjustment. None for all of them draws not even an order."""
    jitter_chance: float | None
    grey: float
    from_python: bool
    """Whether boxes come from Python's generator, as timm's do."""


class _Settings(NamedTuple):
    """`Chances` as numbers, of which NaN stands for None."""

    least_area: Any
    most_area: Any
    least_ratio: Any
    most_ratio: Any
    least_log_ratio: Any
    most_log_ratio: Any
    flip: Any
    jitters: Any
    jitter_chance: Any
    grey: Any


@functools.lru_cache(64)
def _as_array(chances: Chances) -> NDArray:
    """The settings, and then each adjustment's range."""
    if chances.from_python:
        logs = [math.log(ratio) for ratio in chances.ratio]
    else:
        logs = torch.tensor(chances.ratio, dtype=torch.float32, device="cpu").log().tolist()
    ranges = [end for each in chances.jitter or [None] * 4 for end in each or (None, None)]
    options = chances.flip, chances.jitter is not None, chances.jitter_chance, chances.grey
    return np.array([*chances.scale, *chances.ratio, *logs, *options, *ranges], np.float64)


def draw(chances: Chances, sides: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """For images of these heights and widths: the boxes, the flips, and the steps of colour."""
    count, settings, room = len(sides), _as_array(chances), len(sides) + 2
    while True:  # trials that fail use words too, so there may have been too few
        wanted = room * (_WORDS_FOR_THE_REST + _WORDS_A_BOX * (not chances.from_python))
        of_python = _python_words(room * _WORDS_A_BOX) if chances.from_python else None
        table = _draw(sides, settings, _torch_words(wanted), of_python)
        used, used_of_python = map(int, table[count, :2].tolist())
        if used <= wanted and used_of_python <= room * _WORDS_A_BOX:
            break
        room *= 4
    torch.empty(used, dtype=torch.int32, device="cpu").random_()
    random.getrandbits(32 * used_of_python)
    color = table[:count, _COLOR:].reshape(count, 5, 2)[:, : 5 if chances.grey else 4]
    return table[:count, _BOX:_FLIP].astype(np.int64), table[:count, _FLIP] != 0, color


def _torch_words(count: int) -> NDArray:
    state, pairs = torch.get_rng_state(), torch.empty(count // 2, dtype=torch.int64, device="cpu")
    pairs.random_(-(1 << 63), None)
    torch.set_rng_state(state)
    return pairs.numpy().view(np.uint32)


def _python_words(count: int) -> NDArray:
    state = random.getstate()
    words = random.getrandbits(32 * count).to_bytes(4 * count, "little")
    random.setstate(state)
    return np.frombuffer(words, "<u4")


class _TorchWords:
    """PyTorch's distributions, on words of which each pair came as one int64, high half first."""

    def __init__(self, words: kl.In) -> None:
        self._words, self.used = words, kl.var(kl.zeros(kl.i64))

    def _place(self, used: kl.Value) -> kl.Value:
        return used ^ 1

    def _next(self) -> kl.Value:
        at = self._place(self.used.get())
        self.used.add(1)
        return self._words.load(at, mask=at < self._words.shape[0].to(kl.i64)).to(kl.i64)

    def fraction(self) -> kl.Value:
        return (self._next() & (1 << 24) - 1).to(kl.f32) * 2.0**-24

    def uniform(self, low: kl.Value, high: kl.Value) -> kl.Value:
        low, high = low.to(kl.f32), high.to(kl.f32)
        return kl.fma(self.fraction(), high - low, low).to(kl.f64)

    def exponential(self, value: kl.Value) -> kl.Value:
        return kl.exp(value).to(kl.f32).to(kl.f64)

    def below(self, count: kl.Value | int) -> kl.Value:
        return self._next() % count


class _PythonWords(_TorchWords):
    """Those of the `random` module."""

    def _place(self, used: kl.Value) -> kl.Value:
        return used

    def uniform(self, low: kl.Value, high: kl.Value) -> kl.Value:
        bits = (self._next() >> 5 << 26) + (self._next() >> 6)
        return low + (high - low) * (bits.to(kl.f64) * 2.0**-53)

    def exponential(self, value: kl.Value) -> kl.Value:
        return kl.exp(value)

    def below(self, count: Any) -> kl.Value:
        bits, found = (count.to(kl.f64).bitcast(kl.i64) >> 52) - 1022, kl.var(count)
        for _ in kl.loop_while(lambda: found.get() >= count):
            found.set(self._next() >> 32 - bits)
        return found.get()


def _draw_box(
    words: _TorchWords, given: _Settings, height: kl.Value, width: kl.Value, row: kl.Out
) -> None:
    """The first of ten trials that fits, or else the centre."""

    def store(top: kl.Value, left: kl.Value, tall: kl.Value, wide: kl.Value) -> None:
        for at, value in enumerate((top, left, kl.maximum(tall, 1.0), kl.maximum(wide, 1.0))):
            row.store(_BOX + at, value.to(kl.f64))

    tall = kl.where(width / height < given.least_ratio, kl.round(width / given.least_ratio), height)
    wide = kl.where(width / height > given.most_ratio, kl.round(height * given.most_ratio), width)
    store(kl.floor((height - tall) * 0.5), kl.floor((width - wide) * 0.5), tall, wide)
    trials = kl.var(kl.constant(_TRIALS, kl.i32))
    for _ in kl.loop_while(lambda: trials.get() > 0):
        trials.add(-1)
        area = height * width * words.uniform(given.least_area, given.most_area)
        ratio = words.exponential(words.uniform(given.least_log_ratio, given.most_log_ratio))
        tall, wide = kl.round(kl.sqrt(area / ratio)), kl.round(kl.sqrt(area * ratio))
        has_area = isinstance(words, _PythonWords) or (tall > 0) & (wide > 0)
        with kl.when((tall <= height) & (wide <= width) & has_area):
            top, left = (
                words.below((room + 1).to(kl.i64)) for room in (height - tall, width - wide)
            )
            store(
                kl.minimum(top.to(kl.f64), height - 1),
                kl.minimum(left.to(kl.f64), width - 1),
                tall,
                wide,
            )
            trials.set(0)


def _draw_jitter(words: _TorchWords, ranges: kl.In, steps: kl.Out) -> None:
    order, factors = kl.local(kl.i64, 4), kl.local(kl.f64, 4)
    order.store(0, kl.iota(kl.i64, 4))
    for place in range(3):
        other = words.below(4 - place) + place
        here, there = order.load(place), order.load(other)
        order.store(other, here)
        order.store(place, there)
    for step in kl.loop(4):
        low, high = ranges.load(2 * step), ranges.load(2 * step + 1)
        factors.store(step, low)
        with kl.when(~kl.isnan(low)):
            factors.store(step, words.uniform(low, high))
    for turn in kl.loop(4):
        step = order.load(turn)
        with kl.when(~kl.isnan(factors.load(step))):
            steps.store(2 * turn, kl.vector([step.to(kl.f64), factors.load(step)]))


@kl.kernel
def draw_in_turn(
    sides: kl.In, settings: kl.In, torch_words: kl.In, python_words: kl.In | None, table: kl.Out
) -> None:
    """The table has a row for each image, and then one with the words that were used."""
    given = _Settings(*(settings.load(at) for at in range(len(_Settings._fields))))
    words = _TorchWords(torch_words)
    for_boxes = words if python_words is None else _PythonWords(python_words)
    for image in kl.loop(sides.shape[0]):
        row = table[image]
        height, width = (sides.load(image, axis).to(kl.f64) for axis in (0, 1))
        _draw_box(for_boxes, given, height, width, row)
        for at, value in enumerate([0, *[NO_STEP, 0] * 5], _FLIP):
            row.store(at, value)
        with kl.when(given.flip > 0):
            row.store(_FLIP, (words.fraction() < given.flip.to(kl.f32)).to(kl.f64))
        jitters = kl.var(given.jitters != 0)
        with kl.when(jitters.get() & ~kl.isnan(given.jitter_chance)):
            jitters.set(words.fraction() <= given.jitter_chance.to(kl.f32))
        with kl.when(jitters.get()):
            _draw_jitter(words, settings.at(len(given)), row.at(_COLOR))
        with kl.when(given.grey > 0), kl.when(words.fraction() < given.grey.to(kl.f32)):
            row.store(_COLOR + 8, SATURATION)
    table.store(sides.shape[0], 0, words.used.get().to(kl.f64))
    table.store(sides.shape[0], 1, 0 if python_words is None else for_boxes.used.get().to(kl.f64))


def _declare(sides: View, settings: View, torch_words: View, python_words: View | None) -> Call:
    table = View.dense("table", kl.f64, (sides.shape[0] + 1, _COLUMNS))
    return Call(table, arguments=(sides, settings, torch_words, python_words, table))


_draw = Operator(_declare, name="draw_augmentations", listed=False)


@_draw.planner()
def in_one_task(call: Any, target: Target) -> Plan:
    return Plan([Launch(draw_in_turn(*call.arguments), 1)])

"""The kernels of a step of one token. Each reads a channel's history before it writes any of it.

They run vectors across channels, and see every array with its channels last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, common_factor, floor_power_of_two
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.depthwise.sequences.layer import Arithmetic, Layer
from polykern.runtime.plans import Decline, Launch, Plan

_MOST_WEIGHTS = 64
_MOST_LANES = 256
_CPU_BLOCK = 256
_PRODUCTS_PER_CPU_TASK = 1 << 16
_THREADS = 128
_THREADS_PER_PROCESSOR = 512
_MOST_CHANNELS_IN_A_THREAD = 4
_FEWEST_STAGED_TAPS = 9


class Series(NamedTuple):
    """How to reach the few values that each channel has in a state or a weight."""

    length: int
    packed: bool
    """Whether they lie together, channel after channel. The array is then (rows, channels * length)
    and moves in whole vectors; otherwise it is (rows, length, channels)."""

    @classmethod
    def of(cls, array: View, lanes: int) -> tuple[Series, View]:
        """For an array of (rows, channels, length)."""
        (rows, channels, length), (row, channel, _) = array.shape, array.strides
        if channel == length and array.is_dense(2):
            flat = array.restride((rows, channels * length), (row, 1))
            return cls(length, True), flat.aligned(lanes * length)
        return cls(length, False), array.permute(0, 2, 1).aligned(lanes)

    def load(self, array: kl.In, row: kl.Index, channel: kl.Value, lanes: int) -> list[kl.Value]:
        if not self.packed:
            return [array.load(row, at, channel, lanes=lanes) for at in range(self.length)]
        values = array.load(row, channel * self.length, lanes=lanes * self.length)
        return [values[at :: self.length] for at in range(self.length)]

    def store(
        self, array: kl.Out, row: kl.Index, channel: kl.Value, values: Sequence[kl.Value]
    ) -> None:
        if self.packed:
            array.store(row, channel * self.length, kl.interleave(values))
        else:
            for at, value in enumerate(values):
                array.store(row, at, channel, value)


class StepTile(NamedTuple):
    lanes: int
    multiplier: int
    state: Series
    new_state: Series
    weight: Series
    arithmetic: Arithmetic


class Arrays(NamedTuple):
    x: Any
    state: Any
    weight: Any
    bias: Any
    """(multiplier, channels), or None."""
    y: Any
    """(batch, multiplier, channels)."""
    new_state: Any
    """None in place."""


def _load_filter(arrays: Arrays, copy: int, channel: kl.Value, lanes: int, tile: StepTile) -> Any:
    """The bias, and then the taps."""
    real, bias = tile.arithmetic.real, arrays.bias
    start = kl.zeros(real, lanes) if bias is None else bias.load(copy, channel, lanes=lanes)
    taps = tile.weight.load(arrays.weight, copy, channel, lanes)
    return [tile.arithmetic.parameter(value) for value in (start, *taps)]


def _advance(
    arrays: Arrays,
    row: kl.Index,
    channel: kl.Value,
    lanes: int,
    filter_of: Callable[[int], Sequence[kl.Value]],
    tile: StepTile,
) -> None:
    x, state, _, _, y, new_state = arrays
    window = [*tile.state.load(state, row, channel, lanes), x.load(row, channel, lanes=lanes)]
    for copy in range(tile.multiplier):
        total, *taps = filter_of(copy)
        for value, tap in zip(window[-len(taps) :], taps, strict=True):
            total = kl.fma(value.to(total.dtype), tap, total)
        y.store(row, copy, channel, tile.arithmetic.activate(total).to(y.dtype))
    kept = [value.to(state.dtype) for value in window[1:]]
    tile.new_state.store(new_state or state, row, channel, kept)


@kl.kernel
def step_threads(arrays: Arrays, *, tile: StepTile) -> None:
    """A thread takes one vector of channels in one row."""
    batch, channels = arrays.x.shape
    row, vector = kl.divmod(
        kl.task_id() * kl.thread_count() + kl.thread_id(), channels // tile.lanes
    )
    channel, lanes = vector * tile.lanes, tile.lanes
    with kl.when(row < batch):
        filters = [_load_filter(arrays, m, channel, lanes, tile) for m in range(tile.multiplier)]
        _advance(arrays, row, channel, lanes, filters.__getitem__, tile)


@kl.kernel
def step_staged(arrays: Arrays, *, tile: StepTile, width: int) -> None:
    """Long packed histories lie too far apart for neighbouring threads to share their accesses.

    So a block moves its channels through shared memory, in vectors of `width`.
    """
    x, state, weight, bias, y, new_state = arrays
    row, block = kl.divmod(kl.task_id(), ceil_div(x.shape[1], _THREADS))
    first, channel = block * _THREADS, kl.thread_id()
    count = kl.minimum(x.shape[1] - first, _THREADS)

    def move(source: kl.In, dest: kl.Out, length: int) -> None:
        places = [channel * width + at for at in range(0, _THREADS * length, _THREADS * width)]
        values = [source.load(0, at, lanes=width, mask=at < count * length) for at in places]
        for at, value in zip(places, values, strict=True):
            dest.store(0, at, value, mask=at < count * length)

    length = tile.state.length
    history = kl.local(state.dtype, 1, _THREADS * length, aligned=width)
    taps = kl.local(weight.dtype, 1, _THREADS * (length + 1), aligned=width)
    move(state.at(row, first * length), history, length)
    move(weight.at(0, first * (length + 1)), taps, length + 1)
    kl.barrier()
    with kl.when(channel < count):
        own = Arrays(
            x.at(row, first), history, taps, bias and bias.at(0, first), y.at(row, 0, first), None
        )
        _advance(own, 0, channel, 1, lambda copy: _load_filter(own, copy, channel, 1, tile), tile)
    kl.barrier()
    move(history, (new_state or state).at(row, first * length), length)


@kl.kernel
def step_blocks(arrays: Arrays, rows_per_task: kl.Value, *, tile: StepTile) -> None:
    """A task widens the filters of a block of channels once, and takes some rows through them."""
    (batch, channels), values = arrays.x.shape, tile.weight.length + 1
    band, block = kl.divmod(kl.task_id(), ceil_div(channels, _CPU_BLOCK))
    first = block * _CPU_BLOCK
    count = kl.minimum(channels - first, _CPU_BLOCK)
    whole = count - count % tile.lanes
    staged = kl.local(kl.compute_dtype(arrays.y.dtype), tile.multiplier, values, _CPU_BLOCK)

    def across_block(visit: Callable[[kl.Value, int], None]) -> None:
        for at in kl.loop(0, whole, tile.lanes):
            visit(at, tile.lanes)
        for at in kl.loop(whole, count):
            visit(at, 1)

    def stage(at: kl.Value, lanes: int) -> None:
        for copy in range(tile.multiplier):
            for place, value in enumerate(_load_filter(arrays, copy, first + at, lanes, tile)):
                staged.store(copy, place, at, value)

    def advance(row: kl.Value, at: kl.Value, lanes: int) -> None:
        def filter_of(copy: int) -> list[kl.Value]:
            return [staged.load(copy, place, at, lanes=lanes) for place in range(values)]

        _advance(arrays, row, first + at, lanes, filter_of, tile)

    across_block(stage)
    for row in kl.loop(band * rows_per_task, kl.minimum((band + 1) * rows_per_task, batch)):
        across_block(functools.partial(advance, row))


def _by_copy(call: Layer) -> Arrays:
    new_state, x, y = call.outputs[1], call.x, call.y
    x, y = (each.restride(each.shape[:2], each.strides[:2]) for each in (x, y))
    y = y.split(1, *call.weight.shape[:2]).permute(0, 2, 1)
    weight, bias = call.weight.permute(1, 0, 2), call.bias and call.bias.permute(1, 0)
    return Arrays(x, call.state, weight, bias, y, new_state if new_state.is_new else None)


def _window(call: Layer) -> int:
    """The state's length, and one more."""
    return int(call.outputs[1].shape[2]) + 1


def _vectorised(call: Layer, lanes: int) -> tuple[Arrays, StepTile] | Decline:
    if call.x.shape[2] != 1 or call.slots or call.positions:
        return Decline("takes one token, and no pool or ring")
    if call.taps == 1 or _window(call) * call.multiplier > _MOST_WEIGHTS:
        return Decline(f"takes two taps or more, and up to {_MOST_WEIGHTS} weights a channel")
    x, state, weight, bias, y, new_state = _by_copy(call)
    (old, state), (new, dest), (taps, weight) = (
        Series.of(array, lanes) for array in (state, new_state or state, weight)
    )
    x, y, bias = (array and array.aligned(lanes) for array in (x, y, bias))
    arrays = Arrays(x, state, weight, bias, y, new_state and dest)
    return arrays, StepTile(lanes, call.multiplier, old, new, taps, call.arithmetic)


def channel_vector_step(call: Layer, target: Target) -> Plan | Decline:
    lanes = target.lanes(kl.compute_dtype(call.x.dtype))
    chosen = _vectorised(call, min(lanes, floor_power_of_two(max(_MOST_LANES // _window(call), 1))))
    if isinstance(chosen, Decline):
        return chosen
    (arrays, tile), (batch, channels, _) = chosen, call.x.shape
    blocks = ceil_div(channels, _CPU_BLOCK)
    tasks = call.outputs[0].size * call.taps // _PRODUCTS_PER_CPU_TASK
    rows_per_task = ceil_div(batch, clamp(tasks // blocks, 1, batch))
    kernel = step_blocks(arrays, rows_per_task, tile=tile)
    return Plan([Launch(kernel, ceil_div(batch, rows_per_task) * blocks)])


def staged_step(call: Layer, target: Target) -> Plan | Decline:
    chosen = _vectorised(call, 1)
    if isinstance(chosen, Decline):
        return chosen
    (arrays, tile), (batch, channels, _) = chosen, call.x.shape
    packed = tile.state.packed and tile.new_state.packed and tile.weight.packed
    packed &= _window(call) == call.taps
    if call.taps < _FEWEST_STAGED_TAPS or call.multiplier > 1 or not packed:
        return Decline(
            f"is for contiguous states and filters of {_FEWEST_STAGED_TAPS} taps or more"
        )
    if (
        _THREADS * call.taps * (arrays.state.dtype.itemsize + call.weight.dtype.itemsize)
        > target.local_bytes
    ):
        return Decline("a block's states and filters overflow its shared memory")
    width = common_factor(target.lanes(arrays.state.dtype), channels)
    state, weight, new_state = (
        array and array.aligned(width) for array in (arrays.state, arrays.weight, arrays.new_state)
    )
    arrays = arrays._replace(state=state, weight=weight, new_state=new_state)
    kernel = step_staged(arrays, tile=tile, width=width)
    return Plan([Launch(kernel, batch * ceil_div(channels, _THREADS), _THREADS)])


def thread_step(call: Layer, target: Target) -> Plan | Decline:
    """Threads take several channels only once there are enough to fill the GPU."""
    spare = call.x.size // (target.processors * _THREADS_PER_PROCESSOR)
    widest = min(_MOST_CHANNELS_IN_A_THREAD, _MOST_WEIGHTS // (_window(call) * call.multiplier))
    lanes = common_factor(floor_power_of_two(clamp(spare, 1, max(widest, 1))), call.x.shape[1])
    chosen = _vectorised(call, lanes)
    if isinstance(chosen, Decline):
        return chosen
    kernel = step_threads(chosen[0], tile=chosen[1])
    return Plan([Launch(kernel, ceil_div(call.x.size // lanes, _THREADS), _THREADS)])

"""Bringing a filter into a block's registers, and adding up the block's gradient of it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.ops.depthwise.general import rounded
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.partials import store_total

_LOADS_IN_FLIGHT = 16

Filter = tuple[Callable[[int], kl.Value], kl.Value]
"""A thread's taps, by number, and its bias, each a vector across its features."""


class Parameters(NamedTuple):
    """(channels, multiplier, *taps) and (channels, multiplier) or None, or their gradients."""

    weight: Any
    bias: Any

    @classmethod
    def of(cls, conv: Convolution) -> Parameters:
        fixed = range(1, conv.weight.ndim)
        return cls(conv.weight.pin(sizes=fixed, strides=fixed), conv.bias)


def load_own_filter(
    parameters: Parameters, rounding: kl.DType, channel: kl.Value, multiplier: int
) -> Filter:
    """For threads of one channel each. Neighbours mostly share it, so their loads coincide."""
    weight, bias = parameters
    channel = kl.minimum(channel, weight.shape[0] - 1)

    def load(array: kl.Array, *tap: int) -> kl.Value:
        copies = [array.load(channel, copy, *tap) for copy in range(multiplier)]
        return kl.vector([rounded(value, rounding) for value in copies])

    taps = [load(weight, *tap) for tap in itertools.product(*map(range, weight.shape[2:]))]
    return taps.__getitem__, load(bias) if bias else kl.zeros(
        kl.compute_dtype(rounding), multiplier
    )


def load_block_filter(
    parameters: Parameters,
    rounding: kl.DType,
    first: kl.Value,
    group: kl.Index,
    groups: int,
    lanes: int,
) -> Filter:
    """The filters from feature `first` on pass through shared memory, which transposes them.

    Each call for a tap reads it from there.
    """
    (weight, bias), real, features = parameters, kl.compute_dtype(rounding), groups * lanes
    channels, multiplier, *sizes = weight.shape
    taps = math.prod(sizes)
    # The extra column spreads the transposing writes over the banks.
    staged = kl.local(real, taps + 1, features + lanes, aligned=lanes)

    def load(array: kl.Array, feature: kl.Value, wanted: kl.Value, *tap: kl.Value) -> kl.Value:
        channel, copy = kl.divmod(first + feature, multiplier)
        return array.load(channel, copy, *tap, mask=wanted & (channel < channels))

    loaded: list[tuple[kl.Index, kl.Value, kl.Value, kl.Value]] = []
    across = min(taps, kl.thread_count())
    down = kl.thread_count() // across
    row, column = kl.divmod(kl.thread_id(), across)
    for left, top in itertools.product(range(0, taps, across), range(0, features, down)):
        feature, tap = row + top, column + left
        wanted = (row < min(down, features - top)) & (column < taps - left)
        loaded.append(
            (tap, feature, wanted, load(weight, feature, wanted, *kl.unravel(tap, *sizes)))
        )
    for top in range(0, features, kl.thread_count()) if bias else ():
        feature = kl.thread_id() + top
        loaded.append((taps, feature, feature < features, load(bias, feature, feature < features)))
    for place, feature, wanted, value in loaded:
        staged.store(place, feature, rounded(value, rounding), mask=wanted)
    kl.barrier()

    def own(tap: int) -> kl.Value:
        return staged.load(tap, group * lanes, lanes=lanes)

    return own, own(taps) if bias else kl.zeros(real, lanes)


class Sums(NamedTuple):
    """Where a block's sums go: to its chunk of `partials`, or with only one chunk to `totals`."""

    partials: Any
    totals: Parameters


def add_across_block(
    values: Sequence[kl.Value],
    sums: Sums,
    chunk: kl.Value,
    first: kl.Value,
    seat: kl.Value,
    groups: kl.Index,
) -> None:
    """Sum each value over the threads of a group, whose `seat` is the same modulo `groups`."""
    real, lanes = values[0].dtype, values[0].lanes
    features, length = groups * lanes, kl.thread_count() * lanes
    room = kl.target().local_bytes // 2 // real.itemsize
    rounds = ceil_div(len(values), max(1, room // (length + lanes)))
    at_once = ceil_div(len(values), rounds)
    shared = kl.local(real, at_once * (length + lanes), aligned=lanes)
    for start in range(0, len(values), at_once):
        batch = values[start : start + at_once]
        if start:
            kl.barrier()
        for place, value in enumerate(batch):
            shared.store(place * (length + lanes) + seat * lanes, value)
        kl.barrier()
        for index in kl.loop(kl.thread_id(), len(batch) * features, kl.thread_count()):
            slot, feature = kl.divmod(index, features)
            total = _add_column(shared.at(slot * (length + lanes)), feature, length, features)
            _store(sums, chunk, start + slot, first + feature, total)


def _add_column(row: kl.Array, start: kl.Value, stop: int, step: kl.Index) -> kl.Value:
    total = kl.var(kl.zeros(row.dtype))
    count = (
        min(_LOADS_IN_FLIGHT, ceil_div(stop, step)) if isinstance(step, int) else _LOADS_IN_FLIGHT
    )
    whole = isinstance(step, int) and stop % (step * count) == 0
    for first in kl.loop(start, stop, step * count):
        places = [first + step * term for term in range(count)]
        total.add(kl.sum(kl.vector([row.load(at, mask=whole or at < stop) for at in places])))
    return total.get()


def _store(sums: Sums, chunk: kl.Value, tap: kl.Value, feature: kl.Value, total: kl.Value) -> None:
    chunks, rows, features = sums.partials.shape
    sums.partials.store(chunk, tap, feature, total, mask=(feature < features) & (chunks > 1))
    with kl.when((feature < features) & (chunks == 1)):
        store_total(*sums.totals, tap, feature, total, tap == rows - 1)

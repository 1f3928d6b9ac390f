"""Bringing a filter into a block's registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Generic, NamedTuple

from polykern import lang as kl
from polykern.core.views import View
from polykern.lang.records import ArrayT
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.stages.fusion import load_parameter, rounded

Filter = tuple[Callable[[int], kl.Value], kl.Value]
"""A thread's taps, by number, and its bias, each a vector across its features."""


class Parameters(NamedTuple, Generic[ArrayT]):
    """(channels, multiplier, *taps) and (channels, multiplier) or None, or their gradients."""

    weight: ArrayT
    bias: ArrayT | None

    @staticmethod
    def of(conv: Convolution) -> Parameters[View]:
        fixed = range(1, conv.weight.ndim)
        return Parameters(conv.weight.pin(sizes=fixed, strides=fixed), conv.bias)


def load_own_filter(
    parameters: Parameters, rounding: kl.DType, channel: kl.Value, multiplier: int
) -> Filter:
    """For threads of one channel each. Neighbours mostly share it, so their loads coincide."""
    weight, bias = parameters
    channel = kl.minimum(channel, weight.shape[0] - 1)

    def load(array: kl.In, *tap: int) -> kl.Value:
        return kl.vector(
            [load_parameter(array, rounding, channel, m, *tap) for m in range(multiplier)]
        )

    taps = [load(weight, *tap) for tap in itertools.product(*map(range, weight.shape[2:]))]
    return taps.__getitem__, load(bias) if bias else kl.zeros(taps[0].dtype, multiplier)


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
    buffered = kl.local(real, taps + 1, features + lanes, aligned=lanes)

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
        assert bias is not None
        loaded.append((taps, feature, feature < features, load(bias, feature, feature < features)))
    for place, feature, wanted, value in loaded:
        buffered.store(place, feature, rounded(value, rounding), mask=wanted)
    kl.barrier()

    def own(tap: int) -> kl.Value:
        return buffered.load(tap, group * lanes, lanes=lanes)

    return own, own(taps) if bias else kl.zeros(real, lanes)

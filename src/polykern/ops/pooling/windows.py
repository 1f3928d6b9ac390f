"""Where pooling's windows lie, by PyTorch's conventions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

MOST_TAPS = 256
"""A byte numbers them."""


class Axis(NamedTuple):
    """Result o reads x at o * stride + tap - padding."""

    taps: int
    stride: int
    padding: int


class Pool(NamedTuple):
    axes: tuple[Axis, ...]
    is_max: bool
    ceil_mode: bool = False
    """Whether a last window may overhang the padding."""
    counts_padding: bool = True
    """Whether an average's divisor includes it."""

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    def result_sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        found = []
        for size, (taps, stride, padding) in zip(sizes, self.axes, strict=True):
            # A window must start before the padding that follows x.
            overhang = min(stride, taps - padding) - 1 if self.ceil_mode else 0
            found.append((size + 2 * padding - taps + overhang) // stride + 1)
        return tuple(found)

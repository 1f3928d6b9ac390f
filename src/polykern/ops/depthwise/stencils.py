"""Which pixels and taps meet inside a tile, along one axis, worked out at compile time.

The forward pass and the input gradient both gather from a source into a destination, so one kernel
serves both. At stride s a forward step reads s further pixels and writes one. A transposed step
reads one further pixel and writes s, each from its own subset of the taps, so no zero is inserted.
"""

from __future__ import annotations

import functools
from typing import Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.views import View
from polykern.lang.records import IntT
from polykern.ops.depthwise.geometry import Axis


class Link(NamedTuple):
    """Positions count from the tile's first."""

    dest: int
    source: int
    tap: int


class Placement(NamedTuple, Generic[IntT]):
    """The run-time half of a stencil: where step 0 starts on each side, and how many steps."""

    source_start: IntT
    dest_start: IntT
    steps: IntT


class Stencil(NamedTuple):
    """A tile of `steps` steps."""

    taps: int
    stride: int
    dilation: int
    steps: int
    transposed: bool
    phase: int
    """The padding, modulo the stride, at which a transposed tile starts on pixel 0."""

    @classmethod
    def of(cls, axis: Axis, steps: int, transposed: bool) -> Stencil:
        phase = axis.usual_before % axis.stride if transposed else 0
        return cls(axis.taps, axis.stride, axis.dilation, steps, transposed, phase)

    @property
    def source_step(self) -> int:
        return 1 if self.transposed else self.stride

    @property
    def dest_step(self) -> int:
        return self.stride if self.transposed else 1

    @property
    def dests(self) -> int:
        return self.steps * self.dest_step

    @property
    def links(self) -> tuple[Link, ...]:
        return _links(self)[0]

    @property
    def sources(self) -> list[int]:
        return sorted({link.source for link in self.links})

    @property
    def width(self) -> int:
        """How many source pixels the tile spans."""
        return max((link.source for link in self.links), default=0) + 1

    def place(self, axis: Axis) -> Placement[int]:
        if not self.transposed:
            return Placement(-axis.before, 0, axis.out)
        lead, shift = divmod(axis.before - self.phase, self.stride)
        return Placement(lead + _links(self)[1], -shift, ceil_div(axis.size + shift, self.stride))


@functools.lru_cache(maxsize=1024)
def _links(stencil: Stencil) -> tuple[tuple[Link, ...], int]:
    """The links, and what was subtracted from their sources to make the first 0."""
    taps, stride, dilation, _, transposed, phase = stencil
    found = []
    for dest in range(stencil.dests):
        for tap in range(taps):
            source, rest = dest * stride + tap * dilation, 0
            if transposed:
                source, rest = divmod(dest + phase - tap * dilation, stride)
            if rest == 0:
                found.append(Link(dest, source, tap))
    first = min(link.source for link in found)
    return tuple(link._replace(source=link.source - first) for link in found), first


def has_adjacent_channels(array: View) -> bool:
    """Whether an array of (batch, channels, *size) suits vectors that run across channels."""
    return array.shape[1] > 1 and array.strides[1] == 1


def spread(pixel: kl.Value, multiplier: int) -> kl.Value:
    """Each channel's lane once for each of its filters."""
    return pixel.pick([lane // multiplier for lane in range(pixel.lanes * multiplier)])


def collapse(pixel: kl.Value, multiplier: int) -> kl.Value:
    """The sum over each channel's filters."""
    return functools.reduce(kl.Value.__add__, [pixel[m::multiplier] for m in range(multiplier)])

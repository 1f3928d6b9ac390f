"""Bringing a thread the vectors that it will need, several turns ahead.

Shared memory serves as a queue for each thread. A thread reads only what it copied itself, so there
is no barrier, and what is on its way takes no registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from polykern import lang as kl
from polykern.lang.scheduling import Lookahead
from polykern.ops.dense.gpu.operands import Known, Staged

Vectors = list[list[Known]]
"""For each offset in channels, and then each in pixels, the operands."""


class Place(NamedTuple):
    """A thread's first pixel. `end` is the image's number of pixels, or 0 past the last tile."""

    image: kl.Value
    pixel: kl.Value
    end: kl.Value


class Pattern(NamedTuple):
    """A thread's vectors in one turn, as offsets from its first."""

    channels: Sequence[int]
    pixels: Sequence[int]
    lanes: int


def bytes_per_turn(staged: Staged, vectors: int, lanes: int) -> int:
    """The shared memory of one thread's share of a slot."""
    sizes = [view.dtype.itemsize for view in staged.streams.values()]
    return 0 if staged.program.window else vectors * lanes * sum(sizes)


class Feed:
    """A ring of `depth` slots. The kernel commits the copies, and waits for them."""

    def __init__(
        self, staged: Staged, pattern: Pattern, end: kl.Index, depth: int, shared: bool = False
    ) -> None:
        """`end` is the number of channels. With `shared`, other warps copy the same vectors."""
        self._staged, self._pattern, self._end, self._cached = staged, pattern, end, shared
        shape = depth, len(pattern.channels), len(pattern.pixels), kl.thread_count(), pattern.lanes
        self._rings = {
            at: kl.local(array.dtype, *shape, aligned=pattern.lanes).at(0, 0, 0, kl.thread_id(), 0)
            for at, array in staged.streams.items()
            if not staged.program.window
        }
        # Patches are gathered into registers instead, and must have a depth of 1.
        self._patches = None
        if staged.program.window:
            zeros = kl.zeros(staged.operands[0].dtype, pattern.lanes)
            self._patches = Lookahead(
                [[{0: zeros} for _ in pattern.pixels] for _ in pattern.channels]
            )

    def fetch(self, slot: kl.Index, place: Place, channel: kl.Index, whole: bool = False) -> None:
        """With `whole`, all the channels exist."""
        channels, pixels, lanes = self._pattern
        if self._patches and (window := self._staged.program.window):
            spans = [kl.Span(channel + offset, lanes) for offset in channels]
            rows = [(place.pixel + row, place.pixel + row < place.end) for row in pixels]
            gather = self._staged.gather
            self._patches.swap(
                [
                    [{0: gather(window, place.image, at, span, ok)} for at, ok in rows]
                    for span in spans
                ]
            )
        for at, ring in self._rings.items():
            first = self._staged.operands[at].at(place.image, place.pixel, channel)
            for across, offset in enumerate(channels):
                for down, row in enumerate(pixels):
                    inside = (row < place.end - place.pixel) & (
                        whole or offset < self._end - channel
                    )
                    dest, source = ring[slot, across, down], first.at(0, row, offset)
                    kl.copy_async(dest, source, lanes, inside, self._cached)

    def take(self, slot: kl.Index) -> Vectors:
        channels, pixels, lanes = self._pattern
        if self._patches:
            patches: Vectors = self._patches.get()
            return patches
        return [
            [
                {at: ring.load(slot, i, j, 0, 0, lanes=lanes) for at, ring in self._rings.items()}
                for j in range(len(pixels))
            ]
            for i in range(len(channels))
        ]


def following(slot: kl.Variable, depth: int) -> kl.Index:
    """The present slot of a ring, which then moves on by one."""
    if depth == 1:
        return 0
    present = slot.get()
    slot.set(kl.where(present == depth - 1, 0, present + 1))
    return present


def onward(
    here: Place, later: Place, step: kl.Index, steps: int, ahead: int
) -> tuple[Place, kl.Index]:
    """The tile and the step to fetch in place of this one.

    The steps on their way are no more than a tile's, or else those of some whole tiles.
    """
    if ahead >= steps:
        return later, step
    step = step + ahead
    place = Place(*(kl.where(step < steps, *pair) for pair in zip(here, later, strict=True)))
    return place, kl.where(step < steps, step, step - steps)

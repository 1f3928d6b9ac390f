"""Moving a box of channels, images, rows and columns between an array and shared memory.

Only the part of the box that lies inside the array moves, so padding is whatever was there before.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, common_factor
from polykern.core.views import ALIGNMENT, View
from polykern.lang.copies import copies_in_background
from polykern.lang.records import ArrayT, IntT
from polykern.ops.depthwise.stencils import has_adjacent_channels

_IMAGE, _CHANNEL, _ROW, _COLUMN = range(4)
_PLANAR_ORDER, _ADJACENT_ORDER = (
    (_COLUMN, _ROW, _CHANNEL, _IMAGE),
    (_CHANNEL, _COLUMN, _IMAGE, _ROW),
)
_BYTES_IN_FLIGHT = 160
_MOST_LOADS_IN_FLIGHT = 16

_Spread = dict[int, tuple[kl.Value, int]]
"""For each axis, a thread's first position and the step to its next."""


class Window(NamedTuple):
    """Where a box begins in its array. The row and the column may be negative."""

    image: kl.Value
    channel: kl.Value
    row: kl.Value
    column: kl.Value
    columns: kl.Value
    """How many of the box's columns are in use."""


class Box(NamedTuple):
    """Shared memory, ordered by group of channels, image, row, column and channel of the group."""

    images: int
    channels: int
    rows: int
    columns: int
    margin: int
    """How many of the columns lie beyond those of the results."""
    group: int
    row_pitch: int
    image_pitch: int
    group_pitch: int

    @property
    def size(self) -> int:
        return self.channels // self.group * self.group_pitch

    def offset(self, image: Any, channel: Any, row: Any, column: Any) -> Any:
        group, member = kl.divmod(channel, self.group)
        pixel = image * self.image_pitch + row * self.row_pitch + column * self.group
        return group * self.group_pitch + member + pixel


class Walk(NamedTuple):
    """How threads go over an array: a piece at a time, of adjacent columns or else channels."""

    planar: bool
    pieces: tuple[int, ...]
    """Where there are several, the kernel holds code for each, and serves any image size."""


class Walked(NamedTuple, Generic[ArrayT, IntT]):
    """An array as kernels take it, with the widest piece that its sizes and alignment allow."""

    array: ArrayT
    piece: IntT

    @staticmethod
    def of(array: View, most_columns: int, most_channels: int) -> tuple[Walked[View, int], Walk]:
        """`array` is (images, channels, rows, columns)."""
        planar = not has_adjacent_channels(array)
        array = array if planar else array.permute(0, 2, 3, 1)
        widest = min(most_columns if planar else most_channels, ALIGNMENT // array.dtype.itemsize)
        piece = common_factor(widest, array.alignment(), array.shape[-1])
        every = tuple(1 << n for n in range(widest.bit_length() if array.is_dense(-1) else 1))
        return Walked(array, piece), Walk(planar, every if planar else (piece,))


class _Run(NamedTuple):
    """One thread's pieces, at equal steps. Shared memory may hold each in several parts."""

    outside: kl.Array
    """(pieces, elements)"""
    inside: kl.Array
    """(pieces, parts, elements)"""
    exists: Callable[[int], kl.Value]

    def batches(self) -> Iterator[list[tuple[kl.Array, kl.Array, kl.Value]]]:
        """As many pieces at a time as registers should hold: both ends, and whether it exists."""
        (count, lanes), outside = self.outside.shape, self.outside
        most = min(_BYTES_IN_FLIGHT // (lanes * outside.dtype.itemsize), _MOST_LOADS_IN_FLIGHT)
        size = ceil_div(count, ceil_div(count, most))
        for first in range(0, count, size):
            batch = []
            for step in range(first, min(first + size, count)):
                batch.append((outside[0], self.inside[step], self.exists(step)))
                outside = outside.at(1)
            yield batch


class SharedBox:
    """A box in shared memory, and the array that it shows a part of."""

    def __init__(self, walked: Walked, walk: Walk, box: Box, shared: kl.Array) -> None:
        self.array: kl.Array = walked.array if walk.planar else walked.array.permute(0, 3, 1, 2)
        self.box, self.shared = box, shared
        self._walk, self._piece = walk, walked.piece

    def fetch(self, window: Window) -> None:
        """Start to fill the box. It is ready after `await_fetches`."""
        dtype = self.shared.dtype
        for run in self._runs(window):
            _, parts, lanes = run.inside.shape
            as_it_is = parts == 1 and run.outside.dtype is dtype
            for batch in run.batches():
                if as_it_is and copies_in_background(lanes * dtype.itemsize):
                    for outside, inside, exists in batch:
                        with kl.when(exists):
                            kl.copy_async(inside, outside, lanes)
                    continue
                pieces = [outside.load(0, lanes=parts * lanes, mask=ok) for outside, _, ok in batch]
                for piece, (_, inside, exists) in zip(pieces, batch, strict=True):
                    for part in range(parts):
                        elements = piece.to(dtype)[part * lanes : (part + 1) * lanes]
                        inside.store(part, 0, elements, mask=exists)

    def deliver(self, window: Window) -> None:
        """Write the box to the array."""
        for run in self._runs(window):
            _, parts, lanes = run.inside.shape
            for batch in run.batches():
                pieces = [
                    kl.concat([inside.load(part, 0, lanes=lanes, mask=ok) for part in range(parts)])
                    for _, inside, ok in batch
                ]
                for piece, (outside, _, exists) in zip(pieces, batch, strict=True):
                    outside.store(0, piece.to(outside.dtype), mask=exists)

    def _runs(self, window: Window) -> Iterator[_Run]:
        firsts: list[kl.Index] = [0, 0, kl.maximum(-window.row, 0), kl.maximum(-window.column, 0)]
        extents: list[kl.Index] = [*self.box[:3], window.columns]
        stops = [
            kl.minimum(n, size - at)
            for n, size, at in zip(extents, self.array.shape, window, strict=False)
        ]
        pieces = self._walk.pieces
        for piece in pieces:
            with kl.when(self._piece == piece) if len(pieces) > 1 else nullcontext():
                yield from self._runs_of(piece, window, firsts, stops)

    def _spread(self, piece: int, firsts: Sequence[kl.Index]) -> tuple[_Spread, kl.Value]:
        """Lay the threads over the box in the array's order. Is this thread among those used?"""
        box, spread, left, rest = self.box, {}, kl.thread_count(), kl.thread_id()
        order = _PLANAR_ORDER if self._walk.planar else _ADJACENT_ORDER
        for axis in order:
            # Few columns of a box's margin are in the array, so those wait for another turn.
            extent = box.columns - box.margin if axis == _COLUMN else box[axis]
            unit, threads = 1, min(extent, left)
            if axis == order[0]:
                unit, threads = piece, math.gcd(extent // piece, left)
            rest, own = kl.divmod(rest, threads)
            spread[axis] = own * unit + firsts[axis], threads * unit
            left //= threads
        return spread, rest == 0

    def _runs_of(
        self, piece: int, window: Window, firsts: Sequence[kl.Index], stops: Sequence[kl.Value]
    ) -> Iterator[_Run]:
        """A run goes along the images or the rows, whichever takes more turns."""
        box, array, planar = self.box, self.array, self._walk.planar
        spread, is_used = self._spread(piece, firsts)
        along = max((_IMAGE, _ROW), key=lambda axis: ceil_div(box[axis], spread[axis][1]))
        start, step = spread.pop(along)
        remaining = kl.where(is_used, stops[along] - start, 0)

        lanes = min(piece, box.group) if not planar else piece if box.group == 1 else 1
        shape = ceil_div(box[along], step), piece // lanes, lanes
        pitch = box.row_pitch if along == _ROW else box.image_pitch
        pitches = pitch * step, box.group if planar else box.group_pitch, 1
        for place in _places(spread, stops, box):
            at = [place.get(axis, start) for axis in range(4)]
            offset = sum((a + b) * s for a, b, s in zip(at, window, array.strides, strict=False))
            outside = array.restride([1], [1]).at(offset)
            yield _Run(
                outside.restride((shape[0], piece), (array.strides[along] * step, 1), piece),
                self.shared.at(box.offset(*at)).restride(shape, pitches, lanes),
                lambda turn: remaining > turn * step,
            )


def _places(spread: _Spread, stops: Sequence[kl.Value], box: Box) -> Iterator[dict[int, kl.Value]]:
    """A thread's positions on these axes, with the last in the outermost loop."""
    if not spread:
        yield {}
        return
    *inner, (axis, (start, step)) = spread.items()
    is_single = step >= box[axis]
    with kl.when(start < stops[axis]) if is_single else nullcontext():
        for at in [start] if is_single else kl.loop(start, stops[axis], step):
            yield from (place | {axis: at} for place in _places(dict(inner), stops, box))


def await_fetches() -> None:
    kl.commit_copies()
    kl.wait_for_copies()
    kl.barrier()


def clear(shared: kl.Array, size: int) -> None:
    """Fill the start of a flat array with zeros, and wait for the whole block."""
    lanes = ALIGNMENT // shared.dtype.itemsize
    at_once, first = kl.thread_count() * lanes, kl.thread_id() * lanes
    for start in range(0, size, at_once):
        mask = start + at_once <= size or first < size - start
        shared.at(first).store(start, kl.zeros(shared.dtype, lanes), mask=mask)
    kl.barrier()

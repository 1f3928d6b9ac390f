"""Copying whole dense planes to and from a GPU's shared memory, in wide, aligned runs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import common_factor, round_up
from polykern.core.views import ALIGNMENT, View
from polykern.lang.records import ArrayT, IntT


class Planes(NamedTuple, Generic[ArrayT, IntT]):
    array: ArrayT
    """(batch, all the rest), in whole vectors."""
    height: IntT
    width: IntT
    slot: IntT
    """The elements of shared memory for one image's run."""

    @staticmethod
    def of(array: View, channels: int) -> Planes[View, int]:
        """For blocks that take this many channels of a dense array."""
        runs, (height, width) = _flat(array), array.shape[2:]
        length = channels * height * width
        most_skew = runs.vector - common_factor(runs.vector, length)
        return Planes(runs, height, width, round_up(most_skew + length, runs.vector))


def _flat(array: View) -> View:
    """Dense images as rows, whose length is a multiple of their alignment."""
    length = math.prod(array.shape[1:])
    return array.restride((array.shape[0], length), (array.strides[0], 1)).aligned(length)


def is_dense(array: View) -> bool:
    """Whether each image is one run of memory, of whole aligned vectors."""
    dense = View.dense("", array.dtype, array.shape[1:])
    axes = zip(dense.shape, dense.strides, array.strides[1:], strict=True)
    in_order = all(size == 1 or wanted == stride for size, wanted, stride in axes)
    return in_order and _flat(array).vector * array.dtype.itemsize == ALIGNMENT


class SharedPlanes:
    """Some planes of a few images in shared memory, where each image's run keeps its alignment."""

    def __init__(
        self, planes: Planes, channels: tuple[Any, Any], room: int, images: Any = 1, teams: Any = 1
    ) -> None:
        """`channels` is the first and the count. The block splits into `teams` to copy."""
        (array, height, width, slot), (first, count) = planes, channels
        area, vector = height * width, kl.target().lanes(array.dtype)
        self._area, self._vector, self._teams = area, vector, teams
        self._skew = first * area & (vector - 1)
        self._stop = self._skew + count * area
        self._global = array.at(0, first * area - self._skew)
        self._runs = kl.local(array.dtype, room).restride((images, slot), (slot, 1), vector)
        self._axes = (images, count, height, width), (slot, area, width, 1)

    def planes(self, piece: int) -> kl.Array:
        return self._runs.at(0, self._skew).restride(*self._axes, piece)

    def flat_plane(self, channel: kl.Value) -> kl.Array:
        """Of the first image."""
        return self._runs.at(0, self._skew + channel * self._area).restride((self._area,), (1,))

    def _vectors(self, images: kl.Index, start: kl.Index, stop: kl.Value) -> Iterator[Any]:
        """The image and position of each of this thread's copies."""
        members = kl.divmod(kl.thread_count(), self._teams)[0]
        team, member = kl.divmod(kl.thread_id(), members)
        for image in kl.loop(team, images, self._teams):
            for at in kl.loop(start + member * self._vector, stop, members * self._vector):
                yield image, at

    def fetch(self, first: kl.Value, images: kl.Index) -> None:
        for at in self._vectors(images, 0, self._stop):
            kl.copy_async(self._runs.at(*at), self._global.at(first).at(*at), self._vector)

    def send(self, first: kl.Value, images: kl.Index) -> None:
        vector, skew, stop, dest = self._vector, self._skew, self._stop, self._global.at(first)
        head, tail = (skew + (vector - 1)) & -vector, stop & -vector
        for at in self._vectors(images, head, tail):
            dest.store(*at, self._runs.load(*at, lanes=vector))
        # A vector at either end is shared with another block.
        with kl.when((skew != head) | (stop != tail)):
            for index in kl.loop(kl.thread_id(), images * 2 * vector, kl.thread_count()):
                image, end, lane = kl.unravel(index, None, 2, vector)
                at = kl.where(end == 0, skew, kl.maximum(head, tail)) + lane
                with kl.when((at < stop) & ((end != 0) | (at < head))):
                    dest.store(image, at, self._runs.load(image, at))

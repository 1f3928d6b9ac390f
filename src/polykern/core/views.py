"""Arrays and scalars as operators and planners see them: metadata, never data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from polykern.core.dtypes import DType, as_dtype
from polykern.core.integers import common_factor, typical

ALIGNMENT = 16
"""Bytes. Addresses are told apart up to this alignment, and new device arrays have it."""
MOST_AXES = 64
"""NumPy's limit too."""
_UNPROMISED = {"pinned_sizes": (), "pinned_strides": (), "vector": 1, "is_new": False}


@dataclass(frozen=True)
class View:
    """A strided window on one of a call's buffers. Strides count elements and have any sign.

    A kernel is specialised on a view's dtype, its rank, and whether its last axis is dense.
    Sizes and other strides are run-time values unless `pin` says otherwise.
    """

    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    byte_offset: int = 0
    buffer_alignment: int = ALIGNMENT
    pinned_sizes: tuple[int, ...] = ()
    pinned_strides: tuple[int, ...] = ()
    vector: int = 1
    """Set by `aligned`."""
    is_new: bool = field(default=False, compare=False)
    """Set by `dense`."""

    @classmethod
    def dense(
        cls, buffer: str, dtype: object, shape: Sequence[int], order: Sequence[int] | None = None
    ) -> View:
        """A new array with no gaps. `order` lists its axes from the outermost in memory."""
        strides = [0] * len(shape)
        step = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(buffer, as_dtype(dtype), tuple(shape), tuple(strides), is_new=True)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets of the lowest element and of one past the highest."""
        if self.size == 0:
            return 0, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory. Broadcast axes keep their place."""
        moving = [axis for axis in range(self.ndim) if self.strides[axis] != 0]
        ranked = iter(sorted(moving, key=lambda a: (-abs(self.strides[a]), self.shape[a] == 1)))
        return tuple(next(ranked) if axis in moving else axis for axis in range(self.ndim))

    @property
    def typical(self) -> View:
        """With `typical` sizes, to weigh a choice on."""
        shape, strides = (tuple(map(typical, each)) for each in (self.shape, self.strides))
        return self._with(shape=shape, strides=strides)

    def is_dense(self, axis: int) -> bool:
        """Whether neighbours along `axis` are neighbours in memory."""
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def alignment(self) -> int:
        """The most elements that every row of the last axis starts at a multiple of."""
        if not self.ndim or not self.is_dense(-1):
            return 1
        itemsize = self.dtype.itemsize
        outer = zip(self.shape[:-1], self.strides[:-1], strict=True)
        steps = [stride * itemsize for size, stride in outer if size > 1]
        return max(1, common_factor(self.buffer_alignment, self.byte_offset, *steps) // itemsize)

    def aligned(self, elements: int) -> View:
        """Promise that the kernel's vectors start at multiples of `elements` (or of their length).

        A GPU can then use wide accesses, as far as this view's own alignment allows.
        """
        return self._with(vector=common_factor(self.alignment(), elements))

    def pin(self, *, sizes: Sequence[int] = (), strides: Sequence[int] = ()) -> View:
        """Make these axes' sizes or strides compile-time constants. Do this after reshaping."""
        return self._with(
            pinned_sizes=tuple(axis % self.ndim for axis in sizes),
            pinned_strides=tuple(axis % self.ndim for axis in strides),
        )

    def restride(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
        """Any other window on the same buffer, starting `offset` elements further on."""
        start = self.byte_offset + offset * self.dtype.itemsize
        return self._with(
            shape=tuple(shape), strides=tuple(strides), byte_offset=start, **_UNPROMISED
        )

    def _with(self, **changes: object) -> View:
        """Planners make many views, and `dataclasses.replace` takes ten times as long."""
        new = object.__new__(View)
        new.__dict__.update(self.__dict__, **changes)
        return new

    def permute(self, *axes: int) -> View:
        return self.restride([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def split(self, axis: int, outer: int, inner: int) -> View:
        """Replace one axis by two."""
        axis %= self.ndim
        shape, strides = list(self.shape), list(self.strides)
        shape[axis : axis + 1] = outer, inner
        strides[axis : axis + 1] = strides[axis] * inner, strides[axis]
        return self.restride(shape, strides)

    def slice(self, axis: int, start: int, stop: int) -> View:
        shape = list(self.shape)
        shape[axis] = stop - start
        return self.restride(shape, self.strides, start * self.strides[axis])

    def broadcast_to(self, shape: Sequence[int]) -> View:
        kept = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.restride(shape, [0] * (len(shape) - self.ndim) + kept)

    def reinterpret(self, dtype: DType) -> View:
        """See each element as parts of a type no wider, along a new last axis."""
        parts = self.dtype.itemsize // dtype.itemsize
        split = self.restride((*self.shape, parts), (*(s * parts for s in self.strides), 1))
        return split._with(dtype=dtype)

    def part(self, dtype: DType, index: int) -> View:
        """One of the parts that `reinterpret` sees, with this view's axes."""
        parts = self.reinterpret(dtype)
        return parts.restride(parts.shape[:-1], parts.strides[:-1], index)


def repeats_elements(view: View) -> bool:
    """Whether two indices may name one element, as in a broadcast array."""
    reach = 0
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride <= reach:
            return view.size > 0
        reach += stride * (size - 1)
    return False


def require_rank(caller: str, view: View) -> None:
    if view.ndim > MOST_AXES:
        raise ValueError(
            f"{caller}: an array has at most {MOST_AXES} axes, but {view.buffer} has {view.ndim}"
        )


@dataclass(frozen=True)
class Scalar:
    """A Python number among a call's arguments. Its value reaches the kernel at launch."""

    buffer: str
    dtype: DType
    """bool, int64 or float64, after the Python type."""

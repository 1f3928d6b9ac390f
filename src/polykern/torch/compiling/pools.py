"""Small arrays share one allocation, since allocating each costs the host as much as a launch."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from polykern.core.dtypes import DType
from polykern.core.integers import ceil_div
from polykern.torch.compiling.listings import Line
from polykern.torch.compiling.values import Blank, TorchCall, Value, dense

# A pool lives for a whole pass. What is saved does so anyway, and scratch is used over and over.
MOST_TEMPORARY_BYTES = 64 << 10
MOST_SAVED_BYTES = 1 << 20
MOST_SCRATCH_BYTES = 4 << 20
_ALIGNMENT = 256


class Home(NamedTuple):
    pool: Blank
    byte_offset: int


def padded(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


def small_results(
    lines: Sequence[Line], most_bytes: int, but: Collection[Value]
) -> Iterator[Value]:
    """Those of our kernels. PyTorch allocates its own."""
    for line in lines:
        for value in () if isinstance(line.callee, TorchCall) else line.results:
            if value is not None and value.layout.nbytes <= most_bytes and value not in but:
                yield value


def housed(arrays: Iterable[Value]) -> dict[Value, Home]:
    """One pool for each dtype, so that a view of its tensor can go to PyTorch."""
    offsets, ends = {}, dict[DType, int]()
    for array in arrays:
        offsets[array] = ends.get(array.dtype, 0)
        ends[array.dtype] = offsets[array] + padded(array.layout.nbytes)
    pools = {dtype: Blank(dense(dtype, [end // dtype.itemsize])) for dtype, end in ends.items()}
    return {array: Home(pools[array.dtype], offset) for array, offset in offsets.items()}

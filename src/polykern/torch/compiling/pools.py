"""Arrays share allocations, since each costs the host as much as two launches.

Small arrays lie side by side. A large one takes the place of another that is no longer needed,
unless keeping that place meanwhile would raise the pass's peak.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polykern.core.dtypes import DType
from polykern.core.integers import greater, round_up, typical
from polykern.runtime.patterns import ALLOCATION_ALIGNMENT
from polykern.torch.compiling.listings import Line
from polykern.torch.compiling.values import Blank, Number, TorchCall, Value, dense

# A pool lives for a whole pass. What is saved does so anyway, and scratch is used over and over.
MOST_TEMPORARY_BYTES = 64 << 10
MOST_SAVED_BYTES = 1 << 20
MOST_SCRATCH_BYTES = 4 << 20
_PLACES_TRIED = 8


class Home(NamedTuple):
    pool: Blank
    byte_offset: int


def small_results(
    lines: Sequence[Line], most_bytes: int, but: Collection[Value]
) -> Iterator[Value]:
    for value in _our_results(lines):
        if typical(value.layout.nbytes) <= most_bytes and value not in but:
            yield value


def _our_results(lines: Sequence[Line]) -> Iterator[Value]:
    """PyTorch allocates its own."""
    for line in lines:
        yield from () if isinstance(line.callee, TorchCall) else filter(None, line.results)


def housed(arrays: Iterable[Value]) -> dict[Value, Home]:
    """One pool for each dtype, so that a view of its tensor can go to PyTorch."""
    offsets, ends = {}, dict[DType, int]()
    # Those whose sizes change come last, so that they do not move the others.
    for array in sorted(arrays, key=lambda each: type(each.size) is not int):
        offsets[array] = ends.get(array.dtype, 0)
        ends[array.dtype] = offsets[array] + round_up(array.layout.nbytes, ALLOCATION_ALIGNMENT)
    pools = {dtype: Blank(dense(dtype, [end // dtype.itemsize])) for dtype, end in ends.items()}
    return {array: Home(pools[array.dtype], offset) for array, offset in offsets.items()}


@dataclass(eq=False)
class _Place:
    """Memory that some arrays have in turn, the first of which is the largest."""

    arrays: list[Value]
    nbytes: int
    last_line: int


def successions(
    lines: Sequence[Line],
    given: Collection[Value],
    freed: Collection[Value],
    but: Collection[Value],
) -> dict[Value, Home]:
    """Homes for the results that share their memory in turn.

    `freed` are those of the `given` arrays that the pass is the last to hold. `but` keep their own
    memory to the end.
    """
    spans: dict[Value, list[int]] = {}
    for at, line in enumerate(lines):
        for value in filter(None, (*line.reads, *line.results)):
            if not isinstance(value, Number) and (value in freed or value not in given):
                span = spans.setdefault(value, [0 if value in given else at, at])
                span[1] = len(lines) - 1 if value in but else at
    sizes = {value: typical(value.layout.nbytes) for value in spans}
    live = np.zeros(len(lines), np.int64)
    for value, (first, last) in spans.items():
        live[first : last + 1] += sizes[value]
    peak, places = live.max(initial=0), list[_Place]()

    for value in (each for each in _our_results(lines) if each not in but):
        (first, last), size = spans[value], sizes[value]
        fitting = [
            it
            for it in places
            if it.last_line < first and it.nbytes >= size and it.arrays[0].dtype is value.dtype
        ]
        for place in sorted(fitting, key=lambda it: (it.nbytes, -it.last_line))[:_PLACES_TRIED]:
            idle, busy = live[place.last_line + 1 : first], live[first : last + 1]
            if max(idle.max(initial=0), busy.max() - size) + place.nbytes <= peak:
                idle += place.nbytes
                busy += place.nbytes - size
                place.arrays.append(value)
                place.last_line = last
                break
        else:
            places.append(_Place([value], size, last))

    homes: dict[Value, Home] = {}
    for arrays in (place.arrays for place in places if len(place.arrays) > 1):
        size = functools.reduce(greater, (each.size for each in arrays))
        homes |= dict.fromkeys(arrays, Home(Blank(dense(arrays[0].dtype, [size])), 0))
    return homes

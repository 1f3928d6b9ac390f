"""How the arrays given as `out=` lie against the inputs. Only addresses can tell."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern.runtime.frontend import Frontend

_MOST_WORK = 1 << 12  # deciding exactly is NP-hard, though easy for slices


class Overlap(NamedTuple):
    in_place: tuple[tuple[int, int], ...] = ()
    """Positions of an input and of the output that is the very same elements."""
    partial: bool = False


class _Footprint(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, like what follows."""
    itemsize: int
    low: int
    high: int


def find_overlap(caller: str, front: Frontend, arguments: Sequence[Any], inputs: int) -> Overlap:
    """The arguments after the first `inputs` are the outputs."""
    if front.is_abstract(arguments[-1]):  # the program will write to a copy
        return Overlap()
    try:
        places = [
            (at, front.address(array), _footprint(array))
            for at, array in enumerate(arguments)
            if front.owns(array)
        ]
    except RuntimeError:  # an array without memory, which the front end will refuse
        return Overlap()
    in_place, partial = [], False
    for index, (out_at, out_address, out) in enumerate(places):
        for at, address, other in places[: index if out_at >= inputs else 0]:
            distance = address - out_address
            if distance + other.low >= out.high or distance + other.high <= out.low:
                continue
            if at < inputs and distance == 0 and other == out:
                if arguments[at].dtype == arguments[out_at].dtype:
                    in_place.append((at, out_at))
                    continue
            elif not _share_memory(out, other, distance):
                continue
            if at >= inputs:
                raise ValueError(f"{caller}: the arrays in out must not overlap one another")
            partial = True
    return Overlap(() if partial else tuple(in_place), partial)


def _footprint(array: Any) -> _Footprint:
    if hasattr(array, "strides"):
        return _measured(array.shape, array.strides, array.dtype.itemsize, 1)
    return _measured(array.shape, array.stride(), array.itemsize, array.itemsize)


@functools.lru_cache(maxsize=1024)
def _measured(
    shape: tuple[int, ...], steps: tuple[int, ...], itemsize: int, unit: int
) -> _Footprint:
    strides, low, high = [], 0, itemsize
    for size, step in zip(shape, steps, strict=True):
        strides.append(stride := step * unit * (size > 1))
        if stride < 0:
            low += stride * (size - 1)
        else:
            high += stride * (size - 1)
    if 0 in shape:
        low = high = 0
    return _Footprint(tuple(shape), tuple(strides), itemsize, low, high)


@functools.lru_cache(maxsize=1024)
def _share_memory(first: _Footprint, second: _Footprint, distance: int) -> bool:
    """NumPy decides this from the layouts alone, so they may lie at any made-up address."""
    origin = 1 << 60
    one, other = [
        np.asarray(_Layout(each, origin + at)) for each, at in ((first, 0), (second, distance))
    ]
    try:
        return bool(np.shares_memory(one, other, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class _Layout:
    def __init__(self, footprint: _Footprint, address: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": footprint.shape,
            "strides": footprint.strides,
            "typestr": f"|V{footprint.itemsize}",
            "data": (address, True),
        }

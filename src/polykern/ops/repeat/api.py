"""The public functions of repeating, and the checks that need the counts' values."""

from __future__ import annotations

import math
import numbers
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from polykern.core import options
from polykern.core.dtypes import INTEGERS, i32, i64
from polykern.ops.arguments import array_frontend, beside
from polykern.ops.repeat import traced
from polykern.ops.repeat.counts import ENDLESS
from polykern.ops.repeat.op import add_counts, forward, gradient, to_index
from polykern.runtime.frontend import Frontend
from polykern.runtime.operators import Operator

__all__ = ["repeat_interleave", "repeat_interleave_grad", "repeats_to_index"]

Array = TypeVar("Array")

_WHOLE = (int, np.integer)


@traced.repeating.implemented_by
def repeat_interleave(
    x: Array,
    repeats: Any,
    axis: int | None = None,
    *,
    output_size: int | None = None,
    check: bool = True,
) -> Array:
    """Repeat each slice of x along an axis, as `numpy.repeat` and `torch.repeat_interleave` do.

    Args:
        x: An array of any dtype and strides.
        repeats: How many copies each slice gets: an int, a list, or an integer array beside x of
            shape (n,), (n, 1) or (1,). Zeros are fine.
        axis: The axis to repeat along. None flattens x first.
        output_size: The length of that axis in the result, which is the total of the counts.
        check: Whether to raise ValueError for a negative count, or a total that overflows or is
            not `output_size`. On a GPU that costs one wait. False needs `output_size` with an
            array of counts, and never waits: a negative count is then endless, copies past
            `output_size` are dropped, and the last slice fills whatever is left.
    """
    caller = "repeat_interleave"
    front = array_frontend(caller, "x", x)
    axis, length = _axis(caller, x, axis)
    if output_size is not None:
        output_size = _size(caller, "output_size", output_size)
    if isinstance(repeats, _WHOLE):
        counts = _Counts(_size(caller, "repeats", repeats) * length)
        _require_total(caller, counts.total, output_size)
    else:
        counts = _counts(caller, front, x, repeats, length, output_size, check)
    y: Array = counts.run(caller, front, forward, x, {"axis": axis, "size": counts.total})
    return y


@traced.summing.implemented_by
def repeat_interleave_grad(
    dy: Array, repeats: Any, axis: int | None = None, *, check: bool = True
) -> Array:
    """The gradient of `repeat_interleave`: dy summed over each slice's copies.

    The result is flat for `axis=None`. Sums are in float32 (float64 for float64), rounded once,
    and the same on every run. The other arguments are those of `repeat_interleave`, with dy's
    length as the `output_size`. One count, as an int or an array, serves every slice.
    """
    caller = "repeat_interleave_grad"
    front = array_frontend(caller, "dy", dy)
    axis, size = _axis(caller, dy, axis)
    if not front.owns(repeats):
        repeats = _listed(caller, repeats)
    length = _number_of_counts(caller, repeats)
    if length == 1:
        each = _one_count(caller, front, dy, repeats)
        lone_and_dropped = each == size == 0 and repeats.ndim > 0
        if not lone_and_dropped and (each == 0 or size % each):
            raise ValueError(
                f"{caller}: one count for all slices must be positive and divide dy's length "
                f"{size}, got {each}"
            )
        counts, length = _Counts(size), size // each if each else 1
    else:
        counts = _counts(caller, front, dy, repeats, length, size, check)
    dx: Array = counts.run(caller, front, gradient, dy, {"axis": axis, "length": length})
    return dx


@traced.indexing.implemented_by
def repeats_to_index(repeats: Any, *, output_size: int | None = None, check: bool = True) -> Any:
    """The slice that each position of a repeated axis copies: [2, 0, 1] gives [0, 0, 2].

    The index is int32 for int32 repeats, and otherwise int64. A list gives a NumPy array.
    `output_size` and `check` are those of `repeat_interleave`.
    """
    caller = "repeats_to_index"
    if isinstance(repeats, list | tuple | range | numbers.Number):
        repeats, check = np.asarray(_listed(caller, repeats)), True
    front = array_frontend(caller, "repeats", repeats)
    if output_size is not None:
        output_size = _size(caller, "output_size", output_size)
    length = _number_of_counts(caller, repeats)
    counts = _total(caller, front, repeats, length, output_size, check)
    counts.confirm(caller, front)
    if counts.total > i32.limits[1] and check and front.view("repeats", repeats).dtype is i32:
        _explain_total(caller, front.to_host(repeats), i32.limits[1], "an int32 index")
    return to_index(repeats, counts.summary, size=counts.total)


class _Listed(np.ndarray[Any, Any]):
    """Counts that were given as Python numbers, and so may be copied to any device."""


@dataclass(slots=True)
class _Counts:
    total: int
    repeats: Any = None
    """None if one count serves all."""
    summary: Any = None
    unread: Any = None
    """The device's report of the total, if the one here is still only what the caller said."""

    def confirm(self, caller: str, front: Frontend) -> None:
        if self.unread is not None:
            _read_total(caller, front, self.repeats, self.unread, self.total)

    def run(self, caller: str, front: Frontend, op: Operator, x: Any, how: dict[str, Any]) -> Any:
        """The kernels are safe with any counts, so the device need not idle during the check."""
        if self.unread is None:
            return front.call(op, (x, self.repeats, self.summary), how)
        try:
            return front.call(op, (x, self.repeats, self.summary), how)
        finally:
            self.confirm(caller, front)


def _size(caller: str, name: str, value: Any) -> int:
    if type(value) is int and 0 <= value < ENDLESS:
        return value
    return options.integer(caller, name, value, 0, ENDLESS - 1)


def _axis(caller: str, array: Any, axis: int | None) -> tuple[int | None, int]:
    """The axis counted from the front, and its length."""
    shape = array.shape
    if axis is None:
        return None, math.prod(shape)
    if type(axis) is not int or not 0 <= axis < len(shape):
        axis = options.integer(caller, "axis", axis, -i64.limits[1], i64.limits[1])
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{caller}: an array of shape {tuple(shape)} has no axis {axis}")
        axis %= len(shape)
    return axis, shape[axis]


def _listed(caller: str, repeats: Any) -> Any:
    """Python's numbers as an array. Anything else is left for `beside` to refuse."""
    if not isinstance(repeats, list | tuple | range | numbers.Number):
        return repeats
    try:
        counts = np.array(repeats)
    except (ValueError, TypeError):
        counts = np.array(None)
    if counts.size and counts.dtype.kind not in "iu":
        # Integers that no one dtype holds arrive as floats or objects.
        given = np.array(repeats, object).ravel()
        for position, count in enumerate(given):
            _size(caller, f"repeats[{position}]" if counts.ndim else "repeats", count)
    return (counts if counts.dtype.kind == "u" else counts.astype(np.int64)).view(_Listed)


def _number_of_counts(caller: str, repeats: Any) -> int:
    shape = getattr(repeats, "shape", None)
    if shape is None:
        raise TypeError(
            f"{caller}: repeats must be an integer, a list or an array, got {repeats!r}"
        )
    if len(shape) > 1 and shape[1:] != (1,):
        raise ValueError(
            f"{caller}: repeats must have shape (n,), (n, 1) or (1,), got {tuple(shape)}"
        )
    return int(shape[0]) if shape else 1


def _counts(
    caller: str,
    front: Frontend,
    like: Any,
    repeats: Any,
    length: int,
    size: int | None,
    check: bool,
) -> _Counts:
    if not front.owns(repeats):
        repeats = _listed(caller, repeats)
    given, listed = _number_of_counts(caller, repeats), type(repeats) is _Listed
    if given not in (1, length):
        raise ValueError(
            f"{caller}: repeats must have one count, or one for each of the {length} slices, "
            f"got {given}"
        )
    if not listed:
        beside(caller, "repeats", repeats, front, like)
    if given == 1 and (check or listed):
        total = _one_count(caller, front, like, repeats) * length
        _require_total(caller, total, size)
        return _Counts(total)
    if listed:
        host = np.asarray(repeats)
        counts = _total(caller, array_frontend(caller, "repeats", host), host, given, size, True)
        placed = front.from_host(host.astype(np.int64, copy=False), like, wait=False)
        return _Counts(counts.total, placed)
    counts = _total(caller, front, repeats, given, size, check)
    if given != 1:
        return counts
    if counts.total % length if length else counts.total:
        raise ValueError(
            f"{caller}: with one count, output_size must be a multiple of the {length} slices, "
            f"got {counts.total}"
        )
    _require_integers(caller, front, repeats)
    return _Counts(counts.total)


def _require_integers(caller: str, front: Frontend, repeats: Any) -> None:
    options.dtype(caller, "the dtype of repeats", front.view("repeats", repeats).dtype, INTEGERS)


def _one_count(caller: str, front: Frontend, like: Any, repeats: Any) -> int:
    if type(repeats) is not _Listed:
        beside(caller, "repeats", repeats, front, like)
        _require_integers(caller, front, repeats)
        repeats = front.to_host(repeats)
    return _size(caller, "repeats[0]" if repeats.ndim else "repeats", repeats.item())


def _total(
    caller: str, front: Frontend, repeats: Any, given: int, size: int | None, check: bool
) -> _Counts:
    if given == 0:
        _require_total(caller, 0, size)
        return _Counts(0, repeats)
    if not check:
        if size is None:
            raise ValueError(f"{caller}: check=False with an array of repeats needs output_size")
        return _Counts(size, repeats)
    report, summary = front.call(add_counts, (repeats,), {"caller": caller})
    if size is None or front.owns(report):  # an array could be read only after all later work
        return _Counts(_read_total(caller, front, repeats, report, size), repeats, summary)
    return _Counts(size, repeats, summary, report)


def _read_total(caller: str, front: Frontend, repeats: Any, report: Any, size: int | None) -> int:
    total = int.from_bytes(front.read_bytes(report), sys.byteorder)
    if total == ENDLESS:
        _explain_total(caller, front.to_host(repeats), ENDLESS - 1, "any array")
    if size is not None and total != size:
        if total > size:
            limit = f"{_wanted(caller)} {size} (they total {total})"
            _explain_total(caller, front.to_host(repeats), size, limit)
        _require_total(caller, total, size)
    return total


def _wanted(caller: str) -> str:
    return "dy's length" if caller == "repeat_interleave_grad" else "output_size"


def _require_total(caller: str, total: int, size: int | None) -> None:
    if total >= ENDLESS:
        raise ValueError(f"{caller}: the total of the counts overflows any array, got {total}")
    if size is not None and total != size:
        raise ValueError(
            f"{caller}: {_wanted(caller)} must be the total of the counts, which is {total}, "
            f"got {size}"
        )


def _explain_total(caller: str, repeats: np.ndarray[Any, Any], most: int, limit: str) -> None:
    """Raise for the first count that is negative or takes the total past `most`."""
    counts = repeats.reshape(-1)
    # Up to the first fault no running total can wrap.
    ends = np.cumsum(np.minimum(counts.astype(np.uint64), np.uint64(ENDLESS)))
    position = int(np.argmax(ends > most))
    count = int(counts[position])
    if count < 0:
        raise ValueError(
            f"{caller}: a count must not be negative, got repeats[{position}] = {count}"
        )
    raise ValueError(
        f"{caller}: the total of the counts overflows {limit} at repeats[{position}] = {count}"
    )

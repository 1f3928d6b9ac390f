"""Copies into local memory that a GPU makes in the background, without using registers."""

from __future__ import annotations

from polykern.lang.memory import Array
from polykern.lang.tracer import current
from polykern.lang.values import Condition, as_value

_FEWEST_BYTES = 4


def _has_copies() -> bool:
    return "copies" in current().target.features


def copies_in_background(nbytes: int) -> bool:
    """Whether the target has an instruction for aligned pieces of this size."""
    return _has_copies() and nbytes >= _FEWEST_BYTES


def copy_async(dest: Array, source: Array, lanes: int, mask: Condition = True) -> None:
    """Start to copy `lanes` elements from an argument's origin to a local array's.

    Zeros are written where `mask` is false. Without the instruction, or for pieces of under four
    aligned bytes, this is a load and a store.
    """
    width = min(dest.access_lanes(lanes), source.access_lanes(lanes))
    if not copies_in_background(width * dest.dtype.itemsize):
        dest.store(*[0] * dest.ndim, source.load(*[0] * source.ndim, lanes=lanes, mask=mask))
        return
    guard = [] if mask is True else [as_value(mask).node]
    for lane in range(0, lanes, width):
        ends = [array.pointer(*[0] * (array.ndim - 1), lane) for array in (dest, source)]
        current().emit("copy", *ends, *guard, attr=width)


def commit_copies() -> None:
    """Make the copies that this thread has started since it last did this into one group."""
    if _has_copies():
        current().emit("commit_copies")


def wait_for_copies(pending: int = 0) -> None:
    """Wait for all this thread's groups but the latest `pending`. Others need a barrier too."""
    if _has_copies():
        current().emit("wait_for_copies", attr=pending)

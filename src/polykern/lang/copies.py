"""Copies that use no registers: a GPU's cp.async with its pipeline, and a CPU's string moves."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from polykern.core.dtypes import i64
from polykern.lang.control import loop
from polykern.lang.memory import Array
from polykern.lang.parallel import barrier
from polykern.lang.tracer import current
from polykern.lang.values import Condition, Index, Value, as_value

_FEWEST_BYTES = 4


def move(dest: Array, source: Array, count: Value) -> None:
    """Copy adjacent elements between two origins, on a target with "moves". They must be apart.

    It writes whole cache lines without reading them first, which no store does.
    """
    ends = [array.pointer(*[0] * array.ndim) for array in (dest, source)]
    current().function.written.add(ends[0].root)
    current().emit("move", *ends, count.to(i64).node)


def _has_copies() -> bool:
    return "copies" in current().target.features


def copies_in_background(nbytes: int) -> bool:
    """Whether the target has an instruction for aligned pieces of this size."""
    return _has_copies() and nbytes >= _FEWEST_BYTES


def copy_async(
    dest: Array, source: Array, lanes: int, mask: Condition = True, cached: bool = False
) -> None:
    """Start to copy `lanes` elements from an argument's origin to a local array's.

    Zeros are written where `mask` is false. Without the instruction, or for pieces of under four
    aligned bytes, this is a load and a store. `cached` is for what other warps will copy too.
    """
    width = min(dest.access_lanes(lanes), source.access_lanes(lanes))
    if not copies_in_background(width * dest.dtype.itemsize):
        dest.store(*[0] * dest.ndim, source.load(*[0] * source.ndim, lanes=lanes, mask=mask))
        return
    guard = [] if mask is True else [as_value(mask).node]
    for lane in range(0, lanes, width):
        ends = [array.pointer(*[0] * (array.ndim - 1), lane) for array in (dest, source)]
        current().emit("cached_copy" if cached else "copy", *ends, *guard, attr=width)


def commit_copies() -> None:
    """Make the copies that this thread has started since it last did this into one group."""
    if _has_copies():
        current().emit("commit_copies")


def wait_for_copies(pending: int = 0) -> None:
    """Wait for all this thread's groups but the latest `pending`. Others need a barrier too."""
    if _has_copies():
        current().emit("wait_for_copies", attr=pending)


class CopyPipeline:
    """A loop whose steps arrive in shared memory `ahead` steps before the block works on them.

    `fetch(step)` starts a step's copies, also for steps past the end, into a ring of `ahead + 1`
    buffers. The first ones start at once, so that a kernel can set itself up while they travel.
    """

    def __init__(self, fetch: Callable[[Value], None], ahead: int) -> None:
        self._fetch, self._ahead = fetch, ahead
        for step in loop(ahead):
            fetch(step)
            commit_copies()

    def steps(self, count: Index, arrived: Callable[[], None] | None = None) -> Iterator[Value]:
        """Each step, once all of it is there and all threads have left the one before.

        `arrived` may rewrite what this thread itself copied, before the others see it.
        """
        for step in loop(count):
            wait_for_copies(self._ahead - 1)
            if arrived:
                arrived()
            barrier()
            self._fetch(step + self._ahead)
            commit_copies()
            yield step
        wait_for_copies()
        barrier()

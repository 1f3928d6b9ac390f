"""Where a task or thread stands in its launch, and how the threads of a task work together."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from polykern.core.dtypes import boolean, i32, u32, unsigned
from polykern.core.targets import WARP, Target
from polykern.ir.nodes import Type
from polykern.lang import arithmetic, vectors
from polykern.lang.control import loop, when
from polykern.lang.memory import local
from polykern.lang.tracer import current, kernel_error
from polykern.lang.values import Index, Value, apply, as_value

ITEMS_PER_CPU_TASK = 2048


def target() -> Target:
    """The target that the kernel is being traced for."""
    return current().target


def task_id() -> Value:
    """Which of the launch's tasks this is. On a GPU a task is a block of threads."""
    return apply("task_id", attr=Type(current().index))


def thread_id() -> Value:
    """Which of its task's threads this is. GPU only."""
    return apply("thread_id", attr=Type(current().index))


def thread_count() -> int:
    """The number of threads in a task: 1 on a CPU."""
    return current().function.threads


def each(total: Index) -> Iterator[Value]:
    """Visit 0 to total - 1 once across a launch made by `Launch.over`, on any device."""
    if target().model == "simt":
        item = task_id() * thread_count() + thread_id()
        with when(item < total):
            yield item
    else:
        first = task_id() * ITEMS_PER_CPU_TASK
        yield from loop(first, arithmetic.minimum(first + ITEMS_PER_CPU_TASK, total))


def barrier() -> None:
    """Wait for every thread of the task, and see what they wrote. All must arrive."""
    current().emit("barrier")


def exchange(value: Value, lane: Index) -> Value:
    """`value` as thread `lane` (0 to 31) of this warp has it. The whole warp must take part."""
    if value.lanes > 1:
        return vectors.vector([exchange(value[i], lane) for i in range(value.lanes)])
    if value.dtype is boolean:
        return exchange(value.to(u32), lane) != 0
    if value.dtype.itemsize == 8:
        return exchange(value.bitcast(u32), lane).bitcast(value.dtype)
    if value.dtype.itemsize < 4:
        bits = value.bitcast(unsigned(value.dtype.itemsize))
        return exchange(bits.to(u32), lane).to(bits.dtype).bitcast(value.dtype)
    return apply("exchange", value, as_value(lane, i32).to(i32))


def warp_reduce(value: Value, combine: vectors.Combine = operator.add, width: int = WARP) -> Value:
    """Combine a value over each `width` threads of a warp. Each of them gets the result."""
    if width not in (1, 2, 4, 8, 16, WARP):
        raise kernel_error(f"kl.warp_reduce needs a width that divides {WARP}, not {width}")
    lane = thread_id() & (WARP - 1)
    for distance in (16, 8, 4, 2, 1):
        if distance < width:
            value = combine(value, exchange(value, lane ^ distance))
    return value


def block_reduce(value: Value, combine: vectors.Combine = operator.add) -> Value:
    """Combine a value over a task's threads, in a fixed order. Each of them gets the result."""
    if thread_count() == 1:
        return value
    warps, rest = divmod(thread_count(), WARP)
    if rest:
        raise kernel_error(f"kl.block_reduce needs whole warps, not {thread_count()} threads")
    value = warp_reduce(value, combine)
    if warps == 1:
        return value
    partials = local(value.dtype, warps, value.lanes)
    warp, lane = arithmetic.divmod(thread_id(), WARP)
    partials.store(warp, 0, value, mask=lane == 0)
    barrier()
    value = partials.load(0, 0, lanes=value.lanes)
    for other in range(1, warps):
        value = combine(value, partials.load(other, 0, lanes=value.lanes))
    barrier()  # so that a loop may come round and write the partials again
    return value

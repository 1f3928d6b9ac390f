"""The last step of every weight gradient: adding up partial sums, in a fixed order.

Partial sums are an array of (chunks, taps + 1, channels * multiplier). The extra tap is the bias's.
"""

from __future__ import annotations

from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, floor_power_of_two
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.simd_totals import total_on_cpu
from polykern.runtime.plans import Launch, Plan

_THREADS = 256
_LOADS_IN_FLIGHT = 4
_SUMS_PER_CPU_TASK = 1 << 15


def most_chunks(conv: Convolution) -> int:
    """How many sets of partial sums fit in a sixteenth of x plus 6 MB."""
    one_set = (conv.taps + 1) * conv.channels * conv.multiplier * conv.real.itemsize
    return max(1, (conv.image.nbytes // 16 + 6_000_000) // one_set)


def partial_sums(conv: Convolution, chunks: int) -> View:
    shape = chunks, conv.taps + 1, conv.channels * conv.multiplier
    return View.dense("partial_sums", conv.real, shape)


def plan_with_total(conv: Convolution, target: Target, partials: View, first: Launch) -> Plan:
    """`first`, which fills `partials`, and then the launch that adds them up."""
    chunks, rows, features = partials.shape
    if target.model == "simd":
        return Plan([first, total_on_cpu(conv, partials)], [partials])
    sharers = clamp(floor_power_of_two(ceil_div(chunks, _LOADS_IN_FLIGHT)), 1, 32)
    total = _total_simt(partials, conv.weight, conv.bias, sharers)
    blocks = ceil_div(rows * features, _THREADS // sharers)
    return Plan([first, Launch(total, blocks, _THREADS)], [partials])


def store_total(
    dw: kl.Out, db: kl.Out | None, tap: Any, feature: Any, total: kl.Value, bias: Any
) -> None:
    channel, copy = kl.divmod(feature, dw.shape[1])
    with kl.when(~bias):
        dw.store(channel, copy, *kl.unravel(tap, *dw.shape[2:]), total.to(dw.dtype))
    if db is not None:
        db.store(channel, copy, total.to(db.dtype), mask=bias)


@kl.kernel
def _total_simd(partials: kl.In, dw: kl.Out, db: kl.Out | None, rows_per_task: kl.Value) -> None:
    chunks, rows, features = partials.shape
    lanes = kl.target().lanes(partials.dtype)
    totals = kl.local(kl.f64, lanes)
    first = kl.task_id() * rows_per_task
    for row in kl.loop(first, kl.minimum(first + rows_per_task, rows)):
        for start in kl.loop(0, features, lanes):
            total = kl.var(kl.zeros(kl.f64, lanes))
            for chunk in kl.loop(chunks):
                span = kl.Span(start, lanes, features - start)
                total.add(partials.load(chunk, row, span).to(kl.f64))
            totals.store(0, total.get())
            for lane in kl.loop(kl.minimum(lanes, features - start)):
                store_total(dw, db, row, start + lane, totals.load(lane), row == rows - 1)


@kl.kernel
def _total_simt(partials: kl.In, dw: kl.Out, db: kl.Out | None, sharers: kl.Value) -> None:
    """Several threads share each sum, and meet in shared memory."""
    chunks, rows, features = partials.shape
    sums_per_block = kl.divmod(_THREADS, sharers)[0]
    sharer, slot = kl.divmod(kl.thread_id(), sums_per_block)
    row, feature = kl.divmod(kl.task_id() * sums_per_block + slot, features)
    shares = kl.local(partials.dtype, _THREADS)
    share = kl.var(kl.zeros(partials.dtype, _LOADS_IN_FLIGHT))
    for first in kl.loop(sharer, chunks, sharers * _LOADS_IN_FLIGHT):
        batch = [first + sharers * step for step in range(_LOADS_IN_FLIGHT)]
        loads = [partials.load(at, row, feature, mask=(at < chunks) & (row < rows)) for at in batch]
        share.add(kl.vector(loads))
    shares.store(kl.thread_id(), kl.sum(share.get()))
    kl.barrier()
    with kl.when((sharer == 0) & (row < rows)):
        total = kl.var(kl.zeros(partials.dtype))
        for other in kl.loop(slot, _THREADS, sums_per_block):
            total.add(shares.load(other))
        store_total(dw, db, row, feature, total.get(), row == rows - 1)

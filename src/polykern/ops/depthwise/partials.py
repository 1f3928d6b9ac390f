"""The last step of every weight gradient: adding up partial sums, in a fixed order.

Partial sums are an array of (chunks, taps + 1, channels * multiplier). The extra tap is the bias's.
"""

from __future__ import annotations

from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.cpu.totals import total_on_cpu
from polykern.ops.depthwise.geometry import Convolution
from polykern.runtime.plans import Launch, Plan

_LOADS_IN_FLIGHT = 16
_SHARERS = 8
_SUMS_THAT_FILL_A_GPU = 1 << 15


def most_chunks(conv: Convolution) -> int:
    """How many sets of partial sums fit in a sixteenth of x plus 6 MB."""
    one_set = (conv.taps + 1) * conv.channels * conv.multiplier * conv.real.itemsize
    return max(1, (conv.image.nbytes // 16 + 6_000_000) // one_set)


def partial_sums(conv: Convolution, chunks: int) -> View:
    shape = chunks, conv.taps + 1, conv.channels * conv.multiplier
    return View.dense("partial_sums", conv.real, shape)


def plan_with_total(conv: Convolution, target: Target, partials: View, first: Launch) -> Plan:
    """`first`, which fills `partials`, and then the launch that adds them up."""
    _, rows, features = partials.shape
    if target.model == "simd":
        return Plan([first, total_on_cpu(conv, partials)], [partials])
    sharers = 1 if rows * features >= _SUMS_THAT_FILL_A_GPU else _SHARERS
    sharers = clamp(target.threads // WARP, 1, sharers)
    threads = min(WARP * max(sharers, 4), target.threads)
    dw = conv.weight.pin(sizes=range(1, conv.weight.ndim))
    total = _total_simt(partials, dw, conv.bias, sharers=sharers)
    blocks = ceil_div(rows * features, threads // sharers)
    return Plan([first, Launch(total, blocks, threads)], [partials])


def store_total(
    dw: kl.Out, db: kl.Out | None, tap: Any, feature: Any, total: kl.Value, bias: Any
) -> None:
    channel, copy = kl.divmod(feature, dw.shape[1])
    with kl.when(~bias):
        dw.store(channel, copy, *kl.unravel(tap, *dw.shape[2:]), total.to(dw.dtype))
    if db is not None:
        db.store(channel, copy, total.to(db.dtype), mask=bias)


@kl.kernel
def _total_simt(partials: kl.In, dw: kl.Out, db: kl.Out | None, *, sharers: int) -> None:
    """Nearly all latency. Several threads may share a sum, and meet in shared memory."""
    chunks, rows, features = partials.shape
    sums, sums_per_block = rows * features, kl.thread_count() // sharers
    sharer, slot = kl.divmod(kl.thread_id(), sums_per_block)
    index, flat = kl.task_id() * sums_per_block + slot, partials.restride((chunks, sums), (sums, 1))
    share = kl.var(kl.zeros(partials.dtype))
    for first in kl.loop(sharer, kl.where(index < sums, chunks, 0), sharers * _LOADS_IN_FLIGHT):
        batch = [first + sharers * step for step in range(_LOADS_IN_FLIGHT)]
        share.add(kl.sum(kl.vector([flat.load(at, index, mask=at < chunks) for at in batch])))
    if sharers > 1:
        shares = kl.local(partials.dtype, sharers, sums_per_block)
        shares.store(sharer, slot, share.get())
        kl.barrier()
        share.set(kl.sum(kl.vector([shares.load(other, slot) for other in range(sharers)])))
    with kl.when((sharer == 0) & (index < sums)):
        row, feature = kl.divmod(index, features)
        store_total(dw, db, row, feature, share.get(), row == rows - 1)

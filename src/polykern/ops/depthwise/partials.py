"""The last step of every weight gradient: adding up partial sums, in a fixed order.

Partial sums are an array of (chunks, taps + 1, channels * multiplier). The extra tap is the bias's.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, greater
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.cpu.totals import total_on_cpu
from polykern.ops.depthwise.fusion import KernelStage
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.scratch import Scratch
from polykern.ops.stages.finishing import finishing_launch, partial_arrays
from polykern.runtime.plans import Launch, Plan

_LOADS_IN_FLIGHT = 16
_SHARERS = 8
_SUMS_THAT_FILL_A_GPU = 1 << 15


def most_chunks(conv: Convolution) -> int:
    """How many sets of partial sums fit in a sixteenth of x plus 6 MB."""
    one_set = (conv.taps + 1) * conv.channels * conv.multiplier * conv.real.itemsize
    return greater(1, (conv.image.nbytes // 16 + 6_000_000) // one_set)


def partial_sums(conv: Convolution, chunks: int) -> View:
    shape = chunks, conv.taps + 1, conv.channels * conv.multiplier
    return View.dense("partial_sums", conv.real, shape)


class Sums(NamedTuple):
    """Where a GPU block's sums go: to its chunk of `partials`, or if there is only one, to dw."""

    partials: Any
    dw: Any
    db: Any

    @classmethod
    def of(cls, conv: Convolution, chunks: int) -> Sums:
        fixed = range(1, conv.weight.ndim)
        return cls(
            partial_sums(conv, chunks), conv.weight.pin(sizes=fixed, strides=fixed), conv.bias
        )

    def store(self, chunk: kl.Value, tap: kl.Value, feature: kl.Value, total: kl.Value) -> None:
        chunks, rows, features = self.partials.shape
        self.partials.store(chunk, tap, feature, total, mask=(feature < features) & (chunks > 1))
        with kl.when((feature < features) & (chunks == 1)):
            _store_total(self.dw, self.db, tap, feature, total, tap == rows - 1)

    def plan(self, conv: Convolution, target: Target, first: Launch) -> Plan:
        if self.partials.shape[0] == 1:
            return Plan([first], [self.partials])
        return plan_with_total(conv, target, self.partials, first)


def stage_sums(conv: Convolution, target: Target, chunks: int) -> tuple[KernelStage, Plan]:
    """`conv.after` with room for its partial totals, if it has any, and what then finishes them."""
    reduction, scratch = conv.after.reduction, Scratch()
    if not (reduction and conv.finish):
        return conv.after, Plan([])
    partials = partial_arrays(scratch, reduction.totals, chunks, math.prod(conv.finish.shape))
    finishing = Plan(
        [finishing_launch(reduction, partials, conv.finish, target)], [scratch.whole()]
    )
    return conv.after._replace(partials=tuple(each.aligned(8) for each in partials)), finishing


def plan_with_total(conv: Convolution, target: Target, partials: View, first: Launch) -> Plan:
    """`first`, which fills `partials`, and then the launch that adds them up."""
    _, rows, features = partials.shape
    if target.model == "simd":
        return Plan([first, total_on_cpu(conv, partials)], [partials])
    sharers = 1 if rows * features >= _SUMS_THAT_FILL_A_GPU else _SHARERS
    sharers = clamp(target.threads // WARP, 1, sharers)
    threads = min(WARP * max(sharers, 4), target.threads)
    dw = conv.weight.pin(sizes=range(1, conv.weight.ndim))
    total = add_partial_sums(partials, dw, conv.bias, sharers=sharers)
    blocks = ceil_div(rows * features, threads // sharers)
    return Plan([first, Launch(total, blocks, threads)], [partials])


def _store_total(
    dw: kl.Out, db: kl.Out | None, tap: Any, feature: Any, total: kl.Value, bias: Any
) -> None:
    channel, copy = kl.divmod(feature, dw.shape[1])
    with kl.when(~bias):
        dw.store(channel, copy, *kl.unravel(tap, *dw.shape[2:]), total.to(dw.dtype))
    if db is not None:
        db.store(channel, copy, total.to(db.dtype), mask=bias)


@kl.kernel
def add_partial_sums(partials: kl.In, dw: kl.Out, db: kl.Out | None, *, sharers: int) -> None:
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
        _store_total(dw, db, row, feature, share.get(), row == rows - 1)

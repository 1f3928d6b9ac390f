"""Adding up what the threads of a block hold for each channel: gradients, or a stage's totals."""

from __future__ import annotations

from collections.abc import Sequence

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import WARP
from polykern.ops.depthwise.partials import Sums
from polykern.ops.stages.blocks import channel_totals
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.fusion import KernelStage, Writer
from polykern.ops.stages.totals import merge

_LOADS_IN_FLIGHT = 16


def store_gradients(
    values: Sequence[kl.Value],
    sums: Sums,
    chunk: kl.Value,
    first: kl.Value,
    seat: kl.Value,
    groups: kl.Index,
) -> None:
    """Sum each value over the threads of a group, whose `seat` is the same modulo `groups`."""
    real, lanes = values[0].dtype, values[0].lanes
    features, length = groups * lanes, kl.thread_count() * lanes
    room = kl.target().local_bytes // 2 // real.itemsize
    rounds = ceil_div(len(values), max(1, room // (length + lanes)))
    at_once = ceil_div(len(values), rounds)
    shared = kl.local(real, at_once * (length + lanes), aligned=lanes)
    for start in range(0, len(values), at_once):
        batch = values[start : start + at_once]
        if start:
            kl.barrier()
        for place, value in enumerate(batch):
            shared.store(place * (length + lanes) + seat * lanes, value)
        kl.barrier()
        for index in kl.loop(kl.thread_id(), len(batch) * features, kl.thread_count()):
            slot, feature = kl.divmod(index, features)
            total = _add_column(shared.at(slot * (length + lanes)), feature, length, features)
            sums.store(chunk, start + slot, first + feature, total)


def _add_column(row: kl.Array, start: kl.Value, stop: int, step: kl.Index) -> kl.Value:
    total = kl.var(kl.zeros(row.dtype))
    count = (
        min(_LOADS_IN_FLIGHT, ceil_div(stop, step)) if isinstance(step, int) else _LOADS_IN_FLIGHT
    )
    whole = isinstance(step, int) and stop % (step * count) == 0
    for first in kl.loop(start, stop, step * count):
        places = [first + step * term for term in range(count)]
        total.add(kl.sum(kl.vector([row.load(at, mask=whole or at < stop) for at in places])))
    return total.get()


def store_stage_sums(
    stage: KernelStage,
    writer: Writer,
    chunk: kl.Value,
    first: kl.Value,
    seat: kl.Value,
    groups: int,
) -> None:
    if stage.reduction and writer.sums:
        lanes, (sharer, group) = writer.lanes, kl.divmod(seat, groups)
        sharing = sharer, kl.thread_count() // groups, group * lanes, groups * lanes
        for channel, partial in channel_totals(stage.reduction.totals, writer.sums.get(), *sharing):
            with kl.when(first + channel < stage.partials[0].shape[1]):
                store_partial(stage.partials, chunk, first + channel, partial)


def store_warp_sums(stage: KernelStage, writer: Writer, chunk: kl.Value, first: kl.Value) -> None:
    """Where all the threads of a warp have the same channels, and no other warp has them."""
    if stage.reduction and writer.sums:
        partial, lane = writer.sums.get(), kl.thread_id() & (WARP - 1)
        for distance in (16, 8, 4, 2, 1):
            other = [kl.exchange(slot, lane ^ distance) for slot in partial]
            partial = merge(stage.reduction.totals, partial, other)
        with kl.when((lane == 0) & (first < stage.partials[0].shape[1])):
            store_partial(stage.partials, chunk, first, partial)

"""GPU kernels for either memory order. A thread slides down a strip a few pixels wide.

It keeps the filter and the unfinished rows in registers, so it reads each row of its strip once.
A block is `groups` threads across channels, by as many as fit across strips.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from polykern import lang as kl
from polykern.ops.depthwise.general import rounded
from polykern.ops.depthwise.simt_strips import Band, Fetcher, Thread, Tile, Work
from polykern.ops.depthwise.stencils import collapse, spread

_REDUCTION_BYTES = 20 << 10
_LOADS_IN_FLIGHT = 16
# With fewer unfinished rows than this, a branch costs more than the work that it skips.
_DEPTH_WORTH_BRANCHING = 4


@kl.kernel
def slide_filter(
    source: kl.In,
    weight: kl.In,
    bias: kl.In | None,
    dest: kl.Out,
    work: Work,
    *,
    tile: Tile,
    like: kl.DType,
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    rows, columns, transposed = tile.rows, tile.columns, tile.rows.transposed
    real = kl.compute_dtype(like)
    thread = Thread.locate(work, tile)
    band = Band(source, dest, thread.worker, thread, work, tile)
    fetcher = Fetcher(band.source_rows, tile.ahead)  # in flight while the filter is staged
    taps, start = _load_filter(weight, bias, like, thread, tile)

    with kl.when(band.live):
        # unfinished[age][row][column] belongs to the step that began `age` steps ago.
        unfinished = [
            [[kl.var(start) for _ in range(columns.dests)] for _ in range(rows.dest_step)]
            for _ in range(tile.depth)
        ]
        for step, pixels in fetcher.walk(band.steps + (tile.depth - 1), real):
            if not transposed:
                pixels = [
                    {at: spread(p, tile.multiplier) for at, p in row.items()} for row in pixels
                ]
            for age in reversed(range(tile.depth)):
                wanted = kl.within(step - age, band.steps)
                with kl.when(wanted) if tile.depth >= _DEPTH_WORTH_BRANCHING else nullcontext():
                    for row, sums in enumerate(unfinished[age]):
                        totals = (
                            [v.get() for v in unfinished[age - 1][row]]
                            if age
                            else [start] * len(sums)
                        )
                        for down in tile.row_links(age):
                            for across in columns.links if down.dest == row else ():
                                pixel, tap = (
                                    pixels[down.source][across.source],
                                    taps[down.tap][across.tap],
                                )
                                totals[across.dest] = kl.fma(pixel, tap, totals[across.dest])
                        if age == tile.depth - 1:
                            results = [
                                collapse(t, tile.multiplier) if transposed else t for t in totals
                            ]
                            band.dest.write(band.dest_row(step - age, row), results, wanted)
                        else:
                            for variable, total in zip(sums, totals, strict=True):
                                variable.set(total)


def _load_filter(
    weight: kl.In, bias: kl.In | None, like: kl.DType, thread: Thread, tile: Tile
) -> tuple[list[list[kl.Value]], kl.Value]:
    """A thread's taps and bias. They pass through shared memory, which transposes them."""
    real, lanes, features = kl.compute_dtype(like), tile.lanes, tile.groups * tile.lanes
    height, width = tile.rows.taps, tile.columns.taps
    # The extra column spreads the transposing writes over the banks.
    staged = kl.local(real, height * width + 1, features + lanes, aligned=lanes)

    def channel_and_copy(feature: kl.Value) -> tuple[kl.Value, kl.Value, kl.Value]:
        channel, copy = kl.divmod(thread.first_group * lanes + feature, tile.multiplier)
        return channel, copy, (feature < features) & (channel < weight.shape[0])

    loaded = []
    for first in range(0, features * height * width, kl.thread_count()):
        feature, row, column = kl.unravel(kl.thread_id() + first, features, height, width)
        channel, copy, exists = channel_and_copy(feature)
        loaded.append(
            (row * width + column, feature, weight.load(channel, copy, row, column, mask=exists))
        )
    for first in range(0, features, kl.thread_count()) if bias is not None else ():
        feature = kl.thread_id() + first
        channel, copy, exists = channel_and_copy(feature)
        loaded.append((height * width, feature, bias.load(channel, copy, mask=exists)))  # type: ignore[union-attr,arg-type]
    for tap, feature, value in loaded:
        staged.store(tap, feature, rounded(value, like), mask=feature < features)
    kl.barrier()

    def own(tap: int) -> kl.Value:
        return staged.load(tap, thread.group * lanes, lanes=lanes)

    taps = [[own(row * width + column) for column in range(width)] for row in range(height)]
    return taps, kl.zeros(real, lanes) if bias is None else own(height * width)


@kl.kernel
def slide_correlation(x: kl.In, dy: kl.In, partials: kl.Out, work: Work, *, tile: Tile) -> None:
    """Partial sums of the weight and bias gradients, one set for each block."""
    rows, columns, real = tile.rows, tile.columns, partials.dtype
    zero = kl.zeros(real, tile.lanes)
    thread = Thread.locate(work, tile)
    sums = [[kl.var(zero) for _ in range(columns.taps)] for _ in range(rows.taps)]
    bias_sum = kl.var(zero)

    for item in kl.loop(thread.worker, work.items, work.workers):
        band = Band(x, dy, item, thread, work, tile)
        fetcher = Fetcher(band.source_and_dest_rows, tile.ahead)
        # recent[age][column] is dy of the step that began `age` steps ago.
        recent = [[kl.var(zero) for _ in range(columns.dests)] for _ in range(tile.depth)]
        for step, (*pixels, newest) in fetcher.walk(band.steps + (tile.depth - 1), real):
            pixels = [{at: spread(p, tile.multiplier) for at, p in row.items()} for row in pixels]
            bias_sum.add(sum(list(newest.values())[1:], newest[0]))
            for age in reversed(range(tile.depth)):
                gradients = [v.get() for v in recent[age - 1]] if age else list(newest.values())
                for variable, gradient in zip(recent[age], gradients, strict=True):
                    variable.set(gradient)
                # A missing dy is skipped, not taken as zero: zero times an infinite x is NaN.
                with kl.when(
                    kl.within(step - age, band.steps) & band.dest.has_row(band.dest_row(step - age))
                ):
                    for down in tile.row_links(age):
                        totals = [variable.get() for variable in sums[down.tap]]
                        for dest, source, tap in columns.links:
                            total = kl.fma(
                                pixels[down.source][source], gradients[dest], totals[tap]
                            )
                            totals[tap] = kl.where(band.dest.has_column(dest), total, totals[tap])
                        for variable, total in zip(sums[down.tap], totals, strict=True):
                            variable.set(total)

    values = [variable.get() for row in (*sums, [bias_sum]) for variable in row]
    _add_across_workers(values, partials[thread.chunk], thread, tile)


def _add_across_workers(
    values: Sequence[kl.Value], out: kl.Out, thread: Thread, tile: Tile
) -> None:
    """out[tap, feature] = the block's sum of values[tap], a few taps at a time."""
    real, lanes, features = out.dtype, tile.lanes, tile.groups * tile.lanes
    workers, row = kl.thread_count() // tile.groups, (kl.thread_count() + 1) * lanes
    at_once = max(1, min(len(values), _REDUCTION_BYTES // (row * real.itemsize)))
    shared = kl.local(real, at_once, row, aligned=lanes)
    for first in range(0, len(values), at_once):
        batch = values[first : first + at_once]
        if first:
            kl.barrier()
        for tap, value in enumerate(batch):
            shared.store(tap, kl.thread_id() * lanes, value)
        kl.barrier()
        for index in kl.loop(kl.thread_id(), len(batch) * features, kl.thread_count()):
            slot, feature = kl.divmod(index, features)
            chains = _LOADS_IN_FLIGHT if workers % _LOADS_IN_FLIGHT == 0 else workers
            total = kl.var(kl.zeros(real))
            for worker in kl.loop(0, workers, chains):
                column = shared.at(slot, worker * features + feature)
                total.add(kl.sum(kl.vector([column.load(0, i * features) for i in range(chains)])))
            feature = thread.first_group * lanes + feature
            out.store(first + slot, feature, total.get(), mask=feature < out.shape[1])

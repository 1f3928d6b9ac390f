"""The main kernels on a GPU. Each serves both passes, and goes backward if it is given a dx.

The backward pass convolves again in registers, so it reads x and dy once and writes dx once.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import WARP
from polykern.ops.depthwise.sequences.layer import Arithmetic, Arrays
from polykern.ops.depthwise.sequences.packing import Masks, Pieces, Reach
from polykern.ops.depthwise.sequences.tiles import (
    Filter,
    Values,
    assign,
    masked_if_needed,
    read,
    variables,
)

TOKENS_PER_THREAD = 8
"""Of `causal_token_threads`."""


@kl.kernel
def causal_channel_threads(
    arrays: Arrays, reach: Reach, pieces: Pieces, *, arithmetic: Arithmetic, lanes: int, tile: int
) -> None:
    """A thread walks a vector of channels through a group of pieces. Arrays are (N, T, C).

    A warp's threads lie side by side, and the warps of a block take consecutive groups.
    """
    x, y, weight, _, dx, partials, *_ = arrays
    (_, tokens, channels), taps, warps = x.shape, weight.shape[0], kl.thread_count() // WARP
    band, slab = kl.divmod(kl.task_id(), ceil_div(channels, WARP * lanes))
    warp, lane = kl.divmod(kl.thread_id(), WARP)
    span = kl.Span((slab * WARP + lane) * lanes, lanes)
    sums = variables(taps + 1 if dx else 0, arithmetic, lanes)

    def load(array: kl.In, row: kl.Value, first: kl.Value, start: int, stop: int) -> Values:
        places = [first + at for at in range(start, stop)]
        return [array.load(row, at, span, mask=kl.within(at, tokens)) for at in places]

    def store(array: kl.Out, row: kl.Value, first: kl.Value, values: Values, all_: bool) -> None:
        for at, value in enumerate(values):
            exists = all_ or first + at < tokens
            array.store(row, first + at, span, value.to(array.dtype), mask=exists)

    def forward(row: kl.Value, first: kl.Value) -> None:
        inputs = load(x, row, first, 1 - taps, tile)

        def compute(reaches: Values | None) -> None:
            store(y, row, first, filters.outputs(inputs, reaches), reaches is None)

        masked_if_needed(*reach.of_tile(row, first, tile, taps), compute)

    def backward(row: kl.Value, first: kl.Value, owed: Sequence[kl.Variable]) -> None:
        inputs, dys = load(x, row, first, 1 - taps, tile), load(y, row, first, 0, tile)

        def compute(reaches: Values | None) -> None:
            earlier, own = filters.gradients(inputs, dys, reaches, read(owed), sums)
            assign(owed, earlier)
            store(dx, row, first, own, reaches is None)

        masked_if_needed(*reach.of_tile(row, first, tile, taps), compute)

    with kl.when(span.start < channels):
        filters = Filter.load(arrays, span, arithmetic)
        for row, start, end in pieces.of_group(band * warps + warp, tokens):
            if not dx:
                for first in kl.loop(start, end, tile):
                    forward(row, first)
                continue
            owed = variables(taps - 1, arithmetic, lanes)
            if taps > 1:
                inputs, dys = load(x, row, end, 1 - taps, taps - 1), load(y, row, end, 0, taps - 1)
                reaches = [reach.at(row, end + at, taps) for at in range(taps - 1)]
                assign(owed, filters.gradients(inputs, dys, reaches, [], [])[0])
            last = start + (end - start - 1) // tile * tile
            for done in kl.loop(0, end - start, tile):
                backward(row, last - done, owed)
    if dx:
        shares = kl.local(arithmetic.real, warps, taps + 1, WARP * lanes, aligned=lanes)
        for tap, total in enumerate(sums):
            shares.store(warp, tap, lane * lanes, total.get())
        kl.barrier()
        for own in kl.loop(warp, taps + 1, warps):
            parts = [shares.load(other, own, lane * lanes, lanes=lanes) for other in range(warps)]
            partials.store(band, own, span, sum(parts[1:], parts[0]), mask=span.start < channels)


@kl.kernel
def causal_token_threads(
    arrays: Arrays, reach: Reach, pieces: Pieces, *, arithmetic: Arithmetic, width: int, runs: int
) -> None:
    """A warp walks one channel through a group of pieces. Arrays are (N, C, T).

    Each thread takes eight consecutive tokens of a run, in accesses of `width`, and the loads of
    `runs` runs are in flight together. Going backward, what a thread owes to earlier tokens is
    passed to its neighbour, or from the first thread to the last one of the run before.
    """
    x, y, weight, _, dx, partials, *_ = arrays
    (_, channels, tokens), taps, own = x.shape, weight.shape[0], TOKENS_PER_THREAD
    warp, lane = kl.divmod(kl.task_id() * kl.thread_count() + kl.thread_id(), WARP)
    stride = WARP * own

    def load(line: kl.In, first: kl.Value, start: int, stop: int) -> Values:
        found, size = [], min(width, 1 << max(-start - 1, 0).bit_length()) if start else width
        below = start // size * size
        for at in [*range(below, 0, size), *range(0, stop, width)]:
            count = size if at < 0 else width
            part = line.load(first + at, lanes=count, mask=kl.within(first + at, tokens))
            found += [part[place] for place in range(count)]
        return found[start - below : stop - below]

    def store(line: kl.Out, first: kl.Value, values: Values) -> None:
        for at in range(0, own, width):
            part = kl.vector(values[at : at + width]).to(line.dtype)
            line.store(first + at, part, mask=first + at < tokens)

    def masks_of(row: kl.Value, first: kl.Value) -> Masks:
        is_whole, reaches = reach.of_tile(row, first, own, taps)
        if reach.table is not None:  # a warp that diverged would run both forms
            is_whole = kl.warp_reduce(is_whole.to(kl.i32), operator.and_) == 1
        return is_whole, reaches

    def forward(row: kl.Value, first: kl.Value, inputs: Values, masks: Masks) -> None:
        def compute(reaches: Values | None) -> None:
            store(y[row, channel], first, filters.outputs(inputs, reaches))

        masked_if_needed(*masks, compute)

    def backward(row: kl.Value, first: kl.Value, inputs: Values, dys: Values, masks: Masks) -> None:
        results = variables(taps - 1 + own, arithmetic)

        def compute(reaches: Values | None) -> None:
            earlier, mine = filters.gradients(inputs, dys, reaches, [], sums)
            assign(results, [*earlier, *mine])

        masked_if_needed(*masks, compute)
        dxs = read(results[taps - 1 :])
        for at, (held, debt) in enumerate(zip(owed, read(results), strict=False)):
            passed = kl.exchange(debt, (lane + 1) % WARP)
            dxs[at + own - len(owed)] += kl.where(lane == WARP - 1, held.get(), passed)
            held.set(passed)
        store(dx[row, channel], first, dxs)

    with kl.when(warp < channels * pieces.groups):
        channel, group = kl.divmod(warp, pieces.groups)
        filters = Filter.load(arrays, kl.Span(channel, 1), arithmetic)
        sums, owed = variables(taps + 1, arithmetic), variables(taps - 1, arithmetic)
        for row, start, end in pieces.of_group(group, tokens):
            line, dy = x[row, channel], y[row, channel]
            if dx and taps > 1:
                inputs, dys = load(line, end, 1 - taps, taps - 1), load(dy, end, 0, taps - 1)
                reaches = [reach.at(row, end + at, taps) for at in range(taps - 1)]
                assign(owed, filters.gradients(inputs, dys, reaches, [], [])[0])
            last = start + (end - start - 1) // (runs * stride) * (runs * stride)
            for done in kl.loop(0, end - start, runs * stride):
                base = (last - done if dx else start + done) + lane * own
                firsts = [base + run * stride for run in range(runs)][:: -1 if dx else 1]
                loaded = [load(line, first, 1 - taps, own) for first in firsts]
                upstream = [load(dy, first, 0, own) if dx else [] for first in firsts]
                masks = [masks_of(row, first) for first in firsts]
                for first, inputs, dys, mask in zip(firsts, loaded, upstream, masks, strict=True):
                    if dx:
                        backward(row, first, inputs, dys, mask)
                    else:
                        forward(row, first, inputs, mask)
        for tap, total in enumerate(sums if dx else ()):
            partials.store(
                group, tap, channel, kl.warp_reduce(total.get(), operator.add), mask=lane == 0
            )

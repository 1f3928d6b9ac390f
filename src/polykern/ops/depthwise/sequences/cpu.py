"""The main kernels on a CPU. Each serves both passes, and goes backward if it is given a dx."""

from __future__ import annotations

from collections.abc import Iterator

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.ops.depthwise.sequences.layer import Arithmetic, Arrays
from polykern.ops.depthwise.sequences.packing import Masks, Pieces, Reach
from polykern.ops.depthwise.sequences.tiles import (
    Filter,
    Values,
    masked_if_needed,
    read,
    variables,
    within_reach,
)

LONGEST_PIECE = 2048
"""Of `causal_token_vectors`."""

_TILE = 4


@kl.kernel
def causal_channel_vectors(
    arrays: Arrays, reach: Reach, pieces: Pieces, *, arithmetic: Arithmetic, lanes: int, block: int
) -> None:
    """A task takes a block of channels through a group of pieces. Arrays are (N, T, C).

    Each tile of tokens is swept across the whole block, so that memory is read in long runs. What
    a channel carries from one tile to the next waits on the stack.
    """
    (_, tokens, channels), taps, real = arrays.x.shape, arrays.weight.shape[0], arithmetic.real
    group, slab = kl.divmod(kl.task_id(), ceil_div(channels, block))
    origin = slab * block
    count = kl.minimum(channels - origin, block)
    x, y, dx = (each and each.at(0, 0, origin) for each in (arrays.x, arrays.y, arrays.dx))
    staged, totals, owed = (kl.local(real, taps + 1, block) for _ in range(3))

    def get(array: kl.In, rows: int, span: kl.Span) -> Values:
        return [array.load(at, span.start, lanes=lanes) for at in range(rows)]

    def put(array: kl.Out, span: kl.Span, values: Values) -> None:
        for at, value in enumerate(values):
            array.store(at, span.start, value)

    def sweep(row: kl.Value, first: kl.Value, size: int, is_own: kl.Condition = True) -> None:
        """A tile of one token has masks. One that is not the piece's own only runs up debts."""
        reaches = [reach.at(row, first, taps)] if size == 1 else None
        for span in kl.spans(count, lanes):
            *weights, bias = get(staged, taps + 1, span)
            filters = Filter(weights, bias, arithmetic)
            places = [first + at for at in range(1 - taps, size)]
            inputs = [x.load(row, at, span, mask=size > 1 or at >= 0) for at in places]
            if dx:
                dys = [y.load(row, first + at, span) for at in range(size)]
                sums = [kl.var(total) for total in get(totals, taps + 1, span)]
                debts = get(owed, taps - 1, span)
                debts, results = filters.gradients(inputs, dys, reaches, debts, sums)
                put(owed, span, debts)
            else:
                results = filters.outputs(inputs, reaches)
            with kl.when(is_own):
                put(totals, span, read(sums) if dx else [])
                for at, value in enumerate(results):
                    (dx or y).store(row, first + at, span, value.to((dx or y).dtype))

    def clear(array: kl.Out) -> None:
        for at in kl.loop(0, count, lanes):
            put(array, kl.Span(at, lanes), [kl.zeros(real, lanes)] * (taps + 1))

    for span in kl.spans(count, lanes):
        filters = Filter.load(arrays, span._replace(start=origin + span.start), arithmetic)
        put(staged, span, [*filters.taps, filters.bias])
    if dx:
        clear(totals)
    for row, start, end in pieces.of_group(group, tokens):
        stop = kl.minimum(end + taps - 1, tokens) if dx else end
        last = start + (stop - start - 1) // _TILE * _TILE
        if dx:
            clear(owed)
        for done in kl.loop(0, stop - start, _TILE):
            first = last - done if dx else start + done
            is_whole = reach.of_tile(row, first, _TILE, taps)[0]
            with kl.when(is_whole & (first >= taps - 1) & (first < end)):
                sweep(row, first, _TILE)
            with kl.otherwise():
                size = kl.minimum(stop - first, _TILE)
                for at in kl.loop(size):
                    token = first + (size - 1 - at if dx else at)
                    sweep(row, token, 1, token < end)
    for tap in kl.loop(taps + 1) if dx else ():
        for span in kl.spans(count, lanes):
            arrays.partials.at(group, tap, origin).store(0, 0, span, totals.load(tap, span))


@kl.kernel
def causal_token_vectors(
    arrays: Arrays, reach: Reach, pieces: Pieces, *, arithmetic: Arithmetic, lanes: int, block: int
) -> None:
    """A task takes a block of channels through a group of pieces. Arrays are (N, C, T).

    A piece of one channel is widened onto the stack, between zeros, and its delayed forms are
    unaligned loads from there. Going backward dz is kept there too, and dx gathered from it.
    """
    x, y, weight, _, dx, partials, initial, final = arrays
    (_, channels, tokens), taps, real = x.shape, weight.shape[0], arithmetic.real
    group, slab = kl.divmod(kl.task_id(), ceil_div(channels, block))
    own_channels = slab * block, kl.minimum((slab + 1) * block, channels)
    margin = ceil_div(taps - 1, lanes) * lanes
    room = LONGEST_PIECE + margin + lanes
    widened, dzs = kl.local(real, margin + room).at(margin), kl.local(real, room)
    reaches, is_whole = kl.local(kl.i32, room), kl.local(kl.i32, room // lanes)

    def stage_masks(row: kl.Value, start: kl.Value, length: kl.Value) -> None:
        for at in kl.loop(length + margin + lanes):
            reaches.store(at, reach.at(row, start + at, taps))
        for at in kl.loop(0, length + margin, lanes):
            least = kl.reduce(reaches.load(at, lanes=lanes), kl.minimum)
            is_whole.store(at // lanes, (least == taps - 1).to(kl.i32))

    def stage_inputs(line: kl.In, start: kl.Value, length: kl.Value) -> None:
        for at in range(1 - taps, 0):
            widened.store(at, line.load(start + at, mask=start + at >= 0).to(real))
        for span in kl.spans(length, lanes):
            widened.store(span.start, line.at(start).load(span).to(real))

    def pass_states(row: kl.Value, channel: kl.Value, start: kl.Value, end: kl.Value) -> None:
        with kl.when(start == 0):
            for at in range(taps - 1 if initial else 0):
                widened.store(at + 1 - taps, initial.load(row, channel, at).to(real))
        with kl.when(end == tokens):
            for at in range(taps - 1 if final else 0):
                last = widened.load(end - start + at + 1 - taps)
                final.store(row, channel, at, last.to(final.dtype))

    def vectors(start: kl.Index, stop: kl.Value) -> Iterator[tuple[kl.Span, Values]]:
        for span in kl.spans(stop, lanes, start):
            yield span, [widened.load(span.start + at, lanes=lanes) for at in range(1 - taps, 1)]

    def masks_of(span: kl.Span, ahead: int = 0) -> Masks:
        whole = is_whole.load(span.start // lanes)
        for further in range(lanes, ahead + lanes, lanes):
            whole &= is_whole.load((span.start + further) // lanes)
        return whole == 1, lambda: [
            reaches.load(span.start + at, lanes=lanes) for at in range(ahead + 1)
        ]

    def forward(line: kl.Out, span: kl.Span, inputs: Values) -> None:
        masked_if_needed(
            *masks_of(span), lambda masks: line.store(span, *filters.outputs(inputs, masks))
        )

    def pull_back(dy: kl.In, span: kl.Span, inputs: Values, into: list[kl.Variable]) -> None:
        def compute(masks: Values | None) -> None:
            dzs.store(
                span.start,
                filters.pull_back(inputs, dy.load(span), masks[0] if masks else None, into),
            )

        masked_if_needed(*masks_of(span), compute)

    def gather(line: kl.Out, span: kl.Span) -> None:
        def compute(masks: Values | None) -> None:
            total = kl.zeros(real, lanes)
            for lag, tap in reversed([*enumerate(reversed(filters.taps))]):
                dz = dzs.load(span.start + lag, lanes=lanes)
                total = kl.fma(within_reach(dz, lag, masks[lag] if masks else None), tap, total)
            line.store(span, total.to(line.dtype))

        masked_if_needed(*masks_of(span, taps - 1), compute)

    for channel in kl.loop(*own_channels) if dx else ():
        for tap in range(taps + 1):
            partials.store(group, tap, channel, 0)
    for row, start, end in pieces.of_group(group, tokens):
        length = end - start
        extended = kl.minimum(end + margin, tokens) - start if dx else length
        stage_masks(row, start, length)
        for at in kl.loop(extended, length + margin + lanes) if dx else ():
            dzs.store(at, 0)
        for channel in kl.loop(*own_channels):
            filters = Filter.load(arrays, kl.Span(channel, 1), arithmetic)
            stage_inputs(x[row, channel], start, extended)
            pass_states(row, channel, start, end)
            line, sums = y[row, channel].at(start), variables(taps + 1, arithmetic, lanes)
            if not dx:
                for span, inputs in vectors(0, length):
                    forward(line, span, inputs)
                continue
            for span, inputs in vectors(0, length):
                pull_back(line, span, inputs, sums)
            for span, inputs in vectors(length, extended):
                pull_back(line, span, inputs, [])
            for span in kl.spans(length, lanes):
                gather(dx[row, channel].at(start), span)
            for tap, total in enumerate(sums):
                before = partials.load(group, tap, channel)
                partials.store(group, tap, channel, before + kl.sum(total.get()))

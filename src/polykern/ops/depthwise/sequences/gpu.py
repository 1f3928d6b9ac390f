"""The main kernels on a GPU. Each serves both passes, and goes backward if it is given a dx.

The backward pass convolves again in registers, so it reads x and dy once and writes dx once.
"""

from __future__ import annotations

import operator

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import WARP
from polykern.lang.scheduling import keep_resident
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

_LINE_BYTES = 128


class _Carried:
    """Loaded vectors, kept from one turn of a loop to the next as the words that they came in."""

    def __init__(self, values: Values) -> None:
        self._dtypes = [value.dtype for value in values]
        self._held = [kl.var(_as_words(value)) for value in values]

    def get(self) -> list[kl.Value]:
        return [each.get().bitcast(d) for each, d in zip(self._held, self._dtypes, strict=True)]

    def set(self, values: Values) -> None:
        assign(self._held, [*map(_as_words, values)])


def _as_words(value: kl.Value) -> kl.Value:
    return value.bitcast(kl.u32) if value.dtype.is_half and value.lanes > 1 else value


@kl.kernel
def causal_channel_threads(
    arrays: Arrays,
    reach: Reach,
    pieces: Pieces,
    *,
    arithmetic: Arithmetic,
    lanes: int,
    tile: int,
    ahead: int,
) -> None:
    """A thread walks a vector of channels through a group of pieces. Arrays are (N, T, C).

    A warp's threads lie side by side, and the warps of a block take consecutive groups. The next
    tile is loaded before this one is computed, and the one `ahead` tiles on is prefetched.
    """
    x, y, weight, _, dx, partials, *_ = arrays
    (_, tokens, channels), taps, warps = x.shape, weight.shape[0], kl.thread_count() // WARP
    band, slab = kl.divmod(kl.task_id(), ceil_div(channels, WARP * lanes))
    warp, lane = kl.divmod(kl.thread_id(), WARP)
    span = kl.Span((slab * WARP + lane) * lanes, lanes)
    sums = variables(taps + 1 if dx else 0, arithmetic, lanes)

    def load(
        array: kl.In, row: kl.Value, first: kl.Value, low: int, high: int, end: kl.Value
    ) -> Values:
        here, places = array.at(row, first, span.start), range(low, high)
        return [here.load(0, at, 0, lanes=lanes, mask=kl.within(first + at, end)) for at in places]

    def store(array: kl.Out, row: kl.Value, first: kl.Value, values: Values, all_: bool) -> None:
        for at, value in enumerate(values):
            exists = all_ or first + at < tokens
            array.at(row, first, span.start).store(0, at, 0, value.to(array.dtype), mask=exists)

    def prefetch(row: kl.Value, first: kl.Value, start: kl.Value, end: kl.Value) -> None:
        """Each thread asks for one cache line of the warp's part of a tile."""
        lines = ceil_div(WARP * lanes * x.dtype.itemsize, _LINE_BYTES)
        at, line = kl.divmod(lane % (tile * lines), lines)
        channel = slab * WARP * lanes + line * (WARP * lanes // lines)
        with kl.when((first >= start) & (first + at < end) & (channel < channels)):
            for array in (x, y) if dx else (x,):
                array.prefetch(row, first + at, channel)

    def forward(row: kl.Value, start: kl.Value, end: kl.Value) -> None:
        def compute(reaches: Values | None) -> None:
            store(y, row, first, filters.outputs(inputs, reaches), reaches is None)

        carried = _Carried(load(x, row, start, 1 - taps, tile, end))
        for first in kl.loop(start, end, tile):
            inputs = carried.get()
            masks = reach.of_tile(row, first, tile, taps)
            following = load(x, row, first, tile, 2 * tile, end)
            prefetch(row, first + ahead * tile, start, end)
            masked_if_needed(*masks, compute)
            carried.set([*inputs[tile:], *following])

    def backward(row: kl.Value, start: kl.Value, end: kl.Value) -> None:
        def compute(reaches: Values | None) -> None:
            earlier, own = filters.gradients(inputs, dys, reaches, read(owed), sums)
            assign(owed, earlier)
            store(dx, row, first, own, reaches is None)

        last = start + (end - start - 1) // tile * tile
        carried = _Carried(load(x, row, last, 1 - taps, tile, end))
        carried_dys = _Carried(load(y, row, last, 0, tile, end))
        owed = variables(taps - 1, arithmetic, lanes)
        if taps > 1:
            inputs, dys = (
                load(a, row, end, n, taps - 1, tokens) for a, n in ((x, 1 - taps), (y, 0))
            )
            reaches = [reach.at(row, end + at, taps) for at in range(taps - 1)]
            assign(owed, filters.gradients(inputs, dys, reaches, [], [])[0])
        for done in kl.loop(0, end - start, tile):
            first, inputs, dys = last - done, carried.get(), carried_dys.get()
            masks, stop = reach.of_tile(row, first, tile, taps), kl.where(first > start, end, 0)
            earlier_inputs = load(x, row, first, 1 - taps - tile, 1 - taps, stop)
            earlier_dys = load(y, row, first, -tile, 0, stop)
            prefetch(row, first - ahead * tile, start, end)
            masked_if_needed(*masks, compute)
            carried.set([*earlier_inputs, *inputs[: taps - 1]])
            carried_dys.set(earlier_dys)

    with kl.when(span.start < channels):
        filters = Filter.load(arrays, span, arithmetic)
        for piece in pieces.of_group(band * warps + warp, tokens):
            (backward if dx else forward)(*piece)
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
    arrays: Arrays,
    reach: Reach,
    pieces: Pieces,
    *,
    arithmetic: Arithmetic,
    width: int,
    team: int,
    runs: int,
    ahead: int,
    resident: int,
) -> None:
    """A team of a warp's threads walks one channel through a group of pieces. Arrays are (N, C, T).

    Each thread takes eight consecutive tokens of a run, in accesses of `width`, and the loads of
    `runs` runs are in flight together, while those `ahead` turns on are prefetched. Going backward,
    what a thread owes to earlier tokens is passed to its neighbour, or from the first thread to the
    last one of the run before. A warp's teams take the same tokens of consecutive channels, so the
    smaller they are, the fewer of its turns meet the end of a sequence and need masks.
    """
    x, y, weight, _, dx, partials, *_ = arrays
    (_, channels, tokens), taps, own = x.shape, weight.shape[0], TOKENS_PER_THREAD
    warp, in_warp = kl.divmod(kl.task_id() * kl.thread_count() + kl.thread_id(), WARP)
    if resident:
        keep_resident(resident)
    lane, stride, teams = in_warp % team, team * own, WARP // team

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
            line.store(first + at, part, mask=(first + at < tokens) & exists)

    def masks_of(row: kl.Value, firsts: Values) -> list[Masks]:
        masks = [reach.of_tile(row, first, own, taps) for first in firsts]
        if reach.table is None:
            return masks
        # A warp that diverged would run both forms.
        votes = [is_whole.to(kl.i32) << run for run, (is_whole, _) in enumerate(masks)]
        agreed = kl.warp_reduce(sum(votes[1:], votes[0]), operator.and_, team)
        return [(agreed & 1 << run != 0, reaches) for run, (_, reaches) in enumerate(masks)]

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
            passed = kl.exchange(debt, in_warp - lane + (lane + 1) % team)
            dxs[at + own - len(owed)] += kl.where(lane == team - 1, held.get(), passed)
            held.set(passed)
        store(dx[row, channel], first, dxs)

    with kl.when(warp < ceil_div(channels, teams) * pieces.groups):
        slab, group = kl.divmod(warp, pieces.groups)
        wanted = slab * teams + in_warp // team
        # A spare team goes along, to keep its warp whole.
        channel, exists = kl.minimum(wanted, channels - 1), teams == 1 or wanted < channels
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
                with kl.when(done + ahead * runs * stride < end - start):
                    later = base - lane * own + (-ahead if dx else ahead) * runs * stride
                    for array in (line, dy) if dx else (line,):
                        array.prefetch(kl.minimum(later + lane * runs * own, tokens - 1))
                masks = masks_of(row, firsts)
                for first, inputs, dys, mask in zip(firsts, loaded, upstream, masks, strict=True):
                    if dx:
                        backward(row, first, inputs, dys, mask)
                    else:
                        forward(row, first, inputs, mask)
        for tap, total in enumerate(sums if dx else ()):
            whole = kl.warp_reduce(total.get(), operator.add, team)
            partials.store(group, tap, channel, whole, mask=(lane == 0) & exists)

"""y = x @ weight.T for many pixels and few channels: the forward pass, and dx.

A block keeps its columns of the weight in shared memory, and its warps then go their own ways. A
sum may take its terms in any order, and columns may come in any, so both are chosen to give each
thread eight adjacent channels. x then goes from global memory through its stage into `mma`, and the
totals through theirs back to global memory, all in 16-byte vectors and with no barrier:

    thread 4 g + t has rows g and g + 8 of every 16, and channels 8 t to 8 t + 7 of every 32

Backward, the same kernel can sum dw, which saves reading the larger array again. It has both of
that product's factors in registers, and needs only to transpose them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import WARP
from polykern.lang.matrices import transposed
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.dense.gpu.feeds import Feed, Pattern, Place, following
from polykern.ops.dense.gpu.operands import LANES, Staged, Window
from polykern.ops.dense.gpu.weights import summed_down
from polykern.ops.stages.blocks import channel_totals
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.stage import Total
from polykern.ops.stages.totals import Accumulator, Partial, Running, merge

STEP = 4 * LANES
"""The channels that a warp takes at once, of x or of y."""

Words = list[kl.Value]
"""For each of a thread's rows, its eight channels in 16 bits."""


class Tile(NamedTuple):
    """What a kernel is compiled for."""

    dtype: kl.DType
    rows: int
    """For each warp: 16 or 32."""
    steps: int
    """Of STEP channels of x."""
    strips: int
    """Of STEP columns, for each warp."""
    sums_by_image: bool
    sums_weights: bool
    across: int = 1
    """How many of a block's warps stand side by side."""
    ahead: int = 1
    """The steps of x that are on their way: no more than a tile's, or some whole tiles'."""

    @property
    def columns(self) -> int:
        return self.across * self.strips * STEP

    @property
    def tiles_ahead(self) -> int:
        return max(1, self.ahead // self.steps)


class Grid(NamedTuple):
    """Warps take runs of tiles in turn. A run lies in one image, and may have sums of its own."""

    pixels: Any
    run: Any
    runs_per_image: Any
    runs: Any
    row_blocks: Any
    column_blocks: Any


@kl.kernel
def dense_product_simt(
    x: Staged,
    weight: kl.In,
    bias: kl.In | None,
    after: Staged,
    stored: Sequence[kl.Out],
    partials: Sequence[kl.Out],
    weight_sums: kl.Out | None,
    depth: kl.Value,
    grid: Grid,
    *,
    tile: Tile,
    totals: tuple[Total, ...],
) -> None:
    """With `weight_sums`, of (blocks, depth, features), the last result of `after` is the factor
    that x is multiplied by for them."""
    keep_resident(1)
    fetch_whole_lines()
    features, down = weight.shape[0], kl.thread_count() // WARP // tile.across
    share, column_block = kl.divmod(kl.task_id(), grid.column_blocks)
    warp_row, warp_column, g, t = kl.unravel(kl.thread_id(), down, tile.across, 8, 4)
    left, rows, width = column_block * tile.columns, range(0, tile.rows, 8), tile.across * STEP
    offsets, own = range(0, tile.columns, width), warp_column * STEP + t * LANES
    start, stride = warp_row * grid.row_blocks + share, grid.row_blocks * down
    run = grid.run if tile.sums_by_image else 1

    def locate(count: kl.Index) -> Place:
        """In the tile that this warp takes after so many."""
        turn, within = kl.divmod(count, run)
        image, number = 0 * turn, start + turn * stride
        end = kl.where(number < grid.runs, grid.pixels, 0)
        if grid.runs_per_image is not None:
            image, number = kl.divmod(number, grid.runs_per_image)
        return Place(image, (number * run + within) * tile.rows + g, end)

    x_feed = Feed(x, Pattern([0], rows, LANES), depth, tile.ahead, shared=tile.across > 1)
    y_feed = Feed(after, Pattern(offsets, rows, LANES), features, tile.tiles_ahead)
    for count in kl.loop(tile.tiles_ahead) if after.streams else ():
        y_feed.fetch(count, locate(count), left + own)
    for slot in kl.loop(tile.ahead):
        count, first_step = kl.divmod(slot, tile.steps)
        x_feed.fetch(slot, locate(count), first_step * STEP + t * LANES)
        kl.commit_copies()
    fragments = _weight_fragments(weight, left, depth, tile, x.program.window)
    x_constants = x.tabulate(0, tile.steps * STEP, depth)
    y_constants = after.tabulate(left, tile.columns, features)
    kl.barrier()

    sums, products = _Sums(totals, tile.strips), _WeightSums(tile) if tile.sums_weights else None
    x_slot, y_slot = kl.var(0), kl.var(0)
    for count in kl.loop(kl.divmod(grid.runs + stride - 1 - start, stride)[0] * run):
        here, later = locate(count), locate(count + tile.tiles_ahead)
        inside = [row < here.end - here.pixel for row in rows]
        kl.wait_for_copies(tile.ahead - 1)
        operands = y_feed.take(slot_y := following(y_slot, tile.tiles_ahead))
        y_feed.fetch(slot_y, later, left + own)

        def finished(strip: int, ys: Sequence[kl.Value]) -> list[list[kl.Value]]:
            """The results of `after`, for each row."""
            span = kl.Span(left + own + offsets[strip], LANES)
            constants = y_constants(own + offsets[strip])
            known = after.prepared(constants, here.image, span, span.start < features)  # noqa: B023
            pairs = zip(operands[strip], ys, strict=True)  # noqa: B023
            return [after.program.body.evaluate(known | loaded | {0: y}) for loaded, y in pairs]

        def factor(results: list[list[kl.Value]]) -> Words:
            words = (kl.splat(each[-1], LANES).to(tile.dtype).bitcast(kl.u32) for each in results)
            return [kl.where(*pair, 0) for pair in zip(inside, words, strict=True)]  # noqa: B023

        # Of the two factors for dw, the thinner waits in registers for the other.
        if products and tile.steps > 1 and tile.across == 1:
            for strip in range(tile.strips):
                products.take_strip(strip, factor(finished(strip, [kl.zeros(kl.f32)] * len(rows))))
        zeros = kl.zeros(kl.f32, 4)
        ys = [[[kl.var(zeros) for _ in range(4)] for _ in rows[::2]] for _ in offsets]
        is_unrolled = products or tile.steps == 1
        for step in range(tile.steps) if is_unrolled else kl.loop(tile.steps):
            kl.wait_for_copies(tile.ahead - 1)
            (loaded,) = x_feed.take(slot_x := following(x_slot, tile.ahead))
            place, next_step = _onward(here, later, step, tile)
            x_feed.fetch(slot_x, place, next_step * STEP + t * LANES)
            kl.commit_copies()
            span = kl.Span(step * STEP + t * LANES, LANES)
            exists = span.start < depth
            known = x.prepared(x_constants(span.start), here.image, span, exists)
            masks = [exists & each if products else exists for each in inside]
            words = [
                x.words(known, each, tile.dtype, LANES, mask)
                for each, mask in zip(loaded, masks, strict=True)
            ]
            for strip, of_strip in enumerate(ys):
                _multiply(words, fragments[step, strip * tile.across + warp_column], of_strip)
            if products and isinstance(step, int):
                products.take_step(step, words)

        for strip, of_strip in enumerate(ys):
            span = kl.Span(left + own + offsets[strip], LANES)
            exists = span.start < features
            pairs = slice(0, 2), slice(2, 4)
            y = [kl.concat([x.get()[pair] for x in block]) for block in of_strip for pair in pairs]
            if bias is not None:
                added = bias.load(span, mask=exists).to(tile.dtype).to(kl.f32)
                y = [each + added for each in y]
            results, accumulator = finished(strip, y), sums.accumulator()
            for row, is_inside, found in zip(rows, inside, results, strict=True):
                with kl.when(is_inside & exists):
                    for output, result in zip(stored, found, strict=False):
                        first = output.at(here.image, here.pixel, span.start)
                        first.store(0, row, kl.Span(0, LANES), result.to(output.dtype))
                    accumulator.add(found[len(stored) :][: len(totals)], may_be_first=row == 0)
            sums.end_tile(strip, accumulator)
            if products and strip not in products.strips:
                products.take_strip(strip, factor(results))
        if products:
            products.end_tile()

        if tile.sums_by_image:
            with kl.when(kl.divmod(count + 1, run)[1] == 0):
                chunk = kl.divmod(here.pixel, run * tile.rows)[0]
                for strip, offset in enumerate(offsets):
                    partial, column = sums.take(strip), left + own + offset + g
                    with kl.when(column < features):
                        store_partial(partials, chunk, here.image * features + column, partial)

    kl.wait_for_copies()
    for strip, offset in enumerate(offsets if totals and not tile.sums_by_image else ()):
        for at, merged in channel_totals(totals, sums.take(strip), warp_row, down, own + g, width):
            with kl.when(left + offset + at < features):
                store_partial(partials, share, left + offset + at, merged)
    if products and weight_sums is not None:
        places, values = zip(*products.vectors(), strict=True)
        for number, value in summed_down(values, warp_row, warp_column, tile.across):
            channel, strip = places[number]
            channel, column = channel + g // 2 * LANES + g % 2, left + own + offsets[strip]
            exists = (channel < depth) & (column < features)
            weight_sums.store(share, channel, column, value, mask=exists)


def _onward(here: Place, later: Place, step: kl.Index, tile: Tile) -> tuple[Place, kl.Index]:
    """The tile and the step to fetch in place of this one."""
    if tile.ahead >= tile.steps:
        return later, step
    step = step + tile.ahead
    place = Place(*(kl.where(step < tile.steps, *pair) for pair in zip(here, later, strict=True)))
    return place, kl.where(step < tile.steps, step, step - tile.steps)


class _Sums:
    """The totals of a warp's columns. With one strip a thread has room for all its eight."""

    def __init__(self, totals: Sequence[Total], strips: int) -> None:
        self._totals = totals
        self._kept = Accumulator(totals, LANES) if strips == 1 else None
        self._running = [Running(totals) for _ in range(strips)]

    def accumulator(self) -> Accumulator:
        return self._kept or Accumulator(self._totals, LANES)

    def end_tile(self, strip: int, accumulator: Accumulator) -> None:
        if self._kept:
            accumulator.recentre()
        else:
            self._running[strip].merge(_over_rows(self._totals, accumulator.get()))

    def take(self, strip: int) -> Partial:
        """Thread 4 g + t gets column 8 t + g, and the totals start again."""
        source = self._kept or self._running[strip]
        partial = source.get()
        source.clear()
        return _over_rows(self._totals, partial) if self._kept else partial


class _WeightSums:
    """Sums over pixels, of each step's channels times each strip's.

    Transposing word w of eight rows gives thread 4 g + t two pixels of channel 8 (g // 2) + 2 w +
    g % 2. So an `mma` takes two words of a step, and one of a strip.
    """

    def __init__(self, tile: Tile) -> None:
        self._dtype, zeros = tile.dtype, kl.zeros(kl.f32, 4)
        self.steps: dict[int, list[Words]] = {}
        self.strips: dict[int, list[Words]] = {}
        self._sums = {
            (step, strip, word): [kl.var(zeros) for _ in range(4)]
            for step in range(tile.steps)
            for strip in range(tile.strips)
            for word in (0, 2)
        }

    def take_step(self, step: int, words: Words) -> None:
        self.steps[step] = [[transposed(row[word]) for row in words] for word in range(4)]
        for strip in self.strips:
            self._add(step, strip)

    def take_strip(self, strip: int, words: Words) -> None:
        self.strips[strip] = [[transposed(row[word]) for row in words] for word in range(4)]
        for step in self.steps:
            self._add(step, strip)

    def end_tile(self) -> None:
        self.steps, self.strips = {}, {}

    def _add(self, step: int, strip: int) -> None:
        for word in (0, 2):
            upper, lower = self.steps[step][word : word + 2]
            for row in range(0, len(upper), 2):
                left = kl.vector([upper[row], lower[row], upper[row + 1], lower[row + 1]])
                for column, total in zip(
                    self.strips[strip], self._sums[step, strip, word], strict=True
                ):
                    right = kl.vector(column[row : row + 2]).bitcast(self._dtype)
                    total.set(kl.mma(left.bitcast(self._dtype), right, total.get()))

    def vectors(self) -> list[tuple[tuple[int, int], kl.Value]]:
        """Each is eight columns of a strip, for a channel that is counted from thread 0's."""
        return [
            ((step * STEP + 2 * word + e, strip), kl.concat([x.get()[e : e + 2] for x in sums]))
            for (step, strip, word), sums in self._sums.items()
            for e in (0, 2)
        ]


def _weight_fragments(
    weight: kl.In, left: kl.Value, depth: kl.Value, tile: Tile, window: Window | None
) -> kl.Array:
    """A block's columns of the weight, rounded, as (step, strip, 8 columns, thread, lane).

    Column 2 t + e of the j-th `mma` of a strip is the strip's column 8 t + 2 j + e.
    """
    shape = tile.steps, tile.columns // STEP, 4, WARP
    fragments = kl.local(tile.dtype, *shape, LANES, aligned=LANES)
    threads, unroll = kl.thread_count(), 1 if window or tile.steps == 1 else 4
    count = (depth + (STEP - 1)) // STEP * tile.columns * 4
    for first in kl.loop(kl.thread_id(), count, threads * unroll):
        loaded = []
        for item in (first + threads * each for each in range(unroll)):
            step, strip, t, n = kl.unravel(item, None, shape[1], 4, STEP)
            if isinstance(weight.strides[-1], int):  # neighbours read along the depth instead
                step, strip, n, t = kl.unravel(item, None, shape[1], STEP, 4)
            column, start = left + strip * STEP + n, step * STEP + t * LANES
            exists = column < weight.shape[0]
            if window:
                places = [(window.place(start + at), start + at < depth) for at in range(LANES)]
                value = kl.vector([weight.load(column, *at, mask=exists & ok) for at, ok in places])
            else:
                value = weight.load(column, start, lanes=LANES, mask=exists & (start < depth))
            loaded.append((item, (step, strip, n % 8 // 2, (n // 8 * 2 + n % 2) * 4 + t), value))
        for item, place, value in loaded:
            fragments.store(*place, 0, value.to(tile.dtype), mask=item < count)
    return fragments


def _multiply(
    words: Sequence[kl.Value], fragments: kl.Array, sums: Sequence[Sequence[kl.Variable]]
) -> None:
    """Add the products of one step's rows and one strip's columns."""
    for part in range(4):
        right = fragments.load(part, kl.thread_id() % WARP, 0, lanes=LANES).bitcast(kl.u32)
        for upper, lower, own in zip(words[::2], words[1::2], sums, strict=True):
            for half in (slice(0, 2), slice(2, 4)):
                left = kl.interleave([upper[half], lower[half]]).bitcast(fragments.dtype)
                own[part].set(kl.mma(left, right[half].bitcast(left.dtype), own[part].get()))


def _over_rows(totals: Sequence[Total], partial: Partial) -> Partial:
    """Merge the eight threads that share columns, so that thread 4 g + t has column 8 t + g."""
    lane = kl.thread_id() % WARP
    for half in (4, 2, 1):
        is_upper = lane & 4 * half != 0
        halves = [(x[:half], x[half:]) if x.lanes > 1 else (x, x) for x in partial]
        sent = [kl.exchange(kl.where(is_upper, *each), lane ^ 4 * half) for each in halves]
        partial = merge(totals, [kl.where(is_upper, *each[::-1]) for each in halves], sent)
    return partial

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
from typing import NamedTuple

from polykern import lang as kl
from polykern.core.targets import WARP
from polykern.lang.matrices import transposed
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.dense.gpu.feeds import Feed, Pattern, following, onward
from polykern.ops.dense.gpu.operands import LANES, Staged, Window
from polykern.ops.dense.gpu.results import STEP, Grid, Results, Walk, left_column, own_column
from polykern.ops.dense.gpu.weights import summed_down
from polykern.ops.stages.stage import Total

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
    walk = Walk(grid, tile.rows, tile.sums_by_image, tile.across)
    features, left, own = weight.shape[0], left_column(walk, tile.strips), own_column(walk)
    rows, offsets = range(0, tile.rows, 8), range(0, tile.columns, tile.across * STEP)
    x_feed = Feed(x, Pattern([0], rows, LANES), depth, tile.ahead, shared=tile.across > 1)
    y_feed = Feed(after, Pattern(offsets, rows, LANES), features, tile.tiles_ahead)
    for count in kl.loop(tile.tiles_ahead) if after.streams else ():
        y_feed.fetch(count, walk.locate(count), left + own)
    for slot in kl.loop(tile.ahead):
        count, first_step = kl.divmod(slot, tile.steps)
        x_feed.fetch(slot, walk.locate(count), first_step * STEP + walk.t * LANES)
        kl.commit_copies()
    fragments = _weight_fragments(weight, left, depth, tile, x.program.window)
    x_constants = x.tabulate(0, tile.steps * STEP, depth)
    results = Results(after, stored, partials, totals, walk, tile.strips, features)
    kl.barrier()

    products = _WeightSums(tile) if tile.sums_weights else None
    x_slot, y_slot = kl.var(0), kl.var(0)
    for count in kl.loop(walk.count):
        here, later = walk.locate(count), walk.locate(count + tile.tiles_ahead)
        inside = walk.inside(here)
        kl.wait_for_copies(tile.ahead - 1)
        operands = y_feed.take(slot_y := following(y_slot, tile.tiles_ahead))
        y_feed.fetch(slot_y, later, left + own)

        def factor(found: list[list[kl.Value]]) -> Words:
            words = (kl.splat(each[-1], LANES).to(tile.dtype).bitcast(kl.u32) for each in found)
            return [kl.where(*pair, 0) for pair in zip(inside, words, strict=True)]  # noqa: B023

        # Of the two factors for dw, the thinner waits in registers for the other.
        if products and tile.steps > 1 and tile.across == 1:
            for strip, loaded_y in enumerate(operands):
                y = [kl.zeros(kl.f32)] * len(rows)
                products.take_strip(strip, factor(results.evaluate(here, strip, y, loaded_y)))
        zeros = kl.zeros(kl.f32, 4)
        ys = [[[kl.var(zeros) for _ in range(4)] for _ in rows[::2]] for _ in offsets]
        is_unrolled = products or tile.steps == 1
        for step in range(tile.steps) if is_unrolled else kl.loop(tile.steps):
            kl.wait_for_copies(tile.ahead - 1)
            (loaded,) = x_feed.take(slot_x := following(x_slot, tile.ahead))
            place, next_step = onward(here, later, step, tile.steps, tile.ahead)
            x_feed.fetch(slot_x, place, next_step * STEP + walk.t * LANES)
            kl.commit_copies()
            span = kl.Span(step * STEP + walk.t * LANES, LANES)
            exists = span.start < depth
            known = x.prepared(x_constants(span.start), here.image, span, exists)
            masks = [exists & each if products else exists for each in inside]
            words = [
                x.words(known, each, tile.dtype, LANES, mask)
                for each, mask in zip(loaded, masks, strict=True)
            ]
            for strip, of_strip in enumerate(ys):
                _multiply(words, fragments[step, strip * tile.across + walk.warp_column], of_strip)
            if products and isinstance(step, int):
                products.take_step(step, words)

        for strip, of_strip in enumerate(ys):
            span, pairs = results.span(strip), (slice(0, 2), slice(2, 4))
            y = [kl.concat([x.get()[pair] for x in block]) for block in of_strip for pair in pairs]
            if bias is not None:
                added = bias.load(span, mask=span.start < features).to(tile.dtype).to(kl.f32)
                y = [each + added for each in y]
            found = results.evaluate(here, strip, y, operands[strip])
            results.store(here, strip, found)
            if products and strip not in products.strips:
                products.take_strip(strip, factor(found))
        if products:
            products.end_tile()
        results.end_tile(here, count)

    kl.wait_for_copies()
    results.end()
    if products and weight_sums is not None:
        places, values = zip(*products.vectors(), strict=True)
        for number, value in summed_down(values, walk.warp_row, walk.warp_column, tile.across):
            channel, strip = places[number]
            channel, column = channel + walk.g // 2 * LANES + walk.g % 2, results.span(strip).start
            exists = (channel < depth) & (column < features)
            weight_sums.store(walk.share, channel, column, value, mask=exists)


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

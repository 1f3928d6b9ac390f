"""y = x @ weight.T for many pixels and few channels: the forward pass, and dx.

A block keeps its columns of the weight in shared memory, and its warps then go their own ways. A
sum may take its terms in any order, and columns may come in any, so both are chosen to give each
thread eight adjacent channels. x then goes from global memory through its stage into `mma`, and the
totals through theirs back to global memory, all in 16-byte vectors and with no barrier:

    thread 4 g + t has rows g and g + 8 of every 16, and channels 8 t to 8 t + 7 of every 32
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import WARP
from polykern.lang.scheduling import Lookahead, fetch_whole_lines, keep_resident
from polykern.ops.dense.gpu.operands import LANES, Known, Staged, Window
from polykern.ops.stages.blocks import channel_totals
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.stage import Total
from polykern.ops.stages.totals import Accumulator, Partial, Running, merge

STEP = 4 * LANES
"""The channels that a warp takes at once, of x or of y."""


class Tile(NamedTuple):
    """What a kernel is compiled for."""

    dtype: kl.DType
    rows: int
    """For each warp: 16 or 32."""
    strips: int
    """Of STEP columns, for each warp."""
    across: int
    """How many of a block's warps stand side by side."""
    steps: int
    """The most that x's channels may take."""
    sums_by_image: bool
    prefetch: int

    @property
    def columns(self) -> int:
        return self.across * self.strips * STEP


class Grid(NamedTuple):
    """Warps take runs of tiles in turn. A run lies in one image, and may have sums of its own."""

    pixels: Any
    run: Any
    runs_per_image: Any
    runs: Any
    row_blocks: Any
    column_blocks: Any


class _Rows(NamedTuple):
    """A warp's tile. `end` is the image's number of pixels, or 0 past the last tile."""

    image: kl.Value
    top: kl.Value
    end: kl.Value


@kl.kernel
def dense_product_simt(
    x: Staged,
    weight: kl.In,
    bias: kl.In | None,
    after: Staged,
    stored: Sequence[kl.Out],
    partials: Sequence[kl.Out],
    depth: kl.Value,
    grid: Grid,
    *,
    tile: Tile,
    totals: tuple[Total, ...],
) -> None:
    keep_resident(1)
    if tile.prefetch & 2:
        fetch_whole_lines()
    features, down = weight.shape[0], kl.thread_count() // WARP // tile.across
    share, column_block = kl.divmod(kl.task_id(), grid.column_blocks)
    warp_row, warp_column, g, t = kl.unravel(kl.thread_id(), down, tile.across, 8, 4)
    left, rows = column_block * tile.columns, range(0, tile.rows, 8)
    strips = [strip * tile.across + warp_column for strip in range(tile.strips)]
    spans = [kl.Span(left + strip * STEP + t * LANES, LANES) for strip in strips]
    start, stride = warp_row * grid.row_blocks + share, grid.row_blocks * down
    run = grid.run if tile.sums_by_image else 1
    steps = (depth + (STEP - 1)) // STEP if tile.steps > 1 else 1

    def locate(count: kl.Index) -> _Rows:
        """The tile that this warp takes after so many."""
        turn, within = kl.divmod(count, run)
        image, own = kl.divmod(start + turn * stride, grid.runs_per_image)
        end = kl.where(start + turn * stride < grid.runs, grid.pixels, 0)
        return _Rows(image, (own * run + within) * tile.rows, end)

    def load(staged: Staged, at: _Rows, channel: kl.Index, end: kl.Value) -> list[Known]:
        span, pixels = kl.Span(channel, LANES), [at.top + g + row for row in rows]
        return [staged.load(at.image, p, span, (p < at.end) & (channel < end)) for p in pixels]

    def prefetch(staged: Staged, at: _Rows, channel: kl.Index, end: kl.Value) -> None:
        pixel = at.top + (4 * g + t) % tile.rows
        with kl.when((pixel < at.end) & (channel < end)):
            staged.prefetch(at.image, pixel, channel)

    coming_x = Lookahead(load(x, locate(0), t * LANES, depth))
    coming_y = Lookahead(load(after, locate(0), spans[0].start, features))
    fragments = _weight_fragments(weight, left, depth, tile, x.program.window)
    x_constants = x.tabulate(0, tile.steps * STEP, depth)
    y_constants = after.tabulate(left, tile.columns, features)
    kl.barrier()

    # With one strip a thread has room for the totals of all its eight columns.
    kept, running = Accumulator(totals, LANES), [Running(totals) for _ in strips]

    def take_totals(strip: int) -> Partial:
        source = kept if tile.strips == 1 else running[strip]
        partial = source.get()
        source.clear()
        return _over_rows(totals, partial) if tile.strips == 1 else partial

    upcoming = Lookahead([*locate(0)])
    for count in kl.loop(kl.divmod(grid.runs + stride - 1 - start, stride)[0] * run):
        later = locate(count + 1)
        here = _Rows(*upcoming.swap([*later]))
        image, pixels = here.image, [here.top + g + row for row in rows]
        early = coming_y.swap(load(after, later, spans[0].start, features))
        furthest = locate(count + 2) if tile.steps <= 2 else later
        for strip in strips if tile.prefetch & 1 else ():
            prefetch(after, furthest, left + strip * STEP, features)
        zeros = kl.zeros(kl.f32, 4)
        sums = [[[kl.var(zeros) for _ in range(4)] for _ in rows[::2]] for _ in strips]
        for step in kl.loop(steps) if tile.steps > 1 else [0]:
            span, following = kl.Span(step * STEP + t * LANES, LANES), step + 1
            place, channel = _onward(here, later, following, steps)
            loaded = coming_x.swap(load(x, place, channel + t * LANES, depth))
            if tile.prefetch & 1 and tile.steps <= 2:
                prefetch(x, furthest, step * STEP, depth)
            elif tile.prefetch & 1:
                prefetch(x, *_onward(here, later, step + kl.minimum(steps, 4), steps), depth)
            exists = span.start < depth
            known = x.prepared(x_constants(span.start), image, span, exists)
            words = [x.words(known, each, tile.dtype, LANES, exists) for each in loaded]
            for strip, of_strip in zip(strips, sums, strict=True):
                _multiply(words, fragments[step, strip], of_strip)

        for strip, span, of_strip, total in zip(strips, spans, sums, running, strict=True):
            exists = span.start < features
            known = after.prepared(y_constants(span.start - left), image, span, exists)
            loaded = early if strip is strips[0] else load(after, here, span.start, features)
            fresh = kept if tile.strips == 1 else Accumulator(totals, LANES)
            for row, (pixel, operands) in enumerate(zip(pixels, loaded, strict=True)):
                pair = slice(row % 2 * 2, row % 2 * 2 + 2)
                y = kl.concat([each.get()[pair] for each in of_strip[row // 2]])
                if bias is not None:
                    y += bias.load(span, mask=exists).to(tile.dtype).to(kl.f32)
                with kl.when((pixel < here.end) & exists):
                    results = after.program.body.evaluate(known | operands | {0: y})
                    for output, result in zip(stored, results, strict=False):
                        output.store(image, pixel, span, result.to(output.dtype))
                    fresh.add(results[len(stored) :], may_be_first=row == 0)
            if tile.strips == 1:
                kept.recentre()
            else:
                total.merge(_over_rows(totals, fresh.get()))

        with kl.when(tile.sums_by_image and kl.divmod(count + 1, run)[1] == 0):
            for number, span in enumerate(spans if tile.sums_by_image else ()):
                partial, chunk = take_totals(number), kl.divmod(here.top, run * tile.rows)[0]
                with kl.when(span.start < features):
                    store_partial(partials, chunk, image * features + span.start + g, partial)

    for number in range(tile.strips if totals and not tile.sums_by_image else 0):
        partial = take_totals(number)
        own, width = warp_column * STEP + t * LANES + g, tile.across * STEP
        for at, merged in channel_totals(totals, partial, warp_row, down, own, width):
            column = left + number * width + at
            with kl.when(column < features):
                store_partial(partials, share, column, merged)


def _onward(here: _Rows, later: _Rows, step: Any, steps: Any) -> tuple[_Rows, kl.Index]:
    """The tile and the first channel of a step that may be past this tile's last."""
    if isinstance(steps, int):
        return later, 0
    rows = _Rows(*(kl.where(step < steps, *pair) for pair in zip(here, later, strict=True)))
    return rows, kl.where(step < steps, step, step - steps) * STEP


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

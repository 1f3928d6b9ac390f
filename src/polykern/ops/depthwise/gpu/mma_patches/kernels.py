"""Filters up to 7x7 over adjacent channels, on tensor cores.

A patch is 2x2 pixels of a pair of channels, which makes one row of an 8x8 block. Seen in patches, a
7x7 filter is 4x4 blocks, and a step of a strip is the sixteen rows of one product. A thread reads
several channels of a pixel at once, so a warp works on four pairs in turn.

The blocks' zeros would turn an infinity into NaNs outside its window, so a thread that finds a
result that is not finite sums it again, plainly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from polykern import lang as kl
from polykern.core.integers import round_up
from polykern.core.targets import WARP
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.depthwise.gpu.mma_patches.mosaic import PIECE, STRIP, Band, Layout, Mosaic, Ring
from polykern.ops.depthwise.gpu.sums import store_warp_sums
from polykern.ops.depthwise.gpu.tiling import Filters, inner_product
from polykern.ops.stages.fusion import KernelStage, Reader, Writer, rounded

_PAIRS = PIECE // 2
_PIXELS = 4
_HALF_WARP = WARP // 2
# An element is a pixel of a patch and a channel of a pair. A block joins two patches' elements.
_RESULTS, _BLOCK = kl.Fragment(STRIP // 2, 2 * _PIXELS), kl.Fragment(2 * _PIXELS, 2 * _PIXELS)
RESIDENT_WARPS = 8
"""Of an SM. More would spill, and with more fetches in flight memory is slower."""


class PatchTile(NamedTuple):
    rounding: kl.DType
    height: int
    width: int
    """Of the filter."""
    warps: int
    ahead: int
    """How many steps are being fetched while one is computed."""

    @property
    def lag(self) -> int:
        """How many further steps of the source a result depends on."""
        return self.height // 2

    @property
    def patches(self) -> int:
        """How many patches it depends on in each."""
        return self.width // 2 + 1

    @property
    def products(self) -> list[range]:
        """The one or two of those in each product. Neighbours would put a register in it twice."""
        count = (self.patches + 1) // 2
        return [range(first, self.patches, count) for first in range(count)]

    @property
    def resident(self) -> int:
        """The blocks of an SM."""
        return RESIDENT_WARPS // self.warps

    @property
    def channels(self) -> int:
        return self.warps * PIECE

    def layouts(self, for_weights: bool) -> tuple[Layout, Layout]:
        """Of the source, and of the destination or dy."""
        source = Layout(self.warps, self.ahead + 1, 8 if for_weights else 4, 2 * (self.patches - 1))
        return source, source._replace(depth=source.depth if for_weights else 2, margin=0)

    @property
    def terms(self) -> tuple[int, int, int]:
        """A tap's gradient has a term for each pixel of a patch, in two 16-bit elements."""
        return self.height * self.width + 1, _PIXELS, 2 * (self.channels + PIECE)

    def tap(
        self, age: int, patch: int, source: kl.Value, result: kl.Value
    ) -> tuple[kl.Value, kl.Value, kl.Value]:
        """The row and column of the tap that joins two patches' pixels, and whether one does."""
        row = (source >> 1) - (result >> 1) + 2 * age
        column = (source & 1) - (result & 1) + 2 * patch
        return row, column, kl.within(row, self.height) & kl.within(column, self.width)


def _shared_memory(tile: PatchTile, for_weights: bool) -> kl.Array:
    """The terms take the place of the steps. The rest only keeps further blocks out."""
    steps = sum(layout.size for layout in tile.layouts(for_weights))
    claim = kl.target().most_local_bytes // (tile.resident + 1) // tile.rounding.itemsize
    size = max(steps, math.prod(tile.terms) * for_weights, round_up(claim, PIECE))
    return kl.local(tile.rounding, size, aligned=PIECE)


def _start(tile: PatchTile, fetch: Callable[[kl.Value], None]) -> kl.CopyPipeline:
    keep_resident(tile.resident)
    fetch_whole_lines()
    return kl.CopyPipeline(fetch, tile.ahead)


def _joined(words: Sequence[kl.Value], rounding: kl.DType) -> kl.Value:
    return kl.vector(words).bitcast(rounding)


def _hidden_zero(band: Band, number: int) -> kl.Value:
    """The top bits of a short band's length, which the assembler cannot know to be zeros.

    It would repeat a plain copy of an operand for each product, but does an or with this once.
    """
    return (band.steps >> (31 - number)).to(kl.u32)


def _blocks(
    filters: Filters, channel: kl.Value, tile: PatchTile
) -> dict[tuple[int, int], kl.Value]:
    """By age and patch, a thread's word of the filter's block for each pair of a warp's channels.

    A word is for both channels of a source pixel, and a result depends on one of them.
    """
    (result, member), (source, _) = (kl.divmod(at, 2) for at in _BLOCK.place())
    channel = kl.minimum(channel, filters.weight.shape[0] - PIECE) + member
    own, blocks = filters.weight.at(channel, *tile.tap(0, 0, source, result)[:2]), {}
    for age, patch in itertools.product(range(tile.lag + 1), range(tile.patches)):
        exists = tile.tap(age, patch, source, result)[2]
        taps = [own.load(2 * pair, 2 * age, 2 * patch, mask=exists) for pair in range(_PAIRS)]
        words = kl.vector([tap.to(tile.rounding).bitcast(kl.u16).to(kl.u32) for tap in taps])
        blocks[age, patch] = words << (16 * member).to(kl.u32)
    return blocks


@kl.kernel
def mma_patches_convolve(
    source: kl.In,
    filters: Filters,
    dest: kl.Out,
    mosaic: Mosaic,
    before: KernelStage,
    after: KernelStage,
    *,
    tile: PatchTile,
) -> None:
    """The forward pass, or with the filter flipped the input gradient.

    A thread has one pixel in each of two neighbouring patches.
    """
    band, rounding, lag = Band(mosaic, tile.warps), tile.rounding, tile.lag
    shared, layouts = _shared_memory(tile, False), tile.layouts(False)
    inputs = Ring(source, band, layouts[0], shared)
    outputs = Ring(dest, band, layouts[1], shared.at(layouts[0].size), early=lag + 1)

    def fetch(step: kl.Value) -> None:
        inputs.fetch(step < band.steps + lag)

    pipeline = _start(tile, fetch)
    warp, (run, element) = kl.divmod(kl.thread_id(), WARP)[0], _RESULTS.place()
    row, column, _ = kl.unravel(element, 2, 2, 2)
    column, channel = 4 * run + column, band.channel + warp * PIECE
    biases = [filters.start(channel + member, rounding) for member in range(PIECE)]
    starts = [kl.vector(biases[2 * pair : 2 * pair + 2] * 2) for pair in range(_PAIRS)]
    blocks, writer = _blocks(filters, channel, tile), Writer(after, channel, PIECE)

    # unfinished[pair][age] belongs to the step that began `age` steps ago.
    unfinished = [[kl.var(start) for _ in range(lag)] for start in starts]
    first_spoilt, last_spoilt = kl.var(band.steps + lag), kl.var(kl.zeros(band.steps.dtype))
    for step in pipeline.steps(band.steps + tile.lag, inputs.rewriter(before)):
        pieces = inputs.pieces(row, column, warp, tile.patches + 1)
        pixels = [piece.load(0, lanes=PIECE).bitcast(kl.u32) for piece in pieces]
        outputs.deliver(step > lag)
        finished = []
        for pair, variables in enumerate(unfinished):
            sums = [starts[pair], *(variable.get() for variable in variables)]
            for patches in tile.products:
                words = [pixels[n + half][pair] for n in patches for half in (0, 1)]
                left = _joined([word | _hidden_zero(band, patches[0]) for word in words], rounding)
                for age in reversed(range(lag + 1)):
                    right = _joined([blocks[age, n][pair] for n in patches], rounding)
                    sums[age] = kl.mma(left, right, sums[age])
            finished.append(sums.pop())
            for variable, total in zip(variables, sums, strict=True):
                variable.set(total)
        # An infinity in the source spoils both channels of a pair, so one tells.
        with kl.when(~kl.isfinite(kl.sum(kl.concat(finished)[::2]))):
            first_spoilt.set(kl.minimum(first_spoilt.get(), step))
            last_spoilt.set(step)
        for half, piece in enumerate(outputs.pieces(row, column, warp, 2)):
            totals = kl.concat([total[2 * half : 2 * half + 2] for total in finished])
            exists = band.locate(dest, step - lag, row, column + 2 * half)[1]
            counts = exists & (step >= lag) & (step < first_spoilt.get())
            piece.store(0, writer(totals, None, counts).to(rounding))
    outputs.deliver()

    kl.barrier()  # so that these stores come last
    # The sums stopped at the first spoilt step, so they need all the rest again.
    stop = band.steps if writer.sums else last_spoilt.get() - (lag - 1)
    for step in kl.loop(kl.maximum(first_spoilt.get() - lag, 0), stop):
        for patch in kl.loop(kl.where(channel < dest.shape[3], 2, 0)):
            (image, top, left), exists = band.locate(dest, step, row, column + 2 * patch)
            with kl.when(exists):
                redone, corner = (
                    kl.var(kl.zeros(kl.f32, PIECE)),
                    (top - mosaic.top, left - mosaic.left),
                )
                for own in kl.loop(channel, channel + PIECE):
                    planes = filters.weight[own], source.permute(0, 3, 1, 2)[image, own]
                    total = inner_product(*planes, *corner, rounding, Reader(before, own))
                    redone.set(kl.concat([redone.get()[1:], total + filters.start(own, rounding)]))
                dest.store(image, top, left, channel, writer(redone.get()).to(rounding))
    store_warp_sums(after, writer, band.number, channel)


@kl.kernel
def mma_patches_grad_weight(
    x: kl.In,
    dy: kl.In,
    partials: kl.Out,
    mosaic: Mosaic,
    before: KernelStage,
    *,
    tile: PatchTile,
    with_bias: bool,
) -> None:
    """The weight and bias gradients: the products of x's patches and dy's, summed along a strip.

    A thread has one pixel in each of four neighbouring patches, for half of the warp's channels.
    A pair is a channel of each half.
    """
    band, rounding = Band(mosaic, tile.warps), tile.rounding
    shared, layouts = _shared_memory(tile, True), tile.layouts(True)
    inputs = Ring(x, band, layouts[0], shared)
    gradients = Ring(dy, band, layouts[1], shared.at(layouts[0].size))

    def fetch(step: kl.Value) -> None:
        gradients.fetch(step < band.steps)
        inputs.fetch(step < band.steps + tile.lag)

    pipeline = _start(tile, fetch)
    (pixel, half), (run, _) = (kl.divmod(at, 2) for at in _BLOCK.place())
    warp = kl.divmod(kl.thread_id(), WARP)[0]

    def words(ring: Ring, count: int) -> list[list[kl.Value]]:
        """For each pair, the words that hold patches n and n + 2."""
        pieces = ring.pieces(pixel >> 1, 8 * run + (pixel & 1), warp, count + 2)
        found = [piece.load(half * _PAIRS, lanes=_PAIRS) for piece in pieces]
        return [
            [kl.vector([found[n][pair], found[n + 2][pair]]).bitcast(kl.u32) for n in range(count)]
            for pair in range(_PAIRS)
        ]

    zero, places = kl.zeros(kl.f32, 4), list(itertools.product(range(tile.lag + 1), tile.products))
    sums = [{place: kl.var(zero) for place in places} for _ in range(_PAIRS)]
    bias_sums = [kl.var(zero) for _ in range(_PAIRS)]
    earlier = [[kl.var(kl.zeros(kl.u32, 2)) for _ in range(tile.lag)] for _ in range(_PAIRS)]
    for _ in pipeline.steps(band.steps + tile.lag, inputs.rewriter(before)):
        xs, dys = words(inputs, tile.patches + 1), words(gradients, 2)
        for pair in range(_PAIRS):
            recent = [kl.vector(dys[pair]), *(variable.get() for variable in earlier[pair])]
            for patches in tile.products:
                first, last = patches[0], patches[-1]  # a lone patch wastes half of the product
                left = _joined([xs[pair][n] for n in (first, last, first + 1, last + 1)], rounding)
                for age, right in enumerate(recent):
                    total = sums[pair][age, patches]
                    total.set(kl.mma(left, right.bitcast(rounding), total.get()))
            if with_bias:
                total, ones = bias_sums[pair], kl.constant(1, rounding, 8)
                total.set(kl.mma(ones, recent[0].bitcast(rounding), total.get()))
            for variable, value in zip(earlier[pair], recent, strict=False):
                variable.set(value)

    # In a product, `pixel` is x's and `run` is the pixel of dy.
    taps, _, pitch = tile.terms
    terms = shared.restride(tile.terms, (_PIXELS * pitch, pitch, 1), PIECE)

    def put(tap: kl.Index, totals: list[kl.Variable], block: int, exists: kl.Value) -> None:
        both = (total.get()[2 * block : 2 * block + 2] for total in totals)
        own = kl.vector([kl.where(half == 0, pair[0], pair[1]) for pair in both])
        terms.store(tap, run, (2 * warp + half) * PIECE, own.bitcast(rounding), mask=exists)

    for age, patches in places:
        for block, patch in enumerate(patches):
            row, column, exists = tile.tap(age, patch, pixel, run)
            put(row * tile.width + column, [each[age, patches] for each in sums], block, exists)
    put(taps - 1, bias_sums, 0, pixel == 0)
    kl.barrier()
    _add_terms(terms, partials[band.number], band, tile, x, dy, before)


def _add_terms(
    terms: kl.Array,
    sums: kl.Out,
    band: Band,
    tile: PatchTile,
    x: kl.In,
    dy: kl.In,
    before: KernelStage,
) -> None:
    """A thread takes four channels of every sixteenth tap."""
    first_tap, group = kl.divmod(kl.thread_id(), 2 * tile.warps)
    channel, own, count = band.channel + 4 * group, terms.at(0, 0, group * PIECE), sums.shape[0]

    def total_of(tap: kl.Value, member: kl.Index, lanes: int) -> kl.Value:
        exists = tap < terms.shape[0]
        found = (own.load(tap, n, 2 * member, lanes=2 * lanes, mask=exists) for n in range(_PIXELS))
        a, b, c, d = (term.bitcast(kl.f32) for term in found)
        return (a + b) + (c + d)

    with kl.when(channel < sums.shape[1]):
        taps = [first_tap + further for further in range(0, terms.shape[0], _HALF_WARP)]
        totals = [total_of(tap, 0, 4) for tap in taps]
        for tap, total in zip(taps, totals, strict=True):
            sums.store(tap, channel, total, mask=tap < count)
        with kl.when(kl.isnan(kl.sum(kl.concat(totals)))):
            for tap in kl.loop(first_tap, count - 1, _HALF_WARP):
                for member in kl.loop(4):
                    with kl.when(kl.isnan(total_of(tap, member, 1))):
                        planes = x.at(0, 0, 0, channel + member), dy.at(0, 0, 0, channel + member)
                        read = Reader(before, channel + member)
                        total = _plain_sum(*planes, read, band, *kl.divmod(tap, tile.width))
                        sums.store(tap, channel + member, total)


def _plain_sum(
    x: kl.In, dy: kl.In, read: Reader, band: Band, down: kl.Value, across: kl.Value
) -> kl.Value:
    """A band's share of one tap's gradient, for the first channel. A true NaN ends it."""
    total, step = kl.var(kl.zeros(kl.f32)), kl.var(kl.zeros(down.dtype))
    for _ in kl.loop_while(lambda: (step.get() < band.steps) & ~kl.isnan(total.get())):
        subtotal = kl.var(kl.zeros(kl.f32))
        for first in kl.loop(0, STRIP, 2):
            for upper, further in itertools.product(range(2), repeat=2):
                (image, row, column), exists = band.locate(dy, step.get(), upper, first + further)
                top, left = row + down - band.mosaic.top, column + across - band.mosaic.left
                exists &= kl.within(top, x.shape[1]) & kl.within(left, x.shape[2])
                pixel = x.load(image, top, left, 0, mask=exists).to(kl.f32)
                pixel = rounded(read(pixel, exists), x.dtype) if read else pixel
                subtotal.add(pixel * dy.load(image, row, column, 0, mask=exists).to(kl.f32))
        total.add(subtotal.get())
        step.add(1)
    return total.get()

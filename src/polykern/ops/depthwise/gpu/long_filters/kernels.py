"""GPU kernels for sequences under a filter of any length, with plain multiply-adds.

Every pass is result[r] = the sum over f of factor[f] * source[r * a + f * b - before]. For the
weight gradient the factors are dy, and the results are taps. Taking every b-th result and every
a-th factor leaves a plain sliding sum, which a warp computes for some results, a piece at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.core.targets import WARP
from polykern.core.views import ALIGNMENT
from polykern.lang.records import IntT
from polykern.ops.stages.fusion import KernelStage, Writer, load_parameter, rounded

PIECE = 128
"""The factors that are buffered together."""
_UNROLLED = 16


class LineGrid(NamedTuple, Generic[IntT]):
    """A task has one channel of one chunk of the batch, one of the b phases, and one segment."""

    result_step: IntT
    """a, the source's pixels from one result to the next."""
    factor_step: IntT
    """b, the same for factors."""
    before: IntT
    segments: IntT
    pieces: IntT
    """Of the factors of one sequence, in all their phases."""


class _Warp:
    """Each thread sums a strip of neighbouring results."""

    def __init__(
        self, grid: LineGrid, channels: Any, results: Any, strip: int, rounding: kl.DType
    ) -> None:
        self._grid, self._strip, self._rounding, self._count = grid, strip, rounding, results
        self._real = real = kl.compute_dtype(rounding)
        self._lanes = ALIGNMENT // real.itemsize
        self.chunk, segment, phase, self.channel = kl.unravel(
            kl.task_id(), None, grid.segments, grid.factor_step, channels
        )
        self.first = phase + segment * (WARP * strip) * grid.factor_step
        self._pixels = kl.local(real, WARP * strip + PIECE, aligned=self._lanes)
        self._factors = kl.local(real, PIECE, aligned=self._lanes)
        self._totals = kl.var(kl.zeros(real, strip))

    def add_piece(self, source: kl.Array, factors: kl.Array, piece: kl.Value) -> kl.Value:
        """Gives the sum of this thread's share of the piece's factors."""
        a, b, before, _, _ = self._grid
        number, phase = kl.divmod(piece, a)
        first = phase + number * PIECE * a
        start, own = self.first * a + first * b - before, kl.thread_id()
        count = kl.minimum(kl.divmod(kl.maximum(factors.shape[0] - first, 0) + a - 1, a)[0], PIECE)
        share = [
            factors.load(first + (own + at) * a, mask=own + at < count)
            for at in range(0, PIECE, WARP)
        ]
        share = [rounded(factor, self._rounding) for factor in share]
        length = self._pixels.shape[0]
        with kl.when((start < source.shape[0]) & (start + length * a * b > 0)):
            places = [start + (own + at) * (a * b) for at in range(0, length, WARP)]
            pixels = [source.load(at, mask=kl.within(at, source.shape[0])) for at in places]
            kl.barrier()
            for buffered, values in ((self._pixels, pixels), (self._factors, share)):
                for turn, value in enumerate(values):
                    buffered.store(own + turn * WARP, value.to(self._real))
            kl.barrier()
            self._totals.add(self._sliding_sums(count))
        return kl.sum(kl.vector(share))

    def _sliding_sums(self, count: kl.Value) -> kl.Value:
        strip, sums = self._strip, kl.var(kl.zeros(self._real, self._strip))

        def operands(first: kl.Value) -> list[tuple[kl.Value, kl.Value]]:
            pixels = self._pixels.load(kl.thread_id() * strip + first, lanes=strip + _UNROLLED)
            factors = self._factors.load(first, lanes=_UNROLLED)
            return [(pixels[at : at + strip], factors[at]) for at in range(_UNROLLED)]

        whole = count & -_UNROLLED
        for first in kl.loop(0, whole, _UNROLLED):
            for pair in operands(first):
                sums.set(kl.fma(*pair, sums.get()))
        # Zeros in place of the missing factors would spread an infinity beyond its window.
        with kl.when(whole < count):
            for at, pair in enumerate(operands(whole)[:-1]):
                with kl.when(at < count - whole):
                    sums.set(kl.fma(*pair, sums.get()))
        return sums.get()

    def results(self) -> Iterator[tuple[kl.Value, kl.Value]]:
        """Each of this thread's places and totals, dealt so that neighbours store side by side."""
        kl.barrier()
        self._pixels.store(kl.thread_id() * self._strip, self._totals.get())
        kl.barrier()
        for index in kl.loop(kl.thread_id(), WARP * self._strip, WARP):
            place = self.first + index * self._grid.factor_step
            with kl.when(place < self._count):
                yield place, self._pixels.load(index)


@kl.kernel
def long_filters_convolve(
    source: kl.In,
    weight: kl.In,
    bias: kl.In | None,
    operand: kl.In | None,
    dest: kl.Out,
    grid: LineGrid,
    after: KernelStage,
    *,
    strip: int,
    rounding: kl.DType,
) -> None:
    """The forward pass, or with the filter flipped the input gradient.

    `weight` is (channels, results of each, sources of each, taps).
    """
    warp = _Warp(grid, dest.shape[1], dest.shape[2], strip, rounding)
    sequence = warp.chunk, warp.channel
    (channel, copy), sources = kl.divmod(warp.channel, weight.shape[1]), weight.shape[2]
    for number in kl.loop(sources):
        line, taps = source[warp.chunk, channel * sources + number], weight[channel, copy, number]
        for piece in kl.loop(grid.pieces):
            warp.add_piece(line, taps, piece)
    start, writer = load_parameter(bias, rounding, channel, copy), Writer(after, warp.channel)
    for place, total in warp.results():
        result = writer(total + start, operand.load(*sequence, place) if operand else None)
        dest.store(*sequence, place, result.to(dest.dtype))


@kl.kernel
def long_filters_grad_weight(
    x: kl.In, dy: kl.In, partials: kl.Out, grid: LineGrid, all_pieces: kl.Value, *, strip: int
) -> None:
    """The weight and bias gradients. Chunks take the pieces of all sequences in turn."""
    chunks, taps_and_bias, features = partials.shape
    warp = _Warp(grid, features, taps_and_bias - 1, strip, dy.dtype)
    channel = kl.divmod(warp.channel, kl.divmod(features, x.shape[1])[0])[0]
    bias_sum = kl.var(kl.zeros(partials.dtype))
    for index in kl.loop(warp.chunk, all_pieces, chunks):
        image, piece = kl.divmod(index, grid.pieces)
        bias_sum.add(warp.add_piece(x[image, channel], dy[image, warp.channel], piece))
    for tap, total in warp.results():
        partials.store(warp.chunk, tap, warp.channel, total)
    is_first = (warp.first == 0) & (kl.thread_id() == 0)
    total = kl.block_reduce(bias_sum.get())
    partials.store(warp.chunk, taps_and_bias - 1, warp.channel, total, mask=is_first)

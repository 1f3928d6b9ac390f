"""GPU kernels for dilated filters over dense planes, which pass through shared memory.

A comb is the pixels of one column that lie a dilation apart. A thread slides down one comb after
another, and neighbouring threads take neighbouring pixels. Combs may be only two or three pixels
long, so unlike a strip they need next to no setting up.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple

from polykern import lang as kl
from polykern.lang.records import IntT
from polykern.ops.depthwise.gpu.filters import Parameters, load_own_filter
from polykern.ops.depthwise.gpu.planes import Planes, SharedPlanes
from polykern.ops.depthwise.gpu.sums import store_gradients
from polykern.ops.depthwise.partials import Sums
from polykern.ops.stages.fusion import KernelStage, Writer


class Comb(NamedTuple):
    rounding: kl.DType
    height: int
    width: int
    """Of the filter."""
    down: int
    across: int
    """The dilations."""
    room: int
    """The bytes of shared memory for each array."""


class CombGrid(NamedTuple, Generic[IntT]):
    """A block has a few channels of one image at a time. Chunks take the images in turn."""

    channels: IntT
    members: IntT
    """The threads of one channel."""
    combs: IntT
    """Of one plane."""
    top: IntT
    left: IntT
    """The padding."""
    chunks: IntT
    channel_blocks: IntT
    all_channels: IntT


class _Thread:
    """`dest` is its plane of the destination, or of dy. `seat` is as `store_gradients` asks."""

    def __init__(self, source: Planes, dest: Planes, grid: CombGrid, comb: Comb) -> None:
        self._grid, self._comb = grid, comb
        self.chunk, channel_block = kl.divmod(kl.task_id(), grid.channel_blocks)
        self.first_channel = channel_block * grid.channels
        count = kl.minimum(grid.channels, grid.all_channels - self.first_channel)
        self.copies = [
            SharedPlanes(
                planes, (self.first_channel, count), comb.room // planes.array.dtype.itemsize
            )
            for planes in (source, dest)
        ]
        own, self._member = kl.divmod(kl.thread_id(), grid.members)
        self.channel, self._live = self.first_channel + own, own < count
        self.seat = kl.where(
            own < grid.channels, self._member * grid.channels + own, kl.thread_id()
        )
        self._width, self._dest_width = source.width, dest.width
        self._source, self.dest = (copy.flat_plane(own) for copy in self.copies)

    def combs(self) -> Iterator[tuple[kl.Value, Iterator[list[kl.Value]]]]:
        """For each, its place in the destination's first rows, and its rows of the source."""
        grid, width = self._grid, self._dest_width
        row, column = map(kl.var, kl.divmod(self._member, width))
        more_rows, more_columns = kl.divmod(grid.members, width)
        for place in kl.loop(self._member, kl.where(self._live, grid.combs, 0), grid.members):
            yield place, self._rows(row.get(), column.get() - grid.left)
            # A division for each comb would cost as much as a row of it.
            wraps = column.get() + more_columns >= width
            row.add(more_rows + wraps.to(place.dtype))
            column.add(kl.where(wraps, more_columns - width, more_columns))

    def _rows(self, row: kl.Value, column: kl.Value) -> Iterator[list[kl.Value]]:
        """A loop that gives the pixels under the filter's columns."""
        comb, width, real = self._comb, self._width, kl.compute_dtype(self._comb.rounding)
        shifts = range(0, comb.width * comb.across, comb.across)
        masks = {shift: kl.within(column + shift, width) for shift in shifts}
        for at in kl.loop(row * width + column, self._source.shape[0] + column, comb.down * width):
            pixels = self._source.at(at)
            yield [pixels.load(shift, mask=mask).to(real) for shift, mask in masks.items()]


@kl.kernel
def dilated_convolve(
    source: Planes,
    parameters: Parameters,
    dest: Planes,
    grid: CombGrid,
    after: KernelStage,
    *,
    comb: Comb,
    flipped: bool,
) -> None:
    """The forward pass, or with the filter `flipped` the input gradient."""
    thread = _Thread(source, dest, grid, comb)
    inputs, outputs = thread.copies
    inputs.fetch(thread.chunk, 1)
    kl.commit_copies()
    tap, bias = load_own_filter(parameters, comb.rounding, thread.channel, 1)
    taps = [tap(number) for number in range(comb.height * comb.width)][:: -1 if flipped else 1]
    step, lag = comb.down * dest.width, ((comb.height - 1) * comb.down - grid.top) * dest.width
    writer = Writer(after, thread.channel)
    kl.wait_for_copies()
    kl.barrier()

    def finish(at: kl.Value, total: kl.Value) -> None:
        result = writer(total).to(thread.dest.dtype)
        thread.dest.store(at, result, mask=kl.within(at, thread.dest.shape[0]))

    for place, rows in thread.combs():
        unfinished = [kl.var(bias) for _ in range(comb.height - 1)]  # the newest first
        at = kl.var(place - lag)
        for pixels in rows:
            totals = [bias, *(variable.get() for variable in unfinished)]
            for across, pixel in enumerate(pixels):
                pairs = zip(taps[across :: comb.width], totals, strict=True)
                totals = [kl.fma(pixel, factor, total) for factor, total in pairs]
            for variable, total in zip(unfinished, totals, strict=False):
                variable.set(total)
            finish(at.get(), totals[-1])
            at.add(step)
        for later, variable in enumerate(reversed(unfinished)):  # only padding remains for these
            finish(at.get() + later * step, variable.get())
    kl.barrier()
    outputs.send(thread.chunk, 1)


@kl.kernel
def dilated_grad_weight(
    x: Planes, dy: Planes, sums: Sums, grid: CombGrid, *, comb: Comb, with_bias: bool
) -> None:
    """The weight and bias gradients."""
    thread, real = _Thread(x, dy, grid, comb), kl.compute_dtype(comb.rounding)
    totals = [kl.var(kl.zeros(real)) for _ in range(comb.height * comb.width + 1)]
    step, area = comb.down * dy.width, thread.dest.shape[0]

    def read_gradient(at: kl.Value) -> kl.Value:
        gradient = thread.dest.load(at, mask=kl.within(at, area)).to(real)
        if with_bias:
            totals[-1].add(gradient)
        return gradient

    for image in kl.loop(thread.chunk, x.array.shape[0], grid.chunks):
        for copy in thread.copies:
            copy.fetch(image, 1)
        kl.commit_copies()
        kl.wait_for_copies()
        kl.barrier()
        for place, rows in thread.combs():
            at = kl.var(place + grid.top * dy.width)
            earlier = [kl.var(read_gradient(at.get() - n * step)) for n in range(1, comb.height)]
            for pixels in rows:
                gradients = [read_gradient(at.get()), *(variable.get() for variable in earlier)]
                for down, gradient in enumerate(gradients):
                    # An infinite pixel must not meet the zero that stands for a missing row.
                    exists = kl.within(at.get() - down * step, area)
                    for total, pixel in zip(totals[down * comb.width :], pixels, strict=False):
                        total.set(
                            kl.where(exists, kl.fma(pixel, gradient, total.get()), total.get())
                        )
                for variable, gradient in zip(earlier, gradients, strict=False):
                    variable.set(gradient)
                at.add(step)
        kl.barrier()
    values = [total.get() for total in totals]
    store_gradients(values, sums, thread.chunk, thread.first_channel, thread.seat, grid.channels)

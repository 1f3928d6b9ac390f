"""CPU kernels for small filters on adjacent channels, which read and write in address order.

A tile's `margins` bound the padding at every image size, and only those columns are checked.
"""

from __future__ import annotations

from collections.abc import Iterator

from polykern import lang as kl
from polykern.ops.depthwise.cpu.channel_vectors.tiles import ChannelTile, Results, Row, Share, Work
from polykern.ops.depthwise.cpu.loops import (
    Loader,
    add_to,
    clear,
    correlate,
    multiply_into,
    prefetch_run,
    sweep,
    vector_reader,
)
from polykern.ops.depthwise.cpu.packing import deal, first_channel
from polykern.ops.depthwise.geometry import Axis
from polykern.ops.depthwise.stencils import Stencil, spread
from polykern.ops.stages.fusion import KernelStage, Writer

_SUMS_BYTES = 192 << 10
_AHEAD_IN_A_LINE = 2048


def margins(axis: Axis, transposed: bool) -> tuple[int, int]:
    if not transposed:
        return max(axis.before, axis.span // 2), max(axis.after, axis.span // 2)
    if axis.stride == 1:
        return max(axis.span - 1 - axis.before, 0), max(axis.span - 1 - axis.after, 0)
    reach = axis.span // axis.stride + 2
    return reach, reach


def most_summed_vectors(tile: ChannelTile, real: kl.DType) -> int:
    return max(4, _SUMS_BYTES // ((tile.taps + 1) * tile.lanes * real.itemsize))


def _reader(
    pixels: kl.In, left: kl.Value, real: kl.DType, columns: Stencil, tile: ChannelTile
) -> Loader:
    """Reads a tile's source columns from (columns, channels), counted from the vector's first."""
    origin, (before, after) = pixels.at(left), tile.margins

    def pixel_at(column: int) -> kl.Value:
        certain = before <= column < columns.width - after
        inside = certain or kl.within(left + column, pixels.shape[0])
        pixel = origin.load(column, 0, lanes=tile.width * tile.fan_in, mask=inside)
        return spread(tile.widen(pixel, real), tile.fan_out)

    return pixel_at


def _prefetch(
    corner: kl.Array, channel: kl.Value, pixels: int, fan: int, tile: ChannelTile
) -> None:
    """One vector's share of a tile that comes later. Address order is faster than its own lanes."""
    prefetch_run(corner.at(0, 0, channel * (fan * pixels)), tile.width * fan * pixels)


def _tiles(
    source: kl.In, dest: kl.In, share: Share, work: Work, tile: ChannelTile
) -> Iterator[tuple[Row, Stencil, kl.Value, kl.Value, kl.Value, kl.Value]]:
    """Each tile's row, stencil, first source and destination columns, vector and channel of x."""
    channels = (dest if tile.columns.transposed else source).shape[-1]
    # What comes later is the next row, or if the filter has only one, further along this one.
    down = 0 if tile.is_flat else 1
    along = tile.sizes[0] + kl.divmod(_AHEAD_IN_A_LINE, channels)[0] if tile.is_flat else 0
    # A filter that strides over most pixels would fetch them for nothing.
    is_sparse = any(axis.source_step > 2 * axis.width for axis in (tile.outer[-1], tile.columns))
    new_rows = 0 if is_sparse else tile.outer[-1].source_step
    for flat_row in kl.loop(*share.rows):
        row = Row(flat_row, source, dest, work, tile)
        next_top, next_dest_top = row.inside[-1].end + (down - 1), row.index[-1] + down
        for step, steps in sweep(share.steps, tile.sizes, exact=True):
            columns = tile.columns._replace(steps=steps)
            left = share.left + step * columns.source_step
            dest_left = share.dest_left + step * columns.dest_step
            next_left = share.first_inside + (step + along) * columns.source_step
            next_dest = dest[row.index[:-1]].at(
                next_dest_top, dest_left + along * columns.dest_step
            )
            for vector in kl.loop(*share.vectors):
                channel = first_channel(vector, tile.width, channels)
                for _, sheet in row.sheets():
                    for new in range(new_rows):
                        corner = source[sheet].at(next_top + new, next_left)
                        _prefetch(corner, channel, steps * columns.source_step, tile.fan_in, tile)
                _prefetch(next_dest, channel, columns.dests, tile.fan_out, tile)
                yield row, columns, left, dest_left, vector, channel


@kl.kernel
def channel_vectors_convolve(
    source: kl.In,
    packed: kl.In,
    operand: kl.In | None,
    dest: kl.Out,
    work: Work,
    after: KernelStage,
    *,
    tile: ChannelTile,
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    share = Share(dest, work, tile)
    for row, columns, left, dest_left, vector, channel in _tiles(source, dest, share, work, tile):
        bias = packed.load(vector, tile.taps, 0, lanes=tile.lanes)
        sums = [kl.var(bias) for _ in range(columns.dests)]
        for tap, _, index in row.filter_rows():
            pixels = source[index].at(0, channel * tile.fan_in)
            pixel_at = _reader(pixels, left, packed.dtype, columns, tile)
            weight_at = vector_reader(packed[vector].at(tap), tile.lanes)
            multiply_into(sums, columns.links, pixel_at, weight_at)
        out, lanes = Results(dest, operand, row, channel * tile.fan_out), tile.width * tile.fan_out
        writer = Writer(after, channel * tile.fan_out, lanes, deal if tile.dealt else None)
        out.store([total.get() for total in sums], writer, dest_left, 0, columns.dest_step - 1)


@kl.kernel
def channel_vectors_grad_weight(
    x: kl.In, dy: kl.In, partials: kl.Out, work: Work, *, tile: ChannelTile, bias: bool
) -> None:
    """Partial sums of the weight and bias gradients, one set for each chunk."""
    real, share = partials.dtype, Share(dy, work, tile)
    low, high = share.vectors
    sums = kl.local(real, most_summed_vectors(tile, real), tile.taps + 1, tile.lanes)
    for vector in kl.loop(high - low):
        clear(sums[vector], tile.taps + 1)
    for row, columns, left, dest_left, vector, channel in _tiles(x, dy, share, work, tile):
        own, here = sums[vector - low], dy[row.index].at(dest_left, channel * tile.multiplier)
        gradients = [
            tile.widen(here.load(i, 0, lanes=tile.lanes), real) for i in range(columns.steps)
        ]
        if bias:
            add_to(own, tile.taps, sum(gradients[1:], gradients[0]))
        for first, _, index in row.filter_rows():
            pixel_at = _reader(x[index].at(0, channel), left, real, columns, tile)
            for tap, total in correlate(columns.links, pixel_at, gradients):
                add_to(own.at(first), tap, total)
    for vector in kl.loop(low, high):
        share.store_sums(sums[vector - low], vector, partials)

"""CPU kernels for adjacent channels (NHWC): a few pixels by one vector, read in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, floor_power_of_two
from polykern.core.targets import CACHE_LINE, Target
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Axis, Convolution
from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.simd_filters import first_channel, pack
from polykern.ops.depthwise.simd_tiles import (
    MOST_TILES_IN_A_SUM,
    add_to,
    correlate,
    multiply_into,
    refusal,
    task_count,
)
from polykern.ops.depthwise.stencils import (
    Placement,
    Stencil,
    channels_last,
    collapse,
    has_adjacent_channels,
    spread,
)
from polykern.runtime.plans import Decline, Launch, Plan

# Seven or fourteen pixels divide the usual image sizes, and keep both multipliers busy.
_PIXELS = 7
_SUMS_BYTES = 192 << 10
# Clearing and adding up a chunk's sums costs as much as a few hundred pixels.
_FEWEST_PIXELS_IN_A_CHUNK = 384


class Tile(NamedTuple):
    rows: Stencil
    columns: Stencil
    width: int
    """Channels of x in a vector."""
    multiplier: int
    margins: tuple[int, int]
    """How many of the tile's first and last source columns can lie in the padding."""
    narrow: bool = False
    """Whether the image is narrower than the tile."""

    @property
    def lanes(self) -> int:
        return self.width * self.multiplier

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps


class Work(NamedTuple):
    """A task takes some rows, counted through the batch, and a block of channel vectors."""

    rows_per_task: Any
    blocks: Any
    vectors: Any
    top_padding: Any
    columns: Placement


def _share(work: Work, all_rows: kl.Value) -> tuple[kl.Value, tuple[Any, Any], tuple[Any, Any]]:
    """This task's chunk number, its range of rows and its range of vectors."""
    chunk, block = kl.divmod(kl.task_id(), work.blocks)
    first = chunk * work.rows_per_task
    low, high = (kl.divmod(edge * work.vectors, work.blocks)[0] for edge in (block, block + 1))
    return chunk, (first, kl.minimum(first + work.rows_per_task, all_rows)), (low, high)


class _FilterRows:
    """The rows of the filter that lie inside the source, for one row of the destination."""

    def __init__(self, rows: Stencil, row: kl.Value, padding: kl.Value, height: kl.Value) -> None:
        stride, dilation = rows.stride, rows.dilation
        if rows.transposed:
            self._source, self._tap = kl.divmod(row + padding, stride)
            self._steps = stride, -dilation
            outside, inside = self._source - (height - 1), self._source + 1
            count: kl.Index = kl.divmod(rows.taps + stride - 1 - self._tap, stride)[0]
        else:
            self._source, self._tap = row * stride - padding, kl.constant(0, row.dtype)
            self._steps = 1, dilation
            outside, inside, count = -self._source, height - self._source, rows.taps
        self._first, last = (
            kl.divmod(kl.maximum(reach, 0) + (dilation - 1), dilation)[0]
            for reach in (outside, inside)
        )
        self._last = kl.minimum(last, count)
        self.next_new_row = self._source + (1 if rows.transposed else rows.width)

    def __iter__(self) -> Iterator[tuple[kl.Value, kl.Value]]:
        for index in kl.loop(self._first, self._last):
            yield self._tap + index * self._steps[0], self._source + index * self._steps[1]


def _reader(pixels: kl.In, left: kl.Value, real: kl.DType, tile: Tile) -> Callable[[int], kl.Value]:
    """Reads a tile's source columns from (columns, channels), counted from the vector's first."""
    origin, transposed = pixels.at(left), tile.columns.transposed
    before, after = tile.margins

    def pixel_at(column: int) -> kl.Value:
        certain = before <= column < tile.columns.width - after
        inside = certain or kl.within(left + column, pixels.shape[0])
        pixel = origin.load(column, 0, lanes=tile.lanes if transposed else tile.width, mask=inside)
        return pixel.to(real) if transposed else spread(pixel.to(real), tile.multiplier)

    return pixel_at


def _tap_reader(taps: kl.In, lanes: int) -> Callable[[int], kl.Value]:
    return lambda tap: taps.load(tap, 0, lanes=lanes)


def _prefetch(corner: kl.Array, channel: kl.Value, rows: int, pixels: int, lanes: int) -> None:
    """One vector's share of a tile that comes later. Address order is faster than its own lanes."""
    for row in range(rows):
        origin = corner.at(row, 0, channel * pixels)
        for offset in range(0, pixels * lanes, CACHE_LINE // corner.dtype.itemsize):
            origin.prefetch(0, 0, offset)


@kl.kernel
def filter_channel_vectors(
    source: kl.In, packed: kl.In, dest: kl.Out, work: Work, *, tile: Tile
) -> None:
    """The forward pass, or with transposed stencils the input gradient."""
    rows, columns, real = tile.rows, tile.columns, packed.dtype
    channels = (dest if rows.transposed else source).shape[3]
    fan_in, fan_out = (tile.multiplier, 1) if rows.transposed else (1, tile.multiplier)
    spare = kl.target().registers - columns.dests - 2
    advance = columns.steps * columns.source_step
    overhang = columns.dests if tile.narrow else columns.dest_step - 1

    _, task_rows, vectors = _share(work, dest.shape[0] * dest.shape[1])
    for flat_row in kl.loop(*task_rows):
        image, row = kl.divmod(flat_row, dest.shape[1])
        filter_rows = _FilterRows(rows, row, work.top_padding, source.shape[1])
        for step in kl.loop(0, work.columns.steps, columns.steps):
            if not tile.narrow:  # the last tile moves back inside the image
                step = kl.minimum(step, work.columns.steps - columns.steps)
            left = step * columns.source_step + work.columns.source_start
            dest_left = step * columns.dest_step + work.columns.dest_start
            upcoming = source[image].at(filter_rows.next_new_row, left)
            out = dest[image].at(row, dest_left)
            for vector in kl.loop(*vectors):
                channel = first_channel(vector, tile.width, channels)
                _prefetch(
                    upcoming, channel * fan_in, rows.source_step, advance, tile.width * fan_in
                )
                _prefetch(out.at(1), channel * fan_out, 1, columns.dests, tile.width * fan_out)
                bias = packed.load(vector, tile.taps, 0, lanes=tile.lanes)
                sums = [kl.var(bias) for _ in range(columns.dests)]
                for tap_row, source_row in filter_rows:
                    pixels = _reader(
                        source[image, source_row].at(0, channel * fan_in), left, real, tile
                    )
                    taps = _tap_reader(packed[vector].at(tap_row * columns.taps), tile.lanes)
                    multiply_into(sums, columns.links, pixels, taps, spare)
                for column, total in enumerate(sums):
                    certain = overhang <= column < columns.dests - overhang
                    inside = certain or kl.within(dest_left + column, dest.shape[2])
                    result = collapse(total.get(), fan_in).to(dest.dtype)
                    out.store(0, column, channel * fan_out, result, mask=inside)


@kl.kernel
def correlate_channel_vectors(
    x: kl.In, dy: kl.In, partials: kl.Out, work: Work, *, tile: Tile
) -> None:
    """Partial sums of the weight and bias gradients, one set for each chunk of rows."""
    real, lanes, channels, out_width = partials.dtype, tile.lanes, x.shape[3], dy.shape[2]
    chunk, task_rows, (low, high) = _share(work, dy.shape[0] * dy.shape[1])
    sums = kl.local(real, _vectors_in_sums(tile, real.itemsize), tile.taps + 1, lanes)
    for vector in kl.loop(high - low):
        for tap in kl.loop(tile.taps + 1):
            sums.store(vector, tap, 0, kl.zeros(real, lanes))

    def add_tile(image: kl.Value, row: kl.Value, column: kl.Value, tile: Tile) -> None:
        columns = tile.columns
        spare = kl.target().registers - columns.dests - 2
        left = column * columns.stride + work.columns.source_start
        upcoming, here = x[image].at(filter_rows.next_new_row, left), dy[image].at(row, column)
        for vector in kl.loop(low, high):
            channel, own = first_channel(vector, tile.width, channels), sums[vector - low]
            feature = channel * tile.multiplier
            _prefetch(
                upcoming, channel, tile.rows.stride, columns.steps * columns.stride, tile.width
            )
            _prefetch(here.at(1), feature, 1, columns.steps, lanes)
            gradients = [
                here.load(0, i, feature, lanes=lanes).to(real) for i in range(columns.steps)
            ]
            add_to(own, tile.taps, sum(gradients[1:], gradients[0]))
            for tap_row, source_row in filter_rows:
                pixels = _reader(x[image, source_row].at(0, channel), left, real, tile)
                for tap, total in correlate(gradients, columns.links, pixels, spare):
                    add_to(own.at(tap_row * columns.taps), tap, total)

    # Leftover columns go one at a time: padding dy with zeros would turn an infinite x into NaN.
    single = tile._replace(columns=tile.columns._replace(steps=1))
    tiled = out_width - kl.divmod(out_width, tile.columns.steps)[1]
    for flat_row in kl.loop(*task_rows):
        image, row = kl.divmod(flat_row, dy.shape[1])
        filter_rows = _FilterRows(tile.rows, row, work.top_padding, x.shape[1])
        for column in kl.loop(0, tiled, tile.columns.steps):
            add_tile(image, row, column, tile)
        for column in kl.loop(tiled, out_width):
            add_tile(image, row, column, single)

    for vector in kl.loop(low, high):
        feature = first_channel(vector, tile.width, channels) * tile.multiplier
        for tap in kl.loop(tile.taps + 1):
            partials.store(chunk, tap, feature, sums.load(vector - low, tap, 0, lanes=lanes))


def _vectors_in_sums(tile: Tile, itemsize: int) -> int:
    return max(4, _SUMS_BYTES // ((tile.taps + 1) * tile.lanes * itemsize))


def _margins(axis: Axis, columns: Stencil) -> tuple[int, int]:
    """Bounds that hold for every image size, so that one kernel serves them all."""
    if not columns.transposed:
        return max(axis.before, axis.span // 2), max(axis.after, axis.span // 2)
    if axis.stride == 1:
        return max(axis.span - 1 - axis.before, 0), max(axis.span - 1 - axis.after, 0)
    reach = axis.span // axis.stride + 2
    return reach, reach


def _tile(
    conv: Convolution, target: Target, source: View, steps: int, transposed: bool
) -> Tile | Decline:
    down, across = conv.axes
    lanes = target.lanes(conv.real)
    if not has_adjacent_channels(source):
        return Decline(f"needs adjacent channels, but their stride is {source.strides[1]}")
    if conv.multiplier > lanes:
        return Decline(f"a depth multiplier of {conv.multiplier} overflows a vector")
    if transposed and down.stride > 1 and down.dilation > 1:
        return Decline("takes a vertical stride or dilation, but not both")
    width = floor_power_of_two(min(conv.channels, lanes // conv.multiplier))
    columns = Stencil.of(across, steps, transposed)
    tile = Tile(
        Stencil.of(down, 1, transposed), columns, width, conv.multiplier, _margins(across, columns)
    )
    if 4 * (conv.taps + 1) * tile.lanes * conv.real.itemsize > target.local_bytes:
        return Decline("the filter's vectors overflow a task's local memory")
    return tile


def _work(conv: Convolution, tile: Tile, rows: int, most_vectors: int) -> Work:
    """Blocks have two vectors or more, so that an overlapping last one stays in its own task."""
    vectors = ceil_div(conv.channels, tile.width)
    blocks = clamp(ceil_div(vectors, most_vectors), 1, vectors // 2)
    rows_per_task = ceil_div(rows, ceil_div(task_count(conv), blocks))
    return Work(
        rows_per_task, blocks, vectors, conv.axes[0].before, tile.columns.place(conv.axes[1])
    )


def _plan_filter(conv: Convolution, target: Target, transposed: bool) -> Plan | Decline:
    source, dest = conv.source_and_dest(transposed)
    if (declined := refusal(conv)) is not None:
        return declined
    unit = Stencil.of(conv.axes[1], 1, transposed)
    available = unit.place(conv.axes[1]).steps
    sums = [2 * _PIXELS] * (target.registers >= 32) + [_PIXELS if unit.dest_step == 1 else 8]
    fitting = [n // unit.dest_step for n in sums if 0 < n // unit.dest_step <= available]
    tile = _tile(
        conv, target, source, fitting[0] if fitting else max(4 // unit.dest_step, 1), transposed
    )
    if isinstance(tile, Decline):
        return tile
    if not fitting:
        tile = tile._replace(narrow=True, margins=(tile.columns.width, 0))
    rows = conv.batch * dest.shape[2]
    work = _work(conv, tile, rows, conv.channels)
    packed, packing = pack(conv, tile.width)
    source, dest = channels_last(source), channels_last(dest)
    kernel = filter_channel_vectors(source, packed, dest, work, tile=tile)
    return Plan(
        [packing, Launch(kernel, ceil_div(rows, work.rows_per_task) * work.blocks)], [packed]
    )


@forward.planner("simd")
def channel_vector_forward(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan_filter(conv, target, transposed=False)


@grad_input.planner("simd")
def channel_vector_grad_input(conv: Convolution, target: Target) -> Plan | Decline:
    return _plan_filter(conv, target, transposed=True)


@grad_weight.planner("simd")
def channel_vector_grad_weight(conv: Convolution, target: Target) -> Plan | Decline:
    tile = refusal(conv) or _tile(conv, target, conv.image, _PIXELS, transposed=False)
    if isinstance(tile, Decline):
        return tile
    rows, out_width = conv.batch * conv.axes[0].out, conv.axes[1].out
    most_vectors = _vectors_in_sums(tile, conv.real.itemsize)
    work = _work(conv, tile, rows, most_vectors)
    rows_per_task = max(work.rows_per_task, ceil_div(_FEWEST_PIXELS_IN_A_CHUNK, out_width))
    rows_per_task = min(rows_per_task, ceil_div(MOST_TILES_IN_A_SUM * _PIXELS, out_width))
    rows_per_task = max(rows_per_task, ceil_div(rows, most_chunks(conv)))
    partials = partial_sums(conv, ceil_div(rows, rows_per_task))
    x, dy = channels_last(conv.image), channels_last(conv.merged_features)
    kernel = correlate_channel_vectors(
        x, dy, partials, work._replace(rows_per_task=rows_per_task), tile=tile
    )
    return plan_with_total(conv, target, partials, Launch(kernel, partials.shape[0] * work.blocks))

"""Plans the CPU kernels whose vectors run across channels: which kernel, its tile, its tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from polykern.core.dtypes import bf16
from polykern.core.integers import ceil_div, clamp, greater, lesser, round_up, typical
from polykern.core.targets import CACHE_LINE, Target
from polykern.core.views import View
from polykern.ops.depthwise.cpu.channel_vectors import buffered, direct
from polykern.ops.depthwise.cpu.channel_vectors.tiles import ChannelTile, Work
from polykern.ops.depthwise.cpu.loops import (
    MOST_TILES_IN_A_SUM,
    MOST_UNROLLED_TAPS,
    falling,
    has_uneven_taps,
    simplified,
    swept,
    task_count,
)
from polykern.ops.depthwise.cpu.packing import (
    FEWEST_TRANSPOSED_CHANNELS,
    pack,
    register_width,
    shares_filters,
)
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.limits import MOST_STRIDE, beyond_tuning
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.stencils import Stencil, has_adjacent_channels
from polykern.ops.stages.partial_sums import stage_sums
from polykern.runtime.plans import Decline, Launch, Plan

# The usual image sizes are multiples of seven or of eight, and there are tiles for both.
_PIXELS = 7
# Of the L1 cache, on the CPUs whose registers are narrower than its lines.
_WAYS, _BYTES_IN_A_WAY = 8, 4096
# Clearing and adding up a chunk's sums costs as much as a few hundred pixels.
_FEWEST_PIXELS_IN_A_CHUNK = 384
# So that the L2 cache holds what one vector leaves of its cache lines for the next.
_MOST_BUFFERED_PIXELS = 3200
_BUFFERED_STRIP_STEPS = 64
_FEWEST_BUFFERED_COLUMNS = 4
# So that the L2 cache holds the rows under the filter.
_STRIP_BYTES = 48 << 10
# Each end of a row is another copy of the unrolled tiles, which takes time to compile.
_MOST_PRODUCTS_TO_CLIP = 200
_MOST_REGISTERS_IN_A_VECTOR = 4
_MOST_DIRECT_STRIDE = 32

_CONVOLVE = direct.channel_vectors_convolve, buffered.channel_vectors_buffered_convolve
_GRAD_WEIGHT = direct.channel_vectors_grad_weight, buffered.channel_vectors_buffered_grad_weight


class _Schedule(NamedTuple):
    conv: Convolution
    """With two or three spatial axes."""
    tile: ChannelTile
    is_buffered: bool
    work: Work[int]
    chunks: int

    def arrange(self, array: View) -> View:
        """Channels last. In place, the step between columns is the layer's, and worth pinning."""
        moved = array.permute(0, *range(2, array.ndim), 1)
        dense = moved.is_dense(-1)
        pinned = (not dense and moved.strides[-2] == 1) if self.is_buffered else dense
        return moved.pin(strides=[-2]) if pinned else moved


def _tile(
    conv: Convolution, target: Target, choices: Sequence[Sequence[int]], parts: int, exact: bool
) -> ChannelTile:
    """Tiles of about so many results, by the choice that needs fewest. Margins are left to fill in.

    A small tile takes nearly as long as a full one, since its sums wait for one another.
    """
    *outer, columns = (Stencil.of(axis, 1, conv.transposed) for axis in conv.axes)
    spare, steps = columns.dest_step > 1, columns.place(conv.axes[-1]).steps
    each = (falling(*[(n + spare) // columns.dest_step for n in pixels]) for pixels in choices)
    sizes = min(each, key=lambda sizes: swept(typical(steps), sizes, exact))
    width = register_width(conv, target) * parts
    return ChannelTile(tuple(outer), columns, sizes, width, conv.multiplier, (0, 0), parts)


def _pairs_fit(conv: Convolution, target: Target) -> bool:
    """Whether vectors of two registers waste few more lanes than those of one."""
    width = register_width(conv, target)
    waste = round_up(conv.channels, 2 * width) - round_up(conv.channels, width)
    return has_adjacent_channels(conv.image) and conv.channels >= max(2 * width, 10 * waste)


def _may_pair(conv: Convolution, target: Target) -> bool:
    """Narrow registers can go in pairs, to use a whole cache line while it lasts."""
    return _pairs_fit(conv, target) and target.vector_bytes < CACHE_LINE


def _crowds_the_cache(conv: Convolution) -> bool:
    """Whether a tile's pixels, a multiple of a power of two apart, overflow their cache sets."""
    (down, across), image = conv.axes[-2:], conv.image
    pixels = down.taps * ((_PIXELS - 1) * across.stride + across.taps)
    sets = _BYTES_IN_A_WAY // math.gcd(image.strides[-1] * image.dtype.itemsize, _BYTES_IN_A_WAY)
    return pixels > _WAYS * sets


def _reads_pixels_often(conv: Convolution) -> bool:
    """With fewer products for each pixel than this, buffering costs more than it saves."""
    down, across = conv.axes[-2:]
    return down.taps * across.taps * conv.multiplier // (down.stride * across.stride) >= 20


def _direct_tile(conv: Convolution, target: Target) -> ChannelTile:
    """All the sizes of image share three tiles, buffered ones included, to bound the compiling."""
    across, may_pair = conv.axes[-1], _may_pair(conv, target)
    is_leftover = _reads_pixels_often(conv) and typical(across.out) < _FEWEST_BUFFERED_COLUMNS
    is_plain = conv.multiplier == 1 and conv.operand is None and not is_leftover
    is_bfloat16 = conv.image.dtype is conv.features.dtype is bf16
    dealt = is_plain and is_bfloat16 and _pairs_fit(conv, target)
    always_paired = dealt or (may_pair and _crowds_the_cache(conv))
    is_long = (conv.transposed or across.stride == 1) and typical(across.out) > 2 * _PIXELS
    paired = always_paired or (may_pair and is_long)
    is_tight = paired and target.registers < 32
    choices = [(4, 2, 1), (4, 3, 1)] if is_tight else [(7, 2, 1), (8, 4, 1)]
    if is_leftover or (paired and not always_paired):
        del choices[1:]
    tile = _tile(conv, target, choices, 1 + paired, exact=True)
    return tile._replace(margins=direct.margins(across, conv.transposed), dealt=dealt)


def _buffered_tile(conv: Convolution, target: Target) -> ChannelTile:
    across = conv.axes[-1]
    sevens, eights = ([7, 3, 1], [8, 4, 1]) if conv.for_weights else ([7, 2], [8, 4])
    if target.registers >= 32:
        sevens, eights = [14, *sevens], [16, *eights]
    choices = [sevens, eights]
    if across.taps > _PIXELS:
        # Here seven sums would leave the multipliers waiting and sixteen would spill.
        choices = [sevens if conv.for_weights or target.registers >= 32 else [8, 2]]
    elif not shares_filters(conv):  # a pass has four kernels at most, and two would then pack
        choices = [sevens]
    tile = _tile(conv, target, choices, 1 + _may_pair(conv, target), exact=conv.for_weights)
    if sum(tile.sizes) * across.taps > _MOST_PRODUCTS_TO_CLIP:
        return tile
    return tile._replace(margins=buffered.margins(across, conv.transposed))


def _gains_from_buffering(conv: Convolution) -> bool:
    (down, across), (source, dest) = conv.axes[-2:], conv.source_and_dest(conv.transposed)
    if has_adjacent_channels(source):
        is_worth_it = (_reads_pixels_often(conv) or bool(conv.before)) and typical(
            across.out
        ) >= _FEWEST_BUFFERED_COLUMNS
        return is_worth_it or not has_adjacent_channels(dest)
    # Vectors along a row do as well once they are nearly full, and a plane is worth starting.
    widest = 128 if down.size == 1 else 28 if across.taps >= 5 else 20
    return conv.channels >= FEWEST_TRANSPOSED_CHANNELS and typical(across.out) <= widest


def _suits_rows(conv: Convolution, target: Target) -> bool:
    """Whether pulling a few adjacent channels apart, as a picture's are, repays its shuffles."""
    (down, across), lanes = conv.axes[-2:], target.lanes(conv.real)
    is_plain = conv.multiplier == 1 and not conv.before and not conv.after.reduction
    is_compact = max(down.span, across.span) <= MOST_UNROLLED_TAPS and across.stride <= MOST_STRIDE
    if not (is_plain and is_compact and 2 * conv.channels <= lanes):
        return False
    if _reads_pixels_often(conv):
        return typical(across.out) >= lanes
    return conv.transposed and conv.channels < 4 and typical(across.out) >= 4 * lanes


def _schedule(conv: Convolution, target: Target) -> _Schedule | Decline:
    most_stride = _MOST_DIRECT_STRIDE if has_adjacent_channels(conv.image) else MOST_STRIDE
    if (declined := beyond_tuning(conv, most_stride=most_stride)) is not None:
        return declined
    conv = simplified(conv)
    conv = conv.with_unit_axis(0) if len(conv.axes) == 1 else conv
    if conv.axes[-1].taps > MOST_UNROLLED_TAPS:
        return Decline(f"takes up to {MOST_UNROLLED_TAPS} taps in a row")
    if conv.multiplier > _MOST_REGISTERS_IN_A_VECTOR * target.lanes(conv.real):
        return Decline(f"a depth multiplier of {conv.multiplier} overflows a vector")
    if any(has_uneven_taps(axis, conv.transposed) for axis in conv.axes[:-1]):
        return Decline("takes a vertical stride or dilation, but not both")
    if conv.after.reduction and not has_adjacent_channels(conv.source_and_dest(conv.transposed)[1]):
        return Decline("takes a stage's sums only where channels are adjacent")
    if _suits_rows(conv, target):
        return Decline("so few channels would leave most of a vector idle")
    if _gains_from_buffering(conv):
        schedule = _schedule_buffered(conv, target)
        if schedule is not None:
            return schedule
    if conv.before or conv.after.reduction:
        return Decline("takes a stage on its loads, or sums, only where it copies rows")
    source = conv.source_and_dest(conv.transposed)[0]
    if not has_adjacent_channels(source):
        return Decline("needs adjacent channels")
    tile = _direct_tile(conv, target)
    sums_bytes = 4 * (conv.taps + 1) * tile.lanes * conv.real.itemsize
    if conv.for_weights and sums_bytes > target.local_bytes:
        return Decline("the filter's vectors overflow a task's local memory")
    return _schedule_direct(conv, tile)


def _schedule_buffered(conv: Convolution, target: Target) -> _Schedule | None:
    tile = _buffered_tile(conv, target)
    strip = buffered.most_steps(tile, conv.real, target.local_bytes)
    if conv.axes[-2].taps > 1:
        strip = min(strip, round_up(_BUFFERED_STRIP_STEPS, tile.sizes[0]))
    if not strip or (conv.for_weights and ceil_div(conv.axes[-1].out, strip) > most_chunks(conv)):
        return None
    return _share_out(conv, tile, strip, task_count(conv), is_buffered=True)


def _schedule_direct(conv: Convolution, tile: ChannelTile) -> _Schedule:
    source, dest = conv.source_and_dest(conv.transposed)
    steps, blocks = tile.columns.place(conv.axes[-1]).steps, 1
    if conv.axes[-2].taps > 1:
        strip = _STRIP_BYTES // (source.shape[1] * source.dtype.itemsize * tile.columns.source_step)
    else:  # no row is read twice, so strips serve only to make enough tasks
        strip = steps * math.prod(dest.shape[:-1]) // (dest.shape[1] * task_count(conv))
    if conv.for_weights:
        strip = clamp(strip, _FEWEST_PIXELS_IN_A_CHUNK, MOST_TILES_IN_A_SUM * _PIXELS)
        strip = greater(strip, ceil_div(steps, most_chunks(conv)))
        most_vectors = direct.most_summed_vectors(tile, conv.real)
        blocks = ceil_div(ceil_div(conv.channels, tile.width), most_vectors)
    return _share_out(conv, tile, greater(strip, 4 * _PIXELS), blocks, is_buffered=False)


def _share_out(
    conv: Convolution, tile: ChannelTile, strip: int, blocks: int, *, is_buffered: bool
) -> _Schedule:
    """Tasks for strips of at most `strip` steps, and about that many blocks of vectors."""
    dest = conv.source_and_dest(conv.transposed)[1]
    columns = tile.columns.place(conv.axes[-1])
    height, rows = dest.shape[-2], conv.batch * math.prod(dest.shape[2:-1])
    strip = round_up(ceil_div(columns.steps, ceil_div(columns.steps, strip)), tile.sizes[0])
    strips, pixels = ceil_div(columns.steps, strip), lesser(strip, columns.steps)
    vectors = ceil_div(conv.channels, tile.width)
    # Blocks have two vectors or more, so that an overlapping last one stays in its own task.
    blocks = clamp(blocks, 1, vectors // 2)
    per_task = ceil_div(rows, ceil_div(task_count(conv), blocks * strips))
    if (
        is_buffered
    ):  # each task buffers its first rows afresh, so it takes whole planes or long bands
        per_task = clamp(per_task, 4 * conv.axes[-2].span - 3, _MOST_BUFFERED_PIXELS // pixels)
        per_task = greater(
            per_task // height * height, ceil_div(height, greater(height // per_task, 1))
        )
    if conv.for_weights:
        most = ceil_div(MOST_TILES_IN_A_SUM, ceil_div(pixels, _PIXELS))
        per_task = clamp(per_task, ceil_div(_FEWEST_PIXELS_IN_A_CHUNK, pixels), most)
        per_task = greater(per_task, ceil_div(rows, most_chunks(conv) // strips))
    paddings = tuple(axis.before for axis in conv.axes[:-1])
    work = Work(per_task, strip, strips, blocks, vectors, paddings, columns)
    return _Schedule(conv, tile, is_buffered, work, ceil_div(rows, per_task) * strips)


def channel_vectors(conv: Convolution, target: Target) -> Plan | Decline:
    schedule = _schedule(conv, target)
    if isinstance(schedule, Decline):
        return schedule
    conv, tile, is_buffered, work, chunks = schedule
    source, dest = map(schedule.arrange, conv.source_and_dest(conv.transposed))
    before, tasks = [conv.before] * is_buffered, chunks * work.blocks
    if conv.for_weights:
        partials, chosen = partial_sums(conv, chunks), _GRAD_WEIGHT[is_buffered]
        kernel = chosen(source, dest, partials, work, *before, tile=tile, bias=bool(conv.bias))
        return plan_with_total(conv, target, partials, Launch(kernel, tasks))
    packed, packing = pack(conv, tile.width, tile.parts, tile.dealt)
    operand, (after, last) = (
        conv.operand and schedule.arrange(conv.operand),
        stage_sums(conv, target, chunks),
    )
    kernel = _CONVOLVE[is_buffered](source, packed, operand, dest, work, *before, after, tile=tile)
    return Plan([packing, Launch(kernel, tasks), *last.launches], [packed, *last.scratch])

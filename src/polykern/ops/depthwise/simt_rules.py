"""Choosing the GPU kernels' schedules.

Tiles follow from the filter, the memory order and what divides a row. How the work is cut up
follows from a model of the time, whose constants are fitted to sweeps of Hopper GPUs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from polykern.core.integers import ceil_div, clamp, floor_power_of_two, round_up
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.depthwise.simt_schedules import (
    Job,
    Schedule,
    division_of,
    flat,
    products,
    staged_planes,
    staging_room,
    tile_of,
    work_of,
)
from polykern.ops.depthwise.simt_strips import Layout, Tile

_SECTOR_BYTES = 32
_SCHEDULERS = 4
_REGISTERS_A_SCHEDULER = 16384
_MOST_REGISTERS = 250
# Unrolling more takes over half a second to compile.
_MOST_UNROLLED_INSTRUCTIONS = 1800
_MOST_TERMS = 4096
_LONGEST_BAND = 64
_STAGING_THREADS = 64

# In cycles.
_BLOCK_LATENCY, _TURN_LATENCY, _LAUNCH_LATENCY = 4000, 1000, 4500
_PER_PRODUCT, _PER_ELEMENT, _PER_SUM = 1.5, 8, 40


def schedules(job: Job, target: Target) -> Iterator[Schedule]:
    """The rule's choice, and then others that are worth timing."""
    shapes = _planar_shapes(job) if job.planar else _channel_shapes(job)
    staged = _staged_shapes(job, target)
    offers = [*staged, *shapes] if staged and _rows_waste_sectors(job) else [*shapes, *staged]
    for offer in offers:
        shape = _fitted(job, offer)
        if shape is not None:
            tile = tile_of(job, shape)
            cuts = (_stagings if shape.images else _cuts)(job, shape, tile, target)
            yield from sorted(cuts, key=lambda cut: _cycles(job, cut, tile, target))[:_KEEP]


_KEEP = 2


def _steps_across(job: Job) -> int:
    across = job.conv.axes[-1]
    return ceil_div(across.size, across.stride) if job.transposed else across.out


def _channel_shapes(job: Job) -> list[Schedule]:
    """Small filters want many loads in flight, and large ones few registers for each channel."""
    conv, steps = job.conv, _steps_across(job)
    sevens = round_up(steps, 7) <= round_up(steps, 4)
    strip = 7 if sevens else 4
    if conv.axes[-1].size == 1:
        shapes = [Schedule(8, 1, 4, 4), Schedule(4, 1, 4, 4), Schedule(2, 1, 2, 8)]
    elif conv.axes[-1].stride > 1 and conv.taps <= 16:
        shapes = [Schedule(4, 4 if job.correlation else 2, 3, unrolled=2), Schedule(2, 2, 1, 2)]
    elif conv.axes[-1].stride > 1:
        shapes = [Schedule(2, strip, 1, 2), Schedule(2, 4, 1), Schedule(2, 2, 1, 2)]
    elif conv.taps <= 9:
        shapes = [Schedule(4, 4, 2, 2), Schedule(2, strip, 3)]
        if sevens and (job.correlation or steps % 4):
            shapes.reverse()
        if steps == 7 and not (job.filtering and job.correlation):
            shapes.insert(0, Schedule(2, 7, 9, unrolled=7))
    else:
        shapes = [Schedule(2, strip, 1, 2), Schedule(1, 7 if sevens else 8, 1, 2)]
    shapes += [Schedule(1, columns, 1, 2) for columns in (4, 2, 1) if columns <= steps]
    widest = math.gcd(16 // max(a.dtype.itemsize for a in job.arrays if a), conv.channels)
    return [shape._replace(channels=math.gcd(shape.channels, widest)) for shape in shapes]


def _aligned_columns(job: Job) -> int:
    """The widest strip whose part of each row is one aligned access."""
    conv, stride = job.conv, job.conv.axes[-1].stride
    image, features = (math.gcd(a.alignment(), a.shape[-1]) for a in conv.source_and_dest(False))
    return floor_power_of_two(clamp(image // stride, 1, features))


def _planar_shapes(job: Job) -> list[Schedule]:
    """A strip much wider than an access would scatter each store over many sectors."""
    conv, aligned = job.conv, _aligned_columns(job)
    columns = max(aligned, 2)
    if conv.taps > 25:
        shapes = [Schedule(1, min(2 * columns, 8), 2), Schedule(1, columns, 1, 2)]
    elif conv.taps > 9:
        band = 14 if columns <= 4 and conv.axes[-2].stride == 1 else 7
        shapes = [Schedule(1, columns, 4, unrolled=band, resident=5), Schedule(1, columns, 2, 2)]
    elif conv.axes[-2].stride > 1 or conv.axes[-2].taps == 1:
        shapes = [Schedule(1, columns, 6, unrolled=4), Schedule(1, columns, 2, 2)]
    else:
        shapes = [Schedule(1, columns, 4, 4, unrolled=7), Schedule(1, columns, 3, 3)]
    return [*shapes, Schedule(1, 2, 1, 2), Schedule(1, 1, 1, 2)]


def _rows_waste_sectors(job: Job) -> bool:
    image, features = job.conv.source_and_dest(False)
    itemsize = image.dtype.itemsize
    return features.shape[-1] * itemsize <= _SECTOR_BYTES or _aligned_columns(job) * itemsize < 8


def _is_dense(array: View) -> bool:
    """Whether each image is one run of memory, that background copies can take."""
    dense = View.dense("", array.dtype, array.shape[1:])
    axes = zip(dense.shape, dense.strides, array.strides[1:], strict=True)
    in_order = all(size == 1 or wanted == stride for size, wanted, stride in axes)
    return in_order and flat(array).vector * array.dtype.itemsize >= 4


def _staged_shapes(job: Job, target: Target) -> list[Schedule]:
    if not job.planar or len(job.conv.axes) > 2 or "copies" not in target.features:
        return []
    if job.conv.axes[0].dilation > 1 or not all(_is_dense(a) for a in job.arrays if a):
        return []
    steps, (down, across) = _steps_across(job), job.conv.axes
    sevens = steps % 7 == 0 or (steps % 2 == 1 and round_up(steps, 7) <= round_up(steps, 8))
    columns, band = (7, 7) if sevens else (8 // min(across.stride, 2), 8)
    band = ceil_div(band, down.stride)
    shapes = [Schedule(1, columns, 1, unrolled=band, threads=_STAGING_THREADS, images=1)]
    if steps % 14 == 0 and across.stride == 1 and job.conv.image.dtype.is_half:
        shapes.insert(0, shapes[0]._replace(columns=14))
    return shapes


def _fitted(job: Job, shape: Schedule) -> Schedule | None:
    """The shape with as much of its unrolling and fetching ahead as there is room for."""
    tile = tile_of(job, shape)
    if job.filtering and job.correlation and not tile.exact:
        return None
    activation = job.conv.activation
    step = products(tile) * _passes(job)
    step += activation.formula.cost * tile.columns.dests * tile.lanes if activation else 0
    if tile.pitch > 1 or step * shape.unrolled > _MOST_UNROLLED_INSTRUCTIONS * (
        1.4 if shape.images else 1
    ):
        shape = shape._replace(unrolled=0, band=shape.unrolled, resident=0)
    if not shape.unrolled:
        most = 0 if shape.images else clamp(_MOST_UNROLLED_INSTRUCTIONS // max(step, 1), 1, 4)
        shape = shape._replace(ahead=min(shape.ahead, most))
    for ahead in range(shape.ahead, min(shape.ahead, 1) - 1, -1):
        registers = _registers(job, tile._replace(ahead=ahead, unrolled=shape.unrolled))
        if registers <= _MOST_REGISTERS:
            rationed = (
                shape.resident
                and registers <= _REGISTERS_A_SCHEDULER // WARP // shape.resident + 20
            )
            band = shape.unrolled or shape.band
            return shape._replace(ahead=ahead, band=band, resident=shape.resident * bool(rationed))
    return None


def _passes(job: Job) -> int:
    return bool(job.filtering) + bool(job.correlation)


def _registers(job: Job, tile: Tile) -> int:
    """An estimate. Addresses and masks take a fixed number, which is more for sums."""

    def while_loading(pixels: int, layout: Layout, array: View | None) -> int:
        together = layout.piece if layout.planar else layout.lanes
        return pixels * layout.lanes * max(array.dtype.itemsize, 4 // together) // 4 if array else 0

    conv, rows, arrays = job.conv, tile.rows, job.arrays
    pixels = tile.taps[0] * rows.source_step * len(tile.source_columns)
    dests = rows.dest_step * tile.columns.dests
    in_flight = while_loading(pixels, tile.source, arrays.source)
    in_flight += while_loading(dests, tile.dest, arrays.other)
    held = (conv.taps + 1) * _passes(job) + dests * bool(conv.activation)
    held += dests * (tile.depth * _passes(job) - bool(job.filtering))
    computing = (held * tile.lanes + pixels * tile.source.lanes) * conv.real.itemsize // 4
    overhead = (45 if job.correlation else 26) + 4 * (tile.taps[0] - 1)
    if tile.unrolled:  # the assembler delays loads that it has no room for
        return computing + in_flight * min(tile.ahead, 2) + overhead - 20
    return computing + in_flight * tile.ahead + overhead + 20 * (tile.ahead > 1)


def _channel_block(job: Job, tile: Tile, target: Target) -> tuple[int, int]:
    """Groups and threads: few idle ones, and runs of memory long enough to fill sectors."""
    conv = job.conv
    count = conv.channels * conv.multiplier // tile.lanes
    lane_bytes = tile.lanes // conv.multiplier * conv.image.dtype.itemsize
    filter_bytes = (conv.taps + 1) * tile.lanes * conv.real.itemsize

    def efficiency(block: tuple[int, int]) -> float:
        groups, threads = block
        run = groups * lane_bytes
        contiguous = run / (run + 16 + 32 * bool(run % _SECTOR_BYTES))
        busy = count / round_up(count, groups) * threads / round_up(threads, WARP * _SCHEDULERS)
        # Larger blocks share the work out less evenly, and more groups load more filters.
        return (1 if groups == count else contiguous) * busy * (1 - (threads + 4 * groups) / 3000)

    most = clamp(target.local_bytes // 3 // filter_bytes, 1, min(count, 64, target.threads))
    sizes = {min(size, target.threads) for size in (128, 256)}
    return max(((g, size // g * g) for g in range(1, most + 1) for size in sizes), key=efficiency)


def _doublings(most: int) -> list[int]:
    """1 to 8, and then steps of about a quarter, up to `most`."""
    counts = [1]
    while counts[-1] < most:
        counts.append(min(counts[-1] + max(counts[-1] // 4, 1), most))
    return counts


def _turn_counts(job: Job, cut: Schedule, tile: Tile) -> list[int]:
    if not job.correlation and not cut.images:
        return [1]
    needed = division_of(job, cut, tile, work_of(job, cut, tile)).chunks
    return _doublings(min(needed, max(_MOST_TERMS // (cut.band * cut.columns), 1)))


def _cuts(job: Job, shape: Schedule, tile: Tile, target: Target) -> Iterator[Schedule]:
    work = work_of(job, shape._replace(band=1), tile)
    if job.planar:
        # A block takes further channels if one has too little for its threads.
        bands = ceil_div(work.bands, tile.unrolled or 4)
        items = division_of(job, shape._replace(band=1), tile, work._replace(bands=bands)).items
        threads = min(shape.threads, floor_power_of_two(target.threads))
        shape = shape._replace(threads=threads, groups=8 if 4 * items <= threads >= 8 else 1)
    else:
        groups, threads = _channel_block(job, tile, target)
        shape = shape._replace(groups=groups, threads=threads)
    longest = max(_LONGEST_BAND, 8 * tile.depth)
    lengths = {min(ceil_div(work.bands, count), longest) for count in _doublings(work.bands)}
    for band in [tile.unrolled] if tile.unrolled else sorted(lengths, reverse=True):
        cut = shape._replace(band=band)
        yield from (cut._replace(turns=turns) for turns in _turn_counts(job, cut, tile))


def _stagings(job: Job, shape: Schedule, tile: Tile, target: Target) -> Iterator[Schedule]:
    conv, work, room = job.conv, work_of(job, shape, tile), staging_room(job, shape, tile)
    if _shared_bytes(job, shape, tile) > target.most_local_bytes // 2:
        return

    def fits(cut: Schedule) -> bool:
        pairs = zip(staged_planes(job, cut, tile), room, strict=True)
        return all(planes.slot * cut.images <= size for planes, size in pairs if planes)

    most_bands = shape.threads // (work.strips * tile.pitch)
    cuts = []
    for planes in range(most_bands // work.bands, 0, -1):
        # A weight gradient takes as many images as it can, and other passes long runs.
        run = 128 if job.correlation else 3072
        least = ceil_div(run, math.prod(conv.image.shape[2:]) * conv.image.dtype.itemsize)
        least = 1 << (least - 1).bit_length()
        images = clamp(planes // least, 1, conv.batch)
        cut = shape._replace(images=images, groups=min(planes // images, conv.channels))
        if fits(cut):
            cuts = [cut]
            break
    if not cuts and conv.multiplier == 1:
        slabs = (shape._replace(bands=bands) for bands in range(most_bands, 0, -1))
        cuts = [cut for cut in slabs if fits(cut)][:1]
    for cut in cuts:
        yield from (cut._replace(turns=turns) for turns in _turn_counts(job, cut, tile))


def _shared_bytes(job: Job, cut: Schedule, tile: Tile) -> int:
    pairs = zip(job.arrays, staging_room(job, cut, tile), strict=True)
    return sum(size * array.dtype.itemsize for array, size in pairs if array)


def _cycles(job: Job, cut: Schedule, tile: Tile, target: Target) -> float:
    """Blocks start and end together, in waves, so a part of a wave costs as much as a whole one."""
    work = work_of(job, cut, tile)
    _, items, chunks, channel_blocks = division_of(job, cut, tile, work)
    turns = ceil_div(items, chunks * (1 if cut.images else cut.threads // cut.groups))

    rows, columns = tile.rows, tile.columns
    elements = (
        tile.taps[0] * rows.source_step * columns.steps * columns.source_step * tile.source.lanes
    )
    elements += rows.dest_step * columns.dests * tile.dest.lanes * _passes(job)
    step = _PER_PRODUCT * products(tile) * _passes(job) + _PER_ELEMENT * elements
    steps = cut.band + (tile.depth - 1) / (2 if tile.unrolled or tile.branches else 1)
    thread = turns * steps * step + _PER_SUM * job.conv.taps * tile.lanes * bool(job.correlation)

    warps = ceil_div(cut.threads, WARP)
    warps_a_scheduler = _REGISTERS_A_SCHEDULER // (WARP * round_up(_registers(job, tile), 8))
    resident = cut.resident or max(_SCHEDULERS * warps_a_scheduler // warps, 1)
    if cut.images:
        resident = min(resident, target.most_local_bytes // _shared_bytes(job, cut, tile))
    blocks = ceil_div(chunks * channel_blocks, target.processors)
    # A scheduler needs two warps to be busy.
    sharers = max(min(blocks, resident) * warps / _SCHEDULERS, 2)
    wave = _BLOCK_LATENCY + turns * _TURN_LATENCY + thread * sharers
    return ceil_div(blocks, resident) * wave + _LAUNCH_LATENCY * bool(
        job.correlation and chunks > 1
    )

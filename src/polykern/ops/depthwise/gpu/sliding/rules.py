"""Choosing the GPU kernels' schedules.

A layer has a short list of shapes, which its filter, dtype and memory order fix. An image takes the
first that suits it, so that all sizes share at most four kernels a pass, the adding of partial sums
included. How the work is cut up changes no code, and follows from `costs`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from polykern.core.integers import ceil_div, clamp, floor_power_of_two, greater, lesser, round_up
from polykern.core.targets import SCHEDULERS, WARP, Target
from polykern.core.views import ALIGNMENT
from polykern.ops.depthwise.gpu.planes import is_dense
from polykern.ops.depthwise.gpu.sliding.costs import (
    COSTS,
    cycles,
    extra_steps,
    registers,
    resident_blocks,
)
from polykern.ops.depthwise.gpu.sliding.schedules import (
    Fit,
    Job,
    Schedule,
    buffered_planes,
    buffering_room,
    division_of,
    longest_buffered_band,
    stage_instructions,
    suits,
    tile_of,
    work_of,
)
from polykern.ops.depthwise.gpu.sliding.strips import StripTile

_SECTOR_BYTES = 32
_MOST_REGISTERS, _MOST_BUFFERED_REGISTERS = 250, 220
_REGISTERS_WORTH_SPILLING = 5  # for a strip that repeats less of a stage
# More takes over half a second to compile, and sums, which are masked, take longest.
_MOST_UNROLLED_INSTRUCTIONS = {False: 1600, True: 900}
# Of one float32 sum.
_MOST_TERMS = 4096
_LONGEST_BAND = 64
_CUTS_OF_A_SHAPE = 3
_WAVES_TRIED, _FEWEST_FOR_WAVES_OF_SUMS = 3, 1 << 24
# Buffered planes are planned for each size, and with fewer elements the GPU waits for the host.
_FEWEST_WORTH_BUFFERING = 1 << 21
# By item size. On an H100 these gain about 5% on a 3x3 filter, given this many waves.
_SHORT_BANDS, _FEWEST_SHORT_WAVES = {2: (7, 8), 4: (4,), 8: (4,)}, 3


def schedules(job: Job, target: Target) -> Iterator[Schedule]:
    """The rule's choice, and then others that are worth timing."""
    offers = _planar_shapes(job, target) if job.planar else _channel_shapes(job)
    for offer in dict.fromkeys(offers + _large_filter_shapes(job, target)):
        if shape := suits(job, offer) and fitted(job, offer):
            yield from itertools.islice(ranked_cuts(job, shape, target), _CUTS_OF_A_SHAPE)


def _channel_shapes(job: Job) -> list[Schedule]:
    """Small filters want many loads in flight, and large ones few registers for each channel."""
    conv, is_strided = job.conv, job.conv.axes[-1].stride > 1
    divided, whole = (functools.partial(Schedule, fit=fit) for fit in (Fit.DIVIDED, Fit.WHOLE))
    # A weight gradient has one shape fewer: the adding of partial sums is a kernel too.
    if job.rank == 1:
        shapes = [whole(8, 1, ahead=4, far=4), whole(4, 1, ahead=4, far=4), whole(2, 1, ahead=2)]
    elif is_strided and job.passes == 2:
        shapes = [divided(2, 2, ahead=2), divided(2, 1, ahead=3)]
    elif is_strided and conv.before:  # wide strips repeat less of the stage on their margins
        shapes = [divided(2, 7), Schedule(2, 4, ahead=2), Schedule(2, 2)]
    elif is_strided and conv.taps <= 16:
        columns = 4 if job.correlation else 2
        shapes = [divided(4, columns, ahead=3, far=0, unrolled=2)]
        shapes += [Schedule(4, 2, ahead=3, far=0, unrolled=2), Schedule(2, 2)]
    elif is_strided:
        shapes = [divided(4, 2), divided(2, 7), Schedule(2, 4), Schedule(2, 2)]
    elif conv.taps > 27:
        shapes = [
            whole(1, 7),
            divided(1, 7),
            *[divided(1, 8)] * bool(job.filtering),
            Schedule(1, 8),
        ]
    elif conv.taps > 9:
        shapes = [
            *[whole(2, 7)] * bool(job.filtering),
            divided(2, 7),
            divided(2, 8),
            Schedule(2, 4),
        ]
    elif job.correlation:
        shapes = [divided(2, 7, ahead=3, far=0), divided(4, 4, ahead=2), Schedule(4, 4, ahead=2)]
        shapes += [divided(2, 4, ahead=3, far=0), Schedule(2, 4, ahead=3, far=0)]
    else:
        shapes = [whole(2, 7, ahead=9, far=0, unrolled=7), divided(4, 4, ahead=2)]
        shapes += [divided(2, 7, ahead=2), Schedule(4, 4, ahead=2)]
        if (conv.before or job.after) and _fills_lines(job):  # stages take registers in each lane
            shapes[1:3] = shapes[2], shapes[1]
    shapes += [Schedule(1, columns) for columns in (4, 2, 1)]
    widest = math.gcd(ALIGNMENT // max(a.dtype.itemsize for a in job.arrays if a), conv.channels)
    return [shape._replace(channels=math.gcd(shape.channels, widest)) for shape in shapes]


def _fills_lines(job: Job) -> bool:
    """Whether warps of two channels a thread read whole lines of memory."""
    return math.gcd(job.conv.channels, 2 * WARP) in (job.conv.channels, 2 * WARP)


def _planar_shapes(job: Job, target: Target) -> list[Schedule]:
    """A strip much wider than an aligned access would scatter each store over many sectors."""
    conv, (down, across) = job.conv, job.conv.axes[-2:]
    widest = ALIGNMENT // conv.image.dtype.itemsize
    pieces = {1: [widest, min(widest, 4)], 2: [widest]}.get(across.stride, [])
    if job.rank == 2 and not job.filtering:
        pieces = pieces[-1:]  # the adding of partial sums is a kernel too
    keeps_size = across.keeps_size and not job.folded

    def shapes(columns: int, piece: int) -> list[Schedule]:
        shape = Schedule(1, columns, ahead=4, far=0, piece=piece)
        if conv.taps > 27 and job.rank == 2:
            return [shape._replace(columns=n, ahead=2) for n in (min(2 * columns, 8), columns)]
        shape = shape._replace(fit=Fit.DIVIDED if keeps_size and piece > 1 else Fit.ANY)
        if job.folded and piece == 1 and job.filtering:
            return [shape._replace(ahead=8, unrolled=8)]
        if down.taps == 1 or job.passes == 2 or (down.stride > 1 and conv.taps <= 9):
            return [shape._replace(ahead=6, unrolled=4)]
        return [shape._replace(unrolled=8 if columns == 8 else 7)]

    aligned = [shape for piece in pieces for shape in shapes(piece // across.stride, piece)]
    return [*aligned, *_buffered_shapes(job, target), *shapes(2, 1), Schedule(1, 2), Schedule(1, 1)]


def _large_filter_shapes(job: Job, target: Target) -> list[Schedule]:
    """Sums have no such shapes, since they are the ones that need the registers."""
    conv = job.conv
    size = (conv.taps + 1) * conv.multiplier
    # The smallest block has the filters of four channels, and as many again for padding at most.
    if job.correlation or size <= 64 or 8 * size * conv.real.itemsize > target.local_bytes:
        return []
    # Nearly all of a slide would go to rows that are never finished.
    if not job.transposed and 8 * conv.axes[-2].out < conv.axes[-2].taps:
        return []
    choices = (4, 1), (2, 1), (2, 0), (1, 0)
    return [Schedule(1, columns, ahead, shared_taps=True) for columns, ahead in choices]


def _buffered_shapes(job: Job, target: Target) -> list[Schedule]:
    """An odd strip spreads rows of any width over the banks of shared memory."""
    conv, across = job.conv, job.conv.axes[-1]
    if job.rank != 2 or job.passes == 2 or conv.axes[0].dilation > 1 or across.stride > 2:
        return []
    if not job.is_usual and conv.image.size < _FEWEST_WORTH_BUFFERING:
        return []
    if "copies" not in target.features or not all(is_dense(a) for a in job.arrays if a):
        return []
    band, threads = longest_buffered_band(job), 128 if job.correlation and conv.taps <= 9 else 64
    any_width = Schedule(1, 7, ahead=0, far=0, threads=threads, band=band)
    sevens = any_width._replace(fit=Fit.DIVIDED, piece=across.stride)
    if conv.taps <= 9 and not (conv.before or conv.after) and conv.multiplier == 1:
        sevens = sevens._replace(ahead=1, unrolled=band)
    shapes = [sevens, any_width]
    if across.stride == 1 and conv.image.dtype.is_half:
        shapes.insert(0, any_width._replace(columns=14, fit=Fit.WHOLE, piece=2))
    variants = tuple(
        s for s in shapes if registers(job, tile_of(job, s)) <= _MOST_BUFFERED_REGISTERS
    )
    return [shape._replace(variants=variants) for shape in variants]


def fitted(job: Job, shape: Schedule) -> Schedule | None:
    """The shape with as much of its unrolling and fetching ahead as there is room for."""
    tile = tile_of(job, shape)
    if job.passes == 2 and not tile.exact:
        return None
    if shape.variants:
        return shape
    step = max(tile.products * job.passes, 1)
    step += stage_instructions(job, tile)
    shape = shape._replace(band=shape.unrolled)
    budget = _MOST_UNROLLED_INSTRUCTIONS[job.correlation is not None]
    if tile.pitch > 1 or job.is_heavy or step * shape.unrolled > budget:
        shape = shape._replace(unrolled=0)
    if shape.unrolled:
        aheads = [shape.ahead]
    else:
        most = min(shape.ahead, clamp(budget // step, 1, 4))
        aheads = [*range(most, 0, -1)] or [0]
    room = _MOST_REGISTERS + _REGISTERS_WORTH_SPILLING * bool(job.conv.before)
    for ahead in aheads:
        if registers(job, tile._replace(ahead=ahead, unrolled=shape.unrolled)) <= room:
            # The cache takes the loads that the registers cannot.
            return shape._replace(ahead=ahead, far=max(shape.far, shape.ahead - ahead))
    return None


def ranked_cuts(job: Job, shape: Schedule, target: Target) -> Iterator[Schedule]:
    """Ways to share out the work of a fitted shape, the most promising first."""
    tile = tile_of(job, shape)
    blocks = _bufferings(job, shape, tile) if shape.variants else [_block(job, shape, tile, target)]
    resident = resident_blocks(job, blocks[0], tile, target) if blocks else 0
    if not resident:
        return
    # The assembler's own choice is best for the smallest kernels.
    rationed = job.correlation or job.conv.taps > 9 or shape.variants or job.is_heavy
    blocks = [block._replace(resident=resident if rationed else 0) for block in blocks]
    if not (shape.variants or job.is_usual):
        yield _estimated_cut(job, blocks[0], tile, resident, target)
    cuts = [
        cut._replace(turns=turns)
        for block in blocks
        for cut in (block._replace(band=band) for band in _bands(job, block, tile))
        for turns in _turns(job, cut, tile, resident, target)
    ]

    def rank(cut: Schedule) -> tuple[bool, float]:
        chosen = job, cut, tile, resident, target
        return not _streams(*chosen), cycles(*chosen)

    yield from sorted(cuts, key=rank)


def _estimated_cut(
    job: Job, block: Schedule, tile: StripTile, resident: int, target: Target
) -> Schedule:
    """The band that best fills whole waves. It hardly branches, so one tape serves most sizes."""
    rows = block._replace(band=1)
    steps, division = work_of(job, rows, tile).bands, division_of(job, rows, tile)
    slots = resident * target.processors
    wave = greater(slots // division.channel_blocks, 1)
    if job.correlation and job.conv.image.size >= _FEWEST_FOR_WAVES_OF_SUMS:
        wave = _chunks_of_whole_waves(division.channel_blocks, slots)
    cut = block._replace(band=block.unrolled or _SHORT_BANDS[job.conv.image.dtype.itemsize][-1])
    if not (block.unrolled or _streams(job, cut, tile, resident, target)):
        room, strips = wave * (block.threads // block.groups), division.items // steps
        longest, extra = _longest_band(tile), extra_steps(job, block, tile, resident)
        fewest = ceil_div(ceil_div(steps, longest) * strips, room)
        ranks = []
        for waves in (fewest + more for more in range(_WAVES_TRIED)):
            band = ceil_div(steps, waves * room // strips)
            ranks.append(waves * (band + extra) * (longest + 1) + band)
        cut = block._replace(band=functools.reduce(lesser, ranks) % (longest + 1))
    if not job.correlation:
        return cut
    turns = ceil_div(division_of(job, cut, tile).blockfuls, wave)
    return cut._replace(turns=lesser(turns, _most_turns(cut)))


def _chunks_of_whole_waves(channel_blocks: int, slots: int) -> int:
    """The fewest for each block of channels that leave under a fifth of the GPU idle."""
    totals = (waves * slots for waves in itertools.count(1))
    return next(n // channel_blocks for n in totals if 5 * (n % channel_blocks) < n)


def _streams(job: Job, cut: Schedule, tile: StripTile, resident: int, target: Target) -> bool:
    """Memory limits a small filter, and serves many waves of short bands faster than a few long."""
    if job.correlation or job.planar or job.rank != 2 or job.conv.taps > 9 or tile.pitch > 1:
        return False
    if job.is_heavy or job.after:
        return False
    division, bands = division_of(job, cut, tile), _SHORT_BANDS[job.conv.image.dtype.itemsize]
    waves = division.chunks * division.channel_blocks // (resident * target.processors)
    return resident > 1 and waves >= _FEWEST_SHORT_WAVES and cut.band in bands


def _block(job: Job, shape: Schedule, tile: StripTile, target: Target) -> Schedule:
    """Few idle threads, and runs of memory long enough to fill sectors."""
    conv = job.conv
    if job.planar:
        # Blocks half as large keep float64 sums, with their many registers, in one wave.
        threads = shape.threads * 4 // conv.real.itemsize if job.correlation else shape.threads
        threads = min(threads, floor_power_of_two(target.threads))
        # Sequences may be too few and too short for a block, so each warp takes a channel.
        groups = ceil_div(threads, WARP) if job.rank == 1 else 1
        return shape._replace(threads=threads, groups=groups)
    count, lane_bytes = conv.channels // shape.channels, shape.channels * conv.image.dtype.itemsize

    def efficiency(block: Schedule) -> float:
        groups, threads, run = block.groups, block.threads, block.groups * lane_bytes
        contiguous = run / (run + COSTS["run"] + _SECTOR_BYTES * bool(run % _SECTOR_BYTES))
        busy = count / round_up(count, groups) * threads / round_up(threads, WARP * SCHEDULERS)
        # More groups load or add up more filters. Larger blocks share the work out less evenly,
        # but leave fewer partial sums.
        overhead = groups * min(max(conv.taps, 12), 25) * COSTS["tap of a group"]
        overhead += threads * COSTS["thread that sums" if job.correlation else "thread"]
        return (1 if groups == count else contiguous) * busy * (1 - overhead)

    filter_bytes = (conv.taps + 1) * tile.lanes * conv.real.itemsize
    room = target.local_bytes // (2 if shape.shared_taps else 3)
    most = clamp(room // filter_bytes, 1, min(count, 64, target.threads))
    sizes = [128] + [256] * (256 * tile.lanes * conv.real.itemsize <= target.local_bytes // 2)
    blocks = [
        shape._replace(groups=groups, threads=min(size, target.threads) // groups * groups)
        for groups in range(1, most + 1)
        for size in sizes
    ]
    return max(blocks, key=efficiency)


def _bufferings(job: Job, shape: Schedule, tile: StripTile) -> list[Schedule]:
    """Blocks of as many planes as fit. Sums want many images, and other passes long runs."""
    conv, work, room = job.conv, work_of(job, shape, tile), buffering_room(job, shape)
    plane_bytes = math.prod(conv.image.shape[2:]) * conv.image.dtype.itemsize
    most, idle = divmod(shape.threads, work.bands * work.strips)
    if 3 * idle > shape.threads:
        return []

    def fullest(run_bytes: int) -> Schedule | None:
        channels = floor_power_of_two(max(run_bytes // plane_bytes, 1))
        for planes in range(most, most // 2, -1):
            images = clamp(planes // channels, 1, conv.batch)
            block = shape._replace(images=images, groups=min(planes // images, conv.channels))
            pairs = zip(buffered_planes(job, block, tile), room, strict=True)
            if all(array.slot * images <= size for array, size in pairs if array and size):
                return block
        return None

    runs = (256, 512, 1024) if job.correlation else (6144,)
    return list(dict.fromkeys(filter(None, map(fullest, runs))))


def _longest_band(tile: StripTile) -> int:
    return max(_LONGEST_BAND, 8 * tile.depth)


def _most_turns(cut: Schedule) -> int:
    return greater(_MOST_TERMS // (cut.band * cut.columns), 1)


def _bands(job: Job, block: Schedule, tile: StripTile) -> list[int]:
    """Lengths that divide the rows about evenly, the longest first."""
    if block.unrolled:
        return [block.unrolled]
    steps = work_of(job, block._replace(band=1), tile).bands
    if block.variants:
        return [ceil_div(steps, ceil_div(steps, block.band))]
    longest = min(steps, _longest_band(tile))
    counts = {ceil_div(steps, max(round(longest * 0.85**power), 1)) for power in range(30)}
    return sorted({ceil_div(steps, count) for count in counts}, reverse=True)


def _turns(job: Job, cut: Schedule, tile: StripTile, resident: int, target: Target) -> list[int]:
    """Just enough turns to leave each SM some whole number of blocks."""
    if not job.correlation and not cut.variants:
        return [1]
    _, _, blockfuls, _, _, channel_blocks = division_of(job, cut, tile)
    loads = [*range(resident + 1), 2 * resident, 4 * resident, blockfuls * channel_blocks]
    counts = {max(load * target.processors // channel_blocks, 1) for load in loads}
    return sorted({min(ceil_div(blockfuls, count), _most_turns(cut)) for count in counts})

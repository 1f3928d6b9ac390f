"""The forward pass and the input gradient: blocks of pixels, past which the panels go."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import CACHE_LINE
from polykern.ops.dense.cpu.tiles import (
    Depth,
    Stretches,
    Tile,
    Walk,
    first_feature,
    multiply,
    repeated,
)
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.fusion import KernelStage, Writer
from polykern.ops.stages.totals import merge

MOST_BLOCK_ROWS, MOST_GATED_DEPTH = 136, 1024

_COSTLY_STAGE = 12
"""One with more instructions runs after a whole block. Its constants would evict the sums."""


class Work(NamedTuple):
    """A task has a group of blocks of rows, and a stretch of panels."""

    rows_per_block: Any
    rows_per_group: Any
    stretches: Stretches
    prefetches: Any
    """1 if each block is to fetch the next one's pixels and results, and otherwise 0."""


class Parts(NamedTuple):
    """The groups of a grouped convolution, and the size of each. Stretches divide them, whole."""

    count: Any
    channels: Any
    features: Any
    vectors: Any


class Gate(NamedTuple):
    """Factors of the source, as (images, channels). No block then has rows of two images."""

    factors: Any
    rows_per_image: Any
    groups_per_image: Any


def _gated(panel: list[kl.Array], factors: kl.In, room: kl.Out, tile: Tile) -> list[kl.Array]:
    (length, register), steps = (panel[0].shape[0], tile.lanes * tile.step), panel[0].shape[0] - 1
    for step in kl.loop(steps):
        factor = repeated(factors.load(step * tile.step, lanes=tile.step), tile.lanes)
        for at, weights in enumerate(panel):
            room.store(at, step, 0, weights.load(step, 0, lanes=register) * factor)
    for at, weights in enumerate(panel):
        room.store(at, steps, 0, weights.load(steps, 0, lanes=register))  # the bias
    return [room[at].restride([length, register], [register, 1]) for at in range(len(panel))]


def _panels(
    work: Work, stretch: kl.Value, parts: Parts | None, features: kl.Index, tile: Tile
) -> Iterator[tuple[kl.Value, list[kl.Value], kl.Index]]:
    """Each one's first vector, the first feature of each of its vectors, and its first channel."""
    stretches = work.stretches
    if parts is None:
        for vector, width in stretches.panels(stretch, tile):
            yield (
                vector,
                [first_feature(vector + at, tile.lanes, features) for at in range(width)],
                0,
            )
        return
    edges = (kl.divmod(edge * parts.count, stretches.number)[0] for edge in (stretch, stretch + 1))
    whole = work._replace(stretches=stretches._replace(number=1))
    for part in kl.loop(*edges):
        for vector, firsts, _ in _panels(whole, 0 * stretch, None, parts.features, tile):
            moved = [part * parts.features + first for first in firsts]
            yield part * parts.vectors + vector, moved, part * parts.channels


@kl.kernel
def register_tiles(
    source: kl.In,
    packed: kl.In,
    operand: kl.In | None,
    dest: kl.Out,
    pixels: Sequence[Walk],
    depth: Depth,
    work: Work,
    parts: Parts | None,
    gate: Gate | None,
    after: KernelStage,
    *,
    tile: Tile,
) -> None:
    """`pixels` locates each row in the source, the destination and the operand.

    The source is flat. The destination and the operand have one axis, along the features.
    """
    group, stretch = kl.divmod(kl.task_id(), work.stretches.number)
    start, lanes, steps = group * work.rows_per_group, tile.lanes, packed.shape[1] - 1
    end = pixels[0].count
    if gate:
        image, own_group = kl.divmod(group, gate.groups_per_image)
        end = (image + 1) * gate.rows_per_image
        start = end - gate.rows_per_image + own_group * work.rows_per_group
        room = kl.local(packed.dtype, max(tile.panels), MOST_GATED_DEPTH + 1, lanes * tile.step)
    stop = kl.minimum(start + work.rows_per_group, end)
    offsets = kl.local(kl.i64, len(pixels), MOST_BLOCK_ROWS + tile.rows)
    waits = after.cost > _COSTLY_STAGE or after.reduction is not None
    real = kl.compute_dtype(packed.dtype)
    held = kl.local(real, MOST_BLOCK_ROWS if waits else 1, max(tile.panels) * lanes)

    def finish(total: kl.Value, row: kl.Index, features: list[kl.Value], writer: Writer) -> None:
        """Takes a row's totals for a whole panel, whose chains of instructions then interleave."""
        other = None
        if operand is not None:
            others = _row(operand, offsets.load(2, row))
            other = kl.concat([others.load(at, lanes=lanes) for at in features])
        results, line = writer(total, other).to(dest.dtype), _row(dest, offsets.load(1, row))
        for at, feature in enumerate(features):
            line.store(feature, results[at * lanes : (at + 1) * lanes])

    for top in kl.loop(start, stop, work.rows_per_block):
        count = kl.minimum(work.rows_per_block, stop - top)
        for at, walk in enumerate(pixels):
            walk.tabulate(top, count, offsets[at])
            # A tile that passes the last row repeats it, and so stores the same values again.
            for extra in range(tile.rows - 1):
                offsets.store(at, count + extra, offsets.load(at, count - 1))
        next_blocks = [
            array.restride([1], [1]).at(walk.offset(top + count * work.prefetches))
            for array, walk in zip((dest, operand), pixels[1:], strict=False)
            if array is not None
        ]
        for vector, features, channel in _panels(work, stretch, parts, dest.shape[0], tile):
            width, own_channels = len(features), source.at(channel)
            panel = [packed[vector + at] for at in range(width)]
            panel = _gated(panel, gate.factors[image], room, tile) if gate else panel
            for first in kl.loop(0, count, tile.rows):
                rows = [own_channels.at(offsets.load(0, first + row)) for row in range(tile.rows)]
                with kl.when(work.prefetches > 0):  # this tile's share, in address order
                    for block in next_blocks:
                        share = block.at((vector * count + first * width) * lanes)
                        line = CACHE_LINE // block.dtype.itemsize
                        for at in range(0, tile.rows * width * lanes, line):
                            share.prefetch(at)
                next_panel = packed[vector + width].at(kl.divmod(first, tile.rows)[0] * steps)
                sweep = tile.rows * tile.step * work.prefetches
                next_rows = rows[0].at(kl.divmod(count, tile.rows)[0] * steps * sweep)

                def fetch(step: kl.Value) -> None:
                    if tile.panels != (1,) and not tile.unrolled:
                        next_panel.prefetch(step, 0)  # noqa: B023
                    if not depth.runs:
                        next_rows.prefetch(step * sweep)  # noqa: B023

                totals = multiply(rows, panel, depth, tile, fetch)
                for at, feature in enumerate(features):
                    writer = None if waits else Writer(after, feature, lanes)
                    for row, own in enumerate(totals):
                        if writer is None:
                            held.store(first + row, at * lanes, own[at])
                        else:
                            finish(own[at], first + row, [feature], writer)
            if after.reduction:
                # LLVM would carry sums of three registers round the loop lane by lane.
                writers = [Writer(after, feature, lanes) for feature in features]
                for place in kl.loop(count):
                    for at, each in enumerate(writers):
                        total = held.load(place, at * lanes, lanes=lanes)
                        finish(total, place, [features[at]], each)
                _add_sums(writers, after, group, features, top > start)
            elif waits:
                writer = Writer(after, features, lanes)
                for place in kl.loop(count):
                    finish(held.load(place, 0, lanes=width * lanes), place, features, writer)


def _add_sums(
    writers: list[Any], stage: Any, group: kl.Value, features: list[kl.Value], is_later: kl.Value
) -> None:
    """Merges a block's sums into its group's. All are loaded first, since vectors may overlap."""
    merged = []
    for writer, feature in zip(writers, features, strict=True):
        so_far = [
            it.load(group, feature, lanes=writer.lanes, mask=is_later) for it in stage.partials
        ]
        merged.append(merge(stage.reduction.totals, so_far, writer.sums.get()))
    for feature, partial in zip(features, merged, strict=True):
        store_partial(stage.partials, group, feature, partial)


def _row(array: kl.Array, offset: kl.Value) -> kl.Array:
    return array.restride([1], [1]).at(offset).restride(array.shape, array.strides)

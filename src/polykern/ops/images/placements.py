"""Where each image lies in memory, and which part of it becomes which part of the result.

A call's placements are an int64 table with a row for each result. Kernels read sizes from it, so
new sizes and boxes compile nothing. It is filled a column at a time, to keep the host's work small.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polykern.core.dtypes import i64
from polykern.core.integers import ceil_div, greater, lesser, round_up
from polykern.core.views import View
from polykern.ops.images.filters import Filter
from polykern.ops.images.geometry import LONGEST_SIDE, Request
from polykern.runtime.keys import holds_sizes

__all__ = ["Request"]  # the name under which programs of format 1 pickled it

NDArray = np.ndarray[Any, Any]

# Columns. Most start a pair: the vertical axis and then the horizontal one.
ADDRESS = 0  # this and STRIDES are for images in a list
SHAPE = 1  # height, width, channels
STRIDES = 4
SOURCE = 7  # in a batch, the image's number less the row's
FACTS = 8  # the columns before this describe the image, and the rest the result
BOX_START = 8
BOX_SIZE = 10
RESIZED = 12
CROP_START = 14  # negative where the result is padded
PITCH = 16  # weights kept for each output: a multiple of TAP_GROUP
TABLE = 18  # where the axis's weights start
FLIP = 20
VERTICAL_FIRST = 21
COLUMNS = 22
FILL = 22  # only in a table that pads: the bits of a float64 for each channel

TAP_GROUP = 4
LONGEST_OVERHANGING_BOX = 1 << 20
"""A filter's weights are summed over the whole box, even where it has no pixels."""


@holds_sizes
class Survey(NamedTuple):
    """What planners know of a table of placements. Sizes are rounded up, so that plans recur."""

    result: tuple[int, int]
    weights: int
    """Entries in the table of weights."""
    pixels: int
    """In a typical box."""
    pads: bool = False
    """Whether a box may overhang its image, or the result its box."""


class Shared(NamedTuple):
    """The one placement of images that are all treated alike, in plain numbers."""

    row: tuple[int, ...]
    fills: tuple[float, ...]

    @property
    def table(self) -> NDArray:
        return with_fills(np.array([self.row]), np.array([self.fills], np.float64))


def _either(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return chosen if condition else otherwise


_PLAIN = SimpleNamespace(
    minimum=lesser, maximum=greater, where=_either, floor=math.floor, ceil=math.ceil, round=round
)
"""NumPy's names for arithmetic on plain numbers."""


def place_one(
    request: Request, height: int, width: int, box: Sequence[int] = (), name: str = "image 0"
) -> tuple[tuple[int, ...], Survey]:
    """`place` for one row, in plain numbers: they are quicker, and a tape can follow them."""
    top, left, *sizes = box or (0, 0, height, width)
    usual = 0 <= top < top + sizes[0] <= height <= LONGEST_SIDE
    if usual := usual and 0 <= left < left + sizes[1] <= width <= LONGEST_SIDE:
        resized = [math.floor(side) for side in request.resized(_PLAIN, *sizes)]
        result = request.result or (resized[0], resized[1])
        margins = [side - wanted for side, wanted in zip(resized, result, strict=True)]
        usual = greater(*resized) <= LONGEST_SIDE and (request.pad or lesser(*margins) >= 0)
    if not usual:
        table = blank(1, height, width)
        survey = place(request, table, np.array([box]) if box else None, lambda _: name)
        return tuple(table[0].tolist()), survey
    starts = [request.crop_start(_PLAIN, margin) if margin else 0 for margin in margins]
    pitches = [
        round_up(_taps(request, *pair), TAP_GROUP) for pair in zip(sizes, resized, strict=True)
    ]
    lengths = [p * lesser(a, b) for p, a, b in zip(pitches, result, resized, strict=True)]
    lost = sizes[0] - resized[0], sizes[1] - resized[1]
    vertical_first = int(request.convention == "pillow" and goes_vertically_first(_PLAIN, *lost))
    facts = 0, height, width, *[0] * (FACTS - 3)
    row = *facts, top, left, *sizes, *resized, *starts, *pitches, 0, lengths[0], 0, vertical_first
    weights, pixels = power_of_two(lengths[0] + lengths[1]), power_of_two(sizes[0] * sizes[1])
    return row, Survey(result, weights, pixels, request.pad)


def _taps(request: Request, size: int, resized: int) -> int:
    """At least `longest_window`, in integers."""
    kind = request.filter
    stretched = ceil_div(greater(size, resized) * kind.stretched_taps, resized)
    return lesser(stretched + kind.fixed_taps, size)


def readers_of_one(request: Request, row: Sequence[int], survey: Survey) -> int:
    """`most_readers` for one row."""
    most = TAP_GROUP
    for axis, outputs in enumerate(survey.result):
        size, resized = row[BOX_SIZE + axis], row[RESIZED + axis]
        readers = (_taps(request, size, resized) + 1) * resized // greater(size - 1, 1) + 2
        most = greater(most, lesser(readers, outputs))
    return power_of_two(most)


def place(
    request: Request,
    table: NDArray,
    boxes: NDArray | None = None,
    name: Callable[[int], str] = "image {}".format,
) -> Survey:
    """Check and complete a table that has SHAPE. `name(row)` says which image an error is about."""
    # Each pair is (2, rows) here, on which NumPy is much quicker than on the table's columns.
    shapes, pads = table[:, SHAPE : SHAPE + 2].T.copy(), request.pad
    found = np.zeros((FLIP - BOX_START, len(table)), np.int64)
    starts, sizes, resized, crop_starts, pitches, firsts = found.reshape(-1, 2, len(table))

    def require(holds: NDArray, rule: str) -> None:
        if np.count_nonzero(holds) < holds.size:
            row = int(np.argmin(holds.all(axis=0)))
            message = rule.format(
                image=name(row),
                first_image=name(0),
                shape=tuple(shapes[:, row].tolist()),
                box=None if boxes is None else tuple(boxes[row].tolist()),
                resized=tuple(resized[:, row].tolist()),
                first=tuple(resized[:, 0].tolist()),
            )
            raise ValueError(f"{request.caller}: {message}")

    require(
        (shapes - 1).view(np.uint64) < LONGEST_SIDE,
        "height and width must be 1 to 2^30, but {image} has size {shape}",
    )
    if boxes is None:
        sizes[:] = shapes
    else:
        corners, extents = boxes.T.copy().reshape(2, 2, -1)
        if boxes.dtype.kind == "f":
            corners, extents = whole_box(np, corners, extents)
        inside = (corners >= 0) & (extents > 0) & (extents <= shapes - corners)
        if np.count_nonzero(inside) < inside.size:
            pads = True
            require(
                inside | (extents > 0) & is_within_reach(np, corners, extents, shapes),
                "a box (top, left, height, width) must be finite, not be empty, and not overhang "
                "by more than 2^20, but {image} has size {shape} and box {box}",
            )
        starts[:], sizes[:] = corners, extents

    if request.stretches:
        resized.T[:] = request.size
    else:
        resized[:] = np.minimum(request.resized(np, *sizes.astype(np.float64)), 2.0**62)
        require(
            resized <= LONGEST_SIDE, "a side must be at most 2^30, but {image} becomes {resized}"
        )
        if not (request.crop or request.pad):
            require(
                resized == resized[:, :1],
                "the results must have one size, but {first_image} becomes {first} and {image} "
                "{resized}; give a crop, pad=True, or size as (height, width)",
            )
    height, width = request.result or resized.max(axis=1).tolist()
    outputs = resized
    if request.crop or request.pad:
        wanted = np.array([[height], [width]])
        outputs, margins = np.minimum(resized, wanted), resized - wanted
        if not request.pad:
            require(
                margins >= 0,
                f"crop {request.crop} is larger than {{image}}, which is resized to {{resized}}; "
                "pad=True fills it out",
            )
        crop_starts[:] = request.crop_start(np, margins)

    pitches[:] = (most_taps(request.filter, sizes, resized) + (TAP_GROUP - 1)) & -TAP_GROUP
    lengths = pitches * outputs
    ends = lengths.cumsum()
    firsts[:] = ends.reshape(2, -1) - lengths
    table[:, BOX_START:FLIP] = found.T
    if request.convention == "pillow":
        table[:, VERTICAL_FIRST] = goes_vertically_first(np, *(sizes - resized))
    pixels = int(sizes[0] @ sizes[1].astype(np.float64)) // len(table)
    return Survey((height, width), power_of_two(int(ends[-1])), power_of_two(pixels), pads)


def whole_box(xp: Any, start: Any, extent: Any) -> tuple[Any, Any]:
    """As Pillow's crop rounds: each edge to the nearest pixel, with ties to even."""
    with np.errstate(invalid="ignore", over="ignore"):
        return xp.round(start), xp.round(start + extent) - xp.round(start)


def is_within_reach(xp: Any, start: Any, extent: Any, side: Any) -> Any:
    low, high = -LONGEST_OVERHANGING_BOX, side + LONGEST_OVERHANGING_BOX
    return (start >= low) & (start <= high) & (extent <= high - start)


def goes_vertically_first(xp: Any, rows_lost: Any, columns_lost: Any) -> Any:
    """Pillow 13's choice."""
    return rows_lost > xp.maximum(2 * columns_lost, 0)


def longest_window(xp: Any, kind: Filter, size: Any, resized: Any) -> Any:
    # Rounding may move a window's ends apart by far less than the last term.
    stretched = xp.maximum(size / resized, 1.0) * kind.stretched_taps + (kind.fixed_taps + 1e-5)
    return xp.minimum(stretched, size)


def most_taps(kind: Filter, sizes: NDArray, resized: NDArray) -> NDArray:
    return np.asarray(longest_window(np, kind, sizes, resized).astype(np.int64))


def most_readers(request: Request, table: NDArray, survey: Survey) -> int:
    """How many outputs along an axis can depend on one source pixel: the gradient's window."""
    sizes, resized = table[:, BOX_SIZE : BOX_SIZE + 2], table[:, RESIZED : RESIZED + 2]
    outputs_a_pixel = resized / np.maximum(sizes - 1, 1)
    readers = (most_taps(request.filter, sizes, resized) + 1) * outputs_a_pixel + 2
    return max(TAP_GROUP, power_of_two(int(np.minimum(readers, survey.result).max())))


def blank(count: int, height: int = 0, width: int = 0) -> NDArray:
    table = np.zeros((count, COLUMNS), np.int64)
    table[:, SHAPE : SHAPE + 2] = height, width
    return table


def with_fills(table: NDArray, fills: NDArray) -> NDArray:
    """`fills` is float64, with a column for each channel, and a row for each placement or one."""
    wider = np.empty((len(table), COLUMNS + fills.shape[-1]), np.int64)
    wider[:, :COLUMNS], wider[:, FILL:] = table, fills.view(np.int64)
    return wider


def as_table(placements: View) -> View:
    """Those that a kernel completes are pairs of int32, since JAX would narrow int64."""
    if placements.dtype is i64:
        return placements
    rows, columns = placements.shape[0], placements.shape[1] // 2
    return replace(placements, dtype=i64, shape=(rows, columns), strides=(columns, 1))


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

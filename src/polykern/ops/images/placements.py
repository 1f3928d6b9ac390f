"""Where each image lies in memory, and which part of it becomes which part of the result.

A call's placements are an int64 table with a row for each image. Kernels read sizes from it, so new
sizes and boxes compile nothing. It is filled a column at a time, to keep the host's work small.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from polykern.core import options
from polykern.ops.images.filters import CONVENTIONS, FILTERS, METHODS, Filter

NDArray = np.ndarray[Any, Any]

# Columns. Most start a pair: the vertical axis and then the horizontal one.
ADDRESS = 0  # this, SHAPE and STRIDES are for images in a list
SHAPE = 1  # height, width, channels
STRIDES = 4
BOX_START = 7
BOX_SIZE = 9
RESIZED = 11
CROP_START = 13
PITCH = 15  # weights kept for each output: a multiple of TAP_GROUP
TABLE = 17  # where the axis's weights start
FLIP = 19
VERTICAL_FIRST = 20
COLUMNS = 21

TAP_GROUP = 4
LONGEST_SIDE = 1 << 30


class Request(NamedTuple):
    """The options that decide the pixels, checked."""

    caller: str
    size: int | tuple[int, int]
    crop: tuple[int, int] | None
    method: str
    convention: str

    @classmethod
    def of(cls, caller: str, size: Any, crop: Any, method: Any, convention: Any) -> Request:
        method = options.choice(caller, "method", method, METHODS)
        convention = options.choice(caller, "convention", convention, CONVENTIONS)
        if method not in FILTERS[convention]:
            raise ValueError(
                f"{caller}: convention {convention!r} has only method 'bilinear', got {method!r}"
            )
        if crop is not None:
            crop = _sides(caller, "crop", crop)
            crop = (crop, crop) if isinstance(crop, int) else crop
        return cls(caller, _sides(caller, "size", size), crop, method, convention)

    @property
    def filter(self) -> Filter:
        return FILTERS[self.convention][self.method]


def _sides(caller: str, name: str, value: Any) -> int | tuple[int, int]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    given = value if isinstance(value, tuple | list) else (value,)
    if len(given) not in (1, 2):
        raise ValueError(f"{caller}: {name} must be an integer or (height, width), got {value!r}")
    sides = [options.integer(caller, name, side, 1, LONGEST_SIDE) for side in given]
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


class Survey(NamedTuple):
    """What planners know of a table of placements. Sizes are rounded up, so that plans recur."""

    result: tuple[int, int]
    weights: int
    """Entries in the table of weights."""
    pixels: int
    """In a typical box."""


def place(
    request: Request, table: NDArray, boxes: NDArray | None = None, numbered: bool = True
) -> Survey:
    """Check and complete a table that has SHAPE. Errors name the image if `numbered`."""
    shapes, sizes = table[:, SHAPE : SHAPE + 2], table[:, BOX_SIZE : BOX_SIZE + 2]
    resized = table[:, RESIZED : RESIZED + 2]

    def require(holds: NDArray, rule: str) -> None:
        if np.count_nonzero(holds) < holds.size:
            image = int(np.argmin(holds.reshape(len(table), -1).all(axis=1)))
            message = rule.format(
                image=f"image {image}" if numbered else "the image",
                shape=tuple(shapes[image].tolist()),
                box=None if boxes is None else tuple(boxes[image].tolist()),
                resized=tuple(resized[image].tolist()),
                first=tuple(resized[0].tolist()),
            )
            raise ValueError(f"{request.caller}: {message}")

    require(
        (shapes - 1).view(np.uint64) < LONGEST_SIDE,
        "height and width must be 1 to 2^30, but {image} has size {shape}",
    )
    if boxes is None:
        sizes[:] = shapes
    else:
        starts, extents = boxes[:, :2], boxes[:, 2:]
        require(
            (starts >= 0) & (extents > 0) & (extents <= shapes - starts),
            "a box (top, left, height, width) must lie inside its image and not be empty, "
            "but {image} has size {shape} and box {box}",
        )
        table[:, BOX_START : BOX_START + 4] = boxes

    if isinstance(request.size, int):
        resized[:] = sizes * request.size // np.minimum(sizes[:, :1], sizes[:, 1:])
        require(
            resized <= LONGEST_SIDE, "a side must be at most 2^30, but {image} becomes {resized}"
        )
        if request.crop is None:
            require(
                resized == resized[0],
                "the results must have one size, but image 0 becomes {first} and {image} "
                "{resized}; give a crop, or size as (height, width)",
            )
    else:
        resized[:] = request.size
    height, width = request.crop or resized[0].tolist()
    result = np.array((height, width))
    if request.crop is not None:
        margins = resized - result
        require(
            margins >= 0,
            f"crop {request.crop} is larger than {{image}}, which is resized to {{resized}}",
        )
        # Half the margin, with ties to even as in torchvision.
        table[:, CROP_START : CROP_START + 2] = (margins + (margins >> 1 & 1)) >> 1

    if request.convention == "pillow":
        shrinks = sizes - resized
        table[:, VERTICAL_FIRST] = shrinks[:, 0] > np.maximum(2 * shrinks[:, 1], 0)
    pitches = (most_taps(request.filter, sizes, resized) + (TAP_GROUP - 1)) & -TAP_GROUP
    lengths = pitches * result
    ends = lengths.cumsum()
    table[:, PITCH : PITCH + 2] = pitches
    table[:, TABLE : TABLE + 2] = ends.reshape(-1, 2) - lengths
    pixels = int(sizes[:, 0] @ sizes[:, 1].astype(np.float64)) // len(table)
    return Survey((height, width), _power_of_two(int(ends[-1])), _power_of_two(pixels))


def most_taps(kind: Filter, sizes: NDArray, resized: NDArray) -> NDArray:
    # Rounding may move a window's ends apart by far less than the last term.
    stretched = np.maximum(sizes / resized, 1.0) * kind.stretched_taps + (kind.fixed_taps + 1e-5)
    return np.asarray(np.minimum(stretched, sizes).astype(np.int64))


def most_readers(request: Request, table: NDArray, survey: Survey) -> int:
    """How many outputs along an axis can depend on one source pixel: the gradient's window."""
    sizes, resized = table[:, BOX_SIZE : BOX_SIZE + 2], table[:, RESIZED : RESIZED + 2]
    outputs_a_pixel = resized / np.maximum(sizes - 1, 1)
    readers = (most_taps(request.filter, sizes, resized) + 1) * outputs_a_pixel + 2
    return max(TAP_GROUP, _power_of_two(int(np.minimum(readers, survey.result).max())))


def blank(count: int, height: int = 0, width: int = 0) -> NDArray:
    table = np.zeros((count, COLUMNS), np.int64)
    table[:, SHAPE : SHAPE + 2] = height, width
    return table


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()

"""A letterbox as a call of preprocess, and the numbers that map its points back to the image."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from polykern.core import options
from polykern.core.dtypes import DType, u8
from polykern.ops.images import placements as column
from polykern.ops.images.gathering import Gathered
from polykern.ops.images.geometry import Request, sides
from polykern.ops.images.pipeline import Placed, place_all
from polykern.ops.images.placements import NDArray
from polykern.ops.images.scaling import scale_of

_GREY = 114
_MOST_REMEMBERED = 1024


def request(size: Any, upscale: Any, center: Any, method: Any, convention: Any) -> Request:
    given = size, upscale, center, method, convention
    is_plain = {*map(type, given)} <= {int, bool, str}
    return (_request if is_plain else _request.__wrapped__)(*given)


@functools.lru_cache(64, typed=True)
def _request(size: Any, upscale: Any, center: Any, method: Any, convention: Any) -> Request:
    if upscale not in (False, True):
        raise TypeError(f"letterbox: upscale must be True or False, got {upscale!r}")
    size, fit = sides("letterbox", "size", size), "contain" if upscale else "shrink"
    size = (size, size) if isinstance(size, int) else size
    how = {"fit": fit, "pad": True, "center": center, "rounding": "ultralytics"}
    return Request.of("letterbox", size, size, method, convention, **how)


def grey(pixels: DType, scale: Any) -> float:
    if pixels is u8:
        return _GREY
    level = _GREY / 255 / (scale_of("letterbox", scale, pixels) or 1)
    return float(level if pixels.is_float else np.clip(round(level), *pixels.limits))


def trimmed(whole: Request, boxes: NDArray, stride: Any) -> Request:
    """With as little padding as boxes of these heights and widths and the stride allow."""
    stride = options.integer("letterbox", "stride", stride, 1)
    if not len(boxes):
        return whole
    resized = np.array(whole.resized(np, *boxes.T.astype(np.float64))).max(axis=1).astype(np.int64)
    height, width = (resized + (np.array(whole.crop) - resized) % stride).tolist()
    return whole._replace(crop=(height, width))


@functools.lru_cache(1024, typed=True)
def of_batch(whole: Request, height: int, width: int, stride: Any) -> tuple[Request, list[NDArray]]:
    """For images of one size: the request, and the mapping of one image."""
    row, _ = column.place_one(whole, height, width, name="the image")
    if stride is not None:
        whole = trimmed(whole, np.array([[height, width]]), stride)
        row, _ = column.place_one(whole, height, width)
    return whole, mapping(np.array([row]))


def place(images: Gathered, whole: Request, stride: Any, **parameters: Any) -> Placed:
    placed = place_all(images, whole, on_host=True, **parameters)
    if stride is None:
        return placed
    boxes = placed.table[:, column.BOX_SIZE : column.BOX_SIZE + 2]
    return place_all(images, trimmed(whole, boxes, stride), on_host=True, **parameters)


def place_whole(
    images: Gathered, whole: Request, stride: Any, fill: float
) -> tuple[Placed, list[NDArray]]:
    """`place` and `mapping` for whole images, remembered: cameras bring the same sizes again."""
    find = _of_sizes if len(images.table) <= _MOST_REMEMBERED else _of_sizes.__wrapped__
    sizes = images.sides.tobytes()
    known, mappings = find(whole, sizes, stride, fill, images.front, images.dtype, images.channels)
    table = known.table.copy()
    table[:, : column.FACTS] = images.table[:, : column.FACTS]
    return Placed(known.request, table, known.survey), [each.copy() for each in mappings]


@functools.lru_cache(32, typed=True)
def _of_sizes(
    whole: Request, sizes: bytes, stride: Any, fill: float, front: Any, dtype: DType, channels: int
) -> tuple[Placed, list[NDArray]]:
    sides = np.frombuffer(sizes, np.int64).reshape(-1, 2)
    images = Gathered(front, column.blank(len(sides)), dtype, channels, [None])
    images.sides[:] = sides
    placed = place(images, whole, stride, fill=fill)
    return placed, mapping(placed.table)


def mapping(table: NDArray) -> list[NDArray]:
    """The scales and the offsets."""
    sizes, resized, starts = (
        table[:, at : at + 2] for at in (column.BOX_SIZE, column.RESIZED, column.CROP_START)
    )
    return [(resized / sizes).astype(np.float32), (-starts).astype(np.int32)]

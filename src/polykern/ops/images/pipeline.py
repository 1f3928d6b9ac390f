"""preprocess with a placement for each result: from gathered images and parameters to launches."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from polykern.core.dtypes import u8, u16
from polykern.ops.images import op, parameters, pictures
from polykern.ops.images import placements as column
from polykern.ops.images.colors import adjust_colors
from polykern.ops.images.gathering import Gathered, dtypes_of, located
from polykern.ops.images.geometry import Request
from polykern.ops.images.parameters import Unread
from polykern.ops.images.placements import (
    NDArray,
    Survey,
    blank,
    most_readers,
    place,
    place_one,
    with_fills,
)
from polykern.ops.images.placing import place_on_device, survey_unseen
from polykern.runtime.keys import frozen_options

_UNSURVEYED = Survey((0, 0), 0, 0)


@dataclass(slots=True)
class Placed:
    """A call's placements, as far as the host can complete them."""

    request: Request
    table: NDArray
    survey: Survey
    sources: NDArray | None = None
    """Each row's among those of the images, if it is not the same."""
    unread: tuple[Any, Any, Any] = (None, None, None)
    """The boxes, sources and flips that stay on the device."""
    longest: int = 0
    """The longest side that a box there may have."""
    picks: bool = False
    """Whether the call chose among the images, so that even one image gives a batch."""

    @property
    def readers(self) -> int:
        if self.unread[0] is None and len(self.table):
            return most_readers(self.request, self.table, self.survey)
        return max(column.power_of_two(max(self.survey.result)), column.TAP_GROUP)

    def on_device(self, images: Gathered, rows: slice | NDArray = slice(None)) -> Any:
        front, like = images.front, images.arrays[0]
        if self.unread[0] is None and self.unread[2] is None:
            return front.from_host(self.table[rows], like, wait=False)
        table = front.from_host(self.table, like, wait=False)
        facts = None if self.unread[1] is None else front.from_host(images.table, like, wait=False)
        options = {"request": self.request, "longest": self.longest}
        whole = place_on_device(
            table, facts, *self.unread, frames=math.prod(images.frames), **options
        )
        return whole if isinstance(rows, slice) and rows.stop is None else whole[rows]


def place_all(
    images: Gathered,
    request: Request,
    boxes: Any = None,
    flip: Any = None,
    sources: Any = None,
    fill: Any = 0,
    on_host: bool = False,
) -> Placed:
    """With `on_host`, boxes and sources are read wherever they are."""
    caller, frames, count = request.caller, math.prod(images.frames), images.count
    like, picks = images.arrays[0], sources is not None
    # Only the host can find a result's size, or tell a library which images of a list to take.
    beside = None if on_host or boxes is None or request.result is None else like
    if boxes is not None:
        boxes = parameters.fetch(f"{caller}: boxes must be {parameters.BOX[2]}", boxes, beside)
    if picks:
        beside = None if images.listed and _is_tracked(images) else beside
        sources = parameters.fetch(f"{caller}: sources must be integers", sources, beside)
        counts = [*sources.shape[:1], *(() if boxes is None else boxes.shape[:-1]), 1]
        count = counts[0]
        parameters.per_result(caller, "sources", sources, count, parameters.SOURCE)
    elif boxes is not None and boxes.shape[0:1] == (0,):
        count, sources, picks = 0, np.zeros(0, np.int64), True
    if boxes is not None:
        parameters.per_result(caller, "boxes", boxes, count, parameters.BOX)

    table, chosen = images.table, None
    if isinstance(sources, np.ndarray):
        sources = np.broadcast_to(sources, count)
        parameters.check_sources(caller, sources, images.count)
        chosen = (sources.astype(np.int64)[:, None] * frames + np.arange(frames)).ravel()
        table = table[chosen]
        table[:, column.SOURCE] = chosen - np.arange(len(chosen))
    elif picks:
        table = blank(count * frames)

    def name(row: int) -> str:
        if chosen is None:
            return f"image {row // frames}"
        return f"image {chosen[row] // frames}, for box {row // frames},"

    def for_rows(values: NDArray, rank_of_one: int) -> NDArray:
        return values.repeat(frames, 0) if values.ndim > rank_of_one and frames > 1 else values

    placed = Placed(request, table, _UNSURVEYED, chosen, picks=picks)
    if count == 0:
        whole = place(request, images.table[:1].copy()) if len(images.table) else None
        placed.survey = Survey(request.result or (whole.result if whole else (0, 0)), 0, 0)
    elif isinstance(boxes, Unread) or isinstance(sources, Unread):
        _leave_to_device(placed, images, boxes, sources)
    elif len(table) == 1 and chosen is None and (boxes is None or boxes.dtype.kind == "i"):
        box = () if boxes is None else tuple(boxes.ravel().tolist())
        height, width = table[0, column.SHAPE : column.SHAPE + 2].tolist()
        table[0, column.FACTS :], placed.survey = _place_alone(request, height, width, box)
    else:
        if boxes is not None:
            boxes = boxes.astype(np.float64 if boxes.dtype.kind == "f" else np.int64, copy=False)
            boxes = (
                for_rows(boxes, 1) if boxes.ndim == 2 else np.broadcast_to(boxes, (len(table), 4))
            )
        placed.survey = place(request, table, boxes, name)

    if flip is not None:
        flip = parameters.fetch(f"{caller}: flip must be bools", flip, like)
        parameters.per_result(caller, "flip", flip, count, parameters.FLIP)
        if isinstance(flip, Unread):
            placed.unread = (*placed.unread[:2], flip.array)
        else:
            table[:, column.FLIP] = for_rows(flip, 0) != 0
    if placed.survey.pads or type(fill) is not int or fill:
        fills = parameters.fills(caller, fill, count, images.channels, images.dtype)
        if placed.survey.pads:
            placed.table = with_fills(table, for_rows(fills, 1) if len(fills) > 1 else fills)
    return placed


def _leave_to_device(placed: Placed, images: Gathered, boxes: Any, sources: Any) -> None:
    request = placed.request
    if not images.count:
        raise ValueError(f"{request.caller}: there are boxes, but no images")
    # What does not depend on the boxes is checked all the same.
    place(request._replace(size=(1, 1), crop=None, fit="stretch"), images.table.copy())
    tallest, widest = images.sides.max(axis=0).tolist()
    placed.survey, placed.longest = survey_unseen(request, len(placed.table), tallest, widest)
    if not isinstance(boxes, Unread):
        boxes = images.front.from_host(boxes.astype(np.float64), images.arrays[0], wait=False)
    arrays = [each.array if isinstance(each, Unread) else each for each in (boxes, sources)]
    placed.unread = arrays[0], arrays[1] if isinstance(sources, Unread) else None, None


@functools.lru_cache(4096)
def _place_alone(
    request: Request, height: int, width: int, box: tuple[int, ...]
) -> tuple[NDArray, Survey]:
    """A data loader brings one image at a time, and most sizes come again."""
    row, survey = place_one(request, height, width, box)
    return np.array(row[column.FACTS :]), survey


def _is_tracked(images: Gathered) -> bool:
    """Whether the library must see the images: to differentiate them, or as it hides addresses."""
    front = images.front
    if not front.has_addresses:
        return images.dtype.is_float or images.listed is not None
    return images.dtype.is_float and any(
        getattr(array, "requires_grad", False) or front.has_tangent(array)
        for array in images.arrays
    )


def run(images: Gathered, placed: Placed, color: Any, finish: dict[str, Any]) -> Any:
    """`finish` has the mean, std, scale, dtype and channels_last."""
    frames = math.prod(images.frames)
    count, caller = len(placed.table) // frames, placed.request.caller
    if images.pictures and count:
        images = _resized_as_pillow_does(images, placed)
    if color is None:
        result = _resampled(images, placed, finish)
    else:
        like = images.arrays[0]
        steps, rounds = parameters.color_steps(caller, color, count, like)
        op.check_colorable(caller, images.dtype, images.channels)
        _check_finish(caller, images.channels, **frozen_options(adjust_colors, finish))
        pixels = _resampled(images, placed, {"dtype": "uint8"})
        if isinstance(steps, np.ndarray):
            steps = images.front.from_host(steps, pixels, wait=False)
        result = adjust_colors(pixels, steps, frames=frames, rounds=rounds, **finish)
    if images.frames:
        return result.reshape((count, *images.frames, *result.shape[1:]))
    return result[0] if images.single and not placed.picks else result


@functools.lru_cache(64, typed=True)
def _check_finish(caller: str, channels: int, **finish: Any) -> None:
    """So that an error comes before the first launch."""
    op.statistics_of(caller, u8, channels, finish)


def _resampled(images: Gathered, placed: Placed, finish: dict[str, Any]) -> Any:
    tracked, front = _is_tracked(images), images.front
    options = {
        "request": placed.request,
        "placed": (placed.survey, placed.readers if tracked and images.dtype.is_float else 0),
        "data_format": "channels_last" if images.last else "channels_first",
        **finish,
    }
    if images.listed is None:
        (batch,) = images.arrays
        if tracked and placed.picks:
            batch, placed = _taken(images, placed)
        return op.preprocess(batch, placed.on_device(images), **options)
    arrays = images.arrays
    if placed.sources is not None and tracked:
        arrays = [arrays[source] for source in placed.sources.tolist()]
        placed.table[:, column.SOURCE] = 0
    if not front.has_addresses:
        return _one_at_a_time(images, arrays, placed, options)
    if dtypes := dtypes_of(images):
        return _depth_by_depth(images, placed, dtypes, options)
    placements = placed.on_device(images)
    return op.preprocess(
        None, placements, *(arrays if tracked else ()), listed=images.listed, **options
    )


def _taken(images: Gathered, placed: Placed) -> tuple[Any, Placed]:
    """A copy of each box's image, by which the library adds up the boxes' gradients."""
    (batch,), (boxes, sources, flip) = images.arrays, placed.unread
    placed.table[:, column.SOURCE] = 0
    if sources is None:
        return batch[images.front.from_host(np.asarray(placed.sources, np.int32), batch)], placed
    placed.table[:, : column.SOURCE] = images.table[0, : column.SOURCE]
    placed.unread, count = (boxes, None, flip), len(placed.table) // math.prod(images.frames)
    clips = batch.reshape((images.count, -1, *batch.shape[1:]))
    each = sources.clip(0, images.count - 1) + images.front.from_host(
        np.zeros(count, np.int32), batch
    )
    return clips[each].reshape((-1, *batch.shape[1:])), placed


def _one_at_a_time(images: Gathered, arrays: list[Any], placed: Placed, options: Any) -> Any:
    """For a library whose arrays have no addresses to list in the placements."""
    if not arrays:
        return op.preprocess(images.arrays[0][None], placed.on_device(images), **options)
    results = [
        op.preprocess(image, placed.on_device(images, slice(row, row + 1)), **options)
        for row, image in enumerate(arrays)
    ]
    return results[0].__array_namespace__().stack(results)


def _depth_by_depth(images: Gathered, placed: Placed, dtypes: list[Any], options: Any) -> Any:
    """Pillow images of 8 bits and deeper ones in one list."""
    assert images.listed is not None
    of_rows = dtypes if placed.sources is None else [dtypes[at] for at in placed.sources]
    result = None
    for dtype in dict.fromkeys(of_rows or dtypes):
        rows = np.flatnonzero([each is dtype for each in of_rows])
        listed = images.listed._replace(dtype=dtype)
        if (images.dtype, dtype) == (u8, u16):
            placed.table[:, column.FILL :].view(np.float64)[rows] *= 65535 / 255
        part = op.preprocess(None, placed.on_device(images, rows), listed=listed, **options)
        if result is None:
            result = np.empty_like(part, shape=(len(of_rows), *part.shape[1:]))
        result[rows] = part
    return result


def _resized_as_pillow_does(images: Gathered, placed: Placed) -> Gathered:
    """Resize each box by itself, with regard to its mode. The placements then only copy it."""
    request, table, arrays = placed.request, placed.table, []
    sources = range(len(table)) if placed.sources is None else placed.sources.tolist()
    for source, row in zip(sources, table, strict=True):
        picture, box = images.pictures[source], row[column.BOX_START : column.RESIZED].tolist()
        if box != [0, 0, picture.height, picture.width]:
            fill = row[column.FILL :].view(np.float64)
            picture = pictures.cut(picture, box, fill if len(fill) else np.zeros(images.channels))
        size = tuple(row[column.RESIZED : column.RESIZED + 2].tolist())
        resize = functools.partial(op.resize, size=size)
        arrays.append(pictures.resized(picture, resize, request.method, request.convention))
    resized = located(arrays, request.caller)
    table[:, : column.FACTS] = resized.table[:, : column.FACTS]
    table[:, column.BOX_START : column.BOX_SIZE] = table[:, column.VERTICAL_FIRST, None] = 0
    table[:, column.BOX_SIZE : column.RESIZED] = table[:, column.RESIZED : column.CROP_START]
    placed.sources, resized.single, resized.dtype = None, images.single, images.dtype
    return resized

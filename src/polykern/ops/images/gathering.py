"""Turning what preprocess is given (lists, Pillow images, boxes, flips) into placements."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from polykern.lang.kernels import NARROW_INDEX_LIMIT
from polykern.ops.images import placements as column
from polykern.ops.images.op import preprocess
from polykern.ops.images.pictures import as_array, is_pillow
from polykern.ops.images.placements import NDArray, Request, Survey, blank, most_readers, place
from polykern.ops.images.resampling import Listed
from polykern.runtime import frontend
from polykern.runtime.frontend import Frontend

_FACTS = 7  # of each located image: its address, shape and strides


def preprocess_each(images: Any, boxes: Any, flip: Any, options: dict[str, Any]) -> Any:
    """preprocess, with a placement for each image."""
    if isinstance(images, list | tuple):
        arrays, table, listed = locate(images)
        front = _frontend_of(arrays[0])
        tracks = listed.dtype.is_float and (not front.has_addresses or _differentiated(arrays))
        placed = _complete(options["request"], table, boxes, flip, tracks)
        if not front.has_addresses:
            return _one_at_a_time(front, arrays, table, {"placed": placed, **options})
        placements = front.from_host(table, arrays[0], wait=False)
        tracked = arrays if tracks else ()
        return preprocess(None, placements, *tracked, placed=placed, listed=listed, **options)

    if is_pillow(images):  # as a list, since its size is likely new and would need a plan
        return preprocess_each([images], boxes, flip, options)[0]
    front, shape = _frontend_of(images), images.shape
    if len(shape) not in (3, 4) or 0 in shape[:-3]:  # the operator deals with these
        return preprocess(images, **options)
    tracks = not front.has_addresses or getattr(images, "requires_grad", False)
    placements, placed = place_batch(options["request"], shape, images, boxes, flip, tracks)
    return preprocess(images, placements, placed=placed, **options)


def place_batch(
    request: Request, shape: Sequence[int], like: Any, boxes: Any, flip: Any, differentiable: bool
) -> tuple[Any, tuple[Survey, int]]:
    """The placements of a batch or one image, on the device of `like`, and what placed them."""
    table = blank(shape[0] if len(shape) == 4 else 1, *shape[-3:-1])
    placed = _complete(request, table, boxes, flip, differentiable)
    return _frontend_of(like).from_host(table, like, wait=False), placed


def _one_at_a_time(front: Frontend, images: list[Any], table: NDArray, options: Any) -> Any:
    """For a library whose arrays have no addresses to list in the placements."""
    results = [
        preprocess(image, front.from_host(table[number : number + 1], image), **options)
        for number, image in enumerate(images)
    ]
    return results[0].__array_namespace__().stack(results)


def _differentiated(arrays: Sequence[Any]) -> bool:
    """Whether autograd must see a list, to record its images or their tangents."""
    has_tangent = _frontend_of(arrays[0]).has_tangent
    return any(getattr(array, "requires_grad", False) or has_tangent(array) for array in arrays)


def _frontend_of(image: Any) -> Frontend:
    return frontend.find("preprocess", [image])


def locate(images: Sequence[Any]) -> tuple[list[Any], NDArray, Listed]:
    """The arrays, which must outlive the launch, the start of their placements, and their kind."""
    if not images:
        raise ValueError("preprocess: a list of images must not be empty; a batch may be")
    if any(map(is_pillow, {type(image): image for image in images}.values())):
        images = [as_array(image) for image in images]
    front = _frontend_of(images[0])
    try:
        device = getattr(images[0], "device", None)  # CuPy's cannot be hashed
        kinds = {(type(x), x.ndim, x.dtype, getattr(x, "device", None) == device) for x in images}
    except AttributeError:
        kinds = set()
    if len(kinds) != 1 or images[0].ndim != 3:
        _check_alike(front, images)
    arrays, facts = front.locate(preprocess, images)
    table = blank(len(arrays))
    table[:, :_FACTS] = np.fromiter(facts, np.int64, len(facts)).reshape(-1, _FACTS)
    channels = facts[column.SHAPE + 2 :: _FACTS]
    if len(set(channels)) > 1:
        odd = next(number for number, count in enumerate(channels) if count != channels[0])
        raise ValueError(
            f"preprocess: the images must have one number of channels, but image 0 has "
            f"{channels[0]} and image {odd} has {channels[odd]}"
        )
    most = [max(map(abs, facts[fact::_FACTS])) for fact in range(column.SHAPE, _FACTS)]
    reach = sum(map(operator.mul, most[:3], most[3:]))
    dtype = front.view("images", arrays[0]).dtype
    return arrays, table, Listed(dtype, channels[0], reach >= NARROW_INDEX_LIMIT)


def _check_alike(front: Frontend, images: Sequence[Any]) -> None:
    first = images[0]
    for number, image in enumerate(images):
        if not front.owns(image):
            raise TypeError(
                f"preprocess: image {number} must be a {front.name} array like image 0, "
                f"got {type(image).__name__}"
            )
        if image.ndim != 3:
            raise ValueError(
                f"preprocess: image {number} must have shape (H, W, C), got {tuple(image.shape)}"
            )
        for error, name in ((TypeError, "dtype"), (ValueError, "device")):
            checked = name == "dtype" or front.has_addresses
            if checked and getattr(image, name, None) != getattr(first, name, None):
                raise error(
                    f"preprocess: the images must have one {name}, but image 0 has "
                    f"{getattr(first, name)} and image {number} has {getattr(image, name)}"
                )


def _complete(
    request: Request, table: NDArray, boxes: Any, flip: Any, differentiable: bool
) -> tuple[Survey, int]:
    """Add the boxes and flips to placements, and work out the rest."""
    count = len(table)
    if boxes is not None:
        what = "four integers (top, left, height, width)"
        given = _per_image("boxes", boxes, count, (4,), "ui", what).astype(np.int64)
        boxes = given if given.ndim == 2 else np.broadcast_to(given, (count, 4))
    if boxes is None and count == 1:
        row, survey = _place_alone(request, *table[0, column.SHAPE : column.SHAPE + 2].tolist())
        table[:, _FACTS:] = row
    else:
        survey = place(request, table, boxes)
    if flip is not None:
        table[:, column.FLIP] = _per_image("flip", flip, count, (), "bui", "a bool") != 0
    return survey, most_readers(request, table, survey) if differentiable else 0


@functools.lru_cache(4096)
def _place_alone(request: Request, height: int, width: int) -> tuple[NDArray, Survey]:
    """A data loader brings one image at a time, and most sizes come again."""
    table = blank(1, height, width)
    return table[:, _FACTS:], place(request, table)


def _per_image(
    name: str, given: Any, count: int, shape: tuple[int, ...], kinds: str, what: str
) -> NDArray:
    rule = f"preprocess: {name} must be {what}, for all {count} images or for each"
    is_array = any(hasattr(given, mark) for mark in ("__dlpack__", "device", "strides"))
    if is_array and not isinstance(given, np.ndarray | np.generic | memoryview):
        given = _frontend_of(given).to_host(given)
    try:
        values = np.asarray(given)
    except ValueError:
        raise ValueError(f"{rule}, got {given!r}") from None
    if values.shape not in (shape, (count, *shape)):
        raise ValueError(f"{rule}, got shape {values.shape}")
    if values.dtype.kind not in kinds:
        raise TypeError(f"{rule}, got dtype {values.dtype}")
    return values

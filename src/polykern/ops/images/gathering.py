"""Turning what preprocess is given (lists, Pillow images, boxes, flips) into placements."""

from __future__ import annotations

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


def on_host(values: Any) -> Any:
    """A tensor's values as nested lists, and anything else as it is."""
    return values.tolist() if hasattr(values, "tolist") else values


def frontend_of(image: Any) -> Frontend:
    return frontend.BY_TYPE.get(type(image)) or frontend.find("preprocess", [image])


def locate_list(images: Sequence[Any]) -> tuple[list[Any], NDArray, Listed]:
    """The arrays, which must outlive the launch, the start of their placements, and their kind."""
    if not images:
        raise ValueError("preprocess: a list of images must not be empty; a batch may be")
    if any(map(is_pillow, {type(image): image for image in images}.values())):
        images = [as_array(image) for image in images]
    front = frontend_of(images[0])
    try:
        kinds = {(type(image), image.ndim, image.dtype, image.device) for image in images}
    except AttributeError:
        kinds = set()
    if len(kinds) != 1 or images[0].ndim != 3:
        _check_alike(front, images)
    arrays, facts = front.locate(preprocess, images)
    table = blank(len(arrays))
    table[:, :_FACTS] = np.fromiter(facts, np.int64, len(facts)).reshape(-1, _FACTS)
    channels = table[:, column.SHAPE + 2]
    if (mixed := channels != channels[0]).any():
        raise ValueError(
            f"preprocess: the images must have one number of channels, but image 0 has "
            f"{channels[0]} and image {mixed.argmax()} has {channels[mixed.argmax()]}"
        )
    most = abs(table[:, column.SHAPE : _FACTS]).max(axis=0).tolist()
    reach = sum(size * stride for size, stride in zip(most[:3], most[3:], strict=True))
    dtype = front.view("images", arrays[0]).dtype
    return arrays, table, Listed(dtype, most[2], reach >= NARROW_INDEX_LIMIT)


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
            if getattr(image, name) != getattr(first, name):
                raise error(
                    f"preprocess: the images must have one {name}, but image 0 has "
                    f"{getattr(first, name)} and image {number} has {getattr(image, name)}"
                )


def complete(
    request: Request, table: NDArray, boxes: Any, flip: Any, differentiable: bool
) -> tuple[Survey, int]:
    """Add the boxes and flips to placements, and work out the rest."""
    count = len(table)
    if flip is not None:
        table[:, column.FLIP] = _per_image("flip", flip, count, (), "bui", "a bool") != 0
    if boxes is not None:
        what = "four integers (top, left, height, width)"
        given = _per_image("boxes", boxes, count, (4,), "ui", what)
        boxes = np.broadcast_to(given.astype(np.int64), (count, 4))
    survey = place(request, table, boxes)
    return survey, most_readers(request, table, survey) if differentiable else 0


def _per_image(
    name: str, given: Any, count: int, shape: tuple[int, ...], kinds: str, what: str
) -> NDArray:
    rule = f"preprocess: {name} must be {what}, for all {count} images or for each"
    if hasattr(given, "device") and not isinstance(given, np.ndarray | np.generic):
        given = frontend_of(given).to_host(given)
    try:
        values = np.asarray(given)
    except ValueError:
        raise ValueError(f"{rule}, got {given!r}") from None
    if values.shape not in (shape, (count, *shape)):
        raise ValueError(f"{rule}, got shape {values.shape}")
    if values.dtype.kind not in kinds:
        raise TypeError(f"{rule}, got dtype {values.dtype}")
    return values

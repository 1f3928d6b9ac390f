"""The image functions that work on the host, as steps of a traced program; and all under vmap."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from polykern.core.dtypes import f32, i32
from polykern.core.views import View
from polykern.ops.images import letterboxes, op, pointwise
from polykern.ops.images.gathering import of_shape
from polykern.ops.images.geometry import Request
from polykern.ops.images.pipeline import place_all
from polykern.ops.images.placements import SHAPE, NDArray, blank, place, whole_box
from polykern.ops.images.scaling import constants
from polykern.runtime.batching import Batched
from polykern.runtime.operators import Backward
from polykern.runtime.procedures import Outline, Procedure, filled


def _has_array(value: Any) -> bool:
    return any(map(_has_array, value)) if isinstance(value, tuple) else isinstance(value, View)


def _known(**statistics: Any) -> dict[str, Any]:
    """The host reads a mean or std that is an array, so only the real call can check it."""
    return {name: 1.0 if _has_array(value) else value for name, value in statistics.items()}


def _saved(backward: Backward) -> dict[str, Any]:
    given = filled(backward.options, backward.arguments)
    if any(backward.needed[backward.call.images :]):
        raise TypeError("mean and std get no gradients, so must not require them")
    return given


@Procedure
def normalizing(x: Any, mean: Any, std: Any, data_format: Any) -> Outline:
    call = pointwise.normalize.declare(x, **_known(mean=mean, std=std), data_format=data_format)
    return Outline(call.outputs, waits=_has_array((mean, std)), images=1)


@Procedure
def dividing(dy: Any, std: Any, data_format: Any) -> Outline:
    call = pointwise.normalize_grad.declare(dy, **_known(std=std), data_format=data_format)
    return Outline(call.outputs, waits=_has_array(std), images=1)


@normalizing.gradient()
@dividing.gradient()
def _normalizing_gradient(backward: Backward, dy: Any) -> Any:
    given = _saved(backward)
    return dividing.public(dy, given["std"], data_format=given["data_format"])


def _outline(
    request: Request,
    images: Any,
    boxes: Any = None,
    flip: Any = None,
    sources: Any = None,
    color: Any = None,
    fill: Any = 0,
    data_format: Any = None,
    **finish: Any,
) -> Outline:
    caller, is_list = request.caller, isinstance(images, tuple) and bool(images)
    first = images[0] if is_list else images
    if not isinstance(first, View) or first.ndim < 2:
        op.check_image(caller, "images", first, last=True)
    last = op.puts_channels_last(caller, data_format, first.shape)
    leading = (len(images), *first.shape[:-3]) if is_list else first.shape[:-3]
    counts = [*_shape_of(sources)[:1], *_shape_of(boxes)[:-1], 1]
    if sources is not None or _shape_of(boxes)[:1] == (0,):
        leading = (counts[0] if sources is not None else 0, *leading[1:])
    channels = 1 if first.ndim == 2 else first.shape[-1 if last else -3]
    finish |= _known(mean=finish["mean"], std=finish["std"])
    dtype, _ = op.statistics_of(caller, first.dtype, int(channels), finish)
    if color is not None:
        op.check_colorable(caller, first.dtype, channels)
    result, sides = request.result, _height_and_width(first, last)
    if not (is_list or boxes or all(isinstance(side, int) for side in sides)):
        result = request.traced_result(*sides)
    result = result or _result(request, _sides(images, last, boxes, sources))
    y = op.planes(caller, dtype, (*leading, channels, *result), finish["channels_last"])
    fed = any(each is not None for each in (boxes, flip, sources, color)) or first.ndim > 4
    waits = is_list or fed or len(_shape_of(fill)) > 1 or _has_array((*finish.values(), fill))
    count = len(images) if is_list else 1
    details = {"request": request, "originals": images, "last": last, "sides": tuple(result)}
    return Outline(y, waits=waits, images=count, **details)


def _shape_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return (len(value), *_shape_of(value[0])) if value else (0,)
    return getattr(value, "shape", ())


def _sides(images: Any, last: bool, boxes: Any, sources: Any) -> NDArray:
    """The heights and widths that are resized, as plain integers."""
    if _has_array(boxes):
        raise ValueError(
            "preprocess: when traced, an array of boxes needs a crop, or size as (height, width)"
        )
    if boxes:
        starts, extents = np.hsplit(np.array(boxes, np.float64, ndmin=2), 2)
        return np.asarray(whole_box(np, starts, extents)[1].astype(np.int64))
    views = images if isinstance(images, tuple) else (images,)
    if isinstance(sources, tuple) and isinstance(images, tuple) and sources:
        views = tuple(views[source] for source in sources)
    return np.array([[int(side) for side in _height_and_width(view, last)] for view in views])


def _height_and_width(image: View, last: bool) -> tuple[int, ...]:
    return image.shape[-3:-1] if last and image.ndim > 2 else image.shape[-2:]


def _result(request: Request, sides: NDArray) -> tuple[int, int]:
    table = blank(len(sides))
    table[:, SHAPE : SHAPE + 2] = sides
    return place(request, table).result


@Procedure
def preprocessing(images: Any, **given: Any) -> Outline:
    geometry = {name: given.pop(name) for name in Request._fields if name in given}
    return _outline(Request.of("preprocess", **geometry), images, **given)


# Format 1 had neither option, and guessed nothing.
preprocessing.stored_defaults = {"scale": 1 / 255, "data_format": "channels_last"}


@Procedure
def letterboxing(images: Any, stride: Any, **given: Any) -> Outline:
    names = "size", "upscale", "center", "method", "convention"
    request = letterboxes.request(**{name: given.pop(name) for name in names})
    outline = _outline(request, images, **given)
    if stride is not None:
        sides = _sides(images, outline.last, given["boxes"], given["sources"])
        outline = _outline(letterboxes.trimmed(request, sides, stride), images, **given)
    y = outline.outputs
    shape = (*y.shape[: y.ndim > 3], 2)
    outline.outputs = y, View.dense("scales", f32, shape), View.dense("offsets", i32, shape)
    outline.waits = True
    return outline


@Procedure
def _spreading(
    dy: Any, boxes: Any, flip: Any, std: Any, image: View, request: Request, **rest: Any
) -> Outline:
    dx = View.dense("dx", image.dtype, image.shape, image.order if image.ndim < 5 else None)
    waits = boxes is not None or flip is not None or _has_array(std) or image.ndim > 4
    return Outline(dx, waits=waits, dtype=dy.dtype, images=1)


@_spreading.implemented_by
def preprocess_grad(
    dy: Any,
    boxes: Any,
    flip: Any,
    std: Any,
    image: View,
    request: Request,
    scale: Any = 1 / 255,
    data_format: str = "channels_last",
) -> Any:
    """The gradient of `preprocess` for one image or batch that is like `image`."""
    placements = placed = None
    shape = image.shape
    if image.ndim > 4:
        image = View.dense("image", image.dtype, (math.prod(shape[:-3]), *shape[-3:]))
        dy = dy.reshape((image.shape[0], *dy.shape[-3:]))
    if (boxes is not None or flip is not None) and 0 not in shape[:-3]:
        images = of_shape(shape, image.dtype, data_format == "channels_last", dy)
        found = place_all(images, request, boxes, flip)
        placements, placed = found.on_device(images), (found.survey, found.readers)
    finish = {"std": constants("preprocess", std), "scale": scale, "data_format": data_format}
    dx = op.preprocess_grad(dy, placements, image=image, request=request, placed=placed, **finish)
    return dx.reshape(shape) if len(shape) > 4 else dx


def _for_image(value: Any, number: int, rank_of_one: int) -> Any:
    """One image's share of an argument that is for all the images, or for each."""
    return value[number] if len(_shape_of(value)) > rank_of_one else value


@preprocessing.gradient()
@letterboxing.gradient()
def _preprocessing_gradient(backward: Backward, dy: Any, *_: Any) -> Any:
    given, call = _saved(backward), backward.call
    boxes, flip, sources = given["boxes"], given["flip"], given.get("sources")
    request = call.request._replace(crop=call.request.crop or call.sides)
    finish = given["scale"], "channels_last" if call.last else "channels_first"

    def spread(dy: Any, boxes: Any, flip: Any, image: View) -> Any:
        return preprocess_grad(dy, boxes, flip, given["std"], image, request, *finish)

    def batch_of(count: Any, view: View, shape: tuple[Any, ...]) -> View:
        if view.ndim == 2:
            shape = (*shape, 1) if call.last else (1, *shape)
        return View.dense("image", view.dtype, (count, *shape))

    if isinstance(call.originals, View):
        image = call.originals
        if sources is None:
            return spread(dy, boxes, flip, image) if dy.numel() else None
        each = batch_of(dy.shape[0], image, image.shape[image.ndim > 3 :])
        dx = spread(dy, boxes, flip, each)
        if image.ndim < 4:
            return dx.sum(0).reshape(image.shape)
        index = sources if hasattr(sources, "shape") else dy.new_empty(0).long().new_tensor(sources)
        index = index.to(dy.device).long().clamp(0, image.shape[0] - 1).expand(dy.shape[0])
        return dx.new_zeros(image.shape).index_add(0, index, dx)
    if hasattr(sources, "shape"):
        raise TypeError("when traced, the gradient of a list needs sources to be Python numbers")
    found: list[Any] = [None] * len(call.originals)
    for at in range(dy.shape[0]):
        source = at if sources is None else _for_image(sources, at, 0)
        if backward.needed[source]:
            image, own = call.originals[source], (_for_image(boxes, at, 1), _for_image(flip, at, 0))
            if image.ndim > 3:
                dx = spread(dy[at : at + 1], *own, batch_of(1, image, image.shape))[0]
            else:
                dx = spread(dy[at], *own, image)
            found[source] = dx if found[source] is None else found[source] + dx
    return found


@_spreading.gradient()
def _spreading_gradient(backward: Backward, ddx: Any) -> Any:
    given = {**preprocessing.stored_defaults, **_saved(backward)}
    how = given["request"]._asdict()
    del how["caller"]
    shared = {name: given[name] for name in ("boxes", "flip", "std", "scale", "data_format")}
    return preprocessing.public(ddx, dtype=backward.call.dtype, **how, **shared)


def _as_more_images(batched: Batched) -> Any:
    (images, *others), given = batched.arguments, batched.options
    own = "boxes", "flip", "sources", "color", "listed"
    placed = (
        any(given.get(name) is not None for name in own) or len(_shape_of(given.get("fill"))) > 1
    )
    if placed or any(each is not None for each in others) or type(given.get("images")) is tuple:
        return None
    shapes = images.shape[1:], getattr(given.get("image"), "shape", images.shape[1:])
    if not all(len(shape) in (3, 4) for shape in shapes):
        return None

    def grown(shape: Any) -> tuple[Any, ...]:
        return batched.scaled(shape, 0) if len(shape) == 4 else (batched.size, *shape)

    new: dict[str, Any] = {}
    if "input_shape" in given:
        new = {"input_shape": grown(given["input_shape"]), "order": None}
    if "image" in given:
        new = {"image": View.dense("image", given["image"].dtype, grown(given["image"].shape))}
    if images.ndim == 4:
        return batched.op(images, *others, **given | new)
    return batched.fold({0: 0}, 0, **new)


for _each in (*op.RESAMPLERS, *pointwise.RESCALERS):
    _each.batching(_as_more_images)
for _each in (normalizing, dividing, preprocessing, _spreading):
    _each.batching(_as_more_images)

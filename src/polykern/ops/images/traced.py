"""The image functions that work on the host, as steps of a traced program; and all under vmap."""

from __future__ import annotations

from typing import Any

from polykern.core.views import View
from polykern.ops.images import op, pointwise
from polykern.ops.images.gathering import place_batch
from polykern.ops.images.placements import Request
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


@Procedure
def preprocessing(
    images: Any, size: Any, crop: Any, boxes: Any, flip: Any, mean: Any, std: Any, **rest: Any
) -> Outline:
    caller = "preprocess"
    request = Request.of(caller, size, crop, rest.pop("method"), rest.pop("convention"))
    is_list = isinstance(images, tuple) and bool(images)
    first = op.check_image(caller, "images", images[0] if is_list else images, last=True)
    *leading, height, width, channels = (len(images), *first.shape[-3:]) if is_list else first.shape
    alike = request
    if boxes is not None and (request.crop or isinstance(request.size, tuple)):
        alike = request._replace(size=request.crop or request.size)
    elif _has_array(boxes):
        raise ValueError(
            f"{caller}: when traced, an array of boxes needs a crop, or size as (height, width)"
        )
    elif boxes is not None:
        height, width = (boxes[0] if isinstance(boxes[0], tuple) else boxes)[2:]
    batch = View.dense("images", first.dtype, (*leading, height, width, channels))
    call = op.preprocess.declare(batch, request=alike, **_known(mean=mean, std=std), **rest)
    waits = is_list or boxes is not None or flip is not None or _has_array((mean, std))
    count = len(images) if is_list else 1
    return Outline(call.outputs, waits=waits, request=request, originals=images, images=count)


@Procedure
def _spreading(dy: Any, boxes: Any, flip: Any, std: Any, image: View, request: Request) -> Outline:
    dx = View.dense("dx", image.dtype, image.shape, image.order)
    waits = boxes is not None or flip is not None or _has_array(std)
    return Outline(dx, waits=waits, dtype=dy.dtype, images=1)


@_spreading.implemented_by
def preprocess_grad(dy: Any, boxes: Any, flip: Any, std: Any, image: View, request: Request) -> Any:
    """The gradient of `preprocess` for one image or batch that is like `image`."""
    placements = placed = None
    if (boxes is not None or flip is not None) and 0 not in image.shape[:-3]:
        placements, placed = place_batch(request, image.shape, dy, boxes, flip, True)
    std = constants("preprocess", std)
    return op.preprocess_grad(dy, placements, image=image, request=request, placed=placed, std=std)


def _for_image(value: Any, number: int, rank_of_one: int) -> Any:
    """One image's share of an argument that is for all the images, or for each."""
    rank, first = 0, value
    while isinstance(first, tuple):
        rank, first = rank + 1, first[0]
    return value[number] if rank + getattr(first, "ndim", 0) > rank_of_one else value


@preprocessing.gradient()
def _preprocessing_gradient(backward: Backward, dy: Any) -> Any:
    given, call = _saved(backward), backward.call
    boxes, flip, std = given["boxes"], given["flip"], given["std"]
    if isinstance(call.originals, View):
        return preprocess_grad(dy, boxes, flip, std, call.originals, call.request)
    return [
        preprocess_grad(
            dy[at], _for_image(boxes, at, 1), _for_image(flip, at, 0), std, image, call.request
        )
        if backward.needed[at]
        else None
        for at, image in enumerate(call.originals)
    ]


@_spreading.gradient()
def _spreading_gradient(backward: Backward, ddx: Any) -> Any:
    given = _saved(backward)
    how = given["request"]._asdict()
    del how["caller"]
    shared = {name: given[name] for name in ("boxes", "flip", "std")}
    return preprocessing.public(ddx, dtype=backward.call.dtype, **how, **shared)


def _as_more_images(batched: Batched) -> Any:
    (images, *others), given = batched.arguments, batched.options
    placed = any(given.get(name) is not None for name in ("boxes", "flip", "listed"))
    if placed or any(each is not None for each in others) or type(given.get("images")) is tuple:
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

"""What resize and preprocess mean: the checks, the shapes and the gradients.

With the Pillow conventions, uint8 is summed in integers and rounded to a pixel after each pass.
Anything else is summed in float32 (float64 if the image or the result is), with no rounding between
the passes. preprocess then takes (pixel / 255 - mean) / std in that type, and rounds at the store.
"""

from __future__ import annotations

from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, compute_dtype, u8
from polykern.core.integers import Symbol
from polykern.core.views import View
from polykern.ops.images.placements import Request, Survey, blank, most_readers, place
from polykern.ops.images.resampling import Listed, Resampling
from polykern.ops.images.scaling import Statistics
from polykern.runtime.operators import Backward, Operator, operator

PIXELS = (u8, *FLOATS)


def check_image(caller: str, name: str, image: object, last: bool) -> View:
    if not isinstance(image, View):
        raise TypeError(f"{caller}: {name} must be an array, got {'a number' if image else None}")
    _check_rank(caller, f"{name} must have shape", image.shape, last)
    return image


def _check_rank(caller: str, rule: str, shape: tuple[int, ...], last: bool) -> None:
    if len(shape) not in (3, 4):
        wanted = "(H, W, C) or (N, H, W, C)" if last else "(C, H, W) or (N, C, H, W)"
        raise ValueError(f"{caller}: {rule} {wanted}, got {shape}")


def as_nhwc(image: View, last: bool) -> View:
    batch = image if image.ndim == 4 else image.restride((1, *image.shape), (0, *image.strides))
    return batch if last else batch.permute(0, 2, 3, 1)


def _with_size(shape: tuple[int, ...], size: tuple[int, int], last: bool) -> tuple[int, ...]:
    return (*shape[:-3], *size, shape[-1]) if last else (*shape[:-2], *size)


def _shared(request: Request, height: int, width: int) -> tuple[Any, Survey, int]:
    """The one placement of images that are all treated alike."""
    result = request.crop or request.size
    if isinstance(result, tuple) and (isinstance(height, Symbol) or isinstance(width, Symbol)):
        return None, Survey(result, 0, 0), 0  # a tracer wants only the shape
    table = blank(1, height, width)
    survey = place(request, table, numbered=False)
    return table, survey, most_readers(request, table, survey)


@operator(dtypes=PIXELS)
def resize(
    image: View,
    *,
    size: Any,
    method: Any = "bilinear",
    convention: Any = "pillow",
    data_format: Any = "channels_last",
) -> Resampling:
    request, last = (
        Request.of("resize", size, None, method, convention),
        options.is_last("resize", data_format),
    )
    source = as_nhwc(check_image("resize", "image", image, last), last)
    if request.method != "nearest":
        options.dtype(
            "resize", "the image's dtype, unless method is 'nearest',", image.dtype, PIXELS
        )
    table, survey, _ = _shared(request, *source.shape[1:3])
    shape = _with_size(image.shape, survey.result, last)
    y = View.dense("y", image.dtype, shape, image.order)
    return Resampling(y, source, as_nhwc(y, last), request, table, survey, originals=(image,))


@operator
def resize_grad(
    dy: View,
    *,
    input_shape: Any,
    method: Any = "bilinear",
    convention: Any = "pillow",
    data_format: Any = "channels_last",
    order: tuple[int, ...] | None = None,
) -> Resampling:
    """dx has the memory order of dy, unless autograd gives the image's `order`."""
    caller = "resize_grad"
    last = options.is_last(caller, data_format)
    source = as_nhwc(check_image(caller, "dy", dy, last), last)
    options.dtype(caller, "the dtype of dy", dy.dtype, FLOATS)
    shape, size = options.shape(caller, "input_shape", input_shape), source.shape[1:3]
    _check_rank(caller, "input_shape must be", shape, last)
    if _with_size(shape, (size[0], size[1]), last) != dy.shape or 0 in size:
        raise ValueError(
            f"{caller}: dy must have the images and channels of input_shape {shape}, and a "
            f"height and width of at least 1, got shape {dy.shape}"
        )
    request = Request.of(caller, size, None, method, convention)
    dx = View.dense("dx", dy.dtype, shape, order or dy.order)
    result = as_nhwc(dx, last)
    table, survey, readers = _shared(request, *result.shape[1:3])
    return Resampling(dx, source, result, request, table, survey, None, readers, True, (dy,))


def _filter_options(backward: Backward) -> dict[str, Any]:
    return {name: backward.options[name] for name in ("method", "convention", "data_format")}


@resize.gradient(saves=())
def _resize_gradient(backward: Backward, dy: Any) -> Any:
    (image,) = backward.call.originals
    return resize_grad(dy, input_shape=image.shape, order=image.order, **_filter_options(backward))


@resize_grad.gradient(saves=())
def _resize_grad_gradient(backward: Backward, ddx: Any) -> Any:
    return resize(ddx, size=backward.call.survey.result, **_filter_options(backward))


@operator(dtypes=PIXELS)
def preprocess(
    images: View | None,
    placements: View | None = None,
    *tracked: View,
    request: Request,
    placed: tuple[Survey, int] | None = None,
    listed: Listed | None = None,
    mean: Any = 0.0,
    std: Any = 1.0,
    dtype: Any = "float32",
    channels_last: Any = False,
) -> Resampling:
    """`placements` comes with what `placed` them. `tracked` repeats a list that needs gradients."""
    caller = "preprocess"
    source: View | Listed
    if listed is not None and placements is not None:
        source, leading, channels = listed, placements.shape[:1], listed.channels
    else:
        batch = check_image(caller, "images", images, last=True)
        source, leading, channels = as_nhwc(batch, True), batch.shape[:-3], batch.shape[-1]
        tracked = (batch,)
    options.dtype(caller, "the images' dtype", source.dtype, PIXELS)
    dtype = options.dtype(caller, "dtype", dtype, FLOATS)
    if channels_last not in (False, True):
        raise TypeError(f"{caller}: channels_last must be True or False, got {channels_last!r}")
    real = compute_dtype(source.dtype, dtype)
    statistics = Statistics.of(caller, mean, std, channels, real)
    table: Any = placements
    if placed is None:
        table, survey, readers = _shared(request, *tracked[0].shape[-3:-1])
    else:
        survey, readers = placed
    first = len(leading)
    order = (*range(first), first + 1, first + 2, first) if channels_last else None
    y = View.dense("y", dtype, (*leading, channels, *survey.result), order)
    return Resampling(
        y, source, as_nhwc(y, False), request, table, survey, statistics, readers, False, tracked
    )


def _preprocess_grad(
    dy: View,
    placements: View | None,
    *,
    image: View,
    request: Request,
    placed: tuple[Survey, int] | None,
    std: Any,
) -> Resampling:
    dx = View.dense("dx", image.dtype, image.shape, image.order)
    result = as_nhwc(dx, True)
    table: Any = placements
    if placed is None:
        table, survey, readers = _shared(request, *result.shape[1:3])
    else:
        survey, readers = placed
    real = compute_dtype(dy.dtype, dx.dtype)
    statistics = Statistics.of("preprocess", 0.0, std, result.shape[3], real)
    source = as_nhwc(dy, False)
    return Resampling(dx, source, result, request, table, survey, statistics, readers, True, (dy,))


preprocess_grad = Operator(_preprocess_grad, name="preprocess_grad", listed=False)


def _placement_options(backward: Backward) -> dict[str, Any]:
    return {name: backward.options.get(name) for name in ("request", "placed", "std")}


@preprocess.gradient(saves=("placements",))
def _preprocess_gradient(backward: Backward, dy: Any) -> Any:
    placements: Any
    placements, shared = (*backward.arguments, None)[1], _placement_options(backward)
    if not isinstance(backward.call.source, Listed):
        return preprocess_grad(dy, placements, image=backward.call.originals[0], **shared)
    wanted = zip(backward.call.originals, backward.needed[2:], strict=True)
    return (
        None,
        None,
        *[
            preprocess_grad(dy[i], placements[i : i + 1], image=image, **shared) if needed else None
            for i, (image, needed) in enumerate(wanted)
        ],
    )


@preprocess_grad.gradient(saves=("placements",))
def _preprocess_grad_gradient(backward: Backward, ddx: Any) -> Any:
    dtype = backward.call.source.dtype
    return preprocess(ddx, backward.arguments[1], dtype=dtype, **_placement_options(backward))


RESAMPLERS = (resize, resize_grad, preprocess, preprocess_grad)

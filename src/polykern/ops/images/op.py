"""What resize and preprocess mean: the checks, the shapes and the gradients.

With the Pillow conventions, integer pixels are rounded after each pass: uint8 is summed in
integers, and deeper ones in float64. Anything else is summed in float32 (float64 if the image or
the result is), with no rounding between the passes. preprocess then takes
(pixel * scale - mean) / std in float32 (or float64 likewise), and rounds at the store.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, DType, compute_dtype, f32, i32, u8, u16
from polykern.core.views import View
from polykern.ops.images.geometry import Request
from polykern.ops.images.parameters import fills
from polykern.ops.images.placements import Shared, Survey, place_one, readers_of_one
from polykern.ops.images.resampling import Listed, Resampling
from polykern.ops.images.scaling import Statistics, scale_of
from polykern.runtime.operators import Backward, Operator, operator

PIXELS = (u8, *FLOATS)
RESAMPLED = (u8, u16, i32, *FLOATS)

_MOST_LIKELY_CHANNELS, _MOST_COLOURS = 16, 4


def puts_channels_last(
    caller: str, data_format: Any, shape: Sequence[Any], default: bool = True
) -> bool:
    """Without a `data_format`, a shape that looks like the other format's is refused."""
    if data_format is not None:
        return options.is_last(caller, data_format)
    ends = (shape[-1], shape[-3]) if len(shape) > 2 else (0, 0)
    channels, other = ends if default else ends[::-1]
    if not all(isinstance(size, int) for size in ends):
        return default  # the call is checked again when it runs
    if channels > _MOST_LIKELY_CHANNELS and other <= _MOST_COLOURS:
        usual, likely = options.DATA_FORMATS[:: -1 if default else 1]
        raise ValueError(
            f"{caller}: shape {tuple(shape)} would be read as {channels} channels; write "
            f'data_format="{likely}" if it has {other}, or data_format="{usual}"'
        )
    return default


def check_image(caller: str, name: str, image: object, last: bool, grey: bool = True) -> View:
    if not isinstance(image, View):
        raise TypeError(f"{caller}: {name} must be an array, got {'a number' if image else None}")
    _check_rank(caller, f"{name} must have shape", image.shape, last, grey)
    return image


def check_formatted(caller: str, name: str, image: object, data_format: Any) -> tuple[View, bool]:
    """The image, and whether its channels are last."""
    last = puts_channels_last(caller, data_format, getattr(image, "shape", ()))
    return check_image(caller, name, image, last), last


def _check_rank(
    caller: str, rule: str, shape: tuple[int, ...], last: bool, grey: bool = True
) -> None:
    if not 3 - grey <= len(shape) <= 4:
        wanted = "(H, W, C) or (N, H, W, C)" if last else "(C, H, W) or (N, C, H, W)"
        raise ValueError(f"{caller}: {rule} {'(H, W), ' * grey}{wanted}, got {shape}")


def as_nhwc(image: View, last: bool) -> View:
    if image.ndim == 2:
        return image.restride((1, *image.shape, 1), (0, *image.strides, 1))
    batch = image if image.ndim == 4 else image.restride((1, *image.shape), (0, *image.strides))
    return batch if last else batch.permute(0, 2, 3, 1)


def _with_size(shape: tuple[int, ...], size: tuple[int, int], last: bool) -> tuple[int, ...]:
    return (*shape[:-3], *size, shape[-1]) if last and len(shape) > 2 else (*shape[:-2], *size)


def _shared(request: Request, images: View, fill: Any = 0) -> tuple[Any, Survey, int]:
    """The one placement of images (N, H, W, C) that are all treated alike."""
    _, height, width, channels = images.shape
    if not all(isinstance(side, int) for side in (height, width, *(request.result or ()))):
        if result := request.traced_result(height, width):
            return None, Survey(result, 0, 0), 0  # a tracer wants only the shape
        height, width = int(height), int(width)
    row, survey = place_one(request, height, width, name="the image")
    values: Any = ()
    if survey.pads or fill != 0:
        values = fills(request.caller, fill, 1, int(channels), images.dtype)[0].tolist()
    shared = Shared(row, tuple(values) if survey.pads else ())
    return shared, survey, readers_of_one(request, row, survey) if images.dtype.is_float else 0


@operator(dtypes=RESAMPLED)
def resize(
    image: View,
    *,
    size: Any,
    method: Any = "bilinear",
    convention: Any = "pillow",
    data_format: Any = "channels_last",
    max_size: Any = None,
    passing: bool = False,
) -> Resampling:
    request = Request.of("resize", size, None, method, convention, max_size)
    image, last = check_formatted("resize", "image", image, data_format)
    source = as_nhwc(image, last)
    if request.method != "nearest":
        options.dtype(
            "resize", "the image's dtype, unless method is 'nearest',", image.dtype, RESAMPLED
        )
    table, survey, _ = _shared(request, source)
    shape = _with_size(image.shape, survey.result, last)
    y = View.dense("y", image.dtype, shape, image.order)
    return Resampling(
        y, source, as_nhwc(y, last), request, table, survey, originals=(image,), passing=passing
    )


@operator
def resize_grad(
    dy: View,
    *,
    input_shape: Any,
    method: Any = "bilinear",
    convention: Any = "pillow",
    data_format: Any = "channels_last",
    order: tuple[int, ...] | None = None,
    passing: bool = False,
) -> Resampling:
    """dx has the memory order of dy, unless autograd gives the image's `order`."""
    caller = "resize_grad"
    shape = options.shape(caller, "input_shape", input_shape)
    last = puts_channels_last(caller, data_format, shape)
    source = as_nhwc(check_image(caller, "dy", dy, last), last)
    options.dtype(caller, "the dtype of dy", dy.dtype, FLOATS)
    size = source.shape[1:3]
    _check_rank(caller, "input_shape must be", shape, last)
    if _with_size(shape, (size[0], size[1]), last) != dy.shape or 0 in size:
        raise ValueError(
            f"{caller}: dy must have the images and channels of input_shape {shape}, and a "
            f"height and width of at least 1, got shape {dy.shape}"
        )
    request = Request.of(caller, size, None, method, convention)
    dx = View.dense("dx", dy.dtype, shape, order or dy.order)
    result = as_nhwc(dx, last)
    table, survey, readers = _shared(request, result)
    return Resampling(
        dx, source, result, request, table, survey, None, readers, True, (dy,), passing
    )


def _filter_options(backward: Backward) -> dict[str, Any]:
    given = {name: backward.options[name] for name in ("method", "convention")}
    return given | {"data_format": backward.options["data_format"] or "channels_last"}


@resize.gradient(saves=())
def _resize_gradient(backward: Backward, dy: Any) -> Any:
    (image,) = backward.call.originals
    return resize_grad(dy, input_shape=image.shape, order=image.order, **_filter_options(backward))


@resize_grad.gradient(saves=())
def _resize_grad_gradient(backward: Backward, ddx: Any) -> Any:
    return resize(ddx, size=backward.call.survey.result, **_filter_options(backward))


def statistics_of(
    caller: str, pixels: DType, channels: int, finish: Mapping[str, Any]
) -> tuple[DType, Statistics | None]:
    """The result's dtype, and what turns pixels into it, from the mean, std, scale and dtype."""
    options.dtype(caller, "the images' dtype", pixels, RESAMPLED)
    dtype, scale = options.dtype(caller, "dtype", finish["dtype"], PIXELS), finish["scale"]
    real = f32 if dtype is u8 else compute_dtype(pixels, dtype)
    statistics = Statistics.of(caller, finish["mean"], finish["std"], channels, real)
    if dtype is not u8:
        return dtype, statistics.scaled(caller, scale_of(caller, scale, pixels))
    if pixels is not u8:
        raise TypeError(f'{caller}: dtype "uint8" needs uint8 images, got {pixels}')
    if scale not in (None, 1) or any(statistics.mean) or {*statistics.std} != {1}:
        raise ValueError(f'{caller}: dtype "uint8" gives the pixels, with no scale, mean or std')
    return dtype, None


def check_colorable(caller: str, pixels: DType, channels: int) -> None:
    if pixels is not u8:
        raise TypeError(f"{caller}: color needs uint8 images, got {pixels}")
    if channels not in (1, 3):
        raise ValueError(
            f"{caller}: color needs grey or RGB images, got {channels} channels; "
            "with three means, Pillow images are converted to RGB"
        )


def planes(caller: str, dtype: DType, shape: Sequence[int], channels_last: Any) -> View:
    """A result (..., C, H, W)."""
    if channels_last not in (False, True):
        raise TypeError(f"{caller}: channels_last must be True or False, got {channels_last!r}")
    first = len(shape) - 3
    order = (*range(first), first + 1, first + 2, first) if channels_last else None
    return View.dense("y", dtype, shape, order)


@operator(dtypes=RESAMPLED)
def preprocess(
    images: View | None,
    placements: View | None = None,
    *tracked: View,
    request: Request,
    placed: tuple[Survey, int] | None = None,
    listed: Listed | None = None,
    data_format: Any = None,
    fill: Any = 0,
    filled: bool = True,
    scale: Any = None,
    mean: Any = 0.0,
    std: Any = 1.0,
    dtype: Any = "float32",
    channels_last: Any = False,
    passing: bool = False,
) -> Resampling:
    """`placements` comes with what `placed` them. `tracked` repeats a list that needs gradients."""
    caller = request.caller
    source: View | Listed
    if listed is not None and placements is not None:
        source, leading, channels = listed, placements.shape[:1], listed.channels
    else:
        batch, last = check_formatted(caller, "images", images, data_format)
        source, tracked = as_nhwc(batch, last), (batch,)
        leading = (placements or batch).shape[: batch.ndim == 4]
        channels = source.shape[3]
    finish = {"mean": mean, "std": std, "scale": scale, "dtype": dtype}
    dtype, statistics = statistics_of(caller, source.dtype, channels, finish)
    table: Any = placements
    if placed is None:
        assert isinstance(source, View)
        table, survey, readers = _shared(request, source, fill)
    else:
        survey, readers = placed
    y = planes(caller, dtype, (*leading, channels, *survey.result), channels_last)
    result = as_nhwc(y, False)
    return Resampling(
        y,
        source,
        result,
        request,
        table,
        survey,
        statistics,
        readers,
        False,
        tracked,
        passing,
        filled,
    )


def _preprocess_grad(
    dy: View,
    placements: View | None,
    *,
    image: View,
    request: Request,
    placed: tuple[Survey, int] | None,
    std: Any,
    scale: Any,
    data_format: Any,
    passing: bool = False,
) -> Resampling:
    dx = View.dense("dx", image.dtype, image.shape, image.order)
    result = as_nhwc(dx, puts_channels_last("preprocess", data_format, ()))
    table: Any = placements
    if placed is None:
        table, survey, readers = _shared(request, result)
    else:
        survey, readers = placed
    real = compute_dtype(dy.dtype, dx.dtype)
    statistics = Statistics.of("preprocess", 0.0, std, result.shape[3], real)
    statistics, source = statistics.scaled("preprocess", scale), as_nhwc(dy, False)
    return Resampling(
        dx, source, result, request, table, survey, statistics, readers, True, (dy,), passing
    )


preprocess_grad = Operator(_preprocess_grad, name="preprocess_grad", listed=False)


def _placement_options(backward: Backward) -> dict[str, Any]:
    names = "request", "placed", "std", "scale", "data_format"
    return {name: backward.options.get(name) for name in names}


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
    linear = {"dtype": backward.call.source.dtype, "filled": False}
    return preprocess(ddx, backward.arguments[1], **linear, **_placement_options(backward))


RESAMPLERS = (resize, resize_grad, preprocess, preprocess_grad)
for _each in RESAMPLERS:
    _each.has_passing_plans = True

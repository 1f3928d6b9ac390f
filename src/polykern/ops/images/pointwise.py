"""What to_tensor and normalize mean: the checks, the shapes and the gradients.

Each is (x - mean) / std in float32 (float64 if x or the result is), rounded at the store.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, KERNEL_DTYPES, DType, compute_dtype, f32, u8
from polykern.core.views import View
from polykern.ops.images.op import PIXELS, as_nhwc, check_formatted, check_image, puts_channels_last
from polykern.ops.images.scaling import Statistics
from polykern.runtime.operators import Backward, Operator, operator


@dataclass(frozen=True)
class Rescaling:
    outputs: View
    source: View
    """(N, H, W, C), as is the result."""
    result: View
    statistics: Statistics
    original: View
    passing: bool


def _scaled(x: View, source: View, y: View, result: View, scale: Any, passing: bool) -> Rescaling:
    real = compute_dtype(x.dtype, y.dtype)
    scaled = Statistics.of("to_tensor", 0, 1, source.shape[3], real).scaled("to_tensor", scale)
    return Rescaling(y, source, result, scaled._replace(std=(scaled.levels,)), x, passing)


@operator(dtypes=PIXELS)
def to_tensor(
    image: View,
    *,
    dtype: Any = "float32",
    scale: Any = 1 / 255,
    data_format: Any = "channels_last",
    passing: bool = False,
) -> Rescaling:
    image, last = check_formatted("to_tensor", "image", image, data_format)
    options.dtype("to_tensor", "the image's dtype", image.dtype, KERNEL_DTYPES)
    dtype, source = options.dtype("to_tensor", "dtype", dtype, FLOATS), as_nhwc(image, last)
    _, height, width, channels = source.shape
    y = View.dense("y", dtype, (*image.shape[:-3], channels, height, width))
    return _scaled(image, source, y, as_nhwc(y, False), scale, passing)


def _to_tensor_grad(
    dy: View, *, image: View, scale: Any, data_format: Any = None, passing: bool = False
) -> Rescaling:
    dx = View.dense("dx", image.dtype, image.shape, image.order)
    result = as_nhwc(dx, puts_channels_last("to_tensor", data_format, ()))
    return _scaled(dy, as_nhwc(dy, False), dx, result, scale, passing)


to_tensor_grad = Operator(_to_tensor_grad, name="to_tensor_grad", listed=False)


def _scale_options(backward: Backward) -> dict[str, Any]:
    data_format = backward.options.get("data_format") or "channels_last"
    return {"scale": backward.options["scale"], "data_format": data_format}


@to_tensor.gradient(saves=())
def _to_tensor_gradient(backward: Backward, dy: Any) -> Any:
    return to_tensor_grad(dy, image=backward.call.original, **_scale_options(backward))


@to_tensor_grad.gradient(saves=())
def _to_tensor_grad_gradient(backward: Backward, ddx: Any) -> Any:
    return to_tensor(ddx, dtype=backward.call.original.dtype, **_scale_options(backward))


def _normalised(
    caller: str,
    name: str,
    x: View,
    allowed: tuple[DType, ...],
    mean: Any,
    std: Any,
    format: Any,
    passing: bool,
) -> Rescaling:
    last = options.is_last(caller, format)
    source = as_nhwc(check_image(caller, name, x, last, grey=False), last)
    options.dtype(caller, f"the dtype of {name}", x.dtype, allowed)
    y = View.dense("y", f32 if x.dtype is u8 else x.dtype, x.shape, x.order)
    statistics = Statistics.of(caller, mean, std, source.shape[3], compute_dtype(x.dtype))
    return Rescaling(y, source, as_nhwc(y, last), statistics, x, passing)


@operator(dtypes=PIXELS)
def normalize(
    x: View, *, mean: Any, std: Any, data_format: Any = "channels_first", passing: bool = False
) -> Rescaling:
    return _normalised("normalize", "x", x, PIXELS, mean, std, data_format, passing)


@operator
def normalize_grad(
    dy: View, *, std: Any, data_format: Any = "channels_first", passing: bool = False
) -> Rescaling:
    return _normalised("normalize_grad", "dy", dy, FLOATS, 0.0, std, data_format, passing)


@normalize.gradient(saves=())
@normalize_grad.gradient(saves=())
def _normalize_gradient(backward: Backward, dy: Any) -> Any:
    given = backward.options
    return normalize_grad(dy, std=given["std"], data_format=given["data_format"])


RESCALERS = (to_tensor, to_tensor_grad, normalize, normalize_grad)
for _each in RESCALERS:
    _each.has_passing_plans = True

"""What to_tensor and normalize mean: the checks, the shapes and the gradients.

Each is (x - mean) / std in float32 (float64 if x or the result is), rounded at the store.
"""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from polykern.core import options
from polykern.core.dtypes import FLOATS, KERNEL_DTYPES, DType, compute_dtype, f32, u8
from polykern.core.views import View
from polykern.ops.images.op import PIXELS, as_nhwc, check_image
from polykern.ops.images.scaling import Statistics, as_float
from polykern.runtime.operators import Backward, Operator, operator


@dataclass(frozen=True)
class Rescaling:
    outputs: View
    source: View
    """(N, H, W, C), as is the result."""
    result: View
    statistics: Statistics
    original: View
    multiplies: bool = False
    """Whether to multiply by the statistics' last row rather than divide by the std."""


def _scaled(x: View, y: View, last: bool, scale: Any) -> Rescaling:
    """A scale such as 1 / 255 is inexact, so it is applied as the division that it stands for."""
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
        raise TypeError(f"to_tensor: scale must be a number, got {scale!r}")
    real, factor = compute_dtype(x.dtype, y.dtype), as_float(scale)
    if not abs(factor) <= float(np.finfo(real.numpy).max):
        raise ValueError(f"to_tensor: scale must be finite in {real}, got {scale!r}")
    divisor = round(1 / factor) if 2.0**-24 <= abs(factor) <= 1 else math.inf
    source, multiplies = as_nhwc(x, last), 1 / divisor != factor or factor == 0
    values = np.array([[0], [1 if multiplies else divisor], [factor]], real.numpy)
    statistics = Statistics(np.broadcast_to(values, (3, source.shape[3])), real)
    return Rescaling(y, source, as_nhwc(y, not last), statistics, x, multiplies)


@operator(dtypes=PIXELS)
def to_tensor(image: View, *, dtype: Any = "float32", scale: Any = 1 / 255) -> Rescaling:
    *leading, height, width, channels = check_image("to_tensor", "image", image, True).shape
    options.dtype("to_tensor", "the image's dtype", image.dtype, KERNEL_DTYPES)
    dtype = options.dtype("to_tensor", "dtype", dtype, FLOATS)
    return _scaled(image, View.dense("y", dtype, (*leading, channels, height, width)), True, scale)


def _to_tensor_grad(dy: View, *, image: View, scale: Any) -> Rescaling:
    return _scaled(dy, View.dense("dx", image.dtype, image.shape, image.order), False, scale)


to_tensor_grad = Operator(_to_tensor_grad, name="to_tensor_grad", listed=False)


@to_tensor.gradient(saves=())
def _to_tensor_gradient(backward: Backward, dy: Any) -> Any:
    return to_tensor_grad(dy, image=backward.call.original, scale=backward.options["scale"])


@to_tensor_grad.gradient(saves=())
def _to_tensor_grad_gradient(backward: Backward, ddx: Any) -> Any:
    return to_tensor(ddx, dtype=backward.call.original.dtype, scale=backward.options["scale"])


def _normalised(
    caller: str, name: str, x: View, allowed: tuple[DType, ...], mean: Any, std: Any, format: Any
) -> Rescaling:
    last = options.is_last(caller, format)
    source = as_nhwc(check_image(caller, name, x, last), last)
    options.dtype(caller, f"the dtype of {name}", x.dtype, allowed)
    y = View.dense("y", f32 if x.dtype is u8 else x.dtype, x.shape, x.order)
    statistics = Statistics.of(caller, mean, std, source.shape[3], compute_dtype(x.dtype))
    return Rescaling(y, source, as_nhwc(y, last), statistics, x)


@operator(dtypes=PIXELS)
def normalize(x: View, *, mean: Any, std: Any, data_format: Any = "channels_first") -> Rescaling:
    return _normalised("normalize", "x", x, PIXELS, mean, std, data_format)


@operator
def normalize_grad(dy: View, *, std: Any, data_format: Any = "channels_first") -> Rescaling:
    return _normalised("normalize_grad", "dy", dy, FLOATS, 0.0, std, data_format)


@normalize.gradient(saves=())
@normalize_grad.gradient(saves=())
def _normalize_gradient(backward: Backward, dy: Any) -> Any:
    given = backward.options
    return normalize_grad(dy, std=given["std"], data_format=given["data_format"])


RESCALERS = (to_tensor, to_tensor_grad, normalize, normalize_grad)

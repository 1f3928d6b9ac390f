"""The public functions for images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from polykern.core.options import is_last
from polykern.ops.images import op, pointwise, traced
from polykern.ops.images.gathering import preprocess_each
from polykern.ops.images.pictures import as_array, is_pillow
from polykern.ops.images.placements import Request
from polykern.ops.images.scaling import constants

__all__ = ["normalize", "normalize_grad", "preprocess", "resize", "resize_grad", "to_tensor"]

Array = TypeVar("Array")
Size: TypeAlias = int | Sequence[int]
PerChannel: TypeAlias = float | Sequence[float]


def to_tensor(image: Any, *, dtype: Any = "float32", scale: float = 1 / 255) -> Any:
    """Turn (H, W, C) into (C, H, W), or (N, H, W, C) into (N, C, H, W), times `scale`.

    Every dtype is scaled, floats too. For uint8 the result has the bits of torchvision's ToTensor.

    Args:
        image: An array of any real dtype, or a Pillow image, which is converted to RGB.
        dtype: The result's floating dtype. The result is contiguous.
        scale: A finite number.
    """
    return pointwise.to_tensor(as_array(image), dtype=dtype, scale=scale)


@traced.normalizing.implemented_by
def normalize(
    x: Array, mean: PerChannel, std: PerChannel, *, data_format: str = "channels_first"
) -> Array:
    """(x - mean) / std for each channel, in x's memory order and dtype. uint8 gives float32.

    Args:
        x: (C, H, W) or (N, C, H, W); for "channels_last", (H, W, C) or (N, H, W, C).
        mean: One finite number, or one for each channel. It is a constant, with no gradient.
        std: The same, and not zero.
        data_format: "channels_first" or "channels_last".
    """
    y: Array = pointwise.normalize(
        x,
        mean=constants("normalize", mean),
        std=constants("normalize", std),
        data_format=data_format,
    )
    return y


@traced.dividing.implemented_by
def normalize_grad(dy: Array, std: PerChannel, *, data_format: str = "channels_first") -> Array:
    """The gradient of `normalize`: dy / std for each channel."""
    dx: Array = pointwise.normalize_grad(
        dy, std=constants("normalize_grad", std), data_format=data_format
    )
    return dx


def resize(
    image: Any,
    size: Size,
    *,
    method: str = "bilinear",
    convention: str = "pillow",
    data_format: str = "channels_last",
) -> Any:
    """Resize an image or a batch, keeping its dtype and memory order. Channels are independent.

    Args:
        image: (H, W, C) or (N, H, W, C); for "channels_first", (C, H, W) or (N, C, H, W). It is
            uint8 or floating, or of any dtype for "nearest". A Pillow image is converted to RGB.
        size: (height, width), or the shorter side, keeping the ratio as torchvision does.
        method: "nearest", "bilinear", "bicubic", "area" or "lanczos".
        convention: Whose pixels to give. "pillow" is antialiased, and for uint8 bit for bit
            Pillow 13's. "pillow12" is the same, but always takes the horizontal pass first, as
            earlier releases did. "opencv" is OpenCV's and MXNet's, within one level for uint8.
            "corners" is bilinear with the corner pixels aligned.
        data_format: "channels_last" or "channels_first".
    """
    pixels = as_array(image)
    if pixels is not image and not is_last("resize", data_format):
        pixels = pixels.transpose(2, 0, 1)
    return op.resize(
        pixels, size=size, method=method, convention=convention, data_format=data_format
    )


def resize_grad(
    dy: Array,
    input_shape: Sequence[int],
    *,
    method: str = "bilinear",
    convention: str = "pillow",
    data_format: str = "channels_last",
) -> Array:
    """The gradient of `resize` for an image of `input_shape`, in dy's dtype and memory order."""
    dx: Array = op.resize_grad(
        dy, input_shape=input_shape, method=method, convention=convention, data_format=data_format
    )
    return dx


@traced.preprocessing.implemented_by
def preprocess(
    images: Any,
    size: Size,
    *,
    crop: Size | None = None,
    boxes: Any = None,
    flip: Any = None,
    method: str = "bilinear",
    convention: str = "pillow",
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    dtype: Any = "float32",
    channels_last: bool = False,
) -> Any:
    """Cut, resize, centre-crop, flip, scale by 1/255, normalise and cast images, in one pass.

    Only the pixels that survive the crop are computed, and new sizes or boxes compile nothing. For
    uint8, a float32 result has the bits of torchvision's Resize, CenterCrop, ToTensor and Normalize
    on Pillow images, and a 16-bit one is that rounded once.

    Args:
        images: A batch (N, H, W, C), or a list of (H, W, C) arrays or Pillow images of any sizes;
            either gives (N, C, H, W). One image gives (C, H, W). Arrays are uint8 or floating.
            Pillow images are converted to RGB, and give a NumPy array.
        size: What each box is resized to: (height, width), or the shorter side.
        crop: The centre to keep: (height, width), or the side of a square.
        boxes: (top, left, height, width) for each image, or one box for all. None is the whole.
        flip: For each image, or for all, whether to mirror it from left to right.
        method: As for `resize`.
        convention: As for `resize`.
        mean: One finite number, or one for each channel.
        std: The same, and not zero.
        dtype: The result's floating dtype.
        channels_last: Whether the result's channels are innermost in memory. Its shape is the same.
    """
    request = Request.of("preprocess", size, crop, method, convention)
    options: dict[str, Any] = {
        "request": request,
        "mean": constants("preprocess", mean),
        "std": constants("preprocess", std),
        "dtype": dtype,
        "channels_last": channels_last,
    }
    if (
        boxes is None
        and flip is None
        and not (isinstance(images, list | tuple) or is_pillow(images))
    ):
        return op.preprocess(images, **options)
    return preprocess_each(images, boxes, flip, options)

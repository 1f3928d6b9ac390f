"""The public functions for images."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from polykern.core import options
from polykern.ops.images import letterboxes, op, pictures, pipeline, pointwise, traced
from polykern.ops.images.gathering import Reading, gather
from polykern.ops.images.geometry import Request
from polykern.ops.images.scaling import constants

__all__ = [
    "letterbox",
    "normalize",
    "normalize_grad",
    "preprocess",
    "resize",
    "resize_grad",
    "to_tensor",
]

Array = TypeVar("Array")
Size: TypeAlias = int | Sequence[int]
PerChannel: TypeAlias = float | Sequence[float]


def to_tensor(
    image: Any,
    *,
    dtype: Any = "float32",
    scale: float | None = None,
    data_format: str | None = None,
) -> Any:
    """Turn (H, W, C) into (C, H, W), or (N, H, W, C) into (N, C, H, W), times `scale`.

    For uint8 the result has the bits of torchvision's ToTensor.

    Args:
        image: An array of any real dtype, which is grey if it has two axes; or a Pillow image,
            which gives its own channels.
        dtype: The result's floating dtype. The result is contiguous.
        scale: A finite number. By default it is 1 / 255, for arrays of every dtype, as in MXNet.
            Pillow images of more than 8 bits keep their values, as in torchvision.
        data_format: "channels_first" if the image already has that order. By default it is
            "channels_last", and a shape that suggests otherwise is refused.
    """
    if pictures.is_pillow(image):
        scale = 1 if scale is None and pictures.is_deep(image) else scale
        image, data_format = pictures.as_array(image), "channels_last"
    scale = 1 / 255 if scale is None else scale
    return pointwise.to_tensor(image, dtype=dtype, scale=scale, data_format=data_format)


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
    method: Any = "bilinear",
    convention: str = "pillow",
    data_format: str | None = None,
    max_size: int | None = None,
) -> Any:
    """Resize an image or a batch, keeping its dtype and memory order.

    Args:
        image: (H, W), (H, W, C) or (N, H, W, C); for "channels_first", (C, H, W) or (N, C, H, W).
            It is uint8, uint16, int32 or floating, or of any dtype for "nearest". An array's
            channels are independent. A Pillow image gives the array of Pillow's own result.
        size: (height, width), or the shorter side, keeping the ratio as torchvision does.
        method: "nearest", "bilinear", "bicubic", "area", "lanczos" or "hamming"; or Pillow's or
            torchvision's constant for one.
        convention: Whose pixels to give. "pillow" is antialiased, and for uint8 bit for bit
            Pillow 13's. "pillow12" is the same, but always takes the horizontal pass first, as
            earlier releases did. "opencv" is OpenCV's and MXNet's, within one level for uint8.
            "corners" is bilinear with the corner pixels aligned.
        data_format: "channels_last" or "channels_first". By default it is the former, and a shape
            that suggests the latter is refused.
        max_size: With a shorter side as `size`, the most that the longer side may become.
    """
    longest = {} if max_size is None else {"max_size": max_size}
    if not pictures.is_pillow(image):
        return op.resize(
            image,
            size=size,
            method=method,
            convention=convention,
            data_format=data_format,
            **longest,
        )
    request = Request.of("resize", size, None, method, convention, max_size)
    resizer = functools.partial(op.resize, size=size, **longest)
    pixels = pictures.resized(image, resizer, request.method, request.convention)
    pixels = pixels != 0 if image.mode == "1" else pixels
    if data_format is not None and not options.is_last("resize", data_format):
        return pixels.transpose(2, 0, 1)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def resize_grad(
    dy: Array,
    input_shape: Sequence[int],
    *,
    method: Any = "bilinear",
    convention: str = "pillow",
    data_format: str | None = None,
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
    method: Any = "bilinear",
    convention: str = "pillow",
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    dtype: Any = "float32",
    channels_last: bool = False,
    data_format: str | None = None,
    scale: float | None = None,
    max_size: int | None = None,
    color: Any = None,
    fill: Any = 0,
    sources: Any = None,
    fit: str = "stretch",
    pad: bool = False,
    center: bool = True,
    rounding: str = "torchvision",
) -> Any:
    """Cut, resize, crop, flip, adjust the colours of, scale, normalise and cast images.

    Only the pixels that survive the crop are computed, and new sizes or boxes compile nothing. For
    uint8, a float32 result has the bits that torchvision's steps give on Pillow images, and a
    16-bit one is that rounded once.

    Args:
        images: A batch (N, H, W, C), or a list of (H, W, C) arrays or Pillow images of any sizes;
            either gives (N, C, H, W). One image gives (C, H, W). An image of two axes is grey, and
            further leading axes, such as a clip's frames, share their image's parameters. Arrays
            are uint8, uint16, int32 or floating. Pillow images give a NumPy array, in RGB if
            `mean` or `std` has three values and otherwise in their own channels.
        size: What each box is resized to: (height, width), or the shorter side.
        crop: The centre to keep: (height, width), or the side of a square.
        boxes: (top, left, height, width) for each image, or one box for all. None is the whole.
            Floats are rounded as by Pillow's `crop`, and what overhangs the image is `fill`.
        flip: For each image, or for all, whether to mirror it from left to right.
        method: As for `resize`.
        convention: As for `resize`.
        mean: One finite number, or one for each channel.
        std: The same, and not zero.
        dtype: The result's floating dtype, or "uint8" for the pixels, unscaled.
        channels_last: Whether the result's channels are innermost in memory. Its shape is the same.
        data_format: That of the arrays, as for `resize`.
        scale: What pixels are multiplied by before they are normalised. By default 1 / 255 for
            uint8 and 1 / 65535 for uint16. Other dtypes have no fixed range, and need it.
        max_size: As for `resize`.
        color: For each image, or for all, a list of (name, factor) that is applied in order. The
            names are "brightness", "contrast", "saturation" and "hue". An array (N, steps, 2) may
            stand for it, with those numbered from 0, and -1 for no step.
        fill: A pixel's value: one number, one for each channel, or a row of them for each image.
        sources: For each box, the number of its image. There is then a result for each box.
        fit: What a `size` of (height, width) means. "stretch" is exactly that. The others keep the
            ratio: the image will "cover" that size, or that size will "contain" it; "shrink" is
            "contain" without enlarging.
        pad: Whether to fill out an image that is smaller than the crop, rather than refuse it.
            Without a crop, images are filled out to the greatest height and width among them.
        center: False crops and pads at the bottom and the right only.
        rounding: Whose rounding of sizes and offsets to follow: "torchvision" (and timm),
            "transformers" or "ultralytics".
    """
    request = Request.of(
        "preprocess", size, crop, method, convention, max_size, fit, pad, center, rounding
    )
    finish = _finish("preprocess", mean, std, scale, dtype, channels_last)
    alike = boxes is None and flip is None and sources is None and color is None
    if alike and _is_shared(images, fill):
        return op.preprocess(images, request=request, data_format=data_format, fill=fill, **finish)
    found = gather(images, _reading(request, data_format, color, finish))
    placed = pipeline.place_all(found, request, boxes, flip, sources, fill)
    return pipeline.run(found, placed, color, finish)


@traced.letterboxing.implemented_by
def letterbox(
    images: Any,
    size: Size,
    *,
    fill: Any = None,
    stride: int | None = None,
    upscale: bool = True,
    center: bool = True,
    boxes: Any = None,
    flip: Any = None,
    sources: Any = None,
    color: Any = None,
    method: Any = "bilinear",
    convention: str = "opencv",
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    dtype: Any = "float32",
    channels_last: bool = False,
    data_format: str | None = None,
    scale: float | None = None,
) -> tuple[Any, Any, Any]:
    """Fit images inside a size, keeping their ratio, and fill out the rest, as ultralytics does.

    The arguments that are not listed are those of `preprocess`.

    Args:
        images: As for `preprocess`.
        size: (height, width), or the side of a square.
        fill: By default 114, or the same grey in the range of images that are not uint8.
        stride: If given, leave off as many multiples of it as every image's padding allows.
        upscale: False never enlarges an image.
        center: False puts each image at the top left.
        convention: As for `resize`, but by default the one that detectors are trained with.

    Returns:
        The batch (N, C, H, W); `scales`, float32 (N, 2), each image's new height and width over its
        old; and `offsets`, int32 (N, 2), the padding above it and to its left. A point (y, x) of
        the result, before any flip, is `(point - offset) / scale` in the image, or in its box.
    """
    request = letterboxes.request(size, upscale, center, method, convention)
    stride = None if stride is None else options.integer("letterbox", "stride", stride, 1)
    finish = _finish("letterbox", mean, std, scale, dtype, channels_last)
    found = gather(images, _reading(request, data_format, color, finish))
    fill = letterboxes.grey(found.dtype, scale) if fill is None else fill
    alike = boxes is None and flip is None and sources is None and color is None
    if alike and _is_shared(images, fill) and found.count:
        request, mapping = letterboxes.of_batch(request, *found.sides[0].tolist(), stride)
        batch = op.preprocess(images, request=request, data_format=data_format, fill=fill, **finish)
        mappings = [
            each[0].copy() if found.single else each.repeat(found.count, 0) for each in mapping
        ]
    else:
        if alike and isinstance(fill, int | float) and found.count and not found.frames:
            placed, mappings = letterboxes.place_whole(found, request, stride, fill)
        else:
            own = {"boxes": boxes, "flip": flip, "sources": sources, "fill": fill}
            placed = letterboxes.place(found, request, stride, **own)
            mappings = letterboxes.mapping(placed.table[:: math.prod(found.frames)])
        batch = pipeline.run(found, placed, color, finish)
        mappings = [each[0] if batch.ndim == 3 else each for each in mappings]
    scales, offsets = (found.front.from_host(each, batch, wait=False) for each in mappings)
    return batch, scales, offsets


def _finish(
    caller: str, mean: Any, std: Any, scale: Any, dtype: Any, channels_last: Any
) -> dict[str, Any]:
    return {
        "mean": constants(caller, mean),
        "std": constants(caller, std),
        "scale": scale,
        "dtype": dtype,
        "channels_last": channels_last,
    }


def _is_shared(images: Any, fill: Any) -> bool:
    """Whether one placement can serve all the images, if they have no parameters of their own."""
    plain = isinstance(fill, int | float) or (
        isinstance(fill, tuple | list) and all(isinstance(value, int | float) for value in fill)
    )
    return plain and getattr(images, "ndim", 5) < 5


def _reading(request: Request, data_format: Any, color: Any, finish: dict[str, Any]) -> Reading:
    mean, std = finish["mean"], finish["std"]
    is_rgb = 3 in [len(each) for each in (mean, std) if isinstance(each, tuple | list)]
    mode, colored = "RGB" if is_rgb else None, color is not None
    eight_bits = colored or str(finish["dtype"]).count("uint8") > 0
    indices = request.method == "nearest" and not colored
    return Reading(request.caller, data_format, mode, indices, eight_bits, colored)

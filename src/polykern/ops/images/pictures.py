"""Pillow images of every mode as NumPy arrays, without importing Pillow.

Pillow's own conversion to RGB clips deep pixels at 255, so those keep their dtype here.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

NDArray = np.ndarray[Any, Any]

_BYTES_A_PIXEL = 4  # Pillow pads RGB
_PREMULTIPLIED = {"LA": "La", "RGBA": "RGBa"}
_UNWEIGHABLE = ("1", "P")
_LAB_SIGNS = np.array([0, 128, 128], np.uint8)


def is_pillow(image: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(image, pillow.Image)


def is_deep(image: Any) -> bool:
    """Whether it has one channel of more than 8 bits: I, F, or I;16 in either byte order."""
    return image.mode[0] in "IF"


def as_array(image: Any, mode: str | None = None, lend: bool = True) -> NDArray:
    """The pixels as (H, W, C): in the image's own channels, or converted to "RGB" or "L".

    A palette image's own channel is its indices, and a bilevel one's is 0 or 255. With `lend`, an
    RGB image is read in place, with a gap after each pixel.
    """
    if is_deep(image) or image.mode in ("1", "L"):
        grey = np.asarray(image.convert("L") if image.mode == "1" else image)
        grey = grey.astype(grey.dtype.newbyteorder("="), copy=False)[..., None]
        return np.broadcast_to(grey, (*grey.shape[:2], 3)) if mode == "RGB" else grey
    image = converted(image, mode) if mode else image
    pixels = np.asarray((lend and image.mode == "RGB" and _lend(image)) or image)
    return pixels if pixels.ndim == 3 else pixels[..., None]


def converted(image: Any, mode: str) -> Any:
    """An 8-bit image in another mode. Pillow converts some only by way of a third."""
    way = {"La": "LA", "RGBa": "RGBA", "LAB": "RGB", "HSV": "RGB"}.get(image.mode)
    if image.mode == "P" and "transparency" in image.info:
        way = "RGBA"
    image = image.convert(way) if way else image
    return image if image.mode == mode else image.convert(mode)


def on_backdrop(image: Any, level: int) -> Any:
    """With a grey showing through its alpha, if it has any."""
    if is_deep(image) or not ("A" in image.getbands() or "transparency" in image.info):
        return image
    backdrop = sys.modules["PIL.Image"].new("RGBA", image.size, (level, level, level, 255))
    backdrop.alpha_composite(converted(image, "RGBA"))
    return backdrop.convert("RGB")


def eight_bits(levels: NDArray, white: float, black: float = 0) -> NDArray:
    return np.rint((levels - black) * (255 / (white - black))).astype(np.uint8)


def resizes_as_array(image: Any) -> bool:
    """Whether Pillow weighs the channels of `as_array` independently, as they are."""
    return image.mode not in (*_PREMULTIPLIED, *_UNWEIGHABLE, "LAB")


def resized(image: Any, resize: Callable[..., NDArray], method: str, convention: str) -> NDArray:
    """(H, W, C) as Pillow gives it, from `resize(pixels, method=, convention=)`."""
    if image.mode in _UNWEIGHABLE:
        convention = "pillow" if convention == "corners" else convention
        return resize(as_array(image), method="nearest", convention=convention)
    how = {"method": method, "convention": convention}
    if image.mode == "LAB":  # whose a and b are signed
        return np.asarray(resize(as_array(image) ^ _LAB_SIGNS, **how) ^ _LAB_SIGNS)
    weighted = method != "nearest" and convention != "opencv" and _PREMULTIPLIED.get(image.mode)
    result = resize(as_array(image.convert(weighted) if weighted else image), **how)
    if not weighted:
        return result
    if result.shape[1::-1] != image.size:
        pillow = sys.modules["PIL.Image"]
        image = pillow.frombytes(weighted, result.shape[1::-1], result.tobytes()).convert(
            image.mode
        )
    return np.array(image)


def cut(image: Any, box: list[int], fill: NDArray) -> Any:
    """A box (top, left, height, width) of an image, with `fill` where it overhangs."""
    top, left, height, width = box
    colour = fill.astype(np.asarray(image).dtype if is_deep(image) else np.uint8).tobytes()
    pillow = sys.modules["PIL.Image"]
    canvas = pillow.frombytes(image.mode, (1, 1), colour).resize((width, height), 0)
    canvas.paste(image, (-left, -top))
    return canvas


class _ArrowArray(ctypes.Structure):
    """The start of the structure of that name in Arrow's C data interface."""


_ArrowArray._fields_ = [
    *[(name, ctypes.c_int64) for name in ("length", "nulls", "offset", "n_buffers", "n_children")],
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Lent:
    """An image's own memory, which the capsule keeps alive."""

    def __init__(self, capsule: object, address: int, height: int, width: int) -> None:
        self._capsule = capsule
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "data": (address, True),
            "shape": (height, width, 3),
            "strides": (width * _BYTES_A_PIXEL, _BYTES_A_PIXEL, 1),
        }


def _lend(image: Any) -> _Lent | None:
    """Copying the pixels out would take longer than resizing them."""
    image.load()
    width, height = image.size
    # Pillow's export assumes rows without padding, in memory that Pillow itself allocated.
    unpadded = sys.modules["PIL.Image"].core.get_alignment() == 1
    if image.readonly or not (unpadded and width * height):
        return None
    try:
        capsule = image.__arrow_c_array__()[1]
    except (AttributeError, ValueError):  # before Pillow 11.2, or in several blocks of memory
        return None
    pixels = _open_capsule(capsule, b"arrow_array").contents
    values = pixels.children[0].contents if pixels.n_children == 1 else pixels
    if (values.length, values.offset, values.n_buffers) != (height * width * _BYTES_A_PIXEL, 0, 2):
        return None
    return _Lent(capsule, values.buffers[1], height, width)

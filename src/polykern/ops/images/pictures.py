"""Pillow images as NumPy arrays, without importing Pillow."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np

_BYTES_A_PIXEL = 4  # Pillow pads RGB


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


def is_pillow(image: object) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(image, pillow.Image)


def as_array(image: Any) -> Any:
    """A Pillow image's RGB pixels in NumPy, and anything else as it is."""
    if not is_pillow(image):
        return image
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(_lend(rgb) or rgb)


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

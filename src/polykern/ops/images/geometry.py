"""What a call asks for, and the size and offset that this gives a box, as each library rounds them.

The formulas are in float64, and run on NumPy arrays (`xp` is `numpy`) and inside a kernel (`xp` is
`polykern.lang`). They keep each library's order of operations, which decides ties.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from polykern.core import options
from polykern.core.integers import Symbol
from polykern.ops.images.filters import CONVENTIONS, FILTERS, METHODS, Filter
from polykern.runtime.keys import holds_sizes

LONGEST_SIDE = 1 << 30
FITS = ("stretch", "cover", "contain", "shrink")
ROUNDINGS = ("torchvision", "transformers", "ultralytics")

_PILLOW_METHODS = ("nearest", "lanczos", "bilinear", "bicubic", "area", "hamming")
_SYNONYMS = {"box": "area", "nearest-exact": "nearest"}


@holds_sizes
class Request(NamedTuple):
    """The options that decide the pixels, checked. Exported programs may hold one, pickled."""

    caller: str
    size: int | tuple[int, int]
    crop: tuple[int, int] | None
    method: str
    convention: str
    max_size: int | None = None
    fit: str = "stretch"
    pad: bool = False
    center: bool = True
    rounding: str = "torchvision"

    @classmethod
    def of(
        cls,
        caller: str,
        size: Any,
        crop: Any,
        method: Any,
        convention: Any,
        max_size: Any = None,
        fit: Any = "stretch",
        pad: Any = False,
        center: Any = True,
        rounding: Any = "torchvision",
    ) -> Request:
        convention = options.choice(caller, "convention", convention, CONVENTIONS)
        method, size = _method(caller, method, convention), sides(caller, "size", size)
        if crop is not None:
            crop = sides(caller, "crop", crop)
            crop = crop if isinstance(crop, tuple) else (crop, crop)
        if rounding != "torchvision":
            rounding = options.choice(caller, "rounding", rounding, ROUNDINGS)
        if fit != "stretch":
            fit = options.choice(caller, "fit", fit, FITS)
        if fit != "stretch" and not isinstance(size, tuple):
            raise ValueError(f"{caller}: fit {fit!r} needs a size of (height, width), got {size}")
        if max_size is not None:
            if isinstance(size, tuple):
                raise ValueError(f"{caller}: max_size needs size to be a shorter side, got {size}")
            least = 1 if rounding == "transformers" else size
            max_size = options.integer(caller, "max_size", max_size, least, LONGEST_SIDE)
        if pad not in (False, True) or center not in (False, True):
            raise TypeError(f"{caller}: pad and center must be bools, got {pad!r} and {center!r}")
        return cls(
            caller, size, crop, method, convention, max_size, fit, bool(pad), bool(center), rounding
        )

    @property
    def filter(self) -> Filter:
        return FILTERS[self.convention][self.method]

    @property
    def stretches(self) -> bool:
        """Whether every box is resized to exactly `size`."""
        return self.fit == "stretch" and isinstance(self.size, tuple)

    @property
    def result(self) -> Any:
        """The result's height and width, or None if they depend on the images."""
        return self.crop or (self.size if self.stretches else None)

    def traced_result(self, height: int, width: int) -> Any:
        """`result` for an image whose sides are symbols, or None if integers alone cannot tell."""
        is_plain = self.max_size is None or self.rounding != "transformers"
        if self.result or isinstance(self.size, tuple) or not is_plain:
            return self.result
        is_upright = width <= height
        short, long = self.size, self.size * max(height, width) // min(height, width)
        if self.max_size is not None and long > self.max_size:
            short, long = max(self.max_size * short // long, 1), self.max_size
        return (long, short) if is_upright else (short, long)

    def resized(self, xp: Any, height: Any, width: Any) -> tuple[Any, Any]:
        if not isinstance(self.size, tuple):
            short, long = self._by_shorter_side(xp, self.size, height, width)
            upright = width <= height
            return xp.where(upright, long, short), xp.where(upright, short, long)
        rows, columns = self.size
        if self.fit == "stretch":
            return height * 0 + rows, width * 0 + columns
        covers = self.fit == "cover"
        if self.rounding == "torchvision":  # which has no such resize: this is timm's
            ratio = (xp.minimum if covers else xp.maximum)(height / rows, width / columns)
            ratio = xp.maximum(ratio, 1.0) if self.fit == "shrink" else ratio
            height, width = height / ratio, width / ratio
        else:
            scale = (xp.maximum if covers else xp.minimum)(rows / height, columns / width)
            scale = xp.minimum(scale, 1.0) if self.fit == "shrink" else scale
            height, width = height * scale, width * scale
        whole = xp.floor if self.rounding == "transformers" else xp.round
        return xp.maximum(whole(height), 1.0), xp.maximum(whole(width), 1.0)

    def _by_shorter_side(self, xp: Any, size: int, height: Any, width: Any) -> tuple[Any, Any]:
        short, long, most = xp.minimum(height, width), xp.maximum(height, width), self.max_size
        new_long = xp.floor(size * long / short)
        if most is None:
            return short * 0 + size, new_long
        if self.rounding == "transformers":
            exact = xp.where(long / short * size > most, most * short / long, float(size))
            new_short = xp.round(exact)
            new_long = xp.where(new_short == short, long, xp.floor(exact * long / short))
        else:
            new_short = xp.where(new_long > most, xp.floor(most * size / new_long), float(size))
            new_long = xp.minimum(new_long, float(most))
        return xp.maximum(new_short, 1.0), new_long

    def crop_start(self, xp: Any, margin: Any) -> Any:
        """Where the result starts in a resized side that is `margin` longer: negative to pad."""
        half = margin * (0.5 if self.center else 0.0)
        if self.rounding == "transformers":
            return xp.floor(half)
        return xp.where(margin < 0, xp.ceil(half), xp.round(half))


def sides(caller: str, name: str, value: Any) -> int | tuple[int, int]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    given = value if isinstance(value, tuple | list) else (value,)
    if len(given) not in (1, 2):
        raise ValueError(f"{caller}: {name} must be an integer or (height, width), got {value!r}")
    found = [
        side
        if _is_whole(side) and 0 < side <= LONGEST_SIDE
        else options.integer(caller, name, side, 1, LONGEST_SIDE)
        for side in given
    ]
    return found[0] if len(found) == 1 else (found[0], found[1])


def _is_whole(side: Any) -> bool:
    """An int, or a symbol for one, which `options.integer` would fix."""
    return type(side) is int or (isinstance(side, Symbol) and not isinstance(side, float))


def _method(caller: str, given: Any, convention: str) -> str:
    """A name, torchvision's InterpolationMode, or one of Pillow's constants."""
    method = getattr(given, "value", given)
    if type(method) is int and 0 <= method < len(_PILLOW_METHODS):
        if convention == "opencv" and method is given and method:
            raise ValueError(
                f"{caller}: method {method} is one filter to Pillow and another to OpenCV; name it"
            )
        method = _PILLOW_METHODS[method]
    if isinstance(method, str):
        method = _SYNONYMS.get(method, method)
    name = options.choice(caller, "method", method, METHODS)
    if name not in FILTERS[convention]:
        known = ", ".join(map(repr, FILTERS[convention]))
        raise ValueError(
            f"{caller}: convention {convention!r} has only method {known}, got {name!r}"
        )
    return name

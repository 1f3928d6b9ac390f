"""Which source pixels make each output pixel, and with what weights, in every convention.

The formulas are in float64, and run on NumPy arrays (`xp` is `numpy`) and inside a kernel (`xp` is
`polykern.lang`). Pillow's are exact only with its order of operations, so do not rearrange them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

METHODS = ("nearest", "bilinear", "bicubic", "area", "lanczos", "hamming")
CONVENTIONS = ("pillow", "pillow12", "opencv", "corners")

Shape = Callable[[Any, Any], Any]

_SLIVER = 1e-3  # OpenCV's area filter ignores an overlap of less than this
_HAMMING = 0.5400000214576721, 0.46000000834465027  # Pillow has 0.54 and 0.46 in float32


class Stretch(NamedTuple):
    """One axis of a resize."""

    size: Any
    resized: Any
    grows: Any
    """Whether either axis of the image is enlarged."""


class Window(NamedTuple):
    """Source pixels [start, stop) of one output. Neither end falls as the output moves on."""

    start: Any
    stop: Any
    weight: Callable[[Any], Any]


class Filter(NamedTuple):
    locate: Callable[[Any, Stretch, Any], Window]
    fixed_taps: int
    stretched_taps: int = 0
    """A window has at most fixed_taps + stretched_taps * max(size / resized, 1) pixels."""
    normalised: bool = False
    """Whether weights are divided by their sum, added from the left."""
    accumulates: bool = False
    """Whether `locate` takes half a step plus repeated steps, in place of the output's index."""
    has_sines: bool = False
    """A kernel's sine and NumPy's may differ in the last bit."""

    def window(self, xp: Any, stretch: Stretch, output: Any) -> Window:
        """An axis that keeps its size is copied."""
        start, stop, weight = self.locate(xp, stretch, output)
        kept, same = stretch.size == stretch.resized, xp.floor(output)
        return Window(
            xp.where(kept, same, xp.maximum(start, 0.0)),
            xp.where(kept, same + 1, xp.minimum(stop, stretch.size)),
            lambda pixel: xp.where(kept, 1.0, weight(pixel)),
        )


def _ones(like: Any) -> Any:
    return like * 0 + 1


def _box(xp: Any, x: Any) -> Any:
    return xp.where((x > -0.5) & (x <= 0.5), _ones(x), 0.0)


def _triangle(xp: Any, x: Any) -> Any:
    return xp.where(abs(x) < 1, 1 - abs(x), 0.0)


def _cubic(a: float, xp: Any, x: Any) -> Any:
    x = abs(x)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return xp.where(x < 1, near, xp.where(x < 2, far, 0.0))


def _lanczos(lobes: int, xp: Any, x: Any) -> Any:
    safe = xp.where(x == 0, 1.0, x)
    fast, slow = safe * math.pi, safe / lobes * math.pi
    product = xp.sin(fast) / fast * (xp.sin(slow) / slow)
    return xp.where(x == 0, 1.0, xp.where((x >= -lobes) & (x < lobes), product, 0.0))


def _hamming(xp: Any, x: Any) -> Any:
    angle = xp.where(x == 0, 1.0, abs(x)) * math.pi
    product = xp.sin(angle) / angle * (_HAMMING[0] + _HAMMING[1] * xp.cos(angle))
    return xp.where(x == 0, 1.0, xp.where(abs(x) < 1, product, 0.0))


def _antialiased(shape: Shape, width: int) -> Filter:
    """Pillow widens a filter by the scale, and cuts it off at the image's edge."""

    def locate(xp: Any, stretch: Stretch, output: Any) -> Window:
        scale = stretch.size / stretch.resized
        widening = xp.maximum(scale, 1.0)
        support, narrowing = width / 2 * widening, 1 / widening
        centre = (output + 0.5) * scale
        return Window(
            xp.floor(centre - support + 0.5),
            xp.floor(centre + support + 0.5),
            lambda pixel: shape(xp, (pixel - centre + 0.5) * narrowing),
        )

    return Filter(locate, 1, width, normalised=True)


def _step(stretch: Stretch) -> Any:
    """OpenCV's source pixels for each output pixel, which is not always size / resized."""
    return 1 / (stretch.resized / stretch.size)


def _at_centres(xp: Any, stretch: Stretch, output: Any) -> Any:
    return (output + 0.5) * _step(stretch) - 0.5


def _at_corners(xp: Any, stretch: Stretch, output: Any) -> Any:
    return output * (stretch.size - 1) / xp.maximum(stretch.resized - 1, 1.0)


def _around(xp: Any, stretch: Stretch, position: Any, shape: Shape, radius: int) -> Window:
    """The pixels within `radius` of a position. Those beyond an edge repeat the edge's pixel."""
    last, beyond = stretch.size - 1, range(1, radius + 1)
    before = sum(shape(xp, -distance - position) for distance in beyond)
    after = sum(shape(xp, last + distance - position) for distance in beyond)

    def weight(pixel: Any) -> Any:
        edges = xp.where(pixel == 0, before, 0.0) + xp.where(pixel == last, after, 0.0)
        return shape(xp, pixel - position) + edges

    below = xp.floor(position)
    return Window(xp.minimum(below - (radius - 1), last), below + (radius + 1), weight)


def _interpolated(place: Callable[..., Any], shape: Shape, radius: int) -> Filter:
    def locate(xp: Any, stretch: Stretch, output: Any) -> Window:
        return _around(xp, stretch, place(xp, stretch, output), shape, radius)

    return Filter(locate, 2 * radius, normalised=True)


def _overlaps(xp: Any, stretch: Stretch, output: Any) -> Window:
    """OpenCV's area: each pixel's share of the output, or a blend of two if any axis grows."""
    step = _step(stretch)
    left = output * step
    right, first = left + step, xp.floor(left)
    cell = xp.minimum(step, stretch.size - left)
    rest = output + 1 - (first + 1) * (stretch.resized / stretch.size)
    # OpenCV takes the fraction in float32, where a rest just short of one is whole.
    fraction = xp.where((rest > 0) & (rest < 1 - 2.0**-25), rest, 0.0)
    blend = _around(xp, stretch, first + fraction, _triangle, 1)

    def weight(pixel: Any) -> Any:
        overlap = xp.minimum(pixel + 1, right) - xp.maximum(pixel, left)
        share = xp.where(overlap > _SLIVER, overlap / cell, 0.0)
        return xp.where(stretch.grows, blend.weight(pixel), share)

    stop = xp.where(stretch.grows, first + 2, xp.floor(right) + 1)
    return Window(xp.minimum(first, stretch.size - 1), stop, weight)


def _pixel_at(xp: Any, stretch: Stretch, position: Any) -> Window:
    pixel = xp.minimum(xp.floor(position), stretch.size - 1)
    return Window(pixel, pixel + 1, _ones)


def _pixel_before(xp: Any, stretch: Stretch, output: Any) -> Window:
    return _pixel_at(xp, stretch, output * _step(stretch))


_PILLOW = {
    "nearest": Filter(_pixel_at, 1, accumulates=True),
    "bilinear": _antialiased(_triangle, 2),
    "bicubic": _antialiased(functools.partial(_cubic, -0.5), 4),
    "area": _antialiased(_box, 1),
    "lanczos": _antialiased(functools.partial(_lanczos, 3), 6)._replace(has_sines=True),
    "hamming": _antialiased(_hamming, 2)._replace(has_sines=True),
}

FILTERS = {
    "pillow": _PILLOW,
    "pillow12": _PILLOW,
    "opencv": {
        "nearest": Filter(_pixel_before, 1),
        "bilinear": _interpolated(_at_centres, _triangle, 1),
        "bicubic": _interpolated(_at_centres, functools.partial(_cubic, -0.75), 2),
        "area": Filter(_overlaps, 2, 1),
        "lanczos": _interpolated(_at_centres, functools.partial(_lanczos, 4), 4)._replace(
            has_sines=True
        ),
    },
    "corners": {"bilinear": _interpolated(_at_corners, _triangle, 1)},
}

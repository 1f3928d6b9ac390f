"""What differs from image to image in a call: boxes, sources, flips, colours and fills.

Each is given for all the results or for each. What the host can read is checked there. An array on
the images' GPU, or one that JAX is tracing, is left where it is.
"""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from polykern.core.dtypes import DType, bf16
from polykern.core.errors import TracedError
from polykern.ops.images.placements import NDArray
from polykern.runtime import frontend

ADJUSTMENTS = ("brightness", "contrast", "saturation", "hue")
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
NO_STEP = -1

_STEPS = {name: float(step) for step, name in enumerate(ADJUSTMENTS)}
_LARGEST_FACTOR = float(np.finfo(np.float32).max)
_PLAIN = (bool, int, float, list, tuple, range, np.ndarray, np.generic, memoryview, str)


class Unread(NamedTuple):
    """An array that stays on the device."""

    array: Any
    shape: tuple[int, ...]
    kind: str


class Steps(NamedTuple):
    """Colours that need no check."""

    table: Any
    """(results or 1, steps, 2), of adjustments and factors."""
    rounds: int
    """The most contrasts that one image has."""


def stays_on_device(given: Any, like: Any) -> bool:
    """Whether reading an array would wait for the GPU of `like`, or is impossible."""
    front = frontend.find("preprocess", [like])
    if not front.owns(given):
        return False
    if front.has_addresses:
        return front.device(given)[0] == "cuda" and front.device(given) == front.device(like)
    try:
        front.to_host(given)
    except TracedError:
        return True
    return False


def fetch(rule: str, given: Any, like: Any = None) -> NDArray | Unread:
    """An argument as a NumPy array, unless it lies beside `like`."""
    if not isinstance(given, _PLAIN) and hasattr(given, "shape"):
        front = frontend.find("preprocess", [given])
        if like is not None and stays_on_device(given, like):
            dtype = front.view("", given).dtype
            array = given.detach() if getattr(given, "requires_grad", False) else given
            return Unread(array, tuple(given.shape), _kind(dtype))
        given = front.to_host(given)
    try:
        values = np.asarray(given)
    except ValueError:
        raise ValueError(f"{rule}, got {given!r}") from None
    return values.astype(np.float64) if values.dtype.type.__name__ == bf16.name else values


def _kind(dtype: DType) -> str:
    return "f" if dtype.is_float else "i" if dtype.is_integer else dtype.kind[0]


def per_result(
    caller: str, name: str, values: NDArray | Unread, count: int, form: tuple[Any, ...]
) -> Any:
    """Check an argument's shape and dtype against its form, which is in `FORMS`."""
    shape, kinds, what = form
    kind = values.kind if isinstance(values, Unread) else values.dtype.kind
    is_empty = count == 0 and values.shape[:1] == (0,)
    if not is_empty and (values.shape not in (shape, (count, *shape)) or kind not in kinds):
        rule = f"{caller}: {name} must be {what}, for all {count} images or for each"
        if kind not in kinds:
            given = values.array if isinstance(values, Unread) else values
            raise TypeError(f"{rule}, got dtype {given.dtype}")
        hint = "; sources= gives each box's image" if values.shape[1:] == (4,) == shape else ""
        raise ValueError(f"{rule}, got shape {values.shape}{hint}")
    return values


BOX = (4,), "uif", "four numbers (top, left, height, width)"
SOURCE = (), "ui", "an image's number"
FLIP = (), "bui", "a bool"


def check_sources(caller: str, sources: NDArray, images: int) -> None:
    bad = (sources < 0) | (sources >= images)
    if bad.any():
        box = int(bad.argmax())
        raise ValueError(
            f"{caller}: there are {images} images, but the source of box {box} is image "
            f"{sources[box]}"
        )


def fills(caller: str, given: Any, count: int, channels: int, pixels: DType) -> NDArray:
    """float64 with a column for each channel, and a row for each result or one for all."""
    rule = (
        f"{caller}: fill must be a number, one for each of {channels} channels, or a row of them "
        f"for each of {count} images"
    )
    values: Any = fetch(rule, given)
    if values.dtype.kind not in "uif":
        raise TypeError(f"{rule}, got {given!r}")
    rows = np.atleast_2d(values).astype(np.float64)
    if rows.ndim > 2 or len(rows) not in (1, count) or rows.shape[1] not in (1, channels):
        raise ValueError(f"{rule}, got shape {values.shape}")
    if pixels.is_float:
        good, allowed = np.isfinite(rows), "finite"
    else:
        low, high = pixels.limits
        good = (rows >= low) & (rows <= high) & (rows == np.floor(rows))
        allowed = f"whole and from {low} to {high}, as {pixels} pixels are"
    if not good.all():
        image = int(good.all(axis=1).argmin())
        shown = (values[image] if values.ndim == 2 else values).tolist()
        raise ValueError(f"{caller}: fill must be {allowed}, but image {image} has fill {shown}")
    return rows.repeat(channels // rows.shape[1], axis=1)


def color_steps(caller: str, given: Any, count: int, like: Any) -> Steps:
    if isinstance(given, Steps):
        return given
    rule = (
        f"{caller}: color must be a list of (name, factor) pairs, or an array (steps, 2) of "
        f"(number, factor), for all {count} images or for each"
    )
    is_list = isinstance(given, list | tuple)
    table = _from_pairs(caller, rule, given) if is_list else fetch(rule, given, like)
    shape = table.shape
    if len(shape) not in (2, 3) or shape[-1] != 2 or shape[:-2] not in ((), (count,)):
        raise ValueError(f"{rule}, got {f'{len(given)} lists' if is_list else f'shape {shape}'}")
    if (table.kind if isinstance(table, Unread) else table.dtype.kind) not in "uif":
        raise TypeError(f"{rule}, got {given!r}")
    if isinstance(table, Unread):
        return Steps(table.array, shape[-2])
    table = table.astype(np.float64, copy=False).reshape(
        count if len(shape) == 3 else 1, *shape[-2:]
    )
    steps, factors = table[..., 0], table[..., 1]
    blends = (steps == BRIGHTNESS) | (steps == CONTRAST) | (steps == SATURATION)
    good = blends & (factors >= 0) & (factors <= _LARGEST_FACTOR)
    good |= (steps == HUE) & (abs(factors) <= 0.5) | (steps == NO_STEP)
    if not good.all():
        image, place = np.argwhere(~good)[0]
        step, factor = table[image, place].tolist()
        if step not in _STEPS.values():
            raise ValueError(f"{caller}: a step of color is -1 to 3, but image {image} has {step}")
        allowed = "from -0.5 to 0.5" if step == HUE else "finite and not negative"
        raise ValueError(
            f"{caller}: a factor of {ADJUSTMENTS[int(step)]} must be {allowed}, but image {image} "
            f"has {factor}"
        )
    return Steps(table, int((steps == CONTRAST).sum(axis=1).max(initial=0)))


def _from_pairs(caller: str, rule: str, given: Any) -> NDArray:
    first = given[0] if given else None
    if not given or (isinstance(first, list | tuple) and first and isinstance(first[0], str)):
        return np.asarray(_from_pairs(caller, rule, [given])[0])
    lists = [() if steps is None else steps for steps in given]
    try:
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        flat = [
            n for steps in lists for name, factor in steps for n in (_STEPS[name], factor + 0.0)
        ]
        pairs = np.fromiter(flat, np.float64, len(flat)).reshape(-1, 2)
    except (KeyError, TypeError, ValueError, OverflowError):
        image = next((n for n, steps in enumerate(lists) if not _are_steps(steps)), 0)
        raise ValueError(
            f"{rule}, and a name one of {', '.join(map(repr, ADJUSTMENTS))}, but image {image} has "
            f"{lists[image]!r}"
        ) from None
    table = np.full((len(lists), lengths.max(), 2), float(NO_STEP))
    table[np.arange(table.shape[1]) < lengths[:, None]] = pairs
    return table


def _are_steps(steps: Any) -> bool:
    try:
        return all(name in _STEPS and isinstance(factor, numbers.Real) for name, factor in steps)
    except (TypeError, ValueError):
        return False

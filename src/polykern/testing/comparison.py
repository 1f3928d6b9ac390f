"""Whether a result agrees with its reference."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from polykern.core.dtypes import FLOATS
from polykern.testing.engines import NDArray

_FLOATS = frozenset(dtype.numpy for dtype in FLOATS)
_SINGLE_TOLERANCE, _DOUBLE_TOLERANCE = 4e-6, 1e-13


def is_float(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype in _FLOATS


def widened(array: NDArray) -> NDArray:
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64) if is_float(array) else array


def as_results(returned: Any) -> list[Any]:
    return list(returned) if isinstance(returned, tuple | list) else [returned]


def assert_agrees(returned: Any, reference: Any, tolerance: float | None) -> None:
    results, wanted = as_results(returned), as_results(reference)
    if len(results) != len(wanted):
        raise AssertionError(
            f"there are {len(results)} results, and the reference has {len(wanted)}"
        )
    for place, (result, expected) in enumerate(zip(results, wanted, strict=True)):
        name = f"result {place}" if len(results) > 1 else "the result"
        if result is not None and expected is not None:
            _assert_array_agrees(name, np.asarray(result), np.asarray(expected), tolerance)
        elif result is not expected:
            raise AssertionError(f"only one of {name} and its reference is None")


def _assert_array_agrees(
    name: str, result: NDArray, expected: NDArray, tolerance: float | None
) -> None:
    unrounded = is_float(result) and expected.dtype == np.float64
    if result.shape != expected.shape or not (unrounded or result.dtype == expected.dtype):
        raise AssertionError(
            f"{name} is {result.dtype}{list(result.shape)}, and its reference "
            f"{expected.dtype}{list(expected.shape)}"
        )
    with np.errstate(all="ignore"):
        if is_float(result):
            right = _floats_agree(result, widened(expected), tolerance)
        elif tolerance and result.dtype.kind in "iu":
            right = abs(result.astype(np.float64) - expected) <= tolerance
        else:
            right = (result == expected) | ((result != result) & (expected != expected))
    if not right.all():
        first = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(
            f"{name} is wrong in {np.count_nonzero(~right)} of {right.size} places: "
            f"at {first} it is {result[first]}, and the reference {expected[first]}"
        )


def _floats_agree(result: NDArray, expected: NDArray, tolerance: float | None) -> Any:
    """Allow for arithmetic, in proportion to the largest value, and then for one rounding."""
    if tolerance is None:
        tolerance = _DOUBLE_TOLERANCE if result.dtype == np.float64 else _SINGLE_TOLERANCE
    facts, value = ml_dtypes.finfo(result.dtype), widened(result)  # type: ignore[no-untyped-call]
    scale = abs(expected[np.isfinite(expected)]).max(initial=0)
    rounding = np.maximum(abs(expected) * float(facts.eps), float(facts.smallest_subnormal)) / 2
    near = np.isfinite(expected) & (abs(value - expected) <= tolerance * scale + rounding)
    overflows = np.isinf(value) & (value == widened(expected.astype(result.dtype)))
    return near | overflows | (np.isnan(value) & np.isnan(expected))

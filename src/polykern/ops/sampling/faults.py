"""Saying what is wrong with a row that a kernel found bad. Only that row comes to the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from polykern.core.dtypes import as_dtype
from polykern.ops.sampling.binomial import MOST_TRIALS
from polykern.ops.sampling.pvals import MOST_TOLERANCE, PER_OUTCOME, TOLERANCES
from polykern.ops.sampling.tiles import BAD, EMPTY
from polykern.runtime.frontend import Frontend

Place = tuple[int, ...]
NDArray = np.ndarray[Any, Any]

_PIECE = 1 << 16

RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("finite and not negative", lambda t: 0 <= t < math.inf),
    "top_k": ("at least 1, or 0 or -1 for no filter", lambda k: k >= -1),
    "min_p": ("from 0 to 1", lambda p: 0 <= p <= 1),
    "offset": ("from 0 to 2^63 - 1", lambda offset: 0 <= offset < 1 << 63),
    "top_p": ("above 0 and at most 1", lambda p: 0 < p <= 1),
    "n": ("from 0 to 2^53", lambda n: 0 <= n <= MOST_TRIALS),
}


def first_fault(front: Frontend, faults: Any, batch: Place) -> Place | None:
    """The first bad row, given a verdict on each row or on each of its tiles."""
    report = front.read_bytes(faults)
    if BAD not in report and (
        EMPTY not in report or bytes([EMPTY]) * (len(report) // math.prod(batch)) not in report
    ):
        return None
    verdicts = np.frombuffer(report, np.uint8).reshape(*batch, -1)
    bad = (verdicts == BAD).any(-1) | (verdicts == EMPTY).all(-1)
    return tuple(map(int, np.unravel_index(bad.argmax(), batch))) if bad.any() else None


def _named(name: str, place: Place) -> str:
    return f"{name}[{', '.join(map(str, place))}]" if place else name


def require_option(caller: str, name: str, value: Any, place: Place = ()) -> None:
    rule, holds = RULES[name]
    if not holds(value):
        found = f"{_named(name, place)} = {value}" if place else value
        raise ValueError(f"{caller}: {name} must be {rule}, got {found}")


def require_option_of_row(caller: str, name: str, front: Frontend, option: Any, row: Place) -> None:
    if front.owns(option):
        values = front.to_host(option)
        values = values[..., 0] if values.ndim > len(row) else values
        own = zip(row[len(row) - values.ndim :], values.shape, strict=True)
        place = tuple(min(at, size - 1) for at, size in own)
        require_option(caller, name, values[place].item(), place)


def _pieces(given: NDArray) -> Iterator[tuple[int, NDArray]]:
    """As float64, which for the whole of a long row might not fit in memory."""
    for start in range(0, len(given), _PIECE):
        yield start, given[start : start + _PIECE].astype(np.float64)


def _require_all(
    caller: str, name: str, rule: str, given: NDArray, least: float, row: Place
) -> None:
    for start, values in _pieces(given):
        if not (good := (values >= least) & (values < math.inf)).all():
            column = start + int(np.argmin(good))
            raise ValueError(
                f"{caller}: {rule}, got {_named(name, (*row, column))} = {given[column]!s}"
            )


def explain_pvals(caller: str, front: Frontend, pvals: Any, row: Place) -> NoReturn:
    given = front.to_host(pvals[row])
    total, column, dtype = 0.0, 0, as_dtype(given.dtype)
    tolerance = min(len(given) * PER_OUTCOME[dtype] + TOLERANCES[dtype], MOST_TOLERANCE)
    _require_all(caller, "pvals", "pvals must be finite and not negative", given, 0, row)
    for start, values in _pieces(given):
        with np.errstate(over="ignore"):
            totals = total + np.cumsum(values)
        at = min(int(np.searchsorted(totals, 1 + tolerance, "right")), len(values) - 1)
        total, column = totals[at], start + at
        if total > 1 + tolerance:
            break
    raise ValueError(
        f"{caller}: {given.dtype.name} pvals must total at most 1 + {tolerance:.2g}, got "
        f"{total} by {_named('pvals', (*row, column))}"
    )


def explain_weights(
    caller: str,
    front: Frontend,
    weights: Any,
    row: Place,
    logits: bool,
    samples: int,
    **options: Any,
) -> NoReturn:
    given = front.to_host(weights[row])
    empty = -math.inf if logits else 0
    rule = "logits must be finite or -inf" if logits else "weights must be finite and not negative"
    _require_all(caller, "weights", rule, given, empty, row)
    for name, option in options.items():
        require_option_of_row(caller, name, front, option, row)
    where = f"row {row[0] if len(row) == 1 else row} of weights" if row else "weights"
    possible = sum(int((values > empty).sum()) for _, values in _pieces(given))
    kind = "logits above -inf" if logits else "non-zero weights"
    if possible == 0:
        raise ValueError(f"{caller}: a row needs {kind}, but {where} is all {empty or 'zero'}")
    found = possible if possible < samples else "too few left by its filters, or a temperature of 0"
    raise ValueError(
        f"{caller}: {samples} draws without replacement need as many {kind}, "
        f"but {where} has {found}"
    )

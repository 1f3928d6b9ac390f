"""vmap of the operators on rows of weights, as one call on all the examples' rows."""

from __future__ import annotations

import math
from typing import Any

from polykern.ops.sampling.categorical import draw
from polykern.ops.sampling.probabilities import spread
from polykern.runtime.batching import Batched

_MOST_REPEATED = 1 << 24
"""Weights that the examples share may be copied for each, so past this they take turns."""


def _for_all(batched: Batched, at: int, shape: tuple[int, ...], trailing: int = 0) -> Any:
    """An argument as (examples, *shape), after the last `trailing` axes of its own are dropped."""
    array, is_mapped = batched.arguments[at], batched.mapped[at]
    own = array.shape[is_mapped : array.ndim - trailing]
    padded = array.reshape((batched.size if is_mapped else 1, *[1] * (len(shape) - len(own)), *own))
    return batched.xp.broadcast_to(padded, (batched.size, *shape))


def _rows_of_all(batched: Batched, options: list[int]) -> list[Any] | None:
    """The arguments, with the weights and the options at these positions laid out for all."""
    rows, arguments = batched.call.rows, list(batched.arguments)
    is_too_large = not batched.mapped[0] and batched.size * rows.weights.size > _MOST_REPEATED
    if batched.options["check"] or is_too_large:
        return None
    arguments[0] = _for_all(batched, 0, rows.weights.shape)
    for at in options:
        if at < len(arguments) and hasattr(arguments[at], "shape"):
            has_column = arguments[at].ndim - batched.mapped[at] == rows.weights.ndim
            arguments[at] = _for_all(batched, at, rows.weights.shape[:-1], has_column)
    return arguments


@spread.batching
def _spread_all(batched: Batched) -> Any:
    arguments = _rows_of_all(batched, [1, 2, 3, 4])
    return arguments and spread(*arguments, **batched.options)


@draw.batching
def _draw_all(batched: Batched) -> Any:
    arguments, rows = _rows_of_all(batched, [2, 3, 4, 5, 7]), batched.call.rows
    if arguments is None or len(arguments) < 8:
        return None
    at = 1 if arguments[6] is None else 6
    if batched.mapped[at] or at == 6:
        shape = (*rows.weights.shape[:-1], rows.seed.shape[-1])
        own = shape if at == 6 else (*[1] * (len(shape) - 1), shape[-1])
        seeds = arguments[at].reshape((batched.size if batched.mapped[at] else 1, *own))
        arguments[1], arguments[6] = None, batched.xp.broadcast_to(seeds, (batched.size, *shape))
    period = rows.period or max(math.prod(rows.weights.shape[:-1]), 1)
    return draw(*arguments, **batched.options | {"period": period})

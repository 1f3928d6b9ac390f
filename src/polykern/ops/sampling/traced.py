"""The public functions of sampling as steps of a traced program."""

from __future__ import annotations

from typing import Any

import numpy as np

from polykern.core import options
from polykern.core.dtypes import i64
from polykern.core.views import View
from polykern.ops.elementwise.op import broadcast_shape
from polykern.runtime.procedures import Outline, Procedure


def _shape(values: Any) -> tuple[Any, ...]:
    return values.shape if isinstance(values, View) else np.shape(values)


def _rows(caller: str, name: str, values: Any) -> tuple[Any, ...]:
    if not (shape := _shape(values)):
        raise ValueError(f"{caller}: {name} need at least one axis, got shape ()")
    return shape


def _any_list(*arguments: Any) -> bool:
    """The host copies each to the device."""
    return any(isinstance(each, tuple) for each in arguments)


@Procedure
def checking(pvals: Any) -> Outline:
    return Outline(None, waits=True)


@Procedure
def counting(n: Any, pvals: Any, size: Any, seed: Any, check: Any) -> Outline:
    caller = "multinomial"
    *rows, outcomes = _rows(caller, "pvals", pvals)
    if size is None:
        shapes = {"n": _shape(n), "the rows of pvals": rows}
        batch = broadcast_shape(caller, [View.dense(name, i64, s) for name, s in shapes.items()])
    else:
        batch = options.shape(caller, "size", size if isinstance(size, tuple) else (size,))
    counts = View.dense("counts", i64, [*batch, outcomes])
    return Outline(counts, waits=bool(check) or _any_list(n, pvals))


@Procedure
def drawing(weights: Any, num_samples: Any, check: Any, **others: Any) -> Outline:
    caller = "categorical"
    samples = options.shape(caller, "num_samples", (num_samples,))
    indices = View.dense("indices", i64, [*_rows(caller, "weights", weights)[:-1], *samples])
    return Outline(indices, waits=bool(check) or _any_list(weights, *others.values()))

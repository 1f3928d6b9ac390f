"""Checks of the values in index arrays. Kernels stay in bounds without them.

Reading a GPU's array waits for the device. Every layer of a model passes the same array, so one
that has passed is not read again until it changes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from polykern.core.errors import TracedError
from polykern.runtime import dynamo, frontend

Values = np.ndarray[Any, Any]
Rule = Callable[[Values, int], str | None]

_PASSED: dict[Rule, tuple[Callable[[], Any], int, int]] = {}


def require(
    caller: str, name: str, array: Any, rule: Rule, like: Any = None, axis: int = 0
) -> None:
    """`rule` gets the size of `like` on `axis`. The operator refuses wrong types and shapes."""
    if array is None or dynamo.is_reading():
        return
    shape = getattr(like, "shape", ())
    limit = shape[axis] if len(shape) > axis else -1
    passed = _PASSED.get(rule)
    if passed and passed[0]() is array and passed[1:] == (array._version, limit):
        return
    front = frontend.BY_TYPE.get(type(array))
    if front is None and hasattr(array, "shape"):
        front = frontend.find(caller, [array])
    if front is None or front.is_abstract(array) or (like is not None and limit < 0):
        return
    on_gpu = front.has_addresses and front.device(array)[0] == "cuda"
    if on_gpu and front.trial_stream(array) is None:  # a CUDA graph is being captured
        return
    try:
        values = front.to_host(array)
    except TracedError:  # under jax.jit
        return
    if values.dtype.kind == "i" and values.size and (fault := rule(values, limit)):
        raise ValueError(f"{caller}: {name} {fault}")
    # PyTorch counts no changes to a tensor that was made in inference mode.
    if on_gpu and hasattr(array, "is_inference") and not array.is_inference():
        _PASSED[rule] = weakref.ref(array), array._version, limit


def sequence_ids(ids: Values, _: int) -> str | None:
    if ids.ndim != 2 or not (ids[:, 1:] < ids[:, :-1]).any():
        return None
    for row, line in enumerate(ids):
        runs = line[np.r_[True, line[1:] != line[:-1]]]
        found, counts = np.unique(runs[runs >= 0], return_counts=True)
        if (counts > 1).any():
            repeated = found[counts > 1][0]
            return f"must keep a sequence's tokens together, but id {repeated} recurs in row {row}"
    return None


def offsets(values: Values, tokens: int) -> str | None:
    if values.ndim != 1:
        return None
    if (falls := np.flatnonzero(values[1:] < values[:-1])).size:
        return f"must not decrease, but has {values[falls[0]]} and then {values[falls[0] + 1]}"
    if values[0] != 0 or values[-1] != tokens:
        return f"must run from 0 to the {tokens} tokens of x, got {values[0]} to {values[-1]}"
    return None


def slots(values: Values, pool: int) -> str | None:
    used = np.sort(values[values >= 0])
    if used.size and used[-1] >= pool:
        return f"must be below the pool's size of {pool}, or negative for padding, got {used[-1]}"
    repeated = used[1:][used[1:] == used[:-1]]
    return f"must not repeat, but has {repeated[0]} twice" if repeated.size else None


def positions(values: Values, _: int) -> str | None:
    return f"must not be negative, got {values.min()}" if values.min() < 0 else None

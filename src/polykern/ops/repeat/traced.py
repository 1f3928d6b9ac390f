"""The public functions of repeating as steps of a traced program, and repeating under vmap."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from polykern.core import options
from polykern.core.dtypes import i32, i64
from polykern.core.integers import Symbol
from polykern.core.views import View
from polykern.ops.arguments import array_frontend
from polykern.ops.repeat import op
from polykern.runtime.batching import Batched
from polykern.runtime.operators import Backward
from polykern.runtime.procedures import Outline, Procedure, filled

_ANY_SIZE = 2
"""In place of a size that only the counts can tell."""


def _along(caller: str, array: Any, axis: Any) -> tuple[int | None, Any]:
    """The axis counted from the front, and its length."""
    if not isinstance(array, View):
        raise TypeError(f"{caller}: the first argument must be a tensor, got {array!r:.80}")
    if axis is None:
        return None, array.size
    axis = options.integer(caller, "axis", axis, -array.ndim, array.ndim - 1) % array.ndim
    return axis, array.shape[axis]


def _size(caller: str, name: str, value: Any) -> Any:
    return value if isinstance(value, Symbol) else options.integer(caller, name, value, 0, 1 << 62)


def _counts(caller: str, repeats: Any) -> tuple[Any, list[Any] | None]:
    """How many counts there are, and their values unless they are in an array."""
    if isinstance(repeats, View):
        return repeats.size, None
    listed = repeats if isinstance(repeats, tuple) else (repeats,)
    flat = [each[0] if isinstance(each, tuple) and len(each) == 1 else each for each in listed]
    return len(flat), [_size(caller, "each of repeats", each) for each in flat]


def _outline(array: View, axis: int | None, size: Any, waits: bool, **details: Any) -> Outline:
    known = _ANY_SIZE if size is None else size
    shape = (known,) if axis is None else (*array.shape[:axis], known, *array.shape[axis + 1 :])
    result = View.dense("result", array.dtype, shape, None if axis is None else array.order)
    unknown = (axis or 0) if size is None else None
    return Outline(result, waits=waits, unknown_axis=unknown, read=array, axis=axis, **details)


def _require_size(caller: str, output_size: Any, check: Any) -> Any:
    if output_size is None and not check:
        raise ValueError(f"{caller}: check=False with an array of repeats needs output_size")
    return None if output_size is None else _size(caller, "output_size", output_size)


@Procedure
def repeating(x: Any, repeats: Any, axis: Any, output_size: Any, check: Any) -> Outline:
    caller = "repeat_interleave"
    axis, length = _along(caller, x, axis)
    number, counts = _counts(caller, repeats)
    if counts is None:
        size, waits = _require_size(caller, output_size, check), bool(check)
    else:
        size, waits = (counts[0] * length, False) if number == 1 else (sum(counts), True)
    return _outline(x, axis, size, waits, length=length, uniform=number == 1)


@Procedure
def summing(dy: Any, repeats: Any, axis: Any, check: Any) -> Outline:
    caller = "repeat_interleave_grad"
    axis, size = _along(caller, dy, axis)
    number, counts = _counts(caller, repeats)
    if number != 1:
        length, waits = number, counts is not None or bool(check)
    elif counts is None:
        length, waits = None, True
    else:
        length, waits = size // counts[0] if counts[0] else 1, False
    return _outline(dy, axis, length, waits, total=size, uniform=number == 1)


@Procedure
def indexing(repeats: Any, output_size: Any, check: Any) -> Outline:
    caller = "repeats_to_index"
    _along(caller, repeats, None)
    like = View.dense("index", i32 if repeats.dtype is i32 else i64, [])
    return _outline(like, None, _require_size(caller, output_size, check), bool(check))


def _repeats(backward: Backward, like: Any) -> Any:
    """The counts as the operators take them. The forward call has checked them."""
    repeats = filled(backward.options, backward.arguments)["repeats"]
    if backward.call.uniform or not isinstance(repeats, tuple):
        return None if backward.call.uniform else repeats
    front = array_frontend("repeat_interleave", "x", like)
    return front.from_host(np.array(repeats, np.int64), like, wait=False)


@repeating.gradient()
def _repeating_gradient(backward: Backward, dy: Any) -> Any:
    call = backward.call
    shape = call.read.shape if call.axis is None else None
    repeats = _repeats(backward, dy)
    return op.gradient(dy, repeats, None, axis=call.axis, length=call.length, shape=shape)


@summing.gradient()
def _summing_gradient(backward: Backward, ddx: Any) -> Any:
    call = backward.call
    ddy = op.forward(ddx, _repeats(backward, ddx), None, axis=call.axis, size=call.total)
    return ddy.reshape(call.read.shape)


@repeating.batching
@summing.batching
@op.forward.batching
@op.gradient.batching
def _with_shared_counts(batched: Batched) -> Any:
    if any(batched.mapped[1:]):
        return None
    (array, *others), given = batched.arguments, batched.options
    axis, unflattened = given["axis"], given.get("shape")
    if axis is None:
        array, axis = array.reshape((batched.size, math.prod(array.shape[1:]))), 0
    kept = {name: value for name, value in given.items() if name != "shape"}
    result = batched.op(array, *others, **kept | {"axis": axis if axis < 0 else axis + 1})
    return result if unflattened is None else result.reshape((batched.size, *unflattened))

"""The public functions of sampling as steps of a traced program."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from polykern.core import options
from polykern.core.dtypes import f32, f64, i64
from polykern.core.views import View
from polykern.ops.arguments import array_frontend
from polykern.ops.elementwise.op import broadcast_shape
from polykern.ops.sampling import probabilities
from polykern.runtime.batching import Batched
from polykern.runtime.frontend import Frontend
from polykern.runtime.operators import Backward
from polykern.runtime.procedures import Outline, Procedure, Slot, filled


def _shape(values: Any) -> tuple[Any, ...]:
    return values.shape if isinstance(values, View) else np.shape(values)


def _rows(caller: str, name: str, values: Any) -> tuple[Any, ...]:
    if not (shape := _shape(values)):
        raise ValueError(f"{caller}: {name} need at least one axis, got shape ()")
    return shape


def _any_list(*arguments: Any) -> bool:
    """The host copies each to the device."""
    return any(isinstance(each, tuple) for each in arguments)


def require_unsigned_words(caller: str, seed: Any) -> None:
    """Two signed integers are more likely meant as a seed for each of two rows."""
    if _is_signed_pair(seed):
        raise ValueError(
            f"{caller}: a seed array must hold one integer, or two uint32 words, got int32 of "
            "shape (2,); for a seed for each row, pass categorical row_seeds="
        )


def require_one_seed(caller: str, seed: Any) -> None:
    if seed is not None:
        raise ValueError(f"{caller}: give either seed or row_seeds, not both")


def _is_signed_pair(seed: Any) -> bool:
    return getattr(seed, "shape", None) == (2,) and str(seed.dtype) in ("int32", "torch.int32")


class _Seeded(Procedure):
    def _traced(self, front: Frontend, like: Any, arguments: Any, named: dict[str, Any]) -> Any:
        require_unsigned_words(self.name, named.get("seed"))
        if named.get("row_seeds") is not None:
            require_one_seed(self.name, named.get("seed"))
            named = {**named, "seed": 0}  # so that none is drawn
        return super()._traced(front, like, arguments, named)

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        """A step of a program. Those of the first release may hold a key as signed words."""
        given = filled(options, arrays)
        if given.get("row_seeds") is not None:
            given["seed"] = None
        elif _is_signed_pair(seed := given["seed"]):
            given["seed"] = seed.view(sys.modules["torch"].uint32)
        return self.public(**given)


@Procedure
def checking(pvals: Any) -> Outline:
    return Outline(None, waits=True)


@_Seeded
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


@_Seeded
def drawing(weights: Any, num_samples: Any, check: Any, **others: Any) -> Outline:
    caller = "categorical"
    samples = options.shape(caller, "num_samples", (num_samples,))
    indices = View.dense("indices", i64, [*_rows(caller, "weights", weights)[:-1], *samples])
    logprobs = View.dense("logprobs", f32, indices.shape)
    is_listed = _any_list(weights, *others.values()) or isinstance(others.get("row_seeds"), int)
    outputs = (indices, logprobs) if others.get("return_logprobs") else indices
    return Outline(outputs, waits=bool(check) or is_listed)


@Procedure
def spreading(weights: Any, check: Any, **others: Any) -> Outline:
    shape = _rows("filtered_probabilities", "weights", weights)
    dtype = f64 if getattr(weights, "dtype", f64) is f64 else f32
    waits = bool(check) or _any_list(weights, *others.values())
    return Outline(View.dense("probabilities", dtype, shape), waits=waits)


@spreading.gradient(outputs=(0,))
def _spreading_gradient(backward: Backward, dy: Any) -> list[Any]:
    given, found = filled(backward.options, backward.arguments), backward.outputs[0]

    def as_array(value: Any) -> Any:
        if not isinstance(value, tuple):
            return value
        front = array_frontend(spreading.name, "weights", found)
        return front.from_host(np.array(value, np.float64), found, wait=False)

    inputs = as_array(given["weights"]), as_array(given["temperature"])
    gradients = probabilities.gradients(dy, found, *inputs, given["logits"])
    slots = backward.options["weights"], backward.options["temperature"]
    by_slot = dict(zip(slots, gradients, strict=True))
    return [by_slot.get(Slot(at)) for at in range(len(backward.arguments))]


@drawing.batching
def _draw_rows(batched: Batched) -> Any:
    """Examples of one row each are a batch with a seed for each row."""
    options, arrays = batched.options, list(batched.arguments)
    weights, seed = options["weights"], options["seed"]
    if type(weights) is not Slot or options.get("row_seeds", 0) is not None:
        return None
    shapes = [
        array.shape[is_mapped:] for array, is_mapped in zip(arrays, batched.mapped, strict=True)
    ]
    others = [shape for at, shape in enumerate(shapes) if Slot(at) not in (weights, seed)]
    if len(shapes[weights.position]) != 1 or any(others) or _any_list(*options.values()):
        return None
    rows = arrays[weights.position]
    arrays[weights.position] = batched.xp.broadcast_to(rows, (batched.size, rows.shape[-1]))
    if type(seed) is Slot:
        words = math.prod(shapes[seed.position])
        seeds = arrays[seed.position].reshape((-1, words))
        arrays[seed.position] = batched.xp.broadcast_to(seeds, (batched.size, words))
    else:
        seed = (seed,) * batched.size
    return drawing(*arrays, **options | {"seed": None, "row_seeds": seed})

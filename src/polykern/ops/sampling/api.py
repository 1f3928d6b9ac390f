"""The public functions of sampling."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from polykern.core import options
from polykern.ops.arguments import array_frontend, beside
from polykern.ops.sampling import batching, faults, shortlist, traced  # noqa: F401
from polykern.ops.sampling.categorical import draw
from polykern.ops.sampling.multinomial import count
from polykern.ops.sampling.probabilities import spread
from polykern.ops.sampling.pvals import judge
from polykern.runtime.frontend import Frontend

__all__ = ["categorical", "check_pvals", "filtered_probabilities", "multinomial"]

Array = TypeVar("Array")

_LARGEST = (1 << 63) - 1
_LISTS = (list, tuple)
_FILTERS = "temperature", "top_k", "top_p", "min_p"
_ABSTRACT: dict[type, Any] = {int: numbers.Integral, float: numbers.Real}


@traced.checking.implemented_by
def check_pvals(pvals: Any) -> None:
    """Raise ValueError, naming the position, unless every row of pvals suits `multinomial`.

    Probabilities are finite and not negative, and a row totals at most 1 plus a tolerance: 1e-12
    for float64 and lists, 1e-6 for float32, 2e-3 for float16 and 1.6e-2 for bfloat16. It grows
    with the row, as the rounding errors of a softmax do: by 7.5e-9 for each float32 outcome.
    """
    caller = "check_pvals"
    pvals = _floats(caller, "pvals", pvals)
    front = array_frontend(caller, "pvals", pvals)
    row = faults.first_fault(front, judge(_detached(pvals)), pvals.shape[:-1])
    if row is not None:
        faults.explain_pvals(caller, front, pvals, row)


@traced.counting.implemented_by
def multinomial(
    n: Any,
    pvals: Any,
    size: int | Sequence[int] | None = None,
    *,
    seed: Any = None,
    check: bool = True,
) -> Any:
    """How many of n trials fall on each outcome, as int64, in a time that does not grow with n.

    Args:
        n: The number of trials, up to 2^53, or an integer array that broadcasts with the batch.
        pvals: Probabilities along the last axis, as `check_pvals` describes; other axes are batch
            axes. A total within the tolerance of 1 is rescaled. Below that, the last outcome takes
            the rest. A list is float64, in NumPy unless `n` or `seed` is a tensor.
        size: The result's shape without its last axis. As in NumPy, the batch broadcasts to it.
        seed: An integer, or an integer array beside pvals. It gives the same counts on every
            device. A JAX key serves too. None takes one from PyTorch's or CuPy's generator, or
            else from the system; under jax.jit it is refused.
        check: Whether to raise ValueError for a bad row. On a GPU that costs one wait. With False
            nothing waits, and a bad row's counts are all zero.
    """
    caller = "multinomial"
    pvals = _detached(_floats(caller, "pvals", pvals, n, seed))
    front = array_frontend(caller, "pvals", pvals)
    given, n = n, _option(caller, "n", n, front, pvals)
    if front.largest_integer < _LARGEST and _may_exceed(given, front):
        raise ValueError(f"{caller}: without x64, n must fit int32 as the counts do, got {given!r}")
    seed = _seed(caller, seed, front, pvals)
    counts, bad_rows, bad_n = count(pvals, n, seed, size=size, check=bool(check))
    if bad_rows is not None:
        row = faults.first_fault(front, bad_rows, pvals.shape[:-1])
        if row is not None:
            faults.explain_pvals(caller, front, pvals, row)
    if bad_n is not None:
        row = faults.first_fault(front, bad_n, counts.shape[:-1])
        if row is not None:
            faults.require_option_of_row(caller, "n", front, n, row)
    return counts


@traced.drawing.implemented_by
def categorical(
    weights: Any,
    num_samples: int = 1,
    *,
    replacement: bool = False,
    logits: bool = False,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    seed: Any = None,
    row_seeds: Any = None,
    offset: Any = 0,
    return_logprobs: bool = False,
    check: bool = True,
) -> Any:
    """Draw int64 indices from each row of weights, as `torch.multinomial` does.

    The result has shape (..., num_samples). A zero weight is never drawn. `temperature`, `top_k`,
    `top_p` and `min_p` apply in that order. Each of them, and `offset`, is a number or an array
    with a value for each row.

    Args:
        weights: (..., categories), finite and not negative. They need not total 1.
        num_samples: How many indices each row gives, in the order they were drawn.
        replacement: Whether an index may be drawn again.
        logits: Whether the weights are logarithms, with -inf for zero.
        temperature: Divides the logarithms of the weights. 0 keeps only the greatest.
        top_k: Keep only this many of the greatest weights, or all for 0 or -1. Ties go to the
            lower index.
        top_p: Of those, keep the fewest that hold this fraction of their total, in (0, 1].
        min_p: Of those, drop what is less likely than this fraction of the likeliest, in [0, 1].
        seed: An integer, or an integer array beside the weights. It gives the same draws on every
            device. A JAX key serves too. None takes one from PyTorch's or CuPy's generator, or
            else from the system; under jax.jit it is refused.
        row_seeds: In place of `seed`, an integer or a JAX key for each row. A row then draws the
            same wherever it stands, in any batch.
        offset: Gives a seed's draws for another step, from 0 to 2^63 - 1.
        return_logprobs: Whether to give (indices, logprobs). Those are float32, the logarithms of
            the draws' `filtered_probabilities`, and have no gradient.
        check: Whether to raise ValueError for a row with a bad value or too few non-zero weights.
            On a GPU that costs one wait. With False nothing waits, and such a row gives -1.
    """
    caller = "categorical"
    rows = _detached(_floats(caller, "weights", weights, seed, row_seeds))
    front = array_frontend(caller, "weights", rows)
    if type(num_samples) is not int or not 0 <= num_samples <= _LARGEST:
        num_samples = options.integer(caller, "num_samples", num_samples, 0, _LARGEST)
    filters = _filters(caller, front, rows, temperature, top_k, top_p, min_p)
    how = {
        "samples": num_samples,
        "replacement": bool(replacement),
        "logits": bool(logits),
        "check": bool(check),
    }
    if type(most := filters[1]) is int:
        if most < num_samples and not replacement:
            raise ValueError(
                f"{caller}: without replacement, num_samples must be at most top_k, which is "
                f"{most}{'' if most == top_k else ' at a temperature of 0'}, got {num_samples}"
            )
        if most <= shortlist.MOST:
            how["few_kept"] = True
    if return_logprobs:
        how["logprobs"] = True
    if type(offset) is not int or not 0 <= offset <= _LARGEST:
        offset = _option(caller, "offset", offset, front, rows)
    if row_seeds is None:
        seed = _seed(caller, seed, front, rows)
    else:
        traced.require_one_seed(caller, seed)
        row_seeds = _row_seeds(caller, row_seeds, front, rows)
    results = front.call(draw, (rows, seed, *filters, row_seeds, offset), how)
    if check and results[1] is not None:
        row = faults.first_fault(front, results[1], rows.shape[:-1])
        if row is not None:
            given = dict(zip(_FILTERS, filters, strict=True), offset=offset)
            faults.explain_weights(caller, front, rows, row, logits, num_samples, **given)
    return (results[0], results[2]) if return_logprobs else results[0]


@traced.spreading.implemented_by
def filtered_probabilities(
    weights: Array,
    *,
    logits: bool = False,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    check: bool = True,
) -> Array:
    """The probabilities with which `categorical` draws, given the same arguments.

    They have the weights' shape, and are float32, or float64 for float64. What the filters drop is
    exactly 0. The weights and the temperature have gradients, in which the kept set is constant.
    With `check=False` nothing waits for a GPU, and a bad row is all NaN.
    """
    caller = "filtered_probabilities"
    rows = _floats(caller, "weights", weights)
    front = array_frontend(caller, "weights", rows)
    filters = _filters(caller, front, rows, temperature, top_k, top_p, min_p)
    if front.owns(temperature):  # with its gradient
        filters = temperature, *filters[1:]
    few_kept = type(filters[1]) is int and filters[1] <= shortlist.MOST
    how = {"logits": bool(logits), "check": bool(check), "few_kept": few_kept}
    probabilities: Array
    probabilities, bad_rows = front.call(spread, (rows, *filters), how)
    if bad_rows is not None:
        row = faults.first_fault(front, bad_rows, rows.shape[:-1])
        if row is not None:
            given = dict(zip(_FILTERS, filters, strict=True))
            faults.explain_weights(caller, front, rows, row, logits, 1, **given)
    return probabilities


def _filters(
    caller: str, front: Frontend, rows: Any, temperature: Any, top_k: Any, top_p: Any, min_p: Any
) -> tuple[Any, Any, Any, Any]:
    """Checked, with None for a number that does nothing. A temperature of 0 is a top_k of 1."""
    if type(temperature) in (float, int) and temperature == 1:
        temperature = None
    else:
        temperature = _option(caller, "temperature", temperature, front, rows)
    if top_k is not None:
        top_k = _option(caller, "top_k", top_k, front, rows)
        top_k = None if type(top_k) is int and top_k < 1 else top_k
    if top_p is not None:
        top_p = _option(caller, "top_p", top_p, front, rows)
    if min_p is not None:
        min_p = _option(caller, "min_p", min_p, front, rows)
    if type(temperature) is float and temperature == 0:
        if front.owns(top_k):  # whose rows must still be checked
            return front.from_host(np.zeros(()), rows, wait=False), top_k, top_p, min_p
        return None, 1, top_p, min_p
    return temperature, top_k, top_p, min_p


def _row_seeds(caller: str, seeds: Any, front: Frontend, like: Any) -> Any:
    if hasattr(seeds, "shape") and not isinstance(seeds, np.generic):
        beside(caller, "row_seeds", seeds, front, like)
        return seeds
    listed = np.array(seeds, object)
    words = [
        options.integer(caller, "each of row_seeds", seed, -_LARGEST - 1, 2 * _LARGEST + 1)
        % (1 << 64)
        for seed in listed.flat
    ]
    signed = np.array(words, np.uint64).view(np.int64).reshape(listed.shape)
    return front.from_host(signed, like, wait=False)


def _may_exceed(n: Any, front: Frontend) -> bool:
    """Whether a count could be too large for a result. An array is judged by its dtype."""
    if front.owns(n):
        n = np.iinfo(n.dtype).max if np.issubdtype(n.dtype, np.integer) else 0
    return bool(np.max(n, initial=0) > front.largest_integer)


def _floats(caller: str, name: str, values: Any, *others: Any) -> Any:
    """A list as a float64 array, beside the first of `others` that is one, or else in NumPy."""
    if not isinstance(values, _LISTS):
        return values
    array = _from_list(caller, name, values, np.float64)
    like = next((other for other in others if hasattr(other, "shape")), array)
    return array_frontend(caller, name, like).from_host(array, like, wait=False)


def _from_list(caller: str, name: str, values: Any, dtype: Any) -> np.ndarray[Any, Any]:
    try:
        return np.array(values).astype(dtype, casting="same_kind" if values else "unsafe")
    except (TypeError, ValueError):
        kind = "integers" if dtype is np.int64 else "real numbers"
        raise TypeError(f"{caller}: {name} must hold rows of {kind}, got {values!r:.80}") from None


def _detached(array: Any) -> Any:
    """Draws have no gradient, so autograd need not keep the weights."""
    return array.detach() if getattr(array, "requires_grad", False) else array


def _option(caller: str, name: str, value: Any, front: Frontend, like: Any) -> Any:
    """A checked number, or an array on the device."""
    whole = name in ("n", "top_k", "offset")
    if isinstance(value, _LISTS):
        listed = _from_list(caller, name, value, np.int64 if whole else np.float64)
        return front.from_host(listed, like, wait=False)
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        beside(caller, name, value, front, like)
        return _detached(value)
    kind, described = (int, "an integer") if whole else (float, "a number")
    if type(value) is not kind:
        if isinstance(value, bool) or not isinstance(value, _ABSTRACT[kind]):
            raise TypeError(f"{caller}: {name} must be {described} or an array, got {value!r}")
        try:
            value = kind(value)
        except OverflowError:
            value = math.inf
    faults.require_option(caller, name, value)
    return min(value, _LARGEST) if whole else value


def _seed(caller: str, seed: Any, front: Frontend, like: Any) -> Any:
    if seed is None:
        return front.random_seed(like)
    if type(seed) is int and seed.bit_length() < 64:
        return seed
    if hasattr(seed, "shape") and not isinstance(seed, np.generic):
        beside(caller, "seed", seed, front, like)
        traced.require_unsigned_words(caller, seed)
        return seed
    return options.integer(caller, "seed", seed, -_LARGEST - 1, 2 * _LARGEST + 1)

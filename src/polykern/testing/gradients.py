"""Checking an operator's gradients, through PyTorch's autograd or JAX's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from polykern.core.dtypes import as_dtype, bf16
from polykern.testing.cases import Case
from polykern.testing.comparison import as_results, assert_agrees, is_float, widened
from polykern.testing.engines import Engine, NDArray, map_arrays, to_numpy, to_torch

_STEP, _SLOPE_TOLERANCE = 1e-6, 1e-6
# By the narrowest item size, since a gradient rule may round an intermediate array.
_TOLERANCES = {2: 1e-2, 4: 2e-5, 8: 1e-12}


def check_gradients(
    engine: Engine, function: Callable[..., Any], reference: Callable[..., Any], case: Case
) -> None:
    """In float64 against the reference's slopes, and in the case's dtypes against those."""
    wide = Case(*map_arrays(widened, case.arguments), **case.options)
    places = [place for place, argument in enumerate(case.arguments) if is_float(argument)]
    if not places:
        return
    rng = np.random.default_rng(0)

    def outputs(*arguments: Any) -> list[Any]:
        return as_results(reference(*arguments, **case.options))

    weights = [
        widened(np.asarray(rng.standard_normal(np.shape(output))).astype(bf16.numpy))
        for output in outputs(*wide.arguments)
    ]
    for constant in set(getattr(function, "no_gradient", ())) & set(range(len(weights))):
        weights[constant][...] = 0
    exact = _gradients(engine, function, wide, places, weights)
    for place, gradient in zip(places, exact, strict=True):
        direction = rng.standard_normal(gradient.shape)
        ahead, behind = (
            outputs(
                *(a + step * direction if i == place else a for i, a in enumerate(wide.arguments))
            )
            for step in (_STEP, -_STEP)
        )
        terms = [
            weight * (after - before) / (2 * _STEP)
            for weight, after, before in zip(weights, ahead, behind, strict=True)
            if is_float(np.asarray(after))
        ]
        slope, claimed = sum(term.sum() for term in terms), (gradient * direction).sum()
        if not abs(slope - claimed) <= _SLOPE_TOLERANCE * (1 + sum(abs(t).sum() for t in terms)):
            raise AssertionError(
                f"the gradient of argument {place} is wrong: in a random direction it gives a "
                f"slope of {claimed}, and the reference has {slope}"
            )
    tolerance = _TOLERANCES[min(case.arguments[place].itemsize for place in places)]
    try:
        assert_agrees(_gradients(engine, function, case, places, weights), exact, tolerance)
    except AssertionError as error:
        raise AssertionError(f"among the gradients, {error}") from None


def _gradients(
    engine: Engine,
    function: Callable[..., Any],
    case: Case,
    places: list[int],
    weights: list[NDArray],
) -> list[NDArray]:
    if engine.uses_jax:
        return _jax_gradients(engine, function, case, places, weights)
    import torch

    device = "cuda" if engine.name == "gpu" else "cpu"
    arguments, options = map_arrays(lambda a: to_torch(a, device), (case.arguments, case.options))
    inputs = [arguments[place].requires_grad_() for place in places]
    with engine.running(), torch.enable_grad():
        pairs = zip(as_results(function(*arguments, **options)), weights, strict=True)
        live = [(y, weight) for y, weight in pairs if y is not None and y.requires_grad]
        if not live:
            raise AssertionError("no result has a gradient")
        seeds = [to_torch(weight, device).to(y.dtype) for y, weight in live]
        found = torch.autograd.grad([y for y, _ in live], inputs, seeds, materialize_grads=True)
    return [to_numpy(gradient) for gradient in found]


def _jax_gradients(
    engine: Engine,
    function: Callable[..., Any],
    case: Case,
    places: list[int],
    weights: list[NDArray],
) -> list[NDArray]:
    import jax

    arguments, options = map_arrays(engine.place, (case.arguments, case.options))

    def weighted_sum(*given: Any) -> Any:
        pairs = zip(as_results(function(*given, **options)), weights, strict=True)
        live = [(y, weight) for y, weight in pairs if y is not None and as_dtype(y.dtype).is_float]
        if not live:
            raise AssertionError("no result has a gradient")
        return sum((y.astype(np.float64) * weight).sum() for y, weight in live)

    with engine.running():
        return [to_numpy(gradient) for gradient in jax.grad(weighted_sum, places)(*arguments)]

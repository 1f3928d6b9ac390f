"""The gradient of a `backward` operator, for any layer y = f(z) with z bilinear in x and weight.

With dz = dy * f'(z), the first-order results are linear in dz. So the gradient that arrives for
them is pushed forward to dz, and from there back to dy and, through f'', to z.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from polykern.core.dtypes import DType, as_dtype, compute_dtype
from polykern.core.views import View
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.graph import Builder, Formula, Step
from polykern.ops.depthwise.activations import Activation
from polykern.ops.elementwise.op import evaluate
from polykern.runtime.operators import Backward, Operator


class Arrays(NamedTuple):
    """The arguments of a `backward` operator, in the caller's axes."""

    dy: View
    x: View
    weight: View
    bias: View | None


def second_order(
    context: Backward,
    seeds: tuple[Any, ...],
    forward: Operator,
    backward: Operator,
    activation: Activation | None = None,
) -> tuple[Any, ...]:
    """The gradients of (dy, x, weight, bias), from `seeds` for (dx, dw, db), which may be None."""
    convolve = functools.partial(forward, geometry=context.options["geometry"])
    gradients = functools.partial(backward, geometry=context.options["geometry"])
    views: Arrays = context.call.arrays
    dy, x, weight, bias = (*context.arguments, None)[:4]
    wants_dy, wants_x, wants_weight, wants_bias = (*context.needed, False)[:4]
    ddx, ddw, ddb = seeds
    if ddw is None and ddb is not None:
        ddw = applied(sum_formula(0, views.weight.dtype), views.weight, weight)
    if ddx is None and ddw is None:
        return ()

    dtype = views.dy.dtype
    if activation is not None and dtype.is_half:  # z must not be rounded across a corner of f
        weight = summed(views.weight, weight, dtype=dtype)
        bias = None if views.bias is None else summed(views.bias, bias, dtype=dtype)
        dtype = compute_dtype(dtype)
    like_z = View.dense("z", dtype, views.dy.shape, views.dy.order)
    pushed = []
    if wants_dy or activation is not None:
        pairs = [(ddx, weight, None)] * (ddx is not None) + [(x, ddw, ddb)] * (ddw is not None)
        pushed = [convolve(*arguments, autocast=dtype) for arguments in pairs]

    dz, for_dy, through_z = dy, pushed, (None, None, None)
    if activation is not None:
        z, ddz = convolve(x, weight, bias, autocast=dtype), summed(like_z, *pushed)
        slope = activation.gradient.formula
        for_dy = [applied(slope, like_z, z, ddz)] if wants_dy else []
        if any(needed := (wants_x, wants_weight or wants_bias)):
            dz = applied(slope, like_z, z, dy)
            for_z = applied(differentiate(slope, (2,), (0,)), like_z, z, dy, ddz)
            given = for_z, x, context.arguments[2]  # the weight in its own dtype, which dw takes
            through_z = gradients(*given, needed=needed, bias_dtype=views.bias and views.bias.dtype)

    needed = wants_x and ddw is not None, wants_weight and ddx is not None
    direct: Any = (None, None)
    if any(needed):
        stand_ins = x if ddx is None else ddx, weight if ddw is None else ddw
        direct = gradients(dz, *stand_ins, needed=needed, bias_dtype=None)
    return (
        summed(views.dy, *for_dy) if wants_dy else None,
        summed(views.x, direct[0], through_z[0]),
        summed(views.weight, direct[1], through_z[1]),
        through_z[2],
    )


def summed(like: View, *terms: Any, dtype: DType | None = None) -> Any:
    """The sum of the terms that are not None, in `dtype` or else that of `like`."""
    given, dtype = [term for term in terms if term is not None], dtype or like.dtype
    if not given or (len(given) == 1 and as_dtype(given[0].dtype) is dtype):
        return given[0] if given else None
    return applied(sum_formula(len(given), dtype), replace(like, dtype=dtype), *given)


def applied(formula: Formula, like: View, *arrays: Any) -> Any:
    layout = {"results": ((like.dtype, like.shape),), "shape": like.shape, "order": like.order}
    return evaluate(*arrays, formula=formula, **layout)[0]


def sum_formula(terms: int, dtype: DType) -> Formula:
    """The sum of the first inputs, in the arithmetic of `dtype`."""
    builder, real = Builder(), compute_dtype(dtype)
    inputs = [builder.add(Step("input", real, (), at)) for at in range(terms)]
    total, *rest = inputs or [builder.constant(0.0, real)]
    for term in rest:
        total = builder.add(Step("add", real, (total, term)))
    return builder.formula([total])

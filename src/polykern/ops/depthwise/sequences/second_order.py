"""The gradient of the backward operator. The idea is that of `depthwise.second_order`.

Here the input is x together with the state, and the final state is linear in that input.
"""

from __future__ import annotations

import functools
from typing import Any

from polykern.core.views import View
from polykern.lang.formulas.derivatives import differentiate
from polykern.ops.depthwise.second_order import applied, sum_formula, summed
from polykern.runtime.operators import Backward, Operator


def second_order(
    context: Backward, seeds: tuple[Any, ...], forward: Operator, backward: Operator
) -> tuple[Any, ...]:
    """The gradients of (dy, dstate, x, weight, bias, state). Any of the seeds may be None."""
    views, arithmetic = context.call.given, context.call.arithmetic
    dy, _, *arrays = (*context.arguments, *[None] * 4)[:8]
    (x, weight, bias, state), packing = arrays[:4], arrays[4:]
    ddx, ddw, ddb, ddstate = (
        applied(sum_formula(0, view.dtype), view, array) if view and seed is None else seed
        for seed, array, view in zip(seeds, arrays, views[2:], strict=False)
    )
    # z must not be rounded across a corner of the activation, so all of this is in `real`.
    real, flat = arithmetic.real, context.options.get("flat", False)
    like_z = View.dense("z", real, views[0].shape, views[0].order)
    convolve = functools.partial(forward, autocast=real, flat=flat)
    pull_back = functools.partial(backward, dtype=real, flat=flat)
    rounded_weight = summed(views[3], weight, dtype=arithmetic.rounding)
    rounded_bias = views[4] and summed(views[4], bias, dtype=arithmetic.rounding)

    by_input, for_dstate = convolve(
        ddx, rounded_weight, None, ddstate, *packing, final=bool(views[1])
    )
    ddz = summed(like_z, by_input, convolve(x, ddw, ddb, state, *packing)[0])
    dz, through_z = summed(like_z, dy), (None,) * 4
    if arithmetic.activation is not None:
        z = convolve(x, rounded_weight, rounded_bias, state, *packing)[0]
        slope = arithmetic.activation.gradient.formula
        for_z = applied(differentiate(slope, (2,), (0,)), like_z, z, dy, ddz)
        through_z = pull_back(for_z, None, x, weight, bias, state, *packing)
        dz, ddz = applied(slope, like_z, z, dy), applied(slope, like_z, z, ddz)
    dx, dw, _, dstate = pull_back(dz, None, ddx, ddw, None, ddstate, *packing)
    terms = zip(views[2:], (dx, dw, None, dstate), through_z, strict=True)
    return summed(views[0], ddz), for_dstate, *(view and summed(view, *two) for view, *two in terms)

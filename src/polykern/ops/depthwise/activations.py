"""Functions of a convolution's total, applied in its kernel before the one rounding."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polykern import lang
from polykern.core import options
from polykern.core.dtypes import DType
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.graph import Formula
from polykern.lang.formulas.promotion import Kind
from polykern.lang.formulas.recording import record_function
from polykern.ops.elementwise.declaration import Declaration
from polykern.ops.elementwise.function import Elementwise

kl: Any = lang  # its functions take elements while they are being recorded

# Written with `where`, so that a NaN passes and each corner has the slope that PyTorch gives it.
NAMED: dict[str, Callable[[Any], Any]] = {
    "relu": lambda z: kl.where(z <= 0, 0, z),
    "relu6": lambda z: kl.where(z <= 0, 0, kl.where(z >= 6, 6, z)),
    "silu": lambda z: z * kl.sigmoid(z),
    "gelu": lambda z: 0.5 * z * (1 + kl.erf(z * math.sqrt(0.5))),
    "hardswish": lambda z: kl.where(z <= -3, 0, kl.where(z >= 3, z, z * (z + 3) * (1 / 6))),
}


@dataclass(frozen=True)
class Activation:
    """A compile-time value. Its formula reads the total, and a gradient's reads dy as well."""

    formula: Formula

    @property
    def gradient(self) -> Activation:
        """dy * f'(total)."""
        return Activation(differentiate(self.formula, (1,), (0,)))


def activate(
    activation: Activation | None, total: lang.Value, upstream: lang.Value | None = None
) -> lang.Value:
    """What a forward kernel rounds and stores, from a scalar or vector of totals with their bias.

    `upstream` holds the same elements of `Convolution.upstream`, as loaded, if there is one.
    """
    if activation is None:
        return total
    inputs = {0: total} if upstream is None else {0: total, 1: upstream}
    return lang.splat(activation.formula.evaluate(inputs)[0].to(total.dtype), total.lanes)


def read_activation(caller: str, given: object, real: DType) -> Activation | None:
    """The `activation` option of a call that computes in `real`."""
    if given is None:
        return None
    given = given.snapshot() if isinstance(given, Elementwise) else given
    if isinstance(given, str):
        function = NAMED[options.choice(caller, "activation", given, list(NAMED))]
        recording = record_function(lambda z: function(*z), [Kind(real)], function)
    elif isinstance(given, Declaration):
        recording = given.recording((Kind(real),))
    else:
        raise TypeError(
            f"{caller}: activation must be None, one of {', '.join(map(repr, NAMED))} or a "
            f"pk.elementwise function of one argument, got {given!r}"
        )
    if recording.is_tuple:
        raise TypeError(f"{caller}: activation must return one value, but {given!r} gives a tuple")
    return Activation(recording.formula)

"""Activation functions of one element, with PyTorch's values and its slopes at the corners."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from polykern import lang
from polykern.core import options
from polykern.core.dtypes import DType
from polykern.lang.exponentials import normal_cdf
from polykern.lang.formulas.graph import Formula
from polykern.lang.formulas.promotion import Kind
from polykern.lang.formulas.recording import record_function
from polykern.ops.elementwise.declaration import Declaration
from polykern.ops.elementwise.function import Elementwise

kl: Any = lang  # its functions take elements while they are being recorded

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_SOFTPLUS_IS_LINEAR = 20


def _relu6(z: Any) -> Any:
    """Each of these two steps is one instruction on a GPU."""
    positive = kl.where(z <= 0, 0, z)
    return kl.where(positive >= 6, 6, positive)


def _hard_sigmoid(z: Any) -> Any:
    """Likewise. With the sixth rounded up, -3 and 3 are on the flat parts, as in PyTorch."""
    line = kl.fma(z, math.nextafter(1 / 6, 1), 0.5)
    positive = kl.where(line <= 0, 0, line)
    return kl.where(positive >= 1, 1, positive)


def _gelu_tanh(z: Any) -> Any:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the negative tail."""
    return z * kl.sigmoid(z * kl.fma(z * z, _GELU_SLOPE * 0.044715, _GELU_SLOPE))


def _mish(z: Any) -> Any:
    """tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2)."""
    e = kl.exp(z)
    n = e * (e + 2)
    return kl.where(z > _SOFTPLUS_IS_LINEAR, z, z * (n / (n + 2)))


# Written with `where`, so that a NaN passes and each corner has the slope that PyTorch gives it.
NAMED: dict[str, Callable[[Any], Any]] = {
    "relu": lambda z: kl.where(z <= 0, 0, z),
    "relu6": _relu6,
    "silu": lambda z: z * kl.sigmoid(z),
    "gelu": lambda z: z * normal_cdf(z),
    "gelu_tanh": _gelu_tanh,
    "hardswish": lambda z: z * _hard_sigmoid(z),
    "hardsigmoid": _hard_sigmoid,
    "sigmoid": kl.sigmoid,
    "tanh": kl.tanh,
    "mish": _mish,
    "leaky_relu": lambda z: kl.where(z > 0, z, z * 0.01),
    "elu": lambda z: kl.where(z > 0, z, kl.expm1(z)),
    "softplus": lambda z: kl.where(z > _SOFTPLUS_IS_LINEAR, z, kl.log1p(kl.exp(z))),
}


def activation_formula(caller: str, given: object, real: DType) -> Formula | None:
    """The `activation` option of a call that computes in `real`."""
    if given is None:
        return None
    if isinstance(given, str):
        return _named(options.choice(caller, "activation", given, list(NAMED)), real)
    given = given.snapshot() if isinstance(given, Elementwise) else given
    if not isinstance(given, Declaration):
        raise TypeError(
            f"{caller}: activation must be None, one of {', '.join(map(repr, NAMED))} or a "
            f"pk.elementwise function of one argument, got {given!r}"
        )
    recording = given.recording((Kind(real),))
    if recording.is_tuple:
        raise TypeError(f"{caller}: activation must return one value, but {given!r} gives a tuple")
    return recording.formula


@functools.cache
def _named(name: str, real: DType) -> Formula:
    return record_function(lambda z: NAMED[name](*z), [Kind(real)], NAMED[name]).formula

"""A norm's arithmetic on elements. With d = x - mean, r = 1 / sqrt(variance + eps) and n elements:

    z = d r weight + bias + residual        y = f(z)        g = dy f'(z)
    dx = g weight r + d slope + offset
    slope = -r^3 sum(g weight d) / n        offset = -r sum(g weight) / n

The mean is never folded into the bias, where a large one would cancel.
"""

from __future__ import annotations

from typing import Any

from polykern import lang
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.graph import Formula
from polykern.ops.normalization.forms import Terms
from polykern.ops.stages.recording import applied

kl: Any = lang  # its functions take elements while they are being recorded


def times(value: Any, factor: Any) -> Any:
    return value if factor is None else value * factor


def _plus(value: Any, factor: Any, addend: Any) -> Any:
    return value * factor if addend is None else kl.fma(value, factor, addend)


def deviation(terms: Terms) -> Any:
    return terms.x if terms.mean is None else terms.x - terms.mean


def inverse(terms: Terms) -> Any:
    return kl.rsqrt(terms.variance + terms.eps) if terms.inverse is None else terms.inverse


def before_activation(terms: Terms) -> Any:
    z = _plus(deviation(terms), times(inverse(terms), terms.weight), terms.bias)
    return z if terms.residual is None else z + terms.residual


def slope_of(activation: Formula) -> Formula:
    """Of z and dy."""
    return differentiate(activation, (1,), (0,))


def result(terms: Terms, activation: Formula | None) -> Any:
    z = before_activation(terms)
    return z if activation is None else applied(activation, z)


def pull(terms: Terms, activation: Formula | None) -> Any:
    """g, which is also the residual's gradient."""
    if activation is None:
        return terms.dy
    return applied(slope_of(activation), before_activation(terms), terms.dy)


def slope_and_offset(terms: Terms, moment: Any, total: Any, share: Any) -> list[Any]:
    """From sum(g weight d), sum(g weight) and 1 / n."""
    r = inverse(terms)
    return [moment * r * r * r * -share, total * r * -share]


def input_gradient(terms: Terms, g: Any, slope: Any, offset: Any) -> Any:
    rest = None if slope is None else _plus(deviation(terms), slope, offset)
    return _plus(g, times(inverse(terms), terms.weight), rest)

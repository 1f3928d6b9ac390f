"""A norm's arithmetic on elements. With d = x - mean, r = 1 / sqrt(variance + eps) and n elements:

    z = d r weight + bias + residual        y = f(z)        g = dy f'(z)
    dx = g weight r + d slope + offset
    slope = -r^3 sum(g weight d) / n        offset = -r sum(g weight) / n

The mean is never folded into the bias, where a large one would cancel.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern import lang
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.graph import Formula
from polykern.ops.normalization.forms import Terms
from polykern.ops.stages.recording import applied, row_mean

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


class Row(NamedTuple):
    """How a layer or RMS norm finds its statistics within a stage."""

    axes: tuple[int, ...]
    centred: bool
    corrected: bool
    """Whether to measure what rounding left of the mean. Sums of 16-bit floats leave too little."""

    def normalised(self, terms: Terms) -> tuple[Any, Any]:
        """d r, and r."""
        d = terms.x - row_mean(terms.x, self.axes) if self.centred else terms.x
        variance = row_mean(d * d, self.axes)
        if self.corrected:
            correction = row_mean(d, self.axes)
            d, variance = d - correction, kl.maximum(kl.fma(-correction, correction, variance), 0)
        r = kl.rsqrt(variance + terms.eps)
        return d * r, r

    def before_activation(self, terms: Terms) -> Any:
        z = self.normalised(terms)[0]
        if terms.weight is not None:
            z = _plus(z, terms.weight, terms.bias)
        elif terms.bias is not None:
            z = z + terms.bias
        return z if terms.residual is None else z + terms.residual

    def input_gradient(self, terms: Terms, g: Any) -> Any:
        (normal, r), pulled = self.normalised(terms), times(g, terms.weight)
        rest = kl.fma(normal, -row_mean(pulled * normal, self.axes), pulled)
        return (rest - row_mean(pulled, self.axes) if self.centred else rest) * r

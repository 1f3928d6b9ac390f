"""Reverse-mode derivatives of a formula. The result is a formula, so it has derivatives too."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang
from polykern.lang.exponentials import normal_pdf
from polykern.lang.formulas.elements import Element, as_element, held_as, read, record
from polykern.lang.formulas.graph import Builder, Formula
from polykern.lang.formulas.promotion import Kind
from polykern.lang.tracer import trace

kl: Any = lang  # its functions take elements while they are being recorded

_LN2 = math.log(2)


class _Only(NamedTuple):
    """A gradient that is exactly zero unless `chosen`, even if computing it gives NaN."""

    gradient: Any
    chosen: Any = None


def _extremum(g: Any, tie: Any, a_loses: Any, b_loses: Any) -> tuple[_Only, _Only]:
    share = kl.where(tie, g * 0.5, g)  # as in PyTorch
    return _Only(share, ~a_loses), _Only(share, ~b_loses)


def _power(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    exponent = b.builder.steps[b.place]
    b = exponent.number if exponent.op == "constant" else b
    return (
        _Only(g * (b * a ** (b - 1)), b != 0),
        _Only(g * (y * kl.log(a)), (a != 0) | (b < 0)),
    )


def _is_silu(formula: Formula, place: int) -> bool:
    step = formula.steps[place]
    gate = formula.steps[step.operands[-1]]
    return step.op == "mul" and gate.op == "sigmoid" and gate.operands == step.operands[:1]


def _silu(g: Any, y: Any, a: Any, gate: Any) -> tuple[Any, None]:
    """Two instructions shorter than the chain rule, in kernels that are bound by those."""
    return g * kl.fma(y, 1 - gate, gate), None


# From the result's gradient g, the result y and the operands: a gradient for each operand.
_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "convert": lambda g, y, a: (g,),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "truediv": lambda g, y, a, b: (g / b, -(g / b * y)),
    "mod": lambda g, y, a, b: (g, -g * (a // b)),
    "fma": lambda g, y, a, b, c: (g * b, g * a, g),
    "pow": _power,
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * kl.sign(a),),
    "copysign": lambda g, y, a, b: (g * kl.sign(a) * kl.sign(y), None),
    "where": lambda g, y, c, a, b: (None, _Only(g, c), _Only(g, ~c)),
    "minimum": lambda g, y, a, b: _extremum(g, a == b, a > b, b > a),
    "maximum": lambda g, y, a, b: _extremum(g, a == b, a < b, b < a),
    "at_least": lambda g, y, a, b: (_Only(g, a >= b), _Only(g, a < b)),
    "at_most": lambda g, y, a, b: (_Only(g, a <= b), _Only(g, a > b)),
    "sqrt": lambda g, y, a: (g / (2 * y),),
    "rsqrt": lambda g, y, a: (g * -0.5 * y**3,),
    "exp": lambda g, y, a: (g * y,),
    "exp2": lambda g, y, a: (g * y * _LN2,),
    "expm1": lambda g, y, a: (g * kl.exp(a),),
    "log": lambda g, y, a: (g / a,),
    "log2": lambda g, y, a: (g / (a * _LN2),),
    "log1p": lambda g, y, a: (g / (1 + a),),
    "tanh": lambda g, y, a: (g * kl.fma(-y, y, 1),),
    "sigmoid": lambda g, y, a: (g * (y * (1 - y)),),
    "erf": lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * kl.exp(-a * a),),
    "normal_cdf": lambda g, y, a: (g * normal_pdf(a),),
    "normal_pdf": lambda g, y, a: (-g * (a * y),),
    "sin": lambda g, y, a: (g * kl.cos(a),),
    "cos": lambda g, y, a: (-g * kl.sin(a),),
}
_FLAT = frozenset({"constant", "bitcast", "floordiv", "floor", "ceil", "round", "trunc", "sign"})


@functools.lru_cache(maxsize=1024)
def differentiate(
    formula: Formula, seeds: tuple[int | None, ...], wanted: tuple[int, ...]
) -> Formula:
    """The gradients of the inputs at the positions `wanted`, which must be floats.

    `seeds` gives, for each result, the position that its own gradient is read from, or None.
    """
    builder = Builder()
    values: list[Element] = []
    for step in formula.steps:
        copied = step._replace(operands=tuple(values[place].place for place in step.operands))
        values.append(Element(builder, builder.add(copied), Kind(step.dtype)))
    pending: dict[int, list[_Only]] = {}
    for place, seed in zip(formula.results, seeds, strict=True):
        if seed is not None and values[place].dtype.is_float:
            pending.setdefault(place, []).append(_Only(read(builder, seed, values[place].kind)))

    found: dict[int, Any] = {}

    def walk_back() -> None:
        for place, step in reversed(list(enumerate(formula.steps))):
            if place not in pending or step.op in _FLAT:
                continue
            total = _total(pending[place])
            if step.op == "input":
                found[step.detail] = _settled(total)
                continue
            operands = [values[operand] for operand in step.operands]
            rule = _silu if _is_silu(formula, place) else _RULES[step.op]
            parts = rule(total.gradient, values[place], *operands)
            for operand, part in zip(step.operands, parts, strict=True):
                if part is not None and values[operand].dtype.is_float:
                    pending.setdefault(operand, []).append(_passed(part, total, values[operand]))

    trace(walk_back, None, functools.partial(record, builder))
    return builder.formula([as_element(builder, found.get(at, 0.0)).place for at in wanted])


def _passed(part: Any, whole: _Only, operand: Element) -> _Only:
    gradient, chosen = part if isinstance(part, _Only) else (part, None)
    if whole.chosen is not None:
        chosen = whole.chosen if chosen is None else whole.chosen & chosen
    return _Only(Element(operand.builder, held_as(gradient, operand.dtype), operand.kind), chosen)


def _settled(part: _Only) -> Any:
    return part.gradient if part.chosen is None else kl.where(part.chosen, part.gradient, 0)


def _total(parts: list[_Only]) -> _Only:
    total = parts[0]
    for part in parts[1:]:
        if part.chosen is total.chosen:
            total = _Only(total.gradient + part.gradient, total.chosen)
        else:
            always = total.chosen is None or part.chosen is None
            total = _Only(
                _settled(total) + _settled(part), None if always else total.chosen | part.chosen
            )
    return total

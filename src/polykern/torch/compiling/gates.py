"""Summing a gradient that has come back through a gate, with no pass of its own.

Under squeeze-excite a norm's gradient is `rest + pooled * slope`, where `pooled` is known only
after the gate's own sums, which take a pass. But it is the same for all pixels of an image, so that
pass can also sum `rest` and `slope` for each image, and what is left is a sum over the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from polykern import lang as kl
from polykern.torch.compiling import values
from polykern.torch.compiling.values import Map, Value

_MOST_STEPS_BACK = 3


class Split(NamedTuple):
    rest: Value | None
    pooled: Value | None = None
    slope: Value | None = None


def channel_sums(gradient: Value, terms: Sequence[Callable[[Value], Value]]) -> list[Value]:
    """The sum of each term, which must be linear in the gradient, over all axes but the second."""
    pixels = range(2, len(gradient.shape))
    rest, pooled, slope = _split(gradient, _MOST_STEPS_BACK)
    if rest is None or pooled is None or slope is None:
        return [values.reduced("sum", term(gradient), (0, *pixels)) for term in terms]
    parts = [[values.reduced("sum", term(it), pixels) for it in (slope, rest)] for term in terms]
    return [values.reduced("sum", values.compute(kl.fma, pooled, *pair), [0]) for pair in parts]


def _split(gradient: Value, steps: int) -> Split:
    if not isinstance(gradient, Map) or not gradient.linear or not steps:
        return Split(gradient)
    *others, last = gradient.operands
    if gradient.linear == 2:
        sides = [_split(each, steps - 1) for each in gradient.operands]
        for side, other in zip(sides, gradient.operands[::-1], strict=True):
            if side.rest is None:
                return side._replace(rest=other)
        return Split(gradient)

    def instead_of_last(value: Value | None) -> Value | None:
        return value and values.mapped(gradient.formula, [*others, value], gradient.layout)

    if last.size < gradient.size and last.shape[:2] == gradient.shape[:2]:
        is_per_image = all(size == 1 for size in last.shape[2:])
        return (
            Split(None, last, instead_of_last(values.number(1.0)))
            if is_per_image
            else Split(gradient)
        )
    inner = _split(last, steps - 1)
    if inner.pooled is None:
        return Split(gradient)
    return Split(instead_of_last(inner.rest), inner.pooled, instead_of_last(inner.slope))

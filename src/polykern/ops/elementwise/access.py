"""Reading a formula's inputs and storing its results, inside a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from polykern import lang as kl
from polykern.lang.formulas.graph import Formula


def at_outer(operands: Sequence[Any], outer: Sequence[kl.Value]) -> list[Any]:
    """The operands with each array down to its last two axes."""
    return [x[tuple(outer)] if isinstance(x, kl.Array) else x for x in operands]


def read(operand: Any, row: kl.Index, span: kl.Span, mask: kl.Condition = True) -> kl.Value:
    """A vector, or a scalar if the operand is constant along the row."""
    if isinstance(operand, kl.Value):
        return operand
    array: kl.Array = operand
    if isinstance(array.strides[-1], int) and array.strides[-1] == 0:
        return array.load(row, 0, mask=mask)
    return array.load(row, span, mask=mask)


def read_all(
    formula: Formula,
    operands: Sequence[Any],
    row: kl.Index,
    span: kl.Span,
    mask: kl.Condition = True,
) -> Mapping[int, kl.Value]:
    return {at: read(operands[at], row, span, mask) for at in formula.inputs}


def store_all(
    results: Sequence[kl.Value],
    operands: Sequence[Any],
    row: kl.Index,
    span: kl.Span,
    mask: kl.Condition = True,
) -> None:
    for output, result in zip(operands[-len(results) :], results, strict=True):
        output.store(row, span, result.to(output.dtype), mask=mask)

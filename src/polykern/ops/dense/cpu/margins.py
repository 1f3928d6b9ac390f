"""A dense layer that stores its result amid zeros, so that the next layer need not copy it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from polykern import lang as kl
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.dense import op
from polykern.runtime.chains import chain
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Launch, Plan

Margins = tuple[tuple[int, int], ...]
"""Above and below, and on the left and on the right."""


@dataclass(frozen=True)
class _Framed:
    outputs: tuple[View]
    conv: op.Dense
    margins: Margins


def _declare(
    x: View, weight: View, bias: View | None, *operands: Any, margins: Margins, **options: Any
) -> _Framed:
    """As `dense_conv`, for a 2-D layer with one result."""
    conv: op.Dense = op.forward.declare(x, weight, bias, *operands, **options)
    (y,), ((top, _), (left, _)) = conv.outputs, margins
    size = (n + sum(pair) for n, pair in zip(y.shape[2:], margins, strict=True))
    whole = View.dense("framed", y.dtype, (*y.shape[:2], *size), (0, 2, 3, 1))
    inside = whole.slice(2, top, top + y.shape[2]).slice(3, left, left + y.shape[3])
    return _Framed((whole,), conv.with_result(inside), margins)


forward = Operator(_declare, name="dense_conv_with_margins", listed=False)


@kl.kernel
def clear_margins(lines: kl.Out, rows: Any, columns: Any, *, lanes: int) -> None:
    """Of (batch, rows, elements). `rows` and `columns` are the ranges that it leaves alone."""
    image, (_, height, width) = lines[kl.task_id()], lines.shape
    for row in kl.loop(height):
        start = kl.where((row >= rows[0]) & (row < rows[1]), columns[0], columns[1])
        for first, stop in (0, start), (columns[1], width):
            for span in kl.spans(stop, lanes, first):
                image.store(row, span, kl.zeros(lines.dtype, lanes))


@forward.planner("simd")
def framed(call: _Framed, target: Target) -> Plan:
    (whole,), ((top, bottom), (left, right)) = call.outputs, call.margins
    batch, channels, height, width = whole.shape
    lines = whole.restride((batch, height, width * channels), (*whole.strides[::2], 1))
    kept = (top, height - bottom), (left * channels, (width - right) * channels)
    clearing = Launch(clear_margins(lines, *kept, lanes=target.lanes(whole.dtype)), batch)
    own = chain([op.forward.choose(call.conv, target)])
    return Plan([*own.launches, clearing], own.scratch, own.tables)

"""Formulas on a CPU over many short axes that cannot be merged, such as ten transposed ones.

The last few axes form a block in which the outputs are dense. An input that is not is gathered,
through a table of its offsets that serves every block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise.access import at_outer
from polykern.ops.elementwise.traversal import Traversal
from polykern.runtime.plans import Launch

_LANES = 8
_LEAST_BLOCK, _MOST_BLOCK = 48, 1024
_MOST_TABLES = 16
_ELEMENTS_PER_TASK = 1 << 16


def _is_dense(view: View, depth: int) -> bool:
    return all(
        view.strides[-1 - at] == math.prod(view.shape[view.ndim - at :]) for at in range(depth)
    )


def launch(loops: Traversal) -> Launch | None:
    """None if the arrays have no such block."""
    shape, depth = loops.shape, 2
    while depth < len(shape) - 1 and math.prod(shape[-depth:]) < _LEAST_BLOCK:
        depth += 1
    block = math.prod(shape[-depth:])
    if len(shape) <= depth or block > _MOST_BLOCK:
        return None
    views = [(at, x) for at, x in enumerate(loops.operands) if isinstance(x, View)]
    gathered = tuple(at for at, view in views if not _is_dense(view, depth))
    if len(gathered) > _MOST_TABLES or not all(_is_dense(out, depth) for out in loops.outputs):
        return None
    # Blocks that follow one another then read the same cache lines.
    nearness = [
        min([abs(x.strides[a]) for at, x in views if at in gathered] or [0])
        for a in range(len(shape) - depth)
    ]
    axes = [*sorted(range(len(nearness)), key=lambda axis: -nearness[axis]), *range(-depth, 0)]
    operands = tuple(x.permute(*axes) if isinstance(x, View) else x for x in loops.operands)
    per_task = _ELEMENTS_PER_TASK // block
    kernel = elementwise_gathered_simd(
        operands, per_task, formula=loops.formula, depth=depth, gathered=gathered
    )
    return Launch(kernel, ceil_div(math.prod(shape[:-depth]), per_task))


@kl.kernel
def elementwise_gathered_simd(
    operands: Sequence[Any],
    per_task: kl.Value,
    *,
    formula: Formula,
    depth: int,
    gathered: tuple[int, ...],
) -> None:
    outer, inner = operands[-1].shape[:-depth], operands[-1].shape[-depth:]
    block, tables = math.prod(inner), {at: kl.local(kl.i64, _MOST_BLOCK) for at in gathered}
    for element in kl.loop(block):
        place = kl.unravel(element, *inner)
        for at, table in tables.items():
            steps = zip(place, operands[at].strides[-depth:], strict=True)
            table.store(element, sum(index * stride for index, stride in steps))

    def read(at: int, operand: Any, span: kl.Span) -> Any:
        if at in tables:
            return operand.load(tables[at].load(span.start, lanes=span.lanes))
        return operand.load(span) if isinstance(operand, kl.Array) else operand

    first = kl.task_id() * per_task
    for number in kl.loop(first, kl.minimum(first + per_task, math.prod(outer))):
        flat = [
            x.restride([block], [1]) if isinstance(x, kl.Array) else x
            for x in at_outer(operands, kl.unravel(number, *outer))
        ]
        whole = block - block % _LANES
        for start, stop, lanes in (0, whole, _LANES), (whole, block, 1):
            for element in kl.loop(start, stop, lanes):
                span = kl.Span(element, lanes)
                results = formula.evaluate({at: read(at, flat[at], span) for at in formula.inputs})
                for output, result in zip(flat[-len(results) :], results, strict=True):
                    output.store(span, result.to(output.dtype))

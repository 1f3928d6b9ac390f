"""Formulas on a CPU over short axes that cannot be merged, such as ten transposed ones.

The last few axes, with a piece of the one before, form a block in which the outputs are dense. An
input that is not is gathered, through a table of its offsets that serves every block.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div, greater, lesser
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise.traversal import Traversal
from polykern.runtime.plans import Launch

_LEAST_BLOCK, _USUAL_BLOCK = 48, 256
_MOST_BLOCK = 16 * _LEAST_BLOCK
"""A piece of as many slices as a vector has lanes, each of which is smaller than the least."""
_MOST_TABLES = 16
_ELEMENTS_PER_TASK = 1 << 16


def _is_dense(view: View, depth: int) -> bool:
    return all(
        view.strides[-1 - at] == math.prod(view.shape[view.ndim - at :]) for at in range(depth)
    )


def launch(loops: Traversal, target: Target) -> Launch | None:
    """None if the arrays have no such block."""
    loops = loops.permuted(loops.outputs[0].order)
    shape, depth = loops.shape, 2
    while depth < len(shape) and math.prod(shape[-depth:]) < _LEAST_BLOCK:
        depth += 1
    # The block's first axis is cut into pieces that fill whole vectors.
    inner, lanes = math.prod(shape[1 - depth :]), target.lanes(kl.f32)
    piece = greater(_USUAL_BLOCK // (inner * lanes), 1) * lanes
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
    operands = loops.permuted(axes).operands
    per_task = _ELEMENTS_PER_TASK // (lesser(piece, shape[-depth]) * inner)
    kernel = elementwise_gathered_simd(
        operands, piece, per_task, formula=loops.formula, depth=depth, gathered=gathered
    )
    blocks = math.prod(shape[:-depth]) * ceil_div(shape[-depth], piece)
    return Launch(kernel, ceil_div(blocks, per_task))


@kl.kernel
def elementwise_gathered_simd(
    operands: Sequence[Any],
    piece: kl.Value,
    per_task: kl.Value,
    *,
    formula: Formula,
    depth: int,
    gathered: tuple[int, ...],
) -> None:
    outer, (side, *inner) = operands[-1].shape[:-depth], operands[-1].shape[-depth:]
    tables = {at: kl.local(kl.i64, _MOST_BLOCK) for at in gathered}
    for element in kl.loop(kl.minimum(piece, side) * math.prod(inner)):
        place = kl.unravel(element, None, *inner)
        for at, table in tables.items():
            steps = zip(place, operands[at].strides[-depth:], strict=True)
            table.store(element, sum(index * stride for index, stride in steps))

    def read(at: int, operand: Any, span: kl.Span) -> Any:
        if at in tables:
            return operand.load(tables[at].load(span))
        return operand.load(span) if isinstance(operand, kl.Array) else operand

    first, pieces = kl.task_id() * per_task, (side + piece - 1) // piece
    for number in kl.loop(first, kl.minimum(first + per_task, pieces * math.prod(outer))):
        part, *place = kl.unravel(number, pieces, *outer)
        block = kl.minimum(side - part * piece, piece) * math.prod(inner)
        flat = [
            x.at(*place, part * piece).restride([block], [1]) if isinstance(x, kl.Array) else x
            for x in operands
        ]
        for span in kl.spans(block, kl.target().lanes(kl.f32)):
            results = formula.evaluate({at: read(at, flat[at], span) for at in formula.inputs})
            for output, result in zip(flat[-len(results) :], results, strict=True):
                output.store(span, result.to(output.dtype))

"""Putting the CPU operators that serve only frozen models in the place of some lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from polykern.core.dtypes import f32
from polykern.core.targets import Target
from polykern.ops.dense import op as dense
from polykern.ops.dense.cpu import gates, groups, margins, winograd
from polykern.ops.depthwise import fused as depthwise
from polykern.ops.expansions import api as expansions
from polykern.ops.stages.op import apply
from polykern.ops.stages.stage import Result, Stage
from polykern.torch.compiling import values
from polykern.torch.compiling.listings import Line, described
from polykern.torch.compiling.values import Value
from polykern.torch.freezing.chunks import overwrites


def rewritten(lines: Sequence[Line], outputs: Collection[Value], target: Target) -> list[Line]:
    kept = {at: _by_winograd(line, target) for at, line in enumerate(lines)}
    for first, second in _neighbours(lines, outputs):
        if both := _with_gate(kept[first], kept[second]):
            kept[first], kept[second] = both
        if kept[first].callee is not dense.forward:
            continue
        if pair := _expansion(kept[first], kept[second], target):
            kept[second] = pair
            del kept[first]
        elif both := _with_margins(kept[first], kept[second]):
            kept[first], kept[second] = both
    return list(kept.values())


def _neighbours(lines: Sequence[Line], outputs: Collection[Value]) -> Iterator[tuple[int, int]]:
    """Each line with one result that only one other reads, whole and as its first argument."""
    readers = Counter([*outputs, *(value for line in lines for value in line.reads)])
    makers: dict[Value | None, int] = {}
    for at, line in enumerate(lines):
        if overwrites(line):  # perhaps what an earlier line reads, which then cannot move past it
            makers.clear()
            continue
        if line.arguments and line.arguments[0]:
            image, seen = line.arguments[0]
            is_whole = (seen.shape, seen.strides) == (image.shape, image.layout.strides)
            if image in makers and readers[image] == 1 and is_whole:
                yield makers[image], at
        if len(line.results) == 1:
            makers[line.results[0]] = at


def _by_winograd(line: Line, target: Target) -> Line:
    op = dense.forward
    if line.callee is op and winograd.suits(
        op.declare(*described(op, line), **line.options), target
    ):
        return line._replace(callee=winograd.forward)
    return line


def _expansion(first: Line, second: Line, target: Target) -> Line | None:
    if second.callee is not depthwise.forward:
        return None
    options = {
        "count": len(first.arguments),
        "first": tuple(first.options.items()),
        "second": tuple(second.options.items()),
    }
    op, arguments = expansions.forward, [*first.arguments, *second.arguments[1:]]
    pair = Line(op, arguments, options, second.results, {*first.origins, *second.origins})
    return pair if expansions.suits(op.declare(*described(op, pair), **options), target) else None


def _with_gate(first: Line, second: Line) -> tuple[Line, Line] | None:
    """Where the first multiplies an image by a gate, it is left to compute only the gate."""
    op = dense.forward
    if first.callee is not apply or second.callee is not op:
        return None
    stage, shape = first.options["stage"], first.options["shape"]
    formula, gate_shape = stage.formula, (*shape[:2], *[1] * (len(shape) - 2))
    product = formula.steps[formula.results[0]]
    arrays = [(at, it[1]) for at, it in enumerate(first.arguments) if it and it[1].ndim]
    large = [at for at, view in arrays if any(size != 1 for size in view.shape[2:])]
    if stage.reduction or product.op != "mul" or product.dtype is not f32 or len(large) != 1:
        return None
    image, along = first.arguments[large[0]], formula.along(large)
    others = [place for place in product.operands if place not in along]
    assert image is not None
    is_plain = len(along) == 2 and len(others) == 1 and image[1].shape == shape
    layer = second._replace(arguments=[image, *second.arguments[1:]])
    if not (is_plain and gates.suits(op.declare(*described(op, layer), **layer.options))):
        return None
    gate = Value(values.dense(f32, gate_shape))
    options = {"stage": Stage(formula.giving(others), (Result(f32),)), "shape": gate_shape}
    operands = [None if at in large else it for at, it in enumerate(first.arguments)]
    return (
        Line(apply, operands, options, [gate], first.origins),
        layer._replace(callee=gates.forward, arguments=[*layer.arguments, (gate, gate.layout)]),
    )


def _with_margins(first: Line, second: Line) -> tuple[Line, Line] | None:
    """The first takes over the padding of the second."""
    if second.callee not in (dense.forward, groups.forward) or second.options.get("before"):
        return None
    strides, pads, dilations = second.options["geometry"][:3]
    if len(pads) != 2 or not any(map(any, pads)) or min(map(min, pads)) < 0:
        return None
    op, options = margins.forward, first.options | {"margins": pads}
    (whole,) = op.declare(*described(op, first), **options).outputs
    image = Value(values.dense(whole.dtype, whole.shape, values.channels_last(4)))
    return (
        first._replace(callee=op, options=options, results=[image]),
        second._replace(
            arguments=[(image, image.layout), *second.arguments[1:]],
            options=second.options | {"geometry": (strides, ((0, 0), (0, 0)), dilations)},
        ),
    )

"""Putting the CPU operators that serve only frozen models in the place of some lines."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from polykern.core.targets import Target
from polykern.ops.dense import op as dense
from polykern.ops.dense.cpu import winograd
from polykern.ops.depthwise import fused as depthwise
from polykern.ops.expansions import api as expansions
from polykern.torch.compiling.listings import Line, described
from polykern.torch.compiling.values import Value
from polykern.torch.freezing.chunks import overwrites


def rewritten(lines: Sequence[Line], outputs: Collection[Value], target: Target) -> list[Line]:
    return _joined([_by_winograd(line, target) for line in lines], outputs, target)


def _by_winograd(line: Line, target: Target) -> Line:
    op = dense.forward
    if line.callee is op and winograd.suits(
        op.declare(*described(op, line), **line.options), target
    ):
        return line._replace(callee=winograd.forward)
    return line


def _joined(lines: Sequence[Line], outputs: Collection[Value], target: Target) -> list[Line]:
    """A dense layer joins a depthwise one that alone reads it, and moves down to there."""
    readers = Counter([*outputs, *(value for line in lines for value in line.reads)])
    waiting: dict[Value | None, int] = {}
    kept: dict[int, Line] = {}
    for at, line in enumerate(lines):
        kept[at] = line
        if overwrites(line):  # perhaps what an earlier layer has to read first
            waiting.clear()
        elif line.callee is dense.forward and len(line.results) == 1:
            waiting[line.results[0]] = at
        elif line.callee is depthwise.forward and line.arguments[0]:
            image, seen = line.arguments[0]
            is_whole = (seen.shape, seen.strides) == (image.shape, image.layout.strides)
            if image in waiting and readers[image] == 1 and is_whole:
                pair, op = _pair(lines[waiting[image]], line), expansions.forward
                if expansions.suits(op.declare(*described(op, pair), **pair.options), target):
                    kept[at] = pair
                    del kept[waiting[image]]
    return list(kept.values())


def _pair(first: Line, second: Line) -> Line:
    options = {
        "count": len(first.arguments),
        "first": tuple(first.options.items()),
        "second": tuple(second.options.items()),
    }
    arguments, origins = (
        [*first.arguments, *second.arguments[1:]],
        {*first.origins, *second.origins},
    )
    return Line(expansions.forward, arguments, options, second.results, origins)

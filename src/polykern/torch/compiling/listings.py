"""The calls that compute some values, in order, and the memory that each reads and makes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from polykern.core.views import Scalar, View
from polykern.ops.stages.copying import copies
from polykern.ops.stages.op import apply
from polykern.runtime.operators import Operator
from polykern.torch.compiling.fusion import Copies, Group, Schedule
from polykern.torch.compiling.placements import own_placement, placed_leaves, plugged
from polykern.torch.compiling.stages import Operands, write_stage
from polykern.torch.compiling.values import (
    Call,
    KernelCall,
    Origin,
    StagedCall,
    TorchCall,
    Value,
    Write,
    base_of,
    seen_by,
)


class Line(NamedTuple):
    callee: Operator | TorchCall
    arguments: Sequence[tuple[Value, View] | None]
    """For each, the value that owns the memory, and how the callee sees it."""
    options: dict[str, Any]
    results: Sequence[Value | None]
    origins: Collection[Origin]

    @property
    def reads(self) -> list[Value]:
        return [argument[0] for argument in self.arguments if argument is not None]


def described(op: Operator, line: Line) -> list[View | Scalar | None]:
    """A line's arguments as its operator's declaration sees them.

    An operand that is also a backward pass's x goes by that name, so that a kernel reads it once.
    """
    x = line.arguments[1] if "needed" in line.options and "after" in line.options else None
    return [
        each and seen_by(op, 1 if x and each[0] is x[0] and each[1] == x[1] else position, *each)
        for position, each in enumerate(line.arguments)
    ]


def listing(schedule: Schedule, kept: Collection[Value]) -> list[Line]:
    """A stage stores only what is `kept` or is read by a later line."""
    wanted, lines = set(kept), []
    for step in reversed(schedule.steps):
        if isinstance(step, Call):
            line = _call_line(step, schedule.lazy)
        elif isinstance(step, Copies):
            if not (results := [each for each in step.results if each in wanted]):
                continue
            line = _copying_line(results)
        else:
            results = [each for each in step.frames if each in wanted or isinstance(each, Write)]
            if step.host:
                line = _host_line(step.host, step, results, schedule.lazy)
            elif results:
                operands = Operands(len(step.shape))
                stage = write_stage(step, results, schedule.lazy, operands)
                options = {"stage": stage, "shape": step.shape}
                line = Line(apply, operands.arguments(), options, _new(results), operands.origins)
            else:
                continue
        wanted.update(line.reads)
        lines.append(line)
    return lines[::-1]


def _new(results: Sequence[Value]) -> list[Value]:
    return [each for each in results if not isinstance(each, Write)]


def _copying_line(results: Sequence[Value]) -> Line:
    sources = (each.operands[0] for each in results)
    arguments = [(base_of(each), each.layout.restride([each.size], [1])) for each in sources]
    options = {"dtypes": tuple(each.dtype for each in results)}
    return Line(copies, arguments, options, results, {it.origin for it in results if it.origin})


def _call_line(call: Call, lazy: Collection[Value]) -> Line:
    if isinstance(call, StagedCall):
        return _host_line(call, None, [], lazy)
    origins = [call.origin] if call.origin else []
    if isinstance(call, KernelCall):
        return Line(call.op, _arguments(call), call.options, call.results, origins)
    assert isinstance(call, TorchCall)
    return Line(call, _arguments(call), {}, call.results, origins)


def _arguments(call: Call) -> list[tuple[Value, View] | None]:
    return [None if each is None else (base_of(each), each.layout) for each in call.arguments]


def _host_line(
    call: StagedCall, after: Group | None, stored: list[Value], lazy: Collection[Value]
) -> Line:
    """A convolution, which computes its lazy arguments as it loads them, and then `stored`."""
    arguments, options, results = _arguments(call), dict(call.options), call.results
    operands = Operands(len(call.operands[0].shape), first=1)
    for at, socket in call.before.items():
        if (value := call.arguments[at]) is not None and value in lazy:
            group, frame = Group(value.shape), own_placement(value.shape)
            group.add(value, frame)
            source = plugged(socket, value.layout, placed_leaves(value, frame, lazy))
            assert source is not None
            options[socket.option] = write_stage(group, [value], lazy, operands, source)
            seen = source[0].layout.restride(value.shape, value.layout.strides)
            arguments[at] = base_of(source[0]), seen
    if after and call.after:
        total, frame = next(iter(after.frames.items()))
        if all(each in after.finished or isinstance(each, Write) for each in stored):
            stored = [total, *stored]
        if stored != [total]:
            options[call.after.option] = write_stage(after, stored, lazy, operands, (total, frame))
            results = [*results[:-1], *_new(stored)]
    origins = operands.origins | ({call.origin} if call.origin else set())
    return Line(call.op, [*arguments, *operands.arguments()], options, results, origins)

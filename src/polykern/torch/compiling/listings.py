"""The calls that compute some values, in order, and the memory that each reads and makes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from polykern.core.views import View
from polykern.ops.stages.op import apply
from polykern.runtime.operators import Operator
from polykern.torch.compiling.fusion import Group, Schedule
from polykern.torch.compiling.stages import stage_call
from polykern.torch.compiling.values import KernelCall, Origin, TorchCall, Value, base_of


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


def listing(schedule: Schedule, kept: Collection[Value]) -> list[Line]:
    """A stage stores only what is `kept` or is read by a later line."""
    wanted, lines = set(kept), []
    for step in reversed(schedule.steps):
        if isinstance(step, Group):
            if (call := stage_call(step, schedule.stored, wanted)) is None:
                continue
            operands = [(base_of(value), layout) for value, layout in call.operands]
            options = {"stage": call.stage, "shape": call.shape}
            line = Line(apply, operands, options, call.results, call.origins)
        else:
            arguments = [each and (base_of(each), each.layout) for each in step.arguments]
            origins = [step.origin] if step.origin else []
            if isinstance(step, KernelCall):
                line = Line(step.op, arguments, step.options, step.results, origins)
            else:
                assert isinstance(step, TorchCall)
                line = Line(step, arguments, {}, step.results, origins)
        wanted.update(line.reads)
        lines.append(line)
    return lines[::-1]

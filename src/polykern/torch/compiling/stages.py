"""Turning a group of values into one call of the stage operator."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from polykern.core.dtypes import DType
from polykern.core.views import View
from polykern.lang.formulas.graph import Builder, Formula, Step, computed_as
from polykern.ops.stages.stage import Result, Stage
from polykern.torch.compiling.fusion import Group, Placement, placed_operands
from polykern.torch.compiling.values import Map, Number, Origin, Reduction, Value, Write

_NEVER_APPROXIMATED = frozenset(
    "input constant convert add sub mul neg fma where lt le eq ne and_ or_ invert abs sign "  # noqa: SIM905
    "minimum maximum at_least at_most sqrt rsqrt".split()
)


class StageCall(NamedTuple):
    stage: Stage
    shape: tuple[int, ...]
    operands: list[tuple[Value, View]]
    """Each with its layout along the axes of `shape`."""
    results: list[Value]
    """Those that are new arrays."""
    origins: set[Origin]


def stage_call(group: Group, stored: set[Value], wanted: Collection[Value]) -> StageCall | None:
    """The call that stores those of a group's results that are wanted, if any is."""
    results = [each for each in group.frames if each in wanted or isinstance(each, Write)]
    if not results:
        return None
    writer = _Writer(group, stored, results)
    formula = writer.builder.formula(
        [writer.computed(each, group.frames[each]) for each in results]
    )
    specs = tuple(map(writer.result, results))
    costly = [each for each in writer.maps if _may_be_approximated(each.formula)]
    approximate = bool(costly) and all(each.dtype.is_half for each in costly)
    return StageCall(
        Stage(formula, specs, approximate),
        group.shape,
        [(value, writer.seen_at(value.layout, place)) for value, place in writer.operands],
        [each for each in results if not isinstance(each, Write)],
        writer.origins,
    )


def _may_be_approximated(formula: Formula) -> bool:
    return any(step.op not in _NEVER_APPROXIMATED for step in formula.steps)


class _Writer:
    """Splices the formulas of a group's maps into one."""

    def __init__(self, group: Group, stored: set[Value], results: list[Value]) -> None:
        self.group, self.stored, self.results = group, stored, results
        self.builder = Builder()
        self.operands: dict[tuple[Value, Placement], int] = {}
        self.maps: list[Map] = []
        self.origins: set[Origin] = set()
        self._computed: dict[tuple[Value, Placement], int] = {}

    def read(self, value: Value, placement: Placement) -> int:
        if value in self.group.frames:
            step = self.computed(value, self.group.frames[value])
            # Later stages read what is stored, and this one must agree with them.
            return self._converted(step, value.dtype) if value in self.results else step
        if value not in self.stored:
            return self.computed(value, placement)
        position = self._position(value, placement)
        return self.builder.add(Step("input", computed_as(value.dtype), (), position))

    def computed(self, value: Value, frame: Placement) -> int:
        if (value, frame) not in self._computed:
            inputs = [self.read(*pair) for pair in placed_operands(value, frame)]
            if isinstance(value, Map):
                self.maps.append(value)
                step = self._spliced(value.formula, inputs)
            elif isinstance(value, Reduction):
                real = computed_as(value.dtype)
                terms = (self._converted(inputs[0], real),)
                step = self.builder.add(Step(value.kind, real, terms, self.group.axes))
            else:
                (step,) = inputs
            if value.origin is not None and isinstance(value, Map | Reduction | Write):
                self.origins.add(value.origin)
            self._computed[value, frame] = step
        return self._computed[value, frame]

    def result(self, value: Value) -> Result:
        placement = self.group.placements[value]
        if isinstance(value, Write):
            return Result(value.dtype, into=self._position(value.operands[1], placement))
        strides = self.seen_at(value.layout, placement).strides
        order = sorted(range(len(strides)), key=lambda axis: (strides[axis] != 0, -strides[axis]))
        return Result(value.dtype, tuple(order))

    def seen_at(self, layout: View, placement: Placement) -> View:
        shape, strides = [1] * len(self.group.shape), [0] * len(self.group.shape)
        for axis, size, stride in zip(placement, layout.shape, layout.strides, strict=True):
            if axis is not None:
                shape[axis], strides[axis] = size, stride
        return layout.restride(shape, strides)

    def _position(self, value: Value, placement: Placement) -> int:
        key = value, () if isinstance(value, Number) else placement
        return self.operands.setdefault(key, len(self.operands))

    def _spliced(self, formula: Formula, inputs: list[int]) -> int:
        steps: list[int] = []
        for step in formula.steps:
            if step.op == "input":
                steps.append(self._converted(inputs[step.detail], step.dtype))
            else:
                operands = tuple(steps[place] for place in step.operands)
                steps.append(self.builder.add(step._replace(operands=operands)))
        return steps[formula.results[0]]

    def _converted(self, step: int, dtype: DType) -> int:
        if self.builder.steps[step].dtype is dtype:
            return step
        return self.builder.add(Step("convert", computed_as(dtype), (step,), dtype))

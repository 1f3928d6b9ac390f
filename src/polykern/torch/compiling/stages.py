"""Writing a group of values as one stage."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from polykern.core.dtypes import DType
from polykern.core.views import View
from polykern.lang.formulas.graph import Builder, Formula, Step, computed_as
from polykern.ops.stages.stage import ROW_STEPS, Result, Stage
from polykern.torch.compiling.fusion import Group
from polykern.torch.compiling.placements import Placed, Placement, placed_operands, seen_at
from polykern.torch.compiling.values import (
    Axes,
    Map,
    Number,
    Origin,
    Reduction,
    Value,
    Write,
    base_of,
)

_NEVER_APPROXIMATED = frozenset(
    "input constant convert add sub mul neg fma where lt le eq ne and_ or_ invert abs sign "  # noqa: SIM905
    "minimum maximum at_least at_most sqrt rsqrt row_mean row_max".split()
)


class Operands:
    """What the stages of one call read, and the nodes that they come from."""

    def __init__(self, rank: int, first: int = 0) -> None:
        self._rank, self._first = rank, first
        self._positions: dict[Placed, int] = {}
        self.origins: set[Origin] = set()

    def position(self, value: Value, placement: Placement) -> int:
        key = value, () if isinstance(value, Number) else placement
        return self._positions.setdefault(key, self._first + len(self._positions))

    def arguments(self) -> list[tuple[Value, View]]:
        placed = self._positions
        return [(base_of(value), seen_at(value.layout, at, self._rank)) for value, at in placed]


def write_stage(
    group: Group,
    results: Sequence[Value],
    lazy: Collection[Value],
    operands: Operands,
    attached: Placed | None = None,
) -> Stage:
    """In a convolution's stage, input 0 is the `attached` value."""
    writer = _Writer(group, results, lazy, operands, attached)
    places = [writer.computed(each, group.frames[each]) for each in results]
    costly = [each for each in writer.maps if _may_be_approximated(each.formula)]
    approximate = bool(costly) and all(each.dtype.is_half for each in costly)
    return Stage(writer.builder.formula(places), tuple(map(writer.result, results)), approximate)


def _may_be_approximated(formula: Formula) -> bool:
    return any(step.op not in _NEVER_APPROXIMATED for step in formula.steps)


class _Writer:
    """Splices the formulas of a group's maps into one."""

    def __init__(
        self,
        group: Group,
        results: Sequence[Value],
        lazy: Collection[Value],
        operands: Operands,
        attached: Placed | None,
    ) -> None:
        self._group, self._results, self._lazy, self._operands = group, results, lazy, operands
        self.builder = Builder()
        self.maps: list[Map] = []
        self._computed: dict[Placed, int] = (
            {attached: self._input(attached[0], 0)} if attached else {}
        )

    def computed(self, value: Value, frame: Placement) -> int:
        if (value, frame) not in self._computed:
            inputs = [self._read(*pair) for pair in placed_operands(value, frame)]
            if isinstance(value, Map):
                self.maps.append(value)
                step = self._spliced(value.formula, inputs)
            elif isinstance(value, Reduction):
                real = computed_as(value.dtype)
                terms = (self._converted(inputs[0], real),)
                step = self.builder.add(Step(value.kind, real, terms, self._group.axes))
            else:
                (step,) = inputs
            if value.origin is not None and not isinstance(value, Axes):
                self._operands.origins.add(value.origin)
            self._computed[value, frame] = step
        return self._computed[value, frame]

    def result(self, value: Value) -> Result:
        placement, rank = self._group.placements[value], len(self._group.shape)
        if isinstance(value, Write):
            return Result(value.dtype, into=self._operands.position(value.operands[1], placement))
        if self._group.host and value not in self._group.finished:
            return Result(value.dtype, next(iter(self._group.frames)).layout.order)
        strides = seen_at(value.layout, placement, rank).strides
        order = sorted(range(rank), key=lambda axis: (strides[axis] != 0, -strides[axis]))
        return Result(value.dtype, tuple(order))

    def _read(self, value: Value, placement: Placement) -> int:
        if value in self._group.frames:
            step = self.computed(value, self._group.frames[value])
            # Later stages read what is stored, and this one must agree with them.
            return self._converted(step, value.dtype) if value in self._results else step
        if value in self._lazy or isinstance(value, Axes) or (value, placement) in self._computed:
            return self.computed(value, placement)
        return self._input(value, self._operands.position(value, placement))

    def _input(self, value: Value, position: int) -> int:
        return self.builder.add(Step("input", computed_as(value.dtype), (), position))

    def _spliced(self, formula: Formula, inputs: list[int]) -> int:
        steps: list[int] = []
        for step in formula.steps:
            if step.op in ROW_STEPS:
                step = step._replace(detail=(self._group.row_axis,))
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

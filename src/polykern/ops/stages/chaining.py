"""Dividing a pass's stages between a family's kernel and passes of their own.

A family says what it `Takes`. The rest runs before or after its kernel, through a temporary array,
so that every stage is right on every family.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar, cast

from polykern.core.dtypes import DType, compute_dtype
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.scratch import Scratch
from polykern.ops.stages.finishing import Finish
from polykern.ops.stages.fusion import KernelStage, Program
from polykern.ops.stages.op import apply
from polykern.ops.stages.passes import Application, Pass, kept_shape
from polykern.ops.stages.plans import passes_of
from polykern.ops.stages.stage import Result, Stage
from polykern.runtime import autotune
from polykern.runtime.chains import chain
from polykern.runtime.plans import Choice, Decline, Plan

_MOST_REPEATED_SETUP = 12
_MOST_TOTALS = 2


class Convolution(Protocol):
    """A pass of a depthwise or dense layer. It is a dataclass, in which `Split` also sets the
    fields `before`, `after`, `operand` and `finish`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def stages(self) -> tuple[Application | None, Application | None]: ...

    @property
    def real(self) -> DType: ...

    def with_source(self: Conv, array: View) -> Conv: ...

    def with_dest(self: Conv, array: View) -> Conv: ...


Conv = TypeVar("Conv", bound=Convolution)
Planner = Callable[[Conv, Target], Plan | Decline]


class Takes(enum.Flag):
    """What a family's kernels do themselves."""

    NOTHING = 0
    AFTER = enum.auto()
    """A stage after the totals with one result, from numbers and operands for each channel."""
    OPERAND = enum.auto()
    """That stage may also read one array that varies within a channel."""
    SUMS = enum.auto()
    """It may also have sums or moments for each channel."""
    IMAGE_SUMS = enum.auto()
    """Or for each image and channel."""
    BEFORE = enum.auto()
    """A stage on the pixels that are loaded, from numbers and operands for each channel."""


def with_stages(family: Planner[Conv], takes: Takes, operator: str, general: bool) -> Planner[Conv]:
    """The family's planner, for any stages. If it declines those it takes, it is offered fewer."""

    @functools.wraps(family)
    def planner(conv: Conv, target: Target) -> Plan | Decline:
        if not any(conv.stages):
            return family(conv, target)
        for offer in dict.fromkeys([takes, takes & (Takes.AFTER | Takes.OPERAND), Takes.NOTHING]):
            split = Split(conv, offer, target)
            if isinstance(plan := family(split.conv, target), Plan):
                return split.around(Choice(operator, target, family.__name__, plan, (), general))
        return plan

    return planner


class Split(Generic[Conv]):
    """`conv` is the pass with the stages that its kernel takes. Others run `first` or `last`."""

    def __init__(self, conv: Conv, takes: Takes, target: Target) -> None:
        (before, after), self._takes, self._target = conv.stages, takes, target
        self.conv = replace(conv, stages=(None, None))
        self.first: list[Application] = []
        self.last: list[Application] = []
        self.scratch: list[View] = []
        if before:
            self._place_before(before)
        if after:
            self._place_after(after)

    def around(self, own: Choice) -> Plan:
        if not (self.first or self.last):
            return own.plan
        first, last = (
            [apply.choose(call, own.target) for call in calls] for calls in (self.first, self.last)
        )
        return chain([*first, replace(own, plan=autotune.fastest(own.plan)), *last], self.scratch)

    def _place_before(self, call: Application) -> None:
        (work,) = passes_of(call, Scratch())
        widens = compute_dtype(cast(View, call.operands[0]).dtype)
        if Takes.BEFORE in self._takes and widens is self.conv.real and not _varying(work):
            self.conv = replace(self.conv, before=self._for_kernel("before", work))
        else:
            self.first.append(call)
            self.scratch += call.outputs
            self.conv = self.conv.with_source(call.outputs[0])

    def _place_after(self, call: Application) -> None:
        for inside, rest in _cuts(call, self.conv.real):
            work, *others = passes_of(inside, Scratch())
            if others or not _stores_one_new_array(inside, self.conv.real):
                continue
            if (only_rounds := _only_rounds(work)) or self._takes_after(work):
                self.conv = self.conv.with_dest(work.stored[0])
                self.scratch += [view for view in work.stored if view not in call.outputs]
                self.last += [rest] if rest else []
                return None if only_rounds else self._take_after(work)
        raise AssertionError("the last cut leaves the kernel nothing to do")

    def _takes_after(self, work: Pass) -> bool:
        pixels = tuple(range(2, len(work.shape)))
        sums = {(): Takes.NOTHING, (0, *pixels): Takes.SUMS, pixels: Takes.IMAGE_SUMS}
        if work.axes not in sums or len(_varying(work)) > 1:
            return False
        if work.reduction and len(work.reduction.totals) > _MOST_TOTALS:
            return False
        needs = Takes.AFTER | sums[work.axes] | (Takes.OPERAND if _varying(work) else Takes.NOTHING)
        return needs in self._takes

    def _take_after(self, work: Pass) -> None:
        operand = next((view.broadcast_to(work.shape) for view in _varying(work).values()), None)
        self.conv = replace(self.conv, after=self._for_kernel("after", work), operand=operand)
        if work.reduction:
            kept = kept_shape(work.shape, work.axes)
            count = work.stored[0].size // (kept[0] * kept[1])
            arrays = work.operands, work.finished, kept, range(len(kept)), count
            self.conv = replace(self.conv, finish=Finish.of(work.reduction, *arrays))

    def _for_kernel(self, name: str, work: Pass) -> KernelStage[View]:
        setup, body = work.body.hoisted([0, *_varying(work)])
        operands, channels = work.operands, work.shape[1]
        # A CPU kernel changes channels every few pixels, and another launch costs it little.
        if self._target.model == "simd" and setup.cost > _MOST_REPEATED_SETUP:
            shape = kept_shape(work.shape, (0, *range(2, len(work.shape))))
            dtypes = [setup.steps[place].dtype for place in setup.results]
            found = tuple(View.dense(f"{name} {at}", d, shape) for at, d in enumerate(dtypes))
            stage = Stage(setup, tuple(map(Result, dtypes)))
            self.first.append(Application(found, stage, operands, shape))
            self.scratch += found
            setup, operands = _inputs(dtypes), found
        constants = [operands[at] for at in setup.inputs]
        for at, x in enumerate(constants):
            if isinstance(x, View):
                constants[at] = x.restride([channels], [x.strides[1] * (x.shape[1] > 1)]).aligned(8)
        setup = setup.reading({old: new for new, old in enumerate(setup.inputs)})
        body = body.reading(dict.fromkeys(_varying(work), 1))
        body = body.approximated if work.approximate else body
        program = Program(setup, body, work.reduction, per_image=work.axes[:1] == (2,))
        return KernelStage(program, tuple(constants))


def _varying(work: Pass) -> dict[int, View]:
    """By position, the operands that are not the same for a whole channel."""
    read = ((at, work.operands[at]) for at in work.body.inputs if at)
    return {at: x for at, x in read if isinstance(x, View) and x.size != x.shape[1]}


def _inputs(dtypes: list[DType]) -> Formula:
    steps = [Formula.identity(dtype).reading({0: at}).steps[0] for at, dtype in enumerate(dtypes)]
    return Formula(tuple(steps), tuple(range(len(steps))))


def _stores_one_new_array(call: Application, real: DType) -> bool:
    """In a dtype that the kernels can round their totals to."""
    results = zip(call.stage.results, call.outputs, strict=True)
    stored = [
        result.into is None and result.dtype.is_float and compute_dtype(result.dtype) is real
        for number, (result, view) in enumerate(results)
        if view.shape == call.shape and number not in call.stage.reduced
    ]
    return stored == [True]


def _only_rounds(work: Pass) -> bool:
    """Whether storing the totals is all that there is to do."""
    rounding = all(
        s.op == "convert" and s.detail is work.stored[0].dtype for s in work.body.steps[1:]
    )
    return rounding and work.body.inputs == (0,) and not work.reduction


def _cuts(call: Application, real: DType) -> Iterator[tuple[Application, Application | None]]:
    """Ways to divide a stage in two, from the most for the kernel to the least.

    The second part must need the totals only through the one array that the first stores.
    """
    yield call, None
    stage, formula, totals = call.stage, call.stage.formula, call.operands[0]
    assert isinstance(totals, View)
    places: list[tuple[int, int | None, View]] = [
        (formula.results[number], number, view)
        for number, view in enumerate(call.outputs)
        if view.shape == call.shape and number not in stage.reduced
        if stage.results[number].into is None
    ]
    for place, step in enumerate(formula.steps):
        if step.op == "convert" and step.detail.is_half and formula.giving([place]).cost == 2:
            places.append(
                (place, None, View.dense("totals", step.detail, call.shape, totals.order))
            )
    for place, number, view in places:
        others = [at for at in range(len(call.outputs)) if at != number]
        rest = formula.giving([formula.results[at] for at in others], [place])
        if others and 0 not in rest.inputs:
            inside = Stage(formula.giving([place]), (Result(view.dtype),), stage.approximate)
            results = tuple(stage.results[at] for at in others)
            yield (
                replace(call, outputs=(view,), stage=inside),
                Application(
                    tuple(call.outputs[at] for at in others),
                    Stage(rest.reading({-1: 0}), results, stage.approximate),
                    (view, *call.operands[1:]),
                    call.shape,
                ),
            )
    unrounded = View.dense("totals", real, call.shape, totals.order)
    yield (
        replace(call, outputs=(unrounded,), stage=Stage(Formula.identity(real), (Result(real),))),
        replace(call, operands=(unrounded, *call.operands[1:])),
    )

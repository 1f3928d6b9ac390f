"""A formula is a list of steps. Their dtypes are those computed in, so never 16-bit floats."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import DType, f32
from polykern.lang import approximations, exponentials
from polykern.lang.powers import SHORT_POWERS, uniform_pow
from polykern.lang.tracer import MAX_OPERATIONS, kernel_error
from polykern.lang.values import Value

_OPERATORS = "add sub mul truediv floordiv mod neg and_ or_ xor invert lshift rshift lt le eq ne"
_APPROXIMATIONS: dict[str, Callable[..., Any]] = {
    "exp": approximations.exp,
    "sigmoid": approximations.sigmoid,
    "tanh": approximations.tanh,
    "normal_cdf": approximations.normal_cdf,
    "normal_pdf": approximations.normal_pdf,
    "truediv": approximations.divide,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    "at_least": kl.maximum,
    "at_most": kl.minimum,
    "uniform pow": uniform_pow,
    "normal_cdf": exponentials.normal_cdf,
    "normal_pdf": exponentials.normal_pdf,
    **{f"approximate {name}": function for name, function in _APPROXIMATIONS.items()},
}
_MOST_LIFTED = 16
_COSTS = {
    "constant": 0,
    **dict.fromkeys(("truediv", "sqrt", "rsqrt", "floor", "ceil", "round", "trunc"), 8),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid"), 25),
    **dict.fromkeys(("erf", "sin", "cos", "floordiv", "mod"), 40),
    "uniform pow": 100,
    **dict.fromkeys(("normal_cdf", "normal_pdf"), 25),
    **{f"approximate {name}": 8 for name in _APPROXIMATIONS},
}
REDUCTIONS = frozenset({"sum", "mean", "variance"})
"""Steps that only a stage can run. They keep their axes as size 1. The variance is biased."""


def _is_usual(number: float) -> bool:
    """Whether a compiler may have a short cut for it."""
    return number in SHORT_POWERS or not math.isfinite(number)


def computed_as(dtype: DType) -> DType:
    return f32 if dtype.is_half else dtype


class Step(NamedTuple):
    op: str
    """ "input", "constant", "convert", "bitcast", a reduction, or a function of `operator` or the
    language."""
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None
    """An input's position, a constant (floats as text, to tell 0.0 from -0.0), dtypes, or the
    sorted axes of a reduction."""

    @property
    def number(self) -> Any:
        return float.fromhex(self.detail) if self.dtype.is_float else self.detail


@dataclass(frozen=True)
class Formula:
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @classmethod
    def identity(cls, dtype: DType) -> Formula:
        return cls((Step("input", computed_as(dtype), (), 0),), (0,))

    @functools.cached_property
    def inputs(self) -> tuple[int, ...]:
        """The positions of the operands that it reads."""
        return tuple(sorted({step.detail for step in self.steps if step.op == "input"}))

    @functools.cached_property
    def cost(self) -> int:
        """Roughly how many instructions one element takes."""
        return sum(map(self._cost, self.steps))

    @functools.cached_property
    def dearest_step(self) -> int:
        return max(map(self._cost, self.steps), default=0)

    def _cost(self, step: Step) -> int:
        if step.op != "pow":
            return _COSTS.get(step.op, 1)
        exponent = self.steps[step.operands[1]]
        return 8 if exponent.op == "constant" and exponent.number in SHORT_POWERS else 150

    @functools.cached_property
    def approximated(self) -> Formula:
        """With cheaper float32 functions and fused products, for results stored in 16 bits."""
        builder = Builder()
        for step in self.steps:
            if step.dtype is f32 and step.op in _APPROXIMATIONS:
                step = step._replace(op=f"approximate {step.op}")
            elif step.dtype is f32 and step.op == "add":
                for product, addend in (step.operands, step.operands[::-1]):
                    if self.steps[product].op == "mul":
                        step = Step("fma", f32, (*self.steps[product].operands, addend))
                        break
            builder.steps.append(step)
        return builder.formula(self.results)

    def following(self, places: Collection[int]) -> set[int]:
        """These steps, and those that depend on any of them."""
        reached = set(places)
        for place, step in enumerate(self.steps):
            if not reached.isdisjoint(step.operands):
                reached.add(place)
        return reached

    def along(self, inputs: Collection[int]) -> set[int]:
        """The steps that depend on any of these inputs."""
        steps = enumerate(self.steps)
        return self.following([at for at, s in steps if s.op == "input" and s.detail in inputs])

    def dtypes_along(self, inputs: Sequence[int]) -> list[DType]:
        return [self.steps[place].dtype for place in self.along(inputs)]

    def giving(self, places: Sequence[int], given: Sequence[int] = ()) -> Formula:
        """The formula of these steps. Those in `given` become the inputs -1, -2 and so on."""
        builder = Builder()
        builder.steps = list(self.steps)
        for number, place in enumerate(given):
            builder.steps[place] = Step("input", self.steps[place].dtype, (), -1 - number)
        return builder.formula(places)

    def hoisted(self, varying: Collection[int]) -> tuple[Formula, Formula]:
        """What a loop over the `varying` inputs can compute beforehand, and the rest.

        The second formula reads the results of the first as the inputs -1, -2 and so on.
        """
        inner = self.along(varying)
        read = {*self.results, *(each for place in inner for each in self.steps[place].operands)}
        kept = sorted((read - inner) & self.along(self.inputs))  # the compiler folds the others
        return self.giving(kept), self.giving(self.results, kept)

    def without_constants(self, first: int) -> tuple[Formula, list[float]]:
        """The formula with inputs inserted at position `first` for its unusual floats; and those.

        One kernel then serves a function whatever scale or threshold it finds in a variable.
        """
        places = [
            place
            for place, step in enumerate(self.steps)
            if step.op == "constant" and step.dtype.is_float and not _is_usual(step.number)
        ]
        if not 0 < len(places) <= _MOST_LIFTED:
            return self, []
        later = {at: at + len(places) for at in self.inputs if at >= first}
        steps = list(self.reading(later).steps)
        for position, place in enumerate(places, first):
            steps[place] = Step("input", steps[place].dtype, (), position)
        return replace(self, steps=tuple(steps)), [self.steps[place].number for place in places]

    def with_numbers(self, numbers: Collection[int]) -> Formula:
        """The same formula, for a kernel in which these inputs are the same for every element."""
        if not numbers or all(step.op != "pow" for step in self.steps):
            return self
        uniform = self.along(numbers) - self.along({*self.inputs} - {*numbers})
        steps = [
            step._replace(op="uniform pow")
            if step.op == "pow" and step.operands[1] in uniform
            else step
            for step in self.steps
        ]
        return replace(self, steps=tuple(steps))

    def reading(self, moves: Mapping[int, int]) -> Formula:
        """The same formula with some inputs taken from other positions."""
        steps = [
            step._replace(detail=moves.get(step.detail, step.detail))
            if step.op == "input"
            else step
            for step in self.steps
        ]
        return replace(self, steps=tuple(steps))

    def _small_integer(self, conversion: Step) -> int | None:
        source = self.steps[conversion.operands[0]]
        is_integer = source.op == "constant" and source.dtype.is_integer
        return source.number if is_integer and abs(source.number) < 1 << 24 else None

    def evaluate(self, inputs: Mapping[int, Value], approximate: bool = False) -> list[Value]:
        """Trace it into the current kernel. Scalar inputs stay scalar until they meet a vector.

        With `approximate`, it is the `approximated` formula that is traced.
        """
        if approximate:
            return self.approximated.evaluate(inputs)
        values: list[Value] = []
        unwidened: list[Value] = []  # a trip through float32 may change a NaN's bits
        for step in self.steps:
            if step.op == "input":
                value = inputs[step.detail]
            elif step.op == "constant":
                value = kl.constant(step.number, step.dtype)
            elif step.detail is f32 and (number := self._small_integer(step)) is not None:
                value = kl.constant(float(number), f32)  # which a back end can then recognise
            elif step.op == "convert":
                value = values[step.operands[0]].to(step.detail)
            elif step.op == "bitcast":
                value = unwidened[step.operands[0]].to(step.detail[0]).bitcast(step.detail[1])
            else:
                operands: list[Any] = [values[place] for place in step.operands]
                last = self.steps[step.operands[-1]]
                if last.op == "constant" and len(operands) == 2:
                    operands[1] = last.number  # x ** 2 and x // 4 have shorter ways
                value = (_FUNCTIONS.get(step.op) or getattr(kl, step.op))(*operands)
            unwidened.append(value)
            values.append(value.to(step.dtype))
        return [
            (unwidened if self.steps[at].op == "bitcast" else values)[at] for at in self.results
        ]


class Builder:
    """Collects steps, sharing those that repeat."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._places: dict[Step, int] = {}

    def add(self, step: Step) -> int:
        if step not in self._places:
            if len(self.steps) >= MAX_OPERATIONS:
                raise kernel_error(
                    f"an elementwise function has at most {MAX_OPERATIONS} operations; for a long "
                    "loop, write a kernel with kl.loop"
                )
            self._places[step] = len(self.steps)
            self.steps.append(step)
        return self._places[step]

    def constant(self, number: bool | int | float, dtype: DType) -> int:
        """Integers wrap into the dtype."""
        detail: Any = bool(number)
        if dtype.is_float:
            detail = float(number).hex()
        elif dtype.is_integer:
            detail = (int(number) - dtype.limits[0]) % (1 << dtype.bits) + dtype.limits[0]
        return self.add(Step("constant", dtype, (), detail))

    def formula(self, results: Sequence[int]) -> Formula:
        """Only the steps that the results depend on."""
        live = set(results)
        for place in reversed(range(len(self.steps))):
            if place in live:
                live.update(self.steps[place].operands)
        renumbered = {old: new for new, old in enumerate(sorted(live))}
        steps = [
            self.steps[old]._replace(
                operands=tuple(renumbered[o] for o in self.steps[old].operands)
            )
            for old in renumbered
        ]
        return Formula(tuple(steps), tuple(renumbered[place] for place in results))

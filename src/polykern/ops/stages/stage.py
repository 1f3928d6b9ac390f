"""A stage: a formula over broadcast operands, and what becomes of each of its results.

A result that depends on no reduction is stored for every element. The others are finished once
the reductions are known, from those and from operands that do not move along the reduced axes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polykern.core.dtypes import DType
from polykern.lang.formulas.graph import REDUCTIONS, Formula
from polykern.lang.formulas.promotion import Kind
from polykern.lang.formulas.recording import record_function

ROW_MEAN, ROW_MAX = ROW_STEPS = "row_mean", "row_max"
"""Each gives an element the mean or the maximum of its row. Only a GPU runs them, in `rowwise`."""


class Result(NamedTuple):
    dtype: DType
    order: tuple[int, ...] | None = None
    """Of a new array's axes in memory, as `View.dense` takes it."""
    into: int | None = None
    """The position of an operand to overwrite instead. Every read of it sees the old value."""


class Total(NamedTuple):
    """What is accumulated of one value: its sum, or its mean and squared deviations."""

    dtype: DType
    moments: bool


class Reduction(NamedTuple):
    """What kernels need to know of a stage's reductions, at compile time."""

    totals: tuple[Total, ...]
    steps: tuple[tuple[str, int], ...]
    """The kind of each reducing step, and which of the totals it comes from."""
    finish: Formula
    """Gives the reduced results. It reads the reducing steps as the inputs -1, -2 and so on."""
    once: Formula | None = None
    """Gives results of one element, such as a counter, which are stored along with them."""


@dataclass(frozen=True)
class Stage:
    """`approximate` allows the cheaper functions that suit results stored in 16 bits."""

    formula: Formula
    results: tuple[Result, ...]
    approximate: bool = False

    def __post_init__(self) -> None:
        steps, reducing = self.formula.steps, self._reducing
        if len(self.results) != len(self.formula.results):
            raise ValueError("a stage needs one Result for each result of its formula")
        if len({steps[place].detail for place in reducing}) > 1:
            raise ValueError("all the reductions of a stage must have the same axes")
        if any(steps[place].operands[0] in self._finishing for place in reducing):
            raise ValueError("a reduction of a stage cannot depend on another")

    @classmethod
    def of(
        cls, function: Callable[..., Any], dtypes: Sequence[DType], results: Sequence[Result]
    ) -> Stage:
        """From an elementwise Python function, whose arguments arrive in these dtypes."""
        kinds = [Kind(dtype) for dtype in dtypes]
        return cls(record_function(lambda x: function(*x), kinds, function).formula, tuple(results))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the hash, which holds for one process only."""
        return Stage, (self.formula, self.results, self.approximate)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.formula, self.results, self.approximate))

    @functools.cached_property
    def _reducing(self) -> list[int]:
        return [place for place, step in enumerate(self.formula.steps) if step.op in REDUCTIONS]

    @functools.cached_property
    def _finishing(self) -> set[int]:
        return self.formula.following(self._reducing)

    @functools.cached_property
    def _summands(self) -> list[int]:
        return sorted({self.formula.steps[place].operands[0] for place in self._reducing})

    @property
    def axes(self) -> tuple[int, ...]:
        """Those that are reduced."""
        return tuple(self.formula.steps[self._reducing[0]].detail) if self._reducing else ()

    @functools.cached_property
    def reduced(self) -> tuple[int, ...]:
        """The numbers of the results that depend on a reduction."""
        places = enumerate(self.formula.results)
        return tuple(number for number, place in places if place in self._finishing)

    @functools.cached_property
    def reduction(self) -> Reduction | None:
        if not self._reducing:
            return None
        steps = [self.formula.steps[place] for place in self._reducing]
        spread = {step.operands[0] for step in steps if step.op == "variance"}
        finished = [self.formula.results[number] for number in self.reduced]
        return Reduction(
            tuple(Total(self.formula.steps[at].dtype, at in spread) for at in self._summands),
            tuple((step.op, self._summands.index(step.operands[0])) for step in steps),
            self.formula.giving(finished, self._reducing),
        )

    def part(self, numbers: tuple[int, ...]) -> Formula:
        """The formula of these results, which depend on no reduction."""
        return _giving(self, tuple(self.formula.results[number] for number in numbers))

    def body(self, stored: tuple[int, ...]) -> Formula:
        """What is computed for each element: these results, and then a value for each total."""
        return _giving(self, (*(self.formula.results[n] for n in stored), *self._summands))


@functools.lru_cache(maxsize=4096)
def _giving(stage: Stage, places: tuple[int, ...]) -> Formula:
    return stage.formula.giving(places)

"""Example calls that stand for an operator, and planning them for a target without running them."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from polykern.core.dtypes import FLOATS, DType, as_dtype
from polykern.core.targets import Target
from polykern.runtime import hooks
from polykern.runtime.backend import Backend, Memory, Runner, Step
from polykern.runtime.operators import Operator
from polykern.testing.cases import Case
from polykern.testing.comparison import as_results, is_float
from polykern.testing.conformance import Sample, drawn
from polykern.testing.engines import map_arrays, to_torch

_SampleT = TypeVar("_SampleT", bound=Sample)


class Example(NamedTuple):
    function: Callable[..., Any]
    sample: Sample
    dtypes: tuple[DType, ...]
    sizes: tuple[int, ...]

    @property
    def name(self) -> str:
        return str(getattr(self.function, "name", None) or self.function.__name__)

    def cases(self, dtype: DType) -> Iterator[Case]:
        return filter(None, (drawn(self.sample, dtype, size) for size in self.sizes))


EXAMPLES: list[Example] = []
"""Those of users' modules. polykern's own are in `catalogue`."""


def example(
    function: Callable[..., Any],
    *,
    dtypes: Sequence[Any] | None = None,
    sizes: Sequence[int] = (33, 64),
) -> Callable[[_SampleT], _SampleT]:
    """Register `sample(draw, size)`, as `check` takes it, for `polykern compile` to compile.

    Args:
        function: An operator, or any function that calls operators.
        dtypes: What `draw` draws; by default the operator's `dtypes`, or the four floats.
        sizes: What `sample` is given.
    """
    given = getattr(function, "dtypes", FLOATS) if dtypes is None else dtypes
    chosen = tuple(map(as_dtype, [given] if isinstance(given, str) else given))

    def register(sample: _SampleT) -> _SampleT:
        EXAMPLES.append(Example(function, sample, chosen, tuple(sizes)))
        return sample

    return register


class _Idle(Backend):
    """Runs nothing. Its results are zeros, which no operator takes for a fault."""

    def __init__(self, target: Target) -> None:
        self.target, self.description = target, target.name

    def bind(self, steps: Sequence[Step], memory: Memory) -> Runner:
        outputs = range(memory.arguments, memory.arguments + memory.outputs)
        sizes = {place: getattr(memory.buffers[place], "nbytes", 0) for place in outputs}

        def run(values: list[Any], stream: int) -> None:
            for place, size in sizes.items():
                ctypes.memset(values[place], 0, size)

        return run


def rehearse(
    function: Callable[..., Any], case: Case, target: Target, *, gradients: bool = True
) -> list[tuple[Operator, Any]]:
    """The operators that a call reaches, with their declared calls. Gradients need PyTorch."""
    calls: list[tuple[Operator, Any]] = []
    with hooks.use_backend(_Idle(target)), hooks.observe_planning(lambda *two: calls.append(two)):
        function(*case.arguments, **case.options)
        if gradients and any(map(is_float, case.arguments)) and importlib.util.find_spec("torch"):
            _differentiate(function, case)
    return calls


def _differentiate(function: Callable[..., Any], case: Case) -> None:
    import torch

    arguments, options = map_arrays(lambda a: to_torch(a, "cpu"), (case.arguments, case.options))
    with torch.enable_grad(), contextlib.suppress(NotImplementedError):  # it has no gradient
        # A copy, since a leaf may not be written in place.
        arguments = [
            tensor.requires_grad_().clone() if is_float(given) else tensor
            for tensor, given in zip(arguments, case.arguments, strict=True)
        ]
        results = as_results(function(*arguments, **options))
        live = [result for result in results if getattr(result, "requires_grad", False)]
        torch.autograd.backward(live, [torch.zeros_like(result) for result in live])

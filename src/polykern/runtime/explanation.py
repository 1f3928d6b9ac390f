"""Which kernels a call runs, and why not others."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from polykern.runtime import hooks
from polykern.runtime.plans import Choice


class Fused(NamedTuple):
    """Operations of a compiled model that one call of an operator computes together."""

    operations: tuple[str, ...]
    operator: str

    def __str__(self) -> str:
        return f"{self.operator}: {', '.join(self.operations) or 'copy'}"


class Left(NamedTuple):
    """An operation of a compiled model that PyTorch runs."""

    operation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.operation}: {self.reason}"


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a report. `choices` has one entry for each operator that the call ran.

    For a compiled model, `fused` and `left` say how its operations ran, and are what is printed.
    """

    choices: tuple[Choice, ...]
    fused: tuple[Fused, ...] = ()
    left: tuple[Left, ...] = ()

    def __repr__(self) -> str:
        lines = []
        for title, work in (("fused by polykern", self.fused), ("left to PyTorch", self.left)):
            counted = [f"{count:5} x {each}" for each, count in Counter(map(str, work)).items()]
            lines += [f"{title}:", *counted] if counted else []
        if not self.fused:
            lines += map(str, self.choices)
        return "\n".join(lines) or "the call ran no polykern operator"


def explain(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Explanation:
    """Run `function(*arguments, **options)` and report the kernels chosen, and those that declined.

    The function may be an operator, a model, or anything else that calls operators. For a model
    compiled with `backend="polykern"`, the report lists what ran fused and what PyTorch ran.
    """
    seen: list[Choice | Fused | Left] = []
    caller = threading.get_ident()

    def record(work: Choice | Fused | Left) -> None:
        if threading.get_ident() == caller:
            seen.append(work)

    with hooks.observe_calls(record), hooks.observe_work(record):
        function(*arguments, **options)
    return Explanation(
        tuple(each for each in seen if isinstance(each, Choice)),
        tuple(each for each in seen if isinstance(each, Fused)),
        tuple(each for each in seen if isinstance(each, Left)),
    )

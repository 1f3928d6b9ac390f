"""Which kernels a call runs, and why not others."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from polykern.runtime import hooks
from polykern.runtime.plans import Choice


@dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a report. `choices` has one entry for each operator that the call ran."""

    choices: tuple[Choice, ...]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.choices)) or "the call ran no polykern operator"


def explain(function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Explanation:
    """Run `function(*arguments, **options)` and report the kernels chosen, and those that declined.

    The function may be an operator, a model, or anything else that calls operators.
    """
    choices: list[Choice] = []
    caller = threading.get_ident()

    def record(choice: Choice) -> None:
        if threading.get_ident() == caller:
            choices.append(choice)

    with hooks.observe_calls(record):
        function(*arguments, **options)
    return Explanation(tuple(choices))

"""Compiling the kernels of many calls together, so that a first step can use every core."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from polykern.core.views import Scalar, View
from polykern.ir.nodes import Function
from polykern.runtime import backend, hooks
from polykern.runtime.operators import Operator

DescribedCall = tuple[Operator, Sequence[View | Scalar | None], dict[str, Any]]


def preload(calls: Iterable[DescribedCall], kind: str, number: int) -> None:
    """Preparing these calls afterwards finds their kernels loaded."""
    engine = (hooks.host_backend() if kind == "cpu" else None) or backend.get(kind, number)

    def functions() -> Iterator[Function]:
        for op, described, options in calls:
            if op.serves(kind):
                launches = op.choose(op.declare(*described, **options), engine.target).plan.launches
                yield from (it.trace(engine.target).function for it in launches if it.tasks > 0)

    engine.load_all(functions())

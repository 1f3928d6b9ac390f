"""Telling `pk.explain` what a compiled graph fused, and what it left to PyTorch."""

from __future__ import annotations

from collections.abc import Iterable

from polykern.runtime import hooks
from polykern.runtime.explanation import Fused, Left
from polykern.torch.compiling.listings import Line
from polykern.torch.compiling.values import TorchCall


def announce_lines(lines: Iterable[Line]) -> None:
    for line in lines:
        operations = tuple(origin.operation for origin in sorted(line.origins))
        if isinstance(line.callee, TorchCall):
            hooks.announce_work(Left(operations[0], line.callee.reason))
        else:
            hooks.announce_work(Fused(operations, line.callee.name))

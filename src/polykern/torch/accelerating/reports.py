"""What `accelerate` took, what it left, and why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from polykern.torch.accelerating import calls, classes, reach
from polykern.torch.accelerating.models import frozen_because, modules_of, not_depthwise

_BENEATH = "it calls an operator that lies beneath conv2d and its kin"
_OPERATORS_BENEATH = [
    torch.convolution,
    torch.ops.aten.convolution,
    *(getattr(torch.ops.aten, function.__name__) for function in calls.CONVOLUTIONS),
]
_NOT_ACCELERATED = "accelerate has not been called on it"
_MOST_NAMES = 3


@dataclass(frozen=True)
class Entry:
    """One outcome for one module. A module whose calls fared differently has several."""

    name: str
    """As in `model.named_modules()`, where the model itself is ""."""
    kind: str
    """The name of the module's class."""
    reason: str | None = None
    """Why it is left to PyTorch."""
    calls: int = 0
    """How many calls have had this outcome in this process."""


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a list of the layers."""

    taken: tuple[Entry, ...]
    left: tuple[Entry, ...]
    watched: tuple[Entry, ...]
    """Modules whose code can convolve but has not yet, so its groups are unknown."""

    def __repr__(self) -> str:
        lines = [f"Taken by polykern: {len(self.taken)}", *map(_line, self.taken)]
        if self.watched:
            lines.append(f"Watched, to be taken if their calls are depthwise: {len(self.watched)}")
            lines += map(_line, self.watched)
        lines.append(f"Left to PyTorch: {len(self.left)}")
        for reason in dict.fromkeys(entry.reason or "" for entry in self.left):
            names = [entry.name or "the model" for entry in self.left if entry.reason == reason]
            if reason.startswith(calls.NOT_DEPTHWISE) and len(names) > _MOST_NAMES:
                names[_MOST_NAMES:] = [f"and {len(names) - _MOST_NAMES} more"]
            lines.append(f"  {reason} ({', '.join(names)})")
        lines.append("Calls traced by torch.jit, or for ONNX, are left to PyTorch.")
        return "\n".join(lines)


def _line(entry: Entry) -> str:
    calls = f", {entry.calls} call{'s' * (entry.calls > 1)}" if entry.calls else ""
    return f"  {entry.name or 'the model'} ({entry.kind}{calls})"


def report(model: nn.Module) -> Report:
    """Which of the model's convolutions run on polykern, and why the others do not.

    A module that has been called is reported by what happened to its calls, and any other by its
    settings and its weight.
    """
    taken: list[Entry] = []
    left: list[Entry] = []
    watched: list[Entry] = []
    for name, module in modules_of("report", model).items():
        kind = getattr(module, "original_name", None) or type(module).__name__
        outcomes = list(calls.outcomes(module).items())
        outcomes = outcomes or [(reason, 0) for reason in _expected(module)]
        if not isinstance(module, _ConvNd):
            if not outcomes and classes.overridden(module):
                watched.append(Entry(name, kind))
            if reach.methods_reaching(module, *_OPERATORS_BENEATH, in_doubt=False):
                outcomes.append((_BENEATH, 0))
        for reason, count in outcomes:
            (taken if reason is None else left).append(Entry(name, kind, reason, count))
    return Report(tuple(taken), tuple(left), tuple(watched))


def _expected(module: nn.Module) -> Iterator[str | None]:
    """The outcome of a call, if the module convolves and the outcome can be told beforehand."""
    if isinstance(module, torch.jit.ScriptModule):
        if _scripted_convolution(module):
            yield frozen_because(module)
    elif isinstance(module, _ConvNd):
        yield _layer_outcome(module)
    elif classes.overridden(module):
        return
    elif reach.methods_reaching(module, *calls.CONVOLUTIONS, in_doubt=False):
        yield frozen_because(module) or _NOT_ACCELERATED


def _scripted_convolution(module: torch.jit.ScriptModule) -> bool:
    graph = str(getattr(module, "graph", ""))
    return any(call in graph for call in ("aten::conv", "aten::_conv", 'name="_conv_forward"'))


def _layer_outcome(layer: _ConvNd) -> str | None:
    if reason := not_depthwise(layer):
        return reason
    if not classes.overridden(layer):
        return frozen_because(layer) or _NOT_ACCELERATED
    # Not `layer.weight`, which may run a parametrization that has state.
    stored = [p for name, p in layer.named_parameters() if "weight" in name]
    return calls.unsupported(stored[0]) if stored and layer.in_channels else None

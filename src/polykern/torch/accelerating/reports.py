"""What `accelerate` took, what it left, and why."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from polykern.frontends.torch.private import ConvNd
from polykern.torch.accelerating import calls, reach
from polykern.torch.accelerating.models import convolving_methods, modules_of, not_depthwise
from polykern.torch.accelerating.overrides import takeover_of

_BENEATH = "it calls an operator that lies beneath conv2d and its kin"
_OPERATORS_BENEATH = torch.convolution, torch.ops.aten.convolution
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
    """Modules that can convolve but have not yet, and of which nothing more is known."""

    def __repr__(self) -> str:
        lines = [f"Taken by polykern: {len(self.taken)}", *map(_line, self.taken)]
        if self.watched:
            lines.append(f"Watched, to be taken if they make depthwise calls: {len(self.watched)}")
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

    A module that has been called is reported by what happened to its calls. A layer that has not
    is reported by its settings and its weight, unless the model may never call it.
    """
    modules = modules_of("report", model)
    bypassed = _bypassed(modules)
    taken: list[Entry] = []
    left: list[Entry] = []
    watched: list[Entry] = []
    for name, module in modules.items():
        kind = getattr(module, "original_name", None) or type(module).__name__
        takeover = takeover_of(module)
        outcomes = list(takeover.outcomes.items()) if takeover else []
        outcomes = outcomes or [(reason, 0) for reason in _expected(module)]
        if takeover and (not outcomes or (outcomes == [(None, 0)] and id(module) in bypassed)):
            watched.append(Entry(name, kind))
            outcomes = []
        if not isinstance(module, ConvNd) and reach.methods_reaching(module, *_OPERATORS_BENEATH):
            outcomes.append((_BENEATH, 0))
        for reason, count in outcomes:
            (taken if reason is None else left).append(Entry(name, kind, reason, count))
    return Report(tuple(taken), tuple(left), tuple(watched))


def _bypassed(modules: dict[str, nn.Module]) -> set[int]:
    """The modules inside one that has run, or that may convolve with their weights by itself."""
    found: set[int] = set()
    for module in modules.values():
        if takeover_of(module):
            found.update(map(id, module.children()))
        is_container = inspect.getattr_static(module, "forward") is nn.Module.forward
        if not is_container and any((t := takeover_of(m)) and t.outcomes for m in module.modules()):
            found.update(map(id, module.modules()))
    return found


def _expected(module: nn.Module) -> Iterator[str | None]:
    """The outcome of a call, if the module convolves and the outcome can be told beforehand."""
    if isinstance(module, torch.jit.ScriptModule):
        if _scripted_convolution(module):
            yield "it is compiled by TorchScript"
    elif isinstance(module, ConvNd):
        yield _layer_outcome(module)
    elif not takeover_of(module):
        yield from dict.fromkeys(r or _NOT_ACCELERATED for r in convolving_methods(module).values())


def _scripted_convolution(module: torch.jit.ScriptModule) -> bool:
    graph = str(getattr(module, "graph", ""))
    return any(call in graph for call in ("aten::conv", "aten::_conv", 'name="_conv_forward"'))


def _layer_outcome(layer: nn.Module) -> str | None:
    if reason := not_depthwise(layer):
        return reason
    if not takeover_of(layer):
        return _NOT_ACCELERATED
    # Not `layer.weight`, which may run a parametrization that has state.
    stored = [p for name, p in layer.named_parameters() if "weight" in name]
    return calls.unsupported(stored[0]) if stored and layer.in_channels else None

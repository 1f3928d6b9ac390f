"""Calls in a function that torch.compile is reading.

Each becomes a node that dynamo does not look into. The next stage runs it on fake tensors, and so
traces today's gradient rule: PyTorch never caches that stage for a node of this kind.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from polykern.frontends.torch import stored

_PASSED = (bool, int, float, str, torch.dtype, torch.SymInt, torch.SymFloat, torch.SymBool)
_OBJECT = "polykern object"


def call_as_node(owner: Any, method: str, arguments: Any, named: dict[str, Any]) -> Any:
    """`owner.method(*arguments, **named)`. Dynamo reads this function, and those that it calls."""
    seen: list[str] = []
    packed = _packed((arguments, tuple(named.values())), seen)
    if "tensor" not in seen or "numpy" in seen:
        return _call_between_graphs(owner, method, arguments, named)
    id(getattr(owner, "gradient_rule", None))  # guards it, so that a new rule is compiled anew
    return _node(_packed(owner, seen), method, tuple(named), packed)


def _packed(value: Any, seen: list[str]) -> Any:
    """A node takes only tensors and plain values, so any other object is passed by a token."""
    if isinstance(value, torch.Tensor | np.ndarray):
        seen.append("numpy" if isinstance(value, np.ndarray) else "tensor")
        return value
    if value is None or type(value) in _PASSED:
        return value
    if type(value) in (tuple, list, torch.Size, range):
        return tuple([_packed(item, seen) for item in value])
    if isinstance(value, tuple):
        return _OBJECT, _token(type(value)), tuple([_packed(item, seen) for item in value])
    id(value)  # guards it
    return _OBJECT, _token(value), None


def _unpacked(value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return value
    if value and isinstance(value[0], str) and value[0] == _OBJECT:
        found, fields = stored.LIVE[value[1]], value[2]
        return found if fields is None else found(*_unpacked(fields))
    return tuple(map(_unpacked, value))


@torch.compiler.assume_constant_result
def _token(value: Any) -> str:
    return stored.token(value)


@torch.compiler.assume_constant_result
def is_in_subgraph() -> bool:
    """Whether dynamo is inside a checkpoint or the like, where it refuses to enter a mode."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


@torch.compiler.allow_in_graph
def _node(owner: Any, method: str, names: tuple[str, ...], packed: Any) -> Any:
    return _call_packed(owner, method, names, packed)


@torch.compiler.disable
def _call_packed(owner: Any, method: str, names: tuple[str, ...], packed: Any) -> Any:
    arguments, values = _unpacked(packed)
    return getattr(_unpacked(owner), method)(*arguments, **dict(zip(names, values, strict=True)))


@torch.compiler.disable
def _call_between_graphs(owner: Any, method: str, arguments: Any, named: dict[str, Any]) -> Any:
    return getattr(owner, method)(*arguments, **named)

"""A copy of a model that no later change to the model can reach."""

from __future__ import annotations

import contextlib
import copy
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

Copies = dict[int, Any]
"""By the original's id, as `copy.deepcopy` keeps them."""


def private_copy(model: nn.Module) -> tuple[nn.Module, dict[int, torch.Tensor]]:
    """The copy, and each of its tensors by its own id."""
    # deepcopy refuses a tensor with a history, such as the weight that weight_norm leaves.
    copies: Copies = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, torch.Tensor)
    }
    twin = copy.deepcopy(model, copies).requires_grad_(False)
    for module in twin.modules():
        for holder in vars(module), *vars(module).values():  # hooks are kept in dicts
            if isinstance(holder, dict | list):
                _rebind_functions(holder, copies)
    return twin, {id(it): it for it in copies.values() if isinstance(it, torch.Tensor)}


def _rebind_functions(holder: Any, copies: Copies) -> None:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, FunctionType):
            holder[key] = _rebound(value, copies)


def _rebound(value: Any, copies: Copies) -> Any:
    """deepcopy shares functions, so a lambda that mentions `self` would still run the original."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if not isinstance(value, FunctionType) or not value.__closure__:
        return value
    copies[id(value)] = value  # it may mention itself
    cells = tuple(_rebound_cell(cell, copies) for cell in value.__closure__)
    if any(new is not old for new, old in zip(cells, value.__closure__, strict=True)):
        made = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        made.__kwdefaults__ = value.__kwdefaults__
        vars(made).update(vars(value))
        copies[id(value)] = made
    return copies[id(value)]


def _rebound_cell(cell: CellType, copies: Copies) -> CellType:
    with contextlib.suppress(ValueError):  # it is empty
        if (contents := _rebound(cell.cell_contents, copies)) is not cell.cell_contents:
            return CellType(contents)
    return cell

"""The table of rules, and what a rule is told."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx import Node

from polykern.core.dtypes import DType, as_dtype
from polykern.core.targets import Target
from polykern.runtime import backend, hooks
from polykern.torch.compiling.examples import example_of
from polykern.torch.compiling.values import Value


class UnsupportedError(Exception):
    """A rule leaves this node to PyTorch. The reason must not depend on a size that can change."""


class Role(enum.Enum):
    BOOKKEEPING = enum.auto()
    """Computes no elements: views and sizes."""
    FUSIBLE = enum.auto()
    DENSE = enum.auto()
    """A matrix product, which gains from the back end only through its neighbours."""
    KERNEL = enum.auto()
    """Gains from our kernels even when it stands alone."""


class Rule(NamedTuple):
    lower: Callable[..., Any]
    """Takes a `Site`, and the node's arguments with variables for tensors."""
    role: Role
    writes: Callable[[Node], Sequence[Any]] = lambda node: ()
    """Those of a node's arguments that it updates for the caller, such as running statistics."""


RULES: dict[Any, Rule] = {}
"""By a node's target: a function, or the name of a method."""

_NAMESPACES = (torch, torch.nn.functional, torch.Tensor)
_Lower = TypeVar("_Lower", bound=Callable[..., Any])


def rule(role: Role, *operations: Any, **details: Any) -> Callable[[_Lower], _Lower]:
    """An operation is a function, or a name that stands for every function and method so called."""

    def register(lower: _Lower) -> _Lower:
        for operation in operations:
            for target in _called(operation, role) if isinstance(operation, str) else [operation]:
                RULES[target] = Rule(lower, role, **details)
        return lower

    return register


def _called(name: str, role: Role) -> Iterator[Any]:
    """With the forms that work in place, but for those of views, which change a tensor's shape."""
    for form in (name, f"{name}_") if role is Role.FUSIBLE else (name,):
        yield form
        yield from filter(callable, (getattr(space, form, None) for space in _NAMESPACES))


@dataclass
class Site:
    """The node that a rule is lowering."""

    node: Node
    device: torch.device
    effects: list[Value]
    """What must happen even if no result depends on it."""

    @property
    def dtype(self) -> DType:
        """Of the node's result in eager PyTorch, autocast included."""
        return as_dtype(example_of(self.node).dtype)

    @property
    def dtype_as_read(self) -> DType:
        """Under autocast a norm gives float32, which the layers that follow would round at once."""
        readers = list(self.readers())
        if readers and all(role is Role.DENSE for _, role in readers):
            dtypes = {as_dtype(example_of(reader).dtype) for reader, _ in readers}
            if len(dtypes) == 1 and (dtype := dtypes.pop()).is_half:
                return dtype
        return self.dtype

    @property
    def has_fixed_options(self) -> bool:
        """Whether its arguments after the first are the same at every call."""
        return len(self.node.all_input_nodes) == 1

    @property
    def target(self) -> Target:
        stand_in = hooks.host_backend() if self.device.type == "cpu" else None
        return (stand_in or backend.get(self.device.type, self.device.index or 0)).target

    def readers(self) -> Iterator[tuple[Node, Role | None]]:
        """The nodes that read the result's elements, through any views."""
        pending = list(self.node.users)
        while pending:
            user = pending.pop()
            role = known.role if (known := RULES.get(user.target)) else None
            if role is not Role.BOOKKEEPING:
                yield user, role
            elif isinstance(example_of(user), torch.Tensor | tuple | list):
                pending += user.users


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)

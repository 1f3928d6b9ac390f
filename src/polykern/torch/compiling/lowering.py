"""Reading a stretch of dynamo's graph into lazy values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from polykern.core.dtypes import DType
from polykern.torch.compiling.examples import is_arithmetic, operation_of
from polykern.torch.compiling.rules import RULES
from polykern.torch.compiling.rules.table import Site
from polykern.torch.compiling.values import ORIGIN, Order, Origin, Value


class Exit(NamedTuple):
    """A node whose result is used outside its span."""

    node: Node
    dtype: DType | None
    """None unless it is a tensor."""
    order: Order | None
    """Eager PyTorch's memory order, or None if nothing that follows could tell."""
    is_shape: bool = False
    """Whether it is a `torch.Size`, which inside a span is a tuple."""
    is_part: bool = False
    """Whether it is a part of a larger array that is only read, so that it may stay in that."""


class Span(NamedTuple):
    """Consecutive nodes that all have rules."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    exits: Sequence[Exit]
    device: torch.device

    def exiting(self, tensors: Sequence[Any], constants: Sequence[Any]) -> list[Any]:
        """The result of each exit. `constants` has None in the places of the tensors."""
        given = iter(tensors)
        return [
            next(given) if each is None else torch.Size(each) if exit.is_shape else each
            for each, exit in zip(constants, self.exits, strict=True)
        ]


def lower(span: Span, arguments: Sequence[Any]) -> tuple[list[Any], list[Value]]:
    """The result of each exit, and the effects."""
    known = dict(zip(span.inputs, arguments, strict=True))
    effects: list[Value] = []
    for place, node in enumerate(span.nodes):
        ORIGIN.set(Origin(place, operation_of(node)))
        known[node] = lower_node(Site(node, span.device, effects), known)
    ORIGIN.set(None)
    return [known[exit.node] for exit in span.exits], effects


def lower_node(site: Site, known: Mapping[Node, Any]) -> Any:
    node: Any = site.node
    arguments, options = map_arg((node.args, node.kwargs), known.__getitem__)
    if is_arithmetic(node):
        return node.target(*arguments, **options)
    return RULES[node.target].lower(site, *arguments, **options)

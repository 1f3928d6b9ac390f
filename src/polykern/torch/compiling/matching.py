"""Which nodes of a graph the back end takes, and why it leaves the others."""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from polykern.core.dtypes import KERNEL_DTYPES
from polykern.frontends.torch import private
from polykern.torch.compiling import examples
from polykern.torch.compiling.examples import example_of, memory_in, memory_of, tensors_of
from polykern.torch.compiling.lowering import lower_node
from polykern.torch.compiling.rules import RULES
from polykern.torch.compiling.rules.table import Role, Site, UnsupportedError, require
from polykern.torch.compiling.values import Input
from polykern.torch.compiling.variables import Variable

_DTYPES = {getattr(torch, dtype.name) for dtype in KERNEL_DTYPES}
_MOST_AXES = 6


def is_call(node: Node) -> bool:
    return node.op.startswith("call_")


def match(graph: Graph) -> dict[Node, str]:
    """The calls that are left to PyTorch, each with the reason.

    Those that are taken do not work in place, so later uses of what they overwrote are rewired.
    """
    left = {}
    for node in filter(is_call, graph.nodes):
        try:
            _try(node)
        except UnsupportedError as error:
            left[node] = str(error)
    left |= _under_transforms(graph)
    left = _redirect_overwritten(graph) | _readers_of_state(graph) | left
    overwritten: set[Any] = set()
    for node in filter(is_call, reversed(graph.nodes)):
        # A program may save other tensors than PyTorch would, so none may change afterwards.
        if node not in left and overwritten & memory_in([node, *node.all_input_nodes]):
            left[node] = "PyTorch later overwrites one of its tensors"
        if node in left:
            overwritten |= memory_in(examples.written_in_place(node))
    return left


def _readers_of_state(graph: Graph) -> dict[Node, str]:
    """The next call may update a buffer again, before a backward pass recomputes from it."""
    calls = list(filter(is_call, graph.nodes))
    tensors = {node: tensors_of(node) for node in graph.nodes}
    if not any(tensor.requires_grad for node in calls for tensor in tensors[node]):
        return {}
    inputs = (node for node in graph.nodes if not is_call(node))
    buffers = memory_in(n for n in inputs if not any(tensor.requires_grad for tensor in tensors[n]))
    updates = {
        node: memory_in([*writes_of(node), *examples.written_in_place(node)]) for node in calls
    }
    state = buffers & set().union(*updates.values())
    return {
        node: "it reads a buffer that the graph updates"
        for node in calls
        if state & memory_in(node.all_input_nodes) - updates[node]
    }


def _under_transforms(graph: Graph) -> dict[Node, str]:
    """While `torch.func` is at work, autograd refuses our node even on ordinary tensors."""
    left, depth = {}, 0
    for node in filter(is_call, graph.nodes):
        name = examples.operation_of(node)
        depth += name.endswith("_increment_nesting") - name.endswith("_decrement_nesting")
        if depth:
            left[node] = "it is under a transform of torch.func"
    return left


def role_of(node: Node) -> Role:
    return Role.BOOKKEEPING if examples.is_arithmetic(node) else RULES[node.target].role


def writes_of(node: Node) -> list[Node]:
    """The caller's buffers that a node updates, if it is taken."""
    return list(RULES[node.target].writes(node)) if node.target in RULES else []


def is_view(node: Node) -> bool:
    shares = memory_of(node) & memory_in(node.all_input_nodes)
    return bool(shares) and not examples.written_in_place(node)


def _try(node: Node) -> None:
    """Lower the node alone, on the sizes that it was traced with."""
    if examples.is_arithmetic(node):
        return
    require(node.op != "call_module" and node.target in RULES, "no rule knows it")
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    require(tensors and example_of(node) is not None, "no rule knows this form")
    for tensor in tensors:
        require(examples.is_plain(tensor), "it has a tensor that is not plain and dense")
        require(tensor.dtype in _DTYPES, f"it has a tensor of {tensor.dtype}")
        require(tensor.ndim <= _MOST_AXES, f"it has a tensor of over {_MOST_AXES} axes")
        sizes = examples.traced_value((tensor.shape, tensor.stride()))
        require(None not in sizes[0] + sizes[1], "a size depends on the data")
        require(0 not in sizes[0], "it has an empty tensor")
    device = tensors[0].device
    require(all(tensor.device == device for tensor in tensors), "it spans devices")
    require(device.type in ("cpu", "cuda") and not torch.version.hip, f"it is on {device.type}")
    owners = (each.op in ("placeholder", "get_attr") for each in writes_of(node))
    require(all(owners), "it updates a tensor that is not an input")
    known = {each: _stand_in(example_of(each)) for each in node.all_input_nodes}
    try:
        result = lower_node(Site(node, device, []), known)
    except (TypeError, AttributeError, LookupError, ValueError) as error:
        raise UnsupportedError("no rule knows this form") from error
    results = result if isinstance(result, tuple) else [result]
    shapes = [each.shape for each in results if isinstance(each, Variable)]
    due = [examples.traced_value(tensor.shape) for tensor in tensors_of(node)]
    require(shapes == due, "no rule knows this form")


def _stand_in(example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        variable = Variable(Input(examples.traced_layout(example)))
        variable.requires_grad = example.requires_grad
        return variable
    if examples.is_number(example):
        number = examples.traced_value(example)
        require(number is not None or isinstance(example, torch.SymFloat), "a size is unknown")
        return 0.5 if number is None else number
    require(isinstance(example, tuple | list), "no rule knows one of its arguments")
    return tuple(map(_stand_in, example))


def _redirect_overwritten(graph: Graph) -> dict[Node, str]:
    """Make later uses of an overwritten tensor read the node that overwrote it.

    Gives the nodes for which that is not enough, since the change shows in some other way.
    """
    places = {node: place for place, node in enumerate(graph.nodes)}
    sharing: dict[Any, list[Node]] = defaultdict(list)
    visible, records = {}, True
    for node in graph.nodes:
        if node.target is private.set_grad_enabled:
            records = bool(node.args[0])
        written = examples.written_in_place(node)
        if written and node.target in RULES and not writes_of(node):
            result = example_of(node)
            aliases = [each for storage in memory_in(written) for each in sharing[storage]]
            live = [each for each in aliases if any(places[u] > places[node] for u in each.users)]
            if not all(map(is_call, aliases)):
                visible[node] = "it overwrites an input of the graph"
            elif any(example_of(each) is not result for each in live):
                visible[node] = "it overwrites a tensor that is also seen through a view"
            elif not records and getattr(result, "requires_grad", False):
                visible[node] = "it overwrites a tensor behind autograd's back"
            else:
                for alias in live:
                    for user in [u for u in alias.users if places[u] > places[node]]:
                        user.replace_input_with(alias, node)
        for storage in memory_of(node):
            sharing[storage].append(node)
    return visible


def takes_apart(node: Node) -> bool:
    """Whether it picks a tensor from a tuple."""
    return node.target is operator.getitem and any(
        tensors_of(each) and not isinstance(example_of(each), torch.Tensor)
        for each in node.all_input_nodes
    )

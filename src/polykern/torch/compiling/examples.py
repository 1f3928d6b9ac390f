"""What dynamo recorded of a node: a fake tensor with the eager dtype, strides and aliases."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from polykern.core.dtypes import as_dtype
from polykern.core.views import View
from polykern.frontends.torch.private import FakeTensor, is_wrapped, tree_leaves

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def is_frozen(node: Node) -> bool:
    """Whether `freeze` has marked it as a constant."""
    return bool(node.meta.get("is_frozen"))


def is_state(node: Node) -> bool:
    """Whether it is a parameter or a buffer, which dynamo expects to stay where it is."""
    marks = node.meta.get("tensor_dict", {})
    return isinstance(example_of(node), torch.nn.Parameter) or "_dynamo_static_input_type" in marks


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [each for each in tree_leaves(example_of(node)) if isinstance(each, torch.Tensor)]


def memory_of(node: Node) -> set[StorageWeakRef]:
    """The storages that a node's tensors lie in."""
    return {
        StorageWeakRef(tensor.untyped_storage()) for tensor in tensors_of(node) if is_plain(tensor)
    }


def memory_in(nodes: Iterable[Node]) -> set[StorageWeakRef]:
    return {storage for node in nodes for storage in memory_of(node)}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it stands for a tensor with strided memory of its own, rather than for a wrapper."""
    return (
        type(tensor) is FakeTensor
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and not is_wrapped(tensor)
    )


def traced_value(item: Any) -> Any:
    """A symbolic number as it was when the graph was traced, without a guard on it.

    It is None if it came from the data.
    """
    if isinstance(item, torch.Size | tuple):
        return tuple(map(traced_value, item))
    return item.node.hint if isinstance(item, _SYMBOLS) else item


def traced_layout(tensor: torch.Tensor) -> View:
    return View("", as_dtype(tensor.dtype), *traced_value((tensor.shape, tensor.stride())))


def operation_of(node: Node) -> str:
    """A name for `explain`."""
    name = getattr(node.target, "__name__", str(node.target))
    return _IN_PLACE_OPERATORS.get(name, name.strip("_"))


_IN_PLACE_OPERATORS = {
    f"i{name}": name
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
}


def written_in_place(node: Node) -> list[Node]:
    """The tensors that a node overwrites, by PyTorch's conventions for saying so."""
    if node.op not in ("call_function", "call_method"):
        return []
    name = getattr(node.target, "__name__", str(node.target))
    if schema := getattr(node.target, "_schema", None):
        return node.all_input_nodes if schema.is_mutable else []
    if node.kwargs.get("out") is not None:
        return [each for each in tree_leaves(node.kwargs["out"]) if isinstance(each, Node)]
    first = tree_leaves(node.args[:1] or dict(node.kwargs))
    first = [each for each in first if isinstance(each, Node) and tensors_of(each)]
    by_name = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    is_operator = name.strip("_") in (*_IN_PLACE_OPERATORS, "setitem", "setattr")
    return first if by_name or is_operator or _is_told_in_place(node) else []


def _is_told_in_place(node: Node) -> bool:
    if not inspect.isfunction(node.target) or node.target.__module__ != "torch.nn.functional":
        return False
    bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
    return bool(bound.arguments.get("inplace"))


def is_arithmetic(node: Node) -> bool:
    """Whether it computes a number or a size from others, with no tensor in sight."""
    module = getattr(node.target, "__module__", None)
    is_pure = module in ("_operator", "math") or node.target in _SYMBOLIC_FUNCTIONS
    involved = (example_of(each) for each in (node, *node.all_input_nodes))
    return node.op == "call_function" and is_pure and all(map(is_number, involved))


_SYMBOLIC_FUNCTIONS = (torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not)


def is_number(example: Any) -> bool:
    """Or a tuple of them, such as a shape."""
    if isinstance(example, tuple):
        return all(map(is_number, example))
    return isinstance(example, (int, float, *_SYMBOLS))


def reads_a_number(node: Node) -> bool:
    """Dynamo passes a float that may change as a tensor on the CPU, and reads it with `item`."""
    if node.target != "item":
        return False
    (source,) = node.all_input_nodes
    return source.op == "placeholder" and len(source.users) == 1 and example_of(source).is_cpu

"""What rules a replay out. Most of these would be captured without complaint, and be wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from polykern.frontends.torch import private
from polykern.runtime import hooks

_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)
_CALLS = ("call_function", "call_method")
_STATISTICS = ("running_mean", "running_var")


def is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS)


def is_number_on_host(value: object, device: torch.device) -> bool:
    """Dynamo passes a float that may change as such a tensor."""
    is_elsewhere = isinstance(value, torch.Tensor) and value.is_cpu and device.type != "cpu"
    return is_elsewhere and value.ndim == 0 and not value.requires_grad  # type: ignore[attr-defined]


def in_inputs(inputs: Sequence[Any], device: torch.device) -> str | None:
    for value in inputs:
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            if value.device != device and not is_number_on_host(value, device):
                return f"its inputs are on {value.device} and on {device}"
            if value.layout != torch.strided or value.is_nested or value.is_quantized:
                return "an input is not a dense tensor"
            if value.is_conj() or value.is_neg():
                return "an input is a lazy conjugate"
        elif not is_constant(value):
            return f"an input is a {type(value).__name__}"
    return None


def in_graph(graph: GraphModule, device: torch.device) -> str | None:
    for node in _calls(graph):
        name = _full_name(node)
        if "c10d" in name or "torch.distributed" in name:
            return f"{node.name} communicates with other processes"
        if "activation_checkpoint" in name or "utils.checkpoint" in name:
            return f"{node.name} is a checkpoint, which saves and restores the random state"
        tags = [tag.name for tag in getattr(node.target, "tags", ())]
        if "stream" in name.lower() or "cudagraph_unsafe" in tags:
            return f"{node.name} cannot be captured"
        value = node.meta.get("example_value")
        for result in value if isinstance(value, (tuple, list)) else [value]:
            if isinstance(result, torch.Tensor) and result.device != device:
                return f"{node.name} runs on {result.device}"
    return None


def in_this_call() -> bool:
    """Whether something must see each operation, or each saved tensor as checkpointing does."""
    return bool(
        hooks.active
        or private.dispatch_modes()
        or private.in_transform()
        or private.dual_level() >= 0
        or torch.is_anomaly_enabled()
        or (torch.is_grad_enabled() and private.saved_tensor_hooks(False))
    )


def running_statistics(graph: GraphModule) -> set[int]:
    """The places of the inputs that a norm may update, which bumps no version."""
    inputs = graph.graph.find_nodes(op="placeholder")
    return {
        place
        for place, node in enumerate(inputs)
        for user in node.users
        if any(norm in _full_name(user) for norm in ("batch_norm", "instance_norm"))
        and (node in user.args[1:5] or node in map(user.kwargs.get, _STATISTICS))
    }


def _calls(graph: GraphModule) -> Iterator[Node]:
    for module in graph.modules():
        if isinstance(module, GraphModule):
            yield from (node for node in module.graph.nodes if node.op in _CALLS)


def _full_name(node: Node) -> str:
    target = node.target
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"

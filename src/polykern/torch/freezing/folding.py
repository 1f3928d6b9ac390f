"""Rewriting dynamo's graph for weights that will never change."""

from __future__ import annotations

import inspect
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from polykern.frontends.torch import private
from polykern.torch.compiling.examples import example_of, memory_of, tensors_of, written_in_place
from polykern.torch.compiling.matching import is_call, is_view, writes_of

_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d
_TRANSPOSED = torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d
_LAYER_ARGUMENTS = "input", "weight", "bias", "stride", "padding", "output_padding", "groups"
_MOST_GROWTH = 4
"""A constant is computed at each call if it would be this many times as large as its sources."""
_SMALL_BYTES = 1 << 20


def folded(
    module: GraphModule, weights: dict[int, torch.Tensor], cache: dict[Hashable, Any]
) -> tuple[GraphModule, list[torch.Tensor | int]]:
    """The graph, and for each of its inputs a constant or a place among the original's inputs.

    `weights` has the constant inputs by place. `cache` shares results among a model's graphs.
    """
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    folder = _Folder(graph, weights, cache)
    folder.compute_constants()
    folder.fold_norms()
    folder.own_outputs()
    sources = folder.sources()
    return GraphModule(module, graph), sources


def written_memory(graph: Graph) -> set[Any]:
    return {
        storage
        for node in filter(is_call, graph.nodes)
        for target in (*written_in_place(node), *writes_of(node))
        for storage in memory_of(target)
    }


class _Folder:
    def __init__(
        self, graph: Graph, weights: dict[int, torch.Tensor], cache: dict[Hashable, Any]
    ) -> None:
        self._graph, self._cache = graph, cache
        inputs = graph.find_nodes(op="placeholder")
        self._places = {node: place for place, node in enumerate(inputs)}
        self._values: dict[Node, Any] = {inputs[place]: it for place, it in weights.items()}
        self._fakes = private.detect_fake_mode([example_of(node) for node in inputs])
        self._written = written_memory(graph)
        if changed := [node for node in self._values if memory_of(node) & self._written]:
            raise ValueError(
                f"freeze: the model updates {changed[0].name} as it runs, so it has no snapshot"
            )

    def compute_constants(self) -> None:
        for node in list(filter(is_call, self._graph.nodes)):
            if node.target is private.log_api_usage:
                self._graph.erase_node(node)
            elif node.op == "call_module" or not set(node.all_input_nodes) <= self._values.keys():
                continue
            elif not tensors_of(node):
                if node.target in (private.enter_autocast, private.exit_autocast):
                    self._values[node] = self._evaluated(node)
            elif not memory_of(node) & self._written:
                self._compute(node)
        for node in reversed([it for it in self._values if is_call(it) and tensors_of(it)]):
            if node.users and isinstance(self._values[node], torch.Tensor):
                node.replace_all_uses_with(self._constant(self._values[node], example_of(node)))
            if not node.users:
                self._graph.erase_node(node)

    def _compute(self, node: Node) -> None:
        devices = {it.device for it in tensors_of(node) if it.is_cuda}
        with torch.random.fork_rng(devices):
            before = _random_states(devices)
            value = self._evaluated(node)
            is_random = not all(map(torch.equal, before, _random_states(devices)))
        given, made = (
            sum(it.nbytes for it in private.tree_leaves(tree) if isinstance(it, torch.Tensor))
            for tree in ([self._values[each] for each in node.all_input_nodes], value)
        )
        if not is_random and (is_view(node) or made <= max(_SMALL_BYTES, _MOST_GROWTH * given)):
            self._values[node] = value

    def _evaluated(self, node: Node) -> Any:
        arguments, options = map_arg((node.args, node.kwargs), self._values.__getitem__)
        if isinstance(node.target, str):
            return getattr(arguments[0], node.target)(*arguments[1:], **options)
        return node.target(*arguments, **options)

    def fold_norms(self) -> None:
        for node in self._graph.find_nodes(op="call_function", target=F.batch_norm):
            bound = inspect.signature(F.batch_norm).bind(*node.args, **node.kwargs)
            bound.apply_defaults()
            norm, layer = bound.arguments, bound.arguments["input"]
            is_linear = layer.target is F.linear and example_of(layer).ndim == 2
            is_layer = is_linear or layer.target in (*_CONVOLUTIONS, *_TRANSPOSED)
            if norm["training"] or not is_layer or len(layer.users) > 1:
                continue
            given = dict(zip(_LAYER_ARGUMENTS, layer.args, strict=False)) | dict(layer.kwargs)
            groups = given.get("groups", 1) if layer.target in _TRANSPOSED else None
            named = (
                norm[name] for name in ("running_mean", "running_var", "weight", "bias", "eps")
            )
            parts = [given["weight"], given.get("bias"), *named, groups]
            is_batched = example_of(layer).ndim == example_of(given["weight"]).ndim
            if not is_batched or any(
                isinstance(it, Node) and it not in self._values for it in parts
            ):
                continue
            known: list[Any] = [self._values[it] if isinstance(it, Node) else it for it in parts]
            key = tuple(id(it) if isinstance(it, torch.Tensor) else repr(it) for it in known)
            if key not in self._cache:
                self._cache[key] = _with_norm(*known), known  # which keeps the ids in use
            if (weights := self._cache[key][0]) is not None:
                layer.args = given["input"], *map(self._constant, weights), *layer.args[3:]
                layer.kwargs = {
                    k: v for k, v in layer.kwargs.items() if k not in _LAYER_ARGUMENTS[:3]
                }
                # Later nodes that work in place are known by the norm's example.
                layer.meta["example_value"] = example_of(node)
                node.replace_all_uses_with(layer)
                self._graph.erase_node(node)

    def own_outputs(self) -> None:
        """An output that is a constant, or a view of one, becomes a copy."""
        constant = {it for node in self._values for it in memory_of(node)}
        (output,) = self._graph.find_nodes(op="output")
        for node in output.all_input_nodes:
            if memory_of(node) & constant:
                with self._graph.inserting_before(output):
                    copy = self._graph.call_function(_copied, (node,))
                copy.meta["example_value"] = example_of(node)
                output.replace_input_with(node, copy)

    def sources(self) -> list[torch.Tensor | int]:
        for node in self._graph.find_nodes(op="placeholder"):
            if not node.users:
                self._graph.erase_node(node)
            node.meta["is_frozen"] = node in self._values
        inputs = (node for node in self._graph.nodes if node.op == "placeholder")
        return [
            self._values[node] if node in self._values else self._places[node] for node in inputs
        ]

    def _constant(self, tensor: torch.Tensor, example: Any = None) -> Node:
        with self._graph.inserting_before(None):
            node = self._graph.placeholder(f"constant_{len(self._values)}")
        if example is None:
            example = self._fakes.from_tensor(tensor, static_shapes=True)
        node.meta["example_value"] = example
        self._values[node] = tensor
        return node


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


def _random_states(devices: set[torch.device]) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]


def _with_norm(
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    gamma: torch.Tensor | None,
    beta: torch.Tensor | None,
    eps: float,
    transposed_groups: int | None,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The weight and bias of a layer with its batch norm, unless 16 bits might not hold them."""
    scale = (variance.double() + eps).rsqrt() * (1 if gamma is None else gamma.double())
    shift = ((0 if bias is None else bias.double()) - mean.double()) * scale
    shift += 0 if beta is None else beta.double()
    taps = [1] * (weight.ndim - 2)
    if transposed_groups is None:
        scaled = weight * scale.view(-1, 1, *taps)
    else:  # its output channels are along the second axis of each group
        groups = weight.unflatten(0, (transposed_groups, -1))
        scaled = (groups * scale.view(transposed_groups, 1, -1, *taps)).flatten(0, 1)
    largest = torch.maximum(scaled.abs().max(), shift.abs().max())
    if not largest <= torch.finfo(torch.float16).max:
        return None
    return torch.empty_like(weight).copy_(scaled), shift.to(weight.dtype)

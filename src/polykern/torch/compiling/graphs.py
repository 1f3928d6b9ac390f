"""Rewriting dynamo's graph, with one call in place of each span."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from polykern.frontends.torch import private
from polykern.runtime import hooks
from polykern.runtime.explanation import Left
from polykern.torch.compiling.attending import for_any_length
from polykern.torch.compiling.examples import operation_of, tensors_of
from polykern.torch.compiling.lowering import Span
from polykern.torch.compiling.matching import is_view
from polykern.torch.compiling.partition import partition
from polykern.torch.compiling.runs import Run


def compile_graph(module: GraphModule, runner: Callable[[Span], Any] = Run) -> GraphModule:
    """A new module. The original stays as it is, since DDP goes on to run it on fake tensors."""
    source = _copied(module)
    pieces, left = partition(source)
    region = functools.partial(compile_graph, runner=runner)
    return _assembled(module, pieces, left, runner, region)


def _copied(module: GraphModule) -> Graph:
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.find_nodes(op="call_function", target=private.log_api_usage):
        graph.erase_node(node)
    return graph


def _assembled(
    module: GraphModule,
    pieces: Sequence[Span | Node],
    left: dict[Node, str],
    runner: Callable[[Span], Any],
    compile_region: Callable[[GraphModule], GraphModule],
) -> GraphModule:
    graph, made = Graph(), dict[Node, Node]()
    attributes: dict[str, Any] = {}
    for piece in pieces:
        if not isinstance(piece, Node):
            attributes[name := f"polykern_span_{len(attributes)}"] = runner(piece)
            call = graph.call_module(name, tuple(made[each] for each in piece.inputs))
            for at, exit in enumerate(piece.exits):
                made[exit.node] = graph.call_function(operator.getitem, (call, at))
            continue
        if piece.op == "output":
            worked = (node for node in piece.graph.nodes if node in left and _is_work(node))
            reported = [Left(operation_of(node), left[node]) for node in worked]
            attributes["polykern_report"] = Report(reported)
            graph.call_module("polykern_report")
        elif piece.op in ("get_attr", "call_module"):
            found = operator.attrgetter(name := str(piece.target))(module)
            is_region = piece.op == "get_attr" and isinstance(found, GraphModule)
            is_region = is_region and all(map(_is_checkpoint, piece.users))
            attributes[name] = compile_region(found) if is_region else found
        made[piece] = copy = graph.node_copy(piece, made.__getitem__)
        if _is_checkpoint(piece):
            copy.target, copy.kwargs = _checkpointed, {}
        copy.target = for_any_length(piece) or copy.target
    return GraphModule(attributes, graph)


def _is_work(node: Node) -> bool:
    return bool(tensors_of(node)) and not is_view(node) and not _is_checkpoint(node)


def _is_checkpoint(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def _checkpointed(region: GraphModule, *arguments: Any) -> Any:
    """Dynamo's own node would draw other random masks when it recomputes."""
    # A checkpoint refuses arguments that change, as a batch norm's counter does.
    held = {at: it for at, it in enumerate(arguments) if torch.is_tensor(it) and not it.ndim}

    def recomputed(*saved: Any) -> Any:
        return region.forward(*[held.get(at, it) for at, it in enumerate(saved)])

    saved = [None if at in held else it for at, it in enumerate(arguments)]
    return checkpoint(recomputed, *saved, use_reentrant=False)


class Report:
    def __init__(self, left: list[Left]) -> None:
        self._left = left

    def __call__(self) -> None:
        if hooks.active:
            for each in self._left:
                hooks.announce_work(each)

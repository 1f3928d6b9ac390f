"""The PyTorch operators that stand for all of ours in a graph.

They are functional: an argument that a call writes is copied first, and returned. Their names and
schemas are part of the stored format.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from polykern.frontends.torch import FRONTEND, private, tracing
from polykern.frontends.torch.eager.shortcuts import recall
from polykern.frontends.torch.graphs import caching, stored, transforms
from polykern.frontends.torch.graphs.requests import Request, as_list, run_on_data
from polykern.frontends.torch.private import any_autocast, dispatch_modes, is_profiling
from polykern.runtime.procedures import Procedure

_SCHEMA = "(str name, Tensor[] tensors, SymInt[] sizes, str call, int version) -> Tensor[]"

_library = torch.library.Library("polykern", "DEF")


def _on_data(
    name: str, tensors: list[torch.Tensor], sizes: list[int], call: str, version: int
) -> list[torch.Tensor]:
    found = stored.read_cached(name, tuple(sizes), call, version)
    op, arguments = found.op, found.arguments(tensors)
    # Quicker to look up than the options. Under autocast, a guard refuses what is kept here.
    key = call, found.options.get("activation"), tensors[0].shape, *sizes
    results = recall(op.shortcuts, key, arguments)
    if results is None:
        results = run_on_data(op, arguments, found.options, found.written)
        if not (found.written or isinstance(op, Procedure) or any_autocast()):
            FRONTEND.remember(op.shortcuts, key, op, arguments, found.options)
    return as_list(results)


def _direct(own: Any) -> Callable[..., list[torch.Tensor]]:
    """What inductor's code calls. Profilers and modes see only what the dispatcher does."""

    def direct(name: str, tensors: Any, sizes: Any, call: str, version: int) -> list[torch.Tensor]:
        run = own if is_profiling() or dispatch_modes() else _on_data
        return run(name, tensors, sizes, call, version)

    private.copy_schema(own, direct)  # a C++ wrapper may be made from the same graph
    return direct


def _request(
    name: str, tensors: list[torch.Tensor], sizes: Sequence[Any], call: str, version: int
) -> tuple[Request, tuple[Any, ...]]:
    found = stored.read(name, sizes, call, version)
    arguments = found.arguments(tensors)
    options = FRONTEND.with_autocast(found.op, arguments, found.options)
    return Request(found.op, arguments, options), arguments


def _on_shapes(*node: Any) -> list[torch.Tensor]:
    request, arguments = _request(*node)
    return request.empty_results(arguments)


def _above_autograd(own: Any, *node: Any) -> list[torch.Tensor]:
    """Reached by programs that were recorded before autograd, and by compiled code."""
    name, tensors, sizes, call, version = node
    if torch.compiler.is_compiling():
        caching.exempt_current_graph()
    if stored.is_portable(call) and tracing.has_hidden_tangent(tensors):
        duals: list[torch.Tensor] = tracing.at_dual_level(0, lambda: _transformed(*node))
        return duals
    if not dispatch_modes() and not tracing.is_traced(*tensors):
        return _on_data(*node)  # an eager call records its own gradient
    if not any(map(private.is_old_batched, tensors)) and not transforms.is_differentiated(tensors):
        found = stored.read(name, sizes, call, version)
        if FRONTEND.with_autocast(found.op, tensors, found.options) is found.options:
            with private.below_autograd():
                results: list[torch.Tensor] = own(*node)
                return results
    return _transformed(*node)


def _transformed(*node: Any) -> list[torch.Tensor]:
    return transforms.apply(*_request(*node))


def _define(name: str, *tags: torch.Tag) -> Any:
    _library.define(name + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag, *tags))
    own = getattr(torch.ops.polykern, name).default
    _library.impl(name, _on_data, "CompositeExplicitAutograd")
    _library.impl(name, functools.partial(_above_autograd, own), "Autograd")
    _library.impl(name, _transformed, "FuncTorchDynamicLayerFrontMode")
    _library.impl(name, _transformed, "Batched")
    torch.library.register_fake(own, _on_shapes, lib=_library)
    own.direct = _direct(own)  # code in inductor's cache uses this name
    return own


NODES = (
    _define("call", torch.Tag.needs_exact_strides),
    # The host reads from the device, or feeds it.
    _define("call_and_wait", torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe),
    # Inductor may put a whole network in channels-last order, and then asks for results' strides.
    _define("call_in_any_layout", torch.Tag.flexible_layout),
)

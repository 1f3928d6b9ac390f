"""Keeping sizes that never repeat from being planned, which would cost more than many calls."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import GraphModule

from polykern.frontends.torch import private
from polykern.torch.compiling.examples import example_of, reads_a_number
from polykern.torch.compiling.graphs import uncompiled
from polykern.torch.compiling.runs import MOST_PROGRAMS

_SIZES_ON_TRUST = 8
_CALLS_FOR_A_PLAN = 16
_MOST_COUNTED = 1 << 16


def for_sizes_that_recur(fused: Callable[..., Any], graph: GraphModule) -> Callable[..., Any]:
    """`fused`, but for a graph of changing sizes or floats, PyTorch until those have recurred."""
    inputs = list(enumerate(graph.graph.find_nodes(op="placeholder")))
    sizes = [at for at, node in inputs if isinstance(example_of(node), torch.SymInt)]
    floats = [at for at, node in inputs if any(map(reads_a_number, node.users))]
    if not sizes and not floats:
        return fused
    planned: set[Hashable] = set()
    calls: Counter[Hashable] = Counter()
    stock = functools.cache(lambda: uncompiled(graph, "its sizes have not come often enough yet"))

    def run(*arguments: Any) -> Any:
        key = *[arguments[at] for at in sizes], *[arguments[at].item() for at in floats]
        # A checkpoint must recompute in the way that it first computed.
        if key in planned or private.saved_tensor_hooks(False):
            return fused(*arguments)
        if len(calls) >= _MOST_COUNTED:
            calls.clear()
        calls[key] += 1
        has_recurred = calls[key] >= _CALLS_FOR_A_PLAN and len(planned) < MOST_PROGRAMS
        if not has_recurred and len(planned) >= _SIZES_ON_TRUST:
            return stock().forward(*arguments)
        planned.add(key)
        return fused(*arguments)

    return run

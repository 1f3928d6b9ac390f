"""The back end of `torch.compile(model, backend="polykern")`.

graph -> matching -> partition -> spans, each a `Run`
span and sizes -> lowering -> variables -> fusion -> listings -> launching
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from polykern.torch.compiling.graphs import compile_graph
from polykern.torch.compiling.replay import replayed
from polykern.torch.compiling.runs import Run

_MODES = (None, "default", "reduce-overhead")
_REPLAYED_SIZES_ON_TRUST = 8
"""Whoever asks for replay has sizes that recur, and a span does not see the calls that show it."""


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """What dynamo calls with each graph that it traces."""
    if mode not in _MODES:
        raise ValueError(f'polykern has the modes "default" and "reduce-overhead", got {mode!r}')
    if options:
        raise ValueError(f"polykern takes no options, got {', '.join(options)}")
    if mode != "reduce-overhead":
        return compile_graph(graph).forward
    runner = functools.partial(Run, on_trust=_REPLAYED_SIZES_ON_TRUST)
    return replayed(compile_graph(graph, runner).forward, graph)

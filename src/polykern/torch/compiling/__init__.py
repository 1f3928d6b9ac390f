"""The back end of `torch.compile(model, backend="polykern")`.

graph -> matching -> partition -> spans, each a `Run`
span and sizes -> lowering -> variables -> fusion -> listings -> launching
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from polykern.torch.compiling.graphs import compile_graph
from polykern.torch.compiling.replay import replayed

_MODES = (None, "default", "reduce-overhead")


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
    run = compile_graph(graph).forward
    return replayed(run, graph) if mode == "reduce-overhead" else run

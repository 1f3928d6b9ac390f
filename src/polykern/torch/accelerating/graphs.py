"""What an accelerated module asks of dynamo while torch.compile reads it."""

from __future__ import annotations

from collections.abc import Callable

import torch

from polykern.frontends.torch.private import InstructionTranslator

_Question = Callable[[], bool]
_run_while_reading: Callable[[_Question], _Question] = torch.compiler.assume_constant_result


@_run_while_reading
def is_in_subgraph() -> bool:
    """Whether dynamo is inside a checkpoint or the like, where it refuses to enter a mode."""
    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


@_run_while_reading
def is_for_polykern() -> bool:
    """Whether the graph is for polykern's own back end, which fuses PyTorch's convolutions."""
    wrapper = InstructionTranslator.current_tx().output.compiler_fn
    backend = getattr(wrapper, "compiler_fn", None) or getattr(wrapper, "__wrapped__", wrapper)
    return str(getattr(backend, "__module__", "")).startswith("polykern.")

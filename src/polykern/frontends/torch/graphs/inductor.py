"""Inductor's generated code calls our nodes without PyTorch's dispatcher.

It holds only plain tensors, and the trip through C++ and back to Python would double a call's cost.
"""

from __future__ import annotations

from typing import Any

from polykern.frontends.torch import private
from polykern.frontends.torch.graphs.library import NODES


def _write_call(node: Any, _: Any) -> None:
    node.python_kernel_name += ".direct"
    private.inductor_state.graph.wrapper_code.generate_fallback_kernel(node)


def register() -> None:
    if (hook := private.inductor_call_writers) is not None:
        for node in NODES:
            codegen = hook.CustomCodegen(python=_write_call)
            hook.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{node}"] = codegen

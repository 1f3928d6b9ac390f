"""Inductor's generated code calls our nodes without PyTorch's dispatcher.

It holds only plain tensors, and the trip through C++ and back to Python would double a call's cost.
"""

from __future__ import annotations

import contextlib
from typing import Any

from polykern.frontends.torch.library import NODES


def _write_call(node: Any, _: Any) -> None:
    from torch._inductor.virtualized import V

    node.python_kernel_name += ".direct"
    V.graph.wrapper_code.generate_fallback_kernel(node)


def register() -> None:
    with contextlib.suppress(ImportError):  # the hook is private, and only speed depends on it
        from torch._inductor.codegen import custom_extern_kernel_codegen as hook

        for node in NODES:
            codegen = hook.CustomCodegen(python=_write_call)
            hook.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{node}"] = codegen

"""Keeping PyTorch's fused attention away from cuDNN where its lengths keep changing.

cuDNN builds a kernel for each new length, which takes a tenth of a second. PyTorch's own take none.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.backends import cuda
from torch.fx import Node

from polykern.torch.compiling.examples import example_of, operation_of

_LENGTH_AXES = {"scaled_dot_product_attention": -2, "multi_head_attention_forward": 0}
_MOST_PRODUCTS = 1 << 34
"""Below this, cuDNN's faster kernel would need a thousand calls of one length to repay its plan."""


def for_any_length(node: Node) -> Callable[..., Any] | None:
    """What to call in place of the node's function, if that is attention of symbolic lengths."""
    axis = _LENGTH_AXES.get(operation_of(node)) if node.op == "call_function" else None
    if axis is None or node.kwargs.get("enable_gqa"):  # which with a mask only cuDNN fuses
        return None
    query, key = map(example_of, _query_and_key(*node.args, **node.kwargs))
    if not query.is_cuda or query.is_nested:
        return None
    if all(type(each.shape[axis]) is int for each in (query, key)):
        return None
    function: Any = node.target

    def attend(*arguments: Any, **named: Any) -> Any:
        query, key = _query_and_key(*arguments, **named)
        if query.numel() * key.shape[axis] > _MOST_PRODUCTS or not _may_choose():
            return function(*arguments, **named)
        cuda.enable_cudnn_sdp(False)
        try:
            return function(*arguments, **named)
        finally:
            cuda.enable_cudnn_sdp(True)

    return attend


def _query_and_key(query: Any, key: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    return query, key


def _may_choose() -> bool:
    """Whether the user has left all of the back ends on."""
    fused = cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled()
    return bool(fused and cuda.cudnn_sdp_enabled() and cuda.math_sdp_enabled())

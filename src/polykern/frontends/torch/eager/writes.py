"""PyTorch's rules for a tensor that is written in place. All are checked before the launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from polykern.frontends.torch.private import dispatch_modes, is_view
from polykern.runtime.frontend import Prepared
from polykern.runtime.operators import Operator


def check(op: Operator, prepared: Prepared, given: Sequence[Any], used: Sequence[Any]) -> None:
    """`used` are the arguments as they would be launched."""
    for position in prepared.written:
        tensor, name = given[position], op.argument_name(position)
        if used[position] is not tensor:
            raise ValueError(
                f"{op.name}: {name} is lazily negated or conjugated, so cannot be written"
            )
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                f"{op.name}: {name} is an inference tensor, and an inplace update to one outside "
                "InferenceMode is not allowed; clone it first"
            )
        require_overwritable(op, name, tensor, has_gradient=position in prepared.dirty)


def require_overwritable(op: Operator, name: str, tensor: Any, *, has_gradient: bool) -> None:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return
    if not has_gradient:
        raise RuntimeError(f"{op.name}: {name} is written with no gradient, but it requires grad")
    if tensor.is_leaf:
        raise RuntimeError(
            f"{op.name}: {name} is a leaf Variable that requires grad, so cannot be used in an "
            "in-place operation; call under torch.no_grad(), or clone it first"
        )


def must_be_seen(prepared: Prepared, arguments: Sequence[Any], *, is_recorded: bool) -> bool:
    """Whether the results must reach the arguments through `copy_`, and not straight from a kernel.

    A dispatch mode may have to act before a write, as `allow_mutation_on_saved_tensors` does. And
    autograd has rules for views that it applies to a custom function late, or not at all.
    """
    return bool(dispatch_modes()) or (
        is_recorded and any(is_view(arguments[position]) for position in prepared.dirty)
    )

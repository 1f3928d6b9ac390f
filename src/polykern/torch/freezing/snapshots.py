"""What code that takes a frozen model for any other module may ask of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NoReturn, Self

import torch
from torch import nn


class Snapshot(nn.Module):
    """A module that stays in eval mode, on the device and in the dtype of `like`."""

    def __init__(self, like: torch.Tensor) -> None:
        super().__init__()
        self.training = False
        with torch.inference_mode(False):
            self._like = torch.empty(0, dtype=like.dtype, device=like.device)

    def train(self, mode: bool = True) -> Self:
        """It has no effect, so that a model in training may have a frozen part."""
        return self

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """One with no elements, since `next(model.parameters())` is how code finds the device."""
        yield nn.Parameter(self._like, requires_grad=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        old, new = self._like, fn(self._like)
        if (old.dtype, old.device) != (new.dtype, new.device):
            raise ValueError(
                f"the model was frozen as {old.dtype} on {old.device}, and cannot become "
                f"{new.dtype} on {new.device}; convert the model itself, and freeze it again"
            )
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a frozen model cannot be pickled; save the model itself, and freeze it again"
        )

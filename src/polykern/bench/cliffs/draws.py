"""What a random call is made of."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

_T = TypeVar("_T")
Function = Callable[..., Any]


class RandomCall(NamedTuple):
    label: str
    arguments: Callable[[int], Sequence[Any]]
    """Tensors and numbers. Each step from 0 up makes one size a little larger."""
    ours: Function
    peers: dict[str, Function]
    """For each library that has one, the call that a user would otherwise write."""
    is_right: Callable[[torch.Tensor, torch.Tensor], bool] | None = None
    """Judges our result by the peer's, if they need not be close."""


class Draw(random.Random):
    def __init__(self, seed: int, device: str, most_elements: int) -> None:
        super().__init__(seed)
        self.device = device
        self.elements = self.size(256, most_elements)
        """About how many the call's largest array is to have."""
        self.dtype = self.one(torch.float32, torch.bfloat16 if device == "cuda" else torch.float32)
        self._generator = torch.Generator(device).manual_seed(seed)

    def one(self, *choices: _T) -> _T:
        return self.choice(choices)

    def size(self, least: int, most: int) -> int:
        """As likely in each octave."""
        return round(math.exp(self.uniform(math.log(least), math.log(max(least, most)))))

    def shape(self, *least: int) -> list[int]:
        """Of about `elements` in all, shared out at random."""
        spare = max(self.elements / math.prod(least), 1)
        shares = [self.expovariate(1) for _ in least]
        return [round(n * spare ** (s / sum(shares))) for n, s in zip(least, shares, strict=True)]

    def floats(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = torch.rand(shape, generator=self._generator, device=self.device)
        return values.to(dtype or self.dtype)

    def integers(self, stop: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.randint(stop, shape, generator=self._generator, device=self.device).to(dtype)

    def images(self, *shape: int, last: bool) -> torch.Tensor:
        """(batch, channels, *size), with the channels adjacent in memory if `last`."""
        if not last:
            return self.floats(*shape)
        return self.floats(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def named(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))

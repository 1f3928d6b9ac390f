"""One block of memory for a call's intermediates, which share it as their lifetimes allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from polykern.core.integers import ceil_div

_ALIGNMENT = 128


@dataclass(eq=False)
class Tenant:
    """An intermediate, and the first and the last action that touch it."""

    nbytes: int
    first: int = -1
    last: int = -1
    offset: int = 0

    def touch(self, action: int) -> None:
        self.first, self.last = action if self.first < 0 else self.first, action


def settle(tenants: Sequence[Tenant]) -> int:
    """Give each its offset, the largest first and as low as it fits. Gives the arena's size."""
    placed: list[Tenant] = []
    for tenant in sorted(tenants, key=lambda each: -each.nbytes):
        tenant.offset = 0
        alive = [it for it in placed if it.first <= tenant.last and tenant.first <= it.last]
        for neighbour in sorted(alive, key=lambda each: each.offset):
            if tenant.offset + tenant.nbytes <= neighbour.offset:
                break
            tenant.offset = max(tenant.offset, _end(neighbour))
        placed.append(tenant)
    return max(map(_end, placed), default=0)


def _end(tenant: Tenant) -> int:
    return tenant.offset + ceil_div(tenant.nbytes, _ALIGNMENT) * _ALIGNMENT


class Arena:
    """Serves one call at a time, and grows to the most that any has needed."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.nbytes, self.address = device, 0, 0
        self._views: dict[torch.dtype, torch.Tensor] = {}

    def reserve(self, nbytes: int) -> None:
        """What it held is lost if it grows."""
        if nbytes > self.nbytes:
            self.nbytes, self._views = 0, {}
            memory = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
            self.nbytes, self.address, self._views = (
                nbytes,
                memory.data_ptr(),
                {torch.uint8: memory},
            )

    def seen_as(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._views:
            self._views[dtype] = self._views[torch.uint8].view(dtype)
        return self._views[dtype]

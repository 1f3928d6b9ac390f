"""One block of memory for a call's intermediates, which share it as their lifetimes allow."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from polykern.core.dtypes import u8
from polykern.core.integers import greater, round_up, typical
from polykern.torch.compiling.pools import Home
from polykern.torch.compiling.values import Blank, TorchCall, Value, dense
from polykern.torch.freezing.chunks import Loop

_ALIGNMENT = 128


@dataclass(eq=False)
class Tenant:
    """An intermediate, and the first and the last line that need it."""

    nbytes: int
    first: int
    last: int
    offset: int = 0

    def meets(self, other: Tenant) -> bool:
        return self.first <= other.last and other.first <= self.last


class Housing(NamedTuple):
    pools: list[Blank]
    """The arena as each dtype, from bytes on."""
    homes: dict[Value, Home]
    strand_bytes: list[int]
    """For each loop, from one strand's intermediates to the next strand's."""
    nbytes: int


def housed(loops: Sequence[Loop], leaving: Collection[Value]) -> Housing:
    tenants: dict[Value, Tenant] = {}
    strand_bytes, start = [], 0
    stranded: dict[Tenant, list[Tenant]] = {}
    for loop in loops:
        end, own = start + len(loop.lines), []
        for at, line in enumerate(loop.lines, start):
            made = () if isinstance(line.callee, TorchCall) else filter(None, line.results)
            for value in (*made, *(each for each in line.reads if isinstance(each, Blank))):
                if value not in tenants and value not in leaving:
                    share = 1 if value in loop.whole else loop.turns
                    tenants[value] = Tenant(value.layout.nbytes // share, at, at)
                    own += [tenants[value]] * (share > 1 and loop.strands > 1)
            for value in tenants.keys() & line.reads:
                tenants[value].last = at
        for value in tenants.keys() & loop.whole:  # every turn needs them
            tenants[value].first, tenants[value].last = min(tenants[value].first, start), end - 1
        strand_bytes.append(settle(own) if own else 0)
        if own:
            stranded[Tenant(loop.strands * strand_bytes[-1], start, end - 1)] = own
        start = end
    inner = {each for own in stranded.values() for each in own}
    nbytes = settle([*(each for each in tenants.values() if each not in inner), *stranded])
    for block, own in stranded.items():
        for tenant in own:
            tenant.offset += block.offset
    pools = {dtype: Blank(dense(dtype, ())) for dtype in (u8, *(each.dtype for each in tenants))}
    homes = {value: Home(pools[value.dtype], it.offset) for value, it in tenants.items()}
    return Housing([*pools.values()], homes, strand_bytes, nbytes)


def settle(tenants: Sequence[Tenant]) -> int:
    """Give each its offset, and give the arena's size.

    Their typical sizes decide which lies above which, so that the same order serves any size.
    """
    models = {it: Tenant(_rounded(typical(it.nbytes)), it.first, it.last) for it in tenants}
    _fit(list(models.values()))
    ends: dict[Tenant, int] = {}
    for tenant in sorted(tenants, key=lambda each: models[each].offset):
        below = (end for other, end in ends.items() if other.meets(tenant))
        tenant.offset = functools.reduce(greater, below, 0)
        ends[tenant] = tenant.offset + _rounded(tenant.nbytes)
    return functools.reduce(greater, ends.values(), _ALIGNMENT)


def _fit(tenants: Sequence[Tenant]) -> None:
    """The largest first, and each as low as it fits."""
    placed: list[Tenant] = []
    for tenant in sorted(tenants, key=lambda each: -each.nbytes):
        for neighbour in sorted(filter(tenant.meets, placed), key=lambda each: each.offset):
            if tenant.offset + tenant.nbytes <= neighbour.offset:
                break
            tenant.offset = max(tenant.offset, neighbour.offset + neighbour.nbytes)
        placed.append(tenant)


def _rounded(nbytes: int) -> int:
    return round_up(nbytes, _ALIGNMENT)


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

"""Copying results out of an arena, so that they belong to the caller."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from polykern.frontends.torch import private
from polykern.torch.compiling.replay.saved import borrowed, storage_address


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has neither gaps nor overlaps, so that a copy has its strides."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


class _Part(NamedTuple):
    """An output that is one of the copied tensors, or a view of it."""

    whole: int
    geometry: tuple[Sequence[int], Sequence[int], int] | None


def split_outputs(
    outputs: Sequence[Any], input_storages: Collection[int]
) -> tuple[list[torch.Tensor], list[Any]]:
    """The tensors to copy out, and the recipe from which `join_outputs` makes the outputs.

    Outputs that are views of one tensor are views of one copy, for autograd too.
    """
    tensors = {id(output): output for output in outputs if isinstance(output, torch.Tensor)}
    sharers = Counter(map(storage_address, tensors.values()))
    wholes: list[torch.Tensor] = []
    places: dict[int, int] = {}
    parts = {}
    for output in tensors.values():
        address = storage_address(output) if output.numel() else id(output)
        if address in input_storages:
            raise RuntimeError("a result is a view of an input")
        stands_alone = sharers[address] <= 1 and is_dense(output)
        base = private.view_base(output)
        whole = output if stands_alone or base is None else base
        place = places.setdefault(address, len(wholes))
        if place == len(wholes):
            wholes.append(whole)
        is_alike = (whole.dtype, whole.requires_grad) == (output.dtype, output.requires_grad)
        is_lazy = output.is_conj() or output.is_neg()
        if wholes[place] is not whole or not is_alike or is_lazy or not is_dense(whole):
            raise RuntimeError("a copy of the results would not share memory as they do")
        offset = int(output.storage_offset() - whole.storage_offset())
        geometry = None if whole is output else (output.shape, output.stride(), offset)
        parts[id(output)] = _Part(place, geometry)
    return wholes, [parts.get(id(output), output) for output in outputs]


def join_outputs(copies: Sequence[torch.Tensor], recipe: Sequence[Any]) -> tuple[Any, ...]:
    outputs = []
    for part in recipe:
        if type(part) is not _Part:
            outputs.append(part)
        elif part.geometry is None:
            outputs.append(copies[part.whole])
        else:
            outputs.append(copies[part.whole].as_strided(*part.geometry))
    return tuple(outputs)


class Gradients:
    """Hundreds of small tensors, copied in a few launches into storages of their own."""

    def __init__(self, gradients: Sequence[torch.Tensor | None]) -> None:
        self._count = len(gradients)
        self._groups: dict[Any, tuple[list[int], list[torch.Tensor]]] = {}
        for place, gradient in enumerate(gradients):
            if gradient is None:
                continue
            if gradient.layout != torch.strided or gradient.is_conj() or gradient.is_neg():
                raise RuntimeError("a gradient is not a plain tensor")
            # One odd member would cost its whole group a launch each.
            kind = gradient.dtype, is_dense(gradient) and gradient.numel() > 0
            places, members = self._groups.setdefault(kind, ([], []))
            places.append(place)
            members.append(borrowed(gradient))

    def copies(self) -> list[torch.Tensor | None]:
        copies: list[torch.Tensor | None] = [None] * self._count
        for places, members in self._groups.values():
            for place, copy in zip(places, private.multiply_each(members, 1), strict=True):
                copies[place] = copy
        return copies

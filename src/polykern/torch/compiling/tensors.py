"""Tensors where they meet a listing: those that it is given, and those of PyTorch's own calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from polykern.core.views import View
from polykern.frontends.torch import private
from polykern.frontends.torch.eager.shortcuts import has_no_memory

Geometry = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""
Window = tuple[tuple[int, ...], tuple[int, ...], int]
"""A geometry, and the element of a tensor at which it starts."""


def geometry_of(layout: View) -> Geometry:
    return layout.shape, layout.strides


def window_of(view: View, byte_offset: int = 0) -> Window:
    return view.shape, view.strides, (byte_offset + view.byte_offset) // view.dtype.itemsize


def library_call(
    function: Callable[..., Any], arguments: Sequence[int], results: Sequence[int | None]
) -> Callable[[list[Any], list[Any], Any], None]:
    """A line that PyTorch runs, given the slots of its arguments and its results.

    The function that this gives takes each slot's tensor and each slot's address. It then takes a
    window or a number for each argument, with a geometry for each result.
    """
    is_single, reinterpret = len(results) == 1, private.reinterpret

    def call(tensors: list[Any], addresses: list[Any], sizes: Any) -> None:
        windows, geometries = sizes
        given = function(
            *[
                reinterpret(tensors[slot], *window) if type(window) is tuple else window
                for slot, window in zip(arguments, windows, strict=False)
            ]
        )
        made = (given,) if is_single else given
        for slot, tensor, due in zip(results, made, geometries, strict=False):
            if slot is not None:
                if tensor.stride() != due[1]:
                    tensor = laid_out(tensor, _ANY_ARRAY, due)
                tensors[slot], addresses[slot] = tensor, tensor.data_ptr()

    return call


_ANY_ARRAY = View.dense("", "uint8", ())


def laid_out(tensor: torch.Tensor, layout: View, geometry: Geometry | None = None) -> torch.Tensor:
    """The tensor as kernels that were planned for this layout can read it: itself, or a copy.

    `geometry` takes the place of the layout's own.
    """
    shape, strides = geometry or geometry_of(layout)
    pairs = zip(shape, strides, tensor.stride(), strict=True)
    if (
        all(size == 1 or wanted == own for size, wanted, own in pairs)
        and not has_no_memory(tensor, address := tensor.data_ptr())
        and address % layout.buffer_alignment == 0
        and not tensor.is_neg()
    ):
        return tensor
    require_memory(tensor)
    copy = tensor.new_empty_strided(shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def require_memory(tensor: torch.Tensor) -> None:
    if has_no_memory(tensor, tensor.data_ptr()) and not private.is_zero_tensor(tensor):
        shape = tuple(tensor.shape)
        raise RuntimeError(f"polykern: a tensor of shape {shape} has had its storage freed")

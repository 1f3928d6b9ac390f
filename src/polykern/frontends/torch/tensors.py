"""Launching an operator on PyTorch tensors, with no regard to gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from polykern.core.dtypes import KERNEL_DTYPES, DType, bf16, c64, c128, intern_dtype
from polykern.core.views import ALIGNMENT, View
from polykern.runtime import hooks
from polykern.runtime.frontend import (
    PREPARED,
    Frontend,
    Prepared,
    frozen_options,
    key_parts,
    plain_scalar,
    slot_value,
)
from polykern.runtime.operators import Operator

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in (*KERNEL_DTYPES, c64, c128)}
_NATIVE = {dtype: native for native, dtype in _DTYPES.items()}

_Tensor = torch.Tensor


def _empty_on(device: Any, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# What PyTorch's own compiled code calls. The public forms would double the cost of a call.
_guards = torch._C._dynamo.guards
_empty_on_cpu: Any = getattr(_guards, "_empty_strided_cpu", functools.partial(_empty_on, "cpu"))
_empty_on_current_gpu: Any = getattr(
    _guards, "_empty_strided_cuda", functools.partial(_empty_on, "cuda")
)
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class TensorLauncher(Frontend):
    name = "PyTorch"

    def launch(
        self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[Any, Prepared]:
        parts = key_parts(op, options)
        values: list[Any] = []
        tensors = [*arguments]
        for tensor in arguments:
            if tensor is None:
                parts.append(None)
                values.append(0)
            elif isinstance(tensor, _Tensor):
                dtype = tensor.dtype
                try:
                    address = tensor.data_ptr()
                    facts = tensor.shape, tensor.stride(), dtype, tensor.get_device()
                except RuntimeError:
                    address = 0
                if not address or tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
                    tensor = tensors[len(values)] = self._materialised(op, len(values), tensor)
                    address = _address(tensor)
                    facts = tensor.shape, tensor.stride(), dtype, _place(tensor)
                parts += facts
                parts.append(address % ALIGNMENT)
                values.append(address)
            else:
                scalar = tensors[len(values)] = plain_scalar(tensor)
                parts.append(type(scalar))
                values.append(slot_value(op, scalar) if type(scalar) is int else scalar)
        if hooks.active:
            parts.append(hooks.host_backend())
        key = tuple(parts)
        try:
            prepared = PREPARED.get(key)
        except TypeError:
            return self.launch(op, arguments, frozen_options(op, options))
        if prepared is None:
            prepared = self.prepare(key, op, tensors, options)
        for position in prepared.written:
            _begin_write(op, position, arguments[position], tensors[position])
        if hooks.active:
            hooks.announce_call(prepared.choice)

        gpu = prepared.gpu
        if gpu is None:
            allocate, stream = _empty_on_cpu, 0
        else:
            allocate, stream = _empty_on_current_gpu, _current_stream(gpu)
            if gpu != _current_gpu():
                allocate = functools.partial(_empty_on, prepared.device)
        for recipe in prepared.allocations:
            allocated = allocate(*recipe)
            tensors.append(allocated)
            values.append(allocated.data_ptr())
        values += prepared.table_addresses
        prepared.run(values, stream)
        results = prepared.results
        return tensors[results] if type(results) is int else prepared.select(tensors), prepared

    def _materialised(self, op: Operator, position: int, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor whose memory holds its values, or an error saying why there is none."""
        name = op.argument_name(position)
        if tensor.device.type not in ("cpu", "cuda"):
            return tensor  # for `prepare` to refuse, beside the other arguments' devices
        try:
            if tensor._is_zerotensor():
                return torch.zeros_like(tensor)
            if _address(tensor) or (tensor.numel() == 0 and tensor.layout is torch.strided):
                return tensor.resolve_conj().resolve_neg()
        except RuntimeError:
            pass
        raise TypeError(
            f"{op.name}: {name} must be a dense tensor with memory of its own, got a "
            f"{type(tensor).__name__} of layout {tensor.layout}; sparse, nested, distributed and "
            "torch.func tensors have none"
        )

    def owns(self, argument: object) -> bool:
        return isinstance(argument, _Tensor)

    def view(self, name: str, array: torch.Tensor) -> View:
        if array.is_quantized:
            raise TypeError(f"must not be quantized, got dtype {array.dtype}")
        alignment = math.gcd(_address(array), ALIGNMENT)
        return View(name, _dtype(array.dtype), tuple(array.shape), array.stride(), 0, alignment)

    def device(self, array: torch.Tensor) -> tuple[str, int]:
        kind = array.device.type
        return "rocm" if kind == "cuda" and torch.version.hip else kind, array.device.index or 0

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        plain, facts = list(arrays), list[int]()
        for position, tensor in enumerate(arrays):
            if not _address(tensor) or tensor.is_neg():
                tensor = plain[position] = self._materialised(op, 0, tensor)
            facts += tensor.data_ptr(), *tensor.shape, *tensor.stride()
        return plain, facts

    def recipe(self, view: View) -> tuple[Any, ...]:
        return view.shape, view.strides, _NATIVE[view.dtype]

    def from_host(
        self, array: np.ndarray[Any, Any], like: torch.Tensor, *, wait: bool = True
    ) -> torch.Tensor:
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        if min(array.strides, default=0) < 0:  # possible on an axis of one element
            array = array.copy()
        if array.dtype.type.__name__ == bf16.name:
            on_host = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            on_host = torch.from_numpy(array)
        return on_host.to(like.device, non_blocking=not wait)

    def to_host(self, array: torch.Tensor) -> np.ndarray[Any, Any]:
        if array.dtype is torch.bfloat16:
            return array.detach().resolve_neg().view(torch.int16).numpy(force=True).view(bf16.numpy)
        return array.numpy(force=True)

    def random_seed(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(1, dtype=torch.int64, device=like.device).random_()


def _address(tensor: torch.Tensor) -> int:
    """Zero for a tensor with no plain memory."""
    try:
        return 0 if tensor.is_nested else tensor.data_ptr()
    except RuntimeError:
        return 0


def _place(tensor: torch.Tensor) -> Any:
    """A key for the device. Its number alone would confuse the CPU with "meta"."""
    return tensor.get_device() if tensor.is_cpu or tensor.is_cuda else tensor.device


def _dtype(native: torch.dtype) -> DType:
    if native not in _DTYPES:
        _DTYPES[native] = intern_dtype(str(native), "opaque", native.itemsize)
        _NATIVE[_DTYPES[native]] = native
    return _DTYPES[native]


def _begin_write(op: Operator, position: int, given: torch.Tensor, used: torch.Tensor) -> None:
    if used is not given:
        name = op.argument_name(position)
        raise ValueError(f"{op.name}: {name} is lazily negated or conjugated, so cannot be written")
    if not given.is_inference():
        torch.autograd.graph.increment_version(given)

"""PyTorch tensors as the runtime sees them, with no regard to gradients."""

from __future__ import annotations

import ctypes
import math
import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from polykern.core.dtypes import KERNEL_DTYPES, DType, bf16, c64, c128, intern_dtype
from polykern.core.views import ALIGNMENT, View
from polykern.frontends.torch import private, sizes, tracing
from polykern.frontends.torch.eager import uploads
from polykern.frontends.torch.eager.launches import launcher
from polykern.frontends.torch.eager.mailboxes import Mailbox
from polykern.frontends.torch.eager.shortcuts import LOW_ADDRESS, has_no_memory
from polykern.runtime.frontend import (
    Frontend,
    Prepared,
    plain_scalar,
    slot_value,
)
from polykern.runtime.keys import frozen_options, split_options
from polykern.runtime.operators import Operator

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in (*KERNEL_DTYPES, c64, c128)}
_NATIVE = {dtype: native for native, dtype in _DTYPES.items()}

_GOLDEN_RATIO = 0x9E3779B97F4A7C15

_stepping = threading.Lock()
_Tensor = torch.Tensor
_SHAPE = operator.attrgetter("shape")


class TensorFrontend(Frontend):
    name = "PyTorch"
    has_byte_strides = False

    def look_up(
        self,
        op: Operator,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        kinds: list[Any],
        sizes: list[Any],
    ) -> tuple[Prepared, list[Any], list[Any]]:
        """The prepared call, each argument's address or number, and the arguments as launched.

        `kinds` and `sizes` are those of the options, and are added to.
        """
        values, tensors = self.read(op, arguments, kinds, sizes)
        prepared = self.find_or_prepare(op, kinds, sizes, tensors, options)
        if prepared is None:
            options = frozen_options(op, options)
            return self.look_up(op, arguments, options, *split_options(options))
        return prepared, values, tensors

    def read(
        self, op: Operator, arguments: tuple[Any, ...], kinds: list[Any], sizes: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        """Add the arguments to a key. Gives their values, and themselves as they are launched."""
        values: list[Any] = []
        tensors = [*arguments]
        for position, tensor in enumerate(arguments):
            if isinstance(tensor, _Tensor):
                address = _address(tensor)
                if not address or tensor.is_neg() or tensor.is_conj():
                    tensor = tensors[position] = self._materialised(op, position, tensor)
                    address = _address(tensor)
                sizes += tensor.shape
                sizes += (strides := tensor.stride())
                kinds += len(strides), tensor.dtype, tensor.device, address % ALIGNMENT
                values.append(address)
            else:
                scalar = tensors[position] = plain_scalar(tensor)
                kinds.append(type(scalar))
                values.append(slot_value(op, scalar) if type(scalar) is int else scalar)
        return values, tensors

    def _materialised(self, op: Operator, position: int, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor whose memory holds its values, or an error saying why there is none."""
        name = op.argument_name(position)
        if tensor.device.type not in ("cpu", "cuda"):
            return tensor  # for `prepare` to refuse, beside the other arguments' devices
        try:
            if private.is_zero_tensor(tensor):
                return torch.zeros_like(tensor)
            if _address(tensor) or (tensor.numel() == 0 and tensor.layout is torch.strided):
                return tensor.resolve_conj().resolve_neg()
        except RuntimeError:
            pass
        is_plain = type(tensor) in (_Tensor, torch.nn.Parameter) and not tensor.is_nested
        if is_plain and tensor.layout is torch.strided:
            raise RuntimeError(
                f"{op.name}: {name} has {tensor.numel()} elements, but its data is not allocated: "
                "its storage was resized to zero, as FSDP leaves a weight outside its forward pass"
            )
        raise TypeError(
            f"{op.name}: {name} must be a dense tensor with memory of its own, got a "
            f"{type(tensor).__name__} of layout {tensor.layout}; sparse, nested and distributed "
            "tensors have none"
        )

    def finish(self, prepared: Prepared) -> None:
        prepared.launch = launcher(prepared)

    def owns(self, argument: object) -> bool:
        return isinstance(argument, _Tensor)

    def view(self, name: str, array: torch.Tensor) -> View:
        if array.is_quantized:
            raise TypeError(f"must not be quantized, got dtype {array.dtype}")
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(f"must be a dense tensor, got layout {array.layout}")
        dtype, shape, strides = _dtype(array.dtype), tuple(array.shape), array.stride()
        if not tracing.is_traced(array):
            return View(name, dtype, shape, strides, 0, math.gcd(_address(array), ALIGNMENT))
        offset = array.storage_offset()
        alignment = math.gcd((offset if type(offset) is int else 1) * dtype.itemsize, ALIGNMENT)
        shape, strides = sizes.for_declarations((shape, strides))
        return View(name, dtype, shape, strides, 0, alignment)

    def device(self, array: torch.Tensor) -> tuple[str, int]:
        if array.is_cpu:
            return "cpu", 0
        kind = array.device.type
        return "rocm" if kind == "cuda" and torch.version.hip else kind, array.device.index or 0

    def address(self, array: torch.Tensor) -> int:
        return array.data_ptr()

    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        """A list may be long, so each fact is read from all its tensors in one pass."""
        plain = list(arrays)
        try:
            addresses = [*map(_Tensor.data_ptr, plain)]
            is_usual = min(addresses) >= LOW_ADDRESS and not any(map(_Tensor.is_neg, plain))
            shapes = [*map(_SHAPE, plain)]
        except RuntimeError:
            is_usual = False
        if not is_usual:
            for position, tensor in enumerate(arrays):
                if not _address(tensor) or tensor.is_neg():
                    plain[position] = self._materialised(op, 0, tensor)
            addresses, shapes = [*map(_address, plain)], [*map(_SHAPE, plain)]
        strides = map(_Tensor.stride, plain)
        columns = addresses, *zip(*shapes, strict=True), *zip(*strides, strict=True)
        facts = [0] * (len(columns) * len(plain))
        for at, column in enumerate(columns):
            facts[at :: len(columns)] = column
        return plain, facts

    def recipe(self, view: View) -> tuple[Any, ...]:
        return view.shape, view.strides, _NATIVE[view.dtype]

    def from_host(
        self, array: np.ndarray[Any, Any], like: torch.Tensor, *, wait: bool = True
    ) -> torch.Tensor:
        if not (array.flags.carray and array.dtype.isnative):  # np.require takes microseconds
            array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        if min(array.strides, default=0) < 0:  # possible on an axis of one element
            array = array.copy()
        if array.dtype.type.__name__ == bf16.name:
            on_host = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            on_host = torch.from_numpy(array)
        if like.is_cuda and not tracing.is_traced(like):
            return uploads.upload(on_host, like.device, wait=wait)
        return on_host.to(like.device)

    def to_host(self, array: torch.Tensor) -> np.ndarray[Any, Any]:
        if array.dtype is torch.bfloat16:
            return array.detach().resolve_neg().view(torch.int16).numpy(force=True).view(bf16.numpy)
        return array.numpy(force=True)

    def read_bytes(self, array: torch.Tensor | Mailbox) -> bytes:
        if isinstance(array, Mailbox):
            return array.read()
        if type(array) is _Tensor and array.is_cpu and (address := _address(array)):
            return ctypes.string_at(address, array.nbytes)
        return super().read_bytes(array)

    def trial_stream(self, like: torch.Tensor) -> int | None:
        if not like.is_cuda:
            return super().trial_stream(like)
        with torch.cuda.device(like.device):
            capturing = torch.cuda.is_current_stream_capturing()
            return None if capturing else torch.cuda.current_stream().cuda_stream

    def random_seed(self, like: torch.Tensor) -> torch.Tensor | int:
        if like.is_cuda and not private.is_capturing():
            # Stepping the GPU's generator on the host saves a launch.
            generator = torch.cuda.default_generators[like.get_device()]
            with _stepping:
                offset = generator.get_offset() + 4
                generator.set_offset(offset)
            return int(generator.initial_seed() + offset * _GOLDEN_RATIO) % (1 << 63)
        return _drawn_on_device(like)

    def abstract_seed(self, like: torch.Tensor) -> torch.Tensor:
        if private.in_transform():  # vmap can give each example its own only in this way
            return torch.randint((1 << 63) - 1, (1,), device=like.device)
        return _drawn_on_device(like)


def _drawn_on_device(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(1, dtype=torch.int64, device=like.device).random_()


def _address(tensor: torch.Tensor) -> int:
    """Zero for a tensor with no plain memory."""
    try:
        address = 0 if tensor.is_nested else tensor.data_ptr()
    except RuntimeError:
        return 0
    return 0 if address < LOW_ADDRESS and has_no_memory(tensor, address) else address


def _dtype(native: torch.dtype) -> DType:
    if native not in _DTYPES:
        _DTYPES[native] = intern_dtype(str(native), "opaque", native.itemsize)
        _NATIVE[_DTYPES[native]] = native
    return _DTYPES[native]

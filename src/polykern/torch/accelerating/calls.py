"""Sending one call of a convolution to polykern, or saying why it stays with PyTorch."""

from __future__ import annotations

import operator
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from polykern.core.errors import DeviceError, NoKernelError
from polykern.frontends.torch import FRONTEND
from polykern.frontends.torch.eager.shortcuts import recall
from polykern.ops.depthwise import op, transposed
from polykern.runtime import dynamo
from polykern.runtime.calls import CallCache

# Each of PyTorch's functions, with its number of spatial axes and whether it is transposed.
_FORMS = {
    getattr(torch._C._VariableFunctions, f"conv{word}{rank}d"): (rank, bool(word))
    for word in ("", "_transpose")
    for rank in (1, 2, 3)
}
CONVOLUTIONS = tuple(_FORMS)
_PARAMETERS = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
_TRANSPOSED_PARAMETERS = *_PARAMETERS[:5], "output_padding", "groups", "dilation"

# By id, because a module may define its own equality.
_OUTCOMES: dict[int, dict[str | None, int]] = {}

TRACED = "it is being traced"
NOT_DEPTHWISE = "not depthwise"

_PLAIN = (torch.Tensor, nn.Parameter, FakeTensor, FunctionalTensor)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_C = torch._C
_SHORTCUTS = CallCache()
_Tensor = torch.Tensor
_any_autocast, _autocast_dtype = _C._is_any_autocast_enabled, torch.get_autocast_dtype
_is_compiling, _is_grad_enabled = torch.compiler.is_dynamo_compiling, torch.is_grad_enabled


class Settings(NamedTuple):
    """A convolution's arguments besides its tensors."""

    rank: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    output_padding: Any = None
    """None unless it is transposed."""


def not_depthwise(channels: int, features: int, groups: int) -> str | None:
    if groups == 1 and (channels, features) != (1, 1):
        return f"{NOT_DEPTHWISE}: it is dense"
    return None if groups == channels else f"{NOT_DEPTHWISE}: a group has several input channels"


def unsupported(tensor: Any) -> str | None:
    """Why polykern cannot compute on this tensor, if it cannot."""
    if type(tensor) not in _PLAIN:
        return f"{type(tensor).__name__} is not a plain tensor"
    if not tensor.is_cpu and (not tensor.is_cuda or torch.version.hip):
        return f"polykern has no kernels for {'ROCm' if tensor.is_cuda else tensor.device.type}"
    if tensor.dtype not in _FLOATS:
        return f"polykern has no kernels for {str(tensor.dtype).removeprefix('torch.')}"
    return None


def _kind(x: torch.Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu"


def convolve(
    module: nn.Module,
    x: Any,
    weight: Any,
    bias: Any,
    settings: tuple[Any, ...],
    reason: str | None = None,
) -> torch.Tensor | None:
    """polykern's result for a convolution's arguments, or None if the caller must ask PyTorch.

    A faulty call is left too, so that it raises what it would have raised. `settings` are the
    fields of `Settings`, which takes longer to make.
    """
    y = key = None
    if reason is None and type(x) is _Tensor and not x.is_nested:
        # Inference is often bound by the host, so a repeated call skips every check.
        region = _any_autocast() and (_autocast_dtype(_kind(x)), _is_grad_enabled())
        key = settings, x.shape, x.device, region
        y = recall(_SHORTCUTS, key, (x, weight, bias))
    if y is None:
        y, reason = _attempt(x, weight, bias, Settings(*settings), reason, key)
    counts = _OUTCOMES.get(id(module))
    if counts is None:
        counts = _OUTCOMES.setdefault(id(module), defaultdict(int))
        weakref.finalize(module, _OUTCOMES.pop, id(module), None)
    counts[reason] += 1
    return y


def convolve_in_graph(x: Any, weight: Any, bias: Any, settings: Settings) -> Any:
    """A convolution that torch.compile is reading. Who serves it is decided as it is traced."""
    return dynamo.call_unread(_by_either, "__call__", (x, weight, bias, settings), {})


def _by_either(x: Any, weight: Any, bias: Any, settings: Settings) -> Any:
    y, _ = _attempt(x, weight, bias, settings)
    if y is not None:
        return y
    named = {name: value for name, value in settings._asdict().items() if value is not None}
    form = named.pop("rank"), "output_padding" in named
    function = next(function for function in _FORMS if _FORMS[function] == form)
    return function(x, weight, bias, **named)


def _attempt(
    x: Any, weight: Any, bias: Any, settings: Settings, reason: str | None = None, key: Any = None
) -> tuple[torch.Tensor | None, str | None]:
    """The result, or the reason for there being none."""
    if reason := _transformed() or _declined(x, weight, bias, settings) or reason:
        return None, reason
    try:
        return _run(x, weight, bias, settings, key), None
    except (TypeError, ValueError) as error:
        return None, f"polykern refused it ({error})"
    except (NoKernelError, DeviceError) as error:
        message = f"polykern leaves depthwise convolutions to PyTorch: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None, str(error)


def outcomes(module: nn.Module) -> dict[str | None, int]:
    """How many of the module's calls were left for each reason, or under None were taken."""
    return _OUTCOMES.get(id(module), {})


def _transformed() -> str | None:
    """Whether something is at work that is better served by PyTorch's own operator."""
    if _C._is_tracing():
        return TRACED
    if _C._are_functorch_transforms_active():
        return "it runs under a torch.func transform"
    if forward_ad._current_level >= 0:
        return "it runs under forward-mode differentiation"
    if _C._len_torch_dispatch_stack():
        if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
            return "it is being exported to ONNX"
        for mode in _get_current_dispatch_mode_stack():
            if type(mode).__module__ == "torch.utils.flop_counter":
                return "its operations are being counted"
    return None


def _declined(x: Any, weight: Any, bias: Any, settings: Settings) -> str | None:
    rank, stride, padding, _, groups, output_padding = settings
    if reason := unsupported(x):
        return TRACED if isinstance(x, torch.fx.Proxy) else reason
    if type(weight) not in _PLAIN or (bias is not None and type(bias) not in _PLAIN):
        return unsupported(weight) or unsupported(bias)
    if x.is_nested or x.dim() - rank not in (1, 2) or weight.dim() != rank + 2:
        return "its input or weight has the wrong rank"
    channels = x.shape[-rank - 1]
    if groups != channels or groups == 1:
        features = weight.shape[0] if output_padding is None else weight.shape[1] * groups
        if reason := not_depthwise(channels, features, groups):
            return reason
    # polykern would accept the rest, but PyTorch does not.
    dtype = x.dtype
    mixed = weight.dtype is not dtype or (bias is not None and bias.dtype is not dtype)
    if mixed and not torch.is_autocast_enabled(_kind(x)):
        return "its dtypes differ outside autocast"
    if not isinstance(padding, str) or padding == "valid":
        return None
    same = padding == "same" and stride in (1, (1,) * rank)
    return None if same else f"PyTorch has no padding {padding!r} at this stride"


def _run(x: Any, weight: Any, bias: Any, settings: Settings, key: Any) -> Any:
    rank, stride, padding, dilation, _, output_padding = settings
    if x.dtype is torch.float32 and _saves_a_cast(x, weight):
        x, key = x.to(_autocast_dtype(_kind(x))), None
    unbatched = x.dim() == rank + 1
    if unbatched:
        x = x.unsqueeze(0)
    geometry = stride, padding, dilation, "channels_first"
    layer, options = op.forward, dict[str, Any](geometry=geometry)
    if output_padding is not None:
        layer, options = transposed.forward, {"geometry": (*geometry, output_padding)}
    elif x.stride(0) < x.stride(1):  # as Mamba's has, where keeping the order would cost a copy
        options["contiguous"] = True
    y = FRONTEND.call(layer, (x, weight, bias), options)
    if not (y.numel() and x.numel()) and 0 in (*x.shape[1:], *y.shape[1:]):
        raise ValueError("an image is empty, or smaller than the filter")
    # polykern keeps any order of axes. PyTorch gives one of two, and callers' views rely on it.
    if not y.is_contiguous() and not (
        rank > 1
        and y.is_contiguous(memory_format=_CHANNELS_LAST[y.dim()])
        and (_counts_as_channels_last(x) or _counts_as_channels_last(weight))
    ):
        y = y.contiguous()
    elif key is not None and not unbatched:
        FRONTEND.remember(_SHORTCUTS, key, layer, (x, weight, bias), options)
    return y.squeeze(0) if unbatched else y


def _saves_a_cast(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Kernels can read a float32 x, but autograd would keep twice what the stock layer does."""
    learns = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return learns and torch.is_autocast_enabled(_kind(x))


def _counts_as_channels_last(tensor: torch.Tensor) -> bool:
    """PyTorch's test for a convolution. Unlike `is_contiguous`, it heeds axes of size one."""
    shape, strides = tensor.shape, tensor.stride()
    reach = strides[1] * shape[1]
    for axis in range(len(shape) - 1, 1, -1):
        if not 0 < reach <= strides[axis]:
            return False
        reach = strides[axis] * shape[axis]
    return reach <= strides[0] and reach != strides[1]


class _Watch(TorchFunctionMode):
    """Sees each PyTorch call made inside one method of `module`, at microseconds for each."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_compiling():
            for function, form in _FORMS.items():
                if func is function:
                    return convolve_in_graph(*_bound(*form, args, kwargs or {}))
        elif type(func) is BuiltinFunctionType and func in _FORMS:
            reason = _checkpointed(sys._getframe())
            y = convolve(self.module, *_bound(*_FORMS[func], args, kwargs or {}), reason)
            if y is not None:
                return y
        return func(*args, **kwargs) if kwargs else func(*args)


def _bound(
    rank: int, is_transposed: bool, arguments: Any, named: dict[str, Any]
) -> tuple[Any, Any, Any, Settings]:
    """The input, weight, bias and settings of a call that PyTorch's parser has accepted."""
    names = _TRANSPOSED_PARAMETERS if is_transposed else _PARAMETERS
    given = dict(zip(names, arguments, strict=False))
    for name, value in named.items():  # PyTorch also takes NumPy's names for the input
        given[name if name in names else "input"] = value
    settings = Settings(
        rank,
        _per_axis(given.get("stride", 1), rank),
        _per_axis(given.get("padding", 0), rank),
        _per_axis(given.get("dilation", 1), rank),
        given.get("groups", 1),
        _per_axis(given.get("output_padding", 0), rank) if is_transposed else None,
    )
    return given["input"], given["weight"], given.get("bias"), settings


def _per_axis(value: Any, rank: int) -> Any:
    """PyTorch lets a sequence of one stand for every axis, and a tensor for an integer."""
    if isinstance(value, list | tuple):
        return tuple([_per_axis(n, rank) for n in value]) * (rank if len(value) == 1 else 1)
    return operator.index(value) if type(value) is torch.Tensor else value


def _checkpointed(frame: FrameType | None) -> str | None:
    """A checkpoint that began inside the watched method is recomputed outside it, unwatched."""
    while frame is not None and frame.f_code is not run_watched.__code__:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return "it is in a checkpointed function that is neither a module nor a module's method"
        frame = frame.f_back
    return None


def run_watched(
    module: nn.Module, method: Callable[..., Any], arguments: Any, options: dict[str, Any]
) -> Any:
    """Call the method with its depthwise convolutions sent to polykern. Modes are per thread."""
    outer = None
    if _is_compiling():
        from polykern.frontends.torch.graphs.dynamo import (
            is_in_subgraph,
        )  # importing dynamo takes seconds

        if is_in_subgraph():
            return method(module, *arguments, **options)
    else:
        outer = torch.overrides._get_current_function_mode()
    if type(outer) is not _Watch:
        with _Watch(module):
            return method(module, *arguments, **options)
    caller, outer.module = outer.module, module
    try:
        return method(module, *arguments, **options)
    finally:
        outer.module = caller

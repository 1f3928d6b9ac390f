"""Sending one call of a convolution to polykern, or saying why it stays with PyTorch."""

from __future__ import annotations

import operator
import sys
import warnings
from typing import Any

import torch
from torch import nn

from polykern.core.errors import DeviceError, NoKernelError
from polykern.frontends.torch import FRONTEND, private
from polykern.frontends.torch.eager.shortcuts import recall
from polykern.frontends.torch.private import (
    any_autocast,
    cudnn_enabled,
    dispatch_modes,
    onednn_enabled,
)
from polykern.ops.depthwise import op, transposed
from polykern.runtime import dynamo
from polykern.runtime.calls import PLANS, CallCache
from polykern.torch.accelerating import layouts
from polykern.torch.accelerating.layouts import Settings

FORMS = {
    getattr(private.builtin_functions, f"conv{word}{rank}d"): (rank, bool(word))
    for word in ("", "_transpose")
    for rank in (1, 2, 3)
}
"""Each of PyTorch's functions, with its number of spatial axes and whether it is transposed."""

TRACED = "it is being traced"
NOT_DEPTHWISE = "not depthwise"
DENSE = f"{NOT_DEPTHWISE}: it is dense"
UNDER_A_MODE = "it runs under a dispatch mode, such as an operation counter's"

Outcomes = dict[str | None, int]
"""How many of a module's calls were left for each reason, or under None were taken."""

_PARAMETERS = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
_TRANSPOSED_PARAMETERS = *_PARAMETERS[:5], "output_padding", "groups", "dilation"
_PLAIN = (torch.Tensor, nn.Parameter, private.FakeTensor, private.FunctionalTensor)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_SHORTCUTS, _RESIZERS = CallCache(), CallCache(PLANS)
_Tensor = torch.Tensor
_autocast_dtype, _is_grad_enabled = torch.get_autocast_dtype, torch.is_grad_enabled


def not_depthwise(channels: int, features: int, groups: int) -> str | None:
    if groups == 1 and (channels, features) != (1, 1):
        return DENSE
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


@private.never_compiled
def convolve(
    outcomes: Outcomes, x: Any, weight: Any, bias: Any, settings: tuple[Any, ...]
) -> torch.Tensor | None:
    """polykern's result for a convolution's arguments, or None if the caller must ask PyTorch.

    A faulty call is left too, so that it raises what it would have raised. `settings` are the
    fields of `Settings`, which takes longer to make.
    """
    y = key = reason = None
    if type(x) is _Tensor and not x.is_nested:
        # Inference is often bound by the host, so a repeated call skips every check.
        region = any_autocast() and (_autocast_dtype(_kind(x)), _is_grad_enabled())
        key = settings, x.shape, region, x.is_cpu and onednn_enabled(), cudnn_enabled()
        y = recall(_SHORTCUTS, key, (x, weight, bias))
        if y is None and type(weight) in _PLAIN:
            if copies := recall(_SHORTCUTS, _of_copy(key, weight), (x,)):
                y = recall(_SHORTCUTS, (key, "copied"), (*copies, weight, bias))
            else:
                y = recall(_RESIZERS, _of_any_size(key, x, weight), (x, weight, bias))
                y = y if y is not None and y.numel() else None
    if y is None and not (reason := _watched_by_a_mode()):
        y, reason = _attempt(x, weight, bias, Settings(*settings), key)
    outcomes[reason] += 1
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
    function = next(function for function in FORMS if FORMS[function] == form)
    return function(x, weight, bias, **named)


def bound(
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
    if isinstance(value, (list, tuple)):
        return tuple([_per_axis(n, rank) for n in value]) * (rank if len(value) == 1 else 1)
    return operator.index(value) if type(value) is torch.Tensor else value


def _of_copy(key: Any, weight: torch.Tensor) -> Any:
    """The key of the copy with which a call begins, if x is not in the result's order."""
    return key, weight.layout is torch.strided and weight.stride()


def _of_any_size(key: Any, x: torch.Tensor, weight: torch.Tensor) -> Any:
    """A key with no spatial sizes, or None if PyTorch's order may depend on them."""
    settings, shape, region, onednn, cudnn = key
    if private.in_jit_trace() or x.layout is not torch.strided or weight.layout is not x.layout:
        return None
    if (order := layouts.plain_order(shape, x.stride())) is None:
        return None
    return settings, order, shape[0], shape[1], weight.shape, weight.stride(), region, onednn, cudnn


def _kind(x: torch.Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu"


def _attempt(
    x: Any, weight: Any, bias: Any, settings: Settings, key: Any = None
) -> tuple[torch.Tensor | None, str | None]:
    """The result, or the reason for there being none."""
    if reason := _transformed() or _declined(x, weight, bias, settings):
        return None, reason
    try:
        return _run(x, weight, bias, settings, key), None
    except (TypeError, ValueError) as error:
        return None, f"polykern refused it ({error})"
    except (NoKernelError, DeviceError) as error:
        message = f"polykern leaves depthwise convolutions to PyTorch: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None, str(error)


def _watched_by_a_mode() -> str | None:
    """Only the modes with which PyTorch itself traces are shown polykern's operators."""
    modes = private.dispatch_mode_stack() if dispatch_modes() else ()
    return None if all([mode.is_infra_mode() for mode in modes]) else UNDER_A_MODE


def _transformed() -> str | None:
    """Whether something is at work that is better served by PyTorch's own operator."""
    if private.in_jit_trace():
        return TRACED
    if private.in_transform():
        return "it runs under a torch.func transform"
    if private.dual_level() >= 0:
        return "it runs under forward-mode differentiation"
    if dispatch_modes() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        return "it is being exported to ONNX"
    return None


def _declined(x: Any, weight: Any, bias: Any, settings: Settings) -> str | None:
    rank, stride, padding, _, groups, output_padding = settings
    if reason := unsupported(x):
        return TRACED if isinstance(x, torch.fx.Proxy) else reason
    if type(weight) not in _PLAIN or (bias is not None and type(bias) not in _PLAIN):
        return unsupported(weight) or unsupported(bias)
    if x.layout is not torch.strided or weight.layout is not torch.strided:
        return "its input or weight is not a strided tensor"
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


def _run(given: Any, weight: Any, bias: Any, settings: Settings, key: Any) -> Any:
    rank, stride, padding, dilation, _, output_padding = settings
    x, dtype = given, given.dtype
    if dtype is not torch.float64 and torch.is_autocast_enabled(_kind(x)):
        dtype = _autocast_dtype(_kind(x))
        # Kernels can read a float32 x, but autograd would keep twice what the stock layer does.
        learns = _is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        if learns and x.dtype is torch.float32:
            x = x.to(dtype)
    unbatched = x.dim() == rank + 1
    if unbatched:
        x = x.unsqueeze(0)
    order = layouts.result_order(x, weight, settings, dtype)
    key = key if x is given else None
    any_size = key and _of_any_size(key, x, weight)
    if not layouts.shares_innermost_axis(x, order):
        # Copying x, and not y, leaves it in the order in which the gradient will arrive.
        x, any_size = layouts.copied(x, order), None
        if key is not None:
            first, key = _of_copy(key, weight), (key, "copied")
            FRONTEND.remember(_SHORTCUTS, first, layouts.copy, (given,), {"order": order})
    geometry = stride, padding, dilation, "channels_first"
    layer, options = op.forward, dict[str, Any](geometry=geometry)
    if output_padding is not None:
        layer, options = transposed.forward, {"geometry": (*geometry, output_padding)}
    elif order[1] == 1 and x.stride(0) < x.stride(1):  # as the input of mamba_ssm's layer has
        options["contiguous"] = True
    stored = FRONTEND.call(layer, (x, weight, bias), options)
    if not (stored.numel() and x.numel()):
        raise ValueError("the batch or an image is empty, or smaller than the filter")
    y = layouts.laid_out(stored, order)
    if key is not None and y is stored:
        FRONTEND.remember(_SHORTCUTS, key, layer, (x, weight, bias), options)
        FRONTEND.remember_for_any_size(_RESIZERS, any_size, layer, (x, weight, bias), options)
    return y.squeeze(0) if unbatched else y

"""The public functions of the norms. Each gives activation(norm(x) + residual)."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from polykern.ops.normalization.op import BATCH, FROZEN_BATCH, GROUP, LAYER, RMS, Family
from polykern.runtime.frontend import dispatch

Array = TypeVar("Array")
Activation: TypeAlias = str | Callable[[Any], Any] | None
Axis: TypeAlias = int | Sequence[int]


def _number(caller: str, name: str, value: Any) -> float:
    if type(value) is not float and (type(value) is bool or not isinstance(value, numbers.Real)):
        raise TypeError(f"{caller}: {name} must be a number, got {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{caller}: {name} must be at least 0, got {value}")
    return float(value)


def _forward(family: Family, arguments: tuple[Any, ...], activation: Any, **options: Any) -> Any:
    x, residual, op = arguments[0], arguments[3], family.forward
    if activation is not None:
        options["activation"] = activation
    elif residual is not None and getattr(residual, "dtype", 0) == getattr(x, "dtype", 1):
        op = family.added
    return dispatch(op, arguments, options)


def _backward(family: Family, arguments: tuple[Any, ...], form: Any, activation: Any) -> Any:
    gradients = dispatch(family.backward, arguments, {"form": form, "activation": activation})
    return gradients[:3] if arguments[4] is None else gradients


def batch_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Any = None,
    data_format: str = "channels_first",
    num_batches_tracked: Any = None,
    return_statistics: bool = False,
) -> Any:
    """Normalise each channel over the batch and all its pixels. y has x's dtype and memory order.

    Args:
        x: (N, C, *size), or (N, *size, C) for "channels_last". Any strides.
        running_mean: (C,). In training it is updated in place, and may be None.
        running_var: Likewise. What it takes from a batch is the unbiased variance.
        weight: (C,), or None for ones.
        bias: (C,), or None for zeros.
        training: Whether to use the batch's own statistics, and not the running ones.
        momentum: The batch's share in the running statistics. None gives every batch the same
            share, and needs `num_batches_tracked`.
        eps: Added to the variance.
        activation: None, a name such as "relu" or "silu", or a `pk.elementwise` function of one
            argument.
        residual: An array of x's shape, added before the activation.
        data_format: "channels_first" or "channels_last". It names the axes; the strides pick the
            kernel.
        num_batches_tracked: An array of one integer, which training increases by one.
        return_statistics: Write nothing, and give (y, running_mean, running_var), followed by
            num_batches_tracked if there is one. This is the way for JAX.
    """
    form = bool(training), data_format
    arguments = x, weight, bias, residual, _number("batch_norm", "eps", eps)
    running = running_mean, running_var, num_batches_tracked
    if training:
        share = None if momentum is None else _number("batch_norm", "momentum", momentum)
        options = {"form": form, "inplace": not return_statistics}
        y, _, _, *new = _forward(BATCH, (*arguments, *running, share), activation, **options)
    else:
        new = list(running)
        y = _forward(FROZEN_BATCH, (*arguments, running_mean, running_var), activation, form=form)
    return (y, *new[: 2 if num_batches_tracked is None else 3]) if return_statistics else y


def batch_norm_backward(
    dy: Array,
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool = False,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Any = None,
    data_format: str = "channels_first",
) -> tuple[Array, ...]:
    """The gradients of `batch_norm`: (dx, dweight, dbias), and dresidual if there is a residual.

    Each has the dtype and memory order of its own array, or is None if that is. In training the
    running statistics are neither read nor written.
    """
    arguments = dy, x, weight, bias, residual, _number("batch_norm_backward", "eps", eps)
    statistics = () if training else (running_mean, running_var)
    form = bool(training), data_format
    gradients: tuple[Array, ...] = _backward(BATCH, (*arguments, *statistics), form, activation)
    return gradients


def layer_norm(
    x: Array,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Any = None,
) -> Array:
    """Normalise along `axis`, which may be several. y has x's dtype and memory order.

    The weight and the bias have the sizes of those axes. The other arguments are `batch_norm`'s.
    """
    arguments = x, weight, bias, residual, _number("layer_norm", "eps", eps)
    y: Array = _forward(LAYER, arguments, activation, form=axis)
    return y


def layer_norm_backward(
    dy: Array,
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Any = None,
) -> tuple[Array, ...]:
    """The gradients of `layer_norm`: (dx, dweight, dbias), and dresidual if there is a residual."""
    arguments = dy, x, weight, bias, residual, _number("layer_norm_backward", "eps", eps)
    gradients: tuple[Array, ...] = _backward(LAYER, arguments, axis, activation)
    return gradients


def rms_norm(
    x: Array,
    weight: Any = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    activation: Activation = None,
    residual: Any = None,
) -> Array:
    """Divide by the root mean square along `axis`. The arguments are `layer_norm`'s."""
    arguments = x, weight, None, residual, _number("rms_norm", "eps", eps)
    y: Array = _forward(RMS, arguments, activation, form=axis)
    return y


def rms_norm_backward(
    dy: Array,
    x: Any,
    weight: Any = None,
    *,
    axis: Axis = -1,
    eps: float = 1e-6,
    activation: Activation = None,
    residual: Any = None,
) -> tuple[Array, ...]:
    """The gradients of `rms_norm`: (dx, dweight), and dresidual if there is a residual."""
    arguments = dy, x, weight, None, residual, _number("rms_norm_backward", "eps", eps)
    dx, dweight, _, *rest = _backward(RMS, arguments, axis, activation)
    return dx, dweight, *rest


def group_norm(
    x: Array,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Any = None,
    data_format: str = "channels_first",
) -> Array:
    """Normalise each image's channels in `groups` equal runs, each over all its pixels.

    The other arguments are `batch_norm`'s. With a group for each channel, this is instance norm.
    """
    arguments = x, weight, bias, residual, _number("group_norm", "eps", eps)
    y: Array = _forward(GROUP, arguments, activation, form=(groups, data_format))[0]
    return y


def group_norm_backward(
    dy: Array,
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    activation: Activation = None,
    residual: Any = None,
    data_format: str = "channels_first",
) -> tuple[Array, ...]:
    """The gradients of `group_norm`: (dx, dweight, dbias), and dresidual if there is a residual."""
    arguments = dy, x, weight, bias, residual, _number("group_norm_backward", "eps", eps)
    gradients: tuple[Array, ...] = _backward(GROUP, arguments, (groups, data_format), activation)
    return gradients

"""Depthwise convolution as a Flax layer."""

from __future__ import annotations

from polykern.core import extras

extras.require("flax", "flax", __name__)

import math
from collections.abc import Sequence
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp

from polykern.ops.depthwise.api import depthwise_conv

__all__ = ["Conv"]

_PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


class Conv(flax.linen.Conv):
    """`flax.linen.Conv` for a `feature_group_count` that equals the input's channels.

    It has the same arguments, initialisers and parameters. It has the same class name too, since
    Flax names a submodule after its class, so checkpoints load into either. `precision` has no
    effect: products are summed in float32, or float64 for float64, and never in TF32.
    """

    @flax.linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Convolve inputs of shape (*batch, *size, channels), with any number of batch axes."""
        size = self.kernel_size
        taps = (size,) if isinstance(size, int) else tuple(size)
        self._check(inputs.shape, len(taps))
        kernel: Any = self.param(
            "kernel", self.kernel_init, (*taps, 1, self.features), self.param_dtype
        )
        if self.mask is not None:
            if self.mask.shape != kernel.shape:
                raise ValueError(
                    f"Conv: mask must have the kernel's shape {kernel.shape}, got {self.mask.shape}"
                )
            kernel = kernel * self.mask
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        promoted: Any = self.promote_dtype(inputs, kernel, bias, dtype=self.dtype)
        x, kernel, bias = promoted

        batch, image = x.shape[: -len(taps) - 1], x.shape[-len(taps) - 1 :]
        strides, dilation = (_per_axis(v, taps) for v in (self.strides, self.kernel_dilation))
        spans = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
        x, padding = self._prepared(x.reshape(math.prod(batch), *image), spans)
        y: jax.Array = depthwise_conv(
            x,
            kernel.reshape(*taps, image[-1], -1),
            bias,
            stride=strides,
            padding=padding,
            dilation=dilation,
            data_format="channels_last",
        )
        return y.reshape(*batch, *y.shape[1:])

    @flax.linen.nowrap
    def _check(self, shape: tuple[int, ...], rank: int) -> None:
        if len(shape) <= rank:
            raise ValueError(
                f"Conv: inputs must have {rank} spatial axes and then channels, got shape {shape}"
            )
        if self.feature_group_count != shape[-1] or self.features % shape[-1]:
            raise ValueError(
                f"Conv: feature_group_count must equal the input's {shape[-1]} channels and divide "
                f"the {self.features} features, got {self.feature_group_count}; use "
                "flax.linen.Conv for a convolution that is not depthwise"
            )
        for name in ("conv_general_dilated", "conv_general_dilated_cls"):
            if getattr(self, name, None) is not None:
                raise ValueError(f"Conv: {name} must be None, since polykern does the convolving")

    @flax.linen.nowrap
    def _prepared(self, x: jax.Array, spans: list[int]) -> tuple[jax.Array, Any]:
        """The input, changed in the ways that are not zero padding, and the remaining padding."""
        padding: Any = flax.linen.linear.canonicalize_padding(self.padding, len(spans))
        if padding == "CAUSAL" and len(spans) != 1:
            raise ValueError(f"Conv: CAUSAL padding needs one spatial axis, got {len(spans)}")
        if isinstance(padding, str) and padding in _PAD_MODES:
            widths = [(0, 0), *[((span - 1) // 2, span // 2) for span in spans], (0, 0)]
            x, padding = jnp.pad(x, widths, _PAD_MODES[padding]), "VALID"
        gaps = [step - 1 for step in _per_axis(self.input_dilation, spans)]
        if isinstance(padding, str):
            if any(gaps):
                raise ValueError(f"Conv: input_dilation needs numbers for padding, got {padding!r}")
            if padding == "CAUSAL":
                return x, [(spans[0] - 1, 0)]
            strides = _per_axis(self.strides, spans)
            return x, jax.lax.padtype_to_pads(x.shape[1:-1], spans, strides, padding)
        if not any(gaps) and min(map(min, padding)) >= 0:
            return x, padding
        changes = [(before, after, gap) for (before, after), gap in zip(padding, gaps, strict=True)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *changes, (0, 0, 0)]), 0


def _per_axis(value: int | Sequence[int] | None, axes: Sequence[int]) -> tuple[int, ...]:
    if value is None or isinstance(value, int):
        return (1 if value is None else value,) * len(axes)
    return tuple(value)

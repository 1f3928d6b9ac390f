"""Calls that are made both with random sizes and with chosen ones, each beside its peers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import polykern as pk
from polykern import lang as kl
from polykern.bench.cliffs.draws import Draw, Function, RandomCall, named

FORMULAS: dict[str, tuple[Function, Function]] = {
    "x * y + 1": (pk.elementwise(lambda x, y: x * y + 1), lambda xp, x, y: x * y + 1),
    "tanh(x) * y": (pk.elementwise(lambda x, y: kl.tanh(x) * y), lambda xp, x, y: xp.tanh(x) * y),
    "logical_and": (pk.logical_and, lambda xp, x, y: xp.logical_and(x, y)),
}
_POWER, _QUOTIENT = pk.elementwise(lambda x, n: x**n), pk.elementwise(lambda x, n: x // n)


def everywhere(function: Function) -> dict[str, Function]:
    """For a peer that takes its library's module first."""

    def in_jax(*arrays: Any) -> Any:
        return function(arrays[0].__array_namespace__(), *arrays)

    partial = functools.partial
    return {"PyTorch": partial(function, torch), "NumPy": partial(function, np), "JAX": in_jax}


class Layer(NamedTuple):
    shape: Sequence[int]
    taps: Sequence[int]
    stride: int = 1
    multiplier: int = 1
    last: bool = False
    is_padded: bool = True

    def __str__(self) -> str:
        label = f"{named(self.shape)} {'NHWC' if self.last else 'NCHW'}, {named(self.taps)}"
        label += f", stride {self.stride}" * (self.stride > 1)
        return label + f", multiplier {self.multiplier}" * (self.multiplier > 1)

    @property
    def options(self) -> dict[str, Any]:
        padding = tuple(side // 2 * self.is_padded for side in self.taps)
        return {"stride": self.stride, "padding": padding}


def convolved(x: Any, weight: Any, bias: Any, **how: Any) -> Any:
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    return convolve(x, weight, bias, groups=x.shape[1], **how)


def convolution(draw: Draw, layer: Layer) -> RandomCall:
    (*outer, width), how = layer.shape, layer.options
    weight = draw.floats(outer[1] * layer.multiplier, 1, *layer.taps)
    bias = draw.floats(len(weight))

    def in_jax(x: Any, weight: Any, bias: Any) -> Any:
        from jax.lax import conv_general_dilated

        strides, pads = [how["stride"]] * (x.ndim - 2), [(n, n) for n in how["padding"]]
        y = conv_general_dilated(x, weight, strides, pads, feature_group_count=x.shape[1])
        return y + bias.reshape(-1, *[1] * len(pads))

    return RandomCall(
        str(layer),
        lambda step: (draw.images(*outer, width + step, last=layer.last), weight, bias),
        functools.partial(pk.depthwise_conv, **how),
        {"PyTorch": functools.partial(convolved, **how), "JAX": in_jax},
    )


def convolution_backward(draw: Draw, layer: Layer) -> RandomCall:
    forward, how, ones = convolution(draw, layer), layer.options, [1] * len(layer.taps)
    geometry = [layer.stride] * len(ones), how["padding"], ones, False, [0] * len(ones)

    def with_dy(step: int) -> Any:
        x, weight, bias = forward.arguments(step)
        sides = zip(x.shape[2:], layer.taps, how["padding"], strict=True)
        size = [(side + 2 * padding - taps) // layer.stride + 1 for side, taps, padding in sides]
        return draw.images(len(x), len(weight), *size, last=layer.last), x, weight, bias

    def peer(dy: Any, x: Any, weight: Any, bias: Any) -> Any:
        return torch.ops.aten.convolution_backward.default(
            dy, x, weight, bias.shape, *geometry, x.shape[1], [True] * 3
        )

    ours = functools.partial(pk.depthwise_conv_backward, **how)
    return RandomCall(forward.label, with_dy, ours, {"PyTorch": peer})


def formula(draw: Draw, name: str, shape: Sequence[int], form: str) -> RandomCall:
    ours, peer = FORMULAS[name]

    def arrays(step: int) -> Any:
        own = shape[0] + step, *shape[1:]
        others = {
            "dense": lambda: draw.floats(*own),
            "broadcast": lambda: draw.floats(*[n if at % 2 else 1 for at, n in enumerate(own)]),
            "transposed": lambda: draw.floats(*own[::-1]).permute(*reversed(range(len(own)))),
            "stepped": lambda: draw.floats(*own, 2)[..., 0],
        }
        pair = draw.floats(*own), others[form]()
        return [each.round_().bool() for each in pair] if name == "logical_and" else pair

    return RandomCall(f"{name}, {named(shape)}, y {form}", arrays, ours, everywhere(peer))


def power(draw: Draw, size: int, exponent: float) -> RandomCall:
    return RandomCall(
        f"x ** {exponent}, {size}",
        lambda step: (draw.floats(size + step),),
        lambda x: _POWER(x, exponent),
        everywhere(lambda xp, x: x**exponent),
    )


def quotient(draw: Draw, size: int, divisor: int) -> RandomCall:
    return RandomCall(
        f"x // {divisor}, {size}",
        lambda step: (draw.integers(1 << 20, size + step, dtype=draw.dtype),),
        lambda x: _QUOTIENT(x, divisor),
        everywhere(lambda xp, x: x // divisor),
    )


def repeating(
    draw: Draw, shape: Sequence[int], axis: int, most: int, *, is_uniform: bool = False
) -> RandomCall:
    def arrays(step: int) -> Any:
        x = draw.floats(shape[0] + step, *shape[1:])
        return (x,) if is_uniform else (x, draw.integers(most, x.shape[axis]))

    counts = f"{most // 2 + 1} times" if is_uniform else f"counts below {most}"
    label = f"{named(shape)}, axis {axis}, {counts}"
    return repeating_of(label, arrays, axis, most // 2 + 1)


def repeating_of(label: str, arrays: Function, axis: int, times: int = 1) -> RandomCall:
    """`times` serves if `arrays` gives no counts."""

    def along(function: Function) -> Function:
        return lambda x, counts=times: function(x, counts, axis)

    peers = {"PyTorch": along(torch.repeat_interleave), "NumPy": along(np.repeat)}
    return RandomCall(label, arrays, along(pk.repeat_interleave), peers)


def categorical(
    draw: Draw, rows: int, length: int, samples: int, *, replacement: bool
) -> RandomCall:
    def is_right(found: torch.Tensor, expected: torch.Tensor) -> bool:
        are_distinct = replacement or bool(found.sort().values.diff().all())
        return found.shape == expected.shape and are_distinct and bool((found >= 0).all())

    def sampling(function: Function) -> Function:
        return lambda x, count=samples: function(x, count, replacement=replacement)

    draw.dtype = torch.float32
    return RandomCall(
        f"{samples} of {rows}x{length}{', with replacement' * replacement}",
        lambda step: (draw.floats(rows, length + step) + 0.01,),
        sampling(pk.categorical),
        {"PyTorch": sampling(torch.multinomial)},
        is_right,
    )


def mostly_agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    """Ties between two nearest pixels may fall either way, and 8-bit pixels may be a level off."""
    tolerance = 1e-3 if found.is_floating_point() else 1
    return bool((found.float() - expected.float()).abs().median() <= tolerance)


def resizing(
    draw: Draw, shape: Sequence[int], size: tuple[int, int], method: str, *, last: bool
) -> RandomCall:

    def peer(x: torch.Tensor) -> torch.Tensor:
        if method == "nearest":
            return F.interpolate(x, size, mode="nearest-exact")
        shrinks = size[0] < x.shape[2] or size[1] < x.shape[3]
        return F.interpolate(x, size, mode=method, antialias=shrinks or method == "bicubic")

    draw.dtype = torch.float32
    return RandomCall(
        f"{named(shape)} {'NHWC' if last else 'NCHW'} to {named(size)}, {method}",
        lambda step: (draw.images(*shape[:3], shape[3] + step, last=last),),
        lambda x: pk.resize(x, size, method=method, data_format="channels_first"),
        {"PyTorch": peer},
        mostly_agree,
    )


def normalizing(draw: Draw, shape: Sequence[int], *, last: bool) -> RandomCall:
    """The mean changes at each step too."""

    def arrays(step: int) -> Any:
        return draw.images(*shape[:3], shape[3] + step, last=last), (0.4 + step / 100, 0.5, 0.6)

    def peer(x: torch.Tensor, mean: Any) -> torch.Tensor:
        return (x - x.new_tensor(mean).view(3, 1, 1)).div_(0.25)

    label = f"{named(shape)} {'NHWC' if last else 'NCHW'}"
    return RandomCall(label, arrays, lambda x, mean: pk.normalize(x, mean, 0.25), {"PyTorch": peer})

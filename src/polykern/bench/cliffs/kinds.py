"""The kinds of random call, each beside its obvious peer in every library that has one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import polykern as pk
from polykern import lang as kl
from polykern.bench.cliffs.draws import Draw, Function, RandomCall, named

KINDS: list[Callable[[Draw], RandomCall]] = []

_MOST_PRODUCTS = 64
"""For each element, on average, so that a large filter gets a smaller image."""


def _kind(make: Callable[[Draw], RandomCall]) -> Callable[[Draw], RandomCall]:
    KINDS.append(make)
    return make


def _everywhere(function: Function) -> dict[str, Function]:
    """For a peer that takes its library's module first."""

    def in_jax(*arrays: Any) -> Any:
        return function(arrays[0].__array_namespace__(), *arrays)

    partial = functools.partial
    return {"PyTorch": partial(function, torch), "NumPy": partial(function, np), "JAX": in_jax}


def _layer(draw: Draw) -> tuple[str, Callable[[int], Any], dict[str, Any]]:
    """Its label, its x, weight and bias at each step, and its options."""
    rank, last = draw.one(1, 2, 2, 2, 3), draw.one(False, True)
    sides = [(3, 4, 15, 31, draw.size(2, 256)), (3, 3, 5, 7, draw.size(1, 16)), (3,)][rank - 1]
    taps = [draw.one(*sides)] * rank
    if rank == 2 and draw.random() < 0.15:
        taps = draw.sample([draw.size(3, 71), 1], 2)
    stride, multiplier = draw.one(1, 1, 1, 2, 2, max(min(taps) // 2, 1)), draw.one(1, 1, 1, 2, 8)
    draw.elements //= multiplier * math.ceil(math.prod(taps) / _MOST_PRODUCTS)
    batch, channels, *size = draw.shape(1, 2, *[max(side, 4) for side in taps])
    weight = draw.floats(channels * multiplier, 1, *taps)
    bias = draw.floats(len(weight))

    def arrays(step: int) -> Any:
        return draw.images(batch, channels, *size[:-1], size[-1] + step, last=last), weight, bias

    label = f"{named([batch, channels, *size])} {'NHWC' if last else 'NCHW'}, {named(taps)}"
    label += f", stride {stride}" * (stride > 1) + f", multiplier {multiplier}" * (multiplier > 1)
    return label, arrays, {"stride": stride, "padding": tuple(side // 2 for side in taps)}


def _convolved(x: Any, weight: Any, bias: Any, **how: Any) -> Any:
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    return convolve(x, weight, bias, groups=x.shape[1], **how)


@_kind
def depthwise_conv(draw: Draw) -> RandomCall:
    label, arrays, how = _layer(draw)

    def in_jax(x: Any, weight: Any, bias: Any) -> Any:
        from jax.lax import conv_general_dilated

        strides, pads = [how["stride"]] * (x.ndim - 2), [(n, n) for n in how["padding"]]
        y = conv_general_dilated(x, weight, strides, pads, feature_group_count=x.shape[1])
        return y + bias.reshape(-1, *[1] * len(pads))

    peers: dict[str, Function] = {"PyTorch": functools.partial(_convolved, **how), "JAX": in_jax}
    return RandomCall(label, arrays, functools.partial(pk.depthwise_conv, **how), peers)


@_kind
def depthwise_conv_backward(draw: Draw) -> RandomCall:
    label, arrays, how = _layer(draw)

    def with_dy(step: int) -> Any:
        given = arrays(step)
        return pk.depthwise_conv(*given, **how).cos(), *given

    def peer(dy: Any, x: Any, weight: Any, bias: Any) -> Any:
        ones = [1] * (x.ndim - 2)
        geometry = [how["stride"]] * len(ones), how["padding"], ones, False, [0] * len(ones)
        return torch.ops.aten.convolution_backward.default(
            dy, x, weight, bias.shape, *geometry, x.shape[1], [True] * 3
        )

    ours = functools.partial(pk.depthwise_conv_backward, **how)
    return RandomCall(label, with_dy, ours, {"PyTorch": peer})


@_kind
def depthwise_conv_transpose(draw: Draw) -> RandomCall:
    draw.elements //= 4
    shape, side, last = draw.shape(1, 2, 2, 2), draw.one(2, 3, 4), draw.one(False, True)
    weight = draw.floats(shape[1], 1, side, side)
    return RandomCall(
        f"{named(shape)} {'NHWC' if last else 'NCHW'}, {side}x{side}, stride 2",
        lambda step: (draw.images(*shape[:3], shape[3] + step, last=last), weight),
        functools.partial(pk.depthwise_conv_transpose, stride=2),
        {"PyTorch": functools.partial(F.conv_transpose2d, stride=2, groups=shape[1])},
    )


@_kind
def depthwise_conv_step(draw: Draw) -> RandomCall:
    draw.elements //= 4
    (batch, channels), taps = draw.shape(1, 16), draw.one(2, 3, 4)
    weight = draw.floats(channels, 1, taps)

    def arrays(step: int) -> Any:
        state = draw.floats(batch + step, channels, taps - 1)
        return draw.floats(batch + step, channels), state, weight

    def peer(xp: Any, x: Any, state: Any, weight: Any) -> Any:
        window = xp.concat([state, x[..., None]], axis=-1)
        return (window * weight[:, 0]).sum(-1), window[..., 1:]

    label = f"{batch}x{channels}, {taps} taps"
    return RandomCall(label, arrays, pk.depthwise_conv_step, _everywhere(peer))


_FORMULAS: dict[str, tuple[Function, Function]] = {
    "x * y + 1": (pk.elementwise(lambda x, y: x * y + 1), lambda xp, x, y: x * y + 1),
    "tanh(x) * y": (pk.elementwise(lambda x, y: kl.tanh(x) * y), lambda xp, x, y: xp.tanh(x) * y),
    "logical_and": (pk.logical_and, lambda xp, x, y: xp.logical_and(x, y)),
}
_POWER, _QUOTIENT = pk.elementwise(lambda x, n: x**n), pk.elementwise(lambda x, n: x // n)


@_kind
def elementwise(draw: Draw) -> RandomCall:
    name, shape = draw.one(*_FORMULAS), draw.shape(*[2] * draw.one(1, 2, 2, 3, 4, 6))
    form = draw.one("dense", "dense", "broadcast", "transposed", "stepped")
    ours, peer = _FORMULAS[name]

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

    return RandomCall(f"{name}, {named(shape)}, y {form}", arrays, ours, _everywhere(peer))


@_kind
def elementwise_with_a_number(draw: Draw) -> RandomCall:
    size, number = draw.elements, draw.one(2, 3, 7, 0.5, 2.5)
    if isinstance(number, int) and draw.one(False, True):
        return RandomCall(
            f"int32 // {number}, {size}",
            lambda step: (draw.integers(1 << 20, size + step, dtype=torch.int32),),
            lambda x: _QUOTIENT(x, number),
            _everywhere(lambda xp, x: x // number),
        )
    return RandomCall(
        f"x ** {number}, {size}",
        lambda step: (draw.floats(size + step),),
        lambda x: _POWER(x, number),
        _everywhere(lambda xp, x: x**number),
    )


@_kind
def norm(draw: Draw) -> RandomCall:
    name, last = draw.one("layer", "rms", "batch", "group"), draw.one(False, True)
    if name in ("layer", "rms"):
        rows, width = draw.shape(2, 8)
        weight, peer = draw.floats(width), getattr(F, f"{name}_norm")
        return RandomCall(
            f"{name}, {rows}x{width}",
            lambda step: (draw.floats(rows + step, width), weight),
            getattr(pk, f"{name}_norm"),
            {"PyTorch": lambda x, weight: peer(x, (width,), weight, eps=1e-6)},
        )
    batch, groups, height, width = draw.shape(2, 2, 2, 2)
    groups = math.ceil(groups / 2)
    weight = draw.floats(2 * groups)
    calls: dict[str, Function] = {
        "batch": lambda of, x, weight: of.batch_norm(x, None, None, weight, training=True),
        "group": lambda of, x, weight: of.group_norm(x, groups, weight),
    }
    return RandomCall(
        f"{name}, {named([batch, 2 * groups, height, width])} {'NHWC' if last else 'NCHW'}",
        lambda step: (draw.images(batch, 2 * groups, height, width + step, last=last), weight),
        functools.partial(calls[name], pk),
        {"PyTorch": functools.partial(calls[name], F)},
    )


@_kind
def repeat_interleave(draw: Draw) -> RandomCall:
    most, is_uniform = draw.one(2, 4, 10, 40), draw.random() < 0.3
    draw.elements //= most // 2
    shape = draw.shape(*[2] * draw.one(1, 2, 2, 3))
    axis = draw.randrange(len(shape))

    def arrays(step: int) -> Any:
        x = draw.floats(shape[0] + step, *shape[1:])
        return (x,) if is_uniform else (x, draw.integers(most, x.shape[axis]))

    def repeating(function: Function) -> Function:
        return lambda x, counts=most // 2 + 1: function(x, counts, axis)

    peers = {"PyTorch": repeating(torch.repeat_interleave), "NumPy": repeating(np.repeat)}
    counts = f"{most // 2 + 1} times" if is_uniform else f"counts below {most}"
    label = f"{named(shape)}, axis {axis}, {counts}"
    return RandomCall(label, arrays, repeating(pk.repeat_interleave), peers)


@_kind
def categorical(draw: Draw) -> RandomCall:
    (rows, length), replacement = draw.shape(1, 4), draw.one(False, True)
    samples = draw.one(1, draw.size(1, draw.elements // rows if replacement else length))

    def is_right(found: torch.Tensor, expected: torch.Tensor) -> bool:
        are_distinct = replacement or bool(found.sort().values.diff().all())
        return found.shape == expected.shape and are_distinct and bool((found >= 0).all())

    def sampling(function: Function) -> Function:
        return functools.partial(function, num_samples=samples, replacement=replacement)

    return RandomCall(
        f"{samples} of {rows}x{length}{', with replacement' * replacement}",
        lambda step: (draw.floats(rows, length + step, dtype=torch.float32) + 0.01,),
        sampling(pk.categorical),
        {"PyTorch": sampling(torch.multinomial)},
        is_right,
    )


@_kind
def multinomial(draw: Draw) -> RandomCall:
    draw.elements //= 16
    (rows, length), trials = draw.shape(1, 2), draw.size(1, 1000 if draw.device == "cpu" else 20)

    def peer(pvals: torch.Tensor) -> Any:
        return torch.distributions.Multinomial(trials, pvals, validate_args=False).sample()

    return RandomCall(
        f"{trials} trials, {rows}x{length}",
        lambda step: (draw.floats(rows + step, length, dtype=torch.float64).softmax(-1),),
        functools.partial(pk.multinomial, trials),
        {"PyTorch": peer, "NumPy": functools.partial(np.random.default_rng().multinomial, trials)},
        lambda found, expected: bool((found.sum(-1) == expected.sum(-1)).all()),
    )


@_kind
def resize(draw: Draw) -> RandomCall:
    channels, last = draw.one(1, 3, 3, 4), draw.one(False, True)
    draw.elements //= channels
    (height, width), method = draw.shape(8, 8), draw.one("bilinear", "bicubic", "nearest")
    factor = draw.one(1, 0.5, 2, draw.uniform(0.1, 1.5), 0.02)
    size = max(round(height * factor), 4), max(round(width * factor), 4)
    how: Any = {"mode": "nearest-exact"}
    if method != "nearest":
        how = {"mode": method, "antialias": True}

    def is_right(found: torch.Tensor, expected: torch.Tensor) -> bool:
        """Ties between two nearest pixels may fall either way."""
        return bool((found - expected).abs().median() < 1e-3)

    draw.dtype = torch.float32
    return RandomCall(
        f"{named([channels, height, width])} {'HWC' if last else 'CHW'} to {named(size)}, {method}",
        lambda step: (draw.images(1, channels, height, width + step, last=last),),
        lambda x: pk.resize(x, size, method=method, data_format="channels_first"),
        {"PyTorch": lambda x: F.interpolate(x, size, **how)},
        is_right,
    )


@_kind
def to_tensor(draw: Draw) -> RandomCall:
    draw.elements //= 3
    height, width = draw.shape(8, 8)
    return RandomCall(
        f"{height}x{width}x3",
        lambda step: (draw.integers(256, height, width + step, 3, dtype=torch.uint8),),
        pk.to_tensor,
        {
            "PyTorch": lambda x: x.permute(2, 0, 1).contiguous().float().div_(255),
            "NumPy": lambda x: np.ascontiguousarray(x.transpose(2, 0, 1), np.float32) / 255,
        },
    )


@_kind
def normalize(draw: Draw) -> RandomCall:
    draw.elements //= 3
    (batch, height, width), last = draw.shape(1, 8, 8), draw.one(False, True)

    def arrays(step: int) -> Any:
        mean = 0.4 + step / 100, 0.5, 0.6
        return draw.images(batch, 3, height, width + step, last=last), mean

    def peer(x: torch.Tensor, mean: Any) -> torch.Tensor:
        return (x - x.new_tensor(mean).view(3, 1, 1)).div_(0.25)

    label = f"{named([batch, 3, height, width])} {'NHWC' if last else 'NCHW'}"
    return RandomCall(label, arrays, lambda x, mean: pk.normalize(x, mean, 0.25), {"PyTorch": peer})

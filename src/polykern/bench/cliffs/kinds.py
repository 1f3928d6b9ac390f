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
from polykern.bench.cliffs import calls
from polykern.bench.cliffs.draws import Draw, Function, RandomCall, named

KINDS: list[Callable[[Draw], RandomCall]] = []

_MOST_PRODUCTS = 64
"""For each element, on average, so that a large filter gets a smaller image."""


def _kind(make: Callable[[Draw], RandomCall]) -> Callable[[Draw], RandomCall]:
    KINDS.append(make)
    return make


def _layer(draw: Draw) -> calls.Layer:
    rank, last = draw.one(1, 2, 2, 2, 3), draw.one(False, True)
    sides = [(3, 4, 15, 31, draw.size(2, 256)), (3, 3, 5, 7, draw.size(1, 16)), (3,)][rank - 1]
    taps = [draw.one(*sides)] * rank
    if rank == 2 and draw.random() < 0.15:
        taps = draw.sample([draw.size(3, 71), 1], 2)
    stride, multiplier = draw.one(1, 1, 1, 2, 2, max(min(taps) // 2, 1)), draw.one(1, 1, 1, 2, 8)
    draw.elements //= multiplier * math.ceil(math.prod(taps) / _MOST_PRODUCTS)
    shape = draw.shape(1, 2, *[max(side, 4) for side in taps])
    return calls.Layer(shape, taps, stride, multiplier, last)


@_kind
def depthwise_conv(draw: Draw) -> RandomCall:
    return calls.convolution(draw, _layer(draw))


@_kind
def depthwise_conv_backward(draw: Draw) -> RandomCall:
    return calls.convolution_backward(draw, _layer(draw))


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
    return RandomCall(label, arrays, pk.depthwise_conv_step, calls.everywhere(peer))


@_kind
def elementwise(draw: Draw) -> RandomCall:
    name, shape = draw.one(*calls.FORMULAS), draw.shape(*[2] * draw.one(1, 2, 2, 3, 4, 6))
    form = draw.one("dense", "dense", "broadcast", "transposed", "stepped")
    return calls.formula(draw, name, shape, form)


@_kind
def elementwise_with_a_number(draw: Draw) -> RandomCall:
    number = draw.one(2, 3, 7, 0.5, 2.5)
    if isinstance(number, int) and draw.one(False, True):
        draw.dtype = draw.one(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
        return calls.quotient(draw, draw.elements, number)
    return calls.power(draw, draw.elements, number)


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
    norms: dict[str, Function] = {
        "batch": lambda of, x, weight: of.batch_norm(x, None, None, weight, training=True),
        "group": lambda of, x, weight: of.group_norm(x, groups, weight),
    }
    return RandomCall(
        f"{name}, {named([batch, 2 * groups, height, width])} {'NHWC' if last else 'NCHW'}",
        lambda step: (draw.images(batch, 2 * groups, height, width + step, last=last), weight),
        functools.partial(norms[name], pk),
        {"PyTorch": functools.partial(norms[name], F)},
    )


@_kind
def repeat_interleave(draw: Draw) -> RandomCall:
    most, is_uniform = draw.one(2, 4, 10, 40), draw.random() < 0.3
    draw.elements //= most // 2
    shape = draw.shape(*[2] * draw.one(1, 2, 2, 3))
    return calls.repeating(draw, shape, draw.randrange(len(shape)), most, is_uniform=is_uniform)


@_kind
def categorical(draw: Draw) -> RandomCall:
    (rows, length), replacement = draw.shape(1, 4), draw.one(False, True)
    samples = draw.one(1, draw.size(1, draw.elements // rows if replacement else length))
    return calls.categorical(draw, rows, length, samples, replacement=replacement)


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
    return calls.resizing(draw, (1, channels, height, width), size, method, last=last)


@_kind
def to_tensor(draw: Draw) -> RandomCall:
    draw.elements //= 3
    height, width = draw.shape(8, 8)
    draw.dtype = torch.uint8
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
    batch, height, width = draw.shape(1, 8, 8)
    return calls.normalizing(draw, (batch, 3, height, width), last=draw.one(False, True))

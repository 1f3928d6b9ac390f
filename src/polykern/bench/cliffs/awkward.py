"""Chosen calls that general kernels and planners find hard, and that random ones seldom hit."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import polykern as pk
from polykern.bench.cliffs import calls
from polykern.bench.cliffs.calls import Layer
from polykern.bench.cliffs.draws import Draw, Function, RandomCall, named
from polykern.torch import accelerate

_AFFINE = pk.elementwise(lambda x, *, terms: x * terms[0] + terms[1])
_SUM = pk.elementwise(lambda x, y: x + y)


class Awkward(NamedTuple):
    kind: str
    make: Callable[[Draw], RandomCall]
    library: str
    is_new: bool
    dtype: torch.dtype

    def runs_on(self, device: str) -> bool:
        """On a GPU, PyTorch stands in for NumPy."""
        if device != "cpu":
            return self.library in ("PyTorch", "NumPy")
        return self.library != "JAX" or importlib.util.find_spec("jax") is not None


CALLS: list[Awkward] = []


def _add(
    kind: str,
    make: Function,
    *arguments: Any,
    peer: str = "PyTorch",
    new: bool = False,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> None:
    CALLS.append(Awkward(kind, lambda draw: make(draw, *arguments, **options), peer, new, dtype))


def _module(draw: Draw, shape: tuple[int, int, int], taps: int, *, last: bool) -> RandomCall:
    channels = shape[1]
    stock = nn.Conv1d(channels, channels, taps, padding=taps // 2, groups=channels)
    stock.requires_grad_(False).to(draw.device)
    return RandomCall(
        f"Conv1d, {named(shape)}{' transposed' * last}, {taps}",
        lambda step: (draw.images(*shape[:2], shape[2] + step, last=last),),
        accelerate(copy.deepcopy(stock)),
        {"PyTorch": stock},
    )


def _gradients_of_examples(draw: Draw) -> RandomCall:
    def mapped(convolve: Function) -> Function:
        def loss(weight: Any, x: Any) -> Any:
            return convolve(x[None], weight, None, padding=1).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))

    return RandomCall(
        "vmap(grad), 32x16x14x14, 3x3",
        lambda step: (draw.floats(16, 1, 3, 3), draw.floats(32, 16, 14, 14)),
        mapped(pk.depthwise_conv),
        {"PyTorch": mapped(calls.convolved)},
    )


def _changing_tuple(draw: Draw) -> RandomCall:
    return RandomCall(
        "x * a + b, 4096, a new tuple (a, b)",
        lambda step: (draw.floats(4096), (0.5 + step, 1.5 + step)),
        lambda x, terms: _AFFINE(x, terms=terms),
        {"PyTorch": lambda x, terms: x * terms[0] + terms[1]},
    )


def _ten_axes(draw: Draw) -> RandomCall:
    return RandomCall(
        "x + y, ten axes of 4, y transposed",
        lambda step: (draw.floats(*[4] * 10), draw.floats(*[4] * 10).permute(*range(9, -1, -1))),
        _SUM,
        calls.everywhere(lambda xp, x, y: x + y),
    )


def _changing_scale(draw: Draw) -> RandomCall:
    return RandomCall(
        "64x64x3, a new scale",
        lambda step: (draw.integers(256, 64, 64, 3, dtype=torch.uint8), 1 / (200 + step)),
        lambda x, scale: pk.to_tensor(x, scale=scale),
        {"PyTorch": lambda x, scale: x.permute(2, 0, 1).contiguous().float().mul_(scale)},
    )


def _changing_samples(draw: Draw) -> RandomCall:
    call = calls.categorical(draw, 4, 1000, 1, replacement=True)
    return call._replace(
        label="a new count of 4x1000, with replacement",
        arguments=lambda step: (*call.arguments(0), 2 + step),
    )


def _mapped_sampling(draw: Draw) -> RandomCall:
    def mapped(logits: Any, *, is_ours: bool) -> Any:
        import jax

        def ours(key: Any, row: Any) -> Any:
            return pk.categorical(row, logits=True, seed=key, check=False)[0]

        keys = jax.random.split(jax.random.key(0), len(logits))
        return jax.vmap(ours if is_ours else jax.random.categorical)(keys, logits)

    return RandomCall(
        "jit(vmap), 1 of 1000x6",
        lambda step: (draw.floats(1000, 6),),
        functools.partial(mapped, is_ours=True),
        {"JAX": functools.partial(mapped, is_ours=False)},
        lambda found, expected: found.unique().equal(expected.unique()),
    )


def _changing_width(draw: Draw) -> RandomCall:
    def arrays(step: int) -> Any:
        return draw.floats(500, 2 + step), draw.integers(4, 500)

    return calls.repeating_of("500 rows of a new width, counts below 4", arrays, 0)


def _short_last_axis(draw: Draw) -> RandomCall:
    def arrays(step: int) -> Any:
        return draw.floats(100_000, 3), torch.arange(1, 4, device=draw.device)

    return calls.repeating_of("100000x3, axis 1, counts 1, 2 and 3", arrays, 1)


def _picture(draw: Draw, shape: tuple[int, ...], size: tuple[int, int], method: str) -> RandomCall:
    def in_opencv(x: Any) -> Any:
        import cv2

        cv2.setNumThreads(torch.get_num_threads())
        flags = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}
        return cv2.resize(x, size[::-1], interpolation=flags[method])

    return RandomCall(
        f"{named(shape)} to {named(size)}, {method}",
        lambda step: (draw.integers(256, *shape, dtype=torch.uint8),),
        functools.partial(pk.resize, size=size, method=method, convention="opencv"),
        {"OpenCV": in_opencv},
        calls.mostly_agree,
    )


def _thumbnail(draw: Draw) -> RandomCall:
    from PIL import Image

    pixels = draw.integers(256, 2000, 3000, 3, dtype=torch.uint8).numpy()
    picture = Image.fromarray(pixels)
    return RandomCall(
        "2000x3000x3 to 8x8, lanczos",
        lambda step: (),
        lambda: pk.resize(pixels, (8, 8), method="lanczos"),
        {"Pillow": lambda: np.asarray(picture.resize((8, 8), Image.Resampling.LANCZOS))},
    )


for _layer in (
    Layer((1, 2, 48_000), (512,), 128, 64, is_padded=False),
    Layer((1, 8, 128, 128), (71, 1)),
    Layer((4, 64, 64, 64), (16, 16), 16, last=True, is_padded=False),
    Layer((64, 256, 24), (255,)),
    Layer((8, 16, 4096), (129,), multiplier=8),
):
    _add("depthwise_conv", calls.convolution, _layer)
    _add("depthwise_conv_backward", calls.convolution_backward, _layer)
_add("depthwise_conv", _gradients_of_examples)
_add("accelerate", _module, (1, 512, 200), 31, last=False, new=True)
_add("accelerate", _module, (1, 1536, 2048), 4, last=True)

_add("elementwise", calls.formula, "logical_and", (20, 30), "dense", new=True)
_add("elementwise", calls.formula, "tanh(x) * y", (20, 30), "dense", new=True)
_add("elementwise", _changing_tuple, new=True)
_add("elementwise", _ten_axes, peer="NumPy")
_add("elementwise", calls.power, 1 << 20, 2)
for _dtype in (torch.int8, torch.int16, torch.int32):
    _add("elementwise", calls.quotient, 1 << 20, 7, peer="NumPy", dtype=_dtype)

_add("repeat_interleave", calls.repeating, (700_000,), 0, 10)
_add("repeat_interleave", calls.repeating, (2048,), 0, 4, new=True)
_add("repeat_interleave", _changing_width, new=True)
_add("repeat_interleave", _short_last_axis, peer="NumPy")

_add("categorical", calls.categorical, 4, 100, 1, replacement=False, new=True)
_add("categorical", _changing_samples, new=True)
_add("categorical", calls.categorical, 1, 100_000, 100_000, replacement=False)
_add("categorical", calls.categorical, 1, 10, 100_000, replacement=True)
_add("categorical", _mapped_sampling, peer="JAX")

_add("normalize", calls.normalizing, (1, 3, 32, 32), last=False, new=True)
_add("to_tensor", _changing_scale, new=True, dtype=torch.uint8)
_add("resize", calls.resizing, (8, 256, 14, 14), (28, 28), "bilinear", last=True)
_add("resize", _thumbnail, peer="Pillow", dtype=torch.uint8)
for _resize in (
    ((480, 640, 3), (480, 640), "bilinear"),
    ((480, 640, 3), (960, 1280), "nearest"),
    ((1080, 1920, 3), (224, 224), "nearest"),
    ((1080, 1920), (540, 960), "bilinear"),
):
    _add("resize", _picture, *_resize, peer="OpenCV", dtype=torch.uint8)

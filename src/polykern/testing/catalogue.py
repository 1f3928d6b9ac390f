"""Example calls of polykern's own operators.

Each function's first example is its usual call. Those after it reach its other kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import polykern as pk
from polykern import lang as kl
from polykern.core.dtypes import FLOATS, KERNEL_DTYPES
from polykern.ops import register_all
from polykern.runtime.operators import REGISTRY
from polykern.testing.cases import LAYOUTS, Case, Draw
from polykern.testing.conformance import Sample
from polykern.testing.samples import Example

register_all()

CATALOGUE: list[Example] = []

_last = LAYOUTS["channels_last"]


def _add(function: Callable[..., Any], *samples: Sample, dtypes: Any = None) -> None:
    dtypes = dtypes or getattr(REGISTRY.get(function.__name__), "dtypes", FLOATS)
    CATALOGUE.extend(Example(function, sample, dtypes, (12,)) for sample in samples)


# Depthwise convolution


def _layer(
    draw: Draw, size: int, *, taps: tuple[int, ...] = (3, 3), last: bool = False, **options: Any
) -> Case:
    x = draw(2, 8, *[size] * len(taps))
    return Case(_last(x) if last else x, draw(8, 1, *taps), draw(8), padding="same", **options)


def _with_dy(draw: Draw, layer: Case) -> Case:
    x, stride = layer.arguments[0], layer.options.get("stride", 1)
    dy = np.empty_like(x, shape=(*x.shape[:2], *(-(-size // stride) for size in x.shape[2:])))
    dy[...] = draw(*dy.shape)
    return Case(dy, *layer.arguments, **layer.options)


def _backward(layer: Any, draw: Draw, size: int) -> Case:
    return _with_dy(draw, layer(draw, size))


def _grad_input(draw: Draw, size: int) -> Case:
    dy, x, weight, _ = (case := _backward(_layer, draw, size)).arguments
    return Case(dy, weight, x.shape, **case.options)


def _grad_weight(draw: Draw, size: int) -> Case:
    dy, x, weight, _ = (case := _backward(_layer, draw, size)).arguments
    return Case(x, dy, weight.shape, **case.options)


def _transpose_backward(draw: Draw, size: int) -> Case:
    layer = _layer(draw, size, stride=2)
    return Case(draw(2, 8, 2 * size, 2 * size), *layer.arguments, **layer.options)


def _causal(draw: Draw, size: int, *, last: bool = False) -> Case:
    x, ids = draw(2, 8, size), np.tile(np.arange(size, dtype=np.int32) // 5, (2, 1))
    options = {"seq_idx": ids, "initial_state": draw(2, 8, 3), "activation": "silu", "check": False}
    return Case(_last(x) if last else x, draw(8, 1, 4), draw(8), **options)


def _causal_backward(draw: Draw, size: int, *, last: bool = False) -> Case:
    dy, *arguments = (case := _with_dy(draw, _causal(draw, size, last=last))).arguments
    return Case(dy, draw(2, 8, 3), *arguments, **case.options)


def _step(draw: Draw, size: int) -> tuple[Any, ...]:
    return draw(2, size), draw(2, size, 3), draw(size, 1, 4), draw(size)


def _step_backward(draw: Draw, size: int) -> tuple[Any, ...]:
    return draw(2, size), draw(2, size, 3), *_step(draw, size)


_LAYERS: list[Sample] = [
    _layer,
    partial(_layer, last=True),
    partial(_layer, last=True, taps=(5, 5), stride=2),
    partial(_layer, taps=(7, 7)),
    partial(_layer, taps=(7, 7), last=True),
    partial(_layer, taps=(13, 13), last=True),
    partial(_layer, taps=(4,), activation="silu"),
    partial(_layer, taps=(3, 3, 3)),
    partial(_layer, stride=9),
]

_add(pk.depthwise_conv, *_LAYERS)
_add(pk.depthwise_conv_backward, *(partial(_backward, layer) for layer in _LAYERS))
_add(pk.depthwise_conv_grad_input, _grad_input)
_add(pk.depthwise_conv_grad_weight, _grad_weight)
_add(pk.depthwise_conv_transpose, partial(_layer, stride=2))
_add(pk.depthwise_conv_transpose_backward, _transpose_backward)
_add(pk.depthwise_conv_causal, _causal, partial(_causal, last=True))
_add(pk.depthwise_conv_causal_backward, _causal_backward, partial(_causal_backward, last=True))
_add(pk.depthwise_conv_step, lambda draw, size: Case(*_step(draw, size), inplace=True), _step)
_add(pk.depthwise_conv_step_backward, _step_backward)


# Norms


def _norm(name: str, draw: Draw, size: int, *, added: bool = False, **options: Any) -> Case:
    leading: list[Any]
    if name in ("layer_norm", "rms_norm"):
        x, leading = draw(5, 8 * size), []
    else:
        x, leading = _last(draw(2, 8, size, size)), [2]
    channels = x.shape[1]
    if name == "batch_norm":
        frozen = [draw(channels), draw(channels, low=0.5, high=2)]
        leading = [None, None] if options.get("training") else frozen
    parameters = [draw(channels) for _ in range(1 if name == "rms_norm" else 2)]
    return Case(x, *leading, *parameters, **options, **({"residual": x + 1} if added else {}))


def _norm_backward(forward: Any, draw: Draw, size: int) -> Case:
    case = forward(draw, size)
    dy = np.empty_like(case.arguments[0])
    dy[...] = draw(*dy.shape)
    return Case(dy, *case.arguments, **case.options)


for _name in ("batch_norm", "layer_norm", "rms_norm", "group_norm"):
    _modes: list[Any] = [{"training": True}, {}] if _name == "batch_norm" else [{}]
    _norms = [partial(_norm, _name, **mode) for mode in _modes]
    _add(getattr(pk, _name), *_norms, *(partial(norm, added=True) for norm in _norms))
    _add(getattr(pk, f"{_name}_backward"), *(partial(_norm_backward, norm) for norm in _norms))


# Elementwise functions


@pk.elementwise
def elementwise(x: Any, y: Any) -> Any:
    return kl.where(x < y, x, y) * y


def _pair(draw: Draw, size: int) -> tuple[Any, ...]:
    return draw(3, size), draw(3, size)


def _broadcast_pair(draw: Draw, size: int) -> tuple[Any, ...]:
    return draw(3, size), draw(size)


def _crossed_pair(draw: Draw, size: int) -> tuple[Any, ...]:
    return draw(6 * size, 6 * size), draw(6 * size, 6 * size).T


_add(elementwise, _pair, dtypes=KERNEL_DTYPES)
_add(elementwise, _broadcast_pair, _crossed_pair, dtypes=FLOATS)
for _function in (pk.logical_and, pk.logical_or, pk.logical_xor):
    _add(_function, _pair)
_add(pk.logical_not, lambda draw, size: draw(3, size))


# Repeating


def _counts(draw: Draw, size: int, dtype: Any = "int64") -> Any:
    return draw(size, dtype=dtype, low=0, high=4)


def _repeat(draw: Draw, size: int, axis: int = 1) -> Case:
    counts = _counts(draw, size)
    return Case(draw(size, size), counts, axis, output_size=int(counts.sum()), check=False)


def _repeat_grad(draw: Draw, size: int) -> Case:
    counts = _counts(draw, size)
    return Case(draw(3, int(counts.sum())), counts, 1, check=False)


def _to_index(draw: Draw, size: int) -> Case:
    counts = _counts(draw, size, draw.dtype)
    return Case(counts, output_size=int(counts.sum()), check=False)


_add(
    pk.repeat_interleave,
    _repeat,
    partial(_repeat, axis=0),
    lambda draw, size: (draw(3, size), 2, 1),
)
_add(pk.repeat_interleave_grad, _repeat_grad)
_add(pk.repeats_to_index, _to_index, lambda draw, size: _counts(draw, size, draw.dtype))


# Sampling


def _pvals(draw: Draw, size: int) -> Any:
    return draw(3, size, low=0, high=1 / (size + 1))


def _draws(draw: Draw, size: int, scale: int = 100, samples: int = 1, **options: Any) -> Case:
    return Case(draw(2, scale * size, low=0, high=1), samples, seed=1, **options)


_add(pk.check_pvals, _pvals)
_add(pk.multinomial, lambda draw, size: Case(1000, _pvals(draw, size), seed=1))
_add(
    pk.categorical,
    _draws,
    partial(_draws, scale=1),
    partial(_draws, scale=1, samples=3),
    partial(_draws, samples=100, replacement=True),
    partial(_draws, logits=True, temperature=0.7, top_k=20, top_p=0.9),
    partial(_draws, samples=5),
)
_add(
    pk.filtered_probabilities,
    lambda draw, size: Case(draw(2, 100 * size, low=0, high=1), top_k=20, top_p=0.9),
    lambda draw, size: Case(draw(2, size, low=0, high=1), logits=True, min_p=0.5),
)


# Images


def _image(draw: Draw, size: int) -> Any:
    return draw(size + 3, size, 3)


def _pipeline(images: Any) -> Case:
    return Case(images, (7, 9), scale=1 / 255, mean=(0.5, 0.4, 0.3), std=0.25)


_add(pk.to_tensor, _image)
_add(
    pk.normalize,
    lambda draw, size: (draw(3, 5, size), (0.5, 0.4, 0.3), 0.25),
    lambda draw, size: (_last(draw(2, 3, 5, size)), (0.5, 0.4, 0.3), 0.25),
)
_add(pk.normalize_grad, lambda draw, size: (draw(3, 5, size), 0.25))
_add(
    pk.resize,
    lambda draw, size: (_image(draw, size), (7, 9)),
    lambda draw, size: Case(_image(draw, size), (7, 9), method="nearest"),
)
_add(pk.resize_grad, lambda draw, size: (draw(7, 9, 3), (size + 3, size, 3)))
_add(
    pk.preprocess,
    lambda draw, size: _pipeline(_image(draw, size)),
    lambda draw, size: _pipeline([_image(draw, size), _image(draw, size + 5)]),
)
_add(
    pk.preprocess,
    lambda draw, size: Case(_image(draw, size), (7, 9), color=[("contrast", 1.5)]),
    dtypes=[kl.u8],
)
_add(pk.letterbox, lambda draw, size: Case(_image(draw, size), 9), dtypes=[kl.u8])

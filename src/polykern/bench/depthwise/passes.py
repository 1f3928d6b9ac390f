"""A layer's arrays, and its passes in polykern and in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from polykern.bench import timing
from polykern.bench.depthwise.shapes import Layer
from polykern.bench.tables import PASSES, WrongResultError
from polykern.ops.depthwise import api

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}

Pass = Callable[[torch.Tensor, torch.Tensor], Any]
"""Takes x and dy."""


class Problem(NamedTuple):
    layer: Layer
    layout: str
    weight: torch.Tensor
    inputs: list[tuple[torch.Tensor, torch.Tensor]]
    """Pairs of x and dy. On a GPU there are enough to overflow the cache."""

    @classmethod
    def draw(
        cls, layer: Layer, batch: int, dtype: torch.dtype, layout: str, device: str
    ) -> Problem:
        def random(first: int, channels: int, *size: int) -> torch.Tensor:
            if layout == "NHWC":
                return torch.randn(first, *size, channels, device=device, dtype=dtype).movedim(
                    -1, 1
                )
            return torch.randn(first, channels, *size, device=device, dtype=dtype)

        def pair() -> tuple[torch.Tensor, torch.Tensor]:
            whole = random(batch, layer.sliced_from or layer.channels, *[layer.size] * layer.rank)
            dy = random(batch, layer.features, *[layer.out] * layer.rank)
            return whole[:, -layer.channels :], dy

        nbytes = batch * layer.elements() * dtype.itemsize
        copies = timing.copies_beyond_cache(nbytes) if device == "cuda" else 1
        weight = random(layer.features, 1, *layer.taps)
        return cls(layer, layout, weight, [pair() for _ in range(copies)])

    def for_torch(self) -> Problem:
        """With dy as long as the result that PyTorch crops."""
        if not self.layer.causal:
            return self
        tails = [side for before in reversed(self.layer.before) for side in (0, before)]
        inputs = [(x, torch.nn.functional.pad(dy, tails)) for x, dy in self.inputs]
        return self._replace(inputs=inputs)

    def jobs(self, run: Pass) -> list[timing.Job]:
        return [functools.partial(run, *pair) for pair in self.inputs]


def polykern_passes(layer: Layer, weight: torch.Tensor) -> dict[str, Pass]:
    """The three passes, and "backward", which is both gradients in one call."""
    options: dict[str, Any] = layer.geometry | ({"padding": "causal"} if layer.causal else {})
    if layer.transposed:
        return {
            "forward": lambda x, dy: api.depthwise_conv_transpose(x, weight, **options),
            "dx": lambda x, dy: api.depthwise_conv(dy, weight, **options),
            "dw": lambda x, dy: api.depthwise_conv_grad_weight(dy, x, weight.shape, **options),
        }
    return {
        "forward": lambda x, dy: api.depthwise_conv(x, weight, **options),
        "dx": lambda x, dy: api.depthwise_conv_grad_input(dy, weight, x.shape, **options),
        "dw": lambda x, dy: api.depthwise_conv_grad_weight(x, dy, weight.shape, **options),
        "backward": lambda x, dy: api.depthwise_conv_backward(dy, x, weight, **options)[:2],
    }


def torch_passes(layer: Layer, weight: torch.Tensor) -> dict[str, Pass]:
    options: Any = *layer.geometry.values(), layer.transposed, [0] * layer.rank, layer.channels
    crop: Any = (..., *[slice(layer.out)] * layer.rank)

    def gradient(which: int, x: torch.Tensor, dy: torch.Tensor) -> Any:
        wanted = [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward(dy, x, weight, None, *options, wanted)[which]

    return {
        "forward": lambda x, dy: torch.convolution(x, weight, None, *options)[crop],
        "dx": functools.partial(gradient, 0),
        "dw": functools.partial(gradient, 1),
    }


class Reference:
    """PyTorch's results in float32 or better, for the first and last channel."""

    def __init__(self, problem: Problem) -> None:
        layer, (x, dy) = problem.layer, problem.inputs[0]
        ends, copies = [0, layer.channels - 1], layer.multiplier
        features = [channel * copies + copy for channel in ends for copy in range(copies)]
        wide = torch.float64 if x.is_cuda or x.dtype is torch.float64 else torch.float32
        weight, x, dy = (
            part.to(wide, memory_format=torch.contiguous_format)
            for part in (problem.weight[features], x[:, ends], dy[:, features])
        )
        narrow = Problem(layer._replace(channels=2), "NCHW", weight, [(x, dy)]).for_torch()
        passes = torch_passes(narrow.layer, weight)
        with torch.backends.cudnn.flags(enabled=False):
            self._expected = {name: run(*narrow.inputs[0]) for name, run in passes.items()}
        parts = [(slice(None), features), (slice(None), ends), features]
        self._parts: dict[str, Any] = dict(zip(PASSES, parts, strict=True))
        self._layer = layer

    def check(self, contender: str, results: dict[str, Any]) -> None:
        for name, result in results.items():
            if name == "backward":
                self.check(f"{contender}'s backward", dict(zip(PASSES[1:], result, strict=True)))
                continue
            expected = self._expected[name]
            error = float((result[self._parts[name]] - expected).norm() / expected.norm())
            if not error < _TOLERANCES[result.dtype]:
                raise WrongResultError(
                    f"{name} of layer {self._layer} in {result.dtype} by {contender} is off by "
                    f"{error:.1e}"
                )

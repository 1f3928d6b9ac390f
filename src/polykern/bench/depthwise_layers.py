"""Times one depthwise layer's three passes beside PyTorch's."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from polykern.bench import timing
from polykern.bench.arithmetic_peak import arithmetic_floor
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.ops.depthwise import api

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
PASSES = ("forward", "dx", "dw")
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}

Pass = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Layer(NamedTuple):
    channels: int
    size: int
    kernel: int | tuple[int, int]
    stride: int = 1
    dilation: int = 1
    multiplier: int = 1
    sliced_from: int = 0
    """The channels of the array that x is a slice of, if it is one."""

    @property
    def taps(self) -> tuple[int, int]:
        return self.kernel if isinstance(self.kernel, tuple) else (self.kernel, self.kernel)

    @property
    def out(self) -> int:
        return (self.size - 1) // self.stride + 1

    @property
    def geometry(self) -> dict[str, Any]:
        padding = tuple(taps // 2 * self.dilation for taps in self.taps)
        return {"stride": (self.stride,) * 2, "padding": padding, "dilation": (self.dilation,) * 2}

    def products(self) -> int:
        """The multiply-adds of one image that do not fall on padding."""
        count = self.channels * self.multiplier
        for taps in self.taps:
            offsets = [(tap - taps // 2) * self.dilation for tap in range(taps)]
            starts = range(0, self.size, self.stride)
            count *= sum(0 <= start + offset < self.size for start in starts for offset in offsets)
        return count

    def __str__(self) -> str:
        kernel = "x".join(map(str, self.taps)) if isinstance(self.kernel, tuple) else self.kernel
        extras = [f" dilation {self.dilation}"] * (self.dilation > 1)
        extras += [f" multiplier {self.multiplier}"] * (self.multiplier > 1)
        extras += [" slice"] * bool(self.sliced_from)
        return f"{self.channels},{self.size},{kernel},{self.stride}{''.join(extras)}"


def _polykern_passes(layer: Layer, weight: torch.Tensor) -> list[Pass]:
    geometry = layer.geometry
    return [
        lambda x, dy: api.depthwise_conv(x, weight, **geometry),
        lambda x, dy: api.depthwise_conv_grad_input(dy, weight, x.shape, **geometry),
        lambda x, dy: api.depthwise_conv_grad_weight(x, dy, weight.shape, **geometry),
    ]


def _torch_passes(layer: Layer, weight: torch.Tensor) -> list[Pass]:
    options = layer.geometry
    geometry = tuple(options.values())

    def gradient(which: int, x: torch.Tensor, dy: torch.Tensor) -> Any:
        wanted = [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward(
            dy, x, weight, None, *geometry, False, [0, 0], layer.channels, wanted
        )[which]

    return [
        lambda x, dy: torch.conv2d(x, weight, groups=layer.channels, **options),
        functools.partial(gradient, 0),
        functools.partial(gradient, 1),
    ]


def _check(layer: Layer, weight: torch.Tensor, x: torch.Tensor, dy: torch.Tensor) -> None:
    """Against PyTorch in float32 or better, on the first and last channel."""
    ends, copies = [0, layer.channels - 1], layer.multiplier
    features = [channel * copies + copy for channel in ends for copy in range(copies)]
    wide = torch.float64 if x.is_cuda or x.dtype is torch.float64 else torch.float32
    references = _torch_passes(layer._replace(channels=2), weight[features].to(wide).contiguous())
    inputs = x[:, ends].to(wide).contiguous(), dy[:, features].to(wide).contiguous()
    parts: list[Any] = [(slice(None), features), (slice(None), ends), features]
    passes = zip(PASSES, _polykern_passes(layer, weight), references, parts, strict=True)
    for name, ours, reference, part in passes:
        expected = reference(*inputs)
        error = float((ours(x, dy)[part].to(wide) - expected).norm() / expected.norm())
        if not error < _TOLERANCES[x.dtype]:
            raise WrongResultError(f"{name} of layer {layer} in {x.dtype} is off by {error:.1e}")


def _measure(
    layer: Layer, batch: int, dtype: torch.dtype, layout: str, device: str
) -> dict[str, Any]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device).to(dtype, memory_format=LAYOUTS[layout])

    features = layer.channels * layer.multiplier
    elements = batch * (layer.channels * layer.size**2 + features * layer.out**2)
    nbytes = elements * dtype.itemsize
    weight = random(features, 1, *layer.taps)
    inputs = [
        (
            random(batch, layer.sliced_from or layer.channels, layer.size, layer.size)[
                :, -layer.channels :
            ],
            random(batch, features, layer.out, layer.out),
        )
        for _ in range(timing.copies_beyond_cache(nbytes) if device == "cuda" else 1)
    ]
    _check(layer, weight, *inputs[0])
    contenders = {
        "PyTorch": _torch_passes(layer, weight),
        "polykern": _polykern_passes(layer, weight),
    }
    jobs = {
        f"{name} {which}": [functools.partial(run, *pair) for pair in inputs]
        for name, passes in contenders.items()
        for which, run in zip(PASSES, passes, strict=True)
    }
    if device == "cuda":
        times = {
            name: timing.graph_time(calls, 3 if max(layer.taps) > 11 else 7)
            for name, calls in jobs.items()
        }
    else:
        times = timing.race({name: calls[0] for name, calls in jobs.items()}, seconds=0.15)
    products = batch * layer.products() * (2 if dtype is torch.float64 else 1)
    floor = max(timing.memory_floor(nbytes, device), arithmetic_floor(products, device))
    stock, ours = (sum(times[f"{name} {which}"] for which in PASSES) for name in contenders)
    return {
        "layer": str(layer),
        "floor us": floor,
        **{f"{name} us": taken for name, taken in times.items()},
        "forward speed-up": times["PyTorch forward"] / times["polykern forward"],
        "speed-up": stock / ours,
    }


def compare_layers(
    title: str, layers: Sequence[Layer], dtype: str, layout: str, settings: Settings
) -> Table:
    on_gpu = settings.device == "cuda"
    batch = 1 if settings.quick else 64 if on_gpu else 8
    threads = "" if on_gpu else f", threads {torch.get_num_threads()}"
    table = Table(f"{title}: {dtype}, {layout}, batch {batch}{threads}")
    searching, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        for layer in layers:
            settings.progress(f"{dtype} {layout} {layer}")
            table.rows.append(
                _measure(layer, batch, getattr(torch, dtype), layout, settings.device)
            )
    finally:
        torch.backends.cudnn.benchmark = searching
    means: dict[str, Any] = dict.fromkeys(table.rows[0], None) | {"layer": "geometric mean"}
    for column in ("forward speed-up", "speed-up"):
        means[column] = statistics.geometric_mean([float(row[column] or 0) for row in table.rows])
    table.rows.append(means)
    table.notes.append("A layer is channels, size, filter, stride. Speed-up sums the three passes.")
    return table

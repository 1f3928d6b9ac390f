"""The depthwise layers that common networks are made of."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.bench.depthwise_layers import LAYOUTS, Layer, compare_layers
from polykern.bench.tables import Settings, Table

CPU_LAYERS = [
    Layer(32, 112, 3),
    Layer(96, 112, 3, 2),
    Layer(144, 56, 3),
    Layer(240, 28, 5),
    Layer(672, 14, 5),
    Layer(96, 56, 7),
    Layer(384, 14, 7),
]
GPU_LAYERS = [
    *CPU_LAYERS[:3],
    Layer(144, 56, 5, 2),
    *CPU_LAYERS[3:5],
    Layer(960, 7, 3),
    Layer(96, 56, 7),
    Layer(192, 28, 7),
    Layer(384, 14, 7),
    Layer(768, 7, 7),
]


def run(settings: Settings) -> Iterator[Table]:
    on_gpu = settings.device == "cuda"
    layers = [Layer(16, 14, 3)] if settings.quick else GPU_LAYERS if on_gpu else CPU_LAYERS
    usual = ("bfloat16",) if on_gpu or settings.quick else ("float32", "bfloat16", "float16")
    for dtype in settings.dtypes or usual:
        for layout in LAYOUTS:
            yield compare_layers("Depthwise convolution", layers, dtype, layout, settings)

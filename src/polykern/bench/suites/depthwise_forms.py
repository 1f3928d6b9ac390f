"""Rarer depthwise layers: slices, odd channels, dilation, multipliers, large filters."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.bench.depthwise_layers import LAYOUTS, Layer, compare_layers
from polykern.bench.tables import Settings, Table

LAYERS = [
    Layer(10, 56, (1, 9), sliced_from=40),
    Layer(20, 28, (9, 1), sliced_from=80),
    Layer(90, 14, 9, sliced_from=360),
    Layer(48, 28, 11, 2, sliced_from=144),
    Layer(58, 28, 3),
    Layer(192, 14, 1),
    Layer(1152, 7, 5),
    Layer(96, 56, 3, dilation=4),
    Layer(64, 56, 7, 2, multiplier=2),
    Layer(128, 56, 13),
    Layer(32, 56, 31),
]


def run(settings: Settings) -> Iterator[Table]:
    layers = LAYERS[:1] if settings.quick else LAYERS
    for dtype in settings.dtypes or ("bfloat16" if settings.device == "cuda" else "float32",):
        for layout in LAYOUTS:
            yield compare_layers("Other depthwise layers", layers, dtype, layout, settings)

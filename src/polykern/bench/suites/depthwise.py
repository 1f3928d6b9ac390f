"""The depthwise layers that common networks are made of."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.bench.depthwise.comparison import compare_layers
from polykern.bench.depthwise.shapes import COMMON, TINY
from polykern.bench.tables import LAYOUT_NAMES, Settings, Table


def run(settings: Settings) -> Iterator[Table]:
    on_gpu = settings.device == "cuda"
    layers = [TINY] if settings.quick else COMMON[settings.device]
    usual = ("bfloat16",) if on_gpu or settings.quick else ("float32", "bfloat16", "float16")
    for dtype in settings.dtypes or usual:
        for layout in LAYOUT_NAMES:
            yield compare_layers(
                "Depthwise convolution", layers, dtype, layout, settings, with_peers=True
            )

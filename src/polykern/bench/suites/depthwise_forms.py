"""Rarer depthwise layers: other ranks, transposed, dilated, multiplied, sliced and odd ones."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.bench.depthwise.comparison import compare_layers
from polykern.bench.depthwise.shapes import Layer
from polykern.bench.tables import LAYOUT_NAMES, Settings, Table

_FORMS = {
    "cuda": [
        Layer(4096, 4096, 4, rank=1, causal=True, batch=8),
        Layer(512, 1000, 31, rank=1, batch=32),
        Layer(32, 128, 3, rank=3, batch=2),
        Layer(64, 64, 5, rank=3, batch=2),
        Layer(2048, 33, 3, dilation=12, batch=16),
        Layer(64, 56, 7, 2, multiplier=2),
        Layer(128, 56, 4, 2, transposed=True, batch=32),
    ],
    "cpu": [
        Layer(2048, 2048, 4, rank=1, causal=True, batch=1),
        Layer(512, 1000, 31, rank=1, batch=2),
        Layer(32, 32, 3, rank=3, batch=2),
        Layer(32, 32, 5, rank=3, batch=1),
        Layer(256, 33, 3, dilation=12),
        Layer(64, 56, 7, 2, multiplier=2),
        Layer(64, 28, 4, 2, transposed=True),
    ],
}
_QUICK_FORMS = [
    Layer(8, 32, 4, rank=1, causal=True),
    Layer(8, 6, 3, rank=3),
    Layer(8, 6, 4, 2, transposed=True),
]
_ODD_LAYERS = [
    Layer(10, 56, (1, 9), sliced_from=40),
    Layer(20, 28, (9, 1), sliced_from=80),
    Layer(90, 14, 9, sliced_from=360),
    Layer(48, 28, 11, 2, sliced_from=144),
    Layer(58, 28, 3),
    Layer(192, 14, 1),
    Layer(1152, 7, 5),
    Layer(96, 56, 3, dilation=4),
]
# As in networks for 256 pixels. They test a CPU's tiles, and the sets of its cache.
_POWERS_OF_TWO = [Layer(512, 16, 3, 2), Layer(1024, 8, 3), Layer(768, 8, 7)]
# As in segmentation and speech networks. A GPU has kernels of their own for them.
_DILATED_OR_LONG = [
    Layer(960, 33, 5, dilation=2, batch=16),
    Layer(512, 65, 3, dilation=36, batch=16),
    Layer(512, 800, 75, rank=1, batch=32),
    Layer(64, 4000, 1025, rank=1, batch=8),
]


def run(settings: Settings) -> Iterator[Table]:
    odd_layers = _ODD_LAYERS + (_POWERS_OF_TWO if settings.device == "cpu" else _DILATED_OR_LONG)
    groups = {
        "Other forms": _QUICK_FORMS if settings.quick else _FORMS[settings.device],
        "Other depthwise layers": odd_layers[:1] if settings.quick else odd_layers,
    }
    for dtype in settings.dtypes or ("bfloat16" if settings.device == "cuda" else "float32",):
        for title, layers in groups.items():
            for layout in LAYOUT_NAMES:
                yield compare_layers(title, layers, dtype, layout, settings)

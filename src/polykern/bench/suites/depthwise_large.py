"""Depthwise filters of 13x13 and up, against PyTorch in whichever layout suits it."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.bench.depthwise.comparison import measure, tabulate, total, usual_batch
from polykern.bench.depthwise.shapes import Layer
from polykern.bench.tables import LAYOUT_NAMES, Settings, Table

_LAYERS = {
    "cuda": [Layer(128, 56, 13), Layer(128, 56, 31), Layer(256, 28, 29)],
    "cpu": [Layer(128, 56, 13), Layer(32, 56, 31)],
}
_STRIPS = [Layer(96, 56, (51, 5)), Layer(96, 56, (5, 51))]


def run(settings: Settings) -> Iterator[Table]:
    groups = {"Large filters": _LAYERS[settings.device], "Long filters": _STRIPS}
    if settings.quick:
        groups = {"Large filters": [Layer(8, 14, 13)]}
    batch = usual_batch(settings)
    for dtype in settings.dtypes or ("bfloat16" if settings.device == "cuda" else "float32",):
        for title, layers in groups.items():
            rows = {
                layout: [measure(layer, batch, dtype, layout, settings) for layer in layers]
                for layout in LAYOUT_NAMES
            }
            for twins in zip(*rows.values(), strict=True):
                best = min(total(row, "PyTorch") for row in twins)
                for row in twins:
                    row["better-layout speed-up"] = best / total(row, "polykern")
            for layout in LAYOUT_NAMES:
                table = tabulate(title, rows[layout], dtype, layout, settings)
                table.chart = {"better-layout speed-up": "polykern"}
                yield table

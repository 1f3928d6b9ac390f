"""The common layers in every dtype and at small batches: where is PyTorch hardest to beat?"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from polykern.bench.depthwise.comparison import Row, measure
from polykern.bench.depthwise.shapes import COMMON, TINY
from polykern.bench.tables import LAYOUT_NAMES, PASSES, Settings, Table

_BATCHES = {"cuda": (1, 8, 64), "cpu": (1,)}
_DTYPES = {"cuda": ("bfloat16", "float16", "float32", "float64"), "cpu": ("float32", "float64")}
_NOISE, _NOISE_US = 1.05, 3


def run(settings: Settings) -> Iterator[Table]:
    device = settings.device
    layers = [TINY] if settings.quick else COMMON[device]
    batches = (1,) if settings.quick else _BATCHES[device]
    dtypes = settings.dtypes or (("float32",) if settings.quick else _DTYPES[device])
    table = Table("The worst pass of the common layers")
    for dtype, layout, batch in itertools.product(dtypes, LAYOUT_NAMES, batches):
        rows = [measure(layer, batch, dtype, layout, settings) for layer in layers]
        table.rows.append({"dtype": dtype, "layout": layout, "batch": str(batch), **_worst(rows)})
    table.notes.append(f"A slower pass loses by over {_NOISE - 1:.0%} and over {_NOISE_US} us.")
    yield table


def _worst(rows: Sequence[Row]) -> Row:
    times = {
        f"{row['layer']} {name}": (row[f"PyTorch {name} us"], row[f"polykern {name} us"])
        for row in rows
        for name in PASSES
    }
    slower = [ours > max(stock * _NOISE, stock + _NOISE_US) for stock, ours in times.values()]
    worst = min(times, key=lambda name: times[name][0] / times[name][1])
    stock, ours = times[worst]
    return {
        "passes": len(times),
        "slower": sum(slower),
        "worst": worst,
        "PyTorch us": stock,
        "polykern us": ours,
        "speed-up": stock / ours,
    }

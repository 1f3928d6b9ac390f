"""Networks whose time goes mostly to what polykern leaves to PyTorch."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.bench.models import report, zoo
from polykern.bench.tables import Settings, Table

MODELS = ("resnet50", "vit_tiny_r_s16_p8_224", zoo.DETECTOR)


def run(settings: Settings) -> Iterator[Table]:
    return report.tables(["test_resnet"] if settings.quick else MODELS, settings)

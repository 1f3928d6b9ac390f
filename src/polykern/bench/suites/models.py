"""Training and inference of the networks that polykern is made for."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.bench.models import report
from polykern.bench.tables import Settings, Table

MODELS = {
    "cuda": ("efficientnet_b0", "mobilenetv2_100", "mobilenetv3_large_100", "convnext_tiny"),
    "cpu": (
        "mobilenetv3_small_100",
        "mobilenetv2_100",
        "efficientnet_b0",
        "mobilenetv4_conv_small",
        "convnext_atto",
    ),
}
QUICK_MODEL = "test_efficientnet"


def run(settings: Settings) -> Iterator[Table]:
    return report.tables([QUICK_MODEL] if settings.quick else MODELS[settings.device], settings)

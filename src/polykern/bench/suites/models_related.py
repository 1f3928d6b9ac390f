"""Networks with depthwise layers that no kernel was tuned on."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.bench.models import report, zoo
from polykern.bench.tables import Settings, Table

MODELS = (
    "mobilenetv4_conv_medium",
    "convnextv2_nano",
    zoo.CONFORMER,
    "efficientnet_lite1",
    "mnasnet_100",
    "fbnetv3_b",
)


def run(settings: Settings) -> Iterator[Table]:
    return report.tables([zoo.CONFORMER] if settings.quick else MODELS, settings)

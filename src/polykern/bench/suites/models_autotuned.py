"""One network's training step beside max-autotune, which takes minutes to compile it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from polykern.bench.models import report
from polykern.bench.suites.models import QUICK_MODEL
from polykern.bench.tables import Settings, Table

MODEL = "convnext_tiny"
"""It has the fewest shapes to tune."""


def run(settings: Settings) -> Iterator[Table]:
    peers = () if settings.quick else ("max-autotune",)
    chosen = dataclasses.replace(settings, peers=peers, only="training")
    return report.tables([QUICK_MODEL if settings.quick else MODEL], chosen)

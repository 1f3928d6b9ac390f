"""One network's training step at a small batch, and in other dtypes."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from polykern.bench.models import contest, report
from polykern.bench.models.networks import Contender
from polykern.bench.suites.models import QUICK_MODEL
from polykern.bench.tables import Settings, Table, WrongResultError

MODEL = "mobilenetv2_100"
_BATCH_DIVISOR = 4


def run(settings: Settings) -> Iterator[Table]:
    ours = Contender("polykern replay" if settings.device == "cuda" else "polykern")
    usual = report.workloads([QUICK_MODEL if settings.quick else MODEL], settings, True)[0]
    small = usual._replace(batch_size=max(2, usual.batch_size // _BATCH_DIVISOR))
    dtypes = (torch.float16 if settings.device == "cuda" else torch.bfloat16), torch.float32
    others = [small, *(usual._replace(dtype=dtype) for dtype in dtypes if not settings.quick)]
    peer = report.PEERS["torch.compile"]
    teams = [[ours]] if settings.quick else [[peer], [ours]]
    outcomes, rows = list(contest.hold(dict.fromkeys(others, teams), settings)), []
    for outcome in outcomes:
        named = report.entrants(outcome, {"torch.compile": peer, "polykern": ours})
        ms = {name: it.ms if it else None for name, it in named.items()}
        row: report.Row = {"setting": report.conditions(outcome.workload)}
        row |= {f"{name} ms": taken for name, taken in ms.items()}
        row["floor ms"] = outcome.floor_ms
        row["speed-up"] = report.ratio(ms["PyTorch"], ms["polykern"])
        row["over torch.compile speed-up"] = report.ratio(ms["torch.compile"], ms["polykern"])
        rows.append(row)
    faults = report.fault_notes(outcomes)
    yield Table(f"Training {usual.model} in other settings", rows, [*faults])
    if faults:
        raise WrongResultError(" ".join(faults))

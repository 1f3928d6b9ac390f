"""One network's training step at a small batch, in other dtypes, and beside max-autotune."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from polykern.bench.models import contest, report
from polykern.bench.models.networks import Contender
from polykern.bench.suites.models import QUICK_MODEL
from polykern.bench.tables import Settings, Table, WrongResultError

_MODEL = "mobilenetv2_100"
_BATCH_DIVISOR = 4


def run(settings: Settings) -> Iterator[Table]:
    ours = Contender("polykern replay" if settings.device == "cuda" else "polykern")
    usual = report.workloads([QUICK_MODEL if settings.quick else _MODEL], settings, True)[0]
    small = usual._replace(batch_size=max(2, usual.batch_size // _BATCH_DIVISOR))
    dtypes = (torch.float16 if settings.device == "cuda" else torch.bfloat16), torch.float32
    others = [small, *(usual._replace(dtype=dtype) for dtype in dtypes if not settings.quick)]
    rivals = dict.fromkeys(others, "torch.compile") | {usual: "max-autotune"}
    teams = {
        workload: [[ours]] if settings.quick else [[report.PEERS[rival]], [ours]]
        for workload, rival in rivals.items()
    }
    outcomes, rows = list(contest.hold(teams, settings)), []
    for outcome in outcomes:
        rival = rivals[outcome.workload]
        named = report.entrants(outcome, {"peer": report.PEERS[rival], "polykern": ours})
        ms = {name: it.ms if it else None for name, it in named.items()}
        row: report.Row = {"setting": report.conditions(outcome.workload), "peer": rival}
        row |= {f"{name} ms": taken for name, taken in ms.items()}
        row["floor ms"] = outcome.floor_ms
        row["speed-up"] = report.ratio(ms["PyTorch"], ms["polykern"])
        row["over the peer speed-up"] = report.ratio(ms["peer"], ms["polykern"])
        rows.append(row)
    faults = report.fault_notes(outcomes)
    yield Table(f"Training {usual.model} in other settings", rows, [*faults])
    if faults:
        raise WrongResultError(" ".join(faults))

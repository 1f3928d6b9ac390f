"""Frozen models, beside the runtimes that people serve with."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from polykern.bench.models import floors, report, runtimes
from polykern.bench.models.contest import Outcome
from polykern.bench.models.networks import Contender
from polykern.bench.suites.models import MODELS, QUICK_MODEL
from polykern.bench.tables import Settings, Table

_BATCH_SIZES = {"cuda": (1,), "cpu": (1, 8)}
_RUNTIMES = {
    "onnxruntime": Contender("ONNX Runtime", "NCHW"),
    "openvino": Contender("OpenVINO", "NCHW"),
}
_FROZEN = Contender("polykern freeze", "NCHW")


def run(settings: Settings) -> Iterator[Table]:
    device = settings.device
    usual = [name for name, it in _RUNTIMES.items() if it.engine in runtimes.installed()]
    if device == "cuda":
        usual = [] if settings.quick else ["torch.compile"]
    known = report.PEERS | (_RUNTIMES if device == "cpu" else {})
    rivals = {
        it.engine if name in _RUNTIMES else name: it
        for name, it in report.peers(settings, known, *usual).items()
    }
    sizes = settings.batch_sizes or _BATCH_SIZES[device][: 1 if settings.quick else None]
    workloads = report.workloads(
        [QUICK_MODEL] if settings.quick else MODELS[device],
        dataclasses.replace(settings, batch_sizes=sizes),
        False,
    )
    teams = [[contender] for contender in (*rivals.values(), _FROZEN)]
    for outcomes in report.by_table(workloads, teams, settings):
        rows = report.with_means([_row(outcome, rivals) for outcome in outcomes])
        notes = [
            "Times are from the call to a finished result. PyTorch is eager, in its faster layout. "
            "The speed-up is over the fastest of the others, and the share is the floor's of ours.",
            floors.NOTES[device],
            *report.fault_notes(outcomes),
        ]
        yield Table(f"Serving, {report.conditions(outcomes[0].workload)}", rows, notes)


def _row(outcome: Outcome, rivals: dict[str, Contender]) -> report.Row:
    others = {name: it.ms if it else None for name, it in report.entrants(outcome, rivals).items()}
    frozen = outcome.figures.get(_FROZEN)
    ours = frozen.ms if frozen else None
    return {
        "model": outcome.workload.model,
        **{f"{name} ms": ms for name, ms in others.items()},
        "polykern ms": ours,
        "floor ms": outcome.floor_ms,
        "speed-up": report.ratio(min(filter(None, others.values())), ours),
        "floor's share": report.ratio(outcome.floor_ms, ours),
        "freezing s": frozen and frozen.first_seconds,
    }

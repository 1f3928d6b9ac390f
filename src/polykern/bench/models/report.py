"""The tables of training and inference, for a list of models."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from polykern.bench.models import contest, floors, zoo
from polykern.bench.models.contest import Figures, Outcome, Teams
from polykern.bench.models.networks import Contender, has_fast_bfloat16, usual_batch
from polykern.bench.tables import BadSettingError, Settings, Table, WrongResultError

PEERS = {
    "torch.compile": Contender("torch.compile"),
    "torch.compile-nchw": Contender("torch.compile", "NCHW"),
    "max-autotune": Contender("max-autotune"),
    "accelerate": Contender("accelerate"),
}
_OURS = {
    "cuda": {
        "polykern": Contender("polykern replay"),
        "no replay": Contender("polykern"),
        "NCHW": Contender("polykern replay", "NCHW"),
    },
    "cpu": {"polykern": Contender("polykern"), "NCHW": Contender("polykern", "NCHW")},
}
_SIZE, _QUICK_SIZE, _QUICK_BATCH = 224, 64, 4
_WORKS = {"training": True, "inference": False}

Row = dict[str, Any]


def workloads(models: Sequence[str], settings: Settings, *works: bool) -> list[zoo.Workload]:
    """Those of one table are adjacent."""
    device, models = settings.device, settings.models or models
    if unknown := [model for model in models if not zoo.is_known(model)]:
        raise BadSettingError(
            f"--model takes a timm name, {zoo.DETECTOR} or {zoo.CONFORMER}, got {unknown[0]!r}"
        )
    usual = "float32" if device == "cpu" else "bfloat16" if has_fast_bfloat16(device) else "float16"
    dtypes = [getattr(torch, name) for name in settings.dtypes or [usual]]
    counts = [1] if device == "cuda" or settings.quick else [1, 2]
    return [
        zoo.Workload(model, batch, size, dtype, device, threads, training)
        for size in [_QUICK_SIZE if settings.quick else _SIZE]
        for dtype in dtypes
        for batch in settings.batch_sizes
        or [_QUICK_BATCH if settings.quick else usual_batch(device, dtype)]
        for threads in ([settings.threads] if settings.threads and device == "cpu" else counts)
        for training in works
        for model in dict.fromkeys(models)
    ]


def peers(settings: Settings, known: dict[str, Contender], *usual: str) -> dict[str, Contender]:
    names = [name for name in settings.peers or usual if name != "none"]
    if unknown := [name for name in names if name not in known]:
        raise BadSettingError(f"--peer takes {', '.join(known)} or none, got {unknown[0]!r}")
    return {name: known[name] for name in names}


def by_table(
    planned: Sequence[zoo.Workload], teams: Teams, settings: Settings
) -> Iterator[list[Outcome]]:
    """Each table's outcomes, as soon as its last is timed, so that stopping loses no finished one.

    A fault is raised only after the last table, so that it costs no other row.
    """
    faults = []
    with contextlib.closing(contest.hold(dict.fromkeys(planned, teams), settings)) as outcomes:
        for _, group in itertools.groupby(planned, lambda it: it._replace(model="")):
            yield (rows := [next(outcomes) for _ in group])
            faults += fault_notes(rows)
    if faults:
        raise WrongResultError(" ".join(faults))


def fault_notes(outcomes: list[Outcome]) -> list[str]:
    return [
        f"On {outcome.workload.model}, {' in '.join(contender)} {fault}."
        for outcome in outcomes
        for contender, fault in outcome.faults.items()
    ]


def conditions(workload: zoo.Workload) -> str:
    precision = str(workload.dtype).removeprefix("torch.")
    precision += " autocast" * (workload.training and workload.dtype.itemsize == 2)
    threads = f", {workload.threads} thread{'s' * (workload.threads > 1)}"
    batch = f"batch {workload.batch_size} of {workload.size}x{workload.size}"
    return f"{precision}, {batch}{threads * (workload.device == 'cpu')}"


def ratio(over: float | None, under: float | None) -> float | None:
    return over / under if over and under else None


def with_means(rows: list[Row]) -> list[Row]:
    if len(rows) == 1:
        return rows
    means: Row = {"model": "geometric mean"}
    for heading in rows[0]:
        cells = [row[heading] for row in rows]
        if heading.endswith(("speed-up", "share")) and all(cells):
            means[heading] = statistics.geometric_mean(cells)
    return [*rows, means]


def works(settings: Settings) -> list[bool]:
    """True for training, and False for inference."""
    if settings.only not in (None, *_WORKS):
        raise BadSettingError(f"--only takes training or inference, got {settings.only!r}")
    return [training for name, training in _WORKS.items() if settings.only in (None, name)]


def tables(models: Sequence[str], settings: Settings) -> Iterator[Table]:
    rivals = peers(settings, PEERS, *([] if settings.quick else ["torch.compile"]))
    ours = _OURS[settings.device]
    teams = [*([rival] for rival in rivals.values()), list(ours.values())]
    for outcomes in by_table(workloads(models, settings, *works(settings)), teams, settings):
        yield _times(outcomes, rivals, ours)
        if outcomes[0].workload.training:
            yield _costs(outcomes, rivals, ours)


def entrants(outcome: Outcome, *groups: dict[str, Contender]) -> dict[str, Figures | None]:
    stock = [outcome.figures[it] for it in contest.STOCK if it in outcome.figures]
    named = {name: outcome.figures.get(it) for group in groups for name, it in group.items()}
    return {"PyTorch": min(stock, key=lambda figures: figures.ms), **named}


def _times(
    outcomes: list[Outcome], rivals: dict[str, Contender], ours: dict[str, Contender]
) -> Table:
    workload, rows = outcomes[0].workload, []
    for outcome in outcomes:
        ms = {name: it.ms if it else None for name, it in entrants(outcome, rivals, ours).items()}
        row: Row = {"model": outcome.workload.model, **{f"{n} ms": t for n, t in ms.items()}}
        row["floor ms"] = outcome.floor_ms
        row["speed-up"] = ratio(ms["PyTorch"], ms["polykern"])
        if "no replay" in ms:
            row["no replay speed-up"] = ratio(ms["PyTorch"], ms["no replay"])
        if compilers := [ms[name] for name in rivals if name != "accelerate"]:
            best = min(filter(None, compilers), default=None)
            row["over torch.compile speed-up"] = ratio(best, ms["polykern"])
        row["floor's speed-up"] = ratio(ms["PyTorch"], outcome.floor_ms)
        rows.append(row)
        if compilers:
            row["torch.compile's speed-up"] = ratio(ms["PyTorch"], best)
    work = "Training" if workload.training else "Inference"
    table = Table(f"{work}, {conditions(workload)}", with_means(rows))
    drawn = {"speed-up": "polykern", "torch.compile's speed-up": "torch.compile"}
    table.chart = {c: name for c, name in drawn.items() if c in rows[0]}
    table.chart["floor's speed-up"] = "floor"
    table.notes += [
        "Times are by the host's clock. PyTorch is eager, in its faster layout. The others are "
        "channels-last, except that NCHW is polykern on a model and a batch that are not."
        + " torch.compile and polykern have mode='reduce-overhead'." * (workload.device == "cuda")
        + " A step is the forward pass, the loss and the backward pass." * workload.training,
        floors.NOTES[workload.device],
        *fault_notes(outcomes),
    ]
    return table


def _costs(
    outcomes: list[Outcome], rivals: dict[str, Contender], ours: dict[str, Contender]
) -> Table:
    rows = []
    for outcome in outcomes:
        named = entrants(outcome, rivals, {n: it for n, it in ours.items() if n != "NCHW"})
        peaks = {name: it.peak_bytes / 1e6 if it else None for name, it in named.items()}
        row: Row = {"model": outcome.workload.model, **{f"{n} MB": mb for n, mb in peaks.items()}}
        row["polykern's share"] = ratio(peaks["polykern"], peaks["PyTorch"])
        for name in *rivals, "polykern":
            row[f"{name} first step s"] = (figures := named[name]) and figures.first_seconds
        rows.append(row)
    title = f"Peak memory and the first step, {conditions(outcomes[0].workload)}"
    note = (
        "Memory is what a warm step takes beyond the model and the batch. The first step includes "
        "compiling what the caches lack, while the other contenders compile too."
    )
    return Table(title, with_means(rows), [note])

"""Times a layer's passes beside PyTorch's, the peers' and the floor."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from polykern.bench import timing
from polykern.bench.arithmetic_peak import arithmetic_floor
from polykern.bench.depthwise import peers
from polykern.bench.depthwise.passes import Problem, Reference, polykern_passes, torch_passes
from polykern.bench.depthwise.shapes import Layer
from polykern.bench.tables import PASSES, Settings, Table

Row = dict[str, Any]

_CHARTED = {
    "speed-up": "polykern",
    "torch.compile speed-up": "torch.compile",
    "JAX speed-up": "JAX",
    "floor speed-up": "floor",
}


def usual_batch(settings: Settings) -> int:
    return 1 if settings.quick else 64 if settings.device == "cuda" else 8


def total(row: Row, contender: str) -> float:
    return float(sum(row[f"{contender} {name} us"] for name in PASSES))


def _floor(layer: Layer, batch: int, dtype: torch.dtype, device: str) -> float:
    moving = timing.memory_floor(batch * layer.elements() * dtype.itemsize, device)
    if device == "cuda" and dtype.itemsize == 2:
        return moving  # tensor cores could do the arithmetic in less
    products = batch * layer.products() * (2 if dtype is torch.float64 else 1)
    return max(moving, arithmetic_floor(products, device))


def _times(problem: Problem, reference: Reference, with_peers: bool) -> dict[str, float]:
    layer, weight, stock = problem.layer, problem.weight, problem.for_torch()
    ours = polykern_passes(layer, weight)
    reference.check("polykern", {name: run(*problem.inputs[0]) for name, run in ours.items()})
    jobs = {f"PyTorch {name}": stock.jobs(run) for name, run in torch_passes(layer, weight).items()}
    jobs |= {f"polykern {name}": problem.jobs(run) for name, run in ours.items()}
    if weight.is_cuda:
        times = {name: timing.graph_time(calls) for name, calls in jobs.items()}
        others = peers.gpu_peers() if with_peers else {}
        return times | {name: time(problem, reference) for name, time in others.items()}
    if with_peers and (job := peers.onnx_runtime_job(problem, reference)):
        jobs["ONNX Runtime forward"] = [job]
    return timing.race({name: calls[0] for name, calls in jobs.items()}, seconds=0.15)


def measure(
    layer: Layer, batch: int, dtype: str, layout: str, settings: Settings, with_peers: bool = False
) -> Row:
    settings.progress(f"{dtype} {layout} {layer}")
    batch, native = layer.batch or batch, getattr(torch, dtype)
    problem = Problem.draw(layer, batch, native, layout, settings.device)
    reference = Reference(problem)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        times = _times(problem, reference, with_peers)
    row: Row = {"layer": str(layer), "floor us": _floor(layer, batch, native, settings.device)}
    row |= {f"{name} us": taken for name, taken in times.items()}
    stock, forward = total(row, "PyTorch"), times["polykern forward"]
    row["forward speed-up"] = times["PyTorch forward"] / forward
    row["speed-up"] = stock / total(row, "polykern")
    backward = times.get("polykern backward", times["polykern dx"] + times["polykern dw"])
    row["training speed-up"] = stock / (forward + backward)
    row |= {f"{name} speed-up": stock / times[name] for name in times if " " not in name}
    row["floor speed-up"] = stock / (len(PASSES) * row["floor us"])
    return row


def tabulate(title: str, rows: Sequence[Row], dtype: str, layout: str, settings: Settings) -> Table:
    threads = "" if settings.device == "cuda" else f", threads {torch.get_num_threads()}"
    table = Table(f"{title}: {dtype}, {layout}, batch {usual_batch(settings)}{threads}", [*rows])
    means: Row = dict.fromkeys(rows[0], None) | {"layer": "geometric mean"}
    for column in (column for column in means if column.endswith("speed-up")):
        means[column] = statistics.geometric_mean([row[column] for row in rows])
    table.rows.append(means)
    table.chart = {column: name for column, name in _CHARTED.items() if column in means}
    shares = [row["floor us"] / row[f"polykern {name} us"] for row in rows for name in PASSES]
    table.notes += [
        "A layer is channels, size, filter, stride. Speed-ups are over PyTorch's three passes "
        "summed; in training, one backward call gives both gradients.",
        f"The median pass runs at {statistics.median(shares):.0%} of the floor's speed.",
    ]
    return table


def compare_layers(
    title: str,
    layers: Sequence[Layer],
    dtype: str,
    layout: str,
    settings: Settings,
    with_peers: bool = False,
) -> Table:
    batch = usual_batch(settings)
    rows = [measure(layer, batch, dtype, layout, settings, with_peers) for layer in layers]
    return tabulate(title, rows, dtype, layout, settings)

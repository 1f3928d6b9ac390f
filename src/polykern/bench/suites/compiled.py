"""Whole timm models under torch.compile, stock beside accelerated.

Compiling takes far longer than timing, so each side of each row has a process of its own. They
compile together, as many as the machine holds, and are then timed in turns.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import timm
import torch

from polykern.bench.networks import LAYOUTS, Network, has_fast_bfloat16, side_by_side, wall_times
from polykern.bench.suites.models import MODELS
from polykern.bench.tables import SIDES, Settings, Table, WrongResultError
from polykern.bench.timing import graph_time
from polykern.runtime import hooks
from polykern.runtime.plans import Choice

_BATCHES = {"cuda": 64, "cpu": 8}
_QUICK_SHAPE = 4, 3, 64, 64  # a batch norm over fewer values magnifies rounding beyond the check
_GPU_BYTES_FOR_A_ROW = 11 << 30
_ROUNDS = 3
_SECONDS = {"cuda": 0.4, "cpu": 1.0}
_ERROR_OVER_EAGER, _LEAST_ERROR = 3, 5e-3
"""Logits may be this far from those computed with no autocast. The last allows for TF32."""


class Row(NamedTuple):
    model: str
    layout: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: str


def run(settings: Settings) -> Iterator[Table]:
    device = settings.device
    usual = "float32" if device == "cpu" else "bfloat16" if has_fast_bfloat16(device) else "float16"
    shape = _QUICK_SHAPE if settings.quick else (_BATCHES[device], 3, 224, 224)
    for name in settings.dtypes or (usual,):
        dtype = getattr(torch, name)
        rows = [Row(model, layout, shape, dtype, device) for model in MODELS for layout in LAYOUTS]
        precision = f"{name} autocast" if dtype.itemsize == 2 else name
        table = Table(f"Compiled models, {precision}, batch {shape[0]} of {shape[2]}x{shape[3]}")
        table.rows += measure(rows[:1] if settings.quick else rows, settings)
        table.notes.append(
            "Both sides are torch.compile(model, fullgraph=True). A step is forward, "
            "cross-entropy, backward and SGD."
            + " Replay is the same work in a CUDA graph."
            * (device == "cuda")
        )
        yield table


def measure(rows: Sequence[Row], settings: Settings) -> Iterator[dict[str, Any]]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    together = max(1, min(len(rows), cores // len(SIDES)))
    if settings.device == "cuda":
        together = max(1, min(together, torch.cuda.mem_get_info()[0] // _GPU_BYTES_FOR_A_ROW))
    helpers = max(1, round(cores / together))
    for first in range(0, len(rows), together):
        wave = rows[first : first + together]
        settings.progress(f"compiling {', '.join(dict.fromkeys(row.model for row in wave))}")
        with contextlib.ExitStack() as stack:
            spawn = multiprocessing.get_context("spawn")
            workers = {
                (row, side): stack.enter_context(ProcessPoolExecutor(1, spawn))
                for row in wave
                for side in SIDES
            }
            how = torch.get_num_threads(), helpers
            for compiling in [pool.submit(_compile, *job, *how) for job, pool in workers.items()]:
                compiling.result()
            for row in wave:
                settings.progress(f"{row.model}, {row.layout}")
                yield _figures(row, {side: workers[row, side] for side in SIDES}, settings.quick)


def _figures(row: Row, workers: dict[str, ProcessPoolExecutor], quick: bool) -> dict[str, Any]:
    rounds = [
        {side: pool.submit(_times, row, side, quick).result() for side, pool in workers.items()}
        for _ in range(1 if quick else _ROUNDS)
    ]
    figures: dict[str, Any] = {"model": row.model, "layout": row.layout}
    for work in rounds[0][SIDES[0]]:
        best = {side: min(times[side][work] for times in rounds) for side in SIDES}
        figures |= {f"{side} {work} ms": time for side, time in best.items()}
        figures[f"{work} speed-up"] = best["PyTorch"] / best["polykern"]
    return figures


@functools.cache
def _network(row: Row, side: str) -> Network:
    """Compiled for inference and for training, and checked against the eager stock model."""
    torch.manual_seed(0)
    batch = torch.randn(row.shape, device=row.device)
    stock, accelerated = side_by_side(timm.create_model(row.model), [batch], row.dtype, row.layout)
    model = accelerated.model if side == "polykern" else copy.deepcopy(stock.model)
    model.compile(fullgraph=True)
    network, choices = Network(model, stock.batch, row.dtype), list[Choice]()
    precise = Network(copy.deepcopy(stock.model), stock.batch, stock.batch.dtype)
    for training, work in ((False, network.infer), (True, network.train)):
        with torch.no_grad():
            expected, eager = (each.logits(training=training) for each in (precise, stock))
        with hooks.observe_calls(choices.append):
            error, usual = ((y - expected).norm() / expected.norm() for y in (work(), eager))
        if not error < _ERROR_OVER_EAGER * usual + _LEAST_ERROR:
            raise WrongResultError(f"compiled {row.model} on {side} has an error of {error:.3g}")
    if bool(choices) != (side == "polykern"):
        raise WrongResultError(f"{row.model} on {side} made {len(choices)} calls of polykern")
    return network


def _compile(row: Row, side: str, threads: int, helpers: int) -> None:
    from polykern.frontends.torch.private import inductor_config as config

    torch.set_num_threads(threads)
    config.compile_threads = helpers
    _network(row, side)
    torch.cuda.empty_cache()


def _times(row: Row, side: str, quick: bool) -> dict[str, float]:
    network = _network(row, side)
    jobs = {"step": network.train, "inference": network.infer}
    times = wall_times(jobs, row.device, 0.01 if quick else _SECONDS[row.device])
    if row.device == "cuda":
        for work, job in jobs.items():
            torch.cuda.empty_cache()  # a capture cannot reclaim the memory of earlier graphs itself
            times[f"{work} replay"] = graph_time([job]) / 1e3
        torch.cuda.empty_cache()
    return times

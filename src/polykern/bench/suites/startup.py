"""The time to a model's first result in a new process, with the kernel cache empty and full."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

from polykern.bench.models import agreement, report
from polykern.bench.models.networks import Contender, Network, Results
from polykern.bench.models.zoo import Workload
from polykern.bench.suites.models import QUICK_MODEL
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.runtime.threads import available_cores

_MODELS = {"cuda": ("efficientnet_b0", "convnext_tiny"), "cpu": ("efficientnet_b0",)}
_CORES_FOR_A_START = 4


def run(settings: Settings) -> Iterator[Table]:
    models = [QUICK_MODEL] if settings.quick else _MODELS[settings.device]
    threads = torch.get_num_threads()
    planned = report.workloads(models, settings, *report.works(settings))
    workloads = dict.fromkeys(
        it._replace(threads=threads, batch_size=it.batch_size if it.training else 1)
        for it in planned
    )
    settings.progress("starting each model twice")
    with ThreadPoolExecutor(max(1, available_cores() // _CORES_FOR_A_START)) as pool:
        starts = list(pool.map(_cold_and_warm, workloads))
    note = (
        "From the call of torch.compile or freeze to the end of the first step, in a process that "
        "has imported PyTorch and holds the model on its device."
    )
    yield Table("The first result in a new process", [*map(_row, workloads, starts)], [note])


def _cold_and_warm(workload: Workload) -> list[tuple[float, Results]]:
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory(prefix="polykern-") as cache,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh,
    ):
        return [fresh.submit(_start, workload, cache).result() for _ in ("cold", "warm")]


def _start(workload: Workload, cache: str) -> tuple[float, Results]:
    os.environ["POLYKERN_CACHE_DIR"] = cache
    torch.set_num_threads(workload.threads)
    engine = "polykern replay" if workload.training else "polykern freeze"
    network = Network(workload.task(), Contender(engine))
    return network.warm_up(), network.results()


def _row(workload: Workload, starts: list[tuple[float, Results]]) -> report.Row:
    task = workload.task()
    stock, exact = Network(task, Contender("PyTorch")).results(), agreement.reference(task)
    for _, results in starts:
        if fault := agreement.judge(results, stock, exact, workload.dtype).fault:
            raise WrongResultError(f"On {workload.model}, polykern {fault}.")
    work = "compiled, training" if workload.training else "frozen"
    (cold, _), (warm, _) = starts
    return {
        "model": workload.model,
        "use": f"{work}, {report.conditions(workload)}",
        "cold cache s": cold,
        "warm cache s": warm,
    }

"""Models that get a size they have never seen at every call, as in speech and detection."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import nn

from polykern.bench.models import agreement, contest, report, zoo
from polykern.bench.models.networks import Contender, Network, Results, Task
from polykern.bench.suites.models import QUICK_MODEL
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.runtime import hooks
from polykern.torch import accelerate

_MODELS = "efficientnet_b0", zoo.CONFORMER
_OURS = {
    True: {"accelerated": Contender("accelerate"), "compiled": Contender("polykern, any size")},
    False: {"accelerated": Contender("accelerate"), "frozen": Contender("polykern freeze", "NCHW")},
}
_BATCH_SIZES = {"cuda": 64, "cpu": 2}
_SIDES, _LENGTHS, _QUICK_SIZES = range(160, 289), range(100, 501), range(33, 49)
_WARM_UPS, _QUICK_WARM_UPS = 20, 3
_TIMED, _LEAST_TIMED, _SECONDS = 20, 2, {"cuda": 2, "cpu": 25}
_LAYER_CHANNELS, _LAYER_TAPS, _LAYER_BATCH, _LAYER_LENGTHS = 512, 31, 8, range(200, 1001)

Shape = tuple[int, ...]


class _Series(NamedTuple):
    """A workload, and the shapes of its batches. The last to warm up is the one that is checked."""

    workload: zoo.Workload
    warming: tuple[Shape, ...]
    timed: tuple[Shape, ...]


class _Call(NamedTuple):
    ms: float
    compiles: int


_networks: dict[tuple[_Series, Contender], Network] = {}


def run(settings: Settings) -> Iterator[Table]:
    works = report.works(settings)
    models = [QUICK_MODEL] if settings.quick else _MODELS
    workloads = report.workloads(models, settings, *works)
    most_threads = max(each.threads for each in workloads)
    series = [_series(each, settings) for each in workloads if each.threads == most_threads]
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.compiler.reset)
        stack.callback(_networks.clear)
        yield Table(
            "Models, with a new size at each call", _rows(series, settings, stack), _notes()
        )
    if not settings.models:
        yield _layer_table(settings, workloads[0].dtype)


def _notes() -> list[str]:
    return [
        f"polykern first sees {_WARM_UPS} other sizes. Sides are {_SIDES[0]} to {_SIDES[-1]} "
        f"pixels, and lengths {_LENGTHS[0]} to {_LENGTHS[-1]}. Times are means from the call to a "
        "finished result, and PyTorch is eager, in its faster layout.",
        '"Again" is a second pass over the same sizes, for which cuDNN and oneDNN may have kept '
        "their plans. Compiles are those of our kernels in the timed calls.",
    ]


def _series(workload: zoo.Workload, settings: Settings) -> _Series:
    if not settings.batch_sizes and not settings.quick:
        batch_size = _BATCH_SIZES[workload.device] if workload.training else 1
        workload = workload._replace(batch_size=batch_size)
    sizes: Sequence[Shape]
    if workload.model == zoo.CONFORMER:
        sizes = [(length,) for length in (_QUICK_SIZES if settings.quick else _LENGTHS)]
    else:
        sizes = list(itertools.product(_QUICK_SIZES if settings.quick else _SIDES, repeat=2))
    first = _QUICK_WARM_UPS if settings.quick else _WARM_UPS
    drawn = random.Random(settings.seed).sample(
        sizes, first + (_LEAST_TIMED if settings.quick else _TIMED)
    )
    return _Series(workload, tuple(drawn[:first]), tuple(drawn[first:]))


@functools.lru_cache(1)
def _task(workload: zoo.Workload) -> Task:
    return workload.task()


def _batch(task: Task, sizes: Shape) -> torch.Tensor:
    count, *others = task.batch.shape
    shape = (count, others[0], *sizes) if len(others) == 3 else (count, *sizes, others[-1])
    generator = torch.Generator(task.device).manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, device=task.device)
    return draw(shape) + draw(*shape[:2], *[1] * (len(shape) - 2))


def _rows(series: list[_Series], settings: Settings, stack: contextlib.ExitStack) -> list[Any]:
    homes = _homes(series, settings)
    stack.callback(contest.shut_down, set(homes.values()))
    preparing = {}
    for key, home in homes.items():
        settings.progress(f"warming up {key[0].workload.model}")
        preparing[key] = home.submit(_prepare, *key)
        if settings.device == "cpu":  # each uses all the cores
            preparing[key].result()
    for each in series:
        task = _task(each.workload)
        exact = agreement.reference(task._replace(batch=_batch(task, each.warming[-1])))
        stock = preparing[each, _stock(each)[-1]].result()
        for name, contender in _OURS[each.workload.training].items():
            found = preparing[each, contender].result()
            if fault := agreement.judge(found, stock, exact, task.dtype).fault:
                raise WrongResultError(f"{each.workload.model}, {name}, {fault}")
    for future in preparing.values():  # only then is the machine quiet
        future.result()
    rows = []
    for each in series:
        settings.progress(f"timing {each.workload.model}")
        ours = _OURS[each.workload.training]
        calls = _timed({it: homes[each, it] for it in (*_stock(each), *ours.values())}, each)
        rivals = [calls[it] for it in _stock(each)]
        rows += [_row(each, name, rivals, calls[it]) for name, it in ours.items()]
    return rows


def _timed(homes: dict[Contender, Executor], series: _Series) -> dict[Contender, list[_Call]]:
    """In turns, on as many new sizes as there is time for, and then on the same again."""
    calls: dict[Contender, list[_Call]] = {contender: [] for contender in homes}

    def take_turns(sizes: Shape) -> None:
        for contender, home in homes.items():
            calls[contender].append(home.submit(_call, series, contender, sizes).result())

    end, used = time.perf_counter() + _SECONDS[series.workload.device], []
    for sizes in series.timed:
        take_turns(sizes)
        used.append(sizes)
        if len(used) >= _LEAST_TIMED and time.perf_counter() > end:
            break
    for sizes in used:
        take_turns(sizes)
    return calls


def _homes(series: list[_Series], settings: Settings) -> dict[tuple[_Series, Contender], Executor]:
    """Each engine has a process, so that none finds another's cuDNN or oneDNN plans.

    A GPU's host has cores to spare, so there each series has its own too. On a CPU each layout
    has, or the second alone would follow a call that left its threads awake and its caches warm.
    """

    @functools.cache
    def home(engine: str, owner: _Series | str) -> Executor:
        spawn = multiprocessing.get_context("spawn")
        return contest.Here() if settings.quick else ProcessPoolExecutor(1, spawn)

    return {
        (each, it): home(it.engine, each if settings.device == "cuda" else it.layout)
        for each in series
        for it in (*_stock(each), *_OURS[each.workload.training].values())
    }


def _stock(series: _Series) -> Sequence[Contender]:
    return contest.STOCK[-1:] if series.workload.model == zoo.CONFORMER else contest.STOCK


def _row(series: _Series, name: str, stock: list[list[_Call]], ours: list[_Call]) -> report.Row:
    def best_mean(contenders: list[list[_Call]], part: slice) -> float:
        return min(statistics.mean(call.ms for call in calls[part]) for calls in contenders)

    workload, new, again = series.workload, slice(len(ours) // 2), slice(len(ours) // 2, None)
    work = "training" if workload.training else "inference"
    return {
        "model": workload.model,
        "use": f"{name} {work}, batch {workload.batch_size}",
        "PyTorch ms": best_mean(stock, new),
        "polykern ms": best_mean([ours], new),
        "speed-up": best_mean(stock, new) / best_mean([ours], new),
        "slowest call ms": max(call.ms for call in ours),
        "compiles": sum(call.compiles for call in ours),
        "again, PyTorch ms": best_mean(stock, again),
        "again, polykern ms": best_mean([ours], again),
    }


def _prepare(series: _Series, contender: Contender) -> Results:
    torch.set_num_threads(series.workload.threads)
    task = _task(series.workload)
    first = task._replace(batch=_batch(task, series.warming[0]))
    network = _networks[series, contender] = Network(first, contender)
    # PyTorch has nothing to learn from other sizes, and they take a while.
    for sizes in () if contender in contest.STOCK else series.warming[:-1]:
        network.feed(_batch(task, sizes))
        network.step()
    network.feed(_batch(task, series.warming[-1]))
    return network.results()


def _call(series: _Series, contender: Contender, sizes: Shape) -> _Call:
    network, compiles = _networks[series, contender], list[str]()
    network.feed(_batch(network.task, sizes))
    with hooks.observe_compiles(compiles.append):
        return _Call(1e3 * _seconds(network.step, network.task.device), len(compiles))


def _seconds(job: Callable[[], object], device: str) -> float:
    finish: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else lambda: None
    finish()
    start = time.perf_counter()
    job()
    finish()
    return time.perf_counter() - start


@torch.no_grad()
def _layer_table(settings: Settings, dtype: torch.dtype) -> Table:
    channels, device = _LAYER_CHANNELS // (16 if settings.quick else 1), settings.device
    stock = nn.Conv1d(channels, channels, _LAYER_TAPS, padding="same", groups=channels)
    layers = {"PyTorch": stock.to(device, dtype), "polykern": accelerate(copy.deepcopy(stock))}
    lengths = random.Random(settings.seed).sample(
        _LAYER_LENGTHS, _WARM_UPS + (200 if device == "cuda" else 20)
    )
    batches = [torch.randn(_LAYER_BATCH, channels, n, device=device).to(dtype) for n in lengths]
    for x in batches[:_WARM_UPS]:
        exact = copy.deepcopy(stock).double()(x[-1:].double())
        errors = [agreement.relative_error(layer(x)[-1:], exact) for layer in layers.values()]
        if not errors[1] <= agreement.ERROR_OVER_STOCK * errors[0] + 8 * torch.finfo(dtype).eps:
            raise WrongResultError(f"Conv1d at a length of {x.shape[2]} is off by {errors[1]:.2g}")

    def all_lengths(layer: nn.Module) -> None:
        for x in batches[_WARM_UPS:]:
            layer(x)

    row: report.Row = {"layer": f"depthwise Conv1d({channels}, k={_LAYER_TAPS}), accelerated"}
    for name, layer in layers.items():
        taken = _seconds(functools.partial(all_lengths, layer), device)
        row[f"{name} us"] = 1e6 * taken / (len(batches) - _WARM_UPS)
    row["speed-up"] = row["PyTorch us"] / row["polykern us"]
    note = (
        f"Batches of {_LAYER_BATCH}, with lengths of {_LAYER_LENGTHS[0]} to {_LAYER_LENGTHS[-1]}."
    )
    return Table("One layer, with a new length at each call", [row], [note])

"""Fused elementwise functions beside eager PyTorch, torch.compile and the memory floor."""

from __future__ import annotations

import functools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import polykern as pk
from polykern import lang as kl
from polykern.bench import timing
from polykern.bench.tables import Settings, Table, WrongResultError

Tensors = Sequence[torch.Tensor]


@pk.elementwise
def _chain(pixels: Any, mean: Any, gain: Any, offset: Any, scale: Any) -> Any:
    return kl.maximum((pixels * scale - mean) * gain + offset, 0)


def _eager_chain(pixels: Any, mean: Any, gain: Any, offset: Any) -> Any:
    return torch.relu((pixels * (1 / 255) - mean) * gain + offset)


@pk.elementwise
def _gate(mask: Any, x: Any, y: Any) -> Any:
    return kl.where(mask, 0.5 * x * (1 + kl.erf(x * math.sqrt(0.5))) * y, 0)


def _eager_gate(mask: Any, x: Any, y: Any) -> Any:
    return torch.where(mask, torch.nn.functional.gelu(x) * y, 0)


def _eager_and(a: Any, b: Any) -> Any:
    return torch.logical_and(a, b)


class _Work(NamedTuple):
    formula: str
    dtypes: tuple[torch.dtype, ...]
    ours: Callable[..., Any]
    eager: Callable[..., Any]


_WORK = {
    "chain": _Work(
        "relu((uint8 * number - float32) * bfloat16 + int32)",
        (torch.uint8, torch.float32, torch.bfloat16, torch.int32),
        lambda *arrays: _chain(*arrays, 1 / 255),
        _eager_chain,
    ),
    "gate": _Work(
        "where(bool, gelu(bfloat16) * float32, 0)",
        (torch.bool, torch.bfloat16, torch.float32),
        _gate,
        _eager_gate,
    ),
    "and": _Work(
        "logical_and(bfloat16, float32)",
        (torch.bfloat16, torch.float32),
        pk.logical_and,
        _eager_and,
    ),
}


class _Case(NamedTuple):
    work: str
    side: int
    layout: str = "dense"
    operand: int = -1
    """The one that has the layout."""
    backward: bool = False

    @property
    def name(self) -> str:
        dtype = str(_WORK[self.work].dtypes[self.operand]).removeprefix("torch.")
        layout = "" if self.layout == "dense" else f", {dtype} {self.layout}"
        return f"{self.work}{' backward' * self.backward}{layout}"


_LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "one row": lambda x: x[0].clone(),
    "one column": lambda x: x[:, :1].clone(),
}


def _cases(settings: Settings) -> list[_Case]:
    if settings.quick:
        return [_Case("chain", 256), _Case("gate", 256, "transposed"), _Case("and", 256, "one row")]
    if settings.device == "cpu":
        side = 2896  # 8M elements
        return [
            *(_Case("chain", each) for each in (64, 512, side)),
            _Case("gate", side),
            _Case("and", side),
            _Case("gate", side, "transposed"),
            _Case("gate", side, "one row"),
            _Case("gate", side, "one row", backward=True),
        ]
    side = 8192
    return [
        *(_Case(work, side, layout) for work in ("gate", "and") for layout in _LAYOUTS),
        _Case("gate", side, "transposed", 0),
        _Case("gate", side, "transposed", 1),
        _Case("chain", side),
        _Case("gate", side, backward=True),
        _Case("gate", side, "one row", backward=True),
    ]


def _inputs(case: _Case, device: str) -> Tensors:
    """A quarter of the values are zero, so that masks and logic have something to decide."""
    torch.manual_seed(0)
    arrays = []
    for dtype in _WORK[case.work].dtypes:
        values = torch.rand(case.side, case.side, device=device).mul_(4).sub_(1).relu_()
        arrays.append(values.to(dtype))
    arrays[case.operand] = _LAYOUTS[case.layout](arrays[case.operand])
    return arrays


def _backward_job(function: Callable[..., Any], arrays: Tensors, dy: torch.Tensor) -> timing.Job:
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in arrays]
    y, wanted = function(*leaves), [leaf for leaf in leaves if leaf.requires_grad]
    return lambda: torch.autograd.grad(y, wanted, dy, retain_graph=True)


def _check(case: _Case, contender: str, results: Any, expected: Any) -> None:
    """Loosely, since eager PyTorch rounds gelu to bfloat16 before it multiplies."""
    pairs = zip(results, expected, strict=True) if case.backward else [(results, expected)]
    for result, wanted in pairs:
        error = (result.float() - wanted.float()).abs().max()
        if result.dtype != wanted.dtype or not error <= 2e-2 * wanted.float().max():
            raise WrongResultError(f"{case.name}: {contender} is {error} from eager PyTorch")


def _row(case: _Case, settings: Settings) -> dict[str, str | float | None]:
    work, arrays = _WORK[case.work], _inputs(case, settings.device)
    functions = {"polykern": work.ours, "eager": work.eager}
    if not settings.quick and not case.backward and _compiles(settings.device):
        torch.compiler.reset()  # or it would stop specialising, and in the end compiling
        functions["torch.compile"] = torch.compile(work.eager, dynamic=False)
    jobs: dict[str, Any] = {name: functools.partial(f, *arrays) for name, f in functions.items()}
    moved = [*arrays, work.eager(*arrays)]
    if case.backward:
        jobs = {name: _backward_job(f, arrays, moved[-1]) for name, f in functions.items()}
        moved += jobs["eager"]()
    for name, job in jobs.items():
        _check(case, name, job(), jobs["eager"]())
    if settings.device == "cpu":
        times = timing.race(jobs)
    elif case.backward:  # autograd's own thread cannot be captured in a graph made afterwards
        times = {name: timing.synchronised_time(job) for name, job in jobs.items()}
    else:
        times = {name: timing.graph_time([job] * 4) for name, job in jobs.items()}
    floor = timing.memory_floor(sum(array.nbytes for array in moved), settings.device)
    return {
        "case": case.name,
        "elements": f"{case.side**2:,}",
        **{f"{name} us": times.get(name) for name in ("polykern", "eager", "torch.compile")},
        "floor us": floor,
        "eager speed-up": times["eager"] / times["polykern"],
        "% of floor": 100 * floor / times["polykern"],
    }


@functools.cache
def _compiles(device: str) -> bool:
    """torch.compile needs a C++ compiler on a CPU, and Triton on a GPU."""
    try:
        torch.compile(_eager_and)(*torch.ones(2, 8, device=device))
    except RuntimeError:
        return False
    return True


_FIRST_CALL = """
import sys, time, torch
from polykern.bench.suites import elementwise as suite
name, contender, device = sys.argv[1:]
work, arrays = suite._WORK[name], suite._inputs(suite._Case(name, 1024), device)
float(arrays[0][0, 0])
start = time.perf_counter()
function = work.ours if contender == "polykern" else torch.compile(work.eager)
float(function(*arrays)[0, 0])
print(time.perf_counter() - start)
"""


def _first_call(work: str, contender: str, device: str, cache: str) -> float:
    """Seconds in a new process, with every compiler's disk cache in the folder `cache`."""
    names = ("POLYKERN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
    environment = {**os.environ, **dict.fromkeys(names, cache)}
    command = [sys.executable, "-c", _FIRST_CALL, work, contender, device]
    return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


def _first_calls(settings: Settings) -> Table:
    table = Table("First call in a new process")
    table.notes.append("It includes loading each compiler. Cold is with empty disk caches.")
    works = ("chain",) if settings.device == "cpu" else ("gate", "and")
    for work in works:
        settings.progress(f"first call of {work}")
        with tempfile.TemporaryDirectory() as cache:
            first_call = functools.partial(_first_call, work, device=settings.device, cache=cache)
            table.rows.append(
                {
                    "case": work,
                    "polykern, cold s": first_call("polykern"),
                    "polykern, cached s": first_call("polykern"),
                    "torch.compile, cold s": first_call("torch.compile")
                    if _compiles(settings.device)
                    else None,
                }
            )
    return table


def run(settings: Settings) -> Iterator[Table]:
    table = Table("Elementwise functions of mixed dtypes")
    table.notes += [f"{name}: {work.formula}" for name, work in _WORK.items()]
    table.notes.append(
        "The floor moves each input and output once. Backward times include autograd."
    )
    for case in _cases(settings):
        settings.progress(case.name)
        table.rows.append(_row(case, settings))
    yield table
    if not settings.quick:
        yield _first_calls(settings)

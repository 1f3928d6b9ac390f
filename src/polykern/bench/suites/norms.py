"""The four norms, forward and backward, beside eager and compiled PyTorch and the floor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import polykern as pk
from polykern.bench import timing
from polykern.bench.tables import Settings, Table, WrongResultError

Norm = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Work(NamedTuple):
    norm: str
    shape: tuple[int, ...]
    """On a GPU. A CPU takes a sixteenth of the first axis."""
    layout: str = ""
    activation: str | None = None


_WORK = (
    Work("batch", (128, 96, 112, 112), "NHWC", "silu"),
    Work("batch", (128, 96, 56, 56), "NHWC", "silu"),
    Work("batch", (128, 672, 14, 14), "NHWC", "relu"),
    Work("batch", (128, 64, 56, 56), "NCHW"),
    Work("layer", (401408, 96)),
    Work("layer", (32768, 768)),
    Work("rms", (16384, 4096)),
    Work("group", (32, 320, 64, 64), "NHWC", "silu"),
    Work("group", (32, 256, 56, 56), "NCHW"),
)
_GROUPS = 32
# How many tensors the floor moves: forward, and then forward and backward.
_MOVED = {"batch": (3, 8), "group": (3, 8), "layer": (2, 5), "rms": (2, 5)}


def _ours(work: Work, x: Any, weight: Any, bias: Any) -> Any:
    if work.norm == "batch":
        return pk.batch_norm(x, None, None, weight, bias, training=True, activation=work.activation)
    if work.norm == "group":
        return pk.group_norm(x, _GROUPS, weight, bias, activation=work.activation)
    return pk.layer_norm(x, weight, bias) if work.norm == "layer" else pk.rms_norm(x, weight)


def _stock(work: Work, x: Any, weight: Any, bias: Any) -> Any:
    if work.norm == "batch":
        z = F.batch_norm(x, None, None, weight, bias, training=True)
    elif work.norm == "group":
        z = F.group_norm(x, _GROUPS, weight, bias)
    elif work.norm == "layer":
        z = F.layer_norm(x, weight.shape, weight, bias)
    else:
        z = F.rms_norm(x, weight.shape, weight, 1e-6)
    return getattr(F, work.activation)(z) if work.activation else z


def _arrays(work: Work, dtype: torch.dtype, settings: Settings) -> list[torch.Tensor]:
    """x, the weight, the bias and dy. PyTorch is fastest with these dtypes for the parameters."""
    share = 64 if settings.quick else 1 if settings.device == "cuda" else 16
    shape = max(2, work.shape[0] // share), *work.shape[1:]
    order = torch.channels_last if work.layout == "NHWC" else torch.contiguous_format
    x, dy = (
        torch.randn(shape, device=settings.device).to(dtype, memory_format=order) for _ in "xy"
    )
    own = torch.promote_types(dtype, torch.float32) if work.norm == "batch" else dtype
    weight, bias = (torch.rand(shape[1], device=settings.device).to(own) for _ in "wb")
    return [x, weight + 0.5, bias, dy]


def _forward(function: Norm, arrays: list[torch.Tensor]) -> Any:
    with torch.no_grad():
        return function(*arrays[:3])


def _both(function: Norm, arrays: list[torch.Tensor]) -> Any:
    leaves = [array.detach().requires_grad_() for array in arrays[:3]]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, arrays[3], allow_unused=True)


def _check(work: Work, arrays: list[torch.Tensor]) -> None:
    found = _both(functools.partial(_ours, work), arrays)
    expected = _both(functools.partial(_stock, work), [array.double() for array in arrays])
    for ours, exact in zip(found, expected, strict=True):
        # An element that lies at a corner of the activation may fall on either side.
        allowed = max(torch.finfo(arrays[0].dtype).eps, 2e-3)
        if exact is not None and not (ours - exact).norm() <= allowed * exact.norm():
            raise WrongResultError(f"{work.norm} norm of {work.shape} is wrong")


def _rows(work: Work, dtype: str, settings: Settings) -> Iterator[dict[str, Any]]:
    sets = [_arrays(work, getattr(torch, dtype), settings)]
    x = sets[0][0]
    _check(work, sets[0])
    if settings.device == "cuda":
        more = timing.copies_beyond_cache(x.nbytes) - 1
        sets += [[array.clone() for array in sets[0]] for _ in range(more)]
    functions: dict[str, Norm] = {
        "polykern": functools.partial(_ours, work),
        "eager": functools.partial(_stock, work),
    }
    if not settings.quick:
        torch.compiler.reset()
        functions["compiled"] = torch.compile(functools.partial(_stock, work), dynamic=False)
    passes = {"forward": _forward, "with backward": _both}
    for (title, step), moved in zip(passes.items(), _MOVED[work.norm], strict=True):
        jobs = {
            name: [functools.partial(step, function, arrays) for arrays in sets]
            for name, function in functions.items()
        }
        if settings.device == "cuda":
            times = {name: timing.graph_time(each) for name, each in jobs.items()}
        else:
            for (job,) in jobs.values():
                job()
            times = timing.race({name: job for name, (job,) in jobs.items()})
        floor, ours = timing.memory_floor(moved * x.nbytes, settings.device), times["polykern"]
        yield {
            "norm": " + ".join(filter(None, (work.norm, work.activation))),
            "x": f"{'x'.join(map(str, x.shape))} {work.layout}".strip(),
            "dtype": dtype,
            "pass": title,
            "floor us": floor,
            "polykern us": ours,
            "% of floor": 100 * floor / ours,
            **{f"{name} speed-up": times[name] / ours for name in list(times)[1:]},
        }


def run(settings: Settings) -> Iterator[Table]:
    table = Table("Norms in training, beside eager PyTorch and torch.compile")
    table.notes.append(
        "The floor moves each tensor once. For batch and group norm it reads x and dy twice, since "
        "their statistics span more than a cache holds."
    )
    usual = "bfloat16" if settings.device == "cuda" else "float32"
    for work in _WORK[2:7:2] if settings.quick else _WORK:
        for dtype in settings.dtypes or (usual,):
            settings.progress(f"{work.norm} norm of {work.shape}, {dtype}")
            table.rows += _rows(work, dtype, settings)
    yield table

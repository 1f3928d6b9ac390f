"""The short causal convolution of language models, beside its peers and the floor."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from polykern.bench import timing
from polykern.bench.models.agreement import relative_error
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

Convolve = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_TAPS, _MEAN_LENGTH, _CHUNKS, _STEPS = 4, 512, 4, 200
# The parts of the floor's speed that polykern is to reach on a GPU, and how often x is moved.
_PASSES = {"forward": (0.8, 2), "forward and backward": (0.75, 5)}


class Shape(NamedTuple):
    rows: int
    channels: int
    tokens: int
    adjacent: bool

    def __str__(self) -> str:
        order = "channels adjacent" if self.adjacent else "channels first"
        return f"{self.rows} x {self.channels} x {self.tokens}, {order}"

    def draw(self, dtype: torch.dtype, device: str) -> torch.Tensor:
        if self.adjacent:
            return torch.randn(self.rows, self.tokens, self.channels, dtype=dtype, device=device).mT
        return torch.randn(self[:3], dtype=dtype, device=device)


_SHAPES = {
    "cuda": [Shape(8, 4096, 4096, False), Shape(8, 4096, 4096, True), Shape(1, 8192, 8192, True)],
    "cpu": [Shape(2, 1536, 2048, False), Shape(2, 1536, 2048, True)],
}


def run(settings: Settings) -> Iterator[Table]:
    device = settings.device
    for name in settings.dtypes or ("bfloat16" if device == "cuda" else "float32",):
        dtype = getattr(torch, name)
        tables = {
            work: Table(f"Causal convolution with bias and SiLU, {work}, {name}")
            for work in _PASSES
        }
        for shape in [Shape(1, 16, 64, True)] if settings.quick else _SHAPES[device]:
            settings.progress(str(shape))
            for work, row in _measure(shape, dtype, settings):
                tables[work].rows.append(row)
        tables["forward"].notes.append(
            f"Packed rows hold sequences of {_MEAN_LENGTH} tokens on average. Chunked is {_CHUNKS} "
            "calls that pass a state on. Each cost is the time over that of a whole call."
        )
        yield from tables.values()
        yield _steps(dtype, device)


def _stock(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    y = functional.conv1d(x, weight[:, None], bias, padding=_TAPS - 1, groups=len(bias))
    return functional.silu(y[..., : x.shape[2]])


def _fla(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, gluon: bool) -> Any:
    os.environ["FLA_CONV_GLUON"] = str(int(gluon))  # which its backward pass reads too
    convolve = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
    return convolve(x.mT, weight, bias, activation="silu")[0].mT


def _peers(device: str) -> dict[str, Convolve]:
    peers: dict[str, Convolve] = {"PyTorch": _stock}
    if device == "cuda" and importlib.util.find_spec("fla"):
        peers["fla-core"] = functools.partial(_fla, gluon=False)
        peers["fla-core Gluon"] = functools.partial(_fla, gluon=True)
    if device == "cuda" and importlib.util.find_spec("causal_conv1d_cuda"):
        real = importlib.import_module("causal_conv1d").causal_conv1d_fn
        peers["causal-conv1d"] = functools.partial(real, activation="silu")
    return peers


def _chunked(chunks: list[torch.Tensor], weight: torch.Tensor, bias: torch.Tensor) -> list[Any]:
    results, state = [], None
    for chunk in chunks:
        y, state = causal_conv1d_fn(chunk, weight, bias, None, state, True, activation="silu")
        results.append(y)
    return results


def _measure(
    shape: Shape, dtype: torch.dtype, settings: Settings
) -> Iterator[tuple[str, dict[str, Any]]]:
    device = settings.device
    torch.manual_seed(0)
    x, dy = shape.draw(dtype, device), shape.draw(dtype, device)
    weight, bias = (torch.randn(shape.channels, *more).to(x) for more in ([_TAPS], []))
    ids = (torch.rand(shape.rows, shape.tokens, device=device) * _MEAN_LENGTH < 1).cumsum(1).int()
    whole = functools.partial(causal_conv1d_fn, activation="silu")
    peers = _peers(device)
    contenders: dict[str, Any] = peers | {
        "polykern": whole,
        "packed": functools.partial(whole, seq_idx=ids),
    }

    def both_passes(convolve: Convolve, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = [array.detach().requires_grad_() for array in arrays[1:]]
        y = convolve(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, arrays[0])

    few = [array[:, :16] for array in (dy, x)] + [weight[:16], bias[:16]]
    exact = both_passes(_stock, *(array.double() for array in few))
    for name in (*peers, "polykern"):
        y, dx, dw, db = both_passes(contenders[name], dy, x, weight, bias)
        errors = map(relative_error, (y[:, :16], dx[:, :16], dw[:16], db[:16]), exact)
        if max(errors) > max(4 * torch.finfo(dtype).eps, 1e-3):
            raise WrongResultError(f"{name} is wrong on {shape}")

    chunks = [each.clone() for each in x.chunk(_CHUNKS, 2)]
    for work, (target, moves) in _PASSES.items():
        jobs: dict[str, timing.Job] = {
            name: functools.partial(convolve, x, weight, bias)
            if work == "forward"
            else functools.partial(both_passes, convolve, dy, x, weight, bias)
            for name, convolve in contenders.items()
        }
        if work == "forward":
            jobs["chunked"] = functools.partial(_chunked, chunks, weight, bias)
        if device == "cuda":
            times = {name: timing.graph_time([job] * 2, repeats=3) for name, job in jobs.items()}
        else:
            for job in jobs.values():  # a compile would use up the time that a job is given
                job()
            times = timing.race(jobs, 0.01 if settings.quick else 0.5)
        floor, ours = timing.memory_floor(moves * x.nbytes, device), times["polykern"]
        row: dict[str, Any] = {"shape": str(shape), "floor us": floor}
        row |= {f"{name} us": times[name] for name in (*peers, "polykern")}
        row["speed-up"] = min(times[name] for name in peers) / ours
        row |= {"of the floor": floor / ours, "target": target} if device == "cuda" else {}
        yield (
            work,
            row | {f"{n} cost": times[n] / ours for n in ("packed", "chunked") if n in times},
        )


def _steps(dtype: torch.dtype, device: str) -> Table:
    """On tensors so small that the time is the host's."""
    x, state, weight = (torch.ones(2, 64, n, dtype=dtype, device=device) for n in (1, _TAPS, _TAPS))
    indices = torch.arange(2, dtype=torch.int32, device=device)
    update = functools.partial(causal_conv1d_update, x, state, weight[0], None, "silu")

    def stock() -> torch.Tensor:
        window = torch.cat([state, x], 2)
        state.copy_(window[..., 1:])
        return functional.silu(functional.conv1d(window, weight[0, :, None], groups=64)[..., -1:])

    def repeated(step: timing.Job) -> None:
        for _ in range(_STEPS):
            step()

    steps: dict[str, timing.Job] = {
        "PyTorch": stock,
        "polykern": update,
        "from a pool": functools.partial(update, None, indices),
    }
    jobs = {name: functools.partial(repeated, step) for name, step in steps.items()}
    with torch.no_grad():
        for step in steps.values():
            step()
        times = (timing.synchronised_race if device == "cuda" else timing.race)(jobs)
    row: dict[str, Any] = {f"{name} us": time / _STEPS for name, time in times.items()}
    return Table(
        "Host time of a warm decoding step", [row | ({"target us": 12} if device == "cuda" else {})]
    )

"""Whole timm models, stock beside accelerated, and what `accelerate` costs the host."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping

import timm
import torch
from torch import nn

from polykern.bench import layers
from polykern.bench.networks import (
    LAYOUTS,
    Network,
    has_fast_bfloat16,
    is_slow,
    model_times,
    side_by_side,
    usual_batch,
    wall_times,
)
from polykern.bench.tables import Settings, Table, WrongResultError
from polykern.bench.timing import Job, graph_time, race, synchronised_race
from polykern.torch import accelerate

MODELS = ("efficientnet_b0", "mobilenetv2_100", "convnext_tiny")

_SECONDS = 2.0
_SLOW_SECONDS = 8.0  # a step can take a second, and one or two samples are mostly noise
_HOST_CALLS = 200


def run(settings: Settings) -> Iterator[Table]:
    device = settings.device
    fast = has_fast_bfloat16(device)
    usual = ("bfloat16", "float32") if device == "cpu" else ("bfloat16" if fast else "float16",)
    for name in settings.dtypes or usual:
        dtype = getattr(torch, name)
        slow = is_slow(device, dtype)
        batch = 2 if settings.quick else usual_batch(device, dtype)
        size = 32 if settings.quick else 224
        precision = f"{name} autocast" if dtype.itemsize == 2 else name
        table = Table(f"Whole models, {precision}, batch {batch} of {size}x{size}")
        first_only = settings.quick or (slow and not settings.dtypes)
        for model in MODELS[:1] if first_only else MODELS:
            for layout in LAYOUTS:
                settings.progress(f"{model}, {name}, {layout}")
                row = _measure(model, (batch, 3, size, size), dtype, layout, settings)
                table.rows.append({"model": model, "layout": layout, **row})
        table.notes.append(
            "A step is forward, cross-entropy, backward and SGD. Batch-1 is inference on one image."
        )
        if device == "cuda":
            table.notes.append(
                "Replay is the step in a CUDA graph; the rest are eager wall times. Peak is the "
                "memory that a step adds."
            )
        if slow:
            table.notes.append(
                f"PyTorch has no fast {name} on this CPU, so the dense layers, which both sides "
                f"leave to it, are slow.{f' --dtype {name} runs every model.' * first_only}"
            )
        yield table
    settings.progress("host cost")
    yield _host_cost()


def _measure(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, layout: str, settings: Settings
) -> dict[str, float]:
    torch.manual_seed(0)
    batch = torch.randn(shape, device=settings.device)
    stock, accelerated = side_by_side(timm.create_model(name), [batch], dtype, layout)
    with layers.recording(stock.model) as calls:
        stock.train()
    for call in {call.signature: call for call in calls}.values():
        if not (agreement := layers.check(call)).holds:
            raise WrongResultError(f"{call.name} of {name} has errors {agreement.errors}")
    calls.clear()
    seconds = _SLOW_SECONDS if is_slow(settings.device, dtype) else _SECONDS
    seconds = 0.01 if settings.quick else seconds
    whole = model_times(stock, accelerated, seconds)
    measured = {"step": whole["training step"], "inference": whole["inference"]}
    sides = {"PyTorch": stock, "polykern": accelerated}
    singles = {side: Network(n.model, n.batch[:1], dtype).infer for side, n in sides.items()}
    measured["batch-1"] = _single_times(singles, settings.device, seconds)
    row: dict[str, float] = {}
    if batch.is_cuda:
        row |= {f"{side} peak MB": _peak_bytes(n) / 1e6 for side, n in sides.items()}
        measured["replay"] = {side: _replay_ms(n) for side, n in sides.items()}
    for work, times in measured.items():
        row |= {f"{side} {work} ms": time for side, time in times.items()}
        row[f"{work} speed-up"] = times["PyTorch"] / times["polykern"]
    return row


def _single_times(jobs: Mapping[str, Job], device: str, seconds: float) -> dict[str, float]:
    """On a GPU the host is the limit, and only turns of one call are shorter than its noise."""
    if device == "cpu":
        return wall_times(jobs, device, seconds / 4)
    return {side: time / 1e3 for side, time in synchronised_race(jobs, seconds).items()}


def _peak_bytes(network: Network) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    network.train()
    return torch.cuda.max_memory_allocated() - before


def _replay_ms(network: Network) -> float:
    torch.cuda.empty_cache()  # a capture cannot reclaim the memory of earlier graphs itself
    return graph_time([network.train]) / 1e3


class _Blur(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.ones(8, 1, 3, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.conv2d(x, self.weight, groups=8)


class _Additions(nn.Module):
    def forward(self, x: torch.Tensor) -> None:
        for _ in range(_HOST_CALLS):
            x.add(x)


def _repeat(module: nn.Module, x: torch.Tensor, times: int) -> None:
    with torch.no_grad():
        for _ in range(times):
            module(x)


def _host_cost() -> Table:
    """On CPU tensors so small that the time is all overhead."""
    x = torch.ones(1, 8, 4, 4)
    table = Table("Host time of one call on a tiny CPU tensor")
    for label, module, watched in (
        ("depthwise Conv2d", nn.Conv2d(8, 8, 3, groups=8), False),
        ("depthwise F.conv2d in a module", _Blur(), False),
        ("addition in a method that is not watched", _Additions(), False),
        ("addition in a watched method", _Additions(), True),
    ):
        twin = copy.deepcopy(module)
        accelerate(twin, watch=[twin] if watched else [])
        calls = 1 if isinstance(module, _Additions) else _HOST_CALLS
        sides = {"stock us": module, "accelerated us": twin}
        times = race({side: functools.partial(_repeat, m, x, calls) for side, m in sides.items()})
        table.rows.append({"call": label, **{s: t / _HOST_CALLS for s, t in times.items()}})
    return table

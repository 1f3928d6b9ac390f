"""Models of transformers, stock beside accelerated, where the host is the limit."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from polykern.bench.language_models import VOCABULARY, small_model
from polykern.bench.tables import SIDES, Settings, Table, WrongResultError
from polykern.bench.timing import Job, memory_floor, race, synchronised_race
from polykern.torch import accelerate, report

MODELS = ("Llama", "Mamba", "LFM2", "Qwen3-Next", "SegFormer")

_WIDTH, _LAYERS, _PROMPT, _NEW_TOKENS = 128, 4, 16, 8
_MAMBA_CHANNELS, _MAMBA_PROMPT = 1536, 2048
_LEAST_SPEED_UP, _LEAST_FOR_A_PROMPT = 0.98, 4.0


def run(settings: Settings) -> Iterator[Table]:
    table = Table("Accelerated transformers models from small configurations, float32, batch 1")
    for name in MODELS[:2] if settings.quick else MODELS:
        settings.progress(name)
        table.rows.append(_whole_model(name, settings))
    table.notes.append(
        f"A language model has {_LAYERS} layers of width {_WIDTH}, and generates {_NEW_TOKENS} "
        f"tokens after a prompt of {_PROMPT}. SegFormer is B0, on one image of 128x128."
    )
    yield table
    settings.progress("Mamba's convolution")
    title = "The convolution of Mamba-130M on a prompt, as transformers calls it, float32"
    yield Table(title, [_prompt(settings)])


def _whole_model(name: str, settings: Settings) -> dict[str, Any]:
    stock = small_model(name, _WIDTH, _LAYERS).to(settings.device)
    models = stock, accelerate(copy.deepcopy(stock))
    if name == "SegFormer":
        x = torch.randn(1, 3, 128, 128, device=settings.device)
        jobs = [functools.partial(model, x) for model in models]
    else:
        x = torch.randint(3, VOCABULARY, (1, _PROMPT), device=settings.device)
        length = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        jobs = [functools.partial(model.generate, x, **length) for model in models]
    with torch.no_grad():
        _require_agreement(name, *(model(x).logits for model in models))
        times = _times(jobs, settings)
    taken = len(report(models[1]).taken)
    return {"model": name, "modules taken": taken, **times, "target": _LEAST_SPEED_UP}


class _MambaConvolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(_MAMBA_CHANNELS, 1, 4))
        self.bias = nn.Parameter(torch.randn(_MAMBA_CHANNELS))

    def forward(self, projected: torch.Tensor) -> torch.Tensor:
        x = projected.transpose(1, 2)[:, :_MAMBA_CHANNELS]  # the other half is the gate
        y = nn.functional.conv1d(x, self.weight, self.bias, padding=3, groups=_MAMBA_CHANNELS)
        return y[..., : x.shape[-1]]


def _prompt(settings: Settings) -> dict[str, Any]:
    tokens = 64 if settings.quick else _MAMBA_PROMPT
    stock = _MambaConvolution().to(settings.device)
    x = torch.randn(1, tokens, 2 * _MAMBA_CHANNELS, device=settings.device)
    jobs = [functools.partial(model, x) for model in (stock, accelerate(copy.deepcopy(stock)))]
    with torch.no_grad():
        _require_agreement("Mamba's convolution", *(job() for job in jobs))
        times = _times(jobs, settings)
    floor = memory_floor(x.nbytes, settings.device) / 1e3
    target = _LEAST_FOR_A_PROMPT if settings.device == "cpu" else _LEAST_SPEED_UP
    return {"tokens": tokens, "floor ms": floor, **times, "target": target}


def _require_agreement(name: str, expected: torch.Tensor, found: torch.Tensor) -> None:
    # On a GPU PyTorch's own convolution may use TF32.
    if not (found - expected).abs().max() <= 5e-3 * expected.abs().max():
        raise WrongResultError(f"the accelerated {name} disagrees with the stock one")


def _times(jobs: list[Any], settings: Settings) -> dict[str, float]:
    sides: dict[str, Job] = dict(zip(SIDES, jobs, strict=True))
    for job in sides.values():
        job()
    clock = race if settings.device == "cpu" else synchronised_race
    times = clock(sides, 0.01 if settings.quick else 1.5)
    row = {f"{side} ms": time / 1e3 for side, time in times.items()}
    return row | {"speed-up": times["PyTorch"] / times["polykern"]}

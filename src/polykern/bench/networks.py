"""A model on a batch, stock beside accelerated: inference, a training step, and their times."""

from __future__ import annotations

import copy
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from polykern.bench.timing import Job, race, synchronised_time
from polykern.frontends.torch import private
from polykern.torch import accelerate

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}

_GPU_CALLS, _LEAST_GPU_ROUNDS = 4, 2
_ROOM_FOR_LARGE_BATCH = 40 << 30


def has_fast_bfloat16(device: str) -> bool:
    """Without the instructions, PyTorch's own bfloat16 layers take several times as long."""
    if device == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    has_onednn = torch.backends.mkldnn.is_available()
    return bool(has_onednn and private.onednn_has_bfloat16())


def is_slow(device: str, dtype: torch.dtype) -> bool:
    """Whether stock PyTorch needs about a second an image to train a small model."""
    fast = dtype is torch.float32 or (dtype is torch.bfloat16 and has_fast_bfloat16(device))
    return device == "cpu" and not fast


def usual_batch(device: str, dtype: torch.dtype) -> int:
    """Enough to keep a GPU busier than its host, and few enough for a CPU to finish soon."""
    if device == "cuda":
        return 128 if torch.cuda.mem_get_info()[0] > _ROOM_FOR_LARGE_BATCH else 32
    return 2 if is_slow(device, dtype) else 8


def autocast(device: str, dtype: torch.dtype) -> AbstractContextManager[Any]:
    half = dtype.itemsize == 2
    return torch.autocast(device, dtype if half else None, enabled=half)


class Network:
    """A classifier and its batch. A 16-bit dtype means autocast, with float32 weights."""

    def __init__(self, model: nn.Module, batch: torch.Tensor, dtype: torch.dtype) -> None:
        self.model, self.batch, self.dtype = model, batch, dtype
        # The steps are small, so that the weights stay alike however often a side is timed.
        self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def logits(self, *, training: bool) -> torch.Tensor:
        if self.model.training != training:
            self.model.train(training)
        with autocast(self.batch.device.type, self.dtype):
            logits = self.model(self.batch)
        while not isinstance(logits, torch.Tensor):  # there are auxiliary heads
            logits = next(iter(logits.values() if isinstance(logits, Mapping) else logits))
        return logits.flatten(1)

    def infer(self) -> torch.Tensor:
        with torch.no_grad():
            return self.logits(training=False)

    def train(self) -> torch.Tensor:
        """One step of SGD towards arbitrary labels. Returns the logits from before it."""
        logits = self.logits(training=True)
        labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
        nn.functional.cross_entropy(logits.float(), labels).backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return logits.detach()


def side_by_side(
    model: nn.Module, batches: Sequence[torch.Tensor], dtype: torch.dtype, layout: str
) -> tuple[Network, Network]:
    """The stock model on the first batch, and an accelerated copy on the last."""
    stored = torch.promote_types(dtype, torch.float32)
    order = LAYOUTS[layout]
    model.to(batches[0].device, stored)
    if layout == "NHWC":
        model.to(memory_format=order)
    first, last = (b.to(stored).contiguous(memory_format=order) for b in (batches[0], batches[-1]))
    return Network(model, first, dtype), Network(accelerate(copy.deepcopy(model)), last, dtype)


def wall_times(jobs: Mapping[str, Job], device: str, seconds: float) -> dict[str, float]:
    """Each job's best time in milliseconds, host work included.

    On a CPU each gets `seconds`. On a GPU they share them, in turns of a few queued calls.
    """
    if device == "cpu":
        return {name: taken / 1e3 for name, taken in race(jobs, seconds).items()}
    rounds, end = list[dict[str, float]](), time.perf_counter() + seconds
    while len(rounds) < _LEAST_GPU_ROUNDS or time.perf_counter() < end:
        rounds.append({name: synchronised_time(job, _GPU_CALLS, 1) for name, job in jobs.items()})
    return {name: min(times[name] for times in rounds) / 1e3 for name in jobs}


def model_times(
    stock: Network, accelerated: Network, seconds: float
) -> dict[str, dict[str, float]]:
    """The `wall_times` of "PyTorch" and "polykern", for "inference" and a "training step"."""
    device = stock.batch.device.type
    jobs = {
        "inference": {"PyTorch": stock.infer, "polykern": accelerated.infer},
        "training step": {"PyTorch": stock.train, "polykern": accelerated.train},
    }
    return {work: wall_times(sides, device, seconds) for work, sides in jobs.items()}

"""A model on a batch, run by one contender: its step, its results and its peak memory."""

from __future__ import annotations

import copy
import itertools
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import nn

from polykern.bench.inductor import MAX_AUTOTUNE
from polykern.bench.models import runtimes
from polykern.frontends.torch import private
from polykern.torch import accelerate, compiling, freeze

Results = dict[str, dict[str, NDArray[Any]]]
"""The "outputs", and in training the "gradients" and "statistics", each by name."""

_ROOM_FOR_LARGE_BATCH = 40 << 30
_CALLS_UNTIL_WARM = {"cpu": 1, "cuda": 4}
"""Those who replay CUDA graphs have captured them by then."""
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _compiled(**options: Any) -> Callable[[nn.Module, torch.Tensor], Any]:
    return lambda model, batch: torch.compile(model, dynamic=False, **options)


def _inductor(model: nn.Module, batch: torch.Tensor) -> Any:
    return _compiled(mode="reduce-overhead" if batch.is_cuda else None)(model, batch)


ENGINES: dict[str, Callable[[nn.Module, torch.Tensor], Any]] = {
    "PyTorch": lambda model, batch: model,
    "torch.compile": _inductor,
    "max-autotune": _compiled(options=MAX_AUTOTUNE | {"triton.cudagraphs": True}),
    "accelerate": lambda model, batch: accelerate(model),
    "polykern": _compiled(backend=compiling.backend),
    "polykern, any size": lambda model, batch: torch.compile(model, backend=compiling.backend),
    "polykern replay": _compiled(backend=compiling.backend, mode="reduce-overhead"),
    "polykern freeze": freeze,
    "ONNX Runtime": runtimes.onnx_runtime,
    "OpenVINO": runtimes.openvino,
}


class Contender(NamedTuple):
    engine: str
    layout: str = "NHWC"


class Task(NamedTuple):
    """The model is in the mode that it will run in, and nothing changes it."""

    model: nn.Module
    batch: torch.Tensor
    dtype: torch.dtype
    device: str
    training: bool
    autocast: bool = True
    """Without it, a 16-bit dtype is that of the weights too."""


def has_fast_bfloat16(device: str) -> bool:
    """Without the instructions, PyTorch's own bfloat16 layers take several times as long."""
    if device == "cuda":
        return torch.cuda.get_device_capability() >= (8, 0)
    return bool(torch.backends.mkldnn.is_available() and private.onednn_has_bfloat16())


def usual_batch(device: str, dtype: torch.dtype) -> int:
    """Enough to keep a GPU busier than its host, and few enough for a CPU to finish soon."""
    if device == "cuda":
        return 128 if torch.cuda.mem_get_info()[0] > _ROOM_FOR_LARGE_BATCH else 32
    is_fast = dtype is torch.float32 or (dtype is torch.bfloat16 and has_fast_bfloat16(device))
    return 8 if is_fast else 2


class Network:
    def __init__(self, task: Task, contender: Contender) -> None:
        self.task = task
        self._autocast = task.autocast and task.dtype.itemsize == 2
        stored = torch.float32 if self._autocast else task.dtype
        self.model = copy.deepcopy(task.model).to(task.device, stored)
        order = _CHANNELS_LAST.get(task.batch.ndim) if contender.layout == "NHWC" else None
        self._stored, self._order = stored, order
        self.feed(task.batch)
        if order:
            for weight in self.model.parameters():
                if weight.ndim == self.batch.ndim:
                    weight.data = weight.data.to(memory_format=order)
        self._parameters = list(self.model.parameters())
        self._labels = torch.arange(len(self.batch), device=task.device)
        self._reserved = self._reserved_bytes()
        self._started = time.perf_counter()
        self._call = ENGINES[contender.engine](self.model, self.batch)

    def feed(self, batch: torch.Tensor) -> None:
        """The steps that follow take this batch."""
        self.batch = batch.to(self.task.device, self._stored).contiguous()
        if self._order:
            self.batch = self.batch.contiguous(memory_format=self._order)

    def step(self) -> list[torch.Tensor]:
        """Inference, or the forward pass, a loss and the backward pass. Gives the outputs."""
        task = self.task
        if not (task.training or self._autocast):  # entering autocast would show at batch 1
            with torch.no_grad():
                return float_tensors(self._call(self.batch))
        if task.training:
            for parameter in self._parameters:
                parameter.grad = None
        precision = task.dtype if self._autocast else None
        with (
            torch.set_grad_enabled(task.training),
            torch.autocast(task.device, precision, enabled=self._autocast),
        ):
            outputs = float_tensors(self._call(self.batch))
        if task.training:
            self._loss(outputs).backward()
        return outputs

    def _loss(self, outputs: list[torch.Tensor]) -> torch.Tensor:
        """Cross-entropy towards arbitrary labels, or else the distance from one."""
        wide = [it.to(torch.promote_types(it.dtype, torch.float32)) for it in outputs]
        if len(wide) == 1 and wide[0].ndim == 2 and wide[0].shape[1] > 1:
            return nn.functional.cross_entropy(wide[0], self._labels % wide[0].shape[1])
        return torch.stack([(output - 1).square().mean() for output in wide]).sum()

    def warm_up(self) -> float:
        """Gives the seconds from the making of this to the end of its first step."""
        self.step()
        if self.batch.is_cuda:
            torch.cuda.synchronize()
        first = time.perf_counter() - self._started
        for _ in range(_CALLS_UNTIL_WARM[self.task.device] - 1):
            self.step()
        return first

    def results(self) -> Results:
        """Of one step from the task's own statistics."""
        with torch.no_grad():
            for buffer, first in zip(self.model.buffers(), self.task.model.buffers(), strict=True):
                buffer.copy_(first)
        found = {"outputs": {f"output {n}": output for n, output in enumerate(self.step())}}
        if self.task.training:
            found["gradients"] = {
                name: torch.zeros_like(weight) if weight.grad is None else weight.grad
                for name, weight in self.model.named_parameters()
            }
            buffers = self.model.named_buffers()
            found["statistics"] = {name: it for name, it in buffers if it.is_floating_point()}
        return {
            kind: {name: _as_array(tensor) for name, tensor in tensors.items()}
            for kind, tensors in found.items()
            if tensors
        }

    def peak_bytes(self) -> int:
        """What a warm step needs beyond the model and the batch. Ask before making another."""
        for parameter in self._parameters:
            parameter.grad = None
        if self.task.device == "cuda":  # the allocator counts a CUDA graph's memory as free
            self._reserved_bytes()
            torch.cuda.reset_peak_memory_stats()
            self.step()
            return torch.cuda.max_memory_reserved() - self._reserved
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports every start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.step()
        events: Any = profile.kineto_results
        changes = sorted((event.start_ns(), event.nbytes()) for event in events.events())
        return int(max(itertools.accumulate(change for _, change in changes)))

    def _reserved_bytes(self) -> int:
        if self.task.device != "cuda":
            return 0
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()


def float_tensors(outputs: Any) -> list[torch.Tensor]:
    leaves = [outputs] if isinstance(outputs, torch.Tensor) else private.tree_leaves(outputs)
    return [it for it in leaves if isinstance(it, torch.Tensor) and it.is_floating_point()]


def _as_array(tensor: torch.Tensor) -> NDArray[Any]:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.detach().to("cpu", wide, copy=True).numpy()

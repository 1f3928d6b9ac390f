"""The depthwise calls of a running model, each replayed alone to be checked and timed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from polykern.bench.networks import autocast
from polykern.bench.timing import graph_time, race
from polykern.runtime import hooks
from polykern.runtime.plans import Choice
from polykern.torch import accelerate

RESULTS = ("y", "dx", "dw", "db")

# For the 16-bit types, twice the error of one correct rounding. The others allow for long sums.
TOLERANCES = {
    torch.bfloat16: 2.0**-7,
    torch.float16: 2.0**-10,
    torch.float32: 1e-5,
    torch.float64: 1e-12,
}

_GRAPH_CALLS = 4


class Convolve(nn.Module):
    """A bare call of conv2d, so that a replay takes the route that a model's calls take."""

    def forward(self, *tensors: Any, **geometry: Any) -> torch.Tensor:
        return nn.functional.conv2d(*tensors, **geometry)


@dataclass
class LayerCall:
    name: str
    tensors: tuple[torch.Tensor, ...]
    """x, the weight, and the bias if there is one, with the strides that they had."""
    geometry: dict[str, Any]
    dy: torch.Tensor
    """Seeded noise, laid out as the real gradient was.

    The real one would hide faults: it can underflow, and before a batch norm its sums cancel.
    """

    @property
    def description(self) -> str:
        x, weight = self.tensors[:2]
        text = f"{'x'.join(map(str, x.shape[-3:]))} k{_brief(weight.shape[2:])}"
        for letter, option in (("s", "stride"), ("d", "dilation")):
            if (value := _brief(self.geometry[option])) != "1":
                text += f" {letter}{value}"
        multiplier = weight.shape[0] // x.shape[-3]
        return f"{text} m{multiplier}" if multiplier > 1 else text

    @property
    def signature(self) -> Hashable:
        """Equal for calls that take the same time."""
        layouts = [(t.shape, t.stride(), t.dtype) for t in (*self.tensors, self.dy)]
        return *layouts, repr(self.geometry)

    def forward(self, convolve: nn.Module) -> torch.Tensor:
        with torch.no_grad(), autocast(self.dy.device.type, self.dy.dtype):
            y: torch.Tensor = convolve(*self.tensors, **self.geometry)
        return y

    def forward_and_backward(self, convolve: nn.Module) -> tuple[torch.Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in self.tensors]
        with autocast(self.dy.device.type, self.dy.dtype):
            y = convolve(*leaves, **self.geometry)
        return y.detach(), *torch.autograd.grad(y, leaves, self.dy)


def _brief(sizes: Any) -> str:
    sizes = [sizes] if isinstance(sizes, int) else list(sizes)
    return "x".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1]))


def _noise(like: torch.Tensor) -> torch.Tensor:
    """Gaps and broadcasts between the elements are kept, as the kernel chosen depends on them."""
    span = 1 + sum((size - 1) * step for size, step in zip(like.shape, like.stride(), strict=True))
    offset = int(like.storage_offset())
    generator = torch.Generator(like.device).manual_seed(0)
    flat = torch.rand(offset + span, generator=generator, device=like.device).sub_(0.5)
    return flat.to(like.dtype).as_strided(like.shape, like.stride(), offset)


class _Recorder(TorchFunctionMode):
    """Finds depthwise calls by watching the whole model, independently of `accelerate`."""

    def __init__(self) -> None:
        self.calls: list[LayerCall] = []
        self.running: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.conv2d:
            self._record(result, *args, **(kwargs or {}))
        return result

    def _record(
        self,
        y: torch.Tensor,
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        if groups != input.shape[-3] or (groups == 1 and weight.shape[0] > 1):
            return
        tensors = tuple(tensor.detach() for tensor in (input, weight, bias) if tensor is not None)
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        call = LayerCall(self.running[-1], tensors, geometry, _noise(y))
        self.calls.append(call)
        if y.requires_grad:
            y.register_hook(lambda dy: setattr(call, "dy", _noise(dy)))

    def enter(self, name: str, *_: Any) -> None:
        self.running.append(name)

    def leave(self, *_: Any) -> None:
        self.running.pop()


@contextmanager
def recording(model: nn.Module) -> Iterator[list[LayerCall]]:
    """Yields a list that gains each depthwise call that a stock model makes inside the block."""
    recorder = _Recorder()
    with ExitStack() as stack:
        for name, module in model.named_modules():
            enter = functools.partial(recorder.enter, name or "the model")
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(recorder.leave))
        with recorder:
            yield recorder.calls


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    """The largest difference over the largest value. A NaN anywhere makes it infinite."""
    difference = (result.double() - reference).abs().max().item()
    largest = reference.abs().max().item()
    if not math.isfinite(difference):
        return math.inf
    # Below the smallest normal number, a correct rounding has a fixed error, not a relative one.
    return float(difference / max(largest, torch.finfo(result.dtype).tiny))


@dataclass(frozen=True)
class Agreement:
    """Relative errors, by the names in RESULTS, against PyTorch in float64."""

    errors: dict[str, float]
    tolerance: float
    choices: tuple[Choice, ...]
    """The plans that polykern ran."""

    @property
    def holds(self) -> bool:
        return bool(self.choices) and max(self.errors.values()) <= self.tolerance


@functools.cache
def _contenders() -> dict[str, nn.Module]:
    return {"PyTorch": Convolve(), "polykern": accelerate(Convolve())}


def check(call: LayerCall) -> Agreement:
    """The reference starts from the values that autocast would round the arguments to."""
    dtype = call.dy.dtype
    wide = [t.to(dtype).double().contiguous() for t in (*call.tensors, call.dy)]
    exact = LayerCall(call.name, tuple(wide[:-1]), call.geometry, wide[-1])
    references = exact.forward_and_backward(_contenders()["PyTorch"])
    choices: list[Choice] = []
    with hooks.observe_calls(choices.append):
        results = call.forward_and_backward(_contenders()["polykern"])
    errors = dict(zip(RESULTS, map(relative_error, results, references), strict=False))
    return Agreement(errors, TOLERANCES[dtype], tuple(choices))


def layer_times(
    run: Callable[[nn.Module], object], device: str, seconds: float
) -> dict[str, float]:
    """Milliseconds for "PyTorch" and "polykern" to `run`. On a GPU that is the device's time."""

    def discarding(convolve: nn.Module) -> None:
        run(convolve)

    jobs = {name: functools.partial(discarding, c) for name, c in _contenders().items()}
    if device == "cuda":
        torch.cuda.empty_cache()  # a capture cannot reclaim the memory of earlier graphs itself
        return {name: graph_time([job] * _GRAPH_CALLS) / 1e3 for name, job in jobs.items()}
    return {name: time / 1e3 for name, time in race(jobs, seconds).items()}

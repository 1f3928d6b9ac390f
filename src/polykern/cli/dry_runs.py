"""Finding the operator calls of a PyTorch model by running it on tensors that have no data.

PyTorch's fake tensors follow a device's own rules for autocast, and mostly for memory order, with
no such device present, and a batch of any size takes no memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from polykern.cli import environment, models, output
from polykern.core.targets import Target
from polykern.frontends.torch import FRONTEND
from polykern.frontends.torch.graphs import library
from polykern.frontends.torch.private import (
    FakeTensorMode,
    TorchDispatchMode,
    expected_gradients,
    sequence_number,
    suggest_memory_format,
    tree_leaves,
    tree_map_only,
)
from polykern.runtime.operators import Operator
from polykern.runtime.procedures import Procedure
from polykern.torch import accelerate

Shape = tuple[int, ...]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

# Where a fake result lies otherwise than a real one, which is channels-last if any of the arguments
# at these positions is. With no GPU, fake tensors do not reckon with cuDNN.
_LEADERS = {
    ("convolution", "cuda"): (0, 1),
    ("convolution_backward", "cuda"): (1, 2),
    ("native_batch_norm_backward", "cuda"): (1,),
    ("native_batch_norm_backward", "cpu"): (1,),
    ("native_group_norm", "cpu"): (0,),
    ("native_group_norm_backward", "cpu"): (1,),
    ("native_layer_norm_backward", "cuda"): (),
    ("native_layer_norm_backward", "cpu"): (),
}


class Settings(NamedTuple):
    dtype: str
    autocast: bool
    input_dtype: str | None
    layout: str
    training: bool


class Subject:
    def __init__(self, name: str, shapes: Sequence[Shape], settings: Settings) -> None:
        self._name, self._settings = name, settings
        self.notes: dict[str, str] = {}
        self._dtype = getattr(torch, settings.dtype)
        self._autocast = settings.autocast and self._dtype.itemsize == 2
        self._stored = torch.float32 if self._autocast else self._dtype
        model, self._shapes = build(name, shapes)
        self._model = accelerate(model.to(self._stored))

    def calls(self, target: Target) -> list[tuple[Operator, Any]]:
        """Each distinct call of an operator, as declared. Training includes evaluation."""
        recorder = _Recorder()
        for shape in self._shapes:
            for training in {False, self._settings.training}:
                try:
                    with FakeTensorMode(allow_non_fake_inputs=True), recorder:
                        self._run(shape, target.device, training)
                except Exception as error:  # the model's own code may raise anything
                    cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                    output.fail(f"{self._name} fails on an input of shape {shape}: {cause}")
        found = list(recorder.calls.values())
        for name in sorted({op.name for op, _ in found if isinstance(op, Procedure)}):
            self.notes[name] = (
                f"{name} was left out, as it reads data: give it a case with "
                "@polykern.testing.example."
            )
        return [(op, call) for op, call in found if not isinstance(op, Procedure)]

    def _run(self, shape: Shape, device: str, training: bool) -> None:
        model, named = self._model.train(training), self._settings.input_dtype
        state = {
            name: self._fake(tensor.shape, tensor.dtype, device, tensor.requires_grad)
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        x = self._fake(shape, getattr(torch, named) if named else self._stored, device, False)
        with torch.set_grad_enabled(training), _autocast(device, self._dtype, self._autocast):
            results = torch.func.functional_call(model, state, (x,))
        with torch.no_grad():
            _backward([r for r in tree_leaves(results) if getattr(r, "grad_fn", None)])

    def _fake(self, shape: Any, dtype: torch.dtype, device: str, learns: bool) -> torch.Tensor:
        order = _CHANNELS_LAST.get(len(shape)) if self._settings.layout == "NHWC" else None
        tensor = torch.empty(shape, dtype=dtype, device=device, memory_format=order)
        return tensor.requires_grad_(learns)


def build(name: str, shapes: Sequence[Shape]) -> tuple[nn.Module, Sequence[Shape]]:
    if not models.is_own(name):
        environment.require("compile, with a timm model,", "timm", "PIL")
        from timm.data.config import resolve_model_data_config

        from polykern.cli import subjects

        side = shapes[0][-1] if shapes else None
        model = subjects.build(subjects.known_name(name), side, pretrained=False)
        return model, shapes or [(1, *resolve_model_data_config(model)["input_size"])]
    if not shapes:
        output.fail(f"{name} needs --input-shape")
    return models.own(name), shapes


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, tuple[Operator, Any]] = {}

    @classmethod
    def is_infra_mode(cls) -> bool:
        """Under any other mode, an accelerated model calls PyTorch's convolution."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "polykern":
            request = library._request(*args)[0]
            key = repr(tree_map_only(torch.Tensor, lambda t: FRONTEND.view("", t), args))
            self.calls[key] = request.op, request.call
        results = func(*args, **(kwargs or {}))
        return _in_real_order(func.overloadpacket.__name__, args, results)


def _in_real_order(name: str, arguments: Sequence[Any], results: Any) -> Any:
    first, *rest = results if isinstance(results, tuple) and results else [results]
    if not isinstance(first, torch.Tensor):
        return results
    leaders = _LEADERS.get((name, first.device.type))
    if leaders is None or ("convolution" in name and first.dtype is torch.float64):
        return results  # cuDNN has no channels-last float64
    orders = (suggest_memory_format(arguments[at]) for at in leaders)
    order = next((o for o in orders if o in _CHANNELS_LAST.values()), torch.contiguous_format)
    first = torch.empty_like(first, memory_format=order)
    return (first, *rest) if isinstance(results, tuple) else first


@contextmanager
def _autocast(device: str, dtype: torch.dtype, enabled: bool) -> Iterator[None]:
    """`torch.autocast` turns itself off when there is no GPU."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, enabled)
    torch.set_autocast_dtype(device, dtype if enabled else before[1])
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])
        torch.clear_autocast_cache()


def _backward(results: list[torch.Tensor]) -> None:
    """PyTorch's engine needs a real GPU even for fake tensors, so this walks the graph itself."""
    waiting: dict[Any, list[Any]] = {}

    def send(node: Any, slot: int, gradient: torch.Tensor | None) -> None:
        if gradient is None or not node.next_functions:  # a leaf passes nothing on
            return
        slots = waiting.setdefault(node, [None] * len(expected_gradients(node)))
        wanted = expected_gradients(node)[slot]
        gradient = gradient.sum_to_size(wanted.shape).to(wanted.dtype)
        slots[slot] = gradient if slots[slot] is None else slots[slot] + gradient

    for result in results:
        send(result.grad_fn, result.output_nr, torch.empty_like(result))
    while waiting:
        node = max(waiting, key=sequence_number)
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        gradients = _needed_gradients(node, waiting.pop(node))
        for (child, slot), gradient in zip(edges, gradients, strict=True):
            send(child, slot, gradient)


def _needed_gradients(node: Any, given: list[Any]) -> list[Any]:
    if hasattr(node, "needs_input_grad"):  # written in Python
        like = next(gradient for gradient in given if gradient is not None)
        given = [
            like.new_zeros(wanted.shape, dtype=wanted.dtype) if gradient is None else gradient
            for gradient, wanted in zip(given, expected_gradients(node), strict=True)
        ]
        results, needed = node.apply(*given), node.needs_input_grad
    else:
        results, needed = node(*given), [edge[0] is not None for edge in node.next_functions]
    results = results if isinstance(results, tuple) else (results,)
    return [result for result, need in zip(results, needed, strict=False) if need]

"""The forward and backward CUDA graphs of one signature, behind one autograd node.

Once both are captured a recording owns no memory. It borrows the weights, and the arena holds the
rest, so recordings of many sizes cost no more than the largest.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge, increment_version, saved_tensors_hooks

from polykern.frontends.torch import private
from polykern.torch.compiling.replay import obstacles, results
from polykern.torch.compiling.replay.arenas import Arena
from polykern.torch.compiling.replay.saved import SavedTensors, borrowed, storage_address

Run = Callable[..., Sequence[Any]]
Gradients = Sequence[torch.Tensor | None]


class WritesCopies(Exception):
    """The graph updates inputs that the recording was to read from copies."""

    def __init__(self, places: list[int]) -> None:
        self.places = places


class Roles(NamedTuple):
    """The places of the inputs that are read where they lie, and of those that are copied in."""

    resident: list[int]
    copied: list[int]


class _Call:
    """A replayed forward pass that awaits its backward pass, and holds the arena until then."""

    def __init__(self, residents: list[torch.Tensor], read: list[int]) -> None:
        self.residents = residents
        self.read = [residents[place] for place in read]
        self.versions = private.versions(self.read)


class _Backward(NamedTuple):
    launch: Callable[[], None]
    signature: tuple[list[bool], list[int]]
    incoming: list[torch.Tensor | None]
    gradients: results.Gradients


class Recording:
    """Making one captures the forward pass. The backward pass is captured when it first comes."""

    def __init__(
        self,
        run: Run,
        inputs: Sequence[Any],
        roles: Roles,
        arena: Arena,
        lock: AbstractContextManager[Any],
    ) -> None:
        self.arena, self._roles, self._lock = arena, roles, lock
        self.backward_is_warm = False
        """Whether a backward pass has run, so that its kernels are chosen and loaded."""
        self.failure: str | None = None
        self._backward: _Backward | None = None
        with _modes_restored(arena.device.type):
            self._launch, _ = arena.capture(lambda: self._record(run, inputs))

    def _record(self, run: Run, inputs: Sequence[Any]) -> None:
        resident, copied = self._roles
        self._owned = [_room_for(inputs[place]) for place in copied]
        stand_ins = list(inputs)
        memory = [*(inputs[place] for place in resident), *self._owned]
        for place, tensor in zip(resident + copied, memory, strict=True):
            stand_ins[place] = borrowed(tensor).requires_grad_(inputs[place].requires_grad)
        places = [at for at, value in enumerate(stand_ins) if isinstance(value, torch.Tensor)]
        tensors = [stand_ins[place] for place in places]
        self._saved = SavedTensors([stand_ins[place] for place in resident], self.arena.device)
        before = private.versions(tensors)
        with saved_tensors_hooks(self._saved.pack, self._saved.unpack):
            outputs = run(*stand_ins)
        changes = zip(places, before, private.versions(tensors), strict=True)
        self._written = [place for place, old, new in changes if old != new]
        if lost := [place for place in self._written if place not in resident]:
            raise WritesCopies(lost)
        if any(stand_ins[place].grad_fn is not None for place in self._written):
            raise RuntimeError("an input gains a history by being updated in place")
        if not all(isinstance(it, torch.Tensor) or obstacles.is_constant(it) for it in outputs):
            raise RuntimeError("a result is neither a tensor nor a number")

        wholes, self._recipe = results.split_outputs(outputs, set(map(storage_address, tensors)))
        self._outputs = [borrowed(whole) for whole in wholes]
        self._inboxes = [stand_ins[place].detach() for place in copied]
        self._buffers = {storage_address(it) for it in memory[: len(resident)] if _is_buffer(it)}
        self._roots = [get_gradient_edge(it) if it.requires_grad else None for it in wholes]
        self._trained = [place for place in places if inputs[place].requires_grad]
        self._leaves = [stand_ins[place] for place in self._trained]
        self._read = sorted(self._saved.read)
        self._layouts = [_layout(stand_ins[resident[place]]) for place in self._read]
        self._has_backward = any(root is not None for root in self._roots)
        if not self._has_backward:
            self._owned = []

    @property
    def holds_memory(self) -> bool:
        """Until its backward pass is captured, it keeps its saved tensors from the other graphs."""
        return self._has_backward and self._backward is None

    def takes(self, inputs: Sequence[Any]) -> bool:
        """A copy would miss an update that reaches its original through another input."""
        return self.arena.tenant() is None and not any(
            storage_address(inputs[place]) in self._buffers for place in self._roles.copied
        )

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        if self._has_backward:
            copies = _Replay.apply(self, inputs, *[inputs[place] for place in self._trained])
        else:
            copies = self._forward(inputs)
        return results.join_outputs(copies, self._recipe)

    def _forward(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        self.arena.begin_turn()
        for inbox, place in zip(self._inboxes, self._roles.copied, strict=True):
            _fill(inbox, inputs[place])
        self._launch()
        copies = [output.clone() for output in self._outputs]
        self.arena.end_turn()
        if self._written:
            increment_version([inputs[place] for place in self._written])
        return copies

    def begin(self, ctx: Any, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        copies = self._forward(inputs)
        ctx.recording = self
        ctx.call = _Call([inputs[place] for place in self._roles.resident], self._read)
        self.arena.tenant = weakref.ref(ctx.call)
        ctx.set_materialize_grads(False)
        pairs = zip(copies, self._roots, strict=True)
        ctx.mark_non_differentiable(*[copy for copy, root in pairs if root is None])
        return tuple(copies)

    def finish(self, call: _Call, incoming: Gradients, keep: bool) -> Gradients:
        if private.versions(call.read) != call.versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation, between a compiled model's forward and backward passes"
            )
        arrived = [gradient is not None for gradient in incoming]
        if not any(arrived):
            return [None] * len(self._leaves)
        signature = arrived, list(map(torch.Tensor.data_ptr, call.read))
        # The captured pass writes over the saved tensors, so it serves only their last use.
        may_replay = not (keep or obstacles.in_this_call())
        if may_replay and self._backward is None and self.backward_is_warm and not self.failure:
            self._capture_backward(call, incoming, signature)
        self.arena.begin_turn()
        backward = self._backward
        if may_replay and backward is not None and backward.signature == signature:
            for inbox, gradient in zip(backward.incoming, incoming, strict=True):
                if inbox is not None and gradient is not None:
                    inbox.copy_(gradient)
            backward.launch()
            gradients = backward.gradients.copies()
        else:
            self._check_weights(call)
            gradients = self.arena.run_uncaptured(lambda: self._differentiate(call, incoming))
            self.backward_is_warm = True
        self.arena.end_turn()
        return gradients

    def _capture_backward(
        self, call: _Call, incoming: Gradients, signature: tuple[list[bool], list[int]]
    ) -> None:
        def record() -> tuple[list[torch.Tensor | None], results.Gradients]:
            inboxes = [None if given is None else torch.empty_like(given) for given in incoming]
            gradients = results.Gradients(self._differentiate(call, inboxes))
            return [None if inbox is None else borrowed(inbox) for inbox in inboxes], gradients

        self._check_weights(call)
        self._saved.is_releasing = True
        try:
            with self._lock:
                launch, (inboxes, gradients) = self.arena.capture(record)
        except Exception as error:
            self.failure = f"the capture of its backward pass failed: {error}"
        else:
            self._backward, self._owned = _Backward(launch, signature, inboxes, gradients), []
        finally:
            self._saved.is_releasing = False

    def _check_weights(self, call: _Call) -> None:
        for weight, layout in zip(call.read, self._layouts, strict=True):
            if _layout(weight) != layout or not weight.untyped_storage().nbytes():
                raise RuntimeError(
                    "a weight was freed, or changed its dtype or layout, between a compiled "
                    "model's forward and backward passes"
                )

    def _differentiate(self, call: _Call, incoming: Gradients) -> list[torch.Tensor | None]:
        pairs = [pair for pair in zip(self._roots, incoming, strict=True) if pair[1] is not None]
        roots: Any = [root for root, _ in pairs]
        given: Any = [gradient for _, gradient in pairs]
        self._saved.residents = call.residents
        try:
            return list(torch.autograd.grad(roots, self._leaves, given, True, allow_unused=True))
        finally:
            self._saved.residents = ()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, inputs: Sequence[Any], *_: torch.Tensor) -> Any:
        return recording.begin(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a model compiled with mode='reduce-overhead' has no second derivative: "
                "call the model itself where you need create_graph=True"
            )
        if ctx.call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True "
                "in each backward pass but the last"
            )
        keep = private.graph_is_kept()
        gradients = ctx.recording.finish(ctx.call, incoming, keep)
        if not keep:
            ctx.recording.arena.tenant = lambda: None
            ctx.call = ctx.recording = None
        return None, None, *gradients


def _is_buffer(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.requires_grad


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride()


def _room_for(tensor: torch.Tensor) -> torch.Tensor:
    """Its very strides, on which the choice of kernels and the results' strides depend."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _fill(inbox: torch.Tensor, tensor: torch.Tensor) -> None:
    if 0 in inbox.stride():  # PyTorch refuses to write one element twice
        first = tuple(slice(None if stride else 1) for stride in inbox.stride())
        inbox, tensor = inbox[first], tensor[first]
    inbox.copy_(tensor.detach() if tensor.requires_grad else tensor)


@contextlib.contextmanager
def _modes_restored(device_type: str) -> Iterator[None]:
    """A capture that fails inside the graph's own `no_grad` or `autocast` never leaves it."""
    depth = _autocast_depth()
    dtype, enabled = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
    is_cached = torch.is_autocast_cache_enabled()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        for _ in range(_autocast_depth() - depth):
            torch.autocast_decrement_nesting()
        torch.set_autocast_dtype(device_type, dtype)
        torch.set_autocast_enabled(device_type, enabled)
        torch.set_autocast_cache_enabled(is_cached)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()

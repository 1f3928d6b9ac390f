"""Which calls are replayed, and how many recordings are kept."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from polykern.frontends.torch import private
from polykern.torch.compiling.replay import arenas, obstacles
from polykern.torch.compiling.replay.recordings import Recording, Roles, Run, WritesCopies

WARM_UPS = 2
"""Calls with one signature that run as they are. A capture costs about as much as these."""
MOST_RECORDED = 32
"""Signatures of one graph that have recordings."""
MOST_IN_FLIGHT = 4
"""Recordings of one signature. Each forward pass that awaits its backward pass needs its own."""
MOST_REMEMBERED = 256
"""Signatures whose calls are counted, and the calls after which an unused recording is stale."""
MOST_FAILURES = 3

_log = logging.getLogger("polykern")
_replayers: weakref.WeakSet[Replayer] = weakref.WeakSet()
_locks: defaultdict[torch.device, threading.RLock] = defaultdict(threading.RLock)
"""While one thread captures, PyTorch lets no other draw random numbers on that device."""


def replayed(run: Run, graph: GraphModule) -> Replayer:
    """`run`, which computes `graph`, with its warm calls replayed as CUDA graphs.

    Dynamo's guards must stand before it. They fix what the signatures leave out: the kinds of
    the inputs, and the weights' shapes and dtypes.
    """
    return Replayer(run, graph)


def lock_of(device: torch.device) -> threading.RLock:
    """Whoever holds it knows that no capture of ours is under way on the device."""
    return _locks[device]


@dataclass
class _History:
    """What is known of one signature."""

    calls: int = 0
    wait: int = WARM_UPS
    last_call: int = 0
    threads: set[int] = field(default_factory=set)
    """Those that have run it. cuDNN and cuBLAS set up each thread, which a capture forbids."""
    backward_is_warm: bool = False
    needs_second_derivative: bool = False
    recordings: list[Recording] = field(default_factory=list)
    watch: object = None

    def back_off(self) -> None:
        """Wait twice as long each time, so that no pattern of calls captures for ever."""
        self.calls, self.wait = 0, 2 * self.wait

    def note_backward(self, _: object) -> None:
        self.backward_is_warm = True
        self.needs_second_derivative |= torch.is_grad_enabled()


class Replayer:
    def __init__(self, run: Run, graph: GraphModule) -> None:
        self._run, self._graph = run, graph
        self.refusal: str | None = None
        """Why no call is replayed, if so."""
        self.replays = 0
        self._roles: Roles | None = None
        self._latest: weakref.ref[Recording] | None = None
        self._histories: dict[tuple[Any, ...], _History] = {}
        self._calls = self._failures = self._largest_input = 0
        _replayers.add(self)

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        self._latest = None
        if self.refusal is not None or obstacles.in_this_call():
            return self._run(*inputs)
        if self._roles is None:
            self._survey(inputs)
        if self._roles is None or arenas.Arena.is_capturing():
            return self._run(*inputs)
        with self._lock:
            history = self._history(inputs, self._roles)
            recording = self._recording(history, inputs)
            if recording is None:
                return self._warm_up(history, inputs)
            self.replays, self._latest = self.replays + 1, weakref.ref(recording)
            return recording(inputs)

    def again(self, inputs: Sequence[Any]) -> Sequence[Any] | None:
        """Replay the latest call's recording, if it had one. The signature must be the same."""
        recording = self._latest() if self._latest else None
        if recording is None or recording.arena.tenant() is not None:
            return None
        if obstacles.in_this_call() or arenas.Arena.is_capturing():
            return None
        self.replays += 1
        return recording(inputs)

    def _survey(self, inputs: Sequence[Any]) -> None:
        tensors = {at: value for at, value in enumerate(inputs) if isinstance(value, torch.Tensor)}
        devices = [tensor.device for tensor in tensors.values()]
        device = next((it for it in devices if it.type == arenas.Arena.device_type), None)
        if device is None:
            self.refusal = "it has no input on a GPU"
        elif why := obstacles.in_inputs(inputs, device) or obstacles.in_graph(self._graph, device):
            self._refuse(why)
        else:
            self._device, self._lock = device, _locks[device]
            self._numbers = [at for at in range(len(inputs)) if at not in tensors]
            self._on_host = [at for at, tensor in tensors.items() if tensor.device != device]
            places = [at for at in tensors if at not in self._on_host]
            stays = obstacles.running_statistics(self._graph)
            stays |= {at for at in places if private.belongs_to_module(tensors[at])}
            resident = [at for at in places if at in stays]
            self._roles = Roles(resident, [at for at in places if at not in stays])

    def _history(self, inputs: Sequence[Any], roles: Roles) -> _History:
        data = [inputs[place] for place in roles.copied]
        signature = (
            *[inputs[place].data_ptr() for place in roles.resident],
            *[inputs[place] for place in self._numbers],
            *[repr(inputs[place].item()) for place in self._on_host],
            *[(it.shape, it.stride(), it.dtype, it.requires_grad) for it in data],
            *_modes(self._device.type),
            *_cudnn_flags(),
        )
        history = self._histories.get(signature)
        if history is None:
            if len(self._histories) >= MOST_REMEMBERED:
                idle = (key for key, old in list(self._histories.items()) if not old.recordings)
                del self._histories[next(idle)]
            history = self._histories[signature] = _History()
        history.last_call = self._calls = self._calls + 1
        return history

    def _recording(self, history: _History, inputs: Sequence[Any]) -> Recording | None:
        for recording in history.recordings:
            if recording.failure is not None:
                history.recordings.remove(recording)
                self._note_failure(history, recording.failure)
                return None
            if recording.takes(inputs):
                return recording
        is_due = history.calls >= history.wait and threading.get_ident() in history.threads
        all_are_busy = all(it.arena.tenant() is not None for it in history.recordings)
        if is_due and all_are_busy and not history.needs_second_derivative and self._admit(history):
            return self._capture(history, inputs)
        return None

    def _admit(self, history: _History) -> bool:
        if history.recordings:
            return len(history.recordings) < MOST_IN_FLIGHT
        recorded = [other for other in self._histories.values() if other.recordings]
        if len(recorded) < MOST_RECORDED:
            return True
        oldest = min(recorded, key=lambda other: other.last_call)
        if self._calls - oldest.last_call > MOST_REMEMBERED:
            oldest.recordings.clear()
        return not oldest.recordings

    def _capture(self, history: _History, inputs: Sequence[Any]) -> Recording | None:
        assert self._roles is not None
        arena = self._arena_for(sum(inputs[place].numel() for place in self._roles.copied))
        try:
            recording = Recording(self._run, inputs, self._roles, arena, self._lock)
        except WritesCopies as written:
            self._keep_in_place(written.places)
            return None
        except Exception as error:
            self._note_failure(history, f"its capture failed: {error}")
            return None
        recording.backward_is_warm = history.backward_is_warm
        history.recordings.append(recording)
        weight = next((it for it in inputs if isinstance(it, torch.nn.Parameter)), None)
        if weight is not None:  # dynamo keeps its graphs after their models have gone
            recordings = history.recordings
            history.watch = weakref.ref(weight.untyped_storage(), lambda _: recordings.clear())
        return recording if recording.takes(inputs) else None

    def _arena_for(self, size: int) -> arenas.Arena:
        idle = [arena for arena in _arenas(self._device) if arena.tenant() is None]
        has_grown = 0 < self._largest_input < size
        self._largest_input = max(self._largest_input, size)
        if has_grown:  # larger tensors would fit none of an arena's blocks, and only add to them
            _discard(lambda recording: recording.arena in idle)
        elif idle:
            _discard(lambda recording: recording.arena is idle[0] and recording.holds_memory)
            return idle[0]
        return arenas.Arena(self._device)

    def _keep_in_place(self, places: list[int]) -> None:
        assert self._roles is not None
        if any(place in self._on_host for place in places):
            return self._refuse("it updates a tensor on the CPU")
        resident, copied = self._roles
        self._roles = Roles(resident + places, [at for at in copied if at not in places])
        self._histories.clear()

    def _warm_up(self, history: _History, inputs: Sequence[Any]) -> Sequence[Any]:
        _make_room(self._device)
        before = _modes(self._device.type)
        outputs = self._run(*inputs)
        if _modes(self._device.type) != before:
            self._refuse("it switches gradients or autocast on or off for its caller")
        history.calls += 1
        history.threads.add(threading.get_ident())
        if not history.backward_is_warm:
            for output in outputs:
                if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                    output.grad_fn.register_prehook(history.note_backward)
        return outputs

    def _note_failure(self, history: _History, reason: str) -> None:
        history.back_off()
        self._failures += 1
        if self._failures >= MOST_FAILURES:
            self._refuse(reason)

    def _refuse(self, reason: str) -> None:
        self.refusal = reason.splitlines()[0]
        self._histories.clear()
        _log.warning("polykern runs a graph without replay, because %s", self.refusal)


def _modes(device_type: str) -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
    return torch.is_grad_enabled(), *autocast


def _cudnn_flags() -> tuple[Any, ...]:
    """They choose kernels, and dynamo does not guard them."""
    cudnn: Any = torch.backends.cudnn
    precision = cudnn.conv.fp32_precision if hasattr(cudnn, "conv") else cudnn.allow_tf32
    return cudnn.enabled, cudnn.deterministic, precision


def _histories() -> list[_History]:
    return [history for it in list(_replayers) for history in list(it._histories.values())]


def _arenas(device: torch.device) -> list[arenas.Arena]:
    found = (recording.arena for history in _histories() for recording in history.recordings[:])
    return [arena for arena in dict.fromkeys(found) if arena.device == device]


def _discard(is_doomed: Callable[[Recording], bool]) -> None:
    for history in _histories():
        if doomed := list(filter(is_doomed, history.recordings[:])):
            history.recordings[:] = [it for it in history.recordings if it not in doomed]
            history.back_off()


def _make_room(device: torch.device) -> None:
    """Give up the idle arenas if a call that needs as much memory would not fit beside them."""
    held = _arenas(device)
    idle = [arena for arena in held if arena.tenant() is None]
    if not idle:
        return
    spare = arenas.Arena.available_bytes(device) - sum(arena.nbytes for arena in held)
    if spare < 1.5 * sum(arena.nbytes for arena in idle):
        _discard(lambda recording: recording.arena in idle)

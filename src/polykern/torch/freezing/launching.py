"""A span's forward pass for one size, with its weights known.

A launch that reads only constants runs once, here, which is how weights are cast and packed. The
other launches work in the arena, and on a CPU they follow each other with no Python between them.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from polykern.backends.cpu import CpuBackend
from polykern.backends.cpu.sequences import LaunchSequence, Placed, Relative, Strands
from polykern.core.views import View
from polykern.frontends.torch import FRONTEND, private
from polykern.frontends.torch.eager.launches import allocator
from polykern.ir.nodes import Function
from polykern.runtime import backend, hooks
from polykern.runtime.backend import Step
from polykern.runtime.keys import frozen_options
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Choice
from polykern.runtime.preparing import Planned, plan_call
from polykern.runtime.threads import get_num_threads
from polykern.torch.compiling import listings
from polykern.torch.compiling.listings import Line
from polykern.torch.compiling.tensors import laid_out
from polykern.torch.compiling.values import Blank, Number, TorchCall, Value, base_of
from polykern.torch.freezing import arenas
from polykern.torch.freezing.arenas import Arena, Tenant
from polykern.torch.freezing.chunks import Loop, in_loops
from polykern.torch.freezing.rewriting import rewritten

_ARENA = 0
"""The slot that holds the arena, among those of a call's tensors."""


@dataclass(eq=False)
class _Own:
    """A tensor of one call that lies outside the arena: an input, an output or PyTorch's result."""

    slot: int


Buffer = torch.Tensor | int | float | Tenant | _Own
"""A constant, a number, or memory that belongs to a call."""


@dataclass(eq=False)
class Folded:
    """What some launches made of constants. It holds those, since it is found by their ids."""

    sources: list[Any]
    results: dict[int, torch.Tensor] = field(default_factory=dict)


FoldedCache = weakref.WeakValueDictionary[Hashable, Folded]


@dataclass(eq=False)
class _Turns:
    """How often some launches run, and the bytes by which each turn moves on in some buffers."""

    count: int
    strands: int
    steps: dict[Buffer, int] = field(default_factory=dict)
    strand_bytes: int = 0
    """From one strand's copy of the other intermediates to the next strand's."""

    def shift(self, buffer: Buffer, turn: int) -> int:
        if buffer in self.steps:
            return turn * self.steps[buffer]
        return self.strand_of(turn) * self.strand_bytes if isinstance(buffer, Tenant) else 0

    def strand_of(self, turn: int) -> int:
        return turn * self.strands // self.count


class _Launch(NamedTuple):
    step: Step
    buffers: list[Buffer]
    memory: backend.Memory
    turns: _Turns


class _TorchCall(NamedTuple):
    function: Callable[..., Any]
    arguments: list[tuple[Buffer, View]]
    results: list[tuple[_Own, View] | None]


class FrozenLauncher:
    """Takes the place of a program's `Launcher`.

    For each input, `places` has its place among a call's arguments, and `constants` its tensor if
    that never changes.
    """

    def __init__(
        self,
        lines: Sequence[Line],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        kept: Sequence[Value],
        device: torch.device,
        homes: object,
        *,
        places: Sequence[int],
        constants: Sequence[torch.Tensor | None],
        cache: FoldedCache,
    ) -> None:
        self.kept_layouts: list[View] = []
        self.lines, self.choices = lines, list[Choice]()
        self._device, self._allocate, self._cache = device, allocator(device), cache
        self._engine = backend.get(device.type, device.index or 0)
        self._slots = itertools.count(_ARENA + 1)
        self._held: list[object] = []
        self._plans: dict[Hashable, tuple[Planned, backend.Memory]] = {}
        buffers: dict[Value, Buffer] = {}
        self._inputs = []
        for at, value, constant in zip(places, inputs, constants, strict=True):
            buffers[value] = _Own(next(self._slots)) if constant is None else constant
            if constant is None:
                self._inputs.append((at, value.layout))
        self._leaving = {base_of(value) for value in outputs}
        self._fresh: list[tuple[int, Any]] = []
        loops = [Loop(list(lines))]
        if device.type == "cpu":
            fixed = {value for value, buffer in buffers.items() if isinstance(buffer, torch.Tensor)}
            self.lines = rewritten(lines, self._leaving, self._engine.target)
            loops = list(in_loops(self.lines, fixed, self._leaving, get_num_threads()))
        self._engine.load_all(self._functions(loops))
        work = []
        for loop in loops:
            turns = _Turns(loop.turns, loop.strands)
            work += [it for line in loop.lines for it in self._read(line, buffers, loop, turns)]
            turns.steps = {buffers[it]: it.layout.nbytes // loop.turns for it in loop.whole}
        self._count = next(self._slots)
        self._settle(work, [buffers[base_of(value)] for value in outputs])
        self._outputs = [_window(buffers[base_of(value)], value.layout) for value in outputs]
        self._plans.clear()

    def __call__(self, given: Sequence[torch.Tensor], arena: Arena) -> list[torch.Tensor]:
        arena.reserve(self.arena_bytes)
        tensors: list[Any] = [arena, *[laid_out(given[at], layout) for at, layout in self._inputs]]
        addresses = [arena.address, *[tensor.data_ptr() for tensor in tensors[1:]]]
        addresses += [0] * (self._count - len(tensors))
        tensors += [None] * (self._count - len(tensors))
        for slot, recipe in self._fresh:
            tensors[slot] = made = self._allocate(*recipe)
            addresses[slot] = made.data_ptr()
        stream = self._stream()
        with private.without_autocast():
            for action, releases in self._actions:
                action(tensors, addresses, stream)
                for slot in releases:
                    tensors[slot] = None
        return [window(tensors) for window in self._outputs]

    def _stream(self) -> int:
        return private.current_stream(self._device.index) if self._device.type == "cuda" else 0

    def _functions(self, loops: list[Loop]) -> Iterator[Function]:
        for line in (line for loop in loops for line in loop.lines):
            if isinstance(line.callee, Operator):
                yield from (step.function for step in self._plan(line.callee, line)[0].steps)

    def _new(self, value: Value, loop: Loop) -> Buffer:
        if value not in self._leaving:
            return Tenant(value.layout.nbytes // (1 if value in loop.whole else loop.turns))
        own = _Own(next(self._slots))
        self._fresh.append((own.slot, FRONTEND.recipe(value.layout)))
        return own

    def _read(
        self, line: Line, buffers: dict[Value, Buffer], loop: Loop, turns: _Turns
    ) -> list[_Launch | _TorchCall]:
        for value in line.reads:
            if isinstance(value, Number):
                buffers[value] = value.number
            elif isinstance(value, Blank) and value not in buffers:
                buffers[value] = self._new(value, loop)
        if isinstance(line.callee, TorchCall):
            owners = {each: _Own(next(self._slots)) for each in line.results if each}
            buffers.update(owners)
            results = [(owners[each], each.layout) if each else None for each in line.results]
            arguments = [(buffers[value], view) for value, view in filter(None, line.arguments)]
            return [_TorchCall(line.callee.function, arguments, results)]

        planned, memory = self._plan(line.callee, line)
        self.choices.append(planned.choice)
        made = [value for value in line.results if value is not None]
        own: list[Buffer] = [buffers[each[0]] if each else 0 for each in line.arguments]
        own += [self._new(value, loop) for value in made]
        own += [Tenant(view.nbytes) for view in planned.choice.plan.scratch]
        own += [
            torch.from_numpy(it.ravel().view(np.uint8)).to(self._device) for it in planned.tables
        ]
        steps = self._fold(planned.steps, own, memory)
        buffers.update(zip(made, own[len(line.arguments) :], strict=False))
        self._held += [each for each in own if isinstance(each, torch.Tensor)]
        return [_Launch(step, own, memory, turns) for step in steps]

    def _plan(self, op: Operator, line: Line) -> tuple[Planned, backend.Memory]:
        described = listings.described(op, line)
        key = op, *described, *line.options.items()
        if key not in self._plans:

            def choose(call: Any) -> Choice:
                hooks.announce_planning(op, call)
                return op.choose(call, self._engine.target)

            options = frozen_options(op, line.options)
            planned = plan_call(op, described, options, self._engine, choose)
            plan, count = planned.choice.plan, len(planned.fresh)
            views = [*described, *planned.allocated, *plan.tables]
            self._plans[key] = (
                planned,
                backend.Memory(views, len(described), count, len(plan.scratch)),
            )
        return self._plans[key]

    def _fold(self, steps: list[Step], own: list[Buffer], memory: backend.Memory) -> list[Step]:
        """Run the steps that depend on no data, put their results in `own`, and give the rest."""
        varying = {
            place
            for place, buffer in enumerate(own)
            if isinstance(buffer, _Own) or (isinstance(buffer, Tenant) and place < memory.arguments)
        }
        for _ in steps:
            for step in steps:
                if not varying.isdisjoint(step.places):
                    varying |= step.written
        once = [step for step in steps if varying.isdisjoint(step.places)]
        if not once:
            return steps
        places = sorted({place for step in once for place in step.places})
        used = [own[place] for place in places]
        key = (
            *[(step.function, step.tasks, *step.places, *step.numbers) for step in once],
            *[it.nbytes if isinstance(it, Tenant) else _identity(it) for it in used],
        )
        folded = self._cache.get(key)
        if folded is None:
            folded = Folded(used)
            for place in places:
                if isinstance(own[place], Tenant) and isinstance(it := memory.buffers[place], View):
                    _, _, dtype = FRONTEND.recipe(it)
                    folded.results[place] = torch.empty(it.size, dtype=dtype, device=self._device)
            values = [_fixed(folded.results.get(place, it)) for place, it in enumerate(own)]
            self._engine.bind(once, memory)(values, self._stream())
            self._cache[key] = folded
        self._held.append(folded)
        for place, tensor in folded.results.items():
            own[place] = tensor
        return [step for step in steps if not varying.isdisjoint(step.places)]

    def _settle(self, work: list[_Launch | _TorchCall], outputs: list[Buffer]) -> None:
        self.arena_bytes = _place_tenants(work)
        self._actions: list[tuple[Any, list[int]]] = []
        last_uses: dict[Any, list[int]] = {}
        for is_launch, group in itertools.groupby(work, lambda it: isinstance(it, _Launch)):
            members: list[Any] = list(group)
            for together in [members] if is_launch else [[each] for each in members]:
                run = self._launches(together) if is_launch else _torch_action(*together)
                self._actions.append((run, releases := list[int]()))
                touched = (buffer for action in together for buffer in _touched(action))
                last_uses |= {it: releases for it in touched if isinstance(it, _Own)}
        for buffer in last_uses.keys() - set(outputs):
            last_uses[buffer].append(buffer.slot)

    def _launches(self, launches: list[_Launch]) -> Any:
        placed: list[Any] = []
        for turns, group in itertools.groupby(launches, lambda it: it.turns):
            lists: list[list[Placed]] = [[] for _ in range(turns.strands)]
            for turn, it in itertools.product(range(turns.count), list(group)):
                moved = [_relative(each, turns.shift(each, turn)) for each in it.buffers]
                lists[turns.strand_of(turn)].append((it.step, moved))
            placed += lists[0] if turns.strands == 1 else [Strands(lists)]
        if isinstance(self._engine, CpuBackend):
            sequence = LaunchSequence(self._engine, placed)
            return lambda tensors, addresses, stream: sequence(addresses, stream)
        runners = [self._engine.bind([it.step], it.memory) for it in launches]

        def launch(tensors: list[Any], addresses: list[int], stream: int) -> None:
            for run, (_, values) in zip(runners, placed, strict=True):
                run([addresses[v[0]] + v[1] if type(v) is Relative else v for v in values], stream)

        return launch


def _place_tenants(work: list[_Launch | _TorchCall]) -> int:
    """Gives the arena's size. A loop's strands have their own intermediates, side by side."""
    shared: dict[Tenant, None] = {}
    private: dict[_Turns, dict[Tenant, None]] = {}
    for at, action in enumerate(work):
        turns = action.turns if isinstance(action, _Launch) else None
        for buffer in _touched(action):
            if isinstance(buffer, Tenant):
                buffer.touch(at)
                if turns and turns.strands > 1 and buffer not in turns.steps:
                    private.setdefault(turns, {})[buffer] = None
                else:
                    shared[buffer] = None
    homes = {}
    for turns, own in private.items():
        turns.strand_bytes = arenas.settle(list(own))
        life = min(it.first for it in own), max(it.last for it in own)
        homes[turns] = Tenant(turns.strands * turns.strand_bytes, *life)
    size = arenas.settle([*shared, *homes.values()])
    for turns, own in private.items():
        for tenant in own:
            tenant.offset += homes[turns].offset
    return size


def _touched(action: _Launch | _TorchCall) -> list[Buffer]:
    if isinstance(action, _Launch):
        return [*(action.buffers[place] for place in action.step.places), *action.turns.steps]
    return [buffer for buffer, _ in (*action.arguments, *filter(None, action.results))]


def _identity(buffer: Buffer) -> Hashable:
    return ("tensor", id(buffer)) if isinstance(buffer, torch.Tensor) else repr(buffer)


def _fixed(buffer: Buffer) -> int | float:
    if isinstance(buffer, torch.Tensor):
        return buffer.data_ptr()
    return buffer if isinstance(buffer, int | float) else 0


def _relative(buffer: Buffer, shift: int) -> Relative | int | float:
    if isinstance(buffer, Tenant):
        return Relative(_ARENA, buffer.offset + shift)
    return Relative(buffer.slot, shift) if isinstance(buffer, _Own) else _fixed(buffer)


def _window(buffer: Buffer, view: View) -> Callable[[list[Any]], torch.Tensor]:
    """How to find a view of a buffer among a call's tensors."""
    if isinstance(buffer, int | float):
        return lambda tensors: buffer  # type: ignore[return-value]
    shape, strides, size = view.shape, view.strides, view.dtype.itemsize
    see: Any = functools.partial(_reinterpreted, shape, strides)
    if isinstance(buffer, _Own):
        return lambda tensors: see(tensors[buffer.slot], view.byte_offset // size)
    if isinstance(buffer, Tenant):
        dtype, start = getattr(torch, view.dtype.name), (buffer.offset + view.byte_offset) // size
        return lambda tensors: see(tensors[_ARENA].seen_as(dtype), start)
    constant = see(buffer, view.byte_offset // size)
    return lambda tensors: constant


def _reinterpreted(shape: Any, strides: Any, tensor: torch.Tensor, start: int) -> Any:
    return private.reinterpret(tensor, shape, strides, start)


def _torch_action(call: _TorchCall) -> Any:
    windows = [_window(buffer, view) for buffer, view in call.arguments]

    def action(tensors: list[Any], addresses: list[int], stream: int) -> None:
        given = call.function(*[window(tensors) for window in windows])
        for made, result in zip(
            [given] if len(call.results) == 1 else given, call.results, strict=True
        ):
            if result is not None:
                own, layout = result
                tensors[own.slot] = made = laid_out(made, layout)
                addresses[own.slot] = made.data_ptr()

    return action

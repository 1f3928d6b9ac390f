"""Running a listing. All is prepared once, so that a warm line only allocates and launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from polykern.core.views import View
from polykern.frontends.torch import FRONTEND, private
from polykern.frontends.torch.eager.launches import allocator
from polykern.frontends.torch.eager.shortcuts import has_no_memory
from polykern.runtime import hooks
from polykern.runtime.frontend import Prepared
from polykern.runtime.keys import frozen_options
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Choice
from polykern.runtime.preloading import preload
from polykern.torch.compiling import pools
from polykern.torch.compiling.listings import Line, described
from polykern.torch.compiling.pools import Home
from polykern.torch.compiling.values import Blank, Number, TorchCall, Value, base_of

Tensors = list[Any]
Allocation = tuple[int, Callable[[], torch.Tensor]]
Action = Callable[[Tensors, list[Any], int], None]
"""Takes each slot's tensor, each slot's address or number, and the stream."""


class _Step(NamedTuple):
    allocations: list[Allocation]
    action: Action
    releases: list[int]


class Launcher:
    """Turns the tensors of `inputs` into those of `outputs`, and then the memory of `kept`.

    Each array has a slot while it lives, and is let go after the last line that reads it. `homes`
    places some arrays in pools, which are among the inputs or are kept.
    """

    def __init__(
        self,
        lines: Sequence[Line],
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None],
        kept: Sequence[Value],
        device: torch.device,
        homes: Mapping[Value, Home] = MappingProxyType({}),
    ) -> None:
        self._device, self._allocate = device, allocator(device)
        self._slots = {value: slot for slot, value in enumerate(inputs) if value is not None}
        self._constants: list[Any] = [0] * len(inputs)
        self._prepared: dict[Hashable, Prepared] = {}
        self._choices: list[Choice] = []

        lasting = {*(base_of(each) for each in outputs if each), *kept, *homes}
        temporary = pools.small_results(lines, pools.MOST_TEMPORARY_BYTES, lasting)
        self._homes = {**homes, **pools.housed(temporary)}
        new = dict.fromkeys(pool for pool, _ in self._homes.values() if pool not in self._slots)
        self._pools = [self._maker(self._new_slot(p), FRONTEND.recipe(p.layout)) for p in new]
        self._tenants = [
            (self._new_slot(value), self._slots[pool], offset)
            for value, (pool, offset) in self._homes.items()
        ]
        self._scratch, self._scratch_bytes = self._new_slot(), 0
        self._steps = [self._step(line) for line in lines]
        self._pools.append(self._maker(self._scratch, ((self._scratch_bytes,), (1,), torch.uint8)))

        self._outputs = [self._slots[base_of(each)] if each else None for each in outputs]
        self._reshapes = [
            (self._slots[base_of(value)], (value.shape, value.layout.strides, 0))
            for value in outputs
            if value is not None and _geometry(value.layout) != _geometry(base_of(value).layout)
        ]
        # What is saved must be the very tensor that is returned, for autograd to see it change.
        self._outputs += [self._slots[value] for value in kept]
        returned = {base_of(each): each.layout for each in outputs if each}
        self.kept_layouts = [returned.get(value, value.layout) for value in kept]
        last_uses = {
            self._slots[value]: step
            for line, step in zip(lines, self._steps, strict=True)
            for value in (*line.reads, *line.results)
            if value is not None and not isinstance(value, Number) and value not in self._homes
        }
        for slot in last_uses.keys() - set(self._outputs):
            last_uses[slot].releases.append(slot)

    def __call__(self, tensors: Tensors, addresses: list[int]) -> Tensors:
        """Empties `tensors` as it goes, so the caller should hold no other reference to them."""
        tensors += [None] * (len(self._constants) - len(tensors))
        addresses = addresses + self._constants[len(addresses) :]
        stream = private.current_stream(self._device.index) if self._device.type == "cuda" else 0
        if hooks.active:
            for choice in self._choices:
                hooks.announce_call(choice)
        for slot, allocate in self._pools:
            tensors[slot] = allocate()
            addresses[slot] = tensors[slot].data_ptr()
        for slot, pool, offset in self._tenants:
            addresses[slot] = addresses[pool] + offset
        with private.without_autocast():
            for allocations, action, releases in self._steps:
                for slot, allocate in allocations:
                    tensors[slot] = allocate()
                    addresses[slot] = tensors[slot].data_ptr()
                action(tensors, addresses, stream)
                for slot in releases:
                    tensors[slot] = None
        for slot, geometry in self._reshapes:
            tensors[slot] = private.reinterpret(tensors[slot], *geometry)
        return [None if at is None else tensors[at] for at in self._outputs]

    def _new_slot(self, value: Value | None = None, constant: Any = 0) -> int:
        self._constants.append(constant)
        if value is not None:
            self._slots[value] = len(self._constants) - 1
        return len(self._constants) - 1

    def _maker(self, slot: int, recipe: Any) -> Allocation:
        return slot, functools.partial(self._allocate, *recipe)

    def _step(self, line: Line) -> _Step:
        new = [each for each in line.reads if isinstance(each, Blank)]
        for value in line.reads:
            if isinstance(value, Number) and value not in self._slots:
                self._new_slot(value, value.number)
        made = [] if isinstance(line.callee, TorchCall) else list(filter(None, line.results))
        makers = [
            self._maker(self._new_slot(value), FRONTEND.recipe(value.layout))
            for value in (*new, *made)
            if value not in self._slots
        ]
        if isinstance(line.callee, TorchCall):
            return _Step(makers, self._torch_action(line, line.callee.function), [])

        prepared = self._prepare(line.callee, line)
        slots = [self._slots[each[0]] if each else self._new_slot() for each in line.arguments]
        slots += [self._slots[value] for value in made]
        shared, releases = 0, []
        for recipe in prepared.allocations[len(made) :]:
            slots.append(slot := self._new_slot())
            size = pools.padded(math.prod(recipe[0]) * recipe[2].itemsize)
            if shared + size <= pools.MOST_SCRATCH_BYTES:
                self._tenants.append((slot, self._scratch, shared))
                shared += size
            else:
                makers.append(self._maker(slot, recipe))
                releases.append(slot)
        self._scratch_bytes = max(self._scratch_bytes, shared)
        slots += [self._new_slot(None, address) for address in prepared.table_addresses]
        run = prepared.run
        return _Step(
            makers, lambda _, known, stream: run([known[s] for s in slots], stream), releases
        )

    def _prepare(self, op: Operator, line: Line) -> Prepared:
        arguments = described(op, line)
        key = op, *arguments, *line.options.items()
        if key not in self._prepared:
            self._prepared[key] = FRONTEND.prepare_views(op, arguments, line.options, self._device)
        self._choices.append(self._prepared[key].choice)
        return self._prepared[key]

    def _torch_action(self, line: Line, function: Callable[..., Any]) -> Action:
        windows = []
        for value, view in filter(None, line.arguments):
            owner, start = self._homes.get(value, (value, 0))
            offset = (start + view.byte_offset) // view.dtype.itemsize
            windows.append((self._slots[owner], *_geometry(view), offset))
        results = [
            (number, self._new_slot(value), value.layout, value.layout.strides)
            for number, value in enumerate(line.results)
            if value is not None
        ]
        is_single, reinterpret = len(line.results) == 1, private.reinterpret

        def action(tensors: Tensors, addresses: list[Any], stream: int) -> None:
            given = function(*[reinterpret(tensors[at], *window) for at, *window in windows])
            for number, slot, layout, strides in results:
                made = given if is_single else given[number]
                if made.stride() != strides:
                    made = laid_out(made, layout)
                tensors[slot], addresses[slot] = made, made.data_ptr()

        return action


def preload_lines(lines: Sequence[Line], device: torch.device) -> None:
    """Compile their kernels side by side."""
    ours = [(line.callee, line) for line in lines if isinstance(line.callee, Operator)]
    calls = [(op, described(op, line), frozen_options(op, line.options)) for op, line in ours]
    distinct = {
        (op, *given, *options.items()): (op, given, options) for op, given, options in calls
    }
    preload(distinct.values(), device.type, device.index or 0)


def _geometry(layout: View) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return layout.shape, layout.strides


def laid_out(tensor: torch.Tensor, layout: View) -> torch.Tensor:
    """The tensor as kernels that were planned for this layout can read it: itself, or a copy."""
    strides = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    if (
        all(size == 1 or wanted == own for size, wanted, own in strides)
        and not has_no_memory(tensor, address := tensor.data_ptr())
        and address % layout.buffer_alignment == 0
        and not tensor.is_neg()
    ):
        return tensor
    require_memory(tensor)
    copy = tensor.new_empty_strided(layout.shape, layout.strides)
    distinct = tuple(slice(None if stride else 1) for stride in layout.strides)
    copy[distinct].copy_(tensor[distinct])
    return copy


def require_memory(tensor: torch.Tensor) -> None:
    if has_no_memory(tensor, tensor.data_ptr()) and not private.is_zero_tensor(tensor):
        shape = tuple(tensor.shape)
        raise RuntimeError(f"polykern: a tensor of shape {shape} has had its storage freed")

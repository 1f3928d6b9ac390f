"""Running a listing. All is prepared once, so that a warm line only allocates and launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from polykern.core.views import Scalar, View
from polykern.frontends.torch import FRONTEND, private
from polykern.frontends.torch.eager.launches import allocator
from polykern.runtime import hooks
from polykern.runtime.frontend import Prepared
from polykern.runtime.keys import frozen_options
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Choice
from polykern.runtime.preloading import preload
from polykern.torch.compiling.listings import Line
from polykern.torch.compiling.values import Blank, Number, TorchCall, Value, base_of

Tensors = list[Any]
Action = Callable[[Tensors, list[Any], int], None]
"""Takes each slot's tensor, each slot's address or number, and the stream."""


class _Step(NamedTuple):
    allocations: list[tuple[int, Callable[[], torch.Tensor]]]
    action: Action
    releases: list[int]


class Launcher:
    """Turns the tensors of `inputs` into those of `outputs`, and then the memory of `kept`.

    Each array has a slot while it lives, and is let go after the last line that reads it.
    """

    def __init__(
        self,
        lines: Sequence[Line],
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None],
        kept: Sequence[Value],
        device: torch.device,
    ) -> None:
        self._device, self._allocate = device, allocator(device)
        self._slots = {value: slot for slot, value in enumerate(inputs) if value is not None}
        self._constants: list[Any] = [0] * len(inputs)
        self._prepared: dict[Hashable, Prepared] = {}
        self._choices: list[Choice] = []
        ours = [(line.callee, line) for line in lines if isinstance(line.callee, Operator)]
        calls = ((op, _described(op, line), frozen_options(op, line.options)) for op, line in ours)
        preload(calls, device.type, device.index or 0)
        self._steps = [self._step(line) for line in lines]

        self._outputs = [each and self._slots[base_of(each)] for each in outputs]
        self._reshapes = [
            (slot, (value.shape, value.layout.strides, 0))
            for value, slot in zip(outputs, self._outputs, strict=True)
            if value is not None and _geometry(value.layout) != _geometry(base_of(value).layout)
        ]
        # What is saved must be the very tensor that is returned, for autograd to see it change.
        self._outputs += [self._slots[value] for value in kept]
        self.kept_layouts = [
            next((out.layout for out in outputs if out and base_of(out) is value), value.layout)
            for value in kept
        ]
        last_uses = {
            self._slots[value]: step
            for line, step in zip(lines, self._steps, strict=True)
            for value in (*line.reads, *line.results)
            if value is not None and not isinstance(value, Number)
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
        with private.without_autocast():
            for allocations, action, releases in self._steps:
                for slot, allocate in allocations:
                    tensors[slot] = made = allocate()
                    addresses[slot] = made.data_ptr()
                action(tensors, addresses, stream)
                for slot in releases:
                    tensors[slot] = None
        for slot, geometry in self._reshapes:
            tensors[slot] = private.reinterpret(tensors[slot], *geometry)
        return [None if slot is None else tensors[slot] for slot in self._outputs]

    def _new_slot(self, value: Value | None = None, constant: Any = 0) -> int:
        self._constants.append(constant)
        if value is not None:
            self._slots[value] = len(self._constants) - 1
        return len(self._constants) - 1

    def _step(self, line: Line) -> _Step:
        recipes = []
        for value in line.reads:
            if isinstance(value, Number) and value not in self._slots:
                self._new_slot(value, value.number)
            elif isinstance(value, Blank) and value not in self._slots:
                recipes.append((self._new_slot(value), FRONTEND.recipe(value.layout)))
        scratch: list[int] = []
        if isinstance(line.callee, TorchCall):
            action = self._torch_action(line, line.callee.function)
        else:
            prepared = self._prepare(line.callee, line)
            fresh = [self._new_slot(each) for each in line.results if each is not None]
            scratch = [self._new_slot() for _ in prepared.allocations[len(fresh) :]]
            tables = [self._new_slot(None, address) for address in prepared.table_addresses]
            shaped = [FRONTEND.recipe(each.layout) for each in line.results if each is not None]
            recipes += zip(fresh, shaped, strict=True)
            recipes += zip(scratch, prepared.allocations[len(fresh) :], strict=True)
            given = [self._slots[each[0]] if each else self._new_slot() for each in line.arguments]
            action = _kernel_action(prepared.run, [*given, *fresh, *scratch, *tables])
        makers = [(slot, functools.partial(self._allocate, *recipe)) for slot, recipe in recipes]
        return _Step(makers, action, scratch)

    def _prepare(self, op: Operator, line: Line) -> Prepared:
        described = _described(op, line)
        key = op, *described, *line.options.items()
        if key not in self._prepared:
            self._prepared[key] = FRONTEND.prepare_views(op, described, line.options, self._device)
        self._choices.append(self._prepared[key].choice)
        return self._prepared[key]

    def _torch_action(self, line: Line, function: Callable[..., Any]) -> Action:
        windows = [
            (self._slots[value], *_geometry(view), view.byte_offset // view.dtype.itemsize)
            for value, view in filter(None, line.arguments)
        ]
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


def _described(op: Operator, line: Line) -> list[View | Scalar | None]:
    described: list[View | Scalar | None] = []
    for position, argument in enumerate(line.arguments):
        name = op.argument_name(position)
        if argument is None:
            described.append(None)
        elif isinstance(argument[0], Number):
            described.append(Scalar(name, argument[0].dtype))
        else:
            described.append(replace(argument[1], buffer=name, is_new=False))
    return described


def _kernel_action(run: Callable[[list[Any], int], None], slots: list[int]) -> Action:
    return lambda tensors, addresses, stream: run([addresses[slot] for slot in slots], stream)


def _geometry(layout: View) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return layout.shape, layout.strides


def laid_out(tensor: torch.Tensor, layout: View) -> torch.Tensor:
    """The tensor as kernels that were planned for this layout can read it: itself, or a copy."""
    strides = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    if (
        all(size == 1 or wanted == own for size, wanted, own in strides)
        and (address := tensor.data_ptr())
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
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"polykern: a tensor of shape {tuple(tensor.shape)} has no memory; its storage was freed"
        )

"""A program with its launchers, and the arithmetic that fits them to a size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, NamedTuple

import torch

from polykern.core.views import ALIGNMENT, View
from polykern.frontends.torch.eager.shortcuts import LOW_ADDRESS
from polykern.runtime.loose_tapes import LooseTape
from polykern.torch.compiling.launching import Launcher, Sizing
from polykern.torch.compiling.lowering import Span
from polykern.torch.compiling.programs import Present, Program
from polykern.torch.compiling.tensors import geometry_of, laid_out

Sizes = tuple[Any, ...]
Describe = Callable[[Sizes], tuple[LooseTape | None, list[Any]]]
"""Gives a program's arguments for some sizes, and the tape that those are on, if any."""


class _Backward(NamedTuple):
    launcher: Launcher
    seeds: list[View | None]

    @property
    def sizes(self) -> tuple[Any, ...]:
        return self.launcher.sizes, tuple(it and geometry_of(it) for it in self.seeds)


class Executable:
    """It is lowered for `sizes`, and serves all others that meet the conditions of its tape.

    A closed tape takes no more conditions. So a backward pass with other seeds than `present` is
    that of a twin, which is lowered in the same way and therefore saves the same arrays.
    """

    def __init__(
        self, span: Span, describe: Describe, sizes: Sizes, present: Present | None = None
    ) -> None:
        self._span, self._describe, self._context = span, describe, copy_context()
        tape, arguments = describe(sizes)
        self.program = program = Program(span, arguments)
        self.forward = self._forward_launcher()
        self._present = present or program.differentiable
        self._backward = self._backward_of(self._present) if any(self._present) else None
        self._twins: dict[Present, list[Executable]] | None = None if tape is None else {}
        self._others: dict[Present, _Backward] = {}
        kept = tuple(map(geometry_of, self.forward.kept_layouts))
        whole = program.constants, self.forward.sizes, kept, self._backward and self._backward.sizes
        self._replay = tape.replaying(whole) if tape else {sizes: whole}.get

    def _forward_launcher(self) -> Launcher:
        it = self.program
        return Launcher(it.lines, it.inputs, it.outputs, it.saved, self._span.device, it.homes)

    def _backward_of(self, present: Present) -> _Backward:
        program, device = self.program, self._span.device
        seeds, gradients, lines = program.backward(present)
        inputs, freed = [*program.saved, *seeds], {*program.saved} - {*program.inputs}
        launcher = Launcher(lines, inputs, gradients, [], device, program.homes, freed)
        return _Backward(launcher, [seed.layout if seed else None for seed in seeds])

    def sized(self, sizes: Sizes) -> Instance | None:
        """None if it does not serve them. The kernels that are missing compile side by side."""
        if (whole := self._replay(sizes)) is None:
            return None
        instance = Instance(self, sizes, whole[0], self.forward.sized(whole[1]), whole[2])
        missing = [*self.forward.missing_kernels(instance.sizing)]
        if self._backward is not None:
            instance.passes[self._present] = sized = _sized(self._backward, whole[3])
            missing += sized.launcher.missing_kernels(sized.sizing)
        if missing:
            self.forward.engine.load_all(missing)
        return instance

    def other_pass(self, present: Present, sizes: Sizes) -> _SizedBackward:
        return self._context.copy().run(self._other_pass, present, sizes)

    def _other_pass(self, present: Present, sizes: Sizes) -> _SizedBackward:
        if self._twins is None:
            if present not in self._others:
                self._others[present] = self._backward_of(present)
            return _sized(self._others[present], self._others[present].sizes)
        twins = self._twins.setdefault(present, [])
        instance = next(filter(None, (twin.sized(sizes) for twin in twins)), None)
        if instance is None:
            twins.append(twin := Executable(self._span, self._describe, sizes, present))
            instance = twin.sized(sizes)
        assert instance is not None
        return instance.passes[present]


class _SizedBackward(NamedTuple):
    launcher: Launcher
    sizing: Sizing
    seeds: list[View | None]
    geometries: Sequence[Any]


def _sized(backward: _Backward, sizes: Any) -> _SizedBackward:
    launcher, seeds = backward
    return _SizedBackward(launcher, launcher.sized(sizes[0]), seeds, sizes[1])


class Instance:
    """An executable at one size."""

    def __init__(
        self,
        executable: Executable,
        sizes: Sizes,
        constants: Sequence[Any],
        sizing: Sizing,
        saved: Sequence[Any],
    ) -> None:
        self._executable, self._sizes, self._saved = executable, sizes, saved
        self.program, self.constants, self.sizing = executable.program, constants, sizing
        self.passes: dict[Present, _SizedBackward] = {}

    def forward(self, tensors: list[Any], addresses: list[int]) -> list[Any]:
        """Gives the results, and then what is to be saved. Empties `tensors`."""
        return self._executable.forward(tensors, addresses, self.sizing)

    def backward(self, tensors: list[Any]) -> list[torch.Tensor | None]:
        """Takes the saved tensors, then a gradient or None for each result. Empties the list."""
        count = len(self._saved)
        pairs = zip(tensors[count:], self.program.differentiable, strict=True)
        present = tuple([is_due and gradient is not None for gradient, is_due in pairs])
        if not any(present):
            return [None] * len(self.program.inputs)
        if present not in self.passes:
            self.passes[present] = self._executable.other_pass(present, self._sizes)
        launcher, sizing, seeds, geometries = self.passes[present]
        addresses, layouts = [0] * len(tensors), self._executable.forward.kept_layouts
        for at, geometry in enumerate(self._saved):
            address = addresses[at] = tensors[at].data_ptr()
            # Hooks on saved tensors may give them back in another layout.
            if address < LOW_ADDRESS or address % ALIGNMENT or tensors[at].stride() != geometry[1]:
                tensors[at] = laid_out(tensors[at], layouts[at], geometry)
                addresses[at] = tensors[at].data_ptr()
        for at, (seed, geometry) in enumerate(zip(seeds, geometries, strict=True), count):
            if seed is not None:  # an embedding's gradient may be sparse
                tensors[at] = laid_out(tensors[at].to_dense(), seed, geometry)
                addresses[at] = tensors[at].data_ptr()
        return launcher(tensors, addresses, sizing)

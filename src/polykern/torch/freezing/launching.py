"""A span's forward pass with its weights known, and its intermediates in one arena.

On a CPU, the launches of a size that recurs follow each other with no Python between them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from polykern.backends.cpu import CpuBackend
from polykern.backends.cpu.sequences import LaunchSequence, Placed, Relative, Strands
from polykern.runtime.operators import Operator
from polykern.runtime.patterns import pattern_of
from polykern.torch.compiling.executables import Describe, Sizes
from polykern.torch.compiling.launching import Launcher, Sizing, Task, engine_of
from polykern.torch.compiling.listings import Line, described
from polykern.torch.compiling.lowering import Span
from polykern.torch.compiling.programs import Program
from polykern.torch.compiling.tensors import geometry_of, laid_out
from polykern.torch.compiling.values import Value, base_of
from polykern.torch.freezing import arenas, packing, rewriting
from polykern.torch.freezing.arenas import Arena
from polykern.torch.freezing.chunks import Loop, at_once, in_loops

_ARENA = 0
"""The slot that holds it as bytes."""


class FrozenExecutable:
    """`constants` has a tensor or None for each tensor among the span's inputs."""

    def __init__(
        self,
        constants: Sequence[torch.Tensor | None],
        cache: packing.Cache,
        threads: int,
        span: Span,
        describe: Describe,
        sizes: Sizes,
    ) -> None:
        tape, arguments = describe(sizes)
        program = Program(span, arguments)
        known = {
            it: own for it, own in zip(program.inputs, constants, strict=True) if own is not None
        }
        self.data = [each for each in program.inputs if each not in known]
        leaving = set(map(base_of, program.outputs))
        self._weights = packing.Weights(known, span.device, cache)
        self.lines = self._weights.fold(program.lines, leaving)
        engine = engine_of(span.device)
        self.has_sequences = isinstance(engine, CpuBackend)
        loops = [Loop(self.lines)]
        if self.has_sequences:
            self.lines = rewriting.rewritten(self.lines, leaving, engine.target)
            if tape is None:
                loops = list(in_loops(self.lines, set(self._weights.tensors), leaving, threads))
            else:
                loops = [at_once(self.lines, threads)]
        self.launcher = _FrozenLauncher(loops, self.data, program.outputs, self._weights)
        self.is_for_one_size = tape is None
        geometries = tuple(geometry_of(each.layout) for each in self.data)
        whole = program.constants, self.launcher.sizes, geometries, self.launcher.arena_bytes
        self._replay = tape.replaying(whole) if tape else {sizes: whole}.get

    def sized(self, sizes: Sizes) -> FrozenInstance | None:
        whole = self._replay(sizes)
        return whole and FrozenInstance(self, *whole)


class FrozenInstance:
    """A frozen executable at one size."""

    def __init__(
        self, executable: FrozenExecutable, constants: Any, sizes: Any, geometries: Any, nbytes: int
    ) -> None:
        self.executable, self.constants, self._geometries = executable, constants, geometries
        self._sizing, self._scratch_start = executable.launcher.sized(sizes), nbytes
        self.arena_bytes = nbytes + executable.launcher.scratch_bytes(self._sizing)
        # Joining the launches costs as much as several calls would gain.
        self._calls_until_joined = itertools.count(int(not executable.is_for_one_size), -1)
        if executable.is_for_one_size:
            self._count_call()

    def __call__(self, given: Sequence[torch.Tensor], arena: Arena) -> list[Any]:
        self._count_call()
        arena.reserve(self.arena_bytes)
        inputs = zip(given, self.executable.data, self._geometries, strict=True)
        tensors = [laid_out(tensor, value.layout, geometry) for tensor, value, geometry in inputs]
        return self.executable.launcher.serve(tensors, arena, self._sizing, self._scratch_start)

    def _count_call(self) -> None:
        if self.executable.has_sequences and next(self._calls_until_joined) == 0:
            self._sizing = self.executable.launcher.joined(self._sizing, self._scratch_start)


class _FrozenLauncher(Launcher):
    """Its inputs are the arena as each dtype, the constants and then the data."""

    _MOST_SCRATCH_BYTES = math.inf

    def __init__(
        self,
        loops: Sequence[Loop],
        data: Sequence[Value],
        outputs: Sequence[Value],
        weights: packing.Weights,
    ) -> None:
        self._loops, self._weights = loops, weights
        self._fixed: list[Mapping[int, packing.Constant]] = []
        lines = [line for loop in loops for line in loop.lines]
        leaving = set(map(base_of, outputs))
        pools, homes, self._strand_bytes, self.arena_bytes = arenas.housed(loops, leaving)
        read = (value for line in lines for value in line.reads if value in weights.tensors)
        constants = {value: weights.tensors[value] for value in read}
        self._dtypes = [getattr(torch, pool.dtype.name) for pool in pools]
        self._tensors = [*constants.values()]
        self._addresses = [tensor.data_ptr() for tensor in self._tensors]
        super().__init__(lines, [*pools, *constants, *data], outputs, [], weights.device, homes)

    def _kernel_call(self, op: Operator, line: Line) -> int:
        """Each layer has weights of its own, so no two lines share a call."""
        self._fixed.append(fixed := self._weights.among(line))
        arguments = described(op, line)
        pattern, unknowns = pattern_of(op, arguments, line.options, self._site, frozenset(fixed))
        at = len(self._calls)
        self._calls[at] = at, pattern, tuple(unknowns)
        return at

    def sized(self, sizes: Any) -> Sizing:
        """This compiles what is missing, and packs the weights for it."""
        sizing = super().sized(sizes)
        if missing := self.missing_kernels(sizing):
            self.engine.load_all(missing)
        for at, call in enumerate(self.calls(sizing)):
            if call.variant.preparations:
                packed = self._weights.packed_for(call.variant, at, self._fixed[at])
                sizing.lines[at] = call._replace(variant=packed)
        return sizing

    def serve(self, data: list[Any], arena: Arena, sizing: Sizing, scratch_start: int) -> list[Any]:
        tensors = [*map(arena.seen_as, self._dtypes), *self._tensors, *data]
        addresses = [arena.address] * len(self._dtypes) + self._addresses
        addresses += [tensor.data_ptr() for tensor in data]
        return self.run(tensors, addresses, sizing, arena.address + scratch_start)

    def scratch_bytes(self, sizing: Sizing) -> int:
        """Each of a loop's strands has its own."""
        stranded = (it for it in self._by_loop() if it[0].strands > 1)
        needs = [loop.strands * _most_scratch(tasks, sizing) for loop, tasks in stranded]
        return max([sizing.scratch_bytes, *needs])

    def joined(self, sizing: Sizing, scratch_start: int) -> Sizing:
        """With one task for each stretch of our kernels. That is also what takes a loop's turns."""
        slots: list[Any] = [Relative(slot, 0) for slot in range(self._count)]
        slots[len(self._dtypes) : len(self._dtypes) + len(self._addresses)] = self._addresses
        slots[self._first_number : self._first_number + len(sizing.numbers)] = sizing.numbers
        for (slot, pool), offset in zip(self._tenants, sizing.offsets, strict=True):
            slots[slot] = Relative(pool, offset)
        pieces: list[tuple[list[Task], list[Any] | None]] = []
        for (loop, tasks), strand_bytes in zip(self._by_loop(), self._strand_bytes, strict=True):
            if loop.turns > 1:
                pieces.append(
                    (tasks, self._turns(loop, tasks, slots, sizing, scratch_start, strand_bytes))
                )
            else:
                pieces += [
                    ([it], it.pick and _placed(it, slots, sizing, scratch_start)) for it in tasks
                ]
        joined = []
        for is_ours, group in itertools.groupby(pieces, lambda it: it[1] is not None):
            members = list(group)
            tasks = [task for own, _ in members for task in own]
            launches = [launch for _, own in members for launch in own or ()]
            joined += [self._sequence(tasks, launches)] if is_ours else tasks
        return sizing._replace(tasks=joined, offsets=())

    def _by_loop(self) -> Iterator[tuple[Loop, list[Task]]]:
        pending = iter(self._tasks)
        return ((loop, list(itertools.islice(pending, len(loop.lines)))) for loop in self._loops)

    def _turns(
        self,
        loop: Loop,
        tasks: list[Task],
        slots: list[Any],
        sizing: Sizing,
        scratch_start: int,
        strand_bytes: int,
    ) -> list[Any]:
        """A turn moves on in the whole arrays, and a strand has its own copy of the others."""
        strands: list[list[Placed]] = [[] for _ in range(loop.strands)]
        made = [it for line in loop.lines for it in line.results if it and it not in loop.whole]
        for turn in range(loop.turns):
            strand, moved = turn * loop.strands // loop.turns, slots.copy()
            shifts = {value: turn * value.layout.nbytes // loop.turns for value in loop.whole}
            for value, shift in (shifts | dict.fromkeys(made, strand * strand_bytes)).items():
                base, start = slots[slot := self._slots[value]]
                moved[slot] = Relative(base, start + shift)
            scratch = scratch_start + strand * _most_scratch(tasks, sizing)
            strands[strand] += [
                it for task in tasks for it in _placed(task, moved, sizing, scratch)
            ]
        return strands[0] if loop.strands == 1 else [Strands(strands)]

    def _sequence(self, tasks: list[Task], launches: list[Placed | Strands]) -> Task:
        assert isinstance(self.engine, CpuBackend)
        sequence = LaunchSequence(self.engine, launches)
        allocations = [each for task in tasks for each in task.allocations]
        first_data = len(self._dtypes) + len(self._addresses)
        releases = [slot for task in tasks for slot in task.releases if slot >= first_data]
        return Task(allocations, None, lambda _, addresses, sizes: sequence(addresses), 0, releases)


def _most_scratch(tasks: Sequence[Task], sizing: Sizing) -> int:
    return int(max(sizing.lines[task.sizes].scratch_bytes for task in tasks))


def _placed(task: Task, slots: list[Any], sizing: Sizing, scratch_start: int) -> list[Placed]:
    assert task.pick is not None
    call = sizing.lines[task.sizes]
    scratch = [Relative(_ARENA, scratch_start + start) for start in call.scratch_offsets]
    values = [*task.pick(slots), *scratch, *call.variant.tables]
    return [(step, values) for step in call.steps()]

"""Running a listing, so that a line only allocates and launches.

A launcher holds what all sizes share. What changes with them is its `sizes`: plain tuples of
numbers, which a tape can compute again. `sized` turns those into what a call takes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from polykern.frontends.torch import FRONTEND, private
from polykern.frontends.torch.eager import uploads
from polykern.frontends.torch.eager.launches import allocator
from polykern.ir.nodes import Function
from polykern.runtime import backend, hooks
from polykern.runtime.operators import Operator
from polykern.runtime.patterns import Pattern, Sized, pattern_of
from polykern.torch.compiling import pools
from polykern.torch.compiling.listings import Line, described
from polykern.torch.compiling.pools import Home
from polykern.torch.compiling.tensors import geometry_of, library_call, window_of
from polykern.torch.compiling.values import Blank, Number, TorchCall, Value, base_of


class Task(NamedTuple):
    """What a launcher does for one line."""

    allocations: list[tuple[int, int]]
    """Each slot, and which recipe makes its tensor."""
    pick: Callable[[list[Any]], Sequence[Any]] | None
    """Gives the addresses of the arguments and the results, if our kernels run the line."""
    library: Any
    """Otherwise, PyTorch's call."""
    sizes: int
    """Where its sizes stand among `Sizing.lines`."""
    releases: list[int]


class Sizing(NamedTuple):
    """All that a launcher needs for one size."""

    tasks: Sequence[Task]
    lines: list[Any]
    """A `Sized` for each distinct call of our kernels, and then PyTorch's windows."""
    numbers: Sequence[Any]
    recipes: Sequence[Any]
    offsets: Sequence[int]
    reshapes: Sequence[Any]
    scratch_bytes: int
    keep_tables: Callable[[], None] | None
    """A CUDA graph may outlive the plans whose tables it reads."""


def engine_of(device: torch.device) -> backend.Backend:
    stand_in = hooks.host_backend() if device.type == "cpu" else None
    return stand_in or backend.get(device.type, device.index or 0)


class Launcher:
    """Turns the tensors of `inputs` into those of `outputs`, and then the memory of `kept`.

    Each array has a slot while it lives, and is let go after the last line that reads it. `homes`
    places some arrays in pools, which are among the inputs or are kept. Nothing else holds the
    inputs that are `freed`.
    """

    _MOST_SCRATCH_BYTES: float = pools.MOST_SCRATCH_BYTES

    def __init__(
        self,
        lines: Sequence[Line],
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None],
        kept: Sequence[Value],
        device: torch.device,
        homes: Mapping[Value, Home] = MappingProxyType({}),
        freed: Collection[Value] = (),
    ) -> None:
        self._gpu = device.index if device.type == "cuda" else None
        self._allocate, self.engine = allocator(device), engine_of(device)
        self._site = FRONTEND, self.engine, torch.empty(0, device=device)
        self._count = self._first_number = len(inputs)
        self._slots = {value: slot for slot, value in enumerate(inputs) if value is not None}
        self._recipes: list[Any] = []
        self._calls: dict[Any, tuple[int, Pattern, tuple[Any, ...]]] = {}
        self._windows: list[Any] = []

        reads = (value for line in lines for value in line.reads)
        numbers = list(dict.fromkeys(each for each in reads if isinstance(each, Number)))
        for number in numbers:
            self._new_slot(number)
        lasting = {*(base_of(each) for each in outputs if each), *kept, *homes}
        pooled = {
            **homes,
            **pools.housed(pools.small_results(lines, pools.MOST_TEMPORARY_BYTES, lasting)),
        }
        shared = pools.successions(lines, {*self._slots}, freed, {*lasting, *pooled})
        self._homes = {**pooled, **shared}
        new = dict.fromkeys(pool for pool, _ in pooled.values() if pool not in self._slots)
        self._pools = [self._allocation(pool) for pool in new]
        self._tenants = [
            (self._new_slot(it), self._slots[home.pool]) for it, home in pooled.items()
        ]
        self._tasks = [self._task(line, shared) for line in lines]

        views = [
            value
            for value in outputs
            if value is not None and geometry_of(value.layout) != geometry_of(base_of(value).layout)
        ]
        # What is saved must be the very tensor that is returned, for autograd to see it change.
        returned = {base_of(it): it.layout for it in outputs if it and it.size == base_of(it).size}
        parts = {each: self._new_slot() for each in views if base_of(each) not in returned}
        owners = {each: self._slots[base_of(each)] for each in (*outputs, *kept) if each}
        self._views = [(owners[each], parts.get(each, owners[each])) for each in views]
        self._outputs = [parts.get(it, owners[it]) if it else None for it in (*outputs, *kept)]
        self.kept_layouts = [returned.get(value, value.layout) for value in kept]
        last_uses = {
            self._slots[value]: task
            for line, task in zip(lines, self._tasks, strict=True)
            for value in (*line.reads, *line.results)
            if value is not None and not isinstance(value, Number) and value not in pooled
        }
        for slot in last_uses.keys() - set(owners.values()):
            last_uses[slot].releases.append(slot)

        self._patterns = [pattern for _, pattern, _ in self._calls.values()]
        self._spare = [0] * (self._count - len(inputs) - len(numbers))
        self.sizes = (
            tuple(unknowns for _, _, unknowns in self._calls.values()),
            tuple(reversed(self._windows)),
            tuple(each.number for each in numbers),
            tuple(self._recipes),
            tuple(home.byte_offset for home in pooled.values()),
            tuple(window_of(value.layout) for value in views),
        )

    def sized(self, sizes: Any) -> Sizing:
        """Plan whatever no earlier size has planned. Nothing is compiled."""
        unknowns, windows, numbers, recipes, offsets, reshapes = sizes
        calls = list(map(Pattern.sized, self._patterns, unknowns))
        shared = [it.scratch_bytes for it in calls if it.scratch_bytes <= self._MOST_SCRATCH_BYTES]
        tables = [table for it in calls for table in it.variant.table_arrays]
        keep = uploads.keeper(tables, self._gpu) if tables and self._gpu is not None else None
        lines, scratch_bytes = [*calls, *windows], max(shared, default=0)
        return Sizing(self._tasks, lines, numbers, recipes, offsets, reshapes, scratch_bytes, keep)

    def calls(self, sizing: Sizing) -> list[Sized]:
        return sizing.lines[: len(self._patterns)]

    def missing_kernels(self, sizing: Sizing) -> list[Function]:
        unbound = (it.variant for it in self.calls(sizing) if not it.variant.is_bound)
        return [step.function for it in unbound for step in (*it.preparations, *it.steps)]

    def __call__(self, tensors: list[Any], addresses: list[Any], sizing: Sizing) -> list[Any]:
        """Empties `tensors` as it goes, so the caller should hold no other reference to them."""
        if not sizing.scratch_bytes:
            return self.run(tensors, addresses, sizing, 0)
        scratch = self._allocate((sizing.scratch_bytes,), (1,), torch.uint8)
        return self.run(tensors, addresses, sizing, scratch.data_ptr())

    def run(
        self, tensors: list[Any], addresses: list[Any], sizing: Sizing, shared: int
    ) -> list[Any]:
        """`shared` is the address of the scratch that most lines use in turn."""
        tasks, lines, numbers, recipes, offsets, reshapes, scratch_bytes, keep_tables = sizing
        if keep_tables:
            keep_tables()
        tensors += [None] * (self._count - len(tensors))
        addresses = [*addresses, *numbers, *self._spare]
        stream = 0 if self._gpu is None else private.current_stream(self._gpu)
        allocate: Any = self._allocate
        if hooks.active:
            for task in self._tasks:
                if task.pick:
                    hooks.announce_call(lines[task.sizes].variant.choice)
        for slot, recipe in self._pools:
            tensors[slot] = made = allocate(*recipes[recipe])
            addresses[slot] = made.data_ptr()
        for (slot, pool), offset in zip(self._tenants, offsets, strict=False):
            addresses[slot] = addresses[pool] + offset
        with private.without_autocast():
            for allocations, pick, library, at, releases in tasks:
                for slot, recipe in allocations:
                    tensors[slot] = made = allocate(*recipes[recipe])
                    addresses[slot] = made.data_ptr()
                if pick is None:
                    library(tensors, addresses, lines[at])
                else:
                    variant, sizes, nbytes, starts = lines[at]
                    values, base = [*pick(addresses)], shared
                    if nbytes > scratch_bytes:
                        base = (made := allocate((nbytes,), (1,), torch.uint8)).data_ptr()
                    for start in starts:
                        values.append(base + start)
                    values += variant.tables
                    variant.run(values, stream, sizes)
                made = None
                for slot in releases:
                    tensors[slot] = None
        for (owner, slot), window in zip(self._views, reshapes, strict=False):
            tensors[slot] = private.reinterpret(tensors[owner], *window)
        return [None if at is None else tensors[at] for at in self._outputs]

    def _new_slot(self, value: Value | None = None) -> int:
        if value is not None:
            self._slots[value] = self._count
        self._count += 1
        return self._count - 1

    def _allocation(self, value: Value) -> tuple[int, int]:
        self._recipes.append(FRONTEND.recipe(value.layout))
        return self._new_slot(value), len(self._recipes) - 1

    def _task(self, line: Line, shared: Mapping[Value, Home]) -> Task:
        new = [each for each in line.reads if isinstance(each, Blank)]
        made = [] if isinstance(line.callee, TorchCall) else list(filter(None, line.results))
        allocations = []
        for value in (*new, *made):
            owner = shared[value].pool if value in shared else value
            if owner not in self._slots:
                allocations.append(self._allocation(owner))
            self._slots[value] = self._slots[owner]
        if isinstance(line.callee, TorchCall):
            library = self._library_call(line, line.callee.function)
            return Task(allocations, None, library, -len(self._windows), [])
        slots = [self._slots[each[0]] if each else self._new_slot() for each in line.arguments]
        slots += [self._slots[value] for value in made]
        pick = operator.itemgetter(*slots if len(slots) > 1 else [slice(slots[0], slots[0] + 1)])
        return Task(allocations, pick, None, self._kernel_call(line.callee, line), [])

    def _kernel_call(self, op: Operator, line: Line) -> int:
        pattern, unknowns = pattern_of(op, described(op, line), line.options, self._site)
        key = pattern, *[each.number for each in unknowns]
        return self._calls.setdefault(key, (len(self._calls), pattern, tuple(unknowns)))[0]

    def _library_call(self, line: Line, function: Callable[..., Any]) -> Any:
        slots, windows = [], []
        for value, view in filter(None, line.arguments):
            owner, start = self._homes.get(value, (value, 0))
            slots.append(self._slots[owner])
            windows.append(value.number if isinstance(value, Number) else window_of(view, start))
        geometries = tuple(each and geometry_of(each.layout) for each in line.results)
        self._windows.append((tuple(windows), geometries))
        return library_call(
            function, slots, [self._new_slot(each) if each else None for each in line.results]
        )

"""Launches that read only constants run once, which is how weights are cast and packed."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from polykern.frontends.torch import private
from polykern.runtime.operators import Operator
from polykern.runtime.patterns import Variant, are_plain
from polykern.torch.compiling.launching import Launcher, engine_of
from polykern.torch.compiling.listings import Line, described
from polykern.torch.compiling.values import Number, Value

Constant = torch.Tensor | int | float


@dataclass(eq=False)
class _Made:
    """What some launches made of constants. It holds those, since it is found by their ids."""

    sources: list[Constant]
    results: list[torch.Tensor]


Cache = weakref.WeakValueDictionary[Hashable, _Made]
"""Shares them among a frozen model's executables."""


class Weights:
    """The constants of one listing."""

    def __init__(
        self, given: Mapping[Value, torch.Tensor], device: torch.device, cache: Cache
    ) -> None:
        self.tensors, self.device, self._cache = dict(given), device, cache
        self._held: set[_Made] = set()
        self._variants = weakref.WeakKeyDictionary[Variant, dict[int, Variant]]()

    def among(self, line: Line) -> dict[int, Constant]:
        """A line's arguments that never change, by position."""
        found: dict[int, Constant] = {}
        for at, (value, view) in ((at, it) for at, it in enumerate(line.arguments) if it):
            if isinstance(value, Number) and are_plain(value.number):
                found[at] = value.number
            elif value in self.tensors and are_plain(view):
                found[at] = self.tensors[value]
        return found

    def fold(self, lines: Sequence[Line], leaving: Collection[Value]) -> list[Line]:
        """Run the lines that depend on no data and no size, and give the others."""
        others = []
        for line in lines:
            results, sources = list(filter(None, line.results)), self.among(line)
            is_constant = len(sources) == len(line.reads) and isinstance(line.callee, Operator)
            if is_constant and all(are_plain(it.layout) and it not in leaving for it in results):
                self.tensors.update(zip(results, self._results(line, sources), strict=True))
            else:
                others.append(line)
        return others

    def _results(self, line: Line, sources: Mapping[int, Constant]) -> list[torch.Tensor]:
        def compute() -> list[torch.Tensor]:
            inputs = list(dict.fromkeys(it for it in line.reads if it in self.tensors))
            launcher = Launcher([line], inputs, list(filter(None, line.results)), [], self.device)
            tensors = [self.tensors[each] for each in inputs]
            addresses = [tensor.data_ptr() for tensor in tensors]
            return launcher(tensors, addresses, launcher.sized(launcher.sizes))

        op: Any = line.callee
        return self._made(
            (op, *described(op, line), *line.options.items()), sources.values(), compute
        )

    def packed_for(self, variant: Variant, line: int, sources: Mapping[int, Constant]) -> Variant:
        """The variant with what its preparations make of a line's constants, as more tables."""
        known = self._variants.setdefault(variant, {})
        if line not in known:
            steps = variant.preparations
            used = {at: it for at, it in sources.items() if any(at in s.places for s in steps)}
            key: Any = tuple((it.function, it.tasks, *it.places, *it.numbers) for it in steps)
            key += tuple(view.nbytes for view in variant.prepared.values())
            tensors = self._made(key, used.values(), lambda: self._prepared(variant, used))
            variant.run  # noqa: B018 - so that all the copies share it
            known[line] = packed = copy.copy(variant)
            packed.tables = [*variant.tables, *(tensor.data_ptr() for tensor in tensors)]
        return known[line]

    def _prepared(self, variant: Variant, sources: Mapping[int, Constant]) -> list[torch.Tensor]:
        memory = variant.memory
        tensors = {
            place: torch.empty(view.nbytes, dtype=torch.uint8, device=self.device)
            for place, view in variant.prepared.items()
        }
        values: list[Any] = [0] * len(memory.buffers)
        for place, it in (*sources.items(), *tensors.items()):
            values[place] = it.data_ptr() if isinstance(it, torch.Tensor) else it
        stream = private.current_stream(self.device.index) if self.device.type == "cuda" else 0
        engine_of(self.device).bind(variant.preparations, memory)(values, stream)
        return [*tensors.values()]

    def _made(
        self, key: tuple[Any, ...], sources: Iterable[Constant], make: Callable[[], Any]
    ) -> list[torch.Tensor]:
        held = list(sources)
        key += tuple(id(it) if isinstance(it, torch.Tensor) else repr(it) for it in held)
        if (made := self._cache.get(key)) is None:
            made = self._cache[key] = _Made(held, make())
            if self.device.type == "cuda":  # calls on other streams may use it next
                torch.cuda.current_stream(self.device).synchronize()
        self._held.add(made)
        return made.results

"""A frozen model's graphs, and all that one needs in order to run one size."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx import GraphModule

from polykern.runtime import hooks
from polykern.runtime.threads import get_num_threads
from polykern.torch.compiling import reports
from polykern.torch.compiling.examples import (
    example_of,
    is_frozen,
    is_number,
    memory_of,
    traced_value,
)
from polykern.torch.compiling.graphs import compile_graph
from polykern.torch.compiling.lowering import Span
from polykern.torch.compiling.sizes import Executables, Habits, Signature
from polykern.torch.freezing import folding, packing
from polykern.torch.freezing.arenas import Arena
from polykern.torch.freezing.launching import FrozenExecutable, FrozenInstance
from polykern.torch.freezing.symbols import Symbols

_BATCH_SIZES_ON_TRUST = 16
_CALL: ContextVar[tuple[Plan, Arena]] = ContextVar("frozen call")


class Shared:
    """The constants that all of a frozen model's graphs and plans share."""

    def __init__(self) -> None:
        self.with_norms: dict[Hashable, Any] = {}
        self.packed = packing.Cache()


class FrozenGraph:
    """For each of dynamo's inputs that is a tensor, `constants` has it or `data` has its place."""

    def __init__(
        self,
        module: GraphModule,
        constants: dict[int, torch.Tensor],
        data: dict[int, int],
        shared: Shared,
    ) -> None:
        self.data, self.symbols = data, Symbols(module, data, constants)
        self.module, self.sources = folding.folded(module, constants, shared.with_norms)
        # A server has few batch sizes, so each can have the kernels and the chunks that suit it.
        on_trust = _BATCH_SIZES_ON_TRUST if self.symbols.are_batches else 1
        runner = functools.partial(_SpanRunner, shared.packed, on_trust)
        self.forward = compile_graph(self.module, runner).forward
        written = folding.written_memory(module.graph)
        inputs = module.graph.find_nodes(op="placeholder")
        self.overwrites_inputs = any(memory_of(node) & written for node in inputs)
        examples = [example_of(node) for node in module.graph.nodes]
        self.reads_values = any(is_number(it) and traced_value(it) is None for it in examples)
        """Whether it turns the contents of a tensor into a Python number."""
        self.arguments = [it if isinstance(it, torch.Tensor) else None for it in self.sources]
        self.variables = [(at, it) for at, it in enumerate(self.sources) if isinstance(it, int)]


class Plan:
    """`numbers` has those inputs of dynamo's graph that are not tensors, by place."""

    def __init__(self, graph: FrozenGraph, numbers: Any) -> None:
        self.graph = graph
        self.instances: dict[_SpanRunner, tuple[Any, FrozenInstance]] = {}
        """Each with its sizes. They hold what a recording of this plan reads."""
        self._arguments: list[Any] = graph.arguments.copy()
        self._data = []
        for at, source in graph.variables:
            if source in graph.data:
                self._data.append((at, graph.data[source]))
            else:
                self._arguments[at] = numbers[source]

    def __call__(self, tensors: Sequence[torch.Tensor], arena: Arena) -> Sequence[Any]:
        arguments = self._arguments.copy()
        for at, place in self._data:
            arguments[at] = tensors[place]
        token = _CALL.set((self, arena))
        try:
            outputs: Sequence[Any] = self.graph.forward(*arguments)
        finally:
            _CALL.reset(token)
        return outputs


class Builder:
    """Gives dynamo what it runs in place of a graph: the making of a plan, and its first call."""

    def __init__(self) -> None:
        self.known: dict[int, torch.Tensor] = {}
        """The snapshot of each tensor that a graph may read, by that tensor's id."""
        self.current: Any = None
        """The plan that `run_current` runs."""
        self._shared, self._originals = Shared(), list[torch.Tensor]()
        self._graphs = weakref.WeakKeyDictionary[GraphModule, FrozenGraph]()
        self._tensors: Sequence[torch.Tensor] = ()
        self._built: list[tuple[Plan, Sequence[Any]]] = []

    @contextlib.contextmanager
    def building(self, tensors: Sequence[torch.Tensor]) -> Iterator[list[Any]]:
        """Yields a list, which gains the plan for these tensors and its outputs."""
        self._tensors = tensors
        try:
            yield self._built
        finally:
            self._tensors, self._built = (), []

    def compiler(self, module: GraphModule) -> Callable[..., Sequence[Any]]:
        builder: Any = weakref.ref(self)  # dynamo may keep the function after the model has gone
        return lambda *inputs: builder()._first_call(module, inputs)

    def _first_call(self, module: GraphModule, inputs: Sequence[Any]) -> Sequence[Any]:
        places = {id(tensor): place for place, tensor in enumerate(self._tensors)}
        data = {at: places[id(it)] for at, it in enumerate(inputs) if id(it) in places}
        if module not in self._graphs:
            constants = {
                at: self._snapshot(it)
                for at, it in enumerate(inputs)
                if isinstance(it, torch.Tensor) and at not in data
            }
            self._graphs[module] = FrozenGraph(module, constants, data, self._shared)
        plan = Plan(self._graphs[module], inputs)
        outputs = plan(self._tensors, Arena(self._tensors[0].device))
        self._built.append((plan, outputs))
        return outputs

    def _snapshot(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that the model finds outside itself, as in a global, is copied too."""
        if id(tensor) not in self.known:
            self.known[id(tensor)] = tensor.detach().clone()
            self._originals.append(tensor)
        return self.known[id(tensor)]

    def run_current(self, serial: int, *tensors: torch.Tensor) -> Sequence[Any]:
        """For replay, where `serial` tells plans apart. A capture's pool holds the arena."""
        return self.current(tensors, Arena(tensors[0].device))  # type: ignore[no-any-return]


class _SpanRunner:
    """Stands for a span in the graph, and runs the instance that the current plan has for it."""

    def __init__(self, cache: packing.Cache, on_trust: int, span: Span) -> None:
        self.__name__, self._span, self._signature = "polykern_frozen", span, Signature(span)
        self._cache, self._on_trust, self._is_on_cpu = cache, on_trust, span.device.type == "cpu"
        self._data = [at for at in self._signature.tensors if not is_frozen(span.inputs[at])]
        self._kinds: dict[Hashable, Executables[FrozenInstance]] = {}

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        plan, arena = _CALL.get()
        sizes, numbers = self._signature.read(arguments)
        kind = get_num_threads() if self._is_on_cpu else 1, *numbers
        known = plan.instances.get(self)
        if known is None or known[0] != (kind, sizes):
            instance = self._of_kind(arguments, kind).find(sizes)
            known = plan.instances[self] = (kind, sizes), instance
        instance = known[1]
        if hooks.active:
            reports.announce_lines(instance.executable.lines)
        results = instance([arguments[at] for at in self._data], arena)
        return self._span.exiting(results, instance.constants)

    def _of_kind(
        self, arguments: Sequence[Any], kind: tuple[Any, ...]
    ) -> Executables[FrozenInstance]:
        if kind not in self._kinds:
            places = self._signature.tensors
            constants = [None if at in self._data else arguments[at] for at in places]
            make = functools.partial(FrozenExecutable, constants, self._cache, kind[0])
            habits = Habits(self._on_trust)
            self._kinds[kind] = Executables(self._span, self._signature, arguments, make, habits)
        return self._kinds[kind]

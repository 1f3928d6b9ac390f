"""All that a frozen model needs in order to run one size."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch.fx import GraphModule

from polykern.runtime import hooks
from polykern.torch.compiling import reports
from polykern.torch.compiling.examples import example_of, is_number, memory_of, traced_value
from polykern.torch.compiling.graphs import compile_graph
from polykern.torch.compiling.lowering import Span
from polykern.torch.compiling.programs import Program
from polykern.torch.compiling.sizes import described
from polykern.torch.freezing import folding
from polykern.torch.freezing.arenas import Arena
from polykern.torch.freezing.launching import FoldedCache, FrozenLauncher

_CALL: ContextVar[tuple[Plan, Arena]] = ContextVar("frozen call")


class Weights:
    """The constants that all of a frozen model's graphs and plans share."""

    def __init__(self) -> None:
        self.with_norms: dict[Hashable, Any] = {}
        self.packed = FoldedCache()


class FrozenGraph:
    def __init__(
        self, module: GraphModule, constants: dict[int, torch.Tensor], weights: Weights
    ) -> None:
        self.weights = weights
        self.module, self.sources = folding.folded(module, constants, weights.with_norms)
        self.constants = {id(it) for it in self.sources if isinstance(it, torch.Tensor)}
        self.forward = compile_graph(self.module, _SpanRunner).forward
        written = folding.written_memory(module.graph)
        inputs = module.graph.find_nodes(op="placeholder")
        self.overwrites_inputs = any(memory_of(node) & written for node in inputs)
        examples = [example_of(node) for node in module.graph.nodes]
        self.reads_values = any(is_number(it) and traced_value(it) is None for it in examples)
        """Whether it turns the contents of a tensor into a Python number."""


class Plan:
    """`inputs` are those of dynamo's graph, and `data` says which are the caller's tensors."""

    def __init__(self, graph: FrozenGraph, inputs: Sequence[Any], data: dict[int, int]) -> None:
        self.graph = graph
        self.programs: dict[_SpanRunner, Any] = {}
        self._arguments: list[Any] = []
        self._data = []
        for at, source in enumerate(graph.sources):
            if isinstance(source, torch.Tensor):
                self._arguments.append(source)
            elif source in data:
                self._arguments.append(None)
                self._data.append((at, data[source]))
            else:
                self._arguments.append(inputs[source])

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
        self._weights, self._originals = Weights(), list[torch.Tensor]()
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
            self._graphs[module] = FrozenGraph(module, constants, self._weights)
        plan = Plan(self._graphs[module], inputs, data)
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
    """Stands for a span in the graph, and runs the program that the current plan has for it."""

    def __init__(self, span: Span) -> None:
        self.__name__, self._span = "polykern_frozen", span

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        plan, arena = _CALL.get()
        if self not in plan.programs:
            plan.programs[self] = copy_context().run(self._launcher, arguments, plan.graph)
        launcher, constants = plan.programs[self]
        if hooks.active:
            reports.announce_lines(launcher.lines)
            for choice in launcher.choices:
                hooks.announce_call(choice)
        return self._span.exiting(launcher(arguments, arena), constants)

    def _launcher(self, arguments: Sequence[Any], graph: FrozenGraph) -> Any:
        tensors = [(at, it) for at, it in enumerate(arguments) if isinstance(it, torch.Tensor)]
        program = Program(self._span, list(map(described, arguments)))
        launcher = FrozenLauncher(
            *(program.lines, program.inputs, program.outputs, [], self._span.device, None),
            places=[at for at, _ in tensors],
            constants=[it if id(it) in graph.constants else None for _, it in tensors],
            cache=graph.weights.packed,
        )
        return launcher, program.constants

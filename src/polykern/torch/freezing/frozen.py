"""The frozen model: checking a call, and finding the plan for its sizes."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from polykern.core.views import View
from polykern.frontends.torch import FRONTEND, private
from polykern.torch.compiling.replay import obstacles, policy
from polykern.torch.compiling.tensors import laid_out
from polykern.torch.freezing.arenas import Arena
from polykern.torch.freezing.plans import Builder, FrozenGraph, Plan
from polykern.torch.freezing.snapshots import Snapshot
from polykern.torch.freezing.tracing import MOST_GRAPHS, Tracer

MOST_PLANS = policy.MOST_RECORDED


def freeze(model: nn.Module, /, *example_inputs: Any, **example_keywords: Any) -> FrozenModel:
    """A snapshot of a model in eval mode, for serving. The model may then change or be deleted.

    The result is called as the model was, with tensors of any batch and image size. It runs with
    the autocast setting that was active here, records no gradients, returns tensors that the
    caller owns, and may be called from several threads.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze: model must be a torch.nn.Module, got {type(model).__name__}")
    if training := [name for name, module in model.named_modules() if module.training]:
        which = f"its module {training[0]}" if training[0] else "the model"
        raise ValueError(f"freeze: {which} is in training mode; call model.eval() first")
    return FrozenModel(model, example_inputs, example_keywords)


class _Size(NamedTuple):
    serial: int
    plan: Plan
    layouts: list[View]
    leaves: list[Callable[[Sequence[Any], Sequence[Any]], Any]]
    """Each finds a leaf of the result, given the graph's outputs and the call's tensors."""
    structure: Any
    """None for a lone tensor."""
    has_numbers: bool
    """Dynamo may compute those among the results from the sizes, outside the graph."""

    def result(self, outputs: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Any:
        leaves = [leaf(outputs, tensors) for leaf in self.leaves]
        return (
            leaves[0] if self.structure is None else private.tree_unflatten(leaves, self.structure)
        )


class FrozenModel(Snapshot):
    """What `freeze` gives. It cannot be pickled: freeze the model again in each process."""

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = [*inputs, *keywords.values()]
        arrays = [it for it in (*model.parameters(), *given) if isinstance(it, torch.Tensor)]
        super().__init__(arrays[0] if arrays else torch.empty(0))
        self._count, self._keywords = len(inputs), list(keywords)
        self._names = [*(f"input {at}" for at in range(len(inputs))), *keywords]
        for name, value in zip(self._names, given, strict=True):
            if not isinstance(value, torch.Tensor) and not obstacles.is_constant(value):
                raise TypeError(
                    f"freeze: {name} must be a tensor, a number, a string or None, got "
                    f"{type(value).__name__}"
                )
        self._places = [at for at, it in enumerate(given) if isinstance(it, torch.Tensor)]
        if not self._places:
            raise TypeError("freeze: give an example of the model's input, as freeze(model, x)")
        self._fixed = {at: it for at, it in enumerate(given) if at not in self._places}
        examples = [given[at] for at in self._places]
        self._kinds = [(it.dtype, it.device, it.ndim) for it in examples]
        self._shapes = [it.shape for it in examples]
        self._orders = [FRONTEND.view("", it).order for it in examples]
        self._device = next((it.device for it in examples if not it.is_cpu), examples[0].device)
        if self._device.type not in ("cpu", "cuda"):
            raise ValueError(f"freeze: the example must be on a CPU or a GPU, not {self._device}")
        kind = self._device.type
        self._autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._lock = policy.lock_of(self._device) if kind == "cuda" else threading.RLock()

        self._sizes: OrderedDict[tuple[torch.Size, ...], _Size] = OrderedDict()
        self._traced: dict[FrozenGraph, _Size] = {}
        """For each graph, a size that dynamo found it to serve."""
        self._serials, self._spare_arenas = itertools.count(), list[Arena]()
        self._builder = Builder()
        self._replayed: Any = None
        self._latest: tuple[Callable[..., bool], _Size] | None = None
        with torch.inference_mode(False):
            self._tracer = Tracer(model, self._builder.compiler)
        self._builder.known = dict(self._tracer.tensors)
        for _ in range(1 + (policy.WARM_UPS + 1) * (kind == "cuda")):
            self(*inputs, **keywords)

    @private.never_compiled  # it may be a part of a model that is compiled
    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if self._latest is not None and not keywords and len(inputs) == self._count:
            with self._lock:  # the GPU idles until the launch, so a repeated size has a short way
                if self._latest is not None and self._latest[0](*inputs):
                    size = self._latest[1]
                    if outputs := self._replayed.again((size.serial, *inputs)):
                        return size.result(outputs, inputs)
        tensors = self._checked(inputs, keywords)
        shapes = tuple([tensor.shape for tensor in tensors])
        if self._device.type == "cpu":
            with self._modes():
                return self._serve(shapes, tensors)
        with self._lock:  # a plan must outlive the launches that use its constants
            self._latest, is_known = None, shapes in self._sizes
            with self._modes():
                result = self._serve(shapes, tensors)
            size = self._sizes[shapes]
            is_plain = not (self._fixed or self._keywords or size.plan.graph.overwrites_inputs)
            if is_plain and is_known:
                fixed = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
                self._latest = private.TensorGuards(*inputs, **fixed).check, size
            return result

    def _serve(self, shapes: tuple[torch.Size, ...], tensors: list[torch.Tensor]) -> Any:
        with self._lock:
            size = self._sizes.get(shapes)
            is_new = size is None
            if size is None:
                layouts = [
                    View.dense("", tensor.dtype, tensor.shape, order)
                    for tensor, order in zip(tensors, self._orders, strict=True)
                ]
                if (size := self._resized(layouts)) is None:
                    return self._add_size(shapes, tensors, layouts)
                self._keep(shapes, size)
            self._sizes.move_to_end(shapes)
        tensors = list(map(laid_out, tensors, size.layouts))
        if size.plan.graph.overwrites_inputs:
            tensors = [tensor.clone() for tensor in tensors]
        if self._replayed is not None:
            self._builder.current = size.plan
            # Most new sizes never come again, and counting their calls would cost as much as one.
            run = self._builder.run_current if is_new else self._replayed
            outputs = run(size.serial, *tensors)
        else:
            try:
                arena = self._spare_arenas.pop()
            except IndexError:
                arena = Arena(self._device)
            outputs = size.plan(tensors, arena)
            self._spare_arenas.append(arena)
        return size.result(outputs, tensors)

    def _checked(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> list[torch.Tensor]:
        if len(inputs) != self._count or keywords.keys() != set(self._keywords):
            raise TypeError(
                f"the model was frozen with {', '.join(self._names)}, but was given "
                f"{len(inputs)} inputs{''.join(f', {name}' for name in keywords)}"
            )
        given = [*inputs, *[keywords[name] for name in self._keywords]]
        for at, fixed in self._fixed.items():
            if type(given[at]) is not type(fixed) or given[at] != fixed:
                raise ValueError(
                    f"{self._names[at]} was {fixed!r} when the model was frozen, got {given[at]!r}"
                )
        for at, (dtype, device, rank) in zip(self._places, self._kinds, strict=True):
            tensor, name = given[at], self._names[at]
            if type(tensor) not in _TENSORS or tensor.layout is not torch.strided:
                raise TypeError(f"{name} must be a dense tensor, got {type(tensor).__name__}")
            if tensor.dtype is not dtype:
                raise TypeError(f"{name} must be {dtype}, as the example was, got {tensor.dtype}")
            if tensor.device != device:
                raise ValueError(
                    f"{name} must be on {device}, as the example was, got {tensor.device}"
                )
            if tensor.ndim != rank:
                raise ValueError(
                    f"{name} must have {rank} axes, as the example had, got {tuple(tensor.shape)}"
                )
        return [given[at] for at in self._places]

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        kind, dtype = self._device.type, self._autocast
        with torch.set_grad_enabled(False):
            if dtype is None and not torch.is_autocast_enabled(kind):
                yield
            else:
                with torch.autocast(kind, dtype, dtype is not None, cache_enabled=False):
                    yield

    def _resized(self, layouts: list[View]) -> _Size | None:
        """A new size, if a graph that has been traced serves it."""
        for graph, known in self._traced.items():
            if layouts == known.layouts:
                return known
            if (
                not known.has_numbers
                and (numbers := graph.symbols.numbers(layouts, known.layouts)) is not None
            ):
                plan = Plan(graph, numbers)
                return known._replace(serial=next(self._serials), plan=plan, layouts=layouts)
        return None

    def _keep(self, shapes: tuple[torch.Size, ...], size: _Size) -> None:
        self._sizes[shapes] = size
        if len(self._sizes) > MOST_PLANS:
            self._sizes.popitem(last=False)

    def _add_size(
        self, shapes: tuple[torch.Size, ...], given: list[torch.Tensor], layouts: list[View]
    ) -> Any:
        """Its first call is made through dynamo, which also builds the result from the outputs."""
        with torch.inference_mode(False), torch.no_grad():
            tensors = [
                torch.empty_strided(
                    it.shape, layout.strides, dtype=it.dtype, device=it.device
                ).copy_(it)
                for it, layout in zip(given, layouts, strict=True)
            ]
            merged = self._fixed | dict(zip(self._places, tensors, strict=True))
            ordered = [merged[at] for at in range(len(merged))]
            keywords = dict(zip(self._keywords, ordered[self._count :], strict=True))
            with self._builder.building(tensors) as built:
                result = self._tracer.run(
                    tuple(ordered[: self._count]), keywords, tensors, self._shapes
                )
        if not built:
            raise ValueError(
                "freeze: dynamo traced no graph; either the model computes nothing from its input, "
                "or torch.compile is switched off"
            )
        ((plan, outputs),) = built
        found, structure = private.tree_flatten(result)
        if plan.graph.reads_values and any(isinstance(each, int | float) for each in found):
            raise ValueError("freeze: the model returns a Python number that may depend on data")
        leaves = [_leaf(each, outputs, tensors) for each in found]
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # other streams may use the new constants
            if self._replayed is None:
                self._replayed = policy.replayed(self._builder.run_current, plan.graph.module)
        structure = None if isinstance(result, torch.Tensor) else structure
        has_numbers = not all(each is None or torch.is_tensor(each) for each in found)
        size = _Size(next(self._serials), plan, layouts, leaves, structure, has_numbers)
        self._keep(shapes, size)
        self._traced[plan.graph] = size
        if len(self._traced) > MOST_GRAPHS:
            del self._traced[next(iter(self._traced))]
        return size.result(outputs, tensors)

    def __repr__(self) -> str:
        return f"<frozen model on {self._device}, with {len(self._sizes)} sizes planned>"


_TENSORS = torch.Tensor, nn.Parameter


def _leaf(value: Any, outputs: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Any:
    if obstacles.is_constant(value):
        return lambda outputs, tensors: value
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"freeze: the model returns a {type(value).__name__}; it may return tensors and "
            "numbers, in tuples, lists and dicts"
        )
    for at, output in enumerate(outputs):
        if output is value:
            return lambda outputs, tensors: outputs[at]
    for at, tensor in enumerate(tensors):
        if tensor is value:
            return lambda outputs, tensors: tensors[at].detach().clone()
    constant = value.detach().clone()
    return lambda outputs, tensors: constant.clone()

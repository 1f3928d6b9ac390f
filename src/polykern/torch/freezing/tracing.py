"""Dynamo's graph of a model for some sizes.

The example's sizes are traced as constants, which is quickest. Once an axis has changed it is
traced as a symbol, and one graph then serves nearly all sizes.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule

from polykern.frontends.torch import private
from polykern.runtime.compiling import without_collections
from polykern.torch.compiling.examples import operation_of, tensors_of
from polykern.torch.compiling.matching import is_call, is_view
from polykern.torch.freezing.copying import private_copy

Compiler = Callable[[GraphModule], Callable[..., Sequence[Any]]]

MOST_GRAPHS = 24
_MANY_PADS, _CONSTANT_SIZES_WITH_PADS = 3, 16
"""Where layers pad by their input's size, as TensorFlow's do, dynamo's formulas grow exponentially.
Tracing the sides as symbols then takes as long as dozens of traces without."""
_MOVES = ("reshape", "reshape_as", "flatten", "contiguous")
"""Whether these copy depends on the sizes."""
_TRACING = threading.RLock()
"""The settings that a trace changes belong to the whole process."""


def _call(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return model(*arguments, **keywords)


class Tracer:
    """Holds a private copy of the model. Each graph goes to `compiler`, whose result is run."""

    def __init__(self, model: nn.Module, compiler: Compiler) -> None:
        self._model, self.tensors = private_copy(model)
        self._compiler = compiler
        self._operations: list[Any] | None = None
        self._varying: set[tuple[int, int]] = set()
        self._seen: set[tuple[torch.Size, ...]] = set()
        self._graphs, self._has_onednn = MOST_GRAPHS, torch.backends.mkldnn.enabled

    def run(
        self,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        tensors: Sequence[torch.Tensor],
        example_shapes: Sequence[torch.Size],
    ) -> Any:
        """The model's result. `tensors` are those among the arguments, and gain dynamo's marks."""
        varying = self._varying | {
            (place, axis)
            for place, (tensor, shape) in enumerate(zip(tensors, example_shapes, strict=True))
            for axis in range(tensor.ndim)
            if tensor.shape[axis] != shape[axis]
        }
        # Where one side of an image changes, the others will.
        sided = {place for place, axis in varying if axis >= 2}
        varying |= {(place, axis) for place in sided for axis in range(2, tensors[place].ndim)}
        has_pads = sum(_name(each) == "pad" for each in self._operations or ()) >= _MANY_PADS
        seen = self._seen | {tuple(tensor.shape[1:] for tensor in tensors)}
        keeps_sides = has_pads and len(seen) <= _CONSTANT_SIZES_WITH_PADS
        for place, axis in varying:
            if axis == 0 or not keeps_sides:
                private.maybe_mark_dynamic(tensors[place], axis)
        if self._graphs >= MOST_GRAPHS:
            self._start_afresh()
        limits = {"recompile_limit": 2 * MOST_GRAPHS, "accumulated_recompile_limit": 1 << 30}
        try:
            with _TRACING, private.dynamo_config.patch(limits), self._without_onednn(bool(varying)):
                twin = self._twin()
                result = without_collections(lambda: self._compiled(twin, arguments, keywords))
        except private.DynamoError as error:
            raise self._explained(error, arguments, keywords, tensors) from error
        self._varying = varying
        if len(self._seen) <= _CONSTANT_SIZES_WITH_PADS:
            self._seen = seen
        return result

    @contextlib.contextmanager
    def _without_onednn(self, has_symbols: bool) -> Iterator[None]:
        """Dynamo would trace again whenever a layer's input crosses oneDNN's least size."""
        self._has_onednn = torch.backends.mkldnn.enabled
        _set_onednn(self._has_onednn and not has_symbols)
        try:
            yield
        finally:
            _set_onednn(self._has_onednn)

    def _twin(self) -> nn.Module:
        """A model may store things in its modules as it runs, which must not reach the next."""
        return copy.deepcopy(self._model, dict(self.tensors))

    def _start_afresh(self) -> None:
        """Dynamo keeps graphs with a code object, so this one has its own."""
        function = types.FunctionType(_call.__code__.replace(), dict(globals()))
        self._graphs = 0
        method: Any = weakref.WeakMethod(self._backend)  # dynamo never lets go of a back end

        def backend(module: GraphModule, examples: Sequence[Any]) -> Any:
            return method()(module)

        self._compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=False)

    def _backend(self, module: GraphModule) -> Callable[..., Any]:
        self._graphs += 1
        calls = [node for node in module.graph.nodes if is_call(node) and tensors_of(node)]
        operations = [
            node.target for node in calls if not is_view(node) and operation_of(node) not in _MOVES
        ]
        if self._operations is None:
            self._operations = operations
        if operations != self._operations:
            pairs = itertools.zip_longest(self._operations, operations)
            was, now = next(map(_name, pair) for pair in pairs if pair[0] != pair[1])
            return _refusal(
                f"the model branches on the size of its input: where the example ran {was}, this "
                f"size would run {now}; freeze it again with an example of this size"
            )
        compiled, owner = self._compiler(module), weakref.proxy(self)

        def run(*inputs: Any) -> Any:
            _set_onednn(owner._has_onednn)
            return compiled(*inputs)

        return run

    def _explained(
        self,
        error: Exception,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        tensors: Sequence[torch.Tensor],
    ) -> ValueError:
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
        try:
            _call(copy.deepcopy(self._model), arguments, keywords)
        except Exception as own:  # the model's code may raise anything
            return ValueError(f"freeze: the model itself fails on an input of {shapes}: {own}")
        cause = str(error).strip().splitlines()[0]
        return ValueError(
            f"freeze: the model cannot be traced as one graph ({cause}); freeze the part of it "
            'that can, or use torch.compile(model, backend="polykern"), which allows graph breaks'
        )


def _set_onednn(is_enabled: Any) -> None:
    if torch.backends.mkldnn.enabled != is_enabled:
        torch.backends.mkldnn.enabled = is_enabled


def _name(target: Any) -> str:
    return "nothing more" if target is None else str(getattr(target, "__name__", target))


def _refusal(reason: str) -> Callable[..., Any]:
    def refuse(*_: Any) -> Any:
        raise ValueError(f"freeze: {reason}")

    return refuse

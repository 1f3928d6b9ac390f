"""Which sizes a graph serves, as dynamo's guards would say, but without a call through dynamo."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from polykern.core.views import View
from polykern.torch.compiling.examples import example_of


class Symbols:
    """`data` has the caller's place for each of the graph's inputs that is a caller's tensor."""

    def __init__(
        self, module: GraphModule, data: Mapping[int, int], constants: Collection[int]
    ) -> None:
        examples = [example_of(node) for node in module.graph.find_nodes(op="placeholder")]
        self._places = list(data.values())
        tensors = [examples[at] for at in data]
        self._sizes = [size for it in tensors for size in (*it.shape, *it.stride())]
        self._numbers = {
            at: it for at, it in enumerate(examples) if at not in data and at not in constants
        }
        self.are_batches = all(str(size).isdigit() for it in tensors for size in it.shape[1:])
        """Whether only first axes may change."""

    def numbers(self, layouts: Sequence[View], traced: Sequence[View]) -> dict[int, int] | None:
        """The graph's other inputs by place, or None if it may not serve these layouts.

        It is known to serve those that were `traced`.
        """
        pairs = enumerate(zip(layouts, traced, strict=True))
        if any(new != old for place, (new, old) in pairs if place not in self._places):
            return None  # the model may have asked for the sizes of a tensor that it does not read
        own = (layouts[place] for place in self._places)
        sizes = [size for layout in own for size in (*layout.shape, *layout.strides)]
        pairs_of_sizes = zip(self._sizes, sizes, strict=True)
        if any(type(old) is int and old != new for old, new in pairs_of_sizes):
            return None
        return self._guarded(sizes) if self._guarded else None

    @functools.cached_property
    def _guarded(self) -> Callable[[list[int]], dict[int, int] | None] | None:
        names = [str(size) for size in self._sizes]
        symbols = {at: it for at, it in enumerate(self._sizes) if isinstance(it, torch.SymInt)}
        if not symbols or not all(str(it) in names for it in self._numbers.values()):
            return None
        sources = {at: names.index(str(it)) for at, it in self._numbers.items()}
        environment: Any = next(iter(symbols.values())).node.shape_env
        try:
            text = environment.produce_guards_expression([*symbols.values()], ignore_static=False)
        except (AssertionError, KeyError):  # a guard has a symbol that is none of these sizes
            return None
        code = compile(text or "True", "<guards>", "eval")

        def numbers(sizes: list[int]) -> dict[int, int] | None:
            try:
                holds = environment.evaluate_guards_expression(code, [sizes[at] for at in symbols])
            except ArithmeticError:
                return None
            return {at: sizes[source] for at, source in sources.items()} if holds else None

        return numbers

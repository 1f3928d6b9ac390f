"""Hints to the compiler, which change no result."""

from __future__ import annotations

from typing import Any

from polykern.lang.control import Variable, var
from polykern.lang.tracer import current
from polykern.lang.values import Value


class Lookahead:
    """What a loop has loaded for its next turn, so that the loads travel while it computes.

    The values may be in nested lists and dictionaries, of the same structure at every turn.
    """

    def __init__(self, first: Any) -> None:
        self._held = _mapped(var, first)

    def get(self) -> Any:
        return _mapped(Variable.get, self._held)

    def swap(self, following: Any) -> Any:
        """Give this turn's values, and keep the next turn's."""
        present = self.get()
        _mapped(Variable.set, self._held, following)
        return present


def _mapped(function: Any, tree: Any, *others: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(function, tree[key], *(x[key] for x in others)) for key in tree}
    if isinstance(tree, list):
        return [_mapped(function, *items) for items in zip(tree, *others, strict=True)]
    return function(tree, *others)


def settle(value: Value) -> Value:
    """Have a CPU compute this vector here, before anything written later.

    LLVM otherwise hoists the loads of a long unrolled tile, and spills what it loaded.
    """
    if current().target.model == "simd":
        current().emit("settle", value.node)
    return value


def keep_resident(blocks: int) -> None:
    """Have a GPU ration registers so that this many blocks fit a processor, even if it spills."""
    current().function.resident = blocks


def fetch_whole_lines() -> None:
    """Have a GPU bring all 128 bytes into its cache, where other blocks will want the rest.

    It applies to copies in the background, and to masked loads of arrays that are only read.
    """
    current().function.whole_lines = True


def keep_loads_ahead() -> None:
    """Have a GPU start every load that precedes a barrier before it, so that they travel together.

    The assembler otherwise saves registers by moving each down to its use.
    """
    current().function.ordered_loads = True

"""Where a call site keeps what it has worked out. A cache belongs to its site, and dies with it."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from polykern.lang.watching import SIMPLE, is_constant, is_own_module

TABLE_BYTES_PER_ENTRY = 1 << 14
"""So much of a plan's tables counts as one more entry."""

_OLDEST_GENERATION = 2


class Budget:
    """Caches that are emptied together when full, which keeps bookkeeping off the warm path."""

    def __init__(self, entries: int) -> None:
        self.entries, self._spent = entries, 0
        self._caches: dict[int, weakref.ref[CallCache]] = {}

    def charge(self, cache: CallCache, entries: int) -> None:
        if self._spent >= self.entries:
            self.empty()
        self._spent += entries
        self._caches[id(cache)] = weakref.ref(cache)

    def empty(self) -> None:
        caches, self._caches, self._spent = self._caches, {}, 0
        for reference in list(caches.values()):
            if (cache := reference()) is not None:
                cache.clear()


CALLS = Budget(8192)
"""For what serves one size."""
PLANS = Budget(4096)
"""For what serves many sizes, and so should outlast any run of new ones."""
_BORROWING = Budget(1 << 62)


class CallCache(dict[Hashable, Any]):
    """Read it as a dict, and write to it with `keep`."""

    def __init__(self, budget: Budget = CALLS) -> None:
        self._budget = budget

    def keep(self, key: Hashable, value: Any, options: Iterable[Any] = (), cost: int = 1) -> None:
        """`options` are the values of those that the key or the value refers to."""
        self._budget.charge(self, cost)
        if any(map(_is_borrowed, options)):
            _BORROWING.charge(self, 0)
        self[key] = value


def forget_calls() -> None:
    CALLS.empty()
    PLANS.empty()


def _is_borrowed(option: Any) -> bool:
    """Whether it is an object of the user's, which may be or may refer to a whole model."""
    kind = type(option)
    if kind in SIMPLE:
        return False
    if isinstance(option, tuple | frozenset):
        return any(map(_is_borrowed, option))
    return not is_own_module(kind.__module__) and not is_constant(option)


def _let_go(phase: str, details: dict[str, int]) -> None:
    """A key must hold its options, so those entries last only until the next full collection."""
    if phase == "start" and details["generation"] == _OLDEST_GENERATION:
        _BORROWING.empty()


gc.callbacks.append(_let_go)

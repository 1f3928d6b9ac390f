"""Keeping prepared calls true to the Python values that users' own code read in making them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, Any

from polykern.lang.watching import SIMPLE, Watch, is_constant, watch
from polykern.runtime import calls

if TYPE_CHECKING:
    from polykern.runtime.operators import Operator

observers: list[Callable[[Callable[[], bool]], None]] = []
"""A compiler that will repeat a call without its Python is given tests of whether it still may."""


def announce(test: Callable[[], bool]) -> None:
    for observer in observers:
        observer(test)


class Watcher:
    """Stands between an operator and its front end, if users' code may take part in its plans."""

    has_run = False
    """Set when the operator's declaration runs."""

    def refresh(self, op: Operator, options: dict[str, Any]) -> dict[str, Any]:
        """The options that a call is to be made and remembered with."""
        raise NotImplementedError

    def call(self, front: Any, op: Operator, arguments: Any, options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def forget(self) -> None:
        """The operator has a new planner."""


class ActivationWatcher(Watcher):
    """Gives the operator, and so its gradient, a snapshot in place of an elementwise function."""

    def refresh(self, op: Operator, options: dict[str, Any]) -> dict[str, Any]:
        snapshot = getattr(options.get("activation"), "snapshot", None)
        return options if snapshot is None else {**options, "activation": snapshot()}

    def call(self, front: Any, op: Operator, arguments: Any, options: dict[str, Any]) -> Any:
        """A call's options are its own, so they need no copy."""
        if (snapshot := getattr(options.get("activation"), "snapshot", None)) is not None:
            options["activation"] = snapshot()
        return front.call(op, arguments, options)


class CodeWatcher(Watcher):
    """Plans a user's operator again when what its declaration, planners or kernels read changes."""

    def __init__(self) -> None:
        self._of_code: Watch | None = None
        self._of_options: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()

    def refresh(self, op: Operator, options: dict[str, Any]) -> dict[str, Any]:
        if self._has_changed(op, options.values()):
            calls.forget_calls()
        return options

    def call(self, front: Any, op: Operator, arguments: Any, options: dict[str, Any]) -> Any:
        seen = self._of_code
        is_simple = not options or SIMPLE.issuperset(map(type, options.values()))
        if seen is None or not is_simple or not seen.holds(op):
            self.refresh(op, options)
        results = front.call(op, arguments, options)
        if self.has_run:  # what the code changed itself, such as a count, is no news
            self.has_run = False
            self._has_changed(op, options.values())
        return results

    def forget(self) -> None:
        self._of_code = None

    def _has_changed(self, op: Operator, values: Iterable[Any]) -> bool:
        """Since this was last asked."""
        seen, has_changed = self._of_code, False
        if seen is None or not seen.holds(op):
            self._of_code, has_changed = watch(op, {}, pins_code=True), seen is not None
        for value in values:
            if type(value) not in SIMPLE:
                has_changed |= self._has_option_changed(op, value)
        return has_changed

    def _has_option_changed(self, op: Operator, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any([self._has_option_changed(op, x) for x in value if type(x) not in SIMPLE])
        can_be_key = type(value).__weakrefoffset__ and isinstance(value, Hashable)
        if not can_be_key or is_constant(value):
            return False
        seen = self._of_options.get(value)
        if seen is not None and seen.holds(op, value):
            return False
        self._of_options[value] = watch(op, {"an option": value})
        return seen is not None

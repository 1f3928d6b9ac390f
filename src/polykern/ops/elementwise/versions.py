"""Keeping a function's formulas true to the Python values that it reads.

A watch is a quick and cautious test that those values stand. When none holds, the function is
traced again, and its formulas decide whether that is an earlier version or a new one. A function
that no watch can cover is traced at every call.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from polykern.lang.formulas.recording import Recording, record_function
from polykern.lang.watching import Watch, watch
from polykern.ops.elementwise.declaration import Declaration, Kinds
from polykern.ops.elementwise.patterns import Pattern
from polykern.runtime import freshness

_MOST_KEPT = 64
_UNWATCHED: Any = ((lambda *roots: False, None, None),)


class Versions:
    """Those of one function and one pattern, the newest first. They hold no object of a user's."""

    def __init__(self, name: str, pattern: Pattern, logical: bool) -> None:
        self.name, self.pattern, self.logical = name, pattern, logical
        self.declarations: tuple[Declaration, ...] = ()
        self.watched: tuple[tuple[Callable[..., bool], Declaration, Watch], ...] = _UNWATCHED
        """Each watch's test, the version, and the watch. There is always a first to try."""
        self.incomplete: Watch | None = None
        """While this holds, there is no use in making another."""
        self.needs_constants = False
        """Whether the function failed on a tuple of run-time values."""


class Caller:
    """A function with the settings of a call."""

    def __init__(
        self, function: Any, pattern: Pattern, objects: dict[str, Any], versions: Versions
    ) -> None:
        """`objects` are the settings that are not constants."""
        self.function, self.pattern, self.versions = function, pattern, versions
        self._objects, self._roots = objects, (function._body, *objects.values())
        self._lent: Declaration | None = None

    def present(self) -> Declaration:
        """The version that Python would compute now."""
        for holds, found, _ in self.versions.watched:  # noqa: B007
            if holds(*self._roots):
                break
        else:
            found = self._trace_again()
        if found is not self._lent:
            found.lend(self)
            self._lent = found
        if freshness.observers:
            freshness.announce(self.function.tester(self.pattern, found))
        return found

    def record_for(self, declaration: Declaration, kinds: Kinds) -> Recording:
        """Add other dtypes to a version, which must still be the present one."""
        versions = self.versions
        if self.present() is not declaration and declaration.recordings:
            raise ValueError(
                f"{versions.name}: a Python value that it reads has changed since it was traced; "
                "call it again"
            )
        before = self._watch(declaration)
        recording = declaration.recordings.setdefault(kinds, self._record(kinds))
        # The version's other watches were tried only on the earlier dtypes.
        others = [each for each in versions.watched if each[1] is not declaration]
        versions.watched = tuple(others) or _UNWATCHED
        self._keep(before, declaration)
        return recording

    def _watch(self, declaration: Declaration | None = None) -> Watch:
        own = [seen for _, each, seen in self.versions.watched if each is declaration]
        for seen in filter(None, (*own, self.versions.incomplete)):
            if seen.holds(*self._roots):
                return seen
        return watch(self._roots[0], self._objects)

    def _keep(self, before: Watch, declaration: Declaration) -> None:
        """A watch is made before the tracing, in case another thread changes a value meanwhile."""
        if before.writes and before.is_complete and not before.holds(*self._roots):
            before = watch(self._roots[0], self._objects)
        if before.is_complete:
            entry = before.holds, declaration, before
            self.versions.watched = entry, *self.versions.watched[: _MOST_KEPT - 1]
        else:
            self.versions.incomplete = before

    def _trace_again(self) -> Declaration:
        versions, before, record = self.versions, self._watch(), functools.cache(self._attempt)
        for found in versions.declarations:
            if all(record(kinds) == old for kinds, old in [*found.recordings.items()]):
                break
        else:
            found = self._new_version()
            versions.declarations = found, *versions.declarations[: _MOST_KEPT - 1]
        self._keep(before, found)
        return found

    def _new_version(self) -> Declaration:
        versions, parameters = self.versions, inspect.signature(self._roots[0]).parameters
        names = [p.name for p in parameters.values() if p.kind.name.startswith("POSITIONAL")]
        listed = versions.logical and self.pattern == Pattern(len(parameters))
        return Declaration(versions.name, names, versions.pattern, versions.logical, listed)

    def _attempt(self, kinds: Kinds) -> Recording | None:
        try:
            return self._trace(kinds)
        except Exception:  # the call will raise it, if these are its dtypes
            return None

    def _record(self, kinds: Kinds) -> Recording:
        try:
            return self._trace(kinds)
        except Exception:
            self.versions.needs_constants = self.pattern.opens_tuples
            raise

    def _trace(self, kinds: Kinds) -> Recording:
        pattern, body = self.pattern, self._roots[0]

        def call(elements: list[Any]) -> Any:
            if self.versions.logical:
                elements = [x.to(bool) for x in elements]
                for at, imaginary in zip(kinds[1], elements[pattern.inputs :], strict=True):
                    elements[at] |= imaginary
            positional, others = elements[: pattern.positional], elements[pattern.positional :]
            return body(*positional, **pattern.named(others))

        return record_function(call, kinds[0], body)

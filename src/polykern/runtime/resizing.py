"""First calls in microseconds, for operators whose shapes depend on data and so seldom recur.

Once some sizes have been seen to vary, a call is planned again with those on a tape. Later first
calls replay the tape, and get the very plan that the planner would give.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from polykern.core.views import ALIGNMENT, View
from polykern.runtime import backend, frontend
from polykern.runtime.frontend import PREPARED, Frontend, Prepared
from polykern.runtime.operators import Operator
from polykern.runtime.tapes import Replay, Tape

_PLANS_BEFORE_TAPING = 2
"""A tape costs as much as several plans."""
_MOST_TAPES = 64
_MOST_KEPT = 1024
_UNREAD = backend.Memory((), 0, 0, 0)

_kept: collections.deque[Hashable] = collections.deque()
"""The keys of replayed calls. The oldest make way, so that they never crowd out costlier ones."""


class _Recording(NamedTuple):
    replay: Replay
    model: Prepared
    engine: backend.Backend


@dataclass(slots=True)
class _Family:
    """Calls that differ only in their sizes."""

    first_sizes: list[int]
    varying: list[bool]
    planned: int = 1
    recordings: tuple[_Recording, ...] = ()
    """The one that was used last comes first."""


class Resizer:
    """Stands in for `Frontend.prepare`, for an operator with only new outputs and no tables.

    Of a replayed call's attributes, only the `details` follow its sizes.
    """

    def __init__(self, op: Operator, *details: str) -> None:
        self._op, self._details = op, details

    def __call__(
        self, front: Frontend, key: Hashable, arguments: Sequence[Any], options: dict[str, Any]
    ) -> Prepared:
        name = self._family_name(front, arguments, options)
        family: _Family | None = PREPARED.get(name)
        if family is None:
            prepared = front.prepare(key, self._op, arguments, options)
            if prepared.choice.target.device in backend.DEVICES:  # a plug-in may read `Memory`
                sizes = _sizes(front, arguments, options)
                frontend.remember(name, _Family(sizes, [False] * len(sizes)))
            return prepared

        sizes, recordings = _sizes(front, arguments, options), family.recordings
        for at, recording in enumerate(recordings):
            if (found := recording.replay(sizes)) is not None:
                if at:
                    family.recordings = recording, *recordings[:at], *recordings[at + 1 :]
                return _replayed(front, self._op, arguments, key, recording, *found)

        prepared = front.prepare(key, self._op, arguments, options)
        changes = zip(family.varying, family.first_sizes, sizes, strict=True)
        family.varying = [varies or first != size for varies, first, size in changes]
        family.planned += 1
        if family.planned > _PLANS_BEFORE_TAPING and len(recordings) < _MOST_TAPES:
            tape = Tape(sizes, family.varying)
            family.recordings = self._record(front, tape, arguments, options, prepared), *recordings
        return prepared

    def _family_name(
        self, front: Frontend, arguments: Sequence[Any], options: dict[str, Any]
    ) -> Hashable:
        parts: list[Any] = [self, front]
        for each in arguments:
            if front.owns(each):
                parts += each.dtype, len(each.shape), front.device(each)
                parts.append(front.address(each) % ALIGNMENT)
            else:
                parts.append(type(each))
        for name, value in options.items():
            kind = type(value)
            parts += name, kind, None if kind is int else len(value) if kind is tuple else value
        return tuple(parts)

    def _record(
        self,
        front: Frontend,
        tape: Tape,
        arguments: Sequence[Any],
        options: dict[str, Any],
        model: Prepared,
    ) -> _Recording:
        op, sizes = self._op, iter(tape.inputs)
        described = [
            replace(view, shape=_next(sizes, view.shape), strides=_next(sizes, view.strides))
            if isinstance(view, View)
            else view
            for view in front.describe(op, arguments)
        ]
        call = op.declare(*described, **{name: _next(sizes, old) for name, old in options.items()})
        engine = backend.get(*front.device(next(filter(front.owns, arguments))))
        fresh = [view for view in frontend.outputs_of(call) if view is not None]
        for view in fresh:
            frontend.require_room(op, view, engine)
        plan = op.choose(call, engine.target).plan
        steps = frontend.steps_of(op, described, fresh, plan, engine.target)
        recipes = [front.recipe(view) for view in (*fresh, *plan.scratch)]
        details = [(name, getattr(call, name)) for name in self._details]
        return _Recording(tape.replay(([*map(tuple, steps)], recipes, details)), model, engine)


def _sizes(front: Frontend, arguments: Sequence[Any], options: dict[str, Any]) -> list[int]:
    """The arrays' shapes and strides, and then the options that are integers or tuples of them."""
    sizes: list[int] = []
    for argument in arguments:
        if front.owns(argument):
            sizes += argument.shape
            sizes += front.strides(argument)
    for value in options.values():
        if type(value) is int:
            sizes.append(value)
        elif type(value) is tuple:
            sizes += value
    return sizes


def _next(sizes: Iterator[Any], old: Any) -> Any:
    """What replaces a value, in the order of `_sizes`."""
    if type(old) is tuple:
        return tuple([next(sizes) for _ in old])
    return next(sizes) if type(old) is int else old


def _replayed(
    front: Frontend,
    op: Operator,
    arguments: Any,
    key: Hashable,
    recording: _Recording,
    steps: Any,
    recipes: Any,
    details: Any,
) -> Prepared:
    _, model, engine = recording
    call = type(model.call)(model.call.outputs)
    vars(call).update(vars(model.call), **dict(details))
    run = engine.bind([*map(backend.Step._make, steps)], _UNREAD)
    shared = model.results, model.written, model.saved
    prepared = Prepared(call, model.choice, run, model.device, model.gpu, recipes, [], [], *shared)
    prepared.may_recur = False
    prepared.described = front.describe(op, arguments)
    front.finish(prepared)
    frontend.remember(key, prepared)
    _kept.append(key)
    if len(_kept) > _MOST_KEPT:
        PREPARED.pop(_kept.popleft(), None)
    return prepared

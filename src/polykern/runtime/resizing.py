"""Calls of a size that was never seen, in microseconds, for any operator.

Once some sizes of a kind of call have been seen to vary, its declaration and planner run once more
with those on a tape. A later size that meets the tape's conditions replays its arithmetic, and gets
the very plan that the planner would give. Any other size is planned, and may be taped in turn.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polykern.core.targets import MAX_BLOCKS
from polykern.core.views import View
from polykern.runtime import backend
from polykern.runtime.keys import with_sizes
from polykern.runtime.preparing import Declared, Described, Planned, Prepared, plan_call
from polykern.runtime.tapes import Replay, Tape

Sizes = tuple[Any, ...]
Outcome = tuple[Any, list[Any]]
"""All that changes with the sizes: each launch's tasks and numbers, and what to allocate."""

_PLANS_BEFORE_TAPING = 2
_TAPES_ON_TRUST, _PLANS_FOR_A_TAPE = 48, 16
"""A tape costs as much as several plans, so a kind whose tapes serve nothing makes few more."""
CALLS_TO_RECUR = 16
"""Remembering a size costs about what so many calls save by it."""
_MOST_ALIKE = 48
_MOST_SEEN = 4096
_UNREAD = backend.Memory((), 0, 0, 0)


class Template(NamedTuple):
    """A call that was planned, as a pattern for those that differ only in their sizes."""

    op: Any
    described: Described
    options: dict[str, Any]
    engine: backend.Backend
    recipe: Callable[[View], Any]
    has_byte_strides: bool

    def filled(self, sizes: Sequence[Any]) -> tuple[Described, dict[str, Any]]:
        """The arguments and the options."""
        given = iter(sizes)
        options = {name: with_sizes(value, given) for name, value in self.options.items()}
        layouts = {
            at: [next(given) for _ in range(2 * view.ndim)]
            for at, view in enumerate(self.described)
            if isinstance(view, View)
        }
        described: list[Any] = [*self.described]
        for at, layout in layouts.items():
            view = described[at]
            unit = view.dtype.itemsize if self.has_byte_strides else 1
            shape, strides = layout[: view.ndim], [each // unit for each in layout[view.ndim :]]
            described[at] = replace(view, shape=tuple(shape), strides=tuple(strides))
        return described, options

    def declare(self, sizes: Sizes) -> Declared:
        described, options = self.filled(sizes)
        return Declared(described, self.op.declare(*described, **options))

    def outcome(self, planned: Planned) -> Outcome:
        for step in planned.steps:  # so that a launch that is too large is planned, and refused
            bool(step.tasks <= MAX_BLOCKS)
        launches = tuple([(step.tasks, *step.numbers) for step in planned.steps])
        return launches, [*map(self.recipe, planned.allocated)]


class Recording:
    """A plan's kernels, and the arithmetic that fits them to other sizes."""

    def __init__(
        self, replay: Replay, template: Template, steps: list[backend.Step], model: Prepared
    ) -> None:
        self.replay, self.model = replay.function, model
        self.run = template.engine.bind_any_size(steps)
        self._template, self._steps = template, steps

    def prepared(
        self, sizes: Sizes, launches: Any, recipes: Any, *, lasts: bool = False
    ) -> Prepared:
        model, sized = self.model, self.run
        if lasts:
            run = self._template.engine.bind(backend.resized(self._steps, launches), _UNREAD)
        else:

            def run(values: list[Any], stream: int) -> None:
                sized(values, stream, launches)

        return Prepared(
            functools.partial(self._template.declare, sizes),
            model.planned_as,
            model.choice,
            run,
            model.device,
            model.gpu,
            recipes,
            model.tables,
            model.table_addresses,
            model.results,
            model.written,
            model.saved,
            model.dirty,
            model.report,
        )


class Family:
    """The calls of one operator that differ only in their sizes."""

    def __init__(self, sizes: Sizes) -> None:
        self._first, self._varying = sizes, [False] * len(sizes)
        self._plans = 0
        self._credit: float = _TAPES_ON_TRUST
        self._calls: dict[int, int] = {}
        self._shelves: dict[tuple[int, ...], tuple[Any, dict[Any, list[Recording]]]] = {}
        """By the positions of the sizes that they fix, then by those sizes, latest use first."""

    @property
    def keeps_changing(self) -> bool:
        return self._plans >= _PLANS_BEFORE_TAPING

    def recurs(self, sizes: Sizes) -> bool:
        """Count a call. Whether its sizes have come often enough to be remembered."""
        calls, mark = self._calls, hash(sizes)
        calls[mark] = count = calls.get(mark, 0) + 1
        if count == 1 and len(calls) > _MOST_SEEN:
            calls.clear()
        return count >= CALLS_TO_RECUR

    def replayed(self, sizes: Sizes) -> tuple[Recording, Outcome] | None:
        """The recording that serves these sizes, if any does."""
        for pick, shelf in self._shelves.values():
            alike, at = shelf.get(pick(sizes), []), 0
            for recording in alike:
                if (outcome := recording.replay(sizes)) is not None:
                    if at:
                        alike[0], alike[at] = alike[at], alike[0]
                    self._credit += 1
                    return recording, outcome
                at += 1  # noqa: SIM113 - enumerate would show in a small call
        return None

    def learn(self, sizes: Sizes, template: Template, planned: Planned, model: Prepared) -> None:
        """Take note of a call that had to be planned, and perhaps tape it."""
        changes = zip(self._varying, self._first, sizes, strict=True)
        self._varying = [varies or first != size for varies, first, size in changes]
        self._plans += 1
        self._credit = min(self._credit + 1 / _PLANS_FOR_A_TAPE, _TAPES_ON_TRUST)
        if self._plans <= _PLANS_BEFORE_TAPING or self._credit < 1 or not any(self._varying):
            return
        if template.op.has_passing_plans and "passing" not in template.options:
            return
        self._credit -= 1
        replay = record(Tape(sizes, self._varying), sizes, template, planned)
        if replay is None or len(replay.fixed) == len(sizes):
            self._credit -= _PLANS_FOR_A_TAPE
            return
        pick = operator.itemgetter(*replay.fixed, slice(0))  # the slice, so that there is an item
        pick, shelf = self._shelves.get(replay.fixed, (pick, {}))
        others = shelf.get(pick(sizes), [])[: _MOST_ALIKE - 1]
        shelf[pick(sizes)] = [Recording(replay, template, planned.steps, model), *others]
        self._shelves = {**self._shelves, replay.fixed: (pick, shelf)}  # others may be reading


def record(tape: Tape, sizes: Sizes, template: Template, planned: Planned) -> Replay | None:
    """Plan a call again on a tape. None, unless that gives just what the plain sizes gave."""
    op, engine = template.op, template.engine
    try:
        described, options = template.filled(tape.inputs)
        taped = plan_call(op, described, options, engine, lambda c: op.choose(c, engine.target))
        replay = tape.close(template.outcome(taped))
        is_faithful = (
            replay.function(sizes) == template.outcome(planned)
            and _kernels(taped) == _kernels(planned)
            and taped.results == planned.results
            and len(taped.tables) == len(planned.tables)
            and all(map(_same_table, taped.tables, planned.tables))
        )
    except Exception:  # it has just worked on plain numbers, so it cannot take taped ones
        return None
    finally:
        tape.is_open = False
    return replay if is_faithful else None


def _kernels(planned: Planned) -> list[Any]:
    return [(step.function, step.places) for step in planned.steps]


def _same_table(one: np.ndarray[Any, Any], other: np.ndarray[Any, Any]) -> bool:
    return one.tobytes() == other.tobytes()

"""The calls of a compiled graph, each planned once for all the sizes that it will have.

A call's sizes are products of a few unknowns, such as its batch and its image's sides. It is
planned on a loose tape of those. A size that the tape declines adds a variant to that call alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from polykern.core.integers import round_up
from polykern.core.targets import MAX_BLOCKS
from polykern.core.views import View
from polykern.runtime import hooks
from polykern.runtime.backend import Backend, Memory, SizedRunner, Step, resized
from polykern.runtime.frontend import Frontend
from polykern.runtime.loose_tapes import LooseTape
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Choice
from polykern.runtime.preparing import Described, Planned, plan_call
from polykern.runtime.tapes import Taped

ALLOCATION_ALIGNMENT = 256
"""Arrays that share an allocation start at multiples of so many bytes."""
_MOST_VARIANTS = 64

Site = tuple[Frontend, Backend, Any]
"""A front end, a back end, and an array on its device."""


class Sized(NamedTuple):
    """A call at one size. Its values are the arguments, the outputs, the scratch and the tables."""

    variant: Variant
    sizes: Any
    """What the variant's runner takes."""
    scratch_bytes: int
    scratch_offsets: Sequence[int]

    def steps(self) -> list[Step]:
        """With this size's numbers. A back end that stands in has other `sizes`."""
        return resized(self.variant.steps, self.sizes) if self.sizes else self.variant.steps


@dataclass(frozen=True)
class _Product:
    coefficient: int
    unknowns: tuple[int, ...]


class Variant:
    """One sequence of kernels. Its steps have the numbers of the size that was planned.

    Its `preparations` read only the arguments that are `constant`. The caller runs those once, and
    gives the scratch that they have `prepared` after the tables.
    """

    def __init__(
        self,
        planned: Planned,
        described: Described,
        site: Site,
        varies: bool,
        constant: Collection[int],
    ) -> None:
        front, self._engine, like = site
        self.choice, plan = planned.choice, planned.choice.plan
        buffers: list[Any] = [*described, *planned.allocated, *plan.tables]
        self.memory = Memory(buffers, len(described), len(planned.fresh), len(plan.scratch))
        self.preparations, steps = _apart(planned.steps, self.memory, constant)
        written = sorted({at for step in self.preparations for at in step.places} - {*constant})
        self.prepared: dict[int, View] = {place: buffers[place] for place in written}
        moved = {place: at for at, place in enumerate(written, len(buffers))}
        self.steps = [it._replace(places=[moved.get(at, at) for at in it.places]) for it in steps]
        buffers += self.prepared.values()
        self.table_arrays = [front.from_host(table, like) for table in planned.tables]
        self.tables = [front.address(table) for table in self.table_arrays]
        self._varies, self._is_checked = varies, hooks.host_backend() is self._engine
        self.is_bound = False

    def outcome(self) -> tuple[Any, ...]:
        """The fields of `Sized`."""
        sizes: tuple[Any, ...] = tuple((step.tasks, *step.numbers) for step in self.steps)
        if not self._varies:
            sizes = ()
        elif self._is_checked:
            layouts = [
                (it.shape, it.strides, it.byte_offset) if isinstance(it, View) else None
                for it in self.memory.buffers
            ]
            sizes = sizes, tuple(layouts)
        for step in self.steps:  # so that a launch that is too large is planned, and refused
            bool(step.tasks <= MAX_BLOCKS)
        edges = [0]
        first = self.memory.arguments + self.memory.outputs
        for place, view in enumerate(self.choice.plan.scratch, first):
            nbytes = 0 if place in self.prepared else view.nbytes
            edges.append(edges[-1] + round_up(nbytes, ALLOCATION_ALIGNMENT))
        return self, sizes, edges.pop(), tuple(edges)

    @functools.cached_property
    def run(self) -> SizedRunner:
        self.is_bound = True
        if self._varies:
            return self._run_checked if self._is_checked else self._engine.bind_any_size(self.steps)
        run = self._engine.bind(self.steps, self.memory)
        return lambda values, stream, _: run(values, stream)

    def _run_checked(self, values: list[Any], stream: int, sizes: Any) -> None:
        """A back end that stands in, such as the interpreter, checks accesses against the views."""
        steps = resized(self.steps, sizes[0])
        views: list[Any] = [*self.memory.buffers]
        for at, it in enumerate(sizes[1]):
            if it is not None:
                views[at] = replace(views[at], shape=it[0], strides=it[1], byte_offset=it[2])
        self._engine.bind(steps, self.memory._replace(buffers=views))(values, stream)


def are_plain(*sizes: Any) -> bool:
    """Whether no tape can change these numbers and views."""
    return all(
        are_plain(*it.shape, *it.strides, it.byte_offset)
        if type(it) is View
        else type(it) is not Taped
        for it in sizes
    )


def _apart(
    steps: list[Step], memory: Memory, constant: Collection[int]
) -> tuple[list[Step], list[Step]]:
    """The steps that fill scratch from constants alone, whatever the sizes, and then the others."""
    if not constant:
        return [], steps
    first = memory.arguments + memory.outputs
    scratch = range(first, first + memory.scratch)
    steady = {*constant, *(place for place in scratch if are_plain(memory.buffers[place]))}

    def is_steady(step: Step) -> bool:
        return steady.issuperset(step.places) and are_plain(step.tasks, *step.numbers)

    for _ in steps:
        steady -= {place for step in steps if not is_steady(step) for place in step.written}
    return list(filter(is_steady, steps)), [step for step in steps if not is_steady(step)]


class Pattern:
    def __init__(
        self,
        op: Operator,
        described: Described,
        options: dict[str, Any],
        typical: Sequence[Any],
        site: Site,
        constant: Collection[int],
    ) -> None:
        self._constant = constant
        self._op, self._described, self._options = op, described, options
        self._typical, self._site = typical, site
        self._replays: list[Callable[[Sequence[Any]], Any]] = []

    def sized(self, unknowns: Sequence[Any]) -> Sized:
        for replay in self._replays:
            if (outcome := replay(unknowns)) is not None:
                return tuple.__new__(Sized, outcome)
        replay = self._plan(unknowns)
        self._replays = [*self._replays[1 - _MOST_VARIANTS :], replay]
        return Sized(*replay(unknowns))

    def _plan(self, unknowns: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        op, engine = self._op, self._site[1]
        tape = LooseTape(unknowns, [True] * len(unknowns), self._typical)

        def filled(size: Any) -> Any:
            if type(size) is not _Product:
                return size
            return math.prod([tape.inputs[at] for at in size.unknowns], start=size.coefficient)

        def choose(call: Any) -> Choice:
            hooks.announce_planning(op, call)
            if unknowns:  # autotuning times one size
                return op.choose(call, engine.target)
            return hooks.choose_at(self._site, lambda: op.choose(call, engine.target))

        described, options = self._described, self._options
        if unknowns:
            described, options = _with_sizes(filled, described, options)
        try:
            planned = plan_call(op, described, options, engine, choose)
            variant = Variant(planned, described, self._site, bool(unknowns), self._constant)
            outcome = variant.outcome()
            return tape.replaying(outcome) if unknowns else lambda _: outcome
        finally:
            tape.is_open = False


def pattern_of(
    op: Operator,
    described: Described,
    options: dict[str, Any],
    site: Site,
    constant: frozenset[int] = frozenset(),
) -> tuple[Pattern, list[Taped]]:
    """And its unknowns. Sizes may be on a loose tape. Calls that are alike share a pattern.

    `constant` has the positions of the arguments whose values will never change.
    """
    places: dict[int, int] = {}
    unknowns: list[Taped] = []

    def product(size: Any) -> Any:
        if type(size) is not Taped:
            return size
        assert isinstance(size.tape, LooseTape)
        coefficient, factors = size.tape.terms(size)
        for each in factors:
            if places.setdefault(each.number, len(unknowns)) == len(unknowns):
                unknowns.append(each)
        own = tuple(sorted(places[each.number] for each in factors))
        return _Product(coefficient, own) if own else coefficient

    described, options = _with_sizes(product, described, options)
    typical = tuple(each.typical() for each in unknowns)
    key = site[1], typical, constant, *described, *options.items()
    if (pattern := op.families.get(key)) is None:
        pattern = Pattern(op, described, options, typical, site, constant)
        op.families.keep(key, pattern, options.values())
    return pattern, unknowns


def _with_sizes(
    change: Callable[[Any], Any], described: Described, options: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    def changed(item: Any) -> Any:
        if type(item) is View:
            shape, strides, offset = changed((item.shape, item.strides, item.byte_offset))
            return replace(item, shape=shape, strides=strides, byte_offset=offset)
        return tuple(map(changed, item)) if type(item) in (tuple, list) else change(item)

    return [*map(changed, described)], {name: changed(it) for name, it in options.items()}

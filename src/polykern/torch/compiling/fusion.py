"""Deciding which stored values one kernel computes together.

Each joins a recent stage that walks the same memory, or whose sums it finishes. A convolution
counts as a stage that stores its result.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from polykern.core.integers import typical
from polykern.ops.stages.copying import MOST_COPIES
from polykern.torch.compiling.placements import (
    Placed,
    Placement,
    moving_axes,
    own_placement,
    placed_leaves,
    plugged,
    seen_at,
)
from polykern.torch.compiling.storing import MOST_OPERANDS, lazy_maps
from polykern.torch.compiling.values import (
    Axes,
    Call,
    Input,
    Map,
    Number,
    Reduction,
    RowMap,
    StagedCall,
    Value,
    Write,
    base_of,
    reachable,
    reduced,
    same_places,
    through_axes,
)

# Joining an older stage would allocate a result long before its use. Smaller stages do not count.
_STAGES_IN_REACH = 3
_STEPS_IN_REACH = 24
_MOST_RESULTS, _MOST_RESULTS_OF_ROWS = 8, 16
_MOST_SUMS_OF_ROWS = 5
_SMALL = 1 << 18  # elements
_MOST_ELEMENTS_COPIED_EARLY = 1 << 23


@dataclass(eq=False)
class Group:
    """The values that one stage stores."""

    shape: tuple[int, ...]
    host: StagedCall | None = None
    """The convolution that runs it. The group's first value is then the convolution's result."""
    axes: tuple[int, ...] = ()
    """Those that its reductions run along."""
    row_axis: int | None = None
    """The one that its `RowMap`s take means along."""
    frames: dict[Value, Placement] = field(default_factory=dict)
    """For each result, the placement of the elements that it visits."""
    placements: dict[Value, Placement] = field(default_factory=dict)
    """Those of its results."""
    finished: set[Value] = field(default_factory=set)
    """The results that are reductions, or depend on one."""
    operands: dict[Placed, None] = field(default_factory=dict)

    def add(self, value: Value, frame: Placement, placement: Placement | None = None) -> None:
        self.frames[value], self.placements[value] = frame, placement or frame


class Copies(NamedTuple):
    """Small inputs in other dtypes, or their snapshots, which one launch stores."""

    results: list[Value]


class Schedule(NamedTuple):
    steps: list[Group | Copies | Call]
    lazy: Collection[Value]
    """The maps that are computed again wherever they are read."""
    stored: set[Value]
    """All that is in memory at some time, including what was given."""

    def after_copying(self, copies: Sequence[Value]) -> Schedule:
        """With these copies of inputs stored first."""
        groups = [Group(each.shape) for each in copies]
        for group, value in zip(groups, copies, strict=True):
            group.add(value, own_placement(value.shape))
        return self._replace(steps=_with_copies_together([*groups, *self.steps]))


def schedule(targets: Sequence[Value], given: set[Value], *, saves: bool = False) -> Schedule:
    """The steps that bring the targets into memory, where `given` already is.

    With `saves`, a backward pass may yet read any value that is stored.
    """
    needed = reachable(targets, given)
    lazy = lazy_maps(needed, targets, given, saves=saves)
    if _sum_in_two_steps(needed, lazy, given):
        needed = reachable(targets, given)
    computed = [each for each in needed if each not in lazy and not isinstance(each, Axes)]
    readers = Counter(map(through_axes, targets))
    for value in computed:
        operands = map(through_axes, value.operands)
        readers.update({leaf for each in operands for leaf in lazy.get(each, [each])})
    scheduler = _Scheduler(lazy, set() if saves else {v for v, n in readers.items() if n == 1})
    for value in needed:
        scheduler.add(value)
    results = [each for call in computed if isinstance(call, Call) for each in call.results if each]
    return Schedule(_with_copies_together(scheduler.finish()), lazy, {*given, *computed, *results})


def _sum_in_two_steps(
    needed: Sequence[Value], lazy: dict[Value, set[Value]], given: set[Value]
) -> bool:
    """Where the same arrays are summed for each image and over the batch, one pass can do both.

    Gives whether any sum has become one of partial sums.
    """

    def inputs_of(total: Value) -> set[Value]:
        operand = through_axes(total.operands[0])
        read = (each for each in lazy.get(operand, [operand]) if not isinstance(each, Number))
        return {each for each in read if each not in given or each.size == operand.size}

    sums = [each for each in needed if isinstance(each, Reduction) and each.kind == "sum"]
    has_changed = False
    for at, total in enumerate(sums):
        (terms,) = total.operands
        for other in sums[max(at - _STAGES_IN_REACH, 0) : at + _STAGES_IN_REACH + 1]:
            is_part = other.operands[0].shape == terms.shape and {*other.axes} < {*total.axes}
            if is_part and inputs_of(total) <= inputs_of(other):
                partial = reduced("sum", terms, other.axes)
                partial.turn, partial.origin = (total.turn[0] - 1, *partial.turn), total.origin
                total.operands = (partial,)
                total.axes = tuple(axis for axis in total.axes if axis not in other.axes)
                has_changed = True
                break
    return has_changed


def _with_copies_together(steps: Sequence[Group | Copies | Call]) -> list[Group | Copies | Call]:
    """Under autocast each layer that a library runs would have a launch to round its weight."""
    merged: list[Group | Copies | Call] = []
    latest: list[Value] = []
    for step in steps:
        if isinstance(step, Copies):
            results = step.results
        elif isinstance(step, Group) and all(map(_copies_a_small_input, step.frames)):
            results = [*step.frames]
        else:
            merged.append(step)
            continue
        for value in results:
            held = sum(typical(each.size) for each in latest)
            if len(latest) in (0, MOST_COPIES) or held > _MOST_ELEMENTS_COPIED_EARLY:
                merged.append(Copies(latest := []))
            latest.append(value)
    return merged


def _copies_a_small_input(value: Value) -> bool:
    if not isinstance(value, Map) or [step.op for step in value.formula.steps] != ["input"]:
        return False
    (source,) = value.operands
    return (
        isinstance(base_of(source), Input)
        and source.dtype.is_float
        and source.shape == value.shape
        and same_places(source.layout, value.layout)
        and typical(value.size) <= _MOST_ELEMENTS_COPIED_EARLY // 4
    )


class _Scheduler:
    def __init__(self, lazy: Collection[Value], read_once: set[Value]) -> None:
        self._lazy, self._read_once = lazy, read_once
        self._steps: list[Group | Call] = []
        self._ready: dict[Value, int] = {}
        """The step after which a value is in memory."""
        self._counters: list[Write] = []

    def add(self, value: Value) -> None:
        steps, ready = self._steps, self._ready
        if isinstance(value, Write) and value.is_counted:
            self._counters.append(value)
        elif isinstance(value, StagedCall) and value.after and (result := value.results[-1]):
            ready[value] = len(steps)
            steps.append(group := Group(result.shape, value))
            group.add(result, own_placement(result.shape))
        elif isinstance(value, Call):
            ready[value] = len(steps)
            steps.append(value)
        elif isinstance(value, Map | Reduction | Write) and value not in self._lazy:
            ready[value] = self._place(value)
        else:
            ready[value] = max((ready.get(each, -1) for each in value.operands), default=-1)

    def finish(self) -> list[Group | Call]:
        """A counter rides with running statistics, instead of costing a launch."""
        groups = (step for step in self._steps if isinstance(step, Group))
        carriers = [it for it in groups if any(isinstance(each, Write) for each in it.finished)]
        for counter in reversed(self._counters):
            if not carriers:
                self._steps.append(group := Group(()))
                carriers.append(group)
            carriers.pop().add(counter, ())
        return self._steps

    def _place(self, value: Value) -> int:
        """Have a stage store the value. Gives that stage's place among the steps."""
        steps, ready = self._steps, self._ready
        shape = (walked := _walked(value)).shape
        read = list(placed_leaves(value, own_placement(shape), self._lazy))
        written = value.operands[1:] if isinstance(value, Write) else ()
        earliest = max((ready.get(each, -1) for each in [*dict(read), *written]), default=-1)
        reach = _STAGES_IN_REACH
        for at in range(len(steps) - 1, max(earliest - 1, len(steps) - _STEPS_IN_REACH, -1), -1):
            if not isinstance(group := steps[at], Group):
                continue
            if (
                reach := reach - (typical(math.prod(group.shape)) >= typical(math.prod(shape)))
            ) < 0:
                break
            # What the stage stores can be read only as it is computed, and not through a window.
            if any(ready.get(leaf) == at and leaf not in group.frames for leaf, _ in read):
                break
            if any(self._join(group, value, frame, read) for frame in _frames(group, walked, read)):
                return at
        steps.append(group := Group(shape))
        self._join(group, value, own_placement(shape), read)
        return len(steps) - 1

    def _join(self, group: Group, value: Value, frame: Placement, read: Sequence[Placed]) -> bool:
        """Add a result to the group, if its stage can compute it."""
        moved = [(leaf, tuple(a if a is None else frame[a] for a in at)) for leaf, at in read]
        if any(group.placements.get(leaf, place) != place for leaf, place in moved):
            return False
        is_finished = any(leaf in group.finished for leaf, _ in moved)
        domain = moving_axes(own_placement(group.shape))
        if moving_axes(frame) != (domain - set(group.axes) if is_finished else domain):
            return False
        placement, axes = frame, group.axes
        if isinstance(value, Reduction):
            axes = tuple(sorted(moving_axes(frame[axis] for axis in value.axes)))
            if is_finished or group.axes not in ((), axes):
                return False
            placement = tuple(None if axis in axes else axis for axis in frame)
        if group.host and not is_finished and not self._suits_host(group, value, frame, moved):
            return False
        row_axis = frame[value.axis] if isinstance(value, RowMap) else group.row_axis
        if isinstance(value, RowMap) and is_finished:
            return False
        if (
            row_axis is not None
            and not is_finished
            and not _suits_rows(group, value, frame, row_axis, axes)
        ):
            return False
        operands = group.operands | {pair: None for pair in moved if pair[0] not in group.frames}
        most = _MOST_RESULTS if row_axis is None else _MOST_RESULTS_OF_ROWS
        is_full = len(group.frames) >= most or len(operands) > 2 * MOST_OPERANDS
        if group.frames and is_full:
            return False
        group.axes, group.row_axis, group.operands = axes, row_axis, operands
        group.add(value, frame, placement)
        if is_finished or isinstance(value, Reduction):
            group.finished.add(value)
        return True

    def _suits_host(
        self, group: Group, value: Value, frame: Placement, read: Sequence[Placed]
    ) -> bool:
        """Most convolutions store one array, so another can only take the place of the result."""
        result, socket = next(iter(group.frames)), group.host and group.host.after
        if isinstance(value, Reduction):
            return bool(group.axes) or any(leaf in group.frames for leaf, _ in read)
        stored = seen_at(value.layout, frame, len(group.shape))
        replaces = result in self._read_once and value.dtype is result.dtype
        return (
            isinstance(value, Map)
            and (replaces or bool(socket and socket.stores_more))
            and any(leaf is result for leaf, _ in read)
            and same_places(stored, result.layout)
            and bool(socket and plugged(socket, result.layout, read))
        )


def _suits_rows(
    group: Group, value: Value, frame: Placement, row_axis: int, axes: tuple[int, ...]
) -> bool:
    """A stage that holds whole rows stores along them, and takes only sums of all the rows."""
    others = moving_axes(own_placement(group.shape)) - {row_axis}
    if group.host or group.row_axis not in (None, row_axis) or (axes and set(axes) != others):
        return False
    members = group.frames | {value: frame}
    kinds = [each.kind for each in members if isinstance(each, Reduction)]
    return (
        set(kinds) <= {"sum"}
        and len(kinds) <= _MOST_SUMS_OF_ROWS
        and all(
            seen_at(each.layout, at, len(group.shape)).strides[row_axis] == 1
            for each, at in members.items()
            if not isinstance(each, Reduction) and each not in group.finished
        )
    )


def _walked(value: Value) -> Value:
    """The array whose elements are visited to compute the value."""
    return value.operands[0] if isinstance(value, Reduction) else value


def _frames(group: Group, walked: Value, read: Sequence[Placed]) -> Iterator[Placement]:
    """Ways to lay an array over the group's domain so that both visit some array together.

    A small stage takes no longer than its launch, so it need share nothing but the layout.
    """
    shape = walked.shape
    whole = moving_axes(own_placement(shape))
    shared = dict(list(group.operands)) | group.placements
    for leaf, placement in read:
        if leaf in shared and not isinstance(leaf, Number) and moving_axes(placement) == whole:
            pairs = dict(zip(placement, shared[leaf], strict=True))
            yield tuple(pairs.get(axis) for axis in range(len(shape)))
    is_small = not group.host and typical(math.prod(shape)) <= _SMALL
    # Sizes that keep changing should not be tied to each other because they are equal this once.
    is_alike = [*map(typical, shape)] == [*map(typical, group.shape)]
    if (
        is_small
        and is_alike
        and shape == group.shape
        and walked.layout.order == _walked(next(iter(group.frames))).layout.order
    ):
        yield own_placement(shape)

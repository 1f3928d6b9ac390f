"""Deciding which values are stored, and which of those one kernel computes together.

A map that is not stored is computed again by each stage that needs it. A stored value joins a
recent stage that walks the same memory, or whose sums it finishes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from polykern.torch.compiling.values import (
    Axes,
    Call,
    Map,
    Number,
    Reduction,
    Value,
    Window,
    Write,
    base_of,
    reachable,
    through_axes,
)

Placement = tuple[int | None, ...]
"""For each axis of a value, the axis of a stage's domain that it runs along. None for size 1."""

# Joining an older stage would allocate a result long before its use.
_STAGES_IN_REACH = 3
# These keep a stage within a GPU thread's registers and a kernel's parameters.
_MOST_RESULTS = 8
_MOST_LARGE_OPERANDS = 5
_MOST_OPERANDS = 16
_MOST_MAPS = 48
_MOST_RECOMPUTED_INSTRUCTIONS = 200


@dataclass(eq=False)
class Group:
    """The values that one stage stores."""

    shape: tuple[int, ...]
    axes: tuple[int, ...] = ()
    """Those that its reductions run along."""
    frames: dict[Value, Placement] = field(default_factory=dict)
    """For each result, the placement of the elements that it visits."""
    placements: dict[Value, Placement] = field(default_factory=dict)
    """Those of its results."""
    finished: set[Value] = field(default_factory=set)
    """The results that are reductions, or depend on one."""
    operands: dict[tuple[Value, Placement], None] = field(default_factory=dict)


@dataclass
class Schedule:
    steps: list[Group | Call]
    stored: set[Value]
    """The values that are not computed again where they are read, including those given."""


def schedule(targets: Sequence[Value], given: set[Value]) -> Schedule:
    """The steps that bring the targets into memory, where `given` already is."""
    needed = reachable(targets, given)
    lazy = _recomputed(needed, targets, given)
    stored = given | {each for each in needed if each not in lazy and not isinstance(each, Axes)}
    steps: list[Group | Call] = []
    ready: dict[Value, int] = {}  # the step after which a value is in memory
    counters = []
    for value in needed:
        if isinstance(value, Write) and not value.dtype.is_float and value.is_counted:
            counters.append(value)
        elif isinstance(value, Call):
            ready[value] = len(steps)
            steps.append(value)
        elif isinstance(value, Map | Reduction | Write) and value in stored:
            ready[value] = _place(value, steps, stored, ready)
        else:
            ready[value] = max((ready.get(each, -1) for each in value.operands), default=-1)
    _add_counters(counters, steps)
    return Schedule(steps, stored)


def _recomputed(needed: Sequence[Value], targets: Sequence[Value], given: set[Value]) -> set[Value]:
    """The maps that are not worth storing."""
    in_memory = {through_axes(target) for target in targets}
    readers: Counter[Value] = Counter()
    broadcast = set()
    for value in needed:
        operands = {through_axes(each) for each in value.operands}
        if isinstance(value, Call | Window):
            in_memory |= operands
        elif not isinstance(value, Axes):
            readers.update(operands)
            broadcast |= {each for each in operands if each.size < value.size}

    maps: dict[Value, set[Map]] = {}
    leaves: dict[Value, set[Value]] = {}
    for value in needed:
        if not isinstance(value, Map) or value in in_memory:
            continue
        inside, read = {value}, set[Value]()
        for operand in map(through_axes, value.operands):
            inside |= maps.get(operand, set())
            read |= leaves.get(operand, {operand})
        large = {each for each in read if each.size == value.size and not isinstance(each, Number)}
        # Saved activations do not count: the readers of a gradient load those in any case.
        new = [each for each in large if base_of(each) not in given]
        cost = sum(each.formula.cost for each in inside if each.size == value.size)
        finishes = any(isinstance(each, Reduction) and each not in given for each in large)
        if not (
            (finishes and value in broadcast)
            or (readers[value] > 1 and (len(new) > 1 or cost > _MOST_RECOMPUTED_INSTRUCTIONS))
            or len(large) > _MOST_LARGE_OPERANDS
            or len(read) > _MOST_OPERANDS
            or len(inside) > _MOST_MAPS
        ):
            maps[value], leaves[value] = inside, read
    return set(maps)


def _place(
    value: Value, steps: list[Group | Call], stored: set[Value], ready: dict[Value, int]
) -> int:
    """Have a stage store the value. Gives that stage's place among the steps."""
    shape = value.operands[0].shape if isinstance(value, Reduction) else value.shape
    own = tuple(None if size == 1 else axis for axis, size in enumerate(shape))
    read = list(_leaves(value, own, stored))
    written = value.operands[1:] if isinstance(value, Write) else ()
    earliest = max((ready.get(each, -1) for each in [*dict(read), *written]), default=-1)
    recent = (at for at in range(len(steps) - 1, -1, -1) if isinstance(steps[at], Group))
    for at, _ in zip(recent, range(_STAGES_IN_REACH), strict=False):
        group = steps[at]
        if at < earliest or not isinstance(group, Group):
            break
        # What the stage itself stores can be read only as it is computed, not through a window.
        if any(ready.get(leaf) == at and leaf not in group.frames for leaf, _ in read):
            break
        for frame in _frames(group, shape, read):
            if _join(group, value, frame, read):
                return at
    steps.append(group := Group(shape))
    _join(group, value, own, read)
    return len(steps) - 1


def _frames(
    group: Group, shape: tuple[int, ...], read: Sequence[tuple[Value, Placement]]
) -> Iterator[Placement]:
    """Ways to lay a shape over the group's domain so that both visit some array together."""
    moving = sum(size != 1 for size in shape)
    shared = dict(list(group.operands)) | group.placements
    for leaf, placement in read:
        if leaf in shared and not isinstance(leaf, Number) and len(_used(placement)) == moving:
            pairs = dict(zip(placement, shared[leaf], strict=True))
            yield tuple(pairs.get(axis) for axis in range(len(shape)))


def _join(
    group: Group, value: Value, frame: Placement, read: Sequence[tuple[Value, Placement]]
) -> bool:
    """Add a result to the group, if its stage can compute it."""
    moved = [(leaf, tuple(a if a is None else frame[a] for a in place)) for leaf, place in read]
    if any(group.placements.get(leaf, place) != place for leaf, place in moved):
        return False
    is_finished = any(leaf in group.finished for leaf, _ in moved)
    domain = {axis for axis, size in enumerate(group.shape) if size != 1}
    if _used(frame) != (domain - set(group.axes) if is_finished else domain):
        return False
    placement, axes = frame, group.axes
    if isinstance(value, Reduction):
        axes = tuple(sorted(_used([frame[axis] for axis in value.axes])))
        if is_finished or group.axes not in ((), axes):
            return False
        placement = tuple(None if axis in axes else axis for axis in frame)
    operands = group.operands | {pair: None for pair in moved if pair[0] not in group.frames}
    if group.frames and (len(group.frames) >= _MOST_RESULTS or len(operands) > 2 * _MOST_OPERANDS):
        return False
    group.axes, group.operands = axes, operands
    group.frames[value], group.placements[value] = frame, placement
    if is_finished or isinstance(value, Reduction):
        group.finished.add(value)
    return True


def _add_counters(counters: Sequence[Write], steps: list[Group | Call]) -> None:
    """A counter rides with the statistics that follow it, instead of costing a launch."""
    hosts = [
        step
        for step in steps
        if isinstance(step, Group) and any(isinstance(each, Write) for each in step.finished)
    ]
    for at, counter in enumerate(counters):
        if at >= len(hosts):
            steps.append(group := Group(()))
            hosts.append(group)
        hosts[at].frames[counter] = hosts[at].placements[counter] = (None,) * len(counter.shape)


def _used(placement: Iterable[int | None]) -> set[int]:
    return {axis for axis in placement if axis is not None}


def placed_operands(value: Value, frame: Placement) -> list[tuple[Value, Placement]]:
    """What a value is computed from, and where each lies when the value's elements lie at `frame`."""
    if isinstance(value, Axes):
        along = dict(zip(value.sources, frame, strict=True))
        (operand,) = value.operands
        return [(operand, tuple(along.get(axis) for axis in range(len(operand.shape))))]
    return [
        (each, tuple(None if n == 1 else axis for axis, n in zip(frame, each.shape, strict=False)))
        for each in (value.operands[:1] if isinstance(value, Write) else value.operands)
    ]


def _leaves(
    value: Value, frame: Placement, stored: set[Value]
) -> Iterator[tuple[Value, Placement]]:
    """The stored values that computing this one reads."""
    seen, pending = set(), placed_operands(value, frame)
    while pending:
        if (pair := pending.pop()) not in seen:
            seen.add(pair)
            if pair[0] in stored:
                yield pair
            else:
                pending += placed_operands(*pair)

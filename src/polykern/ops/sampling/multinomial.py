"""Multinomial counts: the trials go down the tree of sums, and a binomial splits them at each node.

The result is its own workspace. A node's count waits at its first outcome until it is split.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from polykern import lang as kl
from polykern.core import options
from polykern.core.dtypes import INTEGERS, f64, i64, u8, u64
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.elementwise.op import broadcast_shape
from polykern.ops.sampling import binomial
from polykern.ops.sampling.arguments import broadcasts, per_row, seed_operand
from polykern.ops.sampling.pvals import (
    NODES_PER_TASK,
    Stage,
    Tree,
    declare_tree,
    stages,
    sum_launches,
)
from polykern.ops.sampling.rows import seed_value
from polykern.runtime.operators import Call, operator
from polykern.runtime.plans import Plan
from polykern.runtime.reports import ReportingCall

_METHODS = binomial.by_inversion, binomial.by_rejection


@operator(name="multinomial")
def count(pvals: View, n: Any, seed: Any, *, size: Any, check: bool) -> Call:
    """Gives the counts and, with `check`, which rows of pvals and which of an array n are bad."""
    caller = "multinomial"
    tree, faults = declare_tree(caller, pvals, check)
    if pvals.shape[-1] == 0:
        raise ValueError(f"{caller}: pvals need at least one outcome, got shape {pvals.shape}")
    rows, trials = pvals.shape[:-1], n.shape if isinstance(n, View) else ()
    if size is not None:
        batch = options.shape(caller, "size", size if isinstance(size, tuple) else (size,))
        if not broadcasts(rows, batch):
            raise ValueError(f"{caller}: size must end in pvals' batch shape {rows}, got {size}")
    elif broadcasts(trials, rows) or not _compatible(trials, rows):
        batch = rows
    else:
        batch = broadcast_shape(caller, [n, View.dense("pvals", i64, rows)])
    counts = View.dense("counts", i64, [*batch, pvals.shape[-1]])
    bad_n = View.dense("bad_n", u8, [math.prod(batch)]) if check and isinstance(n, View) else None
    n = per_row(caller, "n", n, batch, INTEGERS)
    seed = seed_operand(caller, seed)
    return ReportingCall((counts, faults, bad_n), tree=tree, n=n, seed=seed, report=faults)


def _compatible(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(left[::-1], right[::-1], strict=False))


def _splits(
    tree: Tree, stage: Stage, counts: kl.Out, half: kl.Value
) -> Iterator[tuple[kl.Value, kl.Value, kl.Value, kl.Value]]:
    """Give each node's whole count to its likelier half, and yield what the other may take of it.

    That is the node's place in `counts`, whether the other half is the left, the count as a float,
    and the other half's chance.
    """
    for number, start, middle, end in stage.each_node(half):
        row, place = tree.row(number), number * stage.length + middle
        trials = counts.load(place - half)
        with kl.when(trials == 0):
            counts.store(place, 0)
        with kl.otherwise():
            left, rest = row.total(start, middle), row.sums.load(0)
            right = row.total(middle, end) + kl.where(end == stage.length, rest, 0.0)
            to_left = left < right
            counts.store(place - half, kl.where(to_left, 0, trials))
            counts.store(place, kl.where(to_left, trials, 0))
            yield place, to_left, trials.to(f64), kl.where(to_left, left, right) / (left + right)


def _move(
    counts: kl.Out, place: kl.Value, half: kl.Value, to_left: kl.Value, taken: kl.Value
) -> None:
    moved = kl.where(to_left, taken, -taken).to(i64, saturate=False)
    counts.store(place - half, counts.load(place - half) + moved)
    counts.store(place, counts.load(place) - moved)


def _split_by_threads(
    tree: Tree, stage: Stage, counts: kl.Out, half: kl.Value, seed: kl.Value
) -> None:
    for place, to_left, trials, chance in _splits(tree, stage, counts, half):
        with kl.when(trials * chance > 0):
            taken = kl.var(kl.zeros(f64))
            with kl.when(trials * chance < binomial.LEAST_MEAN_FOR_REJECTION):
                taken.set(binomial.by_inversion(trials, chance, seed, place))
            with kl.otherwise():
                taken.set(binomial.by_rejection(trials, chance, seed, place))
            _move(counts, place, half, to_left, taken.get())


def _split_by_vectors(
    tree: Tree, stage: Stage, counts: kl.Out, half: kl.Value, seed: kl.Value
) -> None:
    """The splits queue up by method, so that every lane of a vector has the same work to do."""
    lanes = 8
    room = NODES_PER_TASK + lanes
    numbers, places = kl.local(f64, 2, 2 * room), kl.local(i64, 2, 2 * room)
    ends = [kl.var(method * room) for method in range(2)]
    for place, to_left, trials, chance in _splits(tree, stage, counts, half):
        large = trials * chance >= binomial.LEAST_MEAN_FOR_REJECTION
        slot = kl.where(large, ends[1].get(), ends[0].get())
        for field, (real, whole) in enumerate([(trials, place), (chance, to_left.to(i64))]):
            numbers.store(field, slot, real)
            places.store(field, slot, whole)
        ends[0].add((~large & (trials * chance > 0)).to(i64))
        ends[1].add(large.to(i64))
    for number, (method, end) in enumerate(zip(_METHODS, ends, strict=True)):
        # The spare lanes of the last vector get a draw that the method can do.
        numbers.store(0, end.get(), kl.constant(64.0 * number, f64, lanes))
        numbers.store(1, end.get(), kl.constant(0.5, f64, lanes))
        places.store(0, end.get(), kl.zeros(i64, lanes))
        for slot in kl.loop(number * room, end.get(), lanes):
            trials, chance = (numbers.load(field, slot, lanes=lanes) for field in range(2))
            numbers.store(0, slot, method(trials, chance, seed, places.load(0, slot, lanes=lanes)))
        for slot in kl.loop(number * room, end.get()):
            _move(
                counts, places.load(0, slot), half, places.load(1, slot) != 0, numbers.load(0, slot)
            )


@kl.kernel
def split_counts(
    tree: Tree, stage: Stage, n: Any, seed: Any, counts: kl.Out, bad_n: kl.Out | None
) -> None:
    with kl.when(stage.width >= stage.length):
        for number in stage.each_row():
            trials = n.load(*kl.unravel(number, *n.shape)) if isinstance(n, kl.Array) else n
            allowed = trials.to(i64).bitcast(u64) <= binomial.MOST_TRIALS
            good = allowed & (tree.row(number).sums.load(0) >= 0)
            counts.store(number * stage.length, kl.where(good, trials.to(i64), 0))
            if bad_n is not None:
                bad_n.store(number, (~allowed).to(u8))
    split = _split_by_threads if kl.thread_count() > 1 else _split_by_vectors
    half = kl.var(stage.width >> 1)
    for _ in kl.loop_while(lambda: half.get() >= stage.finest):
        prefix.synchronise()
        split(tree, stage, counts, half.get(), seed_value(seed))
        half.set(half.get() >> 1)


@count.planner("simd", "simt")
def by_binomials(call: Call, target: Target) -> Plan:
    counts, faults, bad_n = call.outputs
    launches = sum_launches(call.tree, faults, target)
    tree = Tree(*(array.broadcast_to(counts.shape) for array in call.tree))
    flat = counts.restride([counts.size], [1])
    for stage in reversed(stages(math.prod(counts.shape[:-1]), counts.shape[-1])):
        kernel = split_counts(tree, stage, call.n, call.seed, flat, bad_n)
        launches.append(stage.launch(kernel, target))
    return Plan(launches, [call.tree.sums])

"""Summing rows of probabilities pairwise, into a binary tree, and judging their totals.

A node covers an aligned power-of-two range of outcomes, cut short at the end of the row. Its sum is
kept at the first outcome of its right half, which no other node shares. Place 0 holds what the last
outcome gets besides its own probability, or NaN if the row is bad.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core import options
from polykern.core.dtypes import FLOATS, DType, bf16, f16, f32, f64, u8
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import exact
from polykern.runtime.operators import Call, operator
from polykern.runtime.plans import Launch, Plan
from polykern.runtime.reports import ReportingCall

TOLERANCES = {f64: 1e-12, f32: 1e-6, f16: 2e-3, bf16: 1.6e-2}
PER_OUTCOME = {f64: 2.0**-56, f32: 2.0**-27, f16: 2.0**-25, bf16: 2.0**-27}
"""What each outcome adds to the tolerance. A softmax that sums in eight lanes can lose half a unit
in the last place of one lane's sum for each of its terms, and float16 rounds its subnormals."""
MOST_TOLERANCE = 0.05
NODES_PER_TASK = 512

_THREADS = 256


class Tree(NamedTuple):
    """Rows of probabilities, and the sums of their nodes."""

    pvals: Any
    sums: Any

    def row(self, number: kl.Value) -> Tree:
        place = tuple(kl.unravel(number, *self.pvals.shape[:-1]))
        return Tree(self.pvals[place], self.sums[place])

    def total(self, start: kl.Index, end: kl.Value) -> kl.Value:
        """The sum of one row's node or leaf. A negative probability counts as NaN."""
        is_leaf = end - start == 1
        middle = start + exact.floor_power_of_two(kl.maximum(end - start - 1, 1))
        leaf = self.pvals.load(start, mask=is_leaf).to(f64)
        leaf = kl.where(leaf >= 0, leaf, math.nan)
        return kl.where(is_leaf, leaf, self.sums.load(middle, mask=~is_leaf))


class Stage(NamedTuple):
    """Some levels of the tree. A task takes a range of `width` outcomes in each of `share` rows."""

    finest: Any
    """The length of a half of the stage's lowest nodes."""
    width: Any
    share: Any
    rows: Any
    length: Any

    def launch(self, kernel: Any, target: Target) -> Launch:
        tasks = ceil_div(self.rows, self.share) * ceil_div(self.length, self.width)
        return Launch(kernel, tasks, _THREADS if target.model == "simt" else 1)

    def _place(self) -> tuple[kl.Value, kl.Value, kl.Value]:
        ranges = kl.divmod(self.length + self.width - 1, self.width)[0]
        group, part = kl.divmod(kl.task_id(), ranges)
        first = group * self.share
        return first, kl.minimum(self.share, self.rows - first), part * self.width

    def each_row(self) -> Iterator[kl.Value]:
        first, rows, _ = self._place()
        return kl.loop(first + prefix.thread(), first + rows, kl.thread_count())

    def each_node(self, half: kl.Value) -> Iterator[tuple[kl.Value, kl.Value, kl.Value, kl.Value]]:
        """This task's nodes on one level: the row, and the node's start, middle and end."""
        first, rows, origin = self._place()
        reach = kl.minimum(self.width, self.length - origin)
        if kl.thread_count() == 1:
            for middle in kl.loop(origin + half, origin + reach, 2 * half):
                for row in kl.loop(first, first + rows):
                    yield row, middle - half, middle, kl.minimum(middle + half, self.length)
            return
        nodes = kl.divmod(reach + half - 1, 2 * half)[0]
        for item in kl.loop(kl.thread_id(), rows * nodes, kl.thread_count()):
            row, node = kl.divmod(item, nodes)
            middle = origin + (2 * node + 1) * half
            yield first + row, middle - half, middle, kl.minimum(middle + half, self.length)


def stages(rows: int, length: int) -> list[Stage]:
    """From the leaves up. The last stage's tasks have whole rows."""
    found: list[Stage] = []
    finest = 1
    while not found or finest < length:
        width = min(2 * NODES_PER_TASK * finest, 1 << (length - 1).bit_length())
        nodes = ceil_div(min(width, length), 2 * finest)
        found.append(Stage(finest, width, clamp(NODES_PER_TASK // nodes, 1, rows), rows, length))
        finest = width
    return found


def _tolerance(dtype: DType, length: kl.Value) -> kl.Value:
    return kl.minimum(length.to(f64) * PER_OUTCOME[dtype] + TOLERANCES[dtype], MOST_TOLERANCE)


@kl.kernel
def sum_tree(tree: Tree, stage: Stage, faults: kl.Out | None) -> None:
    half = kl.var(stage.finest)
    for _ in kl.loop_while(lambda: half.get() < stage.width):
        for number, start, middle, end in stage.each_node(half.get()):
            row = tree.row(number)
            row.sums.store(middle, row.total(start, middle) + row.total(middle, end))
        prefix.synchronise()
        half.set(2 * half.get())
    with kl.when(stage.width >= stage.length):
        dtype = tree.pvals.dtype
        tolerance = _tolerance(dtype, stage.length)
        # A float32 softmax often arrives as float64, in a list. Its error is no outcome's share.
        beside_zero = _tolerance(f32, stage.length) if dtype is f64 else tolerance
        for number in stage.each_row():
            row = tree.row(number)
            total = row.total(0, stage.length)
            good = total <= 1 + tolerance
            last = row.total(stage.length - 1, stage.length)
            is_short = total < 1 - kl.where(last == 0, beside_zero, tolerance)
            rest = kl.where(is_short, 1 - total, 0.0)
            row.sums.store(0, kl.where(good, rest, math.nan))
            if faults is not None:
                faults.store(number, (~good).to(u8))


def declare_tree(caller: str, pvals: View, check: bool) -> tuple[Tree, View | None]:
    options.dtype(caller, "the dtype of pvals", pvals.dtype, FLOATS)
    if pvals.ndim == 0:
        raise ValueError(f"{caller}: pvals need an axis of outcomes, got shape ()")
    rows = math.prod(pvals.shape[:-1]) if pvals.size else 0
    faults = View.dense("faults", u8, [rows]) if check else None
    return Tree(pvals, View.dense("sums", f64, pvals.shape)), faults


def sum_launches(tree: Tree, faults: View | None, target: Target) -> list[Launch]:
    *batch, length = tree.pvals.shape
    return [
        stage.launch(sum_tree(tree, stage, faults), target)
        for stage in stages(math.prod(batch), length)
    ]


@operator(name="check_pvals")
def judge(pvals: View) -> Call:
    """Gives whether each row is bad."""
    tree, faults = declare_tree("check_pvals", pvals, True)
    assert faults is not None
    return ReportingCall(faults, tree=tree, report=faults)


@judge.planner("simd", "simt")
def pairwise(call: Call, target: Target) -> Plan:
    return Plan(sum_launches(call.tree, call.outputs, target), [call.tree.sums])

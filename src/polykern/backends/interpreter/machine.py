"""Runs a group of tasks in lockstep, with a mask of the threads that are active."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from polykern.backends.interpreter import matrices
from polykern.backends.interpreter.arithmetic import PURE, Rows
from polykern.backends.interpreter.memory import AddressedSpace, LocalSpace, Space, Touch
from polykern.core.dtypes import DType
from polykern.core.errors import KernelError
from polykern.core.targets import WARP, WARPGROUP
from polykern.ir.nodes import Access, Function, Node


class Pointer(NamedTuple):
    space: Space
    offsets: Rows


class _Copy(NamedTuple):
    """Elements on their way to local memory, and the group of copies that each belongs to."""

    space: Space
    touch: Touch
    values: Rows
    groups: Rows

    def part(self, chosen: Rows) -> _Copy:
        touch = Touch(*(column[chosen] for column in self.touch))
        return _Copy(self.space, touch, self.values[chosen], self.groups[chosen])


class _LocatedError(KernelError):
    """Already names its line, so the enclosing loops leave it alone."""


class Machine:
    """Each IR operation that is not in PURE has a method `run_name`."""

    def __init__(self, function: Function, params: Sequence[Any], tasks: range) -> None:
        self._function, self._tasks, self._threads = function, len(tasks), function.threads
        self._rows = np.arange(len(tasks) * function.threads)
        self._first_thread = tasks.start * function.threads
        self._phases = np.zeros(len(self._rows), np.int64)
        self._values: dict[Node, Any] = dict(zip(function.params, params, strict=True))
        self._active = np.ones(len(self._rows), bool)
        self._copies: list[_Copy] = []
        self._committed = np.zeros(len(self._rows), np.int64)

    def run(self) -> None:
        try:
            with np.errstate(all="ignore"):
                self._run_region(self._function.body, self._active)
        except _LocatedError as error:
            raise KernelError(str(error)) from None

    def _run_region(self, region: list[Node], active: Rows) -> Rows:
        """Returns the threads that reached the end."""
        outer, self._active = self._active, active
        values = self._values
        for node in region if active.any() else ():
            operands = [values[arg] for arg in node.args]
            try:
                run = PURE.get(node.op) or getattr(self, f"run_{node.op}")
                values[node] = run(node, *operands)
            except _LocatedError:
                raise
            except KernelError as error:
                raise _LocatedError(f"{node.location}: in {self._function.name}, {error}") from None
            if node.op == "leave_unless" and not self._active.any():
                break
        survivors, self._active = self._active, outer
        return survivors

    def _column(self, value: Rows) -> Rows:
        """A scalar, with an entry for every thread."""
        return self._for_every_thread(value)[:, 0]

    def _for_every_thread(self, value: Rows) -> Rows:
        return value if len(value) == len(self._rows) else value.repeat(len(self._rows), axis=0)

    def run_task_id(self, node: Node) -> Rows:
        tasks = (self._first_thread + self._rows) // self._threads
        return tasks[:, None].astype(node.type.dtype.numpy)

    def run_thread_id(self, node: Node) -> Rows:
        return (self._rows % self._threads)[:, None].astype(node.type.dtype.numpy)

    def run_variable(self, node: Node, initial: Rows) -> list[Rows]:
        return [initial]

    def run_get(self, node: Node, cell: list[Rows]) -> Rows:
        return cell[0]

    def run_set(self, node: Node, cell: list[Rows], value: Rows) -> None:
        cell[0] = np.where(self._active[:, None], value, cell[0])

    def run_if(self, node: Node, condition: Rows) -> None:
        self._run_region(node.regions[0], self._active & condition[:, 0])
        self._run_region(node.regions[1], self._active & ~condition[:, 0])

    def run_loop(self, node: Node, start: Rows, stop: Rows, step: Rows) -> None:
        counter, running = start, self._active
        while (running := running & (counter < stop)[:, 0]).any():
            if (running & (step <= 0)[:, 0]).any():
                raise KernelError("a loop's step is not positive")
            self._values[node] = counter
            self._run_region(node.regions[0], running)
            counter = counter + step

    def run_repeat(self, node: Node) -> None:
        running = self._active
        while running.any():
            running = self._run_region(node.regions[0], running)

    def run_leave_unless(self, node: Node, condition: Rows) -> None:
        self._active = self._active & condition[:, 0]

    def _require_together(self, size: int, fault: str) -> None:
        groups = self._active.reshape(-1, size)
        if (groups.any(axis=1) != groups.all(axis=1)).any():
            raise KernelError(fault)

    def run_barrier(self, node: Node) -> None:
        self._require_together(self._threads, "only some of a task's threads reach this barrier")
        self._phases = self._phases + self._active

    def _require_warps(self, node: Node) -> None:
        if self._threads % WARP:
            raise KernelError(f"this {node.op} needs whole warps, not {self._threads} threads")
        self._require_together(WARP, f"only some of a warp's threads reach this {node.op}")

    def run_transpose(self, node: Node, words: Rows) -> Rows:
        self._require_warps(node)
        return matrices.transpose(self._for_every_thread(words))

    def run_mma(self, node: Node, *operands: Rows) -> Rows:
        self._require_warps(node)
        return matrices.multiply(*map(self._for_every_thread, operands))

    def run_warpgroup_mma(self, node: Node, pointer: Pointer, left: Rows, addend: Rows) -> Rows:
        if self._threads % WARPGROUP:
            raise KernelError(f"this {node.op} needs whole warpgroups, not {self._threads} threads")
        self._require_together(WARPGROUP, f"only some of a warpgroup reaches this {node.op}")
        (threads,) = self._active.nonzero()
        starts = self._column(pointer.offsets)[threads].reshape(-1, WARPGROUP)
        if (starts != starts[:, :1]).any() or (starts % 8).any():
            raise KernelError("a warpgroup's threads must all name one aligned matrix")
        depth, columns = 2 * left.shape[1], 2 * addend.shape[1]
        elements = np.tile(np.arange(depth * columns), len(starts))
        for reader in (0, WARPGROUP - 1):  # so that any thread's unordered write is a race
            rows = threads[reader::WARPGROUP].repeat(depth * columns)
            stored = pointer.space.read(self._touch(pointer, rows, elements))
        right = stored.astype(np.float64).reshape(len(starts), -1, columns, 8).swapaxes(1, 2)
        right = right.reshape(-1, columns, depth).repeat(WARPGROUP // WARP, axis=0)
        left, sums = self._for_every_thread(left), self._for_every_thread(addend).copy()
        sums[threads] = matrices.multiply_whole(left[threads], right, sums[threads])
        return sums

    def run_load_matrices(self, node: Node, pointer: Pointer) -> Rows:
        self._require_warps(node)
        (threads,) = self._active.nonzero()
        givers, columns = matrices.block_elements(*node.attr)
        starts = self._column(pointer.offsets)[threads].reshape(-1, WARP)[:, givers]
        if (starts % 8).any():
            raise KernelError(
                f"a matrix's row is misaligned, at offset {starts[starts % 8 > 0][0]}"
            )
        rows = threads.repeat(node.type.lanes)
        touch = self._touch(pointer, rows, 0)._replace(offsets=(starts + columns).ravel())
        loaded = np.zeros((len(self._rows), node.type.lanes), node.type.dtype.numpy)
        loaded[threads] = pointer.space.read(touch).reshape(len(threads), -1)
        return loaded

    def run_exchange(self, node: Node, value: Rows, lane: Rows) -> Rows:
        self._require_warps(node)
        sources = self._rows // WARP * WARP + self._column(lane) % WARP
        return np.asarray(self._column(value)[sources, None])

    def run_local(self, node: Node) -> Pointer:
        space = LocalSpace(node.type.dtype, node.attr[1], self._tasks, self._threads)
        return Pointer(space, np.zeros((1, 1), np.int64))

    def run_pointer(self, node: Node, *address_and_bounds: Rows) -> Pointer:
        space = AddressedSpace(node.type.dtype, *map(self._column, address_and_bounds))
        return Pointer(space, np.zeros((1, 1), np.int64))

    def run_offset(self, node: Node, pointer: Pointer, index: Rows) -> Pointer:
        return Pointer(pointer.space, pointer.offsets + index)

    def run_prefetch(self, node: Node, pointer: Pointer) -> None:
        """A hint, which may point anywhere."""

    def run_settle(self, node: Node, value: Rows) -> None:
        """A hint."""

    def _touch(self, pointer: Pointer, rows: Rows, lanes: Rows | int) -> Touch:
        offsets = self._column(pointer.offsets)[rows] + lanes
        return Touch(offsets, self._first_thread + rows, rows, self._phases[rows])

    def _access(self, access: Access, pointer: Pointer, guard: Rows | None) -> tuple[Touch, Rows]:
        """The elements that a load or store touches, and the lane of each."""
        touched = self._active[:, None].repeat(access.lanes, axis=1)
        if guard is not None:
            touched &= np.arange(access.lanes) < guard if access.counted else guard
        (places,) = touched.ravel().nonzero()  # several times faster than in two dimensions
        rows = places // access.lanes
        lanes = places - rows * access.lanes
        touch = self._touch(pointer, rows, lanes)
        if access.alignment > 1:
            excess = pointer.space.addresses(touch) & (access.alignment - 1)
            misaligned = (excess != 0) & (lanes == 0)
            if np.count_nonzero(misaligned):
                raise KernelError(
                    f"a {access.alignment}-byte access is misaligned, "
                    f"at offset {touch.offsets[misaligned][0]}"
                )
        return touch, lanes

    def run_load(self, node: Node, pointer: Pointer, guard: Rows | None = None) -> Rows:
        return self._load(node.attr, node.type.dtype, pointer, guard)

    def _load(self, access: Access, dtype: DType, pointer: Pointer, guard: Rows | None) -> Rows:
        touch, lanes = self._access(access, pointer, guard)
        values, shape = pointer.space.read(touch), (len(self._rows), access.lanes)
        if len(values) == shape[0] * shape[1]:
            return values.astype(dtype.numpy, copy=False).reshape(shape)
        loaded = np.zeros(shape, dtype.numpy)
        loaded.ravel()[touch.rows * access.lanes + lanes] = values
        return loaded

    def run_store(
        self, node: Node, pointer: Pointer, value: Rows, guard: Rows | None = None
    ) -> None:
        touch, lanes = self._access(node.attr, pointer, guard)
        pointer.space.write(touch, self._for_every_thread(value)[touch.rows, lanes])

    def run_move(self, node: Node, dest: Pointer, source: Pointer, count: Rows) -> None:
        counts = self._column(count) * self._active
        rows, lanes = self._rows.repeat(counts), np.concatenate([*map(np.arange, counts)])
        values = source.space.read(self._touch(source, rows, lanes))
        dest.space.write(self._touch(dest, rows, lanes), values)

    def run_copy(
        self, node: Node, dest: Pointer, source: Pointer, guard: Rows | None = None
    ) -> None:
        dtype = node.args[0].type.dtype
        access = Access(node.attr, node.attr * dtype.itemsize, guard is not None, False)
        touch, lanes = self._access(access, dest, None)
        values = self._load(access, dtype, source, guard)[touch.rows, lanes]
        dest.space.reserve(touch)
        self._copies.append(_Copy(dest.space, touch, values, self._committed[touch.rows]))

    run_cached_copy = run_copy

    def run_commit_copies(self, node: Node) -> None:
        self._committed += self._active

    def run_wait_for_copies(self, node: Node) -> None:
        copies, self._copies = self._copies, []
        for copy in copies:
            rows = copy.touch.rows
            due = self._active[rows] & (copy.groups < self._committed[rows] - node.attr)
            if due.any():
                space, touch, values, _ = copy.part(due)
                space.write(touch._replace(phases=self._phases[touch.rows]), values)
            if not due.all():
                self._copies.append(copy.part(~due))

    def run_atomic(self, node: Node, pointer: Pointer, value: Rows) -> Rows:
        (rows,) = self._active.nonzero()
        old = np.zeros((len(self._rows), 1), value.dtype)
        touch = self._touch(pointer, rows, 0)
        old[rows, 0] = pointer.space.atomic(node.attr, touch, self._column(value)[rows])
        return old

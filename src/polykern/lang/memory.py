"""Arrays inside a kernel: its arguments, and memory local to a task."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from polykern.core.dtypes import DType, i64
from polykern.core.views import ALIGNMENT, View
from polykern.ir.nodes import Access, Node, Type
from polykern.lang import arithmetic, vectors
from polykern.lang.control import Span
from polykern.lang.symbols import Holder
from polykern.lang.tracer import current, kernel_error
from polykern.lang.values import Condition, Index, Operand, Value, as_value, splat

Position: TypeAlias = "Value | int | Span"


@dataclass(frozen=True, eq=False)
class Array(Holder):
    """Strided memory. Sizes and strides are Python ints where pinned, else traced values.

    Indices are not wrapped or checked, except by the interpreter. Vectors run along the last
    axis, and are accessed lane by lane unless that axis is dense.
    """

    how_to_read = "read an array's elements with array.load(i, j)"

    _pointer: Node
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    _vector: int = 1

    @property
    def dtype(self) -> DType:
        return self._pointer.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, indices: Index | tuple[Index, ...]) -> Array:
        """The sub-array at these leading indices."""
        leading = indices if isinstance(indices, tuple) else (indices,)
        if any(isinstance(index, slice) for index in leading):
            raise kernel_error(
                "an array takes no slices; use .at(), or slice the view in the planner"
            )
        if len(leading) >= self.ndim:
            raise kernel_error("[] picks a sub-array; read an element with array.load(i, j)")
        rest = slice(len(leading), None)
        return Array(self._address(leading), self.shape[rest], self.strides[rest], self._vector)

    def __setitem__(self, indices: object, value: object) -> None:
        raise kernel_error("write an element with array.store(i, j, value)")

    def __len__(self) -> int:
        raise kernel_error("len() cannot give a traced size; write array.shape[0]")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Any:
        raise kernel_error("loop over an array with `for i in kl.loop(array.shape[0])`")

    def at(self, *indices: Index) -> Array:
        """The same axes, counted from another origin, which may lie outside the array."""
        return Array(self._address(indices), self.shape, self.strides, self._vector)

    def permute(self, *axes: int) -> Array:
        shape, strides = (tuple(of[axis] for axis in axes) for of in (self.shape, self.strides))
        return Array(self._pointer, shape, strides, self._vector * (axes[-1] == self.ndim - 1) or 1)

    def restride(self, shape: Sequence[Index], strides: Sequence[Index], aligned: int = 1) -> Array:
        """Other axes from the same origin. `aligned` makes the same promise as `View.aligned`."""
        vector = math.gcd(aligned, ALIGNMENT // self.dtype.itemsize)
        return Array(self._pointer, tuple(shape), tuple(strides), vector)

    def pointer(self, *indices: Index) -> Node:
        """An element's address, for the language's own instructions."""
        self._check_rank(indices)
        return self._address(indices)

    def access_lanes(self, lanes: int) -> int:
        """How many lanes of a vector one of a GPU's accesses takes."""
        stride = self.strides[-1] if self.strides else 0
        return math.gcd(lanes, self._vector) if isinstance(stride, int) and stride == 1 else 1

    def load(
        self,
        *indices: Position,
        lanes: int = 1,
        mask: Condition = True,
        fill: Operand | None = None,
    ) -> Value:
        """Read `lanes` elements, or a Span's, or one for each lane of a vector index.

        Nothing is read where `mask` is false or past a Span's length: `fill`, or zero, stands in.
        """
        tracer = current()
        pieces, span = self._pieces(indices, lanes, mask)
        loaded = vectors.concat(
            [Value(tracer.emit("load", at, *guard, attr=access)) for at, guard, access in pieces]
        )
        if fill is None:
            return loaded
        return arithmetic.where(span.mask & mask, loaded, fill)

    def store(self, *indices_and_value: Any, mask: Condition = True) -> None:
        """`array.store(i, j, value)` writes a scalar or vector of the array's dtype."""
        tracer = current()
        value = as_value(indices_and_value[-1], self.dtype)
        pieces, span = self._pieces(indices_and_value[:-1], value.lanes, mask)
        value, lane = splat(value, span.lanes), 0
        tracer.function.written.add(self._pointer.root)
        for at, guard, access in pieces:
            tracer.emit("store", at, value[lane : lane + access.lanes].node, *guard, attr=access)
            lane += access.lanes

    def prefetch(self, *indices: Index) -> None:
        """Start fetching this element's cache line, where the target can. Any index is safe."""
        target = current().target
        in_argument = self._pointer.type.holder == "global"
        if target.model == "simd" or (in_argument and "prefetch" in target.features):
            current().emit("prefetch", self._address(indices))

    def atomic(self, kind: str, *indices_and_value: Any) -> Value:
        """Combine an integer into an element by "add", "min" or "max", and return the old one."""
        tracer = current()
        value = as_value(indices_and_value[-1], self.dtype)
        tracer.function.written.add(self._pointer.root)
        at = self.pointer(*indices_and_value[:-1])
        return Value(tracer.emit("atomic", at, value.node, attr=kind))

    def _check_rank(self, indices: Sequence[Position]) -> None:
        if len(indices) != self.ndim:
            raise kernel_error(f"the array has {self.ndim} axes, but got {len(indices)} indices")

    def _address(self, indices: Sequence[Index]) -> Node:
        tracer = current()
        pointer, fixed = self._pointer, 0
        for index, stride in zip(indices, self.strides, strict=False):
            if isinstance(index, int) and (index == 0 or isinstance(stride, int)):
                fixed += index and index * stride
            elif isinstance(index, int) or (isinstance(index, Value) and index.dtype.is_integer):
                wide = stride.dtype if isinstance(stride, Value) else tracer.index
                step = as_value(index, wide).to(wide) * stride
                pointer = tracer.emit("offset", pointer, step.node)
            else:
                raise kernel_error(f"an index must be an integer, got {index!r}")
        # Constants go last, where they become an instruction's immediate offset.
        return tracer.emit("offset", pointer, as_value(fixed, i64).node) if fixed else pointer

    def _pieces(
        self, indices: Sequence[Any], lanes: int, mask: Condition
    ) -> tuple[list[tuple[Node, list[Node], Access]], Span]:
        """Split an access into those that the target has: (address, guard, access) for each."""
        self._check_rank(indices)
        last = indices[-1] if indices else 0
        span = last if isinstance(last, Span) else Span(last, lanes)
        starts = (*indices[:-1], span.start)
        on_gpu, itemsize = current().target.model == "simt", self.dtype.itemsize

        def piece(at: Node, width: int, guard: Condition) -> tuple[Node, list[Node], Access]:
            guards = [] if guard is True else [as_value(guard).node]
            return at, guards, Access(width, width * itemsize if on_gpu else 1, bool(guards), False)

        def lane_of(operand: Any, lane: int) -> Any:
            return operand[lane] if isinstance(operand, Value) and operand.lanes > 1 else operand

        gathered = max((index.lanes for index in starts if isinstance(index, Value)), default=1)
        if gathered > 1:
            return [
                piece(self._address([lane_of(i, lane) for i in starts]), 1, lane_of(mask, lane))
                for lane in range(gathered)
            ], Span(0, gathered)

        origin = self.at(*starts)
        stride = self.strides[-1] if self.strides else 0
        whole = isinstance(stride, int) and stride == 1 and lane_of(mask, 0) is mask
        if whole and span.length is not None and not on_gpu and span.lanes > 1:
            count = arithmetic.where(mask, span.length, 0).node
            return [(origin._pointer, [count], Access(span.lanes, 1, False, True))], span
        width = 1
        if whole and span.length is None:
            width = self.access_lanes(span.lanes) if on_gpu else span.lanes
        pieces = []
        for lane in range(0, span.lanes, width):
            guard = lane_of(mask, lane) & (span.length is None or lane < span.length)
            pieces.append(piece(origin._address((*[0] * (self.ndim - 1), lane)), width, guard))
        return pieces, span


In = Array
"""Annotates an array that a kernel reads."""
Out = Array
"""Annotates an array that a kernel writes."""


def local(dtype: DType, *shape: int, aligned: int = 1) -> Array:
    """Uninitialised memory for one task: its stack on a CPU, shared by its threads on a GPU.

    `aligned` makes the same promise as `View.aligned`.
    """
    if not shape or not all(isinstance(size, int) and size > 0 for size in shape):
        raise kernel_error(f"kl.local needs positive compile-time sizes, got {shape}")
    layout = View.dense("", dtype, shape).aligned(aligned)
    pointer = current().emit("local", attr=(Type(dtype, 1, "local"), layout.size))
    return Array(pointer, layout.shape, layout.strides, layout.vector)


def array_at(
    address: Value, dtype: DType, shape: Sequence[Index], strides: Sequence[Index], aligned: int = 1
) -> Array:
    """A read-only array at an int64 address, for kernels that take a table of many arrays."""
    wide = [s.to(i64) if isinstance(s, Value) else s for s in strides]
    low, high = as_value(0, i64), as_value(1, i64)
    for size, stride in zip(shape, wide, strict=True):
        reach = (as_value(size, i64).to(i64) - 1) * stride
        low, high = low + arithmetic.minimum(reach, 0), high + arithmetic.maximum(reach, 0)
    pointer = current().emit("pointer", address.node, low.node, high.node, attr=dtype)
    return Array(pointer, tuple(shape), tuple(wide), aligned)

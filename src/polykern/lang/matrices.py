"""Small matrices that the 32 threads of a warp hold between them, and multiply on tensor cores.

Everything is made of 8x8 blocks. Thread t holds two lanes of each block: columns 2 * (t % 4) and
the next, of row t // 4.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass

from polykern.core.targets import WARP
from polykern.lang import arithmetic
from polykern.lang.memory import Array
from polykern.lang.parallel import thread_id
from polykern.lang.tracer import current, kernel_error
from polykern.lang.values import Index, Value, apply


def load_matrices(array: Array, *indices: Index, count: int, transposed: bool = False) -> Value:
    """1, 2 or 4 blocks of a 16-bit local array. The whole warp must take part.

    Thread 8 * b + r gives the indices of row r of block b: eight adjacent elements, aligned.
    """
    form = operator.index(count), bool(transposed)
    return Value(current().emit("load_matrices", array.pointer(*indices), attr=form))


def mma(left: Value, right: Value, addend: Value) -> Value:
    """left @ right.T + addend, in float32, for matrices of 16 x K, 8 x K and 16 x 8.

    K is 8 or 16, and blocks are listed down and then across. The whole warp must take part. The
    products are exact, but the device may truncate their sum.
    """
    return apply("mma", left, right, addend)


def dot_pairs(left: Value, right: Value, addend: Value) -> Value:
    """For a CPU with the feature "bfloat16": each of 16 float32s, plus the products of two lanes.

    Subnormal operands and results count as zero.
    """
    return apply("dot_pairs", left, right, addend)


def warpgroup_mma(left: Value, right: Array, addend: Value) -> Value:
    """`mma` for 16 x K, N x K and 16 x N, by four warps that share `right` in local memory.

    `right` is (K / 8, N, 8) with no gaps, and was written before a barrier. K is a multiple of 16,
    and N one of 8 up to 256. All 128 threads, counted from a multiple of that, must take part.
    """
    depth, columns = 2 * left.lanes, 2 * addend.lanes
    if right.shape[1:] != (columns, 8) or right.strides != (8 * columns, 8, 1):
        wanted = depth // 8, columns, 8
        raise kernel_error(f"kl.warpgroup_mma needs a dense array of {wanted}, got {right.shape}")
    return Value(current().emit("warpgroup_mma", right.pointer(0, 0, 0), left.node, addend.node))


def transposed(word: Value) -> Value:
    """An 8x8 block of 16-bit elements, two to a uint32, turned. The whole warp must take part."""
    return apply("transpose", word)


@dataclass(frozen=True)
class Fragment:
    """The layout of an operand or result of `mma`: which of its elements each thread has.

    In `Fragment(16, 8)`, thread 5 has `place(0)` = (1, 2), then (1, 3), (9, 2) and (9, 3). With
    `transposed`, shared memory holds the matrix column by column.
    """

    rows: int
    columns: int
    transposed: bool = False

    def __post_init__(self) -> None:
        if not {self.rows, self.columns} <= {8, 16}:
            raise kernel_error(f"a fragment has 8 or 16 rows and columns, got {self}")

    def place(self, lane: Index = 0) -> tuple[Value, Value]:
        """The row and column of one lane of this thread's vector."""
        row, pair = arithmetic.divmod(arithmetic.divmod(thread_id(), WARP)[1], 4)
        across, down, step = arithmetic.unravel(lane, None, self.rows // 8, 2)
        return row + 8 * down, 2 * pair + (8 * across + step)

    def address(self) -> tuple[Value, Value]:
        """In the matrix as it is stored, the first of the eight elements that this thread names."""
        _, across, down, row = arithmetic.unravel(
            thread_id(), None, self.columns // 8, self.rows // 8, 8
        )
        return (row + 8 * across, 8 * down) if self.transposed else (row + 8 * down, 8 * across)

    def load(self, array: Array, *indices: Index) -> Value:
        """This thread's lanes. The indices are those of its `address`."""
        count = self.rows * self.columns // 64
        return load_matrices(array, *indices, count=count, transposed=self.transposed)

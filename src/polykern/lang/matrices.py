"""Small matrices that the 32 threads of a warp hold between them, and multiply on tensor cores.

Everything is made of 8x8 blocks. Thread t holds two lanes of each block: columns 2 * (t % 4) and
the next, of row t // 4.
"""

from __future__ import annotations

import operator

from polykern.lang.memory import Array
from polykern.lang.tracer import current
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

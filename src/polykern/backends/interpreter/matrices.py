"""The warp's matrix instructions in NumPy. `lang/matrices.py` says which thread holds what."""

from __future__ import annotations

import functools

import numpy as np

from polykern.backends.interpreter.arithmetic import Rows
from polykern.core.targets import WARP


@functools.cache
def block_elements(count: int, transposed: bool) -> tuple[Rows, Rows]:
    """For each thread of a warp and each lane: the thread that names its row, and its column."""
    thread, lane = np.ogrid[:WARP, : 2 * count]
    row, column = np.broadcast_arrays(thread // 4, 2 * (thread % 4) + lane % 2)
    if transposed:
        row, column = column, row
    return 8 * (lane // 2) + row, column


def _assembled(fragments: Rows, height: int) -> Rows:
    """Each warp's matrix, `height` blocks high."""
    blocks = fragments.astype(np.float64).reshape(len(fragments) // WARP, 8, 4, -1, height, 2)
    return blocks.transpose(0, 4, 1, 3, 2, 5).reshape(len(blocks), 8 * height, -1)


def multiply(left: Rows, right: Rows, addend: Rows) -> Rows:
    """The sum is truncated, as on the devices, so that a long chain shows its drift here too."""
    return multiply_whole(left, _assembled(right, 1), addend)


def multiply_whole(left: Rows, right: Rows, addend: Rows) -> Rows:
    """`right` has a whole matrix for each warp."""
    exact = _assembled(left, 2) @ right.transpose(0, 2, 1) + _assembled(addend, 2)
    nearest = exact.astype(np.float32)
    too_far = np.isfinite(nearest) & (np.abs(nearest) > np.abs(exact))
    truncated: Rows = (nearest.view(np.uint32) - too_far).view(np.float32)
    return (
        truncated.reshape(len(exact), 2, 8, -1, 4, 2)
        .transpose(0, 2, 4, 3, 1, 5)
        .reshape(addend.shape)
    )


def transpose(words: Rows) -> Rows:
    blocks = np.ascontiguousarray(words).view(np.uint16).reshape(-1, 8, 8)
    return blocks.transpose(0, 2, 1).reshape(-1, 2).copy().view(np.uint32)

"""Many arrays in one allocation, since each takes the host as long as half a launch."""

from __future__ import annotations

from polykern.core.dtypes import DType, i64
from polykern.core.integers import round_up
from polykern.core.views import ALIGNMENT, View


class Scratch:
    def __init__(self) -> None:
        self._bytes = 0

    def take(self, dtype: DType, *shape: int) -> View:
        dense = View.dense("scratch", dtype, shape)
        view = dense.restride(dense.shape, dense.strides, self._bytes // dtype.itemsize)
        self._bytes += round_up(view.nbytes, ALIGNMENT)
        return view

    def whole(self) -> View:
        return View.dense("scratch", i64, [self._bytes // 8])

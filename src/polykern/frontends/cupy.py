"""Operators on CuPy arrays: on their device, with its current stream and CuPy's allocator."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from polykern.backends.cuda import graphs
from polykern.core.views import ALIGNMENT
from polykern.frontends.strided import StridedFrontend
from polykern.runtime.frontend import Prepared
from polykern.runtime.operators import Operator

_KIND = "rocm" if cupy.cuda.runtime.is_hip else "cuda"
_LAUNCHES_PER_SWEEP = 64

_launches = itertools.count()


class CupyFrontend(StridedFrontend):
    name = "CuPy"
    array_types = (cupy.ndarray,)

    def addressable(self, op: Operator, position: int, array: Any) -> Any:
        """A GPU faults on a misaligned element, as a packed record's field is. Those are copied."""
        size = array.itemsize or 1
        off_grid = math.gcd(*array.strides) % size or array.data.ptr % math.gcd(size, ALIGNMENT)
        if not array.dtype.isnative:
            name = op.argument_name(position)
            raise TypeError(f"{op.name}: {name} must be in native byte order, got {array.dtype}")
        if not off_grid:
            return array
        with array.device:
            aligned = cupy.empty(array.shape, array.dtype)
        self.copy_back(aligned, array)
        return aligned

    def launch(self, prepared: Prepared, values: list[Any], arguments: list[Any]) -> list[Any]:
        if cupy.cuda.runtime.getDevice() != prepared.gpu:
            with cupy.cuda.Device(prepared.gpu):
                return self.launch(prepared, values, arguments)
        arrays = []
        for shape, dtype, axes in prepared.allocations:
            allocated = cupy.ndarray(shape, dtype)
            values.append(allocated.data.ptr)
            arrays.append(allocated if axes is None else allocated.transpose(axes))
        stream = cupy.cuda.get_current_stream(prepared.gpu)
        _keep_if_captured(stream, arguments, arrays, prepared.tables)
        prepared.run(values + prepared.table_addresses, stream.ptr)
        return arrays

    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        plain, facts = super().locate(op, arrays)
        _keep_if_captured(cupy.cuda.get_current_stream(plain[0].data.device_id), plain)
        return plain, facts

    def copy_back(self, original: Any, written: Any) -> None:
        with original.device:
            _as_bytes(original)[...] = _as_bytes(written)

    def owns(self, argument: object) -> bool:
        return isinstance(argument, cupy.ndarray)

    def device(self, array: Any) -> tuple[str, int]:
        return _KIND, array.data.device_id

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def from_host(self, array: np.ndarray[Any, Any], like: Any, *, wait: bool = True) -> Any:
        with like.device:
            if not _is_capturing(cupy.cuda.get_current_stream()):
                return cupy.asarray(array, order="C", blocking=wait)
            with cupy.cuda.Stream(non_blocking=True):  # a graph cannot hold a copy from the host
                return cupy.asarray(array, order="C", blocking=True)

    def to_host(self, array: Any) -> np.ndarray[Any, Any]:
        with array.device:
            return np.asarray(array.get(order="A"))

    def trial_stream(self, like: Any) -> int | None:
        stream = cupy.cuda.get_current_stream(like.data.device_id)
        return None if stream.is_capturing() else int(stream.ptr)

    def random_seed(self, like: Any) -> Any:
        """A float's bits, because drawing an integer would wait for the GPU."""
        with like.device:
            if _is_capturing(cupy.cuda.get_current_stream()):
                raise ValueError(
                    "a call in a CuPy graph needs a seed, or it could draw the same at every "
                    "replay; pass an array as seed=, and change it between replays"
                )
            return cupy.random.random(1).view(np.int64)


def _is_capturing(stream: Any) -> bool:
    return bool(stream.ptr and stream.is_capturing())


def _keep_if_captured(stream: Any, *lists: Sequence[Any]) -> None:
    """A graph holds only addresses, and CuPy's pool would hand their memory out again."""
    if _is_capturing(stream):
        graphs.keep(stream.ptr, [array for arrays in lists for array in arrays])
    elif graphs.HELD and next(_launches) % _LAUNCHES_PER_SWEEP == 0:
        graphs.release_finished()


def _as_bytes(array: Any) -> Any:
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return cupy.ndarray(shape, np.uint8, array.data, strides)


FRONTEND = CupyFrontend()

"""NVIDIA's driver: devices, assembling PTX, loading code and launching it."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from polykern.core.errors import DeviceError
from polykern.runtime.backend import Runner, Step

# The tags in cuLaunchKernel's `extra` list.
_PARAMETER_BUFFER, _PARAMETER_SIZE, _END = 1, 2, 0
_MOST_BLOCKS = (1 << 31) - 1


@functools.cache
def api() -> Any:
    try:
        from cuda.bindings import driver  # an optional dependency
    except ImportError as error:
        raise DeviceError(
            "NVIDIA GPUs need cuda-bindings: install polykern's cuda extra"
        ) from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(f"no NVIDIA driver could be loaded: {error}") from error
    if status:
        raise DeviceError(f"the NVIDIA driver did not start: {status.name}")
    return driver


def checked(name: str, *arguments: Any) -> Any:
    """Call a driver function, and return its one result or a list of them."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed: {status.name}")
    return results[0] if len(results) == 1 else results


class Device:
    """A GPU's primary context, which is the one that PyTorch and CuPy use."""

    def __init__(self, number: int) -> None:
        self._handle = checked("cuDeviceGet", number)
        self.name: str = checked("cuDeviceGetName", 128, self._handle).split(b"\0")[0].decode()
        self.driver_version: int = checked("cuDriverGetVersion")
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        self.capability = 10 * major + minor
        self.memory_bytes = int(checked("cuDeviceTotalMem", self._handle))
        self.processors = self._attribute("MULTIPROCESSOR_COUNT")

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked("cuDeviceGetAttribute", attribute, self._handle))

    @functools.cached_property
    def _context(self) -> Any:
        return checked("cuDevicePrimaryCtxRetain", self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        checked("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            checked("cuCtxPopCurrent")

    def assemble(self, ptx: str) -> bytes:
        """Machine code, which unlike PTX loads with no further compiling."""
        source, kind = ptx.encode() + b"\0", api().CUjitInputType.CU_JIT_INPUT_PTX
        with self.current():
            link = checked("cuLinkCreate", 0, [], [])
            try:
                checked("cuLinkAddData", link, kind, source, len(source), b"kernel", 0, [], [])
                address, size = checked("cuLinkComplete", link)
                return ctypes.string_at(int(address), size)
            finally:
                checked("cuLinkDestroy", link)

    def load(self, code: bytes, name: str) -> Any:
        with self.current():
            return checked("cuModuleGetFunction", checked("cuModuleLoadData", code), name.encode())

    def launcher(self, kernel: Any, step: Step) -> Runner:
        """Lay out the parameters once, so that a launch only fills in the addresses."""
        function, blocks, places, numbers = step
        if blocks > _MOST_BLOCKS:
            raise ValueError(f"{function.name} needs {blocks} blocks; a GPU takes {_MOST_BLOCKS}")
        parameters = ctypes.create_string_buffer(8 * len(function.params))
        struct.pack_into(step.slot_codes, parameters, 0, *[0] * len(places), *numbers)
        fill = struct.Struct(step.slot_codes[: len(places)]).pack_into
        size = ctypes.c_size_t(len(parameters))
        extra = (ctypes.c_void_p * 5)(
            _PARAMETER_BUFFER,
            ctypes.addressof(parameters),
            _PARAMETER_SIZE,
            ctypes.addressof(size),
            _END,
        )
        extra.size = size  # type: ignore[attr-defined]  # keeps it alive
        launch, current_context = api().cuLaunchKernel, api().cuCtxGetCurrent
        context, threads, filling = int(self._context), function.threads, threading.Lock()
        address_of = ctypes.addressof

        def run(values: list[Any], stream: int) -> None:
            if int(current_context()[1]) != context:
                with self.current():
                    return run(values, stream)
            with filling:
                fill(parameters, 0, *[values[place] for place in places])
                (status,) = launch(
                    kernel, blocks, 1, 1, threads, 1, 1, 0, stream, 0, address_of(extra)
                )
            if status:
                raise DeviceError(f"launching {function.name} failed: {status.name}")
            return None

        return run

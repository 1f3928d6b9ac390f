"""NVIDIA's driver: devices, assembling PTX, loading code and launching it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from polykern.backends.cuda import launches, runners
from polykern.backends.cuda.emitter import dynamic_bytes
from polykern.core.errors import DeviceError
from polykern.core.targets import cuda_target
from polykern.ir.nodes import Function
from polykern.runtime.backend import Runner, Step

_API_VERSION = 12000
_CAPTURES_OVERLAP = 12030  # an older driver cannot put an overlapped launch in a graph
_LEGACY_DEFAULT_STREAM = 1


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
        major, minor = (
            self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
        )
        self.capability = 10 * major + minor
        self.memory_bytes = int(checked("cuDeviceTotalMem", self._handle))
        self.target = cuda_target(self.capability, self._attribute("MULTIPROCESSOR_COUNT"))
        is_recent = checked("cuDriverGetVersion") >= _CAPTURES_OVERLAP
        self._overlaps = is_recent and "overlap" in self.target.features
        self._fixed: dict[Function, launches.Fixed] = {}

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
        def fail(status: int) -> None:
            reason = api().CUresult(status).name
            raise DeviceError(f"launching {step.function.name} failed: {reason}")

        return runners.runner(self.fixed(kernel, step), step, fail)

    def fixed(self, kernel: Any, step: Step) -> launches.Fixed:
        if step.function not in self._fixed:
            self._fixed[step.function] = self._make_ready(kernel, step.function)
        return self._fixed[step.function]

    def _make_ready(self, kernel: Any, function: Function) -> launches.Fixed:
        if size := dynamic_bytes(function):
            limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            with self.current():
                checked("cuFuncSetAttribute", kernel, limit, size)
        return launches.Fixed(*_launch_functions(), int(self._context), int(kernel), self._overlaps)


@functools.cache
def _launch_functions() -> tuple[int, int, int, int]:
    names = b"cuCtxGetCurrent", b"cuCtxPushCurrent", b"cuCtxPopCurrent", b"cuLaunchKernelEx"
    get, push, pop, launch = (
        int(checked("cuGetProcAddress", name, _API_VERSION, _LEGACY_DEFAULT_STREAM)[0])
        for name in names
    )
    if not all((get, push, pop, launch)):
        raise DeviceError("the NVIDIA driver is too old: polykern needs one for CUDA 12 or later")
    return get, push, pop, launch

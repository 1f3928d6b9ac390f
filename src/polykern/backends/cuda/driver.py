"""NVIDIA's driver: devices, assembling PTX, loading code and launching it."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from polykern.backends.cuda import launches, runners
from polykern.backends.cuda.emitter import dynamic_bytes, entry_name
from polykern.backends.cuda.ptx import is_for_hopper_alone
from polykern.core.errors import DeviceError
from polykern.core.targets import cuda_target
from polykern.ir.nodes import Function
from polykern.runtime.backend import Step

_API_VERSION = 12000
_CAPTURES_OVERLAP = 12030  # an older driver cannot put an overlapped launch in a graph
_LONG_PARAMETERS = 12010  # an older driver takes 4,096 bytes of them
_LEGACY_STREAM = 1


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
        version = checked("cuDriverGetVersion")
        self._overlaps = version >= _CAPTURES_OVERLAP and "overlap" in self.target.features
        self._parameter_bytes = sys.maxsize if version >= _LONG_PARAMETERS else 4096
        self._libraries: dict[int, tuple[weakref.ref[launches.Kernel], Any, ctypes.c_int32]] = {}
        self._unused: list[weakref.ref[launches.Kernel]] = []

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
        options = {}
        if is_for_hopper_alone(ptx):
            options[api().CUjit_option.CU_JIT_TARGET] = api().CUjit_target.CU_TARGET_COMPUTE_90A
        with self.current():
            link = checked("cuLinkCreate", len(options), [*options], [*options.values()])
            try:
                checked("cuLinkAddData", link, kind, source, len(source), b"kernel", 0, [], [])
                address, size = checked("cuLinkComplete", link)
                return ctypes.string_at(int(address), size)
            finally:
                checked("cuLinkDestroy", link)

    def load(self, code: bytes, function: Function) -> launches.Kernel:
        """As a library, which unlike a module serves every context of the device."""
        if 8 * len(function.params) > self._parameter_bytes:
            raise DeviceError(
                f"{function.name} takes {len(function.params)} addresses, sizes, strides and "
                f"numbers, but this driver allows {self._parameter_bytes // 8}; pass fewer arrays"
            )
        with self.current():
            if self._unused:
                self._unload_unused()
            library = checked("cuLibraryLoadData", code, None, None, 0, None, None, 0)
            handle = checked("cuLibraryGetKernel", library, entry_name(function).encode())
            if size := dynamic_bytes(function):
                limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked("cuKernelSetAttribute", limit, size, handle, self._handle)
            in_primary = checked("cuKernelGetFunction", handle)
        captured = ctypes.c_int32()
        fixed = launches.Fixed(
            _functions(),
            device=int(self._handle),
            context=int(self._context),
            function=int(in_primary),
            kernel=int(handle),
            captured=ctypes.addressof(captured),
            overlaps=self._overlaps,
        )
        kernel = launches.Kernel(fixed)
        watcher = weakref.ref(kernel, self._unused.append)
        self._libraries[id(watcher)] = watcher, library, captured
        return kernel

    def _unload_unused(self) -> None:
        """The driver waits for queued launches. A graph's kernels stay: it may yet be replayed."""
        with _despite_captures():
            while self._unused:
                _, library, captured = self._libraries.pop(id(self._unused.pop()))
                if not captured.value:
                    checked("cuLibraryUnload", library)


@contextmanager
def _despite_captures() -> Iterator[None]:
    """By default, a call that may wait for the GPU would end any thread's capture of a graph."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        checked("cuThreadExchangeStreamCaptureMode", previous)


def launcher(kernel: launches.Kernel, step: Step, *, is_sized: bool = False) -> Any:
    fail = functools.partial(_fail, step.function.name)
    return runners.runner(kernel, step, fail, is_sized=is_sized)


def _fail(name: str, status: int) -> None:
    raise DeviceError(f"launching {name} failed: {api().CUresult(status).name}")


@functools.cache
def _functions() -> launches.Driver:
    names = (
        "CtxGetCurrent CtxGetDevice CtxPushCurrent CtxPopCurrent StreamIsCapturing LaunchKernelEx"
    )
    addresses = [
        int(checked("cuGetProcAddress", f"cu{name}".encode(), _API_VERSION, _LEGACY_STREAM)[0])
        for name in names.split()
    ]
    if not all(addresses):
        raise DeviceError("the NVIDIA driver is too old: polykern needs one for CUDA 12 or later")
    return launches.Driver(*addresses)

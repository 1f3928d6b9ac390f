"""OpenCL devices: what each can run, and building kernels for it."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyopencl as cl

from polykern import DeviceError, Target
from polykern.devices import CompilingBackend, Function, Memory, Runner, Step

from . import launches, pocl
from .emitter import entry_name
from .lockstep import LockstepEmitter, working_bytes

_MOST_THREADS = 1024
_USUAL_THREADS = 256
_MOST_LOCAL_BYTES = 48 << 10  # planners' tiles are made for this much

_EXTENSIONS = {
    "cl_khr_fp64": "float64",
    "cl_khr_int64_base_atomics": "64-bit atomic addition",
    "cl_khr_int64_extended_atomics": "64-bit atomic min and max",
}

_devices: list[cl.Device] = []
_numbering = threading.Lock()


class Limits(NamedTuple):
    threads: int
    local_bytes: int
    parameter_bytes: int
    extensions: frozenset[str]

    @classmethod
    def of(cls, device: cl.Device) -> Limits:
        threads = min(device.max_work_group_size, device.max_work_item_sizes[0], _MOST_THREADS)
        extensions = frozenset(device.extensions.split())
        return cls(threads, device.local_mem_size, device.max_parameter_size, extensions)

    def refusal(self, function: Function) -> str | None:
        """Why a device with these limits cannot run a kernel, if it cannot."""
        if unknown := LockstepEmitter.unknown_operations(function):
            return f"OpenCL has no {min(unknown)} operation"
        emitter = LockstepEmitter(function)
        emitter.source()
        if lacking := emitter.extensions - self.extensions:
            return f"the device has no {_EXTENSIONS[min(lacking)]}"
        for what, needed, most in (
            ("local memory", emitter.local_bytes, self.local_bytes),
            ("parameters", emitter.parameters.nbytes, self.parameter_bytes),
        ):
            if needed > most:
                return f"it takes {needed} bytes of {what}, and the device allows {most}"
        return None


class OpenCLBackend(CompilingBackend):
    """One device, in any number of contexts."""

    def __init__(self, device: cl.Device, limits: Limits) -> None:
        super().__init__()
        self._device, self._limits = device, limits
        # Asking PoCL for a binary triples the time of a compile. It has a cache of its own.
        self._keeps_source = device.platform.name == pocl.PLATFORM
        self._emitter = pocl.PoclEmitter if self._keeps_source else LockstepEmitter
        local_bytes = min(limits.local_bytes - working_bytes(_USUAL_THREADS), _MOST_LOCAL_BYTES)
        self.target = Target(
            device.name.strip(),
            "opencl",
            "simt",
            vector_bytes=16,
            registers=255,
            local_bytes=local_bytes,
            features=frozenset({"float16"}),
            processors=device.max_compute_units,
            threads=limits.threads,
            refusal=functools.lru_cache(256)(self._refusal),
        )
        single = device.single_fp_config
        rounds = single & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds)]
        lacks = [what for name, what in _EXTENSIONS.items() if name not in limits.extensions]
        lacks += ["correctly rounded float32 division"] * (not rounds)
        lacks += ["float32 subnormals"] * (not single & cl.device_fp_config.DENORM)
        self.description = f"{self.target.name}, {device.platform.name}"
        self.description += f"; lacks {', '.join(lacks)}" * bool(lacks)

    def _refusal(self, function: Function) -> str | None:
        if reason := self._limits.refusal(function):
            return reason
        most = self._most_threads(function)
        if function.threads > most:
            return f"it needs {function.threads} threads, and its registers leave room for {most}"
        return None

    def _most_threads(self, function: Function) -> int:
        """A kernel's own limit, which only building it tells.

        On PoCL's CPUs it is the device's. NVIDIA's driver answers 256 for every kernel, but fits
        the registers to the size that the source requires.
        """
        is_pocl_cpu = self._keeps_source and self._device.type & cl.device_type.CPU
        if is_pocl_cpu or self._device.platform.name == "NVIDIA CUDA":
            return self._limits.threads
        kernel = self.entry(function).built_for(own_context(self._device))
        question = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return int(kernel.get_work_group_info(question, self._device))

    @property
    def memory_bytes(self) -> int:
        return int(self._device.global_mem_size)

    @property
    def compiler(self) -> str:
        device = self._device
        return f"{device.platform.version}, {device.driver_version}, {self._options}"

    def forms(self, function: Function) -> dict[str, Callable[[], str]]:
        return {"source": self._emitter(function).source}

    def compile(self, function: Function) -> bytes:
        source = self._emitter(function).source()
        if self._keeps_source:
            return source.encode()
        program = self._build(function, cl.Program(own_context(self._device), source))
        return bytes(program.binaries[0])

    def load(self, function: Function, code: bytes) -> launches.Kernel:
        def build(context: cl.Context) -> cl.Kernel:
            given = [code.decode()] if self._keeps_source else [[self._device], [code]]
            program = cl.Program(context, *given)
            return cl.Kernel(self._build(function, program), entry_name(function))

        return launches.Kernel(function, build)

    def _build(self, function: Function, program: Any) -> Any:
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                # polykern's cache stands in for pyopencl's.
                return program.build(self._options, [self._device], cache_dir=False)
        except cl.Error as error:
            raise DeviceError(f"building {function.name} for OpenCL failed: {error}") from error

    def bind(self, steps: Sequence[Step], memory: Memory) -> Runner:
        return launches.runner([(step, self.entry(step.function)) for step in steps])


@functools.cache
def own_context(device: cl.Device) -> cl.Context:
    return cl.Context([device])


def number_of(device: cl.Device) -> int:
    """Devices are numbered as they are met, so that a call starts no other vendor's driver."""
    with _numbering:
        if device not in _devices:
            _devices.append(device)
        return _devices.index(device)


def device_count() -> int:
    for platform in _unless_none(cl.get_platforms):
        for device in _unless_none(platform.get_devices):
            number_of(device)
    return len(_devices)


def _unless_none(listing: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """OpenCL reports an empty list as an error."""
    try:
        return listing()
    except cl.Error:
        return []


def numbered(number: int) -> cl.Device:
    if number >= len(_devices) and number >= device_count():
        found = f"{len(_devices)} devices" if _devices else "no driver with a device"
        raise DeviceError(f"OpenCL found {found}")
    return _devices[number]


def open_device(number: int) -> OpenCLBackend:
    device = numbered(number)
    return OpenCLBackend(device, Limits.of(device))

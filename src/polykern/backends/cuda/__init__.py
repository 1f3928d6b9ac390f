"""The CUDA back end: PTX from LLVM, assembled and launched by the driver alone."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from polykern.backends.cuda import driver, images, launches, ptx
from polykern.core.errors import DeviceError, NoKernelError
from polykern.ir.nodes import Function
from polykern.runtime.backend import Memory, Runner, SizedRunner, Step


class CudaBackend(images.ImageMaker):
    def __init__(self, number: int) -> None:
        self._device = device = driver.Device(number)
        if device.capability < ptx.OLDEST_CAPABILITY:
            raise NoKernelError(
                f"{device.name} is sm_{device.capability}; polykern has kernels for cpu, "
                f"and for cuda from sm_{ptx.OLDEST_CAPABILITY}"
            )
        super().__init__(device.target)
        self.description = f"{device.name}, {self.target.name}"

    @property
    def memory_bytes(self) -> int:
        return self._device.memory_bytes

    def assemble(self, text: str) -> bytes:
        return self._device.assemble(text)

    def load(self, function: Function, code: bytes) -> launches.Kernel:
        text, machine_code = images.split(code)
        if machine_code:
            with contextlib.suppress(DeviceError):  # from an assembler newer than the driver
                return self._device.load(machine_code, function)
        return self._device.load(self.assemble(text), function)

    def native_launch(self, kernel: launches.Kernel, step: Step) -> tuple[int, bytes]:
        """For callers that launch with no Python: a C function, and the first of its two blocks."""
        return launches.native(kernel.fixed, step)

    def bind(self, steps: Sequence[Step], memory: Memory) -> Runner:
        launchers: list[Runner] = [
            driver.launcher(self.entry(step.function), step) for step in steps
        ]
        if len(launchers) == 1:
            return launchers[0]

        def run(values: list[Any], stream: int) -> None:
            for launch in launchers:
                launch(values, stream)

        return run

    def bind_any_size(self, steps: Sequence[Step]) -> SizedRunner:
        launchers = [driver.launcher(self.entry(s.function), s, is_sized=True) for s in steps]

        def run(values: list[Any], stream: int, sizes: Any) -> None:
            for launch, own in zip(launchers, sizes, strict=False):
                launch(values, stream, own)

        return run


def device_count() -> int:
    try:
        return int(driver.checked("cuDeviceGetCount"))
    except DeviceError:
        return 0


def open_device(number: int) -> CudaBackend:
    return CudaBackend(number)

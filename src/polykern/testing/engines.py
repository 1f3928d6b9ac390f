"""Calling a function with NumPy arrays, wherever it really runs."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from polykern.backends.cpu import CpuBackend, machines
from polykern.backends.interpreter import Interpreter
from polykern.core import extras
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.core.views import ALIGNMENT
from polykern.runtime import backend, frontend, hooks

NDArray = np.ndarray[Any, Any]

_TORCH_DEVICES = {"torch": "cpu", "gpu": "cuda"}
_JAX_DEVICES = {"jax": "cpu", "jax:gpu": "cuda"}
_DEVICES = {"cpu": "cpu", "cupy": "cuda", **_TORCH_DEVICES, **_JAX_DEVICES}


class Engine:
    """`Engine(name)(function, *arguments, **options)` takes and returns NumPy arrays.

    The names are "cpu"; "cpu:LEVEL" for one instruction set, such as "cpu:sse2"; "torch" for CPU
    tensors; "gpu"; and "interpreter:TARGET", where the target is a CPU level or a GPU such as
    "sm_90". The interpreter needs no such device, and checks bounds, alignment and races. A plug-in
    device goes by its kind, as "opencl" or "opencl:1". "jax" and "jax:gpu" run on JAX's arrays,
    with x64, and "cupy" on CuPy's.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.plugin = _plugin(name)
        self.stand_in = None if self.plugin or name in _DEVICES else _stand_in(name)
        self.device = self.stand_in.target.device if self.stand_in else self.plugin or "cpu"
        self.device = _DEVICES.get(name, self.device)
        self.uses_jax = name in _JAX_DEVICES
        if self.uses_jax:
            extras.require("jax", "jax", f"the engine {name}")
        if name == "cupy":
            extras.require("cupy", "cupy", f"the engine {name}")

    def __repr__(self) -> str:
        return self.name

    def __call__(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        arguments, options = map_arrays(self.place, (arguments, options))
        with self.running():
            return map_arrays(to_numpy, function(*arguments, **options))

    def running(self) -> AbstractContextManager[None]:
        """Inside this block, calls on CPU arrays and tensors run on the engine."""
        if self.uses_jax:
            return _with_x64(self.device)
        return hooks.use_backend(self.stand_in) if self.stand_in else nullcontext()

    def place(self, array: Any) -> Any:
        """A NumPy array as the engine takes it, with the same strides where that is possible."""
        if not isinstance(array, np.ndarray):
            return array
        if self.plugin:
            number = int(self.name.partition(":")[2] or 0)
            return backend.module_of(self.plugin).FRONTEND.place(array, number)
        if self.name in _TORCH_DEVICES:
            return to_torch(array, self.device)
        if self.uses_jax:
            return _to_jax(array, self.device)
        if self.name == "cupy":
            return _to_cupy(array)
        return array.copy(order="K") if self.device == "cuda" and _off_grid(array) else array


def _plugin(name: str) -> str | None:
    kind = re.sub(r":\d+$", "", name)
    return kind if kind in backend.plugins() else None


@functools.cache
def _stand_in(name: str) -> backend.Backend:
    kind, _, level = name.partition(":")
    if kind == "interpreter" and level in CPU_TARGETS:
        return Interpreter(CPU_TARGETS[level])
    if kind == "interpreter" and re.fullmatch(r"sm_\d+", level):
        # Two processors make a planner split even a small test's work as it would a large job.
        return Interpreter(cuda_target(int(level.removeprefix("sm_")), 2))
    if kind == "cpu" and level in machines.host_levels():
        return CpuBackend(CPU_TARGETS[level])
    raise ValueError(
        f"an engine is cpu, torch, gpu, jax, jax:gpu, cupy, "
        f"cpu:LEVEL ({', '.join(machines.host_levels())}) or "
        f"interpreter:TARGET ({', '.join(CPU_TARGETS)}, sm_NN), got {name!r}"
    )


def available_engines() -> list[str]:
    """The ways to run that this machine has. AVX-512 has the widest vectors to overrun with.

    JAX and CuPy are left to be named, since a gradient rule may be written for PyTorch alone.
    """
    names = ["cpu", "interpreter:avx512", "interpreter:sm_90"]
    if importlib.util.find_spec("torch") is not None:
        import torch

        names += [
            "torch",
            *["gpu"] * (torch.cuda.is_available() and backend.device_count("cuda") > 0),
        ]
    return names


def map_arrays(convert: Callable[[Any], Any], value: Any) -> Any:
    """`convert` applied to every array or tensor in nested tuples, lists and dictionaries."""
    if isinstance(value, dict):
        return {name: map_arrays(convert, item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_arrays(convert, item) for item in value)
    is_array = hasattr(value, "__dlpack__") or hasattr(value, "strides")
    return convert(value) if is_array and not isinstance(value, type | np.generic) else value


def _off_grid(array: NDArray) -> bool:
    """Whether elements lie off multiples of their size, as only NumPy's can."""
    return any(step % (array.itemsize or 1) for step in (array.ctypes.data, *array.strides))


def to_torch(array: NDArray, device: str) -> Any:
    """A copy with the same strides and alignment, except that PyTorch has no negative strides."""
    import torch

    if min(array.strides, default=0) < 0 or _off_grid(array):
        array = array.copy(order="K")
    strides = [stride // array.itemsize for stride in array.strides]
    reach = sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    length = reach + 1 if array.size else 0
    flat = np.lib.stride_tricks.as_strided(array, [length], [array.itemsize])
    lead = array.ctypes.data % ALIGNMENT // array.itemsize
    like = torch.empty(0, device=device)
    padded = np.concatenate([np.zeros(lead, flat.dtype), flat])
    return (
        frontend.find("test", [like]).from_host(padded, like).as_strided(array.shape, strides, lead)
    )


@contextmanager
def _with_x64(device: str) -> Iterator[None]:
    import jax

    with jax.enable_x64(True), jax.default_device(jax.devices(device)[0]):
        yield


def _to_jax(array: NDArray, device: str) -> Any:
    import jax

    with _with_x64(device):
        return jax.device_put(array.astype(array.dtype.newbyteorder("=")), jax.devices(device)[0])


def _to_cupy(array: NDArray) -> Any:
    """A copy with the same strides and alignment, whatever they are."""
    import cupy

    if not array.size or not array.dtype.isnative:
        return cupy.asarray(array.astype(array.dtype.newbyteorder("=")))
    low, high = np.lib.array_utils.byte_bounds(array)
    padded = bytes(low % ALIGNMENT) + ctypes.string_at(low, high - low)
    start = cupy.asarray(np.frombuffer(padded, np.uint8)).data
    first = start + (low % ALIGNMENT + array.ctypes.data - low)
    return cupy.ndarray(array.shape, array.dtype, first, array.strides)


def to_numpy(array: Any) -> NDArray:
    return array if isinstance(array, np.ndarray) else frontend.find("test", [array]).to_host(array)

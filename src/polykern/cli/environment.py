"""What this installation has, and the options that choose among it."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

import polykern
from polykern.cli.output import counted, fail
from polykern.core.dtypes import FLOATS
from polykern.core.errors import DeviceError, NoKernelError
from polykern.runtime import backend
from polykern.runtime.threads import MOST_THREADS

DeviceOption = Annotated[
    str | None,
    typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one"),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(min=1, max=MOST_THREADS, help="CPU threads.", show_default="PyTorch's count"),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

_SERIOUS_WAIT = 0.1
_PACKAGES = (
    *("numpy", "llvmlite", "cuda-bindings", "torch", "torchvision", "timm", "pillow"),
    *("jax", "flax", "onnxruntime", "pyopencl"),
)
_DISTRIBUTIONS = {"PIL": "pillow", "skimage": "scikit-image"}
_DTYPE_ALIASES = {
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("f32", "fp32", "float"), "float32"),
    **dict.fromkeys(("f64", "fp64", "double"), "float64"),
    "bf16": "bfloat16",
}


def require(command: str, *modules: str) -> None:
    missing = [_DISTRIBUTIONS.get(m, m) for m in modules if importlib.util.find_spec(m) is None]
    if missing:
        fail(f"{command} needs {', '.join(missing)}: pip install 'polykern[bench]'")


def import_module(name: str) -> ModuleType:
    """From the current directory too, as `python -m` would."""
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name.removesuffix(".py"))
    except (ImportError, ValueError, TypeError) as error:
        fail(f"cannot import {name!r}: {error}")


def versions() -> dict[str, str]:
    """Read from the packages' metadata, so that none of them is imported."""
    found = {"polykern": polykern.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def _cpu_model() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def describe_device(kind: str, number: int = 0) -> str:
    opened = backend.get(kind, number)
    return f"{_cpu_model()} ({opened.description})" if kind == "cpu" else opened.description


def hardware(device: str) -> dict[str, str | int]:
    """What a figure measured on the current `device` was measured on."""
    found: dict[str, str | int] = {"system": f"{platform.system()} {platform.machine()}"}
    found |= {"cpu": describe_device("cpu"), "threads": polykern.get_num_threads()}
    if device == "cuda":
        import torch

        found["gpu"] = describe_device("cuda", torch.cuda.current_device())
    return found


def hardware_line(found: dict[str, str | int], packages: dict[str, str]) -> str:
    """The results of `hardware` and `versions`, in brief."""
    where = found.get("gpu") or f"{found['cpu']}, {counted(int(found['threads']), 'thread')}"
    return f"{where}; PyTorch {packages.get('torch')}, polykern {packages['polykern']}"


class Contention:
    """Notices whether this thread has had to wait for a core, where the system says (Linux)."""

    NOTE = "Other programs were using the CPU, so these times are unreliable."

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._waited = self._seconds_waited()

    @staticmethod
    def _seconds_waited() -> float:
        try:
            return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
        except (OSError, ValueError, IndexError):
            return 0.0

    def was_serious(self) -> bool:
        waited = self._seconds_waited() - self._waited
        return waited > _SERIOUS_WAIT * (time.perf_counter() - self._start)


def dtype_name(given: str) -> str:
    name = given.strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in [dtype.name for dtype in FLOATS]:
        fail(f"--dtype must be float32, bfloat16, float16 or float64, got {given!r}")
    return name


def use_device(given: str | None, threads: int | None) -> str:
    """Make the device PyTorch's current one, and return "cpu" or "cuda"."""
    import torch

    if threads is not None:
        torch.set_num_threads(threads)
    gpus = 0 if torch.version.hip else torch.cuda.device_count() * torch.cuda.is_available()
    name = ("cuda" if gpus else "cpu") if given is None else given.strip().lower()
    kind, colon, number = name.replace("gpu", "cuda").partition(":")
    if name != "cpu" and (kind != "cuda" or (colon and not number.isdecimal())):
        fail(f"--device must be cpu, cuda or cuda:N, got {given!r}")
    index = int(number or 0)
    if kind == "cuda":
        if index >= gpus:
            fail(f"--device {given}: PyTorch sees {gpus or 'no'} NVIDIA GPU{'s' * (gpus > 1)}")
        torch.cuda.set_device(index)
    try:
        backend.get("cpu")
        backend.get(kind, index)
    except (DeviceError, NoKernelError) as error:
        fail(f"{error}{'; or pass --device cpu' if kind == 'cuda' else ''}")
    return kind

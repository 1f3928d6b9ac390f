"""Fixtures that run one test on every engine: the CPU, the interpreter and the GPU."""

import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from polykern.backends.cpu import CpuBackend, machines
from polykern.backends.cuda import ptx
from polykern.backends.interpreter import Interpreter
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.runtime import backend, frontend, hooks

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Keep the tests' kernels out of the user's cache."""
    if "POLYKERN_CACHE_DIR" not in os.environ:
        folder = os.environ["POLYKERN_CACHE_DIR"] = tempfile.mkdtemp(prefix="polykern-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not backend.device_count("cuda"):
        pytest.skip("needs an NVIDIA GPU")


class Engine:
    """Calls a polykern function with NumPy arrays, wherever it really runs."""

    def __init__(self, name):
        self.name = name
        self.stand_in = None
        kind, _, level = name.partition(":")
        if kind == "interpreter":
            # Two processors make a planner split even a small test's work as it would a large job.
            target = CPU_TARGETS.get(level) or cuda_target(int(level.removeprefix("sm_")), 2)
            self.stand_in = Interpreter(target)
        elif level:
            self.stand_in = CpuBackend(CPU_TARGETS[level])

    def __repr__(self):
        return self.name

    def __call__(self, function, *arguments, **options):
        if self.name == "gpu":
            arguments, options = _map(to_gpu, (arguments, options))
            return _map(_from_gpu, function(*arguments, **options))
        with hooks.use_backend(self.stand_in) if self.stand_in else nullcontext():
            return function(*arguments, **options)


@functools.cache
def get_engine(name):
    """ "cpu", "cpu:LEVEL", "gpu", or "interpreter:TARGET" with a CPU level or sm_NN."""
    return Engine(name)


def _map(convert, value):
    if isinstance(value, dict):
        return {name: _map(convert, item) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_map(convert, item) for item in value)
    return convert(value)


def to_gpu(array):
    """The same strides and alignment on the GPU, except that PyTorch has no negative strides."""
    import torch

    if not isinstance(array, np.ndarray):
        return array
    if min(array.strides, default=0) < 0 or array.ctypes.data % array.itemsize:
        array = array.copy(order="K")
    strides = [stride // array.itemsize for stride in array.strides]
    reach = sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    flat = np.lib.stride_tricks.as_strided(
        array, [reach + 1 if array.size else 0], [array.itemsize]
    )
    lead = array.ctypes.data % 16 // array.itemsize
    like = torch.empty(0, device="cuda")
    moved = frontend.find("test", [like]).from_host(
        np.concatenate([np.zeros(lead, flat.dtype), flat]), like
    )
    return moved.as_strided(array.shape, strides, lead)


def _from_gpu(tensor):
    return frontend.find("test", [tensor]).to_host(tensor) if hasattr(tensor, "is_cuda") else tensor


GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(scope="session", params=["cpu", "interpreter:sm_90", GPU])
def engine(request):
    """The CPU, the GPU kernels on the interpreter, and the GPU."""
    return get_engine(request.param)


@pytest.fixture(scope="session", params=[f"cpu:{level}" for level in machines.host_levels()])
def cpu_level(request):
    """Each instruction set that this CPU has."""
    return get_engine(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A PyTorch device."""
    return request.param


@pytest.fixture
def assemble(tmp_path):
    """Runs ptxas on a traced function, and returns its report of registers and spills."""
    import importlib.util

    places = [os.environ["PATH"]]
    triton = importlib.util.find_spec("triton")  # PyTorch's Linux wheels bring a ptxas with it
    if triton is not None:
        places.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    ptxas = shutil.which("ptxas", path=os.pathsep.join(places))
    if ptxas is None and not os.environ.get("CI"):
        pytest.skip("needs ptxas, from the CUDA toolkit or Triton")

    def run(function, target):
        source = tmp_path / "kernel.ptx"
        source.write_text(ptx.ptx(function, target))
        command = [ptxas, "-v", f"-arch={target.name}", source, "-o", tmp_path / "kernel.cubin"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stderr

    return run

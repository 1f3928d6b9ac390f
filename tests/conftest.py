"""Fixtures that run one test on every engine: the CPU, the interpreter and the GPU."""

import gc
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from polykern.backends.cpu import machines
from polykern.backends.cuda import images, ptx
from polykern.runtime import backend, threads
from polykern.testing import Engine, engines
from tests.support import system

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of imported modules, which depend on the tests that ran before.
providers.is_local_module_file = lambda path: False
# Traced kernels stay alive by the million, and each full collection visits all their nodes.
gc.set_threshold(50_000)


def pytest_configure(config):
    """Keep the tests' kernels out of the user's cache."""
    if "POLYKERN_CACHE_DIR" not in os.environ:
        folder = os.environ["POLYKERN_CACHE_DIR"] = tempfile.mkdtemp(prefix="polykern-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not backend.device_count("cuda"):
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Inductor compiles C++ for the CPU."""
    try:
        return (yield)
    except Exception as error:
        if "No working C++ compiler" in str(error):
            system.program("g++", "g++")
        raise


def pytest_terminal_summary(terminalreporter):
    if system.POSTPONED:
        skipped = terminalreporter.stats.get("skipped", [])
        with open(system.POSTPONED, "a") as listing:
            listing.writelines(f"{r.nodeid}\n" for r in skipped if system.REASON in r.longrepr[2])


@pytest.fixture(autouse=True)
def _default_thread_count():
    yield
    threads.set_num_threads(None)


@pytest.fixture(autouse=True)
def _seeded_pytorch():
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _standalone_tests_seek_no_extra(request, monkeypatch):
    """Code that uses PyTorch only if it is there would check less in CI, and still pass."""
    find_spec = importlib.util.find_spec

    def refuse_extras(name, package=None):
        assert name not in ("torch", "jax", "triton"), f"a standalone test looks for {name}"
        return find_spec(name, package)

    marks = {mark.name for mark in request.node.iter_markers()}
    if "standalone" in marks and "gpu" not in marks:
        monkeypatch.setattr(importlib.util, "find_spec", refuse_extras)


get_engine = Engine
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(scope="session", params=["cpu", "interpreter:sm_90", GPU])
def engine(request):
    """The CPU, the GPU kernels on the interpreter, and the GPU."""
    return get_engine(request.param)


@pytest.fixture(scope="session", params=[f"cpu:{level}" for level in machines.host_levels()])
def cpu_level(request):
    """Each instruction set that this CPU has."""
    return get_engine(request.param)


@pytest.fixture(scope="session")
def opencl():
    """The device that POLYKERN_TEST_OPENCL names, or the first."""
    system.require_opencl()
    return get_engine(os.environ.get("POLYKERN_TEST_OPENCL", "opencl:0"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A PyTorch device."""
    return request.param


@pytest.fixture
def assemble(tmp_path):
    """Runs ptxas on a traced function, and returns its report of registers and spills."""
    engines._stand_in.cache_clear()  # so that an interpreter lists only this test's functions
    ptxas = shutil.which("ptxas") or shutil.which("ptxas", path=images.triton_tools())
    if ptxas is None and not os.environ.get("CI"):
        pytest.skip("needs ptxas, from the CUDA toolkit or Triton")

    def run(function, target):
        source = tmp_path / "kernel.ptx"
        source.write_text(text := ptx.ptx(function, target))
        gpu = target.name + "a" * ptx.is_for_hopper_alone(text)
        command = [ptxas, "-v", f"-arch={gpu}", source, "-o", tmp_path / "kernel.cubin"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stderr

    return run


@pytest.fixture
def quick_inductor():
    """Probing the C++ compiler, and its vector headers, would take longer than the test."""
    system.program("g++", "g++")
    from torch._inductor import config

    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with config.patch(quick):
        yield


@pytest.fixture
def exact_float32():
    import torch

    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield

"""A process may use any number of kernels: those that nothing can still run are unloaded."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends.cpu import CpuBackend, machines
from polykern.backends.llvm import linker
from polykern.lang import kernels
from polykern.runtime import backend, frontend
from polykern.testing import Engine
from tests.conftest import GPU
from tests.support.kernel_calls import run_kernel


def fill(unused, result, *, number):
    result.store(0, number)


@pytest.fixture
def filled(monkeypatch):
    """Runs a kernel of its own for each number, on devices that keep only two."""
    monkeypatch.setattr(backend, "MOST_LOADED", 2)
    monkeypatch.setattr(backend, "_opened", {})
    monkeypatch.setattr(kernels, "MOST_SPECIALISATIONS", 2)
    kernel = kl.kernel(fill)

    def call(engine, number):
        return engine(run_kernel, kernel, np.zeros(1, "i4"), out=(kl.i32, [1]), number=number)[0]

    yield call
    frontend.forget_calls()


@pytest.mark.parametrize("name", ["cpu", "opencl", GPU])
def test_old_kernels_and_their_traces_are_freed(name, filled, request, monkeypatch):
    engine = request.getfixturevalue("opencl") if name == "opencl" else Engine(name)
    device, alive = backend.get(engine.device), []
    load = device.load

    def watched_load(function, code):
        alive.extend(map(weakref.ref, (function, kernel := load(function, code))))
        return kernel

    monkeypatch.setattr(device, "load", watched_load)
    assert [filled(engine, number) for number in range(5)] == [*range(5)]
    frontend.forget_calls()
    if name == "opencl":
        device.target.refusal.cache_clear()
    backend._packers.cache_clear()
    if name == "gpu":
        from polykern.backends.cuda import runners

        runners._picks.cache_clear()
    gc.collect()
    assert [each() is not None for each in alive] == [False] * 6 + [True] * 4
    assert filled(engine, 0) == 0


def test_unloading_gives_back_the_mappings_and_spares_code_in_use(monkeypatch):
    def mappings():
        with open("/proc/self/maps") as listing:
            return sum(" r-xp 00000000 00:00 0" in line for line in listing)

    monkeypatch.setattr(linker, "_LIBRARIES_PER_LINKER", 16)
    cpu, out = CpuBackend(machines.host_target()), pk.View.dense("out", kl.i32, [1])
    launch = pk.Launch(kl.kernel(fill)(None, out, number=7), 1)
    step = backend.Step.of(launch, cpu.target, [out], {"out": 0}, {0})
    code, first = cpu.compile(step.function), cpu.bind([step], None)
    monkeypatch.setattr(cpu, "entry", lambda function: cpu.load(function, code))

    def load_and_run(turn):
        result = np.zeros(1, "i4")
        for run in (cpu.bind([step], None), first):
            result[0] = 0
            run([result.ctypes.data], 0)
            assert result[0] == 7

    before = mappings()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load_and_run, range(300)))
    assert mappings() - before < 20


@pytest.mark.gpu
def test_graphs_and_queued_launches_outlive_the_unloading_of_kernels(filled):
    import torch

    def others(start):
        for number in range(start, start + 4):
            frontend.forget_calls()
            pk.elementwise(lambda x, *, by: x * by)(x, by=number)
            run_kernel(kernel, x, out=(kl.i32, [1]), number=number)

    kernel, x = kl.kernel(fill), torch.ones(8, device="cuda")
    others(10)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run_kernel(kernel, x, out=(kl.i32, [1]), number=1)
        others(20)
    torch.cuda._sleep(1 << 30)
    queued = run_kernel(kernel, x, out=(kl.i32, [1]), number=2)
    others(30)
    graph.replay()
    assert (captured.item(), queued.item()) == (1, 2)

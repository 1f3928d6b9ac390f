"""The native launcher, against a stand-in for the driver, and launches that overlap."""

import ctypes
import re
import struct
import subprocess

import pytest
import torch
from cuda.bindings import driver

import polykern as pk
from polykern import lang as kl
from polykern.backends import ahead
from polykern.backends.cuda import images, launches, runners
from polykern.core.errors import DeviceError
from polykern.core.targets import cuda_target
from polykern.core.views import Scalar
from polykern.runtime.backend import Step
from polykern.testing.samples import rehearse
from tests.support.catalogue_checks import USUAL, require
from tests.support.processes import in_new_process

OURS, KERNEL = 0x1000, 0x2000
Pointer, Slots = ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64)


class StandIn:
    """A driver that records each launch, and answers it with `status`."""

    def __init__(self, current=OURS, status=0):
        self.contexts, self.launches, self.status = [current], [], status
        self._functions = [
            ctypes.CFUNCTYPE(ctypes.c_int, Slots)(self._get_context),
            ctypes.CFUNCTYPE(ctypes.c_int, Pointer)(lambda new: self.contexts.append(new) or 0),
            ctypes.CFUNCTYPE(ctypes.c_int, Slots)(lambda out: self.contexts.pop() and 0),
            ctypes.CFUNCTYPE(ctypes.c_int, Pointer, Pointer, Pointer, Slots)(self._launch),
        ]

    def _get_context(self, out):
        out[0] = self.contexts[-1]
        return 0

    def _launch(self, address, kernel, by_pointer, extra):
        config = driver.CUlaunchConfig(_ptr=address)
        sizes = [getattr(config, f"{of}Dim{axis}") for of in ("grid", "block") for axis in "XYZ"]
        first = driver.CUlaunchAttribute(_ptr=Pointer.from_address(address + 40).value)
        setting = first.id.name, first.value.programmaticStreamSerializationAllowed
        attributes = [setting] * config.numAttrs
        described = [kernel, *sizes, config.sharedMemBytes, int(config.hStream), by_pointer]
        parameters = ctypes.string_at(extra[1], ctypes.cast(extra[3], Slots)[0])
        self.launches.append((self.contexts[-1], described, attributes, extra[0:5:2], parameters))
        return self.status

    def runner(self, overlaps=True):
        """Its values are a float, an address and an integer."""

        def store(out, real, whole, constant):
            out.store(whole, real + constant)

        buffers = Scalar("real", kl.f64), pk.View.dense("out", kl.f64, [5]), Scalar("whole", kl.i64)
        launch = pk.Launch(kl.kernel(store)(buffers[1], buffers[0], buffers[2], 2.5), 3, 64)
        step = Step.of(launch, cuda_target(90), buffers, {"real": 0, "out": 1, "whole": 2}, {1})
        addresses = [ctypes.cast(function, Pointer).value for function in self._functions]
        return runners.runner(launches.Fixed(*addresses, OURS, KERNEL, overlaps), step, fail)


def fail(status):
    raise DeviceError(f"status {status}")


@pytest.mark.parametrize(("current", "overlaps"), [(OURS, True), (0, False), (0x3000, True)])
def test_a_launch_runs_in_its_own_context_and_restores_the_callers(current, overlaps):
    gpu = StandIn(current)
    assert gpu.runner(overlaps)([-0.25, 0x7F0000000040, -3], 9) is None
    described = [KERNEL, 3, 1, 1, 64, 1, 1, 0, 9, None]
    attributes = [("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", 1)] * overlaps
    parameters = struct.pack("qdqqqd", 0x7F0000000040, -0.25, -3, 0, 5, 2.5)
    assert gpu.launches == [(OURS, described, attributes, [1, 2, 0], parameters)]
    assert gpu.contexts == [current]


def test_a_failed_launch_raises():
    gpu = StandIn(0x3000, status=7)
    with pytest.raises(DeviceError, match="status 7"):
        gpu.runner()([0.0, 0x40, 0], 0)
    assert gpu.contexts == [0x3000]


@pytest.mark.parametrize("values", [[0.0, None, 0], ["0", 0x40, 0], [0.0, 0x40, 0.5], [0.0, 0x40]])
def test_values_that_fit_no_slot_launch_nothing(values):
    gpu = StandIn()
    with pytest.raises((TypeError, SystemError)):
        gpu.runner()(values, 0)
    with pytest.raises(TypeError):
        gpu.runner()(values)
    assert gpu.launches == []


def test_a_process_may_end_while_a_thread_is_inside_the_driver():
    """Python ends such a thread by unwinding its stack, which has our frame on it."""
    in_new_process("""
        import ctypes, threading, time, polykern as pk
        from polykern.backends.cuda import launches, runners
        from polykern.core.targets import cuda_target
        from polykern.runtime.backend import Step

        out = pk.View.dense("out", pk.lang.f64, [5])
        launch = pk.Launch(pk.lang.kernel(lambda out: out.store(0, 1.0))(out), 3, 64)
        step = Step.of(launch, cuda_target(90), [out], {"out": 0}, {0})
        pause = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        run = runners.runner(launches.Fixed(*[pause] * 4, 0, 0, True), step, print)

        def work():
            while True:
                run([0], 0)

        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
    """)


def test_machine_code_waits_for_earlier_kernels_before_it_touches_memory(tmp_path):
    target = cuda_target(90)
    tools = require(images.triton_tools(), "Triton's ptxas and nvdisasm")
    maker, listings = images.ImageMaker(target, tools / "ptxas"), []
    for example in USUAL[::3]:
        case = next(iter(example.cases(example.dtypes[0])))
        for op, call in rehearse(example.function, case, target, gradients=False):
            for function in ahead.kernels_for(op, call, target, any_size=False):
                (tmp_path / "code").write_bytes(images.split(maker.compile(function))[1])
                command = [tools / "nvdisasm", "-c", tmp_path / "code"]
                listings.append(subprocess.check_output(command, text=True))
    firsts = {re.search(r"\b(ACQBULK|LDG|LD\b|STG|ATOM|RED|CCTL)", text)[1] for text in listings}
    assert firsts == {"ACQBULK"}


@pytest.mark.gpu
@pytest.mark.parametrize("in_graph", [False, True])
def test_each_of_a_queue_of_kernels_sees_all_that_the_last_one_wrote(in_graph):
    """Each call reads what other blocks of the one before wrote, and reuses memory that it read."""
    weight, turns = torch.ones(64, 1, 1, 1, device="cuda"), 50
    add_one = pk.elementwise(lambda x: x + 1)

    def chain(x):
        for _ in range(turns):
            x = add_one(pk.depthwise_conv(x, weight).transpose(0, 2))
        return x

    for size in (1, 8, 96):
        x = torch.zeros(size, 64, size, 128, device="cuda")
        y = chain(x)
        if in_graph:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = chain(x)
        for start in range(3):
            x.fill_(start)
            torch.cuda._sleep(10_000_000)  # so that the launches queue up
            y = (graph.replay() or y) if in_graph else chain(x)
            assert (y == start + turns).all()

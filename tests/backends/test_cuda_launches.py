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
from polykern.backends import ahead, cuda
from polykern.backends.cuda import images, launches, runners
from polykern.core.errors import DeviceError
from polykern.core.targets import cuda_target
from polykern.core.views import Scalar
from polykern.ir.nodes import Function
from polykern.runtime.backend import Step
from polykern.testing.samples import rehearse
from tests.support.catalogue_checks import USUAL, require
from tests.support.processes import in_new_process

PRIMARY, GREEN, ELSEWHERE = 0x1000, 0x1100, 0x1200
FUNCTION, KERNEL, CAPTURING = 0x2000, 0x2100, 77
Pointer, Slots = ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64)
Words = ctypes.POINTER(ctypes.c_int32)


class StandIn:
    """A driver that records each launch, and answers it with `status`."""

    def __init__(self, current=PRIMARY, status=0):
        self.contexts, self.launches, self.status = [current], [], status
        self.captured = ctypes.c_int32()
        self._functions = [
            ctypes.CFUNCTYPE(ctypes.c_int, Slots)(self._get_context),
            ctypes.CFUNCTYPE(ctypes.c_int, Words)(self._get_device),
            ctypes.CFUNCTYPE(ctypes.c_int, Pointer)(lambda new: self.contexts.append(new) or 0),
            ctypes.CFUNCTYPE(ctypes.c_int, Slots)(lambda out: self.contexts.pop() and 0),
            ctypes.CFUNCTYPE(ctypes.c_int, Pointer, Words)(self._is_capturing),
            ctypes.CFUNCTYPE(ctypes.c_int, Pointer, Pointer, Pointer, Slots)(self._launch),
        ]

    def _get_context(self, out):
        out[0] = self.contexts[-1]
        return 0

    def _get_device(self, out):
        if not self.contexts[-1]:
            return 201
        out[0] = self.contexts[-1] == ELSEWHERE
        return 0

    def _is_capturing(self, stream, out):
        out[0] = stream == CAPTURING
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

    def runner(self, overlaps=True, **options):
        """Its values are a float, an address and an integer."""

        def store(out, real, whole, constant):
            out.store(whole, real + constant)

        buffers = Scalar("real", kl.f64), pk.View.dense("out", kl.f64, [5]), Scalar("whole", kl.i64)
        launch = pk.Launch(kl.kernel(store)(buffers[1], buffers[0], buffers[2], 2.5), 3, 64)
        step = Step.of(launch, cuda_target(90), buffers, {"real": 0, "out": 1, "whole": 2}, {1})
        addresses = [ctypes.cast(function, Pointer).value for function in self._functions]
        handles = 0, PRIMARY, FUNCTION, KERNEL, ctypes.addressof(self.captured)
        fixed = launches.Fixed(launches.Driver(*addresses), *handles, overlaps)
        return runners.runner(launches.Kernel(fixed), step, fail, **options)


def fail(status):
    raise DeviceError(f"status {status}")


@pytest.mark.parametrize(
    ("current", "overlaps"), [(PRIMARY, True), (0, False), (ELSEWHERE, True), (GREEN, True)]
)
def test_a_launch_runs_on_its_own_device_and_leaves_the_caller_s_context(current, overlaps):
    gpu = StandIn(current)
    assert gpu.runner(overlaps)([-0.25, 0x7F0000000040, -3], 9) is None
    context, handle = (GREEN, KERNEL) if current == GREEN else (PRIMARY, FUNCTION)
    described = [handle, 3, 1, 1, 64, 1, 1, 0, 9, None]
    attributes = [("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", 1)] * overlaps
    parameters = struct.pack("qdqqqd", 0x7F0000000040, -0.25, -3, 0, 5, 2.5)
    assert gpu.launches == [(context, described, attributes, [1, 2, 0], parameters)]
    assert gpu.contexts == [current]


def test_a_launch_may_take_its_blocks_and_numbers_with_each_call():
    gpu = StandIn()
    run = gpu.runner(is_sized=True)
    for blocks in (7, 2):
        run([-0.25, 0x40, -3], 9, (blocks, -1, 6, 1.5))
        _, described, _, _, parameters = gpu.launches.pop()
        assert described[1:5] == [blocks, 1, 1, 64]
        assert parameters == struct.pack("qdqqqd", 0x40, -0.25, -3, -1, 6, 1.5)
    with pytest.raises(TypeError):
        run([-0.25, 0x40, -3], 9)


def test_a_launch_notes_whether_a_graph_records_it():
    gpu = StandIn()
    for stream, captured in ((0, 0), (9, 0), (CAPTURING, 1), (9, 1)):
        gpu.runner()([0.0, 0x40, 0], stream)
        assert gpu.captured.value == captured


def test_an_old_driver_is_not_given_more_than_4096_bytes_of_parameters(monkeypatch):
    answers = {"cuDeviceGetName": b"GPU", "cuDriverGetVersion": 12000}
    monkeypatch.setattr(cuda.driver, "api", lambda: driver)
    monkeypatch.setattr(cuda.driver, "checked", lambda name, *_: answers.get(name, 8))
    with pytest.raises(DeviceError, match=r"takes 513 .* this driver allows 512"):
        cuda.driver.Device(0).load(b"", Function("wide", "simt", 32, [None] * 513))


def test_a_failed_launch_raises():
    gpu = StandIn(ELSEWHERE, status=7)
    with pytest.raises(DeviceError, match="status 7"):
        gpu.runner()([0.0, 0x40, 0], 0)
    assert gpu.contexts == [ELSEWHERE]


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
        fixed = launches.Fixed(launches.Driver(*[pause] * 6), 0, 0, 0, 0, 0, True)
        run = runners.runner(launches.Kernel(fixed), step, print)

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
    for example in USUAL[::9]:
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


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_call_in_a_green_context_waits_for_its_input(own_stream):
    in_new_process(f"""
        import torch, polykern as pk
        from torch.cuda.green_contexts import GreenContext
        x = torch.zeros(8, 64, 56, 56, device="cuda", dtype=torch.bfloat16)
        weights = [torch.ones(64, 1, taps, taps, device="cuda").to(x) for taps in (3, 31, 3, 13)]
        pk.depthwise_conv(x, weights[0])
        green = GreenContext.create(num_sms=16, device_id=0)
        torch.cuda.set_stream(green.Stream()) if {own_stream} else green.set_context()
        for turn, weight in enumerate(weights * 2):
            torch.cuda._sleep(100_000_000)
            x.fill_(2**turn)
            y = pk.depthwise_conv(x, weight)
            assert (y == weight[0].sum() * 2**turn).all()
    """)

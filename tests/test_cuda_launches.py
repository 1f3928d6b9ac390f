"""The native launcher, against a stand-in for the driver, and launches that overlap."""

import ctypes
import importlib.util
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from catalogue_checks import USUAL, require
from cuda.bindings import driver

import polykern as pk
from polykern import lang as kl
from polykern.backends import ahead
from polykern.backends.cuda import images, launches
from polykern.core.targets import cuda_target
from polykern.runtime.backend import Step
from polykern.testing.samples import rehearse

OURS, KERNEL = 0x1000, 0x2000
Pointer, Slots = ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint64)


@pytest.mark.parametrize(("current", "overlaps"), [(OURS, True), (0, False), (0x3000, True)])
def test_a_launch_runs_in_its_own_context_and_restores_the_callers(current, overlaps):
    stack, seen, failures = [current], [], []

    @ctypes.CFUNCTYPE(ctypes.c_int, Slots)
    def get_context(out):
        out[0] = stack[-1]
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, Pointer, Pointer, Pointer, Slots)
    def launch_kernel(address, kernel, by_pointer, extra):
        config = driver.CUlaunchConfig(_ptr=address)
        sizes = [
            getattr(config, f"{what}Dim{axis}") for what in ("grid", "block") for axis in "XYZ"
        ]
        described = [kernel, *sizes, config.sharedMemBytes, int(config.hStream), by_pointer]
        first = driver.CUlaunchAttribute(_ptr=Pointer.from_address(address + 40).value)
        assert first.id.name == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
        assert (first.value.programmaticStreamSerializationAllowed, config.numAttrs) == (
            1,
            overlaps,
        )
        size = ctypes.cast(extra[3], Slots)[0]
        seen.extend([stack[-1], described, extra[0:5:2], ctypes.string_at(extra[1], size)])
        return 7

    push = ctypes.CFUNCTYPE(ctypes.c_int, Pointer)(lambda context: stack.append(context) or 0)
    pop = ctypes.CFUNCTYPE(ctypes.c_int, Slots)(lambda out: stack.pop() and 0)
    addresses = [ctypes.cast(f, Pointer).value for f in (get_context, push, pop, launch_kernel)]

    out = pk.View.dense("out", kl.f64, [5])
    launch = pk.Launch(kl.kernel(lambda out, value: out.store(0, value))(out, 2.5), 3, 64)
    step = Step.of(launch, cuda_target(90), [None, out], {"out": 1}, {1})
    fixed = launches.Fixed(*addresses, OURS, KERNEL, overlaps)
    launches.launcher(fixed, step, failures.append)([0, 0x40], 9)

    described = [KERNEL, 3, 1, 1, 64, 1, 1, 0, 9, None]
    assert seen == [OURS, described, [1, 2, 0], struct.pack("qqqd", 0x40, 0, 5, 2.5)]
    assert (stack, failures) == ([current], [7])


def test_machine_code_waits_for_earlier_kernels_before_it_touches_memory(tmp_path):
    target = cuda_target(90)
    triton = require(importlib.util.find_spec("triton"), "Triton's ptxas and nvdisasm")
    tools = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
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

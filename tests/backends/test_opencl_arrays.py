"""pyopencl's arrays, queues, allocators and events, and OpenCL as a plug-in."""

import ast
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import polykern as pk
from polykern import devices
from polykern.runtime import backend
from tests.support import paths
from tests.support.command_runner import run
from tests.support.system import program

if not os.environ.get("CI"):
    pytest.importorskip("pyopencl")
cl, cl_array, cl_tools = (import_module(f"pyopencl{part}") for part in ("", ".array", ".tools"))

FOLDER = Path(pk.__file__).parent / "backends" / "opencl"
X = np.arange(24, dtype=np.float32)


@pk.elementwise
def add(x, y):
    return x + y


@pytest.fixture(scope="module")
def queue(opencl):
    """In a context of the user's own."""
    return cl.CommandQueue(cl.Context([opencl.place(X).queue.device]))


def in_new_process(script, *launcher, **environment):
    command = [*launcher, sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


def test_a_result_has_the_first_array_s_queue_and_allocator(queue):
    pool = cl_tools.MemoryPool(cl_tools.ImmediateAllocator(queue))
    x = cl_array.to_device(queue, X, allocator=pool)
    other = cl_array.to_device(cl.CommandQueue(queue.context), X)
    y = add(x, y=other)
    assert (y.queue, y.allocator, pool.active_blocks) == (queue, pool, 2)
    assert y.get().tolist() == (2 * X).tolist()
    assert add(np.float32(1), x).get().tolist() == (X + 1).tolist()


def test_a_call_waits_for_its_inputs_events_and_leaves_its_own(queue):
    x, gate = cl_array.zeros(queue, 24, np.float32), cl.UserEvent(queue.context)
    add(x, x).finish()
    writer = cl.CommandQueue(queue.context)
    x.add_event(cl.enqueue_copy(writer, x.data, X, wait_for=[gate], is_blocking=False))
    try:
        y = add(x, x)
        queue.flush()
        assert y.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert y.get(cl.CommandQueue(queue.context)).tolist() == (2 * X).tolist()


def test_out_may_overlap_an_input_at_any_offset(queue):
    x = cl_array.to_device(queue, X)
    out = x[1:]
    assert add(x[:-1], x[:-1], out=out) is out
    assert x.get().tolist() == [0, *(2 * X[:-1])]


def test_memory_of_the_host_and_sub_buffers_show_their_alignment_and_overlap(queue):
    front, memory = backend.module_of("opencl").FRONTEND, np.zeros(4100, np.float32)
    lent = memory[(4 - memory.ctypes.data) % 16 // 4 :][:24]
    lent[:] = X
    buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=lent)
    x = cl_array.Array(queue, 24, np.float32, data=buffer)
    assert front.view("x", x).buffer_alignment == 4
    assert add(x, x).get().tolist() == (2 * X).tolist()
    whole = cl_array.to_device(queue, memory)
    part = cl_array.Array(queue, 8, np.float32, data=whole.data.get_sub_region(4096, 32))
    assert front.address(part) == front.address(whole[1024:])


def test_shared_virtual_memory(queue):
    allocator = cl_tools.SVMAllocator(queue.context, alignment=0, queue=queue)
    x = cl_array.to_device(queue, X, allocator=allocator)
    assert add(x, x).get().tolist() == (2 * X).tolist()


def test_empty_and_0_d_arrays(queue):
    assert add(cl_array.empty(queue, (0, 3), np.float32), 1).get().shape == (0, 3)
    assert add(cl_array.to_device(queue, X)[5], 1).get() == 6


def test_a_list_of_images_and_boxes_on_the_device(opencl):
    image = np.random.default_rng(0).integers(0, 256, (15, 12, 3), np.uint8)
    arguments = [image, image[3:, ::-1]], (7, 9)
    options = {"boxes": np.array([1, 2, 9, 8]), "mean": (0.5, 0.4, 0.3), "std": 0.25}
    got = opencl(pk.preprocess, *arguments, **options)
    np.testing.assert_array_equal(got, pk.preprocess(*arguments, **options))


def test_threads_share_a_kernel(queue):
    x = cl_array.to_device(queue, X)

    def work(number):
        own = x.with_queue(cl.CommandQueue(queue.context))
        return all((add(own, number).get() == X + number).all() for _ in range(30))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_unusable_arrays_are_named(queue, opencl):
    x = cl_array.to_device(queue, X)
    shifted = cl_array.Array(queue, 4, np.float32, data=x.data, offset=2)
    for other, error, message in [
        (x.with_queue(None), ValueError, r"with_queue\(queue\)"),
        (opencl.place(X), ValueError, "in one context"),
        (X, TypeError, "must be a pyopencl array like the others"),
        (shifted, TypeError, "each float32 at a multiple of 4 bytes"),
        (cl_array.empty(queue, 24, "V4"), TypeError, "must hold numbers"),
    ]:
        with pytest.raises(error, match=message):
            add(x, other)


def test_info_lists_the_device(queue):
    assert any(
        line.startswith("opencl:") and queue.device.name.strip() in line
        for line in run("info").stdout.splitlines()
    )


def test_the_folder_imports_only_public_names():
    public = {"polykern": pk.__all__, "polykern.devices": devices.__all__}
    for path in FOLDER.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                assert not any(name.name.startswith("polykern") for name in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level <= 1, path
                if not node.level and node.module.startswith("polykern"):
                    assert {name.name for name in node.names} <= set(public[node.module]), path
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "kl":
                assert node.attr in pk.lang.__all__, path


def test_the_folder_works_as_a_package_of_its_own_and_is_found_only_when_needed(queue, tmp_path):
    shutil.copytree(FOLDER, tmp_path / "third_device")
    (metadata := tmp_path / "third_device-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: third-device\nVersion: 1\n")
    points = "[polykern.devices]\nopencl = third_device:DEVICE\nbroken = missing:DEVICE\n"
    (metadata / "entry_points.txt").write_text(points)
    done = in_new_process(
        f"""
        import os, sys, numpy as np, polykern as pk
        from polykern.runtime import backend
        sys.path.insert(0, {str(tmp_path)!r})
        add = pk.elementwise(lambda x, y: x + y)
        add(np.ones(3), 1)
        assert backend.plugins.cache_info().misses == 0 and "pyopencl" not in sys.modules

        import pyopencl as cl, pyopencl.array
        queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
        cl.get_platforms = None  # a call must not look for other devices
        x = cl.array.to_device(queue, np.ones(24, "f4"))
        assert add(x, x).get().sum() == 48
        assert "third_device.plugin" in sys.modules
        assert "polykern.backends.opencl" not in sys.modules
        if os.fork() == 0:
            try:
                add(x, x)
            except pk.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert "cannot load the device plug-in missing:DEVICE" in done.stderr
    assert "does not survive a fork" in done.stdout


UNDER_OCLGRIND = """
    import sys
    import numpy as np
    from tests.support.catalogue_checks import CATALOGUE, USUAL
    from tests.support.processes import LONG
    from tests.support.kernel_calls import run_kernel, run_uneven_warps
    from polykern import lang as kl, testing
    from polykern.runtime import backend, frontend, hooks

    engine = testing.Engine("opencl")
    assert "Oclgrind" in backend.get("opencl").description
    names = ("depthwise_conv_backward", "repeat_interleave", "categorical", "resize")
    for example in CATALOGUE if LONG else [each for each in USUAL if each.name in names]:
        (case,) = example.cases(kl.f32 if kl.f32 in example.dtypes else example.dtypes[0])
        engine(example.function, *case.arguments, **case.options)
    wanted = run_uneven_warps(testing.Engine("interpreter:sm_90"))
    assert (run_uneven_warps(engine) == wanted).all()

    backend._opened.clear()  # so that the kernel comes from the disk cache, as a binary
    frontend.forget_calls()
    with hooks.observe_compiles(sys.exit):
        assert (run_uneven_warps(engine) == wanted).all()

    @kl.kernel
    def planted(result):
        shared, thread = kl.local(kl.i32, 2), kl.thread_id()
        shared.store(thread, thread)
        result.store(thread, shared.load(1 - thread))

    print("A race follows.", file=sys.stderr, flush=True)
    unused = lambda x, result: planted(result)
    engine(run_kernel, unused, np.zeros(1), out=(kl.i32, [2]), threads=2)
"""


def test_oclgrind_finds_no_fault_but_the_planted_race():
    """It exits with 0 whatever it finds."""
    launcher = program("oclgrind", "oclgrind"), "--data-races", "--uniform-writes"
    path = os.pathsep.join([str(paths.ROOT), *sys.path])
    report = in_new_process(UNDER_OCLGRIND, *launcher, PYTHONPATH=path).stderr
    ours, planted = report.split("A race follows.")
    assert [line for line in ours.splitlines() if not line.endswith(" generated.")] == []
    assert "data race at local memory" in planted

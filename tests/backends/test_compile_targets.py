"""Operators compile for every target, and run where they can. The longer mode tries every pair."""

import re
import subprocess
import sys

import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends import ahead
from polykern.backends.cpu import CpuBackend, machines
from polykern.backends.cuda import graphs, images  # noqa: F401 - for its stub
from polykern.backends.llvm import compiler, linker, workers
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.frontends.jax import handler  # noqa: F401 - for its stubs
from polykern.runtime import cache
from polykern.runtime.operators import BUILT_IN, REGISTRY
from polykern.runtime.procedures import Procedure
from polykern.testing.catalogue import CATALOGUE
from polykern.testing.samples import rehearse
from tests.support.catalogue_checks import EXAMPLES, USUAL, conforms, require
from tests.support.emulated import aarch64_engine
from tests.support.object_files import undefined_symbols
from tests.support.processes import LONG, in_new_process
from tests.support.system import program

CELLS = [(example, dtype) for example in EXAMPLES for dtype in example.dtypes]
BEYOND_EXAMPLES = (
    # Only compiled and frozen models call these.
    *("stage", "copies", "pool", "depthwise_conv_fused", "expanded_depthwise_conv"),
    *("dense_conv", "gated_dense_conv", "grouped_conv"),
    "depthwise_conv_last_inputs",  # only polykern.causal_conv1d does
    "place_on_device",  # only boxes that are already on a device do
)
GPUS = (75, 80, 86, 89, 90, 100, 120)


def needs_autograd(example):
    """Other gradients are functions, with examples of their own."""
    return LONG or example.name in ("elementwise", "to_tensor", "preprocess", "depthwise_conv_step")


def calls(example, dtype, target):
    for case in example.cases(dtype):
        yield from rehearse(example.function, case, target, gradients=needs_autograd(example))


def compiled(cells, target, ptxas=None):
    """The cache's entries for some cells."""
    compiler = ahead.compiler_for(target, ptxas)
    functions = {
        function
        for cell in cells
        for op, call in calls(*cell, target)
        for function in ahead.kernels_for(op, call, target, any_size=False)
    }
    assert functions
    return {key: cache.read(key) for key in compiler.store_all([*functions])}


def test_the_examples_leave_out_no_operator_and_no_dtype():
    target, reached = CPU_TARGETS["sse2"], set()
    for example in CATALOGUE:
        for dtype in example.dtypes if example in USUAL else example.dtypes[:1]:
            reached |= {(op.name, dtype) for op, _ in calls(example, dtype, target)}
    listed = [op for op in REGISTRY.values() if op.__module__.startswith("polykern")]
    assert {(op.name, dtype) for op in listed for dtype in op.dtypes} - reached == set()
    unlisted = {name for name, op in BUILT_IN.items() if not isinstance(op, Procedure)}
    left_out = unlisted - {name for name, _ in reached}
    assert [name for name in left_out if not name.startswith(BEYOND_EXAMPLES)] == []


def share(part, parts):
    """So many parts hold each cell once, and every part mixes the operators and the dtypes."""
    numbered = enumerate(EXAMPLES)
    return [
        (e, dtype) for turn, e in numbered for dtype in e.dtypes[(turn + part) % parts :: parts]
    ]


def cells_for(level):
    """The levels share out the cells. Each operator's own tests use this CPU's best level."""
    if LONG:
        return CELLS
    if level == "avx512bf16":  # which differs from the level before only in bfloat16
        return [cell for cell in CELLS if cell[1] is kl.bf16][::4]
    return share(("sse2", "avx2", "avx512", "neon").index(level), 4)


@pytest.mark.parametrize("level", CPU_TARGETS)
def test_a_cpu_level_compiles_with_no_unresolved_symbol(level, tmp_path):
    nm = program("aarch64-linux-gnu-nm" if level == "neon" else "nm", "binutils")
    for key, code in compiled(cells_for(level), CPU_TARGETS[level]).items():
        (tmp_path / key).write_bytes(code)
    command = [nm, "--portability", "-A", *tmp_path.iterdir()]
    symbols = subprocess.run(
        command, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert sum(" polykern_kernel T " in line for line in symbols) == len([*tmp_path.iterdir()])
    assert [line for line in symbols if line.split()[2] == "U"] == []


@pytest.mark.parametrize(
    "triple", ["x86_64-pc-windows-msvc", "x86_64-apple-darwin", "arm64-apple-darwin"]
)
def test_objects_for_other_systems_need_only_what_the_linker_supplies(triple):
    target = CPU_TARGETS["neon" if triple.startswith("arm") else "avx2"]
    machine = machines.machine(target)._replace(triple=triple)

    @kl.kernel
    def deep(out):
        held = kl.local(kl.f32, 1 << 15)
        for at in kl.loop(1 << 15):
            held.store(at, out.load(at) * 1.5)
        out.store(0, held.load(out.shape[0]))

    function = deep(pk.View.dense("out", kl.f32, [9])).trace(target, 1, 1).function
    sources = [CpuBackend(target).llvm_ir(function), *(stub.source for stub in linker.STUBS)]
    assert len(sources) >= 6
    for source in sources:
        needed = undefined_symbols(compiler.object_code(source, machine))
        supplied = set(re.findall(r"declare \S+ @(_?Py\w+)", source))
        assert needed - ({"__chkstk"} if "windows" in triple else set()) == supplied


@pytest.mark.parametrize(("capability", "kib"), [(86, 99), (101, 227), (110, 227), (120, 99)])
def test_a_block_may_have_the_shared_memory_that_nvidia_documents(capability, kib):
    assert cuda_target(capability).most_local_bytes == kib << 10


@pytest.mark.parametrize("capability", GPUS)
def test_a_gpu_compiles_and_assembles(capability):
    """The generations share out half of the cells. ptxas refuses an unresolved symbol."""
    target = cuda_target(capability)
    ptxas = require(images.find_ptxas(target.name), "ptxas, from the CUDA toolkit or Triton")
    cells = CELLS if LONG else share(GPUS.index(capability), 2 * len(GPUS))
    for entry in compiled(cells, target, ptxas).values():
        text, machine_code = images.split(entry)
        assert ".extern .func" not in text
        assert machine_code.startswith(b"\x7fELF")


def test_each_level_of_this_cpu_runs_its_cells(cpu_level):
    cells = cells_for(cpu_level.name.removeprefix("cpu:"))
    assert all(conforms(cpu_level, *cell) for cell in cells)


@pytest.mark.skipif(sys.platform != "linux", reason="arranges Linux's address space")
def test_code_links_when_the_free_pages_are_far_apart():
    in_new_process('''
        import ctypes, mmap
        from polykern.backends.llvm import compiler, linker

        code = linker.Stub("pick", """
            @table = private constant [3 x i32] [i32 5, i32 17, i32 6]
            define i32 @pick(i32 %at) nounwind {
              %place = getelementptr i32, ptr @table, i32 %at
              %value = load i32, ptr %place
              ret i32 %value
            }""").code(compiler.host_architecture())
        linker.link(code, "pick")

        libc, page = ctypes.CDLL(None), mmap.PAGESIZE
        libc.mmap.restype, flags = ctypes.c_ssize_t, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        start = libc.mmap(None, ctypes.c_size_t(64 << 30), 0, flags, -1, 0)
        assert start > 0
        while libc.mmap(None, ctypes.c_size_t(page), 0, flags, -1, 0) > start:
            pass
        for hole in range(start + page, start + (64 << 30), 8 << 30):
            libc.munmap(ctypes.c_void_p(hole), ctypes.c_size_t(page))
        assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(linker.link(code, "pick"))(1) == 17
    ''')


def test_aarch64_runs_under_qemu(tmp_path):
    engine = aarch64_engine(tmp_path)
    for cell in CELLS if LONG else dict(cells_for("neon")).items():
        assert conforms(engine, *cell)


@pytest.mark.parametrize("serve", [workers._SERVE, "raise SystemExit"], ids=["sound", "broken"])
def test_workers_give_the_code_that_this_process_would(serve, monkeypatch):
    monkeypatch.setattr(workers, "available_cores", lambda: 2)
    monkeypatch.setattr(workers, "_SERVE", serve)
    cpu, out = CpuBackend(CPU_TARGETS["sse2"]), pk.View.dense("out", kl.i32, [1])
    fill = kl.kernel(lambda out, *, number: out.store(0, number))
    functions = [fill(out, number=n).trace(cpu.target, 1, 1).function for n in range(6)]
    expected = [*map(cpu.compile, functions)]
    if serve != "raise SystemExit":
        monkeypatch.setattr(compiler, "generate_here", None)
    assert [*cpu.compile_many(functions)] == expected

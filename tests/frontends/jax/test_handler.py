"""The native function that XLA calls: its ABI, threads, subnormals and other processes."""

import gc
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.frontends.jax import abi, handler, programs

pytest_plugins = ["tests.support.jax_setup"]

HEADER = re.sub(r"//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())
STRUCTS = dict(re.findall(r"struct XLA_FFI_(\w+) \{(.*?)\}", HEADER, re.DOTALL))
ENUMS = re.findall(r"typedef enum \{[^}]*\} XLA_FFI_(\w+);", HEADER)
FOUR_BYTES = {"int", "int32_t", "Handler_Traits", *ENUMS}


def layout(struct):
    """The offset of each field, nested ones too, and the size, by C's rules."""
    offsets, end = {}, 0
    fields = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", STRUCTS[struct])
    for kind, name in re.findall(r"(\w+\**) (\w+);", fields):
        kind = kind.removeprefix("XLA_FFI_")
        inner, size = layout(kind) if kind in STRUCTS else ({}, 4 if kind in FOUR_BYTES else 8)
        offsets[name] = start = end + -end % min(size, 8)
        offsets |= {f"{name}.{path}": start + offset for path, offset in inner.items()}
        end = start + size
    return offsets, end + -end % 8


def constant(name):
    return int(re.search(rf"XLA_FFI_{name} (?:= )?(\d+)", HEADER)[1])


def test_the_abi_is_that_of_jaxlibs_header():
    paths = {name: name.split(".", 1) for name in abi.OFFSETS}
    assert {name: layout(struct)[0][path] for name, (struct, path) in paths.items()} == abi.OFFSETS
    for function, names in abi.ARGUMENTS.items():
        slots = ("struct_size", "extension_start", *names)
        assert layout(f"{function}_Args")[0] == {name: 8 * at for at, name in enumerate(slots)}
    assert layout("Api_Version")[1] == abi.VERSION_BYTES
    assert constant("API_MAJOR") == abi.MAJOR
    assert constant("API_MINOR") >= abi.MINOR
    assert constant("Extension_Metadata") == abi.METADATA_EXTENSION
    assert constant("ExecutionStage_EXECUTE") == abi.EXECUTE_STAGE
    assert constant("Error_Code_NOT_FOUND") == abi.NOT_FOUND
    assert constant("Error_Code_INTERNAL") == abi.INTERNAL
    assert f"COMMAND_BUFFER_COMPATIBLE = 1u << {abi.CAPTURABLE.bit_length() - 1}," in HEADER


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_both_handlers_compile_for_each_architecture(architecture):
    assert all(stub.code(architecture).startswith(b"\x7fELF") for stub in handler.STUBS.values())


@pk.elementwise
def halved(x):
    return x * 0.5


def test_a_program_is_one_custom_call_and_no_callback(platform):
    text = jax.jit(halved).lower(jnp.ones(3)).as_text()
    assert re.findall(r"custom_call @(\w+)", text) == ["polykern"]


def test_subnormals_are_kept_on_every_thread_and_xla_keeps_its_mode(platform):
    tiny = np.full(1 << 21, 2.0**-140, np.float32)
    x = jnp.asarray(tiny)
    plain = np.asarray(jax.jit(lambda x: x * 0.5)(x))
    ours, after = jax.jit(lambda x: (y := halved(x), y * 0.5))(x)
    assert (np.asarray(ours) == tiny / 2).all()
    assert (np.asarray(after) == plain / 2).all()


@kl.kernel
def meet(arrived, seen, patience):
    """Each of two tasks waits for the other, which can only come on a second thread."""
    arrived.atomic("add", 0, 1)
    seen.store(kl.task_id(), 1)
    for _ in kl.loop(patience):
        with kl.when(seen.load(kl.task_id()) == 1):
            seen.store(kl.task_id(), arrived.atomic("add", 0, 0))


@kl.kernel
def clear(arrived):
    arrived.store(0, 0)


def test_tasks_share_xlas_threads_unless_the_count_is_one(on_cpu):
    arrived, seen = pk.View.dense("arrived", kl.i32, [1]), pk.View.dense("seen", kl.i32, [2])
    meeting = pk.Operator(lambda x, patience: pk.Call(seen, patience=patience), listed=False)

    @meeting.planner("cpu")
    def two_tasks(call, target):
        launches = [pk.Launch(clear(arrived), 1), pk.Launch(meet(arrived, seen, call.patience), 2)]
        return pk.Plan(launches, [arrived])

    if pk.get_num_threads() > 1:
        assert any(meeting(jnp.ones(1), 10**7).tolist() == [2, 2] for _ in range(100))
    pk.set_num_threads(1)
    assert meeting(jnp.ones(1), 10**7).tolist() == [1, 2]


def test_many_callers_at_once_each_get_their_own_results(platform):
    device = jax.devices(platform)[0]

    @jax.jit
    def four_at_once(x):
        return sum(halved(x + number) for number in range(4))

    def call(number):
        x = jax.device_put(np.full(1 << 19, number, np.float32), device)
        return np.unique(four_at_once(x)).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(call, range(24))] == [[2 * number + 3] for number in range(24)]


def test_programs_in_one_bucket_are_told_apart_and_an_unknown_one_is_an_error(platform):
    def call(key):
        result = jax.ShapeDtypeStruct((1,), np.float32)
        return jax.ffi.ffi_call(programs.TARGET, result)(jnp.ones(1), key=np.int64(key))

    key = int(re.search(r"key = (\d+)", jax.jit(halved).lower(jnp.ones(1)).as_text())[1])
    programs.add(key + handler.BUCKETS, (platform, 0), [], call)
    assert call(key).tolist() == [0.5]
    with pytest.raises(Exception, match="kernels that were not built in this process"):
        call(key + 2 * handler.BUCKETS).block_until_ready()


def test_programs_are_dropped_only_once_nothing_can_run_them(platform):
    def traced(number):
        return jax.jit(lambda x: pk.repeat_interleave(x, number, 0).sum())

    x = jnp.ones(3)
    lowered, compiled = traced(2).lower(x), traced(3).lower(x).compile()
    before = set(programs._listed)
    [*programs._listed.values()][-1].modules.clear()  # as when JAX's own caches overflow
    assert [traced(number)(x) for number in (4, 5)] == [12, 15]
    unused = set(programs._listed) - before
    gc.collect()
    for _ in range(3):
        programs._sweep()
    assert len(unused) == 2
    assert unused.isdisjoint(programs._listed)
    assert (lowered.compile()(x), compiled(x), traced(4)(x)) == (6, 9, 12)


SCRIPT = """
    import sys, jax, jax.numpy as jnp, polykern as pk
    folder, platform, others = sys.argv[1:]
    jax.config.update("jax_default_device", jax.devices(platform)[0])
    for size in range(int(others)):
        pk.logical_not(jnp.ones(size + 1))
    x = jnp.arange(12.0).reshape(2, 2, 3)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.experimental.compilation_cache.compilation_cache.reset_cache()
    events = []
    jax.monitoring.register_event_listener(lambda event, **details: events.append(event))
    y = jax.jit(lambda x: pk.normalize(x, 1, (2, 4)))(x)
    print(sum("cache_hits" in event for event in events), y.tolist()[1][1])
"""


def test_another_process_reuses_the_compiled_program_with_its_own_kernels(platform, tmp_path):
    script = "import jax.experimental.compilation_cache.compilation_cache" + textwrap.dedent(SCRIPT)
    for run in range(2):
        command = [sys.executable, "-c", script, tmp_path, platform, str(run)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.stdout == f"{run} [2.0, 2.25, 2.5]\n", result.stderr


def test_export_is_refused_because_the_kernels_would_stay_behind():
    with pytest.raises(ValueError, match="polykern"):
        jax.export.export(jax.jit(halved))(jnp.ones(3))

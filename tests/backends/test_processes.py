"""CPU kernels in unusual processes: forked, short of stack or cores, or flushing subnormals."""

import os
import sys

import numpy as np
import pytest

import polykern as pk
from polykern.runtime import stacks, threads
from tests.support.processes import in_new_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's processes")

# The call takes several threads, and tens of kilobytes of stack on each.
CHECK = """
        import os, signal, sys, threading, numpy as np

        def check():
            import polykern as pk
            y = pk.depthwise_conv(np.ones((8, 32, 56, 56), "f4"), np.ones((32, 1, 7, 7), "f4"))
            assert (y == 49).all()

        def in_child(job):
            if (child := os.fork()) == 0:
                signal.alarm(100)
                job()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
"""


def test_forked_children_of_pytorch_and_small_openmp_stacks():
    in_new_process(
        f"""{CHECK}
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        in_child(check)  # which is the first to import polykern
        check()

        def choose_counts():
            import polykern as pk
            assert pk.get_num_threads() == 1
            torch.set_num_threads(4)
            assert pk.get_num_threads() == 4
            pk.set_num_threads(3)
            check()
            assert threading.active_count() == 3

        in_child(choose_counts)
        """,
        OMP_STACKSIZE="32K",
    )


def test_a_child_keeps_off_the_dead_team_of_a_parent_that_never_imported_polykern():
    in_new_process(f"""{CHECK}
        import ctypes, types
        from importlib.util import find_spec
        # PyTorch's own OpenMP library stands in for it, and loads much sooner.
        path = os.path.join(find_spec("torch").submodule_search_locations[0], "lib/libgomp.so.1")
        library = ctypes.CDLL(path)
        library.GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
        owner = types.SimpleNamespace(__file__=path)
        sys.modules["torch"] = types.SimpleNamespace(_C=owner, get_num_threads=lambda: 2)
        in_child(check)
    """)


@pytest.mark.parametrize("module", ["polykern.ops.depthwise", "llvmlite", "polykern.frontends"])
def test_a_fork_while_another_thread_imports_for_its_first_call(module):
    in_new_process(f"""{CHECK}
        import time, polykern
        importing = threading.Event()

        def dawdle(event, arguments):
            if event == "import" and arguments[0].startswith({module + "."!r}):
                if not importing.is_set():
                    importing.set()
                    time.sleep(0.2)

        sys.addaudithook(dawdle)
        threading.Thread(target=check).start()
        assert importing.wait(100)
        in_child(check)
    """)


def test_threads_with_small_stacks_compile_and_run_or_are_refused(tmp_path):
    done = in_new_process(
        f"""{CHECK}
        import polykern as pk
        threading.stack_size(64 << 10)
        pk.set_num_threads(2)
        check()

        def work():
            print(pk.logical_not(np.zeros(1)).tolist())
            check()

        threading.Thread(target=work).start()
        """,
        POLYKERN_CACHE_DIR=str(tmp_path),
    )
    assert done.stdout == "[True]\n"
    assert "give threading.stack_size at least" in done.stderr


@pytest.mark.parametrize(
    ("name", "value", "size"),
    [
        ("OMP_STACKSIZE", "128K", 128 << 10),
        ("OMP_STACKSIZE", " 2 m ", 2 << 20),
        ("GOMP_STACKSIZE", "64", 64 << 10),
        ("KMP_STACKSIZE", "70000B", 70000),
    ],
)
def test_each_way_to_size_openmp_s_stacks_is_read(name, value, size, monkeypatch):
    monkeypatch.setenv(name, value)
    assert stacks.of_openmp.__wrapped__() == size


@pytest.mark.parametrize(
    ("requested", "groups", "files", "count"),
    [
        ("1", "", {}, 1),
        ("3,2", "", {}, 3),
        ("many", "", {}, 64),
        ("0", "0::/", {"cpu.max": "max 100000"}, 64),
        ("", "0::/", {"cpu.max": "150000 100000"}, 2),
        ("", "0::/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("", "3:cpu,cpuacct:/host", {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 1),
        ("", "3:cpu,cpuacct:/host", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_the_default_count_without_pytorch(requested, groups, files, count, tmp_path, monkeypatch):
    for name, text in {
        "groups": groups,
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        **files,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("OMP_NUM_THREADS", requested)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    monkeypatch.setattr(threads, "_GROUPS_OF_PROCESS", tmp_path / "groups")
    monkeypatch.setattr(threads, "_GROUPS", tmp_path)
    for name in ("_quota", "_requested"):
        monkeypatch.setattr(threads, name, getattr(threads, name).__wrapped__)
    assert pk.get_num_threads() == count


@pytest.mark.parametrize("count", [1, 2])
def test_subnormals_are_kept_while_pytorch_flushes_them(count):
    import torch

    tiny = np.full(1 << 20, 2.0**-140, np.float32)
    pk.set_num_threads(count)
    assert torch.set_flush_denormal(True)
    try:
        results = [pk.elementwise(lambda x: x / 2 + 2.0**-142)(tiny) for _ in range(4)]
        still_flushes = not (tiny * 2).view(np.int32).any()
    finally:
        torch.set_flush_denormal(False)
    assert still_flushes
    assert all((result.view(np.int32) == 256 + 128).all() for result in results)

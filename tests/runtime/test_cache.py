"""Whatever happens to the kernel cache, a call ends in the right result."""

import os
import signal
import subprocess

import numpy as np
import pytest

import polykern as pk
from polykern.backends.cpu import CpuBackend, machines
from polykern.runtime import cache, hooks
from tests.support.processes import LONG, in_new_process, start

pytestmark = pytest.mark.standalone

X, W = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4), np.full((2, 1, 1, 1), 2, np.float32)

IMPORTS = """
    import os, resource, signal, sys
    import numpy as np, polykern as pk, polykern.backends.cpu
    from polykern.runtime import hooks

    # Under a limit on the size of files, Python would leave truncated bytecode for every process.
    sys.dont_write_bytecode = True

    def call():
        compiled = []
        with hooks.observe_compiles(compiled.append):
            y = pk.depthwise_conv(np.ones((1, 2, 5, 5), "f4"), np.ones((2, 1, 3, 3), "f4"))
        assert (y == 9).all()
        print(len(compiled))
"""


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compiles_as_if_new():
    """How many kernels a back end with nothing loaded has to compile for one right call."""
    compiled, fresh = [], CpuBackend(machines.host_target())
    with hooks.use_backend(fresh), hooks.observe_compiles(compiled.append):
        np.testing.assert_array_equal(pk.depthwise_conv(X, W, stride=9), 2 * X[..., :1, :1])
    return len(compiled)


def test_a_kernel_is_compiled_once_into_a_private_directory(cache_dir):
    assert [compiles_as_if_new(), compiles_as_if_new()] == [1, 0]
    assert cache_dir.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: cache._wrap("0" * 64, b"another kernel's code"),
    ],
)
def test_a_damaged_or_foreign_entry_is_rebuilt(cache_dir, damage):
    compiles_as_if_new()
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles_as_if_new(), compiles_as_if_new()] == [1, 0]


def test_an_unusable_cache_only_costs_a_compile(cache_dir):
    cache_dir.write_text("a file in the directory's place")
    assert [compiles_as_if_new(), compiles_as_if_new()] == [1, 1]


def test_a_cache_that_others_can_write_is_not_trusted(cache_dir):
    compiles_as_if_new()
    cache_dir.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert compiles_as_if_new() == 1


def test_trimming_keeps_the_newest_and_spares_other_files(cache_dir):
    for age in range(3):
        cache.write(f"{age + 1:064x}", bytes(1000))
        os.utime(cache_dir / f"{age + 1:064x}.kernel", (1000 - age, 1000 - age))
    (cache_dir / "notes.txt").write_text("not ours")
    assert cache.trim(2500) == 1
    assert cache.read(f"{3:064x}") is None
    assert cache.clear() == 2
    assert [path.name for path in cache_dir.iterdir()] == ["notes.txt"]


def test_the_dump_switch_prints_each_form(monkeypatch, capsys):
    monkeypatch.setenv("POLYKERN_DUMP", "IR, llvm,asm")
    compiles_as_if_new()
    printed = capsys.readouterr().err
    assert all(text in printed for text in ("simd kernel", "define void", "polykern_kernel:"))


def test_a_flipped_bit_anywhere_is_noticed(cache_dir):
    key = cache.key("a kernel")
    cache.write(key, b"its code")
    (entry,) = cache.entries()
    good = entry.read_bytes()
    for place in range(len(good)):
        entry.write_bytes(good[:place] + bytes([good[place] ^ 1 << place % 8]) + good[place + 1 :])
        assert cache.read(key) is None


def make_sparse(path):
    path.touch()
    os.truncate(path, 2 * cache.MOST_BYTES)


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, make_sparse, lambda path: path.symlink_to("/dev/zero")]
)
def test_something_else_in_an_entrys_place_is_not_read(cache_dir, make):
    compiles_as_if_new()
    (entry,) = cache.entries()
    entry.unlink()
    make(entry)
    assert compiles_as_if_new() == 1
    cache.clear()


def test_an_entry_that_others_could_have_written_is_replaced(cache_dir):
    compiles_as_if_new()
    (entry,) = cache.entries()
    entry.chmod(0o666)
    assert [compiles_as_if_new(), compiles_as_if_new()] == [1, 0]


def test_another_users_cache_is_not_trusted(cache_dir, monkeypatch):
    compiles_as_if_new()
    if os.geteuid() == 0:
        os.chown(cache_dir, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert compiles_as_if_new() == 1


def test_the_size_stays_bounded(cache_dir, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    sizes = np.random.default_rng(0).integers(1, 20_000, 400)
    for number, size in enumerate(sizes):
        cache.write(f"{number * 0x9E3779B97F4A7C15 >> 7:064x}", bytes(size))
        held = sum(status.st_size for status in cache.entries().values())
        assert held <= cache.MOST_BYTES
    assert held > cache.MOST_BYTES / 2


def test_a_full_disk_leaves_nothing_behind(cache_dir):
    in_new_process(f"""{IMPORTS}
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    call()
    """)
    assert list(cache_dir.iterdir()) == []


def test_a_kill_in_mid_write_leaves_no_entry(cache_dir):
    killed = start(f"""{IMPORTS}
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    call()
    """)
    killed.communicate(timeout=120)
    assert killed.returncode == -signal.SIGXFSZ
    assert [(path.suffix, status.st_size) for path, status in cache.entries().items()] == [
        (".part", 100)
    ]
    assert int(in_new_process(f"{IMPORTS}\n    call()").stdout) > 0
    cache.clear()
    assert list(cache_dir.iterdir()) == []


def test_a_read_only_directory_is_read_and_left_alone(cache_dir, monkeypatch):
    compiles_as_if_new()
    before = set(cache_dir.iterdir())
    cache_dir.chmod(0o555)
    monkeypatch.chdir(cache_dir)  # another user could not walk down to it
    monkeypatch.setenv("POLYKERN_CACHE_DIR", ".")
    user = os.geteuid()
    os.seteuid(user or 12345)  # root would write to it anyway
    try:
        cache.write(cache.key("another kernel"), b"its code")
        assert compiles_as_if_new() == 0
    finally:
        os.seteuid(user)
    assert set(cache_dir.iterdir()) == before


def test_a_directory_that_disappears_is_made_again(cache_dir):
    compiles_as_if_new()
    cache.clear()
    cache_dir.rmdir()
    assert [compiles_as_if_new(), compiles_as_if_new()] == [1, 0]


def test_many_processes_share_an_empty_cache(cache_dir):
    script = f"""{IMPORTS}
    with hooks.observe_compiles(lambda _: (print(flush=True), sys.stdin.read())):
        call()
    """
    processes = [start(script, stdin=subprocess.PIPE) for _ in range(16 if LONG else 4)]
    for process in processes:  # each has missed the cache, and waits to compile
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    compiles = [int(process.stdout.read()) for process in processes]
    assert [process.wait() for process in processes] == [0] * len(processes)
    assert min(compiles) > 0
    # The loop that shares out tasks is stored too.
    assert [path.suffix for path in cache_dir.iterdir()] == [".kernel"] * (max(compiles) + 1)
    assert int(in_new_process(f"{IMPORTS}\n    call()").stdout) == 0

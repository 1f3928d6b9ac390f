"""Threads, forks, signals and exits: no hang, no crash and no wrong result."""

import os
import sys

import pytest

from tests.support.processes import LONG, in_new_process

# `check(n)` compiles a new kernel for each n in each process, and uses several threads.
CHECK = """
        import os, signal, sys, threading, time, numpy as np, polykern as pk

        functions = {}

        def check(n, batch=8):
            if n not in functions:
                functions[n] = pk.elementwise(lambda x, own=os.getpid(): x * n + own - own)
            assert (functions[n](np.ones((batch, 8, 64, 64), "i4")) == n).all()

        def in_threads(count, job, **options):
            threading.excepthook = lambda fault: (print(fault, file=sys.stderr), os._exit(1))
            threads = [threading.Thread(target=job, args=[n], **options) for n in range(count)]
            [thread.start() for thread in threads]
            return threads

        pk.set_num_threads(3)
"""
THREADS_THEN_A_FORK = """
        for _ in range(50):
            check(0, 32)
        assert threading.active_count() == (1 if "torch" in sys.modules else 3)
        if (child := os.fork()) == 0:
            check(1, 32)
            os._exit(pk.get_num_threads() != 1)
        assert os.waitpid(child, 0)[1] == 0
"""
EIGHT_THREADS_CALL_AND_COMPILE_AT_ONCE = """
        interval, together = sys.getswitchinterval(), threading.Barrier(8)
        sys.setswitchinterval(1e-5)

        def work(thread):
            together.wait()  # the first use of a name imports its modules
            scaled = pk.elementwise(lambda x: x * thread)
            for turn in range(10):
                check((thread + turn) % 4, batch=2 * turn + 1)
                assert scaled(np.ones(turn + 1, "i4")).sum() == thread * (turn + 1)
                x = np.full((turn + 1, 8, 64, 64), thread, "f4")
                assert (pk.depthwise_conv(x, np.ones((8, 1, 1, 2), "f4")) == 2 * thread).all()
                assert pk.repeats_to_index(np.array([thread, 1])).sum() == 1
                assert pk.categorical(np.eye(8)[thread], seed=turn) == thread
                assert (pk.resize(np.full((9, 9, 1), thread, "u1"), turn % 3 + 6) == thread).all()

        [thread.join() for thread in in_threads(8, work)]
        sys.setswitchinterval(interval)
"""
CTRL_C_AT_ANY_MOMENT = f"""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random, interrupted = np.random.default_rng(0), 0
        for turn in range({1500 if LONG else 60}):
            try:
                signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-4, -1.5))
                for _ in range(100):  # a signal that lands in a finaliser is dropped
                    check(turn // 15 + 10, batch=turn % 5 + 12)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
        assert interrupted > 10
        in_threads(1, lambda _: [check(n) for n in range(9, 15)])[0].join()  # no lock is still held
"""
EXIT_WITH_WORK_IN_FLIGHT = """
        def endless(thread):
            for turn in range(10**9):
                check(turn % 50 + 20 if thread else 0, batch=64)

        in_threads(3, endless, daemon=True)
        time.sleep(0.3)
"""


@pytest.mark.parametrize("prelude", ["", "import torch"], ids=["own pool", "OpenMP"])
def test_each_kind_of_team_survives_threads_a_fork_ctrl_c_and_the_exit(prelude):
    """In one process, since importing PyTorch takes longer than all four."""
    trials = THREADS_THEN_A_FORK, EIGHT_THREADS_CALL_AND_COMPILE_AT_ONCE, CTRL_C_AT_ANY_MOMENT
    in_new_process(
        f"""
        {prelude}{CHECK}{"".join(trials)}{EXIT_WITH_WORK_IN_FLIGHT}""",
        seconds=1200 if LONG else 240,
    )


def test_a_fork_before_the_first_call_does_not_join_a_dead_team():
    in_new_process("""
        import os, signal, numpy as np, torch, polykern as pk
        torch.set_num_threads(2)
        torch.randn(1000, 1000).exp()
        child = os.fork()
        if child == 0:
            signal.alarm(60)
            y = pk.depthwise_conv(np.ones((8, 8, 128, 128), "f4"), np.ones((8, 1, 3, 3), "f4"))
            os._exit(not (y == 9).all())
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize(
    "busy_with", ["check(turn % 50)", "check(0, 64)"], ids=["compile", "launch"]
)
def test_a_fork_while_another_thread_is_busy(busy_with):
    in_new_process(f"""{CHECK}
        check(0, 64)
        stop = threading.Event()

        def work(_):
            turn = 0
            while not stop.is_set():
                turn += 1
                {busy_with}

        (worker,) = in_threads(1, work)
        for fork in range({40 if LONG else 5}):
            time.sleep(0.013 * (fork % 7))
            if (child := os.fork()) == 0:
                signal.alarm(60)
                check(fork + 1)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        worker.join()
    """)


def test_ctrl_c_at_each_place_in_a_first_call(tmp_path):
    """A random signal seldom hits the few instructions between taking a lock and guarding it."""
    holding_state = ["llvmlite", "contextlib", "threading", "compiling", "backend.py", "teams.py"]
    in_new_process(
        f"""{CHECK}
        import gc, itertools
        from tests.support.interrupts import interrupt_everywhere
        from polykern.lang import tracer

        def first_call():
            n = next(numbers)
            assert (pk.elementwise(lambda x: x * n)(np.ones(3, "i4")) == n).all()
            assert len(pk.repeats_to_index(np.array([n, 1]))) == n + 1
            check(0, batch=12)

        numbers = itertools.count()
        first_call()
        # As at an interactive prompt, the tracebacks stay alive.
        errors = []
        for error in interrupt_everywhere(first_call, {[""] if LONG else holding_state}):
            errors.append(error)
            assert gc.isenabled() and not tracer.is_tracing() and not tracer.is_recording()
        assert len(errors) > 50
        in_threads(1, lambda _: first_call())[0].join()  # no lock is still held
        """,
        seconds=1200 if LONG else 120,
        PYTHONPATH=os.pathsep.join(sys.path),
        POLYKERN_CACHE_DIR=str(tmp_path),
    )


def test_the_main_thread_never_takes_llvmlite_s_lock():
    in_new_process(f"""{CHECK}
        entered = set()
        sys.setprofile(lambda frame, *_: entered.add(frame.f_code.co_filename))
        check(0)
        sys.setprofile(None)
        assert any("polykern" in file for file in entered)
        assert sys.modules["llvmlite.binding.ffi"].__file__ not in entered
    """)


def test_a_first_call_after_another_library_kept_llvmlite_s_lock():
    in_new_process(f"""{CHECK}
        from llvmlite.binding import ffi
        ffi.lib._lock.__enter__()
        check(0)
    """)


def test_a_finaliser_never_runs_beside_a_waiting_compile():
    """It might make a first call, or want any other lock that the caller holds."""
    in_new_process(f"""{CHECK}
        import gc
        collectors = set()
        gc.callbacks.append(lambda *_: collectors.add(threading.get_ident()))
        gc.set_threshold(10, 10**6)
        pk.set_num_threads(1)
        check(0)
        assert collectors == {{threading.get_ident()}} and gc.isenabled()
    """)


def test_ctrl_c_does_not_end_a_fork_s_wait_for_a_compile():
    in_new_process("""
        import os, signal, threading, time
        from polykern.runtime.compiling import COMPILING

        def compile_slowly():
            with COMPILING:
                begun.set()
                forking.wait()
                time.sleep(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.2)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        begun, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)
        threading.Thread(target=compile_slowly).start()
        begun.wait()
        if (child := os.fork()) == 0:
            os._exit(not COMPILING.acquire(timeout=2))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_fork_and_the_exit_wait_for_a_compile_that_ctrl_c_left_running():
    done = in_new_process("""
        import atexit, os, signal, time
        atexit.register(lambda: print(quick(), flush=True))  # runs after the library's own
        from polykern.runtime.compiling import calls_llvm

        @calls_llvm
        def slow():
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.3)
            print("finished", flush=True)

        def interrupt():
            try:
                slow()
            except KeyboardInterrupt:
                pass

        quick = calls_llvm(lambda: "usable")
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        interrupt()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            print(quick(), flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        interrupt()
    """)
    assert done.stdout.split() == ["finished", "usable"] * 2


def test_exit_waits_for_a_daemon_thread_to_leave_the_compiler():
    done = in_new_process("""
        import threading, time
        from polykern.runtime.compiling import calls_llvm

        @calls_llvm
        def compile_slowly():
            inside.set()
            time.sleep(0.5)
            print("finished", flush=True)

        inside = threading.Event()
        threading.Thread(target=compile_slowly, daemon=True).start()
        inside.wait()
    """)
    assert done.stdout == "finished\n"


@pytest.mark.gpu
def test_exit_with_work_queued_on_the_gpu():
    in_new_process("""
        import torch, polykern as pk
        x, w = torch.ones(64, 64, 256, 256, device="cuda"), torch.ones(64, 1, 5, 5, device="cuda")
        for _ in range(200):
            pk.depthwise_conv(x, w)
        assert not torch.cuda.current_stream().query()
    """)


@pytest.mark.gpu
def test_a_good_call_follows_running_out_of_gpu_memory():
    in_new_process("""
        import pytest, torch, polykern as pk
        torch.cuda.set_per_process_memory_fraction(0.01)
        total = torch.cuda.get_device_properties(0).total_memory
        one = torch.ones(1, device="cuda")
        for count, error in ((total // 8, torch.OutOfMemoryError), (total, MemoryError)):
            for repeats in (count, torch.tensor([count], device="cuda")):
                with pytest.raises(error):
                    pk.repeat_interleave(one, repeats)
                assert pk.repeat_interleave(one, torch.tensor([3], device="cuda")).sum() == 3
    """)


@pytest.mark.gpu
def test_eight_threads_on_their_own_streams():
    in_new_process(f"""
        import torch{CHECK}
        def work(thread):
            with torch.cuda.stream(torch.cuda.Stream()):
                for turn in range(30):
                    x = torch.full((turn + 1, 8, 16, 16), 2.0, device="cuda")
                    taps = (thread + turn) % 4 + 1
                    y = pk.depthwise_conv(x, torch.ones(8, 1, taps, 3, device="cuda"))
                    assert (y == 6 * taps).all()
                    counts = torch.tensor([thread, turn], device="cuda")
                    assert pk.repeats_to_index(counts).sum() == turn

        [thread.join() for thread in in_threads(8, work)]
    """)

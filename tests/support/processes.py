"""Running code in another process, and the longer mode of tests."""

import contextlib
import gc
import io
import multiprocessing
import os
import subprocess
import sys
import textwrap
import warnings

LONG = bool(os.environ.get("POLYKERN_LONG_TESTS"))
"""Whether the tests that have a longer mode use it."""


def seeds(quick, long):
    """A fuzzer's seeds. POLYKERN_TEST_SEED moves them on, to try new ones."""
    first = int(os.environ.get("POLYKERN_TEST_SEED", "0"))
    return range(first, first + (long if LONG else quick))


def start(script, stdin=None, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


def in_new_process(script, seconds=120, **environment):
    """Fails unless the process ends well, and in time."""
    with start(script, **environment) as process:
        try:
            stdout, stderr = process.communicate(timeout=seconds)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)


def beside_pytorch(function, *calls, seconds=600):
    """What `function` gives for each tuple of arguments, at once and each in a process of its own.

    They start with PyTorch's compiler imported and polykern not, which saves each some seconds.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx", "torch.distributed.fsdp"])
    with context.Pool(len(calls), _adopt, [dict(os.environ)]) as pool:
        return pool.starmap_async(function, calls, chunksize=1).get(seconds)


def _adopt(environment):
    os.environ.update(environment)
    gc.freeze()


def printed_by(script, environment):
    os.environ.update(environment)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(script, vars(sys.modules["__main__"]))
    return printed.getvalue()


def run_apart(function, *arguments, seconds=1200):
    """The exit code of a forked child that makes the call, and so may crash. It has one thread."""

    def call():
        gc.freeze()  # finalisers of other tests' garbage may wait for threads that are gone
        function(*arguments)

    child = multiprocessing.get_context("fork").Process(target=call)
    with warnings.catch_warnings(action="ignore"):  # of threads, which the child does not use
        child.start()
    child.join(seconds)
    child.kill()
    child.join()
    return child.exitcode

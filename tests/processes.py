"""Running a script in a new Python process."""

import os
import subprocess
import sys
import textwrap

LONG = bool(os.environ.get("POLYKERN_LONG_TESTS"))
"""Whether the tests that have a longer mode use it."""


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

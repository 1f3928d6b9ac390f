"""Runs the `polykern` command in this process. Older typer's own runner mixes the two streams."""

import io
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest

from polykern.cli import app


def run(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as ending:
        app(list(map(str, arguments)), prog_name="polykern")
    return SimpleNamespace(
        exit_code=ending.value.code, stdout=stdout.getvalue(), stderr=stderr.getvalue()
    )

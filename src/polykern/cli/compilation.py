"""Filling a cache directory for `polykern compile`, and saying what is in it."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from polykern.backends import ahead
from polykern.backends.cuda.images import find_ptxas
from polykern.bench.tables import Table
from polykern.cli import output
from polykern.core.errors import DeviceError, KernelError, NoKernelError
from polykern.core.targets import Target
from polykern.ir.nodes import Function
from polykern.runtime import backend, cache
from polykern.runtime.operators import REGISTRY, Operator
from polykern.testing import samples
from polykern.testing.catalogue import CATALOGUE

_VARIABLE = "POLYKERN_CACHE_DIR"


class Subject(Protocol):
    """A model, and the calls that it makes."""

    notes: dict[str, str]

    def calls(self, target: Target) -> list[tuple[Operator, Any]]: ...


@dataclasses.dataclass
class Report:
    target: str
    kernels: int = 0
    compiled: int = 0
    """The others were in the cache already."""
    operators: dict[str, int] = dataclasses.field(default_factory=dict)
    """How many kernels each has. Some are shared."""
    notes: list[str] = dataclasses.field(default_factory=list)


def targets(names: list[str]) -> list[Target]:
    try:
        if not names:
            return [backend.get("cuda" if backend.device_count("cuda") else "cpu").target]
        each = (name for given in names for name in given.split(","))
        return list(dict.fromkeys(target for name in each for target in ahead.targets_named(name)))
    except (ValueError, DeviceError, NoKernelError) as error:
        output.fail(str(error))


@contextmanager
def filling(folder: Path | None) -> Iterator[Path]:
    """Make the folder the cache. Anyone may read a new one, as a container's user must."""
    before, chosen = os.environ.get(_VARIABLE), folder or cache.directory()
    try:
        chosen = chosen.expanduser()
        chosen.mkdir(mode=0o755, parents=True, exist_ok=True)
    except RuntimeError:
        output.fail(f"cannot make the directory {chosen}: there is no such home directory")
    except OSError as error:
        output.fail(f"cannot make the directory {chosen}: {error.strerror}")
    os.environ[_VARIABLE] = str(chosen)
    try:
        yield chosen
    finally:
        os.environ.pop(_VARIABLE)
        os.environ.update({} if before is None else {_VARIABLE: before})


def run(
    target: Target, subject: Subject | None, dtype: str | None, progress: output.Progress
) -> Report:
    report, before = Report(target.name), progress.kernels
    ptxas = find_ptxas(target.name) if target.device == "cuda" else None
    compiler, keys = ahead.compiler_for(target, ptxas), dict[str, set[str]]()
    users: dict[Function, set[str]] = {}
    progress.step(target.name)
    try:
        for op, call, any_size in _calls(target, subject, dtype):
            for function in ahead.kernels_for(op, call, target, any_size=any_size):
                if not users:  # before minutes of compiling, not after
                    _require_stored(*compiler.store_all([function]))
                users.setdefault(function, set()).add(op.name)
        stored = compiler.store_all([*users])
    except (DeviceError, KernelError, NoKernelError) as error:
        output.fail(f"compiling for {target.name} failed: {error}")
    for names, key in zip(users.values(), stored, strict=True):
        _require_stored(key)
        for name in names:
            keys.setdefault(name, set()).add(key)
    ahead.store_stubs()
    report.kernels, report.compiled = len(set(stored)), progress.kernels - before
    report.operators = {name: len(found) for name, found in sorted(keys.items())}

    if subject is None:
        report.notes += _left_out(target, set(keys), dtype)
    elif keys or subject.notes:
        report.notes += subject.notes.values()
    else:
        report.notes.append("The model calls no polykern operator, so it needs no kernel.")
    if target.name in ("sse2", "avx2"):
        report.notes.append(f"A CPU with later instructions needs POLYKERN_CPU={target.name}.")
    if target.device == "cuda" and ptxas is None:
        report.notes.append(
            "No ptxas here knows this GPU, so the driver will assemble the PTX on loading."
        )
    return report


def _calls(
    target: Target, subject: Subject | None, dtype: str | None
) -> Iterator[tuple[Operator, Any, bool]]:
    """Operators and declared calls, each with whether it is one that a deployment will make."""
    if subject is not None:
        yield from ((op, call, True) for op, call in subject.calls(target))
    for example in [*(CATALOGUE if subject is None else ()), *samples.EXAMPLES]:
        if target.device not in getattr(example.function, "devices", [target.device]):
            continue
        dtypes = [each for each in example.dtypes if dtype in (None, each.name)]
        for case in (case for each in dtypes for case in example.cases(each)):
            for op, call in samples.rehearse(example.function, case, target):
                yield op, call, example in samples.EXAMPLES


def _require_stored(key: str) -> None:
    """The cache itself takes a failure to write in silence."""
    if cache.read(key) is None:
        output.fail(
            f"cannot keep kernels in {cache.directory()}; it must have room, be writable, and "
            "not be writable by other users"
        )


def _left_out(target: Target, reached: set[str], dtype: str | None) -> Iterator[str]:
    for name, op in sorted(REGISTRY.items()):
        if name not in reached and dtype is None and op.serves(target.device):
            yield f"{name} was left out: give it a case with @polykern.testing.example."
    if importlib.util.find_spec("torch") is None:
        yield "Without PyTorch, kernels that only autograd reaches were left out."


def show(folder: Path, reports: list[Report], *, as_json: bool) -> None:
    if as_json:
        each = [dataclasses.asdict(report) for report in reports]
        output.show_json({"directory": str(folder), "targets": each})
        return
    for report in reports:
        title = f"{report.target}: {output.counted(report.kernels, 'kernel')}"
        table = Table(f"{title}, {report.compiled} of them new", notes=report.notes)
        table.rows += [{"operator": name, "kernels": n} for name, n in report.operators.items()]
        output.show_table(table)
    output.say(f"To use them, set {_VARIABLE} to {folder}, or to a copy of it.")

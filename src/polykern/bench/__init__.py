"""Benchmarks beside the peers and the floor. Each module of `suites` has `run(settings)`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator

from polykern.bench import suites
from polykern.bench.tables import Settings, Table


def suite_names() -> list[str]:
    return [
        module.name for module in pkgutil.iter_modules(suites.__path__) if module.name[0] != "_"
    ]


def run_suite(name: str, settings: Settings) -> Iterator[Table]:
    yield from importlib.import_module(f"{suites.__name__}.{name}").run(settings)

"""Loads object code into this process."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import llvmlite.binding as llvm

from polykern.backends.llvm import compiler
from polykern.runtime.backend import COMPILING

_library_numbers = itertools.count()


@functools.cache
def _linker() -> Any:
    compiler.initialize()
    linker = llvm.create_lljit_compiler()
    linker.close = lambda: None  # it owns the code, so it must outlive every thread
    return linker


def link(code: bytes, symbol: str) -> int:
    """The address of a function. It is never unloaded: a daemon thread may be inside at exit."""
    with COMPILING:
        builder = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(symbol)
        library = builder.link(_linker(), f"library{next(_library_numbers)}")
        library.detach()
        return int(library[symbol])

"""Loads object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
import sys
from collections.abc import Iterable
from typing import Any

from polykern.backends.llvm import compiler
from polykern.runtime import cache
from polykern.runtime.compiling import calls_llvm

STUBS: list[Stub] = []

_library_numbers = itertools.count()


@functools.cache
def _linker() -> Any:
    compiler.initialize()
    # The older linker maps an object's sections one by one, and ends the process if two land more
    # than 2 GB apart. JITLink maps them together. llvmlite's is untried on Windows.
    linker = compiler.llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
    linker.close = lambda: None  # it owns the code, so it must outlive every thread
    return linker


@calls_llvm
def link(code: bytes, symbol: str, from_python: Iterable[str] = ()) -> int:
    """The address of a function. It is never unloaded: a daemon thread may be inside at exit."""
    builder = compiler.llvm.JITLibraryBuilder().add_object_img(code).export_symbol(symbol)
    for name in from_python:
        builder.import_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    library = builder.link(_linker(), f"library{next(_library_numbers)}")
    library.detach()
    return int(library[symbol])


class Stub:
    """A function written in LLVM IR, which the disk cache keeps as it keeps kernels.

    Make it when its module is imported, so that `polykern compile` finds it. It may declare and
    use Python's C API.
    """

    def __init__(self, symbol: str, source: str) -> None:
        self._symbol, self._source = symbol, source
        STUBS.append(self)

    def code(self, architecture: str) -> bytes:
        machine = compiler.Machine(compiler.triple(architecture), "")
        key = cache.key(machine.triple, compiler.VERSION, self._source)
        code = cache.read(key)
        if code is None:
            code = compiler.object_code(self._source, machine)
            cache.write(key, code)
        return code

    @functools.cached_property
    def address(self) -> int:
        from_python = set(re.findall(r"@(_?Py\w+)", self._source))
        return link(self.code(compiler.host_architecture()), self._symbol, from_python)

"""Loads object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from polykern.backends.llvm import compiler
from polykern.runtime import cache
from polykern.runtime.compiling import calls_llvm

STUBS: list[Stub] = []

_LIBRARIES_PER_LINKER = 256
"""A linker keeps a few kilobytes of each library that it has unloaded, so it is replaced."""

T = TypeVar("T")

_linker: Any = None
_library_numbers = itertools.count()
_libraries: dict[int, tuple[weakref.ref[Any], Any]] = {}
_unused: list[weakref.ref[Any]] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_libraries))  # a thread may be inside one at exit


def _link(code: bytes, symbol: str, imports: Mapping[str, Any]) -> Any:
    global _linker
    number = next(_library_numbers)
    if _linker is None or number % _LIBRARIES_PER_LINKER == 0:
        compiler.initialize()
        # The older linker maps an object's sections one by one, and ends the process if two land
        # more than 2 GB apart. JITLink maps them together. llvmlite's is untried on Windows.
        # A linker lives on for as long as any of its libraries.
        _linker = compiler.llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
    builder = compiler.llvm.JITLibraryBuilder().add_object_img(code).export_symbol(symbol)
    if sys.platform == "win32":
        imports = {**imports, "__chkstk": ctypes.WinDLL("ntdll")["__chkstk"]}
    for name, function in imports.items():
        builder.import_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return builder.link(_linker, f"library{number}")


@calls_llvm
def link(code: bytes, symbol: str, from_python: Iterable[str] = ()) -> int:
    """The address of a function that is never unloaded."""
    library = _link(code, symbol, {name: ctypes.pythonapi[name] for name in from_python})
    library.detach()
    return int(library[symbol])


@calls_llvm
def load(code: bytes, symbol: str, prototype: Callable[[int], T]) -> T:
    """A ctypes object for the function. Once nothing refers to it, the next load unloads its code.

    A finaliser could not do that, since it may run at any point of any thread.
    """
    while _unused:
        _libraries.pop(id(_unused.pop()))[1].close()
    library = _link(code, symbol, {})
    function = prototype(library[symbol])
    watcher = weakref.ref(function, _unused.append)
    _libraries[id(watcher)] = watcher, library
    return function


PAUSE = "; pause"
"""In a stub's loop that waits. It leaves the core to a sibling thread for some tens of cycles."""
_PAUSES = {
    "x86_64": ("call void @llvm.x86.sse2.pause()", "declare void @llvm.x86.sse2.pause()"),
    "aarch64": ("call void @llvm.aarch64.isb(i32 15)", "declare void @llvm.aarch64.isb(i32)"),
}


class Stub:
    """A function written in LLVM IR, which the disk cache keeps as it keeps kernels.

    Make it when its module is imported, so that `polykern compile` finds it. It may declare and
    use Python's C API.
    """

    def __init__(self, symbol: str, source: str) -> None:
        self._symbol, self.source = symbol, source
        STUBS.append(self)

    def code(self, architecture: str) -> bytes:
        machine = compiler.Machine(compiler.triple(architecture), "")
        key = cache.key(machine.triple, compiler.VERSION, self.source)
        code = cache.read(key)
        if code is None:
            pause, declaration = _PAUSES[architecture]
            code = compiler.object_code(self.source.replace(PAUSE, pause) + declaration, machine)
            cache.write(key, code)
        return code

    @functools.cached_property
    def address(self) -> int:
        from_python = set(re.findall(r"@(_?Py\w+)", self.source))
        return link(self.code(compiler.host_architecture()), self._symbol, from_python)

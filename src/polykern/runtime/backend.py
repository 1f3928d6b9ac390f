"""The protocol that adapts a kind of device."""

from __future__ import annotations

import functools
import importlib
import operator
import os
import struct
import sys
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from polykern.core.dtypes import f64
from polykern.core.errors import DeviceError, KernelError
from polykern.core.recent import recent_slots
from polykern.core.targets import Model, Target
from polykern.core.views import Scalar, View
from polykern.ir.nodes import Function
from polykern.ir.printer import format_function
from polykern.ir.verifier import verify
from polykern.runtime import cache, dump, hooks
from polykern.runtime.compiling import COMPILING, without_collections
from polykern.runtime.plans import Launch

Runner = Callable[[list[Any], int], None]
"""Runs a plan, given an address or number for each buffer, and a stream (0 on a CPU)."""
SizedRunner = Callable[[list[Any], int, Any], None]
"""It is also given a tuple for each launch: its tasks, and then its numbers."""


class DeviceKind(NamedTuple):
    model: Model
    module: str
    """Imported on first use. It has `device_count()` and `open_device(number)`."""
    array: tuple[str, str] | None = None
    """The module and name of the array class that `module` has a `FRONTEND` for."""


DEVICES = {
    "cpu": DeviceKind("simd", "polykern.backends.cpu"),
    "cuda": DeviceKind("simt", "polykern.backends.cuda"),
}

PLUGIN_GROUP = "polykern.devices"

MOST_LOADED = 1024
"""How many kernels a device keeps, besides those that prepared calls use."""

_opened: dict[tuple[str, int], Backend] = {}


class Memory(NamedTuple):
    """A call's buffers: its arguments, new outputs and scratch, with tables as the rest."""

    buffers: Sequence[View | Scalar | None]
    arguments: int
    outputs: int
    scratch: int


class Step(NamedTuple):
    """A traced launch. Its parameters are the buffers at `places`, and then `numbers`."""

    function: Function
    tasks: int
    places: list[int]
    numbers: list[int | float]

    @classmethod
    def of(
        cls,
        launch: Launch,
        target: Target,
        buffers: Sequence[View | Scalar | None],
        places: dict[str, int],
        writable: set[int],
    ) -> Step:
        function, operands, numbers = launch.trace(target)
        for param, operand in zip(function.params, operands, strict=False):
            name = operand.buffer
            if name not in places:
                raise KernelError(
                    f"{function.name} uses {name!r}, which is no argument, output, scratch or table"
                )
            if param in function.written and places[name] not in writable:
                raise KernelError(f"{function.name} writes {name!r}, which is not an output")
            whole = buffers[places[name]]
            if (
                isinstance(operand, View)
                and isinstance(whole, View)
                and not _inside(operand, whole)
            ):
                raise KernelError(f"{function.name} is given a view that reaches outside {name!r}")
        return cls(function, launch.tasks, [places[o.buffer] for o in operands], numbers)

    @property
    def written(self) -> set[int]:
        """The places of the buffers that it stores through."""
        pairs = zip(self.function.params, self.places, strict=False)
        return {place for param, place in pairs if param in self.function.written}

    def packing(self, prefix: str) -> tuple[Callable[..., bytes], Callable[[Any], Any], bytes]:
        """How to fill the 8-byte slots: `pack(*prefix_values, *pick(values)) + numbers`."""
        count, places = len(self.places), self.places
        pack, pack_numbers = _packers(self.function, prefix, count)
        pick = operator.itemgetter(*places) if count > 1 else lambda of: [of[p] for p in places]
        return pack, pick, pack_numbers(*self.numbers)


def resized(steps: Sequence[Step], sizes: Sequence[Any]) -> list[Step]:
    """The same launches, each with the tasks and the numbers of its item of `sizes`."""
    return [
        Step(step.function, tasks, step.places, numbers)
        for step, (tasks, *numbers) in zip(steps, sizes, strict=True)
    ]


def slot_codes(function: Function) -> str:
    """For each parameter, the code of `struct` that fills its slot."""
    types = [param.type for param in function.params]
    return "".join("d" if t.dtype is f64 and t.holder == "value" else "q" for t in types)


@functools.lru_cache(256)
def _packers(function: Function, prefix: str, count: int) -> list[Callable[..., bytes]]:
    codes = slot_codes(function)
    return [struct.Struct(part).pack for part in (prefix + codes[:count], codes[count:])]


def _inside(part: View, whole: View) -> bool:
    (low, high), (floor, ceiling) = (
        [view.byte_offset + edge * view.dtype.itemsize for edge in view.extent]
        for view in (part, whole)
    )
    return low == high or floor <= low < high <= ceiling


class Backend(ABC):
    """One device."""

    target: Target
    description: str

    @property
    def memory_bytes(self) -> int:
        """The size of the device's memory. By default, the host's."""
        if not hasattr(os, "sysconf"):
            return sys.maxsize
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    @abstractmethod
    def bind(self, steps: Sequence[Step], memory: Memory) -> Runner:
        """Do all that can be done before the data is known."""

    def bind_any_size(self, steps: Sequence[Step]) -> SizedRunner:
        """The CPU and CUDA have this. The steps' own numbers are not used."""
        raise NotImplementedError

    def load_all(self, functions: Iterable[Function]) -> None:  # noqa: B027 - optional
        """Get ready to bind these kernels, which may be quicker than one by one."""

    def forms(self, function: Function) -> dict[str, Callable[[], str]]:
        """The stages of a kernel that POLYKERN_DUMP can print, besides the IR."""
        return {}

    def dump(self, function: Function) -> None:
        forms = {"ir": lambda: format_function(function), **self.forms(function)}
        dump.print_requested(function.name, forms)


class CompilingBackend(Backend):
    """A device that runs machine code, kept in the disk cache."""

    def __init__(self) -> None:
        self._keys: weakref.WeakKeyDictionary[Function, str] = weakref.WeakKeyDictionary()
        self._loaded = recent_slots(MOST_LOADED)

    @property
    @abstractmethod
    def compiler(self) -> str:
        """The versions and options of everything outside polykern that shapes the code."""

    @abstractmethod
    def compile(self, function: Function) -> bytes: ...

    @abstractmethod
    def load(self, function: Function, code: bytes) -> Any: ...

    def entry(self, function: Function) -> Any:
        """What `load` gave for this function, compiling it if no cache has it.

        Only the most recent are kept here, so a runner must hold on to those that it needs.
        """
        key = self._key(function)
        slot = self._loaded(key)
        if not slot:
            with COMPILING:
                if not slot:
                    code = self._codes({key: function})[key]
                    self.dump(function)
                    slot.append(self.load(function, code))
        return slot[0]

    def compile_many(self, functions: Sequence[Function]) -> Iterable[bytes]:
        """A back end may override this to use several cores."""
        return map(self.compile, functions)

    def load_all(self, functions: Iterable[Function]) -> None:
        # Tracing keeps nearly all that it makes, so collecting meanwhile only doubles its time.
        by_key = without_collections(lambda: {self._key(each): each for each in functions})
        with COMPILING:
            wanted = {key: each for key, each in by_key.items() if not self._loaded(key)}
            for key, code in self._codes(wanted).items():
                self.dump(wanted[key])
                self._loaded(key).append(self.load(wanted[key], code))

    def store_all(self, functions: Sequence[Function]) -> list[str]:
        """Have the disk cache hold kernels, without loading them. Returns their keys."""
        keys = [*map(self._key, functions)]
        self._codes(dict(zip(keys, functions, strict=True)))
        return keys

    def _key(self, function: Function) -> str:
        key = self._keys.get(function)
        if key is None:
            key = cache.key(self.target.name, self.compiler, format_function(function))
            self._keys[function] = key
        return key

    def _codes(self, by_key: dict[str, Function]) -> dict[str, bytes]:
        found = {key: code for key in by_key if (code := cache.read(key)) is not None}
        missing = {key: function for key, function in by_key.items() if key not in found}
        for function in missing.values():
            hooks.announce_compile(function.name)
            verify(function, self.target)
        for key, code in zip(missing, self.compile_many([*missing.values()]), strict=True):
            cache.write(key, found.setdefault(key, code))
        return found


@functools.cache
def plugins() -> dict[str, DeviceKind]:
    """The kinds of device that packages add. Reading their entry points takes milliseconds."""
    from importlib.metadata import entry_points

    found: dict[str, DeviceKind] = {}
    for point in entry_points(group=PLUGIN_GROUP):
        if point.name in DEVICES or point.name in found:
            continue
        try:
            found[point.name] = DeviceKind(*point.load())
        except Exception as error:  # another package's fault must not stop the other devices
            message = f"polykern cannot load the device plug-in {point.value}: {error!r}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    return dict(sorted(found.items()))


def kinds() -> dict[str, DeviceKind]:
    return DEVICES | plugins()


def kind_named(name: str) -> DeviceKind | None:
    """Looks among the plug-ins only for a name that is not built in."""
    return DEVICES.get(name) or plugins().get(name)


def module_of(kind: str) -> ModuleType:
    try:
        return importlib.import_module((DEVICES.get(kind) or plugins()[kind]).module)
    except ImportError as error:
        if kind in DEVICES:
            raise
        raise DeviceError(f"{kind} devices need {error.name or error}: install it") from error


def device_count(kind: str) -> int:
    try:
        return int(module_of(kind).device_count())
    except DeviceError:
        return 0


def get(kind: str, number: int = 0) -> Backend:
    with COMPILING:
        if (kind, number) not in _opened:
            _opened[kind, number] = module_of(kind).open_device(number)
        return _opened[kind, number]

"""Which methods of a module can reach a function, judged from the names in their code.

Only these are taken over, so that the rest of a model stays as it was. Code can call only what it
can name, so the search looks up each name that a function uses in everything that the function can
see, and goes on into the functions that it finds. It runs none of the model's code, and a wrong
answer costs only speed.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import importlib.util
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

_MOST_STEPS = 3000  # nearest first: a path that is longer is a coincidence of names
_MOST_ITEMS = 256
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_INERT = (str, bytes, int, float, complex, type(None), torch.Tensor)
# Their functions convolve only when handed something that does, or as methods of a module.
_LIBRARIES = frozenset({"torch", "numpy", "polykern", *sys.stdlib_module_names})
_NEVER_WATCHED = frozenset(vars(nn.Module)) - {"forward", "__call__"}
_GROUPS_POSITION = 7


class Reach(NamedTuple):
    """What the code on the way to a target says about a convolution's groups."""

    passes_groups: bool
    reads_own_groups: bool


def methods_reaching(module: nn.Module, *targets: Any) -> dict[str, Reach]:
    """The methods that reach a target by themselves, and not only through one another."""
    methods: dict[str, Any] = _methods(type(module))
    if "forward" in vars(module).copy():  # it hides the class's, so is watched from further out
        methods["_call_impl"] = vars(module)["forward"]
    inside = set(map(id, module.modules())) - {id(module)}
    found = {name: _Search(module, inside, targets).reach(m) for name, m in methods.items()}
    return {name: reach for name, reach in found.items() if reach}


def _methods(cls: type) -> dict[str, FunctionType]:
    members = {name: m for base in reversed(cls.__mro__) for name, m in vars(base).items()}
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, FunctionType)
        and name not in _NEVER_WATCHED
        and member.__module__ != nn.Module.__module__
        and (name == "__call__" or not name.startswith("__"))
    }


class _Uses(NamedTuple):
    """What a piece of code mentions, with the functions nested in it."""

    names: frozenset[str]
    """Globals, attributes, and strings that could be given to getattr."""
    own: frozenset[str]
    """Attributes of `self`, kept apart so that a layer named conv2d is not mistaken for F's."""
    imports: frozenset[str]
    searched: frozenset[str]
    """The variables that getattr is applied to."""
    calls: frozenset[str]
    """Has "groups" if a call may pass some, and "*" if a call unpacks its arguments."""


@functools.lru_cache(4096)
def _uses(code: CodeType) -> _Uses:
    steps = [s for s in dis.get_instructions(code) if s.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
    strings = {c for c in code.co_consts if isinstance(c, str) and c.isidentifier()}
    searched = {
        then.argval[0] if isinstance(then.argval, tuple) else then.argval  # two loads in one step
        for step, then in itertools.pairwise(steps)
        if step.argval == "getattr" and then.opname.startswith("LOAD_") and then.argval
    }
    imports = {
        "." * level.argval + step.argval
        for level, step in zip(steps, steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    }
    names: set[str] = set()
    own: set[str] = set()
    for step, then in itertools.pairwise(steps):
        if then.opcode in dis.hasname:
            (own if step.argval == "self" and then.opname in _ATTRIBUTES else names).add(
                then.argval
            )
    uses = _Uses(*map(frozenset, (names | strings, own, imports, searched, _calls(code, steps))))
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            uses = _Uses(*(a | b for a, b in zip(uses, _uses(nested), strict=True)))
    return uses


def _calls(code: CodeType, steps: list[dis.Instruction]) -> Iterator[str]:
    keywords: tuple[Any, ...] = ()
    last = None
    for step in steps:
        constant = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else None
        if type(constant) is tuple and "groups" in constant:
            keywords = constant
        elif step.opname == "CALL_FUNCTION_EX":
            yield "*"
        elif step.opname in ("CALL", "CALL_KW"):
            is_last = keywords[-1] == "groups" if keywords else step.arg == _GROUPS_POSITION
            if (keywords or (step.arg or 0) >= _GROUPS_POSITION) and not (is_last and last == 1):
                yield "groups"
            keywords = ()
        elif step.opname != "PRECALL":
            last = step.argval if step.opname.startswith("LOAD_") else None


class _Search:
    def __init__(self, module: nn.Module, submodules: set[int], targets: tuple[Any, ...]) -> None:
        self._module, self._submodules = module, submodules
        self._targets = set(map(id, targets))
        self._names = {target.__name__ for target in targets}
        self._pending = collections.deque[tuple[FunctionType, Any]]()
        self._entered: set[tuple[int, int]] = set()
        self._steps = 0
        self._hits = 0
        self._passes_groups = self._reads_own_groups = False

    def reach(self, start: Any) -> Reach | None:
        self._look_through([(start, self._module)], frozenset())
        while self._pending and self._steps < _MOST_STEPS:
            self._enter(*self._pending.popleft())
        return Reach(self._passes_groups, self._reads_own_groups) if self._hits else None

    def _enter(self, function: FunctionType, receiver: Any) -> None:
        """Look through a function, which is a method of `receiver` if it was found on that."""
        visible = _captured(function)
        library = (function.__module__ or "").partition(".")[0] in _LIBRARIES
        if library and (receiver is not self._module or "__wrapped__" in visible):
            self._look_through([(value, receiver) for value in visible.values()], frozenset())
            return
        uses = _uses(function.__code__)
        scope = function.__globals__
        visible |= {name: scope[name] for name in uses.names if name in scope}
        imports = {_absolute(name, scope.get("__package__") or "") for name in uses.imports}
        imports |= {name.partition(".")[0] for name in imports}
        names, hits = uses.names, self._hits
        if not library and uses.searched:  # getattr(self, name) may give any attribute
            names |= {name for name, value in vars(self._module).items() if callable(value)}
            if any(_is_torch(visible.get(name)) for name in uses.searched):
                stems = tuple(name for name in names if name.startswith("conv"))
                names |= {name for name in self._names if name.startswith(stems)}
        unloaded = [name for name in imports if name not in sys.modules and not library]
        self._hits += any(self._names & _names_in_unloaded(name) for name in unloaded)
        values = (*visible.values(), *map(sys.modules.get, imports), receiver, self._module)
        found: list[tuple[Any, Any]] = [(value, None) for value in values]
        for owner in (receiver, self._module):
            if id(owner) not in self._submodules:
                found += [(member, owner) for member in self._attributes(owner, uses.own)]
        self._look_through(found, names)
        self._passes_groups |= "groups" in uses.calls or ("*" in uses.calls and self._hits > hits)
        self._reads_own_groups |= "groups" in uses.own and receiver is self._module

    def _look_through(self, values: list[tuple[Any, Any]], names: frozenset[str]) -> None:
        """Count the targets among the values, their contents, and their attributes of `names`."""
        seen = set()
        while values and self._steps < _MOST_STEPS:
            value, holder = values.pop()
            self._steps += 1
            kind = type(value)  # isinstance would ask a proxy for its __class__
            if id(value) in self._targets:
                self._hits += 1
            elif kind is FunctionType:
                if (id(value), id(holder)) not in self._entered:
                    self._entered.add((id(value), id(holder)))
                    self._pending.append((value, holder))
            elif id(value) not in seen and not issubclass(kind, _INERT):
                seen.add(id(value))
                values += self._inside(value, holder, names)

    def _inside(self, value: Any, holder: Any, names: frozenset[str]) -> Iterator[tuple[Any, Any]]:
        kind = type(value)
        parts: Iterable[Any] = ()
        if kind is MethodType:
            yield value.__func__, value.__self__
        elif issubclass(kind, staticmethod | classmethod):
            parts = [value.__func__]
        elif issubclass(kind, property):
            parts = [value.fget]
        elif issubclass(kind, functools.partial | functools.partialmethod):
            parts = [value.func, *value.args, *value.keywords.values()]
            self._passes_groups |= "groups" in value.keywords
        elif issubclass(kind, dict):
            parts = itertools.islice(dict.values(value), _MOST_ITEMS)
        elif issubclass(kind, tuple | list | set | frozenset):
            parts = itertools.islice(value, _MOST_ITEMS)
        elif id(value) not in self._submodules:  # they have their own turn
            yield from ((member, value) for member in self._attributes(value, names))
        yield from ((part, holder) for part in parts)

    def _attributes(self, value: Any, names: frozenset[str]) -> Iterator[Any]:
        kind = type(value)
        spaces: list[Any] = []
        with contextlib.suppress(Exception):  # there is none, or it is a proxy's property
            own = object.__getattribute__(value, "__dict__")
            spaces.append(own.copy() if value is self._module else own)  # without our overrides
        if not issubclass(kind, ModuleType):
            classes = value.__mro__ if issubclass(kind, type) else kind.__mro__
            spaces += [vars(cls) for cls in classes if cls is not nn.Module]
            if value is not self._module:
                names |= {"__call__", "__wrapped__"}
            is_other_module = value is not self._module and issubclass(kind, nn.Module)
            if is_other_module or issubclass(classes[0], torch.autograd.Function):
                names |= {"forward"}
        for name in names:
            members = [space[name] for space in spaces if name in space]
            own_method = value is self._module and members and name not in spaces[0]
            if own_method and type(members[0]) is FunctionType and "super" not in names:
                continue  # it is searched, and watched, by itself
            for member in members:
                if inspect.ismemberdescriptor(member) and not issubclass(kind, type):  # a slot
                    member = getattr(value, name, None)
                yield member


def _absolute(name: str, package: str) -> str:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        return name


@functools.cache
def _names_in_unloaded(name: str) -> frozenset[str]:
    """What a module that has not been imported yet mentions. It is read, and not run."""
    package = name.rpartition(".")[0]
    if name.partition(".")[0] not in _LIBRARIES and (not package or package in sys.modules):
        with contextlib.suppress(Exception):  # it is missing, or has no Python code
            spec: Any = importlib.util.find_spec(name)
            return _uses(spec.loader.get_code(name)).names
    return frozenset()


def _is_torch(value: Any) -> bool:
    return value is torch or value is nn.functional


def _captured(function: FunctionType) -> dict[str, Any]:
    """The values that a function carries: its closure, its defaults, and what it decorates."""
    found = {str(place): value for place, value in enumerate(function.__defaults__ or ())}
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            if name != "__class__":  # only there for super()
                found[name] = cell.cell_contents
    return found | vars(function)

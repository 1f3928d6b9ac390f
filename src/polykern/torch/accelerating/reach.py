"""Which methods of a module can reach a function, judged from the names in their code.

Watching a method taxes each PyTorch call inside it, so only these are watched. Code can call
only what it can name, so the search looks up each name that a function uses in everything that
the function can see, and goes on into the functions that it finds. It runs none of the model's
code. Watching a method needlessly costs only time.
"""

from __future__ import annotations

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

_MOST_STEPS = 20_000
_MOST_ITEMS = 256
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_INERT = (str, bytes, int, float, complex, type(None), torch.Tensor)
# Their functions convolve only when handed something that does, or as methods of a module.
_LIBRARIES = frozenset({"torch", "numpy", "polykern", *sys.stdlib_module_names})
_NEVER_WATCHED = frozenset(vars(nn.Module)) - {"forward", "__call__"}


def methods_reaching(module: nn.Module, *targets: Any, in_doubt: bool) -> set[str]:
    """The methods that reach a target by themselves, and not only through one another.

    `in_doubt` says whether to include those that run in a forward pass, and whose code leaves the
    question open.
    """
    methods: dict[str, Any] = _methods(type(module))
    used = {"forward", "__call__", "_call_impl"}
    used.update(*(_uses(method.__code__).own for method in methods.values()))
    if "forward" in vars(module):  # it hides the class's, so is watched from further out
        methods["_call_impl"] = vars(module)["forward"]
    found = set()
    for name, method in methods.items():
        search = _Search(module, targets)
        if search.reaches(method) or (in_doubt and search.doubtful and name in used):
            found.add(name)
    return found


def assumes_no_subclass(cls: type) -> bool:
    """Whether a method has `super(type(self), self)`, which in a subclass recurses for ever."""
    return any(_asks_super_of_own_type(method.__code__) for method in _methods(cls).values())


@functools.lru_cache(4096)
def _asks_super_of_own_type(code: CodeType) -> bool:
    words = [step.argval for step in dis.get_instructions(code)] if "super" in code.co_names else []
    return any(
        first == "super" and (second == "type" or third == "__class__")
        for first, second, third in zip(words, words[1:], words[2:], strict=False)
    )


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
    uses = _Uses(*map(frozenset, (names | strings, own, imports, searched)))
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            uses = _Uses(*(a | b for a, b in zip(uses, _uses(nested), strict=True)))
    return uses


class _Search:
    def __init__(self, module: nn.Module, targets: tuple[Any, ...]) -> None:
        self._module = module
        self._targets = set(map(id, targets))
        self._pending: list[tuple[FunctionType, Any]] = []
        self._entered: set[tuple[int, int]] = set()
        self._steps = 0
        self.doubtful = False

    def reaches(self, start: Any) -> bool:
        if self._finds([(start, self._module)], frozenset()):
            return True
        while self._pending:
            if self._enter(*self._pending.pop()):
                return True
        return False

    def _enter(self, function: FunctionType, receiver: Any) -> bool:
        """Look through a function, which is a method of `receiver` if it was found on that."""
        visible = _captured(function)
        library = (function.__module__ or "").partition(".")[0] in _LIBRARIES
        if library and (receiver is not self._module or "__wrapped__" in visible):
            return self._finds([(value, receiver) for value in visible.values()], frozenset())
        uses = _uses(function.__code__)
        scope = function.__globals__
        visible |= {name: scope[name] for name in uses.names if name in scope}
        imports = {_absolute(name, scope.get("__package__") or "") for name in uses.imports}
        imports |= {name.partition(".")[0] for name in imports}
        names = uses.names
        if not library:
            self.doubtful |= any(_is_torch(visible.get(name)) for name in uses.searched)
            unloaded = {name.partition(".")[0] for name in imports if name not in sys.modules}
            self.doubtful |= not unloaded <= _LIBRARIES
            if uses.searched:  # getattr(self, name) may give any attribute
                names |= {name for name, value in vars(self._module).items() if callable(value)}
        values = (*visible.values(), *map(sys.modules.get, imports), receiver, self._module)
        found: list[tuple[Any, Any]] = [(value, None) for value in values]
        for owner in (receiver, self._module):
            if owner is self._module or not issubclass(type(owner), nn.Module):
                found += [(member, owner) for member in self._attributes(owner, uses.own)]
        return self._finds(found, names)

    def _finds(self, values: list[tuple[Any, Any]], names: frozenset[str]) -> bool:
        """Whether a target is among the values, their contents, or their attributes of `names`."""
        seen = set()
        while values:
            value, holder = values.pop()
            self._steps += 1
            if id(value) in self._targets:
                return True
            if self._steps > _MOST_STEPS:
                self.doubtful = True
                return False
            kind = type(value)  # isinstance would ask a proxy for its __class__
            if kind is FunctionType:
                if (id(value), id(holder)) not in self._entered:
                    self._entered.add((id(value), id(holder)))
                    self._pending.append((value, holder))
            elif id(value) not in seen and not issubclass(kind, _INERT):
                seen.add(id(value))
                values += self._inside(value, holder, names)
        return False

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
        elif issubclass(kind, dict):
            parts = itertools.islice(dict.values(value), _MOST_ITEMS)
        elif issubclass(kind, tuple | list | set | frozenset):
            parts = itertools.islice(value, _MOST_ITEMS)
        elif value is self._module or not issubclass(kind, nn.Module):  # others have their own turn
            yield from ((member, value) for member in self._attributes(value, names))
        yield from ((part, holder) for part in parts)

    def _attributes(self, value: Any, names: frozenset[str]) -> Iterator[Any]:
        kind = type(value)
        spaces: list[Any] = []
        with contextlib.suppress(Exception):  # there is none, or it is a proxy's property
            spaces.append(object.__getattribute__(value, "__dict__"))
        if not issubclass(kind, ModuleType):
            classes = value.__mro__ if issubclass(kind, type) else kind.__mro__
            spaces += [vars(cls) for cls in classes if cls is not nn.Module]
            if value is not self._module:
                names |= {"__call__", "__wrapped__"}
            if issubclass(classes[0], torch.autograd.Function):
                names |= {"forward"}
        for name in names:
            members = [space[name] for space in spaces if name in space]
            own_method = value is self._module and members and name not in vars(value)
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

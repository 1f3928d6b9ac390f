"""From a function to a quick test that all it can read is as it was.

The walk follows the function's chains through the live objects, and writes a line of Python for
each link. Where a chain ends in a helper, it goes on into that. Where it ends in another object,
any of the code may get hold of that object, so every chain from a local variable is tried on it.
The test holds only constants, types and code, and so keeps none of those objects alive.
"""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from types import (
    BuiltinMethodType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from polykern.lang.pickling import Definition
from polykern.lang.watching.chains import Link, Use, reading_of
from polykern.lang.watching.values import SIMPLE, calls_arguments, is_constant, is_own, is_same

_MOST_LINES = 1000
_MOST_ARRAY_BYTES = 1 << 16
_IMMUTABLE_TYPE = 1 << 8
"""The flag of a class that is written in C."""
_CONTAINERS = (tuple, list, set, frozenset, dict, collections.OrderedDict, collections.defaultdict)
_TRANSPARENT = (object, SimpleNamespace, ModuleType, int, float, str, *_CONTAINERS)
"""Classes written in C whose own methods read nothing that the walk misses."""
_TRANSPARENT_MODULES = ("enum", "abc", "typing")
_ONLY_WRITING = ("append", "add", "extend")
_CONSTRUCTION = ("__new__", "__init__", "__post_init__")
# The test itself runs __getattr__, and __call__ is followed only where it may be used.
_NO_ARITHMETIC = """__repr__ __dir__ __setattr__ __delattr__ __del__ __getstate__ __setstate__
    __getnewargs__ __reduce__ __reduce_ex__ __copy__ __deepcopy__ __replace__ __init_subclass__
    __class_getitem__ __annotate_func__ __getattr__ __call__""".split()  # noqa: SIM905


class Watch(NamedTuple):
    holds: Callable[..., bool]
    """Takes the function and then the keywords' values, or any others that are like them."""
    is_complete: bool
    """False if the function may read what `holds` cannot see, such as a tensor or the clock."""
    writes: bool
    """Whether running the function may itself change what it reads."""


class _Found(NamedTuple):
    """A value, and the variable that holds it in the test."""

    name: str
    value: Any


def watch(function: Any, keywords: Mapping[str, Any], *, pins_code: bool = False) -> Watch:
    """Take note of all that `function(..., **keywords)` can read.

    `pins_code` gives a shorter test, for this function alone. It keeps functions alive, and takes
    their code, their defaults, the built-ins and the names of polykern's modules to be fixed.
    """
    walk = _Walk(pins_code)
    roots = [_Found(f"root{at}", value) for at, value in enumerate((function, *keywords.values()))]
    called = walk.pinned(function) if pins_code else walk.identify(roots[0])
    given = map(walk.identify, roots[1:])
    walk.call(called, dict(zip(keywords, given, strict=True)))
    walk.try_loose_chains()
    return Watch(walk.compile([root.name for root in roots]), walk.is_complete, walk.writes)


class _Walk:
    def __init__(self, pins_code: bool) -> None:
        self._pins_code = pins_code
        self.is_complete, self.writes = True, False
        self._calls_unknown = False
        """Whether an object that escapes may be called."""
        self._lines: list[str] = []
        self._known: dict[str, Any] = {"is_same": is_same}
        self._fetched: dict[str, _Found] = {}
        self._seen: dict[int, _Found] = {}
        self._done: set[Any] = set()
        self._escaped: list[_Found] = []
        self._loose: dict[tuple[tuple[Link, ...], Use], None] = {}

    def compile(self, parameters: Sequence[str]) -> Callable[..., bool]:
        alike = collections.defaultdict(list)
        for name, value in self._seen.values():
            alike[value.__code__ if type(value) is FunctionType else type(value)].append(name)
        for kind, names in alike.items():  # `is` can tell apart what is otherwise equal
            if len(names) > 1 and kind not in (*_CONTAINERS, MethodType, ModuleType, type):
                self._require(f"len({{id({'), id('.join(names)})}}) == {len(names)}")
        body = "".join(f"\n  {line}" for line in (*self._lines, "return True"))
        source = (
            f"def holds({', '.join(parameters)}):\n try:{body}\n except Exception: return False"
        )
        exec(compile(source, "<polykern watch>", "exec"), self._known)
        holds: Callable[..., bool] = self._known.pop("holds")
        return holds

    def _require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return False")

    def _literal(self, value: Any) -> str:
        """Even names go this way, so that no text of the user's becomes code."""
        self._known[name := f"known{len(self._known)}"] = value
        return name

    def pinned(self, value: Any) -> _Found:
        if (memo := f"pinned {id(value)}") not in self._fetched:
            self._fetched[memo] = _Found(self._literal(value), value)
        return self._fetched[memo]

    def _has_room(self, lines: int = 0) -> bool:
        has_room = len(self._lines) + lines < _MOST_LINES
        self.is_complete &= has_room
        return has_room

    def _is_new(self, *task: Any) -> bool:
        is_new = task not in self._done
        self._done.add(task)
        return is_new and self._has_room()

    def _fetch(self, expression: str, value: Any) -> _Found:
        name = f"value{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return self.identify(_Found(name, value))

    def identify(self, found: _Found) -> _Found:
        """Test a constant's value, or else only what kind of thing it is."""
        name, value = found
        if is_constant(value):
            known = self._literal(value)
            self._require(f"{name} is {known} or is_same({name}, {known})")
            return found
        if self._pins_code and isinstance(value, FunctionType | Definition):
            self._require(f"{name} is {self.pinned(value).name}")
            return self.pinned(value)
        first = self._seen.setdefault(id(value), found)
        if first is not found:
            self._require(f"{name} is {first.name}")
        elif type(value) is FunctionType:
            self._require(f"{name}.__code__ is {self._literal(value.__code__)}")
        elif isinstance(value, enum.Enum | ModuleType | type):
            self._require(f"{name} is {self._literal(value)}")
        else:
            self._require(f"type({name}) is {self._literal(type(value))}")
        return first

    def _step(self, owner: _Found, link: Link) -> _Found | None:
        """What is at the end of a link, or None if nothing is."""
        if (memo := f"{owner.name} {link!r}") not in self._fetched:
            try:
                value = owner.value[link.key] if link.is_item else getattr(owner.value, link.key)
            except Exception:  # in a branch that is not taken
                return None
            if link.is_item:
                expression = f"{owner.name}[{self._literal(link.key)}]"
            elif link.key.isidentifier():
                expression = f"{owner.name}.{link.key}"
            else:
                expression = f"getattr({owner.name}, {self._literal(link.key)})"
            self._fetched[memo] = self._fetch(expression, value)
        return self._fetched[memo]

    def _attribute(self, owner: _Found, name: str) -> _Found:
        return self._step(owner, Link(name)) or _Found("None", None)

    def _follow(self, found: _Found, links: Sequence[Link], use: Use) -> None:
        for link in links:
            if is_constant(found.value) or not self._has_room():
                return
            if not link.is_item and link.key in _ONLY_WRITING and type(found.value) in (list, set):
                self.writes = True
                return
            if link.is_item and isinstance(found.value, collections.defaultdict):
                break  # a look would add the key
            following = self._step(found, link)
            if following is None and link.is_item:
                break
            if following is None:
                if self._is_new(found.name, "lacks", link.key):
                    self._require(f"not hasattr({found.name}, {self._literal(link.key)})")
                return
            found = following
        else:
            if use is Use.CALLS:
                self.call(found, {})
            elif use is Use.OTHER:
                self._escape(found)
            return
        self._calls_unknown |= use is Use.CALLS
        self._escape(found)

    def call(self, callee: _Found, keywords: Mapping[str, _Found]) -> None:
        """Note what a call can read. The key "" stands for the first parameter."""
        function = callee.value
        if type(function) is FunctionType and not is_own(function):
            self._enter(callee, keywords)
        elif type(function) is MethodType and "" not in keywords:
            owner = self._attribute(callee, "__self__")
            self.call(self._attribute(callee, "__func__"), {**keywords, "": owner})
        elif isinstance(function, Definition):
            for part in function.traced_parts:
                if not self._pins_code:
                    self.call(self._attribute(callee, part), keywords)
                    continue
                code = getattr(function, part)
                for each in code if isinstance(code, tuple) else (code,):
                    self.call(self.pinned(each), keywords)
        elif type(inspect.getattr_static(type(function), "__call__", None)) is FunctionType:
            method = self._fetch(f"type({callee.name}).__call__", type(function).__call__)
            self.call(method, {**keywords, "": callee})
        else:
            for each in (callee, *keywords.values()):
                self._escape(each)

    def _enter(self, callee: _Found, keywords: Mapping[str, _Found]) -> None:
        if not self._is_new(callee.name, *[(key, each.name) for key, each in keywords.items()]):
            return
        code = callee.value.__code__
        reading = reading_of(code)
        self.is_complete &= reading.is_complete
        self.writes |= reading.writes
        self._calls_unknown |= reading.calls_unknown
        variables = self._variables(callee, keywords)
        for name, is_global, links, use in reading.chains:
            if is_global:
                starts = self._global(callee, str(name))
            else:
                starts = variables.get(name, [])
                # All the items of a container that escapes do so too.
                first = next((at for at, link in enumerate(links) if not link.is_item), None)
                if first is not None:
                    self._loose[links[first:], use] = None
            for start in starts:
                self._follow(start, links, use)

    def _variables(self, callee: _Found, keywords: Mapping[str, _Found]) -> dict[Any, list[_Found]]:
        """What a function's parameters and free variables are known to hold."""
        function, variables = callee.value, collections.defaultdict(list)
        code = function.__code__
        named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for key, given in keywords.items():
            if key in named[code.co_posonlyargcount :] or (not key and code.co_argcount):
                variables[key or named[0]].append(given)
            else:
                self._escape(given)
        keyword_defaults = function.__kwdefaults__ or {}
        defaults = function.__defaults__ or ()
        if self._pins_code and is_constant((*defaults, *keyword_defaults.values())):
            defaults, keyword_defaults = (), {}
        if defaults:
            held = self._attribute(callee, "__defaults__")
            for at, name in enumerate(named[: code.co_argcount][-len(defaults) :]):
                if not is_constant(defaults) and (default := self._step(held, Link(at, True))):
                    variables[name].append(default)
        for name in keyword_defaults:
            default = self._step(self._attribute(callee, "__kwdefaults__"), Link(name, True))
            variables[name] += [default] if default else []
        for at, name in enumerate(code.co_freevars):
            try:
                value = function.__closure__[at].cell_contents
            except ValueError:  # it is not assigned yet
                self.is_complete = False
            else:
                cell = f"{callee.name}.__closure__[{at}].cell_contents"
                variables[name].append(self._fetch(cell, value))
        return variables

    def _global(self, callee: _Found, name: str) -> list[_Found]:
        function, key = callee.value, self._literal(name)
        space = f"{callee.name}.__globals__"
        if self._pins_code:
            space = self.pinned(function.__globals__).name
        if name not in function.__globals__:
            if not self._pins_code and self._is_new(space, "lacks", name):
                self._require(f"{key} not in {space}")
            return [self.pinned(function.__builtins__.get(name))]
        value = function.__globals__[name]
        if self._pins_code and isinstance(value, ModuleType) and is_own(value):
            return []
        if (memo := f"{space} {name}") not in self._fetched:
            self._fetched[memo] = self._fetch(f"{space}[{key}]", value)
        return [self._fetched[memo]]

    def _escape(self, found: _Found) -> None:
        """Note a value with which the code may do anything."""
        name, value = found
        self._calls_unknown |= calls_arguments(value)
        if is_constant(value) or not self._is_new(name, "escapes"):
            return
        kind = type(value)
        if kind in (FunctionType, MethodType) or isinstance(value, Definition):
            self.call(found, {})
            if kind is FunctionType and vars(value):
                self._escaped.append(found)
        elif kind is BuiltinMethodType and isinstance(value.__self__, (*_CONTAINERS, np.ndarray)):
            self.writes = True
            self._attribute(found, "__name__")
            self._escape(self._attribute(found, "__self__"))
        elif kind is functools.partial:
            self._calls_unknown = True
            for part in ("func", "args", "keywords"):
                self._escape(self._attribute(found, part))
        elif kind in (property, functools.cached_property):
            self._escape(self._attribute(found, "fget" if kind is property else "func"))
        elif kind is np.ndarray and value.nbytes <= _MOST_ARRAY_BYTES and not value.dtype.hasobject:
            held = self._literal((value.dtype, value.shape, value.tobytes()))
            self._require(f"({name}.dtype, {name}.shape, {name}.tobytes()) == {held}")
        else:
            if isinstance(value, _CONTAINERS):
                self._items(found)
            elif isinstance(value, int | float | str) and not isinstance(value, enum.Enum):
                self._require(f"repr({name}) == {self._literal(repr(value))}")
            if kind not in _CONTAINERS:
                self._escaped.append(found)
                self._special_methods(found)

    def _items(self, found: _Found) -> None:
        name, value = found
        listing = "(*{0}, *{0}.values())" if isinstance(value, dict) else "(*{0},)"
        if len(value) > 16 * _MOST_LINES:
            self.is_complete = False
            return
        items = (*value, *value.values()) if isinstance(value, dict) else (*value,)
        if {*map(type, items)} <= SIMPLE:  # one pass in C, if they are the very same objects
            known, now = self._literal(items), listing.format(name)
            self._lines.append(f"items = {now}")
            identical = f"all(map({self._literal(operator.is_)}, items, {known}))"
            self._require(f"len(items) == {len(items)} and {identical} or is_same(items, {known})")
        elif self._has_room(2 * len(items)):
            listed = f"items{len(self._lines)}"
            self._lines.append(f"{listed} = {listing.format(name)}")
            self._require(f"len({listed}) == {len(items)}")
            for at, item in enumerate(items):
                self._escape(self._fetch(f"{listed}[{at}]", item))
        if isinstance(value, collections.defaultdict):
            self.writes = True
            self._escape(self._attribute(found, "default_factory"))

    def _special_methods(self, found: _Found) -> None:
        """Operators and conversions call these without naming them."""
        is_class = isinstance(found.value, type)
        classes = (found.value if is_class else type(found.value)).__mro__
        bases = [
            base
            for base in classes
            if not (base in _TRANSPARENT or base.__module__ in _TRANSPARENT_MODULES or is_own(base))
        ]
        if any(base.__flags__ & _IMMUTABLE_TYPE for base in bases):
            self.is_complete = False
            return
        for base in bases:
            for name, member in vars(base).items():
                if not str(name).startswith("__") or name in _NO_ARITHMETIC:
                    continue
                if type(member) is FunctionType and (is_class or name not in _CONSTRUCTION):
                    method = self._attribute(_Found(self._literal(base), base), name)
                    self.call(method, {} if is_class else {"": found})
                elif callable(member) and name not in _CONSTRUCTION:
                    self.is_complete = False

    def try_loose_chains(self) -> None:
        """Until that finds no further object and no further code."""
        done = -1
        while done < (done := len(self._done)):
            for found in [*self._escaped]:
                if (
                    self._calls_unknown
                    and callable(found.value)
                    and self._is_new(found.name, "call")
                ):
                    self.call(found, {})
                for links, use in [*self._loose]:
                    is_elements = links[0].key == "to" and _is_pytorchs(
                        getattr(found.value, "to", 0)
                    )
                    if not is_elements and self._is_new(found.name, links, use):
                        self._follow(found, links, use)


def _is_pytorchs(method: object) -> bool:
    """`x.to(dtype)` is an element's method, and would otherwise lead into every module's."""
    return str(getattr(method, "__module__", "")).startswith("torch.")

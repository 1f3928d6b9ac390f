"""A call as the arguments of a graph node. Exported programs hold these, so they are a format.

Version 1 has the operator's name, its tensors, the sizes that vary, and this object in JSON:

    "arguments"  the positional arguments, as values
    "options"    an object of values
    "written"    if any, the positions of arguments whose new contents are returned
    "operator"   for a user's operator, a value that gives it
    "pattern"    for an elementwise function, which "operator" then gives, how it was called. A
                 keyword that is a list leads to an operand within a tuple among the settings

A value is null, a bool, a number, a string, a list (for a tuple), or an object with one key:

    "slot", "size"     the tensor, or the varying size, with this number
    "dtype", "torch"   polykern's or PyTorch's dtype of this name
    "import"           "module:name" of an operator or elementwise function
    "pickle"           any other object, in base64
    "record"           [class, fields] of a named tuple or dataclass that holds varying sizes
    "live"             an object of this process, in graphs that are compiled and not saved

In graphs that are compiled and not saved, the name and the JSON are percent-encoded, because
inductor pastes them into C++ as they are.

Every later release must read version 1, and so keep the names and options of the operators that
public functions call. A change to them takes a new version, and an upgrade in `read`.
"""

from __future__ import annotations

import base64
import functools
import json
import pickle
import pkgutil
import threading
import uuid
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import torch

from polykern import ops
from polykern.core.dtypes import DType, as_dtype
from polykern.frontends.torch import sizes
from polykern.lang.pickling import Definition
from polykern.ops.elementwise.declaration import Declaration, PatternOperator
from polykern.ops.elementwise.function import Elementwise
from polykern.ops.elementwise.patterns import Pattern
from polykern.runtime.keys import frozen_options
from polykern.runtime.operators import BUILT_IN, Operator
from polykern.runtime.procedures import Slot

VERSION = 1

LIVE: dict[str, Any] = {}
"""The objects that this process has written, by their text."""
_BORROWED: weakref.WeakValueDictionary[str, Elementwise] = weakref.WeakValueDictionary()
"""Those that can be read back from their text, and so need not be kept alive."""
_TOKENS: dict[Any, str] = {}
_numbering = threading.Lock()


class Stored(NamedTuple):
    op: Operator
    slotted: tuple[Any, ...]
    """The arguments, with a `Slot` for each tensor."""
    options: dict[str, Any]
    written: Sequence[int]
    pattern: Pattern | None = None
    """Until `present` has chosen a version, `op` is the elementwise function."""

    def present(self) -> Stored:
        """The call as Python would make it now, whatever its functions read before."""
        op: Any = self.op
        if self.pattern is not None:
            return Stored(op.operator_for(self.pattern), self.slotted, self.options, self.written)
        if op.watcher is None or (options := op.watcher.refresh(op, self.options)) is self.options:
            return self
        return Stored(op, self.slotted, options, self.written)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        return tuple([tensors[a.position] if type(a) is Slot else a for a in self.slotted])


def token(value: Any) -> str:
    """A key of `LIVE`. Runs of one script give the same keys, so that inductor's cache serves."""
    with _numbering:
        label = getattr(value, "__name__", type(value).__name__)
        found = _TOKENS.setdefault((type(value), value, repr(value)), f"{label}#{len(_TOKENS)}")
        LIVE[found] = value
    return found


class Writer:
    """With `portable`, what it writes can be read in another process."""

    def __init__(self, *, portable: bool) -> None:
        self._portable = portable
        self._tensors: list[torch.Tensor] = []
        self._sizes: list[torch.SymInt] = []

    def node_arguments(
        self, op: Operator, arguments: Sequence[Any], options: dict[str, Any], **notes: Any
    ) -> tuple[Any, ...]:
        self._op = op
        entries = {
            "arguments": self._value(tuple(arguments)),
            "options": {name: self._value(value) for name, value in options.items()},
            **{name: note for name, note in notes.items() if note},
        }
        if isinstance(op, PatternOperator) and self._portable:
            entries["operator"] = self._value(op.declaration)
            entries["pattern"] = self._value(op.declaration.source.pattern.stored)
        elif BUILT_IN.get(op.stored_name) is not op:
            entries["operator"] = self._value(op)
        text = json.dumps(entries, separators=(",", ":"))
        name = op.stored_name
        if not self._portable:
            name, text = (quote(part, "{}[]:,", errors="replace") for part in (name, text))
        return name, self._tensors, self._sizes, text, VERSION

    def _value(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is tuple:
            return [self._value(item) for item in value]
        if isinstance(value, torch.Tensor):
            self._tensors.append(value)
            return {"slot": len(self._tensors) - 1}
        if isinstance(value, Slot):
            return {"slot": value.position}
        if isinstance(value, torch.SymInt):
            self._sizes.append(torch.SymInt(value.node))
            return {"size": len(self._sizes) - 1}
        if isinstance(value, torch.dtype):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, DType) and value.kind != "opaque":
            return {"dtype": value.name}
        if sizes.is_symbolic(value) and (fields := sizes.fields_of(value)):
            written = {name: self._value(field) for name, field in fields.items()}
            return {"record": [self._value(type(value)), written]}
        if isinstance(value, Declaration) and self._portable:
            value = value.source.function
        frozen_options(self._op, {"": value})  # refuses what an eager call would
        return _reference(value) if self._portable else {"live": token(value)}


def _reference(value: Any) -> dict[str, str]:
    import cloudpickle

    if isinstance(value, Definition) and value.is_importable:
        kind, text = "import", f"{value.__module__}:{value.__qualname__}"
    else:
        try:
            kind, text = "pickle", base64.b64encode(cloudpickle.dumps(value)).decode()
        except (TypeError, pickle.PicklingError):  # the program still runs in this process
            kind, text = "live", f"{token(value)}@{uuid.uuid4()}"
    if _BORROWED.get(text, LIVE.get(text, value)) is not value:
        _read_once.cache_clear()
    if kind == "pickle" and isinstance(value, Elementwise):
        if _BORROWED.get(text) is not value:
            weakref.finalize(value, _read_once.cache_clear)
        _BORROWED[text] = value
    else:
        LIVE[text] = value
    return {kind: text}


def read(name: str, varying: Sequence[Any], text: str, version: int) -> Stored:
    return _read(name, varying, text, version).present()


def read_cached(name: str, varying: tuple[int, ...], text: str, version: int) -> Stored:
    return _read_once(name, varying, text, version).present()


def _read(name: str, varying: Sequence[Any], text: str, version: int) -> Stored:
    if version != VERSION:
        raise ValueError(
            f"{name}: this program was exported by a later polykern, in format {version}; "
            f"this release reads format {VERSION}, so upgrade it"
        )

    def value(item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(value, item))
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        match kind:
            case "slot":
                return Slot(content)
            case "size":
                return sizes.wrapped(varying[content])
            case "torch":
                return getattr(torch, content)
            case "dtype":
                return as_dtype(content)
            case "record":
                return value(content[0])(**{k: value(field) for k, field in content[1].items()})
        return _referred(name, kind, content)

    entries = json.loads(text if is_portable(text) else unquote(text))
    op: Any = value(entries["operator"]) if "operator" in entries else _built_in(name)
    pattern = Pattern.from_stored(*value(entries["pattern"])) if "pattern" in entries else None
    options = {option: value(item) for option, item in entries["options"].items()}
    if pattern is not None:  # so that a cached reading keeps no function alive
        op = weakref.proxy(op)
    elif "operator" not in entries and isinstance(options.get("activation"), Elementwise):
        options["activation"] = weakref.proxy(options["activation"])
    if "operator" not in entries:
        options = op.stored_defaults | options
    return Stored(op, value(entries["arguments"]), options, entries.get("written", ()), pattern)


_read_once = functools.lru_cache(4096)(_read)


def is_portable(text: str) -> bool:
    """Whether a node was written to be saved, and so before autograd saw it."""
    return '"' in text


def _referred(name: str, kind: str, text: str) -> Any:
    if (borrowed := _BORROWED.get(text)) is not None:
        return borrowed
    if text not in LIVE:
        if kind == "live":
            raise ValueError(
                f"{name}: this program refers to {text.partition('#')[0]}, an object of the "
                "process that traced it; define it in a module, and use torch.export"
            )
        is_named = kind == "import"
        LIVE[text] = (
            pkgutil.resolve_name(text) if is_named else pickle.loads(base64.b64decode(text))
        )
    return LIVE[text]


def _built_in(name: str) -> Operator:
    if name not in BUILT_IN:
        ops.register_all()
    if name not in BUILT_IN:
        raise ValueError(f"this program calls {name}, which this polykern lacks; upgrade it")
    return BUILT_IN[name]

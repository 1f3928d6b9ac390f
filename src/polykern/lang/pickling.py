"""Pickling kernels, operators and elementwise functions, wherever they were defined."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
import weakref
from typing import TYPE_CHECKING, Any, Self

DEFINITIONS: weakref.WeakValueDictionary[int, Definition] = weakref.WeakValueDictionary()
"""By id, which is all that torch.compile passes on of one."""


class Definition:
    """Pickles by name, as a function does.

    Another process cannot import what a notebook, a REPL or a closure defined, so those carry
    their code as well. Subclasses rebuild themselves from plain arguments in `__setstate__`.
    """

    if TYPE_CHECKING:
        __qualname__: str

    traced_parts: tuple[str, ...] = ("_body",)
    """The attributes that hold the user's Python code."""

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        made = super().__new__(cls)
        DEFINITIONS[id(made)] = made
        return made

    @property
    def is_importable(self) -> bool:
        is_main = self.__module__ in ("__main__", "__mp_main__")
        return not is_main and _named(self.__module__, self.__qualname__) is self

    def __reduce__(self) -> str | tuple[Any, ...]:
        name: str = self.__qualname__
        if self.is_importable:
            return name
        if _named(self.__module__, name) is not self:
            return pickle.loads, (_by_value(self),)
        try:
            code = _by_value(self)
        except (TypeError, pickle.PicklingError):  # it uses a global that cannot travel
            return name
        return restore, (name, code)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def restore(name: str, code: bytes) -> Any:
    """The main module's definition of this name, or else a copy. Pickles refer to this function."""
    found = _named("__main__", name)
    return found if isinstance(found, Definition) else pickle.loads(code)


def _named(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    return functools.reduce(lambda outer, part: getattr(outer, part, None), name.split("."), found)


def _by_value(definition: Definition) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, Definition) and not item.is_importable:
                return copyreg.__newobj__, (type(item),), item.__getstate__()  # type: ignore[attr-defined]
            return super().reducer_override(item)

    file = io.BytesIO()
    Pickler(file).dump(definition)
    return file.getvalue()

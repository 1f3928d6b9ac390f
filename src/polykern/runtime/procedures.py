"""Public functions that do work on the host, as single steps of a traced program.

A function that checks its data, or reads it for a size, cannot run while it is traced. The program
then holds the call itself, with its public arguments, and makes it when the data exist.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from polykern.core.errors import TracedError
from polykern.core.views import View
from polykern.runtime import dynamo, frontend
from polykern.runtime.frontend import BY_TYPE, Frontend
from polykern.runtime.operators import BUILT_IN, Call, Operator

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])


@dataclass(frozen=True)
class Slot:
    """Stands among a procedure's options for the positional argument with this number."""

    position: int


class Outline(Call):
    """What a procedure returns, as far as shapes tell."""

    def __init__(
        self, output: Any, *, waits: bool, unknown_axis: int | None = None, **details: Any
    ) -> None:
        """`waits` says that the host reads from the device. The data size `unknown_axis`."""
        super().__init__(output or (), waits=waits, unknown_axis=unknown_axis, **details)


class Procedure(Operator):
    """An operator with a Python function in place of planners. Use it to decorate that function.

    Its options are the function's arguments, with a `Slot` for each array. The declaration takes
    them by name, with views for the arrays, and returns an `Outline`.
    """

    def __init__(self, outline: Callable[..., Outline]) -> None:
        @functools.wraps(outline, assigned=("__module__",), updated=())
        def declare(*views: View, **options: Any) -> Outline:
            return outline(**filled(options, views))

        del declare.__wrapped__
        super().__init__(declare, listed=False)

    def implemented_by(self, function: _FunctionT) -> _FunctionT:
        """The function as it is on data, and as this procedure on arrays that are being traced."""
        self.name = self.__name__ = function.__name__
        self._public = inspect.signature(function)
        self.stored_name = f"polykern.{self.name}"
        BUILT_IN[self.stored_name] = self

        @functools.wraps(function)
        def public(*arguments: Any, **named: Any) -> Any:
            if dynamo.is_reading():
                return dynamo.call_unread(self, "public", arguments, named)
            front = BY_TYPE.get(type(arguments[0])) if arguments else None
            if front is None or front.is_abstract(arguments[0]):
                for array in _arrays_among([*arguments, *named.values()]):
                    front = frontend.find(self.name, [array])
                    if front.is_abstract(array):
                        return self._traced(front, array, arguments, named)
            try:
                return function(*arguments, **named)
            except TracedError as error:  # from a front end, which does not know its caller
                raise ValueError(f"{self.name}: {error}") from None

        self.public = public
        return cast(_FunctionT, public)

    def __call__(self, *arrays: Any, **options: Any) -> Any:
        return self.public(**filled(options, arrays))

    def _traced(self, front: Frontend, like: Any, arguments: Any, named: dict[str, Any]) -> Any:
        try:
            bound = self._public.bind(*arguments, **named)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        given, arrays = bound.arguments, list[Any]()
        if given.get("seed", 0) is None:  # drawn outside, so that the step itself is repeatable
            given["seed"] = front.abstract_seed(like)
        options = {name: _set_aside(value, arrays, front) for name, value in given.items()}
        return front.call_abstract(self, tuple(arrays), options)


def filled(options: dict[str, Any], arrays: Sequence[Any]) -> dict[str, Any]:
    """A procedure's options with these arrays in their slots."""
    return {name: _fill(value, arrays) for name, value in options.items()}


# As closures these two would refer to themselves, and keep the arrays until a garbage collection.
def _set_aside(value: Any, arrays: list[Any], front: Frontend) -> Any:
    if front.owns(value):
        arrays.append(value)
        return Slot(len(arrays) - 1)
    is_list = isinstance(value, list | tuple | range) and not hasattr(value, "_fields")
    return tuple([_set_aside(item, arrays, front) for item in value]) if is_list else value


def _fill(value: Any, arrays: Sequence[Any]) -> Any:
    if type(value) is tuple:
        return tuple([_fill(item, arrays) for item in value])
    return arrays[value.position] if type(value) is Slot else value


def _arrays_among(values: list[Any]) -> Iterator[Any]:
    """A list of images is all of one kind, so its first will do."""
    for value in values:
        if isinstance(value, list | tuple) and value:
            value = value[0]
        if type(value) in BY_TYPE or hasattr(value, "__torch_function__"):
            yield value

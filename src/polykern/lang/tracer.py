"""Records the operations that a kernel's Python code performs."""

from __future__ import annotations

import functools
import inspect
import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

from polykern.core.dtypes import DType
from polykern.core.errors import KernelError
from polykern.core.targets import Target
from polykern.ir.nodes import Function, Node, Type
from polykern.ir.operations import OPERATIONS, result_type

MAX_OPERATIONS = 200_000
MAX_DEPTH = 256  # every pass over the IR recurses into blocks

_LANGUAGE = os.path.dirname(__file__) + os.sep
_type_of = operator.attrgetter("type")
_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])

Recorder: TypeAlias = Callable[[str, tuple[Any, ...]], Any]
"""Takes over the language's lane-by-lane functions: it is given a name and the operands."""


class _State(threading.local):
    tracer: Tracer | None = None
    recorder: Recorder | None = None


_state = _State()


@functools.lru_cache(1024)
def _is_language(file: str) -> bool:
    return file.startswith(_LANGUAGE) or file.endswith("contextlib.py")


def user_line() -> tuple[str, int]:
    """The innermost line on the stack that is not the language's own."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        if not _is_language(frame.f_code.co_filename):
            break
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def definition_line(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def kernel_error(message: str) -> KernelError:
    file, line = user_line()
    return KernelError(f"{file}:{line}: {message}")


class Tracer:
    """Builds one function. Pure operations that repeat within a block's reach are shared."""

    def __init__(self, name: str, target: Target, threads: int, index: DType) -> None:
        self.function = Function(name, target.model, threads)
        self.target = target
        self.index = index
        self.open_regions = [self.function.body]
        self._open_nodes: list[Node] = []
        self._visible: set[Node] = set()
        self._known: dict[tuple[Any, ...], Node] = {}
        self._count = 0

    def param(self, declared: Type) -> Node:
        params = self.function.params
        node = self._node("param", (), (declared, len(params)))
        params.append(node)
        self._visible.add(node)
        return node

    def emit(self, op: str, *args: Node, attr: Any = None) -> Node:
        pure, key = OPERATIONS[op].pure, (op, args, attr)
        if pure and (known := self._known.get(key)) in self._visible:
            return known
        node = self._node(op, args, attr)
        self.open_regions[-1].append(node)
        if not node.regions:
            self._visible.add(node)
        if pure:
            self._known[key] = node
        return node

    def enter(self, node: Node, region: int = 0) -> None:
        if len(self._open_nodes) >= MAX_DEPTH:
            raise kernel_error(f"a kernel's loops and branches nest at most {MAX_DEPTH} deep")
        self.open_regions.append(node.regions[region])
        self._open_nodes.append(node)
        self._visible.add(node)

    def require_closed(self, inside: Node | None = None) -> None:
        """Raise if a loop within `inside`, or within the whole kernel, was left half traced."""
        if self._open_nodes and self._open_nodes[-1] is not inside:
            raise KernelError(
                f"{self._open_nodes[-1].location}: break and return cannot leave a traced loop; "
                "guard the rest with kl.when, or use kl.loop_while"
            )

    def leave(self, node: Node) -> None:
        self.require_closed(node)
        self._open_nodes.pop()
        self._visible.difference_update(self.open_regions.pop())
        self._visible.discard(node)

    def _node(self, op: str, args: tuple[Node, ...], attr: Any) -> Node:
        if not self._visible.issuperset(args):
            stray = next(arg for arg in args if arg not in self._visible)
            raise kernel_error(
                f"the value made at {stray.location} is used outside its block; "
                "carry it out in a kl.var made before the block"
            )
        if self._count >= MAX_OPERATIONS:
            raise kernel_error(f"a kernel has at most {MAX_OPERATIONS} operations; use kl.loop")
        try:
            result = result_type(op, tuple(map(_type_of, args)), attr, self.target.model)
        except KernelError as error:
            raise kernel_error(str(error)) from None
        self._count += 1
        count = OPERATIONS[op].regions
        regions: tuple[list[Node], ...] = tuple([] for _ in range(count)) if count else ()
        return Node(self._count, op, args, attr, result, user_line(), regions)


def is_tracing() -> bool:
    return _state.tracer is not None


def is_recording() -> bool:
    return _state.recorder is not None


def current() -> Tracer:
    tracer = _state.tracer
    if tracer is not None:
        return tracer
    if _state.recorder is not None:
        raise kernel_error(
            "an elementwise function has only operators, .to(dtype) and kl's maths; write kl.where "
            "for a branch, a Python for loop to repeat, or a kernel for anything more"
        )
    raise kernel_error(
        "the kernel language works only inside a kernel; to apply it to arrays, write "
        "pk.elementwise(function)(x)"
    )


def trace(body: Callable[[], _T], tracer: Tracer | None, recorder: Recorder | None = None) -> _T:
    # Not a context manager, whose own methods Ctrl-C can interrupt, leaving the thread tracing.
    previous = _state.tracer, _state.recorder
    try:
        _state.tracer, _state.recorder = tracer, recorder
        return body()
    finally:
        _state.tracer, _state.recorder = previous


def lanewise(function: _Function) -> _Function:
    """Mark a function that elementwise functions may call too. There it is recorded, not run."""
    name = function.__name__

    @functools.wraps(function)
    def dispatch(*operands: Any, **named: Any) -> Any:
        recorder = _state.recorder
        if recorder is None:
            return function(*operands, **named)
        signature = inspect.signature(function)
        try:
            bound = signature.bind(*operands, **named)
        except TypeError as error:
            raise kernel_error(
                f"{error}; write kl.{name}({', '.join(signature.parameters)})"
            ) from None
        bound.apply_defaults()
        return recorder(name, bound.args)

    return cast(_Function, dispatch)

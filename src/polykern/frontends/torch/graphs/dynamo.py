"""Calls in a function that torch.compile is reading.

Each becomes a node that dynamo does not look into. The next stage runs it on fake tensors, and so
traces today's gradient rule: PyTorch never caches that stage for a node of this kind.
Without fullgraph=True, a call that cannot be traced is made between graphs, as in eager code.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from polykern.core.dtypes import DType, as_dtype
from polykern.frontends.torch import tracing
from polykern.frontends.torch.graphs import caching, inductor, stored
from polykern.frontends.torch.private import (
    DynamoError,
    GlobalStateSource,
    InstructionTranslator,
    current_node,
    dual_level,
    install_guard,
)
from polykern.lang.pickling import DEFINITIONS, Definition
from polykern.runtime import freshness
from polykern.runtime.procedures import Procedure

_PASSED = (bool, int, float, complex, str, torch.dtype, torch.SymInt, torch.SymFloat, torch.SymBool)
_OBJECT, _DEFINITION = "polykern object", "polykern definition"

_FunctionT = TypeVar("_FunctionT")
_run_while_reading: Callable[[_FunctionT], _FunctionT] = torch.compiler.assume_constant_result
_one_node: Callable[[_FunctionT], _FunctionT] = torch.compiler.allow_in_graph
_never_read: Callable[[_FunctionT], _FunctionT] = torch.compiler.disable

inductor.register()


def call_as_node(owner: Any, method: str, arguments: Any, named: dict[str, Any]) -> Any:
    """`owner.method(*arguments, **named)`. Dynamo reads this function, and those that it calls."""
    seed = named.get("seed") if isinstance(owner, Procedure) else None
    if type(seed) is int and guard_or_false(seed >= 1 << 63) and seed < 1 << 64:
        named = {**named, "seed": seed - (1 << 64)}  # the same bits: a node's integers are signed
    seen: list[str] = []
    packed = _packed((owner, arguments, tuple(named.values())), seen)
    if "tensor" not in seen or "other" in seen:
        return _call_between_graphs(owner, method, arguments, named)
    # Reading the revision guards it, so that a new gradient rule is compiled anew.
    return _node(packed, method, tuple(named), _dual_level(), getattr(owner, "revision", ""))


def _packed(value: Any, seen: list[str]) -> Any:
    """A node takes only tensors and plain values, so objects that last are passed by a token."""
    if isinstance(value, torch.Tensor):
        seen.append("other" if _is_left_out(type(value)) else "tensor")
        return value
    if value is None or type(value) in _PASSED:
        return value
    if type(value) in (tuple, list, torch.Size, range):
        return tuple([_packed(item, seen) for item in value])
    if isinstance(value, Definition):
        return _DEFINITION, id(value)  # a token would keep it alive, and all that it refers to
    if isinstance(value, DType):
        return _OBJECT, _token(as_dtype), (value.name,)
    if isinstance(value, tuple):
        return _OBJECT, _token(type(value)), tuple([_packed(item, seen) for item in value])
    if isinstance(value, (type, enum.Enum)) or (type(value) is FunctionType and _is_named(value)):
        return _OBJECT, _token(value), None
    seen.append("other")
    return None


def _unpacked(value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return value
    if value and isinstance(value[0], str) and value[0] == _DEFINITION:
        return DEFINITIONS[value[1]]
    if value and isinstance(value[0], str) and value[0] == _OBJECT:
        found, fields = stored.LIVE[value[1]], value[2]
        return found if fields is None else found(*_unpacked(fields))
    return tuple(map(_unpacked, value))


@_run_while_reading
def _is_named(function: FunctionType) -> bool:
    """Dynamo does not tell apart two closures of one function."""
    return "<" not in function.__qualname__


def _may_break_graph() -> bool:
    return not InstructionTranslator.current_tx().one_graph


@_run_while_reading
def _is_left_out(kind: type[torch.Tensor]) -> bool:
    """PyTorch cannot run a custom operator's graph on a subclass such as torchvision's images."""
    if kind is torch.Tensor or issubclass(kind, torch.nn.Parameter):
        return False
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and _may_break_graph()


@_run_while_reading
def _token(value: Any) -> str:
    return stored.token(value)


@_run_while_reading
def _dual_level() -> int:
    return dual_level()


@_one_node
def _node(packed: Any, method: str, names: tuple[str, ...], level: int, revision: str) -> Any:
    return _try_packed(packed, method, names, level)


@_never_read
def _try_packed(*call: Any) -> Any:
    if current_node() is None:
        return _call_packed(*call)
    caching.exempt_current_graph()
    freshness.observers.append(_guard)
    try:
        return _call_or_break(*call) if _may_break_graph() else _call_packed(*call)
    finally:
        freshness.observers.remove(_guard)


def _guard(test: Callable[[], bool]) -> None:
    """Have the function compiled again once the test fails."""

    def polykern_values(builder: Any, guard: Any) -> None:
        reason = ["a Python value that an elementwise function reads has changed"]
        builder.add_python_lambda_leaf_guard_to_root(["test()"], reason, {"test": test})

    if current_node() is not None:  # other threads' calls are announced too
        install_guard(GlobalStateSource().make_guard(polykern_values))


def _call_or_break(*call: Any) -> Any:
    try:
        with tracing.trying_gradient_rules():  # the next stage is too late for a break
            return _call_packed(*call)
    except DynamoError:
        raise
    except Exception as error:  # the real call will raise it again, unless tracing was the cause
        raise NotImplementedError(f"this call of polykern cannot be traced: {error}") from error


def _call_packed(packed: Any, method: str, names: tuple[str, ...], level: int) -> Any:
    owner, arguments, values = _unpacked(packed)
    named = dict(zip(names, values, strict=True))
    return tracing.at_dual_level(level, lambda: getattr(owner, method)(*arguments, **named))


@_never_read
def _call_between_graphs(owner: Any, method: str, arguments: Any, named: dict[str, Any]) -> Any:
    return getattr(owner, method)(*arguments, **named)

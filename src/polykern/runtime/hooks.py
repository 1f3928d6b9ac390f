"""Ways to watch or redirect calls. The warm path pays only for looking at `active`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING, Any

from polykern.runtime.plans import Choice

if TYPE_CHECKING:
    from polykern.runtime.backend import Backend
    from polykern.runtime.frontend import Frontend

    Site = tuple[Frontend, Backend, Any]
    """A call's front end and back end, and one of its arrays."""

active: list[Any] = []
"""Not empty while any thread observes calls or stands a back end in."""

_observers: list[Callable[[Choice], None]] = []
_work_observers: list[Callable[[Any], None]] = []
_plan_listeners: list[Callable[[Any, Any], None]] = []
_compile_listeners: list[Callable[[str], None]] = []
_host_backend: ContextVar[Backend | None] = ContextVar("host_backend", default=None)
PREPARING: ContextVar[Site | None] = ContextVar("preparing", default=None)


@contextmanager
def _listed(item: Any, *lists: list[Any]) -> Iterator[None]:
    for members in lists:
        members.append(item)
    try:
        yield
    finally:
        for members in lists:
            members.remove(item)


@contextmanager
def observe_calls(observer: Callable[[Choice], None]) -> Iterator[None]:
    """Tell `observer` of every operator call, on any thread: autograd has threads of its own."""
    with _listed(observer, _observers, active):
        yield


@contextmanager
def observe_work(observer: Callable[[Any], None]) -> Iterator[None]:
    """Tell `observer` of each group that a compiled model fuses, and each node that it leaves."""
    with _listed(observer, _work_observers, active):
        yield


@contextmanager
def observe_planning(listener: Callable[[Any, Any], None]) -> Iterator[None]:
    """Tell `listener` each operator and declared call just before it is first planned."""
    with _listed(listener, _plan_listeners):
        yield


@contextmanager
def observe_compiles(listener: Callable[[str], None]) -> Iterator[None]:
    """Tell `listener` each kernel's name just before it is compiled."""
    with _listed(listener, _compile_listeners):
        yield


@contextmanager
def use_backend(backend: Backend) -> Iterator[None]:
    """Run this thread's calls on CPU arrays through `backend`: an interpreter, or another level."""
    token = _host_backend.set(backend)
    try:
        with _listed(backend, active):
            yield
    finally:
        _host_backend.reset(token)


def choose_at(site: Site, choose: Callable[[], Choice]) -> Choice:
    """Say where the call that this thread is planning will run, for autotuning."""
    context = copy_context()  # so that there is nothing to undo after Ctrl-C
    context.run(PREPARING.set, site)
    return context.run(choose)


def host_backend() -> Backend | None:
    return _host_backend.get()


def announce_call(choice: Choice) -> None:
    for observer in tuple(_observers):
        for part in choice.parts:
            observer(part)


def announce_work(work: Any) -> None:
    for observer in tuple(_work_observers):
        observer(work)


def announce_planning(op: Any, call: Any) -> None:
    for listener in tuple(_plan_listeners):
        listener(op, call)


def announce_compile(kernel: str) -> None:
    for listener in tuple(_compile_listeners):
        listener(kernel)

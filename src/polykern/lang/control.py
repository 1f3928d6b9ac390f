"""Variables, loops and branches that exist when the kernel runs.

Python's own `for` and `if` run while tracing, so they unroll and specialise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from polykern.core.dtypes import i32
from polykern.lang import arithmetic
from polykern.lang.symbols import Holder
from polykern.lang.tracer import current, kernel_error
from polykern.lang.values import Condition, Index, Operand, Value, as_value, splat, unify
from polykern.lang.vectors import iota


class Variable(Holder):
    """A value that loops and branches may change. Make one with `kl.var`."""

    how_to_read = "read a kl.var with .get(), and change it with .set() or .add()"

    def __init__(self, initial: Value) -> None:
        self._node = current().emit("variable", initial.node)

    def get(self) -> Value:
        return Value(current().emit("get", self._node))

    def set(self, value: Operand) -> None:
        held = self._node.type
        current().emit("set", self._node, splat(as_value(value, held.dtype), held.lanes).node)

    def add(self, value: Operand) -> None:
        self.set(self.get() + value)


def var(initial: Operand) -> Variable:
    return Variable(as_value(initial))


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """Like `range`, with a positive step, but run by the kernel: the body is traced once."""
    if stop is None:
        start, stop = 0, start
    if isinstance(step, int) and step <= 0:
        raise kernel_error(f"kl.loop needs a positive step, got {step}")
    tracer = current()
    node = tracer.emit("loop", *[bound.node for bound in unify(start, stop, step)])
    tracer.enter(node)
    yield Value(node)
    tracer.leave(node)


def loop_while(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in kl.loop_while(lambda: low.get() < high.get()):` repeats while that holds."""
    tracer = current()
    node = tracer.emit("repeat")
    tracer.enter(node)
    tracer.emit("leave_unless", as_value(condition()).node)
    yield
    tracer.leave(node)


@contextmanager
def when(condition: Condition) -> Iterator[None]:
    """Run the block only if a scalar condition holds."""
    tracer = current()
    node = tracer.emit("if", as_value(condition).node)
    tracer.enter(node)
    yield
    tracer.leave(node)


@contextmanager
def otherwise() -> Iterator[None]:
    """The other branch of the `kl.when` block just before."""
    tracer = current()
    region = tracer.open_regions[-1]
    if not region or region[-1].op != "if" or region[-1].regions[1]:
        raise kernel_error("kl.otherwise() must come straight after a kl.when block")
    node = region[-1]
    tracer.enter(node, 1)
    yield
    tracer.leave(node)


class Span(NamedTuple):
    """A vector's place along an array's last axis. Only its first `length` lanes exist, if set."""

    start: Index
    lanes: int
    length: Index | None = None

    @property
    def mask(self) -> Condition:
        """Which lanes exist: a vector of bools, or True if all do."""
        if self.length is None:
            return True
        return iota(i32, self.lanes) < arithmetic.clamp(self.length, 0, self.lanes).to(i32)


def spans(size: Index, lanes: int, start: Index = 0) -> Iterator[Span]:
    """Cover [start, size) with whole vectors and then a partial one. The body is traced twice."""
    first, stop = unify(start, size)
    tail = stop - arithmetic.divmod(arithmetic.maximum(stop - first, 0), lanes)[1]
    for position in loop(first, tail, lanes):
        yield Span(position, lanes)
    if lanes > 1:
        with when(tail < stop):
            yield Span(tail, lanes, stop - tail)

"""The data structures of the IR."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from polykern.core.dtypes import DType
from polykern.core.targets import Model

Holder = Literal["value", "variable", "global", "local"]

LOCAL_ALIGNMENT = 64


class Type(NamedTuple):
    """A scalar or vector; a variable holding one; or a pointer into global or local memory."""

    dtype: DType
    lanes: int = 1
    holder: Holder = "value"

    def __str__(self) -> str:
        text = self.dtype.name if self.lanes == 1 else f"{self.dtype.name}x{self.lanes}"
        return text if self.holder == "value" else f"{self.holder} {text}"


class Access(NamedTuple):
    """How a load or store touches memory. Operands `mask` and `count` follow when flagged."""

    lanes: int
    alignment: int
    """Bytes that the address is a multiple of."""
    masked: bool
    counted: bool


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One operation, and the value that it yields, if any."""

    number: int
    op: str
    args: tuple[Node, ...]
    attr: Any
    type: Type
    source: tuple[str, int]
    regions: tuple[list[Node], ...] = ()

    def __repr__(self) -> str:
        return f"<{self.op} %{self.number}>"

    @property
    def location(self) -> str:
        return f"{self.source[0]}:{self.source[1]}"

    @property
    def root(self) -> Node:
        """The parameter or allocation that a pointer derives from."""
        node = self
        while node.op == "offset":
            node = node.args[0]
        return node


@dataclass(eq=False, repr=False)
class Function:
    """A traced kernel. Each parameter fills one 8-byte slot of the argument block."""

    name: str
    model: Model
    threads: int
    params: list[Node] = field(default_factory=list)
    body: list[Node] = field(default_factory=list)
    written: set[Node] = field(default_factory=set)
    """The roots of the pointers that are stored through."""
    resident: int = 0
    """How many blocks should fit a GPU's processor at once, or 0 to leave it to the assembler."""
    whole_lines: bool = False
    """Whether a GPU's read of part of a cache line should fetch the rest too."""
    ordered_loads: bool = False
    """Whether a GPU's loads keep their side of a barrier, even from arrays that are only read."""

    def __repr__(self) -> str:
        return f"<function {self.name}>"

    @cached_property
    def local_bytes(self) -> int:
        return sum(local_bytes(node) for node in walk(self.body) if node.op == "local")

    @cached_property
    def uses_warpgroups(self) -> bool:
        return any(node.op == "warpgroup_mma" for node in walk(self.body))


def local_bytes(node: Node) -> int:
    """The size of a "local" node's array, with the padding after it."""
    size: int = node.attr[1] * node.type.dtype.itemsize
    return size + -size % (LOCAL_ALIGNMENT if size > LOCAL_ALIGNMENT else 16)


def walk(region: list[Node]) -> Iterator[Node]:
    """Every node of a region, in program order, nested ones included."""
    for node in region:
        yield node
        for inner in node.regions:
            yield from walk(inner)

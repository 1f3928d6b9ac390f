"""What a function's bytecode can read, as chains such as `self.layers[0].eps`."""

from __future__ import annotations

import collections
import dis
import enum
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from polykern.lang.watching.values import is_own_module

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_PADDING = ("EXTENDED_ARG", "NOP", "PRECALL")
_WRITES = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE")
_UNFOLLOWED = ("LOAD_NAME", "LOAD_BUILD_CLASS", "LOAD_SUPER_ATTR", "MATCH_CLASS")


class Link(NamedTuple):
    """An attribute, or an item with a constant key."""

    key: Any
    is_item: bool = False


class Use(enum.Enum):
    """What the code does with the value at the end of a chain."""

    TESTS_NONE = enum.auto()
    CALLS = enum.auto()
    OTHER = enum.auto()


class Chain(NamedTuple):
    name: str | None
    """The variable that it starts from, or None if it starts from a computed value."""
    is_global: bool
    links: tuple[Link, ...]
    use: Use


class Reading(NamedTuple):
    chains: tuple[Chain, ...]
    is_complete: bool
    """Whether the code has no other way to reach a value."""
    writes: bool
    """Whether it may change what it reads."""
    calls_unknown: bool
    """Whether it calls a local variable or a computed value, which might be any object."""


@functools.lru_cache(1024)
def reading_of(code: CodeType) -> Reading:
    """That of the code and of the functions and comprehensions within it."""
    listings = [*_listings(code)]
    chains = [chain for listing in listings for chain in _chains(listing)]
    every = [instruction for listing in listings for instruction in listing]
    imports = [each.argval for each in every if each.opname == "IMPORT_NAME"]
    is_complete = all(each.opname not in _UNFOLLOWED for each in every) and all(
        name == "math" or is_own_module(name) for name in imports
    )
    writes = any(each.opname in _WRITES for each in every)
    named_calls = sum(
        chain.use is Use.CALLS
        and (chain.is_global or chain.name in code.co_freevars or _has_attribute(chain))
        for chain in chains
    )
    calls = sum(len(_calls(listing)) for listing in listings)
    return Reading(tuple(dict.fromkeys(chains)), is_complete, writes, named_calls != calls)


def _has_attribute(chain: Chain) -> bool:
    return any(not link.is_item for link in chain.links)


def _calls(listing: Sequence[dis.Instruction]) -> list[int]:
    """For each call, the instruction that gives its callee, or -1. Comprehensions do not count.

    That is the last one before it which starts at the same place in the source, and ends sooner.
    """
    callees: list[int] = []
    spans: dict[Any, list[tuple[int, Any]]] = collections.defaultdict(list)
    for at, instruction in enumerate(listing):
        line, last_line, column, last_column = instruction.positions or dis.Positions()
        start, end = (line, column), (last_line, last_column)
        if instruction.opname in _CALLS and listing[at - 1].opname != "GET_ITER":
            inner = [place for place, own in spans[start] if own != end]
            callees.append(inner[-1] if inner and column is not None else -1)
        if instruction.opname != "PUSH_NULL":
            spans[start].append((at, end))
    return callees


def _listings(code: CodeType) -> Iterator[list[dis.Instruction]]:
    instructions = dis.get_instructions(code)
    yield [each for each in instructions if each.opname not in _PADDING or each.is_jump_target]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _listings(constant)


def _chains(listing: Sequence[dis.Instruction]) -> Iterator[Chain]:
    at, callees = 0, _calls(listing)
    while at < len(listing):
        op, given = listing[at].opname, listing[at].argval
        name = None
        if op in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in op:
            *others, name = given if isinstance(given, tuple) else (given,)  # 3.13 loads in pairs
            yield from (Chain(other, False, (), Use.OTHER) for other in others)
        elif op not in _ATTRIBUTES:
            at += 1
            continue
        links, at = [] if name else [Link(given)], at + 1
        while link := _link(*listing[at : at + 2]):
            links.append(link)
            at += 1 + link.is_item
        use = Use.TESTS_NONE if _tests_none(*listing[at : at + 2]) else Use.OTHER
        yield Chain(
            name, op == "LOAD_GLOBAL", tuple(links), Use.CALLS if at - 1 in callees else use
        )


def _link(first: dis.Instruction, second: dis.Instruction | None = None) -> Link | None:
    """A jump ends a chain, since another value may arrive by it."""
    if first.is_jump_target:
        return None
    if first.opname in _ATTRIBUTES:
        return Link(first.argval)
    if first.opname not in _CONSTANTS or second is None or second.is_jump_target:
        return None
    is_item = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
    return Link(first.argval, True) if is_item and type(first.argval) in (int, str, tuple) else None


def _tests_none(first: dis.Instruction, second: dis.Instruction | None = None) -> bool:
    if first.opname.startswith("POP_JUMP") and first.opname.endswith("_NONE"):
        return True
    loads_none = first.opname == "LOAD_CONST" and first.argval is None
    return loads_none and second is not None and second.opname == "IS_OP"

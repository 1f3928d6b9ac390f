"""The IR as text, for people and for the cache key."""

from __future__ import annotations

from collections.abc import Iterator

from polykern.ir.nodes import Function, Node


def format_function(function: Function) -> str:
    """Everything that decides the generated code, and nothing else: no file or line."""
    params = ", ".join(f"%{node.number}: {node.type}" for node in function.params)
    header = f"{function.model} kernel {function.name!r}({params}), {function.threads} threads"
    header += f", {function.resident} resident" * bool(function.resident)
    header += ", whole lines" * function.whole_lines + ", ordered loads" * function.ordered_loads
    return "\n".join([header, *_lines(function.body, "  ")])


def _lines(region: list[Node], indent: str) -> Iterator[str]:
    for node in region:
        result = f"%{node.number}: {node.type} = " if node.type.lanes else ""
        operands = "".join([f" %{arg.number}" for arg in node.args])
        attr = node.attr[1] if node.op in ("const", "local") else node.attr
        yield f"{indent}{result}{node.op}{operands}{'' if attr is None else f' [{attr}]'}"
        for position, inner in enumerate(node.regions):
            if position and inner:
                yield f"{indent}else"
            yield from _lines(inner, indent + "  ")

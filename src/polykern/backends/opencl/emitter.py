"""Prints a function as OpenCL C 1.2. A vector is a list of scalars, packed only to reach memory.

Each IR operation `name` has a method `emit_name`, or is one of `expressions.LANEWISE`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from polykern import lang as kl
from polykern.devices import Function, Node, walk

from . import expressions
from .expressions import c_type, packed, stored_type, unpacked
from .parameters import Parameters

Lanes = list[str]

_ALIGNMENT = 16

_SOURCE = """\
#pragma OPENCL FP_CONTRACT OFF
{pragmas}
{helpers}
{structure}

kernel __attribute__((reqd_work_group_size({threads}, 1, 1)))
void {entry}({parameters}) {{
{body}
}}
"""


def entry_name(function: Function) -> str:
    """The name that profilers show."""
    return "polykern_" + re.sub(r"[^A-Za-z0-9]", "_", function.name)[:48]


class Emitter:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.parameters = Parameters(function)
        self.extensions: set[str] = set()
        """Those that the source needs. Like `local_bytes`, it is known once that is made."""
        self.local_bytes = 0
        self.values: dict[Node, Lanes] = {}
        self.lines: list[str] = []
        self._locals: list[str] = []
        self._hoisted: list[str] | None = None
        self._depth = self._count = 0

    @classmethod
    def unknown_operations(cls, function: Function) -> set[str]:
        used = {node.op for node in walk(function.body)} - expressions.LANEWISE
        return {op for op in used if not hasattr(cls, f"emit_{op}")}

    def source(self) -> str:
        for param in self.function.params:
            self.values[param] = [self._receive(param)]
        self.emit_body()
        body = "\n".join([*self._locals, *self.lines])
        structure = self.parameters.structure()
        if re.search(r"\bdouble|as_double", body + structure):
            self.extensions.add("cl_khr_fp64")
        return _SOURCE.format(
            pragmas="\n".join(
                f"#pragma OPENCL EXTENSION {name} : enable" for name in sorted(self.extensions)
            ),
            helpers=expressions.HALF_CONVERSIONS * ("_half(" in body),
            structure=structure,
            threads=self.function.threads,
            entry=entry_name(self.function),
            parameters=self.parameters.declarations(),
            body=body,
        )

    def _receive(self, param: Node) -> str:
        number = f"numbers.n{param.number}"
        if param.type.holder == "value":
            return number
        held = self._type_of(param)
        return self.define(held, f"({held})(buffer{param.number} + {number})")

    # Building blocks

    def do(self, statement: str) -> None:
        self.lines.append("  " * (self._depth + 1) + statement)

    def define(self, held: str, expression: str) -> str:
        self._count += 1
        name = f"v{self._count}"
        if self._hoisted is None:
            self.do(f"{held} {name} = {expression};")
        else:
            self._hoisted.append(f"{held} {name} = 0;")
            self.do(f"{name} = {expression};")
        return name

    def define_lanes(self, node: Node, lanes: Iterable[str]) -> Lanes:
        return [self.define(self._type_of(node), expression) for expression in lanes]

    def allocate_local(self, dtype: kl.DType, elements: int) -> str:
        """OpenCL allows this only in a kernel's outermost block."""
        name, size = f"shared{len(self._locals)}", elements * dtype.itemsize
        self.local_bytes += size + -size % _ALIGNMENT
        aligned = f"__attribute__((aligned({_ALIGNMENT})))"
        self._locals.append(f"  local {stored_type(dtype)} {name}[{elements}] {aligned};")
        return name

    @contextmanager
    def block(self, head: str, *, leaking: bool = False) -> Iterator[None]:
        """The values of a `leaking` block outlive it, and are zero if it did not run."""
        outer, start = self._hoisted, len(self.lines)
        hoisted: list[str] = []
        self._hoisted = hoisted if leaking else None
        self.do(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.do("}")
        self.lines[start:start] = ["  " * (self._depth + 1) + line for line in hoisted]
        self._hoisted = outer

    def _type_of(self, node: Node) -> str:
        dtype, _, holder = node.type
        return (
            f"{holder} {stored_type(dtype)} *" if holder in ("global", "local") else c_type(dtype)
        )

    def _accessed(self, node: Node, pointer: Lanes) -> str:
        dtype, _, holder = node.args[0].type
        return f"*({holder} {stored_type(dtype, node.attr.lanes)} *){pointer[0]}"

    # The walk

    def emit_body(self) -> None:
        self.emit_region(self.function.body)

    def emit_region(self, region: Iterable[Node]) -> None:
        for node in region:
            emit = getattr(self, f"emit_{node.op}", self._emit_lanewise)
            result = emit(node, *[self.values[operand] for operand in node.args])
            if result is not None:
                self.values[node] = result

    def _emit_lanewise(self, node: Node, *operands: Lanes) -> Lanes:
        dtype, lanes = node.args[0].type.dtype, zip(*operands, strict=True)
        return self.define_lanes(node, (expressions.lanewise(node.op, dtype, o) for o in lanes))

    def emit_const(self, node: Node) -> Lanes:
        (dtype, lanes, _), bits = node.attr
        each = bits if isinstance(bits, tuple) else [bits] * lanes
        return [expressions.literal(dtype, lane) for lane in each]

    def emit_select(self, node: Node, condition: Lanes, chosen: Lanes, other: Lanes) -> Lanes:
        lanes = zip(condition * (len(chosen) // len(condition)), chosen, other, strict=True)
        return self.define_lanes(node, ("{} ? {} : {}".format(*lane) for lane in lanes))

    def emit_convert(self, node: Node, value: Lanes) -> Lanes:
        source, wanted = node.args[0].type.dtype, node.type.dtype
        return self.define_lanes(node, (expressions.conversion(source, wanted, v) for v in value))

    def emit_bitcast(self, node: Node, value: Lanes) -> Lanes:
        source, wanted = node.args[0].type.dtype, node.type.dtype
        size = max(source.itemsize, wanted.itemsize)
        taken, made = size // source.itemsize, size // wanted.itemsize
        held, lanes = stored_type(wanted, made), []
        for at in range(0, len(value), taken):
            word = self.define(held, f"as_{held}({packed(source, value[at : at + taken])})")
            lanes += unpacked(word, made)
        return lanes

    def emit_vector(self, node: Node, *parts: Lanes) -> Lanes:
        return [lane for part in parts for lane in part]

    def emit_pick(self, node: Node, *sources: Lanes) -> Lanes:
        lanes = self.emit_vector(node, *sources)
        return [lanes[lane] for lane in node.attr]

    def emit_task_id(self, node: Node) -> Lanes:
        return self.define_lanes(node, ["get_group_id(0)"])

    def emit_thread_id(self, node: Node) -> Lanes:
        return self.define_lanes(node, ["get_local_id(0)"])

    def emit_barrier(self, node: Node) -> None:
        self.do("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")

    def emit_local(self, node: Node) -> Lanes:
        return [self.allocate_local(node.type.dtype, node.attr[1])]

    def emit_pointer(self, node: Node, address: Lanes, low: Lanes, high: Lanes) -> Lanes:
        return self.define_lanes(node, [f"({self._type_of(node)})(addressed + {address[0]})"])

    def emit_offset(self, node: Node, pointer: Lanes, index: Lanes) -> Lanes:
        return self.define_lanes(node, [f"{pointer[0]} + {index[0]}"])

    def emit_load(self, node: Node, pointer: Lanes, mask: Lanes | None = None) -> Lanes:
        dtype, lanes, _ = node.type
        held, read = stored_type(dtype, lanes), self._accessed(node, pointer)
        loaded = self.define(held, f"{mask[0]} ? {read} : ({held})(0)" if mask else read)
        parts = unpacked(loaded, lanes)
        return self.define_lanes(node, parts) if dtype is kl.boolean else parts

    def emit_store(
        self, node: Node, pointer: Lanes, value: Lanes, mask: Lanes | None = None
    ) -> None:
        dtype = node.args[0].type.dtype
        lanes = [f"(uchar){lane}" for lane in value] if dtype is kl.boolean else value
        guard = f"if ({mask[0]}) " if mask else ""
        self.do(f"{guard}{self._accessed(node, pointer)} = {packed(dtype, lanes)};")

    def emit_atomic(self, node: Node, pointer: Lanes, value: Lanes) -> Lanes:
        family = "atomic"
        if node.type.dtype.itemsize == 8:
            family = "atom"
            self.extensions.add(
                f"cl_khr_int64_{'base' if node.attr == 'add' else 'extended'}_atomics"
            )
        return self.define_lanes(node, [f"{family}_{node.attr}({pointer[0]}, {value[0]})"])

    def emit_variable(self, node: Node, initial: Lanes) -> Lanes:
        return self.define_lanes(node, initial)

    emit_get = emit_variable

    def emit_set(self, node: Node, variable: Lanes, value: Lanes) -> None:
        for name, lane in zip(variable, value, strict=True):
            self.do(f"{name} = {lane};")

    def emit_loop(self, node: Node, start: Lanes, stop: Lanes, step: Lanes) -> None:
        (counter,) = self.values[node] = self.define_lanes(node, start)
        with self.block(f"for (; {counter} < {stop[0]}; {counter} += {step[0]})"):
            self._emit_body_of(node.regions[0])

    def emit_repeat(self, node: Node) -> None:
        with self.block("for (;;)"):
            self._emit_body_of(node.regions[0])

    def emit_leave_unless(self, node: Node, condition: Lanes) -> None:
        self.do(f"if (!{condition[0]}) break;")

    def emit_if(self, node: Node, condition: Lanes) -> None:
        for head, region in zip((f"if ({condition[0]})", "else"), node.regions, strict=True):
            if region or head != "else":
                with self.block(head):
                    self._emit_body_of(region)

    def _emit_body_of(self, region: list[Node]) -> None:
        """PoCL has all threads follow the first one's branches from a body's last barrier on."""
        self.emit_region(region)
        barriers = [node for node in region if node.op == "barrier"]
        if barriers and barriers[-1] is not region[-1]:
            self.emit_barrier(barriers[-1])

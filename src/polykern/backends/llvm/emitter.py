"""Prints a function as LLVM IR. Devices subclass this for memory access and their entry point.

Each IR operation `name` has a method `emit_name`, or a line in one of the tables.
"""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from polykern.core.dtypes import DType, bf16, boolean, f16, f32, f64
from polykern.core.targets import Target
from polykern.ir.nodes import Function, Node, Type

# Operation: its instruction for (floats, signed integers, unsigned integers and bool).
INSTRUCTIONS = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "neg": ("fneg", "", ""),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
INTRINSICS = {
    "min": ("", "smin", "umin"),
    "max": ("", "smax", "umax"),
    "abs": ("fabs", "", ""),
    "sqrt": ("sqrt", "", ""),
    "fma": ("fmuladd", "", ""),
}
_COLUMNS = {"float": 0, "int": 1, "uint": 2, "bool": 2}


class Operand(NamedTuple):
    """An LLVM value. It prints with its type, as instructions want their operands."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def element_type(dtype: DType) -> str:
    """16-bit floats travel as integers, which keeps LLVM from calling helpers for them."""
    return {boolean: "i1", f32: "float", f64: "double"}.get(dtype) or f"i{dtype.bits}"


def stored_type(dtype: DType, lanes: int = 1) -> str:
    return vector_of("i8" if dtype is boolean else element_type(dtype), lanes)


def overload(dtype: DType, lanes: int) -> str:
    """The suffix that picks an intrinsic's type."""
    element = f"{'f' if dtype in (f32, f64) else 'i'}{dtype.bits}"
    return element if lanes == 1 else f"v{lanes}{element}"


def _literal(dtype: DType, bits: int) -> str:
    if dtype is f32:  # LLVM spells a float with the bits of the equal double
        (number,) = struct.unpack("f", struct.pack("I", bits))
        if not bits & 0x7F800000:  # this thread may be reading subnormals as zero
            number = (bits & 0x7FFFFF) * 2.0**-149 * (-1 if bits >> 31 else 1)
        (bits,) = struct.unpack("Q", struct.pack("d", number))
    return f"0x{bits:016X}" if dtype in (f32, f64) else str(bits)


class Emitter(ABC):
    def __init__(self, function: Function, target: Target) -> None:
        self.function = function
        self.target = target
        self.values: dict[Node, Operand] = {}
        self.declarations: dict[str, None] = {}
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self._exits: list[str] = []
        self._count = 0

    @abstractmethod
    def module(self) -> str:
        """The whole module's text."""

    @abstractmethod
    def pointer_type(self, holder: str) -> str: ...

    @abstractmethod
    def read(self, node: Node, pointer: Operand, guard: Operand | None) -> Operand:
        """Do a load, giving its `stored_type`."""

    @abstractmethod
    def write(self, node: Node, pointer: Operand, value: Operand, guard: Operand | None) -> None:
        """Do a store of a value that has its `stored_type`."""

    @abstractmethod
    def narrow_to_bfloat16(self, single: Operand, lanes: int) -> Operand: ...

    # Building blocks

    def type_of(self, declared: Type) -> str:
        if declared.holder == "value":
            return vector_of(element_type(declared.dtype), declared.lanes)
        return self.pointer_type(declared.holder)

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def assign(self, result: str, instruction: str) -> Operand:
        name = self.fresh("%v")
        self.lines.append(f"  {name} = {instruction}")
        return Operand(result, name)

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")

    def cast(self, instruction: str, value: Operand, result: str) -> Operand:
        if value.type == result:
            return value
        return self.assign(result, f"{instruction} {value} to {result}")

    def call(self, result: str, name: str, *arguments: Operand) -> Operand:
        self.declarations[f"declare {result} @{name}({', '.join(a.type for a in arguments)})"] = (
            None
        )
        instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.assign(result, instruction)
        self.do(instruction)
        return Operand(result, "")

    def constant(self, element: str, lanes: Sequence[object]) -> Operand:
        if len(lanes) == 1:
            return Operand(element, str(lanes[0]))
        items = ", ".join([f"{element} {lane}" for lane in lanes])
        return Operand(vector_of(element, len(lanes)), f"<{items}>")

    def alloca(self, held: str, alignment: int = 0) -> Operand:
        name = self.fresh("%slot")
        self.allocas.append(
            f"  {name} = alloca {held}{f', align {alignment}' if alignment else ''}"
        )
        return Operand("ptr", name)

    def gather(self, element: str, scalars: Sequence[Operand]) -> Operand:
        if len(scalars) == 1:
            return scalars[0]
        vector = Operand(vector_of(element, len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            vector = self.assign(vector.type, f"insertelement {vector}, {scalar}, i32 {lane}")
        return vector

    def scatter(self, element: str, vector: Operand, lanes: int) -> list[Operand]:
        if lanes == 1:
            return [vector]
        return [self.assign(element, f"extractelement {vector}, i32 {i}") for i in range(lanes)]

    def shuffle(self, element: str, sources: Sequence[Operand], lanes: Sequence[int]) -> Operand:
        """Lanes of one or two vectors, laid end to end."""
        if len(lanes) == 1 and len(sources) == 1:
            return self.assign(element, f"extractelement {sources[0]}, i32 {lanes[0]}")
        second = sources[1] if len(sources) > 1 else f"{sources[0].type} poison"
        instruction = f"shufflevector {sources[0]}, {second}, {self.constant('i32', lanes)}"
        return self.assign(vector_of(element, len(lanes)), instruction)

    def splat(self, scalar: Operand, lanes: int) -> Operand:
        single = self.cast("bitcast", scalar, f"<1 x {scalar.type}>")
        return self.shuffle(scalar.type, [single], [0] * lanes)

    @contextmanager
    def only_if(self, condition: Operand, *, rare: bool = False) -> Iterator[None]:
        then, after = self.fresh("then"), self.fresh("after")
        if rare:
            condition = self.call("i1", "llvm.expect.i1", condition, Operand("i1", "false"))
        self.do(f"br {condition}, label %{then}, label %{after}")
        self.label(then)
        yield
        self.do(f"br label %{after}")
        self.label(after)

    # The walk

    def emit_params(self, slots: Sequence[Operand]) -> None:
        """Give the parameters their values from one i64 each."""
        for param, slot in zip(self.function.params, slots, strict=True):
            held = param.type
            how = (
                "inttoptr"
                if held.holder == "global"
                else "bitcast"
                if held.dtype is f64
                else "trunc"
            )
            self.values[param] = self.cast(how, slot, self.type_of(held))

    def emit_region(self, region: list[Node]) -> None:
        for node in region:
            operands = [self.values[arg] for arg in node.args]
            emit: Callable[..., Operand | None] = getattr(self, f"emit_{node.op}", self.from_table)
            result = emit(node, *operands)
            if result is not None:
                self.values[node] = result

    def from_table(self, node: Node, *operands: Operand) -> Operand:
        result, source = self.type_of(node.type), node.args[0].type
        column = _COLUMNS[source.dtype.kind]
        if node.op in INTRINSICS:
            name = f"llvm.{INTRINSICS[node.op][column]}.{overload(source.dtype, source.lanes)}"
            return self.call(result, name, *operands)
        names = ", ".join([operand.name for operand in operands])
        return self.assign(result, f"{INSTRUCTIONS[node.op][column]} {operands[0].type} {names}")

    def emit_const(self, node: Node) -> Operand:
        (dtype, lanes, _), bits = node.attr
        if bits == 0:
            return Operand(self.type_of(node.type), "zeroinitializer")
        if isinstance(bits, tuple):
            return self.constant(element_type(dtype), [_literal(dtype, lane) for lane in bits])
        return self.constant(element_type(dtype), [_literal(dtype, bits)] * lanes)

    def emit_select(
        self, node: Node, condition: Operand, chosen: Operand, other: Operand
    ) -> Operand:
        return self.assign(chosen.type, f"select {condition}, {chosen}, {other}")

    def emit_convert(self, node: Node, value: Operand) -> Operand:
        source, wanted, lanes = node.args[0].type.dtype, node.type.dtype, node.type.lanes
        result, halves = self.type_of(node.type), vector_of("half", lanes)
        if source is bf16:
            return self.widen_bfloat16(value, lanes)
        if wanted is bf16:
            return self.narrow_to_bfloat16(value, lanes)
        if source is f16:
            return self.cast("fpext", self.cast("bitcast", value, halves), result)
        if wanted is f16:
            return self.cast("bitcast", self.cast("fptrunc", value, halves), result)
        if source.is_float and wanted.is_float:
            how = "fpext" if wanted is f64 else "fptrunc"
        elif source.is_float:
            how = "fptosi" if wanted.kind == "int" else "fptoui"
        elif wanted.is_float:
            how = "sitofp" if source.kind == "int" else "uitofp"
        elif wanted.bits < source.bits:
            how = "trunc"
        else:
            how = "sext" if source.kind == "int" else "zext"
        return self.cast(how, value, result)

    def widen_bfloat16(self, half: Operand, lanes: int) -> Operand:
        wide = self.cast("zext", half, vector_of("i32", lanes))
        shifted = self.assign(wide.type, f"shl {wide}, {self.constant('i32', [16] * lanes).name}")
        return self.cast("bitcast", shifted, vector_of("float", lanes))

    def emit_bitcast(self, node: Node, value: Operand) -> Operand:
        return self.cast("bitcast", value, self.type_of(node.type))

    def emit_pick(self, node: Node, *sources: Operand) -> Operand:
        element, width = element_type(node.type.dtype), node.args[0].type.lanes
        if width == 1 and len(sources) == 1:
            return self.splat(sources[0], len(node.attr))
        if width == 1:
            return self.gather(element, [sources[lane] for lane in node.attr])
        if len(node.attr) == 1:
            source, lane = divmod(node.attr[0], width)
            return self.shuffle(element, [sources[source]], [lane])
        return self.shuffle(element, sources, node.attr)

    def emit_vector(self, node: Node, *scalars: Operand) -> Operand:
        return self.gather(scalars[0].type, scalars)

    def emit_pointer(self, node: Node, address: Operand, low: Operand, high: Operand) -> Operand:
        return self.cast("inttoptr", address, self.pointer_type("global"))

    def emit_offset(self, node: Node, pointer: Operand, index: Operand) -> Operand:
        element = stored_type(node.type.dtype)
        return self.assign(pointer.type, f"getelementptr {element}, {pointer}, {index}")

    def emit_load(self, node: Node, pointer: Operand, guard: Operand | None = None) -> Operand:
        loaded = self.read(node, pointer, guard)
        if node.type.dtype is boolean:
            return self.assign(self.type_of(node.type), f"icmp ne {loaded}, zeroinitializer")
        return loaded

    def emit_store(
        self, node: Node, pointer: Operand, value: Operand, guard: Operand | None = None
    ) -> None:
        dtype, lanes, _ = node.args[1].type
        self.write(node, pointer, self.cast("zext", value, stored_type(dtype, lanes)), guard)

    def emit_atomic(self, node: Node, pointer: Operand, value: Operand) -> Operand:
        kind = (
            f"u{node.attr}" if node.attr != "add" and node.type.dtype.kind == "uint" else node.attr
        )
        return self.assign(value.type, f"atomicrmw {kind} {pointer}, {value} monotonic")

    def emit_variable(self, node: Node, initial: Operand) -> Operand:
        slot = self.alloca(initial.type)
        self.do(f"store {initial}, {slot}")
        return slot

    def emit_get(self, node: Node, slot: Operand) -> Operand:
        held = self.type_of(node.type)
        return self.assign(held, f"load {held}, {slot}")

    def emit_set(self, node: Node, slot: Operand, value: Operand) -> None:
        self.do(f"store {value}, {slot}")

    def emit_loop(self, node: Node, start: Operand, stop: Operand, step: Operand) -> None:
        slot = self.emit_variable(node, start)
        with self.repeating():
            counter = self.values[node] = self.emit_get(node, slot)
            self.leave_unless(self.assign("i1", f"icmp slt {counter}, {stop.name}"))
            self.emit_region(node.regions[0])
            self.emit_set(node, slot, self.assign(counter.type, f"add nsw {counter}, {step.name}"))

    def emit_repeat(self, node: Node) -> None:
        with self.repeating():
            self.emit_region(node.regions[0])

    @contextmanager
    def repeating(self) -> Iterator[None]:
        head = self.fresh("head")
        self._exits.append(self.fresh("exit"))
        self.do(f"br label %{head}")
        self.label(head)
        yield
        self.do(f"br label %{head}")
        self.label(self._exits.pop())

    def emit_leave_unless(self, node: Node, condition: Operand) -> None:
        self.leave_unless(condition)

    def leave_unless(self, condition: Operand) -> None:
        body = self.fresh("body")
        self.do(f"br {condition}, label %{body}, label %{self._exits[-1]}")
        self.label(body)

    def emit_if(self, node: Node, condition: Operand) -> None:
        *branches, after = self.fresh("then"), self.fresh("else"), self.fresh("after")
        self.do(f"br {condition}, label %{branches[0]}, label %{branches[1]}")
        for branch, region in zip(branches, node.regions, strict=True):
            self.label(branch)
            self.emit_region(region)
            self.do(f"br label %{after}")
        self.label(after)

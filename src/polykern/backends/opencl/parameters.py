"""A kernel's parameters: a buffer for each array, and then one structure with every number.

Offsets are among the numbers, since a sub-buffer cannot start at just any element.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

from polykern import lang as kl
from polykern.devices import Function, Node, walk

from .expressions import c_type

_CODES = {kl.u8: "B", kl.i32: "i", kl.i64: "q", kl.f32: "f", kl.f64: "d"}
_POINTER_BYTES = 8


class Parameters:
    def __init__(self, function: Function) -> None:
        self._params = params = function.params
        self.arrays = [param for param in params if param.type.holder == "global"]
        self.reads_addresses = any(node.op == "pointer" for node in walk(function.body))
        """Whether a last buffer follows, which addresses count from."""
        wide = {
            operand
            for node in walk(function.body)
            if (node.op, node.attr) != ("convert", kl.f32)
            for operand in node.args
        }
        self.narrowed = {p for p in params if p.type.dtype is kl.f64} - {*wide, *self.arrays}
        """Python floats that are wanted only as float32. Rounded here, they need no float64."""
        self._rounded = [place for place, param in enumerate(params) if param in self.narrowed]
        codes = "".join(_CODES[self.field_dtype(param)] for param in params)
        self._numbers = struct.Struct(f"q{codes}0q")
        self.nbytes = self._numbers.size + _POINTER_BYTES * (len(self.arrays) + 1)

    def field_dtype(self, param: Node) -> kl.DType:
        if param.type.holder == "global":
            return kl.i64
        return kl.f32 if param in self.narrowed else param.type.dtype

    def structure(self) -> str:
        """Its first field keeps it from being empty, and aligns it."""
        fields = [f" {c_type(self.field_dtype(p))} n{p.number};" for p in self._params]
        return f"typedef struct {{ long unused;{''.join(fields)} }} Numbers;"

    def declarations(self) -> str:
        buffers = [f"buffer{param.number}" for param in self.arrays]
        buffers += ["addressed"] * self.reads_addresses
        return ", ".join([*(f"global uchar *{name}" for name in buffers), "Numbers numbers"])

    def pack(self, values: Sequence[int | float]) -> bytes:
        """The structure, from a value for each parameter: for an array, its offset in bytes."""
        fields = list(values)
        for place in self._rounded:
            fields[place] = ctypes.c_float(fields[place]).value  # overflows to infinity
        return self._numbers.pack(0, *fields)

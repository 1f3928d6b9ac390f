"""Source for PoCL, whose optimiser goes wrong around barriers unless it is kept from two things.

PoCL cuts a kernel at its barriers, and runs each piece in a loop over the threads. The kernel
fuzzer found both faults, in releases 3.1 and 5. Unoptimised kernels take thirty times as long.
"""

from __future__ import annotations

from polykern import lang as kl
from polykern.devices import Function, Node, walk

from .emitter import Lanes
from .lockstep import LockstepEmitter

PLATFORM = "Portable Computing Language"


class PoclEmitter(LockstepEmitter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._is_cut = any(node.op in ("barrier", "exchange") for node in walk(function.body))

    def do(self, statement: str) -> None:
        """A side effect keeps branches from being merged or threaded past a barrier."""
        super().do(statement)
        if self._is_cut and (statement.endswith("{") or statement.startswith("barrier")):
            super().do("{ volatile char opaque = 0; }")

    def _emit_lanewise(self, node: Node, *operands: Lanes) -> Lanes:
        """Bools that become one vector of bits lose their values across a barrier."""
        lanes = super()._emit_lanewise(node, *operands)
        if self._is_cut and node.type.dtype is kl.boolean and len(lanes) > 1:
            return [self.define("volatile bool", lane) for lane in lanes]
        return lanes

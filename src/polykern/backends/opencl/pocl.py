"""Source for PoCL, whose optimiser goes wrong around barriers unless it is kept from two things.

PoCL cuts a kernel at its barriers, and runs each piece in a loop over the threads. The kernel
fuzzer found both faults in release 3.1. Turning the optimiser off would cost a factor of thirty.
"""

from __future__ import annotations

import pyopencl as cl

from polykern import lang as kl
from polykern.devices import Function, Node, walk

from .emitter import Lanes
from .lockstep import LockstepEmitter

PLATFORM = "Portable Computing Language"


class _ScalarBools(LockstepEmitter):
    """Bools that become one vector of bits lose their values across a barrier."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.is_cut = any(node.op in ("barrier", "exchange") for node in walk(function.body))

    def _emit_lanewise(self, node: Node, *operands: Lanes) -> Lanes:
        lanes = super()._emit_lanewise(node, *operands)
        if self.is_cut and node.type.dtype is kl.boolean and len(lanes) > 1:
            return [self.define("volatile bool", lane) for lane in lanes]
        return lanes


class _FixedBranches(_ScalarBools):
    """An opaque statement keeps branches from being merged or threaded past a barrier."""

    def do(self, statement: str) -> None:
        super().do(statement)
        if self.is_cut and (statement.endswith("{") or statement.startswith("barrier")):
            super().do('__asm__ volatile("");')


def emitter_for(device: cl.Device) -> type[LockstepEmitter]:
    """Release 5 aborts on inline assembly."""
    is_early = device.driver_version.startswith(("1.", "2.", "3."))
    return _FixedBranches if is_early else _ScalarBools

"""Warp exchanges on any OpenCL device, through local memory.

That takes a barrier, which the whole block must reach, while an exchange may be reached by only
some of its warps. So every thread walks through each branch and loop that holds an exchange, and
a flag says whether it acts. Such a loop turns until a vote finds no thread still in it.

Sub-groups would be quicker, but a device need not have any, and chooses their size itself.
"""

from __future__ import annotations

import itertools

from polykern import KernelError
from polykern import lang as kl
from polykern.devices import Node, walk

from .emitter import Emitter, Lanes
from .expressions import c_type

WARP = 32

_THREAD = "(uint)get_local_id(0)"
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"


def working_bytes(threads: int) -> int:
    """The local memory that exchanges and votes take."""
    return 2 * 4 * threads + 16


def _holds(region: list[Node], *operations: str) -> bool:
    return any(node.op in operations for node in walk(region))


def _needs_every_thread(node: Node) -> bool:
    return node.op == "leave_unless" or _holds([node], "exchange", "barrier")


class LockstepEmitter(Emitter):
    def emit_body(self) -> None:
        body, threads = self.function.body, self.function.threads
        if _holds(body, "exchange"):
            if threads % WARP:
                raise KernelError(
                    f"{self.function.name}: an exchange needs whole warps, not {threads} threads"
                )
            self._slots = self.allocate_local(kl.u32, 2 * threads)
            self._half = self.define("uint", "0")
        lockstep = [node for node in body if node.regions and _holds([node], "exchange")]
        if _holds(lockstep, "loop", "repeat"):
            self._ballots = self.allocate_local(kl.u32, 3)
            self._turn = self.define("uint", "0")
            self.do(f"if ({_THREAD} == 0) {self._ballots}[0] = 0;")
            self.do(_BARRIER)
        for node in body:
            if node in lockstep:
                self._together([node], "true")
            else:
                self.emit_region([node])

    def emit_exchange(self, node: Node, value: Lanes, lane: Lanes) -> Lanes:
        """Exchanges alternate between two halves, so that one barrier each is enough."""
        slots, half = self._slots, self._half
        self.do(f"{half} = {self.function.threads} - {half};")
        self.do(f"{slots}[{half} + {_THREAD}] = as_uint({value[0]});")
        self.do(_BARRIER)
        source = f"({_THREAD} & ~{WARP - 1}u) + ({lane[0]} & {WARP - 1})"
        return self.define_lanes(
            node, [f"as_{c_type(node.type.dtype)}({slots}[{half} + {source}])"]
        )

    def _leave_unless_any(self, active: str) -> None:
        """Of three ballots, one is cast, one may still be being read, and one is cleared."""
        ballots, turn = self._ballots, self._turn
        cast = self.define("uint", turn)
        self.do(f"{turn} = {turn} == 2 ? 0 : {turn} + 1;")
        self.do(f"if ({_THREAD} == 0) {ballots}[{turn}] = 0;")
        self.do(f"if ({active}) atomic_or({ballots} + {cast}, 1u);")
        self.do(_BARRIER)
        self.do(f"if (!{ballots}[{cast}]) break;")

    def _together(self, region: list[Node], active: str) -> None:
        """A region that every thread walks through, and in which those that are `active` act."""
        for by_all, nodes in itertools.groupby(region, _needs_every_thread):
            if not by_all:
                with self.block(f"if ({active})", leaking=True):
                    self.emit_region(nodes)
                continue
            for node in nodes:
                if node.op in ("exchange", "barrier"):
                    self.emit_region([node])
                else:
                    operands = [self.values[operand][0] for operand in node.args]
                    getattr(self, f"_together_{node.op}")(node, active, *operands)

    def _together_if(self, node: Node, active: str, condition: str) -> None:
        for region, sign in zip(node.regions, ("", "!"), strict=True):
            if region:
                self._together(region, self.define("bool", f"{active} && {sign}{condition}"))

    def _together_loop(self, node: Node, outer: str, start: str, stop: str, step: str) -> None:
        (counter,) = self.values[node] = self.define_lanes(node, [start])
        active = self.define("bool", outer)
        with self.block("for (;;)"):
            self._together_leave_unless(node, active, f"{counter} < {stop}")
            self._together(node.regions[0], active)
            self.do(f"if ({active}) {counter} += {step};")

    def _together_repeat(self, node: Node, outer: str) -> None:
        active = self.define("bool", outer)
        with self.block("for (;;)"):
            self._together(node.regions[0], active)

    def _together_leave_unless(self, node: Node, active: str, condition: str) -> None:
        self.do(f"{active} = {active} && {condition};")
        self._leave_unless_any(active)

"""What a planner returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from polykern.core.errors import KernelError
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ir.verifier import verify
from polykern.lang.kernels import BoundKernel, Traced
from polykern.lang.parallel import ITEMS_PER_CPU_TASK

_THREADS_FOR_EACH = 256


@dataclass(frozen=True)
class Launch:
    """A kernel, run as `tasks` independent tasks of `threads` threads each.

    On a CPU a task has one thread. A lone task runs on the caller, and waking other threads
    costs microseconds, so give each task ten microseconds of work or more.
    """

    kernel: BoundKernel
    tasks: int
    threads: int = 1

    @classmethod
    def over(cls, items: int, kernel: BoundKernel, target: Target) -> Launch:
        """The launch for a kernel that loops with `kl.each(items)`."""
        if target.model == "simt":
            threads = min(_THREADS_FOR_EACH, target.threads)
            return cls(kernel, ceil_div(items, threads), threads)
        return cls(kernel, ceil_div(items, ITEMS_PER_CPU_TASK))

    def trace(self, target: Target) -> Traced:
        return self.kernel.trace(target, self.threads, self.tasks)

    def refusal(self, target: Target) -> str | None:
        """Why a plug-in's device cannot run this, if it cannot."""
        if target.refusal is None or self.tasks <= 0:
            return None
        if self.threads > target.threads:
            return f"it needs {self.threads} threads, and the device allows {target.threads}"
        function = self.trace(target).function
        try:
            verify(function, target)
        except KernelError as error:
            return str(error)
        return target.refusal(function)


@dataclass(frozen=True)
class Plan:
    """Launches that run in order, and the memory that they need besides the call's arrays."""

    launches: Sequence[Launch]
    scratch: Sequence[View] = ()
    """Dense views, allocated uninitialised for each call."""
    tables: Mapping[View, np.ndarray[Any, Any]] = field(default_factory=dict)
    """Dense views of constants, copied to the device once and kept with the plan."""
    parts: Sequence[Choice] = ()
    """The choices that it strings together, if any. Observers are told of them in its place."""
    alternatives: Callable[[], Iterable[Plan]] | None = None
    """Gives other plans for autotuning to try. All must be safe on arrays and scalars of zeros."""

    @property
    def scratch_bytes(self) -> int:
        return sum(view.nbytes for view in self.scratch)

    def unless_refused(self, target: Target) -> Plan | Decline:
        for launch in self.launches:
            if reason := launch.refusal(target):
                return Decline(f"kernel {launch.kernel.kernel.name}: {reason}")
        return self


@dataclass(frozen=True)
class Decline:
    """A planner's refusal of a valid call. The next planner is asked."""

    reason: str


@dataclass(frozen=True)
class Choice:
    """The plan that serves a call, and the planners that declined it first."""

    operator: str
    target: Target
    planner: str
    plan: Plan
    declined: tuple[tuple[str, str], ...] = ()
    general: bool = False
    """Whether the planner is the operator's catch-all rather than a tuned one."""

    @property
    def parts(self) -> list[Choice]:
        """Itself, or the choices that its plan is made of, of which the first has its refusals."""
        if not self.plan.parts:
            return [self]
        first, *rest = (part for choice in self.plan.parts for part in choice.parts)
        return [replace(first, declined=self.declined + first.declined), *rest]

    def __str__(self) -> str:
        lines = [f"{self.operator} on {self.target.device} ({self.target.name}): {self.planner}"]
        for launch in self.plan.launches:
            threads = f" of {launch.threads} threads" if self.target.model == "simt" else ""
            lines.append(f"  kernel {launch.kernel.kernel.name}, {launch.tasks} tasks{threads}")
        if self.plan.scratch:
            lines.append(f"  scratch {self.plan.scratch_bytes} bytes")
        lines += [f"  {planner} declined: {reason}" for planner, reason in self.declined]
        return "\n".join(lines)

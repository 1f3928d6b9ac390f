"""Operators: a declaration of meaning, planners for some devices, and perhaps a gradient."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, overload

from polykern.core.dtypes import FLOATS, DType
from polykern.core.errors import NoKernelError
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.runtime import backend, frontend
from polykern.runtime.plans import Choice, Decline, Plan

Planner = Callable[[Any, Target], Plan | Decline]
GradientRule = Callable[..., Any]
_PlannerT = TypeVar("_PlannerT", bound=Planner)
_RuleT = TypeVar("_RuleT", bound=GradientRule)

REGISTRY: dict[str, Operator] = {}


class Call(SimpleNamespace):
    """A checked call: its outputs, and whatever else its planners need, as attributes.

    `outputs` is a view, or a tuple of views and None. A view of a new buffer is allocated; a view
    of an argument's buffer means that the argument is written and returned.
    """

    def __init__(self, outputs: View | tuple[View | None, ...], **details: Any) -> None:
        super().__init__(outputs=outputs, **details)


class Backward(NamedTuple):
    """What a gradient rule knows of the forward call."""

    call: Any
    """What the declaration returned."""
    arguments: tuple[Any, ...]
    """The positional arguments, with None for arrays that were not saved."""
    options: dict[str, Any]
    needed: tuple[bool, ...]
    """For each positional argument, whether its gradient is wanted."""


class _Registered(NamedTuple):
    plan: Planner
    kinds: tuple[str, ...]
    general: bool


class Operator:
    """A function of arrays that runs as compiled kernels. Make one with `@operator`."""

    def __init__(
        self,
        declare: Callable[..., Any],
        *,
        name: str | None = None,
        dtypes: Sequence[DType] = FLOATS,
        autocast: str | None = None,
        listed: bool = True,
    ) -> None:
        functools.update_wrapper(self, declare)
        self.name = name or declare.__name__
        self.declare = declare
        self.dtypes = tuple(dtypes)
        self.autocast = autocast
        self.gradient_rule: GradientRule | None = None
        self.saves: frozenset[str] | None = None
        self._planners: list[_Registered] = []
        self._signature = inspect.signature(declare)
        parameters = self._signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind.name.startswith("POSITIONAL")]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "argument")
        self._names = frozenset(self._positional)
        if listed:
            REGISTRY[self.name] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not self._names.isdisjoint(options):
            arguments, options = self._by_position(arguments, options)
        front = frontend.BY_TYPE.get(type(arguments[0])) if arguments else None
        return (front or frontend.find(self.name, arguments)).call(self, arguments, options)

    def __reduce__(self) -> str:
        return self.declare.__qualname__

    def __repr__(self) -> str:
        return f"<polykern operator {self.name}>"

    def planner(self, *kinds: str, general: bool = False) -> Callable[[_PlannerT], _PlannerT]:
        """Register `planner(call, target) -> Plan | Decline`.

        `kinds` are devices ("cpu", "cuda") or execution models ("simd", "simt"); none means all.
        Planners are asked in the order of registration, the general ones last.
        """
        if not all(isinstance(kind, str) for kind in kinds):
            raise TypeError(f'write @{self.name}.planner("cpu") or @{self.name}.planner()')

        def register(plan: _PlannerT) -> _PlannerT:
            self._planners.append(_Registered(plan, kinds, general or not kinds))
            self._planners.sort(key=lambda planner: planner.general)
            frontend.forget_calls()
            return plan

        return register

    def gradient(self, *, saves: Sequence[str] | None = None) -> Callable[[_RuleT], _RuleT]:
        """Register `rule(backward, *output_gradients)`, giving a gradient for each argument.

        `saves` names the array arguments that the rule reads; by default all are kept.
        """

        def register(rule: _RuleT) -> _RuleT:
            self.gradient_rule = rule
            self.saves = None if saves is None else frozenset(saves)
            return rule

        return register

    def argument_name(self, position: int) -> str:
        extra = position - len(self._positional)
        return self._positional[position] if extra < 0 else f"{self._rest}[{extra}]"

    @property
    def devices(self) -> tuple[str, ...]:
        """The kinds of device that have a kernel, whether or not one is present."""
        known = backend.DEVICES.items()
        return tuple(name for name, kind in known if self._planners_for(name, kind.model))

    def no_kernel(self, device: str) -> NoKernelError:
        have = ", ".join(self.devices) or "no device"
        return NoKernelError(f"{self.name} has no kernel for {device}; it has kernels for {have}")

    def choose(self, call: Any, target: Target) -> Choice:
        """Ask the planners in turn for a plan that serves a declared call."""
        planners = self._planners_for(target.device, target.model)
        if not planners:
            raise self.no_kernel(target.device)
        if all(view is None or view.size == 0 for view in frontend.outputs_of(call)):
            return Choice(self.name, target, "nothing to compute", Plan([]))
        declined: list[tuple[str, str]] = []
        for planner in planners:
            name = getattr(planner.plan, "__name__", "planner")
            plan = planner.plan(call, target)
            if isinstance(plan, Plan):
                return Choice(self.name, target, name, plan, tuple(declined), planner.general)
            if not isinstance(plan, Decline):
                raise TypeError(f"planner {name} must return a Plan or a Decline, got {plan!r}")
            declined.append((name, plan.reason))
        reasons = "; ".join(f"{name}: {reason}" for name, reason in declined)
        raise NoKernelError(f"every {target.device} planner of {self.name} declined ({reasons})")

    def _planners_for(self, device: str, model: str) -> list[_Registered]:
        return [p for p in self._planners if not p.kinds or device in p.kinds or model in p.kinds]

    def _by_position(
        self, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = self._signature.bind(*arguments, **options)
        bound.apply_defaults()
        return bound.args, {name: options[name] for name in bound.kwargs if name in options}


@overload
def operator(declare: Callable[..., Any], /) -> Operator: ...
@overload
def operator(
    *, name: str | None = None, dtypes: Sequence[DType] = FLOATS, autocast: str | None = None
) -> Callable[[Callable[..., Any]], Operator]: ...
def operator(
    declare: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    dtypes: Sequence[DType] = FLOATS,
    autocast: str | None = None,
) -> Any:
    """Make an operator from its declaration, a function that checks a call and returns a `Call`.

    The declaration's positional parameters receive a `View` for each array, a `Scalar` for each
    Python number, or None. Its keyword-only parameters receive options, with lists as tuples.
    It runs once for each distinct combination of shapes, strides, dtypes and options.

    `dtypes` is what `polykern info` lists. `autocast` names an option that is set to the dtype
    of the enclosing PyTorch autocast region, if there is one.
    """
    make = functools.partial(Operator, name=name, dtypes=dtypes, autocast=autocast)
    return make if declare is None else make(declare)

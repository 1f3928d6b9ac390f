"""Operators: a declaration of meaning, planners for some devices, and perhaps a gradient."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

from polykern.core.dtypes import FLOATS, as_dtype
from polykern.core.errors import NoKernelError
from polykern.core.targets import MODELS, Target
from polykern.core.views import Scalar, View
from polykern.lang import kernels
from polykern.lang.pickling import Definition
from polykern.lang.watching import is_own_module
from polykern.runtime import autotune, backend, calls, dynamo, freshness, frontend
from polykern.runtime.plans import Choice, Decline, Plan

if TYPE_CHECKING:
    from polykern.runtime.batching import Batched

Planner = Callable[[Any, Target], Plan | Decline]
GradientRule = Callable[..., Any]
_PlannerT = TypeVar("_PlannerT", bound=Planner)
_RuleT = TypeVar("_RuleT", bound=GradientRule)

REGISTRY: weakref.WeakValueDictionary[str, Operator] = weakref.WeakValueDictionary()
BUILT_IN: dict[str, Operator] = {}
"""polykern's own operators, listed or not, under the names that exported programs know."""

kernels.ON_REDEFINITION.append(calls.forget_calls)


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
    outputs: tuple[Any, ...] = ()
    """The forward outputs, with None for those that were not saved."""


@dataclass(frozen=True, eq=False)
class OneCall:
    """A gradient rule that is one call of another operator, which gives the arguments' gradients.

    That takes the outputs' gradients, the arguments that `saves` names (arrays, numbers or None),
    and the saved outputs. Its options depend neither on data nor on the declared call's sizes, so a
    front end can repeat the call without running the rule, and need not declare a new size.
    """

    op: Operator
    options: Callable[[Backward], dict[str, Any]]
    arguments: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    """These two are positions, and are set when the rule is registered."""

    def __call__(self, backward: Backward, *of_outputs: Any) -> Any:
        outputs = [*map(dict(enumerate(backward.outputs)).get, self.outputs)]
        operands = self.operands(of_outputs, backward.arguments, outputs)
        return self.op(*operands, **self.options(backward))

    def operands(
        self, of_outputs: Sequence[Any], arguments: Sequence[Any], saved_outputs: Sequence[Any]
    ) -> tuple[Any, ...]:
        given = len(arguments)
        saved = [arguments[at] if at < given else None for at in self.arguments]
        return *of_outputs, *saved, *saved_outputs


class _Registered(NamedTuple):
    plan: Planner
    kinds: tuple[str, ...]
    general: bool

    def redefines(self, other: _Registered) -> bool:
        """Whether this is the same top-level function again, as when a cell is run twice."""
        new, old = (
            (each.kinds, each.plan.__module__, getattr(each.plan, "__qualname__", "_"))
            for each in (self, other)
        )
        return new == old and new[-1].isidentifier() and new[-1] != "_"


class Operator(Definition):
    """A function of arrays that runs as compiled kernels. Make one with `@operator`."""

    is_new_size = False
    """Whether its last call on tensors had sizes that have seldom come."""
    has_passing_plans = False
    """Whether its plans have tables that depend on the sizes, unless declared with `passing=True`.

    A tape cannot follow such a table. So sizes that have seldom come get the passing plan, in which
    kernels write the tables at each call.
    """
    traced_parts = ("_declare", "_plans")

    def __init__(
        self,
        declare: Callable[..., Any],
        *,
        name: str | None = None,
        dtypes: Sequence[Any] = FLOATS,
        autocast: str | None = None,
        listed: bool = True,
    ) -> None:
        functools.update_wrapper(self, declare)
        self.name = name or declare.__name__
        self.dtypes = tuple(map(as_dtype, dtypes))
        self.autocast = autocast
        self.gradient_rule: GradientRule | None = None
        self.revision = "0"
        """Counts gradient rules. It is text because torch.compile makes integers symbolic."""
        self.batching_rule: Callable[[Batched], Any] | None = None
        self.follows_layout = False
        """Whether it is as right and as fast in any memory order that a compiler may choose."""
        self.saves: frozenset[str] | None = None
        self.saved_outputs: tuple[int, ...] = ()
        self.no_gradient: tuple[int, ...] = ()
        self.zeros_for_unused = True
        self.calls, self.shortcuts = calls.CallCache(), calls.CallCache()
        """Prepared calls by their keys, and a front end's quicker ways to find them."""
        self.families, self.resizers = calls.CallCache(calls.PLANS), calls.CallCache(calls.PLANS)
        """The same for sizes that have seldom come, by the kinds in their keys."""
        self.stored_defaults: dict[str, Any] = {}
        """What a stored call that is older than an option meant by leaving it out."""
        self._declare = declare
        self._planners: list[_Registered] = []
        self._plans: tuple[Planner, ...] = ()
        self._has_planned = False
        self._signature = inspect.signature(declare)
        parameters = self._signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind.name.startswith("POSITIONAL")]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "argument")
        self._names = frozenset(self._positional)
        self.watcher: freshness.Watcher | None = None
        self.is_built_in = is_own_module(self.__module__)
        if not self.is_built_in:
            self.watcher = freshness.CodeWatcher()
        elif "activation" in self._signature.parameters:
            self.watcher = freshness.ActivationWatcher()
        if listed:
            REGISTRY[self.name] = self
        self.stored_name = self.name
        if self.__module__.startswith("polykern.ops.") and "<locals>" not in self.__qualname__:
            BUILT_IN[self.name] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if dynamo.is_reading():
            return dynamo.call_unread(self, "__call__", arguments, options)
        if not self._names.isdisjoint(options):
            arguments, options = self._by_position(arguments, options)
        front = frontend.BY_TYPE.get(type(arguments[0])) if arguments else None
        front = front or frontend.find(self.name, arguments)
        if self.watcher is not None:
            return self.watcher.call(front, self, arguments, options)
        return front.call(self, arguments, options)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "declare": self._declare,
            "options": {
                "name": self.name,
                "dtypes": [dtype.name for dtype in self.dtypes],
                "autocast": self.autocast,
                "listed": REGISTRY.get(self.name) is self,
            },
            "planners": [tuple(planner) for planner in self._planners],
            "gradient": (self.gradient_rule, self.saves, self.zeros_for_unused),
            "gradient_outputs": (self.saved_outputs, self.no_gradient),
            "batching": self.batching_rule,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Operator.__init__(self, state["declare"], **state["options"])
        self._planners = [_Registered(*planner) for planner in state["planners"]]
        self._plans = tuple(planner.plan for planner in self._planners)
        self.gradient_rule, self.saves, self.zeros_for_unused = state["gradient"]
        self.saved_outputs, self.no_gradient = state.get("gradient_outputs", ((), ()))
        self.batching_rule = state.get("batching")

    def __repr__(self) -> str:
        return f"<polykern operator {self.name}>"

    def planner(self, *kinds: str, general: bool = False) -> Callable[[_PlannerT], _PlannerT]:
        """Register `planner(call, target) -> Plan | Decline`.

        `kinds` are devices ("cpu", "cuda") or execution models ("simd", "simt"); none means all.
        Planners are asked in the order of registration, the general ones last.
        """
        if not all(isinstance(kind, str) for kind in kinds):
            raise TypeError(f'write @{self.name}.planner("cpu") or @{self.name}.planner()')
        if not all(kind in MODELS or backend.kind_named(kind) for kind in kinds):
            known = ", ".join([*backend.DEVICES, *MODELS, *backend.plugins()])
            raise ValueError(f"{self.name}: a planner is for {known}, got {kinds}")

        def register(plan: _PlannerT) -> _PlannerT:
            new = _Registered(plan, kinds, general or not kinds)
            planners = [new if new.redefines(old) else old for old in self._planners]
            self._planners = planners if new in planners else [*planners, new]
            self._planners.sort(key=lambda planner: planner.general)
            self._plans = tuple(planner.plan for planner in self._planners)
            if self.watcher is not None:
                self.watcher.forget()
            if self._has_planned:
                calls.forget_calls()
            return plan

        return register

    def gradient(
        self,
        saves: Sequence[str] | None = None,
        *,
        outputs: Sequence[int] = (),
        no_gradient: Sequence[int] = (),
        zeros_for_unused: bool = True,
    ) -> Callable[[_RuleT], _RuleT]:
        """Register `rule(backward, *output_gradients)`, giving a gradient for each argument.

        `saves` names the array arguments that the rule reads; by default all are kept. `outputs`
        has the positions of the forward outputs that it reads. The outputs at the positions in
        `no_gradient` are constants to differentiation, and the rule is given no gradient for them.
        The gradient of an output that went unused is zeros; without `zeros_for_unused`, None.
        """
        if callable(saves):
            raise TypeError(f"write @{self.name}.gradient(), with the brackets")
        unknown = [
            name for name in saves or () if name.partition("[")[0] not in self._signature.parameters
        ]
        if unknown:
            raise ValueError(f"{self.name}: saves must list names of its arguments, got {saves!r}")
        for name, positions in (("outputs", outputs), ("no_gradient", no_gradient)):
            is_list = isinstance(positions, tuple | list | range)
            if not is_list or not all(type(at) is int and at >= 0 for at in positions):
                raise ValueError(
                    f"{self.name}: {name} must list positions among its outputs, counted from 0, "
                    f"got {positions!r}"
                )

        def register(rule: _RuleT) -> _RuleT:
            self.revision = str(int(self.revision) + (rule is not self.gradient_rule))
            self.gradient_rule, self.zeros_for_unused = rule, zeros_for_unused
            self.saves = None if saves is None else frozenset(saves)
            self.saved_outputs, self.no_gradient = tuple(outputs), tuple(no_gradient)
            if isinstance(rule, OneCall):
                saved = tuple(self.saved_among(range(len(self._positional))))
                self.gradient_rule = replace(rule, arguments=saved, outputs=self.saved_outputs)
            if self._has_planned:
                calls.forget_calls()
            return rule

        return register

    def batching(self, rule: _RuleT) -> _RuleT:
        """Register `rule(batched)`, which serves all the examples of a vmap in one call.

        It returns what `batched.fold` does. Without a rule, or if it returns None, the operator
        is called once for each example.
        """
        self.batching_rule = rule
        return rule

    def saved_among(self, arrays: Iterable[int]) -> list[int]:
        """Of the arguments at these positions, those that the gradient rule reads."""
        return [at for at in arrays if self.saves is None or self.argument_name(at) in self.saves]

    def with_gradient(self, for_outputs: Iterable[Any]) -> tuple[Any, ...]:
        """Of one item for each output, those of the outputs that are not in `no_gradient`."""
        return tuple([item for at, item in enumerate(for_outputs) if at not in self.no_gradient])

    def spread_saved(self, call: Any, saved_outputs: Sequence[Any]) -> tuple[Any, ...]:
        """`Backward.outputs`, from an array or None for each of `saved_outputs`."""
        found = dict(zip(self.saved_outputs, saved_outputs, strict=True))
        return tuple(map(found.get, range(len(frontend.outputs_of(call)))))

    def check_gradient(self, position: int, shape: Sequence[int], wanted: Sequence[int]) -> None:
        """PyTorch would sum a gradient that is too large, which hides a mistake in the rule."""
        if tuple(shape) != tuple(wanted):
            raise ValueError(
                f"{self.name}: the gradient of {self.argument_name(position)} must have shape "
                f"{tuple(wanted)}, but the gradient rule gave {tuple(shape)}"
            )

    def gradients(self, backward: Backward, of_outputs: Sequence[Any]) -> list[Any]:
        """Run the gradient rule. Gives a gradient or None for each argument."""
        if self.gradient_rule is None:
            raise NotImplementedError(f"{self.name} has no gradient")
        results, needed = self.gradient_rule(backward, *of_outputs), backward.needed
        if not isinstance(results, tuple | list):
            results = (results,)
        # A rule may cover optional arguments that were left out, and omit trailing ones.
        if len(results) > len(needed) and len(results) > len(self._positional):
            raise ValueError(
                f"{self.name}: the gradient rule must return at most one gradient for each of the "
                f"{max(len(needed), len(self._positional))} arguments, got {len(results)}"
            )
        found = [result if need else None for result, need in zip(results, needed, strict=False)]
        return found + [None] * (len(needed) - len(found))

    def declare(self, *arguments: View | Scalar | None, **options: Any) -> Any:
        """Run the declaration."""
        if self.watcher is not None:
            self.watcher.has_run = True
        try:
            return self._declare(*arguments, **options)
        except AttributeError as error:  # it took a number for an array
            if not isinstance(error.obj, Scalar):
                raise
            raise TypeError(
                f"{self.name}: {error.obj.buffer} must be an array, got a number"
            ) from error

    def argument_name(self, position: int) -> str:
        extra = position - len(self._positional)
        return self._positional[position] if extra < 0 else f"{self._rest}[{extra}]"

    @property
    def devices(self) -> tuple[str, ...]:
        """The kinds of device that have a kernel, whether or not one is present."""
        return tuple(filter(self.serves, backend.kinds()))

    def serves(self, device: str) -> bool:
        kind = backend.kind_named(device)
        return kind is not None and bool(self._planners_for(device, kind.model))

    def no_kernel(self, device: str) -> NoKernelError:
        have = ", ".join(self.devices) or "no device"
        return NoKernelError(f"{self.name} has no kernel for {device}; it has kernels for {have}")

    def choose(self, call: Any, target: Target) -> Choice:
        """Ask the planners in turn for a plan that serves a declared call."""
        self._has_planned = True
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
                _check_launches(name, plan)
                plan = plan.unless_refused(target)
            if isinstance(plan, Plan):
                plan = autotune.fastest(plan)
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
        try:
            bound = self._signature.bind(*arguments, **options)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return bound.args, {name: options[name] for name in bound.kwargs if name in options}


def _check_launches(planner: str, plan: Plan) -> None:
    for launch in plan.launches:
        if not isinstance(launch.kernel, kernels.BoundKernel):
            raise TypeError(f"planner {planner}: write Launch(kernel(arguments), tasks)")
        if not all(hasattr(count, "__index__") for count in (launch.tasks, launch.threads)):
            raise TypeError(
                f"planner {planner}: tasks and threads must be integers, got {launch.tasks} and "
                f"{launch.threads}; write // for /"
            )


@overload
def operator(declare: Callable[..., Any], /) -> Operator: ...
@overload
def operator(
    *, name: str | None = None, dtypes: Sequence[Any] = FLOATS, autocast: str | None = None
) -> Callable[[Callable[..., Any]], Operator]: ...
def operator(
    declare: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    dtypes: Sequence[Any] = FLOATS,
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

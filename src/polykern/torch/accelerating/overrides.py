"""Taking over some methods of one module, while its class and everything else stay as they are.

An override is an attribute of the instance that shadows a method, and calls whatever the class has
under that name at the time. Such attributes have two known hazards. One that refers to its module
makes a cycle, which keeps a deleted model's memory, so ours refer to it weakly. One that is copied
to another module goes on using the first one's weights, so ours are left out of every copy of the
instance's dictionary, and a copy of the module gets its own.
"""

from __future__ import annotations

import collections
import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, SupportsIndex

import torch
from torch import nn
from torch.nn import functional

from polykern.frontends.torch.private import any_function_mode
from polykern.torch.accelerating import calls, watching
from polykern.torch.accelerating.layouts import Settings

PICKLE_FORMAT = 1

_TAKEOVER = "_polykern_takeover"
_CONV_FORWARD = "_conv_forward"

_is_compiling = torch.compiler.is_dynamo_compiling


class Takeover:
    """An accelerated module's state. Overrides are bound to it, in place of the module."""

    def __init__(self, module: nn.Module, reference: Callable[[], Any]) -> None:
        self.module = reference
        self.kind = type(module)
        self.methods: tuple[str, ...] = ()
        self.outcomes: calls.Outcomes = collections.defaultdict(int)

    def __reduce__(self) -> tuple[Any, ...]:
        """An override that the module keeps under another name is copied as a plain method is."""
        return operator.getitem, ([self.module()], 0)


class _Attributes(dict[str, Any]):
    """A module's dictionary. Looking a name up finds the overrides, but iterating does not."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def copy(self) -> dict[str, Any]:
        return {name: value for name, value in dict.items(self) if not _is_ours(name, value)}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def release(self) -> None:
        """Remove the overrides. One that is still held elsewhere becomes a plain bound method."""
        if (takeover := self.get(_TAKEOVER)) is None:
            return
        for name in [name for name, value in dict.items(self) if _is_ours(name, value)]:
            del self[name]
        if (module := takeover.module()) is not None:
            takeover.module = lambda: module
        else:  # as in `accelerate(Net()).forward(x)`, where the method outlives its module
            takeover.module = functools.partial(_module_around, takeover.kind, self)

    __del__ = release


def _is_ours(name: str, value: Any) -> bool:
    if type(value) is MethodType:
        return type(value.__self__) is Takeover and value.__name__ == name
    return name == _TAKEOVER


def _module_around(kind: type, attributes: dict[str, Any]) -> Any:
    module: Any = object.__new__(kind)
    object.__setattr__(module, "__dict__", attributes)
    return module


def _module_died(attributes: weakref.ref[_Attributes], _: Any) -> None:
    """Another object may have been given its dictionary."""
    if (found := attributes()) is not None:
        found.release()


def takeover_of(module: nn.Module) -> Takeover | None:
    return vars(module).get(_TAKEOVER)


def override(module: nn.Module, methods: Iterable[str]) -> None:
    """Take over these methods of a module that has no overrides."""
    # A pickle may name a method that its class has since lost.
    originals = {name: inspect.getattr_static(type(module), name, None) for name in sorted(methods)}
    chosen = {name: found for name, found in originals.items() if found is not None}
    if not chosen:
        return
    watching.register_kernels()
    attributes = _Attributes(vars(module))
    died = functools.partial(_module_died, weakref.ref(attributes))
    takeover = attributes[_TAKEOVER] = Takeover(module, weakref.ref(module, died))
    takeover.methods = tuple(chosen)
    functions = {name: _replacement(name, original) for name, original in chosen.items()}
    for name, function in (functions | _COPIERS).items():
        attributes.setdefault(name, MethodType(function, takeover))
    object.__setattr__(module, "__dict__", attributes)


def remove_overrides(module: nn.Module) -> None:
    if isinstance(attributes := vars(module), _Attributes):
        attributes.release()
        object.__setattr__(module, "__dict__", attributes.copy())


# Calling.


def _replacement(name: str, original: Any) -> Callable[..., Any]:
    # The replacement runs with the original's globals, so it can use only these local names.
    call, convolve = _call, _convolve

    def watched(self: Any, /, *arguments: Any, **named: Any) -> Any:
        return call(self, name, arguments, named)

    def conv_forward(self: Any, input: Any, weight: Any, bias: Any) -> Any:
        return convolve(self, input, weight, bias)

    chosen: Any = conv_forward if original in _STOCK_CONV_FORWARDS else watched
    if inspect.isfunction(original):
        # TorchScript compiles the original's source, but finds its names in these globals.
        chosen = FunctionType(chosen.__code__, original.__globals__, closure=chosen.__closure__)
        functools.update_wrapper(chosen, original)
    chosen.__name__ = name
    return chosen  # type: ignore[no-any-return]


def _call(owner: Any, name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """`owner` is the module itself if someone has copied the override, or bound it anew."""
    module = owner.module() if type(owner) is Takeover else owner
    method = getattr(type(module), name)
    if type(method) is FunctionType:
        arguments = module, *arguments
    else:
        method = _bound_to(module, name)
    takeover = getattr(module, _TAKEOVER, None)
    if takeover is None:
        return method(*arguments, **named)
    if _is_compiling():
        return watching.run_in_graph(method, arguments, named)
    return watching.run_watched(takeover.outcomes, method, arguments, named)


def _bound_to(module: nn.Module, name: str) -> Any:
    member = inspect.getattr_static(type(module), name)
    return member.__get__(module, type(module)) if hasattr(member, "__get__") else member


def _is_pytorch_s(method: Any) -> bool:
    """A patch may have been made before polykern was imported."""
    return getattr(method, "__globals__", None) is vars(nn.modules.conv)


_STOCK_CONV_FORWARDS = {
    method: (rank, f"conv{rank}d", function)
    for function, (rank, is_transposed) in calls.FORMS.items()
    if not is_transposed
    and _is_pytorch_s(method := getattr(getattr(nn, f"Conv{rank}d"), _CONV_FORWARD))
}


def _convolve(owner: Any, x: Any, weight: Any, bias: Any) -> Any:
    """What PyTorch's own `_conv_forward` does is known, so unless patched it needs no watching."""
    layer: Any = owner.module() if type(owner) is Takeover else owner
    method = type(layer)._conv_forward
    takeover = getattr(layer, _TAKEOVER, None)
    if takeover is not None and method in _STOCK_CONV_FORWARDS and layer.padding_mode == "zeros":
        rank, name, function = _STOCK_CONV_FORWARDS[method]
        settings = rank, layer.stride, layer.padding, layer.dilation, layer.groups
        if getattr(functional, name) is not function:
            pass
        elif _is_compiling():
            from polykern.torch.accelerating import graphs  # importing dynamo takes seconds

            if graphs.is_for_polykern():
                return method(layer, x, weight, bias)
            return calls.convolve_in_graph(x, weight, bias, Settings(*settings))
        elif not any_function_mode() and not watching.is_on():
            y = calls.convolve(takeover.outcomes, x, weight, bias, settings)
            return method(layer, x, weight, bias) if y is None else y
    return _call(layer, _CONV_FORWARD, (x, weight, bias), {})


# Copying.


def _reduce(takeover: Takeover, protocol: SupportsIndex) -> Any:
    module = takeover.module()
    kind: Any = type(module)
    recipe = kind.__reduce_ex__(module, protocol)
    if isinstance(recipe, str):
        return recipe
    return unpickle_module, (PICKLE_FORMAT, takeover.methods, *recipe[:2]), *recipe[2:]


def _deepcopy(takeover: Takeover, memo: dict[int, Any]) -> Any:
    module = takeover.module()
    if hasattr(type(module), "__deepcopy__"):  # as a parametrized module's class has
        return _accelerated(type(module).__deepcopy__(module, memo), takeover.methods)
    recipe = _reduce(takeover, 4)
    return module if isinstance(recipe, str) else copy._reconstruct(module, memo, *recipe)  # type: ignore[attr-defined]


def _replicate(takeover: Takeover) -> Any:
    module = takeover.module()
    return _accelerated(type(module)._replicate_for_data_parallel(module), takeover.methods)


_COPIERS: dict[str, Any] = {
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deepcopy,
    "_replicate_for_data_parallel": _replicate,
}
for _name, _copier in _COPIERS.items():
    _copier.__name__ = _name


def _accelerated(module: nn.Module, methods: Iterable[str]) -> nn.Module:
    if takeover_of(module) is None:
        override(module, methods)
    return module


def unpickle_module(version: int, /, *fields: Any) -> nn.Module:
    """What the pickle of an accelerated module calls. Every later release reads every format.

    Format 1 has three fields: the names of the methods that were taken over, and the callable
    and arguments with which pickle would have made the stock module.
    """
    if version != PICKLE_FORMAT:
        raise ValueError(
            f"this model was saved by a later polykern, in format {version!r}; "
            f"this release reads format {PICKLE_FORMAT}, so upgrade it"
        )
    methods, make, arguments = fields
    # Python looks `__call__` up on the class alone, and that goes on to `_call_impl`.
    methods = {"_call_impl" if name == "__call__" else name for name in methods}
    return _accelerated(make(*arguments), methods)

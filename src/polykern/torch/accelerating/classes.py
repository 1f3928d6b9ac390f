"""Taking over a module's methods by giving it a subclass of its own class.

Nothing is stored on the instance, so copies and replicas use their own weights, and no reference
cycle keeps a deleted model's memory.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

import torch
from torch import nn
from torch.nn.utils import parametrize

from polykern.torch.accelerating import calls

PICKLE_FORMAT = 1

# The method of each stock layer that calls the convolution.
_CONVOLVING: dict[Any, str] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), "_conv_forward"),
    **dict.fromkeys((nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), "forward"),
}
_DIRECT: dict[Any, int] = {
    nn.Conv1d._conv_forward: 1,
    nn.Conv2d._conv_forward: 2,
    nn.Conv3d._conv_forward: 3,
}


class Accelerated:
    """The first base of each class made here. The second is the module's own."""

    if TYPE_CHECKING:  # TorchScript would read these annotations in place of the module's
        _polykern_base: ClassVar[type]
        _polykern_methods: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, **options: Any) -> None:
        """Does not call the module's own, which may enter each subclass in a registry."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        recipe = super().__reduce_ex__(protocol)
        if isinstance(recipe, str):
            return recipe
        make, *arguments = (
            self._polykern_base if part is type(self) else part for part in (recipe[0], *recipe[1])
        )
        header = PICKLE_FORMAT, self._polykern_methods, make, tuple(arguments)
        return unpickle_module, header, *recipe[2:]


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
    module: nn.Module = make(*arguments)
    if not isinstance(module, Accelerated):
        own: type = type(module)
        module.__class__ = _subclass(own, tuple(methods))
    return module


def override(module: nn.Module, methods: Iterable[str]) -> None:
    if not (names := tuple(sorted(methods))):
        return
    own: type = type(module)
    if parametrize.is_parametrized(module):
        # Its class must stay outermost, to be removable, and is shared with its deep copies.
        module.__class__ = _with_bases(own, (_subclass(own.__bases__[0], names),))
    else:
        module.__class__ = _subclass(own, names)


def remove_overrides(module: nn.Module) -> None:
    if isinstance(module, Accelerated):
        module.__class__ = _stock(type(module))


def overridden(module: nn.Module) -> tuple[str, ...]:
    return module._polykern_methods if isinstance(module, Accelerated) else ()


def stock_convolving_method(cls: type) -> str | None:
    """The name of the method in which a layer convolves, if that is still PyTorch's own."""
    for layer, name in _CONVOLVING.items():
        if issubclass(cls, layer) and getattr(cls, name) is getattr(layer, name):
            return name
    return None


def _stock(cls: type) -> type:
    """`cls` without our class, which parametrization or sharding may have subclassed since."""
    if not issubclass(cls, Accelerated):
        return cls
    if "_polykern_base" in vars(cls):
        return cls._polykern_base
    return _with_bases(cls, tuple(map(_stock, cls.__bases__)))


def _with_bases(cls: type, bases: tuple[type, ...]) -> type:
    return type(cls)(cls.__name__, bases, dict(vars(cls)))


@functools.cache
def _subclass(base: type, methods: tuple[str, ...]) -> type:
    # Under the base's names it prints as before, and torch.fx keeps a Conv2d as one node.
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"_polykern_base": base, "_polykern_methods": methods}
    for name in methods:
        # A pickle may name a method that its class has since lost.
        if inspect.isfunction(original := inspect.getattr_static(base, name, None)):
            is_stock = name == stock_convolving_method(base)
            members[name] = _replacement(original, _DIRECT.get(original, 0) if is_stock else 0)
    if (initialised := getattr(base, "cls_to_become", None)) is not None:  # a lazy module
        members["cls_to_become"] = _subclass(initialised, methods)
    return type(base)(base.__name__, (Accelerated, base), members)


def _replacement(original: FunctionType, rank: int) -> FunctionType:
    """`rank` is the number of spatial axes of a stock `_conv_forward`, and otherwise 0."""
    # The replacement runs with the original's globals, so it can use only these local names.
    is_compiling, convolve_in_graph = torch.compiler.is_dynamo_compiling, calls.convolve_in_graph
    function_modes = torch._C._len_torch_function_stack
    convolve, run_watched, settings_of = calls.convolve, calls.run_watched, calls.Settings

    def watched(self: nn.Module, /, *arguments: Any, **options: Any) -> Any:
        return run_watched(self, original, arguments, options)

    def conv_forward(
        self: nn.Conv1d | nn.Conv2d | nn.Conv3d, input: Any, weight: Any, bias: Any
    ) -> Any:
        """What PyTorch's own does is known, so its usual case needs no watching."""
        compiling = is_compiling()
        if self.padding_mode != "zeros" or (not compiling and function_modes()):
            return run_watched(self, original, (input, weight, bias), {})
        settings = rank, self.stride, self.padding, self.dilation, self.groups
        if compiling:
            return convolve_in_graph(input, weight, bias, settings_of(*settings))
        y = convolve(self, input, weight, bias, settings)
        return original(self, input, weight, bias) if y is None else y

    # TorchScript compiles the original's source, but finds its names in the replacement's globals.
    chosen: Any = conv_forward if rank else watched
    method = FunctionType(chosen.__code__, original.__globals__, closure=chosen.__closure__)
    functools.update_wrapper(method, original)
    return method

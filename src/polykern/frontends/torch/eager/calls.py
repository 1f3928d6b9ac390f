"""Operators on PyTorch tensors: the eager call, with autograd and autocast.

A call that PyTorch traces or transforms goes to `transforms.call`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import increment_version

from polykern.frontends.torch import tracing
from polykern.frontends.torch.eager import shortcuts, writes
from polykern.frontends.torch.eager.gradients import record, record_first
from polykern.frontends.torch.eager.launches import launch
from polykern.frontends.torch.eager.resizers import resizer
from polykern.frontends.torch.eager.shortcuts import recall
from polykern.frontends.torch.eager.tensors import TensorFrontend
from polykern.frontends.torch.private import any_autocast, any_requires_grad
from polykern.runtime import dynamo, hooks
from polykern.runtime.calls import CallCache
from polykern.runtime.keys import split, split_options
from polykern.runtime.operators import Operator
from polykern.runtime.preparing import Prepared, overlap_test, with_originals

_Tensor = torch.Tensor
_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled


class TorchFrontend(TensorFrontend):
    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if _is_compiling():  # dynamo gave up on the caller, and is now trying what that calls
            return dynamo.call_unread(op, "__call__", arguments, options)
        if op.autocast is not None and any_autocast():
            options = self.with_autocast(op, arguments, options)
        kinds: list[Any] = []
        sizes: list[Any] = []
        try:
            key: Any = len(arguments), arguments[0].shape
        except (AttributeError, RuntimeError):  # a number, or a nested tensor
            key = None
        if options:
            kinds += options
            split(options.values(), kinds, sizes)
            key = key and (*key, *kinds, *sizes)
        results = recall(op.shortcuts, key, arguments)
        if results is not None:
            return results
        kind = len(arguments), *kinds
        results = recall(op.resizers, kind, (arguments, options, sizes))
        if results is not None:
            return results
        if tracing.is_traced(*arguments):
            return self.call_abstract(op, arguments, options)
        prepared, values, launched = self.look_up(op, arguments, options, kinds, sizes)
        call = op, options, prepared
        is_recorded = _is_grad_enabled() and any_requires_grad(*arguments)
        if prepared.written:
            writes.check(op, prepared, arguments, launched)
            clashes = prepared.clashes is not None and prepared.clashes(values)
            if clashes or writes.must_be_seen(prepared, arguments, is_recorded=is_recorded):
                return self._call_on_copies(call, arguments, is_recorded=is_recorded)
            increment_version([arguments[position] for position in prepared.written])
        op.is_new_size = prepared.launch is None
        may_repeat = not (is_recorded and prepared.dirty)
        if may_repeat and not op.is_new_size:
            repeat = functools.partial(shortcuts.shortcut, arguments, call, record)
            shortcuts.add(op.shortcuts, key, arguments, options, repeat)
        elif may_repeat and _was_replayed(prepared):
            resize = functools.partial(resizer, arguments, op, kinds)
            shortcuts.add(op.resizers, kind, arguments, options, resize)
        if hooks.active:
            hooks.announce_call(prepared.choice)
        results = launch(prepared, launched, values)
        return record_first(call, results, arguments) if is_recorded else results

    def _call_on_copies(
        self, call: shortcuts.Call, arguments: tuple[Any, ...], *, is_recorded: bool
    ) -> Any:
        op, options, prepared = call
        written = prepared.written
        copies = tuple([a.clone() if at in written else a for at, a in enumerate(arguments)])
        prepared, values, launched = self.look_up(op, copies, options, *split_options(options))
        hooks.announce_call(prepared.choice)
        results = launch(prepared, launched, values)
        if is_recorded:
            record((op, options, prepared), results, copies)
        originals = {id(copies[at]): arguments[at].copy_(copies[at]) for at in written}
        return with_originals(results, originals)

    def remember(
        self,
        cache: CallCache,
        key: Hashable,
        op: Operator,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        *,
        apart: bool = False,
    ) -> None:
        """Let `recall` repeat a call that was just made. `key` must tell the autocast dtype.

        With `apart`, it does so only while nothing lies in the span of a written argument.
        """
        if op.is_new_size or hooks.active or tracing.is_traced(*arguments):
            return
        options = self.with_autocast(op, arguments, options)
        prepared = self.look_up(op, arguments, options, *split_options(options))[0]
        if apart:
            clashes = overlap_test(prepared.declared.arguments, prepared.written)
            prepared = replace(prepared, clashes=clashes)
        if prepared.launch is not None:
            repeat = functools.partial(
                shortcuts.shortcut, arguments, (op, options, prepared), record
            )
            shortcuts.add(cache, key, arguments, options, repeat)

    def remember_for_any_size(
        self,
        cache: CallCache,
        key: Hashable,
        op: Operator,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        """`remember`, for those sizes of the arguments that have seldom come."""
        if not op.is_new_size or tracing.is_traced(*arguments):
            return
        options = self.with_autocast(op, arguments, options)

        def make() -> Callable[[Any], Any] | None:
            kinds, sizes = split_options(options)
            self.read(op, arguments, kinds, [])
            resize = resizer(arguments, op, kinds)
            return resize and (lambda arguments: resize((arguments, options, sizes)))

        shortcuts.add(cache, key, arguments, options, make)

    def with_autocast(
        self, op: Operator, arguments: Any, options: dict[str, Any]
    ) -> dict[str, Any]:
        """The options with the dtype of the enclosing region, or else the very same options."""
        if op.autocast is not None and op.autocast not in options:
            for argument in arguments:
                if isinstance(argument, _Tensor):
                    kind = "cuda" if argument.is_cuda else "cpu" if argument.is_cpu else None
                    if kind and torch.is_autocast_enabled(kind):
                        return {op.autocast: torch.get_autocast_dtype(kind), **options}
                    break
        return options

    recall = staticmethod(recall)
    is_abstract = staticmethod(tracing.is_traced)

    def has_tangent(self, array: Any) -> bool:
        return tracing.has_tangent(array)

    def call_abstract(
        self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        from polykern.frontends.torch.graphs import (
            library,  # noqa: F401 - both need FRONTEND
            transforms,
        )

        return transforms.call(op, arguments, options)


def _was_replayed(prepared: Prepared) -> bool:
    """Never for a user's operator that writes, which is declared to test for overlaps."""
    return prepared.launch is None and callable(prepared.declaration)


FRONTEND = TorchFrontend()

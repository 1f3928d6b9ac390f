"""Finding the operator calls of a frozen or a compiled model, by running it here on zeros."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from polykern.bench.models.networks import float_tensors
from polykern.cli import dry_runs, output
from polykern.cli.dry_runs import Settings, Shape
from polykern.core.targets import Target
from polykern.runtime import backend, frontend, hooks
from polykern.runtime.operators import Operator
from polykern.torch import compiling, freeze

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Subject:
    def __init__(
        self, name: str, shapes: Sequence[Shape], settings: Settings, *, frozen: bool
    ) -> None:
        self._name, self._settings, self._frozen = name, settings, frozen
        self.notes: dict[str, str] = {}
        self._model, self._shapes = dry_runs.build(name, shapes)
        self._calls: dict[str, list[tuple[Operator, Any]]] = {}

    def calls(self, target: Target) -> list[tuple[Operator, Any]]:
        """Each call of an operator, as declared. Training includes evaluation."""
        device = target.device
        if not backend.device_count(device):
            output.fail(f"--freeze and --backend run the model, so {target.name} needs a GPU here")
        if device not in self._calls:
            found = self._calls[device] = []
            frontend.forget_calls()
            with hooks.observe_planning(lambda op, call: found.append((op, call))):
                for shape in self._shapes:
                    for training in {False, self._settings.training}:
                        self._try(shape, device, training)
        return self._calls[device]

    def _try(self, shape: Shape, device: str, training: bool) -> None:
        try:
            self._run(shape, device, training)
        except Exception as error:  # the model's own code may raise anything
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            output.fail(f"{self._name} fails on an input of shape {shape}: {cause}")
        finally:
            torch.compiler.reset()

    def _run(self, shape: Shape, device: str, training: bool) -> None:
        settings, dtype = self._settings, getattr(torch, self._settings.dtype)
        autocast = settings.autocast and dtype.itemsize == 2
        stored = torch.float32 if autocast else dtype
        model = copy.deepcopy(self._model).to(device, stored).train(training)
        given = getattr(torch, settings.input_dtype) if settings.input_dtype else stored
        x = torch.zeros(shape, dtype=given, device=device)
        if settings.layout == "NHWC" and (order := _CHANNELS_LAST.get(len(shape))):
            model, x = model.to(memory_format=order), x.contiguous(memory_format=order)
        with (
            torch.set_grad_enabled(training),
            torch.autocast(device, dtype if autocast else None, enabled=autocast),
        ):
            if self._frozen:
                freeze(model, x)
                return
            outputs = float_tensors(torch.compile(model, backend=compiling.backend)(x))
        if learning := [it for it in outputs if it.requires_grad]:
            torch.autograd.backward(learning, [torch.zeros_like(it) for it in learning])

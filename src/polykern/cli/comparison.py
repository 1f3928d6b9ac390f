"""The measurements of `polykern compare`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from polykern.bench import layers
from polykern.bench.networks import Network, model_times, side_by_side
from polykern.cli import output, preprocessing
from polykern.cli.environment import Contention
from polykern.cli.preprocessing import Outcome
from polykern.cli.subjects import Subject
from polykern.runtime import hooks
from polykern.runtime.plans import Choice
from polykern.torch import report

Times = dict[str, float]
"""Milliseconds for "PyTorch" and for "polykern"."""

# What each side may spend on a CPU, over all layers and on one whole job.
_LAYER_SECONDS, _MODEL_SECONDS = 1.0, 1.0


@dataclass(frozen=True)
class Layer:
    name: str
    description: str
    agreement: layers.Agreement
    times: dict[str, Times]
    """For "forward" and for "forward and backward"."""


@dataclass
class Findings:
    subject: Subject
    preprocessing: Outcome
    layers: list[Layer] = field(default_factory=list)
    overall: dict[str, Times] = field(default_factory=dict)
    logits: dict[str, torch.Tensor] = field(default_factory=dict)
    """From inference on each side, a row for each photo."""
    caveats: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def run(subject: Subject, step: Callable[[str], None]) -> Findings:
    try:
        return _run(subject, step)
    except (torch.OutOfMemoryError, MemoryError):
        output.fail(f"a batch of {subject.batch_size} does not fit in memory; lower --batch-size")


def _run(subject: Subject, step: Callable[[str], None]) -> Findings:
    device = subject.request.device
    step("preprocessing the photos")
    outcome, batches = preprocessing.run(subject)
    found = Findings(subject, outcome)
    if outcome.error > preprocessing.TOLERANCE:
        found.faults.append(f"preprocess is {outcome.error:.1e} from timm's transform")
    stock, accelerated = side_by_side(subject.model, batches, subject.dtype, subject.request.layout)

    step("running the stock model")
    calls = _run_stock(stock, found)
    step("running the accelerated model")
    _run_accelerated(accelerated, len(calls), found)

    step("checking each layer against float64")
    agreements = [layers.check(call) for call in calls]
    wrong = [call.name for call, a in zip(calls, agreements, strict=True) if not a.holds]
    if wrong:
        found.faults.append(
            f"{len(wrong)} of {len(calls)} depthwise layers are wrong, first {wrong[0]}"
        )

    step("timing each layer")
    contention = Contention()
    distinct = {call.signature: call for call in calls}
    seconds = _LAYER_SECONDS / max(len(distinct), 1)
    times: dict[Hashable, dict[str, Times]] = {
        signature: {
            "forward": layers.layer_times(call.forward, device, seconds / 2),
            "forward and backward": layers.layer_times(call.forward_and_backward, device, seconds),
        }
        for signature, call in distinct.items()
    }
    for call, agreement in zip(calls, agreements, strict=True):
        found.layers.append(Layer(call.name, call.description, agreement, times[call.signature]))
    del calls, distinct  # they hold every layer's activations

    step("timing the whole model")
    found.overall = model_times(stock, accelerated, _MODEL_SECONDS)
    if contention.was_serious():
        found.caveats.append(contention.NOTE)
    return found


def _run_stock(stock: Network, found: Findings) -> list[layers.LayerCall]:
    """The calls are those of a training step, where batch norm keeps untrained values in range."""
    subject = found.subject
    try:
        found.logits["PyTorch"] = stock.infer()[: len(subject.photos)].float().cpu()
        with layers.recording(stock.model) as calls:
            stock.train()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        shape = "x".join(map(str, stock.batch.shape))
        output.fail(f"stock {subject.request.model} fails on a batch of {shape}: {error}")
    for call in calls:
        if not call.tensors[0].isfinite().all():
            output.fail(f"stock {subject.request.model} overflows before {call.name} in this dtype")
    return calls


def _run_accelerated(accelerated: Network, expected: int, found: Findings) -> None:
    logits = found.logits["polykern"] = (
        accelerated.infer()[: len(found.subject.photos)].float().cpu()
    )
    if found.logits["PyTorch"].isfinite().all() and not logits.isfinite().all():
        found.faults.append("the accelerated model's logits are not finite")
    choices: list[Choice] = []
    with hooks.observe_calls(choices.append):
        accelerated.train()
    taken = Counter(choice.operator for choice in choices)["depthwise_conv"]
    if taken < expected:
        reasons = {entry.reason or "" for entry in report(accelerated.model).left if entry.calls}
        why = "; ".join(sorted(r for r in reasons if not r.startswith("not depthwise")))
        found.caveats.append(
            f"{expected - taken} of {expected} depthwise calls stayed with PyTorch: "
            f"{why or 'accelerate did not find them'}."
        )

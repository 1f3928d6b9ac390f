"""What `polykern compare` prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

from polykern.bench.layers import RESULTS, TOLERANCES, relative_error
from polykern.bench.tables import Table
from polykern.cli import environment, output
from polykern.cli.comparison import Findings, Layer, Times

_PASSES = {"depthwise_conv": "y", "depthwise_conv_grad_input": "dx"}


def _dtype(found: Findings) -> str:
    return str(found.subject.dtype).removeprefix("torch.")


def _introduction(found: Findings) -> Iterator[str]:
    subject, request = found.subject, found.subject.request
    seeded = "seeded random weights (untrained; --pretrained loads real ones)"
    _, height, width = subject.data_config["input_size"]
    precision = _dtype(found) + (" autocast" if subject.dtype.itemsize == 2 else "")
    weights = "pretrained weights" if request.pretrained else seeded
    yield f"Model     {request.model}, with {weights}"
    yield f"Photos    {', '.join(f'{photo.name} ({photo.stored_as})' for photo in subject.photos)}"
    yield f"Batch     {subject.batch_size} of {height}x{width}, {precision}, {request.layout}"
    hardware = environment.hardware(request.device)
    yield f"Hardware  {environment.hardware_line(hardware, environment.versions())}"
    yield from subject.notes


def _kernels(layer: Layer) -> str:
    general = [_PASSES.get(c.operator, "dw") for c in layer.agreement.choices if c.general]
    if not layer.agreement.choices:
        return "none"
    if len(general) == len(layer.agreement.choices):
        return "general"
    return f"general {'+'.join(general)}" if general else "tuned"


def _agreement(found: Findings) -> Table:
    table = Table("Agreement of each depthwise layer: relative error against float64")
    present = [r for r in RESULTS if any(r in layer.agreement.errors for layer in found.layers)]
    planners: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for layer in found.layers:
        errors = {f"{result} error": layer.agreement.errors.get(result) for result in present}
        verdict = "yes" if layer.agreement.holds else "NO"
        table.rows.append(
            {"layer": layer.name, "kernels": _kernels(layer), **errors, "agrees": verdict}
        )
        for choice in layer.agreement.choices:
            planners["general" if choice.general else "tuned"][choice.planner] = None
    table.notes = [
        "An error is the largest difference over the largest value; "
        f"{_dtype(found)} is allowed {TOLERANCES[found.subject.dtype]:.1e}.",
        "Inputs are the photos' real activations; the incoming gradients are seeded noise.",
        *(f"Planners, {kind}: {', '.join(names)}." for kind, names in planners.items()),
    ]
    return table


def _versus(times: Times, prefix: str = "") -> dict[str, float]:
    cells = {f"{prefix}{side} ms": time for side, time in times.items()}
    return {**cells, f"{prefix}speed-up": times["PyTorch"] / times["polykern"]}


def _total(found: Findings, work: str) -> Times:
    sides = found.layers[0].times[work]
    return {side: sum(layer.times[work][side] for layer in found.layers) for side in sides}


def _layer_times(found: Findings) -> Table:
    table = Table("Time of each depthwise layer")
    for layer in found.layers:
        forward = _versus(layer.times["forward"], "forward ")
        both = _versus(layer.times["forward and backward"], "+backward ")
        table.rows.append({"layer": layer.name, "input": layer.description, **forward, **both})
    table.notes.append(
        "Input: channels x height x width, k filter, s stride, d dilation, m multiplier."
    )
    if found.subject.request.device == "cuda":
        table.notes.append("These are the GPU's times, replayed from a CUDA graph.")
    return table


def _overall(found: Findings) -> Table:
    rows = {"preprocessing": found.preprocessing.times}
    if found.layers:
        for work in found.layers[0].times:
            rows[f"depthwise layers, {work}"] = _total(found, work)
    rows |= {f"whole model, {work}": times for work, times in found.overall.items()}
    table = Table("Time overall, for one batch")
    table.rows = [{"work": work, **_versus(times)} for work, times in rows.items()]
    error = found.preprocessing.error
    table.notes.append(
        "Preprocessing is timm's transform beside polykern's preprocess, from decoded photos. "
        + (f"They differ by {error:.1e}." if error else "They give the same bits.")
    )
    return table


def _labels(found: Findings) -> Table:
    subset = infer_imagenet_subset(found.subject.model)
    describe = ImageNetInfo(subset).index_to_description if subset else lambda _: ""
    table = Table("Top class of each photo")
    for row, photo in enumerate(found.subject.photos):
        best = {side: int(logits[row].argmax()) for side, logits in found.logits.items()}
        named = {side: f"{n} {describe(n).partition(',')[0]}".strip() for side, n in best.items()}
        table.rows.append({"photo": photo.name, **named})
    error = _logit_error(found)
    table.notes.append(
        f"The logits differ by {error:.1e} of the largest." if error else "The logits are the same."
    )
    return table


def _logit_error(found: Findings) -> float:
    return relative_error(found.logits["polykern"], found.logits["PyTorch"].double())


def _conclusion(found: Findings) -> str:
    count = len(found.layers)
    if found.faults:
        return "polykern DISAGREES with the reference, so its times mean nothing."
    if not count:
        return (
            f"{found.subject.request.model} has no 2-D depthwise layer, so both sides ran the same "
            "model. Try mobilenetv2_100 or convnext_tiny."
        )
    tuned = sum(_kernels(layer) == "tuned" for layer in found.layers)
    alone, step = (
        output.figure("speed-up", _versus(times)["speed-up"])
        for times in (_total(found, "forward and backward"), found.overall["training step"])
    )
    return (
        f"All {count} depthwise layers agree, {tuned} of them on tuned kernels. "
        f"They train at {alone} PyTorch's speed, and the whole model at {step}."
    )


def show(found: Findings) -> None:
    for line in _introduction(found):
        output.say(line)
    output.say()
    tables = [_agreement(found), _layer_times(found)] if found.layers else []
    if found.subject.request.pretrained:
        tables.append(_labels(found))
    for table in (*tables, _overall(found)):
        output.show_table(table)
    for caveat in found.caveats:
        output.say(caveat)
    output.say(_conclusion(found), style="bold")


def as_document(found: Findings) -> dict[str, Any]:
    subject, request = found.subject, found.subject.request
    return {
        "hardware": environment.hardware(request.device),
        "versions": environment.versions(),
        "model": request.model,
        "weights": "pretrained" if request.pretrained else "seeded",
        "device": request.device,
        "dtype": _dtype(found),
        "layout": request.layout,
        "batch": [subject.batch_size, *subject.data_config["input_size"]],
        "photos": [
            {
                "name": photo.name,
                "stored as": photo.stored_as,
                "top class": {side: logits[row].argmax() for side, logits in found.logits.items()},
            }
            for row, photo in enumerate(subject.photos)
        ],
        "notes": [*subject.notes, *found.caveats],
        "agrees": not found.faults,
        "faults": found.faults,
        "tolerance": TOLERANCES[subject.dtype],
        "preprocessing error": found.preprocessing.error,
        "logit error": _logit_error(found),
        "layers": [
            {
                "name": layer.name,
                "input": layer.description,
                "agrees": layer.agreement.holds,
                "errors": layer.agreement.errors,
                "kernels": [
                    {"operator": c.operator, "planner": c.planner, "tuned": not c.general}
                    for c in layer.agreement.choices
                ],
                "times": {work: _versus(times) for work, times in layer.times.items()},
            }
            for layer in found.layers
        ],
        "overall": _overall(found).rows,
    }

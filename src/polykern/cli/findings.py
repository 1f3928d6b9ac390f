"""What `polykern compare` prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset

from polykern.bench.models import agreement
from polykern.bench.tables import Table
from polykern.cli import environment, output
from polykern.cli.comparison import FROZEN, INFERENCE, SERVING, TRAINING, Findings

_MOST_NAMED = 6


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _introduction(found: Findings) -> Iterator[str]:
    subject, request = found.subject, found.subject.request
    weights = {
        "seeded": "seeded random weights (untrained; --pretrained loads real ones)",
        "own": "the weights that it came with",
        "pretrained": "pretrained weights",
        "checkpoint": f"the weights of {request.checkpoint}",
    }
    yield f"Model     {request.model}, with {weights[subject.weights]}"
    precision = _name(subject.dtype) + (" autocast" if subject.dtype.itemsize == 2 else "")
    if request.input_shape:
        yield f"Batch     {'x'.join(map(str, request.input_shape))} of noise, {precision}"
    else:
        _, height, width = subject.data_config["input_size"]
        named = (f"{photo.name} ({photo.stored_as})" for photo in subject.photos)
        yield f"Photos    {', '.join(named)}"
        yield f"Batch     {subject.batch_size} of {height}x{width}, {precision}"
    hardware = environment.hardware(request.device)
    yield f"Hardware  {environment.hardware_line(hardware, environment.versions())}"
    yield from subject.notes


def _agreement(found: Findings) -> Table:
    table = Table("Agreement: relative error against stock PyTorch in a more precise dtype")
    for work, sides in found.works.items():
        for engine, side in sides.items():
            errors = {f"{kind} error": error for kind, error in side.verdict.errors.items()}
            verdict = "NO" if side.verdict.fault else "yes"
            table.rows.append({"work": work, "contender": engine, "agrees": verdict, **errors})
    table.notes.append(
        "An error is the norm of the differences over that of the reference. Each tensor is judged "
        f"alone, and may have {agreement.ERROR_OVER_STOCK} times stock's error and a little more."
    )
    return table


def _times(found: Findings) -> Table:
    table = Table("Time and memory")
    for work, sides in found.works.items():
        for engine, side in sides.items():
            row = {"work": work, "contender": engine, "layout": side.layout, "ms": side.ms}
            row |= {
                "speed-up": sides["PyTorch"].ms / side.ms,
                "peak MB": side.peak_bytes and side.peak_bytes / 1e6,
            }
            table.rows.append({**row, "first call s": side.first_seconds})  # type: ignore[dict-item]
    table.notes.append(
        "A training step is the forward pass, the loss and the backward pass. Serving is one "
        "input, with no autocast, and on a CPU in float32 unless --dtype is given."
        + " The layout is the one that stock PyTorch is faster in."
        * (found.subject.request.layout is None)
        + " Replay is mode='reduce-overhead'." * (found.subject.request.device == "cuda")
    )
    if (outcome := found.preprocessing) is not None:
        stock, ours = (output.figure("ms", time) for time in outcome.times.values())
        table.notes.append(
            f"Preprocessing takes {stock} ms with timm's transform and {ours} ms with polykern's. "
            + (f"They differ by {outcome.error:.1e}." if outcome.error else "")
            + "They give the same bits." * (not outcome.error)
        )
    return table


def _top_classes(found: Findings) -> list[dict[str, int]]:
    sides = found.works[INFERENCE]
    return [
        {engine: int(side.outputs[row].argmax()) for engine, side in sides.items()}
        if sides["PyTorch"].outputs.shape[:-1] == (found.subject.batch_size,)
        else {}
        for row in range(len(found.subject.photos))
    ]


def _labels(found: Findings) -> Table:
    subset = infer_imagenet_subset(found.subject.model)
    describe = ImageNetInfo(subset).index_to_description if subset else lambda _: ""
    table = Table("Top class of each photo")
    for photo, best in zip(found.subject.photos, _top_classes(found), strict=True):
        named = {side: f"{n} {describe(n).partition(',')[0]}".strip() for side, n in best.items()}
        table.rows.append({"photo": photo.name, **named})
    return table


def _left(found: Findings) -> dict[str, int]:
    return dict(Counter(each.operation for each in found.explanation.left).most_common())


def _conclusion(found: Findings) -> Iterator[str]:
    left = [f"{count} {operation}" for operation, count in _left(found).items()]
    rest = f" PyTorch runs {', '.join(left[:_MOST_NAMED])}" * bool(left)
    rest += " and others; pk.explain lists them." if left[_MOST_NAMED:] else "." * bool(left)
    calls = output.counted(len(found.explanation.fused), "call")
    yield f"The forward pass makes {calls} of polykern.{rest}"
    yield from found.caveats
    if found.faults:
        yield "polykern DISAGREES with the reference, so its times mean nothing."
        return
    ratios = {
        work: output.figure("speed-up", sides["PyTorch"].ms / list(sides.values())[-1].ms)
        for work, sides in found.works.items()
    }
    serves = f" Frozen, it serves at {ratios[SERVING]}." * (FROZEN in found.works[SERVING])
    yield (
        f"polykern agrees. It trains at {ratios[TRAINING]} PyTorch's speed, and infers at "
        f"{ratios[INFERENCE]}.{serves}"
    )


def show(found: Findings) -> None:
    for line in _introduction(found):
        output.say(line)
    output.say()
    output.show_table(_agreement(found))
    if found.subject.is_trained and any(_top_classes(found)):
        output.show_table(_labels(found))
    output.show_table(_times(found))
    *remarks, last = _conclusion(found)
    for remark in remarks:
        output.say(remark)
    output.say(last, style="bold")


def as_document(found: Findings) -> dict[str, Any]:
    subject, request = found.subject, found.subject.request
    return {
        "hardware": environment.hardware(request.device),
        "versions": environment.versions(),
        "model": request.model,
        "weights": subject.weights,
        "device": request.device,
        "dtype": _name(subject.dtype),
        "layout": found.works[TRAINING]["PyTorch"].layout,
        "batch": request.input_shape or [subject.batch_size, *subject.data_config["input_size"]],
        "photos": [
            {"name": photo.name, "stored as": photo.stored_as, "top class": best}
            for photo, best in zip(subject.photos, _top_classes(found), strict=True)
        ],
        "notes": [*subject.notes, *found.caveats],
        "agrees": not found.faults,
        "faults": found.faults,
        "preprocessing error": found.preprocessing and found.preprocessing.error,
        "preprocessing ms": found.preprocessing and found.preprocessing.times,
        "fused calls": len(found.explanation.fused),
        "left to PyTorch": _left(found),
        "agreement": _agreement(found).rows,
        "times": _times(found).rows,
    }

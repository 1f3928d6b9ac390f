"""The measurements of `polykern compare`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from polykern.bench.models import agreement, weights
from polykern.bench.models.networks import Contender, Network, Results, Task, float_tensors
from polykern.bench.tables import LAYOUT_NAMES
from polykern.bench.timing import wall_times
from polykern.cli import output, preprocessing
from polykern.cli.environment import Contention
from polykern.cli.subjects import Subject
from polykern.runtime.explanation import Explanation, explain

TRAINING, INFERENCE = "training step", "inference"

_SECONDS = 1.5
_FEW_IMAGES = 4

Step = Callable[[str], None]


@dataclass
class Side:
    """One contender at one kind of work."""

    layout: str
    first_seconds: float
    peak_bytes: int
    verdict: agreement.Verdict
    outputs: torch.Tensor
    ms: float = 0.0


@dataclass
class Findings:
    subject: Subject
    preprocessing: preprocessing.Outcome | None = None
    works: dict[str, dict[str, Side]] = field(default_factory=dict)
    """By the kind of work, and then by the contender."""
    explanation: Explanation = field(default_factory=lambda: Explanation(()))
    caveats: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def run(subject: Subject, step: Step) -> Findings:
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return _run(subject, step)
    except (torch.OutOfMemoryError, MemoryError):
        output.fail(f"a batch of {subject.batch_size} does not fit in memory; lower --batch-size")
    finally:
        torch.compiler.reset()


def _run(subject: Subject, step: Step) -> Findings:
    found, request = Findings(subject), subject.request
    if request.input_shape:
        batch = torch.randn(request.input_shape, generator=torch.Generator().manual_seed(0))
    else:
        step("preprocessing the photos")
        found.preprocessing, batches = preprocessing.run(subject)
        batch = batches[-1].cpu()
        if (error := found.preprocessing.error) > preprocessing.TOLERANCE:
            found.faults.append(f"preprocess is {error:.1e} from timm's transform")
    for work in TRAINING, INFERENCE:
        step(f"{work}: computing the reference")
        task, exact = _task(found, batch, training=work == TRAINING)
        found.works[work] = _contest(found, work, task, exact, step)
    return found


def _task(found: Findings, batch: torch.Tensor, *, training: bool) -> tuple[Task, Results]:
    subject, request = found.subject, found.subject.request
    model = copy.deepcopy(subject.model).to("cpu", torch.float32)
    task = Task(model, batch, subject.dtype, request.device, training)
    try:
        if not subject.is_trained:
            weights.perturb(model)
            if not training:
                weights.calibrate(model, batch[:_FEW_IMAGES])
        if weights.switch_off_randomness(model.train(training), batch[:_FEW_IMAGES]) and training:
            found.caveats.append("Dropout and the like are off, so that results can be compared.")
        with torch.no_grad():
            if not float_tensors(copy.deepcopy(model).eval()(batch[:1])):
                raise ValueError("it returns no floating-point tensor")
        return task, agreement.reference(task)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the model's own code may raise anything
        shape = "x".join(map(str, batch.shape))
        output.fail(f"stock {request.model} fails on a batch of {shape}: {error}")


def _contest(found: Findings, work: str, task: Task, exact: Results, step: Step) -> dict[str, Side]:
    request = found.subject.request
    step(f"{work}: running stock PyTorch")
    layout = request.layout or _faster_layout(task)
    engines = ["PyTorch", *["torch.compile"] * request.torch_compile, "polykern"]
    engines += ["polykern replay"] * (task.device == "cuda")
    networks, sides, stock = {}, {}, None
    for engine in engines:
        if engine != "PyTorch":
            step(f"{work}: compiling for {engine}")
        network = networks[engine] = Network(task, Contender(engine, layout))
        first, peak, results = network.warm_up(), network.peak_bytes(), network.results()
        stock = stock or results
        if not agreement.is_finite(stock):
            output.fail(f"stock {request.model} overflows in this dtype; choose another --dtype")
        verdict = agreement.judge(results, stock, exact, task.dtype)
        if verdict.fault and engine.startswith("polykern"):
            found.faults.append(f"in {work}, {engine} {verdict.fault}")
        outputs = torch.from_numpy(results["outputs"]["output 0"])
        sides[engine] = Side(layout, first, peak, verdict, outputs)
    if task.training:
        found.explanation = explain(networks["polykern"].step)

    step(f"{work}: timing")
    contention = Contention()
    jobs = {engine: network.step for engine, network in networks.items()}
    for engine, ms in wall_times(jobs, task.device, _SECONDS).items():
        sides[engine].ms = ms
    if contention.was_serious() and contention.NOTE not in found.caveats:
        found.caveats.append(contention.NOTE)
    return sides


def _faster_layout(task: Task) -> str:
    jobs = {}
    for layout in LAYOUT_NAMES if task.batch.ndim in (4, 5) else LAYOUT_NAMES[:1]:
        step = Network(task, Contender("PyTorch", layout)).step
        try:
            step()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # a model that calls `view` may work in only one layout
            continue
        jobs[layout] = step
    if len(jobs) < 2:
        return next(iter(jobs), LAYOUT_NAMES[0])
    times = wall_times(jobs, task.device, _SECONDS / 3)
    return min(times, key=times.__getitem__)

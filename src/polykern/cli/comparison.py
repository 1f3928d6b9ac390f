"""The measurements of `polykern compare`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from polykern.bench.models import agreement, runtimes, weights
from polykern.bench.models.networks import Contender, Network, Results, Task, float_tensors
from polykern.bench.tables import LAYOUT_NAMES
from polykern.bench.timing import synchronised_time, wall_times
from polykern.cli import output, preprocessing
from polykern.cli.environment import Contention
from polykern.cli.subjects import Subject
from polykern.runtime.explanation import Explanation, explain

TRAINING, INFERENCE, SERVING = "training step", "inference", "serving"

FROZEN = "polykern freeze"

_SECONDS = 1.5
_FEW_IMAGES, _SERVED_CALLS = 4, 30

Step = Callable[[str], None]


@dataclass
class Side:
    """One contender at one kind of work."""

    layout: str
    first_seconds: float
    peak_bytes: int | None
    """None in serving, where the contenders keep their memory from call to call."""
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
        engines = ["PyTorch", *["torch.compile"] * request.torch_compile, "polykern"]
        engines += ["polykern replay"] * (task.device == "cuda")
        found.works[work] = _contest(found, work, task, exact, engines, step)

    # ONNX Runtime has no 16-bit kernels for a CPU.
    dtype = torch.float32 if task.device == "cpu" and request.dtype is None else task.dtype
    task = task._replace(batch=batch[:1], dtype=dtype, autocast=False)
    engines = ["PyTorch", *["torch.compile"] * request.torch_compile]
    if (task.device, dtype) == ("cpu", torch.float32) and "ONNX Runtime" in runtimes.installed():
        engines.append("ONNX Runtime")
    exact = agreement.reference(task)
    found.works[SERVING] = _contest(found, SERVING, task, exact, [*engines, FROZEN], step)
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


def _contest(
    found: Findings, work: str, task: Task, exact: Results, engines: list[str], step: Step
) -> dict[str, Side]:
    request = found.subject.request
    step(f"{work}: running stock PyTorch")
    layout = request.layout or _faster_layout(task)
    networks, sides, stock = {}, {}, None
    for engine in engines:
        if engine != "PyTorch":
            step(f"{work}: compiling for {engine}")
        own_layout = "NCHW" if engine == "ONNX Runtime" else layout
        try:
            network = Network(task, Contender(engine, own_layout))
        except Exception as error:  # neither an exporter nor `freeze` takes every model
            if engine not in ("ONNX Runtime", FROZEN):
                raise
            found.caveats.append(f"{engine} is left out: {str(error).strip().splitlines()[0]}")
            continue
        networks[engine] = network
        first, peak, results = network.warm_up(), network.peak_bytes(), network.results()
        stock = stock or results
        if not agreement.is_finite(stock):
            output.fail(f"stock {request.model} overflows in this dtype; choose another --dtype")
        verdict = agreement.judge(results, stock, exact, task.dtype)
        if verdict.fault and engine.startswith("polykern"):
            found.faults.append(f"in {work}, {engine} {verdict.fault}")
        outputs = torch.from_numpy(results["outputs"]["output 0"])
        sides[engine] = Side(own_layout, first, None if work == SERVING else peak, verdict, outputs)
    if task.training:
        found.explanation = explain(networks["polykern"].step)

    step(f"{work}: timing")
    contention = Contention()
    jobs = {engine: network.step for engine, network in networks.items()}
    if work == SERVING and task.device == "cuda":  # a server waits for each result
        times = {name: synchronised_time(job, 1, _SERVED_CALLS) / 1e3 for name, job in jobs.items()}
    else:
        times = wall_times(jobs, task.device, _SECONDS)
    for engine, ms in times.items():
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

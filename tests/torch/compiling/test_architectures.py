"""Whole networks under the back end, beside stock PyTorch. The long mode runs over forty."""

import copy

import pytest
import torch

import polykern as pk
from polykern.bench.models import agreement, weights
from polykern.bench.models.networks import Contender, Network, Task, float_tensors
from tests.support import architectures
from tests.support.processes import LONG


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    yield
    torch.compiler.reset()


def step(call, model, batch):
    torch.manual_seed(1)
    with torch.set_grad_enabled(model.training):
        outputs = float_tensors(call(batch))
    if model.training:
        sum(output.sin().sum() for output in outputs).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return {"outputs": outputs, "gradients": gradients, "buffers": dict(model.named_buffers())}


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@architectures.chosen("test_efficientnet")
def test_float64_results_are_stocks(name, training, device):
    stock, batch = architectures.build(name)
    stock, batch = stock.to(device).train(training), batch.to(device)
    model = copy.deepcopy(stock)
    fast, found = torch.compile(model, backend="polykern"), {}
    assert pk.explain(lambda: found.update(step(fast, model, batch))).fused
    with architectures.ExactSixths():
        expected = step(stock, stock, batch)
    scale = max(it.abs().max() for it in [*expected["outputs"], *float_tensors(expected)])
    tolerance = architectures.tolerance(name)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * float(scale))
    assert [it.stride() for it in found["outputs"]] == [it.stride() for it in expected["outputs"]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16][: 1 + LONG], ids=str)
@pytest.mark.parametrize(
    "name",
    ["test_convnext", "test_efficientnet", "mobilenetv2_035", "conformer"][: 4 if LONG else 1],
)
def test_sixteen_bits_are_as_exact_as_stocks(name, dtype, device):
    model, batch = architectures.build(name, batch_size=8)
    weights.switch_off_randomness(model.train(), batch)
    task = Task(model, batch, dtype, device, training=True)
    exact = Network(task._replace(dtype=torch.float64), Contender("PyTorch")).results()
    stock, ours = (Network(task, Contender(it)).results() for it in ("PyTorch", "polykern"))
    allowed, verdict = (agreement.judge(it, stock, exact, dtype) for it in (stock, ours))
    assert verdict.fault is None
    for kind, error in verdict.errors.items():
        assert error <= 1.25 * allowed.errors[kind] + 1e-7, kind

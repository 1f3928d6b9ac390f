"""Every operator in CUDA graphs, on side streams, with a GradScaler, and among several GPUs."""

import copy
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import polykern as pk
from polykern.frontends.torch import private
from polykern.frontends.torch.eager import launches
from polykern.runtime import frontend
from polykern.torch import accelerate
from tests.support.accelerated_models import image, mixed
from tests.support.torch_calls import CASES, assert_agree, counts, every_case, results_and_gradients

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

# They read from the device: a check, a size, or flips.
WAITING = {
    "preprocess of a list",
    "repeat to a size that the data decide",
    "repeat_interleave_grad",
    "repeats_to_index",
    "categorical",
}


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            results = function()
        finally:
            graph.capture_end()
    return graph, results


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if name not in WAITING])
def test_a_cuda_graph_outlives_what_polykern_remembers(name):
    case = CASES[name]
    results_and_gradients(case.ours, case.arrays(device="cuda"))
    arrays = case.arrays(device="cuda")
    if "resize" in name:  # its tables are then made during the capture
        frontend.forget_calls()
    torch.cuda.synchronize()
    graph, found = captured(lambda: results_and_gradients(case.ours, arrays))
    frontend.forget_calls()
    litter = [torch.full((64,), -1, device="cuda") for _ in range(500)]
    with torch.no_grad():
        for each in arrays:
            each.cos_()
    graph.replay()
    fresh = [each.detach().requires_grad_() for each in arrays]
    assert_agree(found, results_and_gradients(case.reference, fresh))
    assert all((each == -1).all() for each in litter[::50])


@pytest.mark.gpu
def test_each_replay_draws_afresh():
    weights = torch.ones(8, 1000, device="cuda")
    pk.categorical(weights, seed=torch.ones(1, dtype=torch.int64, device="cuda"), check=False)
    graph, drawn = captured(lambda: pk.categorical(weights, check=False))
    graph.replay()
    first = drawn.clone()
    graph.replay()
    assert not torch.equal(first, drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [False, True])
def test_inductor_s_cuda_graphs(waits):
    def function(photos, weight, repeats):
        x = pk.resize(photos * 2, (4, 3 + waits), convention="corners").movedim(-1, 1)
        y = pk.depthwise_conv(x, weight, padding=1) + 1
        return pk.repeat_interleave(y, repeats, 2, output_size=5, check=waits).sin()

    torch.compiler.reset()
    frontend.forget_calls()
    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    (photos,), (_, weight, _) = (CASES[n].arrays(2, "cuda") for n in ("resize", "depthwise_conv"))
    repeats = counts(photos)
    for step in range(4):
        arrays = [(each.detach() + step).requires_grad_() for each in (photos, weight)]
        repeats = repeats.roll(1)
        calls = [lambda *a, f=f, r=repeats: f(*a, r) for f in (compiled, function)]
        assert_agree(*(results_and_gradients(call, arrays) for call in calls))


@pytest.mark.gpu
@every_case
def test_a_side_stream_orders_the_kernels(case):
    arrays = case.arrays(device="cuda")
    expected = results_and_gradients(case.reference, arrays)
    results_and_gradients(case.ours, arrays)
    late = [torch.zeros_like(each, requires_grad=True) for each in arrays]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # a kernel on any other stream would read the zeros
        with torch.no_grad():
            torch._foreach_copy_(late, arrays)
        found = results_and_gradients(case.ours, late)
    torch.cuda.synchronize()
    assert_agree(found, expected)


def test_a_grad_scaler_skips_an_overflow_and_then_steps_as_for_stock(device):
    stock, x = mixed()[:1].to(device), image(device=device)
    start, models = stock[0].weight.detach().clone(), (accelerate(copy.deepcopy(stock)), stock)
    for model in models:
        scaler = torch.amp.GradScaler(device, init_scale=2.0**25, backoff_factor=2.0**-15)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for overflows in (True, False):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            assert torch.equal(model[0].weight, start) == overflows
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-3)


def test_a_traced_result_is_on_its_arguments_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or it would start that GPU
    with FakeTensorMode():
        x, weight = (torch.empty(1, 1, 3, 3, device="cuda:1") for _ in range(2))
        assert pk.depthwise_conv(x, weight).device == pk.repeat_interleave(x, 2).device == x.device
        with pytest.raises(ValueError, match="got x on cuda:1, weight on cuda:0"):
            pk.depthwise_conv(x, torch.empty(1, 1, 3, 3, device="cuda:0"))


def test_a_launch_uses_its_arrays_gpu_and_that_gpu_s_stream_whichever_is_current(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setitem(vars(private), "current_gpu", lambda: 0)
    monkeypatch.setitem(vars(private), "current_stream", {0: 100, 1: 101}.get)
    monkeypatch.setattr(torch, "empty_strided", allocate := mock.Mock())
    second, run, recipe = torch.device("cuda:1"), mock.Mock(), ((2,), (1,), torch.float32)
    prepared = frontend.Prepared(None, None, None, run, second, 1, [recipe], [], [], 1, [], [])
    assert launches.launcher(prepared)([None], [0]) is allocate.return_value
    assert allocate.call_args.kwargs["device"] == second
    assert run.call_args.args[1] == 101


@pytest.mark.gpu
def test_the_last_gpu_serves_while_the_first_is_current_and_on_a_new_thread():
    from concurrent.futures import ThreadPoolExecutor

    case, last = CASES["resize"], f"cuda:{torch.cuda.device_count() - 1}"
    arrays = case.arrays(3, last)
    with ThreadPoolExecutor(1) as thread:  # which has no current context
        found = thread.submit(results_and_gradients, case.ours, arrays).result()
    assert_agree(found, results_and_gradients(case.reference, arrays))
    assert torch.cuda.current_device() == 0

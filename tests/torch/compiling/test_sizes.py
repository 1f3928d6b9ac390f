"""Sizes that keep changing share one lowering, and get right results."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from polykern.ops.dense.gpu import small, warpgroup_tiling
from polykern.runtime import hooks, patterns
from polykern.testing import Engine
from polykern.torch.compiling import sizes
from tests.support import architectures, small_models
from tests.support.compiled_checks import compiled, on_a_tape, state_of, step
from tests.support.processes import LONG


def assert_same(fast, function, *arguments, state=((), ()), tolerance=1e-9):
    found, expected = (
        step(f, arguments, own) for f, own in zip((fast, function), state, strict=True)
    )
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_a_network_is_lowered_and_compiled_for_no_further_size(device, monkeypatch):
    stock = small_models.gated().to(device, torch.float64)
    fast, lowered = on_a_tape(model := copy.deepcopy(stock), monkeypatch)
    draw, state = random.Random(0), (state_of(model), state_of(stock))
    shapes = [(4, 3, 30, 40), (5, 3, 41, 31)]
    shapes += [
        (draw.randint(2, 6), 3, draw.randint(17, 60), draw.randint(17, 60)) for _ in range(12)
    ]
    for shape in shapes:
        assert_same(
            fast, stock, torch.randn(shape, dtype=torch.float64, device=device), state=state
        )
    assert len(lowered) == 4  # twice for each span


@pytest.mark.gpu
def test_attention_of_changing_lengths_does_not_wait_for_cudnn():
    layer = nn.MultiheadAttention(64, 2, device="cuda", dtype=torch.bfloat16)

    def attend(x):
        heads = layer(x, x, x, need_weights=False)[0].unflatten(2, (2, 32)).permute(1, 2, 0, 3)
        return F.scaled_dot_product_attention(heads, heads, value=heads)

    fast = compiled(attend)
    for length in (40, 50, 60):
        x = torch.randn(length, 3, 64, device="cuda", dtype=torch.bfloat16)
        with torch.autograd.profiler.profile() as profile:
            y = fast(x)
        torch.testing.assert_close(y, attend(x), rtol=0.05, atol=0.05)
    names = {event.name for event in profile.function_events if "attention" in event.name}
    assert names and not any("cudnn" in name for name in names)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("training", [True, False][: 1 + LONG])
def test_gpu_kernels_serve_sizes_far_from_the_typical_one(training, device, monkeypatch):
    """Without a GPU, on the interpreter, which checks each access against the size's own arrays."""
    model = small_models.gated().to(device).train(training)
    model[1].drop_path = nn.Identity()
    exact, stock = copy.deepcopy(model).double(), copy.deepcopy(model)
    fast, _ = on_a_tape(model, monkeypatch, dynamic=None)
    shapes = [(2, 3, 16, 18), (2, 3, 18, 12), (2, 3, 20, 22), (2, 3, 9, 35)]
    shapes += [(3, 3, 64, 70), (7, 3, 33, 50), (40, 3, 11, 9), (9, 3, 100, 101)] * (device != "cpu")

    def run(function, module, x):
        with torch.set_grad_enabled(training):
            results, gradients, _ = step(function, [x], state_of(module))
        return torch.cat([each.flatten().double() for each in (*results, *gradients)])

    halved = torch.autocast(device, torch.bfloat16)
    for shape in shapes:
        x = torch.randn(shape, device=device)
        expected, theirs = run(exact, exact, x.double()), run(halved(stock), stock, x)
        with Engine("interpreter:sm_90").running():
            ours = run(halved(fast), model, x)
        assert (ours - expected).norm() <= 2 * (theirs - expected).norm()


@pytest.mark.parametrize("training", [True, False][: 1 + LONG])
def test_patches_and_an_mlp_on_a_gpu_follow_the_sizes(training, device, monkeypatch):
    monkeypatch.setattr(warpgroup_tiling, "_FEWEST_PIXELS", 1)
    monkeypatch.setattr(small, "_MOST_MMA_ROWS", 0)
    layers = nn.Conv2d(8, 48, 2, 2), nn.Conv2d(48, 360, 1), nn.GELU(), nn.Conv2d(360, 48, 1)
    model = nn.Sequential(*layers).to(device)
    exact, (fast, _) = copy.deepcopy(model).double(), on_a_tape(model, monkeypatch, dynamic=None)
    shapes = [(2, 8, 6, 8), (2, 8, 8, 10), (2, 8, 18, 14), (2, 8, 7, 9)]
    for shape in shapes + [(9, 8, 100, 102), (3, 8, 50, 61)] * (device != "cpu"):
        x = torch.randn(shape, device=device)
        with torch.set_grad_enabled(training):
            expected = step(exact, [x.double()], state_of(exact))
            with Engine("interpreter:sm_90").running():
                found = step(torch.autocast(device, torch.bfloat16)(fast), [x], state_of(model))
        for ours, wanted in zip([*found[0], *found[1]], [*expected[0], *expected[1]], strict=True):
            assert (ours - wanted).norm() < 0.02 * wanted.norm()


def test_views_slices_and_numbers_follow_the_sizes(device, monkeypatch):
    def function(x, factor):
        n, length, _ = x.shape
        head, tail = (x * factor)[:, : length // 3 + 1], x[:, -length // 2 :].exp()
        rows = torch.cat([head, tail], 1).reshape(n * (head.size(1) + tail.size(1)), 2, 3).tanh()
        return rows[1:, 0] / length, x[:, -2].sin().mean(0) * 2, (x * 2).shape

    fast, lowered = on_a_tape(function, monkeypatch)
    for at, (n, length) in enumerate([(3, 8), (4, 11), (2, 6), (6, 6), (5, 7), (3, 12), (2, 13)]):
        whole = torch.randn(n, length + 1, 6, dtype=torch.float64, device=device)
        assert_same(fast, function, whole[:, :length].detach().requires_grad_(), at + 0.5)
    assert len(lowered) == 2


def _norms(x, weight):
    y = F.silu(F.group_norm(x, 2, weight[:, 0, 0, 0]))
    y = F.instance_norm(F.conv2d(y, weight, padding=1, groups=4))
    return F.layer_norm(y.permute(0, 2, 3, 1), [4], weight[:, 0, 1, 1]) * 2


def _windows(x, weight):
    """The padding depends on the size, as in TensorFlow's "same"."""
    y = F.pad(x.tanh(), (x.shape[3] % 2, 1, 1, 1))
    y = F.max_pool2d(F.conv2d(y, weight, stride=2, groups=4), 3, 2, 1)
    return y, F.avg_pool2d(F.pad(x * 2, (1, 2), value=0.5), 2, ceil_mode=True)


def _parts(x, weight):
    left, right = F.dropout(x.sin(), 0.25).chunk(2, 1)
    y = torch.cat([right, left[:, :, : x.shape[2]] * 2], 1)
    return F.conv2d(y, weight, groups=4)[:, :, 1:].flatten(2).relu().mean(2)


@pytest.mark.parametrize("function", [_norms, _windows, _parts])
def test_any_run_of_sizes_gives_stock_s_results(function, device, monkeypatch):
    fast, lowered = on_a_tape(function, monkeypatch, dynamic=None)
    weight = torch.randn(4, 1, 3, 3, dtype=torch.float64, device=device, requires_grad=True)

    def check(count, height, width):
        x = weight.new_empty(count, 4, height, width).normal_().requires_grad_()
        assert_same(fast, function, x, weight, tolerance=1e-8)

    counters.clear()
    check(3, 20, 21)
    check(4, 31, 30)
    sides = st.integers(9, 40)
    settings(max_examples=20)(given(st.integers(2, 5), sides, sides)(check))()
    # PyTorch 2.11 traces again for each parity of a strided pool's input.
    graphs = counters["stats"]["unique_graphs"]
    assert len(lowered) <= (4 if torch.__version__ >= "2.14" else 2 * graphs)


def test_sizes_of_one_and_far_larger_ones_are_lowered_again(device, monkeypatch):
    def function(x, weight):
        return F.silu(F.conv1d(x, weight, stride=4, groups=4)).mean(2) * 2

    fast, lowered = on_a_tape(function, monkeypatch)
    weight = torch.randn(4, 1, 3, dtype=torch.float64, device=device, requires_grad=True)
    for length in (20, 30, 5, 6, 11, 1000, 999, 30):
        assert_same(fast, function, weight.new_empty(2, 4, length).normal_(), weight)
    assert len(lowered) == 5


def test_a_loss_may_use_other_results_at_any_size(device, monkeypatch):
    def function(x, a, b):
        y = F.layer_norm(x * a, [3])
        return y.exp(), (y * b).log()

    fast, _ = on_a_tape(function, monkeypatch)
    a, b = (torch.randn(3, dtype=torch.float64, device=device).requires_grad_() for _ in range(2))
    for rows in (5, 9, 4, 2):
        x = a.new_empty(rows, 3).normal_()
        found, expected = (
            torch.autograd.grad(f(x, a, b)[0].sum(), [a, b], allow_unused=True)
            for f in (fast, function)
        )
        torch.testing.assert_close(found, expected)


def test_a_size_keeps_its_bits_and_a_checkpoint_its_program(device, monkeypatch):
    def function(x, scale):
        return F.batch_norm(x * scale, None, None, training=True).sigmoid()

    monkeypatch.setattr(sizes, "_MOST_INSTANCES", 2)
    fast, scale = compiled(function, dynamic=True), torch.rand(4, device=device).requires_grad_()
    batches = [torch.randn(rows, 4, device=device) for rows in range(300, 312)]
    results = [checkpoint(fast, x, scale, use_reentrant=False) for x in batches]
    for _ in range(40):  # which would earn a new size a program of its own
        fast(batches[0], scale)
    for x, result in zip(batches, results, strict=True):
        assert torch.equal(again := fast(x, scale), result)
        assert torch.equal(*(torch.autograd.grad(y[0, 0], scale)[0] for y in (again, result)))


def test_a_replay_outlives_the_plan_whose_tables_it_reads(device, monkeypatch):
    def function(x):
        return F.interpolate(x * 2, (16, 16), mode="bilinear").sin()

    monkeypatch.setattr(sizes, "_MOST_INSTANCES", 1)
    monkeypatch.setattr(patterns, "_MOST_VARIANTS", 2)
    fast = compiled(function, dynamic=True, mode="reduce-overhead")
    for side in *range(10, 22), *[22] * 4, *range(23, 30), 22:
        x = torch.randn(2, 3, side, side + 9, dtype=torch.float64, device=device)
        torch.testing.assert_close(fast(x), function(x))


def test_only_sizes_that_stay_get_plans_of_their_own():
    habits = sizes.Habits(on_trust=2)
    assert [habits.stays(size) for size in (1, 2, 3, 1, 4)] == [True, True, False, True, False]
    for size in range(5, 50):
        for _ in range(16):
            habits.note_repeat()
        assert not habits.stays(3)
        for _ in range(16):
            habits.note_repeat()
        assert habits.stays(size) == (size < 3 + sizes.MOST_FIXED)


def test_a_first_call_plans_each_line_once():
    planned = []
    with hooks.observe_planning(lambda op, call: planned.append(op)):
        compiled(lambda x: (x * 3).sin())(
            torch.randn(7, 1, 13, requires_grad=True)
        ).sum().backward()
    assert [op.name for op in planned] == ["copies", "stage", "stage"]


@pytest.mark.parametrize("training", [False, True][: 1 + LONG])
@architectures.chosen("test_convnext")
def test_architectures_at_changing_sizes(name, training, device, monkeypatch):
    stock, batch = architectures.build(name)
    stock, batch = stock.to(device).train(training), batch.to(device)
    fast, _ = on_a_tape(model := copy.deepcopy(stock), monkeypatch, dynamic=None)
    for count, more in (3, 0), (4, 32), (2, 64), (5, 96), (3, 32):
        more *= name not in architectures.OF_ONE_SIZE
        shape = [count, *batch.shape[1:]]
        shape[-2 if batch.ndim > 2 else -1] += more
        x = batch.new_empty(shape).normal_()
        with torch.set_grad_enabled(training):
            found = step(fast, [x], state_of(model))
            with architectures.ExactSixths():
                expected = step(stock, [x], state_of(stock))
        tolerance = 100 * architectures.tolerance(name)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)

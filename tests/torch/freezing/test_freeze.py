"""`freeze`, beside the stock model."""

import copy
import gc
import pickle
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import polykern as pk
from polykern.bench.models import weights
from polykern.bench.models.networks import float_tensors
from polykern.torch import accelerate, freeze
from polykern.torch.freezing import arenas, chunks, frozen, launching, tracing
from tests.support import architectures, small_models


class Function(nn.Module):
    """`function(self, *inputs)`, with these modules and tensors as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)
        self.eval()

    def forward(self, *inputs, **keywords):
        return self.function(self, *inputs, **keywords)


def images(device="cpu", count=2, height=16, width=16, channels=3):
    return torch.randn(count, channels, height, width, dtype=torch.float64, device=device)


def trained(model, batch):
    model = model.to(batch.device, batch.dtype)
    weights.perturb(model)
    weights.calibrate(model, batch)
    return model


def assert_as_stock(served, model, *inputs, calls=1, **tolerances):
    with torch.no_grad(), architectures.ExactSixths():
        expected = model(*inputs)
    for _ in range(calls + 3 * inputs[0].is_cuda):
        torch.testing.assert_close(served(*inputs), expected, **tolerances)


def instances(served):
    return [it for size in served._sizes.values() for _, it in size.plan.instances.values()]


@pytest.fixture
def mobile(device):
    return trained(small_models.mobile(), images(device))


@architectures.chosen("test_efficientnet")
def test_architectures_at_the_example_s_size_and_at_another(name, device):
    model, batch = (each.to(device) for each in architectures.build(name))
    served = freeze(model, batch[:1])
    other = (
        batch if name in architectures.OF_ONE_SIZE else torch.cat([batch] * 2, 1 + (batch.ndim > 3))
    )
    for x in batch[1:2], other:
        with torch.no_grad():
            scale = float(max(it.abs().max() for it in float_tensors(model(x))))
        tolerance = architectures.tolerance(name)
        assert_as_stock(served, model, x, rtol=tolerance, atol=tolerance * scale)


def test_it_is_a_snapshot_that_leaves_the_model_as_it_was(mobile, device):
    x, twin = images(device), copy.deepcopy(mobile)
    served = freeze(mobile, x)
    torch.testing.assert_close(mobile.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(weight.requires_grad for weight in mobile.parameters())
    for tensor in mobile.train().state_dict().values():
        tensor.zero_()
    assert_as_stock(served, twin, x)
    assert_as_stock(served, twin, images(device, 3, 20, 24))


def test_a_closure_over_the_model_sees_the_snapshot():
    def build():
        torch.manual_seed(0)
        model = Function(lambda _, x: model.drop(run(x)), layer=nn.Linear(3, 3), drop=nn.Dropout())
        run = model.layer.forward
        model.drop.register_forward_hook(lambda _, inputs, y: y * model.layer.bias)
        return model

    served = freeze(model := build(), torch.randn(2, 3))
    zeros = {name: it * 0 for name, it in model.state_dict().items()}
    model.train().load_state_dict(zeros, assign=True)
    assert_as_stock(served, build(), torch.randn(5, 3))


def test_results_are_the_caller_s_and_have_no_history(device):
    def outputs(self, x):
        x.mul_(2)
        return {
            "y": (x + self.shift).relu(),
            "same": x,
            "parts": (self.shift, self.shift[1:] + 1, 4),
        }

    model, x = Function(outputs, shift=torch.ones(3)).to(device), torch.ones(2, 3, device=device)
    served, kept = freeze(model, x), []
    for value in 1, 10, 100:
        kept.append(served((x * value).requires_grad_()))
        assert [it.sum().item() for it in kept[-1]["parts"][:2]] == [3, 4]
        for tensor in kept[-1]["parts"][:2]:
            tensor.zero_()
    assert [(it["y"][0, 0].item(), it["same"][0, 0].item()) for it in kept] == [
        (3, 2),
        (21, 20),
        (201, 200),
    ]
    assert (x.sum(), kept[0]["parts"][2], kept[0]["y"].requires_grad) == (6, 4, False)


def test_any_strides_and_any_ambient_mode_give_the_same(mobile, device):
    mobile, x = mobile.float(), images(device, width=17).float()[..., 1:]
    with torch.inference_mode():
        served = freeze(accelerate(copy.deepcopy(mobile)), x.contiguous())
    expected = served(x.contiguous())
    torch.testing.assert_close(expected, mobile(x).detach(), rtol=1e-2, atol=1e-3)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(served(x), expected)
        halved = freeze(mobile, x)
    assert torch.equal(served(x.contiguous(memory_format=torch.channels_last)), expected)
    torch.testing.assert_close(halved(x), expected.bfloat16(), rtol=0.05, atol=0.05)


def test_norms_are_folded_only_where_that_is_right(device):
    def branches(self, x):
        shared = self.conv(x)
        pooled = self.norms[2](self.linear(x.mean((2, 3))))
        return self.norms[0](shared) + shared, self.norms[1](self.up(x)).relu_(), pooled

    parts = {
        "conv": nn.Conv2d(4, 6, 1),
        "up": nn.ConvTranspose2d(4, 6, 2, 2, groups=2),
        "linear": nn.Linear(4, 5, bias=False),
        "norms": nn.ModuleList(
            [nn.BatchNorm2d(6), nn.BatchNorm2d(6), nn.BatchNorm1d(5, affine=False)]
        ),
    }
    x = images(device, channels=4)
    model = trained(Function(branches, **parts), x)
    served = freeze(model, x)
    assert_as_stock(served, model, x)
    assert sum(it.operations.count("batch_norm") for it in pk.explain(served, x).fused) == 1


def test_what_depends_only_on_weights_is_computed_once_but_noise_is_fresh(device):
    def noisy(self, x):
        return (x @ self.weight.softmax(0)).sort().values, torch.rand(
            3, device=x.device
        ) + self.weight[0]

    x = torch.ones(2, 3, device=device)
    served = freeze(Function(noisy, weight=torch.randn(3, 3)).to(device), x)
    assert len({served(x)[1][0].item() for _ in range(3)}) == 3
    left = {each.operation for each in pk.explain(served, x).left}
    assert ("sort" in left, "softmax" in left) == (True, False)


def test_a_model_that_keeps_a_cache_of_its_own():
    def cached(self, x):
        if not self.cache:
            self.cache["table"] = self.weight.exp()
        return x * self.cache["table"] + 1

    model = Function(cached, weight=torch.randn(3), cache={})
    served = freeze(model, torch.ones(1, 3))
    assert not model.cache
    assert_as_stock(served, model, torch.randn(5, 3))


def test_threads_and_changing_sizes_with_few_plans(mobile, device, monkeypatch):
    monkeypatch.setattr(frozen, "MOST_PLANS", 3)
    served = freeze(mobile, images(device))
    batches = [images(device, count) for count in (2, 3, 4, 5)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda x: assert_as_stock(served, mobile, x, calls=10), batches * 2))
    assert len(served._sizes) == 3
    assert len(served._spare_arenas) <= 4


def test_any_run_of_sizes_is_traced_once_more_and_gives_stock_s_results(device, monkeypatch):
    """Packed weights, a library's layer, a constant that is sliced by a size, and two spans."""
    stride = 2 if torch.__version__ >= "2.14" else 1  # 2.11 traces again for each parity

    def network(self, x):
        y = self.blocks(x).sort(1).values
        y = self.grouped(y) + self.table[: y.shape[3]].exp() * self.table.mean()
        return {"map": F.max_pool2d(y.relu(), 2, stride), "scores": (y / y.shape[2]).sum((2, 3))}

    parts = {"blocks": small_models.gated(), "grouped": nn.Conv2d(24, 8, 3, padding=1, groups=2)}
    model = trained(Function(network, table=torch.randn(40), **parts), images(device))
    monkeypatch.setattr(frozen, "MOST_PLANS", 4)
    served, traces, trace = freeze(model, images(device, 2, 32, 32)), [], tracing.Tracer.run
    monkeypatch.setattr(tracing.Tracer, "run", lambda *given: traces.append(1) or trace(*given))

    def check(count, height, width):
        assert_as_stock(served, model, images(device, count, height, width), calls=2)

    check(3, 40, 32)
    sides = st.integers(17, 70)
    settings(max_examples=25)(given(st.integers(2, 5), sides, sides)(check))()
    assert len(traces) == 1


def test_the_cpu_s_own_float32_kernels_follow_the_sizes():
    """Expansions, gates, stored margins and Winograd's transform, beside stock in float64."""
    wide = [layer for _ in range(2) for layer in (nn.Conv2d(24, 24, 3, padding=1), nn.ReLU())]
    exact = trained(nn.Sequential(small_models.gated(), *wide, nn.Conv2d(24, 8, 3, 2, 1)), images())
    served = freeze(copy.deepcopy(exact).float(), images(height=64, width=64).float())

    @torch.no_grad()
    def check(count, height, width):
        x = images("cpu", count, height, width)
        for _ in range(3):
            torch.testing.assert_close(served(x.float()).double(), exact(x), rtol=1e-4, atol=1e-4)

    check(3, 100, 90)
    check(4, 120, 130)
    sides = st.integers(40, 130)
    settings(max_examples=15)(given(st.integers(2, 4), sides, sides)(check))()
    calls = {line.callee.name for it in instances(served) for line in it.executable.lines}
    assert len(calls - {"dense_conv", "depthwise_conv_fused", "stage"}) >= 3


def test_one_image_is_not_traced_again_where_onednn_would_take_over():
    layers = [nn.Conv2d(4, 4, 3, 2, groups=groups) for groups in (1, 2, 4)]
    served = freeze(model := nn.Sequential(*layers).eval(), torch.randn(1, 4, 30, 30))
    for side in 40, 100, 200, 400:
        assert_as_stock(served, model, torch.randn(1, 4, side, side + 1))
    assert (served._tracer._graphs, torch.backends.mkldnn.enabled) == (2, True)


def test_sizes_that_the_graph_does_not_see_are_still_heeded():
    """A size among the results, and one of a tensor that is never read."""
    x = torch.randn(9, 3)
    for function in (
        lambda self, x, other: (x.sin() * 2, x.shape[0] + 1),
        lambda self, x, other: x.sin() * other.shape[0],
        lambda self, x, other: x.sin() * (2 if other.shape[0] > 5 else 3),
        lambda self, x, other: x.sin() * (2 if x.shape[0] % 3 else 3),
    ):
        served = freeze(model := Function(function), x[:2], x[:2].clone())
        for rows, others in (4, 3), (5, 3), (5, 4), (6, 8), (1, 7), (7, 2):
            assert_as_stock(served, model, x[:rows], x[:others])


def test_a_model_that_pads_by_its_sizes_is_traced_on_constants_at_first(monkeypatch):
    def network(self, x):
        for _ in range(3):
            x = F.pad(x, (1, x.shape[2] % 2)).sin()
        return x

    monkeypatch.setattr(tracing, "_CONSTANT_SIZES_WITH_PADS", 3)
    served, graphs = freeze(model := Function(network), torch.randn(2, 3, 4)), []
    for length in range(5, 11):
        assert_as_stock(served, model, torch.randn(2, 3, length))
        graphs.append(served._tracer._graphs)
    assert graphs == [2, 3, 4, 4, 4, 4]


def test_memory_is_flat_over_changing_sizes(device):
    layers = nn.Conv1d(4, 8, 1), nn.Conv1d(8, 8, 3, groups=8), nn.SiLU(), nn.Conv1d(8, 4, 1)
    x = torch.randn(1, 4, 3000, device=device)
    served, draw = freeze(nn.Sequential(*layers).to(device).eval(), x), random.Random(0)

    def held_after(calls):
        for _ in range(calls):
            served(x[..., : draw.randint(10, 2999)])
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if x.is_cuda else 0

    (blocks, memory), (later_blocks, later_memory) = held_after(2000), held_after(10_000)
    assert later_blocks - blocks < 5000
    assert later_memory - memory < 1 << 16


def test_the_arena_is_at_most_twice_what_is_alive(monkeypatch):
    model, peaks, settle = trained(small_models.gated(), images()), [], arenas.settle

    def watched(tenants):
        nbytes, times = settle(tenants), range(max(it.last for it in tenants) + 1)
        alive = ([it.nbytes for it in tenants if it.first <= time <= it.last] for time in times)
        peaks.append(max(map(sum, alive)))
        return nbytes

    monkeypatch.setattr(arenas, "settle", watched)
    served = freeze(model, images(height=64, width=64))
    assert max(it.arena_bytes for it in instances(served)) <= 2 * max(peaks)


def test_it_can_stand_in_for_a_module(mobile, device):
    x = images(device)
    served = freeze(mobile, x)
    whole = nn.Sequential(served, nn.Linear(5, 2)).to(device, torch.float64).train()
    assert served.eval() is served.to(device) is served.requires_grad_(False) is served.double()
    assert not served.training
    assert next(served.parameters()).device == x.device
    whole(x).sum().backward()
    assert list(whole.state_dict()) == [
        name for name, it in whole.named_parameters() if it.grad.any()
    ]
    assert torch.equal(served.forward(x), copy.deepcopy(whole)[0](x))
    with pytest.raises(ValueError, match=r"cannot become torch\.float16"):
        whole.half()


def test_it_can_be_a_part_of_a_compiled_model(device):
    layer = nn.Conv2d(3, 4, 1).to(device, torch.float64).eval()
    served = freeze(layer, images(device))
    whole = torch.compile(lambda x: served(x * 2) + 1, backend="polykern")
    for side in 16, 19, 22:
        assert_as_stock(whole, lambda x: layer(x * 2) + 1, images(device, height=side))


def test_it_says_when_compiling_is_switched_off():
    with torch.compiler.set_stance("force_eager"), pytest.raises(ValueError, match="switched off"):
        freeze(nn.ReLU().eval(), torch.ones(2))


def test_a_warm_call_is_a_sequence_of_launches_or_one_replay(device):
    layers = [nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.SiLU()]
    x = images(device, channels=8)
    model = trained(nn.Sequential(*(copy.deepcopy(it) for it in layers * 6)), x)
    served = freeze(model, x)
    assert_as_stock(served, model, x)
    (instance,) = instances(served)
    assert device != "cpu" or len(instance._sizing.tasks) == 1
    assert instance.arena_bytes <= 2.2 * x.nbytes
    assert device == "cpu" or served._replayed.replays == 5
    assert pk.explain(served, x).fused
    for other in x[:1], x + 1, x.contiguous(memory_format=torch.channels_last), x[:1]:
        assert_as_stock(served, model, other)
    for wrong in x[:1].float(), [x]:
        with pytest.raises(TypeError, match="input 0 must be"):
            served(wrong)


@pytest.mark.parametrize(
    ("batch", "shares"), [(4, {1: (2, 1), 2: (2, 2), 4: (4, 4), 5: (1, 1)}), (3, {1: (3, 1)})]
)
def test_large_layers_take_the_batch_in_chunks(batch, shares, monkeypatch):
    """With a gate, a residual, an early output, and a mean over the batch that ends the chunks."""

    def block(self, x):
        early = self.stem(x).relu()
        y = F.silu(self.depthwise(early))
        y = self.project(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()) + early
        return early, self.project(y - y.mean(0)).sum((2, 3))

    layers = {name: nn.Conv2d(8, 8, 1) for name in ("gate", "project")}
    layers |= {"stem": nn.Conv2d(3, 8, 3), "depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8)}
    model, x = Function(block, **layers).double(), images(count=batch)
    counts, in_loops = [], chunks.in_loops

    def watched(*given):
        counts.extend(
            (loop.turns, loop.strands) for loop in in_loops(*given) if len(loop.lines) >= 4
        )
        return in_loops(*given)

    monkeypatch.setattr(launching, "in_loops", watched)
    monkeypatch.setattr(chunks, "_CACHED_BYTES", 2 * 8 * 14 * 14 * 8)
    try:
        pk.set_num_threads(7)
        served, other, results = freeze(model, x), torch.randn_like(x), []
        for threads, expected in shares.items():
            pk.set_num_threads(threads)
            counts.clear()
            assert_as_stock(served, model, other)
            results.append(served(other))
            assert counts[0] == expected
    finally:
        pk.set_num_threads(None)
    assert all(all(map(torch.equal, each, results[0])) for each in results)


def test_an_expansion_is_stored_only_if_something_else_reads_it():
    def blocks(self, x):
        y = F.silu(self.depthwise(F.silu(self.expand(x))))
        shared = self.expand(-x)
        return y * y.mean((2, 3), keepdim=True), self.depthwise(shared), shared.sum(1)

    layers = {"expand": nn.Conv2d(3, 20, 1), "depthwise": nn.Conv2d(20, 20, 3, 2, 1, groups=20)}
    model, x = Function(blocks, **layers).double(), images()
    served = freeze(model, x)
    assert_as_stock(served, model, x)
    calls = [line.callee.name for it in instances(served) for line in it.executable.lines]
    assert calls.count("expanded_depthwise_conv") == calls.count("dense_conv") == 1


def test_wide_3x3_layers_and_grouped_ones_have_kernels_of_their_own():
    layers = nn.Conv2d(48, 48, 3, padding=1), nn.ReLU(), nn.Conv2d(48, 32, 3, 2, groups=2)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 48, 12, 10)
    served = freeze(model, x)
    assert_as_stock(served, model, x)
    calls = {line.callee.name for it in instances(served) for line in it.executable.lines}
    assert {"dense_conv_winograd", "grouped_conv"} <= calls


def test_a_layer_stores_the_next_one_s_padding_at_any_size():
    def chained(self, x):
        y = self.second(F.pad(self.first(x).sigmoid(), (0, 2, 1, 0)))
        return self.third(y)

    layers = {"first": nn.Conv2d(3, 6, 3), "second": nn.Conv2d(6, 5, 3, 2)}
    model = Function(chained, **layers, third=nn.Conv2d(5, 4, (1, 3), padding=(0, 1))).double()
    served = freeze(model, images())
    calls = [line.callee.name for it in instances(served) for line in it.executable.lines]
    assert calls.count("dense_conv_with_margins") == 2
    for side in range(9, 19):
        assert_as_stock(served, model, images(height=side, width=2 * side))


def test_a_gate_multiplies_the_weights_of_the_layer_that_reads_it():
    """Blocks of pixels end with each image. A product with a whole image is no gate."""

    def gated(self, x):
        z = self.first(x)
        y = self.project(z * z.mean((2, 3), keepdim=True).sigmoid())
        return self.project(y * y) + 1

    layers = {"first": nn.Conv2d(3, 40, 1), "project": nn.Conv2d(40, 40, 1)}
    model, x = Function(gated, **layers), torch.randn(3, 3, 13, 11)
    served = freeze(model, x)
    calls = [line.callee.name for it in instances(served) for line in it.executable.lines]
    assert calls.count("gated_dense_conv") == 1
    for side in 13, 2, *range(30, 36):
        assert_as_stock(served, model, torch.randn(3, 3, side, 11) + torch.randn(3, 3, 1, 1))


def test_deleting_it_frees_its_weights(mobile, device):
    served = freeze(mobile, images(device))
    tensors = [
        *served._tracer.tensors.values(),
        *next(iter(served._sizes.values())).plan.graph.sources,
    ]
    watched = [weakref.ref(it) for it in tensors if torch.is_tensor(it)]
    del served, tensors
    gc.collect()
    assert not any(it() is not None for it in watched)


def test_wrong_calls_are_refused(mobile, device):
    x = images(device)
    served = freeze(
        Function(lambda self, x, *, gain: self.model(x) * gain, model=mobile), x, gain=2
    )
    for error, message, inputs, gain in [
        (TypeError, "must be torch.float64, as the example was", [x.float()], 2),
        (ValueError, "must have 4 axes", [x[0]], 2),
        (ValueError, f"must be on {x.device}", [x.to("meta")], 2),
        (TypeError, "must be a dense tensor, got ndarray", [x.cpu().numpy()], 2),
        (TypeError, "frozen with input 0, gain, but was given 2 inputs", [x, x], 2),
        (ValueError, "gain was 2 when", [x], 3),
        (ValueError, r"the model itself fails on an input of \(2, 2, 16, 16\)", [x[:, :2]], 2),
    ]:
        with pytest.raises(error, match=message):
            served(*inputs, gain=gain)
    torch.testing.assert_close(served(x, gain=2), 2 * mobile(x).detach())
    with pytest.raises(TypeError, match="freeze it again"):
        pickle.dumps(served)


def test_a_size_that_the_model_branches_on_is_refused():
    model = Function(lambda self, x: x.sin() if x.shape[-1] < 8 else x.cos())
    served = freeze(model, torch.ones(2, 4))
    with pytest.raises(
        ValueError, match=r"branches on the size .* ran sin, this size would run cos"
    ):
        served(torch.ones(2, 9))
    assert_as_stock(served, model, torch.ones(2, 7))
    assert_as_stock(served, model, torch.ones(0, 4))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (nn.Identity(), ValueError, "the model is in training mode"),
        (
            nn.Sequential().eval().append(nn.Dropout()),
            ValueError,
            "its module 0 is in training mode",
        ),
        (F.relu, TypeError, "must be a torch.nn.Module"),
        (Function(lambda self, x: x if x.sum() > 0 else -x), ValueError, "traced as one graph"),
        (Function(lambda self, x: x.sum().item()), ValueError, "Python number|one graph"),
        (
            Function(lambda self, x: x * self.calls.add_(1), calls=torch.ones(())),
            ValueError,
            "updates",
        ),
    ],
    ids=range(6),
)
def test_models_that_cannot_be_frozen(model, error, message):
    with pytest.raises(error, match=message):
        freeze(model, torch.ones(2))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 9), st.integers(0, 4)), max_size=12))
def test_intermediates_that_live_together_lie_apart(lives):
    tenants = [arenas.Tenant(nbytes, first, first + span) for nbytes, first, span in lives]
    size = arenas.settle(tenants)
    for time in range(14):
        spans = sorted(
            (it.offset, it.offset + it.nbytes)
            for it in tenants
            if it.nbytes and it.first <= time <= it.last
        )
        edges = [edge for span in spans for edge in span]
        assert [*edges, size] == sorted([*edges, size])

"""A replayed model beside its stock twin: on CUDA graphs, and on a stand-in for them on the CPU."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import polykern as pk
from polykern.torch.compiling.replay import arenas, policy, replayed
from tests.support.fake_arena import FakeArena

STEPS = policy.WARM_UPS + 3


@pytest.fixture(autouse=True)
def _fresh_start(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(arenas, "Arena", FakeArena)
    monkeypatch.setattr(policy, "_replayers", weakref.WeakSet())
    yield
    torch.compiler.reset()


class Compiled:
    """`function` under dynamo, with its graphs replayed."""

    def __init__(self, function, **options):
        graphs = self.graphs = []

        def backend(graph, inputs):
            graphs.append(replayed(graph.forward, graph))
            return graphs[-1]

        self._compiled = torch.compile(function, backend=backend, **options)

    def __call__(self, *inputs):
        return self._compiled(*inputs)

    @property
    def replays(self):
        return sum(graph.replays for graph in self.graphs)


class Fused(Compiled):
    """The real back end, whose launches the stand-in cannot record."""

    def __init__(self, function):
        self._compiled = torch.compile(function, backend="polykern", mode="reduce-overhead")

    @property
    def graphs(self):
        return list(policy._replayers)


class Untraced(Compiled):
    """The same with no dynamo, which is quicker, and takes what dynamo would break the graph on."""

    def __init__(self, function):
        state = dict(function.state_dict(keep_vars=True)) if isinstance(function, nn.Module) else {}

        def run(*inputs):
            if not state:
                return function(*inputs)
            named = dict(zip(state, inputs, strict=False))
            return (torch.func.functional_call(function, named, inputs[len(state) :]),)

        def call(*inputs):
            if not state:
                return self.graphs[0](*inputs)
            tensors = function.state_dict(keep_vars=True).values()
            for tensor in tensors:
                tensor._dynamo_static_input_type = "unguarded"
            return self.graphs[0](*tensors, *inputs)[0]

        self.graphs, self._compiled = [replayed(run, torch.fx.symbolic_trace(nn.Identity()))], call


class Network(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.dropout(F.silu(self.norm(self.conv(x)))).mean((2, 3)))


def images(device, size=6, count=3):
    return torch.randn(count, 3, size, size, dtype=torch.float64, device=device)


def recordings():
    return [recording for history in policy._histories() for recording in history.recordings]


def as_stock(
    scenario, device, wrap=Untraced, dropout=0.0, dtype=torch.float64, steps=STEPS, fused=True
):
    """`scenario(call, model, step)` must leave and give the same with replay as without."""
    if device == "cuda" and wrap is Untraced and fused:
        assert as_stock(scenario, device, Fused, dropout, dtype, steps).replays
        policy._replayers.clear()
    stock = Network(dropout).to(device, dtype)
    ours = copy.deepcopy(stock)
    fast, found = wrap(ours), []
    for call, model in (stock, stock), (fast, ours):
        torch.manual_seed(1)
        results = [scenario(call, model, step) for step in range(steps)]
        gradients = [parameter.grad for parameter in model.parameters()]
        found.append((results, gradients, model.state_dict(), torch.rand(2, device=device)))
    torch.testing.assert_close(found[1], found[0])
    return fast


def train(call, model, step):
    result = call(images(model.head.weight.device).to(model.head.weight.dtype))
    result.square().sum().backward()
    return result


def test_results_gradients_statistics_and_masks_are_stocks(device):
    fast = as_stock(train, device, Compiled, dropout=0.5)
    assert fast.replays == STEPS - policy.WARM_UPS
    assert [recording.holds_memory for recording in recordings()] == [False]


def test_kept_results_and_accumulated_gradients(device):
    weight = nn.Parameter(torch.ones(1, device=device))
    fast = Untraced(lambda weight, x: (weight * x,))
    for _ in range(3):
        fast(weight, torch.zeros(1, device=device))[0].backward()
    weight.grad, results = None, []
    for value in 1.0, 10.0, 100.0:
        results += fast(weight, torch.full((1,), value, device=device))
        results[-1].backward()
    assert [result.item() for result in results] == [1, 10, 100]
    assert (weight.grad.item(), fast.replays) == (111, 4)


def test_each_gradient_is_the_callers_own(device):
    def scenario(call, model, step):
        x = images(device).requires_grad_()
        result = call(x)
        gradients = torch.autograd.grad(result.mul_(2).sum(), [x, *model.parameters()])
        assert all(it.untyped_storage().nbytes() == it.nbytes for it in gradients)
        return gradients, [gradient.stride() for gradient in gradients]

    assert as_stock(scenario, device).replays


@pytest.mark.parametrize("forwards", [2, policy.MOST_IN_FLIGHT + 2])
def test_several_forward_passes_before_a_backward_pass(device, forwards):
    def scenario(call, model, step):
        results = [call(images(device)) for _ in range(forwards)]
        sum(result.square().sum() for result in results[::2]).backward()
        for result in results[1::2]:
            result.sin().sum().backward()
        return results

    as_stock(scenario, device, dropout=0.5, steps=3)
    assert len(recordings()) == min(forwards, policy.MOST_IN_FLIGHT)


@pytest.mark.parametrize("first", [0, policy.WARM_UPS + 1])
def test_retain_graph(device, first):
    def scenario(call, model, step):
        result = call(images(device))
        if step >= first:
            result[0].sum().backward(retain_graph=True)
            result.cos().sum().backward(retain_graph=True)
        result.square().sum().backward()
        with pytest.raises(RuntimeError, match="a second time"):
            result.sum().backward()
        return result

    assert as_stock(scenario, device, dropout=0.5).replays


@pytest.mark.parametrize("first", [0, 5])
def test_forward_passes_whose_backward_pass_never_comes(device, first):
    def scenario(call, model, step):
        if step >= first and step % 2:
            return train(call, model, step).detach()
        return call(images(device)).detach()

    fast = as_stock(scenario, device, steps=10)
    assert (fast.replays, len(recordings())) == (10 - policy.WARM_UPS, 1)


def test_unused_outputs_and_inputs(device):
    def heads(a, b, unused, x):
        hidden = (a * x).tanh()
        return hidden, (b * hidden).log(), hidden.argmax(), x.shape[0], None, hidden

    fast = Untraced(heads)
    weights = [nn.Parameter(torch.randn(5, device=device)) for _ in range(3)]
    for used in [0], [0], [0], [0], [1], [0, 1], [5], [0]:
        x = torch.randn(5, device=device)
        found = []
        for outputs in heads(*weights, x), fast(*weights, x):
            loss = sum(outputs[place].sum() for place in used)
            found.append((outputs, torch.autograd.grad(loss, weights, allow_unused=True)))
            assert outputs[0] is outputs[5]
        torch.testing.assert_close(*found, equal_nan=True)
    assert fast.replays == 6


def test_outputs_keep_their_strides_and_share_memory_as_stocks_do(device):
    def views(weight, x):
        whole = weight * x
        return whole, whole[:, 1], (x + weight)[::2, 1:].t(), weight.sum().expand(2, 3)

    fast, weight = Untraced(views), nn.Parameter(torch.randn(4, 3, device=device))
    for _ in range(STEPS):
        x, found = torch.randn(6, device=device)[::2].expand(4, 3), []
        for outputs in views(weight, x), fast(weight, x):
            outputs[1].mul_(3)
            loss = sum(output.square().sum() for output in outputs)
            found.append((outputs, torch.autograd.grad(loss, weight)))
        torch.testing.assert_close(*found, check_stride=True)
    assert fast.replays == 3


def step_in_place(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.9)


def replace_data(model):
    model.conv.weight.data = model.conv.weight.data * 0.5
    model.norm.running_mean.data = model.norm.running_mean + 1


def assign(model):
    state = {name: tensor * 2 for name, tensor in model.state_dict().items()}
    model.load_state_dict(state, assign=True)


@pytest.mark.parametrize("change", [step_in_place, replace_data, assign])
def test_weights_are_live(device, change):
    def scenario(call, model, step):
        if step == 4:
            change(model)
        return train(call, model, step)

    assert as_stock(scenario, device, steps=9).replays >= 5


def test_weights_that_are_freed_and_gathered_again_as_fsdp_does(device):
    elsewhere = []

    def gather_again(model):
        for parameter in model.parameters():
            storage = parameter.untyped_storage()
            contents = storage.clone()
            storage.fill_(255).resize_(0)
            elsewhere.append(contents.clone())
            storage.resize_(contents.nbytes()).copy_(contents)

    def scenario(call, model, step):
        result = call(images(device).requires_grad_())
        if step in (2, 7):
            gather_again(model)
        result.square().sum().backward()
        return result

    assert as_stock(scenario, device, steps=9).replays >= 3


def test_misuse_between_the_passes_raises(device):
    model = Network().to(device, torch.float64)
    fast = Untraced(model)
    for step in range(STEPS):
        train(fast, model, step)
    result = fast(images(device)).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(result, model.conv.weight, create_graph=True)
    model.head.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="a weight was freed"):
        result.backward()
    with torch.no_grad():
        model.conv.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_a_model_that_needs_second_derivatives_is_not_replayed(device):
    def scenario(call, model, step):
        x = images(device).requires_grad_()
        (slope,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()

    assert not as_stock(scenario, device, fused=False).replays


def test_inputs_that_the_graph_updates(device):
    def update(x, total, peek, mean, variance):
        total += F.batch_norm(x, mean, variance, training=True).abs().sum(0)
        return peek * 2

    fast, found = Compiled(update), []
    for call in update, fast:
        torch.manual_seed(0)
        total, mean, variance, other = (torch.ones(3, device=device) for _ in range(4))
        peeks = [other] * 7 + [total.view(3)]
        results = [call(torch.randn(4, 3).to(device), total, it, mean, variance) for it in peeks]
        found.append((results, total, total._version, mean, variance))
    torch.testing.assert_close(*found)
    assert fast.replays == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_masks(device, reentrant):
    def scenario(call, model, step):
        result = checkpoint(call, images(device).requires_grad_(), use_reentrant=reentrant)
        result.square().sum().backward()
        return result, train(call, model, step)

    assert as_stock(scenario, device, dropout=0.5).replays


def test_hooks_on_saved_tensors_and_explain_see_everything(device):
    def scenario(call, model, step):
        packed, replays = [], getattr(call, "replays", 0)
        if step < STEPS:
            return train(call, model, step)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x) or x, lambda x: x):
            train(call, model, step)
        pk.explain(call, images(device))
        assert getattr(call, "replays", 0) == replays
        return bool(packed)

    as_stock(scenario, device, steps=STEPS + 1)


def test_autocast_never_serves_a_stale_weight(device):
    def scenario(call, model, step):
        with torch.autocast(device, torch.bfloat16, enabled=step != 4):
            before = model.head(torch.ones(4, device=device))
            result = call(images(device).float())
            after = model.head(torch.ones(4, device=device))
        result.sum().backward()
        step_in_place(model)
        return before, result, after

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert as_stock(scenario, device, dtype=torch.float32, steps=7, fused=False).replays == 4


def test_inference_and_training_share_an_arena(device):
    def scenario(call, model, step):
        with torch.inference_mode(step < 4), torch.no_grad():
            result = call(images(device))
        return result, train(call, model, step)

    as_stock(scenario, device, dropout=0.5, steps=6)
    assert (len(recordings()), len({it.arena for it in recordings()})) == (2, 1)


def test_changing_sizes_and_numbers(device):
    def scale(x, factor):
        return (x * factor).sum(0), x.shape[0] + 1

    fast = Compiled(scale, dynamic=True)
    for rows, factor in [(5, 0.5), (3, 0.5), (5, 0.25)] * 4:
        x = torch.randn(rows, 2, device=device)
        torch.testing.assert_close(fast(x, factor), scale(x, factor))
    assert fast.replays or device == "cpu"  # the stand-in takes the factor for a synchronisation


def test_recordings_are_bounded_and_stale_ones_give_way(device, monkeypatch):
    monkeypatch.setattr(policy, "MOST_RECORDED", 3)
    monkeypatch.setattr(policy, "MOST_REMEMBERED", 20)
    fast = Untraced(lambda x: (x + 1,))
    for size in range(40, 0, -1):
        for _ in range(3):
            assert fast(torch.zeros(size, device=device))[0].sum() == size
        assert len(recordings()) <= 3
        assert len(policy._histories()) <= 20
    assert 6 < fast.replays < 20


def test_arenas_give_way_to_a_call_that_might_not_fit(device, monkeypatch):
    fast = Untraced(lambda x: (x + 1,))
    monkeypatch.setattr(arenas.Arena, "available_bytes", staticmethod(lambda device: 0))
    for _ in range(STEPS):
        fast(torch.zeros(4, device=device))
    assert recordings()
    fast(torch.zeros(3, device=device))
    assert not recordings()


def test_a_deleted_model_is_freed_with_its_recordings(device):
    model = Network().to(device, torch.float64)
    fast = Compiled(model)
    for step in range(STEPS):
        train(fast, model, step)
    graphs, arena = fast.graphs, weakref.ref(recordings()[0].arena)
    del model, fast
    gc.collect()
    assert graphs[0].replays
    assert arena() is None


class SyncsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.abs().max().item())


def syncs_under_modes(x):
    modes = torch.autocast(x.device.type, torch.bfloat16), torch.no_grad()
    for mode in modes:  # as in dynamo's graphs, which have no `finally`
        mode.__enter__()
    scale = x.abs().max().item()
    for mode in modes:
        mode.__exit__(None, None, None)
    return x / scale


@pytest.mark.parametrize("layer", [syncs_under_modes, SyncsInBackward.apply])
def test_a_failed_capture_loses_nothing(device, layer, monkeypatch, caplog):
    monkeypatch.setattr(policy, "MOST_FAILURES", 2)
    with monkeypatch.context() as patch:
        forward = Network.forward
        patch.setattr(Network, "forward", lambda self, x: layer(forward(self, x)))
        fast = as_stock(train, device, dropout=0.5, steps=12, fused=False)
    assert "capture" in fast.graphs[0].refusal
    assert caplog.text.count("without replay") == 1
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled(device)
    assert as_stock(train, device, dropout=0.5).replays


def test_a_result_that_is_a_view_of_an_input_stays_one(device):
    fast = Untraced(lambda x: (x[1:], x + 1))
    for _ in range(STEPS):
        x = torch.zeros(3, device=device)
        fast(x)[0].add_(1)
        assert x.tolist() == [0, 1, 1]


def test_a_graph_that_switches_gradients_off_keeps_doing_so(device):
    fast = Untraced(lambda x: (torch.set_grad_enabled(False) and x + 1,))
    for _ in range(STEPS):
        with torch.enable_grad():
            fast(torch.zeros(1, device=device))
            assert not torch.is_grad_enabled()


def test_a_checkpoint_inside_the_graph_is_not_replayed(device):
    fast = Compiled(lambda x: checkpoint(torch.sin, x, use_reentrant=False))
    fast(torch.zeros(2, device=device, requires_grad=True))
    assert "checkpoint" in fast.graphs[0].refusal


def test_the_cpu_runs_without_replay_and_without_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(FakeArena, "device_type", "cuda")
    assert not as_stock(train, "cpu").replays
    assert not caplog.text


def test_threads_on_streams_of_their_own(device):
    weight, wrong = nn.Parameter(torch.ones(256, 256, device=device)), []
    fast = Untraced(lambda weight, x: (x @ weight + 0 * torch.rand_like(x),))

    def work(number):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream):
            for step in range(8 if device == "cpu" else 100):
                x = torch.full((2, 256), float(number + step), device=device)
                with torch.set_grad_enabled(number % 2 == 0):
                    (result,) = fast(weight, x)
                if result.requires_grad:
                    result = torch.autograd.grad(result.sum(), weight)[0] * 128
                wrong.append((result != 256 * (number + step)).any())

    if device == "cuda":
        torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if device == "cuda":
        torch.cuda.synchronize()
    assert (len(wrong), any(wrong)) == (32 if device == "cpu" else 400, False)
    assert fast.replays


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit"])
def test_a_real_model_trains_to_the_same_bits_with_replay_as_without(name):
    import timm

    first, found = timm.create_model(name, drop_path_rate=0.2).cuda(), []
    for mode in None, "reduce-overhead":
        torch.manual_seed(0)
        model = copy.deepcopy(first)
        fast = torch.compile(model, backend="polykern", mode=mode)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
        with (
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
            nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        ):
            for _ in range(8):
                with torch.autocast("cuda", torch.float16):
                    loss = fast(images("cuda", 160, 4).float()).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        found.append(model.state_dict())
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert [it.replays for it in policy._replayers] == [8 - policy.WARM_UPS]


@pytest.mark.gpu
def test_work_on_the_cpu_is_not_frozen():
    fast = Compiled(lambda x: x + torch.rand(()))
    assert len({fast(torch.zeros(1, device="cuda")).item() for _ in range(STEPS)}) == STEPS


@pytest.mark.gpu
def test_a_capture_that_the_driver_invalidates_loses_nothing(monkeypatch):
    def forward(self, x, stock=Network.forward):
        result = stock(self, x)
        torch.cuda.synchronize()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Network, "forward", forward)
        assert not as_stock(train, "cuda", dropout=0.5, fused=False).replays
    assert as_stock(train, "cuda", dropout=0.5).replays
    torch.cuda.empty_cache()
    assert torch.ones(4).pin_memory().cuda(non_blocking=True).sum() == 4


@pytest.mark.gpu
def test_a_side_stream_waits_for_the_arenas_last_user():
    def scenario(call, model, step):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000)
            result = train(call, model, step).detach()
        torch.cuda.current_stream().wait_stream(side)
        return result

    assert as_stock(scenario, "cuda").replays


@pytest.mark.gpu
def test_an_enclosing_capture_takes_the_kernels_themselves():
    model = Network().to("cuda", torch.float64).eval().requires_grad_(False)
    fast, x, graph = Compiled(model), images("cuda"), torch.cuda.CUDAGraph()
    for _ in range(STEPS):
        fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close([result, fast(x)], [model(x)] * 2)


@pytest.mark.gpu
def test_a_thread_that_pins_memory_does_not_break_a_capture():
    stop = threading.Event()

    def pin():
        kept = []
        while not stop.wait(0.0005):
            kept = [*kept[-50:], torch.empty(1000 * (1 + len(kept))).pin_memory()]

    thread = threading.Thread(target=pin)
    thread.start()
    try:
        assert as_stock(train, "cuda").replays == STEPS - policy.WARM_UPS
    finally:
        stop.set()
        thread.join()


@pytest.mark.gpu
def test_memory_is_that_of_the_largest_size():
    layers = [layer for _ in range(8) for layer in (nn.Linear(512, 512), nn.GELU())]
    model = nn.Sequential(*layers).cuda()

    def reserved(call):
        for rows in [*range(20_000, 40_001, 4_000)] * 8:
            call(torch.ones(rows, 512, device="cuda")).sum().backward()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    idle = reserved(lambda x: model(x[:1]))
    torch.cuda.reset_peak_memory_stats()
    reserved(model)
    stock, fast = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), Untraced(model)
    assert reserved(fast) - idle < 1.4 * stock
    assert len(recordings()) == 6
    fast.graphs[0]._refuse("the test is over")
    assert reserved(lambda x: model(x[:1])) - idle < 0.1 * stock

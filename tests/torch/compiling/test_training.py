"""What training loops do around a compiled model. Each runs beside the same loop on stock."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import polykern as pk
from tests.support.processes import in_new_process


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand, self.project = nn.Conv2d(4, 8, 1, bias=False), nn.Conv2d(8, 4, 1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
        self.norms = nn.ModuleList([nn.BatchNorm2d(8), nn.BatchNorm2d(8)])
        self.drop_rate = 0.25

    def forward(self, x):
        y = F.silu(self.norms[0](self.expand(x)))
        y = self.project(F.silu(self.norms[1](self.depthwise(y))))
        if self.training and self.drop_rate:
            y = y * y.new_empty(len(y), 1, 1, 1).bernoulli_(1 - self.drop_rate)
        return x + y


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = Block(), Block(), nn.Linear(4, 3)
        self.recompute = None

    def forward(self, x):
        x = self.first(x)
        if self.recompute is None:
            x = self.second(x)
        else:
            x = checkpoint(self.second, x, use_reentrant=self.recompute == "reentrant")
        return self.head(x.mean((2, 3)))


@pytest.fixture(
    params=[
        ("cpu", None),
        pytest.param(("cuda", None), marks=pytest.mark.gpu),
        pytest.param(("cuda", "reduce-overhead"), marks=pytest.mark.gpu),
    ],
    ids=lambda setting: "-".join(filter(None, setting)),
)
def as_stock(request):
    """`loop(model, compile, loss)` must give the same, and leave the same, on both sides."""
    device, mode = request.param

    def check(loop, dtype=torch.float64, **tolerances):
        first, found = Network().to(device, dtype), []

        def loss(call, batch=6, side=6):
            labels = torch.arange(batch, device=device) % 3
            x = torch.randn(batch, 4, side, side, dtype=dtype, device=device)
            return F.cross_entropy(call(x + labels.view(-1, 1, 1, 1)), labels)

        for compile in (lambda it: it), lambda it: torch.compile(it, backend="polykern", mode=mode):
            torch.manual_seed(0)
            model = copy.deepcopy(first)
            results = loop(model, compile, loss)
            gradients = [weight.grad for weight in model.parameters()]
            found.append((results, model.state_dict(), gradients))
        torch.testing.assert_close(found[1], found[0], **tolerances)
        return found[1][0]

    check.device = device
    yield check
    torch.compiler.reset()


def test_fine_tuning_with_accumulation_validation_and_an_average(as_stock):
    decayed = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)

    def loop(model, compile, loss):
        fast, curve = compile(model), []
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=decayed).eval()
        optimizer, averaged = torch.optim.SGD(model.parameters(), 0.1, 0.9), compile(average)
        for _ in range(12):
            optimizer.zero_grad()
            for _ in range(2):
                (value := loss(fast)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            average.update_parameters(model)
            with torch.no_grad():
                curve.append([value.item(), loss(averaged).item()])
        return curve

    curve = as_stock(loop)
    assert curve[-1][0] < 0.7 * curve[0][0]


def test_layers_that_are_frozen_and_thawed(as_stock):
    def loop(model, compile, loss):
        fast, steps = compile(model), []
        for frozen in [True] * 4 + [False] * 4:
            model.first.train(not frozen).requires_grad_(not frozen)
            model.second.depthwise.requires_grad_(not frozen)
            model.zero_grad()
            loss(fast).backward()
            steps.append([weight.grad for weight in model.parameters()])
        return steps

    as_stock(loop)


def test_changing_sizes(as_stock):
    def loop(model, compile, loss):
        fast = compile(model.first)
        for batch, side in [(6, 6), (5, 7), (3, 9)] * 4:
            loss(lambda x: model.head(fast(x).mean((2, 3))), batch, side).backward()

    as_stock(loop)


def test_a_gradient_scaler_skips_the_steps_that_overflow(as_stock):
    def loop(model, compile, loss):
        fast, scales = compile(model), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler(as_stock.device, 2.0**48, backoff_factor=2.0**-20)
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast(as_stock.device, torch.float16):
                value = loss(fast)
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    assert as_stock(loop, torch.float32, rtol=0.02, atol=5e-3) == [2.0**28] + [2.0**8] * 5


@pytest.mark.parametrize("where", ["inside", "reentrant", "around"])
def test_checkpointing_moves_statistics_and_draws_masks_as_stock_does(as_stock, where):
    def loop(model, compile, loss):
        model.recompute = None if where == "around" else where
        fast = compile(model)
        call = (lambda x: checkpoint(fast, x, use_reentrant=False)) if where == "around" else fast
        for _ in range(4):
            loss(call).backward()

    as_stock(loop)


def test_a_second_derivative_raises():
    x = torch.randn(2, 4, 6, 6, dtype=torch.float64, requires_grad=True)
    result = torch.compile(Block().double(), backend="polykern")(x)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(result.square().sum(), x, create_graph=True)


def test_two_processes_have_the_gradients_of_stock(device):
    """One GPU can hold both ranks only with gloo, which FSDP2 cannot use there."""
    with tempfile.TemporaryDirectory() as folder:
        script = f"from {__name__} import two_ranks; two_ranks({folder!r}, {device!r})"
        in_new_process(script, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


@pytest.mark.gpu
def test_fsdp2_on_one_gpu():
    with tempfile.TemporaryDirectory() as folder:
        script = f"from {__name__} import one_rank; one_rank(0, {folder!r}, 'cuda', 1)"
        in_new_process(script, NCCL_SOCKET_IFNAME="lo")


def two_ranks(folder, device):
    import torch.distributed.fsdp  # once, before the fork

    torch.multiprocessing.start_processes(one_rank, (folder, device, 2), 2, start_method="fork")


def one_rank(rank, folder, device, ranks):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def ddp(model, compile):
        dist._DEFAULT_FIRST_BUCKET_BYTES = 1024  # so that dynamo splits the graph
        return compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1 / 1024))

    def synchronised(model, compile):
        return ddp(nn.SyncBatchNorm.convert_sync_batchnorm(model), compile)

    def fsdp2(model, compile):
        mesh = init_device_mesh(device, (ranks,))
        model.first, model.second = compile(model.first), compile(model.second)
        for part in model.first, model.second, model:
            fully_shard(part, mesh=mesh)
        return model

    backend = "gloo" if ranks == 2 else "nccl"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    strategies = [ddp, fsdp2] if device == "cpu" or ranks == 1 else [ddp, synchronised]
    fused = lambda it: torch.compile(it, backend="polykern", mode="reduce-overhead")  # noqa: E731
    for strategy in strategies:
        found = []
        for compile in (lambda it: it), fused:
            torch.manual_seed(0)
            model = Network().to(device, torch.float64)
            call = strategy(model, compile)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            torch.manual_seed(rank)
            for _ in range(6):
                x = torch.randn(6, 4, 6, 6, dtype=torch.float64, device=device) + rank
                optimizer.zero_grad()
                call(x).sin().sum().backward()
                optimizer.step()
            state = model.state_dict().values()
            found.append([getattr(it, "to_local", it.clone)() for it in state])
        torch.testing.assert_close(found[1], found[0], msg=lambda why: f"{strategy}: {why}")  # noqa: B023
        assert pk.explain(call, x).fused
    dist.destroy_process_group()

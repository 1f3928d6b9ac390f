"""The training example on two processes."""

import os
import runpy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import polykern as pk
from polykern.torch import accelerate
from tests.support import paths
from tests.support.accelerated_models import taken
from tests.support.processes import beside_pytorch

EXAMPLE = paths.ROOT / "examples" / "train_distributed.py"


def torchrun(processes, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    # A port chosen here could be taken before the launcher has started.
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    interfaces = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launcher, *loopback, *command],
        env=os.environ | interfaces,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def test_two_processes_on_gloo_have_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    losses = beside_pytorch(as_one_of_two, *[(rank, tmp_path / "store") for rank in range(2)])
    assert max(losses) < 0.2


@pytest.mark.gpu
def test_the_example_trains_a_sharded_model_on_a_gpu():
    last = torchrun(1, EXAMPLE, "--strategy=fsdp2").splitlines()[-1]
    assert "on cuda" in last
    assert float(last.split()[-1]) < 0.2


def as_one_of_two(rank, store):
    from torch.distributed.tensor import DTensor

    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    example, cpu = runpy.run_path(str(EXAMPLE)), torch.device("cpu")
    network, loss_on_share = example["network"], example["loss_on_share"]
    stock = network()
    for step in range(2):
        loss_on_share(stock, step, 16, cpu).backward()

    for strategy, compiled in (("ddp", False), ("ddp", True), ("fsdp2", False)):
        model = example["distribute"](accelerate(network()), strategy, cpu)
        run = torch.compile(model, backend="aot_eager") if compiled else model
        for step in range(2):  # FSDP2 frees the weights in between, and gathers them anew
            loss_on_share(run, step, 16, cpu, dist.get_rank(), 2).backward()
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            whole = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
            torch.testing.assert_close(whole, theirs.grad, rtol=1e-4, atol=1e-6)
        assert taken(loss_on_share, run, 0, 16, cpu, 0, 2) == 2

    sharded = next(model[1].parameters())
    with pytest.raises(TypeError, match="memory of its own, got a DTensor"):
        pk.logical_not(sharded)
    return example["train"]("fsdp2", 30, 8, cpu)

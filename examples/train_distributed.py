"""Train an accelerated network on many processes, each with a GPU or else on the CPU.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --strategy ddp
    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py --strategy fsdp2

Without torchrun it trains on one process.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

import polykern.torch

WIDTH, SIDE = 16, 16


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
            nn.GroupNorm(1, WIDTH),
            nn.Conv2d(WIDTH, WIDTH, 1),
            nn.GELU(),
        )

    def forward(self, x):
        return x + super().forward(x)


def network():
    torch.manual_seed(0)  # every process starts from the same weights
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 2)
    return nn.Sequential(nn.Conv2d(1, WIDTH, 1), Block(), Block(), *head)


def stripes(step, count):
    """Noisy images, each labelled with whether its stripes run down or across."""
    generator = torch.Generator().manual_seed(step)
    labels = torch.randint(2, (count,), generator=generator)
    down = (torch.arange(SIDE) % 2 * 2.0 - 1).expand(SIDE, SIDE)
    noise = torch.randn(count, 1, SIDE, SIDE, generator=generator)
    return torch.stack([down, down.T])[labels, None] + noise, labels


def distribute(model, strategy, device):
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in model:
        if isinstance(module, Block):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def loss_on_share(model, step, batch, device, rank=0, processes=1):
    images, labels = (whole.chunk(processes)[rank].to(device) for whole in stripes(step, batch))
    return nn.functional.cross_entropy(model(images), labels)


def train(strategy, steps, batch, device):
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = polykern.torch.accelerate(network().to(device))  # before it is wrapped or sharded
    if dist.is_initialized():
        model = distribute(model, strategy, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(steps):
        loss = loss_on_share(model, step, batch * processes, device, rank, processes)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step in (0, steps - 1):
            print(f"Step {step} on {device.type}, {processes} processes: loss {loss.item():.3f}")
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--strategy", choices=["ddp", "fsdp2"], default="ddp")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=8, help="images for each process")
    given, _ = parser.parse_known_args()

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(given.strategy, given.steps, given.batch, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

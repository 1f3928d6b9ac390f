"""RMSNorm from reference to tuned kernels. docs/operators.md explains each step."""

import time

import numpy as np
import torch

import polykern as pk
from polykern import lang as kl
from polykern import testing


def reference(x, weight, *, eps=1e-6):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) * weight


@pk.operator
def rms_norm(x, weight, *, eps=1e-6):
    """Divide each row of x by its root mean square, and multiply it by weight."""
    if x.ndim != 2 or weight.shape != x.shape[1:]:
        raise ValueError(f"rms_norm: needs shapes (N, C) and (C,), got {x.shape}, {weight.shape}")
    if not x.dtype.is_float or not weight.dtype.is_float:
        raise TypeError(f"rms_norm: needs floats, got {x.dtype} and {weight.dtype}")
    return pk.Call(pk.View.dense("y", x.dtype, x.shape, x.order), x=x, weight=weight, eps=eps)


@kl.kernel
def one_row_each(x, weight, y, eps):
    real, (rows, columns) = kl.compute_dtype(x.dtype), x.shape
    for row in kl.each(rows):
        squares = kl.var(kl.zeros(kl.f64))
        for column in kl.loop(columns):
            squares.add(x.load(row, column).to(kl.f64) ** 2)
        scale = kl.rsqrt(squares.get() / columns.to(kl.f64) + eps).to(real)
        for column in kl.loop(columns):
            value = x.load(row, column).to(real) * scale * weight.load(column).to(real)
            y.store(row, column, value.to(y.dtype))


@rms_norm.planner()
def anywhere(call, target):
    kernel = one_row_each(call.x, call.weight, call.outputs, call.eps)
    return pk.Plan([pk.Launch.over(call.x.shape[0], kernel, target)])


@kl.kernel
def vector_rows(x, weight, y, eps, rows_per_task, *, lanes):
    real, (rows, columns) = kl.compute_dtype(x.dtype), x.shape
    first = kl.task_id() * rows_per_task
    for row in kl.loop(first, kl.minimum(first + rows_per_task, rows)):
        squares = kl.var(kl.zeros(real, lanes))
        for span in kl.spans(columns, lanes):
            value = x.load(row, span).to(real)
            squares.set(kl.fma(value, value, squares.get()))
        scale = kl.rsqrt(kl.sum(squares.get()) / columns.to(real) + eps.to(real))
        for span in kl.spans(columns, lanes):
            value = x.load(row, span).to(real) * scale * weight.load(span).to(real)
            y.store(row, span, value.to(y.dtype))


@rms_norm.planner("cpu")
def on_cpu(call, target):
    if not call.x.is_dense(-1):
        return pk.Decline(f"needs dense rows, but the last stride is {call.x.strides[-1]}")
    rows, columns = call.x.shape
    rows_per_task = max(1, 32768 // columns)
    lanes = 4 * target.lanes(kl.compute_dtype(call.x.dtype))
    kernel = vector_rows(call.x, call.weight, call.outputs, call.eps, rows_per_task, lanes=lanes)
    return pk.Plan([pk.Launch(kernel, tasks=-(-rows // rows_per_task))])


@kl.kernel
def block_per_row(x, weight, y, eps, *, lanes):
    real, row, columns = kl.compute_dtype(x.dtype), kl.task_id(), x.shape[1]
    first, step = kl.thread_id() * lanes, kl.thread_count() * lanes
    squares = kl.var(kl.zeros(real, lanes))
    for column in kl.loop(first, columns, step):
        value = x.load(row, column, lanes=lanes).to(real)
        squares.set(kl.fma(value, value, squares.get()))
    scale = kl.rsqrt(kl.block_reduce(kl.sum(squares.get())) / columns.to(real) + eps.to(real))
    for column in kl.loop(first, columns, step):
        value = x.load(row, column, lanes=lanes).to(real) * scale
        y.store(row, column, (value * weight.load(column, lanes=lanes).to(real)).to(y.dtype))


@rms_norm.planner("cuda")
def on_gpu(call, target):
    rows, columns = call.x.shape
    lanes = target.lanes(call.x.dtype)
    if columns % lanes:
        lanes = 1
    views = [view.aligned(lanes) for view in (call.x, call.weight, call.outputs)]
    return pk.Plan([pk.Launch(block_per_row(*views, call.eps, lanes=lanes), rows, threads=256)])


@pk.elementwise
def widened(x):
    return x.to(kl.compute_dtype(x.dtype))


@rms_norm.gradient()
def rms_norm_gradient(backward, dy):
    x, weight, dy = map(widened, (*backward.arguments, dy))
    scale = ((x * x).mean(-1)[:, None] + backward.call.eps) ** -0.5
    normal, pull = x * scale, dy * weight
    dx = scale * (pull - normal * (pull * normal).mean(-1)[:, None])
    return dx, (dy * normal).sum(0)


def sample(draw, size):
    return testing.Case(draw(3, size), draw(size), eps=1e-5)


def microseconds(job, device):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(20):
            job()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 20)
    return min(times) * 1e6


def main():
    checked = testing.check(
        rms_norm, reference, sample, dtypes=["bfloat16"], sizes=[0, 1, 33, 64], gradients=True
    )
    print("Calls that agree with the reference:", checked)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(16384 if device == "cuda" else 32, 4096, dtype=torch.bfloat16, device=device)
    weight = torch.ones_like(x[0])
    print(pk.explain(rms_norm, x, weight))
    ours = microseconds(lambda: rms_norm(x, weight), device)
    theirs = microseconds(lambda: torch.nn.functional.rms_norm(x, [4096], weight, 1e-6), device)
    print(f"{list(x.shape)} bfloat16 on {device}: {ours:.0f} us, and PyTorch {theirs:.0f} us")


if __name__ == "__main__":
    main()

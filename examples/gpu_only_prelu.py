"""A channelwise operator with GPU kernels only: PReLU, its input gradient and its slope gradient.

It imports, compiles and is tested on a machine with no GPU. There is no CPU stub.
"""

import numpy as np

import polykern as pk
from polykern import lang as kl
from polykern import testing

THREADS = 256


def reference(x, slope):
    return np.where(x > 0, x, x * slope[:, None, None])


def check_arguments(name, x, slope):
    if x.ndim != 4 or slope.shape != x.shape[1:2]:
        raise ValueError(f"{name}: needs (N, C, H, W) and (C,), got {x.shape} and {slope.shape}")
    if not x.dtype.is_float or not slope.dtype.is_float:
        raise TypeError(f"{name}: needs floats, got {x.dtype} and {slope.dtype}")


@pk.operator
def prelu(x, slope):
    """x where it is positive, and elsewhere x times its channel's slope."""
    check_arguments("prelu", x, slope)
    return pk.Call(pk.View.dense("y", x.dtype, x.shape, x.order), x=x, slope=slope)


@pk.operator
def prelu_backward(dy, x, slope):
    """The gradients of `prelu`: (dx, dslope)."""
    check_arguments("prelu_backward", x, slope)
    if dy.shape != x.shape:
        raise ValueError(f"prelu_backward: dy must have x's shape {x.shape}, got {dy.shape}")
    dx = pk.View.dense("dx", x.dtype, x.shape, x.order)
    return pk.Call((dx, pk.View.dense("dslope", slope.dtype, slope.shape)), dy=dy, x=x, slope=slope)


@prelu.gradient()
def prelu_gradient(backward, dy):
    return prelu_backward(dy, *backward.arguments)


@kl.kernel
def forward_kernel(x, slope, y, size):
    real = kl.compute_dtype(x.dtype)
    for item in kl.each(size):
        at = kl.unravel(item, *x.shape)
        value = x.load(*at).to(real)
        y.store(*at, kl.where(value > 0, value, value * slope.load(at[1]).to(real)).to(y.dtype))


@kl.kernel
def backward_kernel(dy, x, slope, dx, dslope):
    """A block has one channel, so its threads can add up the slope's gradient in a fixed order."""
    real, channel = kl.compute_dtype(x.dtype), kl.task_id()
    batch, _, height, width = x.shape
    own_slope, total = slope.load(channel).to(real), kl.var(kl.zeros(real))
    for item in kl.loop(kl.thread_id(), batch * height * width, kl.thread_count()):
        image, row, column = kl.unravel(item, batch, height, width)
        at = image, channel, row, column
        value, gradient = x.load(*at).to(real), dy.load(*at).to(real)
        dx.store(*at, kl.where(value > 0, gradient, gradient * own_slope).to(dx.dtype))
        total.add(kl.where(value > 0, 0, gradient * value))
    dslope.store(channel, kl.block_reduce(total.get()).to(dslope.dtype), mask=kl.thread_id() == 0)


@prelu.planner("cuda")
def plan_forward(call, target):
    kernel = forward_kernel(call.x, call.slope, call.outputs, call.x.size)
    return pk.Plan([pk.Launch.over(call.x.size, kernel, target)])


@prelu_backward.planner("cuda")
def plan_backward(call, target):
    kernel = backward_kernel(call.dy, call.x, call.slope, *call.outputs)
    return pk.Plan([pk.Launch(kernel, tasks=call.x.shape[1], threads=THREADS)])


def sample(draw, size):
    return draw(2, 3, 2, size), draw(3)


def main():
    print("Devices:", prelu.devices)
    try:
        prelu(np.ones((1, 3, 2, 2)), np.ones(3))
    except pk.NoKernelError as error:
        print("On a CPU array:", error)
    checked = testing.check(prelu, reference, sample, gradients=True)
    print("Calls that agree with the reference:", checked)


if __name__ == "__main__":
    main()

"""An operator that uses the whole protocol: saved outputs, a written buffer, and a number."""

import polykern as pk
from polykern import lang as kl
from polykern.runtime.operators import OneCall


def reference(x, weight, rate):
    """Gives y and the mean, for PyTorch or JAX."""
    return 2.0 ** (x * weight * rate), x.mean()


def _declare(x, weight, rate, running=None):
    y, mean = pk.View.dense("y", x.dtype, x.shape), pk.View.dense("mean", x.dtype, ())
    return pk.Call((mean, y, running), arguments=(x, weight, rate))


@kl.kernel
def _forward_kernel(x, weight, rate, mean, y, running):
    for _ in kl.each(1):
        total = kl.var(kl.zeros(x.dtype))
        for at in kl.loop(x.shape[0]):
            total.add(x.load(at) / x.shape[0].to(x.dtype))
            y.store(at, kl.exp2(x.load(at) * weight.load(at) * rate.to(x.dtype)))
        mean.store(total.get())
        if running is not None:
            running.store(0, (running.load(0) + total.get()) / 2)


def _plan(call, target):
    return pk.Plan([pk.Launch.over(1, _forward_kernel(*call.arguments, *call.outputs), target)])


@pk.elementwise
def _slopes(dy, x, weight, rate, y):
    pull = dy * y * rate * 0.6931471805599453
    return pull * weight, pull * x


def _rule(backward, dy):
    assert backward.outputs[0] is None
    return _slopes(dy, *backward.arguments[:3], backward.outputs[1])


def _made(name, rule):
    op = pk.Operator(_declare, name=name, listed=False)
    op.planner()(_plan)
    op.gradient(saves=("x", "weight", "rate"), outputs=[1], no_gradient=[0, 2])(rule)
    return op


def _plan_slopes(call, target):
    return pk.Plan(
        [pk.Launch.over(call.size, _slopes_kernel(call.arguments, call.outputs), target)]
    )


@kl.kernel
def _slopes_kernel(arguments, outputs):
    dy, x, weight, rate, y = arguments
    for at in kl.each(x.shape[0]):
        found = _slopes(dy.load(at), x.load(at), weight.load(at), rate.to(x.dtype), y.load(at))
        for output, value in zip(outputs, found, strict=True):
            output.store(at, value)


def _declare_slopes(dy, x, weight, rate, y):
    outputs = tuple(pk.View.dense(name, x.dtype, x.shape) for name in ("dx", "dw"))
    return pk.Call(outputs, arguments=(dy, x, weight, rate, y), size=x.size)


slopes = pk.Operator(_declare_slopes, listed=False)
slopes.planner()(_plan_slopes)
by_rule = _made("by_rule", _rule)
by_one_call = _made("by_one_call", OneCall(slopes, lambda backward: {}))

"""Fit the cost model of a family of depthwise kernels to this GPU, and print its table `COSTS`.

    python tools/fit_depthwise_costs.py sliding

The score is the geometric mean of the times of the plans that the model chooses. One constant at
a time is scaled up and down, and a change is kept if it improves the score by more than the noise.
"""

import argparse
import functools
import importlib
import statistics

import torch

import polykern as pk
from polykern.bench.timing import graph_time
from polykern.runtime import frontend

_FACTORS = 0.5, 0.8, 1.25, 2
_NOISE = 0.005

# The shape of x, the filter's side, the stride, the dilation, and whether channels are last.
_MOBILE = [(128, 32, 112, 112), (64, 144, 56, 56), (32, 240, 28, 28), (128, 672, 14, 14)]
LAYERS = {
    "sliding": [
        (shape, side, stride, 1, last)
        for shape in _MOBILE
        for side, stride, last in [(3, 1, True), (3, 2, True), (5, 2, True), (3, 1, False)]
    ],
    "mma_patches": [(shape, side, 1, 1, True) for shape in _MOBILE for side in (5, 7)],
    "dilated": [
        ((16, channels, size, size), 3, 1, dilation, False)
        for channels, size, dilation in [(2048, 33, 12), (960, 33, 2), (320, 65, 24), (512, 17, 6)]
    ],
    "long_filters": [
        ((32, 256, length), taps, 1, 1, False) for length in (300, 800, 4000) for taps in (127, 513)
    ],
}


def passes(shape, side, stride, dilation, last):
    """The forward and the backward call of one layer."""
    make = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x = make(shape).contiguous(memory_format=torch.channels_last) if last else make(shape)
    weight = make(shape[1], 1, *[side] * (len(shape) - 2))
    options = {"stride": stride, "dilation": dilation, "padding": "same"}
    forward = functools.partial(pk.depthwise_conv, x, weight, **options)
    return forward, functools.partial(pk.depthwise_conv_backward, forward(), x, weight, **options)


def score(calls, times) -> float:
    """`times` remembers each plan's microseconds, so that only a new choice is timed."""
    frontend.forget_calls()
    found = []
    for call in calls:
        launches = [each for choice in pk.explain(call).choices for each in choice.plan.launches]
        key = repr([(n.kernel.arguments, n.kernel.constants, n.tasks, n.threads) for n in launches])
        if key not in times:
            times[key] = graph_time([call] * 4)
        found.append(times[key])
    return statistics.geometric_mean(found)


def fit(costs, measure) -> tuple[float, float]:
    """Changes `costs` in place. Gives the score before and after."""
    first = best = measure()
    start = None
    while best != start:
        start = best
        for name in costs:
            kept = present = costs[name]
            for factor in _FACTORS:
                costs[name] = present * factor
                if (found := measure()) < best * (1 - _NOISE):
                    best, kept = found, costs[name]
            costs[name] = kept
    return first, best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("family", choices=LAYERS)
    family = parser.parse_args().family
    module = "costs" if family == "sliding" else "planner"
    costs = importlib.import_module(f"polykern.ops.depthwise.gpu.{family}.{module}").COSTS
    calls = [call for layer in LAYERS[family] for call in passes(*layer)]
    first, best = fit(costs, functools.partial(score, calls, {}))
    print(f"COSTS = {costs}")
    print(f"{first:.1f} us became {best:.1f} us on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()

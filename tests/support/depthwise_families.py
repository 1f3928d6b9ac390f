"""A small layer for each depthwise schedule, with ragged edges, to test contracts on."""

from typing import NamedTuple

import pytest

from polykern.core.dtypes import bf16, f16, f32
from tests.conftest import get_engine
from tests.support.depthwise_layers import make_layer
from tests.support.processes import LONG


class Layer(NamedTuple):
    kernels: str
    """What the names of its kernels begin with."""
    shape: tuple
    kernel: tuple
    dtype: object
    layout: str
    options: dict

    def arrays(self):
        """dy, x, weight and bias."""
        layouts = (self.layout,) * 2
        return make_layer(self.shape, self.kernel, self.dtype, layouts, **self.options)

    @property
    def family(self):
        return self.kernels.removesuffix("_buffered")

    @property
    def geometry(self):
        return {name: value for name, value in self.options.items() if name != "multiplier"}


SAME = {"padding": "same"}
STRIDED = SAME | {"stride": 2}
ON_A_CPU = {
    "channel_vectors": ((2, 19, 5, 11), (3, 3), f32, "channels", SAME),
    "channel_vectors, in pairs": ((2, 63, 3, 9), (3, 3), bf16, "channels", STRIDED),
    "channel_vectors_buffered": ((2, 19, 6, 9), (5, 5), f32, "channels", SAME),
    "channel_vectors_buffered, planes": (
        (2, 9, 5, 11),
        (3, 3),
        f32,
        "planes",
        STRIDED | {"multiplier": 2},
    ),
    "row_vectors": ((2, 4, 9, 35), (3, 3), f16, "planes", SAME),
    "tap_vectors": ((2, 4, 45), (19,), f32, "planes", {"stride": 10, "padding": 4}),
    "general": (
        (2, 4, 11, 20),
        (2, 2),
        f32,
        "planes",
        {"stride": 9, "padding": 1, "multiplier": 2},
    ),
}
ON_A_GPU = {
    "sliding": ((3, 12, 9, 8), (3, 3), bf16, "channels", SAME),
    "sliding, strided": ((3, 6, 9, 11), (3, 3), f32, "channels", STRIDED | {"multiplier": 2}),
    "sliding, planes": ((2, 4, 9, 16), (3, 3), f32, "planes", SAME),
    "sliding_buffered": ((3, 8, 5, 10), (2, 3), f32, "planes", SAME),
    "dilated": ((2, 8, 9, 11), (3, 3), bf16, "planes", {"padding": 4, "dilation": 4}),
    "long_filters": ((2, 4, 300), (131,), f32, "planes", STRIDED),
    "large_filters": ((2, 5, 9, 10), (13, 11), f32, "channels", SAME),
    "mma_toeplitz": ((2, 6, 9, 10), (7, 7), f16, "channels", SAME),
    "mma_toeplitz, planes": ((2, 4, 9, 18), (7, 7), bf16, "planes", SAME),
    "mma_patches": ((3, 48, 9, 11), (5, 5), bf16, "channels", SAME),
}
LAYERS = {name: Layer(name.split(",")[0], *row) for name, row in (ON_A_CPU | ON_A_GPU).items()}


def every_schedule(names=LAYERS):
    """Parametrises a test by `engine` and `layer`."""
    cases = []
    for name in names:
        for engine in ["cpu"] if name in ON_A_CPU else ["interpreter:sm_90", "gpu"]:
            marks = pytest.mark.gpu if engine == "gpu" else pytest.mark.standalone
            cases += [
                pytest.param(get_engine(engine), LAYERS[name], id=f"{name}-{engine}", marks=marks)
            ]
    return pytest.mark.parametrize(("engine", "layer"), cases)


def sharing(cases, step, label):
    """Pairs of an engine's name and a case. The CPU compiles slowly, so gets one in `step`."""
    pairs = [("cpu", case) for case in cases[:: 1 if LONG else step]]
    pairs += [(name, case) for name in ("interpreter:sm_90", "gpu") for case in cases]
    return [
        pytest.param(
            name, case, id=f"{name}-{label(case)}", marks=[pytest.mark.gpu] * (name == "gpu")
        )
        for name, case in pairs
    ]

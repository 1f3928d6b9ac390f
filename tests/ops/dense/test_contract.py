"""Every family of dense kernels gives the same results with every kind of stage."""

import pytest

from polykern import lang as kl
from tests.support.dense_calls import (
    AFTER,
    BEFORE,
    dense_layer,
    judge_of_layer,
    layer_call,
    random_layer,
)
from tests.support.processes import seeds

pytestmark = pytest.mark.standalone

# x's shape, the features, and any taps and stride. All leave tails of pixels and channels.
LAYERS = {
    "widening": ((2, 24, 5, 7), 72),
    "narrowing": ((2, 72, 5, 7), 24),
    "stem": ((2, 3, 9, 11), 24, 3, 2),
    "gate": ((5, 24, 1, 1), 8),
    "odd": ((2, 3, 2, 3), 5),
    "odd stem": ((2, 3, 5, 4), 5, 3, 2),
}


@pytest.mark.parametrize(("before", "after"), [*zip(BEFORE, reversed(AFTER), strict=True)])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_stage(engine, layer, before, after):
    case = layer_call(kl.bf16, *LAYERS[layer], before=before, after=after)
    judge_of_layer(case)(engine(dense_layer, *case.arguments, **case.options))


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_random_layers(engine, seed):
    case = random_layer(seed)
    judge_of_layer(case)(engine(dense_layer, *case.arguments, **case.options))

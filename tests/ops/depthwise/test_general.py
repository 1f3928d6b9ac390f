"""The kernels of last resort, which visit only the taps that meet a pixel."""

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.conftest import GPU, get_engine
from tests.support.depthwise_layers import check_layer, pairs


@pytest.mark.parametrize("name", ["cpu", "interpreter:sm_90", GPU])
@settings(max_examples=20)
@given(
    size=st.tuples(st.integers(1, 9), st.sampled_from([1, 37, 2400])),
    kernel=pairs([1, 2, 3]),
    stride=st.tuples(st.sampled_from([1, 2, 4, 6]), st.sampled_from([33, 36])),
    dilation=pairs([1, 2, 3, 4, 7, 9]),
    padding=st.tuples(pairs([0, 1, 11]), pairs([0, 5, 80])),
    layout=st.sampled_from(["planes", "channels"]),
)
def test_any_stride_and_dilation_match_the_reference(
    name, size, kernel, stride, dilation, padding, layout
):
    axes = zip(size, kernel, dilation, padding, strict=True)
    assume(all(side + sum(pads) > (taps - 1) * gap for side, taps, gap, pads in axes))
    assume(name == "cpu" or size[0] * size[1] < 5000)
    geometry = {"stride": stride, "dilation": dilation, "padding": padding}
    choices = check_layer(
        get_engine(name), (1, 2, *size), kernel, layouts=(layout,) * 2, **geometry
    )
    assert all(choice.general for choice in choices)

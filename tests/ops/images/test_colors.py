"""Colour jitter against torchvision's on Pillow images."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional

import polykern as pk
from polykern import testing
from polykern.runtime import hooks
from tests.support.image_references import IMAGENET, noise

NAMES = ["brightness", "contrast", "saturation", "hue"]
STEPS = st.one_of(
    st.tuples(st.sampled_from(NAMES[:3]), st.floats(0, 3)),
    st.tuples(st.just("hue"), st.floats(-0.5, 0.5)),
)
COLOR = [
    [("hue", -0.3), ("contrast", 1.7), ("saturation", 0.4), ("brightness", 1.2)],
    [],
    [("contrast", 0.3), ("brightness", 2.0), ("contrast", 1.9)],
]


def _adjusted(image, steps):
    picture = Image.fromarray(image.squeeze(2) if image.shape[2] == 1 else image)
    for name, factor in steps:
        picture = getattr(functional, f"adjust_{name}")(picture, factor)
    return functional.pil_to_tensor(picture)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def hardware(request):
    return testing.Engine(request.param)


@settings(max_examples=50)
@given(st.lists(st.lists(STEPS, max_size=5), min_size=2, max_size=2), st.integers(1, 99))
def test_any_steps_in_any_order(hardware, color, width):
    batch = noise(2, 37, width, 3, seed=width)
    result = hardware(pk.preprocess, batch, (37, width), color=color, method=0, dtype="uint8")
    np.testing.assert_array_equal(result, [*map(_adjusted, batch, color)])


def test_a_hue_of_many_colours(hardware):
    """Every colour on a GPU, and a sample of them on a CPU."""
    codes = np.arange(0, 1 << 24, 1 if hardware.device == "cuda" else 31, dtype="<u4")
    image = codes.view(np.uint8).reshape(1, -1, 4)[..., :3].copy()
    color = [("hue", 0.13), ("contrast", 1.0)]
    result = hardware(pk.preprocess, [image], 1, color=color, method=0, dtype="uint8")
    assert np.array_equal(result[0], _adjusted(image, color))


@pytest.mark.parametrize(("channels", "size"), [(3, (6, 10)), (1, (5, 7))])
def test_colours_come_between_the_resize_and_the_normalising(engine, channels, size):
    images = [noise(9 + n, 14, channels, seed=n) for n in range(3)]
    statistics = {name: values[:channels] for name, values in IMAGENET.items()}
    options = {"flip": True, "method": "nearest", "channels_last": True, **statistics}
    pixels = map(_adjusted, [pk.resize(x, size, method="nearest")[:, ::-1] for x in images], COLOR)
    expected = functional.normalize(torch.stack([*pixels]) / 255, **statistics)
    table = np.full((3, 4, 2), -1.0)
    for row, steps in zip(table, COLOR, strict=True):
        for place, (name, factor) in enumerate(steps):
            row[place] = NAMES.index(name), factor
    for color in COLOR, table:
        result = engine(pk.preprocess, images, size, color=color, **options)
        np.testing.assert_array_equal(result, expected)
        assert result.transpose(0, 2, 3, 1).flags.c_contiguous


def test_more_images_take_no_more_launches():
    def launches(count):
        choices = []
        with hooks.observe_calls(choices.append):
            pk.preprocess([noise(9, 9, 3)] * count, 4, color=COLOR[0], method=0, dtype="uint8")
        return sum(len(choice.plan.launches) for choice in choices)

    assert launches(1) == launches(40) == 4

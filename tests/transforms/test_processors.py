"""Preprocess.from_transformers against that library's Pillow processors."""

import functools

import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from polykern.transforms import Preprocess
from tests.support.image_references import INSTALLED, noise

CROP = {"height": 21, "width": 24}
PROCESSORS = {
    "ViT": ("ViT", {"size": CROP}),
    "CLIP": ("CLIP", {"size": {"shortest_edge": 21}, "crop_size": CROP}),
    "DINOv2": ("Bit", {"size": {"shortest_edge": 32}, "crop_size": CROP}),
    "ConvNeXt": ("ConvNext", {"size": {"shortest_edge": 28}}),
    "DETR": ("Detr", {"size": {"shortest_edge": 30, "longest_edge": 50}}),
    "DETR, padded": (
        "Detr",
        {"size": {"max_height": 30, "max_width": 41}, "pad_size": {"height": 32, "width": 41}},
    ),
}


@functools.cache
def _pair(name):
    family, options = PROCESSORS[name]
    processor = getattr(transformers, f"{family}ImageProcessorPil")(**options)
    return processor, Preprocess.from_transformers(processor, convention=INSTALLED)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PROCESSORS)
@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(16, 300), st.integers(16, 300)), min_size=2, max_size=2))
@example([(427, 640), (108, 192)])
def test_the_bits_of_the_processor(device, name, shapes):
    pictures, (theirs, ours) = [Image.fromarray(noise(*each, 3)) for each in shapes], _pair(name)
    expected = theirs(pictures, return_tensors="pt")
    for images in pictures, [pil_to_tensor(picture).to(device) for picture in pictures]:
        assert torch.equal(ours(images).cpu(), expected["pixel_values"])
        if "pixel_mask" in expected:
            assert torch.equal(ours.pixel_mask(images).cpu(), expected["pixel_mask"])


@pytest.mark.parametrize("mode", ["RGBA", "LA", "L", "P"])
def test_other_modes_are_converted_as_the_processor_does(mode):
    picture, (theirs, ours) = Image.fromarray(noise(30, 40, 4)).convert(mode), _pair("CLIP")
    assert torch.equal(ours(picture), theirs(picture, return_tensors="pt")["pixel_values"][0])


def test_the_torchvision_back_end_s_settings_serve_too():
    for name in "ConvNeXt", "DETR":
        family, options = PROCESSORS[name]
        processor = getattr(transformers, f"{family}ImageProcessor")(**options)
        found = Preprocess.from_transformers(processor, convention=INSTALLED)
        assert vars(found) == vars(_pair(name)[1])


def test_steps_that_cannot_be_done_are_refused_by_name():
    class Mirroring(transformers.ViTImageProcessorPil):
        def resize(self, *arguments, **options):
            return super().resize(*arguments, **options)[..., ::-1]

    with pytest.raises(ValueError, match="has do_flip_channel_order"):
        Preprocess.from_transformers(transformers.MobileViTImageProcessorPil())
    with pytest.raises(ValueError, match="Mirroring has its own resize"):
        Preprocess.from_transformers(Mirroring())
    with pytest.raises(ValueError, match="VitMatteImageProcessorPil has its own preprocess"):
        Preprocess.from_transformers(transformers.VitMatteImageProcessorPil())
    with pytest.raises(TypeError, match="needs a transformers image processor, got str"):
        Preprocess.from_transformers("google/vit-base-patch16-224")

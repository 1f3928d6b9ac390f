"""Augment: the draws and bits of torchvision and timm, collating, and pickles."""

import collections
import pickle
import random

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

import polykern as pk
from polykern.transforms import Augment, Preprocess, collate
from tests.support import paths
from tests.support.image_references import IMAGENET, INSTALLED, noise

CONFIG = {"input_size": (3, 24, 20), "interpolation": "bicubic", **IMAGENET}
SHAPES = st.lists(st.tuples(st.integers(8, 200), st.integers(8, 200)), min_size=1, max_size=5)
SEEDS = st.integers(0, 1 << 32)


def _pictures(shapes):
    return [Image.fromarray(noise(*shape, 3, seed=sum(shape))) for shape in shapes]


def _seeded(seed, call):
    """The result, and what each generator gives next."""
    random.seed(seed)
    torch.manual_seed(seed)
    return call().cpu(), random.random(), torch.rand(2)


def _assert_same_bits(ours, theirs, shapes, seed, device):
    pictures = _pictures(shapes)
    expected = _seeded(seed, lambda: torch.stack([*map(theirs, pictures)]))
    tensors = [transforms.PILToTensor()(picture).to(device) for picture in pictures]
    for call in (
        lambda: torch.stack([*map(ours, pictures)]),
        lambda: ours(tensors),
        lambda: ours(collate(pictures).to(device)),
    ):
        torch.testing.assert_close(_seeded(seed, call), expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=25)
@given(SHAPES, SEEDS, st.sampled_from([(0.4, 0.4, 0.4, 0.1), (0, (0.5, 2), 0, 0.5), None]))
def test_one_seed_gives_torchvision_s_bits(device, shapes, seed, jitter):
    cutting = {"scale": (0.3, 1.2), "ratio": (0.5, 1.5)}
    steps = [transforms.RandomResizedCrop(20, **cutting), transforms.RandomHorizontalFlip(0.3)]
    steps += [transforms.ColorJitter(*jitter)] if jitter else []
    theirs = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(**IMAGENET)])
    ours = Augment(20, flip=0.3, color_jitter=jitter, convention=INSTALLED, **cutting, **IMAGENET)
    _assert_same_bits(ours, theirs, shapes, seed, device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=25)
@given(
    SHAPES,
    SEEDS,
    st.sampled_from(
        [
            {},
            {"color_jitter": 0.0, "hflip": 0.0, "scale": (0.9, 1.0)},
            {"color_jitter": (0.3, 0.2, 0.1, 0.2), "color_jitter_prob": 0.6, "grayscale_prob": 0.3},
        ]
    ),
)
def test_one_seed_gives_timm_s_bits(device, shapes, seed, changes):
    theirs = timm.data.create_transform(**CONFIG, is_training=True, **changes)
    ours = Augment.from_timm(CONFIG, convention=INSTALLED, **changes)
    _assert_same_bits(ours, theirs, shapes, seed, device)


@pytest.mark.parametrize(
    "changes",
    [
        {"input_size": 16},
        {"input_size": (3, 12, 30), "interpolation": "bilinear"},
        {"normalize": False},
        {"use_prefetcher": True},
    ],
)
@pytest.mark.parametrize("kind", [Augment, Preprocess])
def test_timm_s_arguments_count_as_keywords_and_in_the_config(kind, changes):
    (picture,) = _pictures([(40, 50)])
    theirs = timm.data.create_transform(**CONFIG | changes, is_training=kind is Augment)
    expected = _seeded(1, lambda: theirs(picture))[0]
    for config, keywords in (CONFIG, changes), (CONFIG | changes, {}):
        ours = kind.from_timm(config, convention=INSTALLED, **keywords)
        found = _seeded(1, lambda ours=ours: ours(picture))[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="cannot do naflex=True"):
        kind.from_timm(CONFIG | {"naflex": True})


def test_a_written_jitter_replaces_the_config_s():
    config = CONFIG | {"color_jitter": 0.25}
    assert Augment.from_timm(config).color_jitter[0] == (0.75, 1.25)
    assert Augment.from_timm(config, 0.4).color_jitter[0] == (0.6, 1.4)


def test_uint8_is_the_pixels_that_would_be_normalised():
    (picture,) = _pictures([(40, 50)])
    pixels, whole = (
        _seeded(1, lambda dtype=dtype: Augment.from_timm(CONFIG, dtype=dtype)(picture))[0]
        for dtype in ("uint8", "float32")
    )
    assert torch.equal(transforms.Normalize(**IMAGENET)(pixels / 255), whole)


def test_workers_collate_and_the_trainer_augments(device):
    pictures = [*_pictures([(9, 30), (31, 7)]), Image.new("I;16", (8, 8), 257 * 5)]
    dataset = [(picture, label) for label, picture in enumerate(pictures)]
    options = {"collate_fn": collate, "pin_memory": device == "cuda", "timeout": 120}
    ((images, labels),) = DataLoader(dataset, 3, num_workers=1, **options)
    assert (labels.tolist(), len(images)) == ([0, 1, 2], 3)
    assert device == "cpu" or images.data.is_pinned()
    assert torch.equal(images[1], transforms.PILToTensor()(pictures[1]))
    assert [*images][2].unique().tolist() == [5]
    images = images.to(device, non_blocking=True)
    assert torch.equal(Preprocess((4, 5))(images), Preprocess((4, 5))([*images]))
    assert torch.equal(
        pk.letterbox(images, 8)[0], pk.letterbox([*images], 8, data_format="channels_first")[0]
    )


def test_collated_images_are_sliced_and_their_mode_is_checked():
    pictures = _pictures([(9, 30), (31, 7), (5, 5)])
    transform = Preprocess((4, 5))
    assert torch.equal(transform(collate(pictures, "rgb")[1:]), transform(pictures[1:]))
    with pytest.raises(ValueError, match="collate: mode must be"):
        collate(pictures, "BGR")


def test_collate_takes_dictionaries_and_names_a_bad_image():
    batch = collate([{"label": n, "image": noise(4 + n, 5)} for n in range(2)])
    assert (batch["label"].tolist(), batch["image"][1].shape) == ([0, 1], (1, 5, 5))
    sample = collections.namedtuple("Sample", "image label")(noise(4, 5), 7)
    assert collate([sample]).label.tolist() == [7]
    for bad in noise(4, 5), np.zeros((4, 5, 3)), Image.new("F", (2, 2)), noise(3, 20, 30):
        with pytest.raises((TypeError, ValueError), match="image 1"):
            collate([noise(4, 5, 3), bad])


def test_a_pickle_holds_plain_values_and_the_first_format_opens():
    transform = Augment.from_timm(CONFIG, (0.3, 0.2, 0.1, 0.2), mean=np.float32([1, 2, 3]))
    assert b"numpy" not in pickle.dumps(transform)
    assert b"polykern.transforms." not in pickle.dumps(transform)
    stored = pickle.loads((paths.DATA / "images/augment-1.pickle").read_bytes())
    results = [_seeded(0, lambda t=t: t(noise(80, 90, 3))) for t in (stored, transform)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auto_augment": "rand-m9", "re_prob": 0.2}, "auto_augment='rand-m9', re_prob=0.2"),
        ({"interpolation": "random"}, "interpolation='random'"),
        ({"train_crop_mode": "rkrc"}, "train_crop_mode='rkrc'"),
        ({"scale": (1, 0.5)}, "scale must be"),
        ({"ratio": (0, 1)}, "ratio must be"),
        ({"flip": 2}, "flip must be a chance"),
        ({"color_jitter": -0.1}, "range of brightness"),
        ({"color_jitter": {"hue": 0.7}}, "range of hue"),
        ({"color_jitter": {"gamma": 0.7}}, "color_jitter must be"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        Augment.from_timm(CONFIG, **options)


def test_a_pillow_image_that_cannot_be_augmented_is_told_what_to_write():
    with pytest.raises(ValueError, match=r"Augment: float32 .* write pixel_scale=1"):
        Augment(8)(Image.new("F", (9, 9)))
    with pytest.raises(ValueError, match="Augment: color needs grey or RGB images, got mode HSV"):
        Augment(8, color_jitter=0.4)(Image.new("HSV", (9, 9)))

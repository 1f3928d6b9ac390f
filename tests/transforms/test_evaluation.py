"""The transform: timm's pixels and logits, pickles, and DataLoader workers."""

import pickle

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from skimage import data
from torch.utils.data import DataLoader
from torchvision import datasets, transforms, tv_tensors

from polykern.torch import freeze
from polykern.transforms import Preprocess
from tests.support import paths
from tests.support.image_references import IMAGENET, INSTALLED, noise
from tests.support.processes import LONG

CONFIG = {"input_size": (3, 64, 64), "interpolation": "bicubic", "crop_pct": 0.9, **IMAGENET}


def _photos():
    return [Image.fromarray(photo()) for photo in (data.chelsea, data.coffee, data.camera)]


def test_a_pretrained_model_gives_the_same_labels_and_logits():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        logits = model(Preprocess.from_timm(model, convention=INSTALLED)(_photos()))
        expected = model(torch.stack([theirs(photo.convert("RGB")) for photo in _photos()]))
    assert torch.equal(logits, expected)
    assert logits.argmax(1).tolist() == [285, 967, 872]
    batch = Preprocess.from_timm(model)(_photos())
    assert freeze(model, batch)(batch).argmax(1).tolist() == [285, 967, 872]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"crop_pct": 1.15, "crop_border_pixels": 7},
        {"crop_pct": 1.15, "crop_mode": "squash", "input_size": (3, 33, 40)},
        {"crop_mode": "squash", "interpolation": "box"},
        {"crop_mode": "border", "crop_pct": 1.0, "interpolation": "lanczos"},
        {"crop_mode": "border", "input_size": (3, 61, 40), "interpolation": "nearest"},
        {"input_size": (3, 48, 90), "interpolation": "bilinear"},
    ],
)
def test_every_timm_crop_mode_has_timm_s_bits(device, changes):
    pictures = [photo.convert("RGB") for photo in _photos()]
    theirs = timm.data.create_transform(**CONFIG | changes)
    expected = torch.stack([theirs(picture) for picture in pictures])
    ours = Preprocess.from_timm(CONFIG | changes, convention=INSTALLED)
    tensors = [transforms.PILToTensor()(picture).to(device) for picture in pictures]
    assert torch.equal(ours(pictures), expected)
    assert torch.equal(ours(tensors).cpu(), expected)
    assert torch.equal(ours(tensors[0][None]).cpu(), expected[:1])
    assert torch.equal(ours(np.asarray(pictures[1])), expected[1])


def test_the_result_s_dtype_and_layout():
    batch = noise(2, 30, 40, 3)
    result = Preprocess(16, crop=16, dtype=torch.bfloat16, channels_last=True)(batch)
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(result, Preprocess(16, crop=16)(batch).bfloat16())


@pytest.mark.parametrize("start", ["fork", *["spawn"] * LONG])
def test_in_dataloader_workers(start):
    steps = transforms.Compose([transforms.Pad(2), Preprocess(40, crop=32, **IMAGENET)])
    dataset = datasets.FakeData(4, (3, 600, 700), transform=steps)
    expected = torch.stack([dataset[i][0] for i in range(4)])  # so that threads precede the fork
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=start, timeout=120)
    assert torch.equal(torch.cat([images for images, _ in loader]), expected)


def test_pickles_hold_plain_values_and_old_ones_open():
    transform = Preprocess.from_timm(CONFIG, dtype=torch.float16, mean=np.float32([1, 2, 3]))
    assert b"polykern.ops" not in pickle.dumps(transform)
    assert b"numpy" not in pickle.dumps(transform)
    for version in range(1, Preprocess.FORMAT + 1):
        stored = pickle.loads((paths.DATA / f"images/transform-{version}.pickle").read_bytes())
        assert torch.equal(stored(noise(80, 90, 3)), transform(noise(80, 90, 3)))


def test_a_pickle_of_format_1_keeps_its_results_for_what_has_since_changed():
    stored = pickle.loads((paths.DATA / "images/transform-1-one-mean.pickle").read_bytes())
    for transform in stored, pickle.loads(pickle.dumps(stored)):
        grey = Image.new("L", (5, 5), 51)
        assert torch.equal(transform(grey), torch.full((3, 2, 3), 0.2))
        assert torch.equal(transform((grey, grey.convert("F"))), torch.full((2, 3, 2, 3), 0.2))
        assert transform(torch.zeros(20, 30, 3, dtype=torch.uint8)).shape == (20, 2, 3)
        tagged = tv_tensors.Image(grey.convert("RGB"))
        assert torch.equal(transform((tagged, tagged)), torch.full((2, 3, 2, 3), 0.2))


def test_a_pickle_of_a_later_format_is_refused():
    with pytest.raises(ValueError, match="later polykern, in format 99"):
        Preprocess.__new__(Preprocess).__setstate__({"format": 99})


def test_grey_stays_grey_unless_there_are_three_means():
    grey, config = _photos()[2], CONFIG | {"input_size": (1, 64, 64), "mean": [0.5], "std": [0.2]}
    expected = timm.data.create_transform(**config)(grey)
    for image in grey, grey.convert("RGB"), np.asarray(grey):
        assert torch.equal(Preprocess.from_timm(config, convention=INSTALLED)(image), expected)
    model = timm.create_model("test_resnet", in_chans=1)
    for transform in Preprocess(8, mean=0.5), Preprocess.from_timm(model):
        assert len(transform(grey)) == 1
    assert len(Preprocess(8, **IMAGENET)(grey)) == 3


def test_torchvision_s_names_of_methods():
    modes = transforms.InterpolationMode
    methods = [Preprocess(8, method=mode).method for mode in (modes.BICUBIC, modes.BOX)]
    assert methods == ["bicubic", "area"]


def test_mistakes_are_refused():
    image, covering = noise(20, 30, 3), Preprocess((8, 8), crop=8, fit="cover")
    for images, message in (
        ([image, image[:0]], "image 1"),
        ([image, image[..., :1]], "image 1"),
        ([], "empty"),
    ):
        with pytest.raises(ValueError, match=message):
            covering(images)
    with pytest.raises(ValueError, match="differ in length"):
        Preprocess(8, mean=(1, 2), std=(1, 2, 3))
    with pytest.raises(ValueError, match="std must be finite and not zero"):
        Preprocess(8, std=0)
    with pytest.raises(ValueError, match="needs a size of"):
        Preprocess(8, fit="cover")
    with pytest.raises(ValueError, match="lacks input_size"):
        Preprocess.from_timm({"interpolation": "bicubic", **IMAGENET})
    for images in torch.tensor(image), [torch.tensor(image)], image.transpose(2, 0, 1):
        with pytest.raises(ValueError, match="would be read as"):
            Preprocess(8)(images)
    with pytest.raises(TypeError, match=r"must be uint8, got torch\.float32"):
        Preprocess(8)(torch.zeros(3, 9, 9))

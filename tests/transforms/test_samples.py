"""The transforms inside torchvision's v2 Compose, on images with labels, masks and boxes."""

import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

from polykern.transforms import Augment, Preprocess
from tests.support.image_references import IMAGENET, INSTALLED, noise

PICTURE = Image.fromarray(noise(40, 61, 3))
MASK = tv_tensors.Mask(noise(40, 61))
BOXES = tv_tensors.BoundingBoxes([[3.0, 4, 50, 30]], format="XYXY", canvas_size=(40, 61))
OPTIONS = {"convention": INSTALLED, **IMAGENET}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            Preprocess(20, crop=(22, 17), pad=True, **OPTIONS),
            [v2.Resize(20), v2.CenterCrop((22, 17))],
        ),
        (
            Augment(16, flip=1, color_jitter=0.4, **OPTIONS),
            [v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(1), v2.ColorJitter(0.4, 0.4, 0.4)],
        ),
    ],
)
def test_a_sample_is_treated_as_v2_does(ours, theirs):
    finish = [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, True)]
    stock = v2.Compose([v2.RandomVerticalFlip(), *theirs, *finish, v2.Normalize(**IMAGENET)])
    fused = v2.Compose([v2.RandomVerticalFlip(), ours])
    target = {"masks": MASK, "boxes": BOXES, "labels": torch.tensor([3])}
    for inputs in [PICTURE], [PICTURE, 7], [(PICTURE, MASK)], [PICTURE, target]:
        torch.manual_seed(1)
        expected = stock(*inputs)
        torch.manual_seed(1)
        torch.testing.assert_close(fused(*inputs), expected, rtol=0, atol=1e-6)


def test_a_video_s_frames_are_augmented_alike():
    frame = v2.functional.pil_to_tensor(PICTURE)
    video = Augment(16, color_jitter=0.4, **OPTIONS)(tv_tensors.Video(frame.expand(2, -1, -1, -1)))
    assert type(video) is tv_tensors.Video
    assert torch.equal(video[0], video[1])


def test_what_may_be_a_mask_or_a_batch_is_refused():
    tensor = v2.functional.pil_to_tensor(PICTURE)
    for sample in (
        (PICTURE, PICTURE.convert("L")),
        (tensor, tensor[0].long()),
        (tensor, tensor[:, 1:]),
    ):
        with pytest.raises(TypeError, match="a batch as a list, and wrap a mask"):
            Preprocess(8)(sample)
    with pytest.raises(TypeError, match="this has a Mask"):
        Preprocess(8)([tensor, MASK])


@pytest.mark.parametrize("transform", [Preprocess(8, crop=8), Augment(8)])
def test_an_annotation_of_another_size_is_refused(transform):
    swapped = tv_tensors.BoundingBoxes([[0, 0, 2, 2]], format="xyxy", canvas_size=PICTURE.size)
    for annotation in tv_tensors.Mask(MASK[..., ::2, ::2]), swapped:
        with pytest.raises(ValueError, match=f"but its {type(annotation).__name__} has"):
            transform(PICTURE, annotation)

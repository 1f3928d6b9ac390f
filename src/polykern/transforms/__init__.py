"""`preprocess` as a step of a torchvision, timm or transformers pipeline."""

from polykern.core import extras

extras.require("torch", "torch", __name__)

from polykern.transforms.collating import PackedImages, collate
from polykern.transforms.evaluation import Preprocess
from polykern.transforms.training import Augment

__all__ = ["Augment", "PackedImages", "Preprocess", "collate"]

# Pickles name these classes, so they must not depend on which file holds them.
Augment.__module__ = Preprocess.__module__ = __name__

"""Fine-tune a timm model on a folder of photos that has a subfolder for each class.

    pip install '.[torch]' timm   # in a clone; add the extra cuda for a GPU
    python examples/finetune.py PHOTOS --model efficientnet_b0 --output tuned.pt

The DataLoader's workers only decode. The photos reach the device in one copy, whatever their sizes,
and are augmented there. A tenth of them are kept back, to measure the accuracy after each epoch.
"""

import argparse
import contextlib
import os
import sys
import time
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from rich.progress import track
from torch.utils.data import DataLoader, random_split
from torchvision.datasets import ImageFolder

from polykern.transforms import Augment, Preprocess, collate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def read_photo(path):
    """In its own mode: `collate` converts it, and keeps the range of a 16-bit one."""
    try:
        with Image.open(path) as image:
            image.load()
    except Exception as error:  # Pillow's decoders raise many kinds, and few name the file
        raise OSError(f"cannot read {path}: {error}") from None
    if image.mode in ("I", "F"):
        raise OSError(f"{path} has 32-bit pixels, of no fixed range; save it with 8 or 16 bits")
    with contextlib.suppress(Exception):  # damaged metadata leaves the pixels usable
        ImageOps.exif_transpose(image, in_place=True)
    return image


class Photos(ImageFolder):
    """Hidden files and folders, such as macOS's ._NAME.jpg, are not photos or classes."""

    def __init__(self, root):
        self.passed_over = []
        super().__init__(root, loader=read_photo, is_valid_file=self.is_photo)

    def find_classes(self, directory):
        names = [name for name in super().find_classes(directory)[0] if not name.startswith(".")]
        return names, {name: number for number, name in enumerate(names)}

    def is_photo(self, name):
        path = Path(name).relative_to(self.root)
        if any(part.startswith(".") for part in path.parts):
            return False
        kind = Image.registered_extensions().get(path.suffix.lower())
        if kind not in (*Image.OPEN, "MPO"):  # JPEG's reader opens those
            self.passed_over.append(path)
            return False
        return True


def loader(photos, arguments, training):
    return DataLoader(
        photos,
        min(arguments.batch_size, len(photos)),
        shuffle=training,
        drop_last=training,
        collate_fn=collate,
        num_workers=arguments.workers,
        persistent_workers=arguments.workers > 0,
        pin_memory=DEVICE == "cuda",
    )


def mixed_precision():
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def train(model, augment, batches, optimizer, schedule):
    """Gives the mean loss, and the number of photos."""
    model.train()
    total, seen = torch.zeros((), device=DEVICE), 0
    for photos, labels in batches:
        x = augment(photos.to(DEVICE, non_blocking=True))
        with mixed_precision():
            loss = torch.nn.functional.cross_entropy(model(x), labels.to(DEVICE, non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        total, seen = total + loss.detach() * len(labels), seen + len(labels)
    return total.item() / seen, seen


@torch.no_grad()
def accuracy(model, preprocess, batches):
    model.eval()
    right = 0
    for photos, labels in batches:
        with mixed_precision():
            logits = model(preprocess(photos.to(DEVICE, non_blocking=True)))
        right += (logits.argmax(1).cpu() == labels).sum().item()
    return right / len(batches.dataset)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path, help="a folder with a subfolder for each class")
    parser.add_argument("--model", default="efficientnet_b0", help="a name that timm knows")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128 if DEVICE == "cuda" else 16)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--workers", type=int, default=min((os.cpu_count() or 1) - 1, 12))
    parser.add_argument("--output", type=Path, help="a new file for the weights and the classes")
    arguments = parser.parse_args()
    if min(arguments.epochs, arguments.batch_size) < 1 or arguments.workers < 0:
        parser.error("--epochs and --batch-size must be at least 1, and --workers at least 0")
    if (output := arguments.output) and (output.exists() or not output.parent.is_dir()):
        parser.error(f"{output} must be a new file in a folder that exists")
    try:
        folder = Photos(arguments.photos)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if others := folder.passed_over:
        print(f"Pillow has no reader for {len(others)} files, such as {others[0]}", file=sys.stderr)
    if len(folder) < 3:
        parser.error(f"{arguments.photos} must hold at least three photos")

    torch.manual_seed(0)
    kept = max(len(folder) // 10, 1)
    training, validation = random_split(folder, [len(folder) - kept, kept])
    training, validation = loader(training, arguments, True), loader(validation, arguments, False)
    model = timm.create_model(
        arguments.model, arguments.pretrained, num_classes=len(folder.classes)
    )
    model.to(DEVICE, memory_format=torch.channels_last)
    form = {"dtype": "bfloat16" if DEVICE == "cuda" else "float32", "channels_last": True}
    augment, preprocess = Augment.from_timm(model, **form), Preprocess.from_timm(model, **form)
    compiled = torch.compile(model, backend="polykern", mode="reduce-overhead")
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, fused=True)
    steps = arguments.epochs * len(training)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    for epoch in range(1, arguments.epochs + 1):
        start, batches = time.perf_counter(), track(training, f"Epoch {epoch}", transient=True)
        loss, seen = train(compiled, augment, batches, optimizer, schedule)
        rate = seen / (time.perf_counter() - start)
        score = accuracy(compiled, preprocess, validation)
        print(f"Epoch {epoch}: loss {loss:.3f}, accuracy {score:.1%}, {rate:.0f} photos a second")
    if output:
        torch.save({"classes": folder.classes, "weights": model.state_dict()}, output)


if __name__ == "__main__":
    main()

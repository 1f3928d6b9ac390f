"""Preprocess a folder of photos for a network, on a Dask cluster, with a progress bar.

    pip install . pillow 'dask[distributed]'   # in a clone
    python examples/dask_preprocess.py PHOTOS OUTPUT

OUTPUT gets batch-00000.npz and so on, each with `pixels` (N, 3, crop, crop) and their `names`.
A file that cannot be read is reported and left out. For many machines, give `Client` your
scheduler's address in place of the LocalCluster; both folders must then be on a shared disk.
"""

import argparse
import contextlib
import sys
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, as_completed
from PIL import Image, ImageOps
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import polykern as pk

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def find_photos(folder):
    suffixes = Image.registered_extensions()
    readable = {*Image.OPEN, "MPO"}  # JPEG's reader opens those
    paths = (path for path in folder.rglob("*") if suffixes.get(path.suffix.lower()) in readable)
    return sorted(str(path.relative_to(folder)) for path in paths if not path.is_dir())


def read_photo(path):
    with Image.open(path) as image:
        image.load()
    with contextlib.suppress(Exception):  # damaged metadata leaves the pixels usable
        ImageOps.exif_transpose(image, in_place=True)
    return image


def preprocess_batch(folder, names, destination, size, crop):
    """Runs on a worker. Saves the photos that it can read, and gives the reason for each other."""
    pk.set_num_threads(1)  # Dask already has a worker on each core
    pixels, unreadable = {}, {}
    for name in names:
        try:
            photo = read_photo(folder / name)
            pixels[name] = pk.preprocess(photo, size, crop=crop, mean=MEAN, std=STD)
        except Exception as error:  # Pillow's decoders raise many kinds
            unreadable[name] = str(error) or type(error).__name__
    if pixels:
        np.savez(destination, pixels=np.stack([*pixels.values()]), names=[*pixels])
    return unreadable


def preprocess_folder(client, names, arguments):
    """Gives the reason for each photo that was left out."""
    folder, output = arguments.photos.resolve(), arguments.output.resolve()
    counts, unreadable = {}, {}
    for number, start in enumerate(range(0, len(names), arguments.batch)):
        batch, file = names[start : start + arguments.batch], output / f"batch-{number:05}.npz"
        job = client.submit(preprocess_batch, folder, batch, file, arguments.size, arguments.crop)
        counts[job] = len(batch)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        bar = progress.add_task("Preprocessing", total=len(names))
        for job in as_completed(counts):
            unreadable |= job.result()
            progress.advance(bar, counts[job])
    return unreadable


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("photos", type=Path, help="a folder, searched with its subfolders")
    parser.add_argument("output", type=Path, help="a folder for the batches")
    parser.add_argument("--size", type=positive, default=256, help="the shorter side, resized")
    parser.add_argument("--crop", type=positive, default=224, help="the side of the centre kept")
    parser.add_argument("--batch", type=positive, default=64, help="photos to a file")
    parser.add_argument("--workers", type=positive, help="processes (default: one for each core)")
    arguments = parser.parse_args()
    if arguments.crop > arguments.size:
        parser.error(f"--crop must be at most --size {arguments.size}, got {arguments.crop}")
    names = find_photos(arguments.photos)
    if not names:
        parser.error(f"there are no photos in {arguments.photos}")
    if any(arguments.output.glob("batch-*.npz")):
        parser.error(f"{arguments.output} already holds batches; name another folder")
    arguments.output.mkdir(parents=True, exist_ok=True)

    cluster = LocalCluster(
        n_workers=arguments.workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # With no dashboard the scheduler would still take port 8787, for its health check.
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        unreadable = preprocess_folder(client, names, arguments)
    for name, reason in sorted(unreadable.items()):
        print(f"Left out {name}: {reason}", file=sys.stderr)
    print(f"Saved {len(names) - len(unreadable)} of {len(names)} photos in {arguments.output}")
    return 1 if len(unreadable) == len(names) else 0


if __name__ == "__main__":
    sys.exit(main())

"""Draws options.png: one photo under each option of preprocess and letterbox."""

from pathlib import Path

import matplotlib.pyplot as plt
from skimage import data

import polykern as pk

PHOTO, SIZE = data.chelsea(), (128, 128)
OPTIONS = {
    "size=(128, 128)": {},
    "size=128, crop=128": {"size": 128, "crop": 128},
    "a box, flip=True": {"boxes": (60, 100, 220, 260), "flip": True},
    "a box that overhangs, fill": {"boxes": (-70, 200, 320, 320), "fill": (70, 110, 170)},
    "letterbox": None,
    "brightness 1.5": {"color": [("brightness", 1.5)]},
    "contrast 2.0": {"color": [("contrast", 2.0)]},
    "saturation 0.2": {"color": [("saturation", 0.2)]},
    "hue 0.25": {"color": [("hue", 0.25)]},
    'fit="cover", center=False': {"fit": "cover", "crop": 128, "center": False},
}


def main():
    figure, axes = plt.subplots(2, 5, figsize=(9, 4.1), layout="constrained")
    for axis, (title, options) in zip(axes.flat, OPTIONS.items(), strict=True):
        if options is None:
            pixels, _, _ = pk.letterbox(PHOTO, SIZE, dtype="uint8")
        else:
            pixels = pk.preprocess(PHOTO, **{"size": SIZE, **options}, dtype="uint8")
        axis.imshow(pixels.transpose(1, 2, 0))
        axis.set_title(title, fontsize=9)
        axis.set_axis_off()
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=80)


if __name__ == "__main__":
    main()

"""Draws conventions.png beside this file. It needs Pillow and scikit-image."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from skimage import data

import polykern as pk

CONVENTIONS = ("pillow", "pillow12", "opencv", "corners")
CELL, GAP, TEXT = 192, 12, 22


def examples():
    """An image, and the size to give it."""
    radii = np.hypot(*np.mgrid[-192:192, -192:192])
    rings = (127.5 + 127.5 * np.cos(radii**2 / 170)).astype(np.uint8)
    colours = [[220, 50, 47], [250, 250, 240], [38, 100, 210], [20, 20, 20]]
    squares = np.array(colours, np.uint8)[np.add.outer(np.arange(4), 2 * np.arange(4)) * 3 // 2 % 4]
    return [
        (data.coffee()[8:392, 100:484], (64, 64)),
        (np.dstack([rings] * 3), (64, 64)),
        (squares, (24, 24)),
        (data.chelsea()[:288, 160:304], (48, 96)),
    ]


def main():
    rows, font = examples(), ImageFont.load_default(15)
    width = (CELL + GAP) * (len(CONVENTIONS) + 1) + GAP
    sheet = Image.new("RGB", (width, (CELL + TEXT + GAP) * len(rows) + TEXT + GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for row, (image, size) in enumerate(rows):
        results = [pk.resize(image, size, convention=name) for name in CONVENTIONS]
        errors = [abs(result.astype(int) - results[0]).max() for result in results[1:]]
        captions = ["{} x {}".format(*shape[:2]) for shape in (image.shape, size)]
        captions += [f"differs by up to {error}" if error else "the same" for error in errors]
        top = TEXT + GAP + row * (CELL + TEXT + GAP)
        for column, (pixels, caption) in enumerate(zip([image, *results], captions, strict=True)):
            left, zoom = GAP + column * (CELL + GAP), CELL / max(pixels.shape[:2])
            shown = [round(side * zoom) for side in pixels.shape[:2]]
            method = "nearest" if zoom >= 1 else "lanczos"
            sheet.paste(Image.fromarray(pk.resize(pixels, shown, method=method)), (left, top))
            pen.text((left, top + CELL + 3), caption, "black", font)
    for column, title in enumerate(["source", *(f'"{name}"' for name in CONVENTIONS)]):
        pen.text((GAP + column * (CELL + GAP), GAP), title, "black", font)
    sheet.save(Path(__file__).with_suffix(".png"), optimize=True)


if __name__ == "__main__":
    main()

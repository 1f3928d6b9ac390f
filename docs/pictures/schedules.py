"""Draws the pictures of docs/schedules.md: python docs/pictures/schedules.py"""

from pathlib import Path

CELL = 14
INK, EMPTY, READ, HELD, TAP, OTHER = (
    "#24292f",
    "#f6f8fa",
    "#a8d1f0",
    "#f5a742",
    "#8fd19e",
    "#d0d7de",
)


class Picture:
    def __init__(self, name, height=150):
        self.name, self.height, self.parts = name, height, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{self.height}" '
            f'font-family="sans-serif" font-size="12" fill="{INK}" text-anchor="middle">'
        )
        lines = head, f'<rect width="640" height="{self.height}" fill="#fff"/>', *self.parts
        path = Path(__file__).with_suffix("") / f"{self.name}.svg"
        path.write_text("\n".join([*lines, "</svg>\n"]))

    def box(self, x, y, width, height, fill, stroke="none"):
        size = f'width="{width}" height="{height}"'
        self.parts.append(f'<rect x="{x}" y="{y}" {size} fill="{fill}" stroke="{stroke}"/>')

    def path(self, moves, stroke=INK):
        self.parts.append(f'<path d="{moves}" fill="none" stroke="{stroke}"/>')

    def text(self, x, y, words):
        for number, line in enumerate(words.split("|")):
            self.parts.append(f'<text x="{x}" y="{y + 14 * number}">{line}</text>')

    def grid(self, x, y, rows, columns, label, *areas, layers=1):
        """Each area is a colour, its first row and column, and its rows and columns."""
        width, height = columns * CELL, rows * CELL
        for back in reversed(range(layers)):
            self.box(x + 3 * back, y - 3 * back, width, height, EMPTY, "#8c959f")
        for fill, row, column, down, across in areas:
            self.box(x + column * CELL, y + row * CELL, across * CELL, down * CELL, fill)
        lines = [f"M{x} {y + row * CELL}h{width}" for row in range(rows + 1)]
        lines += [f"M{x + column * CELL} {y}v{height}" for column in range(columns + 1)]
        self.path("".join(lines), "#8c959f")
        self.text(x + width // 2, y + height + 16, label)

    def arrow(self, x, y, length, label=""):
        self.path(f"M{x} {y}h{length}l-6 -4m6 4l-6 4")
        self.text(x + length // 2, y - 8, label)

    def arrow_down(self, x, y, length):
        self.path(f"M{x} {y}v{length}l-4 -6m4 6l4 -6")


with Picture("stages", 130) as p:
    steps = ("x", READ), ("before", TAP), ("pad with|zeros", EMPTY), ("filter,|add bias", EMPTY)
    for at, (name, fill) in enumerate([*steps, ("after", TAP)]):
        p.box(16 + 106 * at, 25, 76, 40, fill, "#8c959f")
        p.text(54 + 106 * at, 42 if "|" in name else 49, name)
        p.arrow(96 + 106 * at, 45, 22)
    p.box(546, 25, 76, 40, HELD, "#8c959f")
    p.text(584, 42, "y, and|its sums")
    p.text(160, 88, "Reader:|a scale, a shift,|an activation")
    p.text(478, 88, "Writer:|the same, or a residual,|or a slope")

with Picture("channel_vectors") as p:
    p.grid(30, 30, 5, 12, "x, read in place", (READ, 1, 1, 3, 9), layers=6)
    p.arrow(230, 62, 150, "3x3 vectors of taps")
    p.grid(400, 30, 5, 12, "y: 7 vectors in registers", (HELD, 2, 2, 1, 7), layers=6)
    p.text(320, 140, "Each cell is one vector of channels.")

with Picture("channel_vectors_buffered") as p:
    p.grid(20, 25, 6, 8, "x: one new row", (READ, 4, 0, 1, 8), layers=6)
    p.arrow(156, 64, 62, "copy")
    p.grid(
        228,
        30,
        5,
        12,
        "a ring of padded rows,|on the stack",
        (OTHER, 0, 0, 5, 12),
        (READ, 0, 2, 5, 8),
    )
    p.arrow(406, 64, 62, "5x5")
    p.grid(478, 25, 6, 8, "y: 7 to 16 vectors", (HELD, 2, 0, 1, 7), layers=6)

with Picture("row_vectors", 170) as p:
    p.grid(
        30,
        14,
        9,
        14,
        "a padded band of one plane",
        (OTHER, 0, 0, 9, 14),
        (EMPTY, 0, 1, 9, 12),
        (READ, 0, 0, 9, 10),
    )
    p.arrow(245, 77, 130, "broadcast taps")
    p.grid(400, 28, 7, 12, "y: each row is one vector", (HELD, 0, 0, 7, 8))

with Picture("tap_vectors", 130) as p:
    p.grid(20, 20, 1, 28, "x", (READ, 0, 6, 1, 16))
    p.grid(104, 70, 1, 16, "the filter, as two vectors", (TAP, 0, 0, 1, 16))
    p.path("M216 66v22")
    p.arrow(350, 77, 130, "add up the lanes")
    p.grid(500, 70, 1, 7, "y", (HELD, 0, 2, 1, 1))

with Picture("sliding", 170) as p:
    p.grid(30, 14, 9, 14, "x", (OTHER, 0, 3, 4, 6), (READ, 4, 3, 1, 6), (TAP, 5, 3, 2, 6))
    p.text(300, 46, "already read")
    p.text(300, 81, "this step's row")
    p.text(300, 102, "loads in flight")
    p.grid(
        390,
        14,
        9,
        14,
        "y: three unfinished rows, in registers",
        (OTHER, 0, 4, 3, 4),
        (HELD, 3, 4, 3, 4),
    )
    p.arrow_down(605, 40, 70)

with Picture("sliding_buffered") as p:
    p.grid(
        20,
        50,
        1,
        12,
        "x: several small planes,|one after another",
        (READ, 0, 0, 1, 6),
        (OTHER, 0, 6, 1, 6),
    )
    p.arrow(198, 57, 84, "cp.async")
    p.grid(292, 14, 7, 7, "shared memory", (READ, 0, 0, 7, 7), layers=3)
    p.arrow(408, 57, 84, "slide")
    p.grid(502, 14, 7, 7, "y: a strip a thread", (HELD, 2, 0, 3, 7), layers=3)

with Picture("dilated", 170) as p:
    taps = [(READ, row, column, 1, 1) for row in (1, 4, 7) for column in (2, 5, 8)]
    p.grid(40, 14, 9, 12, "a plane of x, in shared memory", *taps)
    p.arrow(240, 77, 140, "dilation 3")
    p.grid(410, 14, 9, 12, "y: one thread's comb", *[(HELD, row, 5, 1, 1) for row in (1, 4, 7)])

with Picture("long_filters", 150) as p:
    p.grid(20, 14, 1, 26, "x: what this piece needs, in shared memory", (READ, 0, 6, 1, 15))
    p.grid(20, 60, 1, 16, "the filter, 128 taps at a time", (OTHER, 0, 0, 1, 4), (TAP, 0, 4, 1, 4))
    p.arrow(290, 67, 100, "accumulate")
    p.grid(
        410,
        60,
        1,
        14,
        "y: a warp's segment,|4 or 12 results a thread",
        (OTHER, 0, 1, 1, 12),
        (HELD, 0, 5, 1, 4),
    )

with Picture("large_filters", 170) as p:
    p.grid(
        20, 14, 9, 17, "a padded tile, in shared memory", (OTHER, 1, 0, 7, 14), (READ, 3, 0, 1, 14)
    )
    p.grid(285, 56, 1, 7, "one row of the|filter at a time", (TAP, 0, 0, 1, 7))
    p.arrow(395, 63, 40)
    p.grid(450, 35, 5, 11, "y: 16 pixels a thread", (HELD, 1, 0, 1, 8))

with Picture("mma_toeplitz", 190) as p:
    p.grid(14, 20, 9, 11, "x: a window in each row", (READ, 0, 0, 9, 11))
    p.text(195, 87, "@")
    band = [(TAP, column, column, 5, 1) for column in range(7)]
    p.grid(222, 6, 11, 7, "a row of the filter, banded", *band)
    p.text(345, 87, "=")
    p.grid(370, 20, 9, 7, "added to y", (HELD, 0, 0, 9, 7))
    p.text(555, 70, "one mma is|16x16 @ 16x8")

with Picture("mma_patches", 190) as p:
    images = [(READ, 5 * row, 5 * column, 4, 4) for row in range(2) for column in range(4)]
    p.grid(
        20, 14, 9, 19, "the batch as one image; gaps are the padding", *images, (HELD, 2, 0, 2, 12)
    )
    p.path("M20 14h168v126h-168z")
    p.arrow_down(300, 40, 70)
    patches = [(HELD if at % 2 else TAP, 0, 2 * at, 2, 2) for at in range(6)]
    p.grid(
        380,
        50,
        2,
        12,
        "a step: two rows of a strip, in 2x2 patches|of two channels, one for each row of an mma",
        *patches,
        layers=2,
    )

"""Reading image files as people really save them."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

from polykern.cli import photos

GREYS = np.linspace(0, 255, 16 * 24).round().astype(np.uint8).reshape(16, 24)
COLOURS = np.stack([GREYS, GREYS[::-1], GREYS[:, ::-1]], axis=-1)
FOUR_COLOURS = COLOURS // 128 * 255
DEEP = GREYS.astype(np.uint16) * 257


def coloured(mode, pixels=COLOURS):
    return Image.fromarray(pixels).convert(mode)


def palette_with_transparency():
    image = coloured("P", FOUR_COLOURS)
    image.info["transparency"] = bytes([128] * 256)
    return image


@pytest.mark.parametrize(
    ("name", "mode", "image", "expected"),
    [
        ("a.png", "1", coloured("1", GREYS // 128 * 255), GREYS // 128 * 255),
        ("a.png", "L", Image.fromarray(GREYS), GREYS),
        ("a.png", "LA", coloured("LA", GREYS), GREYS),
        ("a.gif", "P", coloured("P", FOUR_COLOURS), FOUR_COLOURS),
        ("a.png", "P", palette_with_transparency(), FOUR_COLOURS),
        ("a.png", "RGBA", coloured("RGBA"), COLOURS),
        ("a.tif", "CMYK", coloured("CMYK"), COLOURS),
        ("a.png", "I;16", Image.fromarray(DEEP), GREYS),
        ("a.tif", "I;16B", Image.fromarray(DEEP.astype(">u2")), GREYS),
        ("a.pgm", "I", Image.fromarray(DEEP), GREYS),
        ("a.tif", "I", Image.fromarray(GREYS.astype(np.int32)), GREYS),
        ("a.tif", "F", Image.fromarray(GREYS / np.float32(255)), GREYS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_gives_the_picture_in_rgb(name, mode, image, expected, tmp_path):
    image.save(tmp_path / name)
    photo = photos.read(tmp_path / name)
    assert (photo.stored_as.partition(",")[0], photo.image.mode) == (f"24x16 {mode}", "RGB")
    expected = np.broadcast_to(expected.reshape(16, 24, -1), COLOURS.shape)
    np.testing.assert_array_equal(np.asarray(photo.image), expected)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.webp"])
def test_a_rotated_photo_is_turned_upright(name, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(COLOURS)).save(tmp_path / name, exif=exif, quality=100, subsampling=0)
    pixels = np.asarray(photos.read(tmp_path / name).image)
    assert np.abs(pixels.astype(int) - COLOURS).mean() < 4


def _exif(*entries):
    """A block of (tag, type, count, four bytes of value), however wrong their types."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + packed + bytes(4)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
@pytest.mark.parametrize(
    ("exif", "size"),
    [
        (_exif((0x112, 3, 1, b"\6"), (0x11A, 2, 3, b"72"), (0x11B, 2, 3, b"72")), (16, 24)),
        (_exif((0x112, 3, 1, b"\6"), (0x11A, 2, 4, b"dpi"), (0x128, 3, 1, b"\2")), (16, 24)),
        (_exif((0x112, 2, 4, b"top")), (24, 16)),
        (_exif((0x112, 3, 2, b"\1\0\6")), (24, 16)),
        (b"Exif\0\0junk, and no directory", (24, 16)),
        (b"Exif\0\0II*\0\xff\xff", (24, 16)),
    ],
    ids=range(6),
)
def test_damaged_metadata_costs_only_what_cannot_be_read(name, exif, size, tmp_path):
    Image.fromarray(COLOURS).save(tmp_path / name, exif=exif)
    assert photos.read(tmp_path / name).image.size == size


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_fewer_bits_in_sixteen_get_their_own_range(bits, tmp_path):
    white = (1 << bits) - 1
    Image.fromarray(np.rint(GREYS / 255 * white).astype(np.uint16)).save(tmp_path / "a.tif")
    photo = photos.read(tmp_path / "a.tif")
    np.testing.assert_array_equal(np.asarray(photo.image)[..., 0], GREYS)
    assert photo.stored_as == f"24x16 I;16, from 0 to {white}"


def test_files_that_cannot_be_used_are_named(tmp_path, capsys):
    Image.fromarray(COLOURS).save(tmp_path / "a.png")
    (tmp_path / "b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Image.new("L", (40000, 1)).save(tmp_path / "c.png")
    Image.new("L", (2, 900)).save(tmp_path / "d.png")
    assert len(photos.gather([tmp_path], 8)[0]) == 1
    warnings = " ".join(capsys.readouterr().err.split())
    for message in "b.HEIC: it is in no image format", "c.png: it is 40000x1", "d.png: it is 2x900":
        assert message in warnings

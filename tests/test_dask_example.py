"""The Dask example, on a cluster of two processes."""

import subprocess
import sys

import numpy as np
from PIL import Image

from tests.support import paths

EXAMPLE = paths.ROOT / "examples" / "dask_preprocess.py"
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
ORIENTATION, UPSIDE_DOWN = 0x0112, 3


def run(*arguments):
    command = [sys.executable, EXAMPLE, *arguments, "--size=8", "--crop=8", "--batch=2"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_it_saves_what_it_can_read_and_names_the_rest(tmp_path):
    photos, output, rng = tmp_path / "photos", tmp_path / "output", np.random.default_rng(0)
    (photos / "more").mkdir(parents=True)
    sides = {"c.png": 20, "d.PNG": 9, "more/grey.png": 31, "turned.png": 12}
    images = {
        n: Image.fromarray(rng.integers(0, 256, (s, s, 3), np.uint8)) for n, s in sides.items()
    }
    images["more/grey.png"] = images["more/grey.png"].convert("L")
    for name, image in images.items():
        exif = Image.Exif()
        exif[ORIENTATION] = UPSIDE_DOWN if name == "turned.png" else 1
        image.save(photos / name, exif=exif)
    images["turned.png"] = images["turned.png"].rotate(180)
    (photos / "a.jpg").write_text("not a photo")
    (photos / "b.png").write_bytes((photos / "c.png").read_bytes()[:200])
    (photos / "gone.jpg").symlink_to(photos / "nowhere")
    (photos / "notes.txt").write_text("ignored")

    result = run(photos, output, "--workers=2")
    assert (result.returncode, result.stdout) == (0, f"Saved 4 of 7 photos in {output}\n")
    assert "7/7" in result.stderr
    assert all(f"Left out {name}: " in result.stderr for name in ("a.jpg", "b.png", "gone.jpg"))
    saved = {}
    for file in output.iterdir():
        with np.load(file) as batch:
            saved |= dict(zip(batch["names"], batch["pixels"], strict=True))
    assert set(saved) == set(images)
    for name, image in images.items():
        pixels = np.asarray(image.convert("RGB").resize((8, 8), Image.BILINEAR))
        expected = ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1)
        np.testing.assert_allclose(saved[name], expected, atol=1e-6)

    again = run(photos, output)
    assert (again.returncode, "already holds batches" in again.stderr) == (2, True)

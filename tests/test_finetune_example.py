"""The fine-tuning example, on a tiny model and photos of two colours."""

import re
import runpy
import sys

import pytest
import timm
import torch
from PIL import ExifTags, Image

from tests.support import paths, small_models
from tests.support.processes import LONG

EXAMPLE = str(paths.ROOT / "examples" / "finetune.py")


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments), "--workers=0"])
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_it_learns_and_saves(tmp_path, monkeypatch, capsys):
    for colour, mode in ("red", "RGB"), ("blue", "P"):
        (tmp_path / colour).mkdir()
        for n in range(9):
            Image.new("RGB", (40 + n, 50), colour).convert(mode).save(
                tmp_path / colour / f"{n}.png"
            )
    model = small_models.mobile()
    model.pretrained_cfg = {"input_size": (3, 32, 32)}
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    if not LONG:  # the back end has its own tests
        monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    output = tmp_path / "tuned.pt"
    run(
        monkeypatch,
        tmp_path,
        "--epochs=12",
        "--batch-size=8",
        "--learning-rate=0.05",
        "--output",
        output,
    )
    losses = [*map(float, re.findall(r"loss ([\d.]+)", printed := capsys.readouterr().out))]
    assert losses[-1] < losses[0] / 3
    assert "accuracy 100.0%" in printed.splitlines()[-1]
    assert torch.load(output)["classes"] == ["blue", "red"]
    with pytest.raises(SystemExit):
        run(monkeypatch, tmp_path, "--output", output)
    assert "must be a new file" in capsys.readouterr().err


def test_it_reads_a_folder_as_people_keep_it(tmp_path):
    for name in "cats", ".ipynb_checkpoints":
        (tmp_path / name).mkdir()
    photo, sideways = Image.new("RGB", (8, 6)), Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    photo.save(tmp_path / "cats/a.JFIF", exif=sideways)
    photo.save(tmp_path / "cats/b.png", exif=b"Exif\0\0damaged")
    photo.convert("F").save(tmp_path / "cats/c.tif")
    photo.save(tmp_path / "cats/e.mpo", save_all=True, append_images=[photo])
    for name in "._a.jpg", "d.heic":
        (tmp_path / "cats" / name).write_bytes(bytes(20))
    folder = runpy.run_path(EXAMPLE)["Photos"](tmp_path)
    assert (folder.classes, len(folder)) == (["cats"], 4)
    assert [path.name for path in folder.passed_over] == ["d.heic"]
    assert [folder[at][0].size for at in (0, 1, 3)] == [(6, 8), (8, 6), (8, 6)]
    with pytest.raises(OSError, match=r"c\.tif has 32-bit"):
        folder[2]

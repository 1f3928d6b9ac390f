"""transformers, unmodified, on the stand-in. A model's code looks for it once, when imported."""

import subprocess
import sys
import types

from polykern.causal_conv1d import install
from tests.support import paths


def test_the_real_package_stays(monkeypatch):
    monkeypatch.setitem(sys.modules, "causal_conv1d", real := types.ModuleType("causal_conv1d"))
    assert install() is False
    assert sys.modules["causal_conv1d"] is real


def test_models_train_on_packed_sequences_and_generate(device):
    command = [sys.executable, "-m", "tests.support.stand_in_models", device]
    done = subprocess.run(command, cwd=paths.ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("generates") == done.stdout.count("trains") == 3

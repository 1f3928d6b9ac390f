"""Builds the sdist and the wheel, and uses the package as a user would, away from the checkout.

Run it with the development environment's Python: `make package`. PyTorch and the test tools are
borrowed from that environment, since installing them again would take minutes. The arguments go to
pytest, which runs on the oldest version of each dependency that pyproject.toml allows.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# On a smaller batch the last norms see two values, and even stock's 16-bit gradients are noise.
MAIN_JOB = ("compare", "mobilenetv2_050", "--device", "cpu", "--image-size", "64", "-b", "4")

BARE_USE = """
import importlib, importlib.util
import ml_dtypes, numpy as np, polykern as pk

assert not any(map(importlib.util.find_spec, ("torch", "jax", "cuda", "pyopencl", "PIL")))
x = np.ones((1, 2, 4, 4), ml_dtypes.bfloat16)
assert pk.depthwise_conv(x, np.ones((2, 1, 3, 3), np.float32)).tolist() == [[[[9, 9]] * 2] * 2]
assert pk.preprocess(np.full((1, 9, 9, 3), 255, np.uint8), 4).tolist() == [[[[1] * 4] * 4] * 3]
assert pk.repeats_to_index(np.array([2, 0, 1])).tolist() == [0, 0, 2]
assert pk.categorical(np.array([0.0, 1.0]), seed=0).tolist() == [1]
assert pk.logical_not(np.array([0.0, 2.0])).tolist() == [True, False]
for module, extra in {"torch": "torch", "transforms": "torch", "flax": "flax"}.items():
    try:
        importlib.import_module(f"polykern.{module}")
    except ImportError as error:
        assert f"polykern[{extra}]" in str(error), error
    else:
        raise AssertionError(module)
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"

    def install(self, *requirements):
        quiet = "--quiet", "--disable-pip-version-check", "--no-compile"
        run(sys.executable, "-m", "pip", "--python", self.python, "install", *quiet, *requirements)

    def borrow_the_rest(self):
        """Its own packages still come first, and the checkout stays off the path."""
        (packages,) = self.folder.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run_command(self, *arguments):
        found = output(self.python, "-c", "import polykern; print(polykern.__file__)")
        assert found.startswith(str(self.folder)), found
        run(self.folder / "bin" / "polykern", *arguments)


def run(*command):
    print("+", " ".join(map(str, command)).partition("\n")[0], flush=True)
    subprocess.run(command, check=True)


def output(*command):
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, text=True, check=False, **merged).stdout


def build(folder):
    """The wheel is built from the sdist, which shows that the sdist is whole."""
    run(sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("polykern/")}
    source = ROOT / "src"
    files = (path for path in source.rglob("*") if path.suffix in (".py", ".pyi", ".typed"))
    assert packed == {str(path.relative_to(source)) for path in files}
    assert "polykern/py.typed" in packed
    return wheel


def oldest_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [requirement.replace(">=", "==") for requirement in project["dependencies"]]


def check_wheel(folder, pytest_arguments):
    bare = Environment(folder / "from-wheel")
    bare.install(build(folder / "dist"), *oldest_dependencies())
    run(bare.python, "-c", BARE_USE)
    assert "polykern[bench]" in output(bare.python, "-m", "polykern", "compare")
    assert "cuda extra" in output(bare.python, "-m", "polykern", "info")
    bare.borrow_the_rest()
    bare.run_command(*MAIN_JOB)
    for name in ("tests", "docs", "examples", "tools"):
        # Tests that run meanwhile make and rename files of bytecode.
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    run(bare.python, "-m", "pytest", "-q", "-n", "2", "-m", "not gpu", *pytest_arguments)


def check_git_url(folder):
    cloned = Environment(folder / "from-git")
    cloned.borrow_the_rest()
    cloned.install("--ignore-installed", "--no-deps", f"git+{ROOT.as_uri()}")
    cloned.run_command("info")


def main():
    with tempfile.TemporaryDirectory(prefix="polykern-package-") as name:
        folder = Path(name).resolve()
        os.chdir(folder)
        os.environ |= {"POLYKERN_CACHE_DIR": str(folder / "cache"), "OMP_WAIT_POLICY": "PASSIVE"}
        check_wheel(folder, sys.argv[1:])
        check_git_url(folder)


if __name__ == "__main__":
    main()

"""`polykern compile`, and starting from the cache that it fills."""

import json
import stat
import sys

import pytest

from polykern.backends import ahead
from polykern.backends.cpu import machines
from polykern.backends.cuda import images
from polykern.runtime import cache
from polykern.runtime.operators import REGISTRY
from polykern.testing import samples
from tests.support.command_runner import run
from tests.support.processes import in_new_process

MODELS = """
import torch
from torch import nn

class Mixer(nn.Module):
    '''The last layer's gradient arrives channels-last, whatever the layout of its input.'''

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 1)
        self.down = nn.Conv2d(8, 8, 3, 2, 1, groups=8, bias=False)
        self.mix = nn.Conv2d(8, 8, 3, 1, 1, groups=8)
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        x = self.down(self.stem(x)).relu()
        return x + self.norm(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)

dense = nn.Conv2d(3, 8, 1)
grouped = nn.Sequential(dense, nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8))
"""

OPERATORS = """
import polykern as pk
from polykern import lang as kl, testing

@kl.kernel
def fill(y, *, value):
    for item in kl.each(y.shape[0]):
        y.store(item, value)

def declare(x):
    return pk.Call(pk.View.dense("y", x.dtype, x.shape))

sized = pk.Operator(declare, name="sized", dtypes=["float32"])
caseless = pk.Operator(declare, name="caseless")

@sized.planner()
@caseless.planner()
def plan(call, target):
    kernel = fill(call.outputs, value=int(target.processors == 58))
    return pk.Plan([pk.Launch.over(call.outputs.size, kernel, target)])

@testing.example(sized)
def sample(draw, size):
    return draw(size)
"""

DEPLOYED = """
    import sys, torch
    sys.path.insert(0, {folder!r})
    from own_models import Mixer
    from polykern.backends.llvm import compiler
    from polykern.runtime import hooks
    from polykern.torch import accelerate

    def refuse(*given):
        raise SystemExit("it compiled")

    compiler._optimized = refuse
    if {device!r} == "cuda":
        from polykern.backends.cuda import driver
        driver.Device.assemble = refuse if {assembled} else driver.Device.assemble
    torch.manual_seed(0)
    model, x = Mixer().to({device!r}), torch.randn(2, 3, 16, 16, device={device!r})
    wanted, calls = model(x), []
    with hooks.observe_calls(calls.append), torch.autocast({device!r}, torch.bfloat16):
        y = accelerate(model)(x)
        y.backward(torch.ones_like(y))
    torch.testing.assert_close(y.float(), wanted, atol=0.2, rtol=0.1)
    assert len(calls) >= 4 and model.down.weight.grad.isfinite().all()
"""


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    (tmp_path / "own_models.py").write_text(MODELS)
    (tmp_path / "own_examples.py").write_text(OPERATORS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(samples, "EXAMPLES", [])
    yield tmp_path
    for name in ("own_models", "own_examples"):
        sys.modules.pop(name, None)
    for name in ("sized", "caseless"):
        REGISTRY.pop(name, None)


def reports(*arguments):
    result = run("compile", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)["targets"]


@pytest.mark.parametrize(
    ("spellings", "names"),
    [
        (["x86-64", "X86_64", "baseline", "x86-64 baseline", "sse2", "amd64"], ["sse2"]),
        (["AVX2", "x86-64-v3"], ["avx2"]),
        (["AVX-512", "avx512f", "x86-64-v4"], ["avx512", "avx512bf16"]),
        (["aarch64", "arm64", "NEON"], ["neon"]),
        (["sm_75", "sm75", "7.5", "compute_75"], ["sm_75"]),
        (["sm_120", "SM_120a", "12.0"], ["sm_120"]),
    ],
)
def test_targets_have_their_natural_spellings(spellings, names):
    for spelling in spellings:
        assert [target.name for target in ahead.targets_named(spelling)] == names


def deploy(folder, device, target, assembled=True):
    arguments = "own_models:Mixer", "--input-shape", "2x3x16x16", "--dtype", "bf16", "--training"
    kernels = folder / "kernels"
    report, *_ = reports(*arguments, "--target", target, "--output", kernels)
    assert report["kernels"] == report["compiled"] > 0
    assert all(path.stat().st_mode & stat.S_IROTH for path in (kernels, *kernels.iterdir()))
    before = set(kernels.iterdir())
    kernels.chmod(0o555)
    script = DEPLOYED.format(folder=str(folder), device=device, assembled=assembled)
    in_new_process(script, POLYKERN_CACHE_DIR=str(kernels))
    assert set(kernels.iterdir()) == before  # root can write all the same


def test_a_new_process_trains_from_a_read_only_cache_and_compiles_nothing(own_modules):
    deploy(own_modules, "cpu", machines.host_target().name)


SERVED = """
    import sys, torch
    sys.path.insert(0, {folder!r})
    from own_models import Mixer
    from polykern.backends.llvm import compiler
    from polykern.torch import freeze

    compiler._optimized = lambda *given: sys.exit("it compiled")
    model, x = Mixer().to({device!r}), torch.randn(2, 3, 16, 16, device={device!r})
    torch.compile(model, backend="polykern")(x).square().mean().backward()
    torch.testing.assert_close(freeze(model.eval(), x)(x), model(x), atol=0.02, rtol=0.02)
"""


def test_a_new_process_freezes_and_trains_from_the_cache(own_modules, device):
    common = "own_models:Mixer", "-s", "2,3,16,16", "-o", own_modules / "kernels"
    common += ("-t", machines.host_target().name) if device == "cpu" else ()
    for use in ["--freeze"], ["--backend", "--training"]:
        assert reports(*common, *use)[0]["kernels"] > 0
    script = SERVED.format(folder=str(own_modules), device=device)
    in_new_process(script, POLYKERN_CACHE_DIR=str(own_modules / "kernels"))


@pytest.mark.gpu
@pytest.mark.parametrize("assembler", ["ptxas", "none", "too new"])
def test_a_gpu_starts_from_the_cache_whatever_assembled_it(own_modules, monkeypatch, assembler):
    import torch

    if assembler != "ptxas":
        machine_code = b"" if assembler == "none" else b"\x7fELF" + bytes(200)
        monkeypatch.setattr(images.ImageMaker, "assemble", lambda self, text: machine_code)
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    deploy(own_modules, "cuda", target, assembler == "ptxas" and bool(images.find_ptxas(target)))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_dry_run_keeps_a_channels_last_model_so(own_modules, device):
    """Fake tensors lose that order in a GPU's convolutions, and in a CPU's group norm."""
    from polykern.cli import dry_runs

    settings = dry_runs.Settings("float32", True, None, "NHWC", training=True)
    name = "own_models:grouped" if device == "cpu" else "own_models:Mixer"
    calls = dry_runs.Subject(name, [(2, 3, 8, 8)], settings).calls(
        ahead.targets_named("avx2" if device == "cpu" else "sm_90")[0]
    )
    layers = [getattr(call, "for_weight", call) for _, call in calls]
    assert len(layers) >= 2
    assert {view.strides[1] for each in layers for view in (each.image, each.features)} == {1}


def test_a_timm_model_compiles_for_an_absent_gpu_once(own_modules, tmp_path, monkeypatch):
    arguments = "test_efficientnet", "-t", "sm_89", "-s", "4096,3,64,64", "--dtype", "half"
    (first,), (second,) = (reports(*arguments, "-o", tmp_path) for _ in range(2))
    assert list(first["operators"]) == ["depthwise_conv"]
    assert (first["compiled"], second["compiled"]) == (second["kernels"], 0)
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path))
    entries = [cache.read(path.stem) for path in cache.entries()]
    assert sum(b".target sm_8" in entry for entry in entries) == first["kernels"]
    stubs = [entry for entry in entries if entry.startswith(b"\x7fELF")]
    assert {stub[18] for stub in stubs if b"polykern_launch" in stub} == {62, 183}  # x86, Arm


def test_a_user_s_examples_compile_for_every_processor_count(own_modules):
    arguments = "own_models:dense", "-s", "1,3,4,4", "--import", "own_examples"
    on_gpu, on_cpu = reports(*arguments, "-t", "sm_89,aarch64", "-o", "kernels")
    assert (on_gpu["operators"], on_cpu["operators"]) == ({"sized": 2}, {"sized": 1})


def test_with_no_model_it_compiles_every_example_and_names_what_has_none(own_modules, monkeypatch):
    from polykern.cli import compilation

    logical = [example for example in compilation.CATALOGUE if example.name == "logical_not"]
    monkeypatch.setattr(compilation, "CATALOGUE", logical)
    result = run("compile", "--target", "baseline", "--import", "own_examples")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["logical_not", "14"] in rows  # bool and uint8 share one
    assert ["sized", "1"] in rows
    assert "caseless was left out" in result.stdout
    assert "POLYKERN_CPU=sse2" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-t sm_70", "a target is x86-64, avx2"),
        ("-t znver9", "got 'znver9'"),
        ("--training", "when no model is named"),
        ("own_models:Mixer --freeze --training", "--freeze is for inference"),
        ("own_models:Mixer --freeze -s 1,5,4,4 -t avx2", "fails on an input of"),
        ("own_models:Mixer", "needs --input-shape"),
        ("own_models:Mixer -s 1,3,0,4", "positive sizes"),
        ("own_models:Mixer -s 1,5,4,4", "fails on an input of shape (1, 5, 4, 4)"),
        ("own_models:Missing -s 1,3,4,4", "cannot make a model"),
        ("absent:Mixer -s 1,3,4,4", "cannot import 'absent'"),
        ("efficientnet_b00", "timm has no model"),
        ("-o own_models.py", "cannot make the directory"),
        ("-o ~no-such-user/kernels", "no such home directory"),
    ],
)
def test_a_bad_request_is_explained(own_modules, arguments, message):
    result = run("compile", *arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.filterwarnings("ignore:polykern is not using the kernel cache")
def test_a_directory_that_would_not_be_trusted_is_refused(tmp_path):
    tmp_path.chmod(0o777)
    result = run("compile", "-t", "avx2", "-o", tmp_path)
    assert result.exit_code == 2
    assert "not be writable by other users" in result.stderr

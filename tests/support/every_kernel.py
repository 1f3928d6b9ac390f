"""Choosing random calls that between them launch every kernel of every operator."""

import collections
import contextlib
import itertools
import re
import sys
from unittest import mock

from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.lang.kernels import Kernel
from polykern.runtime import hooks, preparing
from polykern.testing.engines import map_arrays
from polykern.testing.samples import rehearse
from tests.support import random_calls
from tests.support.call_references import judge_of
from tests.support.dense_calls import dense_layer, judge_of_layer, random_layer

SMALL_GPU = cuda_target(90, 2)
"""With so few processors, small arrays are split as large ones would be."""

FUNCTIONS = random_calls.FUNCTIONS | {"dense_layer": dense_layer}
"""The last stands for the torch.compile back end, since no public function reaches its kernels."""

_MOST_SEEDS = 200
# Arrays on a GPU reach the first, and a run of new sizes the others.
_NOT_BY_ONE_CALL = {
    "depthwise.sequences.edges.last_inputs",  # of the stand-in for causal-conv1d
    "depthwise.decoding.histories.add_stretches",  # of a step in place that PyTorch records
    "images.placing.place_rows",
    "images.scaling.write_statistics",
    "images.tables.write_placement",
    "dense.cpu.copies.pair_pixels",  # only for CPUs with bfloat16 dot products
    # The tests of the torch.compile back end reach these.
    "dense.cpu.margins.clear_margins",
    "dense.cpu.winograd.winograd_filters",
    "dense.cpu.winograd.winograd_patches",
    "dense.cpu.winograd.winograd_products",
    "expansions.kernel.expansion_rings",
    "pooling.kernels.pool_gradients",
    "pooling.kernels.pool_windows",
    "stages.copying.copies_simt",
}
_NEVER_ON_A_CPU = re.compile(
    r"simt|\.gpu\.|shortlist|cut_few|ordering|step_(staged|threads)|resample_(pixels|columns)"
    r"|dense_general"
)
_NEVER_ON_A_GPU = re.compile(
    r"simd|\.cpu\.|step_blocks|stage_(down|along)|resample_(deep|rows|lines)|\.(bfloat16|moving)\."
)


def random_call(name, seed):
    return random_layer(seed) if name == "dense_layer" else random_calls.random_call(name, seed)


def _name_of(kernel):
    return f"{kernel.__module__.removeprefix('polykern.ops.')}.{kernel.name}"


def all_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("polykern.ops.")]
    found = (value for module in modules for value in vars(module).values())
    kernels = {_name_of(value) for value in found if isinstance(value, Kernel)}
    return kernels - _NOT_BY_ONE_CALL


def _kernels_of(function, case, target):
    """The kernels that a call plans. None is traced or run."""
    choices = []
    untraced = mock.patch.object(preparing, "steps_of", return_value=[])
    # Counts that were never added up do not have the total that the call names.
    with untraced, hooks.observe_calls(choices.append), contextlib.suppress(ValueError):
        rehearse(function, case, target, gradients=False)
    return kernels_in(choices)


def kernels_in(choices):
    launches = (launch for choice in choices for launch in choice.plan.launches)
    return {_name_of(launch.kernel.kernel) for launch in launches if launch.tasks > 0}


def covering(level, *, seeds=4, times=1):
    """For a CPU level and for a GPU, {(function's name, seed): the kernels that it launches}.

    Every function gets `seeds` tries, and more while its family has a kernel that a device has
    yet to launch. A call is kept if one of its kernels has been launched fewer than `times` times.
    """
    targets = CPU_TARGETS[level], SMALL_GPU
    chosen, launched = ({}, {}), (collections.Counter(), collections.Counter())
    families, missing = collections.defaultdict(set), set()
    for target, never in zip(targets, (_NEVER_ON_A_CPU, _NEVER_ON_A_GPU), strict=True):
        missing |= {(kernel, target.name) for kernel in all_kernels() if not never.search(kernel)}
    for seed, name in itertools.product(range(_MOST_SEEDS), FUNCTIONS):
        if seed >= seeds and families[name].isdisjoint(_family(k) for k, _ in missing):
            continue
        case = random_call(name, seed)
        for target, calls, counts in zip(targets, chosen, launched, strict=True):
            if target is SMALL_GPU and not _suits_pytorch(case):
                continue
            kernels = _kernels_of(FUNCTIONS[name], case, target)
            is_first = all(name != earlier for earlier, _ in calls)
            if is_first or any(counts[kernel] < times for kernel in kernels):
                counts.update(kernels)
                calls[name, seed] = kernels
            families[name] |= set(map(_family, kernels))
            missing -= {(kernel, target.name) for kernel in kernels}
    assert not missing, f"no call of random_calls.py reaches {sorted(missing)}"
    return chosen


def _suits_pytorch(case):
    """It would copy an array that is reversed or unaligned, and so run other kernels."""
    arrays = []
    map_arrays(arrays.append, (case.arguments, case.options))
    return all(array.flags.aligned and min(array.strides, default=0) >= 0 for array in arrays)


def _family(kernel):
    return kernel.partition(".")[0]


def run_and_judge(engine, name, seed):
    """Returns the kernels that the call launched."""
    case, choices = random_call(name, seed), []
    print(f"{name} {seed}: {case!r:.300}", file=sys.stderr, flush=True)  # for after a crash
    judge = judge_of_layer(case) if name == "dense_layer" else judge_of(name, case)
    with hooks.observe_calls(choices.append):
        result = engine(FUNCTIONS[name], *case.arguments, **case.options)
    judge(result)
    return kernels_in(choices)

"""The one place that drives LLVM's optimiser and code generators."""

from __future__ import annotations

import functools
import importlib
import platform
import re
import threading
from typing import Any, NamedTuple

import llvmlite

from polykern.runtime.compiling import calls_llvm

llvm: Any = calls_llvm(importlib.import_module)("llvmlite.binding")  # which starts LLVM

VERSION = f"llvmlite {llvmlite.__version__}, LLVM {llvm.llvm_version_info}"


class Machine(NamedTuple):
    """LLVM's names for a target. An unknown x86 `cpu` ends the process, so users give none."""

    triple: str
    cpu: str
    features: str = ""


def host_architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
@calls_llvm
def host_cpu() -> str:
    return str(llvm.get_host_cpu_name())


@calls_llvm
def host_features() -> set[str]:
    return {feature for feature, has in llvm.get_host_cpu_features().items() if has}


@functools.cache
@calls_llvm
def triple(architecture: str) -> str:
    """This system for its own architecture, and Linux for any other.

    Builds of LLVM name different vendors, which would keep a cache made elsewhere from matching.
    """
    if architecture != host_architecture():
        return f"{architecture}-unknown-linux-gnu"
    return re.sub(r"-\w+-linux-", "-unknown-linux-", llvm.get_process_triple())


@functools.cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@functools.cache
def _target_machine(machine: Machine) -> Any:
    initialize()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(source: str, machine: Machine) -> Any:
    generator = _target_machine(machine)
    if "windows" in machine.triple:
        # There LLVM takes the name for a function, and by default calls the system's __chkstk.
        # It also refers to _fltused, a marker that a C library would define.
        source = source.replace('"probe-stack"="inline-asm"', "") + "\n@_fltused = constant i32 0"
    module = llvm.parse_assembly(source, llvm.create_context())  # the global one keeps constants
    module.triple = machine.triple
    module.data_layout = str(generator.target_data)
    module.verify()
    # Kernels choose their own vectors and unrolling.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_interleaving = False
    tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(generator, tuning)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # passes.close() inherits a _dispose that frees nothing, and leaks 60 kB a kernel.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()
    return module


@calls_llvm
def generate_here(source: str, machine: Machine, is_text: bool) -> Any:
    generator, module = _target_machine(machine), _optimized(source, machine)
    return generator.emit_assembly(module) if is_text else generator.emit_object(module)


class _Delegate(threading.local):
    generate = staticmethod(generate_here)


DELEGATE: Any = _Delegate()
"""A thread may replace its `generate` with one that uses another process."""


def assembly(source: str, machine: Machine) -> str:
    return str(DELEGATE.generate(source, machine, True))


def object_code(source: str, machine: Machine) -> bytes:
    return bytes(DELEGATE.generate(source, machine, False))

"""Every private name of PyTorch that polykern uses. No other module may name one.

To add one, give it a row in `NAMES` and import it from here. A name is looked up when it is first
asked for, since importing dynamo takes seconds and only builds for CUDA have the `_cuda` functions.
"""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad, profiler

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])

OLDEST, NEWEST_TESTED = "2.8", "2.14"

NAMES = {
    # Eager calls. PyTorch's own compiled code uses these, and the public forms cost twice as much.
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "current_gpu": "torch._C:_cuda_getDevice",
    "current_stream": "torch._C:_cuda_getCurrentRawStream",
    "is_capturing": "torch._C:_cuda_isCurrentStreamCapturing",
    "any_autocast": "torch._C:_is_any_autocast_enabled",
    "any_requires_grad": "torch._C:_any_requires_grad",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "is_view": "torch:Tensor._is_view",
    # Loading data.
    "shared_storage": "torch:UntypedStorage._new_shared",
    # Modes and the dispatcher.
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchModeKey": "torch._C:_TorchDispatchModeKey",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "any_function_mode": "torch._C:_is_torch_function_mode_enabled",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "dispatch_mode": "torch._C:_get_dispatch_mode",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "is_key_excluded": "torch._C:_dispatch_tls_is_dispatch_key_excluded",
    "is_key_included": "torch._C:_dispatch_tls_is_dispatch_key_included",
    # Transforms and forward mode.
    "add_batch_dim": "torch:_add_batch_dim",
    "remove_batch_dim": "torch:_remove_batch_dim",
    "in_transform": "torch._C:_are_functorch_transforms_active",
    "is_old_batched": "torch._C:_functorch.is_legacy_batchedtensor",
    "is_wrapped": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "unwrap_if_dead": "torch._C:_functorch.unwrap_if_dead",
    "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
    "add_transformed_batch_dim": "torch._C:_functorch._add_batch_dim",
    "innermost_transform": "torch._functorch.pyfunctorch:retrieve_current_functorch_interpreter",
    "single_level_functions": "torch._functorch.utils:enable_single_level_autograd_function",
    "unwrap_batched": "torch._C:_functorch._unwrap_batched",
    "unwrap_for_grad": "torch._C:_functorch._unwrap_for_grad",
    "wrap_for_grad": "torch._C:_functorch._wrap_for_grad",
    "is_forward_mode_enabled": "torch._C:_is_fwd_grad_enabled",
    "forward_mode_enabled": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    # Tracing.
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "assert_async": "torch:ops.aten._assert_async",
    "check": "torch:_check",
    "detect_fake_mode": "torch._guards:detect_fake_mode",
    "in_jit_trace": "torch._C:_is_tracing",
    "jit_state": "torch._C:_get_tracing_state",
    "set_jit_state": "torch._C:_set_tracing_state",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # torch.compile.
    "DynamoError": "torch._dynamo.exc:TorchDynamoException",
    "GlobalStateSource": "torch._dynamo.source:GlobalStateSource",
    "install_guard": "torch._dynamo.guards:install_guard",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "current_node": "torch._dynamo.utils:get_current_node",
    "inductor_config": "torch._inductor.config",
    "inductor_state": "torch._inductor.virtualized:V",
    "inductor_call_writers": "torch._inductor.codegen.custom_extern_kernel_codegen",
    # The back end of torch.compile.
    "log_api_usage": "torch._C:_log_api_usage_once",
    "pad": "torch._C:_nn.pad",
    "reinterpret": "torch._C:_dynamo.guards._reinterpret_tensor",
    "set_grad_enabled": "torch._C:_set_grad_enabled",
    "softmax_backward": "torch:_softmax_backward_data",
    "without_autocast": "torch._C:_DisableAutocast",
    # Replay.
    "clear_cublas_workspaces": "torch._C:_cuda_clearCublasWorkspaces",
    "graph_is_kept": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "multiply_each": "torch:_foreach_mul",
    "saved_tensor_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "storage_at": "torch._C:_construct_storage_from_data_pointer",
    # Freezing.
    "dynamo_config": "torch._dynamo.config",
    "enter_autocast": "torch.amp:_enter_autocast",
    "exit_autocast": "torch.amp:_exit_autocast",
    "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    # accelerate.
    "FunctionalTensor": "torch._subclasses.functional_tensor:FunctionalTensor",
    "ConvNd": "torch.nn.modules.conv:_ConvNd",
    "builtin_functions": "torch._C:_VariableFunctions",
    "select_conv_backend": "torch._C:_select_conv_backend",
    "conv_backend_format": "torch._C:_conv_determine_backend_memory_format",
    "cudnn_enabled": "torch._C:_get_cudnn_enabled",
    "onednn_enabled": "torch._C:_get_mkldnn_enabled",
    "dispatch_mode_stack": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "parse_dispatch_key": "torch._C:_parse_dispatch_key",
    "set_key_included": "torch._C:_dispatch_tls_set_dispatch_key_included",
    "cpu_has_amx": "torch.cpu:_is_amx_tile_supported",
    # Benchmarks.
    "onednn_has_bfloat16": "torch:ops.mkldnn._is_mkldnn_bf16_supported",
}
OPTIONAL = {"inductor_call_writers"}
"""Only speed depends on these, and they are None in a release that lacks them."""


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


if _release(torch.__version__) < _release(OLDEST):
    raise ImportError(
        f"polykern needs PyTorch {OLDEST} or later, but {torch.__version__} is installed; "
        "upgrade it, or pass NumPy arrays"
    )


def resolve(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"polykern uses {path.replace(':', '.')}, which PyTorch {torch.__version__} lacks; "
            f"install a PyTorch from {OLDEST} to {NEWEST_TESTED}, or a later polykern"
        ) from error


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = resolve(NAMES[name])
    except ImportError:
        if name not in OPTIONAL:
            raise
        found = None
    globals()[name] = found
    return found


# The rest are variables and attributes of objects, which must be read at each use.


def _reader(module: Any, variable: str) -> Callable[[], Any]:
    resolve(f"{module.__name__}:{variable}")
    return functools.partial(getattr, module, variable)


dual_level: Callable[[], int] = _reader(forward_ad, "_current_level")
"""That of forward-mode differentiation, or -1 outside it."""
is_profiling: Callable[[], bool] = _reader(profiler, "_is_profiler_enabled")


def set_dual_level(level: int) -> None:
    forward_ad._current_level = level


def lifter(transform: Any) -> Any:
    """What brings a tensor from outside a `grad` or a `jvp` to its level."""
    return transform._cptr.lift


def copy_schema(operator: Any, function: Any) -> None:
    function._schema = operator._schema


def expected_gradients(node: Any) -> Any:
    """The shape and dtype of each gradient that an autograd node takes."""
    return node._input_metadata


def sequence_number(node: Any) -> int:
    """Autograd runs the node with the highest first."""
    return int(node._sequence_nr())


def versions(tensors: list[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def belongs_to_module(tensor: torch.Tensor) -> bool:
    """Whether an input of dynamo's graph is a parameter or a buffer."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def never_compiled(function: _FunctionT) -> _FunctionT:
    """`torch.compiler.disable` that costs a call nothing, and does not import dynamo."""
    frames = resolve("torch._C:_dynamo.eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function

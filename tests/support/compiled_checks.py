"""Comparing a function under the polykern back end with the same function in eager PyTorch."""

import copy

import torch
from torch.utils._pytree import tree_leaves

import polykern as pk
from polykern.torch.compiling import executables, sizes


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="polykern", **options)


def step(function, arguments, state=()):
    """Results, gradients, and the arguments and buffers as a training step leaves them."""
    torch.manual_seed(1)
    results = tree_leaves(function(*arguments))
    tensors = [each for each in (*arguments, *state) if isinstance(each, torch.Tensor)]
    leaves = [each for each in tensors if each.requires_grad]
    roots = [each for each in results if getattr(each, "requires_grad", False)]
    torch.manual_seed(2)
    seeds = [torch.randn(root.shape).to(root) for root in roots]
    gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else ()
    return results, gradients, [each for each in tensors if not each.requires_grad]


def state_of(function):
    is_module = isinstance(function, torch.nn.Module)
    return [*function.parameters(), *function.buffers()] if is_module else []


def assert_same_step(function, *arguments, tolerance=1e-9, **options):
    """Gives the report of the compiled function."""
    twin, copies = copy.deepcopy((function, arguments))
    fast = compiled(twin, **options)
    expected = step(function, arguments, state_of(function))
    found = []
    report = pk.explain(lambda: found.extend(step(fast, copies, state_of(twin))))
    for ours, theirs in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
    for ours, theirs in zip(found[0], expected[0], strict=True):
        if isinstance(theirs, torch.Tensor):
            assert ours.requires_grad == theirs.requires_grad
            assert moving_strides(ours) == moving_strides(theirs)
    return report


def moving_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def on_a_tape(function, monkeypatch, **options):
    """Compiled so that all sizes after the first share what is lowered. Also a list of those."""
    lowered, lower = [], executables.Executable.__init__
    monkeypatch.setattr(sizes.Habits, "_ON_TRUST", 0)
    monkeypatch.setattr(
        executables.Executable, "__init__", lambda *given: lowered.append(lower(*given))
    )
    return compiled(function, **{"dynamic": True, **options}), lowered

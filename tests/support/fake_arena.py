"""CUDA graphs on the CPU: a tape of ATen calls on fixed memory, as unforgiving as the real ones."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from polykern.torch.compiling.replay.saved import borrowed, storage_address


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Tape(TorchDispatchMode):
    """Runs each call for the sake of its shapes, and can undo what that did."""

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.before = [], {}, {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        given = [tensor for tensor in tensors_in((arguments, keywords)) if tensor.numel()]
        for storage in (tensor.untyped_storage() for tensor in given):
            if storage.data_ptr() not in self.made and storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = function(*arguments, **(keywords or {}))
        if function.is_view or function.overloadpacket is torch.ops.aten.set_:
            return result
        known = set(map(storage_address, given))
        for tensor in tensors_in(result):
            if tensor.numel() and storage_address(tensor) not in known:
                self.made[storage_address(tensor)] = tensor.untyped_storage()
        call = tree_map_only(torch.Tensor, borrowed, (arguments, keywords or {}, result))
        if "empty" not in function.__name__:
            self.calls.append((function, *call))
        return result

    def undo(self):
        for storage, contents in self.before.values():
            storage.copy_(contents)
        self.before.clear()

    def launch(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, arguments, keywords, result in self.calls:
                fresh = function(*arguments, **keywords)
                for place, value in zip(tensors_in(result), tensors_in(fresh), strict=True):
                    place.copy_(value)


class FakeArena:
    device_type = "cpu"
    is_capturing = staticmethod(lambda: False)
    available_bytes = staticmethod(lambda device: 2**40)

    def __init__(self, device):
        self.device, self.nbytes, self.tenant, self.memory = device, 0, lambda: None, []

    def begin_turn(self):
        """Whatever no call has a claim on has been overlaid since."""
        if self.tenant() is None:
            for storage in self.memory:
                storage.fill_(255)

    def end_turn(self):
        pass

    def run_uncaptured(self, work):
        return work()

    def capture(self, work):
        tape = Tape()
        try:
            with torch.random.fork_rng([]), tape:
                result = work()
        finally:
            tape.undo()
            for storage in tape.made.values():
                storage.fill_(255)
                self.memory.append(storage)
                self.nbytes += storage.nbytes()
        return tape.launch, result

"""What a captured forward pass saves for its backward pass, kept by address.

The capture's autograd graph stays usable for as long as its recording. A backward pass that cannot
be replayed, such as one with `retain_graph=True`, runs through it and reads the arena.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from polykern.frontends.torch import private


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def borrowed(tensor: torch.Tensor, shift: int = 0) -> torch.Tensor:
    """The same memory, or that `shift` bytes further, with no claim on it and no history."""
    storage = tensor.untyped_storage()
    lent = private.storage_at(storage.data_ptr() + shift, tensor.device, storage.nbytes())
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return alias.set_(lent, tensor.storage_offset(), tensor.shape, tensor.stride())


@dataclass
class _Slot:
    tensor: torch.Tensor
    resident: int | None = None
    """Which of the resident inputs it is, or is a view of."""
    is_owned: bool = True


class SavedTensors:
    """Hooks for the capture. `residents` are the inputs that are read where they lie."""

    def __init__(self, residents: Sequence[torch.Tensor], device: torch.device) -> None:
        self._device = device
        self._addresses = [tensor.data_ptr() for tensor in residents]
        self._sharers: dict[int, list[int]] = {}
        for place, tensor in enumerate(residents):
            self._sharers.setdefault(storage_address(tensor), []).append(place)
        self.read: set[int] = set()
        """The residents that the backward pass reads."""
        self.residents: Sequence[torch.Tensor] = ()
        """Those of the backward pass under way. FSDP2 gathers a weight again, somewhere else."""
        self.is_releasing = False
        """Set while the backward pass is captured, so that it reuses memory as it goes."""

    def pack(self, tensor: torch.Tensor) -> _Slot:
        slot = _Slot(tensor.detach())
        if self._is_plain(tensor) and (sharers := self._sharers.get(storage_address(tensor))):
            # Parameters may be slices of one buffer.
            start, addresses = tensor.data_ptr(), self._addresses
            slot.resident = max(sharers, key=lambda at: addresses[at] * (addresses[at] <= start))
            self.read.add(slot.resident)
        return slot

    def unpack(self, slot: _Slot) -> torch.Tensor:
        tensor = slot.tensor
        if slot.resident is not None:
            shift = self.residents[slot.resident].data_ptr() - self._addresses[slot.resident]
            return borrowed(tensor, shift) if shift else tensor
        if self.is_releasing and self._is_plain(tensor):
            if not slot.is_owned:
                raise RuntimeError("the backward pass reads its saved tensors twice")
            slot.tensor, slot.is_owned = borrowed(tensor), False
        return tensor

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        is_lazy = tensor.is_conj() or tensor.is_neg()
        is_strided = tensor.layout == torch.strided and tensor.numel() > 0
        return tensor.device == self._device and is_strided and not is_lazy

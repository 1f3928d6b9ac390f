"""Replaying a compiled graph's forward and backward passes as CUDA graphs.

    policy      which calls are replayed, and how many recordings are kept
    obstacles   what rules a replay out
    recordings  one signature's two CUDA graphs, behind one autograd node
    results     copying results out, so that they belong to the caller
    saved       what the forward pass saves, kept by address
    arenas      the memory that recordings share, and the capture itself

A capture runs nothing, so every call does its work exactly once: as it is, or as a replay.
"""

from polykern.torch.compiling.replay.policy import replayed

__all__ = ["replayed"]

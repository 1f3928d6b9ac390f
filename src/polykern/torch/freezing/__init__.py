"""`freeze`: a snapshot of a model for serving, on the back end's matcher and kernels.

frozen     checks a call, and finds or makes the plan for its sizes
snapshots  what it offers as a module
tracing    dynamo's graph for some sizes, from a private copy of the model
symbols    which other sizes such a graph serves
folding    what depends only on the weights is computed once, and norms join their layers
plans      a graph, and what it holds for one size
packing    launches that read only weights run once
launching  a span's launches, on constants and one arena
rewriting  on a CPU, operators that serve only frozen models take over some lines
chunks     on a CPU, the large layers take a batch a few images at a time
arenas     where each intermediate lies, and who has which arena
"""

from polykern.torch.freezing.frozen import FrozenModel, freeze

__all__ = ["FrozenModel", "freeze"]

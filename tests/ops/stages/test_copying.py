"""Many small arrays in one launch."""

import numpy as np

from polykern import lang as kl
from polykern.ops.stages.copying import copies


def test_each_array_is_converted(engine):
    rng, dtypes = np.random.default_rng(0), (kl.bf16, kl.f32, kl.f16, kl.f64)
    sources = [rng.normal(size=size).astype(np.float32) for size in (1, 2048, 2049, 77)]
    found = engine(copies, *sources, dtypes=dtypes)
    for copy, source, dtype in zip(found, sources, dtypes, strict=True):
        np.testing.assert_array_equal(copy, source.astype(dtype.numpy), strict=True)

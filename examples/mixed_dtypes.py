"""One fused kernel over a bool, a bfloat16 and a float32 array, with its gradient."""

import ml_dtypes
import numpy as np
import torch

import polykern as pk
from polykern import lang as kl


@pk.elementwise
def gate(mask, x, y, scale):
    return kl.where(mask, kl.tanh(x) * y * scale, 0)


def main():
    rng = np.random.default_rng(0)
    mask = rng.random((64, 1)) < 0.5
    x = rng.standard_normal((64, 128)).astype(ml_dtypes.bfloat16)
    y = rng.standard_normal(128).astype(np.float32)

    result = gate(mask, x, y, 0.5)
    expected = np.where(mask, np.tanh(x.astype(np.float64)) * y * 0.5, 0)
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    print(f"NumPy: {mask.dtype}, {x.dtype} and {y.dtype} give {result.dtype}{list(result.shape)}")
    print(pk.explain(gate, mask, x, y, 0.5))

    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(64, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    y = torch.randn(128, device=device, requires_grad=True)
    mask = torch.from_numpy(mask).to(device)
    gate(mask, x, y, 0.5).sum().backward()
    torch.testing.assert_close(y.grad, (mask * x.float().tanh() * 0.5).sum(0))
    print(f"PyTorch on {device}: dx is {x.grad.dtype}, and dy, summed over rows, {y.grad.dtype}")


if __name__ == "__main__":
    main()

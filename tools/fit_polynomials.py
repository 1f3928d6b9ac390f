"""Prints the coefficients in polykern/lang/polynomials.py, each with its largest error."""

import mpmath as mp
import numpy as np

mp.mp.dps = 80
NODES = 120


def fit(function, weight, low, high, terms):
    """Weighted least squares on Chebyshev nodes, which comes close to the minimax polynomial."""
    angles = [mp.pi * (i + 0.5) / NODES for i in range(NODES)]
    nodes = [(low + high) / 2 + (high - low) / 2 * mp.cos(angle) for angle in angles]
    system = mp.matrix([[weight(x) * x**k for k in range(terms)] for x in nodes])
    wanted = mp.matrix([weight(x) * function(x) for x in nodes])
    solution = mp.lu_solve(system.T * system, system.T * wanted)
    return list(solution), max(abs(error) for error in system * solution - wanted)


def erf_tail(least):
    """Where erfc is below the last place it hardly matters, but the fit must not run away."""
    return lambda t: mp.log(mp.erfc(t + 1)), lambda t: max(mp.erfc(t + 1), least)


def normal_tail(t):
    x = (1 / t - 1) / mp.mpf("0.3")
    return mp.ncdf(-x) * mp.exp(x * x / 2) / t


root = mp.sqrt
exp = (lambda r: (mp.expm1(r) - r) / r**2, abs, -0.3467, 0.3467)
log = (lambda z: (2 * mp.atanh(root(z)) / root(z) - 2) / z, lambda z: z / 2, 0, 0.02944)
sin = (lambda z: (mp.sin(root(z)) / root(z) - 1) / z, abs, 0, 0.62)
cos = (lambda z: (mp.cos(root(z)) - 1) / z, abs, 0, 0.62)
erf = (lambda z: mp.erf(root(z)) / root(z) - 1, lambda z: 1, 0, 1)
normal = (normal_tail, lambda t: 1 / normal_tail(t), 1 / (1 + 0.3 * 14.45), 1)
FITS = {
    "EXP": ((*exp, 5), (*exp, 10)),
    "LOG": ((*log, 3), (*log, 7)),
    "SIN": ((*sin, 3), (*sin, 6)),
    "COS": ((*cos, 4), (*cos, 7)),
    "ERF": ((*erf, 7), (*erf, 12)),
    "ERF_TAIL": ((*erf_tail(1e-6), 0, 3, 7), (*erf_tail(1e-14), 0, 5, 17)),
}

for name, fits in FITS.items():
    print(f"{name} = {{")
    for dtype, rounded, arguments in zip(("f32", "f64"), (np.float32, float), fits, strict=True):
        coefficients, error = fit(*arguments)
        listed = ", ".join(str(rounded(float(c))) for c in coefficients)
        print(f"    {dtype}: ({listed}),  # {float(error):.1e}")
    print("}")

SINGLE_FITS = {
    "NORMAL_TAIL": (*normal, 9),
    "ROUGH_NORMAL_TAIL": (*normal, 6),
    "ROUGH_EXP2": (lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, -0.5, 0.5, 4),
}
for name, arguments in SINGLE_FITS.items():
    coefficients, error = fit(*arguments)
    listed = ", ".join(str(np.float32(float(c))) for c in coefficients)
    print(f"{name} = ({listed})  # {float(error):.1e}")

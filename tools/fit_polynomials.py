"""Prints the coefficients in polykern/lang/polynomials.py, each with its largest error."""

import mpmath as mp
import numpy as np
from scipy.optimize import linprog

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


def minimax(function, weight, high, terms):
    """The least largest error from 0 to `high`, as a linear program."""
    nodes = np.linspace(0, high, 8 * NODES)
    weights, wanted = (np.array([float(f(x)) for x in nodes]) for f in (weight, function))
    system = np.vander(nodes / high, terms, increasing=True) * weights[:, None]
    limits = np.c_[np.r_[system, -system], -np.ones(2 * len(nodes))]
    goal, bounds = np.r_[wanted * weights, -wanted * weights], (None, None)
    *solution, error = linprog([0] * terms + [1], limits, goal, bounds=bounds).x
    return list(solution / high ** np.arange(terms)), error


def in_half_units(x):
    """The weight of an error in log2 of the root of the tail. GELU's slope cancels at -0.75."""
    gelu = max(x, 1) * mp.ncdf(-x)
    allowed = min(max(2**-12, 2**-25 / gelu), max(2**-9, 2**-134 / gelu), 0.3)
    for_slope = (6e-6 + 2**-12 * abs(mp.ncdf(-x) - x * mp.npdf(x))) / mp.ncdf(-x)
    return 2 * mp.log(2) / min(allowed, for_slope)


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
    "NORMAL_TAIL": fit(*normal, 9),
    "ROUGH_NORMAL_TAIL": minimax(lambda x: mp.log(mp.ncdf(-x), 4), in_half_units, 13.8, 8),
    "ROUGH_EXP2": fit(lambda r: (2**r - 1) / r, lambda r: abs(r) / 2**r, -0.5, 0.5, 4),
}
for name, (coefficients, error) in SINGLE_FITS.items():
    listed = ", ".join(str(np.float32(float(c))) for c in coefficients)
    print(f"{name} = ({listed})  # {float(error):.1e}")

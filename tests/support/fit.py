"""Goodness of fit, for the tests of the samplers."""

import numpy as np

LIMIT = 4.5
"""Standard deviations. A right sampler passes it once in 300,000 seeds."""


def misfit(counts, probabilities):
    """Pearson's statistic as a normal score (Wilson and Hilferty). Rare bins are pooled."""
    counts, probabilities = np.ravel(counts), np.ravel(probabilities).astype(np.float64)
    if counts[probabilities == 0].any():
        return np.inf
    expected = probabilities / probabilities.sum() * counts.sum()
    rare = expected < 10
    counts = np.append(counts[~rare], counts[rare].sum())
    expected = np.append(expected[~rare], expected[rare].sum())
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = max(len(counts) - 1, 1)
    statistic, variance = ((counts - expected) ** 2 / expected).sum(), 2 / (9 * freedom)
    return (np.cbrt(statistic / freedom) - (1 - variance)) / np.sqrt(variance)


def assert_fits(counts, probabilities):
    """The counts fit, and are enough to show a bias of 1% between alternate bins."""
    assert misfit(counts, probabilities) < LIMIT
    biased = np.ravel(probabilities).astype(np.float64)
    order = np.argsort(biased)
    biased[order[::2]] *= 1.01
    biased[order[1::2]] *= 0.99
    assert misfit(counts, biased) > LIMIT, "too few draws to notice a planted bias"


def probabilities(weights, logits=False, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """The usual recipe for one row, with a stable sort."""
    values = weights.astype(np.float64)
    with np.errstate(divide="ignore"):
        levels = values if logits else np.log(values)
    order = np.argsort(-values, kind="stable")
    masses = np.exp((levels[order] - levels.max()) / (temperature or 1))
    masses[1 if temperature == 0 else top_k if top_k and top_k > 0 else len(masses) :] = 0
    if top_p is not None and top_p < 1:
        masses[np.cumsum(masses) - masses >= top_p * masses.sum() * (1 - 1e-9)] = 0
    masses[masses < (min_p or 0) * (1 - 1e-9)] = 0
    return (masses / masses.sum())[np.argsort(order)]

"""Comparisons whose tolerances come from Monte Carlo error."""

import numpy as np

from bayesdsl.results.diagnostics import mcse_mean

LARGEST_Z = 4.5  # exceeded by chance once in 150,000 comparisons


def assert_mean(draws, expected, rounding=0.0):
    draws = np.asarray(draws, float)
    error = np.nan_to_num(mcse_mean(draws))
    gap = np.abs(draws.mean(axis=(0, 1)) - expected)
    assert np.all(gap <= LARGEST_Z * error + rounding + 1e-12), (
        f"mean {draws.mean(axis=(0, 1))} ± {error}, not {expected}"
    )


def assert_moments(draws, mean, sd, rounding=0.0):
    """`rounding` is the error of figures that were written down to a few digits."""
    draws, mean, sd = np.asarray(draws, float), np.asarray(mean), np.asarray(sd)
    assert_mean(draws, mean, rounding)
    assert_mean((draws - mean) ** 2, sd**2, 2 * sd * rounding)


def assert_covariance(first, second, means, expected):
    assert_mean((np.asarray(first) - means[0]) * (np.asarray(second) - means[1]), expected)


def step_for(plan, name):
    (step,) = [step for step in plan.steps if name in step.sites and step.kind != "mode_jump"]
    return step


def grid_moments(log_density, grid):
    """The mean and sd of a scalar whose log density, up to a constant, is known on a fine grid."""
    logs = log_density(grid)
    weights = np.exp(logs - logs.max())
    weights /= weights.sum()
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)

"""Posteriors on grids, in NumPy alone."""

from types import SimpleNamespace

import numpy as np


def axis(low, high, *windows, count=40, log=False):
    """`count` points from `low` to `high`, and as many in each window, where the density changes fast."""
    spaced = np.geomspace if log else np.linspace
    points = spaced(low, high, count)
    for left, right in windows:
        points = np.r_[points[points < left], spaced(left, right, count), points[points > right]]
    return points


def on_grid(log_density, **axes):
    """The points of a product grid, by name, and their weights. Each array ends in a spare axis for the data's rows."""
    points = dict(zip(axes, np.meshgrid(*axes.values(), [0], indexing="ij", sparse=True), strict=False))
    logs = log_density(**points)
    weights = np.exp(logs - logs.max())
    for name, values in axes.items():
        weights = weights * np.gradient(values).reshape(points[name].shape)
    return SimpleNamespace(**points), weights / weights.sum()


def total(terms):
    return terms.sum(-1, keepdims=True)


def gaussian(y, mean, sigma):
    """The log likelihood of Normal errors, up to a constant."""
    return -len(y) * np.log(sigma) - total((y - mean) ** 2) / (2 * sigma**2)


def linear(y, columns, sigma):
    """The same with standard Normal coefficients of the columns integrated out. Scale each column by its prior's sd."""
    basis, lengths, _ = np.linalg.svd(np.stack(np.broadcast_arrays(y, *columns)[1:], -1), full_matrices=False)
    along, variances = y @ basis, lengths**2 + sigma**2
    across = (y @ y - total(along**2)) / sigma**2 + 2 * (len(y) - len(columns)) * np.log(sigma)
    return -(across + total(np.log(variances) + along**2 / variances)) / 2

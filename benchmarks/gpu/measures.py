"""What is read from the draws of any number of chains, in the same way for every engine and device."""

import numpy as np
import pandas as pd
from scipy.stats import f as f_ratio

from bayesdsl.results.diagnostics import effective_size
from benchmarks.speed.measures import FALSE_ALARM, in_order, joined, scalar_labels

MANY_CHAINS = 64
GROUPS = 16  # bayesdsl starts chain c with the others of group c % 16
FEWEST_DRAWS = 20

LARGEST_R_HAT = 1.05
LARGEST_CHAIN_R_HAT = 1.5
"""Short chains differ even when sound. This loose limit catches a few stuck ones, which their groups would hide."""


def summarise(draws: dict[str, np.ndarray], ordered_by: str | None = None) -> pd.DataFrame:
    """The mean, sd, ESS and two R-hats of each scalar, from draws of shape (chain, draw, ...)."""
    draws = in_order(draws, ordered_by) if ordered_by else draws
    scalars = sum(values[0, 0].size for values in draws.values())
    frames = []
    for name, values in draws.items():
        flat = values.reshape(*values.shape[:2], -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            frames.append(pd.DataFrame(_figures(flat, FALSE_ALARM / scalars), scalar_labels(name, values.shape[2:])))
    return joined(frames)


def discord(summary: pd.DataFrame) -> str | None:
    """How the chains of one run disagree, if they do."""
    if not np.isfinite(summary[["mean", "sd"]]).all(axis=None):
        return "some draws are not finite"
    if not summary["moved"].any():
        return "nothing moved"
    for column, limit in (("r_hat", LARGEST_R_HAT), ("chain_r_hat", LARGEST_CHAIN_R_HAT)):
        if (worst := summary[column].max()) > limit:
            return f"chains disagree on `{summary[column].idxmax()}` (R-hat {worst:.2f})"
    return None


def _figures(flat: np.ndarray, false_alarm: float) -> dict[str, np.ndarray]:
    chains, length, scalars = flat.shape
    moved = flat.min(axis=(0, 1)) < flat.max(axis=(0, 1))
    if chains >= MANY_CHAINS:
        means, variances = flat.mean(axis=1), flat.var(axis=1)
        groups = np.array([means[group::GROUPS].mean(axis=0) for group in range(GROUPS)])
    else:  # each half of a chain is a group, as in the split R-hat
        halves = flat[:, length % 2 :].reshape(2 * chains, length // 2, scalars)
        means, variances = halves.mean(axis=1), halves.var(axis=1)
        groups = means
    within = variances.mean(axis=0)
    variance = within + means.var(axis=0)
    ess = variance / _squared_error(means, groups, false_alarm) if chains >= MANY_CHAINS else effective_size(flat)
    ratios = {
        "ess": ess,
        "r_hat": np.sqrt(variance / np.maximum(variance - groups.var(axis=0), 0)),
        "chain_r_hat": np.sqrt(variance / within),
    }
    ratios = {name: np.where(moved, values, np.nan) for name, values in ratios.items()}
    return {"mean": means.mean(axis=0), "sd": np.sqrt(variance), **ratios}


def _squared_error(means: np.ndarray, groups: np.ndarray, false_alarm: float) -> np.ndarray:
    """Of the mean of all chains, from the spread of their means, which holds however short they are.

    Chains that still remember a shared start are not independent. Their groups then differ by more than chance, and
    the spread of the groups serves instead.
    """
    chains = len(means)
    by_chains, by_groups = means.var(axis=0, ddof=1) / chains, groups.var(axis=0, ddof=1) / GROUPS
    inside_groups = np.mean([means[group::GROUPS].var(axis=0, ddof=1) for group in range(GROUPS)], axis=0) / chains
    remembers = by_groups > f_ratio.isf(false_alarm, GROUPS - 1, chains - GROUPS) * inside_groups
    return np.where(remembers, by_groups, by_chains)

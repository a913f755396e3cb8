"""The diagnostics of many short chains, against the closed forms of an AR(1) chain."""

import numpy as np
import pytest
from scipy.signal import lfilter

from bayesdsl.results.convergence import Assessment
from bayesdsl.results.diagnostics import diagnose, effective_size, mcse_mean
from bayesdsl.results.groups import GROUPS, GroupedChains, largest_z_by_chance, memory


def stationary(rho, shape):
    noise = np.random.default_rng(0).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise, axis=1)


@pytest.mark.parametrize(("rho", "length"), [(0, 20), (0.9, 20), (0.999, 20), (-0.3, 5), (0.5, 1)])
def test_effective_size_and_error_of_short_chains(rho, length):
    draws, lags = stationary(rho, (512, length, 200)), np.arange(length)
    exact = 512 / (float(rho) ** np.abs(lags[:, None] - lags)).mean()
    for size in (effective_size(draws), diagnose(draws).ess_bulk):
        assert abs((exact / size).mean() - 1) < 4.5 * np.sqrt(2 / 511 / 200)
    assert abs((draws.mean(axis=(0, 1)) / mcse_mean(draws)).std() - 1) < 4.5 / np.sqrt(2 * 200)
    if length > 1:
        assert Assessment.of({"x": draws}, ["x"]).drifting == []


@pytest.mark.parametrize("chains", [64, 1000])
def test_nested_r_hat_measures_the_spread_between_groups_at_any_size(chains):
    offsets = 0.5 * np.random.default_rng(1).normal(size=(400, GROUPS))
    sound = stationary(0.9, (chains, 10, 400)).transpose(2, 0, 1)
    excess = GroupedChains(sound).r_hat() ** 2 - 1
    assert abs(excess.mean()) < 4.5 * excess.std() / 20
    shifted = GroupedChains(sound + offsets[:, np.arange(chains) % GROUPS, None]).r_hat() ** 2 - 1
    assert shifted.mean() == pytest.approx(0.25, abs=4.5 * shifted.std() / 20 + 0.01)  # W errs by under 4%


def test_memory_is_seen_in_a_weak_link_and_in_a_few_far_chains_but_not_by_chance():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 2048, 500))
    limit, far = largest_z_by_chance(1000), 20 * (np.arange(2048) % 40 == 0)[:, None]
    assert memory(first, second).max() < limit
    assert memory(first > 3, second > 3).max() < limit
    assert memory(first, second + 0.3 * first).min() > limit
    assert memory(first + far, second + far).min() > limit
    assert memory(np.full((2048, 1), 0.1), np.full((2048, 1), 0.1)) == 0

"""The diagnostics of many short chains, against the closed forms of an AR(1) chain."""

import numpy as np
import pytest
from scipy.signal import lfilter

from bayesdsl.results.convergence import Assessment
from bayesdsl.results.diagnostics import diagnose, effective_size, mcse_mean
from bayesdsl.results.nested_rhat import GROUPS, GroupedChains, remembers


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
        assert not Assessment.of({"x": draws}, ["x"]).drifting


@pytest.mark.parametrize("chains", [64, 1000])
def test_nested_r_hat_measures_the_spread_between_groups_at_any_size(chains):
    offsets = 0.5 * np.random.default_rng(1).normal(size=(400, GROUPS))
    sound = stationary(0.9, (chains, 10, 400)).transpose(2, 0, 1)
    excess = GroupedChains(sound).r_hat() ** 2 - 1
    assert abs(excess.mean()) < 4.5 * excess.std() / 20
    shifted = GroupedChains(sound + offsets[:, np.arange(chains) % GROUPS, None]).r_hat() ** 2 - 1
    assert shifted.mean() == pytest.approx(0.25, abs=4.5 * shifted.std() / 20 + 0.01)  # W errs by under 4%


@pytest.mark.slow
def test_memory_is_seen_in_a_weak_link_and_in_one_far_chain_but_not_by_chance():
    times = np.random.default_rng(0).normal(size=(2048, 5, 500))

    def flags(times):
        return remembers(times[:, :4], times[:, 4], 500)

    assert not flags(times).any()
    assert not flags(times > 3).any()
    assert not flags(np.full((2048, 5, 1), 0.1)).any()
    assert flags(times + 0.3 * times[:, :1]).all()
    assert flags(times + 20 * (np.arange(2048) == 7)[:, None, None]).all()
    assert flags(times - 20 * (np.arange(2048) % 100 == 0)[:, None, None]).all()


@pytest.mark.parametrize("shape", [(512, 1), (64, 10)])
def test_few_independent_draws_are_not_said_to_disagree(shape):
    found = Assessment.of({"x": stationary(0, (*shape, 100))}, ["x"])
    assert found.r_hat > 1.01
    assert found.problems(0, "") == []

"""Diagnostics against arviz-stats and against the closed forms of an AR(1) chain."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from bayesdsl.errors import ModelError
from bayesdsl.results.diagnostics import diagnose, effective_size, mcse_mean, mcse_quantile

AXES = {"chain_axis": 0, "draw_axis": 1}


def autoregression(rho, shape):
    noise = np.random.default_rng(0).normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], noise, axis=1)


CASES = {
    "independent": autoregression(0, (4, 1000, 40)),
    "slow": autoregression(0.95, (4, 1000, 3, 2)),
    "antithetic": autoregression(-0.6, (4, 500, 5)),
    "short": autoregression(0.3, (4, 30, 5)),
    "float32": autoregression(0.5, (2, 400, 5)).astype(np.float32),
    "shifted chain": autoregression(0.5, (4, 400, 5)) + np.array([0, 0, 0, 2])[:, None, None],
    "wide chain": autoregression(0.5, (4, 400, 5)) * np.array([1, 1, 1, 4])[:, None, None],
    "repeats": np.repeat(autoregression(0.2, (4, 200, 5)), 3, axis=1),
    "small integers": np.round(3 * autoregression(0.7, (4, 600, 5))).astype(np.int8),
    "wide integers": np.round(1e4 * autoregression(0.7, (4, 600, 5))).astype(np.int64),
}


@pytest.mark.parametrize("draws", CASES.values(), ids=CASES)
def test_agrees_with_arviz(draws):
    found, exact = diagnose(draws), draws.astype(float)
    np.testing.assert_allclose(found.ess_bulk, array_stats.ess(exact, method="bulk", **AXES), rtol=1e-3)
    np.testing.assert_allclose(found.ess_tail, array_stats.ess(exact, method="tail", prob=0.05, **AXES), rtol=1e-3)
    np.testing.assert_allclose(found.r_hat, array_stats.rhat(exact, method="rank", **AXES), rtol=1e-5)
    np.testing.assert_allclose(effective_size(draws), array_stats.ess(exact, method="mean", **AXES), rtol=1e-3)
    np.testing.assert_allclose(mcse_mean(draws), array_stats.mcse(exact, method="mean", **AXES), rtol=1e-3)
    expected = array_stats.mcse(exact, method="quantile", prob=0.2, **AXES)
    np.testing.assert_allclose(mcse_quantile(draws, 0.2), expected, rtol=1e-3)


@pytest.mark.parametrize("chains", [1, 4])
def test_effective_size_of_an_autoregression(chains):
    draws = autoregression(0.8, (chains, 20_001, 30))
    for size in (effective_size(draws), diagnose(draws).ess_bulk):
        assert abs(size.mean() - chains * 20_001 * 0.2 / 1.8) < 4 * size.std() / np.sqrt(30)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint64, np.int64, float])
def test_a_binary_site_falls_back_on_what_is_defined(dtype):
    draws = (autoregression(0.5, (4, 500)) > 0.3).astype(dtype)
    found, size = diagnose(draws), array_stats.ess(draws.astype(float), method="mean", **AXES)
    assert found.ess_bulk == pytest.approx(size, rel=1e-3)
    assert found.ess_tail == pytest.approx(size, rel=1e-3)
    assert found.r_hat == pytest.approx(array_stats.rhat(draws.astype(float), method="split", **AXES), rel=1e-5)


def test_integers_may_fill_their_type():
    draws = np.random.default_rng(0).integers(-128, 128, size=(4, 1000, 3)).astype(np.int8)
    found, expected = diagnose(draws), diagnose(draws.astype(float))
    np.testing.assert_allclose(found.ess_tail, expected.ess_tail)
    np.testing.assert_allclose(found.r_hat, expected.r_hat)


@pytest.mark.parametrize("dtype", [int, float])
def test_constant_and_stuck_chains(dtype):
    draws = np.round(10 * autoregression(0, (3, 100, 4))).astype(dtype)
    draws[:, :, 0] = 7
    draws[:, :, 1] = np.array([1, 2, 2])[:, None]
    draws[0, :, 2] = 0
    found = diagnose(draws)
    assert np.isnan([found.r_hat[0], found.ess_bulk[0], found.ess_tail[0], mcse_mean(draws)[0]]).all()
    assert found.r_hat[1] == np.inf
    assert found.r_hat[2] > 1.1


def test_nan_spoils_only_its_own_scalar():
    draws = autoregression(0, (4, 100, 2))
    draws[1, 5, 0] = np.nan
    found = diagnose(draws)
    errors = (effective_size(draws), mcse_mean(draws), mcse_quantile(draws, 0.5))
    for statistic in (found.ess_bulk, found.ess_tail, found.r_hat, *errors):
        assert np.isnan(statistic).tolist() == [True, False]


def test_infinite_draws_have_ranks_but_no_mean():
    draws = autoregression(0, (4, 100))
    infinite = np.where(draws == draws.max(), np.inf, draws)
    assert diagnose(infinite).ess_bulk == diagnose(draws).ess_bulk
    assert np.isnan(mcse_mean(infinite))


@pytest.mark.parametrize("length", [0, 1, 7])
def test_too_few_draws_give_nan(length):
    draws = np.random.default_rng(0).normal(size=(4, length))
    found = diagnose(draws)
    assert np.isnan([found.r_hat, found.ess_bulk, effective_size(draws), mcse_mean(draws)]).all()
    assert np.isnan(mcse_quantile(draws, 0.5))


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_any_scale(scale):
    draws = autoregression(0.5, (4, 200))
    assert mcse_mean(draws * scale) / scale == pytest.approx(mcse_mean(draws))


def test_refuses_draws_without_a_chain_axis():
    with pytest.raises(ModelError, match="chain, draw"):
        diagnose(np.zeros(10))


@pytest.mark.parametrize("length", [9, 128, 301])
def test_labels_counted_as_bits_agree_with_the_same_numbers_ranked_as_floats(length):
    levels = np.array([-128, -3, 0, 1, 2, 7, 100, 127], np.int8)
    labels = levels[(3 + autoregression(0.7, (3, length, 50)) * np.linspace(0, 2, 50)).round().clip(0, 7).astype(int)]
    labels[0, :, -5:] = 7
    for name, found in vars(diagnose(labels)).items():
        np.testing.assert_allclose(found, getattr(diagnose(labels.astype(float)), name), rtol=1e-3)
    np.testing.assert_allclose(mcse_mean(labels), mcse_mean(labels.astype(float)))


def test_a_quick_look_finds_each_kind_of_bad_scalar_among_many():
    draws, slow = autoregression(0, (4, 500, 600)), autoregression(0.9, (4, 500))
    draws[..., 0] = slow
    draws[0, :, 1] += 0.4
    draws[0, :, 2] *= 1.5
    draws[..., 3] = np.where(slow < -1.7, -5 + draws[..., 3], draws[..., 3])
    draws[..., 4] = np.where(slow < -2, -1, 0)
    draws[0, :, 5] = 0.1
    draws[..., 6] = np.exp(20 * slow)
    found, exact = diagnose(draws, only_the_worst=True), diagnose(draws)
    assert np.isnan(found.r_hat).mean() > 0.9
    for name in ("ess_bulk", "ess_tail", "r_hat"):
        np.testing.assert_allclose(getattr(found, name)[:7], getattr(exact, name)[:7])

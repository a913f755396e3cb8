"""The truths and the verdicts of the benchmark of multimodal models."""

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.modes.judging import FLAGGED, RIGHT, SILENTLY_WRONG, Case
from benchmarks.modes.models import CASES
from benchmarks.modes.quadrature import axis, linear, on_grid


def test_a_truth_matches_the_odds_that_symmetry_gives():
    """The likelihood is even in the gain, so the prior N(2, 2.5) sets the odds at the size that the data fix."""
    truth = CASES["mirror"]().truth()
    size = truth["size of gain"][0]
    assert truth["positive"][0] == pytest.approx(special.expit(2 * 2 * size / 2.5**2), abs=1e-3)


def test_linear_coefficients_are_integrated_out_exactly():
    x, y = np.random.default_rng(0).normal(size=(2, 7))
    wanted = stats.multivariate_normal(cov=9 + np.outer(x, x) + 0.25 * np.eye(7)).logpdf(y)
    assert linear(y, [3, x], 0.5) - 3.5 * np.log(2 * np.pi) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("share", "distance", "is_flagged", "verdict"),
    [
        (0.05, 10, False, RIGHT),
        (0.05, 10, True, FLAGGED),
        (0, 10, True, FLAGGED),
        (0, 10, False, SILENTLY_WRONG),
        (0.25, 10, False, SILENTLY_WRONG),
        (0.05, 10.5, False, SILENTLY_WRONG),
    ],
)
def test_draws_are_judged_against_modes_of_95_and_5_percent(share, distance, is_flagged, verdict):
    def density(x0):
        return np.log(0.95 * stats.norm.pdf(x0, 10) + 0.05 * stats.norm.pdf(x0, -10))

    case = Case(
        model=None,
        posterior=lambda: on_grid(density, x0=axis(-30, 30, (-15, -5), (5, 15))),
        checks=lambda p: {"negative": p.x0 < 0, "size": abs(p.x0)},
    )
    rng = np.random.default_rng(0)
    x = rng.normal(np.where(rng.random((4, 1000, 1)) < share, -distance, distance))
    assert case.verdict({"x": x}, is_flagged, case.truth()) == verdict

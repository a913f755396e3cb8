"""`coverage` and `calibrate`: do a model's posteriors hold the truth as often as they say?

`calibrate` is simulation-based calibration (Talts, Betancourt, Simpson, Vehtari and Gelman, 2018).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import chdtrc

from bayesdsl.decision import hpd, interval
from bayesdsl.decision.arguments import check_prob
from bayesdsl.errors import ModelError, Problem, warn
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.results.display import with_problems
from bayesdsl.results.draws import as_draws
from bayesdsl.results.fit import labelled
from bayesdsl.sampling.options import chosen_seed, whole_number
from bayesdsl.studies.design import Design
from bayesdsl.studies.refits import Refitter

RANKED_DRAWS = 99
_KINDS = ("hpd", "upper", "equal-tailed")
_ESS_FOR_RANKS = 200
_ESS_FOR_REGIONS = 1000
_LEVEL = 0.001


@dataclass(frozen=True, eq=False, repr=False)
class Coverage:
    """How often a posterior region held the truth, as `bd.coverage` gives it.

    Attributes:
        coverage: The share of replicates, by point and by element of the target.
        mcse: Its Monte Carlo standard error.
        prob: The posterior probability of the region.
        kind: `"hpd"`, `"upper"` or `"equal-tailed"`.
        unconverged: How many refits have a problem. Their draws were used all the same.
        plans: How many refits ran each kind of sampling plan.
        problems: What went wrong in those refits.
        seed: The seed that repeats the result.
    """

    coverage: xr.DataArray
    mcse: xr.DataArray
    prob: float
    kind: str
    unconverged: int
    plans: Mapping[str, int]
    problems: list[Problem]
    seed: int

    def to_frame(self) -> pd.DataFrame:
        return xr.Dataset({"coverage": self.coverage, "mcse": self.mcse}).to_dataframe()

    def __repr__(self) -> str:
        lines = [f"Coverage of the {100 * self.prob:.4g}% {self.kind} region", repr(self.to_frame())]
        return with_problems(lines, self.problems)


def coverage(
    m: Model,
    *,
    target: str,
    at: Mapping[str, Any] | None,
    prob: float = 0.95,
    kind: Literal["hpd", "upper", "equal-tailed"] = "hpd",
    replicates: int = 1000,
    seed: int | None = None,
    device: Any = "auto",
    progress: bool | Literal["auto"] = "auto",
) -> Coverage:
    """The frequentist coverage of a credible interval: how often it holds the true value in simulated data.

    Args:
        m: A model. Its data give only the shapes.
        target: The site or deterministic quantity whose interval is checked, or one element, such as `"b[1]"`.
        at: `{site: true values}`. Other sites are drawn from their priors. With None, all sites are.
        prob: The posterior probability of the region.
        kind: An HPD region, an upper bound or an equal-tailed interval.
        replicates: How many data sets to simulate at each point.
        seed: Fixes the simulated data and the refits. By default, a fresh seed is drawn and recorded.
        device: As for `bd.fit`.
        progress: As for `bd.fit`.

    Returns:
        A `Coverage`, with `.coverage` and `.mcse` by point and element, `.prob`, `.kind`, `.unconverged`, `.plans`,
        `.problems` and `.seed`.

    Example:
        >>> @bd.model
        ... def waits():
        ...     bd.observe("x", dist.Exponential(bd.sample("rate", dist.LogFlat())), shape=5)
        >>> found = bd.coverage(waits(), target="rate", at={"rate": [2.0]}, kind="upper", replicates=200, seed=0)
        >>> bool(abs(found.coverage - 0.95) < 0.07)  # this prior gives exact coverage
        True
    """
    design, seed, prob = Design(m), chosen_seed(seed), check_prob(prob)
    design.add_target(target)
    if kind not in _KINDS:
        raise ModelError(f"kind must be one of {list(_KINDS)}; got {kind!r}.")
    points, replicates = design.points(at), whole_number("replicates", replicates, 2)
    refitter = Refitter(design, [target], seed=seed, ess=_ESS_FOR_REGIONS, device=device, progress=progress)
    hits = np.zeros((len(points), *design.statements.quantities[target].shape))
    for k, point in enumerate(points):
        simulated = design.simulated(point, replicates, seed, [target, *design.outcomes])
        for rows, draws in refitter.each(simulated):
            hits[k] += _holds(draws[target], simulated[target][rows], prob, kind).sum(axis=0)
    share = labelled({target: hits / replicates}, design.statements, ("point",))[target]
    share = share.assign_coords(
        {name: ("point", [each[name] for each in points]) for name, value in points[0].items() if not value.ndim}
    )
    smoothed = (share * replicates + 1) / (replicates + 2)  # so that a share of 0 or 1 still has an error
    mcse = (smoothed * (1 - smoothed) / replicates) ** 0.5
    return Coverage(share.rename("coverage"), mcse.rename("mcse"), prob, kind, *_reported(refitter), seed)


def _holds(draws: HostArray, truth: HostArray, prob: float, kind: Any) -> HostArray:
    if kind == "hpd":
        return np.asarray(hpd(as_draws(draws, chains=True), prob).contains(truth))
    found = interval(as_draws(draws, chains=True), prob, kind)
    return np.asarray((np.asarray(found.low) <= truth) & (truth <= np.asarray(found.high)))


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The ranks of the truth among posterior draws, as `bd.calibrate` gives them.

    Attributes:
        ranks: By site, replicate and element, how many of 99 draws lie below the truth. Ties are broken at random.
        p_values: For each site, the p value of a test for uniform ranks, corrected for its number of elements.
        passed: Whether all sites together pass that test at the 0.1% level, and every refit converged.
        unconverged: How many refits have a problem. Their draws were used all the same.
        plans: How many refits ran each kind of sampling plan.
        problems: What went wrong in those refits.
        seed: The seed that repeats the result.
    """

    ranks: Mapping[str, xr.DataArray]
    p_values: Mapping[str, float]
    passed: bool
    unconverged: int
    plans: Mapping[str, int]
    problems: list[Problem]
    seed: int

    def __repr__(self) -> str:
        worst, replicates = min(self.p_values, key=self.p_values.__getitem__), len(next(iter(self.ranks.values())))
        verdict = f"Calibration {'passed' if self.passed else 'failed'} on {replicates:,} replicates"
        lines = [(f"{verdict}; the least uniform ranks are those of {worst!r} (p = {self.p_values[worst]:.2g}).")]
        return with_problems(lines, self.problems)


def calibrate(
    m: Model,
    *,
    replicates: int = 1000,
    seed: int | None = None,
    truth: Model | None = None,
    device: Any = "auto",
    progress: bool | Literal["auto"] = "auto",
) -> Calibration:
    """Simulation-based calibration (SBC): if the sampler is right, each true value's rank among its draws is uniform.

    Args:
        m: A model with proper priors. Its data give only the shapes.
        replicates: How many data sets to simulate and fit.
        seed: Fixes the simulated data and the refits. By default, a fresh seed is drawn and recorded.
        truth: Another model with the same sites to simulate from, to see how `m` fares where it is wrong.
        device: As for `bd.fit`.
        progress: As for `bd.fit`.

    Returns:
        A `Calibration`, with `.passed`, `.ranks` and `.p_values` by site, `.unconverged`, `.plans`, `.problems` and
        `.seed`.

    Example:
        >>> @bd.model
        ... def waits(mean):
        ...     bd.observe("x", dist.Exponential(bd.sample("rate", dist.Gamma(20, 20 / mean))), shape=5)
        >>> bd.calibrate(waits(1.0), truth=waits(2.0), replicates=100, seed=0).passed  # the prior is wrong
        False
    """
    design, seed, replicates = Design(m), chosen_seed(seed), whole_number("replicates", replicates, 20)
    source, names = design if truth is None else Design(truth), design.unknowns
    if not names:
        raise ModelError("The model has no unknowns, so there is nothing to calibrate.")
    for name, site in design.statements.sites.items():
        if getattr(source.statements.quantities.get(name), "shape", None) != site.shape:
            raise ModelError(f"The model in truth= must also have the site '{name}', with the shape {site.shape}.")
    simulated = source.simulated({}, replicates, seed, [*names, *design.outcomes])
    refitter = Refitter(design, names, seed=seed, ess=_ESS_FOR_RANKS, device=device, progress=progress)
    ranks, rng = {name: np.zeros(simulated[name].shape, np.int64) for name in names}, np.random.default_rng([seed, 2])
    for rows, draws in refitter.each(simulated):
        for name, each in draws.items():
            flat, true = each.reshape(-1, *each.shape[2:]), simulated[name][rows]
            spaced = flat[np.linspace(0, len(flat) - 1, RANKED_DRAWS).astype(int)]
            ranks[name][rows] = (spaced < true).sum(axis=0) + rng.integers((spaced == true).sum(axis=0) + 1)
    p_values = {name: _evenness(each) for name, each in ranks.items()}
    passed = min(p_values.values()) * len(names) > _LEVEL and not refitter.unconverged
    dataset = labelled(ranks, design.statements, ("replicate",))
    return Calibration({name: dataset[name] for name in names}, p_values, passed, *_reported(refitter), seed)


def _evenness(ranks: HostArray) -> float:
    """Neyman's smooth test: a shift, too wide or narrow a posterior, and two finer departures."""
    grid = np.linspace(-1, 1, RANKED_DRAWS + 1)
    polynomials = np.linalg.qr(np.polynomial.legendre.legvander(grid, 4))[0][:, 1:] * np.sqrt(len(grid))
    squares = sum(each[ranks].sum(axis=0) ** 2 for each in polynomials.T) / len(ranks)
    return float(min(1.0, chdtrc(4, np.max(squares)) * np.size(squares)))


def _reported(refitter: Refitter) -> tuple[int, dict[str, int], list[Problem]]:
    """The fields that tell how the refits went. Each problem is also raised as a warning."""
    warn(refitter.problems)
    return refitter.unconverged, dict(refitter.plans), refitter.problems

"""`importance`: weighted draws, and expectations under them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import softmax

from bayesdsl.approximate.diagnosis import in_words
from bayesdsl.approximate.estimates import warned
from bayesdsl.approximate.proposing import Batch, Proposer
from bayesdsl.decision.each_draw import each_draw
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.draws import NEEDS_WEIGHTS, as_draws
from bayesdsl.results.fit import Draws, labelled
from bayesdsl.results.posteriors import Posterior
from bayesdsl.results.tails import pareto_k
from bayesdsl.sampling.options import chosen_seed, refuse_if_too_large, whole_number

OfADraw = Callable[[Mapping[str, Any]], Any]

_HIGHEST_K = 0.7
_LEAST_ESS = 20


@dataclass(frozen=True, eq=False, repr=False)
class WeightedDraws:
    """Draws of the proposal, not of the posterior. It is no mapping, so that no verb on posteriors takes it for one."""

    proposed: Draws
    log_weights: HostArray
    """The model's log density, with all constants, less the proposal's."""
    ess: float
    pareto_k: float
    seed: int
    problems: list[str]
    _out_of_reach: dict[str, Batch]

    def __getitem__(self, name: str) -> xr.DataArray:
        return self.proposed[name].assign_attrs({NEEDS_WEIGHTS: 1})

    def __contains__(self, name: object) -> bool:
        return name in self.proposed

    def mean(self, f: OfADraw, normalise: bool = True) -> HostArray:
        """The posterior mean of `f(draw)`; with `normalise=False`, its integral against the model's density."""
        return self._estimate(f, normalise)[0]

    def mcse(self, f: OfADraw, normalise: bool = True) -> HostArray:
        """The Monte Carlo error of `mean`."""
        return self._estimate(f, normalise)[1]

    def resample(self, draws: int | None = None, *, seed: int | None = None) -> Draws:
        """Posterior draws of equal weight. By default as many as the ESS, so that their number does not flatter."""
        self._refuse_if_missing(list(self._out_of_reach))
        count, seed = max(1, round(self.ess)) if draws is None else whole_number("draws", draws, 1), chosen_seed(seed)
        rng = np.random.default_rng(seed)
        running = np.cumsum(softmax(self.log_weights))
        rows = np.searchsorted(running, (np.arange(count) + rng.uniform()) / count * running[-1])
        return Draws(self.proposed.dataset.isel(draw=rng.permutation(rows)).assign_coords(draw=np.arange(count)), seed)

    def _estimate(self, f: OfADraw, normalise: bool) -> tuple[HostArray, HostArray]:
        missed = self._out_of_reach
        self._refuse_if_missing([name for name in missed if normalise or _applied(f, missed[name]).any()])
        counts, total = self.log_weights > -np.inf, self.log_weights.size
        values = _applied(f, {name: draws.to_numpy()[0, counts] for name, draws in self.proposed.items()})
        if not np.isfinite(values).all():
            raise ModelError("f is NaN or infinite at a draw that has weight, so it has no mean. Check its formula.")
        top = self.log_weights.max()
        weights = np.exp(self.log_weights[counts] - top).reshape(-1, *[1] * (values.ndim - 1))
        if normalise:
            mean = (weights * values).sum(0) / weights.sum()
            return mean, np.linalg.norm(weights * (values - mean), axis=0) / weights.sum()
        if abs(top) > 700:
            raise ModelError(
                f"The weights are about exp({top:.0f}), beyond what a float holds. Use normalise=True, or work with "
                "log_weights."
            )
        mean = (weights * values).sum(0) / total
        squares = ((weights * values - mean) ** 2).sum(0) + (total - len(values)) * mean**2
        return np.exp(top) * mean, np.exp(top) * np.sqrt(squares / (total - 1) / total)

    def _refuse_if_missing(self, names: list[str]) -> None:
        if names:
            raise ModelError(
                f"The proposal for {in_words(names)} does not cover the posterior's support, so the answer would be "
                "wrong. Widen it; or, for a tail, use normalise=False with an f that is zero outside the proposal."
            )

    def __repr__(self) -> str:
        lines = [
            f"{self.log_weights.size:,} weighted draws (seed {self.seed}) of {', '.join(self.proposed)}: ESS "
            f"{self.ess:,.0f}, Pareto k {self.pareto_k:.2f}",
            *(f"The proposal covers only part of the posterior of '{name}'." for name in self._out_of_reach),
        ]
        return "\n".join([*lines, *(f"Problem: {problem}" for problem in self.problems)])


def importance(m: Model, proposal: Mapping[str, Any], *, draws: int, seed: int | None = None) -> WeightedDraws:
    """Draws from `{site: distribution}`, weighted to the posterior. Sites left out are drawn from their priors."""
    statements = as_model(m).statements
    m.require_sought_labels()
    seed, draws = chosen_seed(seed), whole_number("draws", draws, 2)
    if not statements.sites:
        raise ModelError(f"'{m.name}' has no unknowns, so there is nothing to draw.")
    nodes = {name: site.variable for name, site in statements.sites.items()} | dict(statements.deterministics)
    refuse_if_too_large(nodes, draws, "Ask for fewer draws.")
    with float64():
        proposer = Proposer(m, proposal)
        values, log_weights = proposer.weighted(seed, draws)
        if not np.isfinite(log_weights).any():
            raise ModelError(
                f"All {draws:,} weights are zero: no draw fell where the posterior is positive. Move the proposal for "
                f"{in_words(proposal or statements.sites)} to where the priors and the data allow."
            )
        weights = np.exp(np.round(log_weights - log_weights.max(), 8))  # rounding errors have a tail of their own
        ess, k = float(1 / (softmax(log_weights) ** 2).sum()), float(pareto_k(weights))
        out_of_reach = proposer.out_of_reach(values, log_weights)
    problems = [
        f"A few draws carry the weight (Pareto k {k:.2f}, ESS {ess:,.0f} of {draws:,}), so means and their errors "
        "cannot be trusted. Centre the proposal on the posterior and give it heavier tails, or use bd.fit."
    ] * (k > _HIGHEST_K or ess < min(_LEAST_ESS, draws / 4))
    shaped = {name: values[name][None] for name in statements.dims if name in values}
    proposed = Draws(labelled(shaped, statements), seed)
    return WeightedDraws(proposed, log_weights, ess, k, seed, warned(problems), out_of_reach)


def _applied(f: OfADraw, draws: Batch) -> HostArray:
    if not callable(f):
        raise ModelError(f"f must be a function of one draw, as in lambda draw: draw['mu']; got {f!r}.")
    posterior = Posterior({name: as_draws(array, chains=False) for name, array in draws.items()})
    return each_draw(lambda pick: f(posterior.draw(pick)), posterior.count, "f").astype(float)

"""`evidence`: the probability of the data under a model, with its unknowns integrated out.

What has a closed form is marginalised first. The rest is integrated exactly where that is possible, and otherwise by
bridge sampling from draws of it.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayesdsl.comparison.bridge import WANTED_ERROR, Integral, by_weights, from_draws
from bayesdsl.comparison.criteria import APPROXIMATIONS, Approximation, approximated
from bayesdsl.comparison.gamma_integrals import gamma_integral
from bayesdsl.comparison.marginal import Marginal, in_order, marginals, smallest
from bayesdsl.comparison.normalisers import (
    improper_sites,
    refuse_if_improper,
    refuse_unknown_normalisers,
    shared_improper,
)
from bayesdsl.errors import FitWarning, ModelError, Problem, quoted, warn
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.evaluate import Values, evaluate_on_host, work
from bayesdsl.graph.sums import total
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import missing_cells_of
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.batching import batch_size
from bayesdsl.planning.planner import first_draft
from bayesdsl.predictive.simulate import Simulator
from bayesdsl.program import propriety, symmetry
from bayesdsl.program.program import Program
from bayesdsl.program.rewrites import POWER, fix, temper
from bayesdsl.results.display import rounded
from bayesdsl.results.fit import Fit
from bayesdsl.sampling import fit as fitting
from bayesdsl.sampling.each_draw import in_each_draw, site_draws
from bayesdsl.sampling.identity import require_same_model
from bayesdsl.sampling.options import chosen_seed
from bayesdsl.search.modes import find_modes
from bayesdsl.search.space import search_spaces

METHODS = ("auto", "exact", "bridge", "importance", "prior", *APPROXIMATIONS)

CHAINS = 8  # twice the usual, to find more of any modes
_FIRST_ESS, SHARED_ESS = 1000, 2000
_MOST_ESS = 32_000
_ENUMERATED_WORK = 1e6
_PRIOR_DRAWS = 2**16
_MOST_PRIOR_DRAWS = 2**22
_MOST_PRIOR_WORK = 2e10
_LARGE_ERROR = 0.1
_NOTABLE_SHARE = 0.01


@dataclass(frozen=True, repr=False)
class Evidence:
    """The marginal likelihood of a model, as `evidence` gives it.

    Attributes:
        log: Its logarithm.
        mcse: The Monte Carlo error of `log`. It is 0 for an approximation, whose own error is a problem above 1.
        method: The one that was used. It is never `"auto"`.
        seed: The seed that gives this result again.
        problems: The reasons to doubt it.
    """

    log: float
    mcse: float
    method: str
    seed: int
    problems: tuple[Problem, ...] = ()

    def __repr__(self) -> str:
        error = f", mcse {self.mcse:.2g}" if self.mcse else ""
        lines = [f"Log evidence: {rounded(self.log, self.mcse or 1e-3)} ({self.method}{error})"]
        return "\n".join(lines + [f"Problem: {problem}" for problem in self.problems])


def evidence(m: Model, *, method: str = "auto", fit: Fit | None = None, seed: int | None = None) -> Evidence:
    """The evidence (marginal likelihood) of a model, on the log scale.

    Args:
        m: A model with its data bound, and with proper priors.
        method: `"exact"`, `"bridge"`, `"importance"`, `"prior"`, `"laplace"` or `"bic"`. `"auto"` is exact where that
            is possible, and otherwise uses bridge sampling until the error is about 0.02.
        fit: A fit of `m` whose draws are reused. New draws are made only if it missed a mode.
        seed: Makes the result reproducible. By default one is chosen, and kept in the result.

    Returns:
        An `Evidence`, with `.log`, its Monte Carlo error `.mcse`, the `.method` that was used, `.seed` and `.problems`.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> found = bd.evidence(coin(7, 9))
        >>> found.method, f"{np.exp(found.log):.3f}"
        ('exact', '0.100')
    """
    return evidence_sharing(as_model(m), method, fit, chosen_seed(seed))


def evidence_sharing(
    m: Model,
    method: str,
    fit: Fit | None,
    seed: int,
    shared: Callable[[], Fit] | None = None,
    among: Sequence[Model] = (),
) -> Evidence:
    """`shared` gives the fit of a caller that needs one too: of all the sites, with `CHAINS` and `SHARED_ESS`.

    `among` are all the models of a comparison. The result may hold the constant of an improper prior that they share.
    """
    m.require_sought_labels()
    if method not in METHODS:
        raise ModelError(f"method must be one of {list(METHODS)}; got {method!r}.")
    if fit is not None:
        require_same_model(m, fit, "fit=")
        fit = fit if all(part in fit for part in m.statements.parts) else None  # it lacks what the sampler moved
    cancelled = shared_improper(among or [m])
    refuse_unknown_normalisers(m, cancelled)
    refuse_if_improper(m, cancelled)
    with float64():
        found = Integrator(m, seed, shared=None if m.statements.parts else shared).evidence(method, fit)
    warn(found.problems)
    return found


class Integrator:
    """The integral of a model's joint density, whatever its normalisers. Use it within `float64`.

    The likelihood is raised to the `power`. Sites that no data depend on are left out, unless `keeps_sites`; outcomes
    without data always are.
    """

    def __init__(
        self,
        m: Model,
        seed: int,
        *,
        power: float = 1.0,
        keeps_sites: bool = False,
        shared: Callable[[], Fit] | None = None,
    ) -> None:
        self.model, self.seed, self._power, self._keeps_sites = m, seed, power, keeps_sites
        self._shared = shared

    @functools.cached_property
    def _untempered(self) -> tuple[Program, Sequence[Values]]:
        statements = self.model.statements
        kept = [name for name, site in statements.sites.items() if name in statements.dims and not site.is_outcome]
        draft = first_draft(Program.of(statements), kept if self._keeps_sites else ())[0]
        return draft.program, draft.points

    @functools.cached_property
    def program(self) -> Program:
        program = self._untempered[0]
        return program if self._power == 1 else fix(temper(program), {POWER: self._power})

    @property
    def points(self) -> Sequence[Values]:
        """At which the density is positive."""
        return self._untempered[1]

    @functools.cached_property
    def marginals(self) -> list[Marginal]:
        return marginals(self.program, self.points)

    def evidence(self, method: str = "auto", fit: Fit | None = None) -> Evidence:
        if self._power == 1 and improper_sites(self.model.statements):
            propriety.refuse_if_improper(self.program, self.points)
        if method in ("auto", "exact") and self.exact is not None:
            return Evidence(self.exact, 0.0, "exact", self.seed)
        if method == "exact":
            raise ModelError(
                f"The evidence of '{self.model.name}' has no closed form: {quoted(self.marginals[0].left)} cannot be "
                "integrated out with the rest. Use method='auto'."
            )
        if method in APPROXIMATIONS:
            rough = self.approximation(method)
            return Evidence(rough.log, 0.0, method, self.seed, rough.problems("log evidence"))
        method, (log, mcse, problems, _) = self._from_the_prior() if method == "prior" else self._sampled(method, fit)
        if mcse > _LARGE_ERROR:
            message = (
                f"The Monte Carlo error of the log evidence is still {mcse:.2g}, and may really be larger, because the "
                "posterior is far from the distribution that was fitted to it. Pass a longer fit in fit=, or compare "
                "the models with bd.loo."
            )
            problems += (Problem("evidence_error", message),)
        return Evidence(log, mcse, method, self.seed, problems)

    @functools.cached_property
    def exact(self) -> float | None:
        fixed = [factor.terms for factor in self.model.statements.factors.values() if not factor.terms.reads]
        if any((terms == -np.inf).any() for terms in evaluate_on_host(fixed, {})):
            return -math.inf
        found = gamma_integral(self.marginals[:2])
        log = None if found is None else float(np.logaddexp.reduce(found[1].log_mass))
        if log == math.inf:
            raise ModelError(
                f"The posterior of '{self.model.name}' is improper: there are too few data, or they vary too little, "
                "for its improper prior. Give it proper priors."
            )
        return log

    def approximation(self, method: str) -> Approximation:
        """The check takes no seed, so that an approximation always has the same problems."""
        return approximated(self.model, method, lambda: Integrator(self.model, 0).evidence().log)

    def _sampled(self, method: str, fit: Fit | None) -> tuple[str, Integral]:
        mixture = symmetry.find(self.program, self.points)
        marginal = smallest(self.marginals, _ENUMERATED_WORK, mixture)
        rng, ess, own = np.random.default_rng(self.seed), float(_FIRST_ESS), None
        if fit is not None:
            fitted = fit
        elif self._shared:
            fitted, ess = self._shared(), SHARED_ESS
        else:
            fitted = own = self.fitted(marginal, ess)
        while True:
            problems = tuple(problem for problem in fitted.problems if problem.kind != "label_switching")
            # Chains that disagree give their modes the wrong weights. That misleads a bridge, but not a proposal.
            disagree = any(problem.kind == "r_hat" for problem in problems)
            bridges = method == "bridge" or (method == "auto" and not disagree)
            folded, sort = in_order(marginal, mixture, draws := self.draws(marginal, fitted))
            modes = None if fit is None else self._modes(draws)  # a fit that is made here has searched for itself
            found = from_draws(folded, sort(draws), rng, bridges=bridges, modes=modes and sort(modes))
            if found.misses_a_mode:
                return self._sampled_afresh(method, found)
            if fit is not None or problems or found.mcse <= WANTED_ERROR or ess >= _MOST_ESS:
                return "bridge" if bridges else "importance", found._replace(problems=problems + found.problems)
            ess = min(ess * max(2, 1.5 * (found.mcse / WANTED_ERROR) ** 2), _MOST_ESS)
            fitted = own = self.fitted(marginal, ess, own)

    def _modes(self, draws: Mapping[str, HostArray]) -> dict[str, HostArray] | None:
        """Those that matter, as one chain of draws. A site that the search does not move is as in the last draw."""
        rng, last = np.random.default_rng(self.seed), {name: each[-1, -1] for name, each in draws.items()}
        start, points = {**self.points[0], **last}, list[Values]()
        for space in search_spaces(self.program, self.points):
            if (found := find_modes(space, start, rng)) is not None:
                weighty = itertools.compress(
                    found.notable, (found.shares > _NOTABLE_SHARE / 5) | (not space.weighs_well)
                )
                points += [start | space.with_labels(mode.point, start, rng) for mode in weighty]
        return {name: np.array([[point[name] for point in points]]) for name in draws} if points else None

    def _sampled_afresh(self, method: str, partial: Integral) -> tuple[str, Integral]:
        """In place of the integral over the part of the posterior that a given fit covers."""
        method, found = self._sampled(method, None)
        share = -math.expm1(min(partial.log - found.log, 0))
        message = (
            f"The fit missed a region with about {share:.0%} of the posterior, such as a second mode. The evidence "
            "comes from new draws, which cover it."
        )
        is_notable = share > max(_NOTABLE_SHARE, 3 * math.hypot(partial.mcse, found.mcse))
        return method, found._replace(problems=found.problems + (Problem("missed_mode", message),) * is_notable)

    def fitted(self, marginal: Marginal, ess: float, earlier: Fit | None = None) -> Fit:
        sources = {missing_cells_of(name): name for name in self.model.statements.imputed}
        keep = [sources.get(name, name) for name in marginal.drawn]
        m = self.model if self._power == 1 else Model(replace(self.model.unchanged_body(), power=self._power))
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            if earlier is not None:
                return fitting.fit(m, resume=earlier, ess=ess, progress=False)
            return fitting.fit(m, seed=self.seed, chains=CHAINS, ess=ess, keep=keep, progress=False)

    def draws(self, marginal: Marginal, fit: Fit) -> dict[str, HostArray]:
        flat = site_draws(self.model.statements, fit, frozenset(marginal.drawn))
        return {name: each.reshape(fit.dataset.sizes["chain"], -1, *each.shape[1:]) for name, each in flat.items()}

    def _from_the_prior(self) -> tuple[str, Integral]:
        statements = self.model.statements
        if improper := improper_sites(statements):
            raise ModelError(
                f"method='prior' draws from the prior, and the prior of {quoted(improper)} is improper. Use "
                "method='auto'."
            )
        likelihood = sum_of(
            total(factor.terms) for factor in statements.factors.values() if factor.role == "likelihood"
        )
        simulator, logs = Simulator(self.model.unchanged_body(), statements, self.seed), np.zeros(0)
        size = sum(site.size for site in statements.sites.values())
        count = max(256, batch_size(size / 4, _PRIOR_DRAWS))
        most = min(_MOST_PRIOR_DRAWS, _MOST_PRIOR_WORK / (work([likelihood]) + 50 * size))
        while True:
            (more,) = in_each_draw([likelihood], simulator.run({}, count, likelihood.reads), count)
            logs = np.r_[logs, np.where(more < np.inf, more, -np.inf)]
            if not np.isfinite(logs).any():
                raise ModelError(
                    f"None of {count:,} draws from the prior could have given the data. Use method='auto'."
                )
            if (found := by_weights(logs)).mcse <= WANTED_ERROR or len(logs) >= most:
                return "prior", found

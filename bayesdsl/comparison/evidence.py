"""`evidence`: the probability of the data under a model, with its unknowns integrated out."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.approximate.laplace import LARGEST_ERROR, checked_laplace
from bayesdsl.comparison.bridge import WANTED_ERROR, Integral, by_weights, from_draws
from bayesdsl.comparison.criteria import maximised
from bayesdsl.comparison.marginal import Marginal, closed_form, marginals
from bayesdsl.comparison.validity import irregularity, refuse_if_improper, refuse_unknown_normalisers
from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.errors import FitWarning, ModelError, quoted
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.evaluate import Values, evaluate_on_host, work
from bayesdsl.graph.sums import total
from bayesdsl.kernels.rules import Draft
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import missing_cells_of, steps_of
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.planning.planner import first_draft
from bayesdsl.predictive.simulate import Simulator
from bayesdsl.program import symmetry
from bayesdsl.program.program import Program
from bayesdsl.results.display import rounded
from bayesdsl.results.fit import Fit
from bayesdsl.results.label_switching import Symmetry
from bayesdsl.sampling import fit as fitting
from bayesdsl.sampling.each_draw import in_each_draw, site_draws
from bayesdsl.sampling.identity import require_same_model
from bayesdsl.sampling.options import chosen_seed

# A mixture's integral over all labellings, as one over the region where its components are in order.
#
# Each point there stands for all its renumberings, so it does not matter which of them the chains visited.

_MOST_UNEQUAL = 6
_TRIAL_DRAWS = 8
_NEGLIGIBLE = 15.0


def in_order(
    marginal: Marginal, symmetry: Symmetry | None, draws: Mapping[str, HostArray]
) -> tuple[Marginal, dict[str, HostArray]]:
    """The folded density, and the draws (chain, draw, ...) sorted to match."""
    if symmetry is None or not _needs_folding(marginal, symmetry):
        return marginal, dict(draws)
    sortable = [name for name in marginal.continuous if name in symmetry.renamings and symmetry.renamings[name].axes]
    if not sortable:
        return marginal, dict(draws)

    def keys(name: str, array: Array, leading: int) -> Array:
        """The first element of each component."""
        axes = symmetry.renamings[name].axes
        index = (np.arange(symmetry.count) if axis in axes else 0 for axis in range(array.ndim - leading))
        return array[(..., *index)]

    by = max(sortable, key=lambda name: symmetry.separation(keys(name, draws[name], 2).reshape(-1, symmetry.count)))
    ordered = {**draws, **symmetry.apply(draws, np.argsort(keys(by, draws[by], 2), axis=-1), np)}
    orders = _weighty_orders(marginal, symmetry, ordered) if symmetry.unequal_priors else None

    def folded(density: Callable[[Values], Array], values: Values) -> Array:
        if orders is None:
            log_density = density(values) + math.lgamma(symmetry.count + 1)
        else:
            each = lax.map(lambda order: density({**values, **symmetry.apply(values, order, jnp)}), orders)
            log_density = logsumexp(finite_or_impossible(each))
        return jnp.where((jnp.diff(keys(by, values[by], 0)) > 0).all(), log_density, -jnp.inf)

    return replace(marginal, folded=folded), ordered


def _needs_folding(marginal: Marginal, symmetry: Symmetry) -> bool:
    """Chains swap the components of a stick-breaking prior all the time, as they do many with unequal priors."""
    has_sticks = any(marginal.program.factors[name].family is StickBreaking for name in symmetry.renamings)
    return not has_sticks and not (symmetry.unequal_priors and symmetry.count > _MOST_UNEQUAL)


def _weighty_orders(marginal: Marginal, symmetry: Symmetry, draws: Mapping[str, HostArray]) -> HostArray:
    """The renumberings that the priors do not all but rule out."""
    orders = np.array(list(itertools.permutations(range(symmetry.count))))
    if not set(symmetry.unequal_priors) <= draws.keys():
        return orders
    terms, is_weighty = (
        [marginal.program.factors[name].terms for name in symmetry.unequal_priors],
        np.zeros(len(orders), bool),
    )
    chains, length = next(iter(draws.values())).shape[:2]
    for k in range(_TRIAL_DRAWS):
        point = {name: each[k % chains, k * length // _TRIAL_DRAWS] for name, each in draws.items()}
        turned = ({**marginal.base, **point, **symmetry.apply(point, order, np)} for order in orders)
        logs = np.array([sum(each.sum() for each in evaluate_on_host(terms, values)) for values in turned])
        is_weighty |= logs > np.nanmax(logs) - _NEGLIGIBLE
    return orders[is_weighty]


# The Laplace and BIC approximations to the evidence, each with a second estimate to check it by.


class Approximation(NamedTuple):
    method: str
    log: float
    check: float
    """What `log` should be, to a few tenths. It is `log` itself where the `doubts` say why that is not known."""
    doubts: tuple[str, ...] = ()

    def over(self, other: "Approximation") -> "Approximation":
        """Errors that both share cancel."""
        return Approximation(self.method, self.log - other.log, self.check - other.check, self.doubts + other.doubts)

    def problems(self, what: str) -> tuple[str, ...]:
        if self.doubts or not abs(self.log - self.check) > LARGEST_ERROR:
            return self.doubts
        why = (
            "BIC takes each prior to be worth one observation, and needs many observations"
            if self.method == "bic"
            else "The posterior is far from normal"
        )
        return (
            f"method={self.method!r} gives {self.log:.1f} for the {what}, and a check gives about {self.check:.1f}. "
            f"{why}. Use method='auto'.",
        )


def approximated(m: Model, method: str, in_full: Callable[[], float]) -> Approximation:
    """`in_full` gives the log evidence by the usual means. It checks BIC where the posterior has no normal form."""
    posterior = ParameterDensity(m.statements, priors=True)
    if why := irregularity(posterior):
        raise ModelError(f"method={method!r} holds for regular models only, and {why}. Use method='auto'.")
    if not posterior.sites:
        log = maximised(m).log_likelihood
        return Approximation(method, log, log)
    if method == "laplace":
        normal, check = checked_laplace(m)
        log = float(normal.log_evidence or 0.0)
        return Approximation(method, log, *((log, tuple(normal.problems)) if check is None else (check,)))
    log = -maximised(m).bic / 2
    try:
        check = checked_laplace(m).log_evidence
    except ModelError:
        check = None
    return Approximation(method, log, in_full() if check is None else check)


APPROXIMATIONS = ("laplace", "bic")
METHODS = ("auto", "exact", "bridge", "importance", "prior", *APPROXIMATIONS)

_CHAINS = 8  # twice the usual, to find more of any modes
_FIRST_ESS = 1000
_MOST_ESS = 32_000
_ENUMERATED_WORK = 1e6
_COST_OF_A_LABEL = 3  # in real coordinates; the proposal knows nothing of how labels depend on each other
_PRIOR_DRAWS = 2**16
_MOST_PRIOR_DRAWS = 2**22
_MOST_PRIOR_WORK = 2e10
_LARGE_ERROR = 0.1


@dataclass(frozen=True, repr=False)
class Evidence:
    log: float
    mcse: float
    """Of the log. It is 0 for an approximation, whose own error is a problem if it is above 1."""
    method: str
    seed: int
    problems: tuple[str, ...] = ()

    def __repr__(self) -> str:
        error = f", mcse {self.mcse:.2g}" if self.mcse else ""
        lines = [f"Log evidence: {rounded(self.log, self.mcse or 1e-3)} ({self.method}{error})"]
        return "\n".join(lines + [f"Problem: {problem}" for problem in self.problems])


def evidence(m: Model, *, method: str = "auto", fit: Fit | None = None, seed: int | None = None) -> Evidence:
    """The log of the marginal likelihood.

    Args:
        method: `"exact"`, `"bridge"`, `"importance"`, `"prior"`, `"laplace"` or `"bic"`. `"auto"` is exact where that
            is possible, and otherwise draws until the error is about 0.02.
        fit: Draws of `m` to use, in place of new ones.
    """
    m = as_model(m)
    m.require_sought_labels()
    if method not in METHODS:
        raise ModelError(f"method must be one of {list(METHODS)}; got {method!r}.")
    if fit is not None:
        require_same_model(m, fit, "fit=")
        fit = fit if all(part in fit for part in m.statements.parts) else None  # it lacks what the sampler moved
    refuse_unknown_normalisers(m)
    refuse_if_improper(m)
    found = Integrator(m, chosen_seed(seed)).evidence(method, fit)
    for problem in found.problems:
        warnings.warn(problem, FitWarning, stacklevel=2)
    return found


class Integrator:
    """The integral of a model's joint density, whatever its normalisers."""

    def __init__(self, m: Model, seed: int, *, keeps_sites: bool = False) -> None:
        """Sites that no data depend on are left out, unless `keeps_sites`; outcomes without data always are."""
        self.model, self.seed, self._keeps_sites = m, seed, keeps_sites

    @functools.cached_property
    def draft(self) -> Draft:
        statements = self.model.statements
        kept = [name for name, site in statements.sites.items() if name in statements.dims and not site.is_outcome]
        with float64():
            return first_draft(Program.of(statements), kept if self._keeps_sites else ())[0]

    @functools.cached_property
    def marginals(self) -> list[Marginal]:
        with float64():
            return marginals(self.draft.program, self.draft.points)

    def evidence(self, method: str = "auto", fit: Fit | None = None) -> Evidence:
        with float64():
            if method in ("auto", "exact") and self.exact is not None:
                return Evidence(self.exact, 0.0, "exact", self.seed)
            if method == "exact":
                raise ModelError(
                    f"The evidence of '{self.model.name}' has no closed form: {quoted(self.marginals[0].left)} cannot "
                    "be integrated out with the rest. Use method='auto'."
                )
            if method in APPROXIMATIONS:
                rough = self.approximation(method)
                return Evidence(rough.log, 0.0, method, self.seed, rough.problems("log evidence"))
            method, found = ("prior", self._from_the_prior()) if method == "prior" else self._sampled(method, fit)
        large = (
            f"The error of the log evidence is still {found.mcse:.2g}, and may be more, since the draws overlap little."
        )
        return Evidence(
            found.log, found.mcse, method, self.seed, found.problems + (large,) * (found.mcse > _LARGE_ERROR)
        )

    @functools.cached_property
    def exact(self) -> float | None:
        fixed = [factor.terms for factor in self.model.statements.factors.values() if not factor.terms.reads]
        if any((terms == -np.inf).any() for terms in evaluate_on_host(fixed, {})):
            return -math.inf
        found = closed_form(self.marginals[:2])
        log = None if found is None else float(np.logaddexp.reduce(found[1].log_mass))
        if log == math.inf:
            raise ModelError(
                f"The posterior of '{self.model.name}' is improper: the data are too few, or too alike, for its "
                "improper prior."
            )
        return log

    def approximation(self, method: str) -> Approximation:
        """The check takes no seed, so that an approximation always has the same problems."""
        return approximated(self.model, method, lambda: Integrator(self.model, 0).evidence().log)

    def _sampled(self, method: str, fit: Fit | None) -> tuple[str, Integral]:
        mixture = symmetry.find(self.draft.program, self.draft.points)
        marginal = self.smallest([each.enumerating(_ENUMERATED_WORK) for each in self.marginals], mixture)
        rng, ess = np.random.default_rng(self.seed), float(_FIRST_ESS)
        while True:
            fitted = self.fitted(marginal, ess) if fit is None else fit
            problems = tuple(problem for problem in fitted.problems if not problem.startswith("Label switching"))
            # Chains that disagree give their modes the wrong weights. That misleads a bridge, but not a proposal.
            disagree = any(problem.startswith("The chains disagree") for problem in problems)
            bridges = method == "bridge" or (method == "auto" and not disagree)
            folded, draws = in_order(marginal, mixture, self.draws(marginal, fitted))
            found = from_draws(folded, draws, rng, bridges=bridges)
            if fit is not None or problems or found.mcse <= WANTED_ERROR or ess >= _MOST_ESS:
                return "bridge" if bridges else "importance", found._replace(problems=problems + found.problems)
            ess = min(ess * max(2, 1.5 * (found.mcse / WANTED_ERROR) ** 2), _MOST_ESS)

    def smallest(self, candidates: list[Marginal], mixture: Any = None) -> Marginal:
        """The one with the least left to draw, though not nothing. A mixture keeps components to sort its labels by."""
        plain = dataclasses.replace(candidates[-1], enumerates=False)
        if mixture is not None:
            candidates = [each for each in candidates if mixture.renamings.keys().isdisjoint(each.labelled)] or [plain]
        sizes = [each.reals + _COST_OF_A_LABEL * each.labels or math.inf for each in candidates]
        return candidates[int(np.argmin(sizes))] if min(sizes) < math.inf else plain

    def fitted(self, marginal: Marginal, ess: float) -> Fit:
        sources = {missing_cells_of(name): name for name in self.model.statements.imputed}
        keep = [sources.get(name, name) for name in self._drawn(marginal)]
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            return fitting.fit(self.model, seed=self.seed, chains=_CHAINS, ess=ess, keep=keep, progress=False)

    def draws(self, marginal: Marginal, fit: Fit) -> dict[str, HostArray]:
        flat = site_draws(self.model.statements, fit, frozenset(self._drawn(marginal)))
        return {name: each.reshape(fit.dataset.sizes["chain"], -1, *each.shape[1:]) for name, each in flat.items()}

    @staticmethod
    def _drawn(marginal: Marginal) -> list[str]:
        return marginal.continuous + marginal.counts + marginal.labelled

    def _from_the_prior(self) -> Integral:
        statements = self.model.statements
        likelihood = sum_of(
            total(factor.terms)
            for factor in statements.factors.values()
            if factor.role == "likelihood" or factor.name in map(steps_of, statements.observed)
        )
        simulator, logs = Simulator(self.model.unchanged_body(), statements, self.seed), np.zeros(0)
        size = sum(site.size for site in statements.sites.values())
        count = int(np.clip(2**24 // max(size, 1), 256, _PRIOR_DRAWS))
        most = min(_MOST_PRIOR_DRAWS, _MOST_PRIOR_WORK / (work([likelihood]) + 50 * size))
        while True:
            (more,) = in_each_draw([likelihood], simulator.run({}, count, likelihood.reads), count)
            logs = np.r_[logs, np.where(more < np.inf, more, -np.inf)]
            if not np.isfinite(logs).any():
                raise ModelError(
                    f"None of {count:,} draws from the prior could have given the data. Use method='auto'."
                )
            if (found := by_weights(logs)).mcse <= WANTED_ERROR or len(logs) >= most:
                return found

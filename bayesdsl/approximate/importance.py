"""`importance`: importance sampling, with the Pareto k of Vehtari and others (2024) to judge the weights."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import xarray as xr
from numpyro.distributions import Delta, Distribution, constraints
from scipy.special import softmax

from bayesdsl.decision.arguments import each_draw
from bayesdsl.dist.scoring import unwrap
from bayesdsl.dist.supports import elementary, interval_of, support_of
from bayesdsl.dist.variates import draw
from bayesdsl.errors import ModelError, Problem, quoted, warn
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.graph.node import ordered
from bayesdsl.kernels.user import UserLaw
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.running import Message, distribution_of
from bayesdsl.language.statements import Site, steps_of
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.batching import batch_size, map_batches
from bayesdsl.numerics.elementary import barrier, finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.results.draws import NEEDS_WEIGHTS, as_draws
from bayesdsl.results.fit import Draws, labelled
from bayesdsl.results.pareto import pareto_k
from bayesdsl.results.posteriors import Posterior
from bayesdsl.sampling.options import chosen_seed, refuse_if_too_large, whole_number

_Batch = dict[str, HostArray]
_OfADraw = Callable[[Mapping[str, Any]], Any]

_HIGHEST_K = 0.7
_LEAST_ESS = 20
_DRAWS_PROBED, _ELEMENTS_PROBED, _SPACES_PROBED = 4, 50, 5
_OVERSHOOTS = np.array([1e-6, 1e-2, 0.1, 0.3, 1, 3, 10])
"""How far past an end of the proposal to look, in its standard deviations."""
_NEGLIGIBLE = -12.0
"""A log density, relative to that of a draw of high weight."""


def importance(m: Model, proposal: Mapping[str, Any], *, draws: int, seed: int | None = None) -> "WeightedDraws":
    """Draws from a proposal, with the weights that turn them into the posterior.

    Args:
        m: A model with its data bound.
        proposal: `{site: distribution}`. Sites that it leaves out are drawn from their priors.
        draws: How many to make.
        seed: Fixes the draws. By default one is chosen, and kept in the result.

    Returns:
        A `WeightedDraws`, with `log_weights`, `ess`, `pareto_k` and `problems`. Its methods `mean(f)` and `mcse(f)`
        estimate posterior means, and `resample()` gives draws of equal weight.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     bd.observe("heads", dist.Binomial(tosses, bd.sample("p", dist.Beta(1, 1))), heads)
        >>> weighted = bd.importance(coin(6, 8), {"p": dist.Beta(4, 2)}, draws=10_000)
        >>> print(weighted.mean(lambda draw: draw["p"]).round(1))
        0.7
    """
    statements = as_model(m).statements
    m.require_sought_labels()
    seed, draws = chosen_seed(seed), whole_number("draws", draws, 2)
    if not statements.sites:
        raise ModelError(f"'{m.name}' has no unknowns, so there is nothing to draw.")
    nodes = {name: site.variable for name, site in statements.sites.items()} | dict(statements.deterministics)
    refuse_if_too_large(nodes, draws, "Ask for fewer draws.")
    with float64():
        proposer = _Proposer(m, proposal)
        values, log_weights = proposer.weighted(seed, draws)
        if not np.isfinite(log_weights).any():
            raise ModelError(
                f"All {draws:,} weights are zero: no draw fell where the posterior is positive. Move the proposal for "
                f"{quoted(proposal or statements.sites)} to where the priors and the data allow."
            )
        weights = np.exp(np.round(log_weights - log_weights.max(), 8))  # rounding errors have a tail of their own
        ess, k = effective_count(log_weights), float(pareto_k(weights))
        uncovered = proposer.uncovered(values, log_weights)
    message = (
        f"A few draws carry nearly all the importance weight (Pareto k {k:.2f}, ESS {ess:,.0f} of {draws:,}), so means "
        "and their errors cannot be trusted. Centre the proposal on the posterior and give it heavier tails, or use "
        "bd.fit."
    )
    problems = [Problem("pareto_k", message)] if k > _HIGHEST_K or ess < min(_LEAST_ESS, draws / 4) else []
    warn(problems)
    shaped = {name: values[name][None] for name in statements.dims if name in values}
    proposed = Draws(labelled(shaped, statements), seed)
    return WeightedDraws(proposed, log_weights, ess, k, seed, problems, uncovered)


@dataclass(frozen=True, eq=False, repr=False)
class WeightedDraws:
    """What `bd.importance` returns. It is no mapping, so that no verb takes its draws for those of the posterior.

    Attributes:
        proposed: The draws of the proposal, as one chain. `result[name]` gives those of one site.
        log_weights: The model's log density, with all constants, less the proposal's.
        ess: The effective sample size of the weights.
        pareto_k: The shape of their tail. Above 0.7, means and their errors cannot be trusted.
        seed: The seed that repeats these draws.
        problems: The reasons to doubt it.
    """

    proposed: Draws
    log_weights: HostArray
    ess: float
    pareto_k: float
    seed: int
    problems: list[Problem]
    _uncovered: dict[str, _Batch]

    def __getitem__(self, name: str) -> xr.DataArray:
        return self.proposed[name].assign_attrs({NEEDS_WEIGHTS: 1})

    def __contains__(self, name: object) -> bool:
        return name in self.proposed

    def mean(self, f: _OfADraw, normalise: bool = True) -> HostArray:
        """The posterior mean of `f(draw)`; with `normalise=False`, its integral against the model's density."""
        return self._estimate(f, normalise)[0]

    def mcse(self, f: _OfADraw, normalise: bool = True) -> HostArray:
        """The Monte Carlo error of `mean`."""
        return self._estimate(f, normalise)[1]

    def resample(self, draws: int | None = None, *, seed: int | None = None) -> Draws:
        """Posterior draws of equal weight. By default as many as the ESS, which is what they are worth."""
        self._refuse_if_missing(list(self._uncovered))
        count, seed = max(1, round(self.ess)) if draws is None else whole_number("draws", draws, 1), chosen_seed(seed)
        rng = np.random.default_rng(seed)
        rows = systematic_resample(self.log_weights, count, rng)
        return Draws(self.proposed.dataset.isel(draw=rng.permutation(rows)).assign_coords(draw=np.arange(count)), seed)

    def _estimate(self, f: _OfADraw, normalise: bool) -> tuple[HostArray, HostArray]:
        missed = self._uncovered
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
                f"The weights are about exp({top:.0f}), which is outside the range of a float. Use normalise=True, or "
                "work with log_weights."
            )
        mean = (weights * values).sum(0) / total
        squares = ((weights * values - mean) ** 2).sum(0) + (total - len(values)) * mean**2
        return np.exp(top) * mean, np.exp(top) * np.sqrt(squares / (total - 1) / total)

    def _refuse_if_missing(self, names: list[str]) -> None:
        if names:
            raise ModelError(
                f"The proposal for {quoted(names)} does not cover the posterior's support, so the answer would be "
                "wrong. Widen it; or, for a tail, use normalise=False with an f that is zero outside the proposal."
            )

    def __repr__(self) -> str:
        lines = [
            f"{self.log_weights.size:,} weighted draws (seed {self.seed}) of {', '.join(self.proposed)}: ESS "
            f"{self.ess:,.0f}, Pareto k {self.pareto_k:.2f}",
            *(f"The proposal covers only part of the posterior of '{name}'." for name in self._uncovered),
        ]
        return "\n".join([*lines, *(f"Problem: {problem}" for problem in self.problems)])


def effective_count(log_weights: HostArray) -> float:
    """Kish's effective sample size."""
    return float(1 / (softmax(log_weights) ** 2).sum())


def systematic_resample(log_weights: HostArray, count: int, rng: np.random.Generator) -> HostArray:
    """Row numbers in rising order, each about as often as its weight says."""
    running = np.cumsum(softmax(log_weights))
    return np.asarray(np.searchsorted(running, (np.arange(count) + rng.uniform()) / count * running[-1]))


class _Proposer:
    """Draws from a proposal, weighs the draws, and looks for what the proposal cannot reach."""

    def __init__(self, m: Model, proposal: Any) -> None:
        statements = m.statements
        if not isinstance(proposal, Mapping):
            raise ModelError(f"The proposal must map sites to distributions, as in {{'mu': d}}; got {proposal!r}.")
        if unknown := [name for name in proposal if name not in statements.sites]:
            raise ModelError(f"The proposal names {unknown}, and the model's unknowns are {list(statements.sites)}.")
        for name, site in statements.sites.items():
            if name not in proposal and not site.is_proper:
                raise ModelError(
                    f"The prior of '{name}' is improper, so it cannot be drawn from. Add it to the proposal."
                )
        self._model, self._statements, self._proposal = m, statements, proposal
        self._laws = {name: _checked_proposal(statements.sites[name], given) for name, given in proposal.items()}
        nodes = ordered([*(each.terms for each in statements.factors.values()), *statements.deterministics.values()])
        self._numbers_a_draw = sum(node.size for node in nodes if node.reads and node.dtype)

    def weighted(self, seed: int, count: int) -> tuple[_Batch, HostArray]:
        """The draws, deterministic quantities included, and their log weights."""
        key = np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]
        values, log_weights = self._in_batches(self._one, np.arange(count), key)
        return values, log_weights

    def uncovered(self, draws: _Batch, log_weights: HostArray) -> dict[str, _Batch]:
        """By site, points that the proposal never gives and at which the posterior is not negligible."""
        best = np.argsort(-log_weights)[: min(_DRAWS_PROBED, np.isfinite(log_weights).sum())]
        found = {}
        for name in self._laws:
            moves = list(self._moves(name, draws[name]))
            if not moves:
                continue
            rows = np.repeat(best, 1 + len(moves))
            probes = {site: draws[site][rows] for site in self._statements.sites}
            moved = probes[name].reshape(len(best), 1 + len(moves), -1)
            for number, (element, value) in enumerate(moves, 1):
                moved[:, number, element] = value
            values, logs, proposed = self._in_batches(functools.partial(self._scored, name), probes)
            logs = logs.reshape(len(best), -1)
            is_missed = (logs - logs[:, :1] > _NEGLIGIBLE).ravel() & (proposed == -np.inf)
            if is_missed.any():
                found[name] = {site: array[is_missed] for site, array in values.items()}
        return found

    def _moves(self, name: str, draws: HostArray) -> Iterator[tuple[int, float]]:
        """Elements, with values that may be outside the proposal's support."""
        site, flat = self._statements.sites[name], draws.reshape(len(draws), -1)
        ends = interval_of(support_of(unwrap(self._proposal[name]).base)) or (None, None)
        edges = np.array([np.broadcast_to(0 if end is None else end, site.shape).ravel() for end in ends])
        distinct = np.unique(edges, axis=1, return_index=True)[1]
        chosen = [each[:: 1 + len(each) // _ELEMENTS_PROBED] for each in (distinct, np.arange(site.size))]
        for element in np.union1d(*chosen):
            column = np.sort(flat[:1000, element])
            if site.support.is_discrete:  # any value may have no mass
                nearby = np.unique(np.add.outer(np.unique(column)[:20], np.arange(-3, 4)))
                yield from ((element, value) for value in nearby)
            elif site.support.joint is None:  # a hole shows as a wide space between draws
                widest = np.argsort(np.diff(column))[-_SPACES_PROBED:]
                yield from ((element, value) for value in (column[widest] + column[widest + 1]) / 2)
            distances = (
                np.ceil(_OVERSHOOTS * (1 + column.std())) if site.support.is_discrete else _OVERSHOOTS * column.std()
            )
            for way, end in zip((-1, 1), ends, strict=True):
                if end is not None and np.isfinite(edge := np.broadcast_to(end, site.shape).flat[element]):
                    yield from ((element, edge + way * distance) for distance in distances)

    def _one(self, number: Array, key: Array) -> tuple[dict[str, Array], Array]:
        random = RandomStream(key).at(number)
        proposed = {name: law.draw({}, random)[name] for name, law in self._laws.items()}
        log_weight = -sum(law.log_density({}, proposed) for law in self._laws.values())
        values = self._with_the_rest(proposed, random)
        cancelled = {each for name in values if name not in self._laws for each in (name, steps_of(name))}
        return self._completed(values), finite_or_impossible(log_weight + self._density(values, cancelled))

    def _with_the_rest(self, proposed: dict[str, Array], random: RandomStream) -> dict[str, Array]:
        """The other sites, from their priors. The body is run, since a chain or a scan has no law of its own."""

        def supply(message: Message) -> Array | None:
            if message["is_observed"] or message["name"] in proposed:
                return proposed.get(message["name"])
            d = distribution_of(message)
            message["fn"], message["kwargs"]["sample_shape"] = d, ()  # a scan reads the value's rank from these
            try:
                return draw(RandomStream.from_key(numpyro.prng_key()), d)
            except NotImplementedError:
                raise ModelError(
                    f"The prior of '{message['name']}' has no `sample` method, so it cannot serve as the proposal. Add "
                    "that site to the proposal."
                ) from None

        sites = self._statements.sites
        if len(proposed) == len(sites):
            return proposed
        messages = self._model.unchanged_body().run(supply, key=random.key())
        return {name: jnp.reshape(messages[name]["value"], site.shape) for name, site in sites.items()}

    def _scored(self, name: str, values: Values) -> tuple[dict[str, Array], Array, Array]:
        return self._completed(values), self._density(values, set()), self._laws[name].log_density({}, values)

    def _density(self, values: Values, cancelled: set[str]) -> Array:
        """A prior that was drawn from cancels, so long as its parameters are valid."""
        factors = self._statements.factors.values()
        terms = evaluate([each.terms for each in factors if each.name not in cancelled], values)
        needs = evaluate(
            [need.holds for each in factors if each.name in cancelled for need in each.requirements], values
        )
        return finite_or_impossible(sum((each.sum() for each in (*terms, *map(barrier, needs))), jnp.zeros(())))

    def _completed(self, values: Values) -> dict[str, Array]:
        derived = self._statements.deterministics
        return {**values, **dict(zip(derived, evaluate(list(derived.values()), values), strict=True))}

    def _in_batches(self, function: Callable[..., Any], rows: Any, *common: Array) -> Any:
        count = len(jax.tree.leaves(rows)[0])
        size = batch_size(self._numbers_a_draw, count)

        def arguments(batch: HostArray) -> tuple[Any, ...]:
            return jax.tree.map(lambda array: array[batch], rows), *common

        program = compiled(jax.vmap(function, in_axes=(0, *[None] * len(common))), *arguments(np.zeros(size, int)))
        return map_batches(lambda batch: program(*arguments(batch)), count, size)


def _checked_proposal(site: Site, given: Any) -> UserLaw:
    if not isinstance(given, Distribution) or isinstance(unwrap(given).base, Delta):
        raise ModelError(
            f"The proposal for '{site.name}' must be a distribution from bayesdsl.dist, and cannot be a single point."
        )
    simplex = type(constraints.simplex)
    if isinstance(elementary(given.support), simplex) != isinstance(site.support.joint, simplex):
        raise ModelError(
            f"Only one of '{site.name}' and its proposal lies on a simplex. Give a proposal with the same support as "
            "the site."
        )
    law = UserLaw([site], lambda _: given)
    try:
        jax.eval_shape(lambda key: law.draw({}, RandomStream(key)), np.uint64(0))
    except NotImplementedError:
        raise ModelError(f"The proposal for '{site.name}' cannot be drawn from. Give a proper distribution.") from None
    return law


def _applied(f: _OfADraw, draws: _Batch) -> HostArray:
    if not callable(f):
        raise ModelError(f"f must be a function of one draw, as in lambda draw: draw['mu']; got {f!r}.")
    posterior = Posterior({name: as_draws(array, chains=False) for name, array in draws.items()})
    return each_draw(lambda pick: f(posterior.draw(pick)), posterior.count, "f").astype(float)

"""`value_of_sample`: the expected value of sample information (EVSI), by regression (Strong and others, 2015).

A study is simulated from each draw, and summed up in a few numbers. A rule is learnt from those, and scored as for
`value_of_information`, so no refit is needed.

A study's likelihood under some reference draws holds all that it says: it gives an importance-sampling guess at each
action's regret, and sufficient statistics. Where the study has unknowns of its own, its posterior mode does better.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from bayesdsl.decision.information import InformationValue, Regrets, value_of_rule
from bayesdsl.decision.loss_table import Loss
from bayesdsl.dist.truncated import Censored
from bayesdsl.errors import ModelError, quoted, warn
from bayesdsl.graph.evaluate import evaluate
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.jit import Jitted
from bayesdsl.graph.node import Node
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics import optimize
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.batching import batch_size, batches, map_batches, padded
from bayesdsl.numerics.optimize import NewtonState
from bayesdsl.numerics.regression import fold_of_each
from bayesdsl.predictive.matching import Matched, matched
from bayesdsl.predictive.simulate import Simulator
from bayesdsl.program.transforms import ChangeOfVariables, transform_of
from bayesdsl.results.posteriors import Posterior
from bayesdsl.sampling.each_draw import in_each_draw
from bayesdsl.sampling.options import chosen_seed
from bayesdsl.studies.estimators import rows_of

_MOST_DRAWS = 40_000
_STUDIES = 16_000
_REFERENCES = (40, 500)
_DENSITIES = 1e9  # rows scored in all, which sets how many studies and references there are
_MOST_DENSITIES = 1e11
_MOST_STATISTICS, _STRONGEST = 128, 20
_MOST_GUESSES = 6
_GROUPS = 4
_ROUNDING = 1e-13
_LARGEST, _LARGEST_COUNT = 1e100, 2**53
_CERTAIN = -1e-6  # a log likelihood

_WORK_ON_MODES = (5e8, 1e10)  # of one Newton step for all studies: what is aimed for, and the most
_WORK_A_BATCH, _STUDIES_A_BATCH = 2e7, 512
_NEWTON_STEPS = 80
_TOLERANCE = 1e-3  # in log density
_FEW = 6
_MOST_DENSE = 32

_Values = Mapping[str, HostArray]


def value_of_sample(
    m: Model,
    fit: Any,
    loss: Loss,
    actions: Any,
    *,
    new_levels: Literal["raise", "sample"] = "raise",
    seed: int | None = None,
) -> InformationValue:
    """The expected value of sample information (EVSI): the expected loss saved by running a study before deciding.

    Args:
        m: The model, bound to the rows of the planned study and to `None` for their outcomes. Sites that `fit` lacks
            are drawn from their priors.
        fit: What is known now, as a `Fit` or `{name: draws}`.
        loss: A function `(draw, action)`, as for `bd.decide`.
        actions: A list of actions, or `{label: action}`.
        new_levels: With `"sample"`, a site that the loss reads may gain levels that `fit` has not seen.
        seed: Fixes the simulated studies.

    Returns:
        An `InformationValue`, with `value`, its `mcse`, `prob_change`, and `evpi`, the value of perfect information.

    Example:
        >>> @bd.model
        ... def trial(patients):
        ...     bd.observe("cured", dist.Binomial(patients, bd.sample("p", dist.Beta(1, 1))))
        >>> known = {"p": np.random.default_rng(0).uniform(size=4000)}
        >>> found = bd.value_of_sample(trial(1), known, lambda draw, adopt: adopt * (0.5 - draw["p"]), [0, 1])
        >>> print(abs(found.value - 1 / 12) < 0.02)
        True
    """
    m, seed, draws = as_model(m), chosen_seed(seed), Posterior(fit, most=_MOST_DRAWS)
    if new_levels not in ("raise", "sample"):
        raise ModelError(f"new_levels= must be 'raise' or 'sample'; got {new_levels!r}.")
    with float64():
        study = matched(m, fit, draws, may_add_levels=True)
    if not (outcomes := [name for name in study.outcomes if name not in m.statements.observed]):
        raise ModelError(
            "The study has no outcome to simulate. Bind the model to the planned rows, and give None for the outcome."
        )
    _refuse_other_data(m, fit)
    regrets = Regrets(Posterior(fit, most=_MOST_DRAWS), loss, actions)
    _link_to_the_decision(study, draws, regrets.reads, may_add_levels=new_levels == "sample")
    with float64():
        narrow, wide = _summaries(study, outcomes, regrets, seed)
    return value_of_rule(regrets, regrets.expected(narrow, wide), ", ".join(outcomes))


def _refuse_other_data(m: Model, fit: Any) -> None:
    seen = getattr(fit, "observed", {})
    for name, node in m.statements.observed.items():
        if name not in seen or not node.is_constant or not np.array_equal(seen[name], node.value, equal_nan=True):
            raise ModelError(
                f"The study has data for '{name}' that the fit has not seen. Bind the new rows alone, with None for "
                "each outcome."
            )


def _link_to_the_decision(study: Matched, draws: Posterior, reads: list[str], *, may_add_levels: bool) -> None:
    """Refuses a study that may not be about the unknowns of the decision, since it would silently be worth 0.

    `reads` are the sites that the loss reads. Where it reads an element a row, the rows are the fitted ones.
    """
    statements = study.statements
    at_stake = {site for name in reads if name in statements.quantities for site in statements.quantities[name].reads}
    own = [name for name in study.unfitted if statements.factors[name].terms.reads == {name}]
    if own and reads and not at_stake:
        raise ModelError(
            f"The fit has no site '{own[0]}', and the study has none of the sites that the loss reads, {reads}. So "
            "the study seems not to be the model that the fit was made from. Give the study's sites and "
            "deterministic quantities the names that they have in the fit."
        )
    if may_add_levels:
        return
    by_row = [name for name in statements.sites if name in draws.names and name not in (*study.held, *study.outcomes)]
    alike = [name for name in by_row if draws[name].shape[1:] == statements.sites[name].shape]
    if alike and not at_stake.intersection(alike):
        raise ModelError(
            f"'{alike[0]}' has an element for each row, so it is unclear whether the study's rows are the fitted ones "
            f"or new ones. If they are the fitted ones, label the rows with bd.index and declare '{alike[0]}' with "
            "dims=. If they are new, give new_levels='sample'."
        )
    for name in alike:
        study.held[name] = draws.along(name, statements.dims[name]).astype(statements.sites[name].variable.dtype)
    for name in sorted(at_stake.intersection(draws.names) - {*study.outcomes}):
        if name not in study.held:
            raise ModelError(
                f"The loss depends on '{name}', which has shape {draws[name].shape[1:]} in the fit and "
                f"{statements.sites[name].shape} in the study, so it is unclear which elements the study is about. "
                f"Label the rows with bd.index and declare '{name}' with dims=. If all the elements are new, give "
                "new_levels='sample'."
            )
        if name in study.known and (new := _new_levels(study, draws, name)):
            raise ModelError(
                f"The loss depends on '{name}', and the fit has never seen {new}. Check the spelling, or give "
                "new_levels='sample' to draw their effects from the hierarchy."
            )


def _new_levels(study: Matched, draws: Posterior, name: str) -> str:
    """In words. The further steps of a series are not new levels."""
    statements = study.statements
    if steps_of(name) in statements.factors:
        return ""
    for dim in statements.dims[name]:
        levels = statements.coords.get(dim)
        if levels is not None and (new := levels[~levels.isin(draws.coords.get(dim, levels))].tolist()):
            return f"{quoted(new)} on the axis '{dim}'"
    return (
        f"some of its elements: it had shape {draws[name].shape[1:]}, and the study gives it {study.known[name].shape}"
    )


def _terms_of(statements: Statements, name: str) -> list[Node]:
    return [statements.factors[each].terms for each in (name, steps_of(name)) if each in statements.factors]


@dataclass(frozen=True)
class _StudyLikelihood:
    """A simulated outcome that falls within the bounds of its `censored=` counts by their chance alone."""

    statements: Statements
    outcomes: list[str]

    def __post_init__(self) -> None:
        for name in self.statements.limits.keys() & set(self.outcomes):
            site, limits = self.statements.sites[name], self.statements.limits[name]
            if site.law is None or site.event_shape or limits.shape[1:] != site.shape or np.isnan(limits).any():
                raise ModelError(
                    f"The censoring of '{name}' cannot be simulated. Give censored= known bounds for every row of the "
                    "study, and leave out the rows that where= would exclude."
                )

    @property
    def rows(self) -> int:
        return sum(self.statements.sites[name].size for name in self.outcomes)

    @property
    def is_continuous(self) -> bool:
        return not all(self.statements.sites[name].support.is_discrete for name in self.outcomes)

    def terms(self, values: Mapping[str, Array]) -> Array:
        """Of all rows, in one vector."""
        parts = []
        for name in self.outcomes:
            if name in self.statements.limits and (law := self.statements.sites[name].law):
                d, (low, high) = law.build(evaluate(law.leaves, values)), self.statements.limits[name]
                bounds = (None if np.isinf(end).all() else jnp.asarray(end) for end in (low, high))
                is_censored = (values[name] >= low) & (values[name] <= high)
                parts.append(Censored(d, is_censored, *bounds).log_prob(values[name]))
            else:
                parts += evaluate(_terms_of(self.statements, name), values)
        return jnp.concatenate([jnp.ravel(each) for each in parts])


def _sufficient_statistics(logs: HostArray) -> HostArray:
    """The principal components of (study, reference) log likelihoods, strongest first.

    They are sufficient statistics wherever there are any. Under a vague prior, the one that matters may be very weak.
    """
    is_possible = np.isfinite(logs)
    relative = logs - logs.max(axis=1, keepdims=True, where=is_possible, initial=-1e300)
    relative[~is_possible] = relative.min(where=is_possible, initial=0) - 10
    relative.clip(-_LARGEST, out=relative)
    relative -= relative.mean(axis=1, keepdims=True)
    mixed = relative @ np.random.default_rng(0).normal(size=(logs.shape[1], min(_MOST_STATISTICS, logs.shape[1])))
    components, strengths, _ = np.linalg.svd(mixed - mixed.mean(axis=0), full_matrices=False)
    return np.asarray(components[:, strengths > _ROUNDING * strengths[0]])


class _StudyModes:
    """The posterior mode given each simulated study, with the fit's draws taken to be normal.

    It sums up a study that has unknowns of its own, however vague their priors: no set of reference draws covers those.
    The search is over the unconstrained elements that the study reads. Discrete sites stay as they start.
    """

    def __init__(self, study: Matched, likelihood: _StudyLikelihood) -> None:
        self._likelihood, statements = likelihood, study.statements
        terms = [each for name in likelihood.outcomes for each in _terms_of(statements, name)]
        self._priors: list[tuple[Node, HostArray]] = []
        self._is_new: dict[str, HostArray] = {}
        """By continuous site, in the order declared: which unconstrained coordinates the fit knows nothing of."""
        moving = np.zeros(0, bool)
        for name, site in reversed(list(statements.sites.items())):
            readers = [each for each in terms if name in each.reads]
            if name in likelihood.outcomes or not readers:
                continue
            is_new = ~np.broadcast_to(study.known.get(name, name in study.held), site.shape)
            for prior in _terms_of(statements, name) if is_new.any() else ():
                terms.append(prior)
                self._priors.append((prior, is_new if is_new.shape == prior.shape else np.array(True)))
            if not site.support.is_discrete:
                is_whole = site.support.joint is not None
                own = np.full(transform_of(site).unconstrained.shape, is_new.any()) if is_whole else is_new
                self._is_new = {name: own} | self._is_new
                moving = np.append(own.ravel() | (is_whole or _is_read(name, site.size, readers)), moving)
        self._moving = np.flatnonzero(moving)
        self._is_fitted = ~np.concatenate([np.zeros(0, bool), *self._is_new.values()], axis=None)[moving]
        self.are_needed = bool(self._is_fitted.any() and not self._is_fitted.all())
        self._is_dense = len(self._moving) <= _MOST_DENSE
        products = len(self._moving) if self._is_dense else optimize.TRUNCATED_STEPS + 2
        self.work = products * (20 * sum(each.size for each in terms) + products**2)
        """Of one step for one study."""

    @functools.cached_property
    def _block(self) -> ChangeOfVariables:
        return ChangeOfVariables.of([self._likelihood.statements.sites[name] for name in self._is_new])

    def _prepare(self, references: _Values) -> None:
        (unconstrained,) = in_each_draw([self._block.inverse], references, len(next(iter(references.values()))))
        unconstrained = np.nan_to_num(unconstrained, posinf=0, neginf=0)
        self._centre, self._starts = np.median(unconstrained, axis=0), unconstrained[:, self._moving]
        fitted = self._starts[:, self._is_fitted]
        self._mean, covariance = fitted.mean(axis=0), np.atleast_2d(np.cov(fitted.T))
        self._precision = np.linalg.inv(covariance + np.diag(1e-6 * np.diag(covariance) + 1e-100))

    def __call__(self, references: _Values, data: _Values, likeliest: HostArray) -> tuple[HostArray, int]:
        """The fit's own elements, or all if they are few; and how many searches did not end.

        `likeliest` is a reference for each study to start from.
        """
        self._prepare(references)
        given = {name: each[likeliest] for name, each in references.items() if name not in self._is_new} | dict(data)
        size, width = batch_size(self.work, _STUDIES_A_BATCH, _WORK_A_BATCH), len(self._moving)
        program = Jitted(self._derivatives)

        def advanced(state: NewtonState, studies: HostArray) -> NewtonState:
            trial = state.trial
            value, gradient, second_order = map_batches(
                lambda rows: program(rows_of(given, studies[rows]), trial[rows]), len(studies), size
            )
            direction = optimize.row_directions(gradient, second_order) if self._is_dense else second_order
            return state.advanced(value, gradient, direction, is_exact=self._is_dense)

        modes, unfinished, count = [], 0, len(likeliest)
        for batch in batches(count, batch_size(width * max(width if self._is_dense else 0, 4), count)):
            studies, starts = np.arange(count)[batch], self._starts[likeliest[batch]]
            centres = np.broadcast_to(self._centre[self._moving], starts.shape)
            state, other = (advanced(NewtonState.at(each), studies) for each in (starts, centres))
            is_better = other.log_density >= state.log_density
            _put(state, is_better, rows_of(other, is_better))
            for _ in range(_NEWTON_STEPS):  # on the host, so that each study stops on its own
                if not (left := np.flatnonzero(state.decrement > _TOLERANCE)).size:
                    break
                _put(state, left, advanced(rows_of(state, left), studies[left]))
            modes.append(state.point[:, self._is_fitted | (width <= _FEW)])
            unfinished += int((state.decrement > 1).sum())
        return np.concatenate(modes), unfinished

    def _derivatives(self, given: Mapping[str, Array], points: Array) -> Any:
        """Each study's log posterior, its gradient, and its negative Hessian or else a direction in place of that."""

        def truncated(given: Mapping[str, Array], point: Array) -> Any:
            groups = np.stack([self._is_fitted, ~self._is_fitted])
            return optimize.truncated_newton(functools.partial(self._log_posterior, given), point, groups)

        if self._is_dense:
            return optimize.row_derivatives(functools.partial(jax.vmap(self._log_posterior), given), points)
        return jax.vmap(truncated)(given, points)

    def _log_posterior(self, given: Mapping[str, Array], point: Array) -> Array:
        block, away = self._block, point[self._is_fitted] - self._mean
        inputs = {**given, block.name: jnp.asarray(self._centre).at[self._moving].set(point)}
        found = evaluate([*block.values.values(), *block.log_jacobians], inputs)
        values, total = {**given, **dict(zip(self._is_new, found, strict=False))}, -away @ self._precision @ away / 2
        for is_new, log_jacobian in zip(self._is_new.values(), found[len(self._is_new) :], strict=True):
            total += jnp.where(is_new if is_new.shape == log_jacobian.shape else is_new.any(), log_jacobian, 0).sum()
        for terms, is_new in self._priors:
            total += jnp.where(is_new, evaluate([terms], values)[0], 0).sum()
        return total + self._likelihood.terms(values).sum()


def _put(state: NewtonState, rows: HostArray, new: NewtonState) -> None:
    for own, each in zip(state, new, strict=True):
        own[rows] = each


def _is_read(name: str, size: int, readers: list[Node]) -> HostArray:
    found = np.zeros(size, bool)
    for reads in (sparsity(each, {name: size}) for each in readers):
        found[slice(None) if reads is None else reads.indices] = True
    return found


def _summaries(study: Matched, outcomes: list[str], regrets: Regrets, seed: int) -> list[list[HostArray]]:
    """The summaries of a few columns, and the wider ones; each as (study, column)."""
    statements, count, likelihood = study.statements, regrets.draws.count, _StudyLikelihood(study.statements, outcomes)
    if count * likelihood.rows * _REFERENCES[0] > _MOST_DENSITIES:
        raise ModelError(
            f"A study of {likelihood.rows:,} rows is too large to simulate {count:,} times. Write the study's model "
            "for its sufficient statistics, such as a total or a mean, in place of single rows."
        )
    modes, wanted = _StudyModes(study, likelihood), min(_STUDIES, _DENSITIES / _REFERENCES[0] / likelihood.rows)
    if finds_modes := modes.are_needed and count * modes.work <= _WORK_ON_MODES[1]:
        wanted = min(wanted, _WORK_ON_MODES[0] / modes.work)
    elif modes.are_needed:
        message = (
            f"The study has unknowns of its own and is too large to be fitted {count:,} times, so the EVSI may be too "
            "low. Write the study's model for its sufficient statistics, or pass fewer draws."
        )
        warn([message])
    origin = np.repeat(np.arange(count), math.ceil(wanted / count))
    most = int(np.clip(_DENSITIES / len(origin) / likelihood.rows, *_REFERENCES))
    references = np.unique(np.linspace(0, count - 1, most).astype(int))
    # A study is not weighed against its own draw or that draw's neighbours, which would give the answer away.
    is_apart = fold_of_each(count)[origin, None] != fold_of_each(count)[references]
    coordinates = regrets.table[references] @ regrets.axes[:, :_MOST_GUESSES]

    simulator = Simulator(study.body, statements, seed, study.known)
    unknowns = [name for name in statements.sites if name not in outcomes]
    under = simulator.run({name: each[references] for name, each in study.held.items()}, len(references), unknowns)
    has_own = [name for name in unknowns if name not in study.held or name in study.known]
    held = {name: each[origin] for name, each in study.held.items()}
    groups = _groups(coordinates) if has_own else None
    logs, by_group, data = _scored(simulator, held, likelihood, under, is_apart, groups, keeps_data=finds_modes)
    if has_own and not likelihood.is_continuous and (np.nan_to_num(logs, nan=-1).max(axis=0) > _CERTAIN).mean() > 0.5:
        message = (
            f"The priors of {has_own} make most simulated studies certain to come out one way, as when nobody or "
            "everybody responds, and such a study is worth nothing. Give priors that describe the study you plan."
        )
        warn([message])

    usable, components = np.where(np.isfinite(logs) & is_apart, logs, -1e300), _sufficient_statistics(logs)
    narrow = [np.hstack([components[:, :_STRONGEST], softmax(usable, axis=1) @ coordinates])]
    if has_own:
        narrow.append(by_group)
    if finds_modes:
        found, unfinished = modes(under, data, usable.argmax(axis=1))
        narrow.append(found)
        if unfinished > len(origin) / 5:
            message = (
                f"{unfinished / len(origin):.0%} of the simulated studies could not be fitted, so the value may be too "
                f"low. Give {has_own} priors that describe the study you plan."
            )
            warn([message])
    return [narrow, [components] if components.shape[1] > _STRONGEST else []]


def _groups(coordinates: HostArray) -> HostArray:
    """Which references lie in each quantile of each direction of the regrets, as (reference, direction, group)."""
    ranks = coordinates.argsort(axis=0).argsort(axis=0)
    return np.asarray(np.eye(_GROUPS)[ranks * _GROUPS // len(coordinates)])


def _scored(
    simulator: Simulator,
    held: Mapping[str, HostArray],
    likelihood: _StudyLikelihood,
    under: Mapping[str, HostArray],
    is_apart: HostArray,
    groups: HostArray | None,
    *,
    keeps_data: bool,
) -> tuple[HostArray, HostArray, dict[str, HostArray]]:
    """The log likelihoods under each reference, their contrasts between `groups`, and the studies if they are kept.

    Within a group, each row's likelihood is averaged on its own. That sums out a row's own unknowns, such as its label.
    """

    def score(data: Mapping[str, Array], is_apart: Array) -> tuple[Array, Array]:
        terms = jax.vmap(lambda values: likelihood.terms({**values, **data}))(under)
        if groups is None:
            return terms.sum(axis=1), jnp.zeros(0)
        usable = jnp.where(is_apart[:, None] & jnp.isfinite(terms), terms, -1e300)
        totals = jnp.tensordot(jnp.exp(usable - usable.max(axis=0)), groups, (0, 0))
        logs = jnp.log(totals / jnp.maximum(jnp.tensordot(is_apart, groups, 1), 1) + 1e-30).sum(axis=0)
        return terms.sum(axis=1), jnp.diff(logs).ravel()

    count, parts, program, overflows = len(is_apart), [], Jitted(jax.vmap(score)), 0
    size = batch_size(is_apart.shape[1] * likelihood.rows, count)
    for batch, studies in zip(
        batches(count, size), simulator.batches(held, count, likelihood.outcomes, size), strict=True
    ):
        parts.append((*map(np.asarray, program(studies, is_apart[padded(batch, size)])), studies if keeps_data else {}))
        counts = [each.reshape(size, -1) for each in studies.values() if each.dtype.kind == "i"]
        overflows += sum((np.abs(each.astype(float)) > _LARGEST_COUNT).any(axis=1).sum() for each in counts)
    if overflows > count / 100:
        raise ModelError(
            f"The study cannot be simulated: its counts overflow in {min(overflows / count, 1):.0%} of the draws. The "
            "priors of the sites that the fit lacks are probably too vague. Give them priors that describe the study "
            "you plan."
        )
    logs, by_group, data = jax.tree.map(lambda *each: np.concatenate(each)[:count], *parts)
    return logs, by_group, data

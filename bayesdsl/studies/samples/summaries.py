"""Studies simulated from each draw, each summed up in a few numbers.

A study's likelihood under some reference draws holds all that it says: it gives an importance-sampling guess at each
action's regret, and sufficient statistics. Where it has unknowns of its own, its posterior mode does better.
"""

import math
import warnings
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from bayesdsl.decision.choices.regrets import Regrets
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.graph.compiled import compiled
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.regression import fold_of_each
from bayesdsl.sampling.prediction import Matched
from bayesdsl.sampling.simulation import Simulator
from bayesdsl.studies.samples.likelihood import Likelihood, statistics
from bayesdsl.studies.samples.modes import Modes

_STUDIES = 16_000
_REFERENCES = (40, 500)
_DENSITIES = 1e9  # rows scored in all, which sets how many studies and references there are
_MOST_DENSITIES = 1e11
_WORK_ON_MODES = (5e8, 1e10)  # of one step for all studies: what is aimed for, and the most
_NUMBERS_AT_ONCE = 2**22
_STRONGEST = 20
_MOST_GUESSES = 6
_GROUPS = 4
_LARGEST_COUNT = 2**53
_CERTAIN = -1e-6  # a log likelihood


def summaries(study: Matched, outcomes: list[str], regrets: Regrets, seed: int) -> list[list[HostArray]]:
    """The summaries of a few columns, and the wider ones; each as (study, column)."""
    statements, count, likelihood = study.statements, regrets.draws.count, Likelihood(study.statements, outcomes)
    if count * likelihood.rows * _REFERENCES[0] > _MOST_DENSITIES:
        raise ModelError(
            f"A study of {likelihood.rows:,} rows is too large to simulate {count:,} times. Write it for its "
            "sufficient statistics, such as a total or a mean."
        )
    modes, wanted = Modes(study, likelihood), min(_STUDIES, _DENSITIES / _REFERENCES[0] / likelihood.rows)
    if finds_modes := modes.are_needed and count * modes.work <= _WORK_ON_MODES[1]:
        wanted = min(wanted, _WORK_ON_MODES[0] / modes.work)
    elif modes.are_needed:
        _warn(
            f"The study is too large to be fitted {count:,} times, and has unknowns of its own, so its value may be "
            "too low. Write it for its sufficient statistics, or pass fewer draws."
        )
    origin = np.repeat(np.arange(count), math.ceil(wanted / count))
    most = int(np.clip(_DENSITIES / len(origin) / likelihood.rows, *_REFERENCES))
    references = np.unique(np.linspace(0, count - 1, most).astype(int))
    # A study is not weighed against its own draw or that draw's neighbours, which would give the answer away.
    is_apart = fold_of_each(count)[origin, None] != fold_of_each(count)[references]
    places = regrets.table[references] @ regrets.axes[:, :_MOST_GUESSES]

    simulator = Simulator(study.body, statements, seed, study.known)
    unknowns = [name for name in statements.sites if name not in outcomes]
    under = simulator.run({name: each[references] for name, each in study.held.items()}, len(references), unknowns)
    has_own = [name for name in unknowns if name not in study.held or name in study.known]
    held = {name: each[origin] for name, each in study.held.items()}
    groups = _groups(places) if has_own else None
    logs, by_group, data = _scored(simulator, held, likelihood, under, is_apart, groups, keeps_data=finds_modes)
    if has_own and not likelihood.is_continuous and (np.nan_to_num(logs, nan=-1).max(axis=0) > _CERTAIN).mean() > 0.5:
        _warn(
            f"The priors of {has_own} make most simulated studies certain to come out one way, as when nobody or "
            "everybody responds, and such a study is worth nothing. Give priors that describe the study you plan."
        )

    usable, components = np.where(np.isfinite(logs) & is_apart, logs, -1e300), statistics(logs)
    narrow = [np.hstack([components[:, :_STRONGEST], softmax(usable, axis=1) @ places])]
    if has_own:
        narrow.append(by_group)
    if finds_modes:
        found, unfinished = modes(under, data, usable.argmax(axis=1))
        narrow.append(found)
        if unfinished > len(origin) / 5:
            _warn(
                f"{unfinished / len(origin):.0%} of the simulated studies could not be fitted, so the value may be too "
                f"low. Give {has_own} priors that describe the study you plan."
            )
    return [narrow, [components] * (components.shape[1] > _STRONGEST)]


def _warn(problem: str) -> None:
    warnings.warn(problem, FitWarning, stacklevel=4)


def _groups(places: HostArray) -> HostArray:
    """Which references lie in each quantile of each direction of the regrets, as (reference, direction, group)."""
    ranks = places.argsort(axis=0).argsort(axis=0)
    return np.asarray(np.eye(_GROUPS)[ranks * _GROUPS // len(places)])


def _scored(
    simulator: Simulator,
    held: Mapping[str, HostArray],
    likelihood: Likelihood,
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

    count, parts, program, overflows = len(is_apart), [], None, 0
    size = int(np.clip(_NUMBERS_AT_ONCE // (is_apart.shape[1] * likelihood.rows), 1, count))
    for k, studies in enumerate(simulator.batches(held, count, likelihood.outcomes, size)):
        arguments = studies, is_apart.take(k * size + np.arange(size), axis=0, mode="clip")
        program = program or compiled(jax.vmap(score), *arguments)
        parts.append((*map(np.asarray, program(*arguments)), studies if keeps_data else {}))
        counts = [each.reshape(size, -1) for each in studies.values() if each.dtype.kind == "i"]
        overflows += sum((np.abs(each.astype(float)) > _LARGEST_COUNT).any(axis=1).sum() for each in counts)
    if overflows > count / 100:
        raise ModelError(
            f"The study cannot be simulated: its counts overflow in {min(overflows / count, 1):.0%} of the draws. Give "
            "its own sites priors that describe the study you plan."
        )
    logs, by_group, data = jax.tree.map(lambda *each: np.concatenate(each)[:count], *parts)
    return logs, by_group, data

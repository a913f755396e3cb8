"""`value_of_sample`: what a further study is worth before deciding.

A study is simulated from each draw. Its likelihood under some reference draws holds all that it says: it gives an
importance-sampling guess at each action's regret, and its principal components are sufficient statistics wherever there
are any. A rule learnt from those is scored as for `value_of_information`, so no refit is needed.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from bayesdsl.decision.choices.information import InformationValue, regrets_of, value_of_rule
from bayesdsl.decision.choices.losses import Loss
from bayesdsl.errors import ModelError
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import evaluate
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.regression import fold_of_each, held_out_predictions
from bayesdsl.results.posteriors import Posterior
from bayesdsl.sampling.options import chosen_seed
from bayesdsl.sampling.prediction import Matched, matched
from bayesdsl.sampling.simulation import Simulator

_STUDIES = 16_000
_MOST_DRAWS = 40_000
_REFERENCES = (40, 500)
_DENSITIES = 1e9  # rows scored in all, which sets how many studies and references there are
_MOST_DENSITIES = 1e11
_NUMBERS_AT_ONCE = 2**22
_MOST_STATISTICS = 20
_MOST_GUESSES = 6


def value_of_sample(m: Model, fit: Any, loss: Loss, actions: Any, *, seed: int | None = None) -> InformationValue:
    """The expected gain, given `fit`, from seeing the study `m` before deciding.

    `m` holds the new rows alone, with `None` for their outcomes. Sites that `fit` lacks come from their priors.
    """
    m, seed, draws = as_model(m), chosen_seed(seed), Posterior(fit, most=_MOST_DRAWS)
    with float64():
        study = matched(m, fit, draws, may_add_levels=True)
    statements, outcomes = study.statements, [name for name in study.outcomes if name not in m.statements.observed]
    if not outcomes:
        raise ModelError("The study has no outcome to simulate. Bind its new rows with None for the data to come.")
    _refuse_other_data(m, fit)
    regrets = regrets_of(draws, loss, actions)
    rows = sum(statements.sites[name].size for name in outcomes)
    if draws.count * rows * _REFERENCES[0] > _MOST_DENSITIES:
        raise ModelError(
            f"A study of {rows:,} rows is too large to simulate {draws.count:,} times. Write it for its sufficient "
            "statistics, such as a total or a mean."
        )
    repeats = math.ceil(min(_STUDIES, _DENSITIES / _REFERENCES[0] / rows) / draws.count)
    origin = np.repeat(np.arange(draws.count), repeats)
    wanted = int(np.clip(_DENSITIES / len(origin) / rows, *_REFERENCES))
    references = np.unique(np.linspace(0, draws.count - 1, wanted).astype(int))
    with float64():
        logs = _log_likelihoods(study, seed, outcomes, origin, references, rows)
        summaries = np.hstack([_statistics(logs), _guesses(logs, origin, references, regrets)])
        chosen = held_out_predictions(summaries, regrets[origin]).argmin(axis=1)
    return value_of_rule(draws, regrets, chosen.reshape(draws.count, repeats), ", ".join(outcomes))


def _refuse_other_data(m: Model, fit: Any) -> None:
    seen = getattr(fit, "observed", {})
    for name, node in m.statements.observed.items():
        if name not in seen or not node.is_constant or not np.array_equal(seen[name], node.value, equal_nan=True):
            raise ModelError(
                f"The study has data for '{name}' that the fit has not seen. Bind the new rows alone, with None for "
                "each outcome."
            )


def _log_likelihoods(
    study: Matched,
    seed: int,
    outcomes: list[str],
    origin: HostArray,
    references: HostArray,
    rows: int,
) -> HostArray:
    """Of a study from each draw in `origin`, under each of the `references`."""
    statements, known = study.statements, study.held
    simulator = Simulator(study.body, statements, seed, study.known)
    terms = [
        factor.terms for name, factor in statements.factors.items() if name in (*outcomes, *map(steps_of, outcomes))
    ]
    unknowns = [name for name in statements.sites if name not in outcomes]
    under = simulator.run({name: draws[references] for name, draws in known.items()}, len(references), unknowns)

    def scored(data: Mapping[str, Array]) -> Array:
        return jax.vmap(lambda values: sum(jnp.sum(each) for each in evaluate(terms, {**values, **data})))(under)

    batch = int(np.clip(_NUMBERS_AT_ONCE // (rows * len(references)), 1, len(origin)))
    parts, program = [], None
    for studies in simulator.batches(
        {name: draws[origin] for name, draws in known.items()}, len(origin), outcomes, batch
    ):
        program = program or compiled(jax.vmap(scored), studies)
        parts.append(np.asarray(program(studies)))
    return np.concatenate(parts)[: len(origin)]


def _statistics(logs: HostArray) -> HostArray:
    is_possible = np.isfinite(logs)
    relative = np.where(is_possible, logs, np.nan) - np.where(is_possible, logs, -1e300).max(axis=1, keepdims=True)
    relative = np.nan_to_num(relative, nan=np.nanmin(relative, initial=0) - 10)
    centred = relative - relative.mean(axis=1, keepdims=True)
    centred -= centred.mean(axis=0)
    strengths, axes = np.linalg.eigh(centred.T @ centred)
    return np.asarray(centred @ axes[:, strengths > 1e-10 * strengths[-1]][:, -_MOST_STATISTICS:])


def _guesses(logs: HostArray, origin: HostArray, references: HostArray, regrets: HostArray) -> HostArray:
    """A study is not weighed against its own draw or that draw's neighbours, which would give the answer away."""
    folds = fold_of_each(len(regrets))
    is_usable = np.isfinite(logs) & (folds[origin, None] != folds[references])
    axes = np.linalg.svd(regrets[references] - regrets.mean(axis=0), full_matrices=False)[2][
        : min(_MOST_GUESSES, regrets.shape[1] - 1)
    ]
    return np.asarray(softmax(np.where(is_usable, logs, -1e300), axis=1) @ regrets[references] @ axes.T)

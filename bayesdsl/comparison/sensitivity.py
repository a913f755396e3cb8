"""`sensitivity`: how the posterior changes when the prior or the likelihood is raised to a power near 1.

This is the power scaling of Kallioinen, Paananen, Bürkner and Vehtari (2024).
"""

import itertools
import math
from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.special import softmax

from bayesdsl.errors import ModelError, warn
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.node import Node
from bayesdsl.graph.sums import total
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import HostArray, element_name, float64
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.predictive.pointwise import active_factors, pointwise_terms
from bayesdsl.program.levels import top_level_priors
from bayesdsl.results.compact import as_held
from bayesdsl.results.elements import as_printed
from bayesdsl.results.fit import Fit
from bayesdsl.results.summary import informative_cells
from bayesdsl.sampling.each_draw import held_draws, in_each_draw
from bayesdsl.sampling.identity import require_same_model

_STEP = 0.01
_LARGEST_SPREAD = 0.2
"""Of the log weights. With very many unknowns the step is cut to keep to this, so that no few draws take over."""
_SENSITIVE = 0.05
_FEWEST_DRAWS = 100
_ROUNDING = 1e-12


def sensitivity(m: Model, fit: Fit, *, priors: str | Iterable[str] | None = None) -> pd.DataFrame:
    """Prior sensitivity analysis by power scaling, from a finished fit and with no refit.

    Args:
        m: The model, with the data that were fitted.
        fit: Its fit.
        priors: The sites whose priors to scale. By default these are the top-level priors, and not the distributions of
            random effects and other latent variables.

    Returns:
        A pandas frame with a row for each scalar that varies. `prior` and `likelihood` measure how much its posterior
        changes when each is strengthened or weakened; 0.05 or more counts as sensitive. `diagnosis` names a potential
        prior-data conflict, or a strong prior with a weak likelihood. `.attrs["priors"]` lists the scaled priors.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(50, 50))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> m = coin(90, 100)
        >>> bd.sensitivity(m, bd.fit(m, seed=0, progress=False)).loc["p", "diagnosis"]
        'potential prior-data conflict'
    """
    statements = as_model(m).declared.statements
    require_same_model(m, fit, "sensitivity")
    if not statements.observed:
        raise ModelError(f"'{m.name}' has no observed data, so there is no likelihood to weigh its prior against.")
    chains, length = fit.dataset.sizes["chain"], fit.dataset.sizes["draw"]
    if chains * length < _FEWEST_DRAWS:
        raise ModelError(f"sensitivity needs at least {_FEWEST_DRAWS} draws, and the fit has {chains * length}.")
    with float64():
        scaled = log_priors(statements, priors)
        nodes = [
            sum_of(scaled.values()),
            sum_of(total(pointwise_terms(statements, each)) for each in statements.observed),
        ]
        logs = in_each_draw(nodes, held_draws(statements, fit, nodes[0].reads | nodes[1].reads), chains * length)
        warn(
            f"sensitivity cannot tell whether the factor '{name}' belongs to the prior or the likelihood, and scales "
            "it with neither. Write it as a distribution."
            for name in active_factors(statements, fit)[0]
        )
    warn(each for each in fit.problems if each.kind != "label_switching")
    scalings = [
        _Scaling(each.reshape(chains, length), what) for each, what in zip(logs, ("prior", "likelihood"), strict=True)
    ]
    table = pd.concat([_of_site(fit, name, scalings) for name in fit._summarised])
    to_prior, to_likelihood = (table[each] >= _SENSITIVE for each in ("prior", "likelihood"))
    table["diagnosis"] = np.select(
        [to_prior & to_likelihood, to_prior],
        ["potential prior-data conflict", "potential strong prior / weak likelihood"],
        "✓",
    )
    table.attrs["priors"] = list(scaled)
    return table


def log_priors(statements: Statements, names: str | Iterable[str] | None = None) -> dict[str, Node]:
    """The log density of the priors of these sites, or else of those at the top level."""
    if names is None:
        factors = top_level_priors(statements)
    else:
        names, known = (
            [names] if isinstance(names, str) else list(names),
            [*filter(statements.dims.__contains__, statements.sites)],
        )
        if unknown := [name for name in names if name not in known]:
            raise ModelError(f"priors= names {unknown[0]!r}, which is not among the model's unknowns: {known}.")
        factors = {
            name: [statements.factors[each] for each in (name, steps_of(name)) if each in statements.factors]
            for name in names
        }
    return {name: sum_of(total(each.terms) for each in parts) for name, parts in factors.items()}


class _Scaling:
    """Importance weights for one part of the density, to a power a little below 1 and a little above."""

    def __init__(self, log_density: HostArray, what: str) -> None:
        from arviz_stats.base import array_stats

        if not np.isfinite(log_density).all():
            raise ModelError(f"The log {what} is not finite in some draws, so it cannot be raised to a power.")
        self.name, self._stats, spread = what, array_stats, log_density.std()
        self._is_flat = spread < _ROUNDING * (1 + np.abs(log_density).max())
        if not self._is_flat:
            step, centred = min(_STEP, _LARGEST_SPREAD / spread), log_density - log_density.mean()
            self._powers = 1 - step, 1 + step
            with np.errstate(all="ignore"):
                self._weights = [softmax(array_stats.power_scale_lw(centred, each, (0, 1))) for each in self._powers]

    def of(self, draws: HostArray) -> HostArray:
        """For each scalar of (scalar, chain, draw)."""
        if self._is_flat or not len(draws):
            return np.zeros(len(draws))
        weights = (np.broadcast_to(each, draws.shape) for each in self._weights)
        return np.asarray(self._stats.power_scale_sense(draws, *weights, *self._powers))


def _of_site(fit: Fit, name: str, scalings: list[_Scaling]) -> pd.DataFrame:
    is_shown = informative_cells(site := fit[name]).ravel()
    held, size, places, figures = as_held(site), math.prod(site.shape[2:]), [], []
    for batch in batches(size, batch_size(site.shape[0] * site.shape[1], size)):
        draws = np.moveaxis(held.columns(batch), 2, 0).astype(float, order="C")
        varies = np.ptp(draws, axis=(1, 2)) > _ROUNDING * np.abs(draws).max(axis=(1, 2))
        varies &= is_shown[batch]
        places += (batch.start + np.flatnonzero(varies)).tolist()
        figures += np.column_stack([each.of(draws[varies]) for each in scalings]).tolist()
    labels = itertools.product(*(as_printed(site.get_index(dim)) for dim in site.dims[2:]))
    index = pd.Index([element_name(name, at) for at in labels])[places]
    return pd.DataFrame(figures, index, [each.name for each in scalings], float)

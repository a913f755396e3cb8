"""The density of held-out rows that share new unknowns, or that are tied to the fitted rows.

Each row is scored given the fitted rows and one draw, and not given the other held-out rows.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax.scipy.special import logsumexp

from bayesdsl.dist.completing import JOINT
from bayesdsl.dist.conditioning import conditional
from bayesdsl.dist.scoring import log_part, unwrap
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.language.row_inputs import square_matrices
from bayesdsl.language.running import distribution_of
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.batching import batch_size
from bayesdsl.numerics.random import RandomStream
from bayesdsl.predictive.matching import Matched
from bayesdsl.predictive.pointwise import has_data, pointwise_terms, seen_cells
from bayesdsl.predictive.simulate import Run, Simulator, Validity, forward, values_of
from bayesdsl.results.fit import Fit
from bayesdsl.results.records import Arrays

_REPLICATES = 100
_COPIES = 4  # of each value, along the way to scoring it


def continued_fields(found: Matched, bound: Statements) -> list[str]:
    """The multivariate outcomes whose fitted cells are joined by new ones."""
    return [name for name in bound.observed if name in found.known and bound.factors[name].family in JOINT]


def held_out_terms(found: Matched, bound: Statements, fit: Fit, count: int) -> dict[str, tuple[HostArray, HostArray]]:
    """By outcome, its terms as (draw, term), and which of the user's rows have one. `bound` has the outcomes' data."""
    fields = continued_fields(found, bound)
    for name in bound.observed:
        factor = bound.factors[name]
        if steps_of(name) in bound.factors or (name in fields and (factor.shape or not factor.weight.equals(1))):
            raise ModelError(
                f"The held-out values of '{name}' cannot be scored apart from the fitted ones. Fit all the rows, and "
                "leave these out as one unit with bd.loo(m, fit, by=...)."
            )
    scorer, results = _Scorer(found, bound, fit.seed), {}
    size = scorer.replicates * sum(node.size for node in found.statements.quantities.values())
    size += max((node.size for node in square_matrices(bound) if node.reads), default=0)
    parts = list(scorer.batches(cast(Arrays, found.held), count, bound.observed, batch_size(_COPIES * size, count)))
    for name in bound.observed:
        terms = np.concatenate([part[name] for part in parts])[:count].reshape(count, -1)
        scored = ~found.known[name] if name in fields else has_data(bound, name)
        own = tuple(slice(found.added.get(dim, 0), None) for dim in bound.dims[name][: scored.ndim])
        is_wanted = np.zeros(scored.shape, bool)
        is_wanted[own] = (scored & seen_cells(bound, bound.factors[name]) if name in fields else scored)[own]
        results[name] = terms[:, is_wanted[scored]], is_wanted[own]
    return results


class _Scorer(Simulator):
    """It draws the new unknowns as a prediction does, and averages the density of each row over them."""

    def __init__(self, found: Matched, bound: Statements, seed: int) -> None:
        super().__init__(found.body, found.statements, seed, found.known)
        self._bound, self._fields = bound, continued_fields(found, bound)
        unknowns = found.statements.sites.keys() - {*found.outcomes}
        self.replicates = 1 if unknowns <= found.held.keys() - found.known.keys() else _REPLICATES

    def _runner(self, wanted: Collection[str]) -> Run:
        body, known, sites = self._body, self._known, self._bound.sites
        nodes = {name: pointwise_terms(self._bound, name) for name in wanted if name not in self._fields}
        data = {name: self._new_cells(name) for name in self._fields}

        def replicate(held: Mapping[str, Array], random: RandomStream) -> tuple[dict[str, Array], Validity]:
            messages = forward(body, held, known, random.key())
            values, validity = values_of(messages, held.keys() - known)
            # The missing cells of an outcome are not drawn, and no row that has data reads them.
            at = {name: values.get(name, jnp.ones(site.shape, site.variable.dtype)) for name, site in sites.items()}
            terms = dict(zip(nodes, evaluate(list(nodes.values()), at), strict=True))
            for name, cells in data.items():
                law, given = unwrap(distribution_of(messages[name])).base, held[name][known[name]]
                terms[name] = log_part(_marginals(conditional(law, known[name], given).law), cells)
            return terms, validity

        count = self.replicates

        def run(held: Mapping[str, Array], random: RandomStream) -> tuple[dict[str, Array], Validity]:
            terms, validity = jax.vmap(lambda number: replicate(held, random.at(number)))(np.arange(count))
            means = {name: logsumexp(each, axis=0) - math.log(count) for name, each in terms.items()}
            return means, jax.tree.map(jnp.all, validity)

        return run

    def _new_cells(self, name: str) -> HostArray:
        """Any number will do in a missing cell, whose term is dropped."""
        at = {key: np.zeros(site.shape) for key, site in self._bound.sites.items()}
        return np.asarray(evaluate_on_host([self._bound.observed[name]], at)[0][~self._known[name]])


def _marginals(law: Any) -> Any:
    scale = jnp.linalg.norm(law.scale_tril, axis=-1)
    return nd.StudentT(law.df, law.loc, scale) if type(law) is nd.MultivariateStudentT else nd.Normal(law.loc, scale)

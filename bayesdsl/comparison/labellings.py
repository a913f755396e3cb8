"""A mixture's integral over all labellings, as one over the region where its components are in order.

Each point there stands for all its renumberings, so it does not matter which of them the chains visited.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from bayesdsl.comparison.marginal import Marginal
from bayesdsl.dist.scoring import finite_or_impossible
from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.results.labels import Symmetry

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

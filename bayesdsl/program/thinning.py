"""A count with no bound that is observed through Binomials, as in an N-mixture, in terms of one that has a bound.

Of N individuals, m were seen at least once, and m is at most the sum of the observations. Given m, those never seen
have the family of the prior: Poisson or negative binomial (Dennis, Morgan and Ridout, 2015). So N sums out exactly as a
finite sum over m, and no tail is cut off. The density of m is that of N = m, times the chance that the observations
cover m individuals, over the chance that none was missed.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from scipy.special import gammaln

from bayesdsl import thresholds
from bayesdsl.dist import variates
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, multiply, simplify, sum_of
from bayesdsl.graph.element_dependence import NONE
from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.graph.node import Node, constant
from bayesdsl.graph.sums import by_group
from bayesdsl.language.statements import Factor, Site, Support
from bayesdsl.numerics.arrays import Array, HostArray, positions
from bayesdsl.numerics.elementary import log_sigmoid_of_negative
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.program import Program, Rewrite

_LOG_MISSES = {
    nd.BinomialProbs: ("probs", lambda p: jnp.log1p(-p)),
    nd.BinomialLogits: ("logits", log_sigmoid_of_negative),
}
_MOST_WORK = 1e8  # of the table of chances


@dataclass(frozen=True)
class Unseen:
    """The individuals that were never seen. Their number is Poisson with this `rate`, or that times a Gamma variate."""

    name: str
    rate: Node
    concentration: Node | None

    def added(self, values: Values, random: RandomStream) -> Array:
        """The whole count, given `values` in which the site holds those that were seen."""
        (rate,) = evaluate([self.rate], values)
        if self.concentration is not None:
            rate *= variates.gamma(random, evaluate([self.concentration], values)[0], 1.0)
        return values[self.name] + variates.poisson(random, rate)


def with_bounded_count(program: Program, name: str) -> Rewrite[Unseen] | None:
    """The program in which the site counts only those that were seen; None if it is not such a count."""
    site, prior, children = program.sites[name], program.factors[name], program.children(name)
    concentration = prior.parameters.get("concentration") or prior.parameters.get("total_count")
    is_mixed = issubclass(prior.family, nd.GammaPoisson) and concentration is not None
    if not (is_mixed or prior.family is nd.Poisson) or not prior.is_plain or site.mean is None:
        return None
    owners = [own for child in children if (own := _owners(child, site)) is not None]
    if not children or len(owners) < len(children):
        return None
    seen = [np.broadcast_to(child.value.value, child.shape) for child in children]
    if (found := _covering(np.concatenate(owners, None), np.concatenate(seen, None), site.size)) is None:
        return None
    table, lowest, highest = found[0], *(each.reshape(site.shape) for each in found[1:])
    log_misses = []
    for child, owner in zip(children, owners, strict=True):
        role, log_miss = _LOG_MISSES[child.family]
        (logs,) = simplify([lifted(log_miss)(child.parameters[role])])
        log_misses.append(by_group(logs, constant(owner), site.size))
    missed = multiply(site.mean, build.reshape(lifted(jnp.exp)(sum_of(log_misses)), site.shape))
    if concentration is not None and is_mixed:
        share = lifted(lambda missed, mean, size: missed / (mean + size))(missed, site.mean, concentration)
        unseen = Unseen(name, lifted(lambda share: share / (1 - share))(share), add(concentration, site.variable))
        gain = lifted(lambda size, share: -size * jnp.log1p(-share))(unseen.concentration, share)
    else:
        unseen, gain = Unseen(name, missed, None), missed
    covered = build.take(constant(table), add(site.variable, table.shape[1] * positions(site.shape)))
    bounded = replace(site, support=Support(True, constant(lowest), constant(highest)), law=None)
    factor = Factor.of(f"{name} (unseen)", Unseen, site.variable, add(covered, gain))
    return Rewrite(program.with_site(bounded).with_factor(factor), "it counts those that were seen", after=(unseen,))


def _owners(child: Factor, site: Site) -> HostArray | None:
    """For an observed Binomial: the element of the site that each term is a share of, or -1 where it is masked."""
    if child.family not in _LOG_MISSES or not (child.value.is_constant and child.mask.is_constant):
        return None
    if not child.weight.equals(1) or site.name in child.parameters[_LOG_MISSES[child.family][0]].reads:
        return None
    node = child.parameters["total_count"]
    places = positions(node.shape)
    while node is not site.variable:
        if (origins := build.sources(node)) is not None:
            places = origins.ravel()[places]
        elif node.op != "convert_element_type" or node.dtype == np.bool_:
            return None
        node = node.inputs[0]
    return np.where(child.mask.value, places, NONE).astype(np.int32)


def _covering(owners: HostArray, seen: HostArray, size: int) -> tuple[HostArray, HostArray, HostArray] | None:
    """By element and m, the log chance that random sets of the sizes seen cover m individuals; and the range of m."""
    kept = np.flatnonzero((owners >= 0) & (seen > 0))
    kept = kept[np.lexsort((-seen[kept], owners[kept]))]
    owners, turns = owners[kept], np.arange(kept.size) - np.searchsorted(owners[kept], owners[kept])
    sets = np.zeros((turns.max(initial=0) + 1, size, 1))
    sets[turns, owners, 0] = seen[kept]
    cells = size * (sets.sum(axis=0).max() + 1)
    if cells > thresholds.MOST_MOVES or cells * sets[1:].max(axis=1, initial=0).sum() > _MOST_WORK:
        return None
    m = np.arange(int(cells) // size)
    log_factorials = np.r_[gammaln(m + 1.0), np.inf]

    def log_choose(n: HostArray, k: HostArray) -> HostArray:
        n, k, rest = (log_factorials[np.clip(each, -1, m.size).astype(int)] for each in (n, k, n - k))
        return np.asarray(n - k - rest)

    # The ways to choose the sets, with individuals numbered as they first turn up.
    ways = np.where(m == sets[0], -gammaln(sets[0] + 1), -np.inf)
    for count in sets[1:]:
        earlier, ways = ways, np.full(ways.shape, -np.inf)
        for new in range(int(count.max()) + 1):
            grown = earlier + log_choose(m, count - new) - log_factorials[new]
            ways[:, new:] = np.logaddexp(ways[:, new:], grown[:, : m.size - new])
    table = ways + log_factorials[m] - log_choose(m, sets).sum(axis=0)
    return np.where(ways > -np.inf, table, -np.inf), sets[0, :, 0], sets.sum(axis=0)[:, 0]

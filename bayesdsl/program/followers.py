"""Rates and probabilities that follow their counts. A large count and its own rate can hardly move one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from scipy import special

from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, where
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import transform_of

_LINKS = {
    nd.Poisson: ("rate", np.log),
    nd.BinomialProbs: ("probs", special.logit),
    nd.BinomialLogits: ("logits", np.positive),
}
_NUDGE = 0.01


@dataclass(frozen=True)
class Follower:
    """Each element shifts, in unconstrained coordinates, as the log or the log odds of its count does.

    Any fixed `pace` keeps volume, so it bears only on the mixing.
    """

    site: Site
    count: Site
    trials: Node | None
    pace: HostArray

    def moved(self, counts: Node) -> tuple[Node, Node, Node]:
        """At these new counts: its value, what is stored of it, and the log Jacobian of each element."""

        def link(x: Array, trials: Array | None) -> Array:
            return jnp.log(x + 0.5) - (0 if trials is None else jnp.log(trials - x + 0.5))

        def shifted(at: Array, old: Array, new: Array, trials: Array | None) -> Array:
            return at + (self.pace * (link(new, trials) - link(old, trials))).reshape(at.shape)

        own = transform_of(self.site)
        at = lifted(shifted)(own.inverse, self.count.variable, counts, self.trials)
        value, stored, log_jacobian = substitute([own.value, own.stored, own.log_jacobian], {own.unconstrained: at})
        stays = build.reshape(lifted(jnp.equal)(counts, self.count.variable), self.site.shape)
        return value, where(stays, self.site.variable, stored), build.broadcast(log_jacobian, self.site.shape)


def followers(program: Program, names: Sequence[str], among: Sequence[str], point: Values) -> Iterator[Follower]:
    """For each of these counts that has one, a site `among` those whose elements set their rates one by one."""
    left = [name for name in among if not program.is_discrete(name) and name not in program.lumped]
    for name in [name for name in names if program.factors[name].family in _LINKS]:
        count, prior = program.sites[name], program.factors[name]
        role, link = _LINKS[prior.family]
        parameter, trials = build.broadcast(prior.parameters[role], count.shape), prior.parameters.get("total_count")
        site = next((program.sites[each] for each in left if _sets_one_by_one(program.sites[each], parameter)), None)
        if site is None or (trials is not None and trials.reads):
            continue
        own = transform_of(site)
        (nudged,) = substitute([own.value], {own.unconstrained: lifted(jnp.add)(own.inverse, _NUDGE)})
        before, after = evaluate_on_host([parameter, *substitute([parameter], {site.variable: nudged})], point)
        pace = _NUDGE / (link(after) - link(before))
        left.remove(site.name)
        yield Follower(site, count, trials, np.where(np.isfinite(pace), pace, 0))


def _sets_one_by_one(site: Site, parameter: Node) -> bool:
    has_fixed_ends = all(end is None or end.is_constant for end in (site.support.low, site.support.high))
    if site.size != parameter.size or site.support.joint is not None or not has_fixed_ends:
        return False
    reads = sparsity(parameter, {site.name: site.size})
    return reads is not None and bool(reads.nnz == np.count_nonzero(reads.diagonal()) > 0)

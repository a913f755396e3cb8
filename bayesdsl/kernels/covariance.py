"""A covariance that is written as scales and an LKJ correlation, proposed whole from its inverse Wishart likelihood.

Only the priors are left to test it, so the move keeps up with the vectors however they move (Barnard, McCulloch and
Meng, 2000, for the prior and its Jacobian). It is refused when they are too few, so it goes beside the sites' own step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.variates import inverse_wishart
from bayesdsl.graph import build
from bayesdsl.graph.algebra import lifted, sum_of
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, hoisted, work
from bayesdsl.graph.node import Node, constant
from bayesdsl.kernels.gibbs import VARIATE_WORK
from bayesdsl.kernels.protocol import CALL_WORK, Kernel, State, States, Updates, accepts
from bayesdsl.kernels.rules import Draft, JointMove, before
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.elementary import barrier, finite_or_impossible
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.conditionals import vectors
from bayesdsl.program.program import Program

_TRIES = 2


@dataclass(frozen=True)
class WholeCovariance(Kernel):
    """The nodes have a first axis for the matrices."""

    scales: Site
    correlation: Site
    is_cholesky: bool
    counts: Node
    scatter: Node
    log_prior: Node
    """In the entries of the covariance, over the power of its determinant that the proposal has."""
    kind = "metropolis"

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        sites, size = (self.scales, self.correlation), self.scales.shape[-1]
        (counts, scatter), names = evaluate([self.counts, self.scatter], values), [site.name for site in sites]
        freedom = jnp.broadcast_to(jnp.maximum(counts - 1, size), (_TRIES, len(counts)))
        covariance = inverse_wishart(random, freedom, jnp.broadcast_to(scatter, (_TRIES, *scatter.shape)))
        scales = jnp.sqrt(jnp.diagonal(covariance, axis1=-2, axis2=-1))
        correlation = jnp.where(np.eye(size, dtype=bool), 1, covariance / (scales[..., None] * scales[..., None, :]))
        offers = {
            site.name: jnp.concatenate([values[site.name][None], new.reshape(_TRIES, *site.shape)])
            for site, new in zip(
                sites, (scales, jnp.linalg.cholesky(correlation) if self.is_cholesky else correlation), strict=True
            )
        }
        log_prior = hoisted([self.log_prior], values, names)
        scores = jax.vmap(lambda at: finite_or_impossible(log_prior(at)[0]))(offers)
        chosen, score = jnp.zeros(len(counts), int), scores[0]
        for number in range(1, _TRIES + 1):
            accepted = accepts(random, scores[number] - score)[0] & (counts - 1 >= size)
            chosen, score = jnp.where(accepted, number, chosen), jnp.where(accepted, scores[number], score)
        return {
            site.name: jnp.choose(
                chosen[:, None], offers[site.name].reshape(_TRIES + 1, len(counts), -1), mode="clip"
            ).reshape(site.shape)
            for site in sites
        }, state

    def work(self, states: States) -> float:
        a_try = work([self.log_prior]) + (VARIATE_WORK + self.scales.shape[-1]) * self.scatter.size
        return work([self.counts, self.scatter]) + _TRIES * a_try + 15 * CALL_WORK

    def covariance(self, values: Values) -> Array:
        scales, correlation = values[self.scales.name], values[self.correlation.name]
        correlation = correlation @ correlation.mT if self.is_cholesky else correlation
        return (scales[..., None] * correlation * scales[..., None, :]).reshape(-1, *correlation.shape[-2:])


def propose_whole_covariances(draft: Draft) -> Iterator[JointMove]:
    """Not for sites whose step has the vectors summed out, or takes them along. Nothing holds those back."""
    program = draft.program
    extensible = {name for step in draft.extensible if not step.transition.main.follows_gradient for name in step.sites}
    for name in program.sites:
        if name in extensible and program.factors[name].family in (nd.LKJ, nd.LKJCholesky):
            kernel = _derived(program, program.sites[name], draft.points[0])
            if kernel and kernel.scales.name in extensible and _is_the_likelihood(program, kernel, draft.points):
                words = f"'{kernel.scales.name}' and '{name}' are also proposed as one covariance"
                yield JointMove([kernel.scales.name, name], name, before(kernel), words)


def _derived(program: Program, correlation: Site, point: Values) -> WholeCovariance | None:
    children, size = program.children(correlation.name), correlation.shape[-1]
    if not children or any(child.family is not nd.MultivariateNormal for child in children):
        return None
    rows = [vectors.by_label(child, "scale_tril") for child in children]
    names = set[str]().union(*(each.matrices[0].reads for each in rows))
    if len(names) != 2 or correlation.name not in names:
        return None
    scales = program.sites[min(names - {correlation.name})]
    priors = [program.factors[site.name] for site in (scales, correlation)]
    is_tied = any(node.reads & names for prior in priors for node in prior.parameters.values())
    is_positive = scales.support.joint is None and scales.support.low is not None and not scales.support.is_discrete
    if scales.shape != correlation.shape[:-1] or is_tied or not is_positive or priors[0].shape != scales.shape:
        return None
    is_cholesky, count = priors[1].family is nd.LKJCholesky, scales.size // size

    def log_prior(of_scales: Array, of_correlation: Array, scales: Array, matrix: Array, *ends: Array) -> Array:
        diagonal = jnp.diagonal(matrix if is_cholesky else jnp.linalg.cholesky(matrix), axis1=-2, axis2=-1)
        powers = 1 + np.arange(size) if is_cholesky else size
        by_row = of_scales + barrier((scales > ends[0]) & (scales < ends[1])) + powers * jnp.log(diagonal)
        return (by_row.sum(-1) + of_correlation).reshape(count)

    ends = scales.support.low, scales.support.high or constant(np.inf)
    prior = lifted(log_prior)(*(each.terms for each in priors), scales.variable, correlation.variable, *ends)
    counts, scatter = [], []
    for each in rows:
        (tril,) = evaluate_on_host(each.matrices, point)
        distances = np.abs(np.linalg.norm(tril, axis=-1)[:, None] - point[scales.name].reshape(count, size))
        owners = 1.0 * (distances.sum(-1).argmin(-1) == np.arange(count)[:, None])
        counts.append(lifted(jnp.matmul)(owners, each.weight))
        scatter.append(lifted(lambda owners, x: jnp.tensordot(owners, x, 1))(owners, vectors.scatter_about_loc(each)))
    return WholeCovariance(
        scales, correlation, is_cholesky, build.broadcast(sum_of(counts), (count,)), sum_of(scatter), prior
    )


def _is_the_likelihood(program: Program, kernel: WholeCovariance, points: Sequence[Values]) -> bool:
    """Whether the counts and the scatter give all that the two sites add to the joint density, but their priors.

    And whether the vectors may be enough for the move to be accepted.
    """
    names = {kernel.scales.name, kernel.correlation.name}
    is_few = kernel.counts.is_constant and kernel.counts.value.max() <= 2 * kernel.scales.shape[-1]
    if is_few or (kernel.counts.reads | kernel.scatter.reads) & names:
        return False
    likelihood = program.without(names)
    for here, there in zip(points, [*points[1:], points[0]], strict=True):
        change, rounding = likelihood.change(here, {name: there[name] for name in names})
        counts, scatter = evaluate_on_host([kernel.counts, kernel.scatter], here)
        old, new = (
            counts @ np.linalg.slogdet(each).logabsdet + np.einsum("kij,kji", np.linalg.inv(each), scatter)
            for each in map(kernel.covariance, (here, there))
        )
        if not (change and abs((old - new) / 2 - change) <= rounding + 1e-6 * (1 + abs(change))):
            return False
    return True

"""The mean of each outcome given a draw, over all the noise that lies between the two.

That noise is in outcomes that feed later ones, and in the unknowns of new rows. Where the means are linear in it, its
own means are put in its place. Where each row has a few scalars of its own, these are summed out on a grid. Anything
else is simulated.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from jax import lax
from scipy import sparse

from bayesdsl.dist.completing import completed
from bayesdsl.dist.markov import Markov
from bayesdsl.dist.means import categories, chances, is_von_mises, mean_cosine, mean_of
from bayesdsl.dist.scoring import log_part, unwrap
from bayesdsl.errors import ModelError
from bayesdsl.graph.jacobian import is_affine, sparsity
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, variable
from bayesdsl.language.running import Body, Message, distribution_of
from bayesdsl.language.statements import Statements, ranges, steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.random import RandomStream
from bayesdsl.predictive.rebinding import parents
from bayesdsl.predictive.simulate import Run, Simulator, Validity, forward, values_of

_REPLICATES = 400
_MOST_POINTS = 1024
_NORMAL_NODES = {1: 56, 2: 28}  # by the number of Normal sites
_REACH = 8.4  # of their grid, in standard deviations
_HAS_MEAN = "has a mean"

_Values = dict[str, Array]
_Join = Callable[[Array, Array], Array]
"""Makes one number of the mean sine and the mean cosine of an angle."""
_Sums = dict[str, tuple[Array, Array]]
"""By outcome, a weighted sum of means and the sum of the weights, which is 0 in cells that do not exist.

The mean of an angle is a complex number here, so that it is averaged on the circle.
"""


class Averager(Simulator):
    """Like a `Simulator`, but it gives means for the outcomes."""

    def __init__(
        self,
        body: Body,
        statements: Statements,
        seed: int,
        known: Mapping[str, HostArray],
        fresh: Collection[str],
        by_row: Collection[str],
    ) -> None:
        """`fresh` are the sites that are not wholly held, and `by_row` those of them that belong to new rows."""
        super().__init__(body, statements, seed, known)
        sites = statements.sites
        outcomes = [name for name in statements.dims if name in statements.observed or _is_outcome(statements, name)]
        self.noisy = {*by_row, *(name for name in fresh if sites[name].is_outcome or name not in statements.dims)}
        for name in sites:
            if name in fresh and _reads(statements, name) & self.noisy:
                self.noisy.add(name)
        feeding = parents(statements) | {name for name in self.noisy if _is_series(statements, name)}
        self._means = _Means(body, known, tuple(outcomes), tuple(n for n in sites if n in self.noisy & feeding))
        self.nodes: dict[str, Node] = self._traced(outcomes, {name: site.variable for name, site in sites.items()})

    def _traced(self, names: Collection[str], sites: Mapping[str, Node]) -> dict[str, Node]:
        means = self._means
        return dict(apply(lambda values: means.at(values, names), dict(sites)))

    def _runner(self, wanted: Collection[str]) -> Run:
        means, average, sites = self._means, self._average(), list(self._statements.sites)

        def run(held: Mapping[str, Array], random: RandomStream) -> tuple[_Values, Validity]:
            messages = forward(means.body, held, means.known, random.key())
            values, validity = values_of(messages, held.keys() - means.known)
            drawn = {name: values[name] for name in sites}
            sums = means.terms(drawn, messages) if average is None else average(drawn, random.fork())
            for name, (total, weight) in sums.items():
                values[name] = jnp.where(
                    weight > 0, jnp.angle(total) if jnp.iscomplexobj(total) else total / weight, jnp.nan
                )
                validity[name][_HAS_MEAN] = jnp.isfinite(total).all()
            return {name: values[name] for name in wanted}, validity

        return run

    def _average(self) -> Callable[[_Values, RandomStream], _Sums] | None:
        means = self._means
        if not means.noise:
            return None
        if self._is_linear():
            return means.at_mean_noise
        grid = self._grid()
        return means.simulated if grid is None else functools.partial(means.on_a_grid, grid)

    def _is_linear(self) -> bool:
        noise, sites = self._means.noise, self._statements.sites
        reals = {name: variable(name, site.shape) if name in noise else site.variable for name, site in sites.items()}
        try:
            nodes = self._traced({*noise, *self._means.outcomes}, reals)
        except ModelError:  # a site has no formula for its mean, or serves as an index
            return False
        return all(is_affine(node, {name: sites[name].size for name in noise}) for node in nodes.values())

    def _grid(self) -> "_Grid | None":
        statements, noise, ends = self._statements, self._means.noise, ranges(self._statements.sites)
        normal = [name for name in noise if statements.factors[name].family in (nd.Normal, nd.LogNormal)]
        counts, starts = {}, {}
        for name in noise:
            site, (low, high) = statements.sites[name], ends[name]
            if site.event_shape or _is_series(statements, name):
                return None
            if name in normal and len(normal) in _NORMAL_NODES:
                counts[name] = _NORMAL_NODES[len(normal)]
            elif site.support.is_discrete and high.max() - low.min() < _MOST_POINTS:
                counts[name], starts[name] = int(high.max() - low.min()) + 1, int(low.min())
            else:
                return None
        elements = self._elements_read() if math.prod(counts.values()) <= _MOST_POINTS else None
        return None if elements is None else _Grid(counts, starts, elements)

    def _elements_read(self) -> dict[str, dict[str, HostArray]] | None:
        """By outcome and noisy site, the one element that each mean depends on, or -1. None if some have several."""
        statements, noise = self._statements, self._means.noise
        layout = {name: statements.sites[name].size for name in noise}
        priors = [sparsity(statements.factors[name].terms, layout) for name in noise]
        if any(each is None for each in priors):
            return None
        ancestry = sparse.vstack(priors, format="csr") + sparse.eye_array(sum(layout.values()))
        found: dict[str, dict[str, HostArray]] = {}
        for outcome, node in self.nodes.items():
            if (reads := sparsity(node, layout)) is None:
                return None
            reads, found[outcome] = functools.reduce(lambda left, _: left @ ancestry, noise, reads), {}
            for name, stop in zip(noise, np.cumsum(list(layout.values())), strict=True):
                own = sparse.csr_array(reads[:, stop - layout[name] : stop]).tocoo()
                if len(np.unique(own.row)) < own.nnz:
                    return None
                found[outcome][name] = np.full(node.shape, -1)
                found[outcome][name].flat[own.row] = own.col
        return found

    def _refuse_invalid(self, validity: Mapping[str, Mapping[str, HostArray]]) -> None:
        super()._refuse_invalid(
            {name: {k: v for k, v in each.items() if k != _HAS_MEAN} for name, each in validity.items()}
        )
        for name in self._means.outcomes:
            if not (holds := validity[name][_HAS_MEAN]).all():
                factor = self._statements.factors[name]
                raise ModelError(
                    f"The outcome '{name}' ({factor.family_name}, at {factor.line}) has no finite mean in "
                    f"{'any' if not holds.any() else 'some'} of the draws: its tails, or those of something that it "
                    "depends on, are too heavy. A Cauchy never has a mean, and a Student t needs more than 1 degree of "
                    "freedom. Choose a prior that rules such draws out, record the location with bd.deterministic, or "
                    "take medians of bd.predict."
                )


@dataclass(frozen=True)
class _Grid:
    counts: dict[str, int]
    """Of the nodes of each noisy site. All of its elements stand at the same node."""
    starts: dict[str, int]
    """The least value of each discrete site."""
    elements: dict[str, dict[str, HostArray]]


@dataclass(frozen=True)
class _Means:
    """Each method takes a value for every site."""

    body: Body
    known: Mapping[str, HostArray]
    outcomes: tuple[str, ...]
    noise: tuple[str, ...]

    def at(self, values: _Values, names: Collection[str]) -> _Values:
        """The mean of each statement, given the values of all the others."""
        return {name: mean for name, (mean, _) in self._with_masks(values, names, jnp.arctan2).items()}

    def terms(self, values: _Values, messages: Mapping[str, Message] | None = None) -> _Sums:
        """`messages` are those of a run at these values, if one has been made."""
        masked = self._with_masks(values, self.outcomes, lambda sine, cosine: cosine + 1j * sine, messages).items()
        return {name: (jnp.where(exists, mean, 0), exists * 1.0) for name, (mean, exists) in masked}

    def at_mean_noise(self, values: _Values, _: RandomStream) -> _Sums:
        def mean(name: str, d: nd.Distribution) -> Array:
            return completed(d, values[name], self.known.get(name, np.zeros(d.shape(), bool)), None)

        return self.terms(self._with_noise(values, mean))

    def simulated(self, values: _Values, random: RandomStream) -> _Sums:
        held = {name: value for name, value in values.items() if name not in self.noise or name in self.known}

        def replicate(number: Array) -> _Sums:
            messages = forward(self.body, held, self.known, random.at(number).key())
            return self.terms(values | {name: messages[name]["value"] for name in self.noise}, messages)

        return _summed(replicate, _REPLICATES)

    def on_a_grid(self, grid: _Grid, values: _Values, random: RandomStream) -> _Sums:
        """A random shift leaves trapezoids as good for a smooth mean, and makes them unbiased for one that jumps."""
        shifts = {name: random.uniform(values[name].shape) for name in self.noise}

        def term(number: Array) -> _Sums:
            places = dict(zip(grid.counts, jnp.unravel_index(number, tuple(grid.counts.values())), strict=True))
            weights = {}

            def node(name: str, d: nd.Distribution) -> Array:
                base, count = unwrap(d).base, grid.counts[name]
                if name in grid.starts:
                    value = jnp.full(d.shape(), grid.starts[name] + places[name])
                    weight = jnp.exp(log_part(base.expand(d.shape()), value))
                else:
                    score = _REACH * (2 * (places[name] + shifts[name]) / count - 1)
                    weight = 2 * _REACH / count * jnp.exp(-(score**2) / 2) / math.sqrt(2 * math.pi)
                    value = (jnp.exp if type(base) is nd.LogNormal else jnp.asarray)(base.loc + base.scale * score)
                is_known = self.known.get(name, False)
                weights[name] = jnp.where(is_known, 1 / count, weight)
                return jnp.where(is_known, values[name], value)

            found = self.terms(self._with_noise(values, node))
            for outcome in self.outcomes:
                weight = math.prod(
                    jnp.append(weights[name], 1 / grid.counts[name])[index]
                    for name, index in grid.elements[outcome].items()
                )
                mean, exists = found[outcome]
                found[outcome] = jnp.where(weight > 0, weight * mean, 0), weight * exists
            return found

        return _summed(term, math.prod(grid.counts.values()))

    def _with_noise(self, values: _Values, choose: Callable[[str, nd.Distribution], Array]) -> _Values:
        def supply(message: Message) -> Array | None:
            name = message["name"]
            return choose(name, distribution_of(message)) if name in self.noise else values.get(name)

        messages = self.body.run(supply, key=jax.random.key(0))
        return values | {name: messages[name]["value"] for name in self.noise}

    def _with_masks(
        self, values: _Values, names: Collection[str], as_angle: _Join, messages: Mapping[str, Message] | None = None
    ) -> _Sums:
        """An observation that keeps its data is freed for a run of its own, which leaves out its gaps and censoring."""
        messages, found = messages or self._messages(self.body, values), {}
        for name in names:
            message = messages[name]
            if message["is_observed"]:
                freed = dataclasses.replace(self.body, freed=self.body.freed | {name})
                message = self._messages(freed, values | {name: jnp.asarray(message["value"])})[name]
            d, value = distribution_of(message), jnp.asarray(message["value"])
            mean, mask = self._mean(message, d, value, as_angle), unwrap(d).mask
            exists = True if mask is None else jnp.broadcast_to(mask, unwrap(d).shape)
            found[name] = mean, jnp.expand_dims(exists, range(jnp.ndim(exists), mean.ndim))
        return found

    def _mean(self, message: Message, d: nd.Distribution, value: Array, as_angle: _Join) -> Array:
        name, pieces = message["name"], [each for each, _ in message.get("pieces", [(d, value)])]
        count = max(map(categories, pieces)) if name in self.outcomes else 0
        try:
            if is_von_mises(d) and name not in self.known:
                return as_angle(mean_cosine(d, np.pi / 2), mean_cosine(d, 0))
            first, *later = (chances(each, count) if count else mean_of(each) for each in pieces)
        except NotImplementedError:
            raise ModelError(
                f"There is no formula for the mean of '{name}' ({type(unwrap(pieces[-1]).base).__name__}, at "
                f"{message['line']}). Give its class a `mean` property, or average the draws of bd.predict."
            ) from None
        mean = (
            jnp.moveaxis(jnp.concatenate([first[None], *later]), 0, len(d.batch_shape)) if type(d) is Markov else first
        )
        if name not in self.known:
            return mean
        if type(d) is not Markov and not count:
            return completed(d, value, self.known[name], None)
        if count:
            return jnp.where(self.known[name][..., None], jax.nn.one_hot(value, count), mean)
        return jnp.where(self.known[name], value, mean)

    @staticmethod
    def _messages(body: Body, values: _Values) -> dict[str, Message]:
        return body.run(lambda message: None if message["is_observed"] else values[message["name"]])


def _summed(term: Callable[[Array], _Sums], count: int) -> _Sums:
    term = jax.jit(term)  # so that it is traced once
    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, np.int64(0)))
    return dict(lax.scan(lambda total, k: (jax.tree.map(jnp.add, total, term(k)), None), start, np.arange(count))[0])


def _is_outcome(statements: Statements, name: str) -> bool:
    return name in statements.sites and statements.sites[name].is_outcome


def _is_series(statements: Statements, name: str) -> bool:
    """Whether its elements may feed its later ones."""
    site = statements.sites[name]
    return steps_of(name) in statements.factors or (site.is_scanned and site.law is None)


def _reads(statements: Statements, name: str) -> frozenset[str]:
    own = (statements.factors[each] for each in (name, steps_of(name)) if each in statements.factors)
    return frozenset[str]().union(*(factor.terms.reads for factor in own))

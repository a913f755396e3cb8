"""A model's joint density with some sites integrated out, in unconstrained coordinates of the rest."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import logsumexp

from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.graph.algebra import sum_of
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, work
from bayesdsl.graph.jit import Jitted
from bayesdsl.graph.node import Node
from bayesdsl.graph.sums import total
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.batching import batch_size, batches, map_batches
from bayesdsl.numerics.elementary import finite_or_impossible, log_sum
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.marginalize import ClosedForm, closed_forms, compatible, marginalize, sites_of
from bayesdsl.program.pivots import Pivots
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import ChangeOfVariables
from bayesdsl.results.label_switching import Symmetry

_MOST_STATES = 2**20
_WORK_A_NUMBER = 5  # work stands for the size of the arrays along the way
_LARGEST_BATCH = 1024
_ORDERED_VALUES = 20  # a count with more is treated as a real number, rounded down
_NEWTON_STEPS = 3  # the other sites range far, so a Gaussian block's mean does too
_COST_OF_A_LABEL = 3  # in real coordinates; the proposal knows nothing of how labels depend on each other
_MOST_UNEQUAL = 6
_TRIAL_DRAWS = 8
_NEGLIGIBLE = 15.0


@dataclass(frozen=True)
class Points:
    """Values of the sites that are left, a row a point."""

    reals: HostArray
    labels: HostArray

    @classmethod
    def of(cls, reals: HostArray) -> "Points":
        """With no labels."""
        return cls(reals, np.zeros((len(reals), 0), np.int64))

    def __len__(self) -> int:
        return len(self.reals)

    def __getitem__(self, rows: Any) -> "Points":
        return Points(self.reals[rows], self.labels[rows])


@dataclass(frozen=True)
class Marginal:
    """The sites that are left are real coordinates, labels, or summed over state by state."""

    program: Program
    """With all its sites."""
    base: Values
    """A feasible point."""
    forms: tuple[ClosedForm, ...]
    """Of the sites that are integrated out."""
    log_density: Callable[[], Node]
    """Built on first use, since most candidates are passed over."""
    enumerates: bool = False
    """The discrete sites that are left are summed over, state by state."""
    folded: Callable[[Callable[[Values], Array], Values], Array] | None = None
    """Takes the place of the density, given it and the values."""

    @functools.cached_property
    def left(self) -> list[str]:
        gone = self.program.given.union(*map(sites_of, self.forms))
        return [name for name in self.program.sites if name not in gone]

    @functools.cached_property
    def continuous(self) -> list[str]:
        return [name for name in self.left if not self.program.is_discrete(name)]

    @functools.cached_property
    def discrete(self) -> list[str]:
        return [name for name in self.left if name not in self.continuous]

    @functools.cached_property
    def counts(self) -> list[str]:
        """The discrete sites among the real coordinates."""
        sites = self.program.sites
        many = [name for name in self.discrete if value_counts(self.program, name).max() > _ORDERED_VALUES]
        return [name for name in many if not self.enumerates and sites[name].size == 1]

    @functools.cached_property
    def labelled(self) -> list[str]:
        return [name for name in self.discrete if name not in self.counts and not self.enumerates]

    @functools.cached_property
    def _pivots(self) -> Pivots:
        return Pivots(self.program, self.labelled, self.counts, self.base)

    @property
    def drawn(self) -> list[str]:
        """The sites whose draws make its `points`."""
        return self.continuous + self.counts + self.labelled

    @functools.cached_property
    def block(self) -> ChangeOfVariables | None:
        return ChangeOfVariables.of([self.program.sites[name] for name in self.continuous]) if self.continuous else None

    @property
    def reals(self) -> int:
        return (self.block.unconstrained.size if self.block else 0) + len(self.counts)

    @property
    def labels(self) -> int:
        return self.program.size(self.labelled)

    def ranges(self, names: list[str]) -> HostArray:
        """The least and the greatest value of each element of these sites, as two rows."""
        sites, ranges = self.program.sites, self.program.ranges
        ends = [[np.broadcast_to(end, sites[name].shape).ravel() for end in ranges[name]] for name in names]
        return np.hstack([np.zeros((2, 0)), *ends])

    @functools.cached_property
    def _radices(self) -> HostArray:
        return np.concatenate([np.ones(0), *(value_counts(self.program, name) for name in self.discrete)])

    @property
    def states(self) -> int:
        return int(self._radices.prod()) if self.enumerates else 1

    @functools.cached_property
    def work(self) -> float:
        """Of one state of one point."""
        return 100 + work([self.log_density()])

    def enumerating(self, most_work: float) -> "Marginal":
        """With the discrete sites summed over, if one point then costs no more than this."""
        log_states = np.log(self._radices).sum()
        fits = not self.discrete or log_states <= math.log(min(_MOST_STATES, most_work / self.work))
        return replace(self, enumerates=bool(fits))

    def points(self, draws: Mapping[str, HostArray], rng: np.random.Generator) -> Points:
        """The coordinates of draws that are (chain, draw, ...), with the chains end to end."""
        draws = {name: each.reshape(-1, *each.shape[2:]) for name, each in draws.items()}
        count = len(next(iter(draws.values())))
        reals = [draws[name].reshape(count, -1) + rng.uniform(size=(count, 1)) for name in self.counts]
        if (block := self.block) is not None:
            inverse = jax.vmap(lambda values: evaluate([block.inverse], {**self.base, **values})[0])
            reals.insert(0, np.asarray(compiled(inverse, draws)(draws)))
        labels = [self._pivots.blanked(name, draws[name]).reshape(count, -1) for name in self.labelled]
        return Points(np.hstack([np.zeros((count, 0)), *reals]), np.hstack([np.zeros((count, 0), np.int64), *labels]))

    def values(self, reals: Array, labels: Array, state: Array) -> tuple[dict[str, Array], Array]:
        """The sites that are left at one point, and the log Jacobian; which is -inf outside their ranges."""
        if self.enumerates and self.discrete:
            radices = self._radices.astype(np.int64)
            labels = self.ranges(self.discrete)[0].astype(np.int64) + state // (radices.cumprod() // radices) % radices
        whole = jnp.concatenate([jnp.floor(reals[self.reals - len(self.counts) :]).astype(np.int64), labels])
        values, log_jacobian, start = {}, jnp.zeros(()), 0
        for name in self.discrete if self.enumerates else self.counts + self.labelled:
            site, (low, high) = self.program.sites[name], self.program.ranges[name]
            values[name], start = whole[start : start + site.size].reshape(site.shape), start + site.size
            log_jacobian += jnp.where(((values[name] >= low) & (values[name] <= high)).all(), 0, -jnp.inf)
        values, log_jacobian = self._pivots.filled(values, log_jacobian)
        if (block := self.block) is not None:
            nodes = [block.values[self.program.sites[name].variable] for name in self.continuous]
            found = evaluate(nodes + block.log_jacobians, {**values, block.name: reals[: block.unconstrained.size]})
            values |= dict(zip(self.continuous, found, strict=False))
            log_jacobian += sum(each.sum() for each in found[len(nodes) :])
        return values, log_jacobian

    def scorer(self) -> "BatchedDensity":
        node = self.log_density()

        def at(values: Values) -> Array:
            return evaluate([node], values)[0]

        def density(reals: Array, labels: Array, state: Array, given: Array) -> Array:
            values, log_jacobian = self.values(reals, labels, state)
            values |= dict.fromkeys(self.program.given, given)
            return finite_or_impossible(log_jacobian + (self.folded(at, values) if self.folded else at(values)))

        return BatchedDensity(density, self.states, batch_size(self.work / _WORK_A_NUMBER, _LARGEST_BATCH))


class BatchedDensity:
    """A marginal's log density at many points, compiled once. `given` holds the program's given site for each point."""

    def __init__(self, density: Callable[..., Array], states: int, batch: int) -> None:
        self._program, self.states, self._batch = Jitted(jax.vmap(density)), states, batch

    def in_states(self, points: Points, states: HostArray, given: HostArray) -> HostArray:
        def at(rows: HostArray) -> Array:
            return self._program(points.reals[rows], points.labels[rows], states[rows], given[rows])

        return np.asarray(map_batches(at, len(points), self._batch))

    def __call__(self, points: Points, given: HostArray | None = None) -> HostArray:
        """Summed over the states."""
        given = np.zeros((len(points), 0)) if given is None else given
        parts = []
        for batch in batches(len(points), batch_size(self.states, len(points), _MOST_STATES)):
            some = np.arange(batch.start, batch.stop)
            rows, states = np.repeat(some, self.states), np.tile(np.arange(self.states), len(some))
            parts.append(logsumexp(self.in_states(points[rows], states, given[rows]).reshape(len(some), -1), axis=1))
        return np.concatenate(parts)


def marginals(program: Program, points: Sequence[Values]) -> list[Marginal]:
    """With continuous sites taken out first; with discrete ones first; with those alone; and with none."""
    forms = closed_forms(program, [name for name in program.sites if name not in program.given], points)
    forms.sort(key=lambda form: -program.size(sites_of(form)))
    labels = [form for form in forms if program.is_discrete(sites_of(form)[0])]
    reals = [form for form in forms if not program.is_discrete(sites_of(form)[0])]
    orders = (compatible(program, order) for order in (reals + labels, labels + reals, labels, []))
    distinct = {frozenset(map(sites_of, order)): tuple(order) for order in orders}
    return [
        Marginal(program, points[0], order, functools.cache(functools.partial(_log_density, program, order, points[0])))
        for order in distinct.values()
    ]


def smallest(candidates: Sequence[Marginal], most_work: float, mixture: Symmetry | None = None) -> Marginal:
    """The one with the least left to draw, though not nothing. A mixture keeps components to sort its labels by."""
    plain, candidates = candidates[-1], [each.enumerating(most_work) for each in candidates]
    if mixture is not None:
        candidates = [each for each in candidates if mixture.renamings.keys().isdisjoint(each.labelled)]
    drawable = [each for each in candidates if each.drawn]
    return min(drawable, key=lambda each: each.reals + _COST_OF_A_LABEL * each.labels, default=plain)


def _log_density(program: Program, forms: Sequence[ClosedForm], near: Values) -> Node:
    for form in forms:
        program = marginalize(program, form, near, newton_steps=_NEWTON_STEPS).program
    return sum_of(total(factor.terms) for factor in program.factors.values())


def in_order(
    marginal: Marginal, symmetry: Symmetry | None, draws: Mapping[str, HostArray]
) -> tuple[Marginal, Callable[[Mapping[str, HostArray]], dict[str, HostArray]]]:
    """A mixture's density folded onto the region where its components are in order, and what sorts draws to match.

    Each point there stands for all its renumberings, so it does not matter which of them the chains visited. The draws
    are (chain, draw, ...).
    """
    renamings = symmetry.renamings if symmetry else {}
    sortable = [name for name in marginal.continuous if name in renamings and renamings[name].axes]
    if symmetry is None or not sortable or not _needs_folding(marginal, symmetry):
        return marginal, dict

    keys = symmetry.first_elements
    by = max(sortable, key=lambda name: symmetry.separation(keys(name, draws[name], 2).reshape(-1, symmetry.count)))

    def sort(draws: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return {**draws, **symmetry.apply(draws, np.argsort(keys(by, draws[by], 2), axis=-1), np)}

    orders = _weighty_orders(marginal, symmetry, sort(draws)) if symmetry.unequal_priors else None

    def folded(density: Callable[[Values], Array], values: Values) -> Array:
        if orders is None:
            log_density = density(values) + math.lgamma(symmetry.count + 1)
        else:
            each = lax.map(lambda order: density({**values, **symmetry.apply(values, order, jnp)}), orders)
            log_density = log_sum(finite_or_impossible(each))
        return jnp.where((jnp.diff(keys(by, values[by], 0)) > 0).all(), log_density, -jnp.inf)

    return replace(marginal, folded=folded), sort


def _needs_folding(marginal: Marginal, symmetry: Symmetry) -> bool:
    """Chains swap the components of a stick-breaking prior all the time, as they do many with unequal priors."""
    has_sticks = any(marginal.program.factors[name].family is StickBreaking for name in symmetry.renamings)
    return not has_sticks and not (symmetry.unequal_priors and symmetry.count > _MOST_UNEQUAL)


def _weighty_orders(marginal: Marginal, symmetry: Symmetry, draws: Mapping[str, HostArray]) -> HostArray:
    """The renumberings that the priors do not all but rule out."""
    orders = np.array(list(itertools.permutations(range(symmetry.count))))
    if not set(symmetry.unequal_priors) <= draws.keys():
        return orders
    terms = [marginal.program.factors[name].terms for name in symmetry.unequal_priors]
    is_weighty = np.zeros(len(orders), bool)
    chains, length = next(iter(draws.values())).shape[:2]
    for k in range(_TRIAL_DRAWS):
        point = {name: each[k % chains, k * length // _TRIAL_DRAWS] for name, each in draws.items()}
        turned = ({**marginal.base, **point, **symmetry.apply(point, order, np)} for order in orders)
        logs = np.array([sum(each.sum() for each in evaluate_on_host(terms, values)) for values in turned])
        is_weighty |= logs > np.nanmax(logs) - _NEGLIGIBLE
    return orders[is_weighty]

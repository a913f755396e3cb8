"""Listing the discrete data sets whose probability is not negligible, by a breadth-first search from simulated ones."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesdsl.graph.evaluate import evaluate
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.studies.estimators import ByRow, Data, as_table

MOST_STATES = 2**20
DEPTHS = (30, 60, 150, 600)
"""States are listed down to a chance of exp(-depth)."""
PILOT = 1024
"""Every small simulation has this size, so that one compiled program serves them all."""
_MOST_ELEMENTS = 20
_STATES_A_ROUND = 2048
_LOST_MASS = 1e-7


class States(NamedTuple):
    values: dict[str, HostArray]
    chances: HostArray
    is_rim: HostArray
    """Those just past the depth, whose share of a sum tells what the unlisted ones would add."""


class OutcomeDensity:
    """The log density of the sites `names`, given those that they read."""

    def __init__(self, statements: Statements, names: Collection[str]) -> None:
        wanted = {*names, *map(steps_of, names)}
        self.factors = [factor for name, factor in statements.factors.items() if name in wanted]
        self.reads = frozenset[str]().union(*(factor.terms.reads for factor in self.factors))
        self.of_rows = ByRow(self.of_one)

    def of_one(self, values: Mapping[str, Array]) -> Array:
        terms = evaluate([factor.terms for factor in self.factors], values)
        total = sum(each.sum() for each in terms)
        checks = [factor.support.holds for factor in self.factors if factor.mask.equals(1)]
        is_inside = jnp.array([each.all() for each in evaluate(checks, values)], bool).all()
        return jnp.where(is_inside & ~jnp.isnan(total), total, -jnp.inf)

    def __call__(self, values: Data, point: Data) -> HostArray:
        return np.asarray(self.of_rows(with_point(values, point)))


def with_point(values: Data, point: Data) -> dict[str, HostArray]:
    count = len(next(iter(values.values())))
    return {**values, **{name: np.broadcast_to(each, (count, *each.shape)) for name, each in point.items()}}


def ancestry(statements: Statements, names: Collection[str], held: Collection[str]) -> list[str]:
    """These sites, and all that they depend on other than through the `held` ones."""
    found = set(names) - set(held)
    while new := OutcomeDensity(statements, found).reads - found - set(held):
        found |= new
    return [name for name in statements.sites if name in found]


class Lattice:
    """The values of some sites, found by spreading outwards from simulated ones."""

    def __init__(self, statements: Statements, names: Collection[str]) -> None:
        self.sites, self.density = [statements.sites[name] for name in names], OutcomeDensity(statements, names)
        self._size = sum(site.size for site in self.sites)
        self.is_countable = (
            self._size <= _MOST_ELEMENTS
            and all(site.support.is_discrete for site in self.sites)
            and all(factor.is_plain for factor in self.density.factors)
        )

    def at(self, point: Data, pilot: Data, depth: float, most: int = MOST_STATES) -> States | None:
        """None if there are over `most` states, or if their chances do not add up to 1."""
        if not self.is_countable:
            return None
        pilot = {site.name: pilot[site.name] for site in self.sites}
        if self._foreseen(self.density(pilot, point), depth) > most:
            return None
        found = self.spread(pilot, lambda values: self.density(values, point), depth, most)
        if found is None or abs(np.exp(found[1]).sum() - 1) > _LOST_MASS:
            return None
        return States(found[0], np.exp(found[1]), found[1] <= -depth)

    def _foreseen(self, logs: HostArray, depth: float) -> float:
        """A low guess at how many states there are, from the log chances of simulated ones."""
        entropy, half_rank = -logs.mean(), logs.var()
        if any(site.support.high is not None for site in self.sites):
            return float(np.exp(entropy))
        # As for a normal distribution, whose log density has a variance of half its dimension.
        growth = half_rank * (np.log(max(depth - entropy + half_rank, 1)) - 1) - math.lgamma(half_rank + 1)
        return float(np.exp(entropy + max(growth, 0)))

    def _split(self, table: HostArray) -> dict[str, HostArray]:
        parts = np.split(table, np.cumsum([site.size for site in self.sites])[:-1], axis=1)
        return {site.name: part.reshape(-1, *site.shape) for site, part in zip(self.sites, parts, strict=True)}

    def _moves(self) -> HostArray:
        unit = np.eye(self._size, dtype=np.int64)
        if all(site.support.joint is None for site in self.sites):
            return np.vstack([unit, -unit])
        return np.vstack([unit, -unit, (unit[:, None] - unit)[unit == 0]])  # these keep a total

    def spread(
        self, seeds: Data, log_chance: Callable[[Data], HostArray], depth: float, most: int
    ) -> tuple[dict[str, HostArray], HostArray] | None:
        """The states and their log chances, or None if there are over `most`."""
        moves, codes = self._moves(), np.random.default_rng(0).integers(2**63, size=self._size) | 1
        front = as_table({site.name: seeds[site.name] for site in self.sites}).astype(np.int64)
        steps = np.zeros((1, self._size), np.int64)
        seen, tables, logs = np.empty(0, np.int64), [], []
        while len(front):
            # A state's key is a random linear hash, so that a neighbour's key is known before the neighbour is built.
            keys, first = np.unique(((front @ codes) + (steps @ codes)[:, None]).ravel(), return_index=True)
            is_new = ~np.isin(keys, seen, assume_unique=True)
            if not is_new.any():
                break
            step, row = np.divmod(first[is_new], len(front))
            table = front[row] + steps[step]
            found = log_chance(self._split(table))
            is_kept = (found > -depth) | ((step < len(moves)) & (np.exp(found) > 0))
            seen = np.concatenate([seen, keys[is_new][is_kept]])
            if len(seen) > most:
                return None
            tables.append(table[is_kept])
            logs.append(found[is_kept])
            front = table[found > -depth]
            reach = max(_STATES_A_ROUND // (len(moves) * max(len(front), 1)), 1)  # long strides cross a long tail
            steps = (np.arange(1, reach + 1)[:, None, None] * moves).reshape(-1, self._size)
        return self._split(np.concatenate(tables)), np.concatenate(logs)

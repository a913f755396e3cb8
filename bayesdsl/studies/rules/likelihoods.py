"""A finite stand-in for an experiment: some data sets, and the chance of each at every point of a grid."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.sampling.simulation import Simulator
from bayesdsl.studies.design import Design
from bayesdsl.studies.rules.functions import ByRow, Data, rows_of
from bayesdsl.studies.rules.lattice import DEPTHS, Lattice

Method = Literal["summation", "quadrature", "simulation"]

_CELLS = 4_000_000
_DATA_SETS = (4_000, 100_000)
_NODES = (1_200, 40_000)
_NODES_A_PANEL = 4
_LOST_MASS = 1e-4
_NUMBERS_AT_ONCE = 2**24


class Experiment(NamedTuple):
    chances: HostArray
    """As (point, data set). Each row adds up to 1."""
    method: Method
    lost_mass: float
    """The most that a row was short of 1, or over it, before it was scaled."""
    log_likelihoods: Callable[[Mapping[str, Array]], Array]
    """Of one data set, at every point."""


def experiment(design: Design, grid: Data, seed: int) -> Experiment:
    lattice, points = Lattice(design.statements, design.outcomes), len(next(iter(grid.values())))
    numbers = sum(site.size for site in lattice.sites)

    def log_likelihoods(data: Mapping[str, Array]) -> Array:
        return jax.vmap(lambda point: lattice.density.of_one({**data, **point}))(grid)

    def tabulated(logs: HostArray, widths: HostArray, method: Method) -> Experiment | None:
        chances = np.exp(logs.T) * widths
        totals = chances.sum(axis=1, keepdims=True)
        lost = float(abs(totals - 1).max())
        return Experiment(chances / totals, method, lost, log_likelihoods) if lost < _LOST_MASS else None

    logs_of = ByRow(log_likelihoods, points * numbers)
    wanted = min(int(np.clip(_CELLS // points, *_DATA_SETS)), max(_NUMBERS_AT_ONCE // numbers, _DATA_SETS[0]))
    origins = np.arange(max(wanted // points, 2) * points) % points
    data = Simulator(design.body, design.statements, seed).run(rows_of(grid, origins), len(origins), design.outcomes)
    found = None
    if lattice.is_countable:
        states = lattice.spread(data, lambda values: logs_of(values).max(axis=1), DEPTHS[0], 2 * wanted)
        found = states and tabulated(logs_of(states[0]), np.ones(1), "summation")
    elif numbers == 1 and not (site := lattice.sites[0]).support.is_discrete:
        nodes, widths = _quadrature(data[site.name], int(np.clip(_CELLS // 40 // points, *_NODES)))
        found = tabulated(logs_of({site.name: nodes.reshape(-1, *site.shape)}), widths, "quadrature")
    if found:
        return found
    logs = logs_of(data)
    if not np.isfinite(logs.max(axis=1)).all():
        raise ModelError(
            "Some data simulated on the grid have no finite density. Keep the grid off the support's ends."
        )
    chances = softmax(logs, axis=1).T  # importance weights, as the data come from an even mixture of the points
    return Experiment(chances / chances.sum(axis=1, keepdims=True), "simulation", 0.0, log_likelihoods)


def _quadrature(sample: HostArray, count: int) -> tuple[HostArray, HostArray]:
    """Gauss-Legendre panels between the sample's quantiles, and ever wider ones outwards from near its ends."""
    edges = np.quantile(sample, np.linspace(0, 1, count // _NODES_A_PANEL))
    outwards = (edges[-1] - edges[0]) * np.geomspace(1e-9, 1e3, 60)
    even = np.linspace(edges[0], edges[-1], 50)
    edges = np.unique(np.concatenate([edges, even, edges[0] - outwards, edges[-1] + outwards, [0.0]]))
    nodes, weights = np.polynomial.legendre.leggauss(_NODES_A_PANEL)
    halves = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + halves * (1 + nodes)).ravel(), (halves * weights).ravel()

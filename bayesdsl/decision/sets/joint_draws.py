"""The draws of a few scalars as points: checked, and divided into two nearly independent parts."""

import math

import numpy as np
from numpy.typing import ArrayLike

from bayesdsl.decision.regions.atoms import find_atoms
from bayesdsl.decision.regions.tally import Tally
from bayesdsl.decision.sets.warps import Chart, linear_warp
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, element_name
from bayesdsl.results.chain_order import with_same_rows
from bayesdsl.results.diagnostics import effective_size
from bayesdsl.results.draws import read_draws

_MOST_SCALARS = 5
_FEWEST_A_SCALAR = 50
_FEWEST_EACH_SIDE = 5
_FEWEST_BLOCKS = 16
_THINNEST = 3e-7  # of a cloud, against its length; 32-bit rounding alone makes a line nearly this thick


def read_points(draws: tuple[ArrayLike, ...], prob: float) -> tuple[HostArray, tuple[str, ...]]:
    """Points of shape (draw, k), with the chains end to end, and the name of each coordinate."""
    if len(draws) > 1 and isinstance(last := draws[-1], float | np.floating):
        raise ModelError(f"The last argument is the single number {last}, not draws. For the mass, write prob={last}.")
    sites = [read_draws(each) for each in with_same_rows(draws)]
    count = sum(math.prod(site.shape) for site in sites)
    if not 2 <= count <= _MOST_SCALARS:
        raise ModelError(
            f"A joint region takes 2 to {_MOST_SCALARS} scalars, and got {count}. Pass each as an argument, as in "
            "bd.joint_hpd(fit['a'], fit['b']). For one scalar, or one region an element, use bd.hpd."
        )
    if len({site.count for site in sites}) > 1:
        raise ModelError(f"The sites have {[site.count for site in sites]} draws. Pass paired draws, from one run.")
    fewest = max(_FEWEST_A_SCALAR * count, math.ceil(round(_FEWEST_EACH_SIDE / min(prob, 1 - prob), 6)))
    if sites[0].count < fewest:
        raise ModelError(
            f"The draws are too few for a {100 * prob:g}% region of {count} scalars: there are {sites[0].count}, and "
            f"it needs at least {fewest}. Draw more."
        )
    names, columns = [], []
    for place, site in enumerate(sites):
        for element in np.ndindex(site.shape):
            names.append(element_name(str(site.name or f"x{place}"), element))
            columns.append(_continuous(site.values[(..., *element)].astype(np.float64), names[-1]))
    points = np.column_stack(columns)
    _refuse_collinear(points, names)
    if any((np.diff(x) >= 0).all() or (np.diff(x) <= 0).all() for x in columns):
        # Sorting has destroyed the order of drawing, so all that can be assumed is independence.
        points = np.random.default_rng(0).permutation(points)
    return points, tuple(names)


def autocorrelation_time(points: HostArray) -> float:
    """How many draws are worth one independent draw, for the slowest of the scalars' quartiles."""
    below = points[:, None] < np.quantile(points, [0.25, 0.75], axis=0)
    sizes = effective_size(np.hstack([below[:, 0], below[:, 1], below[:, 0] ^ below[:, 1]])[None].astype(float))
    return float(np.fmax.reduce(len(points) / sizes, initial=1.0))


def held_out(points: HostArray, time: float) -> HostArray:
    """Which draws set the level: every other block of a length over which the chains forget."""
    length = min(math.ceil(20 * time), len(points) // _FEWEST_BLOCKS)
    # The copies of a draw, from rejections or resampling, all go where the first went.
    rows = np.ascontiguousarray(points).view(f"V{points.shape[1] * points.itemsize}").ravel()
    _, first, copy_of = np.unique(rows, return_index=True, return_inverse=True)
    block = first[copy_of] // length
    unseen = np.asarray(block % 2 == 1)
    if min(np.count_nonzero(unseen), np.count_nonzero(~unseen)) == 0 or len(first) < 10 * points.shape[1]:
        raise ModelError(f"The draws hold only {len(first)} distinct points, too few for a joint region. Draw more.")
    return unseen


def _continuous(chains: HostArray, name: str) -> HostArray:
    tally = Tally.of(chains)
    if len(tally.values) == 1:
        raise ModelError(f"The draws of {name} are constant, so a joint region has no volume. Leave {name} out.")
    whole = (tally.values == tally.values.round()).all() and len(tally.values) < tally.total / 20
    if whole or tally.counts[find_atoms(tally)].sum() > tally.total / 100:
        raise ModelError(
            f"The draws of {name} are integers or have atoms, and a joint region needs a joint density. "
            f"Use bd.hpd for {name}, or take the region of the other scalars at each of its values."
        )
    return chains.ravel()


def _refuse_collinear(points: HostArray, names: list[str]) -> None:
    some = points[:: max(1, len(points) // 2000)]
    widths = np.linalg.svd(Chart.of(some, tuple(map(linear_warp, some.T))).root, compute_uv=False)
    if widths[-1] < _THINNEST * widths[0]:
        raise ModelError(
            f"The draws of {', '.join(names)} are collinear: one is a linear function of the others, as in a simplex, "
            "so a joint region has no volume. Leave one out."
        )

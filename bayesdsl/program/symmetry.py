"""The renumbering of a mixture's components that leaves its likelihood as it was.

It is found by trial at a feasible point, so it serves labels, hidden states and summed-out mixtures alike. Nothing
relies on it for the right posterior: the kernel that uses it computes its full Metropolis ratio.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import numpyro.distributions as nd

from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.program import Program
from bayesdsl.results.label_switching import Renaming, Symmetry

_MOST_TRIALS = 256
_MOST_COMPONENTS = 500


def find(program: Program, points: Sequence[Values]) -> Symmetry | None:
    for count, labels, sites in _mixtures(program):
        options = [_options(program, name, count) for name in sites]
        trials = itertools.islice(itertools.product(*options), _MOST_TRIALS)
        for trial in trials:
            renamings = {name: each for name, each in zip(sites, trial, strict=True) if each is not None}
            if not any(each.axes for each in renamings.values()):
                continue
            symmetry = Symmetry(count, renamings | dict.fromkeys(labels, Renaming(is_label=True)))
            changed = _changed_factors(program, symmetry, points[0])
            if changed is not None and _changed_factors(program, symmetry, points[-1]) is not None:
                return Symmetry(count, symmetry.renamings, tuple(changed))
    return None


def _mixtures(program: Program) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each possible count of components, with the labels and the continuous sites that might belong to them."""

    def continuous(names: frozenset[str] | set[str]) -> list[str]:
        return [name for name, site in program.sites.items() if name in names and not site.support.is_discrete]

    for name, site in program.sites.items():
        counts = value_counts(program, name)
        if site.size > 1 and 1 < counts.max() == counts.min() <= _MOST_COMPONENTS and not program.ranges[name][0].any():
            yield int(counts[0]), [name], continuous(program.neighbours(name))
    for factor in program.factors.values():
        if factor.family in (nd.MixtureSameFamily, nd.MixtureGeneral) or factor.role == "factor":
            sites = continuous(factor.terms.reads)
            weights = [
                name for name in sites if factor.role != "factor" or program.factors[name].family is nd.Dirichlet
            ]
            lengths = [length for name in weights for length in program.sites[name].shape]
            for count in dict.fromkeys(length for length in lengths if 1 < length <= _MOST_COMPONENTS):
                yield count, [], sites


def _options(program: Program, name: str, count: int) -> list[Renaming | None]:
    """The likeliest first."""
    axes = tuple(axis for axis, length in enumerate(program.sites[name].shape) if length == count)
    low, high = program.ranges[name]
    found: list[Renaming | None] = [Renaming((axis,)) for axis in axes]
    found += [Renaming(axes)] if len(axes) > 1 else []
    if count == 2 and (low >= 0).all() and (high <= 1).all() and program.sites[name].support.joint is None:
        found += [Renaming(each, is_share=True) for each in dict.fromkeys([axes[:1], ()])]
    return [*found, None]


def _changed_factors(program: Program, symmetry: Symmetry, point: Values) -> list[str] | None:
    """The priors of components that renumbering changes; None if it changes any other factor."""
    factors = program.blanket(symmetry.renamings)
    orders = [np.roll(np.arange(symmetry.count), 1), np.r_[1, 0, 2 : symmetry.count]]

    def totals(values: Values) -> HostArray:
        return np.array([terms.sum() for terms in evaluate_on_host([factor.terms for factor in factors], values)])

    before, changed = totals(point), np.zeros(len(factors), bool)
    for order in orders:
        changed |= ~np.isclose(totals({**point, **symmetry.apply(point, order, np)}), before, rtol=1e-10, atol=1e-10)
        names = [factor.name for factor, is_changed in zip(factors, changed, strict=True) if is_changed]
        if any(name not in symmetry.renamings or symmetry.renamings[name].is_label for name in names):
            return None
    return names

"""The renumbering of a mixture's components that leaves its likelihood as it was.

It is found by trial at a feasible point, so it serves labels, hidden states and summed-out mixtures alike. Nothing
relies on it for the right posterior: the kernel that uses it computes its full Metropolis ratio.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import numpyro.distributions as nd

from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.conditionals.enumeration import value_counts
from bayesdsl.program.program import Program
from bayesdsl.results.label_switching import Renaming, Symmetry

_MOST_TRIALS = 256
_MOST_COMPONENTS = 500


def find(program: Program, points: Sequence[Values]) -> Symmetry | None:
    return next(filter(None, (_tried(program, points, *each) for each in _mixtures(program))), None)


def of_other_labels(program: Program, points: Sequence[Values], first: Symmetry) -> Iterator[Symmetry]:
    """Such as the second chain of a factorial hidden Markov model. Its tables may have rows to spare."""
    others = (each for each in _mixtures(program) if each[1] and first.renamings.keys().isdisjoint(each[1]))
    return filter(None, (_tried(program, points, *each, may_be_longer=True) for each in others))


def _tried(
    program: Program, points: Sequence[Values], count: int, labels: list[str], sites: list[str], **rule: bool
) -> Symmetry | None:
    options = [_options(program, name, count, **rule) for name in sites]
    for trial in itertools.islice(itertools.product(*options), _MOST_TRIALS):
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


def _options(program: Program, name: str, count: int, *, may_be_longer: bool = False) -> list[Renaming | None]:
    """The likeliest first."""
    lengths = enumerate(program.sites[name].shape)
    axes = tuple(axis for axis, length in lengths if length == count or (may_be_longer and length > count))
    low, high = program.ranges[name]
    found: list[Renaming | None] = [Renaming((axis,)) for axis in axes]
    found += [Renaming(each) for each in dict.fromkeys([axes, axes[-2:]]) if len(each) > 1]
    if count == 2 and (low >= 0).all() and (high <= 1).all() and program.sites[name].support.joint is None:
        found += [Renaming(each, is_share=True) for each in dict.fromkeys([axes[:1], ()])]
    return [*found, None]


def _changed_factors(program: Program, symmetry: Symmetry, point: Values) -> list[str] | None:
    """The priors of components that renumbering changes; None if it changes any other factor."""
    factors = program.blanket(symmetry.renamings)
    orders = [np.roll(np.arange(symmetry.count), 1), np.r_[1, 0, 2 : symmetry.count]]

    def terms(values: Values) -> list[HostArray]:
        return evaluate_on_host([factor.terms for factor in factors], values)

    def differ(old: HostArray, new: HostArray) -> bool:
        return not np.isclose(new.sum(), old.sum(), rtol=1e-10, atol=1e-10)

    before, changed = terms(point), set[str]()
    for order in orders:
        for factor, old, new in zip(factors, before, terms({**point, **symmetry.apply(point, order, np)}), strict=True):
            if differ(old, new):
                changed.add(factor.name)
                # The second state of a chain of the second order still reads the start.
                is_early = factor.name.endswith(steps_of("")) and len(old) > 1 and not differ(old[1:], new[1:])
                if not _may_differ(program, symmetry, factor.name.removesuffix(steps_of("") * is_early)):
                    return None
    return [factor.name for factor in factors if factor.name in changed]


def _may_differ(program: Program, symmetry: Symmetry, name: str) -> bool:
    """The priors of components may, and so may the start of a chain that is one row of its table of transitions."""
    if name not in symmetry.renamings:
        return False
    parents = set[str]().union(*(node.reads for node in program.factors[name].parameters.values()))
    is_a_row = steps_of(name) in program.factors and not parents.isdisjoint(symmetry.renamings)
    return is_a_row or not symmetry.renamings[name].is_label

"""Where the local searches for a mode begin: at the highest points that the common search reaches."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

import numpy as np

from bayesdsl.approximate.density import ParameterDensity
from bayesdsl.approximate.target import SiteValues
from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.graph.algebra import simplify
from bayesdsl.graph.evaluate import Values, substitute
from bayesdsl.graph.node import Node, constant
from bayesdsl.language.statements import Factor
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program
from bayesdsl.search.modes import high_points
from bayesdsl.search.space import SearchSpace, search_spaces

_MOST_ENDS = 6


class _SpaceOfHeights(SearchSpace):
    """Its density has no Jacobian, which would move the modes, and under a flat prior would rise without limit."""

    @functools.cached_property
    def density(self) -> Node:
        return simplify(substitute([self.program.conditional(self.transforms)], self.block.values))[0]


def starts(density: ParameterDensity, given: SiteValues, plain: int) -> list[Values]:
    """The user's, if some sites are `given`; then the search's, the most promising first; then some `plain` ones."""
    finder, rng = StartFinder(density.program, {}), np.random.default_rng(0)
    own = [StartFinder(density.program, given).find(rng)] if given else []
    near_the_prior = [finder.find(rng) for _ in range(plain)]
    origin = (own + near_the_prior)[0]
    parts = [peaks for space in _spaces(density, near_the_prior) if (peaks := _peaks(space, density, origin, rng))]
    best = origin | {name: value for peaks in parts for name, value in peaks[0].items()}
    return [*own, *[best] * bool(parts), *(best | peak for peaks in parts for peak in peaks[1:]), *near_the_prior]


def _spaces(density: ParameterDensity, points: Sequence[Values]) -> Iterator[SearchSpace]:
    """Gaps move with the parameters here, since that is far cheaper than an integral and near enough for a start."""
    program = density.with_gaps
    for name, site in density.sites.items() if not density.priors else ():
        flat = Factor.of(name, ConstantDensity, site.variable, constant(np.zeros(())))
        program = program.with_factor(replace(flat, role="prior"))
    for space in search_spaces(program, points, most_components=np.inf):
        yield _SpaceOfHeights(*(getattr(space, field.name) for field in fields(space)))


def _peaks(space: SearchSpace, density: ParameterDensity, origin: Values, rng: np.random.Generator) -> list[SiteValues]:
    """Priors say where to look. A likelihood may be highest far outside them, so it is searched without them too."""
    guides = [space]
    if not density.priors and any(site.is_proper for site in density.sites.values()):
        guides.append(replace(space, program=_unguided(space.program)))
    found = filter(None, (high_points(each, origin, rng, _MOST_ENDS) for each in guides))
    in_turn = itertools.zip_longest(*sorted(found, key=lambda ends: -ends[0][0]))
    points = [end[1] for end in itertools.chain(*in_turn) if end is not None]
    if points and space.is_exchangeable:  # the search lists only one numbering of the components
        ranks = space.keys(space.values(points[0], origin)).argsort().argsort()
        points.insert(1, space.relabelled(points[0], origin, np.roll(ranks, 1)))
    return [space.values(point, origin) for point in points]


def _unguided(program: Program) -> Program:
    return replace(
        program, sites={name: replace(site, mean=None, variance=None) for name, site in program.sites.items()}
    )

"""Where the search moves: some connected sites in unconstrained coordinates, with their labels summed out.

Two kinds of site are held still. The scale of effects is one, since the joint density is highest where it is zero and
there is no mass. Discrete sites that cannot be summed out are the other.
"""

import functools
from collections.abc import KeysView, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpyro.distributions as nd

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, subtract
from bayesdsl.graph.evaluate import Values, evaluate_on_host, substitute
from bayesdsl.graph.node import Node, ordered
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.ascent import LARGEST_COVARIANCE, RowObjective
from bayesdsl.program import symmetry
from bayesdsl.program.conditionals.enumeration import Choice
from bayesdsl.program.conditionals.hmm import StateChain
from bayesdsl.program.effects import scaled_by
from bayesdsl.program.marginalize import closed_forms, compatible, marginalize, sites_of
from bayesdsl.program.program import Program
from bayesdsl.program.smoothness import has_gradient, is_open_ended, roughness
from bayesdsl.program.standard_form import effects_among
from bayesdsl.program.summing import DiscreteSites, Summation
from bayesdsl.program.transforms import ChangeOfVariables, Transform, transform_of
from bayesdsl.results.label_switching import Symmetry
from bayesdsl.search.density import CompiledDensity
from bayesdsl.search.unimodality import nonlinear_sites, suspect_sites

_SCALES = ("scale", "scale_tril", "covariance_matrix", "precision_matrix")
_FEWEST_EFFECTS = 2
_MOST_E_FOLDS = 9.0
_FEWEST_SCALED = 5  # a positive number that multiplies fewer may well be a frequency or a rate
_MOST_HELD_LABELS = 20  # given more, at values that mean nothing, the modes would mean nothing either


@dataclass(frozen=True, eq=False)
class SearchSpace:
    program: Program
    """With the labels summed out."""
    labels: tuple[Choice | StateChain | DiscreteSites, ...]
    """How to draw them, given the other sites."""
    transforms: dict[str, Transform]
    """Of the sites that move. An effect's coordinate is its offset from its prior's mean, so it follows that mean."""
    suspects: tuple[str, ...]
    """Those of them that may differ between modes."""
    nonlinear: tuple[str, ...]
    """Those suspects that may have several modes even while the rest stand still."""
    rough: tuple[str, ...]
    """Those in which the density may jump."""
    symmetry: Symmetry | None
    data: tuple[Node, ...]
    """The outcomes and the predictors."""

    @classmethod
    def of(
        cls,
        whole: Program,
        names: Sequence[str],
        points: Sequence[Values],
        most_components: float,
        summation: Summation,
    ) -> "SearchSpace | None":
        """For some connected sites; None if no search could help. The density is positive at the `points`."""
        mixture = symmetry.find(whole, points)
        mixture = None if mixture is None or mixture.renamings.keys().isdisjoint(names) else mixture
        if mixture is not None and mixture.count > most_components:
            return None
        discrete, program = [name for name in names if whole.is_discrete(name)], whole
        labels: tuple[Choice | StateChain | DiscreteSites, ...]
        if discrete == summation.names and summation.pays and summation.rewrite:
            program, labels = summation.rewrite.program, summation.rewrite.after
        else:
            forms = compatible(whole, closed_forms(whole, discrete, points))
            labels = finite = tuple(form for form in forms if isinstance(form, Choice | StateChain))
            for form in finite:
                program = marginalize(program, form, points[0]).program
        left = [name for name in discrete if name in program.sites]
        held = _scales_of_effects(whole).union(left)
        moving = [name for name in names if name in program.sites and name not in held]
        holding = replace(whole, given=whole.given | held)
        suspects = [name for name in suspect_sites(holding) if name in moving]
        if not suspects or program.size(left) > max(_MOST_HELD_LABELS, program.size(moving)):
            return None
        transforms = {name: _following_its_mean(whole, program.sites[name], program) for name in moving}
        rough = [name for name in moving if has_gradient(whole, [name]) and roughness(whole, [name])]
        kinds = tuple(suspects), tuple(nonlinear_sites(holding, suspects)), tuple(rough)
        return cls(program, labels, transforms, *kinds, mixture, _data_of(whole, names))

    @functools.cached_property
    def block(self) -> ChangeOfVariables:
        return ChangeOfVariables.of([self.program.sites[name] for name in self.transforms], [*self.transforms.values()])

    @functools.cached_property
    def density(self) -> Node:
        return self.block.density(self.program.conditional(self.transforms))

    @functools.cached_property
    def compiled(self) -> CompiledDensity:
        by_differences = not has_gradient(self.program, list(self.transforms))
        return CompiledDensity.of(self.density, self.block.unconstrained, by_differences=by_differences)

    @property
    def sites(self) -> KeysView[str]:
        """Those that move, and the labels."""
        return dict.fromkeys([*self.transforms, *self.summed]).keys()

    @property
    def summed(self) -> list[str]:
        return [
            name for form in self.labels for name in (form.names if isinstance(form, DiscreteSites) else sites_of(form))
        ]

    @property
    def size(self) -> int:
        return self.block.unconstrained.size

    @functools.cached_property
    def site_of(self) -> HostArray:
        """The site of each coordinate."""
        return np.repeat(list(self.transforms), [each.unconstrained.size for each in self.transforms.values()])

    @functools.cached_property
    def is_rough(self) -> HostArray:
        return np.isin(self.site_of, self.rough)

    @property
    def held(self) -> list[str]:
        return sorted(self.density.reads - {self.block.name} - self.program.given)

    @property
    def weighs_well(self) -> bool:
        """If not, the masses of its modes are only those given the held sites, or only their heights."""
        return not self.held and self.size <= LARGEST_COVARIANCE

    @property
    def is_exchangeable(self) -> bool:
        """It is a mixture whose density is the same under any numbering of the components."""
        return self.sorting_site is not None and self.symmetry is not None and not self.symmetry.unequal_priors

    @functools.cached_property
    def may_stall(self) -> bool:
        """It runs a loop of unknown length, as an ODE solver does, which a wild point could keep going for ever."""
        return any(map(is_open_ended, ordered([self.density])))

    def objective(self, held: Values) -> RowObjective:
        """Where it `may_stall`, a point with some site vastly above its value in `held` is not even tried."""
        whole = self.compiled.given(held)
        if not self.may_stall:
            return whole
        origin = self.point(held)
        highest = np.where(self.block.is_unbounded, np.inf, origin + _MOST_E_FOLDS)

        def tamed(points: HostArray) -> tuple[HostArray, HostArray]:
            is_tried = np.asarray((points < highest).all(axis=1))
            return np.where(is_tried[:, None], points, origin), np.where(is_tried, 0, -np.inf)

        def log_density(points: HostArray) -> HostArray:
            points, barrier = tamed(points)
            return np.asarray(whole.log_density(points) + barrier)

        def value_and_grad(points: HostArray) -> tuple[HostArray, HostArray]:
            points, barrier = tamed(points)
            values, gradients = whole.value_and_grad(points)
            return values + barrier, gradients

        return RowObjective(log_density, value_and_grad)

    def point(self, values: Values) -> HostArray:
        return evaluate_on_host([self.block.inverse], values)[0]

    def values(self, point: HostArray, held: Values) -> dict[str, HostArray]:
        """The sites that move."""
        found = evaluate_on_host(list(self.block.stored.values()), {**held, self.block.name: point})
        return dict(zip(self.block.stored, map(np.array, found), strict=True))

    def with_labels(self, point: HostArray, held: Values, rng: np.random.Generator) -> dict[str, HostArray]:
        """The same, and labels that are drawn to suit them."""
        values = self.values(point, held)
        for form in self.labels:
            values |= form.draw_on_host({**held, **values}, rng)
        return values

    @functools.cached_property
    def sorting_site(self) -> str | None:
        """The site by whose first elements the components of a mixture are put in order."""
        renamings = self.symmetry.renamings if self.symmetry else {}
        names = [name for name in self.transforms if name in renamings and renamings[name].axes]
        return max(names, key=lambda name: (self.program.ranges[name][0] < 0).all(), default=None)

    def relabelled(self, point: HostArray, held: Values, ranks: HostArray) -> HostArray:
        """The point with its components renumbered, so that they have these `ranks` in the `sorting_site`."""
        assert self.symmetry is not None
        values = {**held, **self.values(point, held)}
        return self.point(values | self.symmetry.apply(values, np.argsort(self.keys(values))[ranks], np))

    def keys(self, values: Values) -> Array:
        """A number for each component."""
        assert self.symmetry is not None
        assert self.sorting_site is not None
        return self.symmetry.first_elements(self.sorting_site, values[self.sorting_site])


def search_spaces(
    program: Program,
    points: Sequence[Values],
    most_components: float = thresholds.MOST_COMPONENTS_TO_SEARCH,
    summation: Summation | None = None,
) -> list[SearchSpace]:
    """One for each connected part of the program that may have separate modes."""
    suspects, unknown = set(suspect_sites(program)), [name for name in program.sites if name not in program.given]
    parts = [names for names in program.connected(unknown) if not suspects.isdisjoint(names)]
    summation = summation or Summation(program)
    return list(filter(None, (SearchSpace.of(program, names, points, most_components, summation) for names in parts)))


def _scales_of_effects(program: Program) -> set[str]:
    """The sites that scale effects, in either form, or the errors of data that the other unknowns could fit exactly."""
    found = {name for name in program.sites if program.size(scaled_by(program, name)) >= _FEWEST_SCALED}
    for effect in effects_among(program, [name for name in program.sites if name not in program.given])[0].values():
        if effect.site.size >= _FEWEST_SCALED and not program.factors[effect.site.name].terms.reads - {
            effect.site.name
        }:
            found |= effect.root.reads  # as a horseshoe's local scales do, or a Gaussian process's length
    for factor in program.factors.values():
        scales = set[str]().union(*(node.reads for role, node in factor.parameters.items() if role in _SCALES))
        placed = factor.value.reads | factor.parameters.get("loc", factor.value).reads
        free = program.size(name for name in placed - program.given if not program.is_discrete(name))
        if free >= max(factor.value.size, _FEWEST_EFFECTS):
            sites = [program.sites[name] for name in scales - placed]
            found |= {site.name for site in sites if site.size == 1 or not site.support.is_whole_line}
    return found


def _data_of(program: Program, names: Sequence[str]) -> tuple[Node, ...]:
    factors = [factor for factor in program.blanket(names) if factor.role != "prior"]
    roots = [node for each in factors for node in (each.value, *(each.parameters.values() or [each.terms]))]
    leaves = (node for node in ordered(roots) if node.operation is None and node.reads <= program.given)
    return tuple(node for node in leaves if node.dtype.kind == "f" or any(node is each.value for each in factors))


def _following_its_mean(whole: Program, site: Site, marginal: Program) -> Transform:
    """A shear, which keeps volume."""
    plain, prior = transform_of(site), whole.factors[site.name]
    mean = prior.parameters.get("loc")
    is_shifted = prior.family is nd.LogNormal or (site.support.is_whole_line and prior.value is site.variable)
    if mean is None or not is_shifted or not mean.reads or not mean.reads <= marginal.sites.keys() - {site.name}:
        return plain
    shifted = {plain.unconstrained: add(plain.unconstrained, mean := build.broadcast(mean, site.shape))}
    value, stored, log_jacobian = substitute([plain.value, plain.stored, plain.log_jacobian], shifted)
    return Transform(plain.unconstrained, value, stored, log_jacobian, subtract(plain.inverse, mean))

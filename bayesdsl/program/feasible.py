"""Values of the discrete sites that meet all their linear constraints, by integer programming."""

import functools
from collections.abc import Collection

import numpy as np
import numpyro.distributions as nd
from scipy import sparse

from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.language.checks import rows_in_words
from bayesdsl.numerics import lattice
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.program.constraints import Constraint, box, equalities_on, inequalities_on, tied_groups
from bayesdsl.program.program import Program

_COST_OF_BLAMING_A_PRIOR = 1e3


def is_settled(program: Program, name: str) -> bool:
    """Whether it is an outcome without data whose law is a `Delta`. It follows the other sites, and binds none."""
    return name in program.sites and name in program.factors and program.factors[name].family is nd.Delta


class FeasibleSet:
    """Of the discrete sites, with those that are `held` as they are."""

    def __init__(self, program: Program, held: Collection[str]) -> None:
        self._program, self._held = program, frozenset(held)
        found = equalities_on(program, program.sites.keys() - self._held)
        self._equalities = [each for each in found if each.factor in held or not is_settled(program, each.factor)]
        self.is_thin = bool(tied_groups(program, self._equalities))
        """An equality ties elements together, so a search at random would hardly land in it."""

    @functools.cached_property
    def _constraints(self) -> list[Constraint]:
        found = inequalities_on(self._program, self._program.sites.keys() - self._held)
        return self._equalities + [each for each in found if each.rest.reads <= self._held]

    @functools.cached_property
    def _names(self) -> list[str]:
        return [name for name in self._program.sites if any(name in each.matrices for each in self._constraints)]

    def nearest(self, values: Values, rng: np.random.Generator) -> dict[str, HostArray]:
        """New values for the constrained sites; none if these will do, or if none were found."""
        if not self._constraints:
            return {}
        program, names, constraints = self._program, self._names, self._constraints
        matrix = sparse.vstack([each.matrix(program, names) for each in constraints], format="csr")
        rests = evaluate_on_host([each.rest for each in constraints], values)
        ends = np.hstack([each.ends(rest) for each, rest in zip(constraints, rests, strict=True)])
        point = np.concatenate([np.ravel(values[name]) for name in names]).astype(float)
        if not ((matrix @ point < ends[0]) | (matrix @ point > ends[1])).any() or np.isnan(ends).any():
            return {}
        try:
            found = lattice.nearest(matrix, ends, box(program, names), point, rng.uniform(1, 2, point.size))
        except lattice.NoSolutionError:
            if all(each.rest.reads <= self._held for each in constraints):
                raise self._refusal(matrix, ends, point) from None
            found = None
        if found is None:
            return {}
        sites = [program.sites[name] for name in names]
        parts = np.split(found.astype(np.int64), np.cumsum([site.size for site in sites]))
        return {site.name: part.reshape(site.shape) for site, part in zip(sites, parts, strict=False)}

    def _refusal(self, matrix: sparse.csr_array, ends: HostArray, point: HostArray) -> ModelError:
        """It blames the rows that fail where the least is let slip."""
        program, count = self._program, matrix.shape[0]
        owners = np.repeat(np.arange(len(self._constraints)), [each.scale.size for each in self._constraints])
        is_prior = np.array([program.factors[each.factor].role == "prior" for each in self._constraints])[owners]
        fails = ends[0] > ends[1]
        if not fails.any():
            found = lattice.nearest(
                sparse.hstack([matrix, sparse.eye_array(count)], format="csr"),
                ends,
                np.hstack([box(program, self._names), np.repeat([[-np.inf], [np.inf]], count, axis=1)]),
                np.r_[point, np.zeros(count)],
                np.r_[np.zeros(point.size), np.where(is_prior, _COST_OF_BLAMING_A_PRIOR, 1)],
                gap=0,
            )
            fails = ~is_prior if found is None else found[point.size :] != 0
        first = owners[fails.argmax()]
        culprit, rows = self._constraints[first], self._constraints[first].rows.copy()
        rows[rows] = fails[owners == first]
        place = f" in {rows_in_words(rows.reshape(culprit.test.shape))}" if rows.size > 1 else ""
        near = (each.factor for each in self._constraints if not each.matrices.keys().isdisjoint(culprit.matrices))
        others = [name for name in dict.fromkeys(near) if name != culprit.factor and name not in culprit.matrices]
        return ModelError(
            f"'{culprit.factor}' is impossible{place}, at {program.factors[culprit.factor].line}: no whole numbers in "
            f"the support of {quoted(culprit.matrices)} meet it{f' together with {quoted(others)}' if others else ''}. "
            f"Check the data.{' The values in init= were kept as given.' if self._held - program.given else ''}"
        )

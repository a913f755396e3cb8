"""How a model treats its rows, found by binding it again with rows added.

A site that grows with them belongs to a row. And the old rows must not feel the new ones: if they do, the body computes
something across rows, such as a mean to centre by, which on new rows would not be what the fit saw.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpyro.distributions as nd
import pandas as pd

from bayesdsl.dist.completing import JOINT
from bayesdsl.errors import ModelError, listed
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node
from bayesdsl.language.binding import is_rows, is_text_list
from bayesdsl.language.labels import Labels
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.language.tracing import trace
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.predictive.rebinding import Changes, time_axis
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program

_POINTS = 3
_RISE = 2  # of the largest whole number, and so of a size that is taken from it
_MOST_PROBED_ALONE = 4
_ROUNDING = 1e-4  # of a Cholesky factor that is nearly singular, as a share of its largest element
_NEW_LABEL = "!new"  # it sorts first

SiteAxis = tuple[str, int]


@dataclass
class Findings:
    """How the axes of the model's quantities follow its data."""

    by_row: set[SiteAxis] = field(default_factory=set)
    """Axes that grow with the rows."""
    by_code: set[SiteAxis] = field(default_factory=set)
    """Axes that grow with the largest label."""
    continued: set[SiteAxis] = field(default_factory=set)
    """Axes on which the fitted rows come first, and the new ones are tied to them."""


@dataclass
class Prober:
    body: Body
    statements: Statements
    changes: Changes
    fitted_levels: Mapping[str, pd.Index]
    has_tied_rows: bool = False

    def findings(self) -> Findings:
        found, leaves, changes = Findings(), self.body.arguments.leaves, self.changes
        by_level = {name for names in changes.by_level.values() for name in names} - changes.once_by_row
        arrays = [name for name in changes.names if is_rows(leaves[name]) and name not in by_level]
        outcomes = {length for name in self._outcomes for length in self.statements.quantities[name].shape}
        sizes = outcomes & {leaves[name] for name in changes.names if type(leaves[name]) is int}
        for length in sorted(sizes | {len(leaves[name]) for name in arrays}):
            own = {name: np.asarray(leaves[name]) for name in arrays if len(leaves[name]) == length}
            reals = [name for name, array in own.items() if array.dtype.kind in "fMm"]
            # Rows that begin with the fitted ones may depend on those before them, as a series does.
            lead = int(not own.keys() <= changes.appended)
            for reach in range(3):
                extended = functools.partial(self._extended, length, reach, lead, own.keys())
                if (longer := extended(reals)) is not None and growth(longer, self.statements):
                    self._note_rows(found, longer, reals, lead)
                    self._note_labels(found, longer, extended, own, lead)
                    break
            else:
                if length in outcomes and length > 1:
                    numbers = [name for name, array in own.items() if array.dtype.kind in "fMmib"]
                    dataclasses.replace(self, has_tied_rows=self._is_tied_by_label)._change_the_last_row(
                        length, numbers
                    )
        for dim, names in changes.by_level.items():
            levels, fitted = self.statements.coords[dim], self.fitted_levels[dim]
            if len(levels) != len(fitted) or not levels.isin(fitted).all():
                self._add_a_level(dim, [name for name in names if np.asarray(leaves[name]).dtype.kind in "fi"])
        return found

    def findings_given(self, before: Statements) -> Findings:
        """For tied rows, where `before` is the model of the fitted ones."""
        grown, leaves = growth(self.statements, before), self.body.arguments.leaves
        changed = [name for name in self.changes.names if is_rows(leaves[name])]
        if grown:
            fitted = dataclasses.replace(self, statements=before, has_tied_rows=True)
            fitted._refuse_dependence(self.statements, grown, changed, 0)
        else:
            for name in [name for name in changed if np.asarray(leaves[name]).dtype.kind in "fMmib"]:
                dataclasses.replace(self, has_tied_rows=True)._change_the_last_row(len(leaves[name]), [name])
        return Findings(continued=grown)

    @property
    def _outcomes(self) -> list[str]:
        return [*(name for name, site in self.statements.sites.items() if site.is_outcome), *self.statements.observed]

    @property
    def _is_tied_by_label(self) -> bool:
        """Then the labels tell which rows were fitted."""
        statements = self.statements
        joint = [name for name in self._outcomes if statements.factors[name].family in JOINT]
        return bool(joint) and all(statements.dims[name][-1] in statements.coords for name in joint)

    def _note_rows(self, found: Findings, longer: Statements, altered: list[str], lead: int) -> None:
        grown = growth(longer, self.statements)
        found.by_row |= grown
        for name, axis in sorted(grown):
            if self._ties_rows(name, axis, longer):
                raise ModelError(
                    f"'{name}' ties the rows together, as a Gaussian process or a running sum does, so new rows must "
                    "be predicted given the fitted ones. Bind the model to the fitted rows, in their original order, "
                    "followed by the new rows."
                    if longer.factors[name].family in JOINT or axis < len(longer.factors[name].shape)
                    else _no_extension(name, longer)
                )
        self._refuse_dependence(longer, grown, altered, lead)

    def _ties_rows(self, name: str, axis: int, longer: Statements) -> bool:
        if name not in longer.sites or axis == time_axis(longer, name):
            return False
        factor = longer.factors[name]
        if longer.sites[name].is_outcome:
            return factor.family in JOINT and axis == len(factor.shape)
        if axis >= len(factor.shape):
            return True
        return (readers := _most_readers(longer, name)) == np.inf or readers > _most_readers(self.statements, name)

    def _note_labels(
        self,
        found: Findings,
        longer: Statements,
        extended: Callable[[list[str]], Statements | None],
        own: Mapping[str, HostArray],
        lead: int,
    ) -> None:
        """Whole numbers and text may be labels, which a change can put out of range or make new levels of."""
        rows = growth(longer, self.statements)
        whole = [name for name, array in own.items() if array.dtype.kind in "ib"]
        texts = [[name] for name, array in own.items() if array.dtype.kind in "UO"]
        for altered in [[name] for name in whole] + texts if len(whole) <= _MOST_PROBED_ALONE else [whole, *texts]:
            if (other := extended(altered)) is None:
                continue
            grown = growth(other, longer)
            has_new_level = any(len(axis.levels) > len(longer.axes[dim].levels) for dim, axis in other.axes.items())
            for name, axis in sorted(grown - rows):
                rise = other.quantities[name].shape[axis] - longer.quantities[name].shape[axis]
                if has_new_level or (rise == _RISE and altered not in texts):
                    found.by_code.add((name, axis))
                elif name in other.sites and not any(_counts_from_one(own[each]) for each in altered):
                    raise ModelError(
                        f"The model numbers the labels in {_arguments(altered)} itself, so a label could get a "
                        "different number in the new rows than in the fit. Convert the labels with bd.index, and give "
                        f"'{name}' its size with dims=."
                    )
            if not grown:
                self._refuse_dependence(other, rows, altered, lead)

    def _add_a_level(self, dim: str, by_level: list[str]) -> None:
        """With other levels than the fit's, nothing may be computed across them."""
        coords = self.statements.coords
        levels = coords | {dim: coords[dim].astype(object).insert(len(coords[dim]), _NEW_LABEL)}

        def change(name: str, leaf: Any) -> Any:
            return np.concatenate([leaf, _altered(leaf[-1:])[0]]) if name in by_level else leaf

        if (other := self._traced(change, levels)) is not None:
            joint = [name for name in self.statements.sites if other.factors[name].family in JOINT]
            rows = {(name, -1) for name in (*self._outcomes, *joint)}
            dataclasses.replace(self, has_tied_rows=bool(joint))._refuse_dependence(
                other, rows, by_level, 0, across=f"levels of '{dim}'"
            )

    def _change_the_last_row(self, length: int, names: list[str]) -> None:
        """For a body that takes no other number of rows."""
        for altered in names:

            def change(name: str, leaf: Any, altered: str = altered) -> Any:
                return np.concatenate([leaf[:-1], _altered(leaf[-1:])[0]]) if name == altered else leaf

            if (other := self._traced(change)) is not None and not growth(other, self.statements):
                rows = {(name, 0) for name in self._outcomes if self.statements.quantities[name].shape[:1] == (length,)}
                self._refuse_dependence(other, rows, [altered], 0, last=length - 1)

    def _extended(
        self, length: int, reach: int, lead: int, own: Collection[str], altered: list[str]
    ) -> Statements | None:
        """With three copies of the rows, of which `lead` go before them.

        A greater `reach` takes in other arguments than the `own` ones, and then further axes.
        """

        def change(name: str, leaf: Any) -> Any:
            if name not in own and not reach:
                return leaf
            if type(leaf) is int and leaf == length and reach:
                return 4 * length
            if not is_rows(leaf):
                return leaf
            array = np.array(leaf, object) if is_text_list(leaf) else np.asarray(leaf)
            for axis in [axis for axis, size in enumerate(array.shape) if size == length and (reach > 1 or not axis)]:
                copies = _altered(array) if name in altered else [array] * 3
                array = np.concatenate([*copies[:lead], array, *copies[lead:]], axis)
            return in_form_of(leaf, array)

        return self._traced(change)

    def _traced(
        self, change: Callable[[str, Any], Any], levels: Mapping[str, pd.Index] | None = None
    ) -> Statements | None:
        body = dataclasses.replace(
            self.body, arguments=self.body.arguments.changed(change), levels=levels or self.statements.coords
        )
        with contextlib.suppress(Exception):  # made-up rows may break any assumption of the body
            other = trace(body)[0]
            pairs = [(other.quantities[name], node) for name, node in self.statements.quantities.items()]
            if all(len(new.shape) == len(old.shape) and new.size >= old.size for new, old in pairs):
                return other
        return None

    @functools.cached_property
    def _points(self) -> list[Values]:
        return trial_points(self.statements)

    def _refuse_dependence(
        self,
        other: Statements,
        rows: set[SiteAxis],
        altered: list[str],
        lead: int,
        *,
        last: int | None = None,
        across: str = "rows",
    ) -> None:
        """`rows` are the axes that have grown by copies of the rows, of which `lead` come first."""
        for name in dict.fromkeys(name for name, _ in sorted(rows)):
            for (role, old), (_, new) in zip(self._nodes(self.statements, name), self._nodes(other, name), strict=True):
                starts = [lead * (longer - length) // 3 for length, longer in zip(old.shape, new.shape, strict=True)]
                common = tuple(slice(start, start + length) for start, length in zip(starts, old.shape, strict=True))
                for point in self._points:
                    (before,) = evaluate_on_host([old], point)
                    (after,) = evaluate_on_host([new], _tiled(point, other, lead))
                    if not self._is_same(role, *(np.atleast_1d(each)[:last] for each in (before, after[common]))):
                        others = f"{across} in {_arguments(altered)}" if altered else across
                        raise ModelError(
                            f"Each row of '{name}' depends on the other {others}, or on its position among them. This "
                            "happens when the model centres or scales a predictor itself: new rows would be centred on "
                            "their own mean, and not on that of the fitted rows. Compute the mean, scale, origin or "
                            "knots outside the model, and pass them in. For a time series, bind the fitted rows "
                            "followed by the new ones."
                        )

    def _nodes(self, statements: Statements, name: str) -> Iterator[tuple[str, Node]]:
        """Those of a statement that have a part for each row. The density of a whole vector has none."""
        for factor in (statements.factors[each] for each in (name, steps_of(name)) if each in statements.factors):
            given = factor.parameters
            if factor.family is nd.GaussianRandomWalk or (factor.family in JOINT and self.has_tied_rows):
                yield from ((role, given[role]) for role in given if not role.endswith("_matrix"))
            else:
                yield "terms", factor.terms
        if name in statements.deterministics:
            yield "value", statements.deterministics[name]

    def _is_same(self, role: str, before: HostArray, after: HostArray) -> bool:
        if not self.has_tied_rows:
            return bool(np.allclose(after, before, rtol=1e-9, atol=1e-12, equal_nan=True))
        if is_near(before, after):
            return True
        # A prior that is nearly improper keeps its precision, though not its vast covariance.
        is_root = role == "scale_tril" and before.shape[-1] == before.shape[-2]
        return is_root and is_near(*(np.linalg.pinv(root @ root.mT, hermitian=True) for root in (before, after)))


def growth(longer: Statements, shorter: Statements) -> set[SiteAxis]:
    now = longer.quantities
    return {
        (name, axis)
        for name, node in shorter.quantities.items()
        for axis, length in enumerate(node.shape)
        if now[name].shape[axis] > length
    }


def trial_points(statements: Statements) -> list[Values]:
    """Outcomes count as given, so that no time goes on summing them out, unless some data remain to be met."""
    outcomes = [name for name, site in statements.sites.items() if site.is_outcome and not statements.observed]
    finder, rng = StartFinder(Program.of(statements, outcomes), {}), np.random.default_rng(0)
    return [finder.find(rng) for _ in range(_POINTS)]


def is_near(first: HostArray, second: HostArray) -> bool:
    """Where both are finite: a trial point may make a matrix singular."""
    counts = np.isfinite(first) & np.isfinite(second)
    first, second = first[counts].astype(float), second[counts].astype(float)
    return bool((np.abs(first - second) <= _ROUNDING * np.abs(first).max(initial=0)).all())


def in_form_of(leaf: Any, array: HostArray) -> Any:
    """Other rows for an argument, as the kind of sequence that it is."""
    if is_text_list(leaf):
        return type(leaf)(array.tolist())
    return array.view(Labels) if isinstance(leaf, Labels) else array


def _no_extension(name: str, statements: Statements) -> str:
    return (
        f"'{name}' ties the rows together with a {statements.factors[name].family_name} prior, which cannot be "
        "extended to new rows. Write it with dist.MultivariateNormal or dist.Markov, or fit the new rows with the old "
        "ones, with NaN outcomes and missing='impute'."
    )


def _most_readers(statements: Statements, name: str) -> float:
    """The most terms that read any one element of a site."""
    size = statements.sites[name].size
    counts = np.zeros(size, int)
    for factor in statements.factors.values():
        if name in factor.terms.reads and factor.name != steps_of(name):
            if (reads := sparsity(factor.terms, {name: size})) is None:
                return np.inf
            counts += np.bincount(reads.indices, minlength=size)
    return float(np.max(counts))


def _counts_from_one(labels: HostArray) -> bool:
    return labels.dtype.kind == "i" and np.array_equal(np.unique(labels), 1 + np.arange(labels.max()))


def _altered(array: HostArray) -> list[HostArray]:
    """Two copies above and one below, so that a mean, a median, a spread and both extremes move."""
    if array.dtype.kind == "f":
        step = 1 + np.abs(array) / 2
        return [array + 2.7 * step, array + step, array - step]
    if array.dtype.kind == "i":
        return [array + _RISE, array + 1, np.where(array == 0, 0, array - 1)]
    if array.dtype.kind in "Mm":
        return [array + np.timedelta64(days, "D") for days in (400, 35, -9)]
    return [~array] * 3 if array.dtype == bool else [np.full(array.shape, _NEW_LABEL, array.dtype), array, array]


def _tiled(point: Values, larger: Statements, lead: int) -> Values:
    """The point with its elements where the old rows and levels now are, and other values beside them."""
    tiled = {}
    for name, site in larger.sites.items():
        value = point.get(name, np.zeros(site.shape))
        places = [np.arange(new) - lead * (new - old) // 3 for new, old in zip(site.shape, value.shape, strict=True)]
        tiled[name] = value[np.ix_(*(each % old for each, old in zip(places, value.shape, strict=True)))].copy()
        for axis, (each, old) in enumerate(zip(places, value.shape, strict=True)):
            if site.support.is_whole_line:
                np.moveaxis(tiled[name], axis, 0)[each >= old] += 0.3
    return tiled


def _arguments(names: list[str]) -> str:
    """A column of a frame, such as `data['x']`, has quotes of its own."""
    return listed(name if "[" in name else repr(name) for name in names)

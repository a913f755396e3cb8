"""How a model treats its rows, found by binding it again with rows added.

A site that grows with them belongs to a row. And the old rows must not feel the new ones: if they do, the body computes
something across rows, such as a mean to centre by, which on new rows would not be what the fit saw.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesdsl.compiler.program import Program
from bayesdsl.compiler.starts import StartFinder
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.links import pattern
from bayesdsl.graph.node import Node
from bayesdsl.language.binding import is_text_list
from bayesdsl.language.data import Labels
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.language.tracing import trace
from bayesdsl.numerics.arrays import HostArray

_POINTS = 3
_MOST_PROBED_ALONE = 4
_NEW_LABEL = " new"  # it sorts first

SiteAxis = tuple[str, int]


@dataclass
class Findings:
    by_row: set[SiteAxis] = field(default_factory=set)
    by_code: set[SiteAxis] = field(default_factory=set)
    """Axes that grow with the largest label."""
    shared: set[str] = field(default_factory=set)
    """Sites by row whose elements reach other rows too."""


@dataclass
class Prober:
    body: Body
    statements: Statements
    changed: Collection[str]
    """The arguments that differ from the fit's."""
    has_new_levels: bool

    def findings(self) -> Findings:
        found, leaves = Findings(), self.body.arguments.leaves
        outcomes = {length for name in self._outcomes for length in self.statements.quantities[name].shape}
        lengths = {len(leaves[name]) for name in self.changed if _is_array(leaves[name])}
        for length in sorted(lengths | outcomes & {leaves[name] for name in self.changed if type(leaves[name]) is int}):
            own = [name for name in self.changed if _is_array(leaves[name]) and len(leaves[name]) == length]
            kinds: dict[str, str] = {name: np.asarray(leaves[name]).dtype.kind for name in own}
            reals = [name for name in own if kinds[name] == "f"]
            for reach in range(3):
                extended = functools.partial(self._extended, length, reach)
                if (longer := extended(reals)) is not None and self._growth(longer, self.statements):
                    self._note_rows(found, longer, reals)
                    self._note_labels(found, longer, extended, kinds)
                    break
            else:
                if length in outcomes and length > 1:
                    self._change_the_last_row(length, reals + [name for name in own if kinds[name] in "ib"])
        return found

    @property
    def _outcomes(self) -> list[str]:
        return [name for name, site in self.statements.sites.items() if site.is_outcome] + list(
            self.statements.observed
        )

    def _note_rows(self, found: Findings, longer: Statements, altered: list[str]) -> None:
        grown = self._growth(longer, self.statements)
        found.by_row |= grown
        for name in {name for name, _ in grown} & self.statements.sites.keys():
            if (
                _most_readers(longer, name) > _most_readers(self.statements, name)
                or _most_readers(longer, name) == np.inf
            ):
                found.shared.add(name)
        self._refuse_if_felt(longer, found, altered)

    def _note_labels(
        self,
        found: Findings,
        longer: Statements,
        extended: Callable[[list[str]], Statements | None],
        kinds: dict[str, str],
    ) -> None:
        """Whole numbers and text may be labels, which a change can put out of range or make new levels of."""
        whole = [name for name, kind in kinds.items() if kind in "ib"]
        texts = [[name] for name, kind in kinds.items() if kind in "UO"]
        for altered in [[name] for name in whole] + texts if len(whole) <= _MOST_PROBED_ALONE else [whole, *texts]:
            if (other := extended(altered)) is None:
                continue
            grown = self._growth(other, longer)
            has_new_level = any(len(axis.levels) > len(longer.axes[dim].levels) for dim, axis in other.axes.items())
            if grown and altered in texts and not has_new_level:
                raise ModelError(
                    f"The body numbers the labels in {_quoted(altered)} itself, so new rows would give them other "
                    f"numbers than the fit did. Use bd.index, and size '{min(grown)[0]}' with dims=."
                )
            found.by_code |= grown
            if not grown or (has_new_level and self.has_new_levels):
                self._refuse_if_felt(other, found, altered)

    def _change_the_last_row(self, length: int, names: list[str]) -> None:
        """For a body that takes no other number of rows."""
        for altered in names:

            def change(name: str, leaf: Any, altered: str = altered) -> Any:
                return np.concatenate([leaf[:-1], _altered(leaf[-1:])[0]]) if name == altered else leaf

            if (other := self._traced(change)) is not None and not self._growth(other, self.statements):
                rows = {(name, 0) for name in self._outcomes if self.statements.quantities[name].shape[:1] == (length,)}
                self._refuse_if_felt(other, Findings(by_row=rows), [altered], last=length - 1)

    def _extended(self, length: int, reach: int, altered: list[str]) -> Statements | None:
        """With the rows four times over. A greater `reach` takes in unchanged arguments, and then further axes."""

        def change(name: str, leaf: Any) -> Any:
            if name not in self.changed and not reach:
                return leaf
            if type(leaf) is int and leaf == length and reach:
                return 4 * length
            if not _is_array(leaf):
                return leaf
            array = np.array(leaf, object) if is_text_list(leaf) else np.asarray(leaf)
            for axis in [axis for axis, size in enumerate(array.shape) if size == length and (reach > 1 or not axis)]:
                array = np.concatenate([array, *(_altered(array) if name in altered else [array] * 3)], axis)
            return (
                type(leaf)(array) if is_text_list(leaf) else array.view(Labels) if isinstance(leaf, Labels) else array
            )

        return self._traced(change)

    def _traced(self, change: Callable[[str, Any], Any]) -> Statements | None:
        body = dataclasses.replace(
            self.body, arguments=self.body.arguments.changed(change), levels=self.statements.coords
        )
        with contextlib.suppress(Exception):  # made-up rows may break any assumption of the body
            other = trace(body)[0]
            pairs = [(other.quantities[name], node) for name, node in self.statements.quantities.items()]
            if all(len(new.shape) == len(old.shape) and new.size >= old.size for new, old in pairs):
                return other
        return None

    @staticmethod
    def _growth(longer: Statements, shorter: Statements) -> set[SiteAxis]:
        return {
            (name, axis)
            for name, node in shorter.quantities.items()
            for axis, length in enumerate(node.shape)
            if longer.quantities[name].shape[axis] > length
        }

    @functools.cached_property
    def _points(self) -> list[Values]:
        finder, rng = StartFinder(Program.of(self.statements), {}), np.random.default_rng(0)
        return [finder.find(rng) for _ in range(_POINTS)]

    def _refuse_if_felt(self, other: Statements, found: Findings, altered: list[str], last: int | None = None) -> None:
        for name in dict.fromkeys(name for name, _ in sorted(found.by_row)):
            for old, new in zip(_nodes(self.statements, name), _nodes(other, name), strict=True):
                for point in self._points:
                    tiled = {
                        site: _tiled(point.get(site, np.zeros(())), each.shape) for site, each in other.sites.items()
                    }
                    (before,), (after,) = evaluate_on_host([old], point), evaluate_on_host([new], tiled)
                    common = tuple(
                        slice(size if axis or last is None else last) for axis, size in enumerate(before.shape)
                    )
                    if not np.allclose(after[common], before[common], rtol=1e-9, atol=1e-12, equal_nan=True):
                        raise ModelError(
                            f"Each row of '{name}' depends on the other "
                            f"rows{' of ' * bool(altered)}{_quoted(altered)}, as when the body centres or scales a "
                            "predictor. On new rows that would be done afresh, unlike in the fit. Compute the mean, "
                            "scale or knots of the fitted rows outside the model, and pass them in as arguments; for "
                            "a series, use dist.Markov."
                        )


def _nodes(statements: Statements, name: str) -> Iterator[Node]:
    yield from (statements.factors[each].terms for each in (name, steps_of(name)) if each in statements.factors)
    if name in statements.deterministics:
        yield statements.deterministics[name]


def _most_readers(statements: Statements, name: str) -> float:
    """The most terms that read any one element of a site."""
    size = statements.sites[name].size
    counts = np.zeros(size, int)
    for factor in statements.factors.values():
        if name in factor.terms.reads and factor.name != steps_of(name):
            if (reads := pattern(factor.terms, {name: size})) is None:
                return np.inf
            counts += np.bincount(reads.indices, minlength=size)
    return float(np.max(counts))


def _is_array(leaf: Any) -> bool:
    return is_text_list(leaf) or (isinstance(leaf, np.ndarray) and leaf.ndim > 0)


def _altered(array: HostArray) -> list[HostArray]:
    """Two copies above and one below, so that a mean, a median, a spread and both extremes move."""
    if array.dtype.kind == "f":
        step = 1 + np.abs(array) / 2
        return [array + 2.7 * step, array + step, array - step]
    if array.dtype.kind == "i":
        return [array + 2, array + 1, np.where(array == 0, 0, array - 1)]
    return [~array] * 3 if array.dtype == bool else [np.full(array.shape, _NEW_LABEL, array.dtype), array, array]


def _tiled(value: HostArray, shape: tuple[int, ...]) -> HostArray:
    if value.ndim != len(shape) or not shape:
        return np.broadcast_to(value, shape)
    return np.asarray(value[np.ix_(*(np.arange(new) % old for new, old in zip(shape, value.shape, strict=True)))])


def _quoted(names: list[str]) -> str:
    return ", ".join(name if "[" in name else repr(name) for name in names)

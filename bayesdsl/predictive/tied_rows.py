"""Rows that are tied together, as by a Gaussian process or a running sum of noise.

New rows must then be drawn given the fitted ones, so the model has to hold both, with the fitted ones first. It is
compared with the model of the fitted rows alone, which the new rows must leave as it was.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.dist.completing import JOINT
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.jacobian import sparsity
from bayesdsl.graph.node import Node, ordered
from bayesdsl.language.binding import digest, is_rows, length_of
from bayesdsl.language.model import Model
from bayesdsl.language.row_inputs import fitted_inputs, square_matrices
from bayesdsl.language.running import Body
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.language.tracing import trace
from bayesdsl.numerics.arrays import HostArray, Shape, positions
from bayesdsl.predictive.probes import SiteAxis, growth, in_form_of, is_near, trial_points
from bayesdsl.predictive.rebinding import Changes, parents, time_axis
from bayesdsl.results.fit import Fit


@dataclass(frozen=True)
class FittedRows:
    """The fitted value of each argument that has changed with the rows."""

    values: dict[str, Any]
    come_first: bool
    """Whether the present rows begin with these."""

    @classmethod
    def of(cls, m: Model, fit: Fit, changes: Changes) -> "FittedRows | None":
        """From the digests where the rows begin with the fitted ones, and otherwise from what the fit kept."""
        leaves, values, begins = m.body.arguments.leaves, {}, dict[str, bool]()
        lengths = {name: int(fit.arguments.get(length_of(name), -1)) for name in changes.names}
        sizes = {0, *lengths.values(), *fit.dataset.sizes.values(), *fit.observed.sizes.values()}
        sizes = {size + step for size in sizes for step in (-1, 0, 1)}
        for name, length in lengths.items():
            leaf, before = leaves[name], fit.arguments.get(name)
            if type(leaf) is int:
                for size in [size for size in sizes if digest(size) == before]:
                    values[name], begins[name] = size, size < leaf
            elif is_rows(leaf) and length >= 0:
                heads = [leaf[:length], *([leaf[:length, :length]] if np.ndim(leaf) > 1 else [])]
                if matching := [head for head in heads if digest(head) == before]:
                    values[name], begins[name] = matching[0], True
                elif (kept := fitted_inputs(fit.arguments, name)) is not None:
                    values[name] = in_form_of(leaf, kept)
                elif _is_an_outcome(m, leaf):
                    values[name] = heads[0]
                else:
                    return None
                if not _is_an_outcome(m, leaf):
                    begins.setdefault(name, False)
        return cls(values, bool(begins) and all(begins.values())) if values else None

    def statements(self, body: Body, present: Statements) -> Statements | None:
        """None unless the body takes these rows, and declares the same quantities on the same axes."""
        before = _traced(_rebound(body, self.values))
        return before if before is not None and before.dims == present.dims else None


def continued_from(body: Body, statements: Statements, rows: FittedRows) -> Statements | None:
    """The model of the fitted rows, if the present ones go on from those or have the same covariances."""
    if (before := rows.statements(dataclasses.replace(body, levels=statements.coords), statements)) is None:
        return None
    if rows.come_first:
        return before if _tied(statements, before) else None
    return before if _has_same_covariances(statements, before, rows) else None


def with_fitted_rows_first(m: Model, fit: Fit, changes: Changes) -> tuple[Model, dict[str, int]]:
    """For new rows alone: the model of all the rows, and how much of each axis the fitted ones take up.

    That is only where the rows are tied by their inputs, and not by their order, which new rows alone do not tell.
    """
    leaves = m.body.arguments.leaves
    kept = {name: each for name in leaves if (each := fitted_inputs(fit.arguments, name)) is not None}
    kept = {name: each for name, each in kept.items() if is_rows(leaves[name])}
    lengths = {(len(each), len(leaves[name])) for name, each in kept.items() if name in changes.names}
    if len(lengths) != 1 or (rows := FittedRows.of(m, fit, changes)) is None or rows.come_first:
        return m, {}
    ((old, new),) = lengths
    if (before := rows.statements(m.body, m.statements)) is None or _has_same_covariances(m.statements, before, rows):
        return m, {}
    with contextlib.suppress(ValueError):  # the rows cannot be joined, and the caller refuses them
        arrays = {
            name: np.concatenate([each, np.asarray(leaves[name])])
            for name, each in kept.items()
            if (len(each), len(leaves[name])) == (old, new)
        }
        sizes = {
            name: old + new
            for name, leaf in leaves.items()
            if type(leaf) is int and leaf == new and fit.arguments.get(name) == digest(old)
        }

        def in_order(order: HostArray) -> Body:
            return _rebound(
                m.body, sizes | {name: in_form_of(leaves[name], each[order]) for name, each in arrays.items()}
            )

        whole = Model(in_order(np.arange(old + new)), expands=False)
        order, statements = np.random.default_rng(0).permutation(old + new), whole.statements
        shuffled = _traced(in_order(order))
        is_by_label = any(len(levels) == old + new for levels in statements.coords.values())
        if not is_by_label and shuffled is not None and _is_exchangeable(statements, before, shuffled, order):
            added = {
                dim: length
                for name, axis in growth(statements, before)
                if (dim := statements.dims[name][axis]) not in statements.coords
                and statements.quantities[name].shape[axis]
                == (length := before.quantities[name].shape[axis]) + m.statements.quantities[name].shape[axis]
            }
            if _reads_the_new_elements(statements, before, m.statements):
                return whole, added
    return m, {}


def untied(statements: Statements, before: Statements | None) -> list[str]:
    """The sites that have grown with tied rows, but whose new elements each belong to one row."""
    if before is None:
        return []
    grown = growth(statements, before) - _tied(statements, before)
    return sorted({name for name, axis in grown if name in statements.sites and axis != time_axis(statements, name)})


def mixing_matrices(statements: Statements) -> Iterator[tuple[Node, int, frozenset[str]]]:
    """Each square matrix that multiplies unknowns, as in `L @ z`; the axis that it sums over; and those unknowns."""
    for node in ordered(factor.terms for factor in statements.factors.values()):
        if node.op == "dot_general":
            for side, matrix in enumerate(node.inputs):
                summed, other = node.params["dimension_numbers"][0][side], node.inputs[1 - side]
                is_square = len(matrix.shape) > 1 and matrix.shape[-1] == matrix.shape[-2]
                if is_square and len(summed) == 1 and other.reads and other.shape[-2:] != matrix.shape[-2:]:
                    yield matrix, summed[0], other.reads


def _is_an_outcome(m: Model, leaf: Any) -> bool:
    """Its data give only their shape."""
    observed = [node.value for node in m.statements.observed.values() if node.is_constant]
    is_numeric = np.asarray(leaf).dtype.kind in "bif"
    return is_numeric and any(np.array_equal(leaf, each, equal_nan=True) for each in observed)


def _rebound(body: Body, values: Mapping[str, Any]) -> Body:
    return dataclasses.replace(body, arguments=body.arguments.changed(lambda name, leaf: values.get(name, leaf)))


def _traced(body: Body) -> Statements | None:
    with contextlib.suppress(Exception):  # other rows may break any assumption of the body
        return trace(body)[0]
    return None


def _has_same_covariances(statements: Statements, before: Statements, rows: FittedRows) -> bool:
    """Then these are the fitted rows, with other values of a predictor."""
    lengths = {len(each) for each in rows.values.values() if is_rows(each)}
    now, then = ({node for node in square_matrices(each) if node.shape[-1] in lengths} for each in (statements, before))
    return bool(now) and now == then and not growth(statements, before) | growth(before, statements)


def _tied(statements: Statements, before: Statements) -> set[SiteAxis]:
    """The axes along which a statement's new elements depend on its fitted ones, other than a chain's time."""
    tied = set()
    for name, axis in growth(statements, before):
        if name not in statements.factors or axis == time_axis(statements, name):
            continue
        factor = statements.factors[name]
        is_joint = factor.family in JOINT and axis == len(factor.shape)
        if is_joint or (name in statements.sites and _reaches_new_rows(name, statements, before)):
            tied.add((name, axis))
    return tied


def _reaches_new_rows(name: str, statements: Statements, before: Statements) -> bool:
    site = statements.sites[name]
    is_old = _leading(before.sites[name].shape, site.shape)
    now, then = (
        {(key, True): factor.terms for key, factor in each.factors.items() if key != steps_of(name)}
        | {(key, False): node for key, node in each.deterministics.items()}
        for each in (statements, before)
    )
    for key, node in now.items():
        if name in node.reads and key in then and node.size > then[key].size:
            reads = sparsity(node, {name: site.size})
            if reads is None or reads[~_leading(then[key].shape, node.shape)][:, is_old].nnz:
                return True
    return False


def _leading(part: Shape, whole: Shape) -> HostArray:
    """Flat, whether each element is in the first corner."""
    return np.isin(positions(whole), positions(whole)[tuple(map(slice, part))]).ravel()


def _reads_the_new_elements(statements: Statements, before: Statements, alone: Statements) -> bool:
    """Whether the new rows still do so after the fitted ones. With `f[codes]` they would read the fitted elements."""
    tied = {name for name, _ in _tied(statements, before) if name in parents(statements)}
    if not tied:
        return True

    def readers(each: Statements, is_new: Mapping[str, Any]) -> HostArray:
        """For each other statement, how many of its terms move with the new elements."""
        terms = [each.factors[name].terms for name in alone.factors if name not in tied and name in statements.factors]
        moved = [np.zeros(node.shape, bool) for node in terms]
        for point in trial_points(each):
            shifted = {**point, **{name: point[name] + 0.3 * is_new[name] for name in tied}}
            for flags, old, new in zip(moved, *(evaluate_on_host(terms, at) for at in (point, shifted)), strict=True):
                flags |= old != new
        return np.array([flags.sum() for flags in moved])

    shapes = {name: statements.sites[name].shape for name in tied}
    is_new = {name: ~_leading(before.sites[name].shape, shape).reshape(shape) for name, shape in shapes.items()}
    return bool((readers(statements, is_new) >= readers(alone, dict.fromkeys(tied, True))).all())


def _is_exchangeable(statements: Statements, before: Statements, shuffled: Statements, order: HostArray) -> bool:
    """Whether all that ties the rows is covariance matrices, which follow the rows when those are shuffled."""

    def roots(each: Statements) -> list[tuple[Node, int]]:
        joint = [factor.parameters for factor in each.factors.values() if factor.family in JOINT]
        found = [(own["scale_tril"], -1) if "scale_tril" in own else (own["cov_factor"], -1) for own in joint]
        found += [(matrix, axis) for matrix, axis, _ in mixing_matrices(each)]
        return [(matrix, axis) for matrix, axis in found if matrix.shape[-2] == len(order)]

    mixed = {name for _, _, names in mixing_matrices(statements) for name in names}
    is_a_series = any(axis == time_axis(statements, name) for name, axis in growth(statements, before))
    tied = {name for name, _ in _tied(statements, before)}
    ours, theirs = roots(statements), roots(shuffled)
    if is_a_series or not tied or len(ours) != len(theirs):
        return False
    if any(name not in mixed and statements.factors[name].family not in JOINT for name in tied):
        return False
    for point in trial_points(statements):
        for pair in zip(ours, theirs, strict=True):
            first, second = (np.moveaxis(evaluate_on_host([matrix], point)[0], axis, -1) for matrix, axis in pair)
            if not is_near(first[..., order, :] @ first[..., order, :].mT, second @ second.mT):
                return False
    return True

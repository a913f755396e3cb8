"""The linear equalities and inequalities that discrete sites must meet for the density to be positive.

They are read from the terms, so a `Delta`, a `factor` and the total of a Multinomial all come to the same.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import numpyro.distributions as nd
from scipy import sparse

from bayesdsl.graph import build
from bayesdsl.graph.algebra import as_float, subtract
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.jacobian import is_sum, jacobian, reach
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, constant, reading
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.sparse import row_of_entries
from bayesdsl.program.program import Program
from bayesdsl.program.simplify import OPPOSITES

_CARRIERS = ("reshape", "broadcast", "transpose", "join", "convert_element_type")
_NEED_ALL = {None: ("add", "reduce_sum"), True: ("and", "reduce_and"), False: ("or", "reduce_or")}
_PENALTY = -1e6  # users write such a log weight for -inf
_LARGEST_DENOMINATOR = 10_000
_ROUNDING = 1e-6
_PLACES = dict.fromkeys((nd.Normal, nd.Laplace, nd.StudentT, nd.Cauchy, nd.Logistic), "loc") | {nd.Poisson: "rate"}
_EXACT_MOMENTS = (nd.Poisson, nd.BinomialProbs, nd.BernoulliProbs, nd.MultinomialProbs)


@dataclass(frozen=True)
class Sums:
    """Some elements of a node in a factor, times `scale`, as `sum(matrix @ site.flat) + scale * rest`."""

    factor: str
    matrices: dict[str, sparse.csr_array]
    """By discrete site. Their entries are whole numbers."""
    scale: HostArray
    rest: Node
    """It reads none of those sites."""

    def matrix(self, program: Program, names: Sequence[str]) -> sparse.csr_array:
        """For these sites, laid end to end."""
        blank = {name: sparse.csr_array((self.scale.size, program.sites[name].size)) for name in names}
        return sparse.hstack([self.matrices.get(name, blank[name]) for name in names], format="csr")

    @property
    def is_tying(self) -> bool:
        """Some row has more than one element."""
        return bool(np.max(sum(np.diff(matrix.indptr) for matrix in self.matrices.values())) > 1)


@dataclass(frozen=True)
class Constraint(Sums):
    """Sums that must each stand in this `relation` to zero."""

    test: Node
    """The comparison in the factor's terms."""
    outcome: bool
    """What that must give."""
    relation: str
    rows: HostArray
    """The elements of the test that it holds for, as a mask."""

    def ends(self, rest: HostArray) -> HostArray:
        """The least and the greatest whole number that each row of the products may be, given the rest."""
        level = -self.scale * rest.ravel()[self.rows]
        up, down = np.ceil(level - _ROUNDING), np.floor(level + _ROUNDING)
        low = {"eq": up, "ge": up, "gt": down + 1}.get(self.relation, np.full(level.shape, -np.inf))
        high = {"eq": down, "le": down, "lt": up - 1}.get(self.relation, np.full(level.shape, np.inf))
        return np.stack([low, high])


def equalities_on(program: Program, names: Collection[str]) -> list[Constraint]:
    """Those that are linear in any of these sites that are discrete."""
    return _constraints(program, names, ("eq",))


def inequalities_on(program: Program, names: Collection[str]) -> list[Constraint]:
    return _constraints(program, names, ("lt", "le", "gt", "ge"))


def loose_ties(program: Program, names: Collection[str]) -> list[Sums]:
    """Sums of discrete sites that may change, but perhaps little, since they are bounded or measured with error."""
    names = [name for name in program.sites if name in names and program.is_discrete(name)]
    found: list[Sums] = [*inequalities_on(program, names)]
    for factor in program.blanket(names):
        if factor.family in _PLACES and factor.role == "likelihood" and factor.terms.size < program.size(names):
            error = subtract(factor.parameters[_PLACES[factor.family]], as_float(factor.value))
            if form := _whole_form(program, error, names, np.ones(error.size, bool)):
                found.append(Sums(factor.name, *form))
    return [each for each in found if each.is_tying]


def _constraints(program: Program, names: Collection[str], relations: Collection[str]) -> list[Constraint]:
    names = [name for name in program.sites if name in names and program.is_discrete(name)]
    found = []
    for factor in program.blanket(names):
        for test, outcome, rows in _required(program, factor.terms, frozenset(names)):
            relation, sides = test.op if outcome else OPPOSITES[test.op], test.inputs
            if (gap := _closed_gap(relation, *sides)) is not None:
                relation, sides = "eq", (gap, constant(0.0))
            if relation not in relations:
                continue
            difference = build.broadcast(subtract(*map(as_float, sides)), test.shape)
            if form := _whole_form(program, difference, names, rows):
                found.append(Constraint(factor.name, *form, test, outcome, relation, rows))
    return found


def _closed_gap(relation: str, left: Node, right: Node) -> Node | None:
    """The whole number in `abs(gap) < 0.5` and its like, which can only be zero."""
    while left.op == "convert_element_type" and left.dtype.kind == "f":
        left = left.inputs[0]
    if relation not in ("lt", "le") or left.op != "abs" or not right.is_constant or not _is_whole(left.inputs[0]):
        return None
    zero, one = ((k < right.value if relation == "lt" else k <= right.value) for k in (0, 1))
    return left.inputs[0] if (zero & ~one).all() else None


def _whole_form(
    program: Program, node: Node, names: Sequence[str], rows: HostArray
) -> tuple[dict[str, sparse.csr_array], HostArray, Node] | None:
    """The matrices, scale and rest of `Sums` for these rows of the node, if it is linear in any of the sites."""
    sites = [program.sites[name] for name in names if name in node.reads and _is_linear(node, name)]
    try:
        matrices = {site.name: jacobian(node, {site.name: site.size}).layout[rows] for site in sites}
    except TooLargeError:
        return None
    matrices = {name: matrix for name, matrix in matrices.items() if matrix.count_nonzero()}
    if not matrices or (scale := _to_whole_numbers(sparse.hstack(list(matrices.values()), format="csr"))) is None:
        return None
    (rest,) = substitute([node], {site.variable: constant(np.zeros(site.shape, site.variable.dtype)) for site in sites})
    return {name: (sparse.diags_array(scale) @ each).tocsr().rint() for name, each in matrices.items()}, scale, rest


def tied_groups(program: Program, sums: Sequence[Sums]) -> list[list[str]]:
    """The sites with an element that shares a row with another, in groups that none of the sums joins."""
    groups: list[set[str]] = []
    for each in sums:
        if each.is_tying:
            joined = set(each.matrices).union(*(group for group in groups if not group.isdisjoint(each.matrices)))
            groups = [*(group for group in groups if group.isdisjoint(joined)), joined]
    return [[name for name in program.sites if name in group] for group in groups]


def box(program: Program, names: Sequence[str]) -> HostArray:
    """The least and the greatest value of each element of these sites. A count with no variance is at its mean."""
    found = []
    for name in names:
        site, prior, ends = program.sites[name], program.factors[name], program.ranges[name]
        if prior.family in _EXACT_MOMENTS and prior.is_plain and site.mean and site.variance:
            (least, most), variance = program.bounds.of(site.mean), program.bounds.of(site.variance)
            is_certain = (variance[0] == 0) & (variance[1] == 0) & (least == most)
            ends = np.where(is_certain, least, ends[0]), np.where(is_certain, least, ends[1])
        found.append([np.broadcast_to(end, site.shape).ravel() for end in ends])
    return np.hstack(found)


def _required(program: Program, terms: Node, names: frozenset[str]) -> Iterator[tuple[Node, bool, HostArray]]:
    """The comparisons that must have one outcome for all terms to be possible, and in which elements."""
    needs: dict[Node, dict[bool | None, HostArray]] = {terms: {None: np.ones(terms.size, bool)}}
    with_tests: dict[Node, None] = {}
    for node in reading([terms], names):
        if node.op in OPPOSITES or any(source in with_tests for source in node.inputs):
            with_tests[node] = None
    for node in reversed(with_tests):
        for outcome, rows in needs.pop(node, {}).items():
            if node.op in OPPOSITES and outcome is not None and rows.any():
                yield node, outcome, rows
            for position, inner, among in _implied(program, node, outcome):
                source, wanted = node.inputs[position], rows & np.broadcast_to(among, node.shape).ravel()
                if source in with_tests and wanted.any():
                    is_aligned = node.is_elementwise and source.size == node.size
                    links = None if is_aligned and node.op != "select_n" else reach(node, position)
                    own = needs.setdefault(source, {})
                    own[inner] = own.get(inner, np.False_) | (wanted if links is None else links.T @ wanted > 0)


def _implied(program: Program, node: Node, outcome: bool | None) -> list[tuple[int, bool | None, HostArray | bool]]:
    """What follows for its inputs, and where, if a node is true, false or (for None) a possible log density."""
    op, inputs = node.op, node.inputs
    if op in _CARRIERS or op in _NEED_ALL[outcome]:
        is_truth = all(source.dtype == np.bool_ for source in inputs)
        return [(k, outcome, True) for k in range(len(inputs))] if is_truth == (outcome is not None) else []
    if op == "gt" and inputs[0].op == "convert_element_type" and inputs[1].equals(0):  # as in the ones trick
        return [] if outcome is None else [(0, outcome, True)]
    if outcome is not None:
        return [(0, not outcome, True)] if op == "not" and node.dtype == np.bool_ else []
    if op == "sub" or (op == "take" and inputs[1].is_constant):
        return [(0, None, True)]
    if op == "log" and inputs[0].op == "convert_element_type":
        return [(0, True, True)]
    if op == "mul":
        weights = [k for k in (0, 1) if inputs[k].reads <= program.given]
        return [(1 - k, None, program.bounds.of(inputs[k])[0] > 0) for k in weights]
    if op == "select_n" and inputs[0].is_constant:
        return [(k, None, True) for k in range(1, len(inputs))]
    if op == "select_n" and inputs[0].dtype == np.bool_:
        barred = [(k, case.value <= _PENALTY) for k, case in enumerate(inputs[1:]) if case.is_constant]
        return [each for k, among in barred for each in ((0, not k, among), (2 - k, None, among))]
    return []


def _is_linear(root: Node, name: str) -> bool:
    """Whether it is affine in a discrete site, with constant coefficients."""
    for node in reading([root], [name]):
        varying = [k for k, source in enumerate(node.inputs) if not source.is_constant]
        if node.op == "convert_element_type":
            is_linear = node.dtype.kind == "f" or (node.dtype.kind == "i" and _is_whole(node.inputs[0]))
        else:
            is_linear = not node.inputs or (is_sum(node, varying) and (node.op != "div" or node.dtype.kind == "f"))
        if not is_linear:
            return False
    return True


def _is_whole(node: Node) -> bool:
    """Whether it holds whole numbers, whatever its type."""
    if node.dtype.kind == "i" or node.is_constant:
        return not node.is_constant or not (node.value % 1).any()
    is_grouping = node.op == "matvec" and not (node.params["matrix"].data % 1).any()
    is_kept = is_grouping or node.op in ("add", "sub", "reshape", "take", "convert_element_type")
    return is_kept and all(map(_is_whole, node.inputs))


def _to_whole_numbers(matrix: sparse.csr_array) -> HostArray | None:
    """A multiple of each row that has no fractions, as for a mean."""
    scale, rows = np.ones(matrix.shape[0]), row_of_entries(matrix)
    if not np.isfinite(matrix.data).all():
        return None
    for row in np.unique(rows[matrix.data % 1 != 0]):
        entries = np.unique(matrix.data[matrix.indptr[row] : matrix.indptr[row + 1]])
        multiple = math.lcm(*(Fraction(each).limit_denominator(_LARGEST_DENOMINATOR).denominator for each in entries))
        if multiple > _LARGEST_DENOMINATOR or not np.allclose(np.round(entries * multiple) / multiple, entries, 1e-12):
            return None
        scale[row] = multiple
    return scale

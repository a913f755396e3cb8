"""The whole-number solutions of sparse linear systems: one near a given point, and the steps from one to another."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import scipy
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bayesdsl.numerics.arrays import HostArray

Vector = dict[int, int]
"""Its entries that are not zero, by position."""

_SEARCHES_A_DIMENSION = 40
_MOST_SEARCHES = 8000
_LONGEST_SEARCH = 24
_MOST_NODES = 2000
_INFEASIBLE = 2


class NoSolutionError(Exception):
    """It is proved that there is none."""


def nearest(
    matrix: sparse.csr_array, ends: HostArray, box: HostArray, point: HostArray, costs: HostArray, gap: float = 0.9
) -> HostArray | None:
    """Whole numbers within `box` whose product with the matrix is within `ends`; each is a pair of rows.

    Their distances from the point, times the costs, have a sum within the relative `gap` of the least. None if the
    search gave up.
    """
    if (ends[0] > ends[1]).any():
        raise NoSolutionError
    point = np.clip(point, *box)
    found = scipy.optimize.milp(
        np.tile(costs, 2),
        integrality=1,
        bounds=scipy.optimize.Bounds(0, np.r_[box[1] - point, point - box[0]]),
        constraints=scipy.optimize.LinearConstraint(sparse.hstack([matrix, -matrix]), *(ends - matrix @ point)),
        options={"node_limit": _MOST_NODES, "mip_rel_gap": gap},
    )
    if found.status == _INFEASIBLE:
        raise NoSolutionError
    return None if found.x is None else np.asarray(point + np.subtract(*np.round(found.x).reshape(2, -1)))


def null_vectors(matrix: sparse.csr_array, sizes: HostArray) -> tuple[list[Vector], int]:
    """Short vectors that the matrix takes to zero, and the dimension of the lattice that they generate.

    A basis alone does not connect the solutions within a box (Diaconis and Sturmfels, 1998), so many more are sought at
    random. Some of the searches join columns of like `sizes`. Equal blocks, as for rows of data, are searched once.
    """
    by_column = sparse.csc_array(matrix)
    rows, entries, starts = by_column.indices.tolist(), by_column.data.astype(int).tolist(), by_column.indptr.tolist()
    labels = connected_components(sparse.block_array([[None, matrix.T], [matrix, None]]), directed=False)[1]
    blocks, copies = defaultdict(list), defaultdict(list)
    for column, label in enumerate(labels[: matrix.shape[1]].tolist()):
        blocks[label].append(column)
    for block in blocks.values():
        local: dict[int, int] = {}
        spans = (range(starts[column], starts[column + 1]) for column in block)
        form = tuple(tuple((local.setdefault(rows[k], len(local)), entries[k]) for k in span) for span in spans)
        copies[form].append(block)
    found, dimension, rng = list[Vector](), 0, random.Random(0)
    for form, alike in copies.items():
        system = _System([dict(column) for column in form], sizes[np.array(alike)].mean(axis=0))
        basis = system.basis()
        searches = min(_SEARCHES_A_DIMENSION * len(basis), max(_MOST_SEARCHES // len(blocks), 4 * len(basis) + 20))
        more = system.searched(searches, rng) if len(basis) > 1 else ()
        distinct = {_up_to_sign(vector): vector for vector in (*basis, *more)}.values()
        found += [{block[k]: entry for k, entry in vector.items()} for block in alike for vector in distinct]
        dimension += len(basis) * len(alike)
    return found, dimension


class _System:
    def __init__(self, columns: Sequence[Vector], sizes: HostArray) -> None:
        self._columns = columns
        self._rows: dict[int, Vector] = defaultdict(dict)
        for k in np.argsort(sizes, kind="stable").tolist():
            for row, entry in columns[k].items():
                self._rows[row][k] = entry

    def basis(self) -> list[Vector]:
        """Row by row, by Euclid's algorithm on neighbours among the vectors that the row does not take to zero."""
        vectors = {k: {k: 1} for k in range(len(self._columns))}
        holders = {k: {k} for k in vectors}
        for row in self._rows.values():
            touched = sorted(set[int]().union(*(holders[column] for column in row)))
            products = {k: sum(row.get(at, 0) * entry for at, entry in vectors.get(k, {}).items()) for k in touched}
            last = None
            for k in (k for k in touched if products[k]):
                while last is not None and products[last]:
                    if abs(products[last]) < abs(products[k]):
                        last, k = k, last
                    times = round(products[last] / products[k])
                    vectors[last] = _plus(vectors[last], -times, vectors[k])
                    products[last] -= times * products[k]
                    for column in vectors[k]:
                        holders[column].add(last)
                last = k
            if last is not None:
                del vectors[last]
        return list(vectors.values())

    def searched(self, count: int, rng: random.Random) -> Iterator[Vector]:
        """From one column, others are added that lessen what is left over (Contejean and Devie, 1994)."""
        columns, members = self._columns, {row: list(entries) for row, entries in self._rows.items()}
        places = {row: {k: place for place, k in enumerate(each)} for row, each in members.items()}
        closers = defaultdict(list)
        for k, column in enumerate(columns):
            closers[_up_to_sign(column)].append(k)
        for search in range(count):
            first = search % len(columns)
            vector, left, breadth = {first: 1}, columns[first], rng.choice((1, 3, 12))
            for _ in range(_LONGEST_SEARCH):
                row = rng.choice(list(left))
                if search // len(columns) % 3 == 0 and first in places[row]:
                    near = places[row][first]
                    options = rng.choices(members[row][max(near - 2, 0) : near + 3], k=breadth + 2)
                else:
                    options = rng.choices(members[row], k=breadth + 1)
                if breadth > 1 and (closing := closers.get(_up_to_sign(left))):
                    options.append(rng.choice(closing))
                steps = [(k, -1 if left[row] * columns[k][row] > 0 else 1) for k in options]
                steps = [(k, sign) for k, sign in steps if vector.get(k, 0) * sign >= 0]
                if not steps:
                    continue
                k, times = min(steps, key=lambda step: _growth(left, step[1], columns[step[0]]))
                times *= max(abs(left[row]) // abs(columns[k][row]), 1) if rng.random() < 0.5 else 1
                vector, left = _plus(vector, times, {k: 1}), _plus(left, times, columns[k])
                if not left:
                    yield vector
                    break


def _plus(vector: Vector, times: int, other: Vector) -> Vector:
    summed = vector | {k: vector.get(k, 0) + times * entry for k, entry in other.items()}
    return {k: entry for k, entry in summed.items() if entry}


def _growth(vector: Vector, times: int, other: Vector) -> int:
    """Of the vector's squared length, when the other is added so many times."""
    return sum(times * entry * (2 * vector.get(k, 0) + times * entry) for k, entry in other.items())


def _up_to_sign(vector: Vector) -> tuple[tuple[int, int], ...]:
    """A key that a vector shares with its negative."""
    sign = 1 if not vector or vector[min(vector)] > 0 else -1
    return tuple(sorted((k, sign * entry) for k, entry in vector.items()))

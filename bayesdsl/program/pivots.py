"""The elements of discrete sites that their equalities settle, once the other elements are known.

A proposal that knows nothing of an equality would hardly ever meet it. So it sees these elements at a blank value, and
they are worked out afterwards. That map is one to one, so it leaves a sum over the sites as it was.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from scipy import linalg, sparse

from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.elementary import barrier
from bayesdsl.program.constraints import box, equalities_on
from bayesdsl.program.program import Program

_MOST_ENTRIES = 4e6
_RANK_TOLERANCE = 1e-10


class Pivots:
    """Among the sites in `names`. The equalities may also read the `others`; `near` is a point that meets them."""

    def __init__(self, program: Program, names: Sequence[str], others: Sequence[str], near: Values) -> None:
        found = [each for each in equalities_on(program, names) if each.is_tying and each.rest.reads <= set(others)]
        is_small = sum(each.scale.size for each in found) * program.size(names) <= _MOST_ENTRIES
        self._equalities = found if is_small else []
        tied = [name for name in names if any(name in each.matrices for each in self._equalities)]
        self._sites = [program.sites[name] for name in tied]
        if not tied:
            return
        self._matrix = sparse.vstack([each.matrix(program, tied) for each in found]).toarray()
        self._box = box(program, tied)
        self._blank = np.clip(0, *self._box).astype(np.int64)
        # A large count with a small weight can best make up for the others.
        counts = np.concatenate([np.ravel(near[name]) for name in tied])
        sizes = np.minimum(1 + np.abs(counts), np.ptp(self._box, axis=0))
        weighted = self._matrix * np.sqrt(sizes) / np.maximum(np.abs(self._matrix).max(axis=0), 1) ** 3
        root, order = linalg.qr(weighted, mode="r", pivoting=True)
        rank = np.count_nonzero(np.abs(np.diag(root)) > _RANK_TOLERANCE * abs(root[0, 0]))
        self._is_pivot = np.isin(np.arange(order.size), order[:rank])
        self._inverse = np.linalg.pinv(self._matrix * self._is_pivot)

    def blanked(self, name: str, draws: HostArray) -> HostArray:
        if all(site.name != name for site in self._sites):
            return draws
        return np.where(self._by_site(self._is_pivot)[name], self._by_site(self._blank)[name], draws)

    def filled(self, values: dict[str, Array], log_weight: Array) -> tuple[dict[str, Array], Array]:
        """The values with their pivots worked out. The weight is zero if those were not blank, or fall out of range."""
        if not self._sites:
            return values, log_weight
        old = jnp.concatenate([values[site.name].ravel() for site in self._sites])
        rests = zip(self._equalities, evaluate([each.rest for each in self._equalities], values), strict=True)
        gaps = self._matrix @ old + jnp.concatenate([each.scale * rest.ravel()[each.rows] for each, rest in rests])
        new = old - jnp.round(self._inverse @ gaps).astype(old.dtype)
        is_valid = ((old == self._blank) | ~self._is_pivot) & (new >= self._box[0]) & (new <= self._box[1])
        return values | self._by_site(new), log_weight + barrier(is_valid.all())

    def _by_site(self, flat: Array) -> dict[str, Array]:
        ends = np.cumsum([site.size for site in self._sites])
        pairs = zip(self._sites, ends, strict=True)
        return {site.name: flat[end - site.size : end].reshape(site.shape) for site, end in pairs}

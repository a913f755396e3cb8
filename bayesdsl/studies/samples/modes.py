"""The posterior mode given each of many simulated studies, with the fit's draws taken to be normal.

It sums up a study that has unknowns of its own, however vague their priors: no set of reference draws covers those.
"""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg

from bayesdsl.compiler.coordinates import chart, free_name
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import evaluate
from bayesdsl.graph.links import pattern
from bayesdsl.graph.node import Node
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.sampling.pointwise import in_each_draw
from bayesdsl.sampling.prediction import Matched
from bayesdsl.studies.samples.likelihood import Likelihood, terms_of

_STEPS = 80
_CLOSE = 1e-3  # in log density
_NUMBERS_AT_ONCE = 2**20
_FEW = 6
_MOST_DENSE = 32
_PRODUCTS = 10  # with the Hessian, for a step in more dimensions than that

Values = Mapping[str, HostArray]


class Modes:
    """It searches in free coordinates, over the elements that the study reads. Discrete sites stay as they start."""

    def __init__(self, study: Matched, likelihood: Likelihood) -> None:
        self._likelihood, statements = likelihood, study.statements
        terms = [each for name in likelihood.outcomes for each in terms_of(statements, name)]
        self._priors: list[tuple[Node, HostArray]] = []
        self._charts, self._is_new = {}, {}
        moving = {}
        for name, site in reversed(list(statements.sites.items())):
            readers = [each for each in terms if name in each.reads]
            if name in likelihood.outcomes or not readers:
                continue
            is_new = ~np.broadcast_to(study.known.get(name, name in study.held), site.shape)
            for prior in terms_of(statements, name) if is_new.any() else ():
                terms.append(prior)
                self._priors.append((prior, is_new if is_new.shape == prior.shape else np.array(True)))
            if not site.support.is_discrete:
                self._charts[name] = own = chart(site)
                is_whole = site.support.joint is not None
                self._is_new[name] = np.full(own.free.shape, is_new.any()) if is_whole else is_new
                moving[name] = self._is_new[name].ravel() | (is_whole or _is_read(name, site.size, readers))
        self._charts = dict(reversed(self._charts.items()))
        self._moving = np.flatnonzero(self._flat(moving))
        self._is_fitted = ~self._flat(self._is_new).astype(bool)[self._moving]
        self.are_needed = bool(self._is_fitted.any() and not self._is_fitted.all())
        self._is_dense = len(self._moving) <= _MOST_DENSE
        products = len(self._moving) if self._is_dense else _PRODUCTS
        self.work = products * (20 * sum(each.size for each in terms) + products**2)
        """Of one step for one study."""

    def _prepare(self, references: Values) -> None:
        count = len(next(iter(references.values())))
        free = in_each_draw([each.inverse for each in self._charts.values()], references, count)
        free = np.nan_to_num(np.hstack([each.reshape(count, -1) for each in free]), posinf=0, neginf=0)
        self._centre, self._starts = np.median(free, axis=0), free[:, self._moving]
        fitted = self._starts[:, self._is_fitted]
        self._mean, covariance = fitted.mean(axis=0), np.atleast_2d(np.cov(fitted.T))
        self._precision = np.linalg.inv(covariance + np.diag(1e-6 * np.diag(covariance) + 1e-100))

    def __call__(self, references: Values, data: Values, likeliest: HostArray) -> tuple[HostArray, int]:
        """The fit's own elements, or all if they are few; and how many searches did not end.

        `likeliest` is a reference for each study to start from.
        """
        self._prepare(references)
        discrete = {name: each[likeliest] for name, each in references.items() if name not in self._charts}
        given = {**discrete, **data}
        size = int(np.clip(20 * _NUMBERS_AT_ONCE // self.work, 1, 512))
        example = np.zeros((size, len(self._moving))), {name: each[np.zeros(size, int)] for name, each in given.items()}
        program = compiled(jax.vmap(self._derivatives), *example)

        def derivatives(points: HostArray, studies: HostArray) -> list[HostArray]:
            blocks = np.arange(-(-len(points) // size) * size).clip(max=len(points) - 1).reshape(-1, size)
            parts = [
                program(points[rows], {name: each[studies[rows]] for name, each in given.items()}) for rows in blocks
            ]
            return [np.concatenate(each)[: len(points)] for each in zip(*parts, strict=True)]

        found = []
        for studies in np.array_split(
            np.arange(len(likeliest)), 1 + len(likeliest) * len(self._moving) // _NUMBERS_AT_ONCE
        ):
            starts = self._starts[likeliest[studies]]
            middle = np.broadcast_to(self._centre[self._moving], starts.shape)
            is_better = derivatives(starts, studies)[0] < derivatives(middle, studies)[0]
            found.append(_minimised(derivatives, np.where(is_better[:, None], starts, middle), studies))
        modes, unfinished = zip(*found, strict=True)
        return np.concatenate(modes)[:, self._is_fitted | (len(self._moving) <= _FEW)], sum(unfinished)

    def _flat(self, parts: Values) -> HostArray:
        return np.concatenate([np.empty(0), *(np.ravel(parts[name]) for name in self._charts)])

    def _cost(self, point: Array, given: Mapping[str, Array]) -> Array:
        values, free = dict(given), jnp.asarray(self._centre).at[self._moving].set(point)
        away = point[self._is_fitted] - self._mean
        total = -away @ self._precision @ away / 2
        for name, each in self._charts.items():
            own, free = free[: each.free.size].reshape(each.free.shape), free[each.free.size :]
            values[name], stretch = evaluate([each.value, each.log_jacobian], {**values, free_name(name): own})
            is_new = self._is_new[name]
            total += jnp.where(is_new if is_new.shape == stretch.shape else is_new.any(), stretch, 0).sum()
        for terms, is_new in self._priors:
            total += jnp.where(is_new, evaluate([terms], values)[0], 0).sum()
        return -total - self._likelihood.terms(values).sum()

    def _derivatives(self, point: Array, given: Mapping[str, Array]) -> tuple[Array, Array, Array]:
        """The cost, its gradient, and its Hessian; or, in many dimensions, Newton's step in place of that."""
        (cost, slope), along = jax.linearize(lambda point: jax.value_and_grad(self._cost)(point, given), point)
        if self._is_dense:
            curvature = jax.vmap(along)(jnp.eye(len(point)))[1]
        else:
            curvature = _truncated_step(lambda way: along(way)[1], slope, self._is_fitted)
        return jnp.where(jnp.isfinite(cost + slope.sum() + curvature.sum()), cost, jnp.inf), slope, curvature


def _is_read(name: str, size: int, readers: list[Node]) -> HostArray:
    found = np.zeros(size, bool)
    for reads in (pattern(each, {name: size}) for each in readers):
        found[slice(None) if reads is None else reads.indices] = True
    return found


@np.errstate(all="ignore")
def _minimised(
    derivatives: Callable[[HostArray, HostArray], list[HostArray]], points: HostArray, studies: HostArray
) -> tuple[HostArray, int]:
    """By Newton's method, with steps cut back until they gain; and how many searches are far from their end."""
    costs, reach = np.full(len(points), np.inf), np.full((len(points), 1), np.inf)
    slopes, newton, steps = np.zeros((3, *points.shape))
    left = np.arange(len(points))
    for _ in range(_STEPS):
        cost, slope, curvature = derivatives(points[left] + steps[left], studies[left])
        is_lower, is_dense = cost < costs[left], curvature.ndim == 3
        moved, failed, curvature = left[is_lower], left[~is_lower], curvature[is_lower]
        points[moved] += steps[moved]
        costs[moved], slopes[moved] = cost[is_lower], slope[is_lower]
        newton[moved] = _newton_steps(slopes[moved], curvature) if is_dense else curvature
        longest = np.abs(steps[failed]).max(axis=1, keepdims=True)
        reach[moved] *= np.inf if is_dense else 2
        reach[failed] = longest / 4 if is_dense else np.minimum(longest / 4, 2 * np.log1p(longest))
        steps = newton * np.minimum(reach / np.abs(newton).max(axis=1, keepdims=True), 1)
        if not is_dense:  # among many unknowns, some step is always vast, and must not hold back the rest
            boxed = newton.clip(-reach, reach)
            steps = np.where((slopes * boxed).sum(axis=1, keepdims=True) < 0, boxed, steps)
        gains = -(slopes * steps).sum(axis=1)
        if not (left := left[gains[left] > _CLOSE]).size:
            break
    return points, int((gains[left] > 1).sum())


def _truncated_step(times: Callable[[Array], Array], slope: Array, is_fitted: HostArray) -> Array:
    """By conjugate gradients. Few of the study's own unknowns meet, so row sums stand for the diagonal."""
    sums = jax.vmap(times)(jnp.asarray(np.stack([is_fitted, ~is_fitted]), float))
    diagonal = jnp.abs(jnp.where(is_fitted, sums[0], sums[1])) + 1e-100
    step = cg(times, -slope, M=lambda way: way / diagonal, tol=1e-12, maxiter=_PRODUCTS - 2)[0]
    return jnp.where(step @ slope < 0, step, -slope / diagonal)


def _newton_steps(slope: HostArray, curvature: HostArray) -> HostArray:
    scale = np.sqrt(np.abs(np.diagonal(curvature, axis1=1, axis2=2))) + 1e-100
    slope, curvature = slope / scale, curvature / scale[:, None] / scale[..., None] + 1e-12 * np.eye(slope.shape[1])
    steps = np.linalg.solve(curvature, slope[..., None])[..., 0]
    # Where it does not curve upwards in every direction, go downhill by the size of each curvature.
    is_saddle = (np.linalg.slogdet(curvature).sign <= 0) | ~((steps * slope).sum(axis=1) > 0)
    bends, axes = np.linalg.eigh(np.nan_to_num(curvature[is_saddle]))
    steps[is_saddle] = np.einsum("nij,nj,nkj,nk->ni", axes, 1 / np.abs(bends), axes, slope[is_saddle], optimize=True)
    return np.asarray(-steps / scale)

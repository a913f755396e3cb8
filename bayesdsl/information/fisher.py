"""The score, Fisher information and the Cramér-Rao bound.

Information is the mean square of the score, by the most exact means that the family allows: a formula, a sum, adaptive
quadrature or simulation. Inside a sampler it comes from a formula or from fixed nodes.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax
from numpy.typing import ArrayLike

from bayesdsl.dist.scoring import unvalidated, unwrap
from bayesdsl.dist.supports import Derived, bounds_of, ends_of, support_of
from bayesdsl.errors import ModelError
from bayesdsl.graph.jit import Jitted
from bayesdsl.information.family import Family, differences, is_traceable
from bayesdsl.information.whole_model import ModelPoint
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.batching import batch_size, map_batches
from bayesdsl.numerics.quadrature import gauss_legendre, sinh_trapezoid, subdivide, with_tails
from bayesdsl.numerics.transforms import IntervalMap

_NODES = 16  # of a panel
_RANKS = np.array([0, 2, 8, 32, 64, 96, 128, 160, 192, 224, 247, 253, 255])  # landmarks among 256 variates
_MOST_ROUNDS, _MOST_SPLITS, _MOST_TERMS = 40, 1000, 2**19
_CELLS = 2**18  # scored at once
_BATCHES, _DRAWS = 50, 200_000
_FIXED_NODES = 384

_Source = Model | Callable[[Any], Any]
_Theta = ArrayLike | Mapping[str, ArrayLike]


def score(family: _Source, theta: _Theta, x: ArrayLike | None = None, *, with_mcse: bool = False) -> Any:
    """The score: the gradient of the log likelihood in `theta`.

    Args:
        family: A model with its data bound, or a function from theta to the distribution of the data. The support of
            the data must not depend on theta.
        theta: For a model, `{site: value}`, such as `bd.mle(m).values`. For a function, a number or a vector.
        x: For a function, the data. Independent samples may be stacked along a first axis. A model has its own.
        with_mcse: Whether to return the Monte Carlo error too, which is 0 here.

    Returns:
        An array of theta's shape, or for a model a pandas Series by parameter. With `with_mcse`, the pair of that and
        its error.

    Example:
        >>> print(bd.score(dist.Poisson, 2.0, [3, 0, 2, 4, 6]).round(6))
        2.5
    """
    if isinstance(family, Model) != (x is None):
        raise ModelError("Call score(model, theta), where the model has its own data, or score(function, theta, x).")
    if isinstance(family, Model):
        with float64(), unvalidated():
            at = ModelPoint(family, theta)
            return _answer(at.score()[None], with_mcse, at.names)
    point, data = _read_theta(theta), _numbers("x", x)
    with float64(), unvalidated():
        regular = Family(family, point)
        shape = regular.member.shape()
        if not _holds_whole_samples(data.shape, shape):
            raise ModelError(
                f"x has shape {data.shape}, and the family gives data of shape {shape}. Give x that shape, or stack "
                "several such along a first axis."
            )
        scores, logs = map(np.asarray, regular.compiled_scores(regular.anchor(point), data))
        mask = regular.elements.mask
    if not (np.isfinite(logs) | (False if mask is None else ~np.asarray(mask))).all():
        raise ModelError(
            f"x holds a value that is missing, or impossible at theta = {point}. Leave it out or correct it."
        )
    total = scores.reshape(-1, point.size).sum(0).reshape(point.shape)
    return _answer(total[None], with_mcse)


def fisher_information(family: _Source, theta: _Theta, *, with_mcse: bool = False, seed: int = 0) -> Any:
    """The expected Fisher information of a whole data set: all the rows of a model, or one draw of `family(theta)`.

    It is exact where a formula, a sum or quadrature gives it, and is simulated otherwise. Priors play no part.

    Args:
        family: A model with its data bound, or a function from theta to the distribution of the data. The support of
            the data must not depend on theta.
        theta: For a model, `{site: value}`, such as `bd.mle(m).values`. For a function, a number or a vector.
        with_mcse: Whether to return the Monte Carlo error too, which is 0 where nothing was simulated.
        seed: For the simulation, if there is one.

    Returns:
        A number, a matrix for a vector theta, or for a model a pandas frame labelled by parameter. With `with_mcse`,
        the pair of that and its error.

    Example:
        >>> bd.fisher_information(lambda t: dist.Normal(t[0], t[1]), [0, 2]).tolist()
        [[0.25, 0.0], [0.0, 0.5]]
    """
    point, estimates, at = _information_at(family, theta, seed)
    if at is None:
        return _answer(estimates.reshape(-1, *point.shape * 2), with_mcse)
    return _answer(at.chart.T @ estimates @ at.chart, with_mcse, at.names)


def cramer_rao(
    family: _Source,
    theta: _Theta,
    target: Callable[[Any], Any] | str | None = None,
    *,
    with_mcse: bool = False,
    seed: int = 0,
) -> Any:
    """The Cramér-Rao bound: the least variance of an unbiased estimator, from one whole data set.

    Args:
        family: A model with its data bound, or a function from theta to the distribution of the data. The support of
            the data must not depend on theta.
        theta: For a model, `{site: value}`, such as `bd.mle(m).values`. For a function, a number or a vector.
        target: The function of theta that is estimated, by default theta itself. For a model it may also be a name,
            such as `"b[1]"` or that of a deterministic quantity. The other parameters count as unknown nuisances.
        with_mcse: Whether to return the Monte Carlo error too, which is 0 where nothing was simulated.
        seed: For the simulation, if there is one.

    Returns:
        A variance, or a covariance matrix for a vector target. For a model and no target, that is a pandas frame
        labelled by parameter. With `with_mcse`, the pair of the result and its error.

    Example:
        >>> print(bd.cramer_rao(lambda rate: dist.Poisson(rate).expand([5]), 1.5).round(6))
        0.3
    """
    point, estimates, at = _information_at(family, theta, seed)
    names = at.names if at and target is None else None
    if at and target is None:
        jacobian = np.linalg.inv(at.chart)
    else:
        jacobian = _jacobian(at.target(target) if at else target, point)
    rows = jacobian.reshape(-1, point.size)
    information = estimates.mean(0)
    units = np.sqrt(np.where(information.diagonal() > 0, information.diagonal(), 1))
    scaled = information / np.outer(units, units)
    solved = (rows / units) @ np.linalg.pinv(scaled, 1e-12, hermitian=True)
    if (np.abs(solved @ scaled - rows / units).max(1) > 1e-4 * np.abs(rows / units).max(1)).any():
        raise ModelError(
            f"At theta = {theta!s} the information is singular: the data cannot tell some values of the target apart, "
            "so no unbiased estimator has a finite variance. Drop the redundant parameter, or give a target that the "
            "data identify."
        )
    solved /= units
    bounds = solved @ (2 * information - estimates) @ solved.T  # linear in each estimate, to carry their error
    return _answer(bounds.reshape(-1, *jacobian.shape[:-1] * 2), with_mcse, names)


def exact_information(family: Family, theta: HostArray) -> HostArray | None:
    """By formula, sum or quadrature; None where none of them applies or settles."""
    anchor = family.anchor(theta)
    if family.has_formula:
        return np.asarray(family.compiled_formula(anchor))
    if family.elements.base.event_dim:
        return None
    try:
        marks = np.sort(family.draws(anchor, 0, np.arange(_RANKS[-1] + 1)), axis=0)[_RANKS].astype(float)
    except NotImplementedError:  # a user's own distribution, with a density alone
        marks = None
    moments = (_summed if family.elements.base.is_discrete else _integrated)(family, anchor, marks)
    is_whole = abs(moments[0, 0] / np.prod(family.elements.shape) - 1) < 1e-7
    return moments[1:, 1:] if is_whole and np.isfinite(moments).all() else None


def simulated_information(family: Family, theta: HostArray, seed: int) -> HostArray:
    """Independent estimates, along a first axis."""
    anchor = family.anchor(theta)
    count = int(np.clip(_CELLS // np.prod(family.member.shape()), 4, _DRAWS // _BATCHES))
    estimates = []
    for numbers in np.arange(_BATCHES * count).reshape(_BATCHES, count):
        try:
            x = family.draws(anchor, seed, numbers)
        except NotImplementedError:
            raise ModelError(
                f"The information of this {type(family.elements.base).__name__} cannot be integrated, and it cannot be "
                "drawn from. Check that its density integrates to 1, or give it a `sample` method."
            ) from None
        scores = np.asarray(family.compiled_scores(anchor, x)[0]).reshape(-1, family.size)
        estimates.append(scores.T @ scores / count)
    return np.stack(estimates)


def traced_information(family: Family, theta: Array) -> Array:
    """By formula, or on fixed nodes laid around each element's mean. Check the latter against `exact_information`."""
    if family.has_formula:
        return family.formula(theta)
    elements = family.near(lax.stop_gradient(theta), jnp.zeros(family.size))
    spread = (slice(None), *(None,) * len(elements.shape))
    x, weights = (_whole_nodes if elements.base.is_discrete else _real_nodes)(elements.base, spread)
    scores, logs = family.scored(theta, x)
    is_counted = (logs > -600) & (weights > 0)
    lines = jnp.where(is_counted[..., None], scores, 0)
    weighted = lines * (jnp.exp(jnp.where(is_counted, logs, 0)) * weights)[..., None]
    return weighted.reshape(-1, family.size).T @ lines.reshape(-1, family.size)


def _ends(family: Family) -> Iterator[HostArray]:
    return (
        np.broadcast_to(np.asarray(end, float), family.elements.shape)
        for end in bounds_of(support_of(family.elements.base))
    )


def _rows(family: Family) -> int:
    """How many values of every element are scored at once: whole panels, and always as many, to compile once."""
    return _NODES * batch_size(_NODES * math.prod(family.elements.shape), 64, _CELLS)


def _moments(family: Family, anchor: Any, x: HostArray, log_weights: Any) -> HostArray:
    """For each panel of rows, the weighted sum of density * (1, score)(1, score)' over its rows and elements."""
    scores, logs = map(np.asarray, family.compiled_scores(anchor, x))
    weights = np.nan_to_num(np.exp(logs + log_weights), posinf=0)[..., None]
    is_counted = (weights > 1e-30) | (np.abs(scores).max(-1, keepdims=True) < 1e100)
    lines = np.where(is_counted, np.concatenate([np.ones_like(weights), scores], -1) * np.sqrt(weights), 0)
    lines = lines.reshape(len(x) // _NODES, -1, family.size + 1)
    return np.asarray(lines.swapaxes(1, 2) @ lines)


def _relative(change: HostArray, total: HostArray) -> HostArray:
    return np.asarray((np.abs(change.diagonal(0, -2, -1)) / (total.diagonal() + 1e-300)).max(-1))


def _summed(family: Family, anchor: Any, marks: HostArray | None) -> HostArray:
    low, high = _ends(family)
    rows, shape = _rows(family), family.elements.shape
    first = low if marks is None else np.maximum(low, marks[0] - 3 * np.ptp(marks, axis=0) - 30)
    offsets = np.arange(rows).reshape(-1, *(1,) * len(shape))
    total = np.zeros((family.size + 1,) * 2)
    if marks is not None and (marks[-1] - first).max() > _MOST_TERMS:
        return total
    for done in range(0, _MOST_TERMS, rows):
        panels = _moments(family, anchor, first + done + offsets, 0)
        total += panels.sum(0)
        is_spent = total[0, 0] > (1 - 1e-7) * np.prod(shape) and _relative(panels[-1], total) * (done + rows) < 1e-9
        if is_spent or (first + done + rows > high).all():
            return total
    return total * np.nan


def _integrated(family: Family, anchor: Any, marks: HostArray | None) -> HostArray:
    """The support is mapped to the whole line. Each element has knots of its own, and all share panels between them."""
    low, high = _ends(family)
    if marks is None:
        line, inner = IntervalMap(low, high), np.linspace(-12, 12, 97) + np.zeros((*low.shape, 1))
    else:
        line = IntervalMap(low, high, centre=marks[6], unit=marks[8] - marks[4])
        inner = np.moveaxis(line.unconstrain(marks), 0, -1).clip(-490, 490)
    knots = np.moveaxis(with_tails(inner), -1, 0)

    def moments(places: HostArray, weights: HostArray) -> HostArray:
        """A place counts the knots below it, with a fraction of the way to the next."""
        index, by_row = places.ravel().astype(int), (-1, *(1,) * low.ndim)
        gaps = np.diff(knots, axis=0)[index]
        u = knots[index] + (places % 1).reshape(by_row) * gaps
        x, log_weights = line.constrain(u), np.log(weights.reshape(by_row) * gaps) + line.log_jacobian(u)
        return _moments(family, anchor, x, np.where((low < x) & (x < high), log_weights, -np.inf))

    def evaluate(left: HostArray, right: HostArray) -> HostArray:
        """The sum over the two halves of each panel, and how far the sum over the whole is from that."""
        middle, size = (left + right) / 2, _rows(family) // _NODES
        places, weights = gauss_legendre(np.r_[left, left, middle], np.r_[right, middle, right], _NODES)
        whole, first, second = np.split(
            map_batches(lambda rows: moments(places[rows], weights[rows]), len(places), size), 3
        )
        return np.stack([first + second, first + second - whole], 1)

    def is_rough(left: HostArray, right: HostArray, sums: HostArray) -> HostArray:
        return _relative(sums[:, 1], sums[:, 0].sum(0)) > 1e-10

    places = np.arange(len(knots), dtype=float)
    panels = subdivide(places[:-1], places[1:], evaluate, is_rough, most_splits=_MOST_SPLITS, most_rounds=_MOST_ROUNDS)
    return np.asarray(panels.values[:, 0].sum(0) * (1 if panels.is_resolved else np.nan))


def _centre_and_spread(base: Any) -> tuple[Array, Array]:
    """The mean and standard deviation; without them, the location and scale of what it was made from."""
    inner = unwrap(base.base_dist).base if isinstance(base, Derived) else base
    centre, spread = getattr(inner, "loc", 1.0), getattr(inner, "scale", 1.0)
    with contextlib.suppress(NotImplementedError):
        mean, variance = (
            base.rough_moment(name) if isinstance(base, Derived) else getattr(base, name)
            for name in ("mean", "variance")
        )
        is_known = jnp.isfinite(mean) & jnp.isfinite(variance)
        return jnp.where(is_known, mean, centre), jnp.where(is_known, jnp.sqrt(variance), spread)
    return centre, spread


def _real_nodes(base: Any, spread: Any) -> tuple[Array, Array]:
    """The trapezoid rule, after a change of variable that thins the nodes out towards the ends of the support."""
    centre, sd = _centre_and_spread(base)
    line = IntervalMap(*bounds_of(support_of(base)))
    is_unbounded = all(end is None for end in ends_of(support_of(base)))
    steps, weights = (each[spread] for each in sinh_trapezoid(_FIXED_NODES, 14 if is_unbounded else 5))
    if is_unbounded:
        return centre + sd * steps, sd * weights
    inset = jnp.minimum(sd / 100, 1e-6 * (line.high - line.low))
    middle = line.unconstrain(jnp.clip(centre, line.low + inset, line.high - inset))
    unit = jnp.minimum(sd * jnp.exp(-line.log_jacobian(middle)), 1)
    u = middle + unit * steps
    return line.constrain(u), jnp.exp(line.log_jacobian(u)) * unit * weights


def _whole_nodes(base: Any, spread: Any) -> tuple[Array, Array]:
    """Every whole number where the mass is narrow, and ever longer strides where it is wide."""
    low, high = bounds_of(support_of(base))
    if isinstance(low, int) and isinstance(high, int) and low >= 0 and high < _FIXED_NODES:
        return np.arange(high + 1.0)[spread], 1.0
    centre, sd = _centre_and_spread(base)
    first = jnp.maximum(jnp.floor(centre - 10 * sd), low)
    length = jnp.minimum(centre + sd * (12 + 20 * sd / (abs(centre) + 1)), high) - first
    ranks = np.arange(-1.0, _FIXED_NODES + 1)[spread]
    x = first + ranks + jnp.floor(jnp.maximum(length - _FIXED_NODES, 0) * (ranks.clip(0) / _FIXED_NODES) ** 4)
    return x[1:-1], (x[2:] - x[:-2]) / 2


def _information_at(family: _Source, theta: _Theta, seed: int) -> tuple[HostArray, HostArray, ModelPoint | None]:
    """Theta as an array; one exact matrix or several simulated ones, along a first axis; and a model's labels."""
    with float64(), unvalidated():
        if isinstance(family, Model):
            at = ModelPoint(family, theta)
            point, parts = at.theta, at.family.families(at.theta)
        else:
            at, point = None, _read_theta(theta)
            parts = [Family(family, point)]
        estimates = np.zeros((1, point.size, point.size))
        for k, part in enumerate(parts):
            exact = exact_information(part, point)
            estimates = estimates + (simulated_information(part, point, seed + k) if exact is None else exact)
    if not np.isfinite(estimates).all():
        raise ModelError(
            f"The information is not finite at theta = {theta!s}. Choose a theta that is not on the edge of its range."
        )
    return point, (estimates + estimates.swapaxes(1, 2)) / 2, at


def _jacobian(target: Any, theta: HostArray) -> HostArray:
    """The derivatives of the target, with a last axis over theta."""
    if target is None:
        return np.eye(theta.size).reshape(*theta.shape, -1)
    if not callable(target):
        raise ModelError(f"target must be a function of theta, such as lambda theta: theta[0], and is {target!r}.")
    with float64():
        if is_traceable(target, theta):
            derivatives = jax.jacfwd(lambda flat: jnp.asarray(target(flat.reshape(theta.shape)), float))
            found = np.asarray(Jitted(derivatives)(theta.ravel()))
        else:
            found = differences(lambda value: [np.asarray(target(value))], theta)[0]
    if not np.isfinite(found).all():
        raise ModelError(f"target has no finite derivative at theta = {theta}. Give one that is smooth there.")
    return np.asarray(found)


def _answer(estimates: HostArray, with_mcse: bool, names: pd.Index | None = None) -> Any:
    both = [estimates.mean(0), estimates.std(0) / np.sqrt(max(len(estimates) - 1, 1))]
    if names is not None:
        both = [pd.DataFrame(each, names, names) if each.ndim == 2 else pd.Series(each, names) for each in both]
    return tuple(both) if with_mcse else both[0]


def _holds_whole_samples(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    pairs = zip(found[::-1], wanted[::-1], strict=False)
    return len(found) >= len(wanted) and all(theirs in (1, mine) for mine, theirs in pairs)


def _read_theta(theta: Any) -> HostArray:
    point = _numbers("theta", theta)
    if point.ndim > 1 or not point.size or not np.isfinite(point).all():
        raise ModelError(f"theta must be one finite number or a vector of them, and is {theta!r}.")
    return point


def _numbers(name: str, values: Any) -> HostArray:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise ModelError(f"{name} must be a number or an array of numbers, and is {values!r}.") from None

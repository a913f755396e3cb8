"""The score, Fisher information and the Cramér-Rao bound."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from bayesdsl.dist.scoring import unvalidated
from bayesdsl.errors import ModelError
from bayesdsl.information.expectations import exact_information, simulated_information
from bayesdsl.information.family import Family, differences, is_traceable
from bayesdsl.numerics.arrays import HostArray, float64


def score(family: Callable[[Any], Any], theta: ArrayLike, x: ArrayLike, *, with_mcse: bool = False) -> Any:
    """The gradient in `theta` of the log density of all the data `x`, which are independent. It has theta's shape."""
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
        raise ModelError(f"x holds a value that is missing, or impossible at theta = {point}. Leave it out or mend it.")
    total = scores.reshape(-1, point.size).sum(0).reshape(point.shape)
    return _answer(total[None], with_mcse)


def fisher_information(
    family: Callable[[Any], Any], theta: ArrayLike, *, with_mcse: bool = False, seed: int = 0
) -> Any:
    """The information about `theta` in one draw of `family(theta)`, a whole batch included: a number or a matrix.

    It is exact where a formula, a sum or quadrature serves, and else simulated; `with_mcse` adds its error.
    """
    point = _read_theta(theta)
    return _answer(_estimates(family, point, seed).reshape(-1, *point.shape * 2), with_mcse)


def cramer_rao(
    family: Callable[[Any], Any],
    theta: ArrayLike,
    target: Callable[[Any], Any] | None = None,
    *,
    with_mcse: bool = False,
    seed: int = 0,
) -> Any:
    """The least variance of an unbiased estimator of `target(theta)`, or of theta; for a vector, a covariance matrix.

    All of theta counts as unknown, so what the target does not read is a nuisance.
    """
    point = _read_theta(theta)
    slopes = _slopes(target, point)
    rows = slopes.reshape(-1, point.size)
    estimates = _estimates(family, point, seed)
    information = estimates.mean(0)
    units = np.sqrt(np.where(information.diagonal() > 0, information.diagonal(), 1))
    scaled = information / np.outer(units, units)
    solved = (rows / units) @ np.linalg.pinv(scaled, 1e-12, hermitian=True)
    if (np.abs(solved @ scaled - rows / units).max(1) > 1e-4 * np.abs(rows / units).max(1)).any():
        raise ModelError(
            f"At theta = {point} the information is singular: the data cannot tell apart some values of the target, so "
            "no unbiased estimator has a finite variance. Drop the redundant parameter, or give a target that the data "
            "identify."
        )
    solved /= units
    bounds = solved @ (2 * information - estimates) @ solved.T  # linear in each estimate, to carry their error
    return _answer(bounds.reshape(-1, *slopes.shape[:-1] * 2), with_mcse)


def _estimates(family: Callable[[Any], Any], theta: HostArray, seed: int) -> HostArray:
    """One exact matrix or several simulated ones, along a first axis."""
    with float64(), unvalidated():
        regular = Family(family, theta)
        exact = exact_information(regular, theta)
        estimates = simulated_information(regular, theta, seed) if exact is None else exact[None]
    if not np.isfinite(estimates).all():
        raise ModelError(f"The information is not finite at theta = {theta}. Take a theta off the edge of its range.")
    return np.asarray((estimates + estimates.swapaxes(1, 2)) / 2)


def _slopes(target: Callable[[Any], Any] | None, theta: HostArray) -> HostArray:
    """Of the target, with a last axis over theta."""
    if target is None:
        return np.eye(theta.size).reshape(*theta.shape, -1)
    if not callable(target):
        raise ModelError(f"target must be a function of theta, such as lambda theta: theta[0], and is {target!r}.")
    with float64():
        if is_traceable(target, theta):
            found = jax.jacfwd(lambda flat: jnp.asarray(target(flat.reshape(theta.shape)), float))(theta.ravel())
        else:
            found = differences(lambda value: [np.asarray(target(value))], theta)[0]
    if not np.isfinite(found).all():
        raise ModelError(f"target has no finite slope at theta = {theta}. Give one that is smooth there.")
    return np.asarray(found)


def _answer(estimates: HostArray, with_mcse: bool) -> Any:
    mean, count = estimates.mean(0), len(estimates)
    return (mean, estimates.std(0) / np.sqrt(max(count - 1, 1))) if with_mcse else mean


def _holds_whole_samples(found: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    pairs = zip(found[::-1], wanted[::-1], strict=False)
    return len(found) >= len(wanted) and all(theirs in (1, mine) for mine, theirs in pairs)


def _read_theta(theta: ArrayLike) -> HostArray:
    point = _numbers("theta", theta)
    if point.ndim > 1 or not point.size or not np.isfinite(point).all():
        raise ModelError(f"theta must be one finite number or a vector of them, and is {theta!r}.")
    return point


def _numbers(name: str, values: ArrayLike) -> HostArray:
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise ModelError(f"{name} must be a number or an array of numbers, and is {values!r}.") from None

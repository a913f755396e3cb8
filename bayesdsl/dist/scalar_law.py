"""A NumPyro or frozen SciPy distribution as a log density, its ends, and the places where its mass may lie."""

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.scoring import log_terms, requirements, unvalidated, unwrap
from bayesdsl.dist.supports import bounds_of, interval_of, support_of
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.numerics.batching import map_batches

Curve = Callable[[HostArray], HostArray]

_HOLDERS = (nd.Distribution, nd.transforms.Transform, nd.constraints.Constraint)
_POINTS_A_BATCH = 1024  # one shape, so one compilation


@dataclass(frozen=True, eq=False)
class ScalarLaw:
    """`log_density` is `score` for arrays of any shape, with -inf in place of NaN and of a pole's own +inf."""

    name: str
    score: Curve
    low: float
    high: float
    discrete: bool
    centres: HostArray
    """Places near which there may be a mode."""
    breaks: HostArray
    """Places where the density may jump or have a pole."""

    def log_density(self, x: HostArray) -> HostArray:
        logs = self.score(x.ravel()).reshape(x.shape) if x.size else x
        return np.where(logs < np.inf, logs, -np.inf)


def is_distribution(thing: Any) -> bool:
    return isinstance(thing, nd.Distribution) or (hasattr(thing, "dist") and hasattr(thing, "ppf"))


def read_law(distribution: Any) -> ScalarLaw:
    """Call it, and use the law, in 64 bits."""
    return _numpyro_law(distribution) if isinstance(distribution, nd.Distribution) else _scipy_law(distribution)


def _scipy_law(frozen: Any) -> ScalarLaw:
    name = frozen.dist.name
    low, high = frozen.support()
    _refuse_vector(name, np.shape(low))
    if np.isnan(low):
        raise ModelError(f"The parameters of this {name} are not valid. Check their ranges in SciPy's manual.")
    centres = frozen.ppf([0.01, 0.25, 0.5, 0.75, 0.99])
    if name == "vonmises":  # SciPy repeats its density along the whole line
        low, high = centres[2] + frozen.kwds.get("scale", 1) * np.array([-math.pi, math.pi])
    discrete = hasattr(frozen.dist, "pmf")
    score = frozen.logpmf if discrete else frozen.logpdf
    if discrete and (centres % 1 > 0).any():
        raise ModelError(
            f"This {name} is discrete but has values that are not whole numbers, which an exact answer cannot handle. "
            "Pass draws from it instead."
        )
    poles = centres[score(centres) == np.inf]
    return ScalarLaw(name, score, float(low), float(high), discrete, _finite(centres), _finite([low, *poles, high]))


@unvalidated()
def _numpyro_law(distribution: Any) -> ScalarLaw:
    name = type(distribution).__name__
    _refuse_vector(name, distribution.shape())
    base = _widened(unwrap(distribution).base)
    for need in requirements(base):
        if not np.all(need.holds):
            raise ModelError(f"The {need.parameter} of this {name} must be {need.must_be}. Correct that parameter.")
    compiled = jax.jit(lambda x: log_terms(base, x))

    def score(x: HostArray) -> HostArray:
        return np.asarray(map_batches(lambda rows: compiled(x[rows].astype(float)), len(x), _POINTS_A_BATCH))

    centres, breaks = _landmarks(base)
    low, high = (
        (-math.inf, math.inf) if hasattr(base, "mixing_distribution") else map(float, bounds_of(support_of(base)))
    )
    return ScalarLaw(name, score, low, high, bool(base.is_discrete), _finite([*centres, 0]), _finite(breaks))


def _widened(part: Any) -> Any:
    """A copy in 64 bits. A parameter that was cut to 32 becomes the shortest decimal that it can have come from."""
    if type(part) in (list, tuple):
        return type(part)(map(_widened, part))
    if isinstance(part, _HOLDERS) and vars(part):
        # Not as a pytree: that loses the attributes which a class has not declared, such as Levy's support.
        twin = copy.copy(part)
        vars(twin).update({name: _widened(held) for name, held in vars(part).items()})
        return twin
    if isinstance(part, np.ndarray | np.generic | jax.Array) and jnp.issubdtype(part.dtype, jnp.floating):
        values = np.asarray(part)
        return jnp.asarray((values.astype(str) if values.dtype == np.float32 else values).astype(np.float64))
    return part


def _landmarks(distribution: Any) -> tuple[HostArray, HostArray]:
    """The centres and breaks of a distribution and of all its parts."""
    centres, breaks = [np.empty(0)], [np.empty(0)]
    for part in _parts(distribution):
        inner = _landmarks(part)
        for step in getattr(distribution, "transforms", []):
            inner = _moved(step, inner[0]), _moved(step, inner[1])
        centres.append(inner[0])
        breaks.append(inner[1])
    for attribute in ("mean", "loc"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            centres.append(np.ravel(getattr(distribution, attribute)))
    with contextlib.suppress(NotImplementedError):
        breaks += [np.ravel(end) for end in interval_of(distribution.support) or () if end is not None]
    return np.concatenate(centres), np.concatenate(breaks)


def _moved(transform: Any, places: HostArray) -> HostArray:
    """The transform may be batched, as within a mixture."""
    return np.ravel(transform(jnp.asarray(places)[:, None]))


def _parts(distribution: Any) -> list[Any]:
    held = vars(distribution)
    parts = [held.get("base_dist"), held.get("_component_distribution"), *held.get("_component_distributions", [])]
    return [part for part in parts if isinstance(part, nd.Distribution)]


def _finite(places: Any) -> HostArray:
    places = np.asarray(places, np.float64)
    return np.unique(places[np.isfinite(places)])


def _refuse_vector(name: str, shape: tuple[int, ...]) -> None:
    if shape:
        raise ModelError(
            f"An exact region needs a scalar distribution, and this {name} has shape {shape}. "
            "Give one element at a time, or pass draws from it."
        )

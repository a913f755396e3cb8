"""The words of a model. Its statements are NumPyro's primitives underneath, so the two can be mixed."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution
from numpyro.primitives import apply_stack

from bayesdsl.errors import ModelError
from bayesdsl.language.data import Codes, Data, is_traced
from bayesdsl.language.missing import Gaps, limits
from bayesdsl.language.outcomes import as_outcome
from bayesdsl.language.running import BodyRun, current_run, expand_to_data
from bayesdsl.language.statements import axis_names, completed
from bayesdsl.language.weights import Scaled, scale_and_mask
from bayesdsl.numerics.arrays import Array, Shape

_Sizes = int | Sequence[int] | None
_Dims = str | Sequence[str] | None


def sample(name: str, d: Distribution, *, shape: _Sizes = None, dims: _Dims = None) -> Array:
    """Declare an unknown and its prior.

    Args:
        name: Its name in the fit.
        d: The prior, from `bd.dist`.
        shape: The batch shape that `d` is expanded to.
        dims: The name of its first axis, or of several. An axis that `bd.index` has defined also gives its size.

    Returns:
        The unknown, as a JAX array for the rest of the model to use.

    Example:
        >>> @bd.model
        ... def groups():
        ...     scale = bd.sample("scale", dist.HalfNormal(1))
        ...     bd.sample("effect", dist.Normal(0, scale), shape=3, dims="group")
        >>> groups()
        Model groups
          scale ~ HalfNormal
          effect [3] ~ Normal
    """
    return numpyro.sample(name, _expanded(name, d, shape, dims), infer={"dims": dims})


def observe(
    name: str,
    d: Distribution,
    value: Any = None,
    *,
    shape: _Sizes = None,
    dims: _Dims = None,
    missing: Literal["raise", "impute"] = "raise",
    where: Any = None,
    censored: tuple[Any, Any] | None = None,
    weights: Any = None,
) -> Array:
    """Declare data and their distribution, with any gaps or censoring.

    Args:
        name: Their name in the fit and in predictions.
        d: Their distribution, from `bd.dist`. It is expanded to the shape of the data.
        value: The data, or `None` for an outcome that is to be simulated. Ordered categories count from 0.
        shape: The batch shape that `d` is expanded to, which matters where `value` is `None`.
        dims: The name of the first axis, or of several.
        missing: With `"impute"`, NaN cells become unknowns, and the completed array is stored with the draws.
        where: Cells where it is false do not exist, and may hold NaN.
        censored: `(low, high)`: each NaN cell is known to lie within its bounds. `None` is an open end.
        weights: Frequency weights: each row counts as this many identical rows, in the fit, the evidence and LOO.
            Weights that are not whole numbers give a weighted likelihood, which has no evidence or LOO. A prediction
            is of one row, whatever its weight.

    Returns:
        The data, with the unknowns in place of any cells that are imputed.

    Example:
        >>> @bd.model
        ... def lifetimes(hours, last_seen):
        ...     rate = bd.sample("rate", dist.Gamma(1, 1))
        ...     bd.observe("hours", dist.Exponential(rate), hours, censored=(last_seen, None))
        >>> m = lifetimes([2.0, np.nan], last_seen=3.0)
        >>> round(float(bd.log_density(m)({"rate": 1.0})), 3)  # -1 from the prior, -2 and -3 from the data
        -6.0
    """
    d = _expanded(name, d, shape, dims if value is None else None)
    if missing not in ("raise", "impute"):
        raise ModelError(f"'{name}': missing= is 'raise' or 'impute'; got {missing!r}.")
    if value is not None:
        value = as_outcome(name, value, d, _run(name).axes)
        d = expand_to_data(name, d, np.shape(value))
    exists = None if where is None else jnp.asarray(where, bool)
    if exists is not None and not _expands(exists.shape, d.batch_shape):
        raise ModelError(f"'{name}': where= has shape {exists.shape}, and the observations have {d.batch_shape}.")
    notes: dict[str, Any] = {"dims": dims, "is_outcome": True}
    if censored is not None:
        notes["limits"] = limits(censored, d.shape())
    has_data = value is not None and name not in _run(name).freed
    scale = None
    if weights is not None and has_data:
        if not _expands(np.shape(weights), d.batch_shape):
            raise ModelError(
                f"'{name}': weights= has shape {np.shape(weights)}, and the observations have shape {d.batch_shape}. "
                "Give one weight for each observation; to weight the rows of a matrix, use weights[:, None]."
            )
        scale, exists = scale_and_mask(jnp.asarray(weights, float), exists)
        notes["weights"] = True
    if not has_data or (missing == "raise" and censored is None):
        with Scaled(scale):
            return numpyro.sample(name, d if exists is None else d.mask(exists), obs=value, infer=notes)
    if is_traced((value, exists)):
        raise ModelError(f"'{name}': missing= and censored= need its data and where= to be known, not unknowns.")
    gaps = Gaps(name, d, np.asarray(value), np.broadcast_to(True if exists is None else exists, d.batch_shape))
    with Scaled(scale):
        return _observe_with_gaps(gaps, missing == "impute", censored, notes)


def _observe_with_gaps(gaps: Gaps, imputes: bool, bounds: Any, notes: dict[str, Any]) -> Array:
    law, scored, whole, kept = gaps.law, gaps.data, gaps.data.view(Data), gaps.exists
    if gaps.cells.any():
        notes = notes | {"data": gaps.data}
        if imputes:
            whole, left = gaps.imputed(bounds)
            notes["imputed"] = gaps.cells
            deterministic(completed(gaps.name), whole)
        if bounds is not None:
            law, scored = gaps.censored(bounds)
            notes["censored"] = np.stack([end[gaps.cells] for end in gaps.known(*law.bounds)], axis=-1)
        elif left is None:
            scored = whole
        else:
            kept = kept & left
    numpyro.sample(gaps.name, law if kept.all() else law.mask(kept), obs=scored, infer=notes)
    return whole


def deterministic(name: str, value: Array, *, dims: _Dims = None) -> Array:
    """Record a derived quantity with the draws.

    Args:
        name: Its name in the fit.
        value: An array that is computed from unknowns and data.
        dims: The name of its first axis, or of several.

    Returns:
        The value.

    Example:
        >>> @bd.model
        ... def coin():
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.deterministic("odds", p / (1 - p))
        >>> bd.simulate(coin(), given={"p": 0.75}, draws=1)["odds"].item()
        3.0
    """
    _check_name(name)
    message = {"type": "deterministic", "name": name, "value": value, "cond_indep_stack": [], "infer": {"dims": dims}}
    return apply_stack(message)["value"]


def factor(name: str, log_weight: Array) -> None:
    """Add a term to the log density.

    Args:
        name: The name of the term.
        log_weight: An array, whose elements are summed.

    Example:
        >>> @bd.model
        ... def penalised():
        ...     x = bd.sample("x", dist.Uniform(0, 1))
        ...     bd.factor("penalty", -4 * x)
        >>> float(bd.log_density(penalised())({"x": 0.5}))
        -2.0
    """
    _check_name(name)
    numpyro.factor(name, jnp.asarray(log_weight, float))


def index(dim: str, labels: Any, *, levels: Any = None) -> Array:
    """Turn labels into codes, and define an axis with those labels.

    The first call with a `dim` defines the axis, and later ones look labels up in it.

    Args:
        dim: The name of the axis, for `dims=` in `bd.sample`.
        labels: Text, numbers or dates, one for each row.
        levels: The coordinates of the axis, in order. By default they are the categories of a pandas Categorical or a
            polars Enum, or else the sorted labels.

    Returns:
        For each label, its place among the levels, counting from 0.

    Example:
        >>> @bd.model
        ... def harvest(farms, crop):
        ...     farm = bd.index("farm", farms)
        ...     mean = bd.sample("mean", dist.Normal(0, 10), dims="farm")
        ...     bd.observe("crop", dist.Normal(mean[farm], 1), crop)
        >>> m = harvest(["north", "east", "north"], [3.1, 4.2, 2.8])
        >>> bd.simulate(m, draws=1)["mean"].farm.values.tolist()
        ['east', 'north']
    """
    if is_traced(labels):
        raise ModelError(f"The labels of {dim!r} must be data, and these depend on an unknown.")
    axes = _run(dim).axes
    codes = axes.codes(dim, labels, levels).view(Codes)
    codes.levels = axes.defined[dim].levels
    return codes if codes.ndim else int(codes)


def _run(name: str) -> BodyRun:
    if (run := current_run()) is None:
        raise ModelError(f"'{name}' is declared outside a model. Decorate the function with @bd.model.")
    return run


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not name:
        raise ModelError(f"A site's name comes first and is a string, as in bd.sample('mu', ...); got {name!r}.")
    _run(name)


def _expands(small: Shape, large: Shape) -> bool:
    return len(small) <= len(large) and all(
        own in (1, size) for own, size in zip(small[::-1], large[::-1], strict=False)
    )


def _expanded(name: str, d: Distribution, shape: _Sizes, dims: _Dims) -> Distribution:
    _check_name(name)
    if not isinstance(d, Distribution):
        raise ModelError(f"'{name}' needs a distribution from bayesdsl.dist, such as dist.Normal(0, 1); got {d!r}.")
    if shape is None:
        return d.expand(_run(name).axes.batch_shape(axis_names(dims), d.batch_shape, d.event_shape))
    lengths = np.ravel(shape)
    if lengths.size and lengths.dtype.kind not in "iu":
        raise ModelError(f"'{name}': shape= takes a whole number or a tuple of them; got {shape!r}.")
    sizes = tuple(lengths.tolist())
    if not _expands(d.batch_shape, sizes) or min(sizes, default=0) < 0:
        raise ModelError(
            f"'{name}': its parameters have batch shape {d.batch_shape}, which does not fit shape={sizes}."
        )
    return d.expand(sizes)

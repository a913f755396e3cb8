"""The words of a model. Its statements are NumPyro's primitives underneath, so the two can be mixed."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution
from numpyro.primitives import apply_stack

from bayesdsl.errors import ModelError
from bayesdsl.language.columns import to_array
from bayesdsl.language.data import Codes, Data, is_traced
from bayesdsl.language.labels import Labels
from bayesdsl.language.missing import Gaps, limits
from bayesdsl.language.running import BodyRun, current_run, expand_to_data
from bayesdsl.language.statements import completed
from bayesdsl.numerics.arrays import Array, Shape

_Sizes = int | Sequence[int] | None
Dims = str | Sequence[str] | None


def sample(name: str, d: Distribution, *, shape: _Sizes = None, dims: Dims = None) -> Array:
    """Declare an unknown with prior `d`, expanded to the batch `shape`. `dims` names its axes, and gives their
    sizes where `index` has defined them.
    """
    return numpyro.sample(name, _expanded(name, d, shape, dims), infer={"dims": dims})


def observe(
    name: str,
    d: Distribution,
    value: Any = None,
    *,
    shape: _Sizes = None,
    dims: Dims = None,
    missing: Literal["raise", "impute"] = "raise",
    where: Any = None,
    censored: tuple[Any, Any] | None = None,
) -> Array:
    """Declare data with distribution `d`, and return them. `None` means "to be simulated".

    Args:
        missing: With `"impute"`, NaN cells become unknowns, and the completed array is returned and stored.
        where: Cells where it is false do not exist, and may hold NaN.
        censored: `(low, high)`: each NaN cell is known to lie within its bounds. `None` is an open end.
    """
    d = _expanded(name, d, shape, dims if value is None else None)
    if missing not in ("raise", "impute"):
        raise ModelError(f"'{name}': missing= is 'raise' or 'impute'; got {missing!r}.")
    if value is not None:
        if not isinstance(value, Data) or isinstance(value, Labels):
            value = jnp.asarray(value) if is_traced(value) else to_array(name, value).view(Data)
        d = expand_to_data(name, d, np.shape(value))
    exists = None if where is None else jnp.asarray(where, bool)
    if exists is not None and not _expands(exists.shape, d.batch_shape):
        raise ModelError(f"'{name}': where= has shape {exists.shape}, and the observations have {d.batch_shape}.")
    notes: dict[str, Any] = {"dims": dims, "is_outcome": True}
    if censored is not None:
        notes["limits"] = limits(censored, d.shape())
    if value is None or name in _run(name).freed or (missing == "raise" and censored is None):
        return numpyro.sample(name, d if exists is None else d.mask(exists), obs=value, infer=notes)
    if is_traced((value, exists)):
        raise ModelError(f"'{name}': missing= and censored= need its data and where= to be known, not unknowns.")
    gaps = Gaps(name, d, np.asarray(value), np.broadcast_to(True if exists is None else exists, d.batch_shape))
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


def deterministic(name: str, value: Array, *, dims: Dims = None) -> Array:
    """Record a derived quantity with the draws, and return it."""
    _check_name(name)
    message = {"type": "deterministic", "name": name, "value": value, "cond_indep_stack": [], "infer": {"dims": dims}}
    return apply_stack(message)["value"]


def factor(name: str, log_weight: Array) -> None:
    """Add `log_weight`, summed over its elements, to the log density."""
    _check_name(name)
    numpyro.factor(name, jnp.asarray(log_weight, float))


def index(dim: str, labels: Any, *, levels: Any = None) -> Array:
    """Codes from 0 for these labels. The first call defines the axis `dim`, and later ones look labels up in it.

    Its coordinates are `levels`, else the order of a pandas Categorical or polars Enum, else the sorted labels.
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


def _expanded(name: str, d: Distribution, shape: _Sizes, dims: Dims) -> Distribution:
    _check_name(name)
    if not isinstance(d, Distribution):
        raise ModelError(f"'{name}' needs a distribution from bayesdsl.dist, such as dist.Normal(0, 1); got {d!r}.")
    if shape is None:
        named = () if dims is None else (dims,) if isinstance(dims, str) else tuple(dims)
        return d.expand(_run(name).axes.batch_shape(named, d.batch_shape, d.event_shape))
    lengths = np.ravel(shape)
    if lengths.size and lengths.dtype.kind not in "iu":
        raise ModelError(f"'{name}': shape= takes a whole number or a tuple of them; got {shape!r}.")
    sizes = tuple(lengths.tolist())
    if not _expands(d.batch_shape, sizes) or min(sizes, default=0) < 0:
        raise ModelError(
            f"'{name}': its parameters have batch shape {d.batch_shape}, which does not fit shape={sizes}."
        )
    return d.expand(sizes)

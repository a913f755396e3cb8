"""The four statements of a model. They are NumPyro's primitives underneath, so the two can be mixed."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution
from numpyro.primitives import apply_stack

from bayesdsl.errors import ModelError
from bayesdsl.language.binding import Data, to_array
from bayesdsl.language.running import expand_to_data, is_running
from bayesdsl.numerics.arrays import Array, Shape

Sizes = int | Sequence[int] | None
Dims = str | Sequence[str] | None


def sample(name: str, d: Distribution, *, shape: Sizes = None, dims: Dims = None) -> Array:
    """Declare an unknown with prior `d`, expanded to the batch `shape`. `dims` names its axes."""
    return numpyro.sample(name, _expanded(name, d, shape), infer={"dims": dims})


def observe(
    name: str, d: Distribution, value: Any = None, *, shape: Sizes = None, dims: Dims = None, where: Any = None
) -> Array:
    """Declare data with distribution `d`, and return them. `None` means "to be simulated".

    Cells where `where` is false do not exist, and may hold NaN.
    """
    d = _expanded(name, d, shape)
    if value is not None:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        if not isinstance(value, Data):
            value = jnp.asarray(value) if is_traced else to_array(name, value).view(Data)
        d = expand_to_data(name, d, np.shape(value))
    if where is not None:
        exists = jnp.asarray(where, bool)
        if not _expands(exists.shape, d.batch_shape):
            raise ModelError(f"'{name}': where= has shape {exists.shape}, and the observations have {d.batch_shape}.")
        d = d.mask(exists)
    return numpyro.sample(name, d, obs=value, infer={"dims": dims, "is_outcome": True})


def deterministic(name: str, value: Array, *, dims: Dims = None) -> Array:
    """Record a derived quantity with the draws, and return it."""
    _check_name(name)
    message = {"type": "deterministic", "name": name, "value": value, "cond_indep_stack": [], "infer": {"dims": dims}}
    return apply_stack(message)["value"]


def factor(name: str, log_weight: Array) -> None:
    """Add `log_weight`, summed over its elements, to the log density."""
    _check_name(name)
    numpyro.factor(name, jnp.asarray(log_weight, float))


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not name:
        raise ModelError(f"A site's name comes first and is a string, as in bd.sample('mu', ...); got {name!r}.")
    if not is_running():
        raise ModelError(f"'{name}' is declared outside a model. Decorate the function with @bd.model.")


def _expands(small: Shape, large: Shape) -> bool:
    return len(small) <= len(large) and all(
        own in (1, size) for own, size in zip(small[::-1], large[::-1], strict=False)
    )


def _expanded(name: str, d: Distribution, shape: Sizes) -> Distribution:
    _check_name(name)
    if not isinstance(d, Distribution):
        raise ModelError(f"'{name}' needs a distribution from bayesdsl.dist, such as dist.Normal(0, 1); got {d!r}.")
    if shape is None:
        return d
    lengths = np.ravel(shape)
    if lengths.size and lengths.dtype.kind not in "iu":
        raise ModelError(f"'{name}': shape= takes a whole number or a tuple of them; got {shape!r}.")
    sizes = tuple(lengths.tolist())
    if not _expands(d.batch_shape, sizes) or min(sizes, default=0) < 0:
        raise ModelError(
            f"'{name}': its parameters have batch shape {d.batch_shape}, which does not fit shape={sizes}."
        )
    return d.expand(sizes)

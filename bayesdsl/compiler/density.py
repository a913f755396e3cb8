"""`log_density`: the joint density as a plain JAX function."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp

from bayesdsl.compiler.unconstrained import UnconstrainedDensity
from bayesdsl.dist.scoring import finite_or_impossible
from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate
from bayesdsl.graph.node import Node
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.forks import refuse_if_forked
from bayesdsl.numerics.remade import Remade


@overload
def log_density(m: Model, *, unconstrained: Literal[False] = False) -> Callable[[Mapping[str, Any]], Array]: ...
@overload
def log_density(m: Model, *, unconstrained: Literal[True]) -> UnconstrainedDensity: ...
def log_density(m: Model, *, unconstrained: bool = False) -> Callable[[Mapping[str, Any]], Array]:
    """The joint log density as a pure function of `{site: value}`.

    It keeps all constants, gives -inf outside a support or for an invalid parameter, and works under `jit`, `grad`
    and `vmap`, in the precision that is in force when it is called. With `unconstrained`, it takes free coordinates,
    as BlackJAX needs, and has `.initial` and `.constrain`.
    """
    m = as_model(m) if unconstrained else as_model(m).declared

    @functools.cache
    def joint(in_64_bits: bool) -> tuple[Statements, Callable[..., Array]]:
        statements = m.statements if in_64_bits else m.statements_in_32_bits
        return statements, jax.jit(functools.partial(_joint, statements))

    def density(values: Mapping[str, Any]) -> Array:
        refuse_if_forked()
        statements, function = joint(_in_64_bits())
        if unknown := set(values) - {*statements.sites, *statements.deterministics}:
            raise ModelError(f"{sorted(unknown)} are not unknowns of the model, which has {list(statements.sites)}.")
        return function({name: _value(name, site.variable, values) for name, site in statements.sites.items()})

    joint(_in_64_bits())
    if unconstrained:
        return UnconstrainedDensity(m, density, lambda: joint(_in_64_bits())[0])
    return Remade(density, functools.partial(log_density, m))


def _in_64_bits() -> bool:
    return bool(jnp.result_type(float) == jnp.float64)


def _value(name: str, variable: Node, values: Mapping[str, Any]) -> Array:
    if name not in values:
        raise ModelError(f"The log density needs a value for '{name}'.")
    value = jnp.asarray(values[name])
    value = value.astype(int) if value.dtype == bool else value
    if value.shape != variable.shape:
        raise ModelError(f"'{name}' has shape {variable.shape}, and the value given has shape {value.shape}.")
    return value


def _joint(statements: Statements, values: Mapping[str, Array]) -> Array:
    """Where the density is zero its gradient is zero, not NaN. XLA merges the two evaluations."""
    frozen = jax.lax.stop_gradient(values)
    is_possible = _sum_of_terms(statements, frozen) > -jnp.inf
    return _sum_of_terms(statements, {name: jnp.where(is_possible, values[name], frozen[name]) for name in values})


def _sum_of_terms(statements: Statements, values: Mapping[str, Array]) -> Array:
    terms = evaluate([factor.terms for factor in statements.factors.values()], values)
    joint = sum((each.sum() for each in terms), jnp.zeros(()))
    for name, site in statements.sites.items():
        is_number = values[name] % 1 == 0 if site.support.is_discrete else jnp.isfinite(values[name])
        joint = jnp.where(is_number.all(), joint, -jnp.inf)
    return finite_or_impossible(joint)

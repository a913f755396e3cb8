"""`log_density`: the joint density as a plain JAX function, of the sites or of their unconstrained coordinates."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.errors import ModelError
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.graph.node import Node
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.elementary import finite_or_impossible
from bayesdsl.numerics.runtime import Remade, refuse_if_forked
from bayesdsl.program.initialize import StartFinder
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import Transform, transform_of, unconstrained_name

Position = Mapping[str, Any]


class UnconstrainedDensity:
    """A function of `{site: unconstrained coordinates}`, with the log Jacobian included."""

    def __init__(self, m: Model, density: Callable[[Position], Array], statements: Callable[[], Statements]) -> None:
        """`statements` gives those for the precision in force."""
        if discrete := [name for name, site in m.statements.sites.items() if site.support.is_discrete]:
            raise ModelError(
                f"{discrete} are discrete, so they have no unconstrained form. Sum them out, as with "
                "dist.MixtureSameFamily; hold them with bd.fix; or sample with bd.fit."
            )
        self._model, self._density, self._statements = m, density, statements
        self._transforms: dict[int, dict[str, Transform]] = {}

    def __reduce__(self) -> tuple[Any, ...]:

        return functools.partial(log_density, unconstrained=True), (self._model,)

    def __call__(self, position: Position) -> Array:
        values, log_jacobian = self._mapped(position)
        density = self._density(values)
        return jnp.where(density > -jnp.inf, density + log_jacobian, -jnp.inf)

    def constrain(self, position: Position) -> dict[str, Array]:
        """The sites at one position, and the deterministic quantities. Use `jax.vmap` for many."""
        values, derived = self._mapped(position)[0], self._statements().deterministics
        return values | dict(zip(derived, evaluate(list(derived.values()), values), strict=True))

    @property
    def initial(self) -> dict[str, Array]:
        """A position where the density is positive."""
        return {name: jnp.asarray(unconstrained, float) for name, unconstrained in self._start.items()}

    @functools.cached_property
    def _start(self) -> dict[str, HostArray]:
        statements = self._model.statements
        with float64():
            values = StartFinder(Program.of(statements), {}).find(np.random.default_rng(0))
            return {
                name: np.array(evaluate_on_host([transform_of(site).inverse], values)[0])
                for name, site in statements.sites.items()
            }

    def _mapped(self, position: Position) -> tuple[dict[str, Array], Array]:
        statements = self._statements()
        if id(statements) not in self._transforms:
            with np.errstate(over="ignore"):  # a limit of float64 that is not used here
                self._transforms[id(statements)] = {name: transform_of(site) for name, site in statements.sites.items()}
        transforms, values, log_jacobian = self._transforms[id(statements)], dict[str, Array](), jnp.zeros(())
        shapes = {name: each.unconstrained.shape for name, each in transforms.items()}
        if (
            not isinstance(position, Mapping)
            or {name: np.shape(unconstrained) for name, unconstrained in position.items()} != shapes
        ):
            raise ModelError(f"A position must be a dict like .initial, with the shapes {shapes}.")
        for name, each in transforms.items():
            values[name], terms = evaluate(
                [each.value, each.log_jacobian], {**values, unconstrained_name(name): position[name]}
            )
            log_jacobian += terms.sum()
        return values, log_jacobian


@overload
def log_density(m: Model, *, unconstrained: Literal[False] = False) -> Callable[[Mapping[str, Any]], Array]: ...
@overload
def log_density(m: Model, *, unconstrained: Literal[True]) -> UnconstrainedDensity: ...
def log_density(m: Model, *, unconstrained: bool = False) -> Callable[[Mapping[str, Any]], Array]:
    """The joint log density as a pure function of `{site: value}`.

    It keeps all constants, gives -inf outside a support or for an invalid parameter, and works under `jit`, `grad`
    and `vmap`, in the precision that is in force when it is called.

    Args:
        m: A model with its data bound.
        unconstrained: Take each site on the whole line and include the log Jacobian, as BlackJAX needs.

    Returns:
        The function. With `unconstrained` it also has `.initial`, a position where the density is positive, and
        `.constrain(position)`, which gives the sites and the deterministic quantities there.

    Example:
        >>> @bd.model
        ... def coin(heads):
        ...     bd.observe("heads", dist.Bernoulli(bd.sample("p", dist.Uniform(0, 1))), heads)
        >>> density = bd.log_density(coin([1, 0, 1]))
        >>> print(f"{np.exp(density({'p': 0.5})):.3f}")
        0.125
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

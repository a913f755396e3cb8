"""`simulate`: draws from the prior, and data drawn given them."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from bayesdsl.dist.scoring import requirements, unwrap
from bayesdsl.dist.variates import draw
from bayesdsl.errors import ModelError
from bayesdsl.graph.compiled import compiled
from bayesdsl.language.model import Model, as_model, site_values
from bayesdsl.language.running import Body, Message, distribution_of
from bayesdsl.language.statements import Statements
from bayesdsl.language.tracing import IMPROPER
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.noise import Noise
from bayesdsl.results.fit import Draws, labelled
from bayesdsl.sampling.options import chosen_seed, refuse_if_too_large, whole_number

_NUMBERS_AT_ONCE = 2**20


def simulate(m: Model, *, given: Mapping[str, Any] | None = None, draws: int = 1000, seed: int | None = None) -> Draws:
    """Independent draws of every site and observation from the prior, as one chain. `given` holds some sites fixed."""
    statements = as_model(m).statements
    seed, draws, held = chosen_seed(seed), whole_number("draws", draws, 1), site_values(m, given or {}, "given")
    _refuse_what_has_no_draws(statements, held)
    nodes = {name: site.variable for name, site in statements.sites.items()} | {
        **statements.deterministics,
        **statements.observed,
    }
    refuse_if_too_large(nodes, draws, "Ask for fewer draws.")
    batch = int(np.clip(_NUMBERS_AT_ONCE // max(sum(node.size for node in nodes.values()), 1), 1, draws))
    key = np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]
    with float64():
        many = jax.vmap(functools.partial(_one_draw, m.unchanged_body(), held), in_axes=(None, 0))
        program = compiled(many, key, np.arange(batch))
        parts = [jax.tree.map(np.asarray, program(key, start + np.arange(batch))) for start in range(0, draws, batch)]
    values, validity = jax.tree.map(lambda *each: np.concatenate(each)[None, :draws], *parts)
    for name, factor in statements.factors.items():
        for need, holds in validity.get(name, {}).items():
            if not holds.all():
                raise ModelError(
                    f"'{name}' cannot be simulated: {need}, and in {(~holds).sum():,} of {draws:,} draws it is not, at "
                    f"{factor.line}. Keep the priors within what the parameter allows."
                )
    shaped = {name: values[name].reshape(1, draws, *nodes[name].shape) for name in statements.dims}
    return Draws(labelled(shaped, statements.dims, ("chain", "draw")), seed)


def _refuse_what_has_no_draws(statements: Statements, held: Mapping[str, HostArray]) -> None:
    for name, factor in statements.factors.items():
        if factor.role == "factor":
            raise ModelError(
                f"A model with a factor cannot be simulated, and '{name}' is one. Write it as a distribution."
            )
        if not factor.weight.equals(1) and name not in held:
            raise ModelError(
                f"'{name}' has its density scaled, so it has no distribution to draw from. Remove the scale, at "
                f"{factor.line}."
            )
        is_improper = factor.family in IMPROPER or (factor.role == "prior" and factor.mask.equals(0))
        if is_improper and name not in held:
            raise ModelError(
                f"'{name}' has an improper prior, which cannot be drawn from. Give its value in given=, or a proper "
                "prior."
            )


def _one_draw(
    body: Body, held: Mapping[str, HostArray], key: Array, number: Array
) -> tuple[dict[str, Array], dict[str, dict[str, Array]]]:
    """The values, and whether each requirement on the parameters held."""

    def supply(message: Message) -> Array:
        if message["name"] in held:
            return jnp.asarray(held[message["name"]])
        d = distribution_of(message)
        message["fn"], message["kwargs"]["sample_shape"] = d, ()  # a scan reads the value's rank from these
        try:
            value = draw(Noise.from_key(numpyro.prng_key()), d)
        except NotImplementedError:
            raise ModelError(
                f"'{message['name']}' cannot be simulated: {type(unwrap(d).base).__name__} has no `sample`."
            ) from None
        return value.reshape(np.shape(message["value"])) if message["is_observed"] else value

    messages = body.run(supply, key=Noise(key).at(number).key())
    validity: dict[str, dict[str, Array]] = {name: {} for name in messages}
    values = {name: jnp.asarray(message["value"]) for name, message in messages.items()}
    for name, message in messages.items():
        if message["type"] == "sample" and name not in held:
            elements = unwrap(message["fn"])
            if elements.mask is not None:
                exists = elements.mask.reshape(elements.mask.shape + (1,) * elements.base.event_dim)
                values[name] = jnp.where(exists, values[name], 0 if elements.base.is_discrete else jnp.nan)
            for need in requirements(elements.base):
                holds = jnp.all(need.holds if elements.mask is None else need.holds | ~elements.mask)
                words = f"its {need.parameter} must be {need.must_be}"
                validity[name][words] = validity[name].get(words, True) & holds
    return values, validity

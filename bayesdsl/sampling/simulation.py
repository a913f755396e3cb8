"""`simulate`: draws from the prior, and data drawn given them."""

from collections.abc import Collection, Iterator, Mapping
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
from bayesdsl.language.statements import Statements, steps_of
from bayesdsl.language.tracing import IMPROPER
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.noise import Noise
from bayesdsl.results.fit import Draws, labelled
from bayesdsl.results.posteriors import Posterior
from bayesdsl.sampling.options import chosen_seed, refuse_if_too_large, whole_number

_NUMBERS_AT_ONCE = 2**20


def simulate(m: Model, *, given: Mapping[str, Any] | None = None, draws: int = 1000, seed: int | None = None) -> Draws:
    """Independent draws of every site and observation from the prior, as one chain. `given` holds some sites fixed."""
    statements = as_model(m).statements
    seed, draws, held = chosen_seed(seed), whole_number("draws", draws, 1), site_values(m, given or {}, "given")
    nodes = {name: site.variable for name, site in statements.sites.items()} | {
        **statements.deterministics,
        **statements.observed,
    }
    refuse_if_too_large(nodes, draws, "Ask for fewer draws.")
    for name, factor in statements.factors.items():
        if factor.role == "factor":
            raise ModelError(
                f"A model with a factor cannot be simulated, and '{name}' is one. Write it as a distribution."
            )
    with float64():
        each = {name: np.broadcast_to(value, (draws, *value.shape)) for name, value in held.items()}
        values = Simulator(m, seed).run(each, draws, statements.dims)
    shaped = {name: values[name].reshape(1, draws, *nodes[name].shape) for name in statements.dims}
    return Draws(labelled(shaped, statements.dims, ("chain", "draw")), seed)


class Simulator:
    """Runs a model forward, with some sites held at a value for each run. Every run has fresh random numbers."""

    def __init__(self, m: Model, seed: int) -> None:
        self.model, self._body = m, m.unchanged_body()
        self._key, self._runs = np.random.SeedSequence(seed).generate_state(1, np.uint64)[0], 0

    def run(self, held: Mapping[str, HostArray], count: int, wanted: Collection[str]) -> dict[str, HostArray]:
        statements = self.model.statements
        size = sum(factor.value.size for factor in statements.factors.values())
        size += sum(node.size for node in statements.deterministics.values())
        parts = list(self.batches(held, count, wanted, int(np.clip(_NUMBERS_AT_ONCE // max(size, 1), 1, count))))
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in wanted}

    def batches(
        self, held: Mapping[str, HostArray], count: int, wanted: Collection[str], size: int
    ) -> Iterator[dict[str, HostArray]]:
        """All of one size, so the last may go past `count`."""
        _refuse_what_has_no_draws(self.model.statements, held)

        def one_run(held: Mapping[str, Array], key: Array, number: Array) -> Any:
            values, validity = _one_draw(self._body, held, key, number)
            return {name: values[name] for name in wanted}, validity

        first, program = self._runs, None
        self._runs += count + size
        for start in range(0, count, size):
            rows = np.minimum(start + np.arange(size), count - 1)
            arguments = {name: each[rows] for name, each in held.items()}, self._key, first + rows
            program = program or compiled(jax.vmap(one_run, in_axes=(0, None, 0)), *arguments)
            values, validity = jax.tree.map(np.asarray, program(*arguments))
            self._refuse_invalid(validity)
            yield values

    def _refuse_invalid(self, validity: Mapping[str, Mapping[str, HostArray]]) -> None:
        for name, factor in self.model.statements.factors.items():
            for need, holds in validity.get(name, {}).items():
                if not holds.all():
                    raise ModelError(
                        f"'{name}' cannot be simulated: {need}, and in {(~holds).sum():,} of {len(holds):,} draws it "
                        f"is not, at {factor.line}. Keep the priors within what the parameter allows."
                    )


def outcomes_of(statements: Statements, fitted: Collection[str]) -> list[str]:
    """The outcomes that were left without data.

    NumPyro does not mark them, so there they are the new, childless sites.
    """
    if marked := [name for name, site in statements.sites.items() if site.is_outcome]:
        return marked
    parents = {
        parent
        for name, factor in statements.factors.items()
        for parent in factor.terms.reads
        if name not in (parent, steps_of(parent))
    }
    return [name for name in statements.sites if name not in parents and name not in fitted]


def sites_from(m: Model, fit: Any, draws: Posterior, outcomes: Collection[str]) -> dict[str, HostArray]:
    """The draws of the sites that the model shares with the fit."""
    fitted, known = {name for step in getattr(fit, "steps", ()) for name in step.sites}, {}
    for name, site in m.statements.sites.items():
        if name in draws.names and name not in outcomes:
            if draws[name].shape[1:] != site.shape:
                raise ModelError(
                    f"'{name}' has shape {site.shape} in the model, and {draws[name].shape[1:]} in the fit."
                )
            known[name] = draws[name].astype(site.variable.dtype)
        elif name in fitted and name not in outcomes:
            raise ModelError(f"The model needs '{name}', which the fit did not store. Add it to keep=.")
    if not known:
        raise ModelError(
            f"The model has the sites {list(m.statements.sites)}, and the fit has none of them: {draws.names}."
        )
    return known


def _refuse_what_has_no_draws(statements: Statements, held: Mapping[str, HostArray]) -> None:
    for name, factor in statements.factors.items():
        if factor.role == "factor" and not factor.terms.reads <= held.keys():
            raise ModelError(f"The factor '{name}' weighs sites that must be simulated. Write it as a distribution.")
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

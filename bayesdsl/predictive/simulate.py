"""`simulate`: the prior predictive distribution, by ancestral sampling: each statement is drawn in turn."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from bayesdsl.dist.completing import completed
from bayesdsl.dist.scoring import is_discrete, requirements, unwrap
from bayesdsl.dist.variates import draw
from bayesdsl.errors import ModelError
from bayesdsl.graph.jit import Jitted
from bayesdsl.language.model import Model, as_model, site_values
from bayesdsl.language.running import Body, Message, distribution_of
from bayesdsl.language.statements import Statements, missing_cells_of
from bayesdsl.language.tracing import IMPROPER
from bayesdsl.numerics.arrays import Array, HostArray, float64
from bayesdsl.numerics.batching import batch_size, batches, padded
from bayesdsl.numerics.random import RandomStream
from bayesdsl.results.fit import Draws, in_groups, labelled
from bayesdsl.sampling.options import chosen_seed, refuse_if_too_large, whole_number

_COPIES = 4  # of each value, along the way to drawing it

Validity = dict[str, dict[str, Array]]
"""By site, whether each requirement on its parameters held."""
Run = Callable[[Mapping[str, Array], RandomStream], tuple[dict[str, Array], Validity]]


def simulate(m: Model, *, given: Mapping[str, Any] | None = None, draws: int = 1000, seed: int | None = None) -> Draws:
    """Draws from the prior and the prior predictive distribution: every site and outcome, simulated independently.

    Args:
        m: A model. Its outcomes may be `None`. If they have data, only the shape of the data is used.
        given: `{site: value}` for sites to hold fixed. A site with an improper prior must be among them.
        draws: The number of draws.
        seed: Fixes the random numbers. By default a new seed is chosen.

    Returns:
        `Draws` in one chain, of the sites, the deterministics and the outcomes. Index it by name, like a fit.

    Example:
        >>> @bd.model
        ... def coin(tosses, heads=None):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> heads = bd.simulate(coin(10), given={"p": 0.3}, seed=0)["heads"]
        >>> heads.shape, round(float(heads.mean()))
        ((1, 1000), 3)
    """
    m = as_model(m).declared
    statements = m.statements
    seed, draws, held = chosen_seed(seed), whole_number("draws", draws, 1), site_values(m, given or {}, "given")
    nodes = statements.quantities
    refuse_if_too_large(nodes, draws, "Ask for fewer draws.")
    for name, factor in statements.factors.items():
        if factor.role == "factor":
            raise ModelError(
                f"A model with a factor cannot be simulated, and '{name}' is one: bd.factor gives a log density, but "
                "no way to draw from it. Write that term as a distribution."
            )
    body = dataclasses.replace(m.unchanged_body(), freed=frozenset(statements.observed))
    with float64():
        each = {name: np.broadcast_to(value, (draws, *value.shape)) for name, value in held.items()}
        values = Simulator(body, statements, seed).run(each, draws, nodes)
    shaped = {name: values[name].reshape(1, draws, *node.shape) for name, node in nodes.items()}
    outcomes = [*statements.observed, *(name for name, site in statements.sites.items() if site.is_outcome)]
    return Draws(in_groups(labelled(shaped, statements), outcomes, "prior_predictive", "prior"), seed)


class Simulator:
    """Runs a model forward, with some sites held at a value for each run. Every run has fresh random numbers.

    An observation that the body has not freed gives others its data, and is drawn only as a replicate.
    """

    def __init__(
        self, body: Body, statements: Statements, seed: int, known: Mapping[str, HostArray] | None = None
    ) -> None:
        """`known` marks the held elements of sites that are held only in part."""
        self._body, self._statements, self._known = body, statements, known or {}
        self._seed, self._runs = seed, 0
        self._programs: dict[tuple[str, ...], Jitted] = {}

    def with_seed(self, seed: int) -> "Simulator":
        """One that starts afresh, and shares the compiled programs."""
        other = Simulator(self._body, self._statements, seed, self._known)
        other._programs = self._programs
        return other

    def run(self, held: Mapping[str, HostArray], count: int, wanted: Collection[str]) -> dict[str, HostArray]:
        statements = self._statements
        size = sum(factor.value.size for factor in statements.factors.values())
        size += sum(node.size for node in statements.deterministics.values())
        parts = list(self.batches(held, count, wanted, batch_size(_COPIES * size, count)))
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in wanted}

    def batches(
        self, held: Mapping[str, HostArray], count: int, wanted: Collection[str], size: int
    ) -> Iterator[dict[str, HostArray]]:
        """All of one size, so the last may go past `count`."""
        unused = map(missing_cells_of, self._body.freed)
        _refuse_what_has_no_draws(self._statements, {*held, *unused} - self._known.keys())
        run = self._runner(wanted)

        def one_run(held: Mapping[str, Array], key: Array, number: Array) -> Any:
            return run(held, RandomStream(key).at(number))

        program = self._programs.setdefault(tuple(wanted), Jitted(jax.vmap(one_run, in_axes=(0, None, 0))))
        key, first = np.random.SeedSequence(self._seed).generate_state(1, np.uint64)[0], self._runs
        self._runs += count + size
        for batch in batches(count, size):
            rows = padded(batch, size)
            found = program({name: each[rows] for name, each in held.items()}, key, first + rows)
            values, validity = jax.tree.map(np.asarray, found)
            self._refuse_invalid(validity)
            yield values

    def _runner(self, wanted: Collection[str]) -> Run:
        body, known, names = self._body, self._known, list(self._statements.sites)
        kept = [name for name in self._statements.observed if name in wanted and name not in body.freed]

        def run(held: Mapping[str, Array], random: RandomStream) -> tuple[dict[str, Array], Validity]:
            values, validity = values_of(forward(body, held, known, random.key()), held.keys() - known)
            sites = {name: values[name] for name in names if name in values}
            for name in kept:
                freed = dataclasses.replace(body, freed=body.freed | {name})
                values[name] = values_of(forward(freed, sites, {}, random.key()), sites)[0][name]
            return {name: values[name] for name in wanted}, validity

        return run

    def _refuse_invalid(self, validity: Mapping[str, Mapping[str, HostArray]]) -> None:
        for name, factor in self._statements.factors.items():
            for need, holds in validity.get(name, {}).items():
                if not holds.all():
                    raise ModelError(
                        f"'{name}' cannot be simulated: {need}, and in {(~holds).sum():,} of {len(holds):,} draws it "
                        f"is not, at {factor.line}. Choose priors, or a link function, that keep the parameter valid "
                        "for these rows."
                    )


def _refuse_what_has_no_draws(statements: Statements, held: set[str]) -> None:
    for name, factor in statements.factors.items():
        if factor.role == "factor" and not factor.terms.reads <= held:
            raise ModelError(
                f"The factor '{name}' depends on sites that must be simulated, and bd.factor gives no way to draw from "
                "it. Write that term as a distribution."
            )
        if not factor.weight.equals(1) and factor.role != "likelihood" and name not in held:
            raise ModelError(
                f"'{name}' has its density scaled, so it has no distribution to draw from. Remove the scale, at "
                f"{factor.line}."
            )
        if name not in held and factor.mask.equals(0) and name.endswith(missing_cells_of("")):
            raise ModelError(
                f"'{name}' cannot be drawn apart from the observed cells of the same vector or series. Fit the new "
                "rows together with the old ones, and read the imputed cells from that fit."
            )
        is_improper = issubclass(factor.family, IMPROPER) or (factor.role == "prior" and factor.mask.equals(0))
        if is_improper and name not in held:
            raise ModelError(
                f"'{name}' has an improper prior, which cannot be drawn from. Give it a proper prior, or for "
                "bd.simulate, pass its value in given=."
            )


def forward(body: Body, held: Mapping[str, Array], known: Mapping[str, HostArray], key: Array) -> dict[str, Message]:
    """The statements of one run, in which whatever is not held is drawn."""

    def supply(message: Message) -> Array | None:
        name = message["name"]
        if message["is_observed"]:
            return None
        if name in held and name not in known:
            return jnp.asarray(held[name])
        d = distribution_of(message)
        message["fn"], message["kwargs"]["sample_shape"] = d, ()  # a scan reads the value's rank from these
        random = RandomStream.from_key(numpyro.prng_key())
        try:
            return completed(d, held[name], known[name], random) if name in known else draw(random, d)
        except NotImplementedError:
            raise ModelError(
                f"'{name}' cannot be simulated: {type(unwrap(d).base).__name__} has no `sample` method."
            ) from None

    return body.run(supply, key=key)


def values_of(messages: Mapping[str, Message], given: Collection[str]) -> tuple[dict[str, Array], Validity]:
    """`given` are the sites of which nothing was drawn."""
    validity: Validity = {name: {} for name in messages}
    values = {name: jnp.asarray(message["value"]) for name, message in messages.items()}
    for name, message in messages.items():
        if message["type"] == "sample" and not message["is_observed"] and name not in given:
            elements = unwrap(message["fn"])
            if elements.mask is not None:
                exists = elements.mask.reshape(elements.mask.shape + (1,) * elements.base.event_dim)
                values[name] = jnp.where(exists, values[name], 0 if is_discrete(elements.base) else jnp.nan)
            for need in requirements(elements.base):
                holds = need.holds if elements.mask is None else need.holds | ~elements.mask
                # XLA sees that exp(x) >= 0 always holds, and would take seconds to fold the whole batch of truths.
                holds = jnp.all(jax.lax.optimization_barrier(holds))
                words = f"its {need.parameter} must be {need.must_be}"
                validity[name][words] = validity[name].get(words, True) & holds
    return values, validity

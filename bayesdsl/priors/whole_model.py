"""Jeffreys' prior of all the parameters of a bound model, worked out from its design wherever it is evaluated."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from numpyro.primitives import Messenger

from bayesdsl.dist.improper import ConstantDensity
from bayesdsl.dist.joint_prior import JointPrior
from bayesdsl.dist.scoring import unvalidated, unwrap
from bayesdsl.dist.supports import support_of
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.folding import folded
from bayesdsl.graph.jit import Jitted
from bayesdsl.information.fisher import exact_information, traced_information
from bayesdsl.information.whole_model import ModelFamily
from bayesdsl.language.model import Model
from bayesdsl.language.running import Message, distribution_of
from bayesdsl.language.statements import steps_of
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.priors.inputs import at_once
from bayesdsl.priors.metric import SPREADS
from bayesdsl.program.transforms import ChangeOfVariables

_SINGULAR = 1e-13


def with_jeffreys_prior(m: Model) -> Model:
    rule = _Jeffreys(m)
    return Model(dataclasses.replace(m.unchanged_body(), edits=(*m.body.edits, rule)))


class _Jeffreys:
    """An edit of a `Body`, which replaces the priors of the parameters and keeps their supports."""

    def __init__(self, m: Model) -> None:
        with at_once():
            self._family = family = ModelFamily(m)
            self.names = list(family.sites)
            _refuse_hierarchies(family)
            points = _trial_points(family)
            self._parts = family.families(points[0])
            if not any(map(self._is_regular_at, points)):
                raise ModelError(
                    f"The Fisher information of {quoted(self.names)} is singular, so they have no Jeffreys prior. "
                    "Check that the data identify every parameter: no column of a design may be a combination of the "
                    "others, and random effects need a prior of their own."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Jeffreys, (self._family.model,)

    def __call__(self) -> Messenger:
        return _Replacer(self)

    @unvalidated()
    def log_density(self, earlier: Mapping[str, Array], last: Array) -> Array:
        if missing := [name for name in self.names[:-1] if name not in earlier]:
            raise ModelError(f"Jeffreys' prior was made for a model that has {quoted(missing)}. Make it again.")
        values = {**earlier, self.names[-1]: last}
        with folded():  # the indices that a matrix's transform makes must be constants
            root = jnp.linalg.cholesky(self._information(self._family.theta(values)))
            return jnp.log(root.diagonal()).sum() - self._family.log_jacobian(values)

    def _information(self, theta: Array) -> Array:
        return sum(traced_information(part, theta) for part in self._parts)

    def _is_regular_at(self, theta: HostArray) -> bool:
        information = np.zeros((theta.size,) * 2)
        for part in self._parts:
            exact = exact_information(part, theta)
            if exact is None or not (part.has_formula or _agrees(part, theta, exact)):
                if part.elements.base.event_dim or exact is not None:
                    raise ModelError(
                        f"The Fisher information of a {type(part.elements.base).__name__} cannot be computed inside "
                        "the sampler, so this model has no Jeffreys prior here. Give each parameter a prior of its own."
                    )
                return False
            information += exact
        scaled = information / np.sqrt(np.outer(information.diagonal(), information.diagonal()))
        return bool(np.isfinite(scaled).all() and np.linalg.eigvalsh(scaled)[0] > _SINGULAR)


def _agrees(part: Any, theta: HostArray, exact: HostArray) -> bool:
    """Whether the fixed nodes that a sampler uses are enough."""
    error = np.abs(Jitted(lambda theta: traced_information(part, theta))(theta) - exact)
    return bool((error <= 1e-3 * np.sqrt(np.outer(exact.diagonal(), exact.diagonal()))).all())


def _refuse_hierarchies(family: ModelFamily) -> None:
    statements = family.model.statements
    for name, site in family.sites.items():
        is_series = site.is_scanned or steps_of(name) in statements.factors
        if (above := sorted(statements.factors[name].terms.reads - family.sites.keys())) or is_series:
            how = "is a latent series" if is_series else f"is pooled through {quoted(above)}"
            raise ModelError(
                f"'{name}' {how}, and Jeffreys' prior would replace that structure. Write the marginal distribution "
                "of the data, with the random effects integrated out."
            )


def _trial_points(family: ModelFamily) -> list[HostArray]:
    """Ever nearer the middle of each range, since a predictor may be in any units."""
    block, rng = ChangeOfVariables.of(list(family.sites.values())), np.random.default_rng(0)
    noises = (spread * rng.normal(size=block.unconstrained.shape) for spread in sorted(SPREADS))
    points = (evaluate_on_host(list(block.stored.values()), {block.name: noise}) for noise in noises)
    return [np.asarray(family.theta(dict(zip(block.stored, point, strict=True)))) for point in points]


class _Replacer(Messenger):  # type: ignore[misc]
    def __init__(self, rule: _Jeffreys) -> None:
        super().__init__()
        self._rule, self._earlier = rule, dict[str, Array]()

    def process_message(self, message: Message) -> None:
        if message["type"] != "sample" or message["name"] not in self._rule.names:
            return
        old = distribution_of(message)
        elements = unwrap(old)
        support = support_of(elements.base)
        if message["name"] == self._rule.names[-1]:
            new = JointPrior(self._rule.log_density, self._earlier, support, old.shape())
        elif elements.base.event_dim:
            new = nd.ImproperUniform(support, elements.shape, elements.base.event_shape)
        else:
            new = ConstantDensity(support, elements.shape)
        message["fn"], message["kwargs"]["sample_shape"] = new, ()

    def postprocess_message(self, message: Message) -> None:
        if message["type"] == "sample" and message["name"] in self._rule.names:
            self._earlier[message["name"]] = jnp.asarray(message["value"])

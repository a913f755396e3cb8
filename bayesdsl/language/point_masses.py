"""An unknown with point masses, as a label that picks a part of its prior, and a site for each part that is no point.

No sampler lands on a point of a continuous support by chance. The parts that are not picked keep their priors (Carlin
and Chib, 1995), so each site has an ordinary density, and the user's name holds the value that is picked.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as nd
from numpyro.primitives import Messenger

from bayesdsl.dist.densities import label_weights, side_by_side
from bayesdsl.dist.masses import log_mass
from bayesdsl.dist.scoring import gate_of, unwrap, zero_gate
from bayesdsl.dist.supports import HURDLES, MIXTURES, hides_atoms, parts_of, point_within
from bayesdsl.dist.truncated import Truncated
from bayesdsl.graph.bounds import Bounds
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.language.statements import Statements, label_of, ranges
from bayesdsl.numerics.arrays import Array, HostArray

_Declare = Callable[[str | None, Any], Array]
"""From a role, which is None for the label, and a distribution to the value of a new site."""


def to_expand(statements: Statements) -> frozenset[str]:
    """The sites with point masses, but for those that nothing reads, which are drawn straight from their priors."""

    def is_drawn_forward(name: str) -> bool:
        bounds, factors = Bounds(ranges(statements.sites)), statements.factors
        is_read = any(name in factor.terms.reads for other, factor in factors.items() if other != name)
        is_valid = all(bounds.of(need.holds)[0].all() for need in factors[name].requirements)
        return statements.sites[name].law is not None and is_valid and not is_read

    return frozenset(
        name for name in statements.sites if statements.factors[name].atoms is not None and not is_drawn_forward(name)
    )


class Expander(Messenger):  # type: ignore[misc]
    """Turns the named sites into deterministics of new sites, which only the `outer` handlers see.

    The user's own handlers have had their effect on the site already, and must not have it again on its parts.
    """

    def __init__(self, function: Callable[[], None], names: frozenset[str]) -> None:
        super().__init__(function)
        self._names = names
        self.outer: Sequence[Messenger] = ()

    def process_message(self, message: dict[str, Any]) -> None:
        if message["type"] == "sample" and message["name"] in self._names and not message.get("_control_flow_done"):
            self._expand(message, message["name"])

    def _expand(self, message: dict[str, Any], root: str) -> None:
        elements = unwrap(message["fn"].expand_by(message["kwargs"].get("sample_shape", ())))

        def declare(role: str | None, d: Any) -> Array:
            if type(base := unwrap(d).base) is nd.Delta:
                return jnp.asarray(base.v, float)
            if elements.mask is not None:
                d = d.mask(jnp.expand_dims(elements.mask, range(len(elements.shape) - len(d.batch_shape), 0)))
            notes = {"part_of": root, "is_outcome": message["infer"].get("is_outcome", False)}
            name = label_of(message["name"]) if role is None else f"{message['name']} ({role})"
            part = message | {"name": name, "fn": d, "value": None, "infer": notes}
            part["kwargs"] = message["kwargs"] | {"sample_shape": ()}
            if hides_atoms(d):
                self._expand(part, root)
            if part["type"] == "sample":
                for handler in self.outer:
                    handler.process_message(part)
                self.outer[-1].postprocess_message(part)
            return part["value"]

        if (value := _assembled(elements.base, elements.shape, declare)) is not None:
            value = jnp.broadcast_to(jnp.asarray(value, float), elements.shape + elements.base.event_shape)
            message.update(type="deterministic", value=value)


def _assembled(d: Any, shape: tuple[int, ...], declare: _Declare) -> Array | None:
    """None for a family that cannot be taken apart."""
    if isinstance(d, nd.TransformedDistribution):
        base = d.base_dist
        value = declare("base", base.expand(shape + base.batch_shape[len(d.batch_shape) :]))
        return nd.transforms.ComposeTransform(d.transforms)(value)
    mixture = d.base_dist if isinstance(d, Truncated) else d
    if type(mixture) not in (*MIXTURES, *HURDLES):
        return None
    is_stacked, is_hurdle = type(mixture) is nd.MixtureSameFamily, type(mixture) in HURDLES
    parts = parts_of(mixture)[:: -1 if is_hurdle else 1]
    chooser = gate_of(mixture) if is_hurdle else mixture.mixing_distribution
    if isinstance(d, Truncated):
        ends = [end[..., None] if is_stacked and end is not None else end for end in (d.low, d.high)]
        masses = [log_mass(part, *ends) for part in parts]
        weights = side_by_side(*zero_gate(mixture)[::-1]) if is_hurdle else label_weights(chooser)
        chooser = nd.CategoricalLogits(weights + (masses[0] if is_stacked else side_by_side(*masses)))
        parts = [_cut(part, mass > -jnp.inf, *ends) for part, mass in zip(parts, masses, strict=True)]
    label = jnp.expand_dims(declare(None, chooser.expand(shape)), range(-d.event_dim, 0))
    if is_stacked:
        stack = (*shape, mixture.mixture_size)
        values = jnp.broadcast_to(declare("parts", parts[0].expand(stack)), stack + d.event_shape)
        return jnp.take_along_axis(values, jnp.expand_dims(label, len(shape)), len(shape)).squeeze(len(shape))
    value, *others = (declare(f"part {k}", part.expand(shape)) for k, part in enumerate(parts))
    for k, other in enumerate(others, 1):
        value = jnp.where(label == k, other, value)
    return value


def _cut(part: Any, is_reached: Array, low: Array | None, high: Array | None) -> Any:
    """A part that lies wholly outside the bounds is never picked, and stays as it is."""
    if type(unwrap(part).base) is nd.Delta:
        return part
    ends = zip((low, high), (-jnp.inf, jnp.inf), strict=True)
    return Truncated(part, *(None if end is None else jnp.where(is_reached, end, far) for end, far in ends))


def as_parts(statements: Statements, name: str, value: HostArray, others: Mapping[str, HostArray]) -> dict[str, Any]:
    """Values of the labels and parts of an expanded site that give it this value, at a point mass if there is one.

    Elements that no choice of labels gives are left to the first choice.
    """
    sites, limits = statements.sites, ranges(statements.sites)
    own = [part for part, root in statements.parts.items() if root == name]
    labels = [part for part in own if part.endswith(label_of(""))]
    blank = {each: np.full(site.shape, np.nan) for each, site in sites.items()} | dict(others)

    def aligned(array: HostArray, part: str) -> HostArray:
        """A label has no event axes, and the parts of a mixture of one family have an axis more."""
        shape = sites[part].shape
        if array.ndim > len(shape):
            return np.asarray(array.reshape(*shape, -1).all(-1))
        batch = len(shape) - len(sites[part].event_shape)
        return np.broadcast_to(np.expand_dims(array, batch - 1) if array.ndim < len(shape) else array, shape)

    found = {part: np.zeros(sites[part].shape, int) for part in labels}
    for part in own:
        if part not in labels:
            wanted, (low, high) = aligned(value, part), limits[part]
            inside = np.where((low <= wanted) & (wanted <= high), wanted, point_within(low, high))
            found[part] = inside.astype(sites[part].variable.dtype)
    for parts in ({part: found[part] for part in own if part not in labels}, {}):  # with no parts, only points match
        for choice in itertools.product(*(range(int(limits[part][1].max()) + 1) for part in labels)):
            picked = {part: np.full(sites[part].shape, k) for part, k in zip(labels, choice, strict=True)}
            is_given = evaluate_on_host([statements.deterministics[name]], blank | parts | picked)[0] == value
            found |= {part: np.where(aligned(is_given, part), picked[part], found[part]) for part in labels}
    return found

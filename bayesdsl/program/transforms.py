"""Unconstrained coordinates: each continuous site as a smooth function of numbers that may take any value."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from bayesdsl.dist.sticks import remaining
from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, simplify
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.jaxprs import apply
from bayesdsl.graph.node import Node, constant, ordered, variable
from bayesdsl.graph.rows import with_rows_arranged
from bayesdsl.language.noiseless import Subspace
from bayesdsl.language.statements import Site
from bayesdsl.numerics.arrays import TINY, Array, HostArray, positions
from bayesdsl.numerics.elementary import log_sigmoid, log_sigmoid_of_negative
from bayesdsl.numerics.transforms import on_interval, on_open_interval


@dataclass(frozen=True)
class Transform:
    """One site in unconstrained coordinates. The nodes may also read the sites that bound it."""

    unconstrained: Node
    """The variable for the unconstrained coordinates."""
    value: Node
    """The site, as a function of `unconstrained`."""
    stored: Node
    """The same, kept off the ends of the support where rounding would put it on one."""
    log_jacobian: Node
    """By element of the batch."""
    inverse: Node
    """The unconstrained coordinates, as a function of the site."""


def unconstrained_name(name: str) -> str:
    return f"{name}\0unconstrained"


def transform_of(site: Site) -> Transform:
    """Many rules ask, and that of a correlation matrix is slow to trace, so it is kept with the site."""
    if "transform" not in vars(site):
        vars(site)["transform"] = _transform(site)
    return cast(Transform, vars(site)["transform"])


def _transform(site: Site) -> Transform:
    support, dtype = site.support, site.variable.dtype
    if isinstance(support.joint, type(constraints.simplex)):
        unconstrained = variable(unconstrained_name(site.name), (*site.shape[:-1], site.shape[-1] - 1), dtype)
        return Transform(unconstrained, *apply(_on_simplex, unconstrained, site.variable))
    if isinstance(space := support.joint, Subspace):
        unconstrained = variable(unconstrained_name(site.name), (space.basis.shape[1],), dtype)
        value = build.reshape(add(build.matvec(space.basis, unconstrained), space.offset.astype(dtype)), site.shape)
        inverse = build.matvec(space.inverse, site.variable)
        return Transform(unconstrained, value, value, constant(np.zeros((), dtype)), inverse)
    if support.joint is not None:
        transform = _bijection(site)
        unconstrained = variable(unconstrained_name(site.name), transform.inverse_shape(site.shape), dtype)
        value, log_jacobian = apply(lambda z: (x := transform(z), transform.log_abs_det_jacobian(z, x)), unconstrained)
        if isinstance(support.joint, type(constraints.ordered_vector)) and not support.low is support.high is None:
            value, stored, stretch, unbounded = apply(on_open_interval, value, site.variable, support.low, support.high)
            log_jacobian = apply(lambda own, stretch: own + stretch.sum(-1), log_jacobian, stretch)
            return Transform(unconstrained, value, stored, log_jacobian, apply(lambda x: transform.inv(x), unbounded))
        return Transform(unconstrained, value, value, log_jacobian, apply(lambda x: transform.inv(x), site.variable))
    unconstrained = variable(unconstrained_name(site.name), site.shape, dtype)
    if support.low is None and support.high is None:
        return Transform(
            unconstrained, unconstrained, unconstrained, constant(np.zeros(site.shape, dtype)), site.variable
        )
    sources = ordered([end for end in (support.low, support.high) if end is not None])
    may_be_open = any(node.is_constant and node.dtype is not None and np.isinf(node.value).any() for node in sources)
    parts = apply(
        on_open_interval if may_be_open else on_interval, unconstrained, site.variable, support.low, support.high
    )
    return Transform(unconstrained, *(build.broadcast(part, site.shape) for part in parts))


def _bijection(site: Site) -> Any:
    try:
        return biject_to(site.support.joint)
    except NotImplementedError:
        raise ModelError(
            f"'{site.name}' lies on {site.support.joint}, which has no unconstrained form. Write it as a function of "
            "other sites, or give it a kernel of your own."
        ) from None


def _on_simplex(unconstrained: Array, site: Array) -> tuple[Array, ...]:
    """Stick-breaking, in logs so that tiny weights keep their digits. The origin is the centre."""
    offset, ends = np.log(np.arange(unconstrained.shape[-1], 0, -1)), [(0, 0)] * (unconstrained.ndim - 1)
    taken, left = log_sigmoid(unconstrained - offset), log_sigmoid_of_negative(unconstrained - offset)
    logs = jnp.pad(taken, [*ends, (0, 1)]) + jnp.pad(jnp.cumsum(left, axis=-1), [*ends, (1, 0)])
    inverse = jnp.log(site[..., :-1]) - jnp.log(remaining(site)[..., 1:]) + offset
    return jnp.exp(logs), jnp.maximum(jnp.exp(logs), TINY), logs.sum(-1), jnp.clip(inverse, -1000, 1000)


def _is_unbounded(site: Site, transform: Transform) -> HostArray:
    shape, support = transform.unconstrained.shape, site.support
    if isinstance(support.joint, Subspace):
        return np.ones(shape, bool)
    if isinstance(support.joint, type(constraints.ordered_vector)):  # the rest are logs of steps
        return np.broadcast_to(np.arange(shape[-1]) == 0, shape)
    ends = [end for end in (support.low, support.high) if end is not None and support.joint is None]
    is_open = [np.isinf(end.value) if end.is_constant else False for end in ends]
    return np.broadcast_to(functools.reduce(np.logical_and, is_open, support.joint is None), shape)


@dataclass(frozen=True, eq=False)
class ChangeOfVariables:
    """Several sites as functions of one vector of unconstrained coordinates.

    The vector may be shorter than the sites, as for a joint move along one direction from where they are.
    """

    unconstrained: Node
    values: dict[Node, Node]
    """What to put in the place of each site's variable."""
    stored: dict[str, Node]
    log_jacobians: list[Node]
    inverse: Node
    """The coordinates of the sites as they are."""
    cancelled: frozenset[str] = frozenset()
    """The factors that can be left out, since the change keeps them as they are, or its Jacobian undoes theirs."""
    is_unbounded: HostArray | bool = True
    """By coordinate, whether it may be in the units of its site, and so of any size. The others are logs or logits."""

    @classmethod
    def of(
        cls, sites: Sequence[Site], transforms: Sequence[Transform] = (), order: Sequence[str] = ()
    ) -> "ChangeOfVariables":
        """The sites must come as declared, since one may read earlier ones. `order` is that of the coordinates."""
        transforms = transforms or [transform_of(site) for site in sites]
        pairs = {site.name: (site, each) for site, each in zip(sites, transforms, strict=True)}
        laid_out = [pairs[name] for name in order or pairs]
        sizes = [each.unconstrained.size for _, each in laid_out]
        starts = dict(zip(order or pairs, itertools.accumulate(sizes, initial=0), strict=False))
        unconstrained = variable(unconstrained_name(""), (sum(sizes),), sites[0].variable.dtype)
        values: dict[Node, Node] = {}
        stored: dict[Node, Node] = {}
        log_jacobians = []
        for site, each in pairs.values():
            own = {
                each.unconstrained: build.take(unconstrained, starts[site.name] + positions(each.unconstrained.shape))
            }
            values[site.variable], log_jacobian = substitute([each.value, each.log_jacobian], own | values)
            (stored[site.variable],) = substitute([each.stored], own | stored)
            log_jacobians.append(log_jacobian)
        return cls(
            unconstrained,
            values,
            {site.name: stored[site.variable] for site in sites},
            log_jacobians,
            build.join([each.inverse for _, each in laid_out]),
            is_unbounded=np.concatenate([_is_unbounded(*pair) for pair in laid_out], axis=None),
        )

    @property
    def name(self) -> str:
        return next(iter(self.unconstrained.reads))

    def density(self, conditional: Node) -> Node:
        """A log density of the sites as one of the unconstrained coordinates."""
        moved = with_rows_arranged(*simplify(substitute([conditional], self.values)))
        return lifted(lambda moved, parts: moved + sum(part.sum() for part in parts))(moved, self.log_jacobians)

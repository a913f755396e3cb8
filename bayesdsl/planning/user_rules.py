"""The steps that a user asked for in `kernels=`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.evaluate import Values, evaluate
from bayesdsl.graph.node import Node
from bayesdsl.kernels import requests
from bayesdsl.kernels.elementwise_metropolis import ElementWalk
from bayesdsl.kernels.metropolis import BlockMetropolis
from bayesdsl.kernels.nuts import NoUTurn
from bayesdsl.kernels.protocol import InOrder, Kernel
from bayesdsl.kernels.requests import Request
from bayesdsl.kernels.user import UserGibbs, UserLaw, UserMetropolis, require_full_conditional
from bayesdsl.language.statements import Statements
from bayesdsl.numerics.arrays import Array
from bayesdsl.numerics.random import RandomStream
from bayesdsl.planning.generic_rules import sliced, target
from bayesdsl.planning.plan import Draft
from bayesdsl.program import moves
from bayesdsl.program.independence import all_at_once, colouring
from bayesdsl.program.program import Program

Requests = dict[tuple[str, ...], Request]


def checked_requests(statements: Statements, kernels: Mapping[Any, Any] | None) -> Requests:
    if kernels is not None and not isinstance(kernels, Mapping):
        raise ModelError(f"kernels= maps sites to kernels, as in {{'x': bd.kernels.Slice()}}; got {kernels!r}.")
    found: Requests = {}
    for key, request in (kernels or {}).items():
        names = key if isinstance(key, tuple) else (key,)
        for name in names or (key,):
            if name not in statements.sites:
                raise ModelError(
                    f"kernels= names {name!r}, which is not an unknown of the model: {list(statements.sites)}."
                )
            if names.count(name) > 1 or any(name in others for others in found):
                raise ModelError(f"kernels= names '{name}' twice. Each site takes one kernel.")
        if not isinstance(request, Request):
            raise ModelError(
                f"kernels= gives {quoted(names)} {request!r}. Use one from bd.kernels, such as bd.kernels.Slice()."
            )
        found[names] = request
    return found


class _Everything(Mapping[str, Array]):
    """What a user's conditional may read: the sites, then the data and the derived quantities."""

    def __init__(self, values: Values, statements: Statements) -> None:
        self._values, self._sites = values, statements.sites
        self._derived: dict[str, Node] = {**statements.observed, **statements.deterministics}

    def __getitem__(self, name: str) -> Array:
        return self._values[name] if name in self._sites else evaluate([self._derived[name]], self._values)[0]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._sites, *self._derived])

    def __len__(self) -> int:
        return len(self._sites) + len(self._derived)


def user_law(statements: Statements, names: tuple[str, ...], request: Request) -> UserLaw | None:
    """The user's distribution, tried once so that a fault in it shows before anything is compiled."""
    function: Callable[[Values], Any]
    match request:
        case requests.Gibbs(conditional):
            function = lambda values: conditional(_Everything(values, statements))  # noqa: E731
        case requests.Metropolis(proposal):
            function = lambda values: proposal(values[names[0]] if len(names) == 1 else {n: values[n] for n in names})  # noqa: E731
        case requests.Independence(fixed):
            function = lambda values: fixed  # noqa: E731
        case _:
            return None
    law = UserLaw([statements.sites[name] for name in names], function)
    shapes = {name: jax.ShapeDtypeStruct(site.shape, site.variable.dtype) for name, site in statements.sites.items()}
    try:
        jax.eval_shape(lambda values: law.draw(values, RandomStream(np.uint64(0))), shapes)
    except (TypeError, ValueError, KeyError, NotImplementedError) as error:
        if isinstance(error, ModelError):
            raise
        raise ModelError(f"The {type(request).__name__} kernel for {quoted(names)} fails: {error!r}") from error
    return law


def add_requested(draft: Draft, names: tuple[str, ...], request: Request, law: UserLaw | None) -> None:
    if law is not None and isinstance(request, requests.Gibbs):
        require_full_conditional(draft.program, law, draft.points)
    transition, words = _requested(draft.program, names, request, law)
    draft.add(names, words, transition, "asked for in kernels=", exact=isinstance(request, requests.Gibbs))


def _requested(program: Program, names: tuple[str, ...], request: Request, law: UserLaw | None) -> tuple[Kernel, str]:
    if law is not None and isinstance(request, requests.Gibbs):
        return UserGibbs(law), "your Gibbs step"
    if law is not None:
        colour = all_at_once(program, names[0]) if program.sites[names[0]].size > 1 and law.is_elementwise() else None
        density = program.conditional(names) if colour is None else moves.grouped_conditional(program, names, colour)
        kind = "independence Metropolis" if isinstance(request, requests.Independence) else "Metropolis"
        return UserMetropolis(law, density, program.ranges), f"{kind} from your proposal" + (
            f", {colour.count} in parallel" if colour else ""
        )
    if isinstance(request, requests.Slice):
        parts = [sliced(program, name) for name in names]
        return InOrder(tuple(kernel for kernel, _ in parts)), parts[0][1] if len(parts) == 1 else "slice by element"
    discrete = [name for name in names if program.sites[name].support.is_discrete]
    if (
        isinstance(request, requests.RandomWalk)
        and len(names) == 1
        and (discrete or _are_independent(program, names[0]))
    ):
        found, how = moves.by_element(program, names[0])
        return InOrder(tuple(ElementWalk(move, request.scale) for move in found)), "random-walk Metropolis" + (
            f", {how}" if how else ""
        )
    if discrete:
        raise ModelError(
            f"{type(request).__name__} on a block needs continuous sites, and {quoted(discrete)} is discrete. Leave it "
            "out."
        )
    block = target(program, names)
    if isinstance(request, requests.RandomWalk):
        return BlockMetropolis(
            block, independent=False, fixed_scale=request.scale
        ), f"random-walk Metropolis on {block.size}"
    return NoUTurn(block, is_requested=True), f"NUTS on {block.size:,}"


def _are_independent(program: Program, name: str) -> bool:
    return program.sites[name].support.joint is None and len(colouring(program, name) or ()) == 1

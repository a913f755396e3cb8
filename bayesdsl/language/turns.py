"""The statements of a Python loop that differ only in their arrays, so that one trace of their density serves all."""

import functools
import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
import numpyro.distributions as nd

from bayesdsl.dist.scoring import Elements, parameters, unwrap
from bayesdsl.dist.supports import is_known
from bayesdsl.graph.stacking import grouped
from bayesdsl.language.running import Message, distribution_of
from bayesdsl.numerics.arrays import Array

FEWEST_TURNS = 5
VALUE = "(value)"
_OPTIONS = {"validate_args", "is_sparse"}
_SMALL_COUNT = 1000  # `where_terms_cancel` leaves it alone, even in 32 bits


@functools.cache
def is_made_from(family: Any, roles: frozenset[str]) -> bool:
    """Whether these parameters are all that there is to a distribution."""
    if not family.__module__.startswith("numpyro.") or not isinstance(family.arg_constraints, dict):
        return False
    takes = {role: each for role, each in inspect.signature(family).parameters.items() if role not in _OPTIONS}
    has_a_choice = any(each.default is None for each in takes.values())
    return family is nd.MultivariateNormal or (
        roles == family.arg_constraints.keys() == takes.keys() and not has_a_choice
    )


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | int | float)


@dataclass(frozen=True)
class Turn:
    message: Message
    elements: Elements
    arrays: Mapping[str, Array]
    """The parameters, and the `VALUE`."""


def alike(messages: Mapping[str, Message], values: Mapping[str, Array]) -> list[tuple[list[Turn], dict[str, Array]]]:
    """Sets of such statements, each with the known arrays that they all have."""
    samples = [message for message in messages.values() if message["type"] == "sample" and message["scale"] is None]
    loops = [same for same in grouped(samples, lambda message: message["origin"]) if len(same) >= FEWEST_TURNS]
    turns = [turn for same in loops for message in same if (turn := _turn(message, values)) is not None]
    found = [(same, _common(same)) for same in grouped(turns, _kind) if len(same) >= FEWEST_TURNS]
    return [(same, common) for same, common in found if all(_is_ordinary(turn, common) for turn in same)]


def _turn(message: Message, values: Mapping[str, Array]) -> Turn | None:
    elements = unwrap(distribution_of(message))
    family, given = cast(Hashable, type(elements.base)), parameters(elements.base)
    if elements.mask is not None or not is_made_from(family, frozenset(given)):
        return None
    arrays = {**given, VALUE: values.get(message["name"], message["value"])}
    return Turn(message, elements, arrays) if all(map(is_array, arrays.values())) else None


def _kind(turn: Turn) -> tuple[Any, ...]:
    arrays = [
        (role, np.shape(each), getattr(each, "dtype", type(each)), is_known(each)) for role, each in turn.arrays.items()
    ]
    return turn.message["origin"], turn.message["is_observed"], type(turn.elements.base), turn.elements.shape, *arrays


def _common(turns: list[Turn]) -> dict[str, Array]:
    known = {role: each for role, each in turns[0].arrays.items() if is_known(each)}
    return {
        role: each for role, each in known.items() if all(np.array_equal(each, turn.arrays[role]) for turn in turns)
    }


def _is_ordinary(turn: Turn, common: Mapping[str, Array]) -> bool:
    """Whether its density is traced in the same way without a look at the numbers that are its own."""
    own, base = (
        [each for role, each in turn.arrays.items() if role not in common and is_known(each)],
        turn.elements.base,
    )
    if own and (base.event_shape or any("concentration" in role for role in turn.arrays)):
        return False
    return all((np.abs(np.asarray(each)) < (_SMALL_COUNT if base.is_discrete else np.inf)).all() for each in own)

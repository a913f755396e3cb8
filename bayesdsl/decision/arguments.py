"""What users pass to the verbs of decision theory: a probability, a cost, or their own function of one draw."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesdsl.decision.batched import in_batch
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import Array, HostArray, float64

Pick = Callable[[HostArray], Array]
"""Takes the present draw from an array whose first axis runs over the draws."""
_OfADraw = Callable[[Pick], Any]

_SPOT_CHECKS = 6


def check_prob(prob: float) -> float:
    """`prob` as a float strictly between 0 and 1."""
    number = _number(prob)
    if not 0 < number < 1:
        raise ModelError(f"prob must lie strictly between 0 and 1, and is {prob!r}. For 95%, give prob=0.95.")
    return number


def check_cost(name: str, cost: float) -> float:
    """`cost` as a positive, finite float."""
    number = _number(cost)
    if not 0 < number < math.inf:
        raise ModelError(f"{name} must be one positive, finite number, and is {cost!r}.")
    return number


def draws_needed(prob: float, count: int) -> int:
    """The fewest of `count` draws that make up a share `prob`."""
    return math.ceil(prob * count * (1 - 1e-14))  # 0.07 * 100 rounds to just over 7


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError):
        return math.nan


def each_draw(function: _OfADraw, count: int, what: str, checks: int = 0) -> HostArray:
    """The results as (draw, ...), in 64 bits. `what` names the function in errors.

    It may be written with operators, NumPy, `jax.numpy`, `math` or `if`. A way to do all draws at once is used only if
    it agrees with calls on single draws. Plain broadcasting would run a `max` over the draws too, which a condition
    may show in only a few of them; so it must also agree on this many further `checks`.
    """
    with float64(needs_jax=False):
        spots = np.linspace(0, count - 1, min(count, _SPOT_CHECKS)).astype(int)
        expected = _one_by_one(function, spots, what)
        for at_once in (in_batch, _broadcast, _mapped):
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                results = at_once(function, count)
                if results.shape != (count, *expected.shape[1:]) or not _agree(results[spots], expected):
                    continue
                if at_once is not _broadcast or checks <= _SPOT_CHECKS or _is_unmixed(function, results, checks, what):
                    return results
        return _one_by_one(function, np.arange(count), what)


@contextlib.contextmanager
def indexing_explained(what: str) -> Iterator[None]:
    try:
        yield
    except IndexError as error:
        raise ModelError(
            f"{what} fails on an index: {error}. Index a site by a position, counted from 0, or by a label if its "
            "draws have labels. Look a label up before you pass the site to a function, as in "
            "np.cumsum(draw['b'][['x', 'y']])."
        ) from error


def _is_unmixed(function: _OfADraw, results: HostArray, checks: int, what: str) -> bool:
    if isinstance(function(lambda array: array[0]), jax.Array):  # its single calls are slow, and `vmap` checks all
        with contextlib.suppress(Exception):
            return _agree(results, _mapped(function, len(results)))
    more = np.linspace(0, len(results) - 1, min(len(results), checks)).astype(int)
    return _agree(results[more], _one_by_one(function, more, what))


def _broadcast(function: _OfADraw, count: int) -> HostArray:
    """The draws go last, so that indexing a site means what it does for one draw."""
    return np.moveaxis(np.asarray(function(lambda array: np.moveaxis(array, 0, -1))), -1, 0)


def _mapped(function: _OfADraw, count: int) -> HostArray:
    def at(index: Array) -> Array:
        return jnp.asarray(function(lambda array: jnp.asarray(array)[index]))

    return np.asarray(jax.vmap(at)(np.arange(count)))


def _one_by_one(function: _OfADraw, indices: HostArray, what: str) -> HostArray:
    results = [np.asarray(function(lambda array, index=index: array[index])) for index in indices]  # type: ignore[misc]
    if odd := [result for result in results if result.dtype.kind not in "biuf"]:
        raise ModelError(f"{what} must return real numbers, and returned {odd[0].tolist()!r}.")
    if len(shapes := {result.shape for result in results}) > 1:
        raise ModelError(f"{what} must return one shape for every draw, and returned {sorted(shapes)}.")
    return np.stack(results)


def _agree(found: HostArray, expected: HostArray) -> bool:
    return bool(np.allclose(found.astype(float), expected.astype(float), rtol=1e-9, atol=0, equal_nan=True))

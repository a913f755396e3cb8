"""Tests as choices between accepting and rejecting.

`hypothesis` weighs the posterior probability of a null by the costs of the two errors. `distance_test` asks whether a
simpler model is close enough to the truth.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayesdsl.decision.action_ranges import searched_within
from bayesdsl.decision.arguments import check_cost, each_draw, indexing_explained
from bayesdsl.decision.choices import CLEAR_Z
from bayesdsl.decision.loss_table import LossTable, error_of_mean, listed_actions
from bayesdsl.decision.math_calls import with_batched_math
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import float64
from bayesdsl.results.diagnostics import mcse_mean
from bayesdsl.results.display import element_frame
from bayesdsl.results.indexing import LabelledArray
from bayesdsl.results.posteriors import Posterior

_Null = Callable[[Mapping[str, Any]], Any]

_CHECKS = 2000  # a condition may hold in few draws
_UNRESOLVED = " That is within Monte Carlo error: more draws could change the verdict."


@dataclass(frozen=True, eq=False, repr=False)
class Hypothesis:
    """The probability of a null hypothesis, and whether to reject it.

    For an array of conditions, each field but `threshold` is an array.

    Attributes:
        prob_null: The posterior probability of the null.
        reject: Whether rejecting has the lesser expected cost.
        mcse: The Monte Carlo standard error of `prob_null`.
        resolved: Whether `prob_null` is more than 3 Monte Carlo errors from the threshold.
        risk_accept: The expected cost of accepting.
        risk_reject: The expected cost of rejecting.
        threshold: The null is rejected when its probability is below this.
    """

    prob_null: Any
    reject: Any
    mcse: Any
    resolved: Any
    risk_accept: Any
    risk_reject: Any
    threshold: float

    def to_frame(self) -> pd.DataFrame:
        """One row a condition."""
        names = ("prob_null", "mcse", "reject", "resolved", "risk_accept", "risk_reject")
        columns = {name: getattr(self, name) for name in names}
        return element_frame(
            **{name: xr.DataArray(cells) if np.ndim(cells) else cells for name, cells in columns.items()}
        )

    def __repr__(self) -> str:
        rule = f"a null is rejected below a probability of {self.threshold:.4g}"
        if np.ndim(self.prob_null):
            return f"Tests, in which {rule}\n{self.to_frame()!r}"
        doubt = "" if self.resolved else _UNRESOLVED
        verdict = "Reject" if self.reject else "Accept"
        return f"{verdict} the null: its probability is {self.prob_null:.4g} (mcse {self.mcse:.2g}), and {rule}.{doubt}"


@dataclass(frozen=True, repr=False)
class DistanceTest:
    """Whether a simpler model is close enough to the truth.

    Attributes:
        distance: The posterior mean of the distance D to the model.
        mcse: Its Monte Carlo standard error.
        reject: Whether `distance` is above the tolerance.
        resolved: Whether `distance` is more than 3 Monte Carlo errors from the tolerance.
        risk_accept: The posterior mean of (D - tolerance)₊.
        risk_reject: The posterior mean of (tolerance - D)₊.
        tolerance: The largest distance that is accepted.
    """

    distance: float
    mcse: float
    reject: bool
    resolved: bool
    risk_accept: float
    risk_reject: float
    tolerance: float

    def __repr__(self) -> str:
        doubt = "" if self.resolved else _UNRESOLVED
        return (
            f"{'Reject' if self.reject else 'Accept'} the model: its expected distance is {self.distance:.4g} (mcse "
            f"{self.mcse:.2g}), against a tolerance of {self.tolerance:.4g}.{doubt}"
        )


def hypothesis(
    posterior: Any, null: _Null, *, cost_false_reject: float = 1, cost_false_accept: float = 1
) -> Hypothesis:
    """Test a null hypothesis, and reject it where that has the lesser expected cost.

    Args:
        posterior: A fit, an ArviZ object, NumPyro's `MCMC`, a pandas or polars frame, or a mapping of names to draws.
        null: `null(draw)` gives a condition or an array of them, such as `abs(draw["b"]) < 0.1` for a region of
            practical equivalence (ROPE). A point null needs `bd.bayes_factor` instead.
        cost_false_reject: The cost of rejecting a true null.
        cost_false_accept: The cost of accepting a false null.

    Returns:
        A `Hypothesis`, with `.prob_null`, its `.mcse`, the verdict `.reject`, and whether that is `.resolved`.

    Example:
        >>> posterior = {"effect": np.random.default_rng().normal(1, 1, 4000)}
        >>> bd.hypothesis(posterior, lambda draw: draw["effect"] <= 0).reject
        True
        >>> bd.hypothesis(posterior, lambda draw: draw["effect"] <= 0, cost_false_reject=19).reject
        False
    """
    of_rejecting = check_cost("cost_false_reject", cost_false_reject)
    of_accepting = check_cost("cost_false_accept", cost_false_accept)
    if not callable(null):
        raise ModelError(f"null must be a function of a draw, as in lambda draw: draw['mu'] <= 0; got {null!r}.")
    draws, null = Posterior(posterior), with_batched_math(null)
    with indexing_explained("null"):
        holds = each_draw(lambda pick: null(draws.draw(pick)), draws.count, "null", _CHECKS)
    if (odd := holds[(holds != 0) & (holds != 1)]).size:
        raise ModelError(f"null must return True or False, as draw['mu'] <= 0 does, and returned {odd[0]:g}.")
    if (holds == holds[0]).all() and _tests_a_point(draws, null):
        raise ModelError(
            "null asks whether a continuous quantity equals one value. Under a continuous prior that has probability "
            "0, whatever the data say. For a point null, use the Bayes factor: bd.bayes_factor(bd.fix(m, "
            "name=value), against=m). Or test a region of practical equivalence (ROPE), as in abs(draw['name'] - "
            "value) < 0.1."
        )
    prob, threshold = holds.mean(axis=0), of_accepting / (of_accepting + of_rejecting)
    # Where all draws agree, the chance of the other outcome is known only to be about this small.
    mcse = np.where((holds == holds[0]).all(axis=0), 1 / draws.count, mcse_mean(draws.in_chains(holds)))
    fields = (prob, prob < threshold, mcse, np.abs(prob - threshold) > CLEAR_Z * mcse)
    risks = (of_accepting * (1 - prob), of_rejecting * prob)
    return Hypothesis(*map(draws.like_a_site, (*fields, *risks)), threshold=threshold)  # type: ignore[misc]


def distance_test(
    posterior: Any,
    distance: Callable[..., Any],
    *,
    tolerance: float,
    members: Any = None,
    bounds: Any = None,
) -> DistanceTest:
    """Reject a simpler model if the truth is expected to be too far from it.

    Args:
        posterior: A fit, an ArviZ object, NumPyro's `MCMC`, a pandas or polars frame, or a mapping of names to draws.
        distance: `distance(draw)` is the distance to the model. With `members` or `bounds`, `distance(draw, member)`
            is the distance to one member, and the nearest member is found for each draw.
        tolerance: The largest expected distance that is accepted.
        members: The members of the model, as a list.
        bounds: `(low, high)`, for a model whose members are a range of numbers; or a list of such pairs.

    Returns:
        A `DistanceTest`, with the expected `.distance`, its `.mcse`, the verdict `.reject`, and whether that is
        `.resolved`.

    Example:
        >>> posterior = {"rate": np.random.default_rng().normal(0.52, 0.005, 4000)}
        >>> test = bd.distance_test(posterior, lambda draw: abs(draw["rate"] - 0.5), tolerance=0.05)
        >>> round(test.distance, 2), test.reject
        (0.02, False)
    """
    tolerance, draws = check_cost("tolerance", tolerance), Posterior(posterior)
    if members is not None and bounds is not None:
        raise ModelError("Give members= to list the model's members, or bounds= for a range of them; not both.")
    if bounds is not None:
        distances = searched_within(LossTable(draws, distance, "distance"), bounds).least_by_draw(
            np.arange(draws.count)
        )
    elif members is not None:
        distances = LossTable(draws, distance, "distance").table(listed_actions(members, "members")[1]).min(axis=1)
    else:
        distance = with_batched_math(distance)
        distances = LossTable(draws, lambda draw, _: distance(draw), "distance").of("the model")
    if (bad := ~np.isfinite(distances) | (distances < -1e-9)).any():
        raise ModelError(
            f"A distance must be finite and not negative, and is {distances[bad][0]:g} in {bad.sum():,} draws."
        )
    mean, mcse, excess = float(distances.mean()), float(error_of_mean(draws, distances)), distances - tolerance
    risk_accept, risk_reject = float(np.maximum(excess, 0).mean()), float(np.maximum(-excess, 0).mean())
    return DistanceTest(
        mean, mcse, mean > tolerance, abs(mean - tolerance) > CLEAR_Z * mcse, risk_accept, risk_reject, tolerance
    )


def _tests_a_point(draws: Posterior, null: _Null) -> bool:
    """Whether `null` asks if a continuous quantity equals something.

    A value that draws do take is an atom, and fair.
    """
    found = []

    class Watched(LabelledArray):
        def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
            if context is not None and context[0] in (np.equal, np.not_equal):
                sides = context[1][:2]
                is_continuous = any(isinstance(side, Watched) and (np.asarray(side) % 1).any() for side in sides)
                has_atom = any(not isinstance(side, Watched) and _is_drawn(side, draws) for side in sides)
                found.append(is_continuous and not has_atom and not np.equal(*map(np.asarray, sides)).any())
            watched = np.asarray(result).view(Watched)
            watched.labels = getattr(super().__array_wrap__(result, context), "labels", None)
            return watched

        def __getitem__(self, index: Any) -> Any:
            part = super().__getitem__(index)
            return part if isinstance(part, Watched) else np.asarray(part).view(Watched)

    with float64(needs_jax=False), contextlib.suppress(TypeError, ValueError):  # it may not take a subclass
        null(draws.draw(lambda array: np.asarray(array[0]).view(Watched)))
    return any(found)


def _is_drawn(value: Any, draws: Posterior) -> bool:
    return any(np.isin(draws[name], value).any() for name in draws.names_read if draws[name].dtype.kind == "f")

"""`value_of_information`: the expected value of partial perfect information (EVPPI).

A rule for choosing from them is learnt by regression (Strong, Oakley and Brennan, 2014). Noise in it makes its gain too
low on draws that it was not learnt from, and too high on the others. For a linear rule between two actions that are
equally good now, the geometric mean of the two gains is free of that noise.
"""

import contextlib
import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from bayesdsl.decision.loss_table import Loss, LossTable, error_of_mean, listed_actions
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, positions
from bayesdsl.numerics.regression import MOST_PREDICTORS, Regression, best_regression, normal_scores
from bayesdsl.results.display import rounded
from bayesdsl.results.posteriors import Posterior

_FEWEST_DRAWS = 100
_PAIRS = 4  # of opposite residuals, over which the loss is averaged
_MOST_NUMBERS = 2**23
_LEFT_OUT = 1e-4  # of the variance of the regrets, by their principal components
_ROWS_A_PREDICTOR = 200  # beyond which a linear fit is much the same in sample as held out

_DOUBT = 0.25  # of the gap between the two gains: what their mean may still be off by


@dataclass(frozen=True, repr=False)
class InformationValue:
    """What some information is worth to a decision.

    Attributes:
        value: The EVPPI or EVSI: the expected loss that is saved by deciding after the information comes.
        mcse: Its standard error, from both the draws and the regression.
        evpi: The expected value of perfect information (EVPI), which is the most that any information is worth.
        prob_change: The chance that the information changes the decision.
        about: What is learnt, in words.
    """

    value: float
    mcse: float
    evpi: float
    prob_change: float
    about: str

    def __repr__(self) -> str:
        return (
            f"Learning {self.about} is worth {rounded(self.value, self.mcse)} (mcse {self.mcse:.2g}), of "
            f"{self.evpi:.4g} for perfect information. It changes the decision with probability {self.prob_change:.2f}."
        )


def value_of_information(posterior: Any, loss: Loss, actions: Any, *, about: str | Iterable[str]) -> InformationValue:
    """The expected value of partial perfect information (EVPPI): the gain from knowing some unknowns exactly.

    Args:
        posterior: A fit, an ArviZ object, NumPyro's `MCMC`, a pandas or polars frame, or a mapping of names to draws.
        loss: `loss(draw, action)`, where `draw` maps the names of sites to their values in one draw.
        actions: A list, or `{label: value}`.
        about: The site or sites that would be learnt. `"b[2]"` or `"effect[Oak]"` names one element.

    Returns:
        An `InformationValue`, with the `.value`, its `.mcse`, the value of perfect information `.evpi`, and the chance
        that the decision changes, `.prob_change`.

    Example:
        >>> gain, cost = np.random.default_rng().normal(size=(2, 20_000))
        >>> def loss(draw, invest):
        ...     return invest * (draw["cost"] - draw["gain"])
        >>> worth = bd.value_of_information({"gain": gain, "cost": cost}, loss, [0, 1], about="gain")
        >>> round(worth.value, 1)  # exactly 1 / sqrt(2 pi)
        0.4
    """
    draws, names = Posterior(posterior), [about] if isinstance(about, str) else list(about)
    regrets = Regrets(draws, loss, actions)
    if not names:
        raise ModelError(f"about= must name some of the sites {draws.names}, or elements of them.")
    elements = [_elements(draws, name) for name in names]
    if set(regrets.reads) <= set(names):
        return value_of_rule(regrets, [regrets.table, regrets.table], ", ".join(names))
    known = np.hstack([draws[site].reshape(draws.count, -1)[:, own] for site, own in elements]).astype(float)
    if known.shape[1] > MOST_PREDICTORS:
        raise ModelError(
            f"about= names {known.shape[1]:,} scalars, and the limit is {MOST_PREDICTORS:,}. Name fewer sites, or "
            "only some of their elements."
        )
    return value_of_rule(regrets, regrets.expected([known], exact=elements), ", ".join(names))


class Regrets:
    """Each action's regret in each draw, and what to expect of it once some information has come."""

    def __init__(self, draws: Posterior, loss: Loss, actions: Any) -> None:
        """Nothing else must have read from `draws`."""
        if draws.count < _FEWEST_DRAWS:
            raise ModelError(
                f"The value of information needs at least {_FEWEST_DRAWS} draws, and there are {draws.count}."
            )
        listed = listed_actions(actions)[1]
        table = LossTable(draws, loss).table(listed)
        if np.isinf(table).any():
            raise ModelError(
                "The value of information needs a finite loss. Give a forbidden action a large finite loss in place "
                "of inf."
            )
        order = np.argsort(table.mean(axis=0), kind="stable")
        self.draws, self.reads, self._loss, self._actions = draws, draws.names_read, loss, [listed[k] for k in order]
        self.table: HostArray = table[:, order] - table[:, order[:1]]
        """Each action's loss above that of the one to take now, which comes first; as (draw, action)."""
        centred = self.table[:: 1 + draws.count // 4000] - self.table.mean(axis=0)
        _, strengths, axes = np.linalg.svd(centred / (np.abs(centred).max() or 1), full_matrices=False)
        rank = 1 + np.searchsorted(np.cumsum(strengths**2), (1 - _LEFT_OUT) * strengths @ strengths)
        self.axes: HostArray = axes[:rank].T
        """The directions in which the regrets vary."""

    def expected(
        self,
        summaries: Sequence[HostArray],
        others: Sequence[HostArray] = (),
        exact: Sequence[tuple[str, HostArray]] = (),
    ) -> list[HostArray]:
        """Given the information: held out, and in sample. Each draw has as many consecutive rows in every array.

        Args:
            summaries: Of the information, as (row, predictor). Whichever predicts best is used.
            others: More, which are too wide for any but a linear fit.
            exact: The sites, and flat positions in them, that the information gives exactly.
        """
        repeats = len(summaries[0]) // self.draws.count
        targets = np.repeat(self.table, repeats, axis=0)
        direct = best_regression(summaries, targets)
        if others or max(each.shape[1] for each in summaries) > 2:
            candidates = [form for each in (*summaries, *others) for form in (each, normal_scores(each))]
            guesses = self._guesses(candidates, targets, exact)
            if (indirect := Regression(guesses[0], targets)).error < direct.error:
                return [indirect.held_out(), indirect.in_sample(guesses[1])]
        return [direct.held_out(), direct.in_sample()]

    def _guesses(
        self, candidates: Sequence[HostArray], targets: HostArray, exact: Sequence[tuple[str, HostArray]]
    ) -> list[HostArray]:
        """A few predictors in place of many: a linear fit, and the loss itself where the unknowns then seem to lie."""
        linear = best_regression(candidates, targets @ self.axes, is_linear=True)
        guesses = [linear.held_out(), linear.in_sample()]
        if not self.reads or len(targets) * sum(self.draws[name][0].size for name in self.reads) > _MOST_NUMBERS:
            return guesses
        values = np.hstack([self.draws[name].reshape(self.draws.count, -1) for name in self.reads]).astype(float)
        if self._is_linear_in(values):
            return guesses
        is_exact = np.zeros(values.shape[1], bool)
        for site, places in exact:
            if site in self.reads:
                self._split(is_exact[None])[site].flat[places] = True
        values = np.repeat(values, len(targets) // len(values), axis=0)
        # The others are taken to be normal, given the information, on the scale of their normal scores.
        scores, ordered = normal_scores(values) * ~is_exact, np.sort(values, axis=0)
        fit = best_regression(candidates, scores, is_linear=True)
        centres = [fit.held_out()]
        residuals = (scores - centres[0])[np.linspace(0, len(scores) - 1, _PAIRS).astype(int)]
        residuals *= (scores - centres[0]).std(axis=0) / np.maximum(np.sqrt((residuals**2).mean(axis=0)), 1e-300)
        if max(each.shape[1] for each in candidates) * _ROWS_A_PREDICTOR > self.draws.count:
            centres.append(fit.in_sample())

        def at(scores: HostArray) -> HostArray:
            ranks = (ndtr(scores) * len(ordered)).astype(int).clip(max=len(ordered) - 1)
            return self._table_at(np.where(is_exact, values, np.take_along_axis(ordered, ranks, axis=0))) @ self.axes

        # Values that no draw took may break any assumption of the loss.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            means = [sum(at(centre + each) for each in (*residuals, *-residuals)) for centre in centres]
            means = [np.nan_to_num(each, posinf=0, neginf=0) for each in (means[0], means[-1])]
            guesses = [np.hstack(each) for each in zip(guesses, means, strict=True)]
        return guesses

    def _is_linear_in(self, values: HostArray) -> bool:
        if 2 * values.shape[1] > len(values):
            return False
        x, y = (each - each.mean(axis=0) for each in (values, self.table))
        x /= np.maximum(np.abs(x).max(axis=0), 1e-300)
        return bool(np.abs(y - x @ np.linalg.lstsq(x, y)[0]).max() <= 1e-6 * np.abs(y).max())

    def _split(self, values: HostArray) -> dict[str, HostArray]:
        shapes = {name: self.draws[name].shape[1:] for name in self.reads}
        parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1], axis=1)
        return {name: part.reshape(len(values), *shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    def _table_at(self, values: HostArray) -> HostArray:
        sites = {name: each.astype(self.draws[name].dtype) for name, each in self._split(values).items()}
        losses = LossTable(self.draws.with_values(sites), self._loss)
        table = np.column_stack([losses.by_draw(lambda _, a=a: a, slice(None)) for a in self._actions])  # type: ignore[misc]
        return np.asarray(table - table[:, :1])


def value_of_rule(regrets: Regrets, expected: Sequence[HostArray], about: str) -> InformationValue:
    """`expected` are the regrets that a rule expects, held out and in sample. A draw may have several rows in each."""
    draws, table = regrets.draws, regrets.table
    chosen = [each.argmin(axis=1).reshape(draws.count, -1) for each in expected]
    gains = [-np.take_along_axis(table, each, axis=1).mean(axis=1) for each in chosen]
    low, high = np.maximum.accumulate([0.0, *(each.mean() for each in gains)])[1:]
    mcse = math.hypot(float(error_of_mean(draws, gains[0])), (high - low) * _DOUBT)
    if not low and expected[0] is not table:
        mcse = max(mcse, _too_small_to_learn(regrets))
    evpi = abs(float(table.min(axis=1).mean()))
    return InformationValue(
        min(math.sqrt(low) * math.sqrt(high), evpi), mcse, evpi, float((chosen[0] > 0).mean()), about
    )


def _too_small_to_learn(regrets: Regrets) -> float:
    """The value of information that moves the expected regrets by no more than their Monte Carlo errors."""
    means, errors = regrets.table.mean(axis=0), error_of_mean(regrets.draws, regrets.table)
    z = means[errors > 0] / errors[errors > 0]
    return float((errors[errors > 0] * (np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) - z * ndtr(-z))).max(initial=0))


def _elements(draws: Posterior, name: str) -> tuple[str, HostArray]:
    """The site, and the flat positions in it."""
    site, index = draws.element(name)
    return site, positions(draws[site].shape[1:])[index].ravel()

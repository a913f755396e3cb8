"""`value_of_information`: what learning some of the unknowns would save.

A rule for choosing from them is learnt by regression (Strong, Oakley and Brennan, 2014). Noise in it makes its gain too
low on draws that it was not learnt from, and too high on the others. For a linear rule between two actions that are
equally good now, the geometric mean of the two gains is free of that noise.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import norm

from bayesdsl.decision.choices.losses import Loss, error_of_mean
from bayesdsl.decision.choices.regrets import Regrets
from bayesdsl.decision.display import rounded
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, element_name
from bayesdsl.numerics.regression import MOST_PREDICTORS
from bayesdsl.results.posteriors import Posterior

_DOUBT = 0.25  # of the gap between the two gains: what their mean may still be off by


@dataclass(frozen=True, repr=False)
class InformationValue:
    value: float
    """The expected loss that is saved by deciding after the information comes."""
    mcse: float
    evpi: float
    """The same for knowing every unknown, which is the most that any information is worth."""
    prob_change: float
    """The chance that the information changes the decision."""
    about: str

    def __repr__(self) -> str:
        return (
            f"Learning {self.about} is worth {rounded(self.value, self.mcse)} (mcse {self.mcse:.2g}), of "
            f"{self.evpi:.4g} for perfect information. It changes the decision with probability {self.prob_change:.2f}."
        )


def value_of_information(posterior: Any, loss: Loss, actions: Any, *, about: str | Iterable[str]) -> InformationValue:
    """The expected gain from learning only the sites in `about` before deciding. `"b[2]"` names one element."""
    draws, names = Posterior(posterior), [about] if isinstance(about, str) else list(about)
    regrets = Regrets(draws, loss, actions)
    if not names:
        raise ModelError(f"about= must name some of {draws.names}.")
    elements = [_elements(draws, name) for name in names]
    if set(regrets.reads) <= set(names):
        return value_of_rule(regrets, [regrets.table, regrets.table], ", ".join(names))
    known = np.hstack([draws[site].reshape(draws.count, -1)[:, own] for site, own in elements]).astype(float)
    if known.shape[1] > MOST_PREDICTORS:
        raise ModelError(f"about= has {known.shape[1]:,} scalars, and the limit is {MOST_PREDICTORS:,}. Name fewer.")
    return value_of_rule(regrets, regrets.expected([known], exact=elements), ", ".join(names))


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
    return float((errors[errors > 0] * (norm.pdf(z) - z * norm.sf(z))).max(initial=0))


def _elements(draws: Posterior, name: str) -> tuple[str, HostArray]:
    """The site, and the flat positions in it."""
    site = name if name in draws.names else name.rpartition("[")[0] or name
    if site == name:
        return site, np.arange(draws[site][0].size)
    elements = [element_name(site, index) for index in np.ndindex(draws[site].shape[1:])]
    if (wanted := site + name.removeprefix(site).replace(" ", "")) not in elements:
        raise ModelError(f"about= names {name!r}, and {site!r} has the shape {draws[site].shape[1:]}.")
    return site, np.array([elements.index(wanted)])

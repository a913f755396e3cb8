"""`value_of_information`: what learning some of the unknowns would save.

A rule for choosing from them is learnt by regression (Strong, Oakley and Brennan, 2014), and scored on draws that it
was not learnt from. So noise is never mistaken for value, and an imperfect rule errs low.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesdsl.decision.choices.losses import Loss, Losses, error_of_mean, listed_actions
from bayesdsl.decision.display import rounded
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray, element_name
from bayesdsl.numerics.regression import MOST_PREDICTORS, held_out_predictions
from bayesdsl.results.posteriors import Posterior

FEWEST_DRAWS = 100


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
    regrets = regrets_of(draws, loss, actions)
    is_everything = set(draws.names_read) <= set(names)
    if not names:
        raise ModelError(f"about= must name some of {draws.names}.")
    known = np.hstack([_scalars(draws, name) for name in names])
    if known.shape[1] > MOST_PREDICTORS and not is_everything:
        raise ModelError(f"about= has {known.shape[1]:,} scalars, and the limit is {MOST_PREDICTORS:,}. Name fewer.")
    expected = regrets if is_everything else held_out_predictions(known, regrets)
    return value_of_rule(draws, regrets, expected.argmin(axis=1)[:, None], ", ".join(names))


def regrets_of(draws: Posterior, loss: Loss, actions: Any) -> HostArray:
    """Each action's loss above that of the one to take now, which comes first; as (draw, action)."""
    if draws.count < FEWEST_DRAWS:
        raise ModelError(f"The value of information needs at least {FEWEST_DRAWS} draws, and there are {draws.count}.")
    table = Losses(draws, loss).table(listed_actions(actions)[1])
    if np.isinf(table).any():
        raise ModelError("The value of information needs a finite loss. Give a forbidden action a large one instead.")
    table = table[:, np.argsort(table.mean(axis=0), kind="stable")]
    return np.asarray(table - table[:, :1])


def value_of_rule(draws: Posterior, regrets: HostArray, chosen: HostArray, about: str) -> InformationValue:
    """`chosen` is the action that a rule takes in each draw, as (draw, replicate)."""
    gains = -np.take_along_axis(regrets, chosen, axis=1).mean(axis=1)
    value, evpi = max(float(gains.mean()), 0.0), abs(float(regrets.min(axis=1).mean()))
    return InformationValue(value, float(error_of_mean(draws, gains)), evpi, float((chosen > 0).mean()), about)


def _scalars(draws: Posterior, name: str) -> HostArray:
    site = name if name in draws.names else name.rpartition("[")[0] or name
    flat = draws[site].reshape(draws.count, -1).astype(float)
    if site == name:
        return flat
    elements = [element_name(site, index) for index in np.ndindex(draws[site].shape[1:])]
    if (wanted := site + name.removeprefix(site).replace(" ", "")) not in elements:
        raise ModelError(f"about= names {name!r}, and {site!r} has the shape {draws[site].shape[1:]}.")
    return flat[:, [elements.index(wanted)]]

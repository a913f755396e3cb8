"""What is read from a run's draws, in the same way for every engine: its speed, and whether it agrees with another."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import norm

from bayesdsl.results.diagnostics import effective_size
from benchmarks.speed.jobs import Run

ENOUGH_ESS = 1000
FALSE_ALARM = 1e-4  # the chance that two sound, well-mixed runs are said to disagree


@dataclass(frozen=True)
class Speed:
    draws: int
    seconds: dict[str, float]
    ess: float
    slowest: str
    """The scalar with the least ESS."""
    notes: list[str]

    @property
    def rate(self) -> float:
        """The measure: least ESS a second of warm-up and sampling."""
        return self.ess / (self.seconds["warmup"] + self.seconds["sample"])

    @property
    def seconds_to_enough(self) -> float:
        return self.seconds["compile"] + self.seconds["warmup"] + self.seconds["sample"] * ENOUGH_ESS / self.ess


@dataclass(frozen=True)
class Agreement:
    scalar: str
    """The one whose means are furthest apart."""
    z: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.z <= self.limit


def summarise(draws: dict[str, np.ndarray]) -> pd.DataFrame:
    """The mean, sd and ESS of each scalar.

    A scalar that never moved, such as an effect that was never switched on, is given the least ESS of the others.
    """
    frames = []
    for name, values in draws.items():
        labels = scalar_labels(name, values.shape[1:])
        flat = values.reshape(len(values), -1)
        frames.append(
            pd.DataFrame({"mean": flat.mean(0), "sd": flat.std(0), "ess": effective_size(flat[None])}, labels)
        )
    return joined(frames)


def scalar_labels(name: str, shape: tuple[int, ...]) -> list[str]:
    return [name + (str(list(at)) if at else "") for at in np.ndindex(shape)]


def joined(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """One summary from those of the sites, with an ESS for each scalar that has none of its own."""
    summary = pd.concat(frames)
    summary["moved"] = summary["ess"].notna()
    return summary.fillna({"ess": summary["ess"].min() if summary["moved"].any() else 1.0})


def speed(run: Run, summary: pd.DataFrame) -> Speed:
    slowest = summary.sort_values(["ess", "moved"], ascending=[True, False]).iloc[0]
    draws = len(next(iter(run.draws.values())))
    return Speed(draws, run.seconds, float(slowest["ess"]), str(slowest.name), run.notes)


def agreement(ours: pd.DataFrame, theirs: pd.DataFrame) -> Agreement:
    """Compare the means of the scalars that both summaries hold, in Monte Carlo errors of their difference."""
    ours, theirs = ours.align(theirs, join="inner", axis=0)
    # A short run that missed a rare event understates the spread, so the larger sd serves for both.
    error = np.maximum(ours["sd"], theirs["sd"]) * np.sqrt(1 / ours["ess"] + 1 / theirs["ess"])
    gap = (ours["mean"] - theirs["mean"]).abs()
    z = (gap / error).mask(gap == 0, 0.0).fillna(np.inf)
    return Agreement(str(z.idxmax()), float(z.max()), float(norm.isf(FALSE_ALARM / (2 * len(z)))))


def in_order(draws: dict[str, np.ndarray], by: str) -> dict[str, np.ndarray]:
    """A mixture's draws, with the components renumbered so that the site `by` increases."""
    order = np.argsort(draws[by], axis=-1)
    return {name: np.take_along_axis(values, order, axis=-1) for name, values in draws.items()}

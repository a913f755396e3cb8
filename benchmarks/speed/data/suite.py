"""Data of the seven suite models. diamonds, radon and wells are real sets, or generated in their likeness."""

from pathlib import Path

import numpy as np
from numpy.random import Generator
from scipy.special import expit

from benchmarks.posteriordb import read
from benchmarks.speed.jobs import Data

# British coal-mining disasters in each year from 1851 (Jarrett 1979), a decade to a word.
_DISASTERS = (
    "4540143406 3340263354 5314415534 2522342132 2111130010 1100310322 "
    "0111010100 0210001102 3311211112 4200140001 0000010010 1"
)


def pumps(_: Generator) -> Data:
    """Failures of ten pumps, and their thousands of hours in use (Gaver and O'Muircheartaigh 1987)."""
    return {
        "hours": np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5]),
        "y": np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22]),
    }


def coal(_: Generator) -> Data:
    return {"y": np.array([int(digit) for digit in _DISASTERS.replace(" ", "")])}


def diamonds(rng: Generator) -> Data:
    """Columns that range from independent to nearly collinear, as the real set's sizes and their products do."""
    rows, columns = 5000, 24
    variances = np.r_[7.0, np.geomspace(2, 0.15, columns - 6), np.geomspace(1e-2, 2e-5, 5)]
    rotation, _ = np.linalg.qr(rng.normal(size=(columns, columns)))
    X = 0.4 * rng.normal(size=(rows, columns)) * np.sqrt(variances) @ rotation
    return {"X": X - X.mean(0), "y": rng.normal(7.8 + X @ rng.normal(0, 0.5, columns), 0.12)}


def radon(rng: Generator) -> Data:
    """Counties that hold from one house to several hundred."""
    rows, counties = 12_573, 386
    sizes = rng.lognormal(0, 1.3, counties)
    county = np.sort(np.r_[np.arange(counties), rng.choice(counties, rows - counties, p=sizes / sizes.sum())])
    floor = rng.binomial(1, 0.33, rows).astype(float)
    a, b = rng.normal(1.0, 0.6, counties), rng.normal(-0.3, 0.2, counties)
    return {"county": county, "counties": counties, "floor": floor, "y": rng.normal(a[county] + b[county] * floor, 0.9)}


def mixture(rng: Generator, rows: int = 10_000) -> Data:
    means, spreads = np.array([-4.0, 0.0, 5.0]), np.array([1.0, 0.8, 1.5])
    label = rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    return {"y": rng.normal(means[label], spreads[label])}


def spikeslab(rng: Generator) -> Data:
    """Six of a hundred predictors matter, and the weakest of them is in doubt."""
    X = rng.normal(size=(500, 100))
    return {"X": X, "y": rng.normal(X[:, :6] @ [1.0, -0.7, 0.5, 0.3, -0.2, 0.15])}


def wells(rng: Generator) -> Data:
    """Skewed positive columns, not centred, so that the coefficients are correlated."""
    rows = 3020
    distance, arsenic, schooling = rng.gamma(1.6, 30, rows), 0.5 + rng.exponential(1.15, rows), rng.poisson(4.8, rows)
    X = _wells_design(distance, arsenic, schooling)
    return {"X": X, "y": rng.binomial(1, expit(X @ [-0.2, -0.9, 0.47, 0.17]))}


def real_diamonds(folder: Path) -> Data:
    table = read(folder, "diamonds")
    X = table["X"][:, 1:]
    return {"X": X - X.mean(0), "y": table["Y"]}


def real_radon(folder: Path) -> Data:
    table = read(folder, "radon_all")
    return {
        "county": table["county_idx"] - 1,
        "counties": int(table["county_idx"].max()),
        "floor": table["floor_measure"].astype(float),
        "y": table["log_radon"],
    }


def real_wells(folder: Path) -> Data:
    table = read(folder, "wells_data")
    return {"X": _wells_design(table["dist"], table["arsenic"], table["educ"]), "y": table["switched"]}


def _wells_design(distance: np.ndarray, arsenic: np.ndarray, schooling: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(distance)), distance / 100, arsenic, schooling / 4])

"""What is run: each model's data, its target, and how many draws each engine takes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.speed.data import suite, unchanged
from benchmarks.speed.jobs import FEWEST_DRAWS, Data, Job

OURS = "bayesdsl"
PEERS = ("numpyro", "nutpie", "pymc", "jags")
TITLES = {OURS: "bayesdsl", "numpyro": "NumPyro", "nutpie": "nutpie", "pymc": "PyMC", "jags": "JAGS"}
PEER_WARMUP = {"numpyro": 500, "nutpie": 400, "pymc": 500, "jags": 250}


@dataclass(frozen=True)
class Case:
    make_data: Callable[[np.random.Generator], Data]
    """It has the name of the model."""
    about: str
    target: float | None
    """The least ratio to the best peer that bayesdsl should reach."""
    draws: dict[str, int]
    """By engine: enough that sampling outweighs warm-up. A peer that is unfit for the model is left out."""
    credit: str = "generated"
    read_real_data: Callable[[Path], Data] | None = None
    stored: tuple[str, ...] | None = None
    correlated: bool = False
    ordered_by: str | None = None
    """The site whose order names the components of a mixture, since each chain may number them differently."""

    @property
    def name(self) -> str:
        return self.make_data.__name__

    def data(self, folder: Path | None = None) -> tuple[Data, str]:
        """The data, and where they come from."""
        if folder and self.read_real_data:
            return self.read_real_data(folder), "posteriordb"
        return self.make_data(np.random.default_rng(0)), self.credit

    def job(self, engine: str, scale: float = 1.0, seed: int = 0) -> Job:
        draws = max(FEWEST_DRAWS, round(scale * self.draws[engine]))
        return Job(engine, self.name, draws, PEER_WARMUP.get(engine), self.stored, self.correlated, seed)


def _unchanged(make_data: Callable, about: str, target: float | None = None, draws: int = 20_000) -> Case:
    return Case(make_data, about, target, {OURS: draws, "numpyro": 4000})


_SUITE = [
    Case(
        suite.pumps,
        "Gamma-Poisson hierarchy, 10 rows",
        target=1,
        draws={OURS: 200_000, "numpyro": 50_000, "nutpie": 50_000, "jags": 50_000},
        credit="Gaver and O'Muircheartaigh 1987",
    ),
    Case(
        suite.coal,
        "Poisson change point, 111 rows",
        target=10,
        draws={OURS: 200_000, "numpyro": 20_000, "pymc": 10_000, "jags": 5000},
        credit="Jarrett 1979",
    ),
    Case(
        suite.diamonds,
        "Gaussian regression, 5,000 x 24, correlated",
        target=30,
        draws={OURS: 200_000, "numpyro": 4000, "nutpie": 4000},
        read_real_data=suite.real_diamonds,
        correlated=True,
    ),
    Case(
        suite.radon,
        "Varying intercepts and slopes, 12,573 rows in 386 groups",
        target=10,
        draws={OURS: 20_000, "numpyro": 2000, "nutpie": 2000, "jags": 1000},
        read_real_data=suite.real_radon,
    ),
    Case(
        suite.mixture,
        "Three Gaussian components, 10,000 rows",
        target=1.5,
        draws={OURS: 5000, "numpyro": 2000, "nutpie": 2000},
        stored=("w", "mu", "tau"),
        ordered_by="mu",
    ),
    Case(
        suite.spikeslab,
        "Variable selection, 500 x 100",
        target=100,
        draws={OURS: 20_000, "numpyro": 2000, "pymc": 2000, "jags": 600},
        stored=("p", "tau", "effect"),
    ),
    Case(
        suite.wells,
        "Logistic regression, 3,020 x 4",
        target=3,
        draws={OURS: 40_000, "numpyro": 4000, "nutpie": 4000},
        read_real_data=suite.real_wells,
        correlated=True,
    ),
]

_WRITTEN_FOR_NUMPYRO = [
    _unchanged(unchanged.shrinkage, "Gaussian regression with a shrinkage scale, 2,000 x 50", 30, draws=100_000),
    _unchanged(unchanged.crossed, "Crossed random effects, 10,000 rows, 200 by 100 levels", 10),
    _unchanged(unchanged.beta_binomial, "Beta-Binomial, 1,000 units", 2, draws=10_000),
    _unchanged(unchanged.poisson, "Poisson regression, 2,000 x 30", 1),
    _unchanged(unchanged.logistic, "Logistic regression, 2,000 x 30", 1),
    _unchanged(unchanged.hier_logistic, "Non-centred logistic regression, 3,000 x 5 in 100 groups", 1, draws=10_000),
    _unchanged(unchanged.hier_poisson, "Centred Poisson regression, 3,000 x 5 in 100 groups", 1, draws=10_000),
    _unchanged(unchanged.robust, "Student-t regression, 1,000 x 8"),
    _unchanged(unchanged.growth, "Logistic growth curve, 200 rows"),
    _unchanged(unchanged.meta_analysis, "Non-centred random-effects meta-analysis, 40 studies"),
    _unchanged(unchanged.item_response, "Two-parameter item response, 200 people by 20 items", draws=5000),
    _unchanged(unchanged.negative_binomial, "Negative binomial regression, 1,000 x 6", draws=10_000),
]

CASES = {case.name: case for case in _SUITE + _WRITTEN_FOR_NUMPYRO}

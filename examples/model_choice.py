"""Which regression do the penguins favour? And why can a vague prior make any effect vanish (Lindley's paradox)?"""

from pathlib import Path

import numpy as np
import pandas as pd

import bayesdsl as bd
from bayesdsl import dist

penguins = pd.read_csv(Path(__file__).parent / "data" / "penguins.csv").dropna()
chinstraps = penguins[penguins["species"] == "Chinstrap"]
measures = chinstraps[["flipper_length_mm", "bill_length_mm", "bill_depth_mm"]]
measures, kg = (measures - measures.mean()) / measures.std(), chinstraps["body_mass_g"] / 1000


@bd.model
def regression(predictors, kg, width=1.0):
    """Each slope has a prior sd of `width` times the noise."""
    variance = bd.sample("variance", dist.InverseGamma(2, 0.1))
    base = bd.sample("base", dist.Normal(4, 3 * variance**0.5))
    slopes = bd.sample("slopes", dist.Normal(0, width * variance**0.5), shape=predictors.shape[1])
    bd.observe("kg", dist.Normal(base + predictors @ slopes, variance**0.5), kg)


models = {
    "flipper": regression(measures[["flipper_length_mm"]], kg),
    "flipper and depth": regression(measures[["flipper_length_mm", "bill_depth_mm"]], kg),
    "all three": regression(measures, kg),
}
table = bd.compare(models, seed=0)
print(table[["log_evidence", "probability", "bic", "elpd_loo"]].round(2))

print("\nThe factor for no effect of bill length, as its prior widens. The data stay the same.")
factors = {}
for width in np.logspace(0, 6, 4):
    m = regression(measures[["bill_length_mm"]], kg, width)
    factors[width] = bd.bayes_factor(bd.fix(m, slopes=0), against=m).value
    print(f"{width:>9,.0f}  {factors[width]:.3g}")

"""How much water will the Nile bring in the next ten years, and how likely is a very dry one?

The data are Cobb's (1978), to 1970: see data/README.md. This writes forecast.png to the current folder.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import bayesdsl as bd
from bayesdsl import dist

nile = pd.read_csv(Path(__file__).parent / "data" / "nile.csv")


@bd.model
def river(years, flow=None):
    """The level wanders, and each year's flow scatters about it."""
    drift = bd.sample("drift", dist.HalfNormal(100))
    scatter = bd.sample("scatter", dist.HalfNormal(300))
    level = bd.sample("level", dist.Markov(dist.Normal(1000, 300), lambda last: dist.Normal(last, drift), years))
    bd.observe("flow", dist.Normal(level, scatter), flow)


fit = bd.fit(river(len(nile), nile["flow"]), seed=0)
years = np.arange(1871, 1981)
predicted = bd.predict(river(len(years)), fit, seed=0)  # a longer chain goes on from the fitted one
ahead = predicted["flow"][..., len(nile) :]
print(bd.interval(ahead, prob=0.9).to_frame().set_axis(years[len(nile) :]).round().to_string(), end="\n\n")
print("The chance of a year below 600 among them:", bd.estimate((ahead < 600).any(ahead.dims[-1])), sep="\n")
bd.plot.predictive(predicted, fit, x=pd.Series(years, name="year")).savefig("forecast.png")

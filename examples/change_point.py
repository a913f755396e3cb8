"""When did Britain's coal mines become safer, and by how much?

The data are Jarrett's (1979): see data/README.md. This writes change_point.png to the current folder.
"""

from pathlib import Path

import jax.numpy as jnp
import pandas as pd

import bayesdsl as bd
from bayesdsl import dist

coal = pd.read_csv(Path(__file__).parent / "data" / "coal.csv")


@bd.model
def mines(year, disasters):
    change = bd.sample("change", dist.DiscreteUniform(1852, 1961))  # the first year at the new rate
    before = bd.sample("before", dist.Gamma(1, 0.5))
    after = bd.sample("after", dist.Gamma(1, 0.5))
    bd.deterministic("ratio", after / before)
    bd.observe("disasters", dist.Poisson(jnp.where(year < change, before, after)), disasters)


m = mines(coal["year"], coal["disasters"])
fit = bd.fit(m, seed=0, ess=4000)
print(bd.plan(m), end="\n\n")
print("The likeliest first year of the new rate:", bd.estimate(fit["change"], bd.loss.ZeroOne()), sep="\n")
print(bd.hpd(fit["change"]), end="\n\n")
print("The new rate as a share of the old:", bd.hpd(fit["ratio"]), sep="\n")
bd.plot.posterior(fit, names=["change", "ratio"]).savefig("change_point.png")

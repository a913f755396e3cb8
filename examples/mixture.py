"""Without the labels, how many kinds of penguin do the lengths of their flippers show?

The data are Dr. Kristen Gorman's: see data/README.md. This writes mixture.png to the current folder.
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd

import bayesdsl as bd
from bayesdsl import dist

birds = pd.read_csv(Path(__file__).parent / "data" / "penguins.csv").dropna(subset="flipper_length_mm")
birds = birds[birds["year"] == 2009]
ROOM = 5  # components on offer; a Dirichlet prior with small weights leaves empty those that are not needed


@bd.model
def flippers(mm):
    share = bd.sample("share", dist.Dirichlet(np.full(ROOM, 0.05)))
    mean = bd.sample("mean", dist.Normal(200, 20), shape=ROOM)
    variance = bd.sample("variance", dist.InverseGamma(2, 50))
    kind = bd.sample("kind", dist.Categorical(share), shape=len(mm))
    bd.observe("mm", dist.Normal(mean[kind], variance**0.5), mm)
    bd.deterministic("kinds", (kind[:, None] == np.arange(ROOM)).any(axis=0).sum())
    bd.deterministic("share of long kinds", jnp.sum(share * (mean > 207)))


# The components may swap places, so keep only what does not depend on their order.
fit = bd.fit(flippers(birds["flipper_length_mm"]), seed=0, keep=["kinds", "share of long kinds"])
print(fit, end="\n\n")
print(fit["kinds"].to_series().value_counts(normalize=True).sort_index().round(2).to_string(), end="\n\n")
print("The share of birds in kinds whose flippers average over 207 mm:", bd.hpd(fit["share of long kinds"]), sep="\n")
print(f"The labels say that {(birds['species'] == 'Gentoo').mean():.2f} are Gentoos.")
bd.plot.posterior(fit).savefig("mixture.png")

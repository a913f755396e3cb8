"""How much longer does a remission of leukaemia last on 6-mercaptopurine, when some had not ended by the last visit?

The data are the 42 children of Freireich and others (1963), Blood 21, as listed by Gehan (1965).
This writes survival.png to the current folder.
"""

import jax.numpy as jnp
import numpy as np
import pandas as pd

import bayesdsl as bd
from bayesdsl import dist

placebo = [1, 1, 2, 2, 3, 4, 4, 5, 5, 8, 8, 8, 8, 11, 11, 12, 12, 15, 17, 22, 23]  # weeks to relapse
treated = [6, 6, 6, 7, 10, 13, 16, 22, 23]
still_well = [6, 9, 10, 11, 17, 19, 20, 25, 32, 32, 34, 35]  # treated too: weeks to the last visit
children = pd.concat(
    [
        pd.DataFrame({"arm": "placebo", "relapse": placebo}),
        pd.DataFrame({"arm": "6-MP", "relapse": treated}),
        pd.DataFrame({"arm": "6-MP", "last_visit": still_well}),
    ],
    ignore_index=True,
)


@bd.model
def remission(children):
    arm = bd.index("arm", children["arm"], levels=["placebo", "6-MP"])
    scale = bd.sample("scale", dist.LogNormal(3, 1.5), dims="arm")
    shape = bd.sample("shape", dist.LogNormal(0, 0.5))
    bd.deterministic("median weeks", scale * np.log(2) ** (1 / shape), dims="arm")
    bd.deterministic("times longer", scale[1] / scale[0])
    bd.deterministic("well at half a year", jnp.exp(-((26 / scale) ** shape)), dims="arm")
    weeks = dist.Weibull(scale[arm], shape)
    bd.observe("relapse", weeks, children["relapse"], censored=(children["last_visit"], None))


m = remission(children)
fit = bd.fit(m, seed=0)
print(fit.summary().round(2).to_string(), end="\n\n")
print("How many times longer a remission lasts on the drug:", bd.hpd(fit["times longer"]), sep="\n")
bd.plot.survival(m, fit, by="arm").savefig("survival.png")

"""How often does each pump fail, and what rate should we plan for?

The data are ten pumps of the Farley 1 nuclear plant, from Gaver and O'Muircheartaigh (1987), Technometrics 29.
"""

import bayesdsl as bd
from bayesdsl import dist

hours = [94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5]  # in thousands
failures = [5, 1, 5, 14, 3, 19, 1, 1, 4, 22]


@bd.model
def pumps(hours, failures):
    alpha = bd.sample("alpha", dist.Exponential(1.0))
    beta = bd.sample("beta", dist.Gamma(0.1, 1.0))
    rate = bd.sample("rate", dist.Gamma(alpha, beta), shape=len(hours), dims="pump")
    bd.observe("failures", dist.Poisson(rate * hours), failures, dims="pump")


m = pumps(hours, failures)
print(bd.plan(m), end="\n\n")

fit = bd.fit(m, seed=0)
print(fit, end="\n\n")
print(fit.summary().round(3).to_string(), end="\n\n")

print("The rate to plan for, if too low a figure costs three times as much as too high a one:")
print(bd.estimate(fit["rate"], bd.loss.Linear(under=3, over=1)), end="\n\n")
print(bd.hpd(fit["alpha"], prob=0.95))

"""How fast does the risk fall with n? As 1/n in a regular model, but as 1/n² where the support moves."""

from matplotlib.figure import Figure

import bayesdsl as bd
from bayesdsl import dist


@bd.model
def sample_of(family, n):
    theta = bd.sample("theta", dist.LogFlat())
    bd.observe("x", family(theta), shape=n)


# Each family, with the posterior mean of theta under the prior 1 / theta.
cases = {
    "Exponential with mean theta": (lambda theta: dist.Exponential(1 / theta), lambda x: x.sum() / (len(x) - 1)),
    "Uniform(0, theta)": (lambda theta: dist.Uniform(0.0, theta), lambda x: x.max() * len(x) / (len(x) - 1)),
}
sizes = [5, 20, 80]
figure = Figure(layout="constrained")
ax = figure.subplots(subplot_kw={"xscale": "log", "yscale": "log", "xlabel": "n", "ylabel": "risk at theta = 1"})
for label, (family, posterior_mean) in cases.items():
    estimators = {label: lambda data, rule=posterior_mean: rule(data["x"])}
    risks = [
        bd.risk(sample_of(family, n), estimators, bd.loss.Quadratic(), target="theta", at={"theta": [1]}, seed=0)
        for n in sizes
    ]
    ax.plot(sizes, [each.risk.item() for each in risks], "o-", label=label)
    print(f"{label}:", ", ".join(f"{each.risk.item():.2g} at n = {n}" for n, each in zip(sizes, risks, strict=True)))
ax.legend()
figure.savefig("risk_against_n.png")

"""To estimate a normal variance, should the sum of squares be divided by n - 1, n or n + 1?"""

import jax.numpy as jnp

import bayesdsl as bd
from bayesdsl import dist

N = 10


@bd.model
def normal():
    mean = bd.sample("mean", dist.Flat())
    variance = bd.sample("variance", dist.LogFlat())
    bd.observe("x", dist.Normal(mean, jnp.sqrt(variance)), shape=N)


estimators = {
    "n - 1": lambda data: data["x"].var(ddof=1),
    "n": lambda data: data["x"].var(ddof=0),
    "n + 1": lambda data: data["x"].var(ddof=-1),
}
at = {"mean": [0], "variance": [0.5, 1, 2, 3, 4]}
result = bd.risk(normal(), estimators, bd.loss.Quadratic(), target="variance", at=at, seed=0)

print(result)
print("n dominates the unbiased n - 1:", result.dominates("n", "n - 1"))
print("n + 1 dominates n:", result.dominates("n + 1", "n"))
bd.plot.risk(result).savefig("variance_estimators.png")

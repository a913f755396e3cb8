"""Ten unrelated means are each measured once. Can anything beat the measurements themselves?"""

import jax.numpy as jnp
import numpy as np

import bayesdsl as bd
from bayesdsl import dist

P = 10


@bd.model
def means():
    theta = bd.sample("theta", dist.Flat(), shape=P)
    bd.observe("x", dist.Normal(theta, 1.0))


def shrinkage(x):
    return 1 - (P - 2) / jnp.sum(x**2)


estimators = {
    "measurements": lambda data: data["x"],
    "James-Stein": lambda data: shrinkage(data["x"]) * data["x"],
    "positive part": lambda data: jnp.maximum(shrinkage(data["x"]), 0) * data["x"],
}
lengths = np.linspace(0, 10, 11)  # the risks depend on theta only through its length
at = {"theta": np.outer(lengths, np.eye(P)[0])}
result = bd.risk(means(), estimators, bd.loss.Quadratic(), target="theta", at=at, seed=0)

print(result.risk.to_pandas().round(2).to_string())
print("James-Stein dominates the measurements:", result.dominates("James-Stein", "measurements"))
print("Its positive part dominates it in turn:", result.dominates("positive part", "James-Stein"))
bd.plot.risk(result, x=lengths, xlabel="length of theta").savefig("james_stein.png")

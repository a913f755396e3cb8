"""Whatever the planner calls exact agrees with the joint density, on models put together from the language's idioms."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.graph.evaluate import evaluate_on_host as evaluate
from bayesdsl.kernels.discrete_gibbs import Enumerate
from bayesdsl.kernels.gibbs import ConjugateDraw, GaussianDraw
from bayesdsl.kernels.protocol import InOrder
from bayesdsl.numerics.arrays import float64
from bayesdsl.program.conditionals.enumeration import CANDIDATE, CHOSEN
from bayesdsl.program.conditionals.gaussian import NOISE
from bayesdsl.program.moves import POSITION

SIZE, ROWS = 3, 30
GROUP = np.arange(ROWS) * 7 % SIZE
X = np.cos(np.arange(ROWS * SIZE) ** 2).reshape(ROWS, SIZE)
HOURS = 0.5 + np.arange(ROWS) % 4
FLAG = np.arange(ROWS) % 3 == 0

# Each turns a site of SIZE elements into ROWS values, given the other sites.
READS = {
    "first": lambda v, s: jnp.full(ROWS, v[0]),
    "group": lambda v, s: v[GROUP],
    "one-hot": lambda v, s: np.eye(SIZE)[GROUP] @ v,
    "label": lambda v, s: v[s["z"]],
    "tile": lambda v, s: jnp.tile(v[::-1], ROWS // SIZE),
    "flag": lambda v, s: jnp.where(FLAG, v[0], v[2]),
    "flag by sums": lambda v, s: FLAG * v[0] + (1 - FLAG) * v[1],
    "switch": lambda v, s: jnp.where(np.arange(ROWS) < s["k"], v[0], v[1]),
    "partly": lambda v, s: jnp.where(s["z"] > 0, v[GROUP], 0.5),
    "set": lambda v, s: jnp.full(ROWS, 0.5).at[:SIZE].set(v),
    "mean": lambda v, s: jnp.full(ROWS, v.mean()),
    "neighbours": lambda v, s: ((v + jnp.roll(v, 1)) / 2)[GROUP],
}
REAL = {
    "same": lambda v, s: v,
    "shifted": lambda v, s: 3 - 2 * v,
    "times data": lambda v, s: v * HOURS,
    "times a site": lambda v, s: v * s["scale"][0],
    "plus a design": lambda v, s: v + X @ s["other"],
    "plus a sum": lambda v, s: v + (X * s["other"]).sum(-1),
    "times the other": lambda v, s: v * s["other"][GROUP],
    "running": lambda v, s: jnp.cumsum(v) / 9,
    "square": lambda v, s: v**2,
    "absolute": lambda v, s: jnp.sqrt(v**2),
    "positive part": lambda v, s: jnp.maximum(v, 0),
}
POSITIVE = {
    "same": lambda v, s: v,
    "times data": lambda v, s: v * HOURS,
    "root": lambda v, s: jnp.sqrt(v),
    "inverse root": lambda v, s: (v * HOURS) ** -0.5,
    "root of inverse": lambda v, s: jnp.sqrt(1 / v),
    "inverse": lambda v, s: HOURS / v,
    "twice": lambda v, s: v + v,
    "own ratio": lambda v, s: v * v / v,
    "times a site": lambda v, s: v * jnp.exp(s["other"][0] / 9),
    "offset": lambda v, s: v + FLAG,
    "floor": lambda v, s: jnp.maximum(v, 0.01),
}
CHANCE = {
    "same": lambda v, s: v,
    "complement": lambda v, s: 1 - v,
    "either": lambda v, s: jnp.where(FLAG, v, 1 - v),
    "halved": lambda v, s: v / 2,
    "square": lambda v, s: v * v,
}
SCALE_PRIORS = [dist.Gamma(2.0, 1.0), dist.InverseGamma(3.0, 2.0), dist.Exponential(1.0), dist.HalfNormal(1.0)]


def uses(site, forms):
    def use(read, form):
        return lambda s: forms[form](READS[read](s[site], s), s)

    return st.builds(use, st.sampled_from(list(READS)), st.sampled_from(list(forms)))


means, scales, chances = uses("mean", REAL), uses("scale", POSITIVE), uses("chance", CHANCE)
COUNTS, AMOUNTS = np.arange(ROWS) * 5 % 4, 0.2 + np.abs(X[:, 0])
children = st.one_of(
    st.builds(lambda m: lambda s: (dist.Normal(m(s), HOURS), AMOUNTS), means),
    st.builds(lambda m, sd: lambda s: (dist.Normal(m(s), sd(s)), AMOUNTS), means, scales),
    st.builds(lambda m, sd: lambda s: (dist.LogNormal(m(s), sd(s)), AMOUNTS), means, scales),
    st.builds(lambda m, sd: lambda s: (dist.Laplace(m(s), sd(s)), AMOUNTS), means, scales),
    st.builds(lambda r: lambda s: (dist.Poisson(r(s)), COUNTS), scales),
    st.builds(lambda r: lambda s: (dist.Gamma(2.5, r(s)), AMOUNTS), scales),
    st.builds(lambda r: lambda s: (dist.Gamma(r(s), 2.5), AMOUNTS), scales),
    st.builds(lambda p: lambda s: (dist.Binomial(4, p(s)), COUNTS), chances),
    st.builds(lambda p: lambda s: (dist.Geometric(p(s)), COUNTS), chances),
)


def assembled(scale_prior, children, masked):
    sites = {
        "scale": bd.sample("scale", scale_prior, shape=SIZE),
        "other": bd.sample("other", dist.Normal(0.0, 2.0), shape=SIZE),
        "chance": bd.sample("chance", dist.Beta(2.0, 3.0), shape=SIZE),
        "k": bd.sample("k", dist.DiscreteUniform(2, 20)),
    }
    sites["mean"] = bd.sample("mean", dist.Normal(sites["other"][0], 1.5), shape=SIZE)
    sites["z"] = bd.sample("z", dist.Categorical(bd.sample("weight", dist.Dirichlet(np.ones(SIZE)))), shape=ROWS)
    for number, child in enumerate(children):
        distribution, data = child(sites)
        bd.observe(f"y{number}", distribution.mask(~FLAG) if masked and not number else distribution, data)


def far_point(rng):
    return {
        "scale": np.exp(rng.normal(0, 3, SIZE)),
        "other": rng.normal(0, 10, SIZE),
        "chance": rng.uniform(0.001, 0.999, SIZE),
        "k": rng.integers(2, 21),
        "mean": rng.normal(0, 30, SIZE),
        "weight": rng.dirichlet(np.ones(SIZE)),
        "z": rng.integers(0, SIZE, ROWS),
    }


def leaves(kernel):
    return [leaf for inner in kernel.kernels for leaf in leaves(inner)] if isinstance(kernel, InOrder) else [kernel]


def claim(kernel, here, there, rng):
    """Two points, and the difference in log density that the kernel takes there to be between them."""
    if isinstance(kernel, ConjugateDraw):
        name, density = kernel.conditional.site.name, kernel.conditional.log_density()
        moved = here | {name: there[name]}
        return here, moved, evaluate([density], moved)[0].sum() - evaluate([density], here)[0].sum()
    if isinstance(kernel, GaussianDraw):
        noises = rng.normal(size=(2, kernel.block.size))
        drawn = [evaluate(list(kernel.block.drawn.values()), here | {NOISE: noise}) for noise in noises]
        first, second = (here | dict(zip(kernel.block.drawn, each, strict=True)) for each in drawn)
        return first, second, (noises[0] @ noises[0] - noises[1] @ noises[1]) / 2
    choice, here = kernel.choice, here | {POSITION: rng.integers(kernel.choice.repeats)}
    table = np.stack([evaluate([choice.density], here | {CANDIDATE: state})[0] for state in range(choice.states)])
    if choice.table is not None:
        table = evaluate([choice.table], here)[0][:, None]
    chosen = np.argmax(np.isfinite(table) + rng.uniform(size=(2, *table.shape)), axis=1)
    drawn = [evaluate(list(choice.results.values()), here | {CHOSEN: each}) for each in chosen]
    first, second = (
        {name: here[name] for name in there} | dict(zip(choice.results, each, strict=True)) for each in drawn
    )
    return first, second, np.diff(np.take_along_axis(np.asarray(table), chosen, axis=0).sum(axis=1))[0]


@pytest.mark.slow
@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(SCALE_PRIORS), st.lists(children, min_size=1, max_size=2), st.booleans())
def test_exact_steps_agree_with_the_joint_density(scale_prior, children, masked):
    model = bd.model(assembled)(scale_prior, tuple(children), masked)
    plan, rng = bd.plan(model), np.random.default_rng(0)
    assert "numerical check" not in repr(plan), "the proof must stand without its safety net"
    forward = [step.sites[0] for step in plan.steps if step.reason == "no data depend on it"]
    kernels = [leaf for step in plan.steps if step.exact for leaf in leaves(step.transition)]
    with float64():
        joint = [factor.terms for name, factor in model.statements.factors.items() if name not in forward]
        for kernel in kernels:
            if isinstance(kernel, ConjugateDraw | GaussianDraw | Enumerate):
                event(type(kernel).__name__)
                first, second, claimed = claim(kernel, far_point(rng), far_point(rng), rng)
                before, after = (np.concatenate(evaluate(joint, at), axis=None) for at in (first, second))
                assert abs((after - before).sum() - claimed) <= 1e-6 + 1e-10 * np.abs([before, after]).sum()

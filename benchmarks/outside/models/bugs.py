"""The classic BUGS examples of Spiegelhalter, Thomas, Best and Gilks. Arguments are the keys of a data file."""

import jax
import jax.numpy as jnp
import numpy as np

import bayesdsl as bd
from bayesdsl import dist


def normal(name, precision, shape=None):
    """A vague prior about zero, given by its precision as BUGS has it."""
    return bd.sample(name, dist.Normal(0.0, precision**-0.5), shape=shape)


def sd(name, shape=None, vagueness=1e-3):
    """A standard deviation, with BUGS's usual Gamma prior on the precision."""
    return bd.deterministic(name, bd.sample(f"tau_{name}", dist.Gamma(vagueness, vagueness), shape=shape) ** -0.5)


def air(y, n, Z, alpha, beta, sigma2):
    theta = normal("theta", 1e-3, 2)
    exposure = bd.sample("exposure", dist.Normal(alpha + beta * Z, np.sqrt(sigma2)))
    bd.observe("y", dist.Binomial(n, logits=theta[0] + theta[1] * (exposure - exposure.mean())), y)


def asia(asia, dyspnoea, p_smoking, p_tuberculosis, p_lung_cancer, p_bronchitis, p_xray, p_dyspnoea):
    smoker = bd.sample("smoker", dist.Categorical(p_smoking))
    cancer = bd.sample("cancer", dist.Categorical(p_lung_cancer[smoker]))
    bronchitis = bd.sample("bronchitis", dist.Categorical(p_bronchitis[smoker]))
    shadow = jnp.maximum(cancer, bd.sample("tuberculosis", dist.Categorical(p_tuberculosis[asia])))
    bd.sample("xray", dist.Categorical(p_xray[shadow]))
    bd.observe("dyspnoea", dist.Categorical(p_dyspnoea[shadow, bronchitis]), dyspnoea)


def beetles(x, n, r):
    bd.observe("r", dist.Binomial(n, logits=normal("a", 1e-3) + normal("b", 1e-3) * (x - x.mean())), r)


def biops(biopsies, nbiops, prior):
    """A biopsy can understate a patient's grade but not overstate it, so each row of errors has its own length."""
    grades = len(prior)
    p = bd.sample("p", dist.Dirichlet(np.ones(grades)))
    table = jnp.eye(grades)
    for k in range(1, grades):
        table = table.at[k, : k + 1].set(bd.sample(f"reading{k}", dist.Dirichlet(prior[k, : k + 1])))
    bd.deterministic("reading", table)
    grade = bd.sample("grade", dist.Categorical(p), shape=len(biopsies))
    bd.observe("biopsies", dist.Multinomial(nbiops, table[grade]), biopsies)


def birats(x, Y):
    lines = bd.sample("lines", dist.Normal(normal("mu", 1e-5, 2), sd("spread", 2)), shape=(len(Y), 2))
    bd.observe("Y", dist.Normal(lines[:, :1] + lines[:, 1:] * (x - x.mean()), sd("sigma")), Y)


def bones(delta, gamma, ncat, grade):
    age = normal("age", 1e-3, len(grade))
    past = jax.nn.sigmoid(delta[:, None] * (age[:, None, None] - np.nan_to_num(gamma)))
    past = jnp.where(np.arange(1, gamma.shape[1] + 1) < ncat[:, None], past, 0.0)
    bd.observe("grade", dist.Categorical(-jnp.diff(past, prepend=1.0, append=0.0)), grade, missing="impute")


def cervix(x, d, w):
    q, phi = bd.sample("q", dist.Uniform(0, 1)), bd.sample("phi", dist.Uniform(0, 1), shape=(2, 2))
    exposed = bd.observe("x", dist.Bernoulli(q), x, missing="impute")
    bd.observe("d", dist.Bernoulli(logits=normal("a", 1e-5) + normal("b", 1e-5) * exposed), d)
    bd.observe("w", dist.Bernoulli(phi[exposed, d]), w)


def dyes(y):
    batch = bd.sample("batch", dist.Normal(normal("mu", 1e-10), sd("between")), shape=len(y))
    bd.observe("y", dist.Normal(batch[:, None], sd("within")), y)


def epil(y, Base, Trt, Age, V4):
    level = np.log(Base / 4)
    b = normal("b", 1e-4, 6)
    frailty = bd.sample("frailty", dist.Normal(0, sd("sigma")), shape=len(y))
    patient = b[0] + b[1] * level + b[2] * Trt + b[3] * Trt * level + b[4] * np.log(Age) + frailty
    bd.observe("y", dist.Poisson(jnp.exp(patient[:, None] + b[5] * V4)), y)


def eyes(y):
    p = bd.sample("p", dist.Dirichlet(np.ones(2)))
    low, gap = normal("low", 1e-6), bd.sample("gap", dist.HalfNormal(1000.0))
    high = bd.sample("high", dist.Categorical(p), shape=len(y))
    bd.factor("both in use", jnp.where((high.sum() > 0) & (high.sum() < len(y)), 0.0, -jnp.inf))
    bd.observe("y", dist.Normal(jnp.stack([low, low + gap])[high], sd("sigma", vagueness=0.01)), y)


def hearts(y, t):
    cured = bd.sample("cured", dist.Bernoulli(logits=normal("delta", 1e-4)), shape=len(y))
    bd.observe("y", dist.Binomial(t, jnp.where(cured, 0.0, jax.nn.sigmoid(normal("alpha", 1e-4)))), y)


def ice(cases, pyr, age, year):
    sigma = bd.sample("sigma", dist.Uniform(0, 1))
    by_age = jnp.pad(normal("by_age", 1e-6, int(age.max())), (1, 0))
    cohort = bd.sample("cohort", dist.Flat(), shape=int(year.max()) + 1)
    bd.factor("start", dist.Normal(0, 1000 * sigma).log_prob(cohort[:2]).sum())
    bd.factor("smoothness", dist.Normal(0, sigma).log_prob(jnp.diff(cohort, 2)).sum())
    bd.deterministic("log_risk", cohort - cohort[4])
    bd.observe("cases", dist.Poisson(pyr * jnp.exp(by_age[age] + cohort[year])), cases)


def inhaler(response, group, treat, period, carry):
    b = normal("b", 1e-6, 3)
    cuts = bd.sample("cuts", dist.Ordered(dist.Normal(0, 1000), 3))
    patient = bd.sample("patient", dist.Normal(0, sd("sigma")), shape=len(group))
    arm = b[0] * treat / 2 + b[1] * period / 2 + b[2] * carry
    bd.observe("response", dist.OrderedLogistic(-arm[group] - patient[:, None], cuts), response)


def leuk(obs_t, fail, Z, t):
    at_risk = obs_t[:, None] >= t[:-1]
    hazard = bd.sample("hazard", dist.Gamma(1e-4 * np.diff(t), 1e-3))
    rate = at_risk * hazard * jnp.exp(normal("b", 1e-6) * Z)[:, None]
    bd.observe("events", dist.Poisson(rate), fail[:, None] * (at_risk & (obs_t[:, None] < t[1:])))


def line(x, Y):
    bd.observe("Y", dist.Normal(normal("a", 1e-4) + normal("b", 1e-4) * (x - x.mean()), sd("sigma")), Y)


def litters(r, n):
    mu, theta = (bd.sample(name, dist.Uniform(0, 1), shape=len(r)) for name in ("mu", "theta"))
    weight = n.mean(1) ** 2 * theta / (1 - theta)
    population = dist.Beta((weight * mu)[:, None], (weight * (1 - mu))[:, None])
    bd.observe("r", dist.Binomial(n, bd.sample("p", dist.Truncated(population, high=0.9999), shape=r.shape)), r)


def lsat(r):
    difficulty, b = normal("difficulty", 1e-4, r.shape[1]), bd.sample("b", dist.HalfNormal(100.0))
    bd.observe("r", dist.Bernoulli(logits=b * normal("ability", 1.0, len(r))[:, None] - difficulty), r)


def mice(t, last_t, group):
    b, shape = normal("b", 1e-4, int(group.max()) + 1), bd.sample("shape", dist.Gamma(1.0, 1e-4))
    bd.observe("t", dist.Weibull(jnp.exp(-b[group] / shape), shape), t, censored=(last_t, None))


def orange(x, Y):
    tree = jnp.exp(bd.sample("tree", dist.Normal(normal("mu", 1e-4, 3), sd("spread", 3)), shape=(len(Y), 3)))
    limit, start, rate = tree.T[..., None]
    bd.observe("Y", dist.Normal(limit / (1 + (start - 1) * jnp.exp(-rate * x)), sd("sigma")), Y)


PARENTS = {
    "Clare": ("Ann", "Brian"),
    "Diane": ("Ann", "Brian"),
    "Fred": ("Diane", "Eric"),
    "Gene": ("Diane", "Eric"),
    "Ian": ("Clare", "Fred"),
    "Jane": ("Gene", "Henry"),
}


def pigs(p_mendelian, p_recessive):
    """Copies of a recessive gene in a pedigree. Jane is affected, Ian was not examined, and the rest are well."""
    q = bd.sample("q", dist.Uniform(0, 1))
    copies = {founder: bd.sample(founder, dist.Binomial(2, q)) for founder in ("Ann", "Brian", "Eric", "Henry")}
    for child, (one, other) in PARENTS.items():
        copies[child] = bd.sample(child, dist.Categorical(p_mendelian[copies[one], copies[other]]))
    del copies["Ian"]
    affected = np.array([int(pig == "Jane") for pig in copies])
    bd.observe("affected", dist.Categorical(p_recessive[jnp.stack(list(copies.values()))]), affected)


def pump(t, x):
    alpha, beta = bd.sample("alpha", dist.Exponential(1.0)), bd.sample("beta", dist.Gamma(0.1, 1.0))
    bd.observe("x", dist.Poisson(t * bd.sample("rate", dist.Gamma(alpha, beta), shape=len(t))), x)


def rats(x, Y):
    a = bd.sample("a", dist.Normal(normal("a_mean", 1e-4), sd("a_sd")), shape=len(Y))
    b = bd.sample("b", dist.Normal(normal("b_mean", 1e-4), sd("b_sd")), shape=len(Y))
    bd.observe("Y", dist.Normal(a[:, None] + b[:, None] * (x - x.mean()), sd("sigma")), Y)


def seeds(r, n, x1, x2):
    b = normal("b", 1e-6, 4)
    plate = bd.sample("plate", dist.Normal(0, sd("sigma")), shape=len(r))
    bd.observe("r", dist.Binomial(n, logits=b[0] + b[1] * x1 + b[2] * x2 + b[3] * x1 * x2 + plate), r)

"""Posteriors of posteriordb as NumPyro functions, which bayesdsl and NumPyro both run as they are."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from jax.scipy.special import logit
from numpyro import deterministic, factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints


def _vector(name, law, size):
    return sample(name, law.expand([size]).to_event(1))


def _flat(name, size):
    return sample(name, dist.ImproperUniform(constraints.real_vector, (), (size,)))


def _brms_scale(name):
    return sample(name, dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 36.0)))


def _accelerations(curve, mean_parts, log_sd_parts, y):
    """The motorcycle data, with one curve for the mean and another for the logarithm of the sd."""
    mean = sample("a_mean", dist.StudentT(3.0, -13.0, 36.0)) + curve("mean", *mean_parts)
    log_sd = sample("a_sd", dist.StudentT(3.0, 0.0, 10.0)) + curve("sd", *log_sd_parts)
    sample("y", dist.Normal(mean, jnp.exp(log_sd)), obs=y)


def accel_gp(Xgp_1, slambda_1, Xgp_sigma_1, slambda_sigma_1, Y):
    def process(part, basis, frequencies):
        scale, length = _brms_scale(f"scale_{part}"), sample(f"length_{part}", dist.InverseGamma(1.124909, 0.0177))
        root_spectrum = (2 * jnp.pi) ** 0.25 * jnp.sqrt(length) * jnp.exp(-((length * frequencies[:, 0]) ** 2) / 4)
        return basis @ (scale * root_spectrum * _vector(f"raw_{part}", dist.Normal(), len(frequencies)))

    _accelerations(process, (Xgp_1, slambda_1), (Xgp_sigma_1, slambda_sigma_1), Y)


def accel_splines(Xs, Zs_1_1, Xs_sigma, Zs_sigma_1_1, Y):
    def spline(part, line, basis):
        wiggles = _brms_scale(f"scale_{part}") * _vector(f"raw_{part}", dist.Normal(), basis.shape[1])
        return line @ _flat(f"slope_{part}", line.shape[1]) + basis @ wiggles

    _accelerations(spline, (Xs, Zs_1_1), (Xs_sigma, Zs_sigma_1_1), Y)


def arma11(y):
    mu, sigma = sample("mu", dist.Normal(0.0, 10.0)), sample("sigma", dist.HalfCauchy(2.5))
    phi, theta = sample("phi", dist.Normal(0.0, 2.0)), sample("theta", dist.Normal(0.0, 2.0))

    def step(expected, value):
        return mu + phi * value + theta * (value - expected), expected

    sample("y", dist.Normal(jax.lax.scan(step, mu + phi * mu, y)[1], sigma), obs=y)


def bym2_offset_only(node1, node2, E, scaling_factor, y):
    a, sigma = sample("a", dist.Normal()), sample("sigma", dist.HalfNormal())
    rho = sample("rho", dist.Beta(0.5, 0.5))
    own, spatial = _vector("own", dist.Normal(), len(y)), _flat("spatial", len(y))
    factor("icar", -jnp.sum((spatial[node1 - 1] - spatial[node2 - 1]) ** 2) / 2)
    factor("sum to zero", dist.Normal(0.0, 0.001 * len(y)).log_prob(spatial.sum()))
    mixed = jnp.sqrt(1 - rho) * own + jnp.sqrt(rho / scaling_factor) * spatial
    sample("y", dist.Poisson(E * jnp.exp(a + sigma * mixed)), obs=y)


def dogs_hierarchical(y):
    shocked = y.cumsum(1) - y * 1.0
    a, b = sample("a", dist.Uniform()), sample("b", dist.Uniform())
    sample("y", dist.Bernoulli(a**shocked * b ** (jnp.arange(y.shape[1]) - shocked)), obs=y)


def election88_full(black, female, v_prev_full, y, age, edu, age_edu, state, region_full, n_state):
    b = _vector("b", dist.Normal(0.0, 100.0), 5)
    logits = jnp.column_stack([jnp.ones(len(y)), black, female, v_prev_full, black * female]) @ b
    groups = {"age": (age, 4), "edu": (edu, 4), "age_edu": (age_edu, 16), "state": (state, n_state)}
    for name, (level, size) in (groups | {"region": (region_full, 5)}).items():
        logits += _vector(name, dist.Normal(0.0, sample(f"sigma_{name}", dist.Uniform(0.0, 100.0))), size)[level - 1]
    sample("y", dist.Bernoulli(logits=logits), obs=y)


def GLMM_Poisson(year, C):
    a, b = sample("a", dist.Uniform(-20.0, 20.0)), _vector("b", dist.Uniform(-10.0, 10.0), 3)
    noise = _vector("noise", dist.Normal(0.0, sample("sigma", dist.Uniform(0.0, 5.0))), len(year))
    sample("C", dist.Poisson(jnp.exp(a + b[0] * year + b[1] * year**2 + b[2] * year**3 + noise)), obs=C)


def gp_pois_regr(x, k):
    rho, alpha = sample("rho", dist.Gamma(25.0, 4.0)), sample("alpha", dist.HalfNormal(2.0))
    covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * jnp.eye(len(x))
    f = deterministic("f", jnp.linalg.cholesky(covariance) @ _vector("white", dist.Normal(), len(x)))
    sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def hier_2pl(ii, jj, y, I, J):  # noqa: E741
    mu = sample("mu", dist.Normal(0.0, jnp.array([1.0, 5.0])).to_event(1))
    root = _vector("tau", dist.Exponential(0.1), 2)[:, None] * sample("L", dist.LKJCholesky(2, 4.0))
    with plate("items", I):
        item = sample("item", dist.MultivariateNormal(mu, scale_tril=root))
    ability = _vector("ability", dist.Normal(), J)
    sample("y", dist.Bernoulli(logits=jnp.exp(item[:, 0])[ii - 1] * (ability[jj - 1] - item[ii - 1, 1])), obs=y)


def hmm_drive_1(u, v, alpha, tau, rho):
    moves = sample("moves", dist.Dirichlet(alpha * 1.0).to_event(1))
    phi, lam = (sample(name, dist.Normal(jnp.array([0.0, 3.0]), 1.0).to_event(1)) for name in ("phi", "lam"))
    from_any = jnp.vstack([moves, jnp.full(2, 0.5)])  # the last row starts the chain

    def moment(state, seen):
        state = sample("state", dist.Categorical(from_any[state]), infer={"enumerate": "parallel"})
        sample("u", dist.Normal(phi[state], tau), obs=seen[0])
        sample("v", dist.Normal(lam[state], rho), obs=seen[1])
        return state, None

    scan(moment, 2, (u, v))


def irt_2pl(y):
    items, people = y.shape
    sd_a, sd_b, sd_ability = (sample(f"sd_{name}", dist.HalfCauchy(2.0)) for name in ("a", "b", "ability"))
    a = _vector("a", dist.LogNormal(0.0, sd_a), items)
    b = _vector("b", dist.Normal(sample("mean_b", dist.Normal(0.0, 5.0)), sd_b), items)
    ability = _vector("ability", dist.Normal(0.0, sd_ability), people)
    sample("y", dist.Bernoulli(logits=a[:, None] * (ability - b[:, None])), obs=y)


def kilpisjarvi(x, y, pmualpha, psalpha, pmubeta, psbeta):
    a, b = sample("a", dist.Normal(pmualpha, psalpha)), sample("b", dist.Normal(pmubeta, psbeta))
    sigma = sample("sigma", dist.ImproperUniform(constraints.positive, (), ()))
    sample("y", dist.Normal(a + b * x, sigma), obs=y)


def ldaK2(doc, w, M, V):
    topics = sample("topics", dist.Dirichlet(jnp.ones((2, V))).to_event(1))
    shares = sample("shares", dist.Dirichlet(jnp.ones((M, 2))).to_event(1))
    with plate("words", len(w)):
        topic = sample("topic", dist.Categorical(shares[doc - 1]), infer={"enumerate": "parallel"})
        sample("w", dist.Categorical(topics[topic]), obs=w - 1)


def lotka_volterra(ts, y_init, y):
    def change(animals, _, rates):
        hares, lynxes = animals
        return animals * jnp.stack([rates[0] - rates[1] * lynxes, rates[3] * hares - rates[2]])

    guess, doubt = jnp.array([1.0, 0.05, 1.0, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    rates = sample("rates", dist.TruncatedNormal(guess, doubt, low=0.0))
    first = _vector("first", dist.LogNormal(jnp.log(10.0), 1.0), 2)
    sigma = _vector("sigma", dist.LogNormal(-1.0, 1.0), 2)
    path = odeint(change, first, jnp.append(0.0, ts), rates, rtol=1e-5, atol=1e-3, mxstep=500)
    sample("y", dist.LogNormal(jnp.log(path), sigma), obs=jnp.vstack([y_init, y]))


def lsat_persons(response, culm):
    answers = response.repeat(culm - [0, *culm[:-1]], axis=0)
    difficulty = _vector("difficulty", dist.Normal(0.0, 100.0), answers.shape[1])
    ability = sample("b", dist.HalfNormal(100.0)) * _vector("ability", dist.Normal(), len(answers))
    sample("answers", dist.Bernoulli(logits=ability[:, None] - difficulty), obs=answers)


def Mh(y, T):
    omega, p = sample("omega", dist.Uniform()), sample("p", dist.Uniform())
    boldness = sample("sigma", dist.Uniform(0.0, 5.0)) * _vector("raw", dist.Normal(), len(y))
    sample("y", dist.ZeroInflatedDistribution(dist.Binomial(T, logits=logit(p) + boldness), gate=1 - omega), obs=y)


def normal_mixture_k(y, K):
    w = sample("w", dist.Dirichlet(jnp.ones(K)))
    parts = dist.Normal(_vector("mu", dist.Normal(0.0, 10.0), K), _vector("sigma", dist.Uniform(0.0, 10.0), K))
    with plate("rows", len(y)):
        sample("y", dist.MixtureSameFamily(dist.Categorical(w), parts), obs=y)


def pilots(group_id, scenario_id, y, n_groups, n_scenarios):
    def effects(name, size):
        centre, spread = sample(f"mu_{name}", dist.Normal()), sample(f"sigma_{name}", dist.Uniform(0.0, 100.0))
        return _vector(name, dist.Normal(10 * centre, spread), size)

    mean = effects("group", n_groups)[group_id - 1] + effects("scenario", n_scenarios)[scenario_id - 1]
    sample("y", dist.Normal(mean, sample("sigma", dist.Uniform(0.0, 100.0))), obs=y)

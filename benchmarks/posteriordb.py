"""Fit published posteriors with no option set, and compare with their reference draws.

    python -m benchmarks.posteriordb FOLDER [NAME ...]

FOLDER holds `data/NAME.json.zip` from posteriordb (Magnusson and others, github.com/stan-dev/posteriordb), and
`reference.json`, which `benchmarks.posteriordb_reference` makes.
"""

import argparse
import json
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import bayesdsl as bd
from bayesdsl import dist

REFERENCE_DRAWS = 10_000
LARGEST_Z = 4.0


def read(folder, name):
    with zipfile.ZipFile(Path(folder, "data", f"{name}.json.zip")) as archive:
        arrays = {key: np.asarray(value) for key, value in json.loads(archive.read(f"{name}.json")).items()}
    return {
        key: array.astype(float) if array.dtype == object else array for key, array in arrays.items()
    }  # null is NaN


@bd.model
def eight_schools(d):
    mu = bd.sample("mu", dist.Normal(0, 5))
    tau = bd.sample("tau", dist.HalfCauchy(5))
    theta = bd.sample("theta", dist.Normal(mu, tau), shape=len(d["y"]))
    bd.observe("y", dist.Normal(theta, d["sigma"]), d["y"])


@bd.model
def diamonds(d):
    centred = d["X"][:, 1:] - d["X"][:, 1:].mean(0)
    b = bd.sample("b", dist.Normal(0, 1), shape=centred.shape[1])
    intercept = bd.sample("Intercept", dist.StudentT(3, 8, 10))
    sigma = bd.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    bd.observe("Y", dist.Normal(intercept + centred @ b, sigma), d["Y"])


@bd.model
def kidiq(d):
    beta = bd.sample("beta", dist.Flat(), shape=2)
    sigma = bd.sample("sigma", dist.HalfCauchy(2.5))
    bd.observe("kid_score", dist.Normal(beta[0] + beta[1] * d["mom_iq"], sigma), d["kid_score"])


@bd.model
def sblrc(d):
    beta = bd.sample("beta", dist.Normal(0, 10), shape=d["X"].shape[1])
    sigma = bd.sample("sigma", dist.HalfNormal(10))
    bd.observe("y", dist.Normal(d["X"] @ beta, sigma), d["y"])


@bd.model
def autoregression(d):
    y, order = d["y"], d["K"]
    alpha = bd.sample("alpha", dist.Normal(0, 10))
    beta = bd.sample("beta", dist.Normal(0, 10), shape=order)
    sigma = bd.sample("sigma", dist.HalfCauchy(2.5))
    mean = alpha + sum(beta[k] * y[order - 1 - k : -1 - k] for k in range(order))
    bd.observe("y", dist.Normal(mean, sigma), y[order:])


@bd.model
def earnings(d):
    beta = bd.sample("beta", dist.Flat(), shape=3)
    sigma = bd.sample("sigma", dist.Flat(dist.constraints.positive))
    mean = beta[0] + beta[1] * d["height"] + beta[2] * d["male"]
    bd.observe("log_earn", dist.Normal(mean, sigma), jnp.log(d["earn"]))


@bd.model
def garch(d):
    y = d["y"]
    mu = bd.sample("mu", dist.Flat())
    alpha0 = bd.sample("alpha0", dist.Flat(dist.constraints.positive))
    alpha1 = bd.sample("alpha1", dist.Beta(1, 2))
    beta1 = bd.sample("beta1", dist.Uniform(0, 1 - alpha1))

    def step(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    _, variances = jax.lax.scan(step, d["sigma1"] ** 2, y)
    bd.observe("y", dist.Normal(mu, jnp.sqrt(variances)), y)


@bd.model
def gaussian_process(d):
    x = d["x"]
    rho = bd.sample("rho", dist.Gamma(25, 4))
    alpha = bd.sample("alpha", dist.HalfNormal(2))
    covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * jnp.eye(len(x))
    white = bd.sample("white", dist.Normal(0, 1), shape=len(x))
    f = bd.deterministic("f", jnp.linalg.cholesky(covariance) @ white)
    bd.observe("k", dist.Poisson(jnp.exp(f)), d["k"])


@bd.model
def two_gaussians(d):
    mu = bd.sample("mu", dist.Normal(0, 2), shape=2)
    sigma = bd.sample("sigma", dist.HalfNormal(2), shape=2)
    theta = bd.sample("theta", dist.Beta(5, 5))
    z = bd.sample("z", dist.Bernoulli(1 - theta), shape=len(d["y"]))
    bd.observe("y", dist.Normal(mu[z], sigma[z]), d["y"])


@bd.model
def hidden_markov(d):
    """The reference also asks that 0 < mu[0] < mu[1], which these data make all but certain."""
    table = bd.sample("P", dist.Dirichlet(jnp.ones(2)), shape=2)
    mu = bd.sample("mu", dist.Normal(jnp.array([3.0, 10.0]), 1))
    first = dist.Categorical(jnp.array([0.5, 0.5]))
    z = bd.sample("z", dist.Markov(first, lambda previous: dist.Categorical(table[previous]), len(d["y"])))
    bd.observe("y", dist.Normal(mu[z], 1), d["y"])


SORTED_BY = {"low_dim_gauss_mix": "mu"}
POSTERIORS = {
    "eight_schools": (eight_schools, "eight_schools"),
    "diamonds": (diamonds, "diamonds"),
    "kidiq-kidscore_momiq": (kidiq, "kidiq"),
    "sblrc-blr": (sblrc, "sblrc"),
    "arK": (autoregression, "arK"),
    "earnings-logearn_height_male": (earnings, "earnings"),
    "garch11": (garch, "garch"),
    "gp_pois_regr": (gaussian_process, "gp_pois_regr"),
    "low_dim_gauss_mix": (two_gaussians, "low_dim_gauss_mix"),
    "hmm_example": (hidden_markov, "hmm_example"),
}


def z_scores(summary, reference):
    """Each figure's distance from the reference, in standard errors of the difference."""
    scores = {}
    for name, wanted in reference.items():
        ours = summary.loc[name]
        scores[name, "mean"] = (ours["mean"] - wanted["mean"]) / np.hypot(ours["mcse"], wanted["mcse"])
        share = np.sqrt(1000 / min(ours["ess_bulk"], ours["ess_tail"]) + 1000 / REFERENCE_DRAWS)
        for figure, error in wanted["se_1000"].items():
            scores[name, figure] = (ours[figure] - wanted[figure]) / (error * share)
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*", default=list(POSTERIORS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", action="store_true", help="print the kernels that ran")
    options = parser.parse_args()
    references = json.loads(Path(options.folder, "reference.json").read_text())
    print(
        "| Posterior | Figures | Largest z | Root mean square z | Least ESS | Problems | Seconds |\n" + "|---" * 7 + "|"
    )
    agreed = True
    for name in options.names:
        model, data = POSTERIORS[name]
        m = model(read(options.folder, data))
        fit = bd.fit(m, seed=options.seed)
        fit = bd.relabel(m, fit, by=SORTED_BY[name]) if name in SORTED_BY else fit
        summary = fit.summary()
        z = np.abs(list(z_scores(summary, references[name]).values()))
        agreed &= z.max() < LARGEST_Z and not fit.problems
        ess, seconds = summary[["ess_bulk", "ess_tail"]].min().min(), sum(fit.timings.values())
        cells = name, z.size, f"{z.max():.1f}", f"{np.sqrt(np.mean(z**2)):.2f}", f"{ess:,.0f}", len(fit.problems)
        print("|", " | ".join(map(str, cells)), f"| {seconds:.1f} |")
        if options.steps:
            print(fit, fit.warmup, fit.timings, *fit.steps, sep="\n")
    sys.exit(not agreed)


if __name__ == "__main__":
    main()

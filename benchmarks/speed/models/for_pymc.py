"""The suite for PyMC and nutpie. Each function is called inside a `pm.Model`."""

import numpy as np
import pymc as pm


def pumps(hours, y):
    alpha = pm.Exponential("alpha", 1.0)
    beta = pm.Gamma("beta", 0.1, 1.0)
    rate = pm.Gamma("rate", alpha, beta, shape=len(y))
    pm.Poisson("y", rate * hours, observed=y)


def coal(y):
    change = pm.DiscreteUniform("change", 0, len(y) - 1)
    early = pm.Exponential("early", 1.0)
    late = pm.Exponential("late", 1.0)
    pm.Poisson("y", pm.math.switch(np.arange(len(y)) < change, early, late), observed=y)


def diamonds(X, y):
    a = pm.Normal("a", 8.0, 10.0)
    b = pm.Normal("b", 0.0, 1.0, shape=X.shape[1])
    sigma = pm.HalfNormal("sigma", 10.0)
    pm.Normal("y", a + X @ b, sigma, observed=y)


def radon(county, counties, floor, y):
    def varying(name):
        mean = pm.Normal(f"{name}_mean", 0.0, 10.0)
        scale = pm.HalfNormal(f"{name}_scale", 1.0)
        return pm.Normal(name, mean, scale, shape=counties)

    a, b = varying("a"), varying("b")
    sigma = pm.HalfNormal("sigma", 1.0)
    pm.Normal("y", a[county] + b[county] * floor, sigma, observed=y)


def mixture(y):
    w = pm.Dirichlet("w", np.ones(3))
    mu = pm.Normal("mu", [-4.0, 0.0, 4.0], 2.0)
    tau = pm.Gamma("tau", 2.0, 2.0, shape=3)
    pm.NormalMixture("y", w, mu, tau=tau, observed=y)


def spikeslab(X, y):
    p = pm.Beta("p", 1.0, 9.0)
    on = pm.Bernoulli("on", p, shape=X.shape[1])
    b = pm.Normal("b", 0.0, 1.0, shape=X.shape[1])
    tau = pm.Gamma("tau", 1.0, 1.0)
    effect = pm.Deterministic("effect", on * b)
    pm.Normal("y", X @ effect, tau=tau, observed=y)


def wells(X, y):
    b = pm.Normal("b", 0.0, 5.0, shape=X.shape[1])
    pm.Bernoulli("y", logit_p=X @ b, observed=y)

"""One call for each verb. What comes after a comma in a name tells apart the cases of one verb."""

from collections.abc import Callable
from functools import partial as call
from typing import Any

import numpy as np

import bayesdsl as bd
from bayesdsl import dist
from bayesdsl.results.fit import Draws
from benchmarks.verbs.inputs import Inputs, counts, linear, process, schools, shifted, trials

_QUADRATIC, _REPLICATES = bd.loss.Quadratic(), 200
_REAL, _POSITIVE = dist.constraints.real, dist.constraints.positive


def _cost(draw: Any, action: Any) -> Any:
    return action * (draw["b"] - draw["a"])


def _net_cost(draw: Any, action: Any, price: float) -> Any:
    return action * (draw["b"] - price * draw["a"])


def _squared_misses(draw: Any, action: Any) -> Any:
    return (draw["a"] - action[0]) ** 2 + abs(draw["b"] - action[1])


def _rivals(x: Inputs) -> dict[str, bd.Model]:
    return {"normal": x.linear, "robust": x.robust}


def _predicted(x: Inputs) -> Draws:
    return bd.simulate(x.linear, given={"b": np.ones(3), "sigma": 1.0}, seed=0)


CASES: dict[str, Callable[[Inputs], Callable[[], Any]]] = {
    "model": lambda x: call(linear, x.X, x.y),
    "fix": lambda x: call(bd.fix, x.grouped, tau=1.0),
    "restrict": lambda x: call(bd.restrict, x.grouped, tau=(0.5, None)),
    "log_density": lambda x: call(lambda m: bd.log_density(m)({"b": np.ones(3), "sigma": 1.0}), x.linear),
    "plan": lambda x: call(bd.plan, x.grouped),
    "fit": lambda x: call(bd.fit, x.grouped, seed=0),
    "Fit.summary": lambda x: x.fit("grouped").summary,
    "Fit.save": lambda x: call(x.fit("grouped").save, x.path("copy")),
    "load": lambda x: call(bd.load, x.saved("grouped")),
    "relabel": lambda x: call(bd.relabel, x.mixture, x.fit("mixture"), by="mu"),
    "simulate": lambda x: call(bd.simulate, x.grouped, seed=0),
    "predict": lambda x: call(bd.predict, x.grouped, x.fit("grouped"), seed=0),
    "expect": lambda x: call(bd.expect, x.grouped, x.fit("grouped")),
    "predict, a Gaussian process": lambda x: call(
        bd.predict, process(np.linspace(-2, 2, 25)), x.fit("process"), seed=0
    ),
    "log_likelihood": lambda x: call(bd.log_likelihood, x.grouped, x.fit("grouped")),
    "as_draws": lambda x: call(bd.as_draws, x.draws["a"].to_numpy(), chains=True),
    "estimate": lambda x: call(bd.estimate, x.draws["a"]),
    "estimate, a function": lambda x: call(bd.estimate, x.draws["a"], lambda theta, a: abs(theta - a) ** 1.5),
    "estimate, intrinsic": lambda x: call(bd.estimate, x.draws["a"], bd.loss.Intrinsic(dist.Poisson, "hellinger")),
    "interval": lambda x: call(bd.interval, x.draws["a"], kind="shortest"),
    "hpd": lambda x: call(bd.hpd, x.draws["a"]),
    "hpd, of each group": lambda x: call(bd.hpd, x.fit("grouped")["u"]),
    "hpd, of a distribution": lambda x: call(bd.hpd, dist.Gamma(x.trials, 1.0)),
    "joint_hpd": lambda x: call(bd.joint_hpd, *x.draws.values()),
    "bayes_set": lambda x: call(bd.bayes_set, x.draws["a"], cost_of_miss=20),
    "normality_gap": lambda x: call(bd.normality_gap, x.draws["a"]),
    "hypothesis": lambda x: call(bd.hypothesis, x.draws, lambda draw: draw["a"] < draw["b"]),
    "distance_test": lambda x: call(bd.distance_test, x.draws, lambda draw: abs(draw["a"] - 1), tolerance=0.1),
    "decide": lambda x: call(bd.decide, x.draws, _cost, [0, 1]),
    "decide, within bounds": lambda x: call(
        bd.decide, x.draws, lambda draw, stock: stock - 4 * np.minimum(stock, draw["a"]), bounds=(0, 5)
    ),
    "decide, two numbers": lambda x: call(bd.decide, x.draws, _squared_misses, bounds=[(0, 3), (0, 3)]),
    "value_of_information": lambda x: call(bd.value_of_information, x.draws, _cost, [0, 1], about="a"),
    "value_of_sample": lambda x: call(
        bd.value_of_sample, linear(x.X[: x.trials]), x.fit("linear"), lambda d, a: a * (d["b"][0] - 1), [0, 1], seed=0
    ),
    "posterior": lambda x: call(bd.posterior, counts(len(x.y), np.abs(x.y).round())),
    "map_estimate": lambda x: call(bd.map_estimate, x.robust),
    "mle": lambda x: call(bd.mle, x.robust),
    "laplace": lambda x: call(bd.laplace, x.robust),
    "importance": lambda x: call(
        bd.importance,
        x.robust,
        {"b": dist.Normal(np.array([1, -0.5, 0.25]), 0.2), "sigma": dist.Gamma(20, 22)},
        draws=10_000,
        seed=0,
    ),
    "evidence": lambda x: call(bd.evidence, x.robust, seed=0),
    "evidence, from a fit": lambda x: call(bd.evidence, x.grouped, fit=x.fit("grouped"), seed=0),
    "bayes_factor": lambda x: call(bd.bayes_factor, x.linear, against=x.robust, seed=0),
    "bayes_factor, a t test": lambda x: call(
        bd.bayes_factor, shifted(x.y), against=bd.fix(shifted(x.y), effect=0), seed=0
    ),
    "compare": lambda x: call(bd.compare, _rivals(x), seed=0),
    "loo": lambda x: call(bd.loo, x.grouped, x.fit("grouped"), seed=0),
    "loo, by group": lambda x: call(bd.loo, x.grouped, x.fit("grouped"), by="group", seed=0),
    "loo, of a mixture": lambda x: call(bd.loo, x.mixture, x.fit("mixture"), seed=0),
    "sensitivity": lambda x: call(bd.sensitivity, x.grouped, x.fit("grouped")),
    "model_average": lambda x: call(bd.model_average, _rivals(x), seed=0),
    "goodness_of_fit": lambda x: call(bd.goodness_of_fit, x.linear, "y", seed=0),
    "calibrate": lambda x: call(bd.calibrate, schools(x.trials), replicates=_REPLICATES, seed=0),
    "coverage": lambda x: call(
        bd.coverage, counts(x.trials), target="rate", at={"rate": [1.0, 3.0]}, replicates=_REPLICATES, seed=0
    ),
    "risk": lambda x: call(
        bd.risk,
        counts(x.trials),
        {"mean": lambda data: data["y"].mean()},
        _QUADRATIC,
        target="rate",
        at={"rate": [1.0, 2.0, 3.0]},
        seed=0,
    ),
    "minimax": lambda x: call(bd.minimax, trials(x.trials), _QUADRATIC, target="p", grid=np.linspace(0, 1, 21), seed=0),
    "rao_blackwell": lambda x: call(
        bd.rao_blackwell, counts(x.trials), lambda data: data["y"][0] == 0, lambda data: data["y"].sum(), seed=0
    ),
    "score": lambda x: call(bd.score, x.doses, [0.0, 1.0], x.y[: x.trials] > 0),
    "fisher_information": lambda x: call(bd.fisher_information, x.extremes, [1.0, 0.0]),
    "fisher_information, of a model": lambda x: call(bd.fisher_information, x.robust, {"b": np.ones(3), "sigma": 1.0}),
    "cramer_rao": lambda x: call(bd.cramer_rao, x.doses, [0.0, 1.0], lambda theta: -theta[0] / theta[1]),
    "priors.conjugate": lambda x: call(lambda y: bd.priors.conjugate(np.exp, s=1, k=0.5).update(y).mean, abs(x.y)),
    "priors.from_moments": lambda _: call(bd.priors.from_moments, dist.Gamma, mean=2, variance=4),
    "priors.from_quantiles": lambda _: call(bd.priors.from_quantiles, dist.Gamma, {0.1: 1, 0.9: 5}),
    "priors.jeffreys": lambda x: call(bd.priors.jeffreys, x.doses, [_REAL, _REAL]),
    "priors.reference": lambda _: call(bd.priors.reference, lambda t: dist.Normal(t[0], t[1]), [_REAL, _POSITIVE]),
    "priors.max_entropy": lambda _: call(bd.priors.max_entropy, _POSITIVE, [(np.sqrt, 2), (np.square, 20)]),
    "priors.pool": lambda _: call(bd.priors.pool, [dist.Gamma(2, 1), dist.LogNormal(1, 1)], method="log"),
    "plot.posterior": lambda x: call(bd.plot.posterior, x.draws),
    "plot.joint": lambda x: call(bd.plot.joint, *x.draws.values()),
    "plot.trace": lambda x: call(bd.plot.trace, x.draws),
    "plot.forest": lambda x: call(bd.plot.forest, x.fit("grouped")["u"]),
    "plot.survival": lambda x: call(bd.plot.survival, x.lifetimes, x.fit("lifetimes"), by=x.X[:, 0] > 0),
    "plot.acceptability": lambda x: call(bd.plot.acceptability, x.draws, _net_cost, [0, 1], over=np.linspace(0, 2, 21)),
    "plot.predictive": lambda x: call(bd.plot.predictive, _predicted(x), x.y, name="y"),
}
"""Each makes its arguments, which is not timed, and gives the call."""

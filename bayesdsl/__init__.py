"""Bayesian models as Python functions, compiled to the sampler that an expert would write by hand."""

from bayesdsl import dist, kernels, plot, priors
from bayesdsl.approximate import importance, laplace, map_estimate, mle
from bayesdsl.comparison.choosing import compare, model_average
from bayesdsl.comparison.evidence import evidence
from bayesdsl.comparison.factors import bayes_factor
from bayesdsl.comparison.goodness import goodness_of_fit
from bayesdsl.comparison.posteriors import posterior
from bayesdsl.compiler.density import log_density
from bayesdsl.decision import estimate, hpd, interval, loss
from bayesdsl.decision.choices import decide, distance_test, hypothesis, value_of_information
from bayesdsl.decision.sets import bayes_set, joint_hpd
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.information import cramer_rao, fisher_information, normality_gap, score
from bayesdsl.language.model import Model, fix, model
from bayesdsl.language.variants import restrict
from bayesdsl.language.words import deterministic, factor, index, observe, sample
from bayesdsl.planning.planner import plan
from bayesdsl.results.draws import as_draws
from bayesdsl.results.fit import Fit
from bayesdsl.results.storage import load
from bayesdsl.sampling.fitting import fit
from bayesdsl.sampling.pointwise import log_likelihood
from bayesdsl.sampling.prediction import predict
from bayesdsl.sampling.relabelling import relabel
from bayesdsl.sampling.simulation import simulate
from bayesdsl.studies.calibration import calibrate, coverage
from bayesdsl.studies.rules import BayesRule, Randomised, minimax, rao_blackwell, risk
from bayesdsl.studies.samples import value_of_sample

__version__ = "0.1.0"

__all__ = [
    "BayesRule",
    "Fit",
    "FitWarning",
    "Model",
    "ModelError",
    "Randomised",
    "as_draws",
    "bayes_factor",
    "bayes_set",
    "calibrate",
    "compare",
    "coverage",
    "cramer_rao",
    "decide",
    "deterministic",
    "dist",
    "distance_test",
    "estimate",
    "evidence",
    "factor",
    "fisher_information",
    "fit",
    "fix",
    "goodness_of_fit",
    "hpd",
    "hypothesis",
    "importance",
    "index",
    "interval",
    "joint_hpd",
    "kernels",
    "laplace",
    "load",
    "log_density",
    "log_likelihood",
    "loss",
    "map_estimate",
    "minimax",
    "mle",
    "model",
    "model_average",
    "normality_gap",
    "observe",
    "plan",
    "plot",
    "posterior",
    "predict",
    "priors",
    "rao_blackwell",
    "relabel",
    "restrict",
    "risk",
    "sample",
    "score",
    "simulate",
    "value_of_information",
    "value_of_sample",
]

"""Bayesian models as Python functions, compiled to the sampler that an expert would write by hand."""

from bayesdsl import dist, kernels, plot, priors
from bayesdsl.approximate.estimates import MapEstimate, MaximumLikelihood, map_estimate, mle
from bayesdsl.approximate.importance import WeightedDraws, importance
from bayesdsl.approximate.laplace import Ellipsoid, Laplace, laplace
from bayesdsl.comparison.bayes_factors import BayesFactor, bayes_factor
from bayesdsl.comparison.choosing import compare, model_average
from bayesdsl.comparison.evidence import Evidence, evidence
from bayesdsl.comparison.goodness import GoodnessOfFit, goodness_of_fit
from bayesdsl.comparison.posteriors import posterior
from bayesdsl.decision import Estimate, Interval, estimate, hpd, interval, loss
from bayesdsl.decision.choices import Decision, decide
from bayesdsl.decision.information import InformationValue, value_of_information
from bayesdsl.decision.regions.joint import JointRegion, joint_hpd
from bayesdsl.decision.regions.region import Region, Regions
from bayesdsl.decision.regions.set_loss import BayesSet, bayes_set
from bayesdsl.decision.tests import DistanceTest, Hypothesis, distance_test, hypothesis
from bayesdsl.errors import FitWarning, ModelError, Problem
from bayesdsl.information import cramer_rao, fisher_information, normality_gap, score
from bayesdsl.information.normality import NormalityGap
from bayesdsl.language.model import Model, fix, model, restrict
from bayesdsl.language.primitives import deterministic, factor, index, observe, sample
from bayesdsl.planning.plan import Plan
from bayesdsl.planning.planner import plan
from bayesdsl.predictive.log_likelihood import log_likelihood
from bayesdsl.predictive.predict import predict
from bayesdsl.predictive.simulate import simulate
from bayesdsl.program.density import log_density
from bayesdsl.results.draws import as_draws
from bayesdsl.results.fit import Draws, Fit
from bayesdsl.results.records import Step, StepReport
from bayesdsl.results.storage import load
from bayesdsl.sampling.fit import fit
from bayesdsl.sampling.relabelling import relabel
from bayesdsl.studies.calibration import Calibration, Coverage, calibrate, coverage
from bayesdsl.studies.estimators import BayesRule, Randomised
from bayesdsl.studies.minimax import Minimax, minimax
from bayesdsl.studies.rao_blackwell import RaoBlackwell, rao_blackwell
from bayesdsl.studies.risk import Risk, risk
from bayesdsl.studies.value_of_sample import value_of_sample

__version__ = "0.1.0"

__all__ = [
    "BayesFactor",
    "BayesRule",
    "BayesSet",
    "Calibration",
    "Coverage",
    "Decision",
    "DistanceTest",
    "Draws",
    "Ellipsoid",
    "Estimate",
    "Evidence",
    "Fit",
    "FitWarning",
    "GoodnessOfFit",
    "Hypothesis",
    "InformationValue",
    "Interval",
    "JointRegion",
    "Laplace",
    "MapEstimate",
    "MaximumLikelihood",
    "Minimax",
    "Model",
    "ModelError",
    "NormalityGap",
    "Plan",
    "Problem",
    "Randomised",
    "RaoBlackwell",
    "Region",
    "Regions",
    "Risk",
    "Step",
    "StepReport",
    "WeightedDraws",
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

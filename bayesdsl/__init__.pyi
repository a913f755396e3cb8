from . import dist, kernels, plot, priors
from .approximate.estimates import MapEstimate, MaximumLikelihood, map_estimate, mle
from .approximate.importance import WeightedDraws, importance
from .approximate.laplace import Ellipsoid, Laplace, laplace
from .comparison.averaging import model_average
from .comparison.bayes_factors import BayesFactor, bayes_factor
from .comparison.choosing import compare
from .comparison.evidence import Evidence, evidence
from .comparison.goodness import GoodnessOfFit, goodness_of_fit
from .comparison.log_likelihood import log_likelihood
from .comparison.loo import Loo, loo
from .comparison.posteriors import posterior
from .comparison.sensitivity import sensitivity
from .decision import Estimate, Interval, estimate, hpd, interval, loss
from .decision.choices import Decision, decide
from .decision.information import InformationValue, value_of_information
from .decision.regions.joint import JointRegion, joint_hpd
from .decision.regions.region import Region, Regions
from .decision.regions.set_loss import BayesSet, bayes_set
from .decision.tests import DistanceTest, Hypothesis, distance_test, hypothesis
from .errors import FitWarning, ModelError, Problem
from .information import cramer_rao, fisher_information, normality_gap, score
from .information.normality import NormalityGap
from .language.model import Model, fix, model, restrict
from .language.primitives import deterministic, factor, index, observe, sample
from .planning.plan import Plan
from .planning.planner import plan
from .predictive.expect import expect
from .predictive.predict import predict
from .predictive.simulate import simulate
from .program.density import log_density
from .results.draws import as_draws
from .results.fit import Draws, Fit
from .results.records import Step, StepReport
from .results.storage import load
from .sampling.fit import fit
from .sampling.relabelling import relabel
from .studies.calibration import Calibration, Coverage, calibrate, coverage
from .studies.estimators import BayesRule, Randomised
from .studies.minimax import Minimax, minimax
from .studies.rao_blackwell import RaoBlackwell, rao_blackwell
from .studies.risk import Risk, risk
from .studies.value_of_sample import value_of_sample

__version__: str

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
    "Loo",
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
    "expect",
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
    "loo",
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
    "sensitivity",
    "simulate",
    "value_of_information",
    "value_of_sample",
]

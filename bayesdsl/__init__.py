"""Bayesian models as Python functions, compiled to the sampler that an expert would write by hand."""

from bayesdsl import dist
from bayesdsl.compiler.density import log_density
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.language.model import Model, fix, model
from bayesdsl.language.words import deterministic, factor, observe, sample

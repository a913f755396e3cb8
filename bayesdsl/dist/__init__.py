"""NumPyro's distributions and constraints, with further families, improper priors, truncation and Markov chains."""

import numpyro.distributions as _numpyro
from numpyro.distributions import *  # noqa: F403

from bayesdsl.dist.constructed import Ordered, ZeroOneInflatedBeta
from bayesdsl.dist.constructed import ZeroInflatedDistribution as ZeroInflatedDistribution
from bayesdsl.dist.heavy_tailed import GeneralizedExtremeValue, HalfStudentT
from bayesdsl.dist.hypergeometric import Hypergeometric
from bayesdsl.dist.icar import ICAR
from bayesdsl.dist.improper import Flat, LogFlat
from bayesdsl.dist.markov import Markov
from bayesdsl.dist.skewed import ExGaussian, InverseGaussian, SkewNormal
from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.dist.truncated import Truncated

__all__ = [
    "ICAR", "ExGaussian", "Flat", "GeneralizedExtremeValue", "HalfStudentT", "Hypergeometric", "InverseGaussian",
    "LogFlat", "Markov", "Ordered", "SkewNormal", "StickBreaking", "Truncated", "ZeroOneInflatedBeta",
]  # fmt: skip
__all__ += _numpyro.__all__

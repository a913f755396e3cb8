"""NumPyro's distributions and constraints, with improper priors, Markov chains, fields on graphs and sticks."""

import numpyro.distributions as _numpyro
from numpyro.distributions import *  # noqa: F403

from bayesdsl.dist.icar import ICAR
from bayesdsl.dist.improper import Flat, LogFlat
from bayesdsl.dist.markov import Markov
from bayesdsl.dist.sticks import StickBreaking

__all__ = ["ICAR", "Flat", "LogFlat", "Markov", "StickBreaking"]
__all__ += _numpyro.__all__

"""NumPyro's distributions and constraints, with improper priors, truncation, order, chains, fields and sticks."""

import numpyro.distributions as _numpyro
from numpyro.distributions import *  # noqa: F403

from bayesdsl.dist.constructed import Ordered
from bayesdsl.dist.constructed import ZeroInflatedDistribution as ZeroInflatedDistribution
from bayesdsl.dist.icar import ICAR
from bayesdsl.dist.improper import Flat, LogFlat
from bayesdsl.dist.markov import Markov
from bayesdsl.dist.sticks import StickBreaking
from bayesdsl.dist.truncated import Truncated

__all__ = ["ICAR", "Flat", "LogFlat", "Markov", "Ordered", "StickBreaking", "Truncated"]
__all__ += _numpyro.__all__

"""NumPyro's distributions and constraints, with the improper priors `Flat` and `LogFlat`."""

import numpyro.distributions as _numpyro
from numpyro.distributions import *  # noqa: F403

from bayesdsl.dist.improper import Flat, LogFlat

__all__ = ["Flat", "LogFlat"]
__all__ += _numpyro.__all__

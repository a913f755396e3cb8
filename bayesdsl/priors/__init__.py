"""Priors chosen by rule or from experts. Each is a distribution for `bd.sample`."""

from bayesdsl.priors.elicited import *  # noqa: F403
from bayesdsl.priors.objective import *  # noqa: F403

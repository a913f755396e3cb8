"""The transitions of a sweep. The names here are those that a user may ask for, in `kernels={site: ...}`."""

from bayesdsl.kernels.requests import NUTS, Gibbs, Independence, Metropolis, RandomWalk, Slice

__all__ = ["NUTS", "Gibbs", "Independence", "Metropolis", "RandomWalk", "Slice"]

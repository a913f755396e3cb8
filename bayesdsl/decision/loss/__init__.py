"""Losses. Each is called as `loss(theta, action)`, element by element, on numbers or on NumPy or JAX arrays."""

from bayesdsl.decision.loss.intrinsic import Intrinsic
from bayesdsl.decision.loss.pointwise import Absolute, Linear, Linex, LogQuadratic, Quadratic, Relative, Stein, ZeroOne

__all__ = ["Absolute", "Intrinsic", "Linear", "Linex", "LogQuadratic", "Quadratic", "Relative", "Stein", "ZeroOne"]

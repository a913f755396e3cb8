"""Criteria from the maximum of the likelihood."""

import math
import warnings
from typing import NamedTuple

from bayesdsl.approximate import mle
from bayesdsl.comparison.validity import irregularity
from bayesdsl.compiler.coordinates import chart
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import float64
from bayesdsl.sampling.pointwise import pointwise_terms


class Maximised(NamedTuple):
    log_likelihood: float
    parameters: int
    rows: int

    @property
    def bic(self) -> float:
        return -2 * self.log_likelihood + self.parameters * math.log(self.rows)

    @property
    def aic(self) -> float:
        return -2 * self.log_likelihood + 2 * self.parameters


def maximised(m: Model) -> Maximised:
    """Refused where the model is not regular."""
    statements = m.statements
    if why := irregularity(statements):
        raise ModelError(f"BIC and AIC hold for regular models only, and {why}.")
    with float64():
        terms = [pointwise_terms(statements, name)[0] for name in statements.observed]
    rows = sum(each.size for each in terms)
    if not any(each.reads for each in terms):
        return Maximised(float(sum(each.value.sum() for each in terms)), 0, rows)
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        peak = mle(m)
    if peak.problems:
        raise ModelError(f"BIC and AIC hold for regular models only. {peak.problems[0]}")
    with float64():
        parameters = sum(chart(site).free.size for name, site in statements.sites.items() if name in peak.values)
    return Maximised(peak.log_likelihood, parameters, rows)

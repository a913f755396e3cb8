"""The conjugate prior of an exponential family with one parameter (Diaconis and Ylvisaker, 1979)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from bayesdsl.dist.tabulated import Mesh
from bayesdsl.numerics.arrays import HostArray
from bayesdsl.priors.inputs import at_once, curve, is_improper, number, numbers, read_domain
from bayesdsl.priors.normalising import prior_from


def conjugate(
    log_partition: Callable[[Any], Any],
    s: float,
    k: float,
    *,
    support: Any = constraints.real,
    natural: Callable[[Any], Any] = lambda t: t,
    statistic: Callable[[Any], Any] = lambda x: x,
) -> Any:
    """The prior exp(s natural(t) - k A(t)), for data of density h(x) exp(natural(t) statistic(x) - A(t)).

    Args:
        log_partition: The function A.
        s: The sum of the statistic over the observations that the prior is worth.
        k: The number of those observations.
        support: The range of t, as a scalar constraint.
        natural: The natural parameter, as a function of t.
        statistic: The sufficient statistic, as a function of one observation.

    Returns:
        A distribution: of a standard family where possible, else tabulated. It also has `.s`, `.k`, `.is_proper`, and
        `.update(x)`, which gives the posterior in the same form.

    Example:
        >>> log_rate = bd.priors.conjugate(np.exp, s=1, k=0.5)  # for Poisson(exp(t))
        >>> after = log_rate.update([3, 0, 2, 4, 1])
        >>> print(after.s, after.k, after.mean.round(3))
        11.0 5.5 0.647
    """
    s, k = number(s, "s"), number(k, "k")
    terms = (s, curve(natural, "natural")), (-k, curve(log_partition, "log_partition"))
    of_data = curve(statistic, "statistic")

    def log_density(t: HostArray) -> HostArray:
        return np.asarray(sum((weight * function(t) for weight, function in terms if weight), np.zeros_like(t)))

    def update(x: Any) -> Any:
        data = numbers(x, "The data").ravel()
        with at_once():
            total = numbers(of_data(data), "The statistic of the data").sum() if data.size else 0.0
        return conjugate(log_partition, s + total, k + data.size, support=support, natural=natural, statistic=statistic)

    with at_once():
        prior = prior_from(log_density, Mesh.around(read_domain(support)))
    prior.s, prior.k, prior.is_proper, prior.update = s, k, not is_improper(prior), update
    return prior

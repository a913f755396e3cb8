"""The conjugate prior of an exponential family with one parameter (Diaconis and Ylvisaker, 1979)."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from bayesdsl.numerics.arrays import HostArray
from bayesdsl.priors.elicited.inputs import Domain, at_once, curve, is_improper, number, numbers
from bayesdsl.priors.elicited.mesh import Mesh
from bayesdsl.priors.elicited.normalising import prior_from

Function = Callable[[Any], Any]


def conjugate(
    log_partition: Function,
    s: float,
    k: float,
    *,
    support: Any = constraints.real,
    natural: Function = lambda t: t,
    statistic: Function = lambda x: x,
) -> Any:
    """The prior exp(s natural(t) - k A(t)), for data of density h(x) exp(natural(t) statistic(x) - A(t)).

    A is `log_partition`. The prior is worth `k` observations whose statistics sum to `s`. It has `.s`, `.k`,
    `.is_proper`, and `.update(x)`, which gives the posterior in the same form.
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
        prior = prior_from(log_density, Mesh.around(Domain.of(support)))
    prior.s, prior.k, prior.is_proper, prior.update = s, k, not is_improper(prior), update
    return prior

"""The Laplace and BIC approximations to the evidence, each with a second estimate to check it by."""

from collections.abc import Callable
from typing import NamedTuple

from bayesdsl.approximate.density import Density
from bayesdsl.approximate.normal import LARGEST_ERROR, checked_laplace
from bayesdsl.comparison.criteria import maximised
from bayesdsl.comparison.validity import irregularity
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model


class Approximation(NamedTuple):
    method: str
    log: float
    check: float
    """What `log` should be, to a few tenths. It is `log` itself where the `doubts` say why that is not known."""
    doubts: tuple[str, ...] = ()

    def over(self, other: "Approximation") -> "Approximation":
        """Errors that both share cancel."""
        return Approximation(self.method, self.log - other.log, self.check - other.check, self.doubts + other.doubts)

    def problems(self, what: str) -> tuple[str, ...]:
        if self.doubts or not abs(self.log - self.check) > LARGEST_ERROR:
            return self.doubts
        why = (
            "BIC takes each prior to be worth one observation, and needs many observations"
            if self.method == "bic"
            else "The posterior is far from normal"
        )
        return (
            f"method={self.method!r} gives {self.log:.1f} for the {what}, and a check gives about {self.check:.1f}. "
            f"{why}. Use method='auto'.",
        )


def approximated(m: Model, method: str, in_full: Callable[[], float]) -> Approximation:
    """`in_full` gives the log evidence by the usual means. It checks BIC where the posterior has no normal form."""
    posterior = Density(m.statements, priors=True)
    if why := irregularity(posterior):
        raise ModelError(f"method={method!r} holds for regular models only, and {why}. Use method='auto'.")
    if not posterior.sites:
        log = maximised(m).log_likelihood
        return Approximation(method, log, log)
    if method == "laplace":
        normal, check = checked_laplace(m)
        log = float(normal.log_evidence or 0.0)
        return Approximation(method, log, *((log, tuple(normal.problems)) if check is None else (check,)))
    log = -maximised(m).bic / 2
    try:
        check = checked_laplace(m).log_evidence
    except ModelError:
        check = None
    return Approximation(method, log, in_full() if check is None else check)

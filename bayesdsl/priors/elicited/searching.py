"""A search over the parameters of any scalar family, from starts that suit the scale of the request."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize
from scipy.special import expit, logit

from bayesdsl.dist.supports import ends_of
from bayesdsl.errors import ModelError
from bayesdsl.numerics.arrays import HostArray

Misses = Callable[[dict[str, Any]], HostArray]
Chart = Callable[[float], Any]
"""A parameter as a function of a free number, which is 0 at a start and matters on a scale of 1."""

_STARTS_TRIED = 6
_UNUSABLE = 1e3


def free_parameters(family: Any, fixed: dict[str, Any], count: int, kind: str) -> list[str]:
    every = [name for name in inspect.signature(family.__init__).parameters if name not in ("self", "validate_args")]
    if unknown := sorted(set(fixed) - set(every)):
        raise ModelError(f"{family.__name__} has the parameters {every}, and not {unknown}.")
    names = [name for name in every if name not in fixed]
    for name in names:
        constraint = family.arg_constraints.get(name)
        if constraint is None or (name not in ("low", "high") and (constraint.is_discrete or constraint.event_dim)):
            raise ModelError(f"The {name} of a {family.__name__} cannot be solved for. Give it, as {name}=.")
    if not 0 < len(names) <= count:
        raise ModelError(
            f"{family.__name__} has the free parameters {names}, which {count} {kind} do not settle. Give as many "
            f"{kind} as free parameters. A parameter can be held by name, as in df=4."
        )
    return names


@dataclass(frozen=True)
class Search:
    family: Any
    names: list[str]
    fixed: dict[str, Any]
    centre: float
    spread: float

    def best(self, misses: Misses, polish: Misses | None = None) -> tuple[dict[str, Any], float]:
        """The parameters with the least squares of `misses`, and then of `polish`; and the size of what is left."""

        def values(charts: tuple[Chart, ...], z: HostArray) -> dict[str, Any]:
            return self.fixed | {name: np.float64(to(at)) for name, to, at in zip(self.names, charts, z, strict=True)}

        def size(charts: tuple[Chart, ...], z: HostArray, of: Misses = misses) -> float:
            return float(np.nan_to_num(np.linalg.norm(of(values(charts, z))), nan=np.inf, posinf=np.inf))

        def descend(charts: tuple[Chart, ...], z: HostArray, of: Misses) -> HostArray:
            def finite(at: HostArray) -> HostArray:
                return np.nan_to_num(of(values(charts, at)), nan=_UNUSABLE, posinf=_UNUSABLE, neginf=-_UNUSABLE)

            tolerances = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
            return np.asarray(optimize.least_squares(finite, z, "3-point", max_nfev=200, **tolerances).x)

        zero, found, least = np.zeros(len(self.names)), self.fixed, np.inf
        starts = sorted(itertools.product(*map(self._charts, self.names)), key=lambda charts: size(charts, zero))
        for charts in starts[:_STARTS_TRIED]:
            z = descend(charts, zero, misses)
            if size(charts, z) == np.inf:
                continue
            z = z if polish is None else descend(charts, z, polish)
            if (left := size(charts, z, polish or misses)) < least:
                found, least = values(charts, z), left
            if least < 1e-11:
                break
        return found, least

    def _charts(self, name: str) -> list[Chart]:
        centre, spread = self.centre, self.spread
        size = abs(centre) or spread
        ratio = size / spread

        def shifted(start: float, unit: float) -> Chart:
            return lambda z: start + unit * z

        if name in ("low", "high"):
            return [shifted(centre + (-1 if name == "low" else 1) * far * spread, spread) for far in (2, 20)]
        low, high = ends_of(self.family.arg_constraints[name])
        if low is None:
            return [shifted(centre, spread), shifted(np.log(size), min(1 / ratio, 1))]

        def within(start: float) -> Chart:
            if high is None:
                return lambda z: low + start * np.exp(z)
            return lambda z: low + (high - low) * expit(logit(start / (1 + start)) + z)

        guesses = (1, 5, size, 1 / size, spread, 1 / spread, size / 100, ratio, 1 / ratio, ratio**2)
        return [within(start) for start in {*guesses, ratio**2 / size, ratio**2 * size}]

"""Pictures. Each function returns a Matplotlib figure, and Matplotlib is imported when the first is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bayesdsl.plot.checks import predictive
    from bayesdsl.plot.decisions import decision
    from bayesdsl.plot.departures import goodness_of_fit
    from bayesdsl.plot.forests import forest
    from bayesdsl.plot.marginals import posterior
    from bayesdsl.plot.pairs import joint
    from bayesdsl.plot.ranks import calibration
    from bayesdsl.plot.risks import risk
    from bayesdsl.plot.traces import trace

__all__ = ["calibration", "decision", "forest", "goodness_of_fit", "joint", "posterior", "predictive", "risk", "trace"]

_MODULES = {
    "calibration": "ranks",
    "decision": "decisions",
    "forest": "forests",
    "goodness_of_fit": "departures",
    "joint": "pairs",
    "posterior": "marginals",
    "predictive": "checks",
    "risk": "risks",
    "trace": "traces",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"bd.plot has the pictures {__all__}, and no {name!r}.")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

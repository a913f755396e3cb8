"""Pictures. Each function returns a Matplotlib figure, and Matplotlib is imported when the first is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bayesdsl.plot.answers import calibration, decision, goodness_of_fit, risk
    from bayesdsl.plot.checks import predictive
    from bayesdsl.plot.cost_effectiveness import acceptability
    from bayesdsl.plot.draws import joint, posterior, trace
    from bayesdsl.plot.intervals import forest
    from bayesdsl.plot.lifetimes import survival

__all__ = [
    "acceptability", "calibration", "decision", "forest", "goodness_of_fit", "joint", "posterior", "predictive", "risk",
    "survival", "trace",
]  # fmt: skip
_MODULES = ("draws", "intervals", "checks", "lifetimes", "cost_effectiveness", "answers")


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"bd.plot has no picture called {name!r}. It has {__all__}.")
    modules = (import_module(f"{__name__}.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""Pictures. Each function returns a Matplotlib figure, and Matplotlib is imported when the first is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bayesdsl.plot.answers import calibration, decision, goodness_of_fit, risk
    from bayesdsl.plot.checks import predictive
    from bayesdsl.plot.draws import forest, joint, posterior, trace

__all__ = ["calibration", "decision", "forest", "goodness_of_fit", "joint", "posterior", "predictive", "risk", "trace"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"bd.plot has the pictures {__all__}, and no {name!r}.")
    modules = (import_module(f"{__name__}.{module}") for module in ("answers", "checks", "draws"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

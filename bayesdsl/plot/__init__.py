"""Pictures. Each function returns a Matplotlib figure, and Matplotlib is imported when the first is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bayesdsl.plot.answers import calibration, decision, goodness_of_fit, risk
    from bayesdsl.plot.checks import predictive
    from bayesdsl.plot.draws import forest, joint, posterior, trace

__all__ = ["calibration", "decision", "forest", "goodness_of_fit", "joint", "posterior", "predictive", "risk", "trace"]

_MODULES = {
    "calibration": "answers",
    "decision": "answers",
    "forest": "draws",
    "goodness_of_fit": "answers",
    "joint": "draws",
    "posterior": "draws",
    "predictive": "checks",
    "risk": "answers",
    "trace": "draws",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"bd.plot has the pictures {__all__}, and no {name!r}.")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""Bayesian models as Python functions, compiled to the sampler that an expert would write by hand."""

from typing import Any

import lazy_loader

from bayesdsl.numerics import runtime as _runtime  # noqa: F401  (it must see a fork that comes before the first use)

__version__ = "0.1.0"

_imported, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    """Each name of `__init__.pyi` is imported on first use. The sampler comes with the language, as one start-up."""
    if name == "model":
        _imported("fit")
    return _imported(name)

"""Bayesian models as Python functions, compiled to the sampler that an expert would write by hand."""

import gc as _gc

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)  # the names of the stub, on first use

_collects = _gc.isenabled()
_gc.disable()  # importing JAX makes no garbage, yet sets off many collections
try:
    import bayesdsl.sampling.fit as _  # noqa: F401  (nearly every program fits a model)
finally:
    if not _gc.get_freeze_count():  # this makes all objects old at once, where two collections would go through them
        _gc.freeze()
        _gc.unfreeze()
    if _collects:
        _gc.enable()

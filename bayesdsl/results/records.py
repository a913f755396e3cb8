"""What a fit remembers of its model and its sampler, as plain data. The fields' names are part of the file format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bayesdsl.numerics.arrays import HostArray

Arrays = Mapping[str, HostArray]


@dataclass(frozen=True, eq=False, repr=False)
class Identity:
    """How a model behaves at a few points. Unlike a fingerprint, it holds in any version and on any machine."""

    points: Arrays
    """Every site, as (point, ...)."""
    densities: Arrays
    """Sums over the log density of each factor, as (point, sum)."""
    deterministics: Arrays
    bounds: Arrays
    """The same for each deterministic quantity, and for the ends of each site's range."""


@dataclass(frozen=True, eq=False, repr=False)
class SamplerState:
    """Where the chains stopped, and all else that it takes to go on as if they had not."""

    values: Arrays
    """Every site, stored or not, as (chain, ...)."""
    tuning: Arrays
    """The states of the kernels, by their place in the plan, as (chain, ...)."""
    keys: HostArray
    position: int
    """A chain's key and the number of the next sweep give its random numbers. At 0, the run starts again."""
    sweeps: int
    """Since warm-up. With thinning, some may have come after the last draw."""
    sentinels: Arrays
    landmarks: Arrays | None
    """Draws that only the diagnostics read: those beside the stored ones, and those of many chains in warm-up."""
    goal: int
    """The number of draws at which the run was to end, or to be judged next."""
    is_finished: bool
    ess: float | None
    """This and the rest are arguments of `fit`. It is None where `draws` was given."""
    thin: int
    warmup: int | None
    monitor: list[str]
    init: Arrays
    kernels: list[list[Any]]
    """The sites, the class and the scale of each."""
